"""One kernel for each pass over the heads of q, k and v: their norms, and the rotation by each token's own angles.

A block has a run of tokens, and takes their q, then their k and then their v. A few neighboring threads hold a head in
registers. They have the same columns of every head, so they add up the terms of a norm's gradients there too.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.attention import dq_sums
from tilewright.kernels.common import ceil_div, cluster_number, divide, pdl_sync
from tilewright.kernels.reduce.layouts import each_lane, splat
from tilewright.kernels.reduce.norm_gradients import store_partials
from tilewright.kernels.reduce.programs import affine
from tilewright.kernels.reduce.reducers import pairwise, warp_reduce
from tilewright.kernels.reduce.row import upcast
from tilewright.kernels.rope.pairs import paired_lines, rotated
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.math import coarse_rsqrt, minimum, rsqrt
from tilewright.lang.trace import current
from tilewright.lang.values import Index, where
from tilewright.runtime.kernel import kernel

Pair = tuple[Value, Value]
Lines = tuple[Value, ...]  # It has a value for each of a thread's lines of one head.
Angles = list[tuple[Pair, Pair]]  # It has the cosines and the sines of each pair of those lines.
Parameters = tuple[list[Any], list[Any]]  # They are a norm's weight and bias for those lines, or Nones.


class HeadsConfig(NamedTuple):
    """A head has `size` elements, and the first `2 * pairs` rotate. The kernel visits the first `width`.

    A thread takes `heads` heads of one token at a step. `has_full_tables` says that each element has its own angle.
    The backward pass is the `inverse`. A persistent block takes many steps, and prefetches the next to the L2 cache.
    """

    size: int
    width: int
    pairs: int
    has_full_tables: bool
    inverse: bool
    lanes: int
    threads_per_head: int
    heads: int
    threads: int
    blocks_per_sm: int
    is_persistent: bool
    pdl: bool

    @property
    def thread_rows(self) -> int:
        """A block takes this many groups of heads at a step."""
        return self.threads // self.threads_per_head


class Treatment(NamedTuple):
    """What happens to q, k or v. It has a norm if it has an `eps`.

    `sums` says whether that norm's weight and its bias get a gradient. With a `scale`, the source is the sums that
    attention's backward pass has left of dq.
    """

    rotates: bool = False
    eps: float | None = None
    centers: bool = False
    offset: float | None = None
    sums: tuple[bool, bool] = (False, False)
    scale: float | None = None


class Part(NamedTuple):
    """The operands for q, k or v, whose heads are (B, S, H, D). A backward pass reads a norm's input from `x`."""

    source: Any
    out: Any
    x: Any
    weight: Any
    bias: Any


class Place(NamedTuple):
    """The heads that a thread takes at one step: their token, and each one's index and whether it exists."""

    token: Pair
    heads: list[Pair]


@kernel
def transform_heads(
    config: HeadsConfig,
    treatments: Sequence[Treatment],
    backwards: Value,
    tokens_per_block: Value,
    cos: Tensor | None,
    sin: Tensor | None,
    partials: Tensor | None,
    *operands: Tensor | None,
) -> None:
    """`operands` are the fields of each `Part`, and the tables are (B, S, C).

    The axes of `partials` are the parameters that get a gradient, the blocks and the columns.
    """
    fields = len(Part._fields)
    parts = [Part(*operands[first : first + fields]) for first in range(0, len(operands), fields)]
    if (scale := treatments[0].scale) is not None:
        parts[0] = parts[0]._replace(source=dq_sums.Reader(parts[0].source, parts[0].out.shape, config.size, scale))
    thread = HeadThread(config, parts[0].source.shape, cluster_number(backwards), tokens_per_block)
    current().resident_blocks = config.blocks_per_sm
    pdl_sync(config.pdl)
    first = 0
    for part, treatment in zip(parts, treatments, strict=True):
        tables = (cos, sin) if treatment.rotates else ()
        sums = thread.transform(part, treatment, tables, None if partials is None else partials.dtype)
        if partials is not None and sums:
            shape, vectors = (config.thread_rows, config.size), [partials[first + i] for i in range(len(sums))]
            store_partials(shape, thread.row, thread.columns, sums, [x[thread.block] for x in vectors])
            first += len(sums)


