"""Loaders: one operand's way from its reader, by its strategy, to its stage."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.base.errors import CompileError
from tilewright.kernels.common import divide
from tilewright.kernels.tile.readers import Reader
from tilewright.kernels.tile.stages import Stage
from tilewright.kernels.tile.strategies import Share, Strategy
from tilewright.kernels.tile.tma import Tma
from tilewright.lang.values import Index

MAX_TASKS = 64  # that are unrolled, or held in registers
_LOADS_IN_FLIGHT = 64  # registers' worth
_SECTOR_BYTES = 32
_ALL = slice(None)


class Loader(NamedTuple):
    """`packing` values of K share one stored element. `prepare` is what the tile wants done to a line."""

    reader: Reader
    strategy: Strategy
    share: Share
    stage: Stage
    packing: int
    prepare: Callable[[lang.Value], lang.Value]

    @property
    def nbytes(self) -> int:
        """Of one sheet."""
        sheet = self.share.sheet
        return sheet.rows * sheet.columns * sheet.dtype.itemsize

    def prefetch_map(self) -> None:
        """Brings a tensor map into the copy engine's cache. It reads no array, so it may come before any wait."""
        if (tensor_map := getattr(self.reader, "tensor_map", None)) is not None:
            lang.tma_prefetch_map(tensor_map)


class _Line(NamedTuple):
    """A task: its place in the sheet, its spot in the operand, and its displacement from the job."""

    outer: Index
    k: Index
    spot: Any
    move: tuple[Index, Index]


class TileIterator:
    """A loader at work on one output tile, for one of its threads."""

    def __init__(self, loader: Loader, batch: Sequence[Index], outer: Index, thread: Index) -> None:
        self._loader, self._batch, self._outer, self._thread = loader, batch, outer, thread
        self._count, self.kind = loader.strategy.tasks(loader.share), loader.strategy.kind
        self._located = self._lines(range(self._count)) if loader.strategy.precompute_job else None

    def start(self, buffer: Index, k: Index, tasks: slice = _ALL) -> list[Any]:
        """Starts the loads of the sheet at `k`, and gives what `finish` takes. Only cp.async touches the buffer yet."""
        return self._start(self._located[tasks] if self._located else self._lines(range(self._count)[tasks]), buffer, k)

    def finish(self, buffer: Index, started: list[Any]) -> None:
        """Stores what synchronous loads have brought."""
        reader, _, share, stage, _, prepare = self._loader
        for outer, k, loaded in started:
            stage.write(buffer, outer, k, prepare(reader.decode(loaded)), share.sheet.k_major)

    @lang.function
    def fill(self, buffer: Index, k: Index) -> None:
        """`start` and `finish`, for as many lines at a time as registers hold."""
        share = self._loader.share
        most = (
            1
            if share.threads == 1
            else _LOADS_IN_FLIGHT // (4 if self._loader.strategy.aligned else min(share.lanes, 8))
        )
        if self._located or self._count <= most:
            self.finish(buffer, self.start(buffer, k))
        else:
            group = max(x for x in range(1, most + 1) if self._count % x == 0)
            for turn in lang.loop(self._count // group, unroll=1):
                self.finish(buffer, self._start(self._lines([turn * group + i for i in range(group)]), buffer, k))

    def request(self, buffer: Index, k: Index, barrier: lang.MBarrier) -> None:
        """Has TMA fill a buffer. `barrier` will count the loader's `nbytes`."""
        reader, strategy, share, stage, packing, _ = self._loader
        assert isinstance(strategy, Tma)
        for outer, first, spot, _ in self._located or self._lines(range(self._count)):
            tensor_map, coordinates, *rest = reader.box(spot, k // packing)
            wanted, spec = strategy.map_spec(share.sheet, len(coordinates)), tensor_map._spec
            if (spec.box_dim[-2:], spec.swizzle) != (wanted.box_dim[-2:], wanted.swizzle):
                raise CompileError(f"the tensor map must have the box {wanted.box_dim} and swizzle {wanted.swizzle}")
            multicast = (1 << share.threads) - 1 if share.threads > 1 else None
            start, offsets = stage.at(buffer, outer, first), rest[0] if rest else None
            lang.tma_load(start, tensor_map, coordinates, barrier, offsets=offsets, multicast=multicast)

    def prefetch(self, k: Index) -> None:
        """Asks for the sheet at `k` to be brought into the L2 cache."""
        reader, _, (sheet, _, threads), _, packing, _ = self._loader
        width = min(_SECTOR_BYTES // sheet.dtype.itemsize, sheet.columns)
        for first in range(0, sheet.rows * (sheet.columns // width), threads):
            row, line = divide(first + self._thread, sheet.columns // width)
            outer, within = sheet.turn(row, line * width + (width - 1))  # a row that straddles sectors needs the last
            reader.prefetch(reader.locate(self._batch, self._outer + outer, within), k // packing)

    def _lines(self, numbers: Sequence[Index]) -> list[_Line]:
        reader, strategy, share, *_ = self._loader
        (row, column), lines = strategy.job(share, self._thread), []
        for down, along in (strategy.task(share, number) for number in numbers):
            outer, k = share.sheet.turn(row + down, column + along)
            lines.append(_Line(outer, k, reader.locate(self._batch, self._outer + outer, k), (down, along)))
        return lines

    def _start(self, lines: list[_Line], buffer: Index, k: Index) -> list[Any]:
        reader, _, (sheet, lanes, _), stage, packing, _ = self._loader
        k = k if packing == 1 else k // (sheet.k * packing) * sheet.k
        if self.kind == "sync":
            loaded = reader.read_all([x.spot for x in lines], [x.move for x in lines], k, lanes)
            return [(line.outer, line.k, x) for line, x in zip(lines, loaded, strict=True)]
        first = sheet.turn(*self._loader.strategy.job(self._loader.share, self._thread))
        for line in lines:
            source, inside = reader.source(line.spot, k, lanes)
            destination = stage.moved(*sheet.turn(*line.move)).at(buffer, *first)
            lang.cp_async(destination, source, lanes * sheet.dtype.itemsize, mask=inside)
        return []
