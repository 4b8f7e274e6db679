"""The Hopper convolutions: channels-last data through im2col maps, and wgmma."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright.kernels.conv.composed import ComposedConv
from tilewright.kernels.conv.sliding import HALO, TAPS, HaloTma, SlidingConv, SlidingSchedule, SlidingStore, SlidingTile
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.family import tensor_core_dtype
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.schedulers import Persistent
from tilewright.kernels.tile.layouts import WIDEST_SWIZZLE
from tilewright.kernels.tile.mma.wgmma import WARPS, WGMMA_ROWS, WgmmaTile
from tilewright.kernels.tile.stores import DirectStore, TmaStore
from tilewright.kernels.tile.tma import Tma

_ROOM = 226 * 1024  # for the stages and the store
_MAX_STAGES = 12
_MANY_SUMS = 128 * 128  # of a warpgroup


class Design(NamedTuple):
    """`m` pixels by `n` filters. A step takes `span` bytes of channels. `any_out` takes a result of any strides."""

    mainloop: type[Cooperative]
    m: int
    n: int
    cluster: int = 1
    span: int = WIDEST_SWIZZLE
    sliding: bool = False
    any_out: bool = False

    @property
    def name(self) -> str:
        traits = [f"cluster{self.cluster}"] * (self.cluster > 1) + [f"{self.span}B"] * (self.span < WIDEST_SWIZZLE)
        traits += ["sliding"] * self.sliding + ["any_out"] * self.any_out
        return "_".join(["conv_hopper", self.mainloop.__name__.lower(), f"{self.m}x{self.n}", *traits])


DESIGNS = [
    *(Design(PingPong, m, n, cluster) for m, n in ((128, 128), (256, 64)) for cluster in (1, 2)),
    *(Design(PingPong, m, n, 2) for m, n in ((192, 128), (64, 256))),
    *(Design(Cooperative, m, n, 2) for m, n in ((128, 256), (256, 128))),
    *(Design(PingPong, m, n, cluster, sliding=True) for m, n in ((128, 128), (256, 64)) for cluster in (1, 2)),
    # Few tiles, few filters and few channels.
    Design(PingPong, 128, 64),
    Design(PingPong, 256, 32),
    Design(Cooperative, 64, 64),
    *(Design(PingPong, 128, n, span=span) for n, span in ((128, 64), (64, 64), (64, 32))),
    Design(PingPong, 128, 64, any_out=True),
]


class HopperConv(ComposedConv):
    """The sliding kernels come first with few filters, where the input's traffic would set the pace."""

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Any]:
        dtype, by_rows = tensor_core_dtype(args), all(axis == -1 for axis in args.contiguous_axes[2:])
        to_halves = all(x.dtype.bits == 16 for x in args.outputs)
        for design in DESIGNS:
            composition = _composed(design, dtype.itemsize, args.gated, by_rows, to_halves)
            yield (SlidingConv if design.sliding else cls)(args, composition, design.name, dtype=dtype)


@functools.cache
def _composed(design: Design, itemsize: int, gated: bool, by_rows: bool, to_halves: bool) -> Composition:
    mainloop, m, n, cluster, span, sliding, any_out = design
    warpgroups = min(m // WGMMA_ROWS, 2) if mainloop is Cooperative else 1
    crowded = m * n > _MANY_SUMS * warpgroups  # which leaves the epilogue registers for only a narrow store
    columns, b = math.gcd(n >> gated, 32 if crowded else 64), Tma(multicast=cluster)
    if sliding:  # a narrow store leaves the wide tile room for a third stage
        store: DirectStore = SlidingStore(columns=min(columns, 32 if n > 64 else 64))
        a, tile, schedule = HaloTma(l2_promotion="128B"), SlidingTile(warpgroups), SlidingSchedule(overlaps=True)
        step_rows, depth = m + HALO + TAPS * n, TAPS * span // itemsize
    else:
        by_tma = by_rows and to_halves and columns >= 32 and not any_out
        store = TmaStore(columns=columns) if by_tma else DirectStore(aligned=by_rows and not any_out)
        a, tile, schedule = Tma(l2_promotion="128B"), WgmmaTile(warpgroups), Persistent(overlaps=True)  # type: ignore[assignment]
        step_rows, depth = m + n, span // itemsize
    room = _ROOM - store.bytes_per_warp * WARPS * warpgroups * mainloop.consumers
    stages = min(room // (step_rows * span), _MAX_STAGES)
    return Composition((m, n, depth), a, b, mainloop(stages), tile, schedule, store=store)
