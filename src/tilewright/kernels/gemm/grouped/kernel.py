"""The grouped matmuls: the compositions of the other families, under the grouped schedule."""

import copy
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from tilewright.arrays.view import View
from tilewright.catalog import Launch, register
from tilewright.kernels.common import ceil_div
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.dense import (
    AmpereGemm,
    BuiltinGemm,
    GemmConfig,
    PortableGemm,
    compose,
    has_16_bit_outputs,
    tensor_core_dtype,
)
from tilewright.kernels.gemm.configs.scaled import AmpereScaledGemm, HopperScaledGemm, PortableScaledGemm
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments, ScaledGroupedArguments
from tilewright.kernels.gemm.grouped.scheduler import Grouped
from tilewright.kernels.gemm.kernel import ComposedGemm
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.quantized.kernel import ScaledGemm
from tilewright.kernels.tile.loaders import Tma
from tilewright.kernels.tile.mma.wgmma import WgmmaTile
from tilewright.kernels.tile.stores import TmaStore
from tilewright.lang.parameters import Spec
from tilewright.runtime.specs import NARROW_LIMIT

_MOST_WAVES = 64  # Blocks that do not persist come in at most this many waves, since each surveys the groups.
_ALL_THAT_FIT = 1 << 30
_UNSHARED = 0.05  # A cluster loses this share if the groups are too short for its blocks to share weights.

CONFIGS = [
    *(GemmConfig(Cooperative, 128, 256, cluster) for cluster in (2, 1)),
    *(GemmConfig(PingPong, m, n, cluster) for m, n in ((128, 128), (64, 256)) for cluster in (2, 1)),
    # Few rows in a group.
    GemmConfig(PingPong, 64, 128, panels=2),
    GemmConfig(Cooperative, 64, 64, panels=2),
    # What TMA cannot address.
    GemmConfig(PingPong, 128, 128, unaligned=("out",)),
    GemmConfig(Cooperative, 128, 128, unaligned=("a", "b", "out")),
]


class GroupedGemm(ComposedGemm):
    """A composition under the grouped schedule. Put before a family among a class's bases, it groups that family."""

    operation: ClassVar[Any] = GroupedArguments

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.costs_by_size_class = cls.cost is GroupedGemm.cost

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        return (x for x in super().generate_kernels(args) if not (x._splits or x.swapped))

    def refusal(self, args: Any) -> str | None:
        if self._splits:
            return "a grouped matmul cannot split K"
        if max(args.m, args.batches, self._tiles(args.m, args) * self._cluster) > NARROW_LIMIT:
            return "the number of rows, groups or tiles does not fit in 32 bits"
        return super().refusal(args)

    def cost(self, args: Any) -> float:
        """The host does not know the groups' sizes, so this is for rows that fall into groups at random."""
        typical, rows = copy.copy(args), args.rounded_m
        typical.batches = round(args.batches * -math.expm1(-rows / args.batches)) if args.batches else 0
        typical.rounded_m, typical.ends = ceil_div(rows, typical.batches or 1), None
        alone = self._cluster > 1 and typical.rounded_m <= self.block.m
        return super().cost(typical) * (1 + _UNSHARED * alone)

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
        padded = max(rows + (unit + m) / 4, m)
        return math.ceil(float(groups * padded / m * columns / self._cluster))

    def _auxiliaries(self, args: Any) -> dict[str, Any]:
        """The outputs come again as tensors, whatever the store takes them as."""
        return super()._auxiliaries(args) | dict(zip(self._out_names, args.outputs, strict=True), ends=args.ends)

    def _auxiliary_spec(self, args: Any, x: Any) -> Spec:
        for spec, out in zip(self._outs, args.outputs, strict=True):
            if x is out:
                return spec._replace(map_spec=None).spec(x)
        return super()._auxiliary_spec(args, x)

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        composition, outputs = super()._bound(auxiliaries), tuple(auxiliaries[name] for name in self._out_names)
        band, handles_pdl, store = composition.schedule.band, composition.mainloop.handles_pdl, composition.store
        ends, scales = auxiliaries["ends"], auxiliaries.get("out_scales")
        schedule = Grouped(band, ends=ends, outputs=outputs, scales=scales, handles_pdl=handles_pdl)
        store = store.with_tensors(outputs) if isinstance(store, TmaStore) else store
        return dataclasses.replace(composition, schedule=schedule, store=store)

    @functools.cached_property
    def _out_names(self) -> list[str]:
        return [f"out{i}" for i in range(len(self._outs))]


class _GroupedScaled(GroupedGemm, ScaledGemm):
    operation: ClassVar[Any] = ScaledGroupedArguments


@register
class GroupedPortable(GroupedGemm, PortableGemm):
    """It takes any dtype and strides, on any GPU and on the host."""


@register
class GroupedAmpere(GroupedGemm, AmpereGemm):
    """It uses the tensor cores of other GPUs than Hopper."""


@register
class GroupedHopper(GroupedGemm, BuiltinGemm):
    """None is swapped: a tile of 64 rows already multiplies faster than memory brings the weights."""

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        dtype, out_16_bit = tensor_core_dtype(args), has_16_bit_outputs(args)
        for config in CONFIGS:
            composition, _ = compose(config, dtype.itemsize, False, args.gating, out_16_bit)
            if config.panels > 1:  # Reading ahead by 256 bytes slows weights that stream from memory.
                composition = dataclasses.replace(composition, b=Tma(l2_promotion="128B"))
            yield cls(args, composition, config.name, True, dtype=dtype)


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
