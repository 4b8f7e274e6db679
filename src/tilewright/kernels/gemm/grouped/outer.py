"""The matmuls that are grouped along K: the dense compositions, with a range of K for each work tile.

A small kernel first lists the groups from the longest to the shortest. The blocks then share the work evenly, though
each takes its tiles in a fixed order, and the tiles in flight are equally long and so stay together in the L2 cache.
"""

import copy
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar, Self

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.catalog import Launch, register
from tilewright.catalog.providers.language import LanguageKernel, Step
from tilewright.kernels.common import ceil_div, divide, pdl_sync, supports_pdl
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import dense
from tilewright.kernels.gemm.configs.dense import AmpereGemm, BuiltinGemm, GemmConfig, PortableGemm
from tilewright.kernels.gemm.grouped.accumulators import ShorteningAccumulator
from tilewright.kernels.gemm.grouped.arguments import OuterArguments
from tilewright.kernels.gemm.grouped.gathering import GatheringReader
from tilewright.kernels.gemm.grouped.kernel import RaggedGemm
from tilewright.kernels.gemm.grouped.scheduler import clamped_end
from tilewright.kernels.gemm.kernel import MAX_COORDINATE, ComposedGemm, OperandSpec
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.schedulers import Problem, TilePerBlock, TileScheduler, WorkTile
from tilewright.kernels.tile.clipping import CLIPPED_RANK, clippable, clipped_corner
from tilewright.kernels.tile.loaders import Loader, Reader, TileIterator, TmaReader
from tilewright.kernels.tile.mma.base import BlockShape
from tilewright.kernels.tile.mma.registers import RegisterTile
from tilewright.kernels.tile.readers import StridedReader, pieces_inside
from tilewright.kernels.tile.stores import DirectStore
from tilewright.lang.parameters import Fixed, Spec
from tilewright.lang.values import Index, where
from tilewright.runtime.kernel import kernel
from tilewright.tma.spec import MapSpec

_SORTED = 256  # The groups are sorted in batches of this many, with a thread for each.
_FIELDS = 4  # A row of the table has a group's number, its start and its end, and is padded to a vector.

CONFIGS = [
    *(GemmConfig(Cooperative, 128, 256, cluster) for cluster in (2, 1)),
    *(GemmConfig(PingPong, 128, n, 2) for n in (192, 128)),
    *(GemmConfig(PingPong, m, 128) for m in (128, 64)),
    # This is for a B that is gathered, which a cluster cannot share.
    GemmConfig(PingPong, 192, 128),
    # This is for few tiles.
    GemmConfig(Cooperative, 64, 64, panels=2),
    # These are for what TMA cannot address.
    GemmConfig(PingPong, 128, 128, unaligned=("out",)),
    GemmConfig(Cooperative, 128, 128, unaligned=("a", "b", "out")),
]


@kernel
def sort_groups(
    pdl: lang.Constant[bool], ends: lang.Tensor, table: lang.Tensor, rows: lang.Value, fewest: lang.Value
) -> None:
    """One block lists the groups that have at least `fewest` rows, longest first. The table's last row counts them."""
    thread, groups = lang.thread_index(), lang.cast(ends.shape[0], lang.int32)
    bounds, sizes = (lang.shared(lang.int32, _SORTED) for _ in range(2))
    pdl_sync(pdl)
    reached = listed = lang.cast(0, lang.int32)
    for first in lang.loop(0, groups, _SORTED, unroll=1):
        count: Any = min(groups - first, _SORTED)
        if thread < count:
            bounds[thread] = clamped_end(ends[first + thread], 0, rows)
        lang.sync_block()

        # A group starts at the largest end before it.
        start = reached
        for other in lang.loop(count, unroll=8):
            reached = max(reached, bounds[other])
            start = where(other < thread, reached, start)
        size = max(bounds[min(thread, count - 1)] - start, 0)
        sizes[thread] = size
        lang.sync_block()

        # Groups of one size keep their order.
        rank = listed
        for other in lang.loop(count, unroll=8):
            rank += where((sizes[other] > size) | ((sizes[other] == size) & (other < thread)), 1, 0)
            listed += where(sizes[other] >= fewest, 1, 0)
        if thread < count and size >= fewest:
            table.store((rank, 0), lang.line([first + thread, start, start + size, 0], lang.int32))
    table.store((groups, 0), listed, mask=thread == 0)


