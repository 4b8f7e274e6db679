"""The accumulator of the fast 8-bit products."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.common import divide, pinned
from tilewright.kernels.gemm.accumulators import PlainAccumulator, ScaledAccumulator, WarpMma
from tilewright.kernels.gemm.quantized.scale_loads import ScaleLoad
from tilewright.kernels.gemm.quantized.scales import Scales
from tilewright.kernels.gemm.quantized.staged_scales import StagedScales
from tilewright.kernels.tile.fragments import FragmentLayout
from tilewright.kernels.tile.geometry import BlockShape, WorkTile
from tilewright.kernels.tile.layouts import CHUNK_BYTES
from tilewright.kernels.tile.mma.base import DEPTH_BYTES, WARP_ROWS, Step
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, WgmmaTile, descriptor_of, nbytes_to
from tilewright.kernels.tile.stages import Stage, buffer_bytes
from tilewright.lang.values import Index

PROMOTION_DEPTH = 128
_MOST_SUMS = 192  # of a thread, partial ones included
_MOST_PIECES = 4  # under way at once
_MOST_HELD = 8  # of a piece's scales of B, that a thread keeps in registers while it waits
_MOST_SHARED = 2
_STACK_WIDTH = 8

Factors = Callable[[int, int, int], Any]  # the scale, or None, of a line: by its row, column and place in the stack


def piece_depth(depth: int, *blocks: tuple[int, int] | None) -> int:
    """How much of a step of that `depth` is summed before it is promoted, given the blocks of the operands' scales."""
    return math.gcd(depth, PROMOTION_DEPTH, *(x[1] for x in blocks if x))


class _Piece(NamedTuple):
    """Some of a thread's columns of stacks over part of a step, and the registers that wgmma sums them in."""

    columns: range
    k: int
    sums: lang.Tensor


