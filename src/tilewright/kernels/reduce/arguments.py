"""What each reduction, softmax, norm and loss takes and gives, and the arguments that check a call against that.

A *row* is the elements that differ only along the reduced axes, whichever those are.
"""

import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple, Self

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType, promote
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.axes import as_axes, axes_named, merge_groups
from tilewright.catalog.arguments.base import Arguments, Stated
from tilewright.catalog.arguments.outputs import check_output, require_holds, require_outputs
from tilewright.lang.conversions import working
from tilewright.lang.parameters import Fixed
from tilewright.runtime.call import Allocation, Call, array_at, describe
from tilewright.runtime.specs import Scalar

# An operand has a value for each element, for each row, or for each position in a row. A table is indexed by the
# function itself.
FULL, ROW, COLUMN, TABLE, NUMBER = "full", "row", "column", "table", "number"


def _same(dtype: DType) -> DType:
    return dtype


def _total(dtype: DType) -> DType:
    return dtype if dtype.is_float or dtype is dtypes.uint64 else dtypes.int64


class Role(NamedTuple):
    """One operand. `holds` is "floats", "integers" or "any". A result's default dtype is `dtype` of that of `x`."""

    extent: str
    holds: str = "floats"
    optional: bool = False
    stretches: bool = False  # A 0-d array serves all rows.
    dtype: Callable[[DType], DType] = _same
    promoted_with: str | None = None  # This input's dtype counts beside that of `x`.
    axes: int = 0  # A table has so many.


class Signature(NamedTuple):
    """The first input is `x`. A caller may leave off the last outputs.

    `ordered` says that the function counts positions in a row. `needs_elements` refuses empty rows.
    """

    inputs: dict[str, Role]
    outputs: dict[str, Role]
    reduces: bool = True
    ordered: bool = False
    needs_elements: bool = False

    @property
    def writes_elements(self) -> bool:
        return any(role.extent == FULL for role in self.outputs.values())

    @property
    def sums_columns(self) -> bool:
        """Whether an output is a sum over all rows, which only a persistent kernel gives."""
        return any(role.extent == COLUMN for role in self.outputs.values())

    @property
    def dtype_keyword(self) -> str:
        """The array function's keyword for the dtype of its result."""
        return "out_dtype" if self.writes_elements else "dtype"

    def results(
        self, inputs: Sequence[Any], shape: Sequence[int], axis: Any, keepdims: bool | None
    ) -> list[Allocation]:
        """The shape and the default dtype of every output, for rows along `axis` of `shape`, which may be symbolic."""
        named, rows = dict(zip(self.inputs, inputs, strict=False)), reduced_shape(shape, axis, keepdims)
        results = []
        for role in self.outputs.values():
            dtype = role.dtype(promote(inputs[0].dtype, named[role.promoted_with or "x"].dtype))
            results.append(Allocation(tuple(shape) if role.extent == FULL else rows, dtype))
        return results


def _optional(role: Role) -> Role:
    return role._replace(optional=True)


_FLOATS, _ANY, _INDICES = Role(FULL), Role(FULL, "any"), Role(FULL, "integers")
_FLOAT, _VALUE, _STATISTIC = Role(ROW), Role(ROW, "any"), Role(ROW, dtype=working)
_INDEX = Role(ROW, "integers", dtype=lambda _: dtypes.int64)
_SHARED, _WEIGHT, _NUMBER = Role(ROW, stretches=True), Role(COLUMN, optional=True), Role(NUMBER)

