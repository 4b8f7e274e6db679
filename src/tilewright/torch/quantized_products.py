"""Quantized and grouped products as PyTorch sees them: under autocast, and as nodes of its graphs."""

import functools
from typing import Any

import torch

from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.quant_format import QuantFormat, require_axes
from tilewright.arrays.quantized import Quantized, assemble
from tilewright.ops import grouped
from tilewright.ops import quantized_products as plain
from tilewright.torch.gradients.autocast import is_casting, lowered, without_autocast
from tilewright.torch.gradients.calls import is_traced, needs_gradient
from tilewright.torch.gradients.operators import define
from tilewright.torch.gradients.products import fake_product, output_dtypes
from tilewright.torch.gradients.rule import Tensor, torch_dtype
from tilewright.torch.quantization.functions import REAL, empty_parts, fields_of, format_of

_NO_FORMAT = None, None, False, -1


def quantized_product(names: tuple[str, ...], inputs: tuple[Any, ...], out: Any, *shared: Any, ends: Any = None) -> Any:
    """The result, or `NotImplemented` for a call that is left to the array function. There is no gradient.

    With `ends` the product is grouped, and nothing need be quantized.
    """
    obstacle, operator = ("a quantized product", _OPERATOR) if ends is None else ("a grouped product", _GROUPED)
    if not is_traced():
        needs_gradient(names, inputs, obstacle)
        if out is not None or not is_casting():
            return NotImplemented
        inputs = tuple(map(lowered, inputs))
        with without_autocast():
            return _road(ends)(names, inputs, out, *shared)

    out_dtype, activation, epilogue, extras, kernel, quantize = shared
    a, b, bias = (*inputs, None)[:3]
    tensors = [*_parts(a), *_parts(b), bias, ends]
    named = all(x is None or isinstance(x, str) for x in (activation, kernel))
    simple = out is None and epilogue is None and isinstance(extras, (tuple, list)) and not extras
    if not (named and simple and all(x is None or isinstance(x, torch.Tensor) for x in tensors)):
        return NotImplemented
    if (
        a is None
        or b is None
        or isinstance(out_dtype, (tuple, list))
        or not isinstance(quantize, (QuantFormat, type(None)))
    ):
        return NotImplemented
    needs_gradient(names, inputs, obstacle)
    a, b = lowered(a), lowered(b)
    dtype = torch_dtype(out_dtype, "out_dtype")
    if quantize is None and not isinstance(a, Quantized) and not isinstance(b, Quantized):
        (dtype,) = output_dtypes(a, bias, None, activation, dtype, False)
    dtype = dtype or _default_dtype(a, b)
    if quantize is not None and dtype not in REAL:
        return NotImplemented
    formats = [x.format if isinstance(x, Quantized) else None for x in (a, b)] + [quantize]
    fields = [field for fmt in formats for field in (_NO_FORMAT if fmt is None else fields_of(fmt))]
    tensors = [*_parts(a), *_parts(b), lowered(bias)] + ([] if ends is None else [ends])
    made = operator(tensors, list(a.shape), list(b.shape), names[1] == "weight", activation, dtype, kernel, *fields)
    if quantize is None:
        return made[0]
    shape = tuple(made[-1].shape[:-1])
    return assemble(made[0], made[1], made[2] if quantize.zero_points else None, quantize, shape, REAL[dtype])


def _road(ends: Any) -> Any:
    return plain.quantized_product if ends is None else functools.partial(grouped.product, ends=ends)


def _parts(x: Any) -> tuple[Any, Any, Any]:
    return (x.values, x.scales, x.zero_points) if isinstance(x, Quantized) else (x, None, None)


def _default_dtype(*operands: Any) -> Any:
    wide = [x.dtype for x in operands if not isinstance(x, Quantized) and x.dtype in REAL]
    named = [torch_dtype(x.dtype, "dtype") for x in operands if isinstance(x, Quantized)]
    return [*wide, *named, torch.float32][0]


def _real(tensors: Any, a_shape: Any, b_shape: Any, is_linear: bool, activation: Any, *rest: Any) -> list[Tensor]:
    dtype, kernel, *fields = rest
    of_a, of_b, quantize = (fields[i] and format_of(*fields[i : i + 4]) for i in (0, 4, 8))
    a, b = (
        values if fmt is None else assemble(values, scales, zeros, fmt, tuple(shape), as_dtype("float32"))
        for (values, scales, zeros), fmt, shape in ((tensors[:3], of_a, a_shape), (tensors[3:6], of_b, b_shape))
    )
    bias, ends = (*tensors, None)[6:8]
    inputs = (a, b) if bias is None else (a, b, bias)
    names = ("x", "weight", "bias") if is_linear else ("a", "b") if ends is None else ("x", "w", "bias")
    made = _road(ends)(names[: len(inputs)], inputs, None, dtype, activation, None, (), kernel, quantize)
    if quantize is None:
        return [made]
    return [*(x for x in _parts(made) if x is not None), made.values.new_empty((*made.shape, 0))]


def _imagined(tensors: Any, a_shape: Any, b_shape: Any, is_linear: bool, activation: Any, *rest: Any) -> list[Tensor]:
    """A quantized result ends in an empty tensor that has its shape, which int4's values do not tell."""
    dtype, _, *fields = rest
    a, b = tensors[0].new_empty(a_shape), tensors[0].new_empty(b_shape[1:] if tensors[7:] else b_shape)
    (result,) = fake_product(is_linear, a, b, None, None, activation, dtype, None, False)
    if fields[8] is None:
        return [result]
    require_axes(fmt := format_of(*fields[8:]), result.shape, "the result")
    parts = empty_parts(result, fmt, None)
    return [*parts, parts[0].new_empty((*result.shape, 0))]


_FORMATS = [
    f"{kind} {owner}_{field}"
    for owner in ("a", "b", "out")
    for kind, field in (("str?", "format"), ("int[]?", "block"), ("bool", "zero_points"), ("int", "packed_axis"))
]
_SETTINGS = "bool is_linear", "str? activation", "ScalarType dtype", "str? kernel"
_PARAMETERS = "Tensor?[] tensors", "SymInt[] a_shape", "SymInt[] b_shape", *_SETTINGS, *_FORMATS
_OPERATOR, _GROUPED = (define(name, _PARAMETERS, _real, _imagined) for name in ("quantized_product", "grouped_matmul"))
