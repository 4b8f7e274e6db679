"""Stores: the way from a thread's results to the outputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.common import divide
from tilewright.kernels.gemm.epilogue import Epilogue
from tilewright.kernels.tile.component import Component
from tilewright.kernels.tile.fragments import Fragments
from tilewright.kernels.tile.geometry import OperandTile, WorkTile
from tilewright.kernels.tile.layouts import CHUNK_BYTES, SwizzledLayout
from tilewright.kernels.tile.mma.base import WARP_ROWS, TiledMma
from tilewright.kernels.tile.readers import pieces_inside
from tilewright.kernels.tile.stages import Stage
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index
from tilewright.tma.spec import MapSpec

_BUFFERS = 2  # of each warp, so that one fills while the other empties


@dataclasses.dataclass(frozen=True, eq=False)
class _CutMap(lang.TensorMap):
    """An output that ends where `tensor` does. TMA cannot stop there, so the box across the end goes to `tensor`."""

    tensor: lang.Tensor


@dataclasses.dataclass(frozen=True)
class DirectStore(Component):
    """Each thread writes its own results, under any strides and dtype. `aligned` asks for rows of whole 16 bytes."""

    aligned: bool = False

    @property
    def bytes_per_warp(self) -> int:
        """Of shared memory."""
        return 0

    def refusal(self, tile: TiledMma, columns: int, dtypes: Sequence[DType]) -> str | None:
        """Why it cannot store output tiles of that width, or None."""
        return None

    def map_spec(self, dtype: DType, rank: int) -> MapSpec | None:
        """The tensor map that an output must be given as, if any."""
        return None

    def buffers(self, warp: Index, warps: int) -> Any:
        """What one warp keeps from tile to tile."""
        return None

    def cut(self, outputs: Sequence[Any], end: Index) -> list[Any]:
        """The outputs without their rows from `end` on."""
        return [dataclasses.replace(x, shape=(*x.shape[:-2], end, x.shape[-1])) for x in outputs]

    @lang.function
    def store(self, outputs: Sequence[Any], finisher: Epilogue, place: WorkTile, fragments: Fragments, _: Any) -> None:
        layout, (rows, columns) = fragments.layout, outputs[0].shape[-2:]

        @lang.function
        def visit(row: Index, column: Index) -> None:
            positions = [layout.position(row, column, line) for line in range(layout.stack)]
            indices = [(*place.batch, place.row + top, place.column + left) for top, left in positions]
            if layout.in_registers or (indices[0][-2] < rows and indices[0][-1] < columns):
                for out, lines in zip(outputs, finisher.lines(place, fragments, row, column), strict=True):
                    for index, line in zip(indices, lines, strict=True):
                        _write_line(out, index, line)

        layout.for_each(visit)

    def drain(self) -> None:
        """Runs after a thread's last tile."""


@lang.function
def _write_line(out: lang.Tensor, index: tuple[Index, ...], line: lang.Value) -> None:
    pieces = pieces_inside(out, index, line.lanes)
    if len(pieces) > 4 and pieces[-1][2]:  # a long line that lies wholly inside
        out.store(index, line)
    else:
        for (start, _, inside), x in zip(pieces, [line] if len(pieces) == 1 else line, strict=True):
            out.store(start, x, mask=inside)


