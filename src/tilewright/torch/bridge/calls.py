"""Runs a call that PyTorch must see: as a custom operator, as an autograd function, or under autocast.

Importing this defines every operator. `torch.compile` traces these functions, so they stay simple.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.autograd import forward_ad

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.frameworks.pytorch_private import (
    any_requires_grad,
    dispatch_modes,
    forward_ad_level,
    in_functorch,
    is_profiling,
)
from tilewright.arrays.quantized import Quantized
from tilewright.base.bounded import Choices
from tilewright.base.errors import GradientError
from tilewright.lang.keys import Opaque
from tilewright.ops.functions import freeze
from tilewright.ops.operator import Inputs, Operator, UserFunction, subscribe
from tilewright.ops.snapshots import Reader
from tilewright.runtime import dynamo
from tilewright.runtime.call import NUMBERS, as_number
from tilewright.torch.bridge import flops, registry
from tilewright.torch.bridge.autograd import DIFFERENTIABLE, Record, autograd_function, profiled
from tilewright.torch.bridge.custom_ops import CustomOp

is_casting = private.is_casting
without_autocast = private.without_autocast

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DEVICES = ("cpu", "cuda")


class _Definition:
    """All that the bridge makes of one operator."""

    def __init__(self, operator: Operator[Any]) -> None:
        self._operator, self.custom_op = operator, CustomOp(operator)
        self.apply = autograd_function(operator.name, self.custom_op.vjp)
        self.assembles = type(operator).result is not Operator.result
        self._widens_on: tuple[str, ...] | None = None  # It stays None if PyTorch cannot say.
        if operator.widens_like is not None and private.has("has_kernel_for_key"):
            name = f"aten::{operator.widens_like}"
            self._widens_on = tuple(x for x in _DEVICES if private.has_kernel_for_key(name, f"Autocast{x.upper()}"))

    def autocast(self, inputs: Inputs, settings: Any) -> tuple[Inputs, Any]:
        """Does what autocast does to PyTorch's own operator, which differs by device and version.

        It lowers the inputs of a matmul, or asks for a float32 result. The kernels then read the input as it is.
        """
        operator = self._operator
        if operator.widens_like is not None and settings.out_dtype is None and _is_cast(inputs[0]):
            if self._widens_on is None:
                private.refuse(private.NAMES["has_kernel_for_key"].path, f"{operator.name} under autocast")
            if inputs[0].device.type in self._widens_on:
                settings = settings._replace(out_dtype=torch.float32)
        count = operator.lowered_inputs(settings)
        return (*map(lowered, inputs[:count]), *inputs[count:]), settings


_definitions: dict[str, _Definition] = {}
_records: Choices[Any, Record] = Choices(4096)  # By `_signature`. A call that finds one has passed the checks before.


def call(operator: Operator[Any], inputs: Inputs, out: Any, settings: Any, function: UserFunction) -> Any:
    """Carries out `operator.run`. A call that cannot be a node of the graph that is being traced breaks that graph."""
    is_compiling = torch.compiler.is_dynamo_compiling()
    if (out is not None or not is_compiling) and dynamo.is_tracing():
        return dynamo.untraced(operator.run, inputs, out, settings, function)
    definition = _definitions[operator.name]
    if operator.stops_gradient:
        inputs = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in inputs)
    if out is None and (is_compiling or is_casting()):
        inputs, settings = definition.autocast(inputs, operator.Settings(*settings))
    if is_compiling:
        return _compiled(operator, inputs, *_checked(operator, inputs, None, settings, function), function)
    if dispatch_modes():
        return _watched(operator, inputs, out, settings, function)
    if is_profiling():
        with profiled(operator, "", inputs):
            return _eager(operator, inputs, out, settings, function)
    return _eager(operator, inputs, out, settings, function)


def _checked(operator: Operator[Any], inputs: Inputs, out: Any, settings: Any, function: Any) -> tuple[Any, int | None]:
    """Returns the named settings, and the position of the first input that needs a gradient, if one does."""
    settings = operator.Settings(*settings)
    obstacle = operator.obstacle(inputs, settings)
    if obstacle is None and out is not None:
        obstacle = "a call with out="
    elif obstacle is None and function is not None and not operator.differentiates_functions:
        obstacle = "a call with an epilogue"
    needed = _needing_gradient(operator, inputs, settings, obstacle)
    if needed is not None:
        settings = operator.for_gradients(settings, [isinstance(x, torch.Tensor) and x.requires_grad for x in inputs])
    return settings, needed


def _compiled(operator: Operator[Any], inputs: Inputs, settings: Any, needed: Any, function: UserFunction) -> Any:
    """Adds the call to the graph that `torch.compile` is tracing."""
    import tilewright.torch.bridge.capture as capture

    custom_op, key, obstacle = _definitions[operator.name].custom_op, None, None
    packed, layout = custom_op.pack(inputs, settings, needed is not None)
    if packed.obstacle is not None:
        obstacle = f"a graph cannot hold a {packed.obstacle}"
    elif function is not None:
        key, obstacle = capture.key_for(function, operator.function_name)
    if obstacle is not None:
        capture.explain_break(f"In a call of tilewright.{operator.name}, {obstacle}")
        return dynamo.untraced(operator.run, inputs, None, settings, function)
    return _result(operator, *custom_op(packed, layout, key, inputs, settings), inputs, settings, function, needed)


def _watched(operator: Operator[Any], inputs: Inputs, out: Any, settings: Any, function: UserFunction) -> Any:
    """Shows the call to a dispatch mode: a tracer, fake tensors, a FLOP counter or a selective checkpoint."""
    custom_op = _definitions[operator.name].custom_op
    flops.publish()
    named, needed = _checked(operator, inputs, out, settings, function)
    packed, layout = custom_op.pack(inputs, named, needed is not None)
    if out is not None or packed.obstacle is not None:
        returned = _eager(operator, inputs, out, settings, function)
        custom_op.count(inputs, named)
        return returned
    frozen = None if function is None else freeze(function, operator.function_name, _SYMBOLS)
    outputs, count = custom_op(packed, layout, None if frozen is None else registry.key_now(frozen), inputs, named)
    return _result(operator, outputs, count, inputs, named, function, needed)


def _eager(operator: Operator[Any], inputs: Inputs, out: Any, settings: Any, function: UserFunction) -> Any:
    """Makes a call that is no node."""
    signature = None if out is not None else _signature(operator, inputs, settings, function)
    try:
        record = _records.get(signature)
    except TypeError:  # A setting is a list, or is wrong.
        signature = record = None
    needed, apply = None, _definitions[operator.name].apply
    if record is None:
        settings, needed = _checked(operator, inputs, out, settings, function)
        if needed is None:
            with without_autocast():
                return operator.evaluate(inputs, out, settings, function)
        _require_tensors(operator, inputs, settings, needed)
        record = Record(operator.bind(function) if signature is None else signature[0], inputs, settings)
        record.is_kept = signature is not None and type(record.operator.key) is not Opaque
    if is_casting():
        with without_autocast():
            outputs = apply(record, *inputs)
    else:
        outputs = apply(record, *inputs)
    returned = _result(operator, outputs, record.results, inputs, record.settings, function, needed)
    if needed is not None and record.is_kept:
        _records[signature] = record
    return returned


def _signature(operator: Operator[Any], inputs: Inputs, settings: Any, function: UserFunction) -> Inputs | None:
    """Returns all that the checks and a `Record` depend on, or None unless this is a plain call with a gradient."""
    if not torch.is_grad_enabled() or not any_requires_grad(*inputs) or forward_ad_level() >= 0 or in_functorch():
        return None
    parts: list[Any] = []
    for x in inputs:
        if type(x) in _PLAIN:
            parts += x.shape, x.stride(), x.dtype, x.requires_grad
        elif x is None or type(x) in NUMBERS:
            parts.append(repr(x))  # 1, 1.0 and True differ, as do 0.0 and -0.0.
        else:
            return None
    return operator if function is None else operator.bind(function), settings, *parts


def _result(
    operator: Operator[Any], outputs: Any, count: int, inputs: Inputs, settings: Any, function: Any, needed: int | None
) -> Any:
    """Returns what the caller gets of the outputs, of which `count` are results. It asks nothing of the function."""
    if needed is not None and not any(x.dtype in DIFFERENTIABLE for x in outputs[:count]):
        raise _no_gradient(_name_of(operator, inputs, settings, needed), f"a result of {_dtype_name(outputs[0])}")
    if _definitions[operator.name].assembles and (function is None or count == 1):
        return operator.result(outputs, inputs, settings)
    return outputs[0] if count == 1 else tuple(outputs[:count])


class _SymbolReader(Reader):
    """Fixes the symbolic sizes that a function captures under `make_fx` or `torch.export`. They are compiled in."""

    _KINDS: ClassVar = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}

    def kind(self, x: Any) -> type:
        return self._KINDS.get(type(x), type(x))

    def constant(self, x: Any) -> Any:
        return self._KINDS[type(x)](x) if type(x) in self._KINDS else x


_SYMBOLS = _SymbolReader()


def _needing_gradient(operator: Operator[Any], inputs: Inputs, settings: Any, obstacle: str | None) -> int | None:
    """Returns the position of the first input that needs a gradient, and refuses a gradient that cannot be given."""
    needed = None
    for slot, x in enumerate(inputs):
        for tensor in _tensors_in(x):
            if forward_ad_level() >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
                name = _name_of(operator, inputs, settings, slot)
                raise GradientError(
                    f"{name} needs a gradient in forward mode, and Tilewright has only the reverse mode"
                )
            if tensor.requires_grad and torch.is_grad_enabled():
                if in_functorch():
                    obstacle = "a call inside torch.func"
                elif obstacle is None and tensor is not x:
                    obstacle = "a Quantized"
                elif obstacle is None and tensor.dtype not in DIFFERENTIABLE:
                    obstacle = f"a tensor of {_dtype_name(tensor)}"
                if obstacle is not None:
                    name = _name_of(operator, inputs, settings, slot)
                    part = "" if tensor is x else ".scales" if tensor is x.scales else ".values"
                    raise _no_gradient(name + part, obstacle)
                needed = slot if needed is None else needed
    return needed


def _tensors_in(x: Any) -> Sequence[torch.Tensor]:
    if isinstance(x, Quantized):
        return [part for part in (x.values, x.scales) if isinstance(part, torch.Tensor)]
    return (x,) if isinstance(x, torch.Tensor) else ()


def _require_tensors(operator: Operator[Any], inputs: Inputs, settings: Any, needed: int) -> None:
    """Refuses a gradient beside an input that is neither a tensor nor a number, since autograd cannot save it."""
    for slot, x in enumerate(inputs):
        if x is not None and not isinstance(x, (torch.Tensor, Quantized)) and as_number(x) is None:
            names = operator.input_names(settings, len(inputs))
            raise _no_gradient(names[needed], f"a call whose {names[slot]} is not a tensor")


def _no_gradient(name: str, obstacle: str) -> GradientError:
    remedy = f"call it under torch.no_grad() or pass {name}.detach()"
    return GradientError(f"{name} needs a gradient, and {obstacle} has none; {remedy}")


def _name_of(operator: Operator[Any], inputs: Inputs, settings: Any, slot: int) -> str:
    return operator.input_names(settings, len(inputs))[slot]


def _dtype_name(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def lowered(x: Any) -> Any:
    """Returns `x` as autocast gives it to a matmul."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if _is_cast(x) else x


def _is_cast(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.dtype not in _ELIGIBLE:
        return False
    return bool(x.device.type in _DEVICES and torch.is_autocast_enabled(x.device.type))


def _define(operator: Operator[Any]) -> None:
    _definitions[operator.name] = _Definition(operator)
    flops.publish()


subscribe(_define)
