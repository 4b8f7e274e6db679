"""The two ways in which the rows of x reach the MMAs, through any norm.

`start` runs after the wait for the previous kernel. `lines(k)` returns a thread's lines of the chunk at `k`, for its
row among each eight.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.gemm.thin.weights import LINE, QUAD, THREADS, WARPS, line_starts, multiply
from tilewright.lang import math
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, where

MMA_ROWS = 8  # A fragment of x has this many rows.
_LINES_IN_FLIGHT = 8
_SECTOR = 16  # One prefetch brings in at least this many elements.


class InputNorm(NamedTuple):
    """`normalized(x) * (offset + weight) + bias` along each row. Only if it `centers` may it have a bias."""

    weight: Any
    bias: Any
    eps: Any
    offset: Any
    centers: Any


def tree_sum(terms: Sequence[Any]) -> Any:
    """Adds in pairs, which shortens the chain of dependent instructions."""
    half = len(terms) // 2
    return tree_sum(terms[:half]) + tree_sum(terms[half:]) if half else terms[0]


def _warp_sum(x: Any) -> Any:
    for distance in (16, 8, 4, 2, 1):
        x += lang.shuffle_xor(x, distance)
    return x


def _times(a: lang.Value, b: lang.Value) -> lang.Value:
    """Multiplies two lines of bfloat16, with one instruction for each pair."""

    def on_host(a: lang.Value, b: lang.Value) -> Any:
        return (a.bitcast(lang.bfloat16) * b.bitcast(lang.bfloat16)).bitcast(lang.uint32)

    pairs = zip(a.bitcast(lang.uint32), b.bitcast(lang.uint32), strict=True)
    words = [lang.ptx("mul.rn.bf16x2 %0, %1, %2;", *pair, returns=lang.uint32, host=on_host) for pair in pairs]
    return lang.line(words).bitcast(lang.bfloat16)


class _Rows:
    """An RMSNorm of bfloat16 `defers` its scale to the accumulators, so that no MMA waits for it.

    float16 has too little range for that.
    """

    def __init__(self, x: lang.Tensor, norm: InputNorm | None, warp: Index, chunk: int, rows: int) -> None:
        self._x, self._warp, self._chunk, self._starts = x, warp, chunk, line_starts(warp, chunk)
        self._norm: Any = norm
        self._defers = norm is not None and not norm.centers and x.dtype is lang.bfloat16
        if norm is not None:
            self._eps = lang.cast(norm.eps, lang.float32)
            self._inverse = lang.fast_reciprocal(lang.cast(x.shape[1], lang.float32))
        if self._defers:
            self._squares = lang.shared(lang.float32, (rows, WARPS))

    def scaled(self, accumulators: list[Any], row: Index) -> list[Any]:
        """Applies any deferred scale. A barrier must lie between `end_group` and this."""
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
        means = [x * self._inverse for x in sums_of(lambda x, _: x)]
        return list(zip(means, map(self._scale, sums_of(lambda x, i: (x - means[i]) * (x - means[i]))), strict=True))

    def _parameters(self, k: Index) -> list[Any]:
        """Loads a line of the norm's weight and of its bias."""
        return [None if x is None else x.load(k, LINE, mask=k < self._x.shape[1]) for x in self._norm[:2]]

    def _normalized(self, x: lang.Value, statistics: Any, weight: Any, bias: Any) -> lang.Value:
        norm = self._norm
        if self._defers and norm.offset is None and weight is not None and weight.dtype is x.dtype:
            return _times(x, weight)
        y = x.to(lang.float32)
        if not self._defers:
            y = (y - statistics[0] if norm.centers else y) * statistics[1]
        if weight is not None:
            weight = weight.to(lang.float32)
            y *= weight if norm.offset is None else weight + lang.cast(norm.offset, lang.float32)
        return (y if bias is None else y + bias.to(lang.float32)).to(x.dtype)


class OneRow(_Rows):
    """Keeps a lone row of up to `capacity` elements in shared memory. It is read and normalized once."""

    def __init__(self, x: lang.Tensor, norm: InputNorm | None, warp: Index, chunk: int, capacity: int) -> None:
        super().__init__(x, norm, warp, chunk, 1)
        self._row = lang.shared(x.dtype, capacity)
        self._own = [first + lang.thread_index() * LINE for first in range(0, capacity, THREADS * LINE)]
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
        lang.sync_block()

    def lines(self, k: Index) -> list[list[lang.Value]]:
        return [[self._row.load(k + start, LINE) for start in self._starts]]

    def end_group(self) -> None:
        pass

    def _leave_sum(self, lines: list[lang.Value], function: Callable[[Any, int], Any], of_warps: lang.Tensor) -> None:
        sums = [tree_sum(list(function(x.to(lang.float32), 0))) for x in lines]
        inside = [where(k < self._x.shape[1], x, 0) for x, k in zip(sums, self._own, strict=True)]
        of_warps.store(self._warp, _warp_sum(tree_sum(inside)), mask=lang.lane_index() == 0)

    def _sum(self, lines: list[lang.Value], function: Callable[[Any, int], Any]) -> Any:
        self._leave_sum(lines, function, of_warps := lang.shared(lang.float32, WARPS))
        lang.sync_block()
        return tree_sum(list(of_warps.load(0, WARPS)))


