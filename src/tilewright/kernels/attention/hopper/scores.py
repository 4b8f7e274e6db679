"""A thread's share of a tile of scores, in the layout of wgmma's accumulators.

The tensor has the shape (columns / 8, 4). Element (n, e) is in the thread's row e // 2, of two that lie 8 apart, and
in column 8 n + 2 (lane % 4) + e % 2. The rows are queries in the forward pass, and keys in the backward pass.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.attention.problem import Logits, Problem, Span
from tilewright.kernels.attention.score_gradients import modified
from tilewright.kernels.attention.tiling import low_bits
from tilewright.kernels.common import ceil_div
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, QUAD
from tilewright.lang.math import clamp, minimum
from tilewright.lang.values import Index, Operand, Value, where

# These are the flags of a step: positions hide some of its scores, the user's mask changes some, it is the last, and
# positions hide all of a warp's scores. One word of them fits in a uniform register, and bools would not.
EDGE, MASKED, LAST, HIDDEN = 1, 2, 4, 8

# Beyond this, the rounding of a logit's product with the unit would show in a fused multiply-add.
LARGE_EXPONENT = 1024.0

DEPTH = 16  # One wgmma takes this much of K.
_FRAGMENTS_PER_WORD = 16

Locate = Callable[[int, Index], Sequence[Index]]  # It gives (b, h, i, j) for a thread's row and a column of the tile.


def fragments(columns: int, fill: float | None = None) -> lang.Tensor:
    """Allocates a thread's accumulators for 64 rows."""
    return lang.registers(lang.float32, (columns // FRAGMENT_WIDTH, 4), fill)


def unrolled(count: int) -> Any:
    """Returns a loop that is traced once, and that the compiler unrolls."""
    return lang.loop(count, unroll=count)


def first_column() -> Value:
    return lang.lane_index() % QUAD * 2


@lang.function
def update(scores: lang.Tensor, function: Callable[[Value, Index, int], Operand]) -> None:
    """Replaces each element with `function(element, n, e)`."""
    for n in unrolled(len(scores)):
        for e in range(4):
            scores[n, e] = function(scores[n, e], n, e)


def left_operand(columns: int) -> lang.Tensor:
    """Allocates a thread's fragments of the left operand of wgmmas over `columns` of K."""
    return lang.registers(lang.uint32, (columns // DEPTH, 4))


def words(operand: lang.Tensor) -> list[list[Value]]:
    """Returns a `left_operand` as wgmma takes it."""
    return [list(fragments) for fragments in operand]


@lang.function
def pack(scores: lang.Tensor, dtype: DType, operand: lang.Tensor) -> None:
    """Converts the scores to a `left_operand`. No value changes thread."""
    pairs = operand.reshape(len(scores), 2)
    for n in unrolled(len(scores)):
        for row in range(2):
            pairs[n, row] = scores.load((n, 2 * row), 2).to(dtype).bitcast(lang.uint32)


def to_logits(problem: Problem, scores: lang.Tensor, locate: Locate, gradients: lang.Tensor | None = None) -> None:
    """Applies the soft cap and `score_mod`. Any `gradients` are multiplied by the slope of the two."""
    if gradients is not None:
        _to_logits_with_slopes(problem, scores, gradients, locate)
    elif problem.traits.logits != Logits.SCORES:
        update(scores, lambda x, n, e: problem.logit(x, _index(locate, n, e), lang.fast_tanh))


@lang.function
def _to_logits_with_slopes(problem: Problem, scores: lang.Tensor, gradients: lang.Tensor, locate: Locate) -> None:
    for n in unrolled(len(scores)):
        for e in range(4):
            found = modified(problem, scores[n, e], _index(locate, n, e), lang.fast_tanh)
            scores[n, e], gradients[n, e] = found.logit, found.gradient(gradients[n, e])


def apply_mask(problem: Problem, scores: lang.Tensor, locate: Locate) -> None:
    """Applies the user's mask, element by element."""
    update(scores, lambda x, n, e: problem.masked(x, _index(locate, n, e)))


@lang.function
def keep(scores: lang.Tensor, word: Callable[[Index], Value], bit: Callable[[Index, int], Index]) -> None:
    """Hides each element (n, e) unless `bit(n, e)` is set in `word(n)`, which may have a lane for each row."""
    for n in unrolled(len(scores)):
        bits = word(n)
        by_row = list(bits) if bits.lanes == 2 else [bits, bits]
        for e in range(4):
            is_set = by_row[e // 2] >> lang.cast(bit(n, e), lang.uint32) & 1 != 0
            scores[n, e] = where(is_set, scores[n, e], -math.inf)


class EdgeMask:
    """A bit for each of a thread's scores, in a tile where the positions hide some. A warp makes it while it waits."""

    def __init__(self, scores: lang.Tensor) -> None:
        self._scores = scores
        self._bits = lang.registers(lang.uint32, (ceil_div(len(scores), _FRAGMENTS_PER_WORD), 2), fill=0)

    def show(self, spans: Sequence[Span], flags: Value, exists: Any = True) -> Value:
        """Takes the columns that each row sees, and returns the block's `flags` as they hold for this warp.

        `exists` says whether either of the thread's rows will be stored.
        """
        columns, has_hidden, has_seen = len(self._scores) * FRAGMENT_WIDTH, False, False
        for row, span in enumerate(spans):
            start, end = (clamp(x, 0, columns) for x in span)
            has_hidden, has_seen = has_hidden | (end - start < columns), has_seen | (start < end)
            start, end = _elements_before(start), _elements_before(end)
            for word in range(len(self._bits)):
                self._bits[word, row] = low_bits(end - 32 * word) & ~low_bits(start - 32 * word)
        flags = where(lang.ballot(has_hidden) == 0, flags & ~EDGE, flags)
        return lang.shuffle(where(lang.ballot(has_seen & exists) == 0, flags | HIDDEN, flags), 0)

    def apply(self) -> None:
        keep(
            self._scores,
            lambda n: lang.line(list(self._bits[n // _FRAGMENTS_PER_WORD])),
            lambda n, e: n % _FRAGMENTS_PER_WORD * 2 + e % 2,
        )


def _elements_before(column: Value) -> Value:
    """Returns how many of a row's elements in this thread lie left of a column."""
    whole, rest = divmod(column - first_column(), FRAGMENT_WIDTH)
    count: Value = 2 * whole + minimum(rest, 2)
    return count


def _index(locate: Locate, n: Index, e: int) -> Sequence[Index]:
    return locate(e // 2, n * FRAGMENT_WIDTH + first_column() + e % 2)
