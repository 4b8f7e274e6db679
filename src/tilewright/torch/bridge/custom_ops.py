"""An operator as `torch.ops.tilewright.NAME`, and its gradient as `NAME_backward`, for graphs and dispatch modes.

All have the same arguments: the three that `layouts.py` makes, and the key of the user's function, if there is one.
"""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.frameworks.pytorch import FRAMEWORK
from tilewright.arrays.frameworks.pytorch_private import without_autocast
from tilewright.base.errors import ArgumentTypeError
from tilewright.lang.keys import Opaque
from tilewright.ops.arrays import Array, Arrays, ShapedArray, is_array
from tilewright.ops.operator import Backward, Inputs, Operator, Size
from tilewright.ops.pointwise.writes import copy_
from tilewright.runtime.call import Allocation, describe
from tilewright.runtime.replays import Pass, replayed
from tilewright.torch.bridge import flops, registry
from tilewright.torch.bridge.autograd import Record, Tensors, shapes_of
from tilewright.torch.bridge.layouts import Packed, unpacked

_PARAMETERS = "Tensor[] tensors, Scalar[] numbers, str layout, str? function"

Outputs = tuple[list[torch.Tensor], list[torch.Tensor]]  # The results, and what only the backward pass reads.


class CustomOp:
    """The nodes of one operator.

    The forward node's layout has the inputs, the settings, and whether a gradient may be needed. That of the backward
    node has the fields of a `Backward`, and then the shapes of the inputs.
    """

    def __init__(self, operator: Operator[Any]) -> None:
        self._operator, self._formula = operator, flops.FORMULAS.get(operator.name)
        self._symbolic = tuple(map(_has_sizes, operator.Settings.__annotations__.values()))
        self._required = tuple(slot for slot, kind in enumerate(operator.inputs.values()) if kind is Array)
        define = functools.partial(_define, operator.namespace)
        self._op = define(operator.name, "(Tensor[], Tensor[])", self._forward, self._fake_forward)
        if self._formula is not None:
            flops.add(self._op, self._forward_flops)
        if operator.has_gradient:
            self._backward_op = define(f"{operator.name}_backward", "Tensor[]", self._backward, _fake_backward)
            library = _library(operator.namespace)
            torch.library.register_autograd(self._op, self._propagate, setup_context=self._remember, lib=library)
            if self._formula is not None:
                flops.add(self._backward_op, self._backward_flops)

    def pack(self, inputs: Inputs, settings: Any, training: bool) -> tuple[Packed, str]:
        """Returns the forward node's arguments. `torch.compile` traces this."""
        packed = Packed()
        layout = f"({packed.text(inputs)},{packed.row(settings, self._symbolic)},{training})"
        if not packed.tensors or not all(is_array(inputs[slot]) for slot in self._required):
            packed.obstacle = packed.obstacle or "number or None in place of an array"
        return packed, layout

    def __call__(self, packed: Packed, layout: str, key: str | None) -> Outputs:
        return self._op(packed.tensors, packed.numbers, layout, key)  # type: ignore[no-any-return]

    def count(self, inputs: Inputs, settings: Any) -> None:
        """Tells the FLOP counters of a call that was no node."""
        if self._formula is not None:
            flops.record(self._op, functools.partial(self._formula, shapes_of(inputs), settings, None))

    def vjp(self, record: Record, backward: Backward[Any]) -> Tensors:
        """Runs a backward pass as a node, if it can be one."""
        packed, frozen = Packed(), record.operator.frozen
        arrays, settings = packed.text(tuple(backward[:4])), packed.row(backward.settings, self._symbolic)
        layout = f"({arrays},{settings},{packed.text(record.shapes)})"
        if packed.obstacle is not None:
            if self._formula is not None:
                count = functools.partial(self._formula, record.shapes, backward.settings, backward.wanted)
                flops.record(self._backward_op, count)
            return record.operator.vjp(backward)
        flops.publish()
        key = record.key or (frozen and registry.key_now(frozen))
        found = iter(self._backward_op(packed.tensors, packed.numbers, layout, key))
        return [x and next(found) for x in backward.wanted]

    def _bound(self, key: str | None) -> Operator[Any]:
        return self._operator if key is None else self._operator.holding(registry.find(key))

    def _read(self, tensors: Sequence[Any], numbers: Sequence[Any], layout: str) -> tuple[Inputs, Any, Any]:
        values, settings, last = unpacked(tensors, numbers, layout)
        return values, self._operator.Settings._make(settings), last

    def _forward(self, tensors: Tensors, numbers: Sequence[Any], layout: str, key: str | None) -> Outputs:
        operator, (inputs, settings, training) = self._bound(key), self._read(tensors, numbers, layout)
        operator.require_unchanged("the graph was traced")

        def run(_: Framework, arrays: Inputs) -> Arrays:
            return operator.forward(self._read(arrays, numbers, layout)[0], settings, True)

        if training:
            outputs = list(_replayed(operator, tensors, numbers, layout, run))
        else:
            outputs = list(operator.forward(inputs, settings, False))
        count = operator.result_count(inputs, settings)
        return outputs[:count], outputs[count:]

    def _fake_forward(self, tensors: Any, numbers: Sequence[Any], layout: str, key: str | None) -> Outputs:
        shaped = [ShapedArray(tuple(x.shape), as_dtype(x.dtype), x.stride()) for x in tensors]
        operator, (inputs, settings, training) = self._bound(key), self._read(shaped, numbers, layout)
        try:
            outputs = [x.make(FRAMEWORK, tensors[0]) for x in operator.infer(inputs, settings, training)]
        except AttributeError as error:
            slots = [slot for slot, x in enumerate(inputs) if x is error.obj and not is_array(x)]
            if not slots:
                raise
            name = operator.input_names(settings, len(inputs))[slots[0]]
            raise ArgumentTypeError(f"{name} is {describe(error.obj)}; it must be an array") from error
        count = operator.result_count(inputs, settings)
        return outputs[:count], outputs[count:]

    def _backward(self, tensors: Tensors, numbers: Sequence[Any], layout: str, key: str | None) -> Tensors:
        (operator := self._bound(key)).require_unchanged()

        def run(framework: Framework, arrays: Inputs) -> Arrays:
            fields, settings, _ = self._read(arrays, numbers, layout)
            return operator.vjp(Backward._make((*fields, settings, framework)))

        found = _replayed(operator, tensors, numbers, layout, run)
        wanted, gradients, *_ = unpacked(tensors, numbers, layout)[0]
        taken = [x.untyped_storage() for x in gradients if x is not None]
        return [_as_promised(x, form, taken) for x, form in zip(found, wanted, strict=False) if form]

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Outputs) -> None:
        tensors, numbers, layout, key = inputs
        given, settings, training = self._read(tensors, numbers, layout)
        # These say which of the node's tensors each input is.
        ctx.slots = unpacked(range(len(tensors)), [None] * len(numbers), layout)[0]
        ctx.tensor_count, ctx.has_numbers = len(tensors), bool(numbers)
        record = Record(self._bound(key), given, settings, training)
        record.key = key
        record.remember(ctx, given, (*output[0], *output[1]))

    def _propagate(self, ctx: Any, gradients: Tensors, _: Tensors) -> tuple[Any, ...]:
        found: list[Any] = [None] * ctx.tensor_count
        for slot, gradient in zip(ctx.slots, ctx.record.propagate(ctx, gradients, self.vjp), strict=True):
            if gradient is not None:
                found[slot] = gradient
        return found, None if ctx.has_numbers else [], None, None

    def _forward_flops(self, tensors: Tensors, numbers: Sequence[Any], layout: str, _: Any) -> int:
        inputs, settings, _ = self._read(tensors, numbers, layout)
        return flops.FORMULAS[self._operator.name](shapes_of(inputs), settings, None)

    def _backward_flops(self, tensors: Tensors, numbers: Sequence[Any], layout: str, _: Any) -> int:
        (wanted, *_), settings, shapes = self._read(tensors, numbers, layout)
        return flops.FORMULAS[self._operator.name](shapes, settings, wanted)


