"""The grouped matmuls in the catalog: the other families' compositions, under the scheduler of groups."""

import copy
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar, Self

from tilewright.arrays.view import View
from tilewright.catalog import Launch, register
from tilewright.catalog.arguments.outputs import output_names
from tilewright.kernels.common import ceil_div
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs, dense
from tilewright.kernels.gemm.configs.dense import AmpereGemm, BuiltinGemm, GemmConfig, PortableGemm
from tilewright.kernels.gemm.configs.scaled import AmpereScaledGemm, HopperScaledGemm, PortableScaledGemm, ScaledGemm
from tilewright.kernels.gemm.grouped.accumulators import HalvingAccumulator
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments, ScaledGroupedArguments
from tilewright.kernels.gemm.grouped.gathering import GatheringReader, gathering
from tilewright.kernels.gemm.grouped.row_sums import per_row, with_row_sums
from tilewright.kernels.gemm.grouped.scheduler import Grouped
from tilewright.kernels.gemm.kernel import ComposedGemm
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.tile.loaders import Operand, Reader, Tma
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, WgmmaTile
from tilewright.kernels.tile.stores import StagedStore, TmaStore
from tilewright.lang.parameters import Spec
from tilewright.runtime.specs import NARROW_LIMIT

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
        return per_row(super()._extras(extras))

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
