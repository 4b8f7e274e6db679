"""The grouped matmuls: the other families' compositions, under a scheduler that gives each matmul one group of rows.

The ends of the groups lie in device memory, so each block surveys them, and then searches for each tile's group.
"""

import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.catalog import Launch, register
from tilewright.catalog.arguments.outputs import output_names
from tilewright.kernels.common import ceil_div, divide, is_constant
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs, dense
from tilewright.kernels.gemm.configs.dense import AmpereGemm, BuiltinGemm, GemmConfig, PortableGemm
from tilewright.kernels.gemm.configs.scaled import AmpereScaledGemm, HopperScaledGemm, PortableScaledGemm, ScaledGemm
from tilewright.kernels.gemm.epilogue import PerRow
from tilewright.kernels.gemm.grouped.accumulators import HalvingAccumulator
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments, ScaledGroupedArguments
from tilewright.kernels.gemm.grouped.gathering import GatheringReader, gathering
from tilewright.kernels.gemm.grouped.row_sums import with_row_sums
from tilewright.kernels.gemm.kernel import ComposedGemm
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.schedulers import Problem, TilePerBlock, TileScheduler, WorkTile
from tilewright.kernels.tile.loaders import Loader, Operand, Reader, TileIterator, Tma
from tilewright.kernels.tile.mma.base import BlockShape, TiledMma
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, WgmmaTile
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS
from tilewright.kernels.tile.stages import CHUNK_BYTES
from tilewright.kernels.tile.stores import StagedStore, TmaStore
from tilewright.lang.flow import Range
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.math import maximum
from tilewright.lang.parameters import Spec
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, multiple_of, where
from tilewright.runtime.specs import NARROW_LIMIT

_RUNS = WARP_SIZE
_SEARCH = (8, 4), (1, 8)  # Each round has a step and a width. Its loads do not wait for one another.

_MOST_WAVES = 64  # Blocks that do not persist come in at most this many waves, since each surveys the groups.
_ALL_THAT_FIT = 1 << 30
_UNSHARED = 0.05  # A cluster loses this share if the groups are too short for its blocks to share weights.
_FLAT = 0.05  # Tiles of 64 rows lose this share on longer groups, since they load the weights twice as often.
# A long kernel runs at the power limit, where a small tile loses this share by moving more bytes for each MMA.
_SMALL_WHEN_HOT, _SMALL_TILE, _HOT_CYCLES = 0.1, 128 * 128, 250_000
_GROUPED_EPILOGUE_CYCLES = 0.13  # Per element, a tile takes this much longer to find and to store than a dense one.

CONFIGS = [
    *(GemmConfig(Cooperative, 128, 256, cluster) for cluster in (2, 1)),
    *(GemmConfig(PingPong, m, n, cluster) for m, n in ((128, 128), (64, 256)) for cluster in (2, 1)),
    GemmConfig(PingPong, 128, 192, 2),
    # Few rows in a group.
    GemmConfig(PingPong, 64, 128, panels=2),
    GemmConfig(Cooperative, 64, 64, panels=2),
    # What TMA cannot address.
    GemmConfig(PingPong, 128, 128, unaligned=("out",)),
    GemmConfig(Cooperative, 128, 128, unaligned=("a", "b", "out")),
]


class Group(NamedTuple):
    """A group's number and rows, and how many tiles the groups before it have."""

    number: Index
    start: Index
    end: Index
    before: Index


