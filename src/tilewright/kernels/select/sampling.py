"""Draws a token from each row of logits, after the temperature, top-k and top-p.

Both filters come down to a *floor*, the least logit that is kept. The threads' maxima for top-k, or for top-p a
histogram of equal steps in the logit, narrow it down to a few candidates, among which a radix search finds it exactly.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from tilewright import lang
from tilewright.kernels.common import pdl_sync, unravel
from tilewright.kernels.reduce.reducers import pairwise
from tilewright.kernels.reduce.row import as_index, upcast
from tilewright.kernels.select.candidates import Candidates
from tilewright.kernels.select.configs import SelectConfig
from tilewright.kernels.select.keys import key_of_number, number_of
from tilewright.kernels.select.row import SpannedRow, kth_bound, least_of_groups
from tilewright.kernels.select.search import Histogram, Weigher, threshold
from tilewright.kernels.select.team import Team
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.math import clamp, fma, isfinite, isnan, maximum, minimum
from tilewright.lang.math import round as nearest
from tilewright.lang.trace import current
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

_WHOLE = 2.0**31  # In fixed point, the probabilities add up to this.
_PART = 2.0**18  # A full list of numbers up to this adds up within 32 bits.
_TINY = 2.0**-126
_ROUNDER = 2.0**23  # Added to a small float32, this leaves the nearest integer in the low bits.
_ROUNDER_BITS = 0x4B000000
_THREADS_PER_CANDIDATE = 8  # With a larger k, what passes `kth_bound` would often overflow the list.
_NOWHERE = lang.int32.largest


@kernel
def sample_rows(
    pdl: lang.Constant[bool],
    config: SelectConfig,
    logits: Tensor,
    uniform: Tensor,
    temperature: Tensor | Value,
    top_k: Tensor | Value,
    top_p: Tensor | Value,
    out: Tensor,
) -> None:
    """The last axis of `logits` is the vocabulary, and the other arrays have an element for each row."""
    team, dtype, index = Team(config), working(logits.dtype), unravel(lang.cluster_index(), logits.shape[:-1])
    row = SpannedRow(team, logits[index], upcast, lang.cast(-math.inf, dtype))
    sampler, current().resident_blocks = _Sampler(row, dtype), config.blocks_per_sm
    pdl_sync(pdl)
    # One lane loads these. Were they known to be uniform, the compiler would wait for them before it read the row.
    controls = uniform, temperature, top_k, top_p
    loaded = [x.load(index, mask=team.lane == 0) if isinstance(x, Tensor) else x for x in controls]
    least, own_most = row.read(math.inf)
    point, heat, k, p = (team.from_lane(x, 0) for x in loaded)
    heat, k, p = heat.to(dtype), clamp(as_index(k), 0, row.size).to(lang.int32), p.to(lang.float32)
    has_k, has_p = (k > 0) & (k < row.size), p < 1
    rate = clamp(_quotient(math.log2(math.e), heat), _TINY, dtype.largest)

    # Top-p alone needs the whole row's mass. Each warp takes it about its own maximum, which saves an exchange.
    most = team.in_warp(maximum, own_most)
    mass = lang.cast(0, sampler.sum_dtype)
    if has_p & ~has_k:
        mass = sampler.mass(_weigher(maximum(most, dtype.smallest), rate), lang.cast(dtype.smallest, dtype))
    own = most, team.in_warp(minimum, least), least_of_groups(team, own_most, k), mass
    maxima, minima, bounds, masses = team.exchange(*own)
    most, least = team.in_team(maximum, maxima), maximum(team.in_team(minimum, minima), dtype.smallest)
    if not (isfinite(most) & (heat > 0)):
        _write_first_largest(row, most, out.at(*index))
        return

    weigh, floor, is_listed = _weigher(most, rate), least, lang.cast(False, lang.bool_)
    if has_k:
        floor, is_listed = sampler.floor_of_top_k(k, kth_bound(team, bounds, k, least), most)
    if has_p:
        if is_listed:
            floor = sampler.floor_among_listed(weigh, p, floor, most)
        else:
            if has_k:
                mass = team.in_team(operator.add, *team.exchange(sampler.mass(weigh, floor)))
            else:
                mass = team.in_team(operator.add, [x * weigh(y) for x, y in zip(masses, maxima, strict=True)])
            floor = sampler.floor_of_top_p(weigh, rate, p, mass.to(lang.float32), floor, most)
    sampler.draw(weigh, floor, point.to(sampler.sum_dtype), out.at(*index))


def _quotient(a: float, b: Value) -> Value:
    """A float32 one may be off by two units in the last place."""
    return a * lang.fast_reciprocal(b) if b.dtype is lang.float32 else a / b


def _weigher(most: Value, rate: Value) -> Callable[[Value], Value]:
    """Returns the function that gives a logit's probability as a multiple of the largest one's."""
    return lambda x: lang.fast_exp2(((x - most) * rate).to(lang.float32))


def _in_fixed_point(weigh: Callable[[Value], Value], mass: Value, p: Value) -> tuple[Weigher, Value]:
    """Returns the weigher of logits whose weights add up to `mass`, and the goal that stands for `p`."""
    scale = _quotient(_WHOLE, mass)

    def rounded(x: Value) -> Any:  # A cast would also test for NaN.
        return lang.ptx("cvt.rni.u32.f32 %0, %1;", x, returns=lang.uint32, host=lambda x: nearest(x).to(lang.uint32))

    return lambda x: lang.line([rounded(y) for y in weigh(x) * scale]), maximum((p * _WHOLE).to(lang.uint32), 1)


def _linear_bins(count: int, low: Value, high: Value) -> Callable[[Value], tuple[Value, Value]]:
    """Cuts the logits from `high` down to `low` into equal steps. A larger logit never has a later bin."""
    half = high * 0.5  # Differences of halves cannot overflow.
    scale = minimum(_quotient(count - 1, abs(half - low * 0.5)), high.dtype.largest)  # The width may be -0.

    def bins_of(x: Value) -> tuple[Value, Value]:
        distance = fma(x, -0.5, half)
        if x.dtype is lang.float32:
            return fma(distance, scale, _ROUNDER).bitcast(lang.int32) - _ROUNDER_BITS, x >= low
        return (distance * scale).to(lang.int32), x >= low

    return bins_of


class _Sampler:
    """The steps of a draw, and the shared memory that they take turns at."""

    def __init__(self, row: SpannedRow, dtype: Any) -> None:
        self._row, self._team, self._dtype = row, row.team, dtype
        config = row.team.config
        self.sum_dtype = lang.float64 if config.threads == 1 else lang.float32  # The host adds a whole row in turn.
        self._of_row, self._candidates = Histogram(row.team, config.cluster), Candidates(row.team, dtype)
        self._of_list = Histogram(row.team, 1) if config.cluster > 1 else self._of_row

    @lang.function
    def mass(self, weigh: Callable[[Value], Value], floor: Value) -> Value:
        """Adds up the weights of the logits that this warp keeps."""
        total = lang.cast(0, self.sum_dtype)
        for step in self._row.steps(unroll=2):
            x = self._row.line(step)
            if self._team.config.threads > 1 or pairwise(maximum, list(x)) >= floor:
                total += pairwise(operator.add, list(where(x >= floor, weigh(x), 0)))
        return self._team.in_warp(operator.add, total)

    @lang.function
    def floor_of_top_k(self, k: Value, low: Value, high: Value) -> tuple[Value, Value]:
        """Also returns whether the candidates include every logit that is kept."""
        is_listed = lang.cast(False, lang.bool_)
        if k <= self._team.config.threads // _THREADS_PER_CANDIDATE:
            is_listed = self._candidates.gather(self._row, lambda x: x >= low)[0]
        return self._refine(is_listed, None, k.to(lang.uint32), low, high), is_listed

    def floor_of_top_p(
        self, weigh: Callable[[Value], Value], rate: Value, p: Value, mass: Value, floor: Value, high: Value
    ) -> Any:
        """`mass` is that of the logits from `floor` up."""
        # The logits that weigh less than this cannot make up 1 - p of the mass, even if the row has no others.
        lightest = 0.9 * (1 - maximum(p, 0)) * mass * _quotient(1, self._row.size.to(lang.float32))
        low = maximum(floor, high + lang.fast_log2(lightest).to(self._dtype) * _quotient(1, rate))
        bins_of, (units, goal) = _linear_bins(self._of_row.size, low, high), _in_fixed_point(weigh, mass, p)
        self._of_row.add(self._row, bins_of, units)
        found = self._of_row.find(goal)
        number = found.bin.to(lang.int32)
        is_listed, least, most = self._candidates.gather(self._row, lambda x: (x >= low) & (bins_of(x)[0] == number))
        # Rounding may leave the sum short of the goal, and then the last bin may be empty.
        return where(least <= most, self._refine(is_listed, units, goal - found.before, least, most), low)

    @lang.function
    def floor_among_listed(self, weigh: Callable[[Value], Value], p: Value, floor: Value, high: Value) -> Any:
        """Works as `floor_of_top_p`, within each block, when the candidates include every logit from `floor` up."""
        team, sums = self._team, lang.line([0, 0], lang.uint32)
        # The list's order varies, so the weights are added in fixed point, as a high and a low part.
        for step in self._candidates.steps():
            x = self._candidates.line(step)
            for y in where(x >= floor, weigh(x) * _PART, 0):
                whole = y.to(lang.uint32)
                sums += lang.line([whole, ((y - whole) * _PART).to(lang.uint32)])
        totals = lang.shared(lang.uint32, (team.config.warps, 2))
        totals.store((team.warp, 0), lang.line([team.in_warp(operator.add, x) for x in sums]), mask=team.lane == 0)
        lang.sync_block()
        parts = totals.load((team.lane, 0), 2, mask=team.lane < team.config.warps)
        high_part, low_part = (team.in_warp(operator.add, x).to(lang.float32) for x in parts)
        mass = (high_part + low_part / _PART) / _PART
        return self._refine(True, *_in_fixed_point(weigh, mass, p), floor, high)

    @lang.function
    def _refine(self, is_listed: Value | bool, weigh: Weigher, goal: Value, low: Value, high: Value) -> Any:
        bounds = key_of_number(low), key_of_number(high)
        if is_listed:
            key = threshold(self._of_list, self._candidates, key_of_number, weigh, goal, *bounds)
        else:
            key = threshold(self._of_row, self._row, key_of_number, weigh, goal, *bounds)
        return number_of(key)

    @lang.function
    def draw(self, weigh: Callable[[Value], Value], floor: Value, point: Value, out: Tensor) -> None:
        """Inverts the cumulative distribution of the kept logits: over the members, and then in one member's span."""
        team = self._team
        (masses,) = team.exchange(self.mass(weigh, floor))
        with team.leaving():
            members = team.members_of(masses)
            masses = [where(i < team.members, x, 0) for x, i in zip(masses, members, strict=True)]
            sums, total = team.sums_before(masses)
            target = where(point > 0, point, 0) * total
            member = team.in_warp(maximum, _last_reached(lang.cast(-1, lang.int32), members, masses, sums, target))
            if member == team.member:
                rest = target - team.in_warp(maximum, _sum_before(team, members, sums))
                out.store((), self._draw_in_span(weigh, floor, maximum(rest, 0)), mask=team.lane == 0)

    @lang.function
    def _draw_in_span(self, weigh: Callable[[Value], Value], floor: Value, target: Value) -> Value:
        team, row, token, so_far = self._team, self._row, lang.cast(-1, lang.int32), lang.cast(0, self.sum_dtype)
        for step in row.steps(unroll=2):
            x = row.line(step)
            weights = list(where(x >= floor, weigh(x), 0).to(self.sum_dtype))
            sums, total = team.sums_before(weights)
            token = _last_reached(
                token, [row.position(step) + i for i in range(x.lanes)], weights, sums, target - so_far
            )
            so_far += total
        return team.in_warp(maximum, token)


def _last_reached(last: Value, numbers: list[Value], weights: list[Value], sums: list[Value], target: Value) -> Value:
    """Returns the last number that has any weight and whose preceding sum is within `target`, or else `last`.

    The first weight has exactly 0 before it, so there is such a number however the sums were rounded.
    """
    for number, weight, before in zip(numbers, weights, sums, strict=True):
        last = where((weight > 0) & (before <= target), number, last)
    return last


def _sum_before(team: Team, members: list[Value], sums: list[Value]) -> Value:
    return pairwise(maximum, [where(i == team.member, x, 0) for i, x in zip(members, sums, strict=True)])


@lang.function
def _write_first_largest(row: SpannedRow, most: Value, out: Tensor) -> None:
    """Writes what `argmax` gives."""
    team, first = row.team, lang.cast(_NOWHERE, lang.int32)
    for step in row.steps():
        x = row.line(step)
        positions = where((x == most) | isnan(x), row.position(step) + lang.line(range(x.lanes)), _NOWHERE)
        first = minimum(first, pairwise(minimum, list(positions)))
    (firsts,) = team.exchange(team.in_warp(minimum, first))
    with team.leaving():
        out.store((), team.in_team(minimum, firsts), mask=(team.member == 0) & (team.lane == 0))
