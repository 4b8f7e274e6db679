"""A bitonic sort of the positions that top-k has chosen. It works in place in the result, and so needs no scratch."""

from typing import Any

from tilewright import lang
from tilewright.kernels.select.keys import key_dtype, key_of
from tilewright.kernels.select.team import Team
from tilewright.lang import Tensor, Value
from tilewright.lang.math import minimum
from tilewright.lang.values import where

_LEAST_TILE, _TILE_PER_THREAD = 512, 4


def _precedes(key: Value, position: Value, other_key: Value, other_position: Value) -> Value:
    """Says whether an element comes before another: the larger does, and of equals the earlier."""
    return (key > other_key) | ((key == other_key) & (position < other_position))


class Sorter:
    """Every comparison of this network puts the winner first, so it sorts any count as if losers filled it up.

    A block does the stages that stay within a *tile* in shared memory, and the cluster does the others in the result.
    """

    def __init__(self, team: Team, x: Tensor, values: Tensor, indices: Tensor) -> None:
        self._team, self._x, self._values, self._indices = team, x, values, indices
        self._tile = max(_LEAST_TILE, _TILE_PER_THREAD * team.config.threads)
        self._count = lang.cast(indices.shape[0], lang.int32)
        self._keys, self._positions = (lang.shared(dtype, (self._tile,)) for dtype in (key_dtype(x.dtype), lang.int32))

    @lang.function
    def sort(self) -> None:
        """Sorts the positions that the team has stored in `indices`, and writes their `values`."""
        run = lang.cast(self._tile // 2, lang.int32)  # A round merges sorted runs of this length in pairs.
        while (run < self._tile) | (run < self._count):
            stride = run
            while stride >= self._tile:
                lang.sync_cluster()
                self._compare_in_result(run, stride)
                stride >>= 1
            lang.sync_cluster()
            tiles = self._team.rank * self._tile, self._count, self._team.config.cluster * self._tile
            for start in lang.loop(*tiles, unroll=1).known_to_fit():
                self._finish_tile(start, where(run < self._tile, 1, run), run)
            run <<= 1

    @lang.function
    def _compare_in_result(self, run: Value, stride: Value) -> None:
        team, values, indices = self._team, self._values, self._indices
        thread, threads = team.rank * team.config.threads + team.thread, team.config.cluster * team.config.threads
        for number in lang.loop(thread, _pair_count(self._count, stride), 4 * threads, unroll=1).known_to_fit():
            pairs = [_pair(number + i * threads, run, stride) for i in range(4)]
            found = [
                [[array.load(i, mask=pair[1] < self._count) for array in (values, indices)] for i in pair]
                for pair in pairs
            ]
            for (i, j), (a, b) in zip(pairs, found, strict=True):
                if _precedes(key_of(b[0]), b[1], key_of(a[0]), a[1]):
                    (values[i], indices[i]), (values[j], indices[j]) = b, a

    @lang.function
    def _finish_tile(self, start: Value, run: Value, last_run: Value) -> None:
        """Does the stages that stay within the tile, of the rounds from `run` to `last_run`."""
        keys, positions, threads = self._keys, self._positions, self._team.config.threads
        count = minimum(self._count - start, self._tile)
        for i in lang.loop(self._team.thread, count, threads, unroll=4).known_to_fit():
            positions[i] = position = self._indices[start + i].to(lang.int32)
            keys[i] = key_of(self._x[position])
        while (run <= last_run) & (run < self._count):
            stride = minimum(run, self._tile // 2)
            while stride > 0:
                lang.sync_block()
                for number in lang.loop(
                    self._team.thread, _pair_count(count, stride), threads, unroll=1
                ).known_to_fit():
                    i, j = _pair(number, run, stride)
                    if j < count:
                        a, b = (keys[i], positions[i]), (keys[j], positions[j])
                        if _precedes(*b, *a):
                            (keys[i], positions[i]), (keys[j], positions[j]) = b, a
                stride >>= 1
            run <<= 1
        lang.sync_block()
        for i in lang.loop(self._team.thread, count, threads, unroll=4).known_to_fit():
            self._indices[start + i], self._values[start + i] = positions[i], self._x[positions[i]]


def _pair_count(count: Value, stride: Value) -> Any:
    """Counts the pairs of a stage whose first member is among `count` places."""
    return ((count & -(2 * stride)) >> 1) + minimum(count & (2 * stride - 1), stride)


def _pair(number: Value, run: Value, stride: Value) -> tuple[Value, Value]:
    """Returns the places that a stage compares. A round's first stage takes the second run backwards."""
    first = number + (number & -stride)
    return first, first ^ where(stride == run, 2 * stride - 1, stride)
