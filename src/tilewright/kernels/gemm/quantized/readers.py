"""The reader of a quantized operand in any format and layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import divide
from tilewright.kernels.gemm.quantized.arguments import Coding
from tilewright.kernels.gemm.quantized.scales import Scales
from tilewright.kernels.tile.loaders import Reader
from tilewright.kernels.tile.readers import read_line
from tilewright.lang.values import Index, multiple_of, where


class _Loaded(NamedTuple):
    """Each field has an item for each lane, or is empty if it does not apply. `halves` says which nibble to take."""

    stored: Sequence[lang.Value]
    halves: Sequence[Index]
    zero_points: Sequence[lang.Value]
    scales: Sequence[lang.Value]
    inside: Sequence[Any]


class DequantizingReader(Reader):
    """Unpacks values and subtracts their zero points. If it `multiplies`, it applies their scales too.

    It serves synchronous strategies, and gives float32.
    """

    def __init__(
        self, values: lang.Tensor, k_major: bool, coding: Coding, scales: Scales | None, multiplies: bool
    ) -> None:
        self._take_shape(values, k_major)
        self._values, self._packed, self._scales, self._multiplies = values, coding.packed, scales, multiplies
        if coding.packed == "k":
            self.k = 2 * self.k - coding.odd
        elif coding.packed:
            self.outer = 2 * self.outer - coding.odd

    def read(self, spot: Any, k: Index, lanes: int) -> Any:
        batch, outer, first = spot
        k = first + k
        positions = [(outer, k + i) if self.k_major else (outer + i, k) for i in range(lanes)]
        stored, halves = self._stored(batch, positions)
        zero_points = scales = []
        if (given := self._scales) is not None:
            if given.zero_points is not None:
                zero_points = self._of_blocks(given.zero_points, given.block, batch, positions)
            if self._multiplies:
                scales = self._of_blocks(given.tensor, given.block, batch, positions)
        return _Loaded(stored, halves, zero_points, scales, [k < self.k for _, k in positions])

    def decode(self, loaded: Any) -> lang.Value:
        stored, halves, zero_points, scales, inside = loaded
        if halves:
            stored = [x.to(lang.int32) >> 4 * half & 15 for x, half in zip(stored, halves, strict=True)]
            stored = [x - zero_points[i].to(lang.int32) if zero_points else (x ^ 8) - 8 for i, x in enumerate(stored)]
        numbers = [x.to(lang.float32) * scales[i] if scales else x.to(lang.float32) for i, x in enumerate(stored)]
        # Past K there may be half a byte of anything, a zero point or an infinite scale.
        return lang.line([where(mask, x, 0) for x, mask in zip(numbers, inside, strict=True)], lang.float32)

    def _stored(self, batch: Sequence[Index], positions: list[tuple[Index, Index]]) -> tuple[list[Any], list[Index]]:
        axis, lanes = int(self._packed == "k"), len(positions)

        def index(position: Sequence[Index]) -> tuple[Index, ...]:
            halved = [divide(x, 2)[0] if self._packed and i == axis else x for i, x in enumerate(position)]
            return self._index((batch, *halved), 0)

        halves = [divide(position[axis], 2)[1] for position in positions] if self._packed else []
        if not self._packed or axis != self.k_major or lanes == 1:
            return list(read_line(self._values, index(positions[0]), lanes)), halves
        if multiple_of(positions[0][axis]) < 2:
            return [read_line(self._values, index(position), 1) for position in positions], halves
        pairs = list(read_line(self._values, index(positions[0]), lanes // 2))
        return [pairs[i // 2] for i in range(lanes)], [i % 2 for i in range(lanes)]

    def _of_blocks(
        self, tensor: lang.Tensor, block: tuple[int, int], batch: Sequence[Index], positions: list[tuple[Index, Index]]
    ) -> list[lang.Value]:
        lanes, axis = len(positions), int(self.k_major)
        shared = block[axis] % lanes == 0 and multiple_of(positions[0][axis]) >= lanes
        found = [
            read_line(tensor, (*batch, divide(outer, block[0])[0], divide(k, block[1])[0]), 1)
            for outer, k in positions[: 1 if shared else lanes]
        ]
        return found * (lanes // len(found))
