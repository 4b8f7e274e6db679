"""Quantizing and dequantizing as nodes of PyTorch's graphs. Neither has a gradient.

As in `tilewright.torch.functions`, one that gives `NotImplemented` leaves the call to the array function.
"""

from typing import Any

import torch

from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.quant_format import QuantFormat, require_axes
from tilewright.arrays.quantized import PARTS, REAL_DTYPES, Quantized, assemble
from tilewright.kernels.quantize.arguments import QUANTIZE, Conversion
from tilewright.ops import quantize as plain
from tilewright.torch.gradients.calls import is_traced, needs_gradient
from tilewright.torch.gradients.operators import define
from tilewright.torch.gradients.rule import Tensor, torch_dtype

_FORMAT = "str dtype", "int[]? block", "bool has_zero_points", "int packed_axis"
REAL = {torch_dtype(dtype, "dtype"): dtype for dtype in REAL_DTYPES}


def quantized(
    function: str, inputs: tuple[Any, ...], fmt: Any, scale_dtype: Any, out_dtype: Any, out: Any, kernel: Any
) -> Any:
    """`ops.quantize.quantized`."""
    tensors, eps = (inputs, 0.0) if function == QUANTIZE else (inputs[:-1], inputs[-1])
    if not (isinstance(fmt, QuantFormat) and _suits_a_graph(tensors, out, kernel)):
        return NotImplemented
    x, dtype = tensors[0], torch_dtype(out_dtype, "out_dtype") or tensors[0].dtype
    if dtype not in REAL:
        return NotImplemented
    needs_gradient(Conversion(function, fmt).inputs[: len(tensors)], tensors, "quantizing")
    made = _QUANTIZE(function, list(tensors), eps, torch_dtype(scale_dtype, "scale_dtype"), kernel, *fields_of(fmt))
    q = assemble(made[0], made[1], made[2] if fmt.zero_points else None, fmt, tuple(x.shape), REAL[dtype])
    return (q, made[-1]) if function == "add_rms_norm" else q


def dequantize(q: Quantized, out_dtype: Any, out: Any, kernel: Any) -> Any:
    """`Quantized.dequantize`."""
    tensors = q.values, q.scales, q.zero_points
    if not _suits_a_graph(tensors, out, kernel):
        return NotImplemented
    needs_gradient(PARTS, tensors, "dequantizing")
    dtype = torch_dtype(q.dtype if out_dtype is None else out_dtype, "out_dtype")
    return _DEQUANTIZE(*tensors, list(q.shape), dtype, kernel, *fields_of(q.format))[0]


def _suits_a_graph(tensors: tuple[Any, ...], out: Any, kernel: Any) -> bool:
    are_tensors = tensors[0] is not None and all(x is None or isinstance(x, torch.Tensor) for x in tensors)
    return is_traced() and are_tensors and out is None and (kernel is None or isinstance(kernel, str))


def fields_of(fmt: QuantFormat) -> tuple[Any, ...]:
    """A format in the types of a schema."""
    return fmt.dtype, None if fmt.block is None else list(fmt.block), fmt.zero_points, fmt.packed_axis


def format_of(dtype: str, block: Any, zero_points: bool, packed_axis: int) -> QuantFormat:
    """The inverse of `fields_of`."""
    return QuantFormat(dtype, block, zero_points=zero_points, packed_axis=packed_axis)


def _quantize(function: str, tensors: Any, eps: Any, scale_dtype: Any, kernel: Any, *fields: Any) -> list[Tensor]:
    inputs = (*tensors, *[float(eps)] * (function != QUANTIZE))
    made = plain.quantized(function, inputs, format_of(*fields), scale_dtype, None, None, kernel)
    q, *others = made if isinstance(made, tuple) else (made,)
    return [x for x in (q.values, q.scales, q.zero_points, *others) if x is not None]


def _fake_quantize(function: str, tensors: Any, eps: Any, scale_dtype: Any, kernel: Any, *fields: Any) -> list[Tensor]:
    x, fmt = tensors[0], format_of(*fields)
    require_axes(fmt, x.shape, "x")
    made = empty_parts(x, fmt, scale_dtype)
    if function == "add_rms_norm":
        made.append(x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, tensors[1].dtype)))
    return made


def empty_parts(x: Tensor, fmt: QuantFormat, scale_dtype: Any) -> list[Tensor]:
    """The arrays that quantizing `x` would give, not initialized."""
    each = (torch_dtype(scale_dtype, "scale_dtype") or torch.float32, torch.uint8)[: 1 + fmt.zero_points]
    values = x.new_empty(fmt.values_shape(x.shape), dtype=torch_dtype(fmt.storage, "dtype"))
    return [values, *(x.new_empty(fmt.scales_shape(x.shape), dtype=dtype) for dtype in each)]


def _dequantize(values: Any, scales: Any, zeros: Any, shape: Any, dtype: Any, kernel: Any, *fields: Any) -> Any:
    q = assemble(values, scales, zeros, format_of(*fields), tuple(shape), as_dtype(dtype))
    return [q.dequantize(kernel=kernel)]


_QUANTIZE = define(
    "quantize",
    ("str function", "Tensor?[] tensors", "Scalar eps", "ScalarType? scale_dtype", "str? kernel", *_FORMAT),
    _quantize,
    _fake_quantize,
)
_DEQUANTIZE = define(
    "dequantize",
    (
        *("Tensor values", "Tensor scales", "Tensor? zero_points"),
        *("SymInt[] shape", "ScalarType out_dtype", "str? kernel", *_FORMAT),
    ),
    _dequantize,
    lambda values, scales, zeros, shape, dtype, *_: [values.new_empty(shape, dtype=dtype)],
)
