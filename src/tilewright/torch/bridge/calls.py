"""Runs a call that PyTorch must see: as a custom operator, as an autograd function, or under autocast.

Importing this defines every operator. `torch.compile` traces these functions, so they stay simple.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.frameworks.pytorch_private import dispatch_modes, forward_ad_level, has_mode, in_functorch
from tilewright.arrays.quantized import Quantized
from tilewright.base.errors import GradientError
from tilewright.ops.operator import Inputs, Operator, UserFunction, subscribe
from tilewright.runtime import dynamo
from tilewright.runtime.call import as_number
from tilewright.torch.bridge.autograd import DIFFERENTIABLE, autograd_function
from tilewright.torch.bridge.custom_ops import CustomOp

is_casting = private.is_casting
without_autocast = private.without_autocast

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)
_DEVICES = ("cpu", "cuda")


class _Definition:
    """All that the bridge makes of one operator."""

    def __init__(self, operator: Operator[Any]) -> None:
        self._operator, self.custom_op = operator, CustomOp(operator)
        self.record = autograd_function(operator.name)
        self.obstacle = None if operator.has_gradient else operator.description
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


def call(operator: Operator[Any], inputs: Inputs, out: Any, settings: Any, function: UserFunction) -> Any:
    """Carries out `operator.run`. A call that cannot be a node of the graph that is being traced breaks that graph."""
    is_functional = out is None and function is None
    is_node = is_functional and _is_traced()
    if not is_node and dynamo.is_tracing():
        return dynamo.untraced(operator.run, inputs, out, settings, function)
    definition, settings = _definitions[operator.name], operator.Settings(*settings)
    if operator.stops_gradient:
        inputs = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in inputs)
    if out is None and (is_node or is_casting()):
        inputs, settings = definition.autocast(inputs, settings)
    if torch.is_grad_enabled() and any(wanted := [isinstance(x, torch.Tensor) and x.requires_grad for x in inputs]):
        settings = operator.for_gradients(settings, wanted)
    arguments = definition.custom_op.arguments(operator.flatten(inputs, settings)) if is_node else None
    if arguments is None and is_node and dynamo.is_tracing():
        return dynamo.untraced(operator.run, inputs, out, settings, function)

    obstacle = definition.obstacle
    if obstacle is None and out is not None:
        obstacle = "a call with out="
    elif obstacle is None and function is not None and not operator.differentiates_functions:
        obstacle = "a call with an epilogue"
    needed = _needing_gradient(operator, inputs, settings, obstacle)
    if arguments is not None:
        outputs = definition.custom_op(arguments, needed is not None)
    elif needed is None:
        with without_autocast():
            return operator.evaluate(inputs, out, settings, function)
    else:
        _require_tensors(operator, inputs, settings, needed)
        operator = operator.bind(function)
        with without_autocast():
            outputs = definition.record(operator, settings, *inputs)
    if needed is not None and not any(
        x.dtype in DIFFERENTIABLE for x in outputs[: operator.result_count(inputs, settings)]
    ):
        raise _no_gradient(_name_of(operator, inputs, settings, needed), f"a result of {_dtype_name(outputs[0])}")
    return operator.result(outputs, inputs, settings)


def _is_traced() -> bool:
    """Says whether the call is to become a node of a graph, or is made on fake tensors."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return bool(dispatch_modes()) and has_mode("PROXY", "FAKE", "FUNCTIONAL")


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
        if x is not None and not isinstance(x, torch.Tensor) and as_number(x) is None:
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


subscribe(_define)
