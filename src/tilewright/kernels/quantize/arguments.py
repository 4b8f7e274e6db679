"""The arguments of quantizing, with or without a norm before it, and of dequantizing."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType, promote
from tilewright.arrays.quant_format import SCALE_DTYPES, WHOLE, QuantFormat, require_axes
from tilewright.arrays.quantized import PARTS, REAL_DTYPES, Quantized, is_odd, require_blocks
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.axes import merge_axes
from tilewright.catalog.arguments.base import Stated
from tilewright.catalog.arguments.outputs import check_output
from tilewright.kernels.quantize.tiles import SCALES_ORDER
from tilewright.kernels.reduce.arguments import COLUMN, FULL, SIGNATURES, Role, RowArguments, Signature, checked_operand
from tilewright.runtime.call import Allocation, Call, array_at, describe

QUANTIZE, DEQUANTIZE, NORMS = "quantize", "dequantize", ("rms_norm", "add_rms_norm", "layer_norm")
STATISTICS = "mean", "rstd"
LONGEST_FUSED_BLOCK = 512

_OF_ROWS = Signature({"x": Role(FULL)}, {"out": Role(FULL)})
_OF_BLOCKS = _OF_ROWS._replace(reduces=False)


class Conversion(NamedTuple):
    """What is asked for. `odd` is of int4's length. `dtype` is that of the new scales, or of the dequantized array.

    In `training`, a norm of a matrix also gives its statistics, and all its outputs are new.
    """

    function: str
    fmt: QuantFormat
    odd: bool = False
    dtype: DType | None = None
    training: bool = False

    @property
    def is_norm(self) -> bool:
        return self.function in SIGNATURES

    @property
    def statistics(self) -> tuple[str, ...]:
        return tuple(x for x in STATISTICS if self.training and x in SIGNATURES[self.function].outputs)

    @property
    def inputs(self) -> tuple[str, ...]:
        return PARTS if self.function == DEQUANTIZE else tuple(SIGNATURES.get(self.function, _OF_ROWS).inputs)

    @property
    def outputs(self) -> tuple[str, ...]:
        parts = ("out",) if self.function == DEQUANTIZE else PARTS[: 2 + self.fmt.zero_points]
        return (*parts, "summed") if self.function == "add_rms_norm" else (*parts, *self.statistics)

    @property
    def names(self) -> list[str]:
        """What errors call the values."""
        return [*self.inputs, *(f"out.{x}" if x in PARTS else x for x in self.outputs)]


class QuantizeArguments(RowArguments):
    """Quantizes the array `x` into the `Quantized` `out`, or dequantizes the `Quantized` `x` into the array `out`.

    `norm` is "rms_norm", "add_rms_norm" or "layer_norm" to quantize that of `x`. `inputs` are then its others, by their
    names in the array function, and `out` is a pair for "add_rms_norm".

    The operands of a `Quantized` are "values", "scales" and "zero_points". Kernels see a `shape` of two or more axes,
    as few as the strides allow, and a `format` that packs along the last. `values` has every input and output by name.
    """

    name = "quantize"

    # Tilewright's own kernels also read these.
    conversion: Conversion
    vectorized_operands: list[str]  # These are all but the scales, the zero points and the statistics.
    has_unit_strides: bool  # All of those are contiguous along the last axis.

    def __init__(
        self,
        x: Any,
        out: Any,
        *,
        norm: str | None = None,
        divisibility: Stated = None,
        alignment: Stated = None,
        **inputs: Any,
    ) -> None:
        if norm is not None and (norm not in NORMS or isinstance(x, Quantized)):
            raise ArgumentError(f"norm is {norm!r}; it must be one of {', '.join(NORMS)}, and x an array")
        values: tuple[Any, ...]
        if isinstance(x, Quantized):
            conversion, values = Conversion(DEQUANTIZE, x.format, is_odd(x)), (x.values, x.scales, x.zero_points, out)
        else:
            q, outputs = taken_apart(out, norm or QUANTIZE)
            conversion = Conversion(norm or QUANTIZE, q.format, is_odd(q))
            values = x, *map(inputs.get, conversion.inputs[1:]), *outputs
        if unknown := inputs.keys() - set(conversion.inputs[1:] if norm else ()):
            raise ArgumentTypeError(f"{conversion.function} does not take {', '.join(sorted(unknown))}")
        self._ask(conversion)
        self._build(values, conversion.names, divisibility, alignment)

    def _ask(self, conversion: Conversion) -> None:
        function, fmt = conversion[:2]
        if conversion.is_norm and not is_by_rows(fmt):
            raise ArgumentError(
                f"quantize is {fmt}, and {function} gives a scale for each row, block=(1, -1), or for up to "
                f"{LONGEST_FUSED_BLOCK} elements of it, in whole bytes; pass its plain result to tw.quantize"
            )
        super()._ask(conversion)
        self.conversion, self.format = conversion, fmt.mT if fmt.packed_axis == -2 else fmt
        self.signature = SIGNATURES.get(function, _OF_ROWS if self.format.block == (1, WHOLE) else _OF_BLOCKS)

    def _settings_key(self) -> Hashable:
        return self.conversion

    def _read(self, call: Call, count: int) -> None:
        conversion = self.conversion
        first, read = len(conversion.inputs), self._read_quantized if self.function == DEQUANTIZE else self._read_real
        read(call, count == first + 1 and call.items[first] is None)
        items = dict(zip(conversion.inputs + conversion.outputs, call.items, strict=False))
        self.output_slots = range(first, len(items))
        self.is_empty = all(0 in items[name].shape for name in conversion.outputs)
        self.values = dict.fromkeys(PARTS) | items
        self._arrange()
        self.operands = {name: x for name, x in self.values.items() if type(x) is View}
        self.rows, self.size = math.prod(self.shape[:-1]), self.shape[-1]
        self.vectorized_operands = [name for name in self.operands if name not in (*PARTS[1:], *STATISTICS)]
        self.has_unit_strides = all(self.operands[name].strides[-1] == 1 for name in self.vectorized_operands)
        types = tuple([(name, x.dtype) for name, x in self.values.items() if x is not None])
        self.kind = self.name, self.function, self.format, types, len(self.shape), self.has_unit_strides

    def _read_real(self, call: Call, allocates: bool) -> None:
        (function, fmt, odd, dtype, training), roles = self.conversion, self.signature.inputs
        inputs = {name: checked_operand(call, slot, role) for slot, (name, role) in enumerate(roles.items())}
        x, first = array_of(call, 0, REAL_DTYPES), len(inputs)
        parts = infer_parts(shape := x.shape, fmt, dtype, "x")
        for name, view in inputs.items():
            wanted = shape[-1:] if roles[name].extent == COLUMN else shape
            if type(view) is View and view.shape not in (wanted, (1,) * (len(shape) - len(wanted)) + wanted):
                raise ArgumentError(f"{name} has shape {view.shape}; for x of shape {shape} it must be {wanted}")
        if allocates:
            if training:
                parts[1] = parts[1]._replace(order=SCALES_ORDER)
            for part in parts:
                call.allocate(*part)
            for _ in self.conversion.statistics:
                call.allocate((*shape[:-1], 1), dtypes.float32)
            if function == "add_rms_norm":
                call.allocate(shape, promote(x.dtype, inputs["residual"].dtype))
            return
        if (theirs := shape_of_parts(call, first, first + 1, fmt, odd)) != shape:
            raise ArgumentError(f"out has shape {theirs}, and the result has {shape}")
        if dtype not in (None, call.items[first + 1].dtype):
            raise ArgumentTypeError(f"out.scales is {call.items[first + 1].dtype}, and scale_dtype is {dtype}")
        for slot, name in enumerate(self.conversion.outputs, first):
            if name == "summed":
                check_output(call, array_of(call, slot, REAL_DTYPES), shape, (0, 1))
            else:
                check_output(call, call.items[slot], call.items[slot].shape, ())

    def _read_quantized(self, call: Call, allocates: bool) -> None:
        _, fmt, odd, dtype, _ = self.conversion
        shape = shape_of_parts(call, 0, 1, fmt, odd)
        if allocates and dtype is not None:
            call.allocate(shape, dtype)
        else:
            check_output(call, array_of(call, len(PARTS), REAL_DTYPES if dtype is None else (dtype,)), shape, ())

    def _arrange(self) -> None:
        """Brings the arrays to the axes that kernels see."""
        views, block = {name: x for name, x in self.values.items() if type(x) is View}, self.format.block
        for name in views.keys() & {"weight", "bias"}:
            self.values[name] = (column := views.pop(name)).restrided(column.shape[-1:], column.strides[-1:])
        single = {name: views.pop(name) for name in PARTS[1:] if name in views and block is None}
        for name, view in views.items():
            while len(view.shape) < 2:
                view = view.with_axis(0)
            views[name] = view.transposed() if self.conversion.fmt.packed_axis == -2 else view
        inner = 1 if block is None or block[0] == 1 else 2
        outer = [x.restrided(x.shape[:-inner], x.strides[:-inner]) for x in views.values()]
        for (name, x), front in zip(views.items(), merge_axes(outer, outer[0]), strict=True):
            kept = slice(inner == 2 and front.shape == (1,), None)
            self.values[name] = x.restrided(
                front.shape[kept] + x.shape[-inner:], front.strides[kept] + x.strides[-inner:]
            )
        self.shape: tuple[int, ...] = self.values["out" if self.function == DEQUANTIZE else "x"].shape
        for name, x in single.items():
            self.values[name] = x.restrided((1,) * len(self.shape), (0,) * len(self.shape))


def infer_parts(shape: Sequence[int], fmt: QuantFormat, scale_dtype: Any, name: str) -> list[Allocation]:
    """The arrays that quantizing the array `name` gives: values, scales and any zero points. Sizes may be symbolic."""
    require_axes(fmt, shape, name)
    values = Allocation(fmt.values_shape(shape), fmt.storage)
    scales = Allocation(fmt.scales_shape(shape), dtypes.as_dtype(scale_dtype or dtypes.float32, "scale_dtype"))
    return [values, scales, Allocation(scales.shape, dtypes.uint8)] if fmt.zero_points else [values, scales]


def is_by_rows(fmt: QuantFormat) -> bool:
    """Whether a kernel that takes each row by itself can give this format."""
    if fmt.block is None or fmt.block[0] != 1 or fmt.packed_axis != -1:
        return False
    length = fmt.block[1]
    return length == WHOLE or (length <= LONGEST_FUSED_BLOCK and not (fmt.dtype == "int4" and length % 2))


def taken_apart(out: Any, function: str) -> tuple[Quantized, tuple[Any, ...]]:
    """The `Quantized` in what is given as `out`, and all the arrays there."""
    q = out
    others: list[Any] = []
    if function == "add_rms_norm":
        if not isinstance(out, tuple | list) or len(out) != 2 or out[1] is None:
            raise ArgumentError("out must be a pair: a Quantized, and an array for the sum")
        q, *others = out
    if not isinstance(q, Quantized):
        raise ArgumentTypeError(f"out is {describe(q)}; it must be a tw.Quantized")
    return q, (*(q.values, q.scales, q.zero_points)[: 2 + q.format.zero_points], *others)


def shape_of_parts(call: Call, values: int, scales: int, fmt: QuantFormat, odd: bool) -> tuple[int, ...]:
    """Checks the `Quantized` at these slots, whose zero points follow its scales. Returns the shape it stands for."""
    require_axes(fmt, stored := array_of(call, values, (fmt.storage,), fmt).shape, call.names[values])
    shape = fmt.logical_shape(stored, odd)
    for slot, allowed in enumerate((SCALE_DTYPES, (dtypes.uint8,))[: 1 + fmt.zero_points], scales):
        require_blocks(fmt, shape, array_of(call, slot, allowed, fmt).shape, call.names[slot])
    return shape


def array_of(call: Call, slot: int, allowed: Sequence[DType], fmt: QuantFormat | None = None) -> View:
    """The view at `slot`, if its dtype is `allowed`. `fmt` is that of the `Quantized` that it is part of, if any."""
    if (view := array_at(call, slot)).dtype not in allowed:
        demand = f", and {fmt} needs" if fmt else "; it must be"
        raise ArgumentTypeError(f"{call.names[slot]} is {view.dtype}{demand} {' or '.join(map(str, allowed))}")
    return view
