"""The dense matmuls, for only as many of the first rows as a number in device memory says.

The gradient of `x` has few tiles and a very long K, and only the device knows how many of those tiles are wanted. So
the device also chooses into how many parts to split K.
"""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self, cast

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.catalog import Launch, register
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import ceil_div, pdl_sync
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.dense import (
    AmpereGemm,
    BuiltinGemm,
    DenseHopperGemm,
    GemmConfig,
    HopperGemm,
    PortableGemm,
    hopper_kernels,
)
from tilewright.kernels.gemm.grouped.arguments import RaggedArguments
from tilewright.kernels.gemm.grouped.row_sums import per_row, with_row_sums
from tilewright.kernels.gemm.grouped.scheduler import clamped_end
from tilewright.kernels.gemm.kernel import MAX_COORDINATE, ComposedGemm, sum_of_parts
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.schedulers import Problem, TilePerBlock, TileScheduler
from tilewright.kernels.tile.mma.base import BlockShape
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.values import Index
from tilewright.runtime.call import Call
from tilewright.runtime.kernel import kernel

_ADAPTIVE = GemmConfig(Cooperative, 128, 256, cluster=2, split=True)
_SUMMING = [
    *(GemmConfig(PingPong, 128, n, cluster=2) for n in (192, 128)),
    GemmConfig(PingPong, 64, 128),
    GemmConfig(PingPong, 128, 128, unaligned=("out",)),
    GemmConfig(Cooperative, 128, 128, unaligned=("a", "b", "out")),
]
_MOST_PARTS, _MOST_WORKSPACE_BYTES = 32, 1 << 28
_PART_STEPS = 16  # Storing and summing a work tile's accumulators takes as long as this many steps along K.
_ADAPTING = 0.95  # The costs are for all the rows. With fewer, a kernel that adapts leaves less of its last wave idle.


class LeadingRowsArguments(RaggedArguments):
    """`a @ b` for the first `ends[0]` rows of a matrix `a`. The other rows of the result are undefined."""

    def _read_operands(self, call: Call) -> tuple[View, View]:
        a, b = super()._read_operands(call)
        self._read_ends(call, a.shape[0])
        return a, b

    def _describe(self, a: View, b: View, outputs: list[View]) -> None:
        super()._describe(a, b, outputs)
        self.kind, self.is_regular = (self.kind, "leading rows"), False

    def tuning_class(self) -> list[str]:
        return ["leading rows", *super().tuning_class()]


