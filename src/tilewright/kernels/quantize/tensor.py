"""A kernel loads and stores a quantized tensor, and the rows that it stands for, in masked lines.

A line's `valid` is one bool if the row is made of whole lines, and otherwise one for each lane.
"""

import dataclasses
import operator
from collections.abc import Sequence

from tilewright import lang
from tilewright.arrays.quant_format import QuantFormat
from tilewright.kernels.quantize import rounding
from tilewright.kernels.reduce.layouts import Coordinates
from tilewright.kernels.reduce.reducers import pairwise
from tilewright.lang import Tensor, Value
from tilewright.lang.values import Index, multiple_of

Scaling = tuple[Value, Value | None]  # It holds a block's scale, or the scale's reciprocal, and the zero point.


def line_mask(start: Value, end: Index, lanes: int, whole: bool) -> Value:
    """Gives the `valid` of a line from `start`, in a row that stops at `end`."""
    return (start if whole else start + lang.line(range(lanes))) < end


@lang.function
def load_line(row: Tensor, start: Index, lanes: int, valid: Value) -> Value:
    """The lanes that are not valid are zero."""
    if valid.lanes == 1:
        return row.load(start, lanes, mask=valid)
    if lang.block_size() > 1:
        return lang.line([row.load(start + lane, mask=mask) for lane, mask in enumerate(valid)])
    staged = lang.registers(row.dtype, lanes, fill=0)  # The host's compiler is slow over a branch for each lane.
    for lane in lang.loop(0, _count(valid), unroll=1):
        staged[lane] = row[start + lane]
    return staged.load(0, lanes)


@lang.function
def store_line(row: Tensor, start: Index, x: Value, valid: Value) -> None:
    """Stores the lanes that are valid."""
    if valid.lanes == 1:
        row.store(start, x, mask=valid)
    elif lang.block_size() > 1:
        for i, (element, mask) in enumerate(zip(x, valid, strict=True)):
            row.store(start + i, element, mask=mask)
    else:
        staged = lang.registers(row.dtype, x.lanes)
        staged.store(0, x)
        for lane in lang.loop(0, _count(valid), unroll=1):
            row[start + lane] = staged[lane]


def _count(valid: Value) -> Value:
    return pairwise(operator.add, list(valid))


@dataclasses.dataclass(frozen=True)
class QuantizedTensor:
    """This is a `Quantized` inside a kernel.

    A block's *amax* is a tuple of float32. It holds the largest magnitude or, with zero points, how far the elements
    lie above zero and how far below.
    """

    fmt: QuantFormat
    values: Tensor
    scales: Tensor
    zero_points: Tensor | None

    def amax_terms(self, x: Value) -> tuple[Value, ...]:
        """The maximum of each of these terms over a block is the block's amax."""
        return (x, -x) if self.fmt.zero_points else (abs(x),)

    def scaling(self, amax: Sequence[Value]) -> Scaling:
        if self.fmt.zero_points:
            return rounding.scale_and_zero_for(amax[0], amax[1], self.scales.dtype)
        return rounding.scale_for(amax[0], self.fmt, self.scales.dtype), None

    def store_scaling(self, block: Coordinates, scaling: Scaling, mask: Value | None = None) -> None:
        scale, zero = scaling
        self.scales.store(block, scale, mask=mask)
        if self.zero_points is not None and zero is not None:
            self.zero_points.store(block, zero, mask=mask)

    def store(self, row: Coordinates, start: Index, x: Value, inverse: Value, zero: Value | None, valid: Value) -> None:
        """Quantizes a line into the values."""
        start, _, valid = self._in_storage(start, x.lanes, valid)
        store_line(
            self.values[row], start, rounding.quantize_line(x, inverse, self.fmt, self.scales.dtype, zero), valid
        )

    def load(self, row: Coordinates, start: Index, lanes: int, valid: Value) -> Value:
        """Loads a line of the values, as they are stored."""
        return load_line(self.values[row], *self._in_storage(start, lanes, valid))

    def unpack(self, stored: Value) -> Value:
        """Gives the numbers in what `load` gives."""
        if self.fmt.dtype != "int4":
            return stored
        nibbles = lang.line([half for byte in stored.to(lang.int32) for half in (byte % 16, byte // 16)])
        return nibbles if self.fmt.zero_points else (nibbles ^ 8) - 8

    def _in_storage(self, start: Index, lanes: int, valid: Value) -> tuple[Index, int, Value]:
        """Locates a line among the values, where int4 has two elements to a byte."""
        if self.fmt.dtype != "int4":
            return start, lanes, valid
        factor = max(min(multiple_of(start), lanes), 2)  # Halving by way of this factor keeps the proof of alignment.
        return start // factor * (factor // 2), lanes // 2, lang.line(list(valid)[::2])