class SeveralRows(_Rows):
    """Loads up to `rows` rows straight into registers, one chunk ahead, and again for each group of slabs."""

    def __init__(self, x: lang.Tensor, norm: InputNorm | None, warp: Index, chunk: int, rows: int) -> None:
        super().__init__(x, norm, warp, chunk, rows)
        self._rows = [first + lang.lane_index() // QUAD for first in range(0, rows, MMA_ROWS)]
        self._found: list[Any] = [None] * len(self._rows)
        self._partial_squares = lang.registers(lang.float32, len(self._rows), 0)
        self._prefetch_parameters("L2")

    def start(self) -> None:
        if self._norm and not self._defers:
            self._find_statistics()
        self._ahead = [[lang.Variable(x.bitcast(lang.uint32)) for x in lines] for lines in self._load(0)]
        self._prefetch_parameters("L1")

    def lines(self, k: Index) -> list[list[lang.Value]]:
        rows = [[x.value.bitcast(self._x.dtype) for x in row] for row in self._ahead]
        if self._norm:
            parameters = [self._parameters(k + start) for start in self._starts]
            for i, lines in enumerate(rows):
                if self._defers:  # The squares are the diagonal of the rows' product with themselves.
                    first, second = multiply(lines, lines)
                    self._partial_squares[i] += where(self._rows[0] % 2 == 0, first, second)
                rows[i] = [self._normalized(x, self._found[i], *y) for x, y in zip(lines, parameters, strict=True)]
        following = self._load(where(k + self._chunk < self._x.shape[1], k // self._chunk + 1, 0) * self._chunk)
        for variable, value in zip(itertools.chain(*self._ahead), itertools.chain(*following), strict=True):
            variable.value = value.bitcast(lang.uint32)
        return rows

    def end_group(self) -> None:
        for i, row in enumerate(self._rows if self._defers else ()):
            on_diagonal = lang.lane_index() % QUAD == self._rows[0] // 2
            self._squares.store((row, self._warp), self._partial_squares[i], mask=on_diagonal)
            self._partial_squares[i] = 0

    def _prefetch_parameters(self, cache: str) -> None:
        k = lang.thread_index() * _SECTOR
        for parameter in self._norm[:2] if self._norm else ():
            if parameter is not None:
                parameter.prefetch(k, mask=k < self._x.shape[1], cache=cache)

    def _load(self, k: Index) -> list[list[lang.Value]]:
        return [[self._line(row, k + start) for start in self._starts] for row in self._rows]

    def _line(self, row: Index, k: Index) -> lang.Value:
        return self._x.load((row, k), LINE, mask=(row < self._x.shape[0]) & (k < self._x.shape[1]))

    def _find_statistics(self) -> None:
        """Each warp finds those of one row among each eight."""
        found = lang.shared(lang.float32, (len(self._rows), MMA_ROWS, 2))
        for i, pair in enumerate(self._statistics(self._sums)):
            found.store((i, self._warp, 0), lang.line(pair, lang.float32), mask=lang.lane_index() == 0)
        lang.sync_block()
        self._found = [found.load((i, self._rows[0], 0), 2) for i in range(len(self._rows))]

    @lang.function
    def _sums(self, function: Callable[[Any, int], Any]) -> list[Any]:
        count, step = len(self._rows), WARP_SIZE * LINE
        sums = lang.registers(lang.float32, count, 0)
        for first in lang.loop(lang.lane_index() * LINE, self._x.shape[1], step * _LINES_IN_FLIGHT, unroll=1):
            places = [(i, first + j * step) for i in range(count) for j in range(_LINES_IN_FLIGHT)]
            lines = [self._line(i * MMA_ROWS + self._warp, k) for i, k in places]
            for (i, k), x in zip(places, lines, strict=True):
                sums[i] += where(k < self._x.shape[1], tree_sum(list(function(x.to(lang.float32), i))), 0)
        return [_warp_sum(x) for x in sums]
