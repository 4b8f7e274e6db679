"""The derivative of `score_mod`: by the score, and by the elements of `score_args` that it reads."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.base.errors import caller
from tilewright.kernels.attention.problem import Problem, Table
from tilewright.lang import ir
from tilewright.lang.derivatives import Loads, Tangent, with_tangents
from tilewright.lang.intervals import calls_in
from tilewright.lang.tensor import Memory
from tilewright.lang.trace import current
from tilewright.lang.tracing import NoDerivative
from tilewright.lang.values import Index, Value, cast


class ScoreSums(NamedTuple):
    """The arrays that the gradients of an additive mask and of `score_args` are added to. Each may be None."""

    mask: lang.Tensor | None = None
    score_args: Sequence[lang.Tensor | None] = ()


class Modified(NamedTuple):
    """A logit, its slope by the scaled score, and its slope by each element that `score_mod` read from a table."""

    logit: Value
    slope: Tangent
    reads: Sequence[tuple[Tangent, lang.Tensor]]

    def gradient(self, of_logit: Value) -> Value:
        """Returns the gradient of the scaled score."""
        return cast(self.slope.times(of_logit).value, of_logit.dtype)


class _Read(NamedTuple):
    """Where the gradient of a table's element goes, and the user's line that read it."""

    sums: Memory
    offset: lang.Variable
    location: ir.Location


@dataclasses.dataclass(frozen=True, eq=False)
class _LearnedTable:
    """An array of `score_args` that needs a gradient. It can only be indexed, so that no read goes unseen."""

    table: Table
    sums: lang.Tensor
    note: Callable[[Value, lang.Tensor], None]

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "ndim", "dtype"):
            raise AttributeError(f"an array that needs a gradient can only be indexed, and has no {name}")
        return getattr(self.table, name)

    def __getitem__(self, index: Any) -> Any:
        found, inside = self.table[index], self.table.inside(index)
        if isinstance(found, lang.Tensor):
            return _LearnedTable(Table.of(found), self.sums[inside], self.note)
        self.note(found, self.sums.at(*inside))
        return found

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self.table)))


def modified(
    problem: Problem,
    score: Value,
    index: Sequence[Index],
    tanh: Callable[[Value], Value],
    sums: Sequence[lang.Tensor | None] = (),
) -> Modified:
    """Differentiates `problem.logit` in its natural form. `sums` has an item for each of `score_args`, or none."""
    trace, loads, declarations = current(), Loads(), ir.Block()
    trace.add(declarations)

    def note(element: Value, place: lang.Tensor) -> None:
        """The variable tells the element's place after any branch that it was read in."""
        with trace.revisiting(declarations):
            offset = lang.Variable(cast(0, trace.index_dtype))
        offset.value = place.offset
        frame, _ = caller()
        loads.notes.append((element, _Read(place.memory, offset, (frame.f_code.co_filename, frame.f_lineno))))

    tables = [
        x if own is None else _LearnedTable(Table.of(x), own, note)
        for x, own in zip(problem.score_args, sums or [None] * len(problem.score_args), strict=True)
    ]
    scaled, start = score * problem.gain, len(trace.block.statements)
    watching = problem._replace(score_args=tuple(tables))
    ((logit, tangents),) = with_tangents(lambda: [watching.natural_logit(scaled, index, tanh)], [scaled], loads)

    used = [(tangents[i], x, place) for i, (x, place) in enumerate(loads.notes, 1) if i in tangents]
    in_loops = {id(call.result) for call, in_loop in calls_in(ir.Block(trace.block.statements[start:])) if in_loop}
    for _, element, read in used:
        if id(element) in in_loops:
            raise NoDerivative("an array that needs a gradient cannot be read in a run-time loop", read.location)
    places = [(tangent, lang.Tensor(x.sums, x.offset.value, (1,), (1,))) for tangent, _, x in used]
    slope = tangents.get(0, Tangent(0.0))
    return Modified(logit, slope.times(1 / problem.softcap) if problem.traits.has_softcap else slope, places)


@lang.function
def add_to_sums(
    problem: Problem, sums: ScoreSums, of_logit: Value, index: Sequence[Index], found: Modified | None
) -> None:
    """Adds the parts that the score at (b, h, i, j) has in the gradients of the mask and of the tables."""
    if of_logit != 0:
        if sums.mask is not None:
            lang.atomic_add(sums.mask, problem.inside(index), of_logit)
        for tangent, place in () if found is None else found.reads:
            lang.atomic_add(place, 0, cast(tangent.times(of_logit).value, place.dtype))
