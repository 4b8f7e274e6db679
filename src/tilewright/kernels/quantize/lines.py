"""Lines of a row, and the `Quantized` that they come from or go to.

A line's `valid` is one bool if the row is made of whole lines, and otherwise one for each lane.
"""

import dataclasses
import operator
from typing import Any

from tilewright import lang
from tilewright.arrays.quant_format import QuantFormat
from tilewright.kernels.quantize import rounding
from tilewright.kernels.reduce.reducers import pairwise
from tilewright.lang.values import multiple_of


def lanes_before(start: Any, end: Any, lanes: int, whole: bool) -> Any:
    """The `valid` of a line from `start`, in a row that stops at `end`."""
    return (start if whole else start + lang.line(range(lanes))) < end


@lang.function
def load_line(row: lang.Tensor, start: Any, lanes: int, valid: Any) -> Any:
    """Zero where it is not valid."""
    if valid.lanes == 1:
        return row.load(start, lanes, mask=valid)
    if lang.block_size() > 1:
        return lang.line([row.load(start + lane, mask=mask) for lane, mask in enumerate(valid)])
    staged = lang.registers(row.dtype, lanes, fill=0)  # the host's compiler is slow over a branch for each lane
    for lane in lang.loop(0, _count(valid), unroll=1):
        staged[lane] = row[start + lane]
    return staged.load(0, lanes)


@lang.function
def store_line(row: lang.Tensor, start: Any, x: Any, valid: Any) -> None:
    """Writes the lanes that are valid."""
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


def _count(valid: Any) -> Any:
    return pairwise(operator.add, list(valid))


@dataclasses.dataclass(frozen=True)
class Parts:
    """A `Quantized` inside a kernel.

    A block's *reach* is a tuple of float32: how far its elements lie from zero or, with zero points, above and below
    it. Its *scaling* is its scale and its zero point, which may be None.
    """

    fmt: QuantFormat
    values: lang.Tensor
    scales: lang.Tensor
    zero_points: lang.Tensor | None

    def reach(self, x: Any) -> tuple[Any, ...]:
        """That of single elements. The largest of each term is a block's."""
        return (x, -x) if self.fmt.zero_points else (abs(x),)

    def scaling(self, reach: Any) -> tuple[Any, Any]:
        if self.fmt.zero_points:
            return rounding.scale_and_zero_for(reach[0], reach[1], self.scales.dtype)
        return rounding.scale_for(reach[0], self.fmt, self.scales.dtype), None

    def put_scaling(self, block: tuple[Any, ...], scaling: tuple[Any, Any], mask: Any = None) -> None:
        self.scales.store(block, scaling[0], mask=mask)
        if self.zero_points is not None:
            self.zero_points.store(block, scaling[1], mask=mask)

    def put(self, row: tuple[Any, ...], start: Any, x: Any, inverse: Any, zero: Any, valid: Any) -> None:
        """Quantizes a line into the values."""
        start, _, valid = self._stored(start, x.lanes, valid)
        store_line(self.values[row], start, rounding.narrowed(x, inverse, self.fmt, self.scales.dtype, zero), valid)

    def load(self, row: tuple[Any, ...], start: Any, lanes: int, valid: Any) -> Any:
        """A line of the values, as they are stored."""
        return load_line(self.values[row], *self._stored(start, lanes, valid))

    def unpacked(self, stored: Any) -> Any:
        """The numbers in what `load` gives."""
        if self.fmt.dtype != "int4":
            return stored
        nibbles = lang.line([half for byte in stored.to(lang.int32) for half in (byte % 16, byte // 16)])
        return nibbles if self.fmt.zero_points else (nibbles ^ 8) - 8

    def _stored(self, start: Any, lanes: int, valid: Any) -> tuple[Any, int, Any]:
        """Where a line lies among the values."""
        if self.fmt.dtype != "int4":
            return start, lanes, valid
        factor = max(min(multiple_of(start), lanes), 2)  # in two steps, which keep the proof of alignment
        return start // factor * (factor // 2), lanes // 2, lang.line(list(valid)[::2])
