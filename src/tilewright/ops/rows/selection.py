"""`topk` and `sample`, which choose among the elements of each row."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from tilewright.arrays.dtypes import DType, as_dtype, int64
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.axes import as_axes, axes_named
from tilewright.catalog.arguments.outputs import check_output
from tilewright.kernels.reduce.arguments import ROW, Role, checked_operand
from tilewright.kernels.select.launches import LONGEST_ROW, plan_sample, plan_scatter, plan_topk
from tilewright.ops.arrays import Array, Arrays, DTypeLike, is_array
from tilewright.ops.operator import Backward, Inputs, Operator, Request, Size, register
from tilewright.ops.pointwise.writes import zero_
from tilewright.ops.rows.base import checked_float, python_number
from tilewright.runtime import dynamo
from tilewright.runtime.call import Allocation, Call, array_at, describe
from tilewright.runtime.plans import Plan
from tilewright.runtime.specs import Scalar

_FLOATS, _INTEGERS = Role(ROW), Role(ROW, "integers")


def topk(x: Any, k: int, axis: int = -1, *, dtype: Any = None, out: Any = None) -> Any:
    """The `k` largest elements along `axis` from the largest down, and their positions, by default as int64.

    NaN is the largest, and the lower position wins a tie. `out` is a pair of arrays.
    """
    return _TOPK.run((x,), out, (_checked_integer(k, "k"), _checked_integer(axis, "axis"), dtype))


def sample(
    logits: Any,
    uniform: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """Draws a position along the last axis of `logits` for each row, by default as int64.

    The logits are divided by the temperature, and filtered by `top_k` and then by `top_p`. Both keep whatever ties
    with the least logit that they keep. The result is the first position at which the cumulative probability of the
    kept logits exceeds `uniform`. A row that has NaN, +inf or only -inf gives what `argmax` does.

    Each of the last three is a number, or an array that broadcasts to the rows.

    Args:
        logits: Floats of shape (..., V).
        uniform: Floats in [0, 1) of shape (...), one for each row.
        temperature: 0 gives what `argmax` does.
        top_k: How many of the largest logits to keep. None, 0 and V or more keep all.
        top_p: The fewest of the most probable are kept whose share of the mass reaches this. None and 1 keep all.
    """
    if not is_array(temperature) or _is_scalar(temperature):
        temperature = checked_float(temperature, "temperature")
    if not is_array(top_k) or _is_scalar(top_k):
        top_k = 0 if top_k is None else _checked_integer(top_k, "top_k")
        if top_k < 0:
            raise ArgumentError(f"top_k is {top_k}; it must not be negative")
    if not is_array(top_p) or _is_scalar(top_p):
        top_p = 1.0 if top_p is None else checked_float(top_p, "top_p", most=1.0)
    return _SAMPLE.run((logits, uniform, temperature, top_k, top_p), out, (dtype,))


def _is_scalar(x: Any) -> bool:
    """NumPy's scalars have a shape, but are numbers."""
    return not x.shape and type(x).__module__ in ("numpy", "ml_dtypes")


def _checked_integer(value: Any, name: str) -> Any:
    return value if type(value) is int else _as_integer(value, name)


@dynamo.untraceable
def _as_integer(value: Any, name: str) -> Any:
    number = value if type(value).__name__ == "SymInt" else python_number(value)
    if number is None or isinstance(number, bool | float):
        raise ArgumentTypeError(f"{name} is {describe(value)}; it must be an integer")
    return number


class TopKSettings(NamedTuple):
    k: Size
    axis: int
    out_dtype: DTypeLike  # This is the dtype of the positions.


class TopK(Operator[TopKSettings]):
    """The gradient of each value goes to the position that it came from."""

    inputs: ClassVar = {"x": Array}
    Settings = TopKSettings
    results = 2

    def run_cold(self, request: Request[TopKSettings], *others: Any) -> Any:
        if (out := request.out) is not None and not (isinstance(out, tuple | list) and len(out) == self.results):
            raise ArgumentError("out must be a tuple of 2 arrays, one for each result of topk")
        return super().run_cold(request, *others)

    def infer(self, inputs: Inputs, settings: TopKSettings, training: bool) -> Sequence[Allocation]:
        shape, axis = list(inputs[0].shape), _axis_of(inputs[0], settings.axis)
        if not 0 <= settings.k <= shape[axis]:
            raise ArgumentError(f"k is {settings.k}; it must be from 0 to {shape[axis]}, the size of axis {axis} of x")
        shape[axis] = settings.k
        return [Allocation(tuple(shape), dtype) for dtype in (inputs[0].dtype, _index_dtype(settings.out_dtype))]

    def plan(self, call: Call, request: Request[TopKSettings]) -> Plan:
        x, settings = array_at(call, 0), request.settings
        results, axis = self.infer((x,), settings, False), _axis_of(x, settings.axis)
        values, indices = _outputs(call, request, results, x.shape[axis])
        if values.dtype is not x.dtype:
            raise ArgumentTypeError(f"{call.names[values.slot]} is {values.dtype}; it must be {x.dtype}, as x is")
        if call.is_dry or 0 in values.shape:
            return Plan()
        return plan_topk(call, *(_with_last(view, axis) for view in (x, values, indices)))

    def save(self, needed: Sequence[bool], inputs: Inputs, outputs: Arrays, settings: TopKSettings) -> Arrays:
        return outputs[1:]

    def vjp(self, backward: Backward[TopKSettings]) -> Arrays:
        (wanted,), gradient = backward.wanted, backward.gradients[0]
        assert wanted is not None
        out = zero_(wanted.make(backward.framework, gradient))
        return [_SCATTER.evaluate((gradient, *backward.saved), out, ScatterSettings(backward.settings.axis))]


