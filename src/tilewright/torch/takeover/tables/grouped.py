"""`_grouped_mm`, for groups of rows and for plain batches."""

import functools
from typing import Any

import torch

import tilewright.kernels.gemm.grouped.kernel  # noqa: F401  (registers the kernels)
from tilewright.arrays.view import contiguous_strides
from tilewright.catalog.selection import plan_of
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan
from tilewright.torch.takeover.entries import Entry, Job, Layout, Read, require
from tilewright.torch.takeover.families.matmuls import fused, matmul

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_BATCHED = matmul("bmm", 3)


def _read(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Read:
    require(bias is None, "a bias is not supported")
    precision, values = _BATCHED.read(a, b)
    return (precision, out_dtype, offs is None), values if offs is None else (a, b, offs)


def _prepare(settings: tuple[Any, Any, bool], a: Any, b: Any, offs: Any = None) -> Job:
    precision, out_dtype, _ = settings
    require(a.dtype in _DTYPES, f"{a.dtype} is not supported")
    require(out_dtype in (None, a.dtype), "another dtype for the result is not supported")
    require((a.dim(), b.dim()) == (3 if offs is None else 2, 3), "a group along K or N is not supported")
    require(_is_aligned(a) and _is_aligned(b), "a matrix that is not aligned to 16 bytes is not supported")
    if offs is not None:
        require(offs.dtype is torch.int32 and offs.shape == b.shape[:1], "the arguments are not valid together")
        require(a.stride(1) == 1, "grouping a column-major matrix is not supported")
    (result,) = _BATCHED.prepare(precision, a if offs is None else a.expand(len(b), -1, -1), b).results
    assert result is not None
    *outer, n = shape = result.shape[offs is not None :]
    padded = contiguous_strides((*outer, n + -n % (VECTOR_BYTES // a.itemsize)))
    arguments = GemmArguments if offs is None else GroupedArguments
    return Job([Layout(shape, padded, a.dtype)], functools.partial(_plan, arguments))


def _is_aligned(x: Any) -> bool:
    """Whether PyTorch takes the matrix. It tries column-major first."""
    (rows, columns), (down, along) = x.shape[-2:], x.stride()[-2:]
    pitch = along if down == 1 and along >= rows else down if along == 1 and down >= columns else 1
    return bool(pitch * x.itemsize % VECTOR_BYTES == 0 and (x.is_cpu or x.data_ptr() % VECTOR_BYTES == 0))


def _plan(arguments: type[GemmArguments], call: Call, *items: Any) -> Plan:
    return plan_of(arguments.from_call(call, fused(False), len(items) - 1, None), call)


ENTRIES = [Entry("_grouped_mm", _read, _prepare)]
