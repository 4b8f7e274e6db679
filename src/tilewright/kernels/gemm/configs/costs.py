"""The cost model: the cycles that a composition takes, from its tile, its traffic and its number of waves.

The constants of the tensor cores and of TMA are fitted to timings on an H200. A *row* is 128 bytes of an operand.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.mainloops.warp_specialized import PingPong
from tilewright.kernels.tile.geometry import Operand
from tilewright.kernels.tile.layouts import WIDEST_SWIZZLE
from tilewright.kernels.tile.mma.mma_sync import MmaTile
from tilewright.kernels.tile.mma.registers import RegisterTile
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE

if TYPE_CHECKING:
    from tilewright.kernels.gemm.composition import Composition

ROOMY_SUMS = 160  # of a thread, which leave registers for any epilogue

# Of the whole device.
_LAUNCH, _CLUSTER_LAUNCH, _SECOND_LAUNCH = 3900, 730, 2000
_OVERLAP = 1200  # what a launch gains if it can start beside the one before
_DRAM_BYTES, _L2_ROWS, _PARTIAL_SUMS = 2400, 63, 400  # in a cycle
_THROTTLE = 0.26  # how much slower the products are once every multiprocessor draws power
_LARGE_CLUSTER_SHARE = 0.92  # of the multiprocessors, that clusters of more than two can use

# Of one multiprocessor.
_LATENCY, _BARRIER = 1800, 47
_ROW_PAST_THE_EDGE, _ROW_THROUGH_REGISTERS = 5, 8.5
_STRADDLING = {128: 1.0, 64: 1.4, 32: 1.8} | dict.fromkeys((16, 8, 4, 2, 1), 2.4)  # a row's weight, by its alignment
_HIDDEN_SHARE = 0.03  # of loads that the products hide, which still take power from them
_HIDDEN_SHARE_WHEN_HOT, _HOT_CYCLES = 0.35, 250_000  # a kernel this long is paced by the energy that it takes
_LOCKSTEP = 0.03  # what two warpgroups lose by waiting for the same buffer
_WIDE_RESULT, _NARROW_RESULT = 0.025, 0.155  # stored in whole sectors, and not
_SMALL_BLOCK_BYTES = 112 * 1024
_SPILLING = 1.5  # a tile whose sums leave too few registers for the epilogue
_FEWEST_STEPS = 4  # of a part of K


class Model:
    """What does not depend on sizes is worked out once. Times are of one step."""

    def __init__(self, composition: Composition, operands: tuple[Operand, Operand], swapped: bool) -> None:
        (m, n, k), tile, store, cluster = composition.block, composition.tile, composition.store, composition.cluster
        self._block, self._cluster, self._swapped, self._sharers = composition.block, cluster, swapped, 1
        self._depth = depth = k * operands[0].dtype.itemsize / WIDEST_SWIZZLE
        self._splits = composition.schedule.splits
        self._crowded = tile.asynchronous and m * n > ROOMY_SUMS * tile.threads
        self._launch = _LAUNCH + _CLUSTER_LAUNCH * (cluster > 1)
        staged = composition.mainloop.stages * (m + n) * depth * WIDEST_SWIZZLE
        self._overlap = _OVERLAP * (tile.asynchronous and staged <= _SMALL_BLOCK_BYTES)
        self._wait = _LATENCY / max(composition.mainloop.stages - 1, 1) * tile.asynchronous
        self._rows, self._fixed = [0.0, 0.0], 0.0
        if isinstance(tile, RegisterTile):
            self._products, self._sharers = _with_registers(composition, tile)
        elif isinstance(tile, MmaTile):
            self._products = depth * (m * n / 24 + (m + n) * (2.5 if composition.a.aligned else 16))
        else:
            self._products, self._fixed = (
                depth * m / WGMMA_ROWS * max(2 * n, WGMMA_ROWS + n),
                _BARRIER * (m == WGMMA_ROWS),
            )
            self._fixed += _LOCKSTEP * self._products * (tile.threads > WARPGROUP_SIZE)
            for side, (strategy, outer, operand) in enumerate(
                zip((composition.a, composition.b), (m, n), operands, strict=True)
            ):
                span = WIDEST_SWIZZLE if operand.k_major else math.gcd(outer * operand.dtype.itemsize, WIDEST_SWIZZLE)
                if strategy.kind == "tma":
                    self._rows[side] = depth * outer * WIDEST_SWIZZLE / span / (cluster if side else 1)
                else:
                    self._fixed += depth * outer * _ROW_THROUGH_REGISTERS
        result = _WIDE_RESULT if store.aligned else _NARROW_RESULT
        self._finish = m * n * (1 if tile.threads == 1 else result)
        self._hidden = 1 - _HIDDEN_SHARE * (not store.aligned) if isinstance(composition.mainloop, PingPong) else 0

    def parts(self, args: GemmArguments, tiles: int) -> int:
        """How many parts of K fill the device."""
        return max(min(self._slots(args) // max(tiles, 1), args.k // (_FEWEST_STEPS * self._block[2])), 2)

    def cycles(self, args: GemmArguments, tiles: int, parts: int) -> float:
        """`tiles` counts clusters' worth, with M rounded as `args.rounded_m` has it."""
        (m, n, k), columns, units = self._block, args.n << args.gated, args.machine.units
        waves = -(-tiles * parts // (self._slots(args) * self._sharers)) or 1
        busy = min(tiles * parts * self._cluster / waves, units)
        sizes, alignments = (args.rounded_m, columns), args.row_alignments
        (height, width), (x, y) = (sizes[::-1], alignments[::-1]) if self._swapped else (sizes, alignments)

        rows = self._rows[0] * _STRADDLING[x] + self._rows[1] * _STRADDLING[y]
        empty = _overhang(height, m) + _overhang(width, n) / self._cluster if any(self._rows) else 0
        traffic = rows * busy / _L2_ROWS
        loads = max(traffic + empty * self._depth * _ROW_PAST_THE_EDGE, self._wait)
        products = self._products * (1 + _THROTTLE * busy / units) + self._fixed
        steps = waves * -(-args.k // (parts * k))
        heat = min(steps * products * busy / units / _HOT_CYCLES, 1)
        hidden = max(_HIDDEN_SHARE * min(products, loads), _HIDDEN_SHARE_WHEN_HOT * heat * min(products, traffic))
        work = steps * (max(products, loads) + hidden) + self._finish * (waves - self._hidden * (waves - 1))

        work *= _SPILLING if self._crowded and args.has_heavy_epilogue else 1

        nbytes = args.batches * ((args.rounded_m + columns) * args.k + args.rounded_m * args.n) * args.a.dtype.itemsize
        total: float = (work**4 + (nbytes / _DRAM_BYTES) ** 4) ** 0.25  # the slower, or a little more
        if self._splits:
            total += _SECOND_LAUNCH + parts * args.batches * args.rounded_m * columns / _PARTIAL_SUMS
        return total + self._launch - self._overlap * (waves == 1)

    def _slots(self, args: GemmArguments) -> int:
        return int(args.machine.units * (_LARGE_CLUSTER_SHARE if self._cluster > 2 else 1)) // self._cluster or 1


def _overhang(size: int, tile: int) -> int:
    """How much of a tile lies past the end. It is next to nothing where the tile can be drawn back."""
    return max(tile - size, 0)


def _with_registers(composition: Composition, tile: RegisterTile) -> tuple[float, int]:
    """A step's cycles, and how many blocks must share a multiprocessor to reach that."""
    m, n, k = composition.block
    if tile.threads == 1:  # two multiply-adds in a cycle, if there are enough sums to fill the pipeline
        lanes = 2 * tile.lanes * min(tile.rows * tile.lines / 12, 1)
        return k * (m * n / lanes + m / 2 + 3 * n) + m * n * 4 / tile.lanes, 1
    if composition.mainloop.stages > 1:
        return 2 * k * m * n / 140, 2
    return k * (m * n + 12 * (m + n)) / 64, 1
