"""The two ways in which the rows of x reach the MMAs, through any norm.

`start` runs after the wait for the previous kernel. `fragments` returns a warp's part of a chunk, `multiply` adds its
product with a slab's to an accumulator, and `store` writes that as (rows, `SLAB_ROWS`) sums.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.gemm.thin.ring import CONSUMERS, DEPTH, LINE, SLAB_ROWS, WARPS, Ring, sync_consumers
from tilewright.kernels.reduce.reducers import pairwise, warp_reduce
from tilewright.lang import math
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, where

QUAD = 4  # This many lanes share a row of an MMA's fragments.
_LINES_IN_FLIGHT = 8
_SECTOR = 16  # One prefetch brings in at least this many elements.


class InputNorm(NamedTuple):
    """`normalized(x) * (offset + weight) + bias` along each row. Only if it `centers` may it have a bias."""

    weight: Any
    bias: Any
    eps: Any
    offset: Any
    centers: Any


tree_sum = functools.partial(pairwise, operator.add)
_warp_sum = functools.partial(warp_reduce, operator.add, threads=WARP_SIZE)


def _times(a: lang.Value, b: lang.Value) -> lang.Value:
    """Multiplies two lines of bfloat16, with one instruction for each pair."""

    def on_host(a: lang.Value, b: lang.Value) -> Any:
        return (a.bitcast(lang.bfloat16) * b.bitcast(lang.bfloat16)).bitcast(lang.uint32)

    words = a.bitcast(lang.uint32), b.bitcast(lang.uint32)
    pairs = zip(*words, strict=True) if a.lanes > 2 else [words]
    products = [lang.ptx("mul.rn.bf16x2 %0, %1, %2;", *pair, returns=lang.uint32, host=on_host) for pair in pairs]
    return (lang.line(products) if a.lanes > 2 else products[0]).bitcast(lang.bfloat16)


class _Rows:
    """An RMSNorm of bfloat16 `defers` its scale to the accumulators, so that no MMA waits for it.

    float16 has too little range for that.
    """

    def __init__(self, x: lang.Tensor, norm: InputNorm | None, warp: Index, rows: int) -> None:
        self._x, self._warp = x, warp
        self._norm: Any = norm
        self._defers = norm is not None and not norm.centers and x.dtype is lang.bfloat16
        if norm is not None:
            self._eps = lang.cast(norm.eps, lang.float32)
            self._inverse = lang.fast_reciprocal(lang.cast(x.shape[1], lang.float32))
        if self._defers:
            self._squares = lang.shared(lang.float32, (rows, WARPS))

    def scaled(self, accumulators: list[Any], row: Index) -> list[Any]:
        """Applies any deferred scale. A barrier must lie between the first group's MMAs and this."""
        if not self._defers:
            return accumulators
        scale = self._scale(tree_sum(list(self._squares.load((row, 0), WARPS))))
        return [x * scale for x in accumulators]

    def _scale(self, squares: Any) -> Any:
        variance = squares * self._inverse + self._eps
        return lang.ptx("rsqrt.approx.f32 %0, %1;", variance, returns=lang.float32, host=math.rsqrt)

    def _statistics(self, sums_of: Callable[[Callable[[Any, int], Any]], list[Any]]) -> list[tuple[Any, Any]]:
        """Returns some rows' means and scales. `sums_of` adds up a function of a float32 line and its row's number."""
        if not self._norm.centers:
            return [(0.0, self._scale(x)) for x in sums_of(lambda x, _: x * x)]
        means = [x / self._x.shape[1] for x in sums_of(lambda x, _: x)]
        return list(zip(means, map(self._scale, sums_of(lambda x, i: (x - means[i]) * (x - means[i]))), strict=True))

    def _parameters(self, k: Index, lanes: int = LINE) -> list[Any]:
        """Returns a line of the norm's weight and of its bias, and whether it lies inside the row."""
        inside = k < self._x.shape[1]
        return [*(None if x is None else x.load(k, lanes, mask=inside) for x in self._norm[:2]), inside]

    def _normalized(self, x: lang.Value, statistics: Any, weight: Any, bias: Any, inside: Any) -> lang.Value:
        norm = self._norm
        if self._defers and norm.offset is None and weight is not None and weight.dtype is x.dtype:
            return _times(x, weight)
        y = x.to(lang.float32)
        if not self._defers:
            y = (y - where(inside, statistics[0], 0) if norm.centers else y) * statistics[1]
        if weight is not None:
            weight = weight.to(lang.float32)
            y *= weight if norm.offset is None else weight + lang.cast(norm.offset, lang.float32)
        return (y if bias is None else y + bias.to(lang.float32)).to(x.dtype)