_TOTAL = Signature({"x": _ANY}, {"out": _VALUE._replace(dtype=_total)})
_TRUTH = Signature({"x": _ANY}, {"out": _VALUE._replace(dtype=lambda _: dtypes.bool_)})
_EXTREME = Signature({"x": _ANY}, {"out": _VALUE}, needs_elements=True)
_POSITION = _EXTREME._replace(outputs={"out": _INDEX}, ordered=True)
_BOTH = _POSITION._replace(outputs={"out": _VALUE, "indices": _INDEX})
_SPREAD = Signature({"x": _FLOATS, "correction": _NUMBER}, {"out": _FLOAT, "mean": _STATISTIC})
_SOFTMAX = Signature({"x": _FLOATS}, {"out": _FLOATS})
_SOFTMAX_BACKWARD = Signature({"x": _FLOATS, "grad": _FLOATS}, {"out": _FLOATS})
_CLASSES = {"x": _FLOATS, "target": _INDEX, "ignore_index": _NUMBER}
_SMOOTHED = _CLASSES | {"label_smoothing": _optional(_NUMBER)}
_CLASS_WEIGHT = Role(TABLE, optional=True, axes=1)
_PICKED = {"x": Role(TABLE, axes=2), "target": _INDICES, "ignore_index": _NUMBER, "weight": _CLASS_WEIGHT}
_SHARES = {"grad": _SHARED, "count": _optional(_SHARED)}
_LAYER_NORM = Signature(
    {"x": _FLOATS, "weight": _WEIGHT, "bias": _WEIGHT, "eps": _NUMBER},
    {"out": _FLOATS, "mean": _STATISTIC, "rstd": _STATISTIC},
)
_RMS_NORM = Signature({"x": _FLOATS, "weight": _WEIGHT, "eps": _NUMBER}, {"out": _FLOATS, "rstd": _STATISTIC})
# `more` is added to the result. `twin` is that result again, for a residual of another dtype. `normed` is the forward
# pass's result, for which alone `bias` is read.
_NORM_BACKWARD = Signature(
    {
        "x": _FLOATS,
        "grad": _FLOATS,
        "mean": _optional(_STATISTIC),
        "rstd": _STATISTIC,
        "weight": _WEIGHT,
        "more": _optional(_FLOATS),
        "bias": _WEIGHT,
        "offset": _optional(_NUMBER),
    },
    {"out": _FLOATS, "twin": _optional(_FLOATS), "normed": _optional(_FLOATS)},
)

ARRAY_FUNCTIONS = (
    *("sum", "mean", "var", "amax", "amin", "argmax", "argmin", "softmax", "log_softmax"),
    *("rms_norm", "add_rms_norm", "layer_norm", "cross_entropy"),
)

SIGNATURES: dict[str, Signature] = {
    **dict.fromkeys(("sum", "prod"), _TOTAL),
    **dict.fromkeys(("any", "all"), _TRUTH),
    **dict.fromkeys(("amax", "amin"), _EXTREME),
    **dict.fromkeys(("argmax", "argmin"), _POSITION),
    **dict.fromkeys(("max", "min"), _BOTH),
    **dict.fromkeys(("var", "std"), _SPREAD),
    **dict.fromkeys(("norm", "logsumexp"), Signature({"x": _FLOATS}, {"out": _FLOAT})),
    "mean": Signature({"x": _ANY}, {"out": _FLOAT}),
    **dict.fromkeys(("softmax", "log_softmax"), _SOFTMAX),
    **dict.fromkeys(("softmax_backward", "log_softmax_backward"), _SOFTMAX_BACKWARD),  # x is the forward result.
    "layer_norm": _LAYER_NORM,
    "rms_norm": _RMS_NORM,
    # These two add `offset` to the weight, as Gemma does.
    "offset_layer_norm": _LAYER_NORM._replace(inputs=_LAYER_NORM.inputs | {"offset": _NUMBER}),
    "offset_rms_norm": _RMS_NORM._replace(inputs=_RMS_NORM.inputs | {"offset": _NUMBER}),
    "add_rms_norm": Signature(
        {"x": _FLOATS, "residual": _FLOATS, "weight": _WEIGHT, "eps": _NUMBER},
        {"out": _FLOATS, "summed": _FLOATS._replace(promoted_with="residual"), "rstd": _STATISTIC},
    ),
    # Without a mean these three are RMSNorm's. The second is the first and the third at once.
    "norm_backward": _NORM_BACKWARD,
    "norm_gradients": _NORM_BACKWARD._replace(
        outputs=_NORM_BACKWARD.outputs | {"of_weight": _WEIGHT, "of_bias": _WEIGHT}
    ),
    "norm_parameters_backward": Signature(
        {"x": _FLOATS, "grad": _FLOATS, "mean": _WEIGHT, "rstd": Role(COLUMN)}, {"out": _FLOAT, "bias": _FLOAT}
    ),
    "cross_entropy": Signature(_SMOOTHED, {"out": _FLOAT, "top": _STATISTIC, "log_total": _STATISTIC}, ordered=True),
    "cross_entropy_backward": Signature(
        _SMOOTHED | {"top": _STATISTIC, "log_total": _STATISTIC} | _SHARES,
        {"out": _FLOATS},
        reduces=False,
        ordered=True,
    ),
    **dict.fromkeys(
        ("sum_loss", "mean_loss"), Signature(_CLASSES | {"target": _INDICES}, {"out": _FLOAT, "count": _STATISTIC})
    ),
    # The row of these three is the batch.
    **dict.fromkeys(("nll_sum", "nll_mean"), Signature(_PICKED, {"out": _FLOAT, "count": _FLOAT}, ordered=True)),
    "nll_each": Signature(_PICKED, {"out": _FLOATS}, reduces=False, ordered=True),
    "nll_backward": Signature(
        _CLASSES | {"weight": _CLASS_WEIGHT} | _SHARES, {"out": _FLOATS}, reduces=False, ordered=True
    ),
    "embedding": Signature(  # It needs its output to be given.
        {"x": Role(TABLE, "any", axes=2), "indices": _INDEX}, {"out": _ANY}, reduces=False, ordered=True
    ),
    "first_outside": Signature(
        {"x": _INDICES, "size": _NUMBER, "ignore_index": _optional(_NUMBER)}, {"out": _INDEX}, ordered=True
    ),
}


