"""An operator as `torch.ops.tilewright.NAME`, and its gradient as `NAME_backward`, for graphs and dispatch modes.

All have the same arguments, which are the fields of a `Node`.
"""

import functools
import typing
from collections.abc import Callable, Iterable, Sequence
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
from tilewright.torch.bridge.layouts import Node, Packed

_PARAMETERS = "Tensor[] tensors, SymInt[] integers, Scalar[]? reals, str layout, str? function"


class CustomOp:
    """The nodes of one operator.

    The forward node's layout has the inputs, the settings, and whether a gradient may be needed. That of the backward
    node has the fields of a `Backward`, and then the shapes of the inputs.

    The forward node gives the outputs of `Operator.forward`. With a function, an empty tensor follows whose length is
    the number of results, since `torch.compile` cannot trace `result_count` then.
    """

    def __init__(self, operator: Operator[Any]) -> None:
        self._operator, self._formula = operator, flops.FORMULAS.get(operator.name)
        self._symbolic = tuple(map(_has_sizes, operator.Settings.__annotations__.values()))
        self._required = tuple(slot for slot, kind in enumerate(operator.inputs.values()) if kind is Array)
        define = functools.partial(_define, operator.namespace)
        self._op = define(operator.name, self._forward, self._fake_forward)
        if self._formula is not None:
            flops.add(self._op, self._forward_flops)
        if operator.has_gradient:
            self._backward_op = define(f"{operator.name}_backward", self._backward, _fake_backward)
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

    def __call__(self, packed: Packed, layout: str, key: str | None, inputs: Inputs, settings: Any) -> tuple[Any, int]:
        """Returns the outputs, and how many of them are results."""
        outputs = self._op(*packed.arguments(layout, key))
        if key is None:
            return outputs, self._operator.result_count(inputs, settings)
        return outputs[:-1], outputs[-1].shape[0]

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
        key = record.key or (None if frozen is None else registry.key_now(frozen))
        found = iter(self._backward_op(*packed.arguments(layout, key)))
        return [x and next(found) for x in backward.wanted]

    def _bound(self, node: Node) -> Operator[Any]:
        return self._operator if node.function is None else self._operator.holding(registry.find(node.function))

    def _read(self, node: Node, tensors: Iterable[Any] | None = None) -> tuple[Inputs, Any, Any]:
        values, settings, last = node.unpacked(tensors)
        return values, self._operator.Settings._make(settings), last

    def _forward(self, node: Node) -> Tensors:
        operator, (inputs, settings, training) = self._bound(node), self._read(node)
        operator.require_unchanged("the graph was traced")

        def run(_: Framework, arrays: Inputs) -> Arrays:
            return operator.forward(self._read(node, arrays)[0], settings, True)

        outputs = list(_replayed(operator, node, run) if training else operator.forward(inputs, settings, False))
        return _with_count(outputs, operator, inputs, settings)

    def _fake_forward(self, node: Node) -> Tensors:
        shaped = [ShapedArray(tuple(x.shape), as_dtype(x.dtype), x.stride()) for x in node.tensors]
        operator, (inputs, settings, training) = self._bound(node), self._read(node, shaped)
        try:
            outputs = [x.make(FRAMEWORK, node.tensors[0]) for x in operator.infer(inputs, settings, training)]
        except AttributeError as error:  # A shape rule takes it for granted that an array is one.
            slots = [slot for slot, x in enumerate(inputs) if x is error.obj and not is_array(x)]
            if not slots:
                raise
            name = operator.input_names(settings, len(inputs))[slots[0]]
            raise ArgumentTypeError(f"{name} is {describe(error.obj)}; it must be an array") from error
        return _with_count(outputs, operator, inputs, settings)

    def _backward(self, node: Node) -> Tensors:
        (operator := self._bound(node)).require_unchanged()

        def run(framework: Framework, arrays: Inputs) -> Arrays:
            fields, settings, _ = self._read(node, arrays)
            return operator.vjp(Backward._make((*fields, settings, framework)))

        found, (wanted, gradients, *_) = _replayed(operator, node, run), node.unpacked()[0]
        taken = [x.untyped_storage() for x in gradients if x is not None]
        return [_as_promised(x, form, taken) for x, form in zip(found, wanted, strict=False) if form]

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        given, settings, training = self._read(node := Node(*inputs))
        ctx.node = node._replace(tensors=range(len(node.tensors)))
        record = Record(self._bound(node), given, settings, training)
        record.key = node.function
        record.remember(ctx, given, output if node.function is None else output[:-1])

    def _propagate(self, ctx: Any, gradients: Tensors) -> tuple[Any, ...]:
        node: Node = ctx.node  # It has each tensor's position in place of that tensor.
        found: list[Any] = [None] * len(node.tensors)
        for position, gradient in zip(node.unpacked()[0], ctx.record.propagate(ctx, gradients, self.vjp), strict=True):
            if gradient is not None:
                found[position] = gradient
        return found, None if node.integers else [], None, None, None  # PyTorch takes an empty list for tensors.

    def _forward_flops(self, *arguments: Any) -> int:
        inputs, settings, _ = self._read(Node(*arguments))
        return flops.FORMULAS[self._operator.name](shapes_of(inputs), settings, None)

    def _backward_flops(self, *arguments: Any) -> int:
        (wanted, *_), settings, shapes = self._read(Node(*arguments))
        return flops.FORMULAS[self._operator.name](shapes, settings, wanted)


def _with_count(outputs: list[torch.Tensor], operator: Operator[Any], inputs: Inputs, settings: Any) -> Tensors:
    if operator.function is not None:
        outputs.append(outputs[0].new_empty((operator.result_count(inputs, settings), 0), dtype=torch.bool))
    return outputs


def _fake_backward(node: Node) -> Tensors:
    wanted: Sequence[Allocation | None] = node.unpacked()[0][0]
    return [x.make(FRAMEWORK, node.tensors[0]) for x in wanted if x is not None]


def _replayed(operator: Operator[Any], node: Node, run: Pass) -> Arrays:
    key = operator, node.layout, repr(node.reals), *node.integers, *[(x.shape, x.dtype) for x in node.tensors]
    return replayed(None if type(operator.key) is Opaque else key, FRAMEWORK, tuple(node.tensors), run)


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


def _define(namespace: str, name: str, real: Callable[[Node], Any], fake: Callable[[Node], Any]) -> Any:
    """Defines an operator that returns new tensors. `fake` returns empty ones of the same layouts."""

    def kernel(*arguments: Any) -> Any:
        with torch.no_grad(), without_autocast():
            return real(Node(*arguments))

    library = _library(namespace)
    library.define(f"{name}({_PARAMETERS}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(getattr(torch.ops, namespace), name).default
    torch.library.register_fake(op, lambda *arguments: fake(Node(*arguments)), lib=library)
    return op
