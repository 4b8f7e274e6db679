"""A cost model estimates the cycles that a composition takes, from its waves, its steps along K and its traffic.

`CostModel` is the skeleton that all matmuls and convolutions share. The constants of the tensor cores and of TMA are
fitted to timings on an H200. A *row* is 128 bytes of an operand.
"""

import abc
import math

from tilewright.kernels.common import ceil_div
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.mainloops.warp_specialized import PingPong
from tilewright.kernels.gemm.schedulers import HalvedTail, halved_tiles
from tilewright.kernels.tile.loaders import Operand
from tilewright.kernels.tile.mma.mma_sync import MmaTile
from tilewright.kernels.tile.mma.registers import RegisterTile
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.kernels.tile.stages import WIDEST_SWIZZLE
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE

ROOMY_ACCUMULATOR = 160  # A thread with at most this many accumulator elements has registers for any epilogue.

# These are of the whole device.
SECOND_LAUNCH_CYCLES, _LAUNCH_CYCLES, _CLUSTER_LAUNCH_CYCLES = 2000, 3900, 730
L2_ROWS_PER_CYCLE, _DRAM_BYTES_PER_CYCLE, _PARTIAL_SUMS_PER_CYCLE = 63, 2400, 400
THROTTLE = 0.26  # The tensor cores are this much slower once every SM draws power.
_PDL_CYCLES = 1200  # A launch gains this much if its blocks fit beside those of the kernel before.
_LARGE_CLUSTER_SHARE = 0.92  # Clusters of more than two blocks can use only this share of the SMs.
# Once a large matmul's rows are longer than this, the L2 cache keeps nothing for the next wave. A tile then loses in
# proportion to the rows that it loads in each cycle of its MMAs, beyond those that are easy to hide.
_LARGE_SIDE, _CACHED_ROW_BYTES, _EASY_ROWS, _DEEP_LOSS, _MOST_DEEP_LOSS = 1024, 8192, 0.3, 0.8, 0.12
_HALF_WAVE, _HALVED_LOADS = 0.55, 0.15  # Halved tiles take this share of a wave, and that much more if all SMs load.

# These are of one SM.
OUT_OF_BOUNDS_ROW_CYCLES, SYNC_ROW_CYCLES, _LATENCY_CYCLES, _BARRIER_CYCLES = 5, 8.5, 1800, 47
_NARROW_STORE_CYCLES, _WIDE_STORE_CYCLES = 0.155, 0.025  # They are per element. A wide store writes whole sectors.
_EPILOGUE_LOAD_CYCLES = 0.15  # This is per byte. The loads wait for one another's stores, so their latency shows.
_STAGED_CYCLES = 0.05  # This is per byte of a further output, or of a matrix that TMA loads.
_HIDDEN_WITH_NARROW_BOXES = 0.85  # Ping-pong hides only this share of an epilogue that loads twice as many boxes.
_ROW_WEIGHT_BY_ALIGNMENT = {128: 1.0, 64: 1.4, 32: 1.8} | dict.fromkeys((16, 8, 4, 2, 1), 2.4)
_HIDDEN_SHARE = 0.03  # Work that the tensor cores hide still takes power from them, and costs this share of its time.
_HIDDEN_SHARE_WHEN_HOT, _HOT_CYCLES = 0.35, 250_000  # A kernel this long is paced by the energy that it takes.
_LOCKSTEP = 0.03  # Two warpgroups lose this share by waiting for the same stage.
_SPILLING = 1.5  # A kernel is this much slower if its accumulator leaves too few registers for the epilogue.
_SMALL_BLOCK_BYTES = 112 * 1024


