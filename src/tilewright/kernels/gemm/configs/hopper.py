"""The Hopper products: warp-specialized, with wgmma."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.costs import ROOMY_SUMS
from tilewright.kernels.gemm.configs.family import Family, tensor_core_dtype
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.schedulers import Persistent, SplitK, TilePerBlock
from tilewright.kernels.tile.layouts import WIDEST_SWIZZLE
from tilewright.kernels.tile.mma.wgmma import WARPS, WGMMA_ROWS, WgmmaTile
from tilewright.kernels.tile.stores import DirectStore, StagedStore, TmaStore
from tilewright.kernels.tile.strategies import SyncCyclic
from tilewright.kernels.tile.tma import Tma
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE

_ROOM = 226 * 1024  # for the stages and the store
_ROOM_WITH_LOADS = 195 * 1024  # loads through registers need the L1 cache, which has what shared memory leaves
_MAX_STAGES = 12


class Design(NamedTuple):
    """`unaligned` names what TMA need not be able to address: any of "a", "b" and "out". A step is `panels` deep."""

    mainloop: type[Cooperative]
    m: int
    n: int
    cluster: int = 1
    unaligned: tuple[str, ...] = ()
    split: bool = False
    swapped: bool = False
    panels: int = 1
    shallow: bool = False  # so that two blocks fit on a multiprocessor

    @property
    def is_crowded(self) -> bool:
        """Whether the sums leave a thread few registers."""
        return self.mainloop is PingPong and self.m * self.n > ROOMY_SUMS * WARPGROUP_SIZE

    @property
    def name(self) -> str:
        m, n = (self.n, self.m) if self.swapped else (self.m, self.n)
        traits = [f"cluster{self.cluster}"] * (self.cluster > 1) + ["swapped"] * self.swapped + ["split"] * self.split
        traits += ["shallow"] * self.shallow + ["any", *self.unaligned] * bool(self.unaligned)
        return "_".join(["hopper", self.mainloop.__name__.lower(), f"{m}x{n}", *traits])


DESIGNS = [
    # Several widths, so that one of them fills its last wave.
    *(Design(PingPong, m, n) for m, n in ((128, 128), (128, 160), (128, 96), (64, 128), (64, 96))),
    *(Design(PingPong, m, n, cluster=2) for m, n in ((128, 128), (64, 128), (128, 192), (192, 96))),
    *(Design(Cooperative, 128, 256, cluster=cluster) for cluster in (2, 4)),
    Design(Cooperative, 128, 224, cluster=2),
    # Few tiles.
    *(Design(Cooperative, 64, n, panels=2) for n in (64, 32)),
    Design(Cooperative, 128, 128, split=True),
    Design(Cooperative, 64, 32, split=True, panels=2),
    # Few rows. The weights take the place of A, of which wgmma needs 64 rows.
    *(Design(Cooperative, 64, n, swapped=True, panels=panels) for n, panels in ((8, 4), (16, 2), (32, 2))),
    Design(Cooperative, 64, 16, swapped=True, panels=2, shallow=True),
    Design(Cooperative, 64, 32, swapped=True, panels=2, shallow=True, split=True),
    Design(Cooperative, 64, 128, cluster=2, swapped=True, split=True),
    # What TMA cannot address.
    Design(PingPong, 128, 128, unaligned=("out",)),
    Design(Cooperative, 128, 256, unaligned=("a", "out")),
    Design(Cooperative, 256, 128, unaligned=("b", "out")),
    Design(Cooperative, 128, 128, unaligned=("a", "b", "out")),
    Design(Cooperative, 128, 128, unaligned=("a", "b", "out"), split=True),
]


class HopperGemm(Family):
    """Ping-pong is the quickest unless loads set the pace, which the wide cooperative tiles have the fewest of."""

    @classmethod
    def generate_kernels(cls, args: GemmArguments) -> Iterator[Self]:
        dtype, by_columns = tensor_core_dtype(args), args.contiguous_axes[2] == -2
        to_halves = all(x.dtype.bits == 16 for x in args.outputs)
        for design in DESIGNS:
            if dtype.itemsize == 1 and len({"a", "b"} & {*design.unaligned}) == 1:
                continue  # a wide tile leaves the loading threads too few registers for lines of 16 elements
            if design.is_crowded and not to_halves:
                continue
            name, composition, swapped = _composed(design, dtype.itemsize, by_columns, args.gated, to_halves)
            yield cls(args, composition, name, True, swapped=swapped, dtype=dtype)


@functools.cache
def _composed(
    design: Design, itemsize: int, by_columns: bool, gated: bool, to_halves: bool
) -> tuple[str, Composition, bool]:
    """A design's name, its composition and whether it is swapped. `by_columns` says that the output is column-major."""
    mainloop, m, n, cluster, unaligned, split, swapped, panels, shallow = design
    any_out = split or swapped or "out" in unaligned
    if min(m, n) > WGMMA_ROWS and not (split or gated or {"a", "b"} & {*unaligned}):
        swapped = by_columns  # so that the stores run along the output
    tile = WgmmaTile(min(m // WGMMA_ROWS, 2) if mainloop is Cooperative else 1)
    by_threads = SyncCyclic(line_bytes=4 if itemsize == 4 else 16, aligned=False)
    # Reading ahead by 256 bytes suits operands that are used again, and slows one that streams from memory.
    tma = Tma(l2_promotion="128B" if min(m, n) <= 32 else "256B")
    a, b = (by_threads if name in unaligned else tma for name in ("ba" if swapped else "ab"))
    columns = math.gcd(n >> gated, 32 if by_threads in (a, b) or design.is_crowded else 64)  # to spare registers
    if split or columns < 32 or by_columns != swapped or not to_halves:
        store = DirectStore(aligned=not any_out)
    else:
        store = StagedStore(columns=columns) if any_out else TmaStore(columns=columns)
    room = _ROOM_WITH_LOADS if by_threads in (a, b) else _ROOM // 2 - 1024 if shallow else _ROOM
    room -= store.bytes_per_warp * WARPS * tile.warpgroups * mainloop.consumers
    # Multiprocessors get unequal shares of the memory's speed, which handing out streamed tiles one by one evens out.
    schedule = SplitK if split else TilePerBlock if n <= 32 and not shallow else Persistent
    composition = Composition(
        (m, n, panels * WIDEST_SWIZZLE // itemsize),
        a,
        Tma(multicast=cluster) if cluster > 1 else b,
        mainloop(min(room // ((m + n) * panels * WIDEST_SWIZZLE), _MAX_STAGES)),
        tile,
        schedule(overlaps=True),
        store=store,
    )
    return design.name, composition, swapped
