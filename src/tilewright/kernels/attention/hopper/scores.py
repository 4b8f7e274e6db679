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
from tilewright.kernels.attention.tiling import low_bits
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, QUAD
from tilewright.lang.math import clamp, minimum
from tilewright.lang.values import Index, Value, where

# These are the flags of a step: positions hide some of its scores, the user's mask changes some, and it is the last.
EDGE, MASKED, LAST = 1, 2, 4

# Beyond this, the rounding of a logit's product with the unit would show in a fused multiply-add.
LARGE_EXPONENT = 1024.0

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
def update(scores: lang.Tensor, function: Callable[[Value, Index, int], Value]) -> None:
    """Replaces each element with `function(element, n, e)`."""
    for n in unrolled(len(scores)):
        for e in range(4):
            scores[n, e] = function(scores[n, e], n, e)


@lang.function
def pack(scores: lang.Tensor, dtype: DType, operand: lang.Tensor) -> None:
    """Converts the scores to the left operand of a wgmma, of shape (columns / 16, 4). No value changes thread."""
    words = operand.reshape(len(scores), 2)
    for n in unrolled(len(scores)):
        for row in range(2):
            words[n, row] = scores.load((n, 2 * row), 2).to(dtype).bitcast(lang.uint32)


def to_logits(problem: Problem, scores: lang.Tensor, locate: Locate) -> None:
    """Applies the soft cap and `score_mod`."""
    if problem.traits.logits != Logits.SCORES:
        update(scores, lambda x, n, e: problem.logit(x, _index(locate, n, e), lang.fast_tanh))


def apply_mask(problem: Problem, scores: lang.Tensor, locate: Locate) -> None:
    """Applies the user's mask, element by element."""
    update(scores, lambda x, n, e: problem.masked(x, _index(locate, n, e)))


def has_bool_array(problem: Problem) -> bool:
    """Returns whether the mask is an array of bools, which a warp had better read as vectors and share as bits."""
    return problem.mask is not None and not problem.has_additive_mask


def keep(scores: lang.Tensor, word: Callable[[Index], Value], bit: Callable[[Index, int], Index]) -> None:
    """Hides each element (n, e) unless `bit(n, e)` is set in `word(n)`."""

    @lang.function
    def hide() -> None:
        for n in unrolled(len(scores)):
            bits = word(n)
            for e in range(4):
                is_set = bits >> lang.cast(bit(n, e), lang.uint32) & 1 != 0
                scores[n, e] = where(is_set, scores[n, e], -math.inf)

    hide()


@lang.function
def keep_columns(scores: lang.Tensor, spans: Sequence[Span]) -> None:
    """Hides all but a span of the tile's columns in each of the thread's two rows."""
    per_word = 16
    for first in range(0, len(scores), per_word):
        part = scores[first : min(first + per_word, len(scores))]
        words = [_bits_before(span.end, first) & ~_bits_before(span.start, first) for span in spans]
        update(part, lambda x, n, e, words=words: where(words[e // 2] >> _bit(n, e) & 1 != 0, x, -math.inf))


def _bit(n: Index, e: int) -> Value:
    return lang.cast(2 * n + e % 2, lang.uint32)


def _bits_before(column: Index, first: int) -> Value:
    """Returns a bit for each of a row's elements in this thread, from fragment `first` on, that is left of a column."""
    whole, rest = divmod(clamp(column, 0, 1 << 16) - first_column(), FRAGMENT_WIDTH)
    return low_bits(2 * (whole - first) + minimum(rest, 2))


def _index(locate: Locate, n: Index, e: int) -> Sequence[Index]:
    return locate(e // 2, n * FRAGMENT_WIDTH + first_column() + e % 2)
