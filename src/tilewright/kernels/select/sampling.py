"""Draws a token from each row of logits, after the temperature, top-k and top-p.

Both filters come down to a *floor*, the least logit that is kept. A histogram of equal steps in the logit narrows the
floor down to a few candidates, among which a radix search finds it exactly.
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
from tilewright.kernels.select.search import BINS, Histogram, Weigher, threshold
from tilewright.kernels.select.team import Team
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.math import clamp, fma, isfinite, isnan, maximum, minimum
from tilewright.lang.math import round as nearest
from tilewright.lang.trace import current
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

_WHOLE = 2.0**31  # In fixed point, the probabilities add up to this.
_FINE = 2.0**40  # A list's weights, of at most 1 each, are added up in 64 bits with this unit.
_TINY = 2.0**-126
_ROUNDER = 2.0**23  # Added to a small float32, this leaves the nearest integer in the low bits.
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
    rate = clamp(math.log2(math.e) / heat, _TINY, dtype.largest)

    # Top-p alone needs the whole row's mass. Each warp takes it about its own maximum, which saves an exchange.
    most = team.in_warp(maximum, own_most)
    mass = lang.cast(0, sampler.sum_dtype)
    if has_p & ~has_k:
        mass = sampler.mass(_weigher(maximum(most, dtype.smallest), rate), lang.cast(dtype.smallest, dtype))
    own = most, team.in_warp(minimum, least), least_of_groups(team, own_most, k), mass
    team.meet()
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


def _weigher(most: Value, rate: Value) -> Callable[[Value], Value]:
    """Returns the function that gives a logit's probability as a multiple of the largest one's."""
    return lambda x: lang.fast_exp2(((x - most) * rate).to(lang.float32))


def _in_fixed_point(weigh: Callable[[Value], Value], mass: Value, p: Value) -> tuple[Weigher, Value]:
    """Returns the weigher of logits whose weights add up to `mass`, and the goal that stands for `p`."""
    scale = _WHOLE / mass

    def rounded(x: Value) -> Any:  # A cast would also test for NaN.
        return lang.ptx("cvt.rni.u32.f32 %0, %1;", x, returns=lang.uint32, host=lambda x: nearest(x).to(lang.uint32))

    return lambda x: lang.line([rounded(y) for y in weigh(x) * scale]), maximum((p * _WHOLE).to(lang.uint32), 1)


def _linear_bins(low: Value, high: Value) -> Callable[[Value], tuple[Value, Value]]:
    """Cuts the logits from `high` down to `low` into equal steps. A larger logit never has a later bin."""
    half = high * 0.5  # Differences of halves cannot overflow.
    scale = minimum((BINS - 1) / (half - low * 0.5), high.dtype.largest)

    def bins_of(x: Value) -> tuple[Value, Value]:
        distance = fma(x, -0.5, half)
        if x.dtype is lang.float32:
            return fma(distance, scale, _ROUNDER).bitcast(lang.int32) & (BINS - 1), x >= low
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
        for step in self._row.steps():
            x = self._row.line(step)
            if pairwise(maximum, list(x)) >= floor:
                total += pairwise(operator.add, list(where(x >= floor, weigh(x), 0)))
        return self._team.in_warp(operator.add, total)

    def floor_of_top_k(self, k: Value, low: Value, high: Value) -> tuple[Value, Value]:
        """Also returns whether the candidates include every logit that is kept."""
        bins_of, goal = _linear_bins(low, high), k.to(lang.uint32)
        self._of_row.add(self._row, bins_of, None)
        last = self._of_row.find(goal).bin.to(lang.int32)
        is_listed, least, _ = self._candidates.gather(self._row, lambda x: (x >= low) & (bins_of(x)[0] <= last))
        return self._refine(is_listed, None, goal, least, high), is_listed

    def floor_of_top_p(
        self, weigh: Callable[[Value], Value], rate: Value, p: Value, mass: Value, floor: Value, high: Value
    ) -> Any:
        """`mass` is that of the logits from `floor` up."""
        # The logits that weigh less than this cannot make up 1 - p of the mass, even if the row has no others.
        lightest = 0.9 * (1 - maximum(p, 0)) * mass / self._row.size.to(lang.float32)
        low = maximum(floor, high + lang.fast_log2(lightest).to(self._dtype) / rate)
        bins_of, (units, goal) = _linear_bins(low, high), _in_fixed_point(weigh, mass, p)
        self._of_row.add(self._row, bins_of, units)
        found = self._of_row.find(goal)
        number = found.bin.to(lang.int32)
        is_listed, least, most = self._candidates.gather(self._row, lambda x: (x >= low) & (bins_of(x)[0] == number))
        # Rounding may leave the sum short of the goal, and then the last bin may be empty.
        return where(least <= most, self._refine(is_listed, units, goal - found.before, least, most), low)

    @lang.function
    def floor_among_listed(self, weigh: Callable[[Value], Value], p: Value, floor: Value, high: Value) -> Any:
        """Works as `floor_of_top_p`, within each block, when the candidates include every logit from `floor` up."""
        team, total = self._team, lang.cast(0, lang.uint64)
        for step in self._candidates.steps():
            x = self._candidates.line(step)
            total += where(x >= floor, weigh(x) * _FINE, 0).to(lang.uint64)
        totals = lang.shared(lang.uint64, (team.config.warps,))
        totals.store(team.warp, team.in_warp(operator.add, total), mask=team.lane == 0)
        lang.sync_block()
        mass = pairwise(operator.add, list(totals.load(0, team.config.warps))).to(lang.float32) / _FINE
        return self._refine(True, *_in_fixed_point(weigh, mass, p), floor, high)

    @lang.function
    def _refine(self, is_listed: Value | bool, weigh: Weigher, goal: Value, low: Value, high: Value) -> Any:
        bounds = key_of_number(low), key_of_number(high)
        if is_listed:
            key = threshold(self._of_list, self._candidates, key_of_number, weigh, goal, *bounds)
        else:
            key = threshold(self._of_row, self._row, key_of_number, weigh, goal, *bounds)
        return number_of(key, self._dtype)

    @lang.function
    def draw(self, weigh: Callable[[Value], Value], floor: Value, point: Value, out: Tensor) -> None:
        """Inverts the cumulative distribution of the kept logits: over the members, and then in one member's span."""
        team, row = self._team, self._row
        (masses,) = team.exchange(self.mass(weigh, floor))
        members = team.members_of(masses)
        masses = [where(i < team.members, x, 0) for x, i in zip(masses, members, strict=True)]
        sums, total = team.sums_before(masses)
        target = where(point > 0, point, 0) * total
        member = _last_reached(lang.cast(-1, lang.int32), members, masses, sums, target)
        if team.in_warp(maximum, member) == team.member:
            target = maximum(target - team.in_warp(maximum, _sum_before(team, members, sums)), 0)
            token, so_far = lang.cast(-1, lang.int32), lang.cast(0, self.sum_dtype)
            for step in row.steps(unroll=4):
                x = row.line(step)
                weights = list(where(x >= floor, weigh(x), 0).to(self.sum_dtype))
                sums, total = team.sums_before(weights)
                positions = [row.position(step) + i for i in range(x.lanes)]
                token = _last_reached(token, positions, weights, [so_far + y for y in sums], target)
                so_far += total
            out.store((), team.in_warp(maximum, token), mask=team.lane == 0)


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
    first = team.in_team(minimum, *team.exchange(team.in_warp(minimum, first)))
    out.store((), first, mask=(team.member == 0) & (team.lane == 0))