def _fake_backward(tensors: Tensors, numbers: Sequence[Any], layout: str, _: Any) -> Tensors:
    wanted: Sequence[Allocation | None] = unpacked(tensors, numbers, layout)[0][0]
    return [x.make(FRAMEWORK, tensors[0]) for x in wanted if x is not None]


def _replayed(operator: Operator[Any], tensors: Tensors, numbers: Sequence[Any], layout: str, run: Pass) -> Arrays:
    key = None if type(operator.key) is Opaque else (operator, layout, repr(numbers))
    return replayed(key, FRAMEWORK, tuple(tensors), run)


def _as_promised(gradient: torch.Tensor, form: Allocation, taken: list[Any]) -> torch.Tensor:
    """Copies a gradient that shares a storage in `taken`, or that lacks the fake's strides. Adds its own to those."""
    storage, order = gradient.untyped_storage(), form.order
    is_dense = (gradient if order is None else gradient.permute(order)).is_contiguous()
    if not is_dense or gradient.storage_offset() or any(storage is x for x in taken):
        return copy_(form.make(FRAMEWORK, gradient), gradient)
    taken.append(storage)
    return gradient


def _has_sizes(annotation: object) -> bool:
    return annotation is Size or any(map(_has_sizes, typing.get_args(annotation)))


@functools.cache
def _library(namespace: str) -> Any:
    return torch.library.Library(namespace, "FRAGMENT")


def _define(namespace: str, name: str, returns: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines an operator that returns new tensors. `fake` returns empty ones of the same layouts."""

    def kernel(*arguments: Any) -> Any:
        with torch.no_grad(), without_autocast():
            return real(*arguments)

    library = _library(namespace)
    library.define(f"{name}({_PARAMETERS}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(getattr(torch.ops, namespace), name).default
    torch.library.register_fake(op, fake, lib=library)
    return op
