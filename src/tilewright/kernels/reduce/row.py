"""A program sees a row as something to reduce once, and then to write."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tilewright import lang
from tilewright.kernels.reduce.layouts import Line, ThreadLayout, each_lane, splat
from tilewright.kernels.reduce.reducers import Reducer, State, block_reduce
from tilewright.lang import Tensor, Value, math
from tilewright.lang.conversions import working
from tilewright.lang.values import Index, where

POSITION: Any = object()  # Among operands, this stands for each element's number in its row.

# A split row takes two launches. The first stores each block's partial state, and the second goes on from those.
ONLY_LAUNCH, PARTIAL_LAUNCH, FINAL_LAUNCH = range(3)

Operands: TypeAlias = Sequence[Tensor | None]
Outputs: TypeAlias = Tensor | tuple[Tensor | None, ...] | None
Elementwise: TypeAlias = Callable[..., Any]  # It takes an element of each operand, and gives a value or a tuple.

_PARTIALS_AT_ONCE = 4
_UPCAST_AT_ONCE = 4  # A thread that holds more lines than this upcasts them one by one.


class Row:
    """The functions that a row takes get an element of each operand, in its working dtype, and None for None.

    Elements and the row's own values may be lines, so a program must not branch on them. `size` is the row's length.
    `low_precision` says that all elements have 16 bits or fewer, and `exp` is as accurate as that needs.
    """

    def __init__(self, layout: ThreadLayout, launch: int, partials: Tensor | None, low_precision: bool) -> None:
        self.layout, self.config, self._launch, self._partials = layout, layout.config, launch, partials
        self.size, self.low_precision = layout.size, low_precision
        self.exp = math.coarse_exp if low_precision else math.exp
        self.on_host = layout.config.threads == 1
        self._held: dict[tuple[int, int], Value] = {}
        self.held_lines = [] if layout.config.loops else layout.held_lines()

    def fresh(self) -> "Row":
        """Gives the same row with nothing loaded. Under a run-time branch, a program may use only one made there."""
        return Row(self.layout, self._launch, self._partials, self.low_precision)

    def read_scalar(self, tensor: Tensor, position: Value | None = None) -> Value:
        """Reads the row's one value of an operand, or its element at `position`, which is 0 outside the row."""
        return upcast(self.layout.load_scalars(tensor, position))

    def write_scalar(self, tensor: Tensor | None, value: Value) -> None:
        """Writes the row's one value of an output, if that is wanted."""
        layout = self.layout
        if tensor is not None and self._launch != PARTIAL_LAUNCH:
            layout.store_scalars(tensor, value, layout.thread_in_row + layout.split + layout.cluster_rank() == 0)

    def reduce(self, reducer: Reducer, term: Elementwise, *operands: Tensor | None) -> State:
        """Gives the state of all the row's terms."""
        if not self.config.loops:
            states = self._reduce_held(reducer, term, operands)
        elif self._launch == FINAL_LAUNCH:
            states = [self._reduce_partials(reducer, self._identity(reducer, term, operands))]
        else:
            states = [self._reduce_looped(reducer, term, operands)]
        state = block_reduce(self.layout, reducer, states)
        if self._launch == PARTIAL_LAUNCH:
            self._store_partial(state)
        return state

    @lang.function
    def write(self, outputs: Outputs, function: Elementwise, *operands: Tensor | None) -> None:
        """Writes each element of an output, or of a tuple of them."""
        layout = self.layout
        if not self.config.loops:
            self._held = {key: self._opaque_copy(x) for key, x in self._held.items()}
            self.write_lines(outputs, function, operands, self.held_lines)
        elif self._launch != PARTIAL_LAUNCH:
            for step in layout.steps():
                self.write_lines(outputs, function, operands, layout.lines(step))
            if layout.edges is not None:
                for number in self._edge_numbers(layout.edges):
                    self.write_lines(outputs, function, operands, [layout.edge(number)])

    def write_lines(self, outputs: Outputs, function: Elementwise, operands: Operands, lines: Sequence[Line]) -> None:
        """Writes one step's lines. A subclass may store them in another way."""
        for line, elements in zip(lines, self.load_lines(operands, lines), strict=True):
            results = function(*elements)
            for out, x in zip(outputs, results, strict=True) if isinstance(outputs, tuple) else [(outputs, results)]:
                if out is not None:
                    self.layout.store(out, line, x)

    def load_lines(self, operands: Operands, lines: Sequence[Line]) -> list[list[Value | None]]:
        """Every load is in flight before the first is needed."""
        loaded = [[self._load(x, line) for x in operands] for line in lines]
        return [[None if x is None else upcast(x) for x in line] for line in loaded]

    def _load(self, operand: Tensor | None, line: Line) -> Value | None:
        if operand is None:
            return None
        if operand is POSITION:
            return line.position
        if self.config.loops:
            return self.layout.load(operand, line)
        if (key := (id(operand), id(line))) not in self._held:
            self._held[key] = self.layout.load(operand, line)
        return self._held[key]

    def _reduce_held(self, reducer: Reducer, term: Elementwise, operands: Operands) -> list[State]:
        lines = self.held_lines
        self.load_lines(operands, lines)  # This starts every load.
        states: list[State] = []
        count = len(lines) if self.config.lines_per_thread <= _UPCAST_AT_ONCE else 1
        for first in range(0, len(lines), count):
            earlier = [reducer.merged(states)] if states else []
            states = earlier + self._states(reducer, term, operands, lines[first : first + count])
        return states

    @lang.function
    def _reduce_looped(self, reducer: Reducer, term: Elementwise, operands: Operands) -> State:
        layout, state = self.layout, self._identity(reducer, term, operands, per_lane=self.on_host)
        for step in layout.steps():
            state = reducer.merged([state, *self._states(reducer, term, operands, layout.lines(step))])
        if self.on_host:
            state = reducer.merged(self._states_of_lanes(state, self.config.lanes))
        if layout.edges is not None:
            for number in self._edge_numbers(layout.edges):
                state = reducer.merged([state, *self._states(reducer, term, operands, [layout.edge(number)])])
        return state

    @lang.function
    def _reduce_partials(self, reducer: Reducer, identity: State) -> State:
        assert self._partials is not None
        splits, threads, state = self._partials.shape[1], self.config.threads_per_row, identity
        for split in lang.loop(self.layout.thread_in_row, splits, _PARTIALS_AT_ONCE * threads, unroll=1).known_to_fit():
            loaded = [self._load_partial(split + i * threads, identity) for i in range(_PARTIALS_AT_ONCE)]
            state = reducer.merged([state, *loaded])
        return state

    def _store_partial(self, state: State) -> None:
        assert self._partials is not None
        for number, x in enumerate(state):
            bits = x.bitcast(f"uint{x.dtype.bits}")
            self._partials.store(
                self._partial_index(number, self.layout.split), bits, mask=self.layout.thread_in_row == 0
            )

    def _load_partial(self, split: Value, identity: State) -> State:
        """Loads the state that one split has stored, or gives `identity` past the last."""
        partials = self._partials
        assert partials is not None
        inside = split < partials.shape[1]
        words = [partials.load(self._partial_index(i, split), x.lanes, mask=inside) for i, x in enumerate(identity)]
        pairs = zip(words, identity, strict=True)
        return tuple(where(inside, word.to(f"uint{x.dtype.bits}").bitcast(x.dtype), x) for word, x in pairs)

    def _partial_index(self, number: int, split: Index) -> tuple[Index, ...]:
        """The axes of the workspace are a state's values, the splits and the rows."""
        layout, config = self.layout, self.config
        return number, split, (layout.row_tile * config.thread_rows + layout.thread_row) * config.rows_per_thread

    def _identity(self, reducer: Reducer, term: Elementwise, operands: Operands, per_lane: bool = False) -> State:
        """Gives the state of no terms."""
        line = self.layout.lines(0)[0]
        line = line._replace(valid=splat(lang.cast(False, lang.bool_), line.valid.lanes))
        state = self._states(reducer, term, operands, [line])[0]
        return reducer.merged([state if per_lane else self._states_of_lanes(state, 1)[0]])

    def _states(self, reducer: Reducer, term: Elementwise, operands: Operands, lines: Sequence[Line]) -> list[State]:
        """The host keeps a state in each lane, and can afford to add in float64."""
        states: list[State] = []
        for line, elements in zip(lines, self.load_lines(operands, lines), strict=True):
            x = term(*elements)
            if self.on_host and reducer.adds:
                x = tuple(map(_as_float64, x)) if isinstance(x, tuple) else _as_float64(x)
            state = reducer.from_term(x, line.position, line.valid)
            states += [state] if self.on_host else self._states_of_lanes(state, line.lanes)
        return states

    def _states_of_lanes(self, state: State, lanes: int) -> list[State]:
        """Takes apart the state of a line that lies along the row. The lanes of one across rows never merge."""
        return [state] if self.config.across else list(zip(*(each_lane(x, lanes) for x in state), strict=False))

    def _opaque_copy(self, x: Value) -> Value:
        """The compiler cannot tell that the copy equals `x`. Else it keeps the upcast line, in twice the registers."""
        if x.lanes == 1 or working(x.dtype) is x.dtype:
            return x
        zero: Value = (self.size >> (self.size.dtype.bits - 1)).to(lang.uint32)
        return (x.bitcast(lang.uint32) ^ zero).bitcast(x.dtype)

    def _edge_numbers(self, edges: Value) -> Iterable[Value]:
        layout, threads = self.layout, self.config.threads_per_row
        first = (layout.split + layout.cluster_rank()) * threads + layout.thread_in_row
        return lang.loop(first, edges, layout.splits * self.config.cluster * threads, unroll=1).known_to_fit()


def upcast(x: Value) -> Value:
    """Converts `x` to the dtype that programs work on it in."""
    if x.dtype is lang.bfloat16 and x.lanes > 1 and lang.block_size() > 1:  # A GPU needs one instruction for each lane.
        pairs = x.bitcast(lang.uint32)
        halves = (y.bitcast(lang.float32) for y in (pairs * 0x10000, pairs & 0xFFFF0000))
        return lang.line([y for pair in zip(*halves, strict=True) for y in pair])
    return x.to(lang.uint8 if x.dtype is lang.bool_ else working(x.dtype))


def as_index(x: Value) -> Value:
    """Converts an integer to int64. A vast uint64 saturates, or it could wrap to a negative `ignore_index`."""
    if x.dtype is lang.uint64:
        x = math.minimum(x, lang.cast(lang.int64.largest, x.dtype))
    return x.to(lang.int64)


def _as_float64(x: Value) -> Value:
    return x.to(lang.float64) if x.dtype.is_float else x
