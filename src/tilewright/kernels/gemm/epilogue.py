"""The epilogue, which takes a work tile's accumulators through the call's function to the store.

A `Gating` says which accumulators make one result, and `fusion_of` joins a call's bias,
activation and own epilogue into that function.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError, CompileError
from tilewright.catalog.arguments.functions import call_checked, one_number, one_or_more
from tilewright.kernels.common import divide, is_constant
from tilewright.kernels.gemm.schedulers import WorkTile
from tilewright.kernels.tile.loaders import LoadConfig, Operand, Reader, Strategy, Tma
from tilewright.kernels.tile.mma.base import FragmentLayout
from tilewright.kernels.tile.readers import read_line
from tilewright.kernels.tile.staged_loads import LoadRing, StagedLoads, TileLoads
from tilewright.kernels.tile.stages import CHUNK_BYTES
from tilewright.kernels.tile.stores import DirectStore, Results, Staging
from tilewright.lang import math
from tilewright.lang.conversions import working
from tilewright.lang.functions import callee
from tilewright.lang.parameters import Fixed
from tilewright.lang.trace import current
from tilewright.lang.values import Index, as_value, multiple_of, where

MAX_EPILOGUE_ARGUMENTS = 16

_PREFETCH_STEPS = 12  # In this many steps along K a matrix reaches the L2 cache, and does not leave it again.

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "relu": math.relu,
    "gelu": math.gelu,
    "gelu_tanh": math.gelu_tanh,
    "silu": math.silu,
    "swiglu": lambda gate, up: math.silu(gate) * up,
}
GATE = "gate"  # This is the activation of a call with `gate=`.


class Keeping(NamedTuple):
    """In place of an activation, this asks for its inputs as further results. The backward pass reads them."""

    activation: str | None


@dataclasses.dataclass(frozen=True)
class GateOfSeveral:
    """A gate of our own that gives a value for each output, and so takes no epilogue."""

    function: Callable[[Any, Any], tuple[Any, ...]]

    def __call__(self, gate: Any, up: Any) -> tuple[Any, ...]:
        return self.function(gate, up)


class Fragments(NamedTuple):
    """A thread's accumulators. `values(row, column, line)` has what the user's function gets for each lane."""

    layout: FragmentLayout
    values: Callable[[Index, Index, Index], list[Any]]


class PerRow(NamedTuple):
    """An extra that is the same all along each row, so that one load serves all a thread's columns."""

    tensor: lang.Tensor