class OuterTileScheduler(TileScheduler):
    """Takes the groups in the table's order. Every other wave runs backwards, which evens out the blocks' work."""

    def __init__(
        self, problem: Problem, block: BlockShape, raster_rows: int, overlaps: lang.Value | bool, table: lang.Tensor
    ) -> None:
        super().__init__(problem, block, raster_rows, overlaps)
        self._table, self._groups = table, problem.batch[0]

    def work_tile(self, index: Index) -> WorkTile:
        clusters = lang.grid_size() // self._cluster
        wave, place = divide(index, clusters)
        last = index - place + (clusters - 1)
        work = super().work_tile(where((wave % 2 == 1) & (last < self._count()), last - place, index))
        group, start, end, _ = self._table.load((work.batch[0], 0), _FIELDS)
        return work._replace(batch=(group,), k=start, k_end=end)

    def steps(self, work: WorkTile) -> Index:
        """An empty group takes one step, which loads only zeros."""
        assert work.k_end is not None
        steps: Index = ceil_div(where(work.k_end > work.k, work.k_end - work.k, 1), self._block.k)
        return steps

    def previous_steps(self, index: Index) -> Index:
        previous = index - lang.grid_size() // self._cluster
        return self.steps(self.work_tile(where(previous < 0, index, previous)))

    def iterator(self, loader: Loader, work: WorkTile, outer: Index, thread: Index) -> TileIterator:
        assert work.k_end is not None
        clipped = copy.copy(loader)  # The copy fills the same stage.
        clipped.reader = _up_to(loader.reader, work.k_end)
        return super().iterator(clipped, work, outer, thread)

    def _count(self) -> Index:
        count: Index = self._table[self._groups, 0] * (self._rows * self._columns)
        return count


class _ClippedTmaReader(TmaReader):
    """Reads a clippable map of `array`, which has a row for each K, and gives zeros from `k` on."""

    def __init__(self, tensor_map: lang.TensorMap, array: lang.Tensor) -> None:
        self.tensor_map, self._array = tensor_map, array
        self._take_shape(array, k_major=False)

    def box(self, spot: Any, k: Index) -> tuple[Any, ...]:
        *_, row, column = self._index(spot, k)
        return self.tensor_map, (*clipped_corner(self._array, (0,), row, self.k), column)


def _up_to(reader: Reader, end: Index) -> Reader:
    """Returns the reader that gives zeros from `end` on along K."""
    reader = copy.copy(reader)
    reader.k = end
    if isinstance(reader, StridedReader) and not isinstance(reader, GatheringReader):
        matrix = (reader.outer, end) if reader.k_major else (end, reader.outer)
        reader.tensor = dataclasses.replace(reader.tensor, shape=(*reader.batch, *matrix))
    return reader


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Sorted(TilePerBlock):
    """It is made inside a kernel, around the table that `sort_groups` has filled."""

    table: lang.Tensor

    def scheduler(self, problem: Problem, block: BlockShape, may_overlap: lang.Value | bool) -> TileScheduler:
        return OuterTileScheduler(problem, block, self.band, self.overlaps and may_overlap, self.table)


@dataclasses.dataclass(frozen=True)
class _AddingStore(DirectStore):
    """Adds the results to the output. Hopper's L2 cache does that `in_memory`, so no thread waits for a load."""

    in_memory: bool = False

    @lang.function
    def _put(self, out: lang.Tensor, index: tuple[Index, ...], line: lang.Value) -> None:
        pieces = pieces_inside(out, index, line.lanes)
        for (start, lanes, inside), x in zip(pieces, [line] if len(pieces) == 1 else line, strict=True):
            if not (self.in_memory and self.aligned and lanes == 2 and out.dtype is lang.float32):
                out.store(start, out.load(start, lanes, mask=inside) + x, mask=inside)
            elif inside:
                lang.ptx("red.global.add.v2.f32 [%0], {%1, %2};", out.at(*start).address, *x)


