"""Loaders, which bring operand tiles from global memory to a stage.

A `Reader` finds an operand's elements, and a `Strategy` says who moves which of them, and with what instruction. This
file has both interfaces and their TMA forms. `readers.py` and `strategies.py` have those in which threads move data.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.common import Component, ceil_div, divide
from tilewright.kernels.tile.stages import CHUNK_BYTES, GROUP_ROWS, Layout, OperandTile, Stage, SwizzledLayout
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index
from tilewright.tma.descriptor import TensorMapDescriptor
from tilewright.tma.enums import TensorMapL2Promotion
from tilewright.tma.maps import tensor_map
from tilewright.tma.spec import MapSpec

MAX_BOX = 256  # A TMA box has at most this many rows.
_MAX_TASKS = 64  # At most this many of a thread's tasks are unrolled, or held in registers.
_REGISTERS_IN_FLIGHT = 64  # A thread's synchronous loads fill at most this many registers at a time.
_SECTOR_BYTES = 32
_ALL = slice(None)


class Operand(NamedTuple):
    """What the host knows of an operand: its dtype in memory, and whether K is its contiguous axis."""

    dtype: DType
    k_major: bool


class Reader(abc.ABC):
    """Finds the elements of `batch` matrices of `outer` by `k`, and gives zeros outside them.

    A line is the vector that one thread moves at a time. It runs along K if `k_major`, and else along the outer axis.
    A loader locates each of its lines for the first step, and then reads them moved along K.
    """

    dtype: DType
    k_major: bool
    batch: tuple[Index, ...]
    outer: Index
    k: Index

    @property
    def operand(self) -> Operand:
        return Operand(self.dtype, self.k_major)

    def locate(self, batch: Sequence[Index], outer: Index, k: Index) -> Any:
        """Returns what the other methods take as `spot`. Work that is the same for all steps belongs here."""
        return tuple(batch), outer, k

    def read(self, spot: Any, k: Index, lanes: int) -> Any:
        """Starts the loads of the line `k` further along. Arithmetic on them belongs in `decode`, or it will wait."""
        raise CompileError(f"{type(self).__name__} does not serve a synchronous strategy")

    def read_all(
        self, spots: Sequence[Any], moves: Sequence[tuple[Index, Index]], k: Index, lanes: int
    ) -> Sequence[Any]:
        """Reads all a thread's lines. `moves` are their rows and columns, counted from the thread's first."""
        return [self.read(spot, k, lanes) for spot in spots]

    def decode(self, loaded: Any) -> lang.Value:
        """Returns the line for what `read` gave."""
        line: lang.Value = loaded
        return line

    def source(self, spot: Any, k: Index, lanes: int) -> tuple[lang.Tensor, Any]:
        """Returns, for cp.async, the line's first element and whether the line lies inside the operand."""
        raise CompileError(f"{type(self).__name__} does not serve an asynchronous strategy")

    def box(self, spot: Any, k: Index) -> tuple[Any, ...]:
        """Returns, for TMA, the map, the coordinates of the box that starts here and any im2col offsets."""
        raise CompileError(f"{type(self).__name__} does not serve TMA")

    def prefetch(self, spot: Any, k: Index) -> None:  # noqa: B027
        """May ask for the line to be brought into the L2 cache."""

    def _take_shape(self, array: lang.Tensor | lang.TensorMap, k_major: bool) -> None:
        if len(array.shape) < 2:
            raise CompileError(f"a reader needs a matrix, and got {array!r}")
        self.dtype, self.k_major, self.batch = array.dtype, k_major, array.shape[:-2]
        self.outer, self.k = array.shape[-2:] if k_major else array.shape[:-3:-1]

    def _index(self, spot: Any, k: Index) -> tuple[Index, ...]:
        batch, outer, first = spot
        return (*batch, outer, first + k) if self.k_major else (*batch, first + k, outer)


class TmaReader(Reader):
    """Reads through a tensor map, whose last axis is K if `k_major` and the outer one if not."""

    def __init__(self, tensor_map: lang.TensorMap, k_major: bool = True) -> None:
        if not isinstance(tensor_map, lang.TensorMap):
            raise CompileError(f"{type(self).__name__} takes a tensor map, as Composition.tensor_map makes them")
        self.tensor_map = tensor_map
        self._take_shape(tensor_map, k_major)

    def box(self, spot: Any, k: Index) -> tuple[Any, ...]:
        return self.tensor_map, self._index(spot, k)