class CostModel(abc.ABC):
    """The tiles run in waves. Each takes its steps and an epilogue, unless DRAM is slower, and the launch comes on top.

    A subclass gives `step_cycles`, and sets what does not depend on sizes in its constructor.
    """

    blocks_per_sm = 1
    min_waves = 1  # An empty problem counts as this many.
    min_splits, min_steps_per_split = 2, 4

    def __init__(self, composition: Composition) -> None:
        (m, n, _), tile, store = composition.block, composition.tile, composition.store
        self.block, self.cluster, self.splits_k = composition.block, composition.cluster, composition.schedule.splits
        self.sm_share = _LARGE_CLUSTER_SHARE if self.cluster > 2 else 1
        self.launch_cycles = _LAUNCH_CYCLES + (_CLUSTER_LAUNCH_CYCLES if self.cluster > 1 else 0)
        self.may_spill = tile.asynchronous and m * n > ROOMY_ACCUMULATOR * tile.threads
        per_element = _WIDE_STORE_CYCLES if store.aligned else _NARROW_STORE_CYCLES
        self.epilogue_cycles = m * n * (1 if tile.threads == 1 else per_element)
        self._cycles_per_epilogue_byte = m * n * _EPILOGUE_LOAD_CYCLES if tile.asynchronous and not self.splits_k else 0
        self.hidden_epilogue = 0.0  # The next tile's steps hide this share of an epilogue.
        if isinstance(composition.mainloop, PingPong):
            self.hidden_epilogue = 1 if store.aligned else 1 - _HIDDEN_SHARE

    def split_count(self, args: GemmArguments, tiles: int) -> int:
        """Counts the splits of K that fill the device."""
        filling = (int(args.machine.units * self.sm_share) // self.cluster or 1) // max(tiles, 1)
        return max(min(filling, args.k // (self.min_steps_per_split * self.block[2])), self.min_splits)

    def cycles(self, args: GemmArguments, tiles: int, splits: int, steps: int | None = None) -> float:
        """A cluster's tiles count as one, and M is `args.rounded_m`. `steps` are a tile's, if K does not tell them."""
        sms, clusters = args.machine.units, tiles * splits
        resident = (int(sms * self.sm_share) // self.cluster or 1) * self.blocks_per_sm
        waves = ceil_div(clusters, resident) or self.min_waves
        steps = waves * (ceil_div(args.k, splits * self.block[2]) if steps is None else steps)
        step = self.step_cycles(args, steps, clusters * self.cluster / (waves or 1))

        epilogue = self.epilogue_cycles + self.fusion_cycles(args)
        total: float = steps * step + epilogue * (waves - self.hidden_epilogue * (waves - 1))
        if self.may_spill and self.needs_registers(args):
            total *= _SPILLING
        if nbytes := self.dram_bytes(args):
            total = (total**4 + (nbytes / _DRAM_BYTES_PER_CYCLE) ** 4) ** 0.25  # This is the slower, or a little more.
        if self.splits_k:
            partial_sums = splits * args.batches * args.rounded_m * args.b_columns
            total += SECOND_LAUNCH_CYCLES + partial_sums / _PARTIAL_SUMS_PER_CYCLE
        return total + self.launch_cycles + self.extra_cycles(waves, step)

    @abc.abstractmethod
    def step_cycles(self, args: GemmArguments, steps: int, blocks: float) -> float:
        """Estimates one step along K. An SM takes `steps` of them in all, and the average wave has `blocks` blocks."""

    def fusion_cycles(self, args: GemmArguments) -> float:
        """Gives what a tile's epilogue takes beyond the store of one output."""
        return self._cycles_per_epilogue_byte * args.epilogue_bytes

    def needs_registers(self, args: GemmArguments) -> bool:
        """Says whether the epilogue needs more registers than the largest accumulators leave."""
        return args.has_heavy_epilogue

    def dram_bytes(self, args: GemmArguments) -> float:
        """Counts the bytes that must cross DRAM. With 0, DRAM is left out of the estimate."""
        return 0

    def extra_cycles(self, waves: int, step: float) -> float:
        """Gives what the kernel loses or gains once, at its start or its end."""
        return 0


class GemmCostModel(CostModel):
    """A step takes as long as the slower of its MMAs and its loads. Promotion adds `promotion_cycles` to the MMAs."""

    def __init__(
        self, composition: Composition, operands: tuple[Operand, Operand], swapped: bool, promotion_cycles: float = 0
    ) -> None:
        super().__init__(composition)
        (m, n, k), tile, stages = composition.block, composition.tile, composition.mainloop.stages
        self._swapped = swapped
        self.depth_in_rows = depth = k * operands[0].dtype.itemsize / WIDEST_SWIZZLE
        self.latency_cycles = _LATENCY_CYCLES / max(stages - 1, 1) if tile.asynchronous else 0
        self._gains_by_pdl = tile.asynchronous and stages * (m + n) * depth * WIDEST_SWIZZLE <= _SMALL_BLOCK_BYTES
        self._tma_rows = [0.0, 0.0]  # TMA loads this many rows of A and of B at a step.
        self.serial_cycles = 0.0  # The MMAs of a step wait this long, whatever the clock rate.
        if isinstance(tile, RegisterTile):
            self.mma_cycles, self.blocks_per_sm = _fma_cycles(composition, tile)
        elif isinstance(tile, MmaTile):
            self.mma_cycles = depth * (m * n / 24 + (m + n) * (2.5 if composition.a.aligned else 16))
        else:
            self.mma_cycles = depth * m / WGMMA_ROWS * max(2 * n, WGMMA_ROWS + n)
            self.serial_cycles += _BARRIER_CYCLES if m == WGMMA_ROWS else 0
            self.serial_cycles += _LOCKSTEP * self.mma_cycles if tile.threads > WARPGROUP_SIZE else 0
            for is_b, (strategy, outer) in enumerate(((composition.a, m), (composition.b, n))):
                if strategy.kind != "tma":
                    self.serial_cycles += depth * outer * SYNC_ROW_CYCLES
                    continue
                operand = operands[is_b]
                span = WIDEST_SWIZZLE if operand.k_major else math.gcd(outer * operand.dtype.itemsize, WIDEST_SWIZZLE)
                self._tma_rows[is_b] = depth * outer * WIDEST_SWIZZLE / span / (self.cluster if is_b else 1)
        self.mma_cycles += promotion_cycles

    def step_cycles(self, args: GemmArguments, steps: int, blocks: float) -> float:
        (m, n, _), (a_rows, b_rows), sms = self.block, self._tma_rows, args.machine.units
        height, width, (a_alignment, b_alignment) = args.rounded_m, args.b_columns, args.row_alignments
        if self._swapped:
            height, width, a_alignment, b_alignment = width, height, b_alignment, a_alignment
        busy = min(blocks, sms)
        rows = a_rows * _ROW_WEIGHT_BY_ALIGNMENT[a_alignment] + b_rows * _ROW_WEIGHT_BY_ALIGNMENT[b_alignment]
        traffic = rows * busy / L2_ROWS_PER_CYCLE
        # A tile is moved back from the edge where it can be, so only one that is larger than the matrix overhangs.
        overhang = max(m - height, 0) + max(n - width, 0) / self.cluster if rows else 0
        loads = max(traffic + overhang * self.depth_in_rows * OUT_OF_BOUNDS_ROW_CYCLES, self.latency_cycles)
        mma = self.mma_cycles * (1 + THROTTLE * busy / sms) + self.serial_cycles
        heat = min(steps * mma * busy / sms / _HOT_CYCLES, 1)
        return max(mma, loads) + max(_HIDDEN_SHARE * min(mma, loads), _HIDDEN_SHARE_WHEN_HOT * heat * min(mma, traffic))

    def dram_bytes(self, args: GemmArguments) -> float:
        elements = (args.rounded_m + args.b_columns) * args.k + args.rounded_m * args.n
        return args.batches * elements * args.a.dtype.itemsize

    def extra_cycles(self, waves: int, step: float) -> float:
        return -_PDL_CYCLES if self._gains_by_pdl and waves == 1 else 0


class DenseCostModel(GemmCostModel):
    """It also knows of staged loads in the epilogue, of a halved last wave, and of operands too large for L2."""

    def __init__(self, composition: Composition, operands: tuple[Operand, Operand], swapped: bool) -> None:
        super().__init__(composition, operands, swapped)
        self._staged_bytes = sum(composition._loads.itemsizes) if composition._loads else 0
        if composition._loads and composition._loads.depth > 1:
            self.hidden_epilogue *= _HIDDEN_WITH_NARROW_BOXES
        self._halves = isinstance(composition.schedule, HalvedTail)
        loaded = self.block[0] + self.block[1] / self.cluster
        self._deep_loss = min(
            max(loaded * self.depth_in_rows / self.mma_cycles - _EASY_ROWS, 0) * _DEEP_LOSS, _MOST_DEEP_LOSS
        )

    def cycles(self, args: GemmArguments, tiles: int, splits: int, steps: int | None = None) -> float:
        clusters = args.machine.units // self.cluster or 1
        total = super().cycles(args, tiles, splits, steps)
        if self._halves and tiles > clusters and (halved := halved_tiles(tiles, clusters)):
            whole, longer = (super(DenseCostModel, self).cycles(args, tiles - halved + x, 1) for x in (0, 2 * halved))
            total = whole + (_HALF_WAVE + _HALVED_LOADS * 2 * halved / clusters) * (longer - whole)
        elif self._halves:
            total += _LAUNCH_CYCLES  # The config that does not halve comes first.
        if tiles * splits > clusters and min(args.rounded_m, args.b_columns) >= _LARGE_SIDE:
            deep = min(max(args.k * args.a.dtype.itemsize / _CACHED_ROW_BYTES - 1, 0), 1)
            total *= 1 + deep * self._deep_loss
        return total

    def fusion_cycles(self, args: GemmArguments) -> float:
        if self.splits_k:
            return 0
        (m, n, _), staged = self.block, min(self._staged_bytes, args.epilogue_bytes)
        moved = staged + sum(x.dtype.itemsize for x in args.outputs[1:])
        return (
            m
            * n
            / args.gating.width
            * (moved * _STAGED_CYCLES + (args.epilogue_bytes - staged) * _EPILOGUE_LOAD_CYCLES)
        )

    def needs_registers(self, args: GemmArguments) -> bool:
        return args.epilogue_bytes > min(self._staged_bytes, 2) or len(args.outputs) > 2 * args.gating.width


def _fma_cycles(composition: Composition, tile: RegisterTile) -> tuple[float, int]:
    """Gives the cycles of a step without tensor cores, and how many blocks must share an SM to reach that."""
    m, n, k = composition.block
    if tile.threads == 1:  # The host does two multiply-adds in a cycle, if enough accumulators fill its pipeline.
        lanes = 2 * tile.lanes * min(tile.rows * tile.lines / 12, 1)
        return k * (m * n / lanes + m / 2 + 3 * n) + m * n * 4 / tile.lanes, 1
    if composition.mainloop.stages > 1:
        return 2 * k * m * n / 140, 2
    return k * (m * n + 12 * (m + n)) / 64, 1
