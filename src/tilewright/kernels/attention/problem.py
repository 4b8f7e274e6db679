"""Attention's rules as a kernel sees them: the sequences, which keys a query sees, and what a score becomes."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.catalog.arguments.functions import call_checked, misused, one_number
from tilewright.kernels.common import ceil_div, divide
from tilewright.lang.math import clamp, maximum, minimum
from tilewright.lang.values import Index, Value, as_value, where

UNBOUNDED = 1 << 29  # Every length is less, so a window of this size hides nothing and no sum overflows.


class Logits(enum.IntEnum):
    """The form in which kernels hold logits. Times `Problem.unit`, it is the argument of the softmax."""

    SCORES = 0  # They are the dot products, and the scale waits for the exponential.
    CAPPED = 1  # They are the soft cap's tanh, and the cap waits for the exponential.
    NATURAL = 2  # They are the argument itself.


class Traits(NamedTuple):
    """The facts of a call that are compiled in, beside its arrays' classes and its functions."""

    dim: int
    value_dim: int
    logits: Logits
    has_softcap: bool
    has_slope: bool = False  # The backward pass must differentiate a `score_mod` that does more than add to the score.


class Functions(NamedTuple):
    """The user's functions."""

    mask: Callable[..., Any] | None
    score_mod: Callable[..., Any] | None


class Table(lang.Tensor):
    """An array of `score_args`. The functions also run on hidden pairs, so no index may reach outside it."""

    @classmethod
    def of(cls, x: Any) -> Any:
        return cls(x.memory, x.offset, x.shape, x.strides) if isinstance(x, lang.Tensor) else x

    def __getitem__(self, index: Any) -> Any:
        return self.of(super().__getitem__(self.inside(index)))

    def inside(self, index: Any) -> tuple[Any, ...]:
        """A negative index counts from the end, and one that is still outside takes the nearest element."""
        indices = list(index) if isinstance(index, tuple) else [index]
        for axis, (i, size) in enumerate(zip(indices, self.shape, strict=False)):
            if type(i) is int or (isinstance(i, Value) and i.dtype.is_integer):
                indices[axis] = clamp(where(i < 0, i + size, i), 0, size - 1)
        return tuple(indices)


class Span(NamedTuple):
    """The indices from `start` up to `end`. It is empty unless `start < end`."""

    start: Index
    end: Index


class Segment(NamedTuple):
    """One sequence's queries and keys, as indices into the arrays. Query i's own position is key i + `diagonal`."""

    batch: Index
    queries: Span
    keys: Span
    diagonal: Index


