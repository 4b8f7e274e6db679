"""`mm` and `bmm`, with or without a term to add, and `_grouped_mm` for groups of rows and for plain batches."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import tilewright.kernels.gemm.grouped.kernel  # noqa: F401  (registers the kernels)
from tilewright.arrays.frameworks.pytorch_private import bf16_reduction, fp16_reduction, fp32_precision
from tilewright.arrays.view import contiguous_strides
from tilewright.base.options import options
from tilewright.catalog.arguments.axes import broadcast_shapes
from tilewright.catalog.selection import plan_of
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.epilogue import Fusion, fusion_of
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments
from tilewright.lang.keys import key_of
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.values import Value
from tilewright.ops.matmul.rules import matmul_shape
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan
from tilewright.torch.takeover.entries import Entry, Job, Layout, Read, require, row_major
from tilewright.torch.takeover.rules import class_of, require_fit

# PyTorch's setting for the matmuls of each dtype. Every call reads it, since a program may change it at any time.
_SETTINGS: dict[Any, Callable[[], Any]] = {
    torch.float32: functools.partial(fp32_precision, "cuda", "matmul"),
    torch.bfloat16: bf16_reduction,
    torch.float16: fp16_reduction,
}
_setting_reader = _SETTINGS.get
_GROUPED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _read(a: torch.Tensor, b: torch.Tensor) -> Read:
    return _setting_reader(a.dtype, bool)(), (a, b)


def _prepare(rank: int, precision: Any, a: torch.Tensor, b: torch.Tensor) -> Job:
    """The job is `a @ b`, where both have `rank` axes."""
    return Job([row_major(_shape(rank, precision, a, b), a.dtype)], functools.partial(plan_matmul, fused(False)))


def _read_with_term(term: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any) -> Read:
    precision = _setting_reader(a.dtype, bool)()
    if not scales:
        return (precision, None), (a, b, term)
    alpha, beta = scales.get("alpha", 1), scales.get("beta", 1)
    return (precision, (alpha == 0, beta == 0, class_of(alpha), class_of(beta))), (a, b, term, alpha, beta)


def _prepare_with_term(rank: int, settings: tuple[Any, Any], a: Any, b: Any, term: Any, *scales: float) -> Job:
    """The job is `beta * term + alpha * (a @ b)`."""
    shape = _shape(rank, settings[0], a, b)
    require(term.dtype is a.dtype, "the tensors differ in dtype")
    require(broadcast_shapes(shape, tuple(term.shape)) == shape, "the shapes do not broadcast")
    for scale in scales:
        require_fit(scale, a.dtype)
    require(not scales or scales[0] != 0, "alpha is zero")
    fusion = fused(False, _scaled_sum if scales[1] != 0 else _scaled) if scales else fused(True)
    return Job([row_major(shape, a.dtype)], functools.partial(plan_matmul, fusion), (2,))


def _shape(rank: int, precision: Any, a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    require(a.dtype is b.dtype, "the tensors differ in dtype")
    require(a.is_floating_point(), f"{a.dtype} is not supported")
    fits = a.dim() == b.dim() == rank and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    require(fits, "the shapes do not match")
    if a.dtype is torch.float32 and a.is_cuda:
        require((precision == "tf32") == options.allow_tf32, "options.allow_tf32 differs from PyTorch's setting")
    if a.itemsize == 2:
        # The program wants a row's bits not to depend on M, so one library must compute them for every M.
        _, allows_split_k = precision
        require(allows_split_k, "PyTorch's settings forbid split-K")
    return matmul_shape(a.shape, b.shape)


def _scaled(total: Value, term: Value, alpha: Value, beta: Value) -> Value:
    """With a beta of 0, even a NaN in the term is ignored."""
    return total * alpha


def _scaled_sum(total: Value, term: Value, alpha: Value, beta: Value) -> Value:
    return total * alpha + term * beta


@functools.cache
def fused(has_bias: bool, epilogue: Any = None) -> Fusion:
    """What follows a matmul: a bias, or an epilogue of a term and two scales, or nothing."""
    return fusion_of(has_bias, None, epilogue, epilogue and key_of(epilogue, "epilogue"), 3 if epilogue else 0)


def plan_matmul(fusion: Fusion, call: Call, *items: Any, arguments: type[GemmArguments] = GemmArguments) -> Plan:
    """The call's values are in the order of `tw.linear`'s, which tuning counts on."""
    return plan_of(arguments.from_call(call, fusion, len(items) - 1, None), call)


def _read_grouped(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Read:
    require(bias is None, "a bias is not supported")
    precision, values = _read(a, b)
    return (precision, out_dtype, offs is None), values if offs is None else (a, b, offs)


def _prepare_grouped(settings: tuple[Any, Any, bool], a: Any, b: Any, offs: Any = None) -> Job:
    precision, out_dtype, _ = settings
    require(a.dtype in _GROUPED_DTYPES, f"{a.dtype} is not supported")
    require(out_dtype in (None, a.dtype), "another dtype for the result is not supported")
    require((a.dim(), b.dim()) == (3 if offs is None else 2, 3), "a group along K or N is not supported")
    require(_is_aligned(a) and _is_aligned(b), "a matrix that is not aligned to 16 bytes is not supported")
    if offs is not None:
        require(offs.dtype is torch.int32 and offs.shape == b.shape[:1], "the arguments are not valid together")
        require(a.stride(1) == 1, "grouping a column-major matrix is not supported")
    shape = _shape(3, precision, a if offs is None else a.expand(len(b), -1, -1), b)
    *outer, n = shape = shape if offs is None else shape[1:]
    padded = contiguous_strides((*outer, n + -n % (VECTOR_BYTES // a.itemsize)))
    arguments = GemmArguments if offs is None else GroupedArguments
    return Job([Layout(shape, padded, a.dtype)], functools.partial(plan_matmul, fused(False), arguments=arguments))


def _is_aligned(x: torch.Tensor) -> bool:
    """Whether PyTorch takes the matrix. It tries column-major first."""
    (rows, columns), (down, along) = x.shape[-2:], x.stride()[-2:]
    pitch = along if down == 1 and along >= rows else down if along == 1 and down >= columns else 1
    return bool(pitch * x.itemsize % VECTOR_BYTES == 0 and (x.is_cpu or x.data_ptr() % VECTOR_BYTES == 0))


ENTRIES = [
    Entry("mm", _read, functools.partial(_prepare, 2)),
    Entry("bmm", _read, functools.partial(_prepare, 3)),
    Entry("addmm", _read_with_term, functools.partial(_prepare_with_term, 2), repeats_self=True),
    Entry("baddbmm", _read_with_term, functools.partial(_prepare_with_term, 3), repeats_self=True),
    Entry("_grouped_mm", _read_grouped, _prepare_grouped),
]
