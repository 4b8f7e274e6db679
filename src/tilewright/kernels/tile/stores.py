"""Stores, which write the results in a thread's registers to the outputs in global memory."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.common import Component, divide
from tilewright.kernels.tile.mma.base import WARP_ROWS, FragmentLayout, TiledMma
from tilewright.kernels.tile.readers import pieces_inside
from tilewright.kernels.tile.stages import CHUNK_BYTES, OperandTile, Stage, SwizzledLayout
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index
from tilewright.tma.spec import MapSpec


class Results(NamedTuple):
    """A thread's part of a tile that starts at `row` and `column` of the outputs' matrix `batch`.

    `lines(row, column)` computes one fragment of `layout`. It returns the fragment's lines for each output.
    """

    layout: FragmentLayout
    batch: tuple[Index, ...]
    row: Index
    column: Index
    lines: Callable[[Index, Index], list[list[lang.Value]]]


class Staging(NamedTuple):
    """The shared memory of a staged store, and the buffer that this warp fills next."""

    stage: Stage
    buffer: lang.Variable


@dataclasses.dataclass(frozen=True)
class DirectStore(Component):
    """Each thread writes its own results, under any strides and dtype. `aligned` asks for rows of whole 16 bytes."""

    aligned: bool = False
    takes_float32: ClassVar[bool] = False  # Such a store converts the results to the output's dtype itself.

    @property
    def bytes_per_warp(self) -> int:
        """The shared memory that each storing warp needs."""
        return 0

    def refusal(self, mma: TiledMma, columns: int, dtypes: Sequence[DType]) -> str | None:
        """Returns why it cannot store output tiles of that width, or None."""
        return None

    def map_spec(self, dtype: DType, rank: int) -> MapSpec | None:
        """Returns the tensor map that an output must be given as, if any."""
        return None

    def staging(self, warp: Index, warps: int) -> Staging | None:
        """Allocates any shared memory that `warps` storing warps need, and returns what `store` takes."""
        return None

    def clipped(self, outputs: Sequence[Any], end: Index) -> list[Any]:
        """Returns the outputs without their rows from `end` on."""
        return [dataclasses.replace(x, shape=(*x.shape[:-2], end, x.shape[-1])) for x in outputs]

    def output_row(self, row: Index) -> Index:
        """Returns the row of the outputs that a row of results goes to."""
        return row

    @lang.function
    def store(self, outputs: Sequence[Any], results: Results, staging: Staging | None = None) -> None:
        """Writes the results that lie inside the outputs."""
        layout, (rows, columns) = results.layout, outputs[0].shape[-2:]

        @lang.function
        def visit(row: Index, column: Index) -> None:
            positions = [layout.position(row, column, line) for line in range(layout.lines)]
            indices = [(*results.batch, results.row + top, results.column + left) for top, left in positions]
            if layout.in_registers or (indices[0][-2] < rows and indices[0][-1] < columns):
                for out, lines in zip(outputs, results.lines(row, column), strict=True):
                    for index, line in zip(indices, lines, strict=True):
                        self._put(out, index, line)

        layout.for_each(visit)

    def _put(self, out: lang.Tensor, index: tuple[Index, ...], line: lang.Value) -> None:
        """Writes the elements of a line that lie inside the output."""
        _write_line(out, index, line)

    def drain(self) -> None:
        """Waits for any stores that still read shared memory. A thread calls it after its last tile."""


@lang.function
def _write_line(out: lang.Tensor, index: tuple[Index, ...], line: lang.Value) -> None:
    pieces = pieces_inside(out, index, line.lanes)
    if len(pieces) > 4 and pieces[-1][2]:  # The line is long, and lies wholly inside.
        out.store(index, line)
    else:
        for (start, _, inside), x in zip(pieces, [line] if len(pieces) == 1 else line, strict=True):
            out.store(start, x, mask=inside)


@dataclasses.dataclass(frozen=True)
class StagedStore(DirectStore):
    """Each warp puts 16-bit results in shared memory, 16 rows of `columns` at a time, and writes them out by rows."""

    aligned: bool = dataclasses.field(default=False, kw_only=True)
    columns: int = 64
    _buffers: int = dataclasses.field(default=2, kw_only=True, repr=False)  # A warp fills one while the other empties.

    @property
    def bytes_per_warp(self) -> int:
        return self._buffers * WARP_ROWS * self.columns * 2

    def refusal(self, mma: TiledMma, columns: int, dtypes: Sequence[DType]) -> str | None:
        if self.columns not in (32, 64):
            return f"columns is {self.columns}; it must be 32 or 64"
        if not mma.asynchronous or columns % self.columns:
            return f"it needs a wgmma tile, and output tiles a multiple of {self.columns} wide"
        return None if all(x.bits == 16 for x in dtypes) else "it stores only 16-bit outputs"

    def staging(self, warp: Index, warps: int) -> Staging:
        stage = Stage(SwizzledLayout(), OperandTile(lang.uint16, WARP_ROWS, self.columns, True), warps * self._buffers)
        return Staging(stage, lang.Variable(warp * self._buffers))

    @lang.function
    def store(self, outputs: Sequence[Any], results: Results, staging: Staging | None = None) -> None:
        assert staging is not None
        layout, per_box, lane = results.layout, self.columns // 8, lang.lane_index()

        @lang.function
        def visit(row: Index, box: Index) -> None:
            # Compute the fragments of one box, for every output.
            matrices = lang.registers(lang.uint32, (len(outputs), per_box, 2))
            for i in lang.loop(per_box, unroll=per_box):
                for n, lines in enumerate(results.lines(row, box * per_box + i)):
                    matrices.store((n, i, 0), lang.line([line.bitcast(lang.uint32) for line in lines]))
            top, left = layout.position(row, box * per_box, 0)  # Lane 0 has the box's corner.
            for out, words in zip(outputs, matrices, strict=True):
                # Put the box in the warp's free buffer, and send it from there.
                buffer = staging.buffer.value
                staging.buffer.value = buffer ^ self._buffers - 1
                self.reclaim()
                for first in range(0, per_box, 2):
                    start = staging.stage.at(buffer, lane % WARP_ROWS, (first + lane // WARP_ROWS) * 8)
                    lang.stmatrix(start, [*words[first], *words[first + 1]])
                self.send(out, (*results.batch, results.row + top, results.column + left), staging.stage, buffer)

        layout._replace(columns=layout.columns // per_box).for_each(visit)

    def reclaim(self) -> None:
        """Waits until the buffer before the last is free. The barrier in the last `send` has seen to that."""

    @lang.function
    def send(self, out: Any, corner: tuple[Index, ...], stage: Stage, buffer: Index) -> None:
        """Empties a buffer that the warp has just filled."""
        lane = lang.lane_index()
        top, left = corner[-2] - lane // 4, corner[-1] - lane % 4 * 2
        lang.sync_warp()
        for group in lang.loop(0, WARP_ROWS, 8, unroll=1):
            cells = [(group + row, lane + column) for row in range(8) for column in range(0, self.columns, WARP_SIZE)]
            for (row, column), x in zip(cells, [stage.read(buffer, *cell) for cell in cells], strict=True):
                _write_line(out, (*corner[:-2], top + row, left + column), x.bitcast(out.dtype))


class _ClippedMap(NamedTuple):
    """An output that ends where `tensor` does. TMA cannot stop there, so the box across the end goes to `tensor`."""

    map: lang.TensorMap
    tensor: lang.Tensor


@dataclasses.dataclass(frozen=True)
class TmaStore(StagedStore):
    """It stages results as `StagedStore` does, and TMA writes them out in whole chunks, even past a row's end."""

    aligned: bool = dataclasses.field(default=True, init=False)
    _tensors: tuple[lang.Tensor, ...] = dataclasses.field(default=(), repr=False, compare=False)

    def with_tensors(self, tensors: tuple[lang.Tensor, ...]) -> "TmaStore":
        """Returns the store that knows its outputs as tensors too, which `clipped` needs."""
        return dataclasses.replace(self, _tensors=tensors)

    def with_one_buffer(self) -> "TmaStore":
        """Returns the store that needs half the shared memory. A box leaves it while the next one is computed."""
        return dataclasses.replace(self, _buffers=1)

    def map_spec(self, dtype: DType, rank: int) -> MapSpec:
        return MapSpec(dtype, rank, (1,) * (rank - 2) + (WARP_ROWS, self.columns), swizzle=f"{2 * self.columns}B")

    def reclaim(self) -> None:
        lang.tma_store_wait(self._buffers - 1)
        lang.sync_warp()

    @lang.function
    def send(self, out: Any, corner: tuple[Index, ...], stage: Stage, buffer: Index) -> None:
        out, tensor = out if isinstance(out, _ClippedMap) else (out, None)
        wanted = self.map_spec(out.dtype, len(corner))
        if not isinstance(out, lang.TensorMap) or (out.box_dim, out._spec.swizzle) != (wanted.box_dim, wanted.swizzle):
            raise CompileError(
                f"an output must be a tensor map with the box {wanted.box_dim} and swizzle {wanted.swizzle}"
            )
        lang.fence_proxy_async()
        lang.sync_warp()
        if tensor is not None and corner[-2] - lang.lane_index() // 4 + WARP_ROWS > tensor.shape[-2]:
            self._send_rows(tensor, corner, stage, buffer)
        elif lang.lane_index() == 0:
            lang.tma_store(out, corner, stage.at(buffer, 0, 0))
            lang.tma_store_commit()

    def drain(self) -> None:
        lang.tma_store_wait(0)
        lang.sync_warp()

    def clipped(self, outputs: Sequence[Any], end: Index) -> list[Any]:
        return list(map(_ClippedMap, outputs, super().clipped(self._tensors, end)))

    @lang.function
    def _send_rows(self, out: lang.Tensor, corner: tuple[Index, ...], stage: Stage, buffer: Index) -> None:
        """Writes the rows of a box that lie inside `out`."""
        lane, lanes = lang.lane_index(), CHUNK_BYTES // 2
        top, left = corner[-2] - lane // 4, corner[-1] // self.columns * self.columns
        first, line = divide(lane, self.columns // lanes)
        if left + line * lanes < out.shape[-1]:
            rows = lang.loop(first, out.shape[-2] - top, WARP_SIZE * lanes // self.columns, unroll=1)
            for row in rows.known_to_fit():
                x = stage.elements.load((buffer, stage.offset(row, line * lanes)), lanes)
                out.store((*corner[:-2], top + row, left + line * lanes), x.bitcast(out.dtype))
        lang.tma_store_commit()  # The group is empty, but `reclaim` counts one for each buffer.
