"""The cost model of the products that unpack their weights. It is in the cycles of `costs.py`.

The counts of instructions are from the machine code. A multiprocessor issues one in a cycle to each of a warpgroup's
four warps, so its warpgroups share that pace, as they share the tensor cores and the loads.
"""

from tilewright import lang
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs
from tilewright.kernels.gemm.quantized.weights_mma import DEPTH, FEW_COLUMNS
from tilewright.kernels.tile.geometry import Operand
from tilewright.kernels.tile.layouts import WIDEST_SWIZZLE
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS

_FOR_A_PRODUCT, _FOR_FLOAT8_TO_BFLOAT16 = 17, 8  # instructions, with the unpacking of its four fragments
_FOR_A_GROUP, _FOR_A_STEP = 6, 45
_SHORTEST_WGMMA, _DRAIN = 16, 150
_UNHIDDEN = 0.15  # of whatever does not set the pace
_LONE_BLOCK = 1000  # what a launch loses if no second block fits beside the first
_FEWEST_STEPS = 2  # of a part of K
_BY_PREFERENCE = 1e-6


class WeightsModel:
    """A step has groups of `group`. A `preferred` kernel comes before other families whatever the sizes."""

    def __init__(
        self, composition: Composition, operands: tuple[Operand, Operand], swapped: bool, group: int, preferred: bool
    ) -> None:
        (m, n, k), (stored, dtype) = composition.block, (x.dtype for x in operands)
        self._composition, self._swapped, self._weight = composition, swapped, _BY_PREFERENCE if preferred else 1
        self._warpgroups, self._bytes = m // WGMMA_ROWS, 1 / composition.tile.packing(False)
        each = _FOR_A_PRODUCT + _FOR_FLOAT8_TO_BFLOAT16 * (stored.is_float and dtype is lang.bfloat16)
        self._issue = k / DEPTH * each + k / group * (n / 2 + _FOR_A_GROUP) + _FOR_A_STEP
        self._products = k / DEPTH * max(n / 2, _SHORTEST_WGMMA) * (1 + costs._THROTTLE * (n >= FEW_COLUMNS))
        drains = 1 if n <= FEW_COLUMNS else k // group
        self._alone = max(self._issue, self._products) + drains * (_DRAIN + n / 2)
        self._rows = k * (m * self._bytes + 2 * n / composition.cluster) / WIDEST_SWIZZLE
        self._by_threads = 2 * n * k / WIDEST_SWIZZLE * costs._ROW_THROUGH_REGISTERS * (composition.b.kind != "tma")

    def parts(self, args: GemmArguments, tiles: int) -> int:
        """How many parts of K fill the device."""
        return max(min(args.machine.units // max(tiles, 1), args.k // (_FEWEST_STEPS * self._composition.block[2])), 1)

    def cycles(self, args: GemmArguments, tiles: int, parts: int) -> float:
        """`tiles` counts clusters' worth, with M rounded as `args.rounded_m` has it."""
        (m, n, k), cluster, units = self._composition.block, self._composition.cluster, args.machine.units
        rows, channels = (args.rounded_m, args.n << args.gated)[:: 1 if self._swapped else -1]
        blocks = -(-tiles * parts // (units // cluster or 1))  # of the busiest multiprocessor
        together = min(blocks, 2 // self._warpgroups) or 1
        empty = max(n - rows, 0) * 2 * k / WIDEST_SWIZZLE * costs._ROW_PAST_THE_EDGE
        loads = together * (self._rows * units / costs._L2_ROWS + empty) + self._by_threads
        busy = together * self._warpgroups
        paces = busy * self._issue, busy * self._products, loads, self._alone
        step = max(paces) + _UNHIDDEN * (sum(paces[:3]) - max(paces[:3]))
        work = -(-blocks // together) * (-(-args.k // (parts * k)) * step + m * n * costs._NARROW_RESULT)

        nbytes = args.batches * (args.k * (channels * self._bytes + 2 * rows) + 2 * rows * channels)
        total: float = (work**4 + (nbytes / costs._DRAM_BYTES) ** 4) ** 0.25 + costs._LAUNCH
        if self._composition.schedule.splits:
            total += costs._SECOND_LAUNCH + parts * args.batches * rows * channels / costs._PARTIAL_SUMS
        total += step + costs._CLUSTER_LAUNCH * (cluster > 1)  # nothing hides the last step
        total += _LONE_BLOCK * (self._warpgroups > 1)
        return self._weight * total