class ScatterSettings(NamedTuple):
    axis: int


class Scatter(Operator[ScatterSettings]):
    """Stores the gradient of `topk`'s values at their positions in `out`."""

    inputs: ClassVar = {"gradient": Array, "indices": Array}
    Settings = ScatterSettings

    def plan(self, call: Call, request: Request[ScatterSettings]) -> Plan:
        if call.is_dry or 0 in call.items[0].shape:
            return Plan()
        return plan_scatter(call, *(_with_last(x, _axis_of(x, request.settings.axis)) for x in call.items))


class SampleSettings(NamedTuple):
    out_dtype: DTypeLike


class Sample(Operator[SampleSettings]):
    """A draw passes no gradient on."""

    inputs: ClassVar = {"logits": Array, "uniform": Array, "temperature": float, "top_k": float, "top_p": float}
    Settings = SampleSettings
    stops_gradient = True

    def run_cold(self, request: Request[SampleSettings], *others: Any) -> Any:
        if isinstance(request.out, tuple | list):
            raise ArgumentTypeError(f"out is {describe(request.out)}; it must be an array")
        return super().run_cold(request, *others)

    def infer(self, inputs: Inputs, settings: SampleSettings, training: bool) -> Sequence[Allocation]:
        if not (shape := tuple(inputs[0].shape)) or shape[-1] == 0:
            raise ArgumentError(f"logits has shape {shape}; it needs a last axis with at least one token")
        return [Allocation(shape[:-1], _index_dtype(settings.out_dtype))]

    def plan(self, call: Call, request: Request[SampleSettings]) -> Plan:
        logits, uniform = (checked_operand(call, slot, _FLOATS) for slot in (0, 1))
        (result,) = results = self.infer((logits,), request.settings, False)
        if uniform.shape != result.shape:
            raise ArgumentError(
                f"uniform has shape {uniform.shape}; for logits of shape {logits.shape} it must be {result.shape}"
            )
        controls = [
            _per_row(call, slot, role, result.shape) for slot, role in enumerate((_FLOATS, _INTEGERS, _FLOATS), 2)
        ]
        (out,) = _outputs(call, request, results, logits.shape[-1])
        return Plan() if call.is_dry or 0 in out.shape else plan_sample(call, logits, [uniform, *controls], out)


def _per_row(call: Call, slot: int, role: Role, rows: tuple[int, ...]) -> View | Scalar:
    if isinstance(number := call.items[slot], Scalar):
        return number
    view: View = checked_operand(call, slot, role)
    if (spread := view.broadcast_to(rows)) is None:
        raise ArgumentError(f"{call.names[slot]} has shape {view.shape}, which does not broadcast to the rows' {rows}")
    return spread


def _axis_of(x: Any, axis: int) -> int:
    if not x.shape:
        raise ArgumentError("x has no axes; topk needs one to choose along")
    return axes_named(as_axes(axis), len(x.shape), "x")[0]


def _with_last(view: View, axis: int) -> View:
    """Moves an axis to the end."""
    shape, strides = ((*x[:axis], *x[axis + 1 :], x[axis]) for x in (view.shape, view.strides))
    return view.restrided(shape, strides)


def _index_dtype(asked: DTypeLike) -> DType:
    if not (dtype := int64 if asked is None else as_dtype(asked, "dtype")).is_integer:
        raise ArgumentTypeError(f"dtype is {dtype}; positions are integers")
    return dtype


def _outputs(call: Call, request: Request[Any], results: Sequence[Allocation], size: int) -> list[View]:
    """Allocates the results, or checks those given. The last has positions in a row of `size` elements."""
    if size > LONGEST_ROW:
        raise ArgumentError(f"a row of {call.names[0]} has {size} elements; the limit is {LONGEST_ROW}")
    if request.out is None:
        outputs = [call.allocate(*x) for x in results]
    else:
        outputs = [array_at(call, slot) for slot in range(len(request.inputs), len(call.items))]
        for out, result in zip(outputs, results, strict=True):
            check_output(call, out, result.shape, ())
    dtype, asked = checked_operand(call, outputs[-1].slot, _INTEGERS).dtype, results[-1].dtype
    if request.settings.out_dtype is not None and dtype is not asked:
        raise ArgumentTypeError(f"{call.names[outputs[-1].slot]} is {dtype}, and the dtype asked for is {asked}")
    if size - 1 > dtype.largest:
        raise ArgumentTypeError(f"a position may be from 0 to {size - 1}, which {dtype} cannot hold")
    return outputs


_TOPK, _SAMPLE, _SCATTER = register(TopK("topk")), register(Sample("sample")), Scatter("topk_gradient")
