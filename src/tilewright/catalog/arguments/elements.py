"""An elementwise function as kernels trace it, with PyTorch's promotion, and the refusal of integers that wrap."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.base.bounded import BoundedDict
from tilewright.base.errors import ArgumentError, ArgumentTypeError, Error
from tilewright.catalog.arguments.functions import call_checked, one_or_more
from tilewright.catalog.arguments.outputs import holds, require_holds, require_outputs
from tilewright.lang import operators
from tilewright.lang.intervals import Bounds, Dataflow, Interval
from tilewright.lang.parameters import Fixed, Layout
from tilewright.lang.trace import current
from tilewright.lang.tracing import trace_kernel
from tilewright.lang.values import NUMBER, STRONG, Operand, Value, apply, as_value, cast, common_dtype, rounded
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Range
from tilewright.runtime.specs import Scalar

_ROLE = "the function"
# A plan is kept for the first of these in which a number may vary. If there is none, a new number is planned anew.
_RANGES = (
    *map(Interval.of, (dtypes.int64, dtypes.uint32, dtypes.int32)),
    *(Interval(least * 2**bits, 2**bits - 1) for bits in (31, 30, 16, 15, 8, 7, 4) for least in (-1, 0)),
)


class Signature(NamedTuple):
    """What tracing shows of a function. `inputs` has the items of a tuple one by one, and `dtypes` are the results'."""

    inputs: list[Any]
    results: list[Value]
    dtypes: tuple[DType, ...]
    flow: Dataflow
    code: tuple[Any, ...]  # It has the statements, and then the results as the function gave them.


_signatures: BoundedDict[Any, Signature] = BoundedDict(4096)


def of_elements(function: Callable[..., Any], weaknesses: Sequence[int]) -> Callable[..., Any]:
    """`function` on a scalar for each input, which promotes as weakly as the input does."""

    def traced(*elements: Value) -> Any:
        arguments = tuple(
            rounded(apply(operators.COPY, x.dtype, x), x.dtype, weak) if weak != x._weak else x
            for x, weak in zip(elements, weaknesses, strict=True)
        )
        trace = current()
        trace.as_arrays, trace.result_dtype = True, dtypes.float64
        takes = f"{len(arguments)} input{'s' * (len(arguments) != 1)}"
        returned = one_or_more(call_checked(function, arguments, _ROLE, takes), function, _ROLE)
        results = tuple(map(_result, returned)) if isinstance(returned, tuple) else _result(returned)
        trace.as_arrays, trace.result_dtype = False, None
        return results

    return traced


def _result(x: Operand) -> Value:
    """A Python float keeps its precision until it is stored, since the output may be float64."""
    if _is_python_float(x):
        return x if isinstance(x, Value) else rounded(cast(x, dtypes.float64), dtypes.float64, NUMBER)
    return as_value(x)


def _is_python_float(x: Operand) -> bool:
    return common_dtype(x) == (dtypes.float64, NUMBER)


def signature_of(function: Fixed, inputs: tuple[Any, ...]) -> Signature:
    """Traces `function`, and compiles nothing. Unless its key is None, the result is kept.

    An input is a dtype, a tuple of them, the type of a number among a call's values, or None.
    """
    if (found := _signatures.get((function.key, inputs))) is None:
        given: list[Any] = []
        returned: list[Any] = []
        results: list[Value] = []

        def probe() -> None:
            current().result_dtype = dtypes.float64
            arguments = list(map(_stand_in, inputs))
            given.extend(x for argument in arguments for x in _items(argument))
            returned.extend(_items(function.value(*arguments)))
            results.extend(map(as_value, returned))

        # The lambda spares `probe` a rewrite.
        program = trace_kernel(lambda: probe(), Layout((), ()), (1, 1, 1), (1, 1, 1))
        types = tuple(x.dtype for x in require_outputs(results))
        found = Signature(given, results, types, Dataflow(program.body), (program.body, *returned))
        if function.key is not None:
            _signatures[function.key, inputs] = found
    return found


def _items(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)


def _stand_in(x: Any) -> Any:
    if x is None or isinstance(x, tuple):
        return x and tuple(map(_stand_in, x))
    dtype = x if isinstance(x, DType) else Scalar(x(), -1).dtype
    return current().declare(Value(dtype, weak=NUMBER if x is float else STRONG))


def interval_of(x: Any) -> Interval | None:
    """All that an element of a view, or a number of that type, can be. None if it is no integer or bool."""
    return Interval.of(x.dtype) if isinstance(x, View | Scalar) and not x.dtype.is_float else None


def require_no_wrap(
    call: Call,
    signature: Signature,
    inputs: Sequence[Interval | None],
    numbers: Mapping[int, tuple[int, int]],
    outputs: Mapping[int, tuple[str, DType]],
) -> None:
    """Refuses the call unless each integer fits where it goes, and notes in it the numbers for which that holds.

    Args:
        inputs: Bounds on each input of the function.
        numbers: By the position of an input that the host has read, its slot in the call and its value.
        outputs: By the position of a result that nobody has asked to convert, the name and dtype of its output.
    """
    narrow = {i: out for i, out in outputs.items() if not holds(out[1], signature.dtypes[i])}
    for i, (name, dtype) in narrow.items():
        if signature.dtypes[i].is_float:
            require_holds(name, dtype, signature.dtypes[i])
    if not narrow and not signature.flow.narrows:
        return
    given = {i: x for i, x in enumerate(inputs) if x} | {i: Interval(x, x) for i, (_, x) in numbers.items()}
    named = dict.fromkeys(f"{call.names[slot]} = {value}" for slot, value in numbers.values())
    exact = _bounds(signature, given)
    if error := _first_wrap(signature, exact, narrow, f"with {' and '.join(named)}, " if named else ""):
        raise error

    def is_safe(wider: Mapping[int, Interval]) -> bool:
        """A range must not hide from the analysis a narrowing that it could follow for the numbers themselves."""
        bounds = _bounds(signature, wider)
        return bounds.unfollowed <= exact.unfollowed and _first_wrap(signature, bounds, narrow, "") is None

    for i, (slot, value) in numbers.items():
        wider = (given | {i: x} for x in _RANGES if x.least <= value <= x.most)
        given = next(filter(is_safe, wider), given)
        # The launcher reads integers as int64, so a larger one gets an empty range.
        call.ranges.append(
            Range(slot, given[i].least, given[i].most) if given[i].fits(dtypes.int64) else Range(slot, 1, 0)
        )


def _bounds(signature: Signature, given: Mapping[int, Interval]) -> Bounds:
    return Bounds(signature.flow, [(signature.inputs[i], x) for i, x in given.items()])


def _first_wrap(
    signature: Signature, bounds: Bounds, outputs: Mapping[int, tuple[str, DType]], context: str
) -> Error | None:
    if bounds.wraps:
        interval, dtype = bounds.wraps[0]
        return ArgumentError(
            f"{context}the function would wrap {interval} into {dtype}; widen the other operand with .to(dtype)"
        )
    for i, (name, dtype) in outputs.items():
        if not (interval := bounds.of(signature.results[i])).fits(dtype):
            result = signature.dtypes[i]
            return ArgumentTypeError(
                f"{context}{name} is {dtype} and cannot hold the {result} result, which may have {interval}; "
                f"use out_dtype='{result}', or convert with .to('{dtype}') in the function"
            )
    return None
