"""An operator's place in the autograd graph. Eager calls and custom operators share `Record`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.frameworks.pytorch import FRAMEWORK, FROM_TORCH
from tilewright.arrays.frameworks.pytorch_private import (
    dispatch_modes,
    is_batched,
    is_casting,
    is_legacy_batched,
    is_profiling,
    is_zero_tensor,
    without_autocast,
)
from tilewright.arrays.quantized import Quantized
from tilewright.base.errors import GradientError
from tilewright.ops.arrays import Arrays
from tilewright.ops.operator import Backward, Composite, Inputs, Operator
from tilewright.runtime import builds, dynamo
from tilewright.runtime.call import Allocation
from tilewright.runtime.replays import replayed
from tilewright.torch.bridge.layouts import Node, Packed
from tilewright.torch.bridge.rehearsal import MetaRehearsal, gradients_like

DIFFERENTIABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

Tensors = Sequence[torch.Tensor | None]
Vjp = Callable[["Record", Backward[Any]], Tensors]

_ARRAYS = (torch.Tensor, Quantized)


class Record:
    """What a backward pass knows of a call beside the saved tensors. Eager calls that are alike share one.

    Attributes:
        operator: The operator, bound to any function.
        training: Whether the forward pass gave what the backward pass reads.
        needed, wanted, numbers, shapes: Each has an item for each input; see `Backward`.
        results: How many of the outputs are results.
        is_kept: Whether later calls will share it.
        key: The key of the function, if the call is a node.
    """

    def __init__(self, operator: Operator[Any], inputs: Inputs, settings: Any, training: bool = True) -> None:
        self.operator, self.settings, self.training = operator, settings, training
        self.needed = [isinstance(x, torch.Tensor) and x.requires_grad for x in inputs]
        self.numbers, self.shapes = tuple([None if isinstance(x, _ARRAYS) else x for x in inputs]), shapes_of(inputs)
        wanted = [_gradient_of(operator, x) if need else None for x, need in zip(inputs, self.needed, strict=True)]
        self._is_shared = operator.shares_first_gradient and _have_one_dtype(*wanted[:2])
        self.wanted = (wanted[0], None, *wanted[2:]) if self._is_shared else tuple(wanted)
        self.key: str | None = None
        self.results, self.is_kept = 0, False
        self._without_gradient: Sequence[int] = ()
        self._saved: Sequence[int] | None = None  # These are positions among the inputs and outputs, or -1 for None.

    def forward(self, _: Framework, inputs: Inputs) -> Arrays:
        return self.operator.forward(inputs, self.settings, True)

    def vjp(self, framework: Framework, arrays: Inputs) -> Arrays:
        """Takes the results' gradients and then the saved arrays."""
        gradients, saved = arrays[: self.results], arrays[self.results :]
        return self.operator.vjp(Backward(self.wanted, gradients, saved, self.numbers, self.settings, framework))

    def rehearse(self, *inputs: Any) -> None:
        """Runs both passes on stand-ins."""
        outputs, operator = self.forward(FRAMEWORK, inputs), self.operator
        gradients = gradients_like(outputs[: operator.result_count(inputs, self.settings)])
        saved = operator.save(self.needed, inputs, outputs, self.settings)
        operator.vjp(Backward(self.wanted, gradients, saved, self.numbers, self.settings, FRAMEWORK))

    def remember(self, ctx: Any, inputs: Inputs, outputs: Sequence[torch.Tensor]) -> None:
        """Keeps what the backward pass needs."""
        ctx.record, ctx.saved_layout = self, None
        ctx.set_materialize_grads(False)
        if not self.results:
            count = self.operator.result_count(inputs, self.settings)
            self._without_gradient = [i for i, x in enumerate(outputs) if i >= count or x.dtype not in DIFFERENTIABLE]
            self.results = count
        if self._without_gradient:
            ctx.mark_non_differentiable(*[outputs[i] for i in self._without_gradient])
        known = (*inputs, *outputs, None)
        if self._saved is not None:
            ctx.save_for_backward(*[known[i] for i in self._saved])
        elif self.training:
            saved = self.operator.save(self.needed, inputs, outputs, self.settings)
            if Quantized in map(type, saved):
                packed = Packed()
                node = Node(*packed.arguments(packed.text(tuple(saved))))
                ctx.saved_layout, saved = node._replace(tensors=()), node.tensors
            else:
                self._saved = _positions(saved, known)
            ctx.save_for_backward(*saved)

    def propagate(self, ctx: Any, gradients: Tensors, vjp: Vjp | None = None) -> Tensors:
        """Returns a gradient or None for each input. Unless `vjp` finds them, the pass takes its warm path."""
        operator = self.operator
        if torch.is_grad_enabled():
            raise GradientError(
                f"{operator.name} has no second derivative, so its backward pass refuses create_graph=True"
            )
        if not self.training:
            raise GradientError(f"{operator.name} was traced without gradients; trace it again with them on")
        given = [None if x is None else in_memory(x, vjp is not None) for x in gradients[: self.results]]
        if given[0] is None and all(x is None for x in given):
            return (None,) * len(self.wanted)
        saved = ctx.saved_tensors  # A checkpoint recomputes here, under the autocast that it recorded.
        if ctx.saved_layout is not None:
            saved = ctx.saved_layout.unpacked(saved)
        if operator.frozen is not None:
            operator.require_unchanged()
        if vjp is None and not is_casting():
            found = replayed((self, True) if self.is_kept else None, FRAMEWORK, (*given, *saved), self.vjp)
        else:
            with without_autocast():
                backward = Backward(self.wanted, given, saved, self.numbers, self.settings, FRAMEWORK)
                found = operator.vjp(backward) if vjp is None else vjp(self, backward)
        if self._is_shared:
            found = found[0], found[0], *found[2:]
        return (*found, *[None] * (len(self.wanted) - len(found)))