class OneRow(_Rows):
    """Keeps a lone row of up to `capacity` elements in shared memory. It is read and normalized once."""

    def __init__(self, x: lang.Tensor, norm: InputNorm | None, warp: Index, capacity: int) -> None:
        super().__init__(x, norm, warp, 1)
        self._row = lang.shared(x.dtype, capacity)
        self._own = [first + lang.thread_index() * LINE for first in range(0, capacity, CONSUMERS * LINE)]
        self._loaded = list(map(self._parameters, self._own)) if norm else []

    def start(self) -> None:
        lines = raw = [self._x.load((0, k), LINE, mask=k < self._x.shape[1]) for k in self._own]
        if self._norm:
            found = None if self._defers else self._statistics(lambda function: [self._sum(raw, function)])[0]
            lines = [self._normalized(x, found, *each) for x, each in zip(raw, self._loaded, strict=True)]
        for k, line in zip(self._own, lines, strict=True):
            self._row.store(k, line)
        if self._defers:
            self._leave_sum(raw, lambda x, _: x * x, self._squares[0])
        sync_consumers()

    def fragments(self, ring: Ring, k: Index, is_first_group: Any) -> list[Any]:
        lane = lang.lane_index()
        first = k + self._warp * DEPTH + (lane // SLAB_ROWS * 2 + lane % 2) * LINE
        return [lang.ldmatrix(self._row.at(first + i)) for i in range(0, DEPTH, 8 * LINE)]

    def multiply(self, accumulator: lang.Tensor, x: list[Any], weights: list[Any]) -> None:
        """The upper rows of A are a slab's even lines and the lower its odd ones. B has them in alternate columns."""
        for i, a in enumerate(weights):
            lang.mma(accumulator, a, x[i // 2][i % 2 * 2 :][:2], self._x.dtype)

    def store(self, sums: lang.Tensor, accumulator: lang.Tensor) -> None:
        lane = lang.lane_index()
        sums.store((0, lane // QUAD), accumulator[0] + accumulator[3], mask=lane % QUAD == 0)

    def _leave_sum(self, lines: list[lang.Value], function: Callable[[Any, int], Any], of_warps: lang.Tensor) -> None:
        sums = [tree_sum(list(function(x.to(lang.float32), 0))) for x in lines]
        inside = [where(k < self._x.shape[1], x, 0) for x, k in zip(sums, self._own, strict=True)]
        of_warps.store(self._warp, _warp_sum(tree_sum(inside)), mask=lang.lane_index() == 0)

    def _sum(self, lines: list[lang.Value], function: Callable[[Any, int], Any]) -> Any:
        self._leave_sum(lines, function, of_warps := lang.shared(lang.float32, WARPS))
        sync_consumers()
        return tree_sum(list(of_warps.load(0, WARPS)))


class SeveralRows(_Rows):
    """Takes up to `rows` rows from the ring, again for each group of slabs. They are the MMA's A."""

    def __init__(self, x: lang.Tensor, norm: InputNorm | None, warp: Index, rows: int) -> None:
        super().__init__(x, norm, warp, rows)
        self._rows = [first + lang.lane_index() // QUAD for first in range(0, rows, SLAB_ROWS)]
        self._found: list[Any] = [None] * len(self._rows)
        self._partial_squares = lang.registers(lang.float32, len(self._rows), 0)
        self._prefetch_parameters("L2")

    def start(self) -> None:
        self._prefetch_parameters("L1")
        if self._norm and not self._defers:
            self._find_statistics()

    @lang.function
    def fragments(self, ring: Ring, k: Index, is_first_group: Any) -> list[Any]:
        first, count = k + self._warp * DEPTH + lang.lane_index() % QUAD * 2, len(self._rows)
        parameters = [self._parameters(first + i, 2) for i in range(0, DEPTH, LINE) if self._norm]
        buffers = [ring.take() for _ in self._rows]
        steps = ring.fragments(where(lang.lane_index() // SLAB_ROWS % 2 == 0, buffers[0], buffers[-1]), 2)
        ring.release(*buffers)
        if self._defers and is_first_group:
            self._add_squares(steps)
        if not self._norm:
            return steps

        def normalized(step: int, i: int) -> lang.Value:
            return self._normalized(steps[step][i], self._found[i % 2 % count], *parameters[2 * step + i // 2])

        return [[normalized(step, i if count == 2 else i // 2 * 2) for i in range(4)] for step in range(len(steps))]

    def multiply(self, accumulator: lang.Tensor, x: list[Any], weights: list[Any]) -> None:
        for i, a in enumerate(x):
            lang.mma(accumulator, a, weights[i // 2][i % 2 * 2 :][:2], self._x.dtype)

    def store(self, sums: lang.Tensor, accumulator: lang.Tensor) -> None:
        for i, row in enumerate(self._rows):
            sums.store((row, lang.lane_index() % QUAD * 2), accumulator.load(2 * i, 2))

    def _add_squares(self, steps: list[Any]) -> None:
        """They are the diagonal of the rows' product with themselves."""
        on_diagonal = lang.lane_index() % QUAD == self._rows[0] // 2
        for i, row in enumerate(self._rows):
            products = lang.registers(lang.float32, 4, 0)
            for a in steps:
                lang.mma(products, a, a[i::2], self._x.dtype)
            self._partial_squares[i] += where(row % 2 == 0, products[2 * i], products[2 * i + 1])
            self._squares.store((row, self._warp), self._partial_squares[i], mask=on_diagonal)

    def _prefetch_parameters(self, cache: str) -> None:
        k = lang.thread_index() * _SECTOR
        for parameter in self._norm[:2] if self._norm else ():
            if parameter is not None:
                parameter.prefetch(k, mask=k < self._x.shape[1], cache=cache)

    def _line(self, row: Index, k: Index) -> lang.Value:
        return self._x.load((row, k), LINE, mask=(row < self._x.shape[0]) & (k < self._x.shape[1]))

    def _find_statistics(self) -> None:
        """Each warp finds those of one row among each eight."""
        found = lang.shared(lang.float32, (len(self._rows), SLAB_ROWS, 2))
        for i, pair in enumerate(self._statistics(self._sums)):
            found.store((i, self._warp, 0), lang.line(pair, lang.float32), mask=lang.lane_index() == 0)
        sync_consumers()
        self._found = [found.load((i, self._rows[0], 0), 2) for i in range(len(self._rows))]

    @lang.function
    def _sums(self, function: Callable[[Any, int], Any]) -> list[Any]:
        count, step = len(self._rows), WARP_SIZE * LINE
        sums = lang.registers(lang.float32, count, 0)
        for first in lang.loop(lang.lane_index() * LINE, self._x.shape[1], step * _LINES_IN_FLIGHT, unroll=1):
            places = [(i, first + j * step) for i in range(count) for j in range(_LINES_IN_FLIGHT)]
            lines = [self._line(i * SLAB_ROWS + self._warp, k) for i, k in places]
            for (i, k), x in zip(places, lines, strict=True):
                sums[i] += where(k < self._x.shape[1], tree_sum(list(function(x.to(lang.float32), i))), 0)
        return [_warp_sum(x) for x in sums]