class Groups:
    """Reads `ends` as rows up to `rows`. An end below an earlier one counts as that one, so groups share no row.

    The groups are cut into 32 runs, and a table in shared memory has each run's first row and first tile.
    `tiles(size)` counts a group's tiles.
    """

    def __init__(self, ends: lang.Tensor, rows: Index, tiles: Callable[[Index], Index]) -> None:
        self._ends, self._rows, self._tiles = ends, rows, tiles
        self._count = lang.cast(ends.shape[0], lang.int32)
        self._length = ceil_div(self._count, _RUNS)
        self._starts, self._before = (lang.shared(lang.int32, _RUNS + 1) for _ in range(2))

    @property
    def tiles(self) -> Index:
        """The number of tiles in all the groups."""
        count: Index = self._before[_RUNS]
        return count

    @lang.function
    def survey(self, writes: lang.Value | bool) -> Index:
        """Gives the last end. Whole warps call it, and the one that `writes`, or the one thread, fills the table."""
        if lang.block_size() % WARP_SIZE:
            start = before = lang.cast(0, lang.int32)
            for run in lang.loop(_RUNS, unroll=1):
                self._note(run, start, before, writes)
                start, before = self._through(run, start, before)
            self._note(_RUNS, start, before, writes)
            return start
        lane, zero = lang.lane_index(), lang.cast(0, lang.int32)
        end = _prefix_scan(maximum, self._through(lane, zero, zero)[0])
        start = where(lane > 0, lang.shuffle_up(end, 1), 0)
        tiles = self._through(lane, start, zero)[1]
        after = _prefix_scan(operator.add, tiles)
        self._note(lane, start, after - tiles, writes)
        self._note(_RUNS, end, after, writes & (lane == _RUNS - 1))
        return lang.shuffle(end, _RUNS - 1)

    @lang.function
    def find(self, tile: Index) -> Group:
        """Returns the group of one of the `tiles`."""
        run: Index = 0
        for step, width in _SEARCH:
            run += step * sum([self._before[run + step * i] <= tile for i in range(1, width)])
        number, start, before = run * self._length, self._starts[run], self._before[run]
        end = self._end(number, start)
        # The first bound holds whatever another kernel writes to the ends meanwhile.
        while number + 1 < self._count and before + self._tiles(end - start) <= tile:
            number, start, before = number + 1, end, before + self._tiles(end - start)
            end = self._end(number, start)
        return Group(number, start, end, before)

    @lang.function
    def _through(self, run: Index, start: Any, tiles: Any) -> tuple[Any, Any]:
        """Returns the row and the count of tiles at the end of a run, given those at its start."""
        first = run * self._length
        for number in lang.loop(first, min(first + self._length, self._count), unroll=4):
            end = self._end(number, start)
            start, tiles = end, tiles + self._tiles(end - start)
        return start, tiles

    def _end(self, number: Index, start: Index) -> Index:
        return clamped_end(self._ends[number], start, self._rows)

    def _note(self, run: Index, start: Index, before: Index, writes: lang.Value | bool) -> None:
        self._starts.store(run, start, mask=writes)
        self._before.store(run, before, mask=writes)


def clamped_end(end: Index, start: Index, rows: Index) -> lang.Value:
    """Returns what an end counts as, for a group that begins at `start`."""
    return lang.cast(where(end < start, start, where(end < rows, end, rows)), lang.int32)


@lang.function
def _prefix_scan(join: Callable[[Any, Any], Any], x: lang.Value) -> lang.Value:
    """Joins each lane's value with those of the lanes below it."""
    for distance in (1, 2, 4, 8, 16):
        x = where(lang.lane_index() >= distance, join(x, lang.shuffle_up(x, distance)), x)
    return x