@lang.function
def quickest_parts(tiles: Index, steps: Index, clusters: Index, most: Index) -> Any:
    """Returns into how many parts to split `steps` along K, so that the clusters' waves of work tiles end soonest."""
    best, least = 1, ceil_div(tiles, clusters) * (steps + _PART_STEPS)
    for parts in range(2, most + 1):
        time = ceil_div(tiles * parts, clusters) * (ceil_div(steps, parts) + _PART_STEPS)
        if time < least:
            best, least = parts, time
    return best


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LeadingRows(TilePerBlock):
    """It is made inside a kernel, around a `dense` schedule. If the device chooses the parts, `chosen` notes them."""

    dense: TilePerBlock
    ends: lang.Tensor
    chosen: lang.Tensor | None
    swapped: bool
    handles_pdl: bool

    @property
    def splits(self) -> bool:  # type: ignore[override]
        return self.dense.splits

    def scheduler(self, problem: Problem, block: BlockShape, may_overlap: lang.Value | bool) -> TileScheduler:
        if self.handles_pdl:
            lang.wait_for_previous_kernel()
        if self.swapped:
            problem = problem._replace(n=clamped_end(self.ends[0], 0, problem.n))
        else:
            problem = problem._replace(m=clamped_end(self.ends[0], 0, problem.m))
        if self.chosen is not None:
            cluster = lang.cluster_size()
            tiles = ceil_div(problem.m, block.m * cluster) * ceil_div(problem.n, block.n)
            parts = quickest_parts(tiles, ceil_div(problem.k, block.k), lang.grid_size() // cluster, problem.parts)
            self.chosen.store(0, parts, mask=lang.global_index() == 0)
            problem = problem._replace(parts=parts)
        return self.dense.scheduler(problem, block, may_overlap)


@kernel
def sum_of_chosen_parts(
    gemm: ComposedGemm[Any], function: Any, parts: lang.Tensor, out: lang.Tensor, *rest: Any
) -> None:
    """Works as `sum_of_parts`, on the parts and the rows that were computed."""
    *extras, ends, chosen = rest
    pdl_sync(gemm.pdl)
    rows = clamped_end(ends[0], 0, out.shape[0])
    parts = dataclasses.replace(parts, shape=(chosen[0], rows, parts.shape[2]))
    out = dataclasses.replace(out, shape=(rows, out.shape[1]))
    lang.function(sum_of_parts.__wrapped__)(gemm, function, parts, out, *extras)


class LeadingRowsGemm(ComposedGemm[Any]):
    """Put before a dense family among a class's bases, it makes that family read its number of rows."""

    operation: ClassVar[Any] = LeadingRowsArguments

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        return iter(() if args.sums_rows else super().generate_kernels(args))

    def refusal(self, args: Any) -> str | None:
        return "the number of rows does not fit in 32 bits" if args.m > MAX_COORDINATE else super().refusal(args)

    def _auxiliaries(self, args: Any) -> dict[str, Any]:
        return {"ends": args.ends}

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        dense, ends, chosen = self.composition, auxiliaries["ends"], auxiliaries.get("chosen")
        schedule = _LeadingRows(
            dense=dense.schedule, ends=ends, chosen=chosen, swapped=self.swapped, handles_pdl=dense.mainloop.handles_pdl
        )
        return dataclasses.replace(dense, schedule=schedule)


@register
class LeadingRowsPortable(LeadingRowsGemm, PortableGemm):
    """It takes any dtype and strides, on any GPU and on the host."""


@register
class LeadingRowsAmpere(LeadingRowsGemm, AmpereGemm):
    """It uses the tensor cores of other GPUs than Hopper."""


@register
class LeadingRowsHopper(LeadingRowsGemm, HopperGemm):
    """It is warp-specialized, and uses wgmma."""


@register
class RowSumming(LeadingRowsGemm, DenseHopperGemm[Any]):
    """It adds up the epilogue's last result along each row. Ping-pong hides that work."""

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        return (x for x in hopper_kernels(cls, args, _SUMMING if args.sums_rows else []) if not x.swapped)

    def _auxiliaries(self, args: Any) -> dict[str, Any]:
        return super()._auxiliaries(args) | {"sums": args.sums}

    def _extras(self, extras: Sequence[Any]) -> Sequence[Any]:
        return per_row(extras)

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        """Each tile must start where a sum does, so none is moved back from the edge."""
        composition = super()._bound(auxiliaries)
        rows = cast(_LeadingRows, composition.schedule)
        rows = dataclasses.replace(rows, dense=dataclasses.replace(rows.dense, overlaps=False))
        return with_row_sums(dataclasses.replace(composition, schedule=rows), auxiliaries["sums"])


@register
class AdaptiveSplit(LeadingRowsGemm, BuiltinGemm[Any]):
    """The workspace has room for as many parts as the device may choose, and then for the number that it chose."""

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        return hopper_kernels(cls, args, [] if args.sums_rows else [_ADAPTIVE])

    def refusal(self, args: Any) -> str | None:
        return super().refusal(args) if self._parts(args) else "K is too short, or the workspace would be too large"

    def cost(self, args: Any) -> float:
        return _ADAPTING * self._model.cycles(args, self._tiles(args.rounded_m, args), self._quickest(args))

    def workspace_bytes(self, args: Any) -> int:
        return super().workspace_bytes(args) + VECTOR_BYTES

    def launch(self, args: Any, workspace: View | None) -> Launch:
        assert workspace is not None
        args = copy.copy(args)
        args.chosen = chosen = workspace.restrided((1,), (1,))
        chosen.dtype, chosen.address = lang.int32, chosen.address + super().workspace_bytes(args)
        launch = super().launch(args, workspace)
        launch.grid = self._tiles(args.m, args) * self._quickest(args) * self._cluster, 1, 1
        assert launch.next_launch is not None
        launch.next_launch.arguments += args.ends, chosen
        return launch

    def _auxiliaries(self, args: Any) -> dict[str, Any]:
        return super()._auxiliaries(args) | {"chosen": args.chosen}

    def _parts(self, args: Any) -> int:
        """The workspace is never larger than `b`."""
        room = min(_MOST_WORKSPACE_BYTES, args.k * args.n * args.b.dtype.itemsize)
        return int(min(room // max(args.m * self._pitch(args) * args.accumulator_dtype.itemsize, 1), _MOST_PARTS))

    def _quickest(self, args: Any) -> int:
        """Returns the number of parts for all the rows."""
        steps, clusters = ceil_div(args.k, self.block.k), args.machine.units // self._cluster or 1
        return int(quickest_parts(self._tiles(args.m, args), steps, clusters, self._parts(args)))

    def _steps(self, args: Any) -> list[Step]:
        first, (_, *shapes) = super()._steps(args)
        return [first, (sum_of_chosen_parts, shapes[0], shapes[1])]