class Epilogue(NamedTuple):
    """Writes `function(accumulator, *extras)` of each element to the `outputs`, for work tiles `tile_n` wide.

    The extras that are tensor maps come through `loads`. The last three fields are set inside the mainloop.
    """

    function: Callable[..., Any]
    extras: Sequence[Any]
    outputs: Sequence[Any]
    store: DirectStore
    gating: "Gating"
    tile_n: int
    loads: StagedLoads | None = None
    staging: Staging | None = None
    ring: LoadRing | None = None
    tile_loads: TileLoads | None = None

    def for_warp(self, warp: Index, warps: int) -> "Epilogue":
        """Allocates any shared memory that it needs, and returns the epilogue of one of the `warps`."""
        maps = [x for x in self.extras if isinstance(x, lang.TensorMap)]
        ring = LoadRing(self.loads, maps, warp, warps) if self.loads and maps else None
        return self._replace(staging=self.store.staging(warp, warps), ring=ring)

    def start(self, work: WorkTile, layout: FragmentLayout) -> "Epilogue":
        """Starts to load the extras that are tensor maps, and returns the epilogue that must `write` this work tile."""
        if self.ring is None:
            return self
        work, layout = self._in_outputs(work), layout._replace(columns=layout.columns // self.gating.width)
        loads = TileLoads(self.ring, (*work.batch, work.row, work.column), layout)
        loads.start()
        return self._replace(tile_loads=loads)

    @lang.function
    def look_ahead(self, step: Index, steps: Index) -> None:
        """Runs at each step along K, and prefetches a lone tensor map. More would hold up the operands' loads."""
        if self.tile_loads and self.ring and len(self.ring.maps) == 1 and step == max(steps - _PREFETCH_STEPS, 0):
            self.tile_loads.prefetch()

    def prefetch(self, work: WorkTile, thread: Index, threads: int) -> None:
        """Asks for a tile's part of the extras that are vectors, so that their loads are quick when the MMAs end."""
        work, columns = self._in_outputs(work), self.tile_n // self.gating.width
        for extra in self.extras:
            if type(extra) is PerRow:
                row = work.row + thread
                extra.tensor.prefetch((*work.batch, row, 0), mask=row < extra.tensor.shape[-2])
            elif _repeats_rows(extra):
                column = work.column + thread * columns // threads
                extra.prefetch((*work.batch, 0, column), mask=column < extra.shape[-1])

    def write(self, work: WorkTile, fragments: Fragments) -> None:
        """Applies the function to a work tile's accumulators, and stores the results."""
        outputs = self.outputs if work.end is None else self.store.clipped(self.outputs, work.end)
        self.store.store(outputs, self.results(self._in_outputs(work), fragments), self.staging)

    def results(self, work: WorkTile, fragments: Fragments) -> Results:
        """Returns what the store takes. Each fragment is computed when the store asks for it."""
        fragments = self.gating.combine(fragments)
        lines = functools.partial(self._lines, work, fragments)
        return Results(fragments.layout, work.batch, work.row, work.column, lines)

    def _in_outputs(self, work: WorkTile) -> WorkTile:
        """Returns a work tile's coordinates in the outputs, whose first axis under split-K is the part."""
        has_parts = len(self.outputs[0].shape) > len(work.batch) + 2
        batch = (work.part, *work.batch) if has_parts else work.batch
        return work._replace(batch=batch, column=self.gating.output_column(work.column, self.tile_n))

    def _lines(self, work: WorkTile, fragments: Fragments, row: Index, column: Index) -> list[list[lang.Value]]:
        # Gather the function's arguments for each element of the fragment.
        layout, dtypes = fragments.layout, [x.dtype for x in self.outputs]
        positions = [layout.position(row, column, line) for line in range(layout.lines)]
        rows, left = [self.store.output_row(work.row + top) for top, _ in positions], work.column + positions[0][1]
        accumulators = [x for line in range(layout.lines) for x in fragments.values(row, column, line)]
        loads, matrices = self.tile_loads, itertools.count()
        if loads:
            loads.visit(row, column)
        extras = [
            _widened(loads.lines(next(matrices), column))
            if loads and isinstance(extra, lang.TensorMap)
            else _elements(extra, work.batch, rows, left, layout.lanes)
            for extra in self.extras
        ]

        # Call it. `tw.math` may approximate as far as the most demanding output allows.
        current().result_dtype = lang.bfloat16 if self.store.takes_float32 else most_exact(dtypes)
        returned = [callee(self.function)(*element) for element in zip(accumulators, *extras, strict=True)]
        current().result_dtype = None
        results = [x if isinstance(x, tuple) else (x,) for x in returned]
        if len(results[0]) != len(dtypes):
            raise CompileError(f"the epilogue returns {len(results[0])} values for {len(dtypes)} outputs")

        # Convert the results, and join them into lines for each output.
        lines = [results[i : i + layout.lanes] for i in range(0, len(results), layout.lanes)]
        return [
            [lang.line([x[n] for x in line], working(dtype)).to(dtype) for line in lines]
            for n, dtype in enumerate([lang.float32] * len(dtypes) if self.store.takes_float32 else dtypes)
        ]


def _elements(extra: Any, batch: Sequence[Index], rows: list[Index], left: Index, lanes: int) -> list[Any]:
    """Loads an extra's value for each element of a fragment, which has a line of `lanes` in each of `rows`."""
    if type(extra) is PerRow:
        last = extra.tensor.shape[-2] - 1  # The compiler would repeat a masked load for each fragment.
        found = [extra.tensor[(*batch, where(top < last, top, last), 0)] for top in rows]
        return [x.to(working(x.dtype)) for x in found for _ in range(lanes)]
    if not isinstance(extra, lang.Tensor):
        return [extra] * (lanes * len(rows))
    lines = [read_line(extra, (*batch, top, left), lanes) for top in ([0] if _repeats_rows(extra) else rows)]
    return _widened(lines) * (len(rows) // len(lines))


def _widened(lines: list[lang.Value]) -> list[Any]:
    return [x for line in lines for x in line.to(working(line.dtype))]


def _repeats_rows(extra: Any) -> bool:
    return isinstance(extra, lang.Tensor) and is_constant(extra.strides[-2], 0)


def most_exact(dtypes: Sequence[DType]) -> DType:
    """Returns the one of `dtypes` that allows `tw.math` the least approximation."""
    return max(dtypes, key=lambda dtype: 2 if working(dtype) is dtype else int(dtype is lang.float16))


class Gating:
    """Says which columns of B make one column of the result. Here each makes its own.

    `tile_n` is the width of a block's tile of B.
    """

    width: ClassVar[int] = 1  # One result takes this many columns of B.

    @property
    def moves_columns(self) -> bool:
        """Whether a column of the result may come from other columns of B than its own."""
        return self.width > 1

    def split(self, x: Any, axis: int = -1) -> list[Any]:
        """Returns the part of a view along B's columns, or of a number, that each of a result's accumulators takes."""
        if self.width == 1 or type(x) is not View:
            return [x] * self.width
        shape = list(x.shape)
        shape[axis] //= self.width
        parts = [x.restrided(tuple(shape), x.strides) for _ in range(self.width)]
        for number, part in enumerate(parts):
            part.address += number * shape[axis] * x.strides[axis] * x.dtype.itemsize
        return parts

    def parts(self, accumulator: Any) -> Sequence[Any]:
        """Returns the accumulators in what a function gets for one result."""
        return tuple(accumulator) if self.width > 1 else (accumulator,)

    def joined(self, parts: Sequence[Any]) -> Any:
        """Reverses `parts`."""
        return tuple(parts) if self.width > 1 else parts[0]

    def strategy(self, strategy: Strategy, b: Operand) -> Strategy:
        """Returns the strategy that loads B."""
        return strategy

    def refusal(self, b: LoadConfig, tile_n: int) -> str | None:
        """Returns why B cannot be loaded in that way, or None."""
        return None

    def reader(self, b: Reader, strategy: Strategy, tile_n: int) -> Reader:
        """Returns the reader of B's columns in the order that the tiles hold them."""
        return b

    def source_column(self, column: Index, tile_n: int, n: Index) -> Index:
        """Returns the column of B that the tiles hold at `column`, if the result has `n` columns."""
        return column

    def output_column(self, column: Index, tile_n: int) -> Index:
        """Returns the first column of the results of the tile that starts at `column`."""
        return column

    def combine(self, fragments: Fragments) -> Fragments:
        """Returns what the user's function gets for each result."""
        return fragments


UNGATED = Gating()


class GatedHalves(Gating):
    """The left half of each tile holds columns of B's gate half, and its right half the same columns of the other.

    A thread's accumulators come in two such halves too, so each pair meets in one thread's registers. What is done
    with the pair is the function's business, so this serves SwiGLU and every other gate.
    """

    width = 2

    def strategy(self, strategy: Strategy, b: Operand) -> Strategy:
        return strategy.in_boxes(2) if isinstance(strategy, Tma) and b.k_major else strategy

    def refusal(self, b: LoadConfig, tile_n: int) -> str | None:
        strategy, (tile, lanes, _), _ = b
        if not tile.k_major and tile_n // 2 % (strategy.layout.atom(tile)[1] if strategy.kind == "tma" else lanes):
            return "b: one load would span the gate and the other half"
        return None

    def reader(self, b: Reader, strategy: Strategy, tile_n: int) -> Reader:
        alignment = CHUNK_BYTES // b.dtype.itemsize if strategy.aligned and not b.k_major else 1
        return _InterleavingReader(b, tile_n, alignment)

    def source_column(self, column: Index, tile_n: int, n: Index) -> Index:
        column, half = _in_half(column, tile_n)
        return column + half * n

    def output_column(self, column: Index, tile_n: int) -> Index:
        return column // tile_n * (tile_n // 2)

    def combine(self, fragments: Fragments) -> Fragments:
        half = fragments.layout.columns // 2

        def pairs(row: Index, column: Index, line: Index) -> list[Any]:
            gates, ups = fragments.values(row, column, line), fragments.values(row, column + half, line)
            return list(zip(gates, ups, strict=True))

        return Fragments(fragments.layout._replace(columns=half), pairs)


GATED = GatedHalves()


def gating_of(activation: str | Keeping | None) -> Gating:
    """Returns the gating that an activation needs."""
    return GATED if (activation[0] if type(activation) is Keeping else activation) in ("swiglu", GATE) else UNGATED


def _in_half(column: Index, tile_n: int) -> tuple[Index, Index]:
    """Returns where a column of the tiles lies within its half of B, and which half that is."""
    piece, within = divide(column, tile_n // 2)
    return piece // 2 * (tile_n // 2) + within, piece % 2


class _InterleavingReader(Reader):
    """Reads `whole` in the order of `GatedHalves`. Both halves start on a multiple of `alignment`."""

    def __init__(self, whole: Reader, tile_n: int, alignment: int) -> None:
        self.dtype, self.k_major, self.batch, self.outer, self.k = (*whole.operand, whole.batch, whole.outer, whole.k)
        vars(self).update(read=whole.read, decode=whole.decode, source=whole.source)
        vars(self).update(box=whole.box, prefetch=whole.prefetch)
        self._whole, self._tile_n, self._alignment = whole, tile_n, alignment

    def locate(self, batch: Sequence[Index], outer: Index, k: Index) -> Any:
        factor = min(self._alignment, multiple_of(outer))
        column, half = _in_half(outer, self._tile_n)
        column += half * (self.outer // 2)
        return self._whole.locate(batch, column // factor * factor, k)  # The tracer then knows the alignment.


class Fusion(NamedTuple):
    """`function` takes the accumulator, the bias if there is one, and the arguments of `epilogue`.

    There is a bias for each of the accumulator's parts under `gating`. `named` is the part that is our own.
    `epilogue` is all that is the user's: with a gate, it is the pair that `with_gate` gives.
    """

    function: Fixed
    has_bias: bool
    gating: Gating
    named: str
    epilogue: Any
    key: Hashable


def with_gate(gate: Any, activation: Any, epilogue: Any) -> tuple[str, tuple[Any, Any]]:
    """Returns the activation and the user's function that stand for a call with `gate=`."""
    if activation is not None:
        raise ArgumentError(f"gate= takes the place of the activation, and activation is {activation!r}")
    return GATE, (gate, epilogue)


def fusion_of(has_bias: bool, activation: Any, function: Any, key: Hashable, count: int) -> Fusion:
    """Checks and joins the parts. `key` is that of the user's `function`, and `count` the number of its arguments."""
    name = activation.activation if type(activation) is Keeping else activation
    gate, epilogue = function if (has_gate := type(function) is tuple and name == GATE) else (None, function)
    if has_gate and not callable(gate):
        raise ArgumentTypeError(f"gate is of type {type(gate).__name__}; it must be a function of the two halves")
    if not has_gate and name is not None and not (isinstance(name, str) and name in ACTIVATIONS):
        mend = "pass a function as epilogue=" if callable(name) else f"it must be one of {', '.join(ACTIVATIONS)}"
        raise ArgumentError(f"activation is {name!r}; {mend}")
    if epilogue is None and count:
        raise ArgumentError("epilogue_args is given without an epilogue")
    if function is None:
        return _without_functions(has_bias, activation)
    if epilogue is not None and not callable(epilogue):
        raise ArgumentTypeError(f"epilogue is of type {type(epilogue).__name__}; it must be a function")
    if count > MAX_EPILOGUE_ARGUMENTS:
        raise ArgumentError(f"epilogue_args has {count} items; the limit is {MAX_EPILOGUE_ARGUMENTS}")
    return _joined(has_bias, activation, gate, epilogue, key, count)._replace(epilogue=function)


def _biased(accumulator: Any, bias: Any) -> Any:
    """A 32-bit integer bias is added in int64, because the sum may leave int32."""
    is_wide = accumulator.dtype is lang.int32 and bias.dtype in (lang.int32, lang.uint32)
    return (accumulator.to(lang.int64) if is_wide else accumulator) + bias


def _joined(
    has_bias: bool, activation: Any, gate: Any = None, epilogue: Any = None, key: Any = None, count: int = 0
) -> Fusion:
    gating, keeps = gating_of(activation), type(activation) is Keeping
    name = activation.activation if keeps else activation

    def function(accumulator: Any, *extras: Any) -> Any:
        parts = gating.parts(accumulator)
        if has_bias:
            parts, extras = [_biased(x, bias) for x, bias in zip(parts, extras, strict=False)], extras[len(parts) :]
        if type(gate) is GateOfSeveral:
            return gate(*parts)
        if gate is not None:
            x = as_value(one_number(call_checked(gate, tuple(parts), "the gate", "the two halves"), gate, "the gate"))
        else:
            x = parts[0] if name is None else ACTIVATIONS[name](*parts)
        if epilogue is not None:
            takes = f"the accumulator and {len(extras)} more from epilogue_args"
            x = one_or_more(call_checked(epilogue, (x, *extras), "the epilogue", takes), epilogue, "the epilogue")
        return (*(x if isinstance(x, tuple) else (x,)), *parts) if keeps else x

    named = " and ".join(filter(None, ("a bias" if has_bias else None, name)))
    fixed = Fixed(function, (has_bias, activation, key, count))
    return Fusion(fixed, has_bias, gating, named, _preactivations if keeps else None, key)


def _preactivations() -> None:
    """Stands for the user's function where there is none, and the results are more than one all the same."""


_without_functions = functools.cache(_joined)