def autograd_function(name: str, as_node: Vjp) -> Callable[..., Sequence[torch.Tensor]]:
    """Returns the function that makes an eager call with a gradient. It takes a `Record` and the inputs.

    A backward pass that a dispatch mode watches goes through `as_node`.
    """

    def forward(ctx: Any, record: Record, *inputs: Any) -> tuple[torch.Tensor, ...]:
        key = record if record.is_kept else None
        if record.results and not builds.are_running():
            outputs = tuple(replayed(key, FRAMEWORK, inputs, record.forward))
        else:  # This is the first such call, or its best kernels may still be compiling.
            rehearsal = MetaRehearsal(record.rehearse, inputs, isinstance(record.operator, Composite))
            outputs = tuple(rehearsal.around(replayed, key, FRAMEWORK, inputs, record.forward))
        record.remember(ctx, inputs, outputs)
        return outputs

    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        if dynamo.MODULE in sys.modules and dynamo.is_tracing():
            return dynamo.untraced(backward, ctx, *gradients)
        record: Record = ctx.record
        if dispatch_modes():
            return None, *record.propagate(ctx, gradients, as_node)
        if not is_profiling():
            return None, *record.propagate(ctx, gradients)
        with profiled(record.operator, "_backward", gradients):
            return None, *record.propagate(ctx, gradients)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return bare_apply(type(f"Tilewright{name.title().replace('_', '')}", (torch.autograd.Function,), methods))


def bare_apply(function: Any) -> Callable[..., Any]:
    """`Function.apply` adds only what `torch.func` needs, whose calls are kept away wherever PyTorch can tell them."""
    owner: Any = super(torch.autograd.Function, function) if private.has("in_functorch") else function
    return owner.apply  # type: ignore[no-any-return]


def shapes_of(inputs: Inputs) -> list[Any]:
    """Returns the shape of each array, and None for the other inputs."""
    return [getattr(x, "shape", None) for x in inputs]


def profiled(operator: Operator[Any], suffix: str, values: Sequence[Any]) -> Any:
    """Returns the profiler's range for an eager pass, under the name that its custom operator has."""
    shown = [x.values if type(x) is Quantized else x for x in values]
    return private.record_function(f"{operator.namespace}::{operator.name}{suffix}", shown)


def _positions(chosen: Sequence[Any], known: Sequence[Any]) -> list[int] | None:
    """Returns where each of `chosen` is in `known`, unless one is missing there or a tensor comes twice."""
    tensors = [(id(x), position) for position, x in enumerate(known) if isinstance(x, torch.Tensor)]
    positions = dict([*tensors, (id(None), -1)])
    if len(positions) <= len(tensors) or not all(id(x) in positions for x in chosen):
        return None
    return [positions[id(x)] for x in chosen]


def _have_one_dtype(first: Allocation | None, second: Allocation | None) -> bool:
    return first is not None and second is not None and first.dtype is second.dtype


def _gradient_of(operator: Operator[Any], x: torch.Tensor) -> Allocation:
    return Allocation(tuple(x.shape), FROM_TORCH[x.dtype], operator.gradient_order(x.stride()))


def in_memory(gradient: torch.Tensor, may_be_batched: bool = False) -> torch.Tensor:
    """Some of PyTorch's own gradients are sparse, lazily negated, or zeros with no memory. Kernels take no batches."""
    if not may_be_batched and (is_legacy_batched(gradient) or is_batched(gradient)):
        raise GradientError(
            "Tilewright's backward passes take one gradient at a time, and vectorize=True, is_grads_batched=True or "
            "vmap has given a batch of them; ask for each by itself, or call restore_ on an optimized model"
        )
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient.clone() if gradient.is_neg() or is_zero_tensor(gradient) else gradient