class GroupedTileScheduler(TileScheduler):
    """Takes the groups in turn, so that the tiles in flight share few weights. A group's tiles start at its first row.

    They snake down one column and up the next, and a cluster takes consecutive ones. So an odd number of rows of tiles
    wastes none: a cluster at a turn has two columns, and each of its blocks is `alone` with its B.
    """

    def __init__(self, problem: Problem, block: BlockShape, raster_rows: int, ends: lang.Tensor) -> None:
        super().__init__(problem, block, raster_rows, False)
        self._columns = lang.cast(self._columns, lang.int32)
        self.groups = Groups(ends, problem.m, self._tiles_of)

    def indices(self, first: Index = 0, every: int = 1) -> Range:
        count, index = self.groups.tiles, lang.cluster_index()
        waves = _covering(count, lang.grid_size() // self._cluster)
        clusters = _covering(count, waves)  # A short last wave would otherwise run alone.
        start = where(index < clusters, index + first * clusters, count)
        return lang.loop(start, count, every * clusters, unroll=1).known_to_fit()

    @lang.function
    def work_tile(self, index: Index) -> WorkTile:
        group, raster_rows, cluster = self.groups.find(index), self._raster_rows * self._cluster, self._cluster
        top, first = 0, (index - group.before) * cluster
        if first >= raster_rows * self._columns:  # The tensor cores may be waiting, and a division is slow.
            raster_group, first = divide(first, raster_rows * self._columns)
            top = raster_group * raster_rows
        height = ceil_div(group.end - group.start, self._block.m) - top
        height = where(height < raster_rows, where(height > 1, height, 1), raster_rows)
        rank = lang.cluster_rank() if cluster > 1 else 0
        column, down = divide(first + rank, height)
        row = group.start + (top + where(column % 2 == 0, down, height - 1 - down)) * self._block.m
        if cluster == 1:
            return WorkTile((group.number,), row, column * self._block.n, end=group.end)
        alone = (down < rank) | (down - rank + cluster > height)
        spare = column >= self._columns  # Such a block only fills up the group's last cluster.
        column, end = where(spare, 0, column), where(spare, group.start, group.end)
        return WorkTile((group.number,), row, column * self._block.n, end=end, alone=alone)

    def iterator(self, loader: Loader, work: WorkTile, outer: Index, thread: Index) -> TileIterator:
        if isinstance(loader.strategy, Tma) and loader.strategy.multicast > 1:
            return _SometimesMulticast(loader, loader.strategy, work, outer)
        return super().iterator(loader, work, outer, thread)

    def is_idle(self, work: WorkTile, mma: TiledMma, warp: Index) -> lang.Value | bool:
        """One of two warpgroups is idle if all its rows lie past the end of the group."""
        if mma.threads == WARPGROUP_SIZE:
            return False
        assert work.end is not None
        return work.row + warp // WARPGROUP_WARPS * (self._block.m * WARPGROUP_SIZE // mma.threads) >= work.end

    def _tiles_of(self, size: Index) -> Any:
        return ceil_div(ceil_div(size, self._block.m) * self._columns, self._cluster)


class _SometimesMulticast(TileIterator):
    """A block that is alone with its B fetches all the same boxes for itself, so its barriers count the same bytes."""

    def __init__(self, loader: Loader, strategy: Tma, work: WorkTile, outer: Index) -> None:
        super().__init__(loader, work.batch, outer)
        own = copy.copy(loader)  # The copy fills the same stage.
        own.strategy = dataclasses.replace(strategy.in_boxes(strategy.multicast), multicast=1)
        own.share = own.strategy.share(loader.share.tile, 1)
        self._alone, self._own = work.alone, TileIterator(own, work.batch, outer)

    @lang.function
    def request(self, *arguments: Any) -> None:
        if self._alone:
            self._own.request(*arguments)
        else:
            TileIterator.request(self, *arguments)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grouped(TilePerBlock):
    """Matmul `g` of the batch has the rows from `ends[g - 1]` to `ends[g]`. The rest of `outputs` becomes zero.

    It is made inside a kernel. `handles_pdl` is the mainloop's, which then synchronizes before it asks for tiles.
    """

    ends: lang.Tensor
    outputs: tuple[lang.Tensor, ...]
    scales: lang.Tensor | None  # A quantized output's scales become 1 where it is zero.
    handles_pdl: bool

    @lang.function
    def scheduler(self, problem: Problem, block: BlockShape, may_overlap: lang.Value | bool) -> TileScheduler:
        scheduler = GroupedTileScheduler(problem, block, self.band, self.ends)
        width = 1 if lang.block_size() % WARP_SIZE else WARP_SIZE
        busy = 1 if self.handles_pdl else 0  # The first warp then sets up the barriers meanwhile.
        warp, lane = divide(lang.thread_index() - busy * width, width)
        if warp >= 0:
            if self.handles_pdl:
                lang.wait_for_previous_kernel()
            end, warps = scheduler.groups.survey(warp == 0), lang.block_size() // width - busy
            first, every = end + lang.block_index() * warps + warp, lang.grid_size() * warps
            for row in lang.loop(first, problem.m, every, unroll=1).known_to_fit():
                for out in self.outputs:
                    _fill(out[0, row], 0, lane, width)
                if self.scales is not None:
                    _fill(self.scales[0, row], 1, lane, width)
        if not self.handles_pdl:
            lang.sync_block()
        return scheduler


def _covering(size: Index, step: Index) -> Any:
    """Returns how many steps cover `size`, and at least one."""
    return divide(where(size > 0, size - 1, 0), step)[0] + 1


@lang.function
def _fill(row: lang.Tensor, value: int, lane: Index, width: int) -> None:
    lanes = math.gcd(multiple_of(row.shape[0]), CHUNK_BYTES // row.dtype.itemsize)
    for line in lang.loop(lane, row.shape[0] // lanes, width).known_to_fit():
        row.store(line * lanes, lang.line([value] * lanes, row.dtype))


class RaggedGemm(ComposedGemm[Any]):
    """A composition under a schedule of groups. Put before a family among a class's bases, it groups that family."""

    def __init__(self, args: Any, composition: Composition, name: str, *others: Any, **keywords: Any) -> None:
        self._gathered, self._ungathered = args.gathered, composition
        composition = gathering(composition, args.gathered) if args.gathered else composition
        super().__init__(args, composition, name, *others, **keywords)

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        return (x for x in super().generate_kernels(args) if not x._splits)

    def refusal(self, args: Any) -> str | None:
        if self._gathered and (self.swapped or self._cluster != self._ungathered.cluster):
            return "a gathered operand can be neither swapped nor multicast"
        return "a grouped matmul cannot split K" if self._splits else super().refusal(args)

    def launch(self, args: Any, workspace: View | None) -> Launch:
        if self._gathered:  # The kernel gets the array that the rows come from.
            args = copy.copy(args)
            source = args.source.restrided((args.batches, *args.source.shape), (0, *args.source.strides))
            if self._gathered == "b":
                args.unsplit_b = source
            else:
                args.a = source if self.operands[0].k_major else source.transposed()
        return super().launch(args, workspace)

    @functools.cached_property
    def _model(self) -> costs.CostModel:
        """Gathered rows cost about as much as those that TMA loads."""
        return costs.GemmCostModel(self._ungathered, self.operands, self.swapped) if self._gathered else super()._model

    def _auxiliaries(self, args: Any) -> dict[str, Any]:
        return super()._auxiliaries(args) | ({"indices": args.indices} if self._gathered else {})

    def _readers(self, a: Any, b: Any, auxiliaries: dict[str, Any]) -> tuple[Reader, Reader]:
        first, second = (
            GatheringReader(x, reader.k_major, auxiliaries["indices"]) if name == self._gathered else reader
            for name, x, reader in zip("ab", (a, b), super()._readers(a, b, auxiliaries), strict=True)
        )
        return first, second

    def _trace_key(self) -> Hashable:
        return super()._trace_key(), self._gathered


class GroupedGemm(RaggedGemm):
    """The groups lie along M."""

    operation: ClassVar[Any] = GroupedArguments

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.costs_by_size_class = cls.cost is GroupedGemm.cost

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        return (x for x in super().generate_kernels(args) if not x.swapped)

    def refusal(self, args: Any) -> str | None:
        if max(args.m, args.batches, self._tiles(args.m, args) * self._cluster) > NARROW_LIMIT:
            return "the number of rows, groups or tiles does not fit in 32 bits"
        if args.sums_rows and not isinstance(self.composition.tile, WgmmaTile):
            return "only wgmma's kernels add up rows"
        return super().refusal(args)

    def cost(self, args: Any) -> float:
        """The host does not know the groups' sizes, so this is for rows that fall into groups at random."""
        typical, rows = copy.copy(args), args.rounded_m
        typical.batches = round(args.batches * -math.expm1(-rows / args.batches)) if args.batches else 0
        typical.rounded_m, typical.ends = ceil_div(rows, typical.batches or 1), None
        alone = self._cluster > 1 and typical.rounded_m <= self.block.m
        is_flat = self.block.m == WGMMA_ROWS < typical.rounded_m
        cycles = super().cost(typical) * (1 + _UNSHARED * alone + _FLAT * is_flat)
        is_small = self.block.m * self.block.n <= _SMALL_TILE and typical.rounded_m > WGMMA_ROWS
        return cycles * (1 + _SMALL_WHEN_HOT * (is_small and cycles > _HOT_CYCLES))

    def launch(self, args: Any, workspace: View | None) -> Launch:
        launch, units = super().launch(args, workspace), args.machine.units
        if launch.grid[0] > units:  # Only the device knows how many tiles there are, and so it evens out the waves.
            most = _MOST_WAVES * units * self._cluster
            launch.grid = _ALL_THAT_FIT if launch.persistent else min(launch.grid[0], most), 1, 1
        return launch

    def _tiles(self, rows: int, args: Any) -> int:
        """Returns the most that there can be or, for `cost`, as many as the typical groups have."""
        (m, n, _), groups, tile = self.block, min(args.batches, args.m), self.composition.tile
        columns = ceil_div(args.b_columns, n)
        if args.ends is not None:
            return int(ceil_div((ceil_div(rows, m) + groups) * columns + groups * (self._cluster - 1), self._cluster))
        unit = m // tile.warpgroups if isinstance(tile, WgmmaTile) else m  # A warpgroup past the end does nothing.
        if self.composition.accumulator is HalvingAccumulator:
            unit = m = WGMMA_ROWS
        padded = max(rows + (unit + m) / 4, m)
        return math.ceil(float(groups * padded / self.block.m * columns / self._cluster))

    def _auxiliaries(self, args: Any) -> dict[str, Any]:
        """The outputs come again as tensors, whatever the store takes them as."""
        outputs = dict(zip(output_names(len(self._outs)), args.outputs, strict=True))
        return (
            super()._auxiliaries(args) | outputs | {"ends": args.ends} | ({"sums": args.sums} if args.sums_rows else {})
        )

    def _auxiliary_spec(self, args: Any, x: Any) -> Spec:
        for spec, out in zip(self._outs, args.outputs, strict=True):
            if x is out:
                return spec._replace(map_spec=None).spec(x)
        return super()._auxiliary_spec(args, x)

    def _extras(self, extras: Sequence[Any]) -> Sequence[Any]:
        """A column of numbers, such as the weights of a router, is read once for each row."""
        return [
            PerRow(x) if isinstance(x, lang.Tensor) and is_constant(x.strides[-1], 0) else x
            for x in super()._extras(extras)
        ]

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        composition = super()._bound(auxiliaries)
        outputs = tuple(auxiliaries[name] for name in output_names(len(self._outs)))
        handles_pdl, store = composition.mainloop.handles_pdl, composition.store
        ends, scales = auxiliaries["ends"], auxiliaries.get("out_scales")
        schedule = Grouped(
            composition.schedule.band, ends=ends, outputs=outputs, scales=scales, handles_pdl=handles_pdl
        )
        store = store.with_tensors(outputs) if isinstance(store, TmaStore) else store
        composition = dataclasses.replace(composition, schedule=schedule, store=store)
        return with_row_sums(composition, auxiliaries["sums"]) if "sums" in auxiliaries else composition


class _GroupedScaled(GroupedGemm, ScaledGemm):
    operation: ClassVar[Any] = ScaledGroupedArguments


@register
class GroupedPortable(GroupedGemm, PortableGemm):
    """It takes any dtype and strides, on any GPU and on the host."""


@register
class GroupedAmpere(GroupedGemm, AmpereGemm):
    """It uses the tensor cores of other GPUs than Hopper."""


class _HopperCostModel(costs.DenseCostModel):
    """The tiles in flight belong to a few groups, whose operands fit in the L2 cache."""

    def __init__(self, composition: Composition, operands: tuple[Operand, Operand]) -> None:
        super().__init__(composition, operands, False)
        self.epilogue_cycles += _GROUPED_EPILOGUE_CYCLES * self.block[0] * self.block[1]

    def _reread_bytes(self, args: Any, waves: float, splits: int) -> float:
        return 0


@register
class GroupedHopper(GroupedGemm, BuiltinGemm[Any]):
    """None is swapped: a tile of 64 rows already multiplies faster than memory brings the weights."""

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        dtype, out_16_bit = dense.tensor_core_dtype(args), dense.has_16_bit_outputs(args)
        staged = tuple(args.staged_extras.values())
        traffic = dense.Traffic(staged, len(args.outputs)) if staged else None
        for config in (x for x in CONFIGS if out_16_bit or not x.has_register_pressure):
            composition, _ = dense.compose(config, dtype.itemsize, False, args.gating, out_16_bit, traffic)
            if config.panels > 1:  # Reading ahead by 256 bytes slows weights that stream from memory.
                composition = dataclasses.replace(composition, b=Tma(l2_promotion="128B"))
            if args.sums_rows and isinstance(store := composition.store, StagedStore):  # A wider box would spill.
                composition = dataclasses.replace(composition, store=dataclasses.replace(store, columns=32))
            if config.m == 2 * WGMMA_ROWS * config.warpgroups:
                composition = dataclasses.replace(composition, accumulator=HalvingAccumulator)
            yield cls(args, composition, config.name, True, dtype=dtype)

    @functools.cached_property
    def _model(self) -> costs.CostModel:
        return _HopperCostModel(self._ungathered, self.operands)


@register
class GroupedPortableScaled(_GroupedScaled, PortableScaledGemm):
    """It takes any formats."""


@register
class GroupedAmpereScaled(_GroupedScaled, AmpereScaledGemm):
    """It takes operands that tensor cores multiply exactly."""


@register
class GroupedHopperScaled(_GroupedScaled, HopperScaledGemm):
    """It takes two 8-bit operands with K contiguous, and can quantize its result as it is stored."""

    def refusal(self, args: Any) -> str | None:
        if (block := self.codings[0].block) and block[0] > 1:
            return f"a tile may start at any row, and a's scales are for blocks of {block[0]} rows"
        return super().refusal(args)