class Request(NamedTuple):
    """What an array function asks for. `dtype` is the first result's, and `outputs` counts those to be allocated."""

    function: str
    axis: Any = None
    keepdims: bool | None = None  # None lets a given output have either shape
    dtype: DType | None = None
    outputs: int = 1


class RowArguments(Arguments):
    """The arguments of a function of rows, which is a reduction or a conversion to or from a quantized format."""

    values: dict[str, Any]
    rows: int
    size: int
    signature: Signature

    @classmethod
    def from_call(cls, call: Call, request: Any) -> Self:
        """The arguments of an array function's call, whose values after the inputs are outputs, or one None."""
        self = object.__new__(cls)
        self._ask(request)
        self._bind(call)
        self._read(call, len(call.items))
        return self

    def _ask(self, request: Any) -> None:
        """Takes the subclass's own kind of request, which names a `function`."""
        self.function = self.builtin_function = request.function
        self.fixed_function = Fixed(request.function, request.function)


class ReductionArguments(RowArguments):
    """The function named `function`, of each row of `x`. A row lies along `axis`: one, several, or None for all.

    `inputs` are the function's others, by their names in the array function. `out` may be a tuple.

    Kernels see each array as (kept axes..., reduced axes...), with stride 0 where it repeats, and with as few axes as
    the strides allow. `kept` counts the former. There are `rows` rows of `size` elements. `values` has every input and
    output by name, and None for one that is left out.

    `divisibility` and `alignment` state what the operands have, as in `TensorAttributes`: one number, or one by name.
    """

    name = "reduction"

    # Tilewright's own kernels also read these.
    roles: dict[str, Role]
    shape: tuple[int, ...]
    lines_span_rows: bool  # Neighbors in memory belong to neighboring rows, not to one row.
    line_axis: int  # Vector loads and stores go along this axis.
    line_strides: dict[str, int | None]  # It has each operand's stride along that axis, if that is 0 or 1.

    def __init__(
        self,
        function: str,
        x: Any,
        out: Any,
        *,
        axis: Any,
        divisibility: Stated = None,
        alignment: Stated = None,
        **inputs: Any,
    ) -> None:
        if not isinstance(function, str) or function not in ARRAY_FUNCTIONS:  # The rest rely on their callers' checks.
            raise ArgumentError(f"function is {function!r}; it must be one of {', '.join(ARRAY_FUNCTIONS)}")
        self._ask(Request(function, as_axes(axis)))
        signature = self.signature
        if unknown := inputs.keys() - signature.inputs.keys():
            raise ArgumentTypeError(f"{function} takes {', '.join(signature.inputs)}, not {', '.join(sorted(unknown))}")
        outputs = require_outputs(out if isinstance(out, tuple | list) else (out,))
        if len(outputs) > len(signature.outputs):
            raise ArgumentError(f"out has {len(outputs)} arrays, and {function} gives {', '.join(signature.outputs)}")
        values = x, *map(inputs.get, list(signature.inputs)[1:]), *outputs
        self._build(values, [*signature.inputs, *signature.outputs][: len(values)], divisibility, alignment)

    @property
    def x(self) -> View:
        """The first input."""
        return self.operands["x"]

    @property
    def out(self) -> View:
        """The first output."""
        return self.operands["out"]

    def _ask(self, request: Request) -> None:
        super()._ask(request)
        self._request, self.signature = request, SIGNATURES[request.function]

    def _settings_key(self) -> Hashable:
        return self._request.function, self._request.axis

    def _read(self, call: Call, count: int) -> None:
        signature, first = self.signature, len(self.signature.inputs)
        self.roles = roles = signature.inputs | signature.outputs
        inputs = [checked_operand(call, slot, role) for slot, role in enumerate(signature.inputs.values())]
        leader = next(slot for slot, role in enumerate(roles.values()) if role.extent == FULL)
        domain = _Domain(array_at(call, leader).shape, call.names[leader], self._request.axis)
        if signature.needs_elements and not math.prod(domain.reduced_shape):
            raise ArgumentError(f"{self.function} needs elements, and {domain} has none along axes {domain.reduced}")
        items = inputs + self._read_outputs(call, count, domain)
        if signature.needs_elements:
            _require_room(self.function, items[0].dtype, items[first].dtype, math.prod(domain.reduced_shape))
        elif self.function == "sum" and self._request.dtype is None:
            _require_room_for_sum(items[0].dtype, items[first].dtype, math.prod(domain.reduced_shape))
        self.output_slots = range(first, len(items))
        self.is_empty = all(x is None or 0 in x.shape for x in items[first:])

        self.values = dict.fromkeys(roles) | dict(zip(roles, items, strict=False))
        spread = {
            name: domain.spread(x, roles[name], call.names[x.slot])
            for name, x in self.values.items()
            if type(x) is View and roles[name].extent != TABLE
        }
        lead = spread[list(roles)[leader]]
        merged, self.kept = merge_groups(list(spread.values()), lead, domain.kept, domain.reduced, signature.ordered)
        self.values.update(zip(spread, merged, strict=True))
        self.operands = {name: x for name, x in self.values.items() if type(x) is View}
        self._describe(self.operands[list(roles)[leader]])

    def _read_outputs(self, call: Call, count: int, domain: "_Domain") -> list[View]:
        request, roles, first = self._request, list(self.signature.outputs.values()), len(self.signature.inputs)
        source, wanted = call.items[0].dtype, request.dtype
        if wanted is not None and not _holds(roles[0], wanted):
            raise ArgumentTypeError(f"the result of {self.function} cannot be {wanted}; it holds {roles[0].holds}")
        if call.items[first] is None and count == first + 1:
            result, *others = self.signature.results(call.items, domain.shape, request.axis, request.keepdims)
            if not _holds(roles[0], dtype := wanted or result.dtype):
                raise ArgumentTypeError(f"{call.names[0]} is {source}; pass a float dtype= to take its {self.function}")
            return [call.allocate(*x) for x in (result._replace(dtype=dtype), *others)[: request.outputs]]
        outputs = [checked_operand(call, slot, role) for slot, role in zip(range(first, count), roles, strict=False)]
        if wanted not in (None, outputs[0].dtype):
            raise ArgumentTypeError(f"out is {outputs[0].dtype}, and the dtype asked for is {wanted}")
        in_step = [slot for slot, role in enumerate(self.signature.inputs.values()) if role.extent == FULL]
        for out, role in zip(outputs, roles, strict=False):
            if out is None:
                continue
            if wanted is None and role.dtype(source).is_float and not out.dtype.is_float:
                raise ArgumentTypeError(f"out is {out.dtype} and cannot hold a {role.dtype(source)} result")
            keeps = len(out.shape) == len(domain.shape) if request.keepdims is None else request.keepdims
            check_output(call, out, domain.shape_for(role, keeps), in_step if role.extent == FULL else ())
        return outputs

    def _describe(self, leader: View) -> None:
        shape, strides, kept = leader.shape, leader.strides, self.kept
        self.shape, self.rows, self.size = shape, math.prod(shape[:kept]), math.prod(shape[kept:])
        self.lines_span_rows = self.rows > 1 and (self.size == 1 or 0 < abs(strides[kept - 1]) < abs(strides[-1]))
        self.line_axis = axis = kept - 1 if self.lines_span_rows else len(shape) - 1
        self.line_strides = {
            name: 1 if shape[axis] == 1 else x.strides[axis] if x.strides[axis] in (0, 1) else None
            for name, x in self.operands.items()
            if self.roles[name].extent != TABLE
        }
        types = tuple([(name, x.dtype) for name, x in self.values.items() if x is not None])
        self.kind = self.name, self.function, types, kept, len(shape), axis, tuple(self.line_strides.values())