class Problem(NamedTuple):
    """The last arguments of every attention kernel. On the host the fields are views, scalars and constants.

    Attributes:
        group: How many query heads share a head of K and V.
        keys: The length of K, or all that the pages of a row of `block_table` hold.
        before, after: How many keys a query sees on each side of its own position.
        top_left: Whether the first query's own position is the first key, and not the last query's the last.
        gain: What a score is first multiplied by, unless the logits are `SCORES`: `scale`, over any soft cap.
        unit, unit_log2: What a logit is multiplied by, for the exponential to base e and to base 2.
        by_group, by_page: The divisors for `group`, and for the keys in a page.
        mask: A bool or additive array of shape (batch, heads, queries, keys).
    """

    traits: Traits
    functions: Functions
    batch: Value
    heads: Value
    group: Value
    queries: Value
    keys: Value
    before: Value
    after: Value
    top_left: Value
    scale: Value
    softcap: Value
    gain: Value
    unit: Value
    unit_log2: Value
    by_group: Value
    by_page: Value
    mask: lang.Tensor | None
    sinks: lang.Tensor | None
    cu_seqlens_q: lang.Tensor | None
    cu_seqlens_k: lang.Tensor | None
    kv_lengths: lang.Tensor | None
    block_table: lang.Tensor | None
    score_args: tuple[Any, ...]

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> Self:
        """Returns the problem for a kernel's last arguments, which end with the items of `score_args`."""
        count = len(cls._fields) - 1
        return cls._make((*arguments[:count], tuple(arguments[count:])))

    # Sequences. Whatever the arrays on the device hold, every span lies inside Q or K.

    @property
    def has_lengths(self) -> bool:
        """Whether it takes a read of global memory to find a sequence."""
        return self.cu_seqlens_q is not None or self.kv_lengths is not None

    def segment(self, number: Index, of_keys: bool = False) -> Segment:
        """Returns a sequence. The one after the last packed sequence is the padding, of the queries or `of_keys`."""
        if self.cu_seqlens_q is None:
            batch, queries, keys = number, Span(0, self.queries), Span(0, self.keys)
            if self.kv_lengths is not None:
                keys = Span(0, clamp(self.kv_lengths[number], 0, self.keys).to(lang.int32))
        else:
            batch = 0
            queries, keys = (self._packed(number, side, pads=side == of_keys) for side in (False, True))
        return Segment(batch, queries, keys, where(self.top_left, keys.start - queries.start, keys.end - queries.end))

    def first_slot(self, number: Index, size: int, of_keys: bool = False) -> Index:
        """Numbers all the tiles of `size` queries, or keys, and returns the first of a sequence.

        Each packed sequence gets a spare slot, so that no prefix sum is needed.
        """
        if self.cu_seqlens_q is None:
            return number * self._slots_per_batch(size, of_keys)
        return self._boundary(number, of_keys) // size + number

    @lang.function
    def owner(self, slot: Index, size: int, of_keys: bool = False) -> Index:
        """Returns the sequence that has a slot."""
        if self.cu_seqlens_q is None:
            number: Index = divide(slot, self._slots_per_batch(size, of_keys))[0]
            return number
        low, high = 0, lang.cast(self.cu_seqlens_q.shape[0], lang.int32)
        while high - low > 1:
            middle = (low + high) // 2
            is_later = self.first_slot(middle, size, of_keys) > slot
            low, high = where(is_later, low, middle), where(is_later, middle, high)
        return low

    def is_padding(self, number: Index) -> Any:
        """Returns whether a sequence is the padding after the packed ones."""
        return self.cu_seqlens_q is not None and number == self.cu_seqlens_q.shape[0] - 1

    def _slots_per_batch(self, size: int, of_keys: bool) -> Value:
        slots: Value = ceil_div(self.keys if of_keys else self.queries, size)
        return slots

    def _packed(self, number: Index, of_keys: bool, pads: bool) -> Span:
        start, is_padding = self._boundary(number, of_keys), self.is_padding(number)
        end = maximum(self._boundary(where(is_padding, number, number + 1), of_keys), start)
        return Span(start, where(is_padding, self.keys if of_keys else self.queries, end) if pads else end)

    def _boundary(self, number: Index, of_keys: bool) -> Value:
        boundaries, length = (self.cu_seqlens_k, self.keys) if of_keys else (self.cu_seqlens_q, self.queries)
        assert boundaries is not None
        boundary: Value = where(number == 0, 0, clamp(boundaries[number], 0, length).to(lang.int32))
        return boundary

    # Positions

    def keys_seen(self, segment: Segment, queries: Span) -> Span:
        """Returns the keys that at least one of some queries sees, by causality and the window."""
        first, last = queries.start + segment.diagonal, queries.end + segment.diagonal
        return overlap(Span(first - self.before, last + self.after), segment.keys)

    def queries_seeing(self, segment: Segment, keys: Span) -> Span:
        """Returns the queries that see at least one of some keys, by causality and the window."""
        first, last = keys.start - segment.diagonal, keys.end - segment.diagonal
        return overlap(Span(first - self.after, last + self.before), segment.queries)

    def sees_all(self, segment: Segment, queries: Span, keys: Span) -> Any:
        """Returns whether all of some keys are in the sequence, and in the window of each of some queries."""
        by_first = self.keys_seen(segment, Span(queries.start, queries.start + 1))
        by_last = self.keys_seen(segment, Span(queries.end - 1, queries.end))
        return (by_last.start <= keys.start) & (keys.end <= by_first.end)

    # Scores. The indices may lie outside the arrays, and a user's function never sees those.

    @property
    def has_mask(self) -> bool:
        """Whether there is a mask of the user's, as an array or a function."""
        return self.mask is not None or self.functions.mask is not None

    @property
    def has_additive_mask(self) -> bool:
        return self.mask is not None and self.mask.dtype.is_float

    @property
    def has_bool_array(self) -> bool:
        """Whether the mask is an array of bools, which a warp had better read as vectors and share as bits."""
        return self.mask is not None and not self.has_additive_mask

    @property
    def reads_bools(self) -> bool:
        """Whether the mask gives bools and reads memory. It is then better to ask it before the scores are ready."""
        has_tables = any(isinstance(x, lang.Tensor) for x in self.score_args)
        return self.has_bool_array or (self.functions.mask is not None and has_tables)

    def logit(self, score: Value, index: Sequence[Index], tanh: Callable[[Value], Value]) -> Value:
        """Returns the logit of a dot product at (b, h, i, j), before any mask."""
        if self.traits.logits == Logits.SCORES:
            return score
        if self.traits.logits == Logits.CAPPED:
            return tanh(score * self.gain)
        return self.natural_logit(score * self.gain, index, tanh)

    def natural_logit(self, scaled: Value, index: Sequence[Index], tanh: Callable[[Value], Value]) -> Value:
        """Applies the soft cap and `score_mod` to a dot product times `gain`."""
        logit = tanh(scaled) * self.softcap if self.traits.has_softcap else scaled
        if self.functions.score_mod is None:
            return logit
        arguments = logit, *self.inside(index)
        return lang.cast(self._call(self.functions.score_mod, "score_mod", "score, b, h, i, j", arguments), logit.dtype)

    def masked(self, logit: Value, index: Sequence[Index]) -> Value:
        """Applies the user's mask to the logit at (b, h, i, j)."""
        entry = self.mask_entry(index)
        masked: Value = logit + entry.to(logit.dtype) if self.has_additive_mask else where(entry, logit, -math.inf)
        return masked

    def mask_effect(self, index: Sequence[Index]) -> tuple[Value, Value]:
        """Returns whether the user's mask leaves the score at (b, h, i, j) visible, and whether it changes it."""
        entry = self.mask_entry(index)
        return (entry != -math.inf, entry != 0) if self.has_additive_mask else (entry, ~entry)

    def mask_entry(self, index: Sequence[Index]) -> Value:
        """Returns what the user's mask has at (b, h, i, j)."""
        entry: Value = self.call_mask(self.inside(index)) if self.mask is None else self.mask[self.inside(index)]
        return entry

    def call_mask(self, index: Sequence[Value]) -> Value:
        """Returns what the mask function gives for an index that lies inside the arrays."""
        assert self.functions.mask is not None
        entry = as_value(self._call(self.functions.mask, "mask", "b, h, i, j", tuple(index)))
        if entry.dtype is not lang.bool_:
            raise misused(self.functions.mask, f"mask must return a bool, not {entry.dtype}; add a bias in score_mod")
        return entry

    def inside(self, index: Sequence[Index]) -> tuple[Value, ...]:
        """Returns the nearest (b, h, i, j) that lies inside the arrays."""
        batch, head, query, key = (lang.cast(x, lang.int32) for x in index)
        return (
            batch,
            minimum(head, self.heads - 1),
            maximum(minimum(query, self.queries - 1), 0),
            maximum(minimum(key, self.keys - 1), 0),
        )

    def _call(self, function: Callable[..., Any], role: str, takes: str, arguments: tuple[Any, ...]) -> Any:
        takes = f"{takes} and {len(self.score_args)} more from score_args"
        arguments += tuple(_number_or_table(Table.of(x)) for x in self.score_args)
        return one_number(call_checked(function, arguments, role, takes), function, role)


def _number_or_table(x: Any) -> Any:
    """An array with no axes reaches the functions as its element."""
    return x[()] if getattr(x, "shape", None) == () else x


def overlap(a: Span, b: Span) -> Span:
    """Returns what two spans have in common."""
    return Span(maximum(a.start, b.start), minimum(a.end, b.end))
