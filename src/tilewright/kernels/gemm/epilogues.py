"""Epilogues: the user's function of each result, and the store."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.gemm.geometry import BlockShape, Place
from tilewright.kernels.gemm.readers import StridedReader, pieces_inside
from tilewright.kernels.gemm.stages import SWIZZLE, SWIZZLE_BYTES, SWIZZLE_PERIOD
from tilewright.kernels.gemm.tiles import WARP_ROWS, Fragments
from tilewright.lang.conversions import working
from tilewright.lang.trace import current
from tilewright.lang.values import Index
from tilewright.tma.spec import MapSpec


class Finisher:
    """Turns accumulated lines into output lines with `function(acc, *extras)`, which sees one element at a time."""

    def __init__(self, function: Callable[..., Any], extras: Sequence[Any], output: DType) -> None:
        self._function, self._output = function, output
        self._extras = [StridedReader(x) if isinstance(x, lang.Tensor) else x for x in extras]

    def prefetch(self, place: Place, block: BlockShape, thread: Index, threads: int) -> None:
        """Asks for a tile's part of the row vectors, so that their loads are quick when the products end."""
        for reader in self._extras:
            if isinstance(reader, StridedReader) and reader.repeats_rows:
                tensor = reader.tensor
                column = place.column + thread * block.n // threads
                tensor.prefetch((*place.batch, 0, column), mask=column < tensor.shape[-1])

    def lines(self, place: Place, fragments: Fragments, stack: Index) -> list[lang.Value]:
        """The output for one stack of `fragments`."""
        lanes, indices = len(fragments.sums[0]), [stack * fragments.stack + i for i in range(fragments.stack)]
        positions = [fragments.position(index) for index in indices]
        rows, column = [place.row + row for row, _ in positions], place.column + positions[0][1]

        def elements(extra: Any) -> list[Any]:
            if not isinstance(extra, StridedReader):
                return [extra] * (lanes * len(rows))
            lines = [extra.read(place.batch, row, column, lanes) for row in ([0] if extra.repeats_rows else rows)]
            return [x for line in lines for x in line.to(working(line.dtype))] * (len(rows) // len(lines))

        sums = [x for index in indices for x in fragments.sums.load((index, 0), lanes)]
        arguments = list(zip(sums, *map(elements, self._extras), strict=True))
        current().result_dtype = self._output
        results = [self._function(*element) for element in arguments]
        current().result_dtype = None
        wide = working(self._output)
        return [lang.line(results[i : i + lanes], wide).to(self._output) for i in range(0, len(results), lanes)]


class DirectStore:
    """Each thread writes its own results, under any strides and dtype."""

    def __init__(self, out: lang.Tensor, finisher: Finisher) -> None:
        self._out, self.finisher = out, finisher

    @lang.function
    def store(self, place: Place, fragments: Fragments) -> None:
        stacks = len(fragments.sums) // fragments.stack
        for stack in lang.loop(stacks, unroll=stacks if fragments.in_registers else None):
            positions = [fragments.position(stack * fragments.stack + i) for i in range(fragments.stack)]
            rows, column = [place.row + row for row, _ in positions], place.column + positions[0][1]
            if fragments.in_registers or (rows[0] < self._out.shape[-2] and column < self._out.shape[-1]):
                for row, line in zip(rows, self.finisher.lines(place, fragments, stack), strict=True):
                    pieces = pieces_inside(self._out, row, column, line.lanes)
                    for (start, _, inside), x in zip(pieces, [line] if len(pieces) == 1 else line, strict=True):
                        self._out.store((*place.batch, row, start), x, mask=inside)

    def drain(self) -> None:
        """Runs after a thread's last tile."""


class TmaStore:
    """Each warp puts 16-bit results in shared memory, 16 x 64 at a time, and the copy engine writes them out."""

    BUFFERS = 2  # for each warp, so that one fills while the other empties
    COLUMNS = SWIZZLE_BYTES // 2
    BYTES_PER_WARP = BUFFERS * WARP_ROWS * SWIZZLE_BYTES

    def __init__(self, out: lang.TensorMap, finisher: Finisher, warp: Index, warps: int) -> None:
        self._out, self.finisher = out, finisher
        shape = warps, self.BUFFERS, WARP_ROWS, self.COLUMNS
        self._buffers = lang.shared(out.dtype, shape, alignment=SWIZZLE_PERIOD)[warp]
        self._turn = lang.Variable(0)

    @classmethod
    def map_spec(cls, dtype: DType, rank: int) -> MapSpec:
        """The tensor map that this store needs."""
        return MapSpec(dtype, rank, (1,) * (rank - 2) + (WARP_ROWS, cls.COLUMNS), swizzle=SWIZZLE)

    @lang.function
    def store(self, place: Place, fragments: Fragments) -> None:
        lane, stacks = lang.lane_index(), self.COLUMNS // 8
        boxes = len(fragments.sums) // (2 * stacks)
        for box in lang.loop(boxes, unroll=boxes):
            matrices = lang.registers(lang.uint32, 2 * stacks)
            for stack in lang.loop(stacks, unroll=stacks):
                for i, line in enumerate(self.finisher.lines(place, fragments, box * stacks + stack)):
                    matrices[2 * stack + i] = line.bitcast(lang.uint32)
            buffer = self._buffers[self._turn.value]
            self._turn.value ^= 1
            self._wait(self.BUFFERS - 1)
            for chunk in range(0, stacks, 2):  # of 16 bytes, which the swizzle permutes within a row
                row_start = buffer.at(lane % WARP_ROWS, ((chunk + lane // WARP_ROWS) ^ lane % 8) * 8)
                lang.stmatrix(row_start, [matrices[2 * chunk + i] for i in range(4)])
            lang.fence_proxy_async()
            lang.sync_warp()
            if lane == 0:  # whose first result is the box's corner
                row, column = fragments.position(2 * stacks * box)
                lang.tma_store(self._out, (*place.batch, place.row + row, place.column + column), buffer)
                lang.tma_store_commit()

    def drain(self) -> None:
        self._wait(0)

    def _wait(self, pending: int) -> None:
        lang.tma_store_wait(pending)
        lang.sync_warp()
