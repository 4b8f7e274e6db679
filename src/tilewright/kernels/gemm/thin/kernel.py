"""The kernel. Its warps split each chunk of K, and add up their accumulators in shared memory, in a fixed order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.gemm.epilogue import UNGATED, Epilogue, Fragments, Gating
from tilewright.kernels.gemm.schedulers import WorkTile
from tilewright.kernels.gemm.thin.inputs import InputNorm, OneRow, SeveralRows, tree_sum
from tilewright.kernels.gemm.thin.ring import (
    CHUNK,
    CONSUMERS,
    SLAB_ROWS,
    STEP_BYTES,
    WARPS,
    Pace,
    Producer,
    Ring,
    Share,
    sync_consumers,
)
from tilewright.kernels.tile.mma.base import FragmentLayout
from tilewright.kernels.tile.pipeline import uniform_warp_index
from tilewright.kernels.tile.readers import read_line
from tilewright.kernels.tile.stores import DirectStore
from tilewright.lang.conversions import working
from tilewright.lang.trace import current
from tilewright.lang.values import Index
from tilewright.runtime.kernel import kernel

_SHARED_BYTES = 113 * 1024 - 128  # The next kernel's block must fit beside this one. The rest is for small things.
_ONE_ELEMENT = FragmentLayout(1, 1, 1, 1, lambda *_: (0, 0))
_MOST_SUMS = 512  # The warps exchange their sums of at most this many accumulators at once.


class ThinConfig(NamedTuple):
    """x has at most `rows` rows. A lone row has at most `capacity` elements."""

    rows: int
    capacity: int = 0
    group: int = 4

    @property
    def exchanged(self) -> int:
        """The warps add up so many slabs at once."""
        return min(self.group, _MOST_SUMS // (self.rows * SLAB_ROWS))

    @property
    def stages(self) -> int:
        sums = WARPS * self.rows * (self.exchanged * SLAB_ROWS + 1) * lang.float32.itemsize
        return (_SHARED_BYTES - sums - 2 * self.capacity) // STEP_BYTES


class Form(NamedTuple):
    """All that is compiled in beside the function. With `constant_weights`, no earlier kernel writes a parameter."""

    config: ThinConfig
    gating: Gating
    constant_weights: bool
    counts: tuple[int, ...]  # Each of the `ThinOperands` has this many values.


class ThinOperands(NamedTuple):
    """The run-time arguments beside x.

    Attributes:
        x_map: The tensor map of x, unless it is a lone row.
        weights: Those of the (N_i, K) matrices, which act as their stack.
        norm: The fields of an `InputNorm`, or nothing.
        pace: The fields of a `Pace`.
        following: A later kernel's weight, the bytes of a block's part, and how many of them to prefetch; or nothing.
    """

    x_map: Sequence[Any]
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
    pace, x_slabs = Pace(*[lang.cast(each, lang.int32) for each in operands.pace]), config.rows // SLAB_ROWS
    share = Share(operands.outputs[0].shape[1], x.shape[1], form.gating.width, config.group, x_slabs)
    ring = Ring(x.dtype, config.stages, warp)
    current().resident_blocks = 2
    if lang.thread_index() == 0:
        ring.pipeline.initialize()
    lang.sync_block()
    if warp == WARPS:
        if lang.elect_one():
            Producer(ring, share, operands.x_map, operands.weights, pace, form.constant_weights).run(operands.following)
        return

    norm = InputNorm(*operands.norm) if operands.norm else None
    rows = (SeveralRows if x_slabs else OneRow)(x, norm, warp, config.capacity or config.rows)
    results = _Results(form, function, operands, share, warp)
    results.prefetch()
    lang.wait_for_previous_kernel()
    if share.steps <= pace.launch_lead:
        lang.allow_next_kernel()
    results.load_extras(0)
    rows.start()

    steps_left = share.steps
    for first in lang.loop(0, share.slabs, config.group, unroll=1):
        accumulators = lang.registers(lang.float32, (config.group, 4), 0)
        for k in lang.loop(0, share.k, CHUNK, unroll=1):
            fragments = rows.fragments(ring, k, first == 0)
            steps_left -= x_slabs
            for slab in range(config.group):
                if slab == 0 or first + slab < share.slabs:
                    buffer = ring.take()
                    rows.multiply(accumulators[slab], fragments, ring.fragments(buffer, 4))
                    ring.release(buffer)
                    # The next kernel's loads are to begin as this one's end, so that DRAM stays busy between the two.
                    steps_left -= 1
                    if steps_left <= pace.launch_lead:
                        lang.allow_next_kernel()
        for slab in range(0, config.group, config.exchanged):
            if slab == 0 or first + slab < share.slabs:
                results.write(first + slab, accumulators[slab : slab + config.exchanged], rows)
                if first + slab + config.exchanged < share.slabs:
                    results.load_extras(first + slab + config.exchanged)
                    sync_consumers()


class _Results:
    """Finishes a group's results. A thread takes single elements, whose extras it loads before the group's MMAs."""

    def __init__(
        self, form: Form, function: Callable[..., Any], operands: ThinOperands, share: Share, warp: Index
    ) -> None:
        self._gating, self._function, self._operands, self._share = form.gating, function, operands, share
        self._warp, self._rows, self._columns = warp, form.config.rows, form.config.exchanged // share.width * SLAB_ROWS
        self._sums = lang.shared(lang.float32, (WARPS, form.config.exchanged, self._rows, SLAB_ROWS))
        numbers = [i + lang.thread_index() for i in range(0, self._rows * self._columns, CONSUMERS)]
        self._places = [(x // self._columns, x % self._columns // SLAB_ROWS, x % SLAB_ROWS) for x in numbers]
        self._arrays = {i: x for i, x in enumerate(operands.extras) if isinstance(x, lang.Tensor)}
        self._loaded = [{i: lang.Variable(lang.cast(0, x.dtype)) for i, x in self._arrays.items()} for _ in numbers]

    def _indices(self, first: Index) -> list[tuple[Any, Any]]:
        share = self._share
        return [(row, share.first_column(first + unit * share.width) + column) for row, unit, column in self._places]

    def prefetch(self) -> None:
        """Asks for the first row of the first extras and results. It brings in a bias, and warms the TLB."""
        row, column = self._indices(0)[0]
        for array in (*self._arrays.values(), *self._operands.outputs):
            array.prefetch((0, column), mask=(row == 0) & (column < self._share.columns), cache="L2")

    def load_extras(self, first: Index) -> None:
        for index, loaded in zip(self._indices(first), self._loaded, strict=True):
            for i, variable in loaded.items():
                variable.value = read_line(self._arrays[i], index, 1)

    @lang.function
    def write(self, first: Index, accumulators: lang.Tensor, rows: OneRow | SeveralRows) -> None:
        share, outputs = self._share, self._operands.outputs
        for slab, accumulator in enumerate(accumulators):
            rows.store(self._sums[self._warp, slab], accumulator)
        sync_consumers()
        for (row, unit, column), index, loaded in zip(self._places, self._indices(first), self._loaded, strict=True):
            if row < outputs[0].shape[0] and index[1] < share.columns and first + unit * share.width < share.slabs:
                slabs = [unit * share.width + half for half in range(share.width)]
                parts = [tree_sum([self._sums[warp, slab, row, column] for warp in range(WARPS)]) for slab in slabs]
                self._finish(index, self._gating.joined(rows.scaled(parts, row)), loaded)

    def _finish(self, index: tuple[Any, Any], accumulator: Any, loaded: dict[int, lang.Variable]) -> None:
        outputs, extras = self._operands.outputs, list(self._operands.extras)
        for i, variable in loaded.items():
            extras[i] = variable.value.to(working(self._arrays[i].dtype))
        epilogue = Epilogue(self._function, extras, outputs, DirectStore(), UNGATED, 1)
        results = epilogue.results(WorkTile((), *index), Fragments(_ONE_ELEMENT, lambda *_: [accumulator]))
        for out, (value,) in zip(outputs, results.lines(0, 0), strict=True):
            out[index] = value
