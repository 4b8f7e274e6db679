"""The kernel. Its warps split each chunk of K, and add up their accumulators in shared memory, in a fixed order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import ceil_div
from tilewright.kernels.gemm.epilogue import UNGATED, Epilogue, Fragments, Gating
from tilewright.kernels.gemm.schedulers import WorkTile
from tilewright.kernels.gemm.thin.inputs import MMA_ROWS, InputNorm, OneRow, SeveralRows, tree_sum
from tilewright.kernels.gemm.thin.weights import (
    QUAD,
    SLAB_ROWS,
    THREADS,
    WARPS,
    Ring,
    Share,
    multiply,
    prefetch_slabs,
    slab_bytes,
)
from tilewright.kernels.tile.mma.base import FragmentLayout
from tilewright.kernels.tile.pipeline import uniform_warp_index
from tilewright.kernels.tile.readers import read_line
from tilewright.kernels.tile.stores import DirectStore
from tilewright.lang.conversions import working
from tilewright.lang.trace import current
from tilewright.lang.values import Index
from tilewright.runtime.kernel import kernel

_SHARED_BYTES = 112 * 1024 - 256  # The next kernel's block must fit beside this one. The rest is for small things.
_ONE_ELEMENT = FragmentLayout(1, 1, 1, 1, lambda *_: (0, 0))


class ThinConfig(NamedTuple):
    """x has at most `rows` rows. A lone row has at most `capacity` elements."""

    rows: int
    capacity: int = 0
    group: int = 4
    chunk: int = 1024
    evict_first: bool = True
    max_stages: int = 99

    @property
    def stages(self) -> int:
        sums = WARPS * self.rows * (self.group * SLAB_ROWS + 1) * lang.float32.itemsize
        return min((_SHARED_BYTES - sums - 2 * self.capacity) // slab_bytes(self.chunk), self.max_stages)


class Form(NamedTuple):
    """All that is compiled in beside the function. With `constant_weights`, no earlier kernel writes a parameter."""

    config: ThinConfig
    gating: Gating
    constant_weights: bool
    counts: tuple[int, ...]  # Each of the `ThinOperands` has this many values.


class ThinOperands(NamedTuple):
    """The run-time arguments beside x.

    Attributes:
        weights: The (N_i, K) matrices, which act as their stack.
        norm: The fields of an `InputNorm`, or nothing.
        pace: How many steps of its own weights a block asks into the L2 cache before the wait; how many steps before
            its end it lets the next kernel start; and how many before its end it asks for the `following`.
        following: The arguments of `prefetch_slabs` for each weight of later kernels, three at a time.
    """

    weights: Sequence[Any]
    outputs: Sequence[Any]
    extras: Sequence[Any]
    norm: Sequence[Any]
    pace: Sequence[Any]
    following: Sequence[Any]


@kernel
def thin_gemm(form: Form, function: Callable[..., Any], x: lang.Tensor, *others: Any) -> None:
    """`others` are the `ThinOperands`, one after another."""
    values, config, warp = iter(others), form.config, uniform_warp_index()
    operands = ThinOperands(*[[next(values) for _ in range(count)] for count in form.counts])
    ahead, launch_lead, prefetch_lead = (lang.cast(each, lang.int32) for each in operands.pace)
    current().resident_blocks = 2
    share = Share(operands.weights, operands.outputs[0].shape[1], form.gating.width, config.group, config.chunk)
    ring = Ring(share, warp, config.stages, config.evict_first)
    results = _Results(form, function, operands, share, warp)

    # Do all that need not wait for the previous kernel. A prefetch cannot see stale data.
    ring.initialize()
    if form.constant_weights:
        ring.fill()
    norm = InputNorm(*operands.norm) if operands.norm else None
    rows = (OneRow if config.rows == 1 else SeveralRows)(x, norm, warp, config.chunk, config.capacity or config.rows)
    results.prefetch()
    ring.cursor.prefetch(ahead)
    lang.wait_for_previous_kernel()
    if share.steps <= launch_lead:
        lang.allow_next_kernel()
    if not form.constant_weights:
        ring.fill()
    results.load_extras(0)
    rows.start()

    steps_left = share.steps
    for first in lang.loop(0, share.slabs, config.group, unroll=1):
        accumulators = lang.registers(lang.float32, (config.group, ceil_div(config.rows, MMA_ROWS), 2), 0)
        for k in lang.loop(0, share.k, config.chunk, unroll=1):
            lines, offsets = rows.lines(k), ring.offsets(k)
            for slab in range(config.group):
                if first + slab < share.slabs:
                    weights = ring.read(offsets)
                    for half, of_x in enumerate(lines):
                        for i, product in enumerate(multiply(of_x, weights)):
                            accumulators[slab, half, i] += product
                    ring.release()
            # The next kernel's loads are to begin as this one's end, so that DRAM stays busy between the two.
            before, steps_left = steps_left, steps_left - min(config.group, share.slabs - first)
            if steps_left <= launch_lead < before:
                lang.allow_next_kernel()
            if operands.following and steps_left <= prefetch_lead and (before > prefetch_lead or before == share.steps):
                for i in range(0, len(operands.following), 3):
                    weight, start, nbytes = operands.following[i : i + 3]
                    prefetch_slabs(weight, start.to(lang.int32), nbytes.to(lang.int32), warp)
        rows.end_group()
        results.write(first, accumulators, rows.scaled)
        if steps_left > 0:
            results.load_extras(first + config.group)
            lang.sync_block()


class _Results:
    """Finishes a group's results. A thread takes single elements, whose extras it loads before the group's MMAs."""

    def __init__(
        self, form: Form, function: Callable[..., Any], operands: ThinOperands, share: Share, warp: Index
    ) -> None:
        self._gating, self._function, self._operands, self._share = form.gating, function, operands, share
        self._warp, self._rows, self._columns = warp, form.config.rows, share.group // share.width * SLAB_ROWS
        self._sums = lang.shared(lang.float32, (WARPS, share.group, self._rows, SLAB_ROWS))
        numbers = [i * THREADS + lang.thread_index() for i in range(ceil_div(self._rows * self._columns, THREADS))]
        self._places = [(x // self._columns, x % self._columns // SLAB_ROWS, x % SLAB_ROWS) for x in numbers]
        self._arrays = {i: x for i, x in enumerate(operands.extras) if isinstance(x, lang.Tensor)}
        self._loaded = [{i: lang.Variable(lang.cast(0, x.dtype)) for i, x in self._arrays.items()} for _ in numbers]

    def _indices(self, first: Index) -> list[tuple[Any, Any]]:
        share = self._share
        return [(row, share.first_column(first + unit * share.width) + column) for row, unit, column in self._places]

    def prefetch(self) -> None:
        """Asks for the first row of the first group's extras, which brings in a bias."""
        row, column = self._indices(0)[0]
        for extra in self._arrays.values():
            extra.prefetch((0, column), mask=(row == 0) & (column < self._share.columns), cache="L2")

    def load_extras(self, first: Index) -> None:
        for index, loaded in zip(self._indices(first), self._loaded, strict=True):
            for i, variable in loaded.items():
                variable.value = read_line(self._arrays[i], index, 1)

    @lang.function
    def write(self, first: Index, accumulators: lang.Tensor, scaled: Callable[[list[Any], Index], list[Any]]) -> None:
        share, outputs, lane = self._share, self._operands.outputs, lang.lane_index()
        for slab in range(share.group):
            for half in range(ceil_div(self._rows, MMA_ROWS)):
                row, pair = half * MMA_ROWS + lane // QUAD, accumulators.load((slab, half, 0), 2)
                self._sums.store((self._warp, slab, row, lane % QUAD * 2), pair, mask=row < self._rows)
        lang.sync_block()
        for (row, unit, column), index, loaded in zip(self._places, self._indices(first), self._loaded, strict=True):
            if row < outputs[0].shape[0] and index[1] < share.columns:
                slabs = [unit * share.width + half for half in range(share.width)]
                parts = [tree_sum([self._sums[warp, slab, row, column] for warp in range(WARPS)]) for slab in slabs]
                self._finish(index, self._gating.joined(scaled(parts, row)), loaded)

    def _finish(self, index: tuple[Any, Any], accumulator: Any, loaded: dict[int, lang.Variable]) -> None:
        outputs, extras = self._operands.outputs, list(self._operands.extras)
        for i, variable in loaded.items():
            extras[i] = variable.value.to(working(self._arrays[i].dtype))
        epilogue = Epilogue(self._function, extras, outputs, DirectStore(), UNGATED, 1)
        results = epilogue.results(WorkTile((), *index), Fragments(_ONE_ELEMENT, lambda *_: [accumulator]))
        for out, (value,) in zip(outputs, results.lines(0, 0), strict=True):
            out[index] = value
