"""The threads that share a row, and how they combine values. On the host the team is one thread, which is its warp."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import divide
from tilewright.kernels.reduce.reducers import Operator, Values, pairwise, warp_reduce
from tilewright.kernels.select.configs import SelectConfig
from tilewright.lang import Value
from tilewright.lang.math import maximum, minimum
from tilewright.lang.threads import announce_block, await_blocks
from tilewright.lang.values import where

# With its lower 31 bits flipped where it is negative, a float32 orders as an int32 does. The flip undoes itself.
_FLIP = "shr.s32 sign, bits, 31; and.b32 sign, sign, 0x7fffffff; xor.b32 bits, bits, sign;"
_ON_FLOATS = (
    f"{{.reg .b32 bits, sign; mov.b32 bits, %1; {_FLIP} redux.sync.OP.s32 bits, bits, -1; {_FLIP} mov.b32 %0, bits;}}"
)
_ON_INTEGERS = {lang.int32: "redux.sync.OP.s32 %0, %1, -1;", lang.uint32: "redux.sync.OP.u32 %0, %1, -1;"}
# One instruction does these for a whole warp.
_REDUX: dict[tuple[Any, DType], str] = {
    (combine, dtype): text.replace("OP", name)
    for combine, name in ((operator.add, "add"), (minimum, "min"), (maximum, "max"))
    for dtype, text in (_ON_INTEGERS | ({} if name == "add" else {lang.float32: _ON_FLOATS})).items()
}


# This barrier releases only the block's own shared memory, which spares it a fence for the whole device.
_SYNC_SHARED = "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;"


class Team:
    """A *member* is a warp, numbered across the cluster. Blocks read each other's shared memory, and never write it."""

    def __init__(self, config: SelectConfig) -> None:
        self.config, self.thread = config, lang.thread_index()
        warp, self.lane = divide(self.thread, config.warp_size)
        self.warp = self.from_lane(warp, 0)  # The compiler then knows that a branch on it does not diverge.
        self.rank: Any = lang.cluster_rank() if config.cluster > 1 else 0
        self.member, self.members = self.rank * config.warps + self.warp, config.cluster * config.warps
        self._readers = min(self.members, config.warp_size)  # This many lanes share the values of an exchange.
        self.lanes_per_block = self._readers // config.cluster

    def sync(self) -> None:
        """Waits for the whole team, whose blocks then see what each has written to its shared memory."""
        if self.config.cluster > 1:
            lang.ptx(_SYNC_SHARED, host=lang.sync_cluster)
        else:
            lang.sync_block()

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """Encloses what follows the last `exchange`. A block must not end while another may read its memory."""
        if self.config.cluster > 1:
            announce_block()
        yield
        if self.config.cluster > 1:
            await_blocks()

    def in_warp(self, combine: Operator, x: Value) -> Value:
        """Combines the values of a warp's threads. Of NaNs, only the one that `maximum` gives may take part."""
        by_shuffles = functools.partial(warp_reduce, combine, threads=self.config.warp_size)
        if self.config.warp_size == 1 or (text := _REDUX.get((combine, x.dtype))) is None:
            return self.from_lane(by_shuffles(x), 0)
        combined: Value = lang.ptx(text, x, returns=x.dtype, host=by_shuffles)
        return combined

    def any_in_warp(self, test: Value) -> Value:
        return lang.ballot(test) != 0 if self.config.warp_size > 1 else test

    def from_lane(self, x: Value, lane: Any) -> Value:
        return lang.shuffle(x, lane) if self.config.warp_size > 1 else x

    def sums_before(self, values: Values) -> tuple[list[Value], Value]:
        """Each lane has a run of `values`. Returns the sum of all that precede each in the warp, and the total."""
        upto = own = pairwise(operator.add, values)
        sums = [lang.cast(0, own.dtype)]
        if self.config.warp_size > 1:
            for power in range(self.config.warp_size.bit_length() - 1):
                upto += where(self.lane >= 1 << power, lang.shuffle(upto, self.lane - (1 << power)), 0)
            sums = [where(self.lane > 0, lang.shuffle(upto, self.lane - 1), 0)]
        for x in values[:-1]:
            sums.append(sums[-1] + x)
        return sums, self.from_lane(upto, self.config.warp_size - 1)

    @lang.function
    def exchange(self, *values: Value) -> list[list[Value]]:
        """Gives every warp each member's `values`, and includes a `sync`. It may not be called in a loop.

        Of each value, a lane gets those of a run of members. The runs repeat if there are fewer members than lanes.
        """
        config, run = self.config, self.members // self._readers
        tables = [lang.shared(x.dtype, (self.members,)) for x in values]
        for table, x in zip(tables, values, strict=True):
            table.store(self.member, x, mask=self.lane == 0)
        self.sync()
        if config.cluster > 1:
            owner = self.thread // config.warps
            if (self.thread < self.members) & (owner != self.rank):
                for table, x in zip(tables, [x.in_block(owner)[self.thread] for x in tables], strict=True):
                    table[self.thread] = x
            lang.sync_block()
        return [list(table.load(self.lane % self._readers * run, run)) for table in tables]

    def members_of(self, exchanged: Sequence[Value]) -> list[Value]:
        """Numbers the members whose values this lane has. Where the runs repeat, the numbers go on past the last."""
        return [self.lane * len(exchanged) + i for i in range(len(exchanged))]

    def in_team(self, combine: Operator, exchanged: Values) -> Value:
        """Combines the values of all members."""
        own = pairwise(combine, exchanged)
        return self.in_warp(combine, where(self.lane < self._readers, own, 0) if combine is operator.add else own)

    def in_each_block(self, combine: Operator, exchanged: Values) -> Value:
        """Combines the values of each block's members. Each block's result is in `lanes_per_block` lanes."""
        return warp_reduce(combine, pairwise(combine, exchanged), self.lanes_per_block)

    def before_member(self, exchanged: Values) -> Value:
        """Adds up the values of the members before this one."""
        pairs = zip(exchanged, self.members_of(exchanged), strict=True)
        return self.in_warp(operator.add, pairwise(operator.add, [where(i < self.member, x, 0) for x, i in pairs]))
