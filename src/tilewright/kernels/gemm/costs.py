"""The cost model: the cycles that a composition takes, from its tile, its traffic and the number of waves."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.arrays.dtypes import DType
from tilewright.catalog.arguments.gemm import GemmArguments
from tilewright.kernels.gemm.geometry import Operand
from tilewright.kernels.gemm.tiles.registers import RegisterTile

if TYPE_CHECKING:
    from tilewright.kernels.gemm.composition import Composition


class Model:
    def __init__(self, composition: Composition, operands: tuple[Operand, Operand], out: DType, swapped: bool) -> None:
        (m, n, k), size, tile = composition.block, operands[0].dtype.itemsize, composition.tile
        self._k, self._cluster = k, composition.cluster
        rate = 64 if isinstance(tile, RegisterTile) else (4096 if tile.asynchronous else 2400) / size
        loads = sum(
            x * size / (64 if s.aligned else 12) for x, s in ((m, composition.a), (n / self._cluster, composition.b))
        )
        self._step = max(m * n / rate, loads) + 0.03 * loads
        self._store = m * n / 12 * (1 if composition.store.aligned else 2)

    def parts(self, args: GemmArguments, tiles: int) -> int:
        return max(min(args.machine.units // self._cluster // max(tiles, 1), args.k // (4 * self._k)), 2)

    def cycles(self, args: GemmArguments, tiles: int, parts: int) -> float:
        waves = -(-tiles * parts // (args.machine.units // self._cluster or 1))
        return waves * (-(-args.k // (parts * self._k)) * self._k * self._step + self._store) + 5000 * (parts > 1)
