"""A convolution costs what its matmul does, but for the traffic of its input and the packing of its weight."""

import math

from tilewright.base.options import options
from tilewright.kernels.common import ceil_div
from tilewright.kernels.conv.arguments import ConvArguments
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs
from tilewright.kernels.tile.loaders import Operand
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.kernels.tile.stages import WIDEST_SWIZZLE

_UNSHARED_ROW = 1.0  # A row weighs this much more if no other SM asks the L2 cache for it at that time.
_HIDDEN_SHARE = 0.12  # Loads that the tensor cores hide still take power from them, and cost this share of their time.
_GATHER_CYCLES, _HOST_GATHER_CYCLES = 0.12, 6  # They are per element.
_PACKED_BYTES_PER_CYCLE = 2500
_INVARIANT_IMAGES = 32


class ConvCostModel(costs.GemmCostModel):
    """A step takes as long as the slowest of the tensor cores, shared memory and the L2 cache."""

    def __init__(self, composition: Composition, operands: tuple[Operand, Operand]) -> None:
        super().__init__(composition, operands, swapped=False)
        (m, n, k), tile = composition.block, composition.tile
        self._shared_memory_cycles = self._input_rows = self._weight_rows = 0.0
        if composition.a.kind == "tma":
            taps = tile.packing(False)
            boxes = ceil_div(k // taps * operands[0].dtype.itemsize, WIDEST_SWIZZLE)  # A short row costs as much.
            self._input_rows, self._weight_rows = m * boxes, n * boxes * taps / composition.cluster
            self._shared_memory_cycles = self.depth_in_rows * (m / WGMMA_ROWS * (WGMMA_ROWS + n) + m / taps + n)
        elif composition.a.kind == "sync":
            per_element = _HOST_GATHER_CYCLES if tile.threads == 1 else _GATHER_CYCLES * self.blocks_per_sm
            self.serial_cycles += m * k * per_element

    def conv_cycles(self, args: ConvArguments, rows: int, steps: int, packs: bool) -> float:
        """Each matrix has `rows`, and each tile `steps`. A kernel that `packs` first copies the weight."""
        matrices = args.batches
        if options.batch_invariant:  # The choice of a kernel fixes the order of a sum, so it must not go by the batch.
            rows_per_image = rows * matrices // args.groups // max(args.x.shape[0], 1)
            rows, matrices = rows_per_image * _INVARIANT_IMAGES, args.groups
        tiles = matrices * ceil_div(rows, self.block[0] * self.cluster) * self._tiles_along_n(args)
        weight_bytes = math.prod(args.weight.shape) * args.weight.dtype.itemsize
        packing = costs.SECOND_LAUNCH_CYCLES + weight_bytes / _PACKED_BYTES_PER_CYCLE if packs else 0
        return self.cycles(args, tiles, 1, steps) + packing

    def step_cycles(self, args: GemmArguments, steps: int, blocks: float) -> float:
        busy = min(blocks, sms := args.machine.units)
        rows = self._input_rows * (1 + _UNSHARED_ROW / self._tiles_along_n(args)) + self._weight_rows
        loads = max(rows * busy / costs.L2_ROWS_PER_CYCLE, self.latency_cycles)
        mma = max(self.mma_cycles * (1 + costs.THROTTLE * busy / sms), self._shared_memory_cycles) + self.serial_cycles
        return max(mma, loads) + _HIDDEN_SHARE * min(mma, loads)

    # This model leaves out a matmul's terms for DRAM and PDL.
    dram_bytes, extra_cycles = costs.CostModel.dram_bytes, costs.CostModel.extra_cycles

    def _tiles_along_n(self, args: GemmArguments) -> int:
        return ceil_div(costs.accumulator_columns(args), self.block[1]) or 1
