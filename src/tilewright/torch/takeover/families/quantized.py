"""`_scaled_mm` and `_int_mm`, for the layouts that PyTorch itself takes."""

import functools
from typing import Any, NamedTuple

import torch

import tilewright.kernels.gemm  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.quant_format import WHOLE, QuantFormat
from tilewright.catalog.selection import plan_of
from tilewright.kernels.common import ceil_div
from tilewright.kernels.gemm.quantized.arguments import ScaledGemmArguments, Scheme
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.runtime.call import Call, part_of
from tilewright.runtime.plans import Plan
from tilewright.torch.takeover.entries import Entry, Job, Read, require, retyped, row_major
from tilewright.torch.takeover.families.matmuls import fused, plan_matmul

_E4M3, _E5M2, _HALVES = torch.float8_e4m3fn, torch.float8_e5m2, (torch.bfloat16, torch.float16)
_BLOCK = 128
_FINE, _COARSE = (1, _BLOCK), (_BLOCK, _BLOCK)

Block = tuple[int, int] | None  # The sizes are along (outer, K).


class _Settings(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    out: Any
    has_bias: bool


def _read_scaled(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Read:
    """float8 travels as bytes, since no other operator may be given it."""
    require(scale_result is None, "a scale for the result is not supported")
    require(a.dtype in (_E4M3, _E5M2) and b.dtype in (_E4M3, _E5M2), "a dtype other than e4m3 or e5m2 is not supported")
    factors, biases = (a.view(torch.uint8), b.view(torch.uint8)), () if bias is None else (bias,)
    settings = _Settings(a.dtype, b.dtype, out_dtype, bias is not None)
    return settings, (*factors, *biases, scale_a, scale_b)


def _prepare_scaled(settings: _Settings, a: torch.Tensor, b: torch.Tensor, *others: Any) -> Job:
    (*biases, scale_a, scale_b), (m, n, k) = others, _sizes(a, b)
    require(settings.out in (*_HALVES, torch.float32), "such a dtype for the result is not supported")
    require(_is_row_major(a) and _is_row_major(b.T) and n % 16 == k % 16 == 0, "such a layout is not supported")
    require(scale_a.dtype is scale_b.dtype is torch.float32, "a scale that is not float32 is not supported")
    for bias in biases:
        fits = bias.shape == (n,) and bias.is_contiguous() and bias.data_ptr() % VECTOR_BYTES == 0
        require(fits and bias.dtype is settings.out and bias.dtype in _HALVES, "such a bias is not supported")
    of_a, of_b = _blocks(scale_a, scale_b, m, n, k)
    if a.is_cuda:
        capability = torch.cuda.get_device_capability(a.device)
        require(capability == (9, 0) or (capability >= (8, 9) and of_a is None), "such a GPU is not supported")
    require(a.is_cuda or of_a is None, "more than one scale on the CPU is not supported")
    require(settings.b is _E4M3 or (settings.a is _E4M3 and of_a is None), "e5m2 for b is not supported here")
    require(of_a != (1, WHOLE) or settings.out in _HALVES, "float32 from scales for each row is not supported")
    require(not biases or of_a not in (_FINE, _COARSE), "a bias with blocks of scales is not supported")
    formats = QuantFormat(settings.a, of_a), QuantFormat(settings.b, of_b).mT
    schemes = tuple(Scheme(fmt, as_dtype(settings.out), False) for fmt in formats)
    return Job([row_major((m, n), settings.out)], functools.partial(_plan_scaled, schemes, settings.has_bias))


def _blocks(scale_a: torch.Tensor, scale_b: torch.Tensor, m: int, n: int, k: int) -> tuple[Block, Block]:
    """What the scales stand for. PyTorch tries these in the same order."""
    if scale_a.numel() == scale_b.numel() == 1 and max(scale_a.dim(), scale_b.dim()) <= 2:
        return None, None
    require(scale_a.dim() == scale_b.dim() == 2, "such a shape of scales is not supported")
    if (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)) and scale_a.is_contiguous() and scale_b.is_contiguous():
        return (1, WHOLE), (1, WHOLE)
    pairs = (_COARSE, _FINE), (_FINE, _COARSE), (_FINE, _FINE)
    found = [(x, y) for x, y in pairs if _has_blocks(scale_a, x, m, k) and _has_blocks(scale_b.T, y, n, k)]
    require(found, "such a layout of scales is not supported")
    return found[0]


def _has_blocks(scales: Any, block: tuple[int, int], outer: int, k: int) -> bool:
    """cuBLAS wants fine scales along the outer axis and coarse ones along K, in whole vectors."""
    rows, steps = ceil_div(outer, block[0]), k // _BLOCK
    dense, length = (scales.T, rows) if block == _FINE else (scales, steps)
    whole = k % _BLOCK == length % 4 == scales.data_ptr() % VECTOR_BYTES == 0
    return bool(whole and scales.shape == (rows, steps) and dense.is_contiguous())


def _plan_scaled(schemes: tuple[Scheme, ...], has_bias: bool, call: Call, *items: Any) -> Plan:
    *inputs, out = items
    for slot, scheme in enumerate(schemes):
        inputs[slot] = retyped(inputs[slot], scheme.format.storage)
    part, fusion = part_of(call, *inputs, out), fused(has_bias)
    return plan_of(ScaledGemmArguments.from_call(part, fusion, len(inputs), None, schemes=schemes), call)


def _prepare_integers(_: None, a: torch.Tensor, b: torch.Tensor) -> Job:
    require(a.dtype is b.dtype is torch.int8, "a dtype other than int8 is not supported")
    m, n, k = _sizes(a, b)
    suits = m > 16 and n % 8 == k % 8 == 0 and _is_row_major(a) and _is_row_major(b.T)
    require(suits or a.is_cpu, "such a layout is not supported")
    return Job([row_major((m, n), torch.int32)], functools.partial(plan_matmul, fused(False)), needs_contiguous=True)


def _sizes(a: torch.Tensor, b: torch.Tensor) -> tuple[int, int, int]:
    require(a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0], "the shapes do not match")
    return a.shape[0], b.shape[1], a.shape[1]


def _is_row_major(x: torch.Tensor) -> bool:
    """Says whether the rows of bytes start on whole vectors, and do not overlap."""
    pitch, step = x.stride()
    return bool(step == 1 and pitch >= x.shape[1] and pitch % VECTOR_BYTES == x.data_ptr() % VECTOR_BYTES == 0)


ENTRIES = [
    Entry("_scaled_mm", _read_scaled, _prepare_scaled),
    Entry("_int_mm", lambda a, b: (None, (a, b)), _prepare_integers, plain=2),
]
