"""Operators that apply a function to each element."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

import tilewright.kernels.pointwise  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View, contiguous_strides
from tilewright.catalog.arguments.axes import broadcast_shapes
from tilewright.catalog.selection import plan_of
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, PointwiseArguments
from tilewright.lang.conversions import working
from tilewright.lang.keys import key_of
from tilewright.lang.trace import current
from tilewright.lang.values import Value, cast, where
from tilewright.runtime.call import Call, part_of
from tilewright.runtime.plans import Plan
from tilewright.torch.takeover import rules
from tilewright.torch.takeover.entries import Decline, Entry, Job, Layout, Read, require, schema_of
from tilewright.torch.takeover.rules import BOOL, FLOAT, INTEGER, OURS, class_of, dtype_of, kind_of

ANY, NUMBERS, FLOATS = (BOOL, INTEGER, FLOAT), (INTEGER, FLOAT), (FLOAT,)
BITS, INTEGERS = (BOOL, INTEGER), (INTEGER,)

_PROMOTING = frozenset(("self", "other", "min", "max", "exponent"))  # These numbers take part in promotion.
_MASKS = frozenset(("condition", "mask"))
_HALVES = torch.float16, torch.bfloat16
_VALUE = "a value"  # This marks a run-time value in the settings. Other arguments stand for themselves.


class Rule(NamedTuple):
    """How an operator treats its arguments.

    Attributes:
        function: Takes them all in the schema's order. Values come in their common dtype, widened to 32 bits or more.
        takes: The kinds of dtype that tensors may have.
        gives: "common" for the common dtype, "float" if integers become floats first, or "bool".
        mixes: Whether the tensors may differ in dtype.
        converts: Whether a given output may then differ from the result too.
        precise: Whether numbers are spared a rounding to 16 bits.
        precise_on_host: The same, where only PyTorch's CPU kernel spares them.
        moves: Whether the function only chooses among its values. They are then not widened, so a NaN keeps its bits.
        layout: Whose strides the result has: "iterator", "reversed" for TensorIterator with the operands in the other
            order, "promoted" for it after a converting copy, "like" for those of the first tensor, or "contiguous".
        constants: Numbers that are compiled in.
        valid: A test of the arguments that PyTorch makes. It may depend on the signs of numbers.
    """

    function: Callable[..., Any]
    takes: Collection[int] = FLOATS
    gives: str = "common"
    mixes: bool = False
    converts: bool = True
    precise: bool = False
    precise_on_host: bool = False
    moves: bool = False
    layout: str = "iterator"
    constants: Collection[float] = ()
    valid: Callable[..., bool] | None = None


def pointwise(name: str, *fields: Any, **named_fields: Any) -> Entry:
    """The entry for an overload and the fields of its `Rule`."""
    rule, schema = Rule(*fields, **named_fields), schema_of(name)
    arguments = [] if schema is None else schema.arguments
    types = [str(x.type).removeprefix("Optional[").removesuffix("]") for x in arguments]
    positions = {x.name: position for position, x in enumerate(arguments)}
    required = sum(not x.has_default_value() for x in arguments)
    defaults = [x.default_value for x in arguments]

    def is_constant(number: Any) -> bool:
        return number in rule.constants and type(number) is not complex

    def read(*args: Any, **kwargs: Any) -> Read:
        settings, values = [], []
        for position, x in (*enumerate(args), *[(positions[key], x) for key, x in kwargs.items()]):
            kind = types[position]
            if x is not None and (kind == "Tensor" or (kind in ("number", "float") and not is_constant(x))):
                values.append(x)
                settings.append((position, _VALUE, kind == "Tensor" or class_of(x)))
            else:
                settings.append((position, x, False))
        return tuple(settings), tuple(values)

    def prepare(settings: Any, *values: Any) -> Job:
        template = defaults.copy()
        for position, x, _ in settings or [(position, _VALUE, True) for position in range(required)]:
            template[position] = x
        slots = [position for position, x in enumerate(template) if x is _VALUE]
        roles = [(arguments[position].name, types[position] == "Tensor") for position in slots]
        return _job(rule, tuple(template), roles, values)

    return Entry(name, read, prepare, required if set(types[:required]) == {"Tensor"} else -1)


def _job(rule: Rule, template: tuple[Any, ...], roles: Sequence[tuple[str, bool]], values: tuple[Any, ...]) -> Job:
    """`roles` has each value's name, and whether the schema makes it a tensor, which may still come as a number."""
    if rule.valid is not None:
        require(rule.valid(*_filled(template, values)), "the arguments are not valid together")
    masks = tuple(name in _MASKS for name, _ in roles)
    common = _common_dtype(rule, roles, values)
    result = torch.bool if rule.gives == "bool" else common
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    if rule.precise and common in _HALVES and tensors[0].is_cpu:  # PyTorch keeps its precision here.
        require(all(x.dim() or x.dtype is common for x in tensors), "a 0-d tensor of another dtype is not supported")
    shape: Any = ()
    for tensor in tensors:
        require((shape := broadcast_shapes(shape, tuple(tensor.shape))) is not None, "the shapes do not broadcast")
    operands = [x for x, (name, is_tensor) in zip(values, roles, strict=True) if is_tensor or name == "other"]
    layout = Layout(shape, _strides(rule, shape, operands, common), result)
    precise = rule.precise or (rule.precise_on_host and tensors[0].is_cpu)
    exact = tuple(precise and not isinstance(x, torch.Tensor) for x in values)
    function, key = _traced(rule.function, template, masks, exact, OURS[common], OURS[result], rule.moves)

    def plan(call: Call, *items: Any) -> Plan:
        return plan_pointwise(ElementwiseArguments, call, items[:-1], items[-1], function, key, items[-1].dtype)

    by_default = kind_of(common) == FLOAT and not any(x.is_floating_point() for x in tensors)
    return Job([layout], plan, range(len(values)), rule.mixes and rule.converts, by_default)


