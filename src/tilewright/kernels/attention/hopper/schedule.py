"""The tile scheduler of attention's persistent kernels. It orders the work on the device, longest first.

Work is cut into sections of some slots and some heads, whose operands fit in the L2 cache together. Within a section
the longest tiles go first, each to the block that is free soonest.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.catalog import Launch
from tilewright.catalog.providers.language import Step
from tilewright.kernels.attention.arguments import BaseArguments, constant
from tilewright.kernels.attention.hopper.softmax import across_quad
from tilewright.kernels.attention.kernel import Scratch
from tilewright.kernels.attention.problem import Problem
from tilewright.kernels.attention.tiling import CLASSIFY_THREADS, EMPTY, Tiling, classify
from tilewright.kernels.common import ABSENT, ceil_div, divide, divisor, fast_divide, pdl_sync
from tilewright.lang.math import minimum
from tilewright.lang.parameters import VECTOR_BYTES, Fixed
from tilewright.lang.values import Index, Value, where
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specs import Scalar

MAX_WORK = 1 << 30  # A launch has at most this many work tiles.
_SECTION_SLOTS = 256  # One block sorts a section.
_SECTION_BYTES, _SECTION_WAVES = 16 << 20, 3
_PARTS = 4
_SORT_THREADS = _SECTION_SLOTS * _PARTS


class Schedule(NamedTuple):
    """The arguments of a persistent kernel that give it its work tiles, each of which is a slot and a head.

    Unless it `is_sorted`, blocks take the slots in turn, and neither `counter` nor `order` is used. The divisors are
    for the work tiles of a section with all its heads and with `section_heads`, for those, and for a batch's slots.
    """

    slots: Value
    heads: Value
    section_slots: Value
    section_heads: Value
    by_section: Value
    by_head_section: Value
    by_heads: Value
    by_batch: Value
    is_sorted: Value
    counter: lang.Tensor
    order: lang.Tensor
    classes: lang.Tensor | None

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> tuple[Self, Problem]:
        """Returns the schedule and the problem for a kernel's last arguments."""
        return cls._make(arguments[: len(cls._fields)]), Problem.of(arguments[len(cls._fields) :])

    @lang.function
    def following(self, index: Value) -> Value:
        """Returns a warp's next index, if its first was that of its block."""
        if self.is_sorted:
            if lang.lane_index() == 0:
                index = lang.atomic_add(self.counter, 0, 1)
            index = lang.shuffle(index, 0)
        return index + lang.grid_size().to(lang.int32)

    def has(self, index: Value) -> Value:
        return index < self.slots * self.heads

    @lang.function
    def work(self, index: Value) -> tuple[Value, Value]:
        """Returns the slot and the head for an index."""
        section, index = fast_divide(index, self.by_section)
        first = section * self.section_slots
        if first + self.section_slots <= self.slots:
            head_section, index = fast_divide(index, self.by_head_section)
        else:
            head_section, index = divide(index, (self.slots - first) * self.section_heads)
        rank, head = fast_divide(index, self.by_heads)
        slot = first + rank
        if self.is_sorted:
            slot = self.order[slot]
        return slot, head_section * self.section_heads + head


