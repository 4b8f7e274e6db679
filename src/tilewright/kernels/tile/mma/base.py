"""What a mainloop needs of a tile."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.gemm.arguments import sum_dtype
from tilewright.kernels.tile.component import Component
from tilewright.kernels.tile.fragments import FragmentLayout
from tilewright.kernels.tile.geometry import BlockShape, OperandTile
from tilewright.kernels.tile.layouts import Layout
from tilewright.kernels.tile.stages import Stage
from tilewright.lang.values import Index, where

DEPTH_BYTES = 32  # of K, in one instruction of the tensor cores
WARP_ROWS = 16

TENSOR_CORE_DTYPES = (lang.bfloat16, lang.float16, lang.float32, lang.int8, lang.float8_e4m3fn, lang.float8_e5m2)

Staged = tuple[Layout, OperandTile]


class Step(NamedTuple):
    """One buffer of each stage. A tile that works in `count` slices calls `between(number, count)` in each.

    With `turn`, a tile that reads ahead starts from `primed`, and calls `turn` when it has read all of this buffer.
    The step starts at `k`, and its sums belong to `accumulator`.
    """

    a: Stage
    b: Stage
    buffer: Index
    continues: Any
    between: Callable[[int, int], None]
    primed: tuple[Any, ...] = ()
    turn: Callable[[], None] | None = None
    accumulator: Any = None
    k: Index = 0


@dataclasses.dataclass(frozen=True)
class TiledMma(Component, abc.ABC):
    """A team of `threads` that multiplies one buffer of each stage. `warp` counts within the team."""

    asynchronous: ClassVar[bool] = False  # it reads the stages after `multiply` returns, and can overwrite its sums
    targets: ClassVar[tuple[str, ...]] = ("cuda", "simulator")

    @property
    @abc.abstractmethod
    def threads(self) -> int:
        """How many take part."""

    @abc.abstractmethod
    def wants_k_major(self, dtype: DType, is_b: bool) -> bool | None:
        """Whether a stage should have K contiguous. None leaves it as the operand is."""

    @abc.abstractmethod
    def refusal(self, block: BlockShape, a: Staged, b: Staged, paired: bool) -> str | None:
        """Why it cannot multiply such stages, or None. With `paired`, a thread's columns must come in two halves."""

    @abc.abstractmethod
    def layout(self, block: BlockShape, dtype: DType, warp: Index) -> FragmentLayout:
        """Where this thread's sums, of `dtype`, lie."""

    @abc.abstractmethod
    def multiply(self, block: BlockShape, warp: Index, step: Step, sums: lang.Tensor) -> None:
        """Adds one step's products to `sums`. An asynchronous tile overwrites them unless the step `continues`."""

    def prime(self, block: BlockShape, warp: Index, a: Stage, b: Stage, buffer: Index) -> tuple[Any, ...]:
        """What the tile reads ahead of a step, if anything."""
        return ()

    def wait(self, pending: int, sums: lang.Tensor) -> None:
        """Waits for all but the last `pending` steps."""

    def accumulator_dtype(self, staged: DType) -> DType:
        """Of the sums, given that of A's stage."""
        return sum_dtype(staged)

    def packing(self, is_b: bool) -> int:
        """How many values of K share one stored element."""
        return 1

    def prepare(self, line: lang.Value) -> lang.Value:
        """What a synchronous loader stores for a line."""
        return line


def to_tf32(bits: lang.Value, ties_to_even: bool = False) -> lang.Value:
    """Rounds the uint32 of a float32 for the tensor cores, which drop its last 13 bits. Infinity and NaN stay."""
    special = bits & 0x7F800000 == 0x7F800000
    rounded: lang.Value = where(special, bits, bits + (0xFFF + (bits >> 13 & 1) if ties_to_even else 0x1000))
    return rounded
