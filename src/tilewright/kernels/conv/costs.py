"""The cycles that a convolution takes. It adds what is its own to the cost model of products."""

import math

from tilewright.base.options import options
from tilewright.kernels.conv.arguments import ConvArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs
from tilewright.kernels.tile.geometry import Operand
from tilewright.kernels.tile.layouts import WIDEST_SWIZZLE
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS

_UNSHARED_ROW = 1.0  # the further weight of a row that no other multiprocessor asks the L2 cache for at that time
_HIDDEN_SHARE = 0.12  # of loads that the products hide, which still take power from them
_GATHERED, _GATHERED_ON_HOST = 0.12, 6  # an element
_PACKED = 2500  # bytes of the weight in a cycle
_INVARIANT_IMAGES = 32


class Estimate(costs.Model):
    """A step takes as long as the slowest of the tensor cores, shared memory and the L2 cache."""

    def __init__(self, composition: Composition, operands: tuple[Operand, Operand]) -> None:
        super().__init__(composition, operands, False)
        (m, n, k), tile = composition.block, composition.tile
        self._shared = self._x_rows = self._weight_rows = 0.0
        if composition.a.kind == "tma":
            taps = tile.packing(False)
            boxes = math.ceil(k // taps * operands[0].dtype.itemsize / WIDEST_SWIZZLE)  # a short row costs as much
            self._x_rows, self._weight_rows = m * boxes, n * boxes * taps / composition.cluster
            self._shared = self._depth * (m / WGMMA_ROWS * (WGMMA_ROWS + n) + m / taps + n)
        elif composition.a.kind == "sync":
            self._fixed += m * k * (_GATHERED_ON_HOST if tile.threads == 1 else _GATHERED * self._sharers)

    def of(self, args: ConvArguments, rows: int, steps: int, packs: bool) -> float:
        """Each matrix has `rows`, and each tile `steps`."""
        (m, n, _), units, images, count = self._block, args.machine.units, args.x.shape[0], args.batches
        if options.batch_invariant:  # the choice of a kernel, which fixes the order of a sum, must not go by the batch
            rows, count = rows * count // args.groups // max(images, 1) * _INVARIANT_IMAGES, args.groups
        columns = -(-(args.n << args.gated) // n) or 1
        tiles = count * -(-rows // (m * self._cluster)) * columns
        waves = -(-tiles // (self._slots(args) * self._sharers)) or 1
        busy = min(tiles * self._cluster / waves, units)

        traffic = self._x_rows * (1 + _UNSHARED_ROW / columns) + self._weight_rows
        loads = max(traffic * busy / costs._L2_ROWS, self._wait)
        products = max(self._products * (1 + costs._THROTTLE * busy / units), self._shared) + self._fixed
        step = max(products, loads) + _HIDDEN_SHARE * min(products, loads)
        work = waves * steps * step + self._finish * (waves - self._hidden * (waves - 1))
        work *= costs._SPILLING if self._crowded and args.has_heavy_epilogue else 1
        packing = costs._SECOND_LAUNCH + math.prod(args.weight.shape) * args.weight.dtype.itemsize / _PACKED
        return work + self._launch + packing * packs
