"""The Hopper products of 16-bit activations and quantized weights, which are unpacked in registers."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from tilewright.base.options import options
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.family import HALVES
from tilewright.kernels.gemm.configs.weights_costs import WeightsModel
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative
from tilewright.kernels.gemm.quantized.arguments import Coding
from tilewright.kernels.gemm.quantized.kernel import ScaledGemm
from tilewright.kernels.gemm.quantized.unpacking import UNPACKERS
from tilewright.kernels.gemm.quantized.weights_accumulator import (
    LARGEST_GROUP,
    SMALLEST_GROUP,
    DequantizingAccumulator,
    group_of,
)
from tilewright.kernels.gemm.quantized.weights_mma import FEW_COLUMNS, DequantizingTile
from tilewright.kernels.gemm.schedulers import Persistent, SplitK
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.kernels.tile.strategies import SyncCyclic
from tilewright.kernels.tile.tma import Tma
from tilewright.lang.trace import current

_ROOM, _ROOM_WITH_LOADS = 226 * 1024, 195 * 1024
_MAX_STAGES = 12
_MOST_GROUPS = 4  # in a step, since a thread holds the scales of two steps


class Design(NamedTuple):
    """A tile has `rows` of the activations and `channels` of the weights. Two blocks of 64 share a multiprocessor.

    A step of int4 is at most `depth` deep, and one of bytes half that. `unaligned` is about the activations.
    """

    rows: int
    channels: int
    depth: int = 256
    cluster: int = 1
    split: bool = False
    unaligned: bool = False

    @property
    def name(self) -> str:
        traits = {
            f"cluster{self.cluster}": self.cluster > 1,
            "split": self.split,
            "any": self.unaligned,
        }
        return "_".join(["hopper_weights", f"{self.rows}x{self.channels}", *filter(traits.get, traits)])


DESIGNS = [
    # Few rows, for which reading the weights sets the pace.
    *(Design(rows, channels, depth=512) for rows in (8, 16) for channels in (64, 128)),
    Design(32, 128),
    *(Design(64, 128, cluster=cluster) for cluster in (1, 2)),
    # Many rows.
    *(Design(rows, 128) for rows in (96, 128)),
    *(Design(rows, 128, cluster=2) for rows in (128, 160)),
    # Few channels, and swiglu, whose halves meet in the second launch.
    *(Design(rows, 128, split=True) for rows in (8, 16, 32, 64, 128)),
    # Activations that TMA cannot address.
    Design(32, 128, unaligned=True),
]


class HopperWeightsGemm(ScaledGemm):
    """The weights take the place of A, which wgmma can have from registers."""

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        swapped = args.a.dtype in HALVES
        weights, activations = (args.b, args.a) if swapped else (args.a, args.b)
        coding, plain = args.codings[swapped], args.codings[not swapped]
        if activations.dtype not in HALVES or plain != Coding() or weights.dtype not in UNPACKERS:
            return
        bits, group = 8 // UNPACKERS[weights.dtype].packing, group_of(coding.block, LARGEST_GROUP)
        for design in DESIGNS:
            if coding.zero_points and design.channels == WGMMA_ROWS:  # two blocks have no registers for so many
                design = design._replace(depth=design.depth // 2)
            composition = _composed(design, bits, max(group, SMALLEST_GROUP))
            yield cls(args, composition, design.name, swapped, swapped=swapped)

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        if self.block.m == WGMMA_ROWS:
            current().resident_blocks = 2  # or the compiler takes too many registers for that
        return super()._bound(auxiliaries)

    @functools.cached_property
    def _model(self) -> WeightsModel:  # type: ignore[override]
        group = group_of(self.codings[0].block, self.block.k)
        return WeightsModel(self.composition, self.operands, self.swapped, group, options.batch_invariant)

    @functools.cached_property
    def _incompatibility(self) -> str | None:
        if (block := self.codings[0].block) and block[1] % SMALLEST_GROUP:
            return f"the weights' blocks are {block[1]} long in K, which is not a multiple of {SMALLEST_GROUP}"
        return super()._incompatibility


@functools.cache
def _composed(design: Design, bits: int, group: int) -> Composition:
    rows, channels, depth, cluster, split, unaligned = design
    depth = max(min(depth * 4 // bits, _MOST_GROUPS * group), LARGEST_GROUP) if rows <= FEW_COLUMNS else LARGEST_GROUP
    room = _ROOM_WITH_LOADS if unaligned else _ROOM // 2 - 1024 if channels == WGMMA_ROWS else _ROOM
    return Composition(
        (channels, rows, depth),
        Tma(l2_promotion="128B"),  # reading further ahead slows an operand that streams from memory
        SyncCyclic(aligned=False) if unaligned else Tma(multicast=cluster),
        Cooperative(min(room // (depth * (channels * bits // 8 + rows * 2)), _MAX_STAGES)),
        DequantizingTile(channels // WGMMA_ROWS, bits),
        SplitK() if split else Persistent(overlaps=True),
        DequantizingAccumulator,
    )