class _Domain:
    """The shape that the function ranges over, with its axes sorted into kept and reduced ones."""

    def __init__(self, shape: tuple[int, ...], name: str, axis: Any) -> None:
        self.shape, self._name, self.reduced = shape, name, axes_named(axis, len(shape), name)
        self.kept = tuple(x for x in range(len(shape)) if x not in self.reduced)
        self.reduced_shape = tuple(shape[x] for x in self.reduced)

    def shape_for(self, role: Role, keepdims: bool | None) -> tuple[int, ...]:
        return _spanning(self.shape, self._spanned(role), keepdims)

    def spread(self, view: View, role: Role, name: str) -> View:
        """The view with every axis of the domain."""
        strides, spanned = [0] * len(self.shape), self._spanned(role)
        if view.shape == self.shape_for(role, False):
            for axis, stride in zip(spanned, view.strides, strict=True):
                strides[axis] = stride
        elif view.shape == self.shape_for(role, True):
            strides = [stride * (axis in spanned) for axis, stride in enumerate(view.strides)]
        elif view.shape or not role.stretches:
            raise ArgumentError(f"{name} has shape {view.shape}; for {self} it must be {self.shape_for(role, False)}")
        return view.restrided(self.shape, tuple(strides))

    def _spanned(self, role: Role) -> Sequence[int]:
        return self.kept if role.extent == ROW else self.reduced if role.extent == COLUMN else range(len(self.shape))

    def __str__(self) -> str:
        return f"{self._name} of shape {self.shape}"