@dataclasses.dataclass(frozen=True)
class StagedStore(DirectStore):
    """Each warp puts 16-bit results in shared memory, 16 rows of `columns` at a time, and writes them out by rows."""

    aligned: bool = dataclasses.field(default=False, kw_only=True)
    columns: int = 64

    @property
    def bytes_per_warp(self) -> int:
        return _BUFFERS * WARP_ROWS * self.columns * 2

    def refusal(self, tile: TiledMma, columns: int, dtypes: Sequence[DType]) -> str | None:
        if self.columns not in (32, 64):
            return f"columns is {self.columns}; it must be 32 or 64"
        if not tile.asynchronous or columns % self.columns:
            return f"it needs a wgmma tile, and output tiles a multiple of {self.columns} wide"
        return None if all(x.bits == 16 for x in dtypes) else "it stores only 16-bit outputs"

    def buffers(self, warp: Index, warps: int) -> Any:
        stage = Stage(SwizzledLayout(), OperandTile(lang.uint16, WARP_ROWS, self.columns, True), warps * _BUFFERS)
        return stage, lang.Variable(warp * _BUFFERS)

    @lang.function
    def store(
        self, outputs: Sequence[Any], finisher: Epilogue, place: WorkTile, fragments: Fragments, kept: Any
    ) -> None:
        layout, (stage, turn), stacks, lane = fragments.layout, kept, self.columns // 8, lang.lane_index()

        @lang.function
        def visit(row: Index, box: Index) -> None:
            matrices = lang.registers(lang.uint32, (len(outputs), stacks, 2))
            for i in lang.loop(stacks, unroll=stacks):
                for n, lines in enumerate(finisher.lines(place, fragments, row, box * stacks + i)):
                    matrices.store((n, i, 0), lang.line([line.bitcast(lang.uint32) for line in lines]))
            top, left = layout.position(row, box * stacks, 0)  # lane 0 has the box's corner
            for out, words in zip(outputs, matrices, strict=True):
                buffer = turn.value
                turn.value = buffer ^ 1
                self.reclaim()
                for stack in range(0, stacks, 2):
                    start = stage.at(buffer, lane % WARP_ROWS, (stack + lane // WARP_ROWS) * 8)
                    lang.stmatrix(start, [*words[stack], *words[stack + 1]])
                self.send(out, (*place.batch, place.row + top, place.column + left), stage, buffer)

        layout._replace(columns=layout.columns // stacks).for_each(visit)

    def reclaim(self) -> None:
        """Waits until the buffer before the last is free. The barrier in the last `send` has seen to that."""

    @lang.function
    def send(self, out: Any, corner: tuple[Index, ...], stage: Stage, buffer: Index) -> None:
        """Empties a buffer that the warp has just filled."""
        lane = lang.lane_index()
        top, left = corner[-2] - lane // 4, corner[-1] - lane % 4 * 2
        lang.sync_warp()
        for group in lang.loop(0, WARP_ROWS, 8, unroll=1):
            places = [(group + row, lane + column) for row in range(8) for column in range(0, self.columns, WARP_SIZE)]
            for (row, column), x in zip(places, [stage.read(buffer, *place) for place in places], strict=True):
                _write_line(out, (*corner[:-2], top + row, left + column), x.bitcast(out.dtype))


@dataclasses.dataclass(frozen=True)
class TmaStore(StagedStore):
    """As `StagedStore`, but the copy engine writes the results out."""

    aligned: bool = dataclasses.field(default=True, init=False)  # it writes whole chunks, even past a row's end
    _tensors: tuple[lang.Tensor, ...] = dataclasses.field(default=(), repr=False, compare=False)  # the outputs again

    def map_spec(self, dtype: DType, rank: int) -> MapSpec:
        return MapSpec(dtype, rank, (1,) * (rank - 2) + (WARP_ROWS, self.columns), swizzle=f"{2 * self.columns}B")

    def cut(self, outputs: Sequence[Any], end: Index) -> list[Any]:
        pairs = zip(outputs, super().cut(self._tensors, end), strict=True)
        return [_CutMap(x._memory, x._spec, x._address, x.shape, tensor) for x, tensor in pairs]

    def reclaim(self) -> None:
        lang.tma_store_wait(_BUFFERS - 1)
        lang.sync_warp()

    @lang.function
    def send(self, out: Any, corner: tuple[Index, ...], stage: Stage, buffer: Index) -> None:
        wanted = self.map_spec(out.dtype, len(corner))
        if not isinstance(out, lang.TensorMap) or (out.box_dim, out._spec.swizzle) != (wanted.box_dim, wanted.swizzle):
            raise CompileError(
                f"an output must be a tensor map with the box {wanted.box_dim} and swizzle {wanted.swizzle}"
            )
        lang.fence_proxy_async()
        lang.sync_warp()
        if isinstance(out, _CutMap) and corner[-2] - lang.lane_index() // 4 + WARP_ROWS > out.tensor.shape[-2]:
            self._send_rows(out.tensor, corner, stage, buffer)
        elif lang.lane_index() == 0:
            lang.tma_store(out, corner, stage.at(buffer, 0, 0))
            lang.tma_store_commit()

    @lang.function
    def _send_rows(self, out: lang.Tensor, corner: tuple[Index, ...], stage: Stage, buffer: Index) -> None:
        """Writes the rows of a box that lie inside `out`."""
        lane, lanes = lang.lane_index(), CHUNK_BYTES // 2
        top, left = corner[-2] - lane // 4, corner[-1] // self.columns * self.columns
        first, line = divide(lane, self.columns // lanes)
        if left + line * lanes < out.shape[-1]:
            rows = lang.loop(first, out.shape[-2] - top, WARP_SIZE * lanes // self.columns, unroll=1)
            for row in rows.known_to_fit():
                x = stage._elements.load((buffer, stage.offset(row, line * lanes)), lanes)
                out.store((*corner[:-2], top + row, left + line * lanes), x.bitcast(out.dtype))
        lang.tma_store_commit()  # an empty group, since `reclaim` counts one for each buffer

    def drain(self) -> None:
        lang.tma_store_wait(0)
        lang.sync_warp()


class Writer:
    """A store at work for one warp. A `paired` output tile is half as wide as the block's."""

    def __init__(
        self, store: DirectStore, outputs: Sequence[Any], finisher: Epilogue, width: int, paired: bool, kept: Any
    ) -> None:
        self._store, self._outputs, self._finisher = store, outputs, finisher
        self._width, self._paired, self._kept = width, paired, kept

    def prefetch(self, place: WorkTile, thread: Index, threads: int) -> None:
        self._finisher.prefetch(self._moved(place), self._width, thread, threads)

    def store(self, place: WorkTile, fragments: Fragments) -> None:
        fragments = fragments.paired() if self._paired else fragments
        outputs = self._outputs if place.end is None else self._store.cut(self._outputs, place.end)
        self._store.store(outputs, self._finisher, self._moved(place), fragments, self._kept)

    def drain(self) -> None:
        self._store.drain()

    def _moved(self, place: WorkTile) -> WorkTile:
        if self._paired:
            return place._replace(column=place.column // (2 * self._width) * self._width)
        has_parts = len(self._outputs[0].shape) > len(place.batch) + 2
        return place._replace(batch=(place.part, *place.batch)) if has_parts else place