class Scheduler(NamedTuple):
    """The host's side of a schedule. Its scratch arrays have names that start with `prefix`."""

    tiling: Tiling
    prefix: str = ""

    def steps(self, args: BaseArguments) -> list[Step]:
        """Returns the functions of `launches`."""
        sorting: Step = sort_tiles, _SORT_THREADS, 1
        return [(classify, CLASSIFY_THREADS, 1), sorting] if args.has_mask else [sorting]

    def scratch(self, args: BaseArguments) -> Scratch:
        arrays: dict[str, Any] = {"counter": ((1,), dtypes.int32), "order": ((self.tiling.slots(args),), dtypes.int32)}
        if args.has_mask:
            arrays["classes"] = self.tiling.classes_form(args)
        return {self.prefix + name: form for name, form in arrays.items()}

    def launches(
        self, args: BaseArguments, scratch: Mapping[str, View], heads: int, row_bytes: int, is_sorted: bool
    ) -> tuple[list[Launch], list[Any]]:
        """Returns the launches that make the schedule, and the last arguments of the kernel that follows it.

        `heads` counts the work tiles of a slot. They stream `row_bytes` for each inner row and each head of K.
        """
        slots, problem = self.tiling.slots(args), args.problem()
        section_slots, section_heads = self._section(args, slots, heads, row_bytes, is_sorted)
        numbers = map(constant, (slots, heads, section_slots, section_heads))
        arrays = [scratch.get(self.prefix + name, ABSENT) for name in Schedule._fields[-3:]]
        divisors = section_slots * heads, section_slots * section_heads, section_heads, slots // args.batch
        arguments = [*numbers, *map(divisor, divisors), Scalar(is_sorted, -1), *arrays, *problem]
        sorting = Launch(
            Fixed(self.tiling, self.tiling), *arguments, grid=ceil_div(slots, section_slots) if is_sorted else 0
        )
        if not args.has_mask:
            return [sorting], arguments
        return [self.tiling.classify_launch(args, arrays[-1], problem), sorting], arguments

    def _section(self, args: BaseArguments, slots: int, heads: int, row_bytes: int, is_sorted: bool) -> tuple[int, int]:
        """Returns the slots and the heads of a section. It has whole sequences, and whole groups of heads."""
        group, per_batch = heads // args.kv_heads, slots // args.batch
        if not is_sorted:
            return per_batch, group
        rows = args.queries if self.tiling.of_keys else args.keys
        fitting = _SECTION_BYTES / (max(rows, 1) * row_bytes)  # This many heads of one batch fit.
        fitting = max(fitting, _SECTION_WAVES * args.machine.units / (per_batch * group))  # Fewer would not even out.
        if fitting < 1 and "cu_seqlens_q" in args.operands:
            return _even_part(slots, min(int(per_batch * fitting), _SECTION_SLOTS)), group
        kv_heads = max(x for x in range(1, args.kv_heads + 1) if x == 1 or (x <= fitting and args.kv_heads % x == 0))
        batches = _even_part(args.batch, min(int(fitting / args.kv_heads), _SECTION_SLOTS // per_batch))
        return _even_part(per_batch * batches, _SECTION_SLOTS), kv_heads * group


def _even_part(total: int, most: int) -> int:
    """Returns the size of the fewest, nearly equal parts that have at most `most` each."""
    return int(ceil_div(total, ceil_div(total, max(most, 1))))


@kernel
def sort_tiles(tiling: Tiling, *arguments: Any) -> None:
    """Each block sorts the slots of one section by their number of steps. The first also clears the counter."""
    (schedule, problem), (i, part) = Schedule.of(arguments), divide(lang.thread_index(), _PARTS)
    first, lengths = lang.block_index().to(lang.int32) * schedule.section_slots, lang.shared(lang.int32, _SECTION_SLOTS)
    count = minimum(schedule.section_slots, schedule.slots - first)
    if schedule.classes is not None:  # `classify` has waited for the kernels before it, so the next one may start now.
        lang.allow_next_kernel()
    pdl_sync(True)
    if first + lang.thread_index() == 0:
        schedule.counter[0] = 0

    # The threads of a slot share its classes, and then the slots that it is compared with.
    tile, rank = tiling.tile(problem, first + minimum(i, count - 1), schedule.by_batch), 0
    length: Index = 0
    if schedule.classes is None:
        steps = tiling.steps(problem, tile)
        length = steps.end - steps.start
    else:
        classes = tiling.classes_of(problem, schedule.classes, tile, 0)[tile.rank]
        for vector in lang.loop(part, classes.shape[0] // VECTOR_BYTES, _PARTS, unroll=2).known_to_fit():
            length += sum(kind != EMPTY for kind in classes.load(vector * VECTOR_BYTES, VECTOR_BYTES))
        length = across_quad(length)
    if part == 0:
        lengths[i] = length
    lang.sync_block()
    for other in lang.loop(part, where(i < count, count, 0), _PARTS, unroll=8).known_to_fit():
        rank += where(lengths[other] + where(other < i, 1, 0) > length, 1, 0)
    rank = across_quad(rank)
    if part == 0 and i < count:
        schedule.order[first + rank] = first + i