class PiecewiseAccumulator(ScaledAccumulator):
    """Takes a step of wgmma in pieces, and promotes each with one multiply-add for each sum.

    A piece is at most 128 deep, and half as wide as the tile if registers are short. As many are under way at once as
    fit. Where that is one, the other warpgroup's products hide the promotion, provided that little else comes between
    two pieces. So a step's last promotion is put off, to run beside the arithmetic that starts the next step.
    """

    spans_blocks = looks_ahead = True

    def __init__(
        self,
        layout: FragmentLayout,
        dtype: DType,
        place: WorkTile,
        initial: int | None,
        *,
        a: StagedScales | None = None,
        b: StagedScales | None = None,
        step_depth: int = 0,
        depth: int = 0,
    ) -> None:
        if initial is not None or not depth:
            raise CompileError("PiecewiseAccumulator needs a wgmma tile, and scales=, if only (None, None)")
        self.layout, self.place, self._of_a, self._of_b, self._depth = layout, place, a, b, depth
        self.sums = self.total = lang.registers(lang.float32, layout.shape, 0)
        self._pieces, self._ahead = _pieces(layout, dtype, step_depth, depth)
        self._top = pinned(layout.position(0, 0, 0)[0]) if a else 0  # or each step works it out again
        last = self._pieces[-1]
        self._holds = b is None or len(last.columns) * _STACK_WIDTH <= _MOST_HELD * b.grain
        # Whether all the pieces of a step have so few scales between them that these are read once, at its start.
        self._shares = not last.k and (b is None or layout.columns * _STACK_WIDTH <= _MOST_SHARED * b.grain)
        self._defers = self._holds and (b is None or b.grain % _STACK_WIDTH == 0)
        if self._defers:
            self._kept = lang.registers(lang.float32, (layout.rows, self._cell(last.columns[-1]) + 1, layout.stack), 0)
            flat = _flat(last.sums)
            for i in range(len(flat)):
                flat[i] = 0

    @classmethod
    def bound(
        cls, a: Scales | None, b: Scales | None, block: BlockShape, stages: int
    ) -> tuple[Callable[..., PlainAccumulator], tuple[ScaleLoad, ...]]:
        if (depth := piece_depth(block.k, *(x.block for x in (a, b) if x))) % DEPTH_BYTES:
            raise CompileError(f"a block of scales must be a multiple of {DEPTH_BYTES} along K")
        first, second = (StagedScales(x, i == 1, block, depth, stages) if x else None for i, x in enumerate((a, b)))
        factory = functools.partial(cls, a=first, b=second, step_depth=block.k, depth=depth)
        return factory, tuple(x for x in (first, second) if x)

    def take(self, team: WarpMma, step: Step, release: Callable[[], None]) -> None:
        pieces, ahead = self._pieces, self._ahead
        self.finish()  # first, or the compiler waits for the products that have been started
        tile = cast(WgmmaTile, team.tile)
        bases = _descriptor(step.a, step.buffer, tile.top(team.block, team.warp)), _descriptor(step.b, step.buffer, 0)

        def start(piece: _Piece) -> None:
            left = nbytes_to(step.a, 0, piece.k) // CHUNK_BYTES
            right = nbytes_to(step.b, piece.columns[0] * _STACK_WIDTH, piece.k) // CHUNK_BYTES
            tile.start(step, bases[0] + left, bases[1] + right, self._depth, piece.sums)

        for piece in pieces[:ahead]:
            start(piece)
        shared = self._factors(step.buffer, 0) if self._shares else None
        if shared:
            for at in (at for piece in pieces for at in self._lines(piece)):
                shared(*at)
        for number, piece in enumerate(pieces):
            factors, is_last = shared or self._factors(step.buffer, piece.k), piece is pieces[-1]
            for row, column, line in self._lines(piece) if self._holds else ():
                scale = factors(row, column, line)  # these loads end while the products run
                if is_last and self._defers and scale is not None:
                    self._kept[row, self._cell(column), line] = scale
            if is_last:
                step.between(0, 1)
            pending = min(ahead, len(pieces) - number) - 1
            lang.wgmma_wait(pending, *map(_flat, piece.sums))
            if is_last and self._holds:
                release()
            if not (is_last and self._defers):
                self._promote(piece, factors)
            if is_last and not self._holds:
                release()
            if number + ahead < len(pieces):
                start(pieces[number + ahead])

    def finish(self) -> None:
        def kept(row: int, column: int, line: int) -> Any:
            return self._kept[row, self._cell(column), line] if self._of_a or self._of_b else None

        if self._defers:
            self._promote(self._pieces[-1], functools.cache(kept))

    def _cell(self, column: int) -> int:
        """Which of B's scales a column of stacks has, if it has only one."""
        return 0 if self._of_b is None else column * _STACK_WIDTH // self._of_b.grain

    def _lines(self, piece: _Piece) -> list[tuple[int, int, int]]:
        layout = self.layout
        return [(i, j, line) for j in piece.columns for i in range(layout.rows) for line in range(layout.stack)]

    def _factors(self, buffer: Any, k: int) -> Factors:
        """Reads each scale, and makes each product of two, only once."""
        layout, a, b = self.layout, self._of_a, self._of_b

        @functools.cache
        def of_a(row: int, line: int) -> Any:
            return a and a.read(buffer, k, divide(self._top + row * WGMMA_ROWS + line * WARP_ROWS // 2, a.grain)[0])

        @functools.cache
        def of_b(column: int) -> Any:
            if b is None or b.grain % _STACK_WIDTH == 0:
                return b and b.read(buffer, k, self._cell(column))
            first = layout.position(0, column, 0)[1]
            if b.grain == 1:
                return b.read(buffer, k, first, layout.lanes)
            return lang.line([b.read(buffer, k, divide(first + i, b.grain)[0]) for i in range(layout.lanes)])

        @functools.cache
        def of_both(row: int, column: int, line: int) -> Any:
            x, y = of_a(row, line), of_b(column)
            return y if x is None else x if y is None else x * y

        alike = layout.columns if b is None else 1 if b.grain % _STACK_WIDTH else b.grain // _STACK_WIDTH
        return lambda row, column, line: of_both(row, column // alike * alike, line)

    def _promote(self, piece: _Piece, factors: Factors) -> None:
        lanes = self.layout.lanes
        for row, column, line in self._lines(piece):
            partial = piece.sums.load((row, column - piece.columns[0], line, 0), lanes).to(lang.float32)
            scale, total = factors(row, column, line), self.total.load((row, column, line, 0), lanes)
            self.total.store((row, column, line, 0), total + (partial if scale is None else partial * scale))


def _descriptor(stage: Stage, buffer: Index, outer: Index) -> lang.Value:
    """`descriptor_of` in fewer instructions: one multiply-add for the buffer, and one add for each offset from it."""
    first, step = descriptor_of(stage, 0, outer), buffer_bytes(stage.layout, stage.sheet) // CHUNK_BYTES
    low = first.to(lang.uint32) + lang.cast(buffer, lang.uint32) * step
    return cast(lang.Value, pinned(low.to(lang.uint64) | first >> 32 << 32))


def _flat(sums: Any) -> Any:
    return sums.reshape(math.prod(sums.shape))


def _pieces(layout: FragmentLayout, dtype: DType, step_depth: int, depth: int) -> tuple[list[_Piece], int]:
    """The pieces of a step, and how many are under way at once."""
    rows, columns, stack, lanes = layout.shape
    room = _MOST_SUMS - rows * columns * stack * lanes
    width = columns if 2 * room >= _MOST_SUMS else columns // 2
    starts = [(left, k) for k in range(0, step_depth, depth) for left in range(0, columns, width)]
    ahead = min(room // (rows * width * stack * lanes), len(starts), _MOST_PIECES)
    if not ahead or columns % width:
        raise CompileError("the tile leaves too few registers for partial sums")
    partials = [lang.registers(dtype, (rows, width, stack, lanes)) for _ in range(ahead)]
    return [_Piece(range(x, x + width), k, partials[i % ahead]) for i, (x, k) in enumerate(starts)], ahead
