"""The accumulator of a dequantizing tile, which scales the sums of each group of K in float32."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.base.errors import CompileError
from tilewright.kernels.gemm.accumulators import ScaledAccumulator
from tilewright.kernels.gemm.quantized.scales import Scales
from tilewright.kernels.gemm.quantized.unpacking import Unpacker
from tilewright.kernels.tile.geometry import BlockShape
from tilewright.kernels.tile.readers import read_line
from tilewright.lang.values import Index

SMALLEST_GROUP, LARGEST_GROUP = 32, 128
_QUAD = 4  # the threads that have the same rows


def group_of(block: tuple[int, int] | None, depth: int) -> int:
    """How much of K is summed before it is scaled. Steps of any whole number of largest groups add up alike."""
    return math.gcd(block[1] if block else 0, depth, LARGEST_GROUP)


class DequantizingAccumulator(ScaledAccumulator):
    """Applies the scales and zero points of A, if it has any. A step is `depth` deep, and may span several groups.

    A load takes longer than a step. So each thread of a quad loads for one step of the next round of four, and hands
    its values to the others by shuffles.
    """

    spans_blocks = True

    def __init__(self, *arguments: Any, a: Scales | None = None, depth: int = 0) -> None:
        if not depth:
            raise CompileError(f"{type(self).__name__} needs multiply(scales=...), which may be (None, None)")
        super().__init__(*arguments, a=a)
        self._group, self._depth = group_of(a.block if a else None, depth), depth
        self._tensors = [] if a is None else [x for x in (a.tensor, a.zero_points) if x is not None]
        shape = depth // self._group, self.layout.stack
        self._loaded = [lang.registers(x.dtype, shape) for x in self._tensors]
        self._ready = [lang.registers(x, shape, 0) for x in (lang.float32, lang.uint32)[: len(self._tensors)]]
        self._turn = lang.Variable(0)
        self._load(self.place.k)
        self._prefetch(self.place.k + _QUAD * depth)

    @classmethod
    def bound(
        cls, a: Scales | None, b: Scales | None, block: BlockShape, stages: int
    ) -> tuple[Callable[..., Self], tuple[()]]:
        if b is not None or (a is not None and a.block[1] % SMALLEST_GROUP):
            raise CompileError(f"{cls.__name__} scales only a, in blocks of a multiple of {SMALLEST_GROUP} along K")
        return functools.partial(cls, a=a, depth=block.k), ()

    @lang.function
    def begin(self, k: Index, unpacker: Unpacker) -> int:
        """Comes first in the step at `k`, and gives the size of its groups."""
        if self._tensors and self._turn.value == 0:
            forms = unpacker.scale, unpacker.addend
            for loaded, ready, form in zip(self._loaded, self._ready, forms, strict=False):
                for slot in self._slots():
                    ready[slot] = form(loaded[slot].to(lang.float32))
            # It also makes this too long to be predicated, which would have every step wait for the loads.
            self._prefetch(k + 2 * _QUAD * self._depth)
        return self._group

    def of_group(self, number: int, unpacker: Unpacker) -> tuple[list[Any], list[Any]]:
        """The scale of each of the thread's rows in one of the step's groups, and its addend for the unpacker."""
        holder = lang.lane_index() & -_QUAD | self._turn.value
        found: list[list[Any]] = [[unpacker.unit] * self.layout.stack, [None] * self.layout.stack]
        for i, ready in reversed(list(enumerate(self._ready))):  # the addends are wanted first
            found[i] = [lang.shuffle(x, holder) for x in ready[number]]
        return found[0], found[1]

    def add_group(self, sums: lang.Tensor, scales: list[Any]) -> None:
        """Takes the sums of a group."""
        for line, scale in enumerate(scales):
            for column in range(self.layout.columns):
                index, lanes = (0, column, line, 0), self.layout.lanes
                self.total.store(index, self.total.load(index, lanes) + sums.load(index, lanes) * scale)

    @lang.function
    def settle(self, k: Index) -> None:
        # In one branch with `begin`, the compiler would load into other registers first, and then wait to move them.
        if self._tensors and self._turn.value == 0:
            self._load(k + _QUAD * self._depth)
        self._turn.value = (self._turn.value + 1) % _QUAD

    def _slots(self) -> Iterator[tuple[int, int]]:
        return ((group, line) for line in range(self.layout.stack) for group in range(self._depth // self._group))

    def _index(self, k: Index, group: int, line: int) -> tuple[Any, ...]:
        assert self._a is not None
        row, first = self.place.row + self.layout.position(0, 0, line)[0], k + lang.lane_index() % _QUAD * self._depth
        if self._a.block[1] > self._group:
            return self._a.index(self.place, row, first + group * self._group)
        *rest, column = self._a.index(self.place, row, first)
        return *rest, column + group

    def _load(self, k: Index) -> None:
        """Loads for the round that starts at `k`."""
        for tensor, loaded in zip(self._tensors, self._loaded, strict=True):
            for slot in self._slots():
                loaded[slot] = read_line(tensor, self._index(k, *slot), 1)

    def _prefetch(self, k: Index) -> None:
        for tensor in self._tensors:
            for line in range(self.layout.stack):
                *_, row, column = index = self._index(k, 0, line)
                tensor.prefetch(index, mask=(row < tensor.shape[-2]) & (column < tensor.shape[-1]), cache="L2")
