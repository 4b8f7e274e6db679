"""Adds up the epilogue's last result along each row, in the registers of wgmma's layout, and stores only the sums."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.common import is_constant, pinned
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.epilogue import Fragments, PerRow
from tilewright.kernels.gemm.mainloops.base import PlainAccumulator
from tilewright.kernels.reduce.reducers import warp_reduce
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, QUAD
from tilewright.lang.functions import callee
from tilewright.lang.values import Index, where

SUMMED_COLUMNS = 64  # Each sum covers this many columns, which every tile's width is a multiple of.
_FRAGMENTS = SUMMED_COLUMNS // FRAGMENT_WIDTH


class _RowSums:
    """One thread's running sums in a work tile. The store must ask for each row's fragments from left to right."""

    def __init__(self, accumulator: PlainAccumulator, sums: lang.Tensor) -> None:
        self._layout, self._work, self._sums = accumulator.layout, accumulator.work, sums
        self._end: Any = sums.shape[0] if accumulator.work.end is None else accumulator.work.end
        self._columns = accumulator.params.epilogue.outputs[0].shape[-1]
        self._totals = lang.registers(lang.float32, self._layout.lines, 0)

    @lang.function
    def add(self, row: Index, column: Index, line: int, lane: int, term: lang.Value) -> None:
        top, left = self._layout.position(row, column, line)
        top, left = self._work.row + top, self._work.column + left
        self._totals[line] = pinned(self._totals[line] + where(left + lane < self._columns, term, 0))
        if lane == self._layout.lanes - 1 and column % _FRAGMENTS == _FRAGMENTS - 1:
            total, part = warp_reduce(operator.add, self._totals[line], QUAD), left // SUMMED_COLUMNS
            is_stored = (top < self._end) & (part < self._sums.shape[1]) & (lang.lane_index() % QUAD == 0)
            self._sums.store((top, part), total, mask=is_stored)
            self._totals[line] = 0


class _Summing(Composition):
    """Each of its accumulators' values comes with the function that adds a term to that row's sum."""

    def multiply_under(self, gating: Any, a: Any, b: Any, outputs: Any, epilogue: Any, *others: Any) -> None:
        def summed(pair: tuple[lang.Value, Callable[[lang.Value], None]], *extras: Any) -> tuple[Any, ...]:
            *results, term = callee(epilogue)(pair[0], *extras)
            pair[1](term)
            return tuple(results)

        super().multiply_under(gating, a, b, outputs, summed, *others)


def per_row(extras: Sequence[Any]) -> list[Any]:
    """Returns an epilogue's arguments, such that a column of numbers is read once for each row."""
    return [PerRow(x) if isinstance(x, lang.Tensor) and is_constant(x.strides[-1], 0) else x for x in extras]


def with_row_sums(composition: Composition, sums: lang.Tensor) -> Composition:
    """Returns the composition that writes the sums to a matrix. It is made inside a kernel."""

    class Accumulator(composition.accumulator):  # type: ignore[name-defined,misc]
        def fragments(self) -> Fragments:
            (layout, values), add = super().fragments(), _RowSums(self, sums).add

            def pairs(row: Index, column: Index, line: Any) -> list[Any]:
                found = enumerate(values(row, column, line))
                return [(x, functools.partial(add, row, column, line, lane)) for lane, x in found]

            return Fragments(layout, pairs)

    fields: dict[str, Any] = {field.name: getattr(composition, field.name) for field in dataclasses.fields(composition)}
    return dataclasses.replace(_Summing(**fields), accumulator=Accumulator)
