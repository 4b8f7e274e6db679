"""Epilogues: the user's function of each result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.common import is_constant
from tilewright.kernels.tile.fragments import Fragments
from tilewright.kernels.tile.geometry import WorkTile
from tilewright.kernels.tile.readers import read_line
from tilewright.lang.conversions import working
from tilewright.lang.functions import callee
from tilewright.lang.trace import current
from tilewright.lang.values import Index, where


class PerRow(NamedTuple):
    """An extra that is the same all along each row, so that one load serves all a thread's columns."""

    tensor: lang.Tensor


class Epilogue:
    """Turns sums into lines of each output with `function(sum, *extras)`, which sees one element at a time."""

    def __init__(self, function: Callable[..., Any], extras: Sequence[Any], outputs: Sequence[DType]) -> None:
        self._function, self._extras, self._outputs = function, extras, outputs

    def prefetch(self, place: WorkTile, columns: int, thread: Index, threads: int) -> None:
        """Asks for a tile's part of the vectors, so that their loads are quick when the products end."""
        for extra in self._extras:
            if type(extra) is PerRow:
                row = place.row + thread
                extra.tensor.prefetch((*place.batch, row, 0), mask=row < extra.tensor.shape[-2])
            elif _repeats_rows(extra):
                column = place.column + thread * columns // threads
                extra.prefetch((*place.batch, 0, column), mask=column < extra.shape[-1])

    def lines(
        self, place: WorkTile, fragments: Fragments, row: Index, column: Index, narrows: bool = True
    ) -> list[list[lang.Value]]:
        """For each output, the lines of one stack of `fragments`. Unless it `narrows` them, they are float32."""
        _, _, stack, lanes, position, _ = fragments.layout
        positions = [position(row, column, line) for line in range(stack)]
        rows, left = [place.row + top for top, _ in positions], place.column + positions[0][1]

        def elements(extra: Any) -> list[Any]:
            if type(extra) is PerRow:
                last = extra.tensor.shape[-2] - 1  # the compiler would repeat a masked load for each stack
                found = [extra.tensor[(*place.batch, where(top < last, top, last), 0)] for top in rows]
                return [x.to(working(x.dtype)) for x in found for _ in range(lanes)]
            if not isinstance(extra, lang.Tensor):
                return [extra] * (lanes * stack)
            lines = [
                read_line(extra, (*place.batch, top, left), lanes) for top in ([0] if _repeats_rows(extra) else rows)
            ]
            return [x for line in lines for x in line.to(working(line.dtype))] * (stack // len(lines))

        sums = [x for line in range(stack) for x in fragments.values(row, column, line)]
        arguments = list(zip(sums, *map(elements, self._extras), strict=True))
        current().result_dtype = max(self._outputs, key=_exactness) if narrows else lang.bfloat16
        returned = [callee(self._function)(*element) for element in arguments]
        current().result_dtype = None
        results = [x if isinstance(x, tuple) else (x,) for x in returned]
        if len(results[0]) != len(self._outputs):
            raise CompileError(f"the epilogue returns {len(results[0])} values for {len(self._outputs)} outputs")
        return [
            [
                lang.line([x[n] for x in results[i : i + lanes]], working(dtype)).to(dtype)
                for i in range(0, len(results), lanes)
            ]
            for n, dtype in enumerate(self._outputs if narrows else [lang.float32] * len(self._outputs))
        ]


def _repeats_rows(extra: Any) -> bool:
    return isinstance(extra, lang.Tensor) and is_constant(extra.strides[-2], 0)


def _exactness(dtype: DType) -> int:
    """Approximations must suit the most demanding output."""
    return 2 if working(dtype) is dtype else int(dtype is lang.float16)