def _common_dtype(rule: Rule, roles: Sequence[tuple[str, bool]], values: tuple[Any, ...]) -> Any:
    promoting, tensors = [], set()
    for x, (name, is_tensor) in zip(values, roles, strict=True):
        if name in _MASKS:
            require(dtype_of(x) is torch.bool, "the mask is not of bools")
        elif is_tensor or name in _PROMOTING:
            promoting.append(x)
            tensors |= {x.dtype} if isinstance(x, torch.Tensor) else set()
    common = rules.common_dtype(promoting)
    for dtype in (*tensors, common):
        if kind_of(dtype) not in rule.takes:
            raise Decline(f"{dtype} is not supported")
    require(rule.mixes or len(tensors) == 1, "the tensors differ in dtype")
    for x, (name, is_tensor) in zip(values, roles, strict=True):
        if not isinstance(x, torch.Tensor) and name not in _MASKS:
            fits = kind_of(dtype_of(x)) <= kind_of(common) and (type(x) is bool) <= (common is torch.bool)
            require(fits, "a number is of another kind than the tensors")
            if not is_tensor:
                rules.require_fit(x, common)
    return torch.float32 if rule.gives == "float" and kind_of(common) != FLOAT else common


def _strides(rule: Rule, shape: tuple[int, ...], operands: Sequence[Any], common: torch.dtype) -> tuple[int, ...]:
    if rule.layout == "contiguous":
        return contiguous_strides(shape)
    if rule.layout == "like":
        return rules.in_format(operands[0], None)
    converts, geometries = rule.function is not where, []  # On the host, TensorIterator promotes by copying.
    for x in operands:
        own, steps = rules.geometry_of(x)
        is_converted = own and (x.is_cpu or rule.layout == "promoted") and x.dtype is not common and converts
        geometries.append((own, rules.preserved(own, steps) if is_converted else steps))
    return rules.iterated(shape, geometries[:: -1 if rule.layout == "reversed" else 1])


def _filled(template: tuple[Any, ...], values: Sequence[Any]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if x is _VALUE else x for x in template]


@functools.lru_cache(4096)
def _traced(
    function: Callable[..., Any],
    template: tuple[Any, ...],
    masks: tuple[bool, ...],
    exact: tuple[bool, ...],
    common: DType,
    result: DType,
    moves: bool,
) -> tuple[Callable[..., Value], Any]:
    """The function as a kernel applies it, rounding once, and its key."""
    wide = common if moves else working(common)

    def of_elements(*elements: Value) -> Value:
        current().result_dtype = result
        widened = [
            x if is_mask else cast(x if is_exact else cast(x, common), wide)
            for x, is_mask, is_exact in zip(elements, masks, exact, strict=True)
        ]
        return cast(function(*_filled(template, widened)), result)

    return of_elements, key_of(of_elements, "function")


def plan_pointwise(operation: type[PointwiseArguments], call: Call, inputs: Any, out: View, *function: Any) -> Plan:
    """The plan that writes a function of some of a call's items to a view of another."""
    arguments = operation.from_call(part_of(call, *inputs, out), len(inputs), *function)
    arguments.output_slots = [out.slot]
    return plan_of(arguments, call)