class OuterGemm(RaggedGemm):
    """The groups lie along K."""

    operation: ClassVar[Any] = OuterArguments

    def __init__(self, args: Any, composition: Composition, *others: Any, **keywords: Any) -> None:
        if args.adds:  # No result may be added twice.
            target, schedule = args.machine.target, dataclasses.replace(composition.schedule, overlaps=False)
            store = _AddingStore(composition.store.aligned, target.kind == "cuda" and supports_pdl(target))
            composition = dataclasses.replace(composition, schedule=schedule, store=store)
        super().__init__(args, composition, *others, **keywords)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.costs_by_size_class = cls.cost is OuterGemm.cost

    def refusal(self, args: Any) -> str | None:
        if self._a.aligned and self._a.axis == -1:
            return "a group may start at any row, so the rows of a must be contiguous"
        if any(x.map_spec and x.dtype.bits != 16 for x in (self._a, self._b)):
            return "TMA can clip only 16-bit operands"
        if args.m == 1 and args.a.dtype is lang.float32 and not isinstance(self.composition.tile, RegisterTile):
            return "a sum of rows, such as the gradient of a bias, is not rounded to TF32"
        if max(args.k, args.batches) > MAX_COORDINATE:
            return "the number of rows or groups does not fit in 32 bits"
        return super().refusal(args)

    def cost(self, args: Any) -> float:
        """The host does not know the groups' sizes, so this is for equal ones."""
        typical = copy.copy(args)
        typical.k = ceil_div(args.k, args.batches or 1)
        return super().cost(typical)

    def workspace_bytes(self, args: Any) -> int:
        return int((args.batches + 1) * _FIELDS * lang.int32.itemsize)

    def launch(self, args: Any, workspace: View | None) -> Launch:
        assert workspace is not None
        as_gemm, table = copy.copy(args), workspace.restrided((args.batches + 1, _FIELDS), (_FIELDS, 1))
        table.dtype = lang.int32
        as_gemm.auxiliaries = {"table": table}
        if self._a.map_spec:
            as_gemm.auxiliaries["a"] = rows = args.a.transposed()
            as_gemm.a = clippable(rows).transposed()
        if self._b.map_spec:
            as_gemm.auxiliaries["b"], as_gemm.unsplit_b = args.b, clippable(args.b)
        first = Launch(Fixed(self.pdl, self.pdl), args.ends, table, args.k, 0 if args.fills else 1, grid=1)
        first.next_launch = super().launch(as_gemm, None)
        return first

    def _auxiliaries(self, args: Any) -> dict[str, Any]:
        """Beside the table, an operand that goes through TMA comes again as a tensor."""
        auxiliaries: dict[str, Any] = args.auxiliaries
        return super()._auxiliaries(args) | auxiliaries

    def _auxiliary_spec(self, args: Any, x: Any) -> Spec:
        if len(x.shape) == 1:
            return super()._auxiliary_spec(args, x)
        if x.dtype is lang.int32:
            return OperandSpec(x.dtype, 2, -1, False, True, True).spec(x)
        return OperandSpec(x.dtype, 3, -1, False, True, False).spec(x)

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        schedule = self.composition.schedule
        schedule = _Sorted(schedule.band, overlaps=schedule.overlaps, table=auxiliaries["table"])
        return dataclasses.replace(self.composition, schedule=schedule)

    def _readers(self, a: Any, b: Any, auxiliaries: dict[str, Any]) -> tuple[Reader, Reader]:
        plain = zip("ba" if self.swapped else "ab", (a, b), super()._readers(a, b, auxiliaries), strict=True)
        first, second = (_ClippedTmaReader(x, auxiliaries[name]) if name in auxiliaries else y for name, x, y in plain)
        return first, second

    def _map_spec(self, is_b: bool, rank: int) -> MapSpec:
        return super()._map_spec(is_b, CLIPPED_RANK)

    def _steps(self, args: Any) -> list[Step]:
        return [(sort_groups, _SORTED, 1), *super()._steps(args)]

    def _specs(self, args: Any, arguments: Sequence[Any]) -> tuple[Spec, ...]:
        return (super()._specs if arguments[0] is self._config else super(ComposedGemm, self)._specs)(args, arguments)

    def _class_key(self, args: Any, arguments: Sequence[Any]) -> Hashable:
        return LanguageKernel._class_key(self, args, arguments)


@register
class OuterPortable(OuterGemm, PortableGemm):
    """It takes any dtype and strides, on any GPU and on the host."""


@register
class OuterAmpere(OuterGemm, AmpereGemm):
    """It uses the tensor cores of other GPUs than Hopper."""


@register
class OuterHopper(OuterGemm, BuiltinGemm[Any]):
    """It is warp-specialized, and uses wgmma."""

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        def make(args: Any, composition: Composition, *others: Any, **keywords: Any) -> Any:
            if isinstance(composition.mainloop, PingPong):
                composition = dataclasses.replace(composition, accumulator=ShorteningAccumulator)
            return cls(args, composition, *others, **keywords)

        return dense.hopper_kernels(make, args, CONFIGS)
