"""The epilogue, which takes a work tile's accumulators through the user's function to the store."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.common import is_constant
from tilewright.kernels.gemm.schedulers import WorkTile
from tilewright.kernels.tile.loaders import LoadConfig, Operand, Reader, Strategy
from tilewright.kernels.tile.mma.base import FragmentLayout
from tilewright.kernels.tile.readers import read_line
from tilewright.kernels.tile.stores import DirectStore, Results
from tilewright.lang.conversions import working
from tilewright.lang.functions import callee
from tilewright.lang.trace import current
from tilewright.lang.values import Index, where


class Fragments(NamedTuple):
    """A thread's accumulators. `values(row, column, line)` has what the user's function gets for each lane."""

    layout: FragmentLayout
    values: Callable[[Index, Index, Index], list[Any]]


class Gating:
    """Says which columns of B make one column of the result. Here each makes its own; `gating.py` pairs them.

    `tile_n` is the width of a block's tile of B.
    """

    width: ClassVar[int] = 1  # One result takes this many columns of B.

    def strategy(self, strategy: Strategy, b: Operand) -> Strategy:
        """Returns the strategy that loads B."""
        return strategy

    def refusal(self, b: LoadConfig, tile_n: int) -> str | None:
        """Returns why B cannot be loaded in that way, or None."""
        return None

    def reader(self, b: Reader, strategy: Strategy, tile_n: int) -> Reader:
        """Returns the reader of B's columns in the order that the tiles hold them."""
        return b

    def source_column(self, column: Index, tile_n: int, n: Index) -> Index:
        """Returns the column of B that the tiles hold at `column`, if the result has `n` columns."""
        return column

    def output_column(self, column: Index, tile_n: int) -> Index:
        """Returns the first column of the results of the tile that starts at `column`."""
        return column

    def combine(self, fragments: Fragments) -> Fragments:
        """Returns what the user's function gets for each result."""
        return fragments


UNGATED = Gating()


class PerRow(NamedTuple):
    """An extra that is the same all along each row, so that one load serves all a thread's columns."""

    tensor: lang.Tensor


class Epilogue(NamedTuple):
    """Writes `function(accumulator, *extras)` of each element to the `outputs`, through `store`."""

    function: Callable[..., Any]
    extras: Sequence[Any]
    outputs: Sequence[Any]
    store: DirectStore
    gating: Gating

    def results(self, work: WorkTile, fragments: Fragments) -> Results:
        """Returns what the store takes. Each fragment is computed when the store asks for it."""
        fragments = self.gating.combine(fragments)
        lines = functools.partial(self._lines, work, fragments)
        return Results(fragments.layout, work.batch, work.row, work.column, lines)

    def _lines(self, work: WorkTile, fragments: Fragments, row: Index, column: Index) -> list[list[lang.Value]]:
        # Gather the function's arguments for each element of the fragment.
        layout, dtypes = fragments.layout, [x.dtype for x in self.outputs]
        positions = [layout.position(row, column, line) for line in range(layout.lines)]
        rows, left = [self.store.output_row(work.row + top) for top, _ in positions], work.column + positions[0][1]
        accumulators = [x for line in range(layout.lines) for x in fragments.values(row, column, line)]
        extras = [_elements(extra, work.batch, rows, left, layout.lanes) for extra in self.extras]

        # Call it. `tw.math` may approximate as far as the most demanding output allows.
        current().result_dtype = lang.bfloat16 if self.store.takes_float32 else max(dtypes, key=_exactness)
        returned = [callee(self.function)(*element) for element in zip(accumulators, *extras, strict=True)]
        current().result_dtype = None
        results = [x if isinstance(x, tuple) else (x,) for x in returned]
        if len(results[0]) != len(dtypes):
            raise CompileError(f"the epilogue returns {len(results[0])} values for {len(dtypes)} outputs")

        # Convert the results, and join them into lines for each output.
        lines = [results[i : i + layout.lanes] for i in range(0, len(results), layout.lanes)]
        return [
            [lang.line([x[n] for x in line], working(dtype)).to(dtype) for line in lines]
            for n, dtype in enumerate([lang.float32] * len(dtypes) if self.store.takes_float32 else dtypes)
        ]


class Writer:
    """Runs an epilogue for one of the `warps` that multiply, on work tiles that are `tile_n` wide."""

    def __init__(self, epilogue: Epilogue, tile_n: int, warp: Index, warps: int) -> None:
        self._epilogue, self._tile_n, self._staging = epilogue, tile_n, epilogue.store.staging(warp, warps)

    def prefetch(self, work: WorkTile, thread: Index, threads: int) -> None:
        """Asks for a tile's part of the extras that are vectors, so that their loads are quick when the MMAs end."""
        work, columns = self._in_outputs(work), self._tile_n // self._epilogue.gating.width
        for extra in self._epilogue.extras:
            if type(extra) is PerRow:
                row = work.row + thread
                extra.tensor.prefetch((*work.batch, row, 0), mask=row < extra.tensor.shape[-2])
            elif _repeats_rows(extra):
                column = work.column + thread * columns // threads
                extra.prefetch((*work.batch, 0, column), mask=column < extra.shape[-1])

    def store(self, work: WorkTile, fragments: Fragments) -> None:
        epilogue, store = self._epilogue, self._epilogue.store
        outputs = epilogue.outputs if work.end is None else store.clipped(epilogue.outputs, work.end)
        store.store(outputs, epilogue.results(self._in_outputs(work), fragments), self._staging)

    def drain(self) -> None:
        self._epilogue.store.drain()

    def _in_outputs(self, work: WorkTile) -> WorkTile:
        """Returns a work tile's coordinates in the outputs, whose first axis under split-K is the part."""
        has_parts = len(self._epilogue.outputs[0].shape) > len(work.batch) + 2
        batch = (work.part, *work.batch) if has_parts else work.batch
        return work._replace(batch=batch, column=self._epilogue.gating.output_column(work.column, self._tile_n))


def _elements(extra: Any, batch: Sequence[Index], rows: list[Index], left: Index, lanes: int) -> list[Any]:
    """Loads an extra's value for each element of a fragment, which has a line of `lanes` in each of `rows`."""
    if type(extra) is PerRow:
        last = extra.tensor.shape[-2] - 1  # The compiler would repeat a masked load for each fragment.
        found = [extra.tensor[(*batch, where(top < last, top, last), 0)] for top in rows]
        return [x.to(working(x.dtype)) for x in found for _ in range(lanes)]
    if not isinstance(extra, lang.Tensor):
        return [extra] * (lanes * len(rows))
    lines = [read_line(extra, (*batch, top, left), lanes) for top in ([0] if _repeats_rows(extra) else rows)]
    return [x for line in lines for x in line.to(working(line.dtype))] * (len(rows) // len(lines))


def _repeats_rows(extra: Any) -> bool:
    return isinstance(extra, lang.Tensor) and is_constant(extra.strides[-2], 0)


def _exactness(dtype: DType) -> int:
    return 2 if working(dtype) is dtype else int(dtype is lang.float16)