class Share(NamedTuple):
    """Says that `threads` threads move an operand tile, as it lies in global memory, in lines of `lanes`."""

    tile: OperandTile
    lanes: int
    threads: int

    @property
    def sheet(self) -> OperandTile:
        """The name that the manual gives to `tile`."""
        return self.tile

    @property
    def warps(self) -> int:
        return self.threads // WARP_SIZE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy(Component, abc.ABC):
    """Gives each thread a `job`, the position of its first line, and `task`s, the displacements to its other lines.

    Attributes:
        kind: "sync" goes through registers, and so can convert, scale and transpose. "async" is cp.async.
        layout: The layout of the stage.
        line_bytes: What a thread moves at a time.
        aligned: Whether a kernel asks for rows that are whole, aligned lines. If not, it reads any strides.
        precompute_job: Whether lines are located once for each output tile, which takes registers, or at each step.
    """

    kind: ClassVar[str]

    layout: Layout = SwizzledLayout()
    line_bytes: int = CHUNK_BYTES
    aligned: bool = True
    precompute_job: bool = False

    @abc.abstractmethod
    def job(self, share: Share, thread: Index) -> tuple[Any, Any]:
        """Returns the row and column of the thread's first line."""

    @abc.abstractmethod
    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        """Returns the rows and columns from a thread's first line to another of its lines."""

    def share(self, tile: OperandTile, threads: int) -> Share:
        return Share(tile, max(self.line_bytes // tile.dtype.itemsize, 1), threads)

    def tasks(self, share: Share) -> int:
        """Returns how many lines each thread moves."""
        return share.tile.rows * share.tile.columns // (share.lanes * share.threads)

    def refusal(self, share: Share) -> str | None:
        """Returns why the threads cannot share the operand tile in this way, or None."""
        tile, lanes, threads = share
        if self.line_bytes not in (1, 2, 4, 8, 16, 32, 64):
            return f"line_bytes is {self.line_bytes}; it must be a power of two up to 64"
        may_be_misaligned = lanes > 1 and not self.aligned
        if self.kind == "async" and (lanes * tile.dtype.itemsize not in (4, 8, 16) or may_be_misaligned):
            return "cp.async moves 4, 8 or 16 aligned bytes"
        if tile.columns % lanes or tile.rows * tile.columns % (lanes * threads):
            return f"{threads} threads cannot share an operand tile of {tile} in lines of {lanes}"
        return self.layout.refusal(tile)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tma(Strategy):
    """One thread asks for boxes. `multicast` blocks of a cluster share the operand tile, and each fetches a part.

    In its `Share`, a line is a box, `lanes` is the box's rows, and the threads are the blocks.
    """

    kind = "tma"
    multicast: int = 1
    l2_promotion: str = "256B"
    _min_boxes: int = 1  # The tile's rows are cut into at least this many boxes.
    _evicts_first: bool = False  # The L2 cache gives up these boxes before other data.

    def in_boxes(self, count: int) -> "Tma":
        """Returns the strategy that cuts a tile's rows into at least `count` boxes."""
        return dataclasses.replace(self, _min_boxes=max(self._min_boxes, count))

    def share(self, tile: OperandTile, threads: int) -> Share:
        boxes = max(self.multicast, self._min_boxes, ceil_div(tile.rows, MAX_BOX))
        return Share(tile, tile.rows // boxes, self.multicast)

    def tasks(self, share: Share) -> int:
        return self._boxes_down(share) * (share.tile.columns // self.layout.atom(share.tile)[1])

    def job(self, share: Share, thread: Index) -> tuple[Any, Any]:
        return lang.cluster_rank() * (share.tile.rows // share.threads) if share.threads > 1 else 0, 0

    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        panel, down = divide(number, self._boxes_down(share))
        return down * share.lanes, panel * self.layout.atom(share.tile)[1]

    def refusal(self, share: Share) -> str | None:
        if not isinstance(self.layout, SwizzledLayout):
            return "TMA needs the swizzled layout"
        if self.l2_promotion not in list(TensorMapL2Promotion):
            return f"l2_promotion is {self.l2_promotion!r}; it must be one of {', '.join(TensorMapL2Promotion)}"
        if self.multicast not in (1, 2, 4, 8):
            return f"multicast is {self.multicast}; it must be 1, 2, 4 or 8"
        if not share.lanes or share.lanes % GROUP_ROWS or share.tile.rows % (share.lanes * share.threads):
            return f"{share.tile.rows} rows cannot be cut into boxes of whole groups of {GROUP_ROWS} for each block"
        return self.layout.refusal(share.tile)

    def map_spec(self, tile: OperandTile, rank: int) -> MapSpec:
        """Returns the tensor map that the reader needs. Tensor cores would truncate float32, so the copy rounds it."""
        box = (1,) * (rank - 2) + (self.share(tile, 1).lanes, self.layout.atom(tile)[1])
        swizzle, data_type = f"{SwizzledLayout().span(tile)}B", "tfloat32" if tile.dtype is lang.float32 else ""
        return MapSpec(tile.dtype, rank, box, swizzle, self.l2_promotion, data_type=data_type)

    def _boxes_down(self, share: Share) -> int:
        return share.tile.rows // (share.lanes * share.threads)


def tensor_map_for(array: Any, spec: MapSpec) -> TensorMapDescriptor:
    """Makes, on the host, the tensor map that a strategy's or a store's `map_spec` asks for."""
    return tensor_map(
        array, spec.box_dim, data_type=spec.data_type, swizzle=spec.swizzle, l2_promotion=spec.l2_promotion
    )


class LoadConfig(NamedTuple):
    """What the host knows of one operand's loads: the strategy, its threads' share, and the tile in the stage."""

    strategy: Strategy
    share: Share
    staged: OperandTile

    @staticmethod
    def of(strategy: Strategy, tile: OperandTile, threads: int = 1, staged: OperandTile | None = None) -> "LoadConfig":
        """Returns the config in which `threads` load `tile`. By default the stage keeps its dtype and orientation."""
        return LoadConfig(strategy, strategy.share(tile, threads), staged or tile)

    @property
    def buffer_bytes(self) -> int:
        return self.strategy.layout.buffer_bytes(self.staged)

    def map_spec(self, rank: int) -> MapSpec | None:
        """Returns the tensor map that the operand must be given as, if any."""
        return self.strategy.map_spec(self.share.tile, rank) if isinstance(self.strategy, Tma) else None

    def refusal(self, holds_loads: bool = False) -> str | None:
        """Returns why it cannot load, or None. `holds_loads` says that a whole tile is in registers at once."""
        strategy, share, staged = self
        if strategy.kind != "sync":
            if staged.dtype is not share.tile.dtype:
                return f"only a synchronous strategy converts {share.tile.dtype} to {staged.dtype}"
            if staged.k_major != share.tile.k_major and (strategy.kind == "tma" or share.lanes > 1):
                axis = "K" if staged.k_major else "the outer axis"
                return f"the tile needs {axis} contiguous, and it cannot transpose"
        if reason := strategy.refusal(share) or strategy.layout.refusal(staged):
            return reason
        holds = strategy.precompute_job or holds_loads or strategy.kind != "sync"
        if holds and (tasks := strategy.tasks(share)) > _MAX_TASKS:
            return f"each thread would hold {tasks} tasks, and the limit is {_MAX_TASKS}"
        return None


class Loader:
    """One operand's reader and strategy in a kernel. It allocates a `stage` of `buffers` tiles.

    `packing` values of K share one stored element. `prepare` is applied to each line that passes through registers.
    """

    def __init__(
        self,
        reader: Reader,
        config: LoadConfig,
        buffers: int,
        packing: int = 1,
        prepare: Callable[[lang.Value], lang.Value] = lambda line: line,
    ) -> None:
        self.reader, self.strategy, self.share = reader, config.strategy, config.share
        self.packing, self.prepare = packing, prepare
        self.stage = Stage(config.strategy.layout, config.staged, buffers)

    @property
    def nbytes(self) -> int:
        """The bytes of one operand tile in global memory."""
        tile = self.share.tile
        return tile.rows * tile.columns * tile.dtype.itemsize

    def prefetch_map(self) -> None:
        """Brings any tensor map into TMA's cache. It reads no array, so it may come before the wait for PDL."""
        if isinstance(self.reader, TmaReader):
            lang.tma_prefetch_map(self.reader.tensor_map)


class _Line(NamedTuple):
    """One task: its position in the operand tile, its spot in the operand, and its displacement from the job."""

    outer: Index
    k: Index
    spot: Any
    move: tuple[Index, Index]


class TileIterator:
    """Loads, for one thread, the operand tiles that start at `outer` in one matrix of the batch, at any K."""

    def __init__(self, loader: Loader, batch: Sequence[Index], outer: Index, thread: Index = 0) -> None:
        self._loader, self._batch, self._outer, self._thread = loader, batch, outer, thread
        self._reader, self._strategy, self._share = loader.reader, loader.strategy, loader.share
        self._count = loader.strategy.tasks(loader.share)
        self._located = self._lines(range(self._count)) if loader.strategy.precompute_job else None

    def request(self, buffer: Index, k: Index, barrier: lang.MBarrier) -> None:
        """Has TMA fill a buffer with the tile at `k`. `barrier` must expect the loader's `nbytes`."""
        assert isinstance(self._strategy, Tma)
        tile, _, blocks = self._share
        for line in self._located or self._lines(range(self._count)):
            source, coordinates, *rest = self._reader.box(line.spot, k // self._loader.packing)
            wanted, spec = self._strategy.map_spec(tile, len(coordinates)), source._spec
            if (spec.box_dim[-2:], spec.swizzle) != (wanted.box_dim[-2:], wanted.swizzle):
                raise CompileError(f"the tensor map must have the box {wanted.box_dim} and swizzle {wanted.swizzle}")
            multicast = (1 << blocks) - 1 if blocks > 1 else None
            destination, offsets = self._loader.stage.at(buffer, line.outer, line.k), rest[0] if rest else None
            evicts = self._strategy._evicts_first
            lang.tma_load(
                destination, source, coordinates, barrier, offsets=offsets, multicast=multicast, evict_first=evicts
            )

    def start(self, buffer: Index, k: Index, tasks: slice = _ALL) -> list[Any]:
        """Starts the thread's loads of the tile at `k`, and returns what `finish` takes. Only cp.async writes yet."""
        return self._start(self._located[tasks] if self._located else self._lines(range(self._count)[tasks]), buffer, k)

    def finish(self, buffer: Index, started: list[Any]) -> None:
        """Stores what synchronous loads have brought."""
        for outer, k, loaded in started:
            line = self._loader.prepare(self._reader.decode(loaded))
            self._loader.stage.write(buffer, outer, k, line, self._share.tile.k_major)

    @lang.function
    def fill(self, buffer: Index, k: Index) -> None:
        """Calls `start` and `finish`, for as many lines at a time as registers hold."""
        line_registers = 4 if self._strategy.aligned else min(self._share.lanes, 8)
        most = 1 if self._share.threads == 1 else _REGISTERS_IN_FLIGHT // line_registers
        if self._located or self._count <= most:
            self.finish(buffer, self.start(buffer, k))
        else:
            group = max(x for x in range(1, most + 1) if self._count % x == 0)
            for turn in lang.loop(self._count // group, unroll=1):
                self.finish(buffer, self._start(self._lines([turn * group + i for i in range(group)]), buffer, k))

    def prefetch(self, k: Index) -> None:
        """Asks for the tile at `k` to be brought into the L2 cache."""
        tile, _, threads = self._share
        width = min(_SECTOR_BYTES // tile.dtype.itemsize, tile.columns)
        for first in range(0, tile.rows * (tile.columns // width), threads):
            row, line = divide(first + self._thread, tile.columns // width)
            outer, within = tile.orient(row, line * width + (width - 1))  # A misaligned row needs its last sector.
            spot = self._reader.locate(self._batch, self._outer + outer, within)
            self._reader.prefetch(spot, k // self._loader.packing)

    def _lines(self, numbers: Sequence[Index]) -> list[_Line]:
        (row, column), lines = self._strategy.job(self._share, self._thread), []
        for down, along in (self._strategy.task(self._share, number) for number in numbers):
            outer, k = self._share.tile.orient(row + down, column + along)
            lines.append(_Line(outer, k, self._reader.locate(self._batch, self._outer + outer, k), (down, along)))
        return lines

    def _start(self, lines: list[_Line], buffer: Index, k: Index) -> list[Any]:
        (tile, lanes, _), packing = self._share, self._loader.packing
        k = k if packing == 1 else k // (tile.k * packing) * tile.k
        if self._strategy.kind == "sync":
            loaded = self._reader.read_all([x.spot for x in lines], [x.move for x in lines], k, lanes)
            return [(line.outer, line.k, x) for line, x in zip(lines, loaded, strict=True)]
        first = tile.orient(*self._strategy.job(self._share, self._thread))
        for line in lines:
            source, inside = self._reader.source(line.spot, k, lanes)
            destination = self._loader.stage.moved(*tile.orient(*line.move)).at(buffer, *first)
            lang.cp_async(destination, source, lanes * tile.dtype.itemsize, mask=inside)
        return []
