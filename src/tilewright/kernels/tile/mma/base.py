"""The interface of a tiled MMA, and the layout of its accumulators."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import Component
from tilewright.kernels.tile.stages import Layout, OperandTile, Stage
from tilewright.lang.values import Index, where

DEPTH_BYTES = 32  # One instruction of the tensor cores takes this many bytes of K.
WARP_ROWS = 16
FRAGMENT_WIDTH, QUAD = 8, 4  # The four lanes of a quad have the same rows of a fragment, and two columns each.

TENSOR_CORE_DTYPES = (lang.bfloat16, lang.float16, lang.float32, lang.int8, lang.float8_e4m3fn, lang.float8_e5m2)

Staged = tuple[Layout, OperandTile]


class BlockShape(NamedTuple):
    """The M, N and K of one step."""

    m: int
    n: int
    k: int


class FragmentLayout(NamedTuple):
    """Says where a thread's accumulators lie: it has `rows` x `columns` fragments, each of `lines` lines of `lanes`.

    `position(row, column, line)` is a line's first row and column within the block's tile. The second half of a
    thread's columns lies half a tile to the right of the first. If they are `in_registers`, every index must unroll.
    """

    rows: int
    columns: int
    lines: int
    lanes: int
    position: Callable[[Index, Index, Index], tuple[Index, Index]]
    in_registers: bool = True

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of a thread's tensor of accumulators."""
        return self.rows, self.columns, self.lines, self.lanes

    @lang.function
    def for_each(self, visit: Callable[[Index, Index], None]) -> None:
        """Calls `visit(row, column)` for each fragment. It is traced once."""
        for row in lang.loop(self.rows, unroll=self.rows if self.in_registers else None):
            for column in lang.loop(self.columns, unroll=self.columns if self.in_registers else None):
                visit(row, column)


def do_nothing(*_: Any) -> None:
    """Stands in for a callback that is not needed."""


class Step(NamedTuple):
    """One step along K, which multiplies one buffer of each stage.

    Attributes:
        accumulate: Whether an asynchronous MMA adds to its accumulators, or overwrites them.
        between: An MMA that works in `count` slices of K calls `between(number, count)` in each.
        primed: The fragments that `prime` has read ahead, if any.
        after_reads: An MMA that reads ahead calls this, if it is given, once it has read all of the buffer.
    """

    a: Stage
    b: Stage
    buffer: Index
    accumulate: Any
    between: Callable[[int, int], None] = do_nothing
    primed: tuple[Any, ...] = ()
    after_reads: Callable[[], None] | None = None


@dataclasses.dataclass(frozen=True)
class TiledMma(Component, abc.ABC):
    """The `threads` that multiply a step together, and their instruction. `warp` counts among those threads."""

    asynchronous: ClassVar[bool] = False  # Such an MMA still reads the stages after `multiply` returns.
    targets: ClassVar[tuple[str, ...]] = ("cuda", "simulator")

    @property
    @abc.abstractmethod
    def threads(self) -> int:
        """The number of threads that take part."""

    @abc.abstractmethod
    def wants_k_major(self, dtype: DType, is_b: bool) -> bool | None:
        """Returns whether a stage should have K contiguous. None leaves it as the operand is."""

    @abc.abstractmethod
    def refusal(self, block: BlockShape, a: Staged, b: Staged, slices: int) -> str | None:
        """Returns why it cannot multiply such stages, or None. Each thread needs columns in `slices` slices of N."""

    @abc.abstractmethod
    def layout(self, block: BlockShape, dtype: DType, warp: Index) -> FragmentLayout:
        """Returns where this thread's accumulators, of `dtype`, lie."""

    @abc.abstractmethod
    def multiply(self, block: BlockShape, warp: Index, step: Step, acc: lang.Tensor) -> None:
        """Adds one step's products to `acc`."""

    def prime(self, block: BlockShape, warp: Index, a: Stage, b: Stage, buffer: Index) -> tuple[Any, ...]:
        """Returns the fragments that it reads ahead of a step, if any."""
        return ()

    def wait(self, pending: int, acc: lang.Tensor) -> None:
        """Waits for all but the last `pending` steps."""

    def accumulator_dtype(self, staged: DType) -> DType:
        """Returns the dtype of the accumulators, given that of the left operand's stage."""
        return accumulator_dtype_of(staged)

    def packing(self, is_b: bool) -> int:
        """Returns how many values of K share one stored element."""
        return 1

    def prepare(self, line: lang.Value) -> lang.Value:
        """Returns what a synchronous loader stores for a line."""
        return line


def accumulator_dtype_of(dtype: DType) -> DType:
    """Returns the dtype in which products of `dtype` are accumulated."""
    if dtype.bits == 64:
        return dtype
    return lang.float32 if dtype.is_float else lang.int32


def to_tf32(bits: lang.Value, ties_to_even: bool = False) -> lang.Value:
    """Rounds the uint32 of a float32 for the tensor cores, which drop its last 13 bits. Infinity and NaN stay."""
    special = bits & 0x7F800000 == 0x7F800000
    rounded: lang.Value = where(special, bits, bits + (0xFFF + (bits >> 13 & 1) if ties_to_even else 0x1000))
    return rounded