class HeadThread:
    """One thread's share of the work. `columns` has where each of its lines starts, and whether that is in a head."""

    def __init__(self, config: HeadsConfig, shape: Sequence[Index], block: Value, tokens_per_block: Value) -> None:
        self._config, self._length, self.block = config, shape[1], block
        self._first_token = block * tokens_per_block.to(block.dtype)
        self._tokens = minimum(tokens_per_block.to(block.dtype), shape[0] * shape[1] - self._first_token)
        lanes, threads = config.lanes, config.threads_per_head
        self.row, number = divide(lang.thread_index(), threads)
        numbers = [first + number for first in range(0, ceil_div(config.width, 2 * lanes), threads)]
        covered = 2 * lanes * threads * len(numbers)
        starts = [line * lanes for x in numbers for line in paired_lines(x, config.pairs, lanes)]
        self.columns = [(x, covered == config.width or x < config.width) for x in starts]
        self._rotates = [covered == 2 * config.pairs or x * lanes < config.pairs for x in numbers]

    @lang.function
    def transform(self, part: Part, treatment: Treatment, tables: Sequence[Any], dtype: DType | None) -> Any:
        """Writes the part's heads, and gives the thread's sums, in `dtype`, for each parameter that gets a gradient."""
        config, heads = self._config, part.source.shape[2]
        parameters, inputs = self.parameters(part), [x for x in (part.source, part.x) if x is not None]
        sums = tuple(tuple(splat(lang.cast(0, dtype), config.lanes) for _ in self.columns) for x in treatment.sums if x)
        for step in lang.loop(0, self._tokens * ceil_div(heads, config.heads), config.thread_rows, unroll=1):
            place = self._place(step, heads)
            loaded = [[self.load(x, (*place.token, head), exists) for x in inputs] for head, exists in place.heads]
            angles = self.angles(tables, place.token)
            if config.is_persistent:
                self._prefetch(inputs, self._place(step + config.thread_rows, heads))
            for (head, exists), (lines, *saved) in zip(place.heads, loaded, strict=True):
                lines = tuple(map(upcast, lines))
                if config.inverse:
                    lines = self._rotated(lines, angles)
                else:
                    lines = self.forward(lines, part, treatment, parameters, angles)
                if saved:
                    normed, rstd = self._normalized(tuple(map(upcast, saved[0])), treatment, part, exists)
                    terms = [
                        x for x, wanted in zip((_times(lines, normed), lines), treatment.sums, strict=True) if wanted
                    ]
                    sums = tuple(tuple(map(operator.add, *pair)) for pair in zip(sums, terms, strict=True))
                    lines = self._norm_backward(lines, normed, rstd, parameters[0], treatment)
                for (column, inside), x in zip(self.columns, lines, strict=True):
                    part.out.store((*place.token, head, column), x, mask=exists & inside)
        return sums

    def forward(self, lines: Lines, part: Part, treatment: Treatment, parameters: Parameters, angles: Angles) -> Lines:
        """Applies a head's norm, and then its rotation."""
        if treatment.eps is not None:
            normed = self._normalized(lines, treatment, part, True)[0]
            lines = tuple(affine(x, w, b, treatment.offset) for x, w, b in zip(normed, *parameters, strict=True))
        return self._rotated(lines, angles)

    def load(self, x: Tensor, head: Sequence[Value], exists: Any) -> Lines:
        """Gives the thread's lines of the head at these indices."""
        return tuple(x.load((*head, i), self._config.lanes, mask=exists & inside) for i, inside in self.columns)

    def parameters(self, part: Part) -> Parameters:
        return self._parameter(part.weight), self._parameter(part.bias)

    def _place(self, step: Value, heads: Index) -> Place:
        """A thread past the end gets the last token, and no heads."""
        groups = ceil_div(heads, self._config.heads)
        token, group = divide(step + self.row, groups)
        own = [group + i * groups for i in range(self._config.heads)]
        coordinates = divide(self._first_token + minimum(token, self._tokens - 1), self._length)
        return Place(coordinates, [(x, (token < self._tokens) & (x < heads)) for x in own])

    def _parameter(self, x: Tensor | None) -> list[Any]:
        return [None if x is None else upcast(x.load(i, self._config.lanes, mask=inside)) for i, inside in self.columns]

    def _prefetch(self, inputs: Sequence[Tensor], place: Place) -> None:
        for x, (head, exists), (column, inside) in itertools.product(inputs, place.heads, self.columns):
            x.prefetch((*place.token, head, column), mask=exists & inside, cache="L2")

    def angles(self, tables: Sequence[Tensor], token: Sequence[Value]) -> Angles:
        """The inverse is the transpose, in which the two sines change places and signs."""
        config, angles = self._config, []
        for i, rotates in enumerate(self._rotates if tables else ()):
            columns = [x for x, _ in self.columns[2 * i : 2 * i + 1 + config.has_full_tables]]
            cos, sin = ([upcast(x.load((*token, c), config.lanes, mask=rotates)) for c in columns] for x in tables)
            angles.append(((cos[0], cos[-1]), (-sin[-1], -sin[0]) if config.inverse else (sin[0], sin[-1])))
        return angles

    def _rotated(self, lines: Lines, angles: Angles) -> Lines:
        results = list(lines)
        for i, (cos, sin) in enumerate(angles):
            pair = lines[2 * i], lines[2 * i + 1]
            results[2 * i : 2 * i + 2] = map(where, [self._rotates[i]] * 2, rotated(pair, cos, sin), pair)
        return tuple(results)

    def _mean(self, lines: Lines) -> Value:
        """Averages over the head. Lines outside it must be zero."""
        total = pairwise(operator.add, each_lane(pairwise(operator.add, lines), self._config.lanes))
        return warp_reduce(operator.add, total, self._config.threads_per_head) * (1 / self._config.size)

    def _centered(self, lines: Lines) -> Lines:
        mean = self._mean(lines)
        return tuple(where(inside, x - mean, 0) for x, (_, inside) in zip(lines, self.columns, strict=True))

    def _normalized(self, lines: Lines, treatment: Treatment, part: Part, exists: Any) -> tuple[Lines, Value]:
        """Gives the head before the weight and the bias, and its reciprocal standard deviation."""
        assert treatment.eps is not None
        lines = self._centered(lines) if treatment.centers else lines
        variance = where(exists, self._mean(_times(lines, lines)) + treatment.eps, 1)  # `eps` may be 0.
        rstd = rsqrt(variance) if working(part.out.dtype) is part.out.dtype else coarse_rsqrt(variance)
        return tuple(x * rstd for x in lines), rstd

    def _norm_backward(
        self, gradient: Lines, normed: Lines, rstd: Value, weights: Sequence[Any], treatment: Treatment
    ) -> Lines:
        gradient = tuple(affine(x, weight, None, treatment.offset) for x, weight in zip(gradient, weights, strict=True))
        slope = self._mean(_times(gradient, normed))
        gradient = self._centered(gradient) if treatment.centers else gradient
        return tuple((x - y * slope) * rstd for x, y in zip(gradient, normed, strict=True))


def _times(first: Lines, second: Lines) -> Lines:
    return tuple(map(operator.mul, first, second))
