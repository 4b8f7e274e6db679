"""An elementwise function as kernels trace it, with PyTorch's promotion."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.base.bounded import BoundedDict
from tilewright.catalog.arguments.functions import call_checked, one_or_more
from tilewright.catalog.arguments.outputs import require_outputs
from tilewright.lang import operators
from tilewright.lang.intervals import Dataflow
from tilewright.lang.parameters import Fixed, Layout
from tilewright.lang.trace import current
from tilewright.lang.tracing import trace_kernel
from tilewright.lang.values import NUMBER, STRONG, Operand, Value, apply, as_value, cast, common_dtype, rounded
from tilewright.runtime.specs import Scalar

_ROLE = "the function"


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
    """Traces `function`, and compiles nothing.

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
        _signatures[function.key, inputs] = found
    return found


def _items(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)


def _stand_in(x: Any) -> Any:
    if x is None or isinstance(x, tuple):
        return x and tuple(map(_stand_in, x))
    dtype = x if isinstance(x, DType) else Scalar(x(), -1).dtype
    return current().declare(Value(dtype, weak=NUMBER if x is float else STRONG))
