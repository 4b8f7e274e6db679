"""A row as a program sees it: something to reduce once, and then to write."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.reduce import exchange
from tilewright.kernels.reduce.layouts import Layout, Line, as_line, each_lane
from tilewright.kernels.reduce.reducers import Reducer, State, pairwise
from tilewright.lang import math
from tilewright.lang.conversions import working

POSITION: Any = object()  # among operands, stands for each element's number in its row

# A split row takes two launches. The first leaves each block's state in the workspace, and the second goes on from it.
WHOLLY, LEAVING, COLLECTING = range(3)

_PARTS_AT_ONCE = 4
_WIDENED_AT_ONCE = 4  # lines; more than that are taken one by one


class Row:
    """The functions that it takes get an element of each operand, in its working dtype, and None for None.

    Elements and the row's own values may be lines, so a program must not branch on them. `size` is the row's length.
    `coarse` says that all elements have 16 bits or fewer, and `exp` is as accurate as that needs.
    """

    def __init__(self, layout: Layout, phase: int, shelf: Any, coarse: bool) -> None:
        self._layout, self._design, self._phase, self._shelf = layout, layout.design, phase, shelf
        self.size, self.coarse, self.exp = layout.size, coarse, math.coarse_exp if coarse else math.exp
        self._alone = layout.design.threads == 1
        self._held: dict[tuple[int, int], Any] = {}
        self._lines: list[Line] = []
        if not layout.design.loops:
            self._lines = layout.lines(0)
            if layout.edges is not None:
                self._lines.append(layout.edge(layout.seat + self._rank() * layout.design.width))

    def value(self, tensor: lang.Tensor, position: Any = None) -> Any:
        """The row's value of an operand, or its element at `position`, which is 0 outside the row."""
        return widened(self._layout.at(tensor, position))

    def put(self, tensor: lang.Tensor | None, value: Any) -> None:
        """Writes the row's value of an output, if that is wanted."""
        if tensor is not None and self._phase != LEAVING:
            self._layout.put(tensor, value, self._layout.seat + self._layout.part + self._rank() == 0)

    def reduce(self, reducer: Reducer, term: Callable[..., Any], *operands: Any) -> State:
        """The state of all the row's terms."""
        if not self._design.loops:
            states = self._of_held(reducer, term, operands)
        elif self._phase == COLLECTING:
            states = [self._collected(reducer, self._empty(reducer, term, operands))]
        else:
            states = [self._walked(reducer, term, operands)]
        state = exchange.among_threads(self._layout, reducer, states)
        if self._phase == LEAVING:
            exchange.leave(self._layout, self._shelf, state)
        return state

    @lang.function
    def write(self, outputs: Any, function: Callable[..., Any], *operands: Any) -> None:
        """Writes each element of an output, or of a tuple of them."""
        layout = self._layout
        if not self._design.loops:
            self._held = {key: self._renewed(x) for key, x in self._held.items()}
            self._write(outputs, function, operands, self._lines)
        elif self._phase != LEAVING:
            for step in layout.steps():
                self._write(outputs, function, operands, layout.lines(step))
            if layout.edges is not None:
                for number in self._edges():
                    self._write(outputs, function, operands, [layout.edge(number)])

    def _of_held(self, reducer: Reducer, term: Callable[..., Any], operands: Sequence[Any]) -> list[State]:
        self._elements(operands, self._lines)  # which starts every load
        states: list[State] = []
        count = len(self._lines) if self._design.depth <= _WIDENED_AT_ONCE else 1
        for first in range(0, len(self._lines), count):
            earlier = [reducer.merged(states, pairwise)] if states else []
            states = earlier + self._states(reducer, term, operands, self._lines[first : first + count])
        return states

    @lang.function
    def _walked(self, reducer: Reducer, term: Callable[..., Any], operands: Sequence[Any]) -> State:
        layout, state = self._layout, self._empty(reducer, term, operands, self._alone)
        for step in layout.steps():
            state = reducer.merged([state, *self._states(reducer, term, operands, layout.lines(step))], pairwise)
        if self._alone:
            state = reducer.merged(self._apart(state, self._design.lanes), pairwise)
        if layout.edges is not None:
            for number in self._edges():
                state = reducer.merged([state, *self._states(reducer, term, operands, [layout.edge(number)])], pairwise)
        return state

    @lang.function
    def _collected(self, reducer: Reducer, empty: State) -> State:
        layout, width, state = self._layout, self._design.width, empty
        for part in lang.loop(layout.seat, self._shelf.shape[1], _PARTS_AT_ONCE * width, unroll=1).known_to_fit():
            found = [exchange.collect(layout, self._shelf, part + i * width, empty) for i in range(_PARTS_AT_ONCE)]
            state = reducer.merged([state, *found], pairwise)
        return state

    def _empty(self, reducer: Reducer, term: Callable[..., Any], operands: Sequence[Any], wide: bool = False) -> State:
        """The state of no terms. If it is `wide`, it has a lane for each of a line's."""
        line = self._layout.lines(0)[0]
        line = line._replace(valid=as_line(lang.cast(False, lang.bool_), line.valid.lanes))
        state = self._states(reducer, term, operands, [line])[0]
        return reducer.merged([state if wide else self._apart(state, 1)[0]], pairwise)

    def _states(self, reducer: Reducer, term: Callable[..., Any], operands: Any, lines: Sequence[Line]) -> list[State]:
        """A lone thread is the host's, which keeps a state in each lane, and can afford to add in float64."""
        states: list[State] = []
        for line, elements in zip(lines, self._elements(operands, lines), strict=True):
            x = term(*elements)
            if self._alone and reducer.adds:
                x = tuple(map(_doubled, x)) if isinstance(x, tuple) else _doubled(x)
            state = reducer.single(x, line.position, line.valid)
            states += [state] if self._alone else self._apart(state, line.lanes)
        return states

    def _apart(self, state: State, lanes: int) -> list[State]:
        """The states in the lanes of a line that lies along the row."""
        return [state] if self._design.across else list(zip(*(each_lane(x, lanes) for x in state), strict=False))

    def _write(self, outputs: Any, function: Callable[..., Any], operands: Any, lines: Sequence[Line]) -> None:
        for line, elements in zip(lines, self._elements(operands, lines), strict=True):
            results = function(*elements)
            for out, x in zip(outputs, results, strict=True) if isinstance(outputs, tuple) else [(outputs, results)]:
                if out is not None:
                    self._layout.store(out, line, x)

    def _elements(self, operands: Sequence[Any], lines: Sequence[Line]) -> list[list[Any]]:
        """Every load is under way before the first is needed."""
        loaded = [[self._load(x, line) for x in operands] for line in lines]
        return [[None if x is None else widened(x) for x in line] for line in loaded]

    def _load(self, operand: Any, line: Line) -> Any:
        if operand is None or operand is POSITION:
            return operand and line.position
        if self._design.loops:
            return self._layout.load(operand, line)
        if (key := (id(operand), id(line))) not in self._held:
            self._held[key] = self._layout.load(operand, line)
        return self._held[key]

    def _renewed(self, x: Any) -> Any:
        """The same line, as far as the compiler cannot tell. Or it keeps the widened one, in twice the registers."""
        if x.lanes == 1 or working(x.dtype) is x.dtype:
            return x
        zero = (self.size >> (self.size.dtype.bits - 1)).to(lang.uint32)
        return (x.bitcast(lang.uint32) ^ zero).bitcast(x.dtype)

    def _edges(self) -> Any:
        layout, width = self._layout, self._design.width
        first, blocks = (layout.part + self._rank()) * width + layout.seat, layout.parts * self._design.cluster
        return lang.loop(first, layout.edges, blocks * width, unroll=1).known_to_fit()

    def _rank(self) -> Any:
        return lang.cluster_rank() if self._design.cluster > 1 else 0


def widened(x: Any) -> Any:
    """`x` in the dtype that programs work on it in."""
    if x.dtype is lang.bfloat16 and x.lanes > 1 and lang.block_size() > 1:  # a GPU needs one instruction for each
        pairs = x.bitcast(lang.uint32)
        halves = (y.bitcast(lang.float32) for y in (pairs * 0x10000, pairs & 0xFFFF0000))
        return lang.line([y for pair in zip(*halves, strict=True) for y in pair])
    return x.to(lang.uint8 if x.dtype is lang.bool_ else working(x.dtype))


def as_index(x: Any) -> Any:
    """An integer as int64. A vast uint64 saturates, or it could wrap to a negative `ignore_index`."""
    return (math.minimum(x, lang.cast(lang.int64.largest, x.dtype)) if x.dtype is lang.uint64 else x).to(lang.int64)


def _doubled(x: Any) -> Any:
    return x.to(lang.float64) if x.dtype.is_float else x