def reduced_shape(shape: Sequence[int], axis: Any, keepdims: bool | None) -> tuple[int, ...]:
    """The shape that has one element for each row."""
    return _spanning(shape, {*range(len(shape))}.difference(axes_named(axis, len(shape), "x")), keepdims)


def _spanning(shape: Sequence[int], axes: Container[int], keepdims: bool | None) -> tuple[int, ...]:
    return tuple(size if x in axes else 1 for x, size in enumerate(shape) if keepdims or x in axes)


def _holds(role: Role, dtype: DType) -> bool:
    return role.holds == "any" or (dtype.is_float if role.holds == "floats" else dtype.is_integer)


def _require_room(function: str, source: DType, result: DType, size: int) -> None:
    """Refuses a result's dtype in which an extreme, or its position, would wrap."""
    least, most = (0, size - 1) if function in ("argmax", "argmin") else (source.smallest, source.largest)
    if not result.is_float and not result.smallest <= least <= most <= result.largest:
        raise ArgumentTypeError(f"the result of {function} may be from {least} to {most}, which {result} cannot hold")


def _require_room_for_sum(source: DType, result: DType, size: int) -> None:
    """Refuses an `out` that is narrower than the sum's default dtype, unless `size` elements always fit in it."""
    if not result.smallest <= size * source.smallest <= size * source.largest <= result.largest:
        require_holds("out", result, SIGNATURES["sum"].outputs["out"].dtype(source), "dtype")


def checked_operand(call: Call, slot: int, role: Role) -> Any:
    """The call's value at `slot`, if it can play `role`."""
    item, name = call.items[slot], call.names[slot]
    if item is None and role.optional:
        return None
    if role.extent == NUMBER:
        if type(item) is not Scalar:
            raise ArgumentTypeError(f"{name} is {describe(call.values[slot])}; it must be a number")
        return item
    if not _holds(role, (view := array_at(call, slot)).dtype):
        raise ArgumentTypeError(f"{name} is {view.dtype}; it must hold {role.holds}")
    if role.extent == TABLE and len(view.shape) != role.axes:
        raise ArgumentError(f"{name} has shape {view.shape}; it must have {role.axes} axes")
    return view
