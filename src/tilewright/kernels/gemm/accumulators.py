"""Accumulators: how the products of successive steps add up. One is made for each output tile."""

from typing import Any, ClassVar

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.gemm.fragments import FragmentLayout
from tilewright.kernels.gemm.geometry import Place, divide
from tilewright.kernels.gemm.readers import read_line
from tilewright.lang.math import isfinite
from tilewright.lang.values import Index, where


class PlainAccumulator:
    """The tile adds every step's products to `sums`, which end as the `total`. They start as `initial`, if any."""

    settles: ClassVar[bool] = False  # whether `settle` must follow each step

    def __init__(self, layout: FragmentLayout, dtype: DType, place: Place, initial: int | None) -> None:
        self.layout, self.place = layout, place
        self.sums = self.total = lang.registers(dtype, layout.shape, initial)

    def continues(self, step: Index) -> Any:
        """Whether that step adds to `sums`, for a tile that could overwrite them instead."""
        return step > 0

    def settle(self, k: Index) -> None:
        """Takes the products of the step that started at `k`."""


class PromotedAccumulator(PlainAccumulator):
    """Each step starts from zero, and is then added to the total. Tensor cores keep too few bits of a long FP8 sum."""

    settles = True

    def __init__(self, layout: FragmentLayout, dtype: DType, place: Place, initial: int | None) -> None:
        super().__init__(layout, dtype, place, initial)
        self.total = lang.registers(dtype, layout.shape, 0)

    def continues(self, step: Index) -> Any:
        return False

    def settle(self, k: Index) -> None:
        def visit(row: Index, column: Index) -> None:
            for line in range(self.layout.stack):
                index, lanes = (row, column, line, 0), self.layout.lanes
                total, rest = self.add(self.total.load(index, lanes), self.sums.load(index, lanes), index[:3], k)
                self.total.store(index, total)
                self.sums.store(index, rest if isinstance(rest, lang.Value) else lang.line([rest] * lanes))

        self.layout.for_each(visit)

    def add(self, total: lang.Value, partial: lang.Value, index: Any, k: Index) -> tuple[lang.Value, Any]:
        """A line's new total, and what its next step starts from."""
        return total + partial, 0


class CompensatedAccumulator(PromotedAccumulator):
    """Each step starts from what rounding has dropped so far, so the error does not grow with K."""

    def __init__(self, layout: FragmentLayout, dtype: DType, place: Place, initial: int | None) -> None:
        super().__init__(layout, dtype, place, 0)

    def continues(self, step: Index) -> Any:
        return True

    def add(self, total: lang.Value, partial: lang.Value, index: Any, k: Index) -> tuple[lang.Value, Any]:
        after = total + partial
        return after, where(isfinite(after), partial - (after - total), 0)


class Scales:
    """A tensor of (..., outer blocks, K blocks), with a scale for each `block` of (outer, K) of an operand."""

    def __init__(self, tensor: lang.Tensor, block: tuple[int, int]) -> None:
        self.tensor, self.block = tensor, block

    def of(self, place: Place, outer: Index, k: Index) -> lang.Value:
        """The scale of one element, or zero outside the operand."""
        index = *place.batch, divide(outer, self.block[0])[0], divide(k, self.block[1])[0]
        return read_line(self.tensor, index, 1).to(lang.float32)


class ScaledAccumulator(PromotedAccumulator):
    """Multiplies each step's products by the operands' scales. A step must not span two blocks of K.

    Bind `a` and `b` with `functools.partial`.
    """

    def __init__(self, *arguments: Any, a: Scales | None = None, b: Scales | None = None) -> None:
        super().__init__(*arguments)
        self._a, self._b = a, b

    def add(self, total: lang.Value, partial: lang.Value, index: Any, k: Index) -> tuple[lang.Value, Any]:
        place, (row, column) = self.place, self.layout.position(*index)
        scale: Any = 1.0 if self._a is None else self._a.of(place, place.row + row, k)
        if self._b is not None:
            lanes = 1 if self._b.block[0] % partial.lanes == 0 else partial.lanes
            scale = scale * lang.line([self._b.of(place, place.column + column + i, k) for i in range(lanes)])
        return total + partial * scale, 0
