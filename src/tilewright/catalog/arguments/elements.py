"""An elementwise function as kernels trace it, with PyTorch's promotion."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.base.bounded import BoundedDict
from tilewright.catalog.arguments.functions import call_checked, misused, one_number
from tilewright.lang import operators
from tilewright.lang.parameters import Fixed, Layout
from tilewright.lang.trace import current
from tilewright.lang.tracing import trace_kernel
from tilewright.lang.values import NUMBER, Operand, Value, apply, as_value, cast, common_dtype, rounded

_ROLE = "the function"

_result_dtypes: BoundedDict[Any, tuple[DType, ...]] = BoundedDict(4096)


def of_elements(function: Callable[..., Any], weaknesses: Sequence[int]) -> Callable[..., Any]:
    """`function` on a scalar for each input, which promotes as weakly as the input does."""

    def traced(*elements: Value) -> Any:
        arguments = tuple(
            rounded(apply(operators.COPY, x.dtype, x), x.dtype, weak) if weak != x._weak else x
            for x, weak in zip(elements, weaknesses, strict=True)
        )
        trace = current()
        trace.as_arrays, trace.result_dtype = True, dtypes.float64
        returned = call_checked(function, arguments, _ROLE, f"{len(arguments)} input{'s' * (len(arguments) != 1)}")
        several = isinstance(returned, tuple | list)
        if several and len(returned) < 2:
            raise misused(function, f"{_ROLE} must return a number or a tuple of two or more, and returns {returned!r}")
        results = tuple(_result(one_number(x, function, _ROLE)) for x in (returned if several else [returned]))
        trace.as_arrays, trace.result_dtype = False, None
        return results if several else results[0]

    return traced


def _result(x: Operand) -> Value:
    """A Python float keeps its precision until it is stored, since the output may be float64."""
    if _is_python_float(x):
        return x if isinstance(x, Value) else rounded(cast(x, dtypes.float64), dtypes.float64, NUMBER)
    return as_value(x)


def _is_python_float(x: Operand) -> bool:
    return common_dtype(x) == (dtypes.float64, NUMBER)


def result_dtypes(function: Fixed, inputs: tuple[DType, ...]) -> tuple[DType, ...]:
    """What a function from `of_elements` gives for these inputs. It is traced, and nothing is compiled."""
    if (found := _result_dtypes.get((function.key, inputs))) is None:
        results: list[Value] = []

        def probe(*elements: Value) -> None:
            returned = function.value(*elements)
            results.extend(returned if isinstance(returned, tuple) else [returned])

        trace_kernel(
            lambda: probe(*(current().declare(Value(x)) for x in inputs)), Layout((), ()), (1, 1, 1), (1, 1, 1)
        )
        found = _result_dtypes[function.key, inputs] = tuple(
            dtypes.float32 if _is_python_float(x) else x.dtype for x in results
        )
    return found
