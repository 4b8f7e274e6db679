"""An operator as `torch.ops.tilewright.NAME`, and its gradient as `NAME_backward`, for PyTorch's graphs."""

import functools
import itertools
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.arrays.dtypes import BY_NAME, DType, as_dtype
from tilewright.arrays.frameworks.pytorch import FRAMEWORK, FROM_TORCH
from tilewright.arrays.frameworks.pytorch_private import without_autocast
from tilewright.base.errors import ArgumentTypeError
from tilewright.ops.arrays import Array, ShapedArray
from tilewright.ops.operator import Backward, Inputs, Operator, Size
from tilewright.runtime.call import Allocation
from tilewright.torch.bridge.autograd import Tensors, propagate, remember

_SCHEMA_TYPES: dict[object, str] = {
    Array: "Tensor",
    DType: "ScalarType",
    Size: "SymInt",
    float: "Scalar",
    int: "int",
    bool: "bool",
    str: "str",
}


class CustomOp:
    """The node of one operator. If that has a gradient, the node's last argument says whether one may be needed.

    Attributes:
        arrays: How many of the first arguments are tensors.
    """

    def __init__(self, operator: Operator[Any]) -> None:
        parameters = operator.parameters()
        self._operator, self._has_gradient = operator, operator.has_gradient
        self._names, self._types = tuple(parameters), tuple(map(_schema_type, parameters.values()))
        self.arrays = len(list(itertools.takewhile(lambda x: x in ("Tensor", "Tensor?"), self._types)))
        declared = [f"{kind} {name}" for kind, name in zip(self._types, self._names, strict=True)]
        if not self._has_gradient:
            self._op = _define(operator.namespace, operator.name, declared, self._forward, self._fake_forward)
            return
        forward = [*declared, "bool training"]
        backward = ["SymInt[] sizes", "str kinds", "Tensor?[] gradients", "Tensor?[] saved", *declared[self.arrays :]]
        self._op = _define(operator.namespace, operator.name, forward, self._forward, self._fake_forward)
        self._backward_op = _define(
            operator.namespace, f"{operator.name}_backward", backward, self._backward, _fake_backward
        )
        library = _library(operator.namespace)
        torch.library.register_autograd(self._op, self._propagate, setup_context=self._remember, lib=library)

    def arguments(self, flat: Inputs | None) -> list[Any] | None:
        """Returns what `Operator.flatten` gave in PyTorch's types, or None if it does not fit the schema."""
        if flat is None or not all(_fits(x, kind) for x, kind in zip(flat, self._types, strict=True)):
            return None
        return [_to_schema(x, kind, name) for x, kind, name in zip(flat, self._types, self._names, strict=True)]

    def __call__(self, arguments: Sequence[Any], training: bool) -> Any:
        return self._op(*arguments, training) if self._has_gradient else self._op(*arguments)

    def _read(self, arguments: Sequence[Any], shapes_only: bool = False) -> tuple[Inputs, Any, bool]:
        """Returns the inputs, the settings and `training` for the arguments of the forward operator."""
        flat = [_from_schema(x, shapes_only) for x in arguments[: len(self._types)]]
        return *self._operator.unflatten(*flat), self._has_gradient and arguments[-1]

    def _forward(self, *arguments: Any) -> list[torch.Tensor]:
        return list(self._operator.forward(*self._read(arguments)))

    def _fake_forward(self, *arguments: Any) -> list[torch.Tensor]:
        like = _first_tensor(arguments)
        return [x.make(FRAMEWORK, like) for x in self._operator.infer(*self._read(arguments, shapes_only=True))]

    def _backward(self, sizes: Sequence[int], kinds: str, gradients: Tensors, saved: Tensors, *others: Any) -> Tensors:
        numbers, settings, _ = self._read([*[None] * self.arrays, *others, True])
        backward = Backward(_unpacked(sizes, kinds), gradients, saved, numbers, settings, FRAMEWORK)
        return [x for x in self._operator.vjp(backward) if x is not None]

    def _remember(self, ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        ctx.others = inputs[self.arrays : -1]
        given, settings, training = self._read(inputs)
        remember(ctx, self._operator, given, settings, output, training)

    def _propagate(self, ctx: Any, gradients: Tensors) -> tuple[Any, ...]:
        def vjp(wanted: Sequence[Allocation | None], gradients: Tensors, saved: Tensors) -> Tensors:
            found = iter(self._backward_op(*_packed(wanted), gradients, saved, *ctx.others))
            return [x and next(found) for x in wanted]

        return propagate(ctx, vjp, gradients, len(self._types) + 1)


def _fake_backward(sizes: Sequence[int], kinds: str, gradients: Tensors, *_: Any) -> Tensors:
    return [x.make(FRAMEWORK, _first_tensor(gradients)) for x in _unpacked(sizes, kinds) if x is not None]


@functools.cache
def _library(namespace: str) -> Any:
    return torch.library.Library(namespace, "FRAGMENT")


def _define(
    namespace: str, name: str, parameters: Sequence[str], real: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """Defines an operator that returns a list of new tensors. `fake` returns empty ones of the same layouts."""

    def kernel(*arguments: Any) -> Any:
        with torch.no_grad(), without_autocast():
            return real(*arguments)

    library = _library(namespace)
    library.define(f"{name}({', '.join(parameters)}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(getattr(torch.ops, namespace), name).default
    torch.library.register_fake(op, fake, lib=library)
    return op


# The types of a schema


def _schema_type(annotation: object) -> str:
    """Spells a type of `Operator.parameters` as a schema does, such as `int[]?`."""
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) is tuple:
        return f"{_schema_type(members[0])}[]"
    if len(members) == 2 and members[1] is type(None):
        return f"{_schema_type(members[0])}?"
    if annotation not in _SCHEMA_TYPES:
        raise ArgumentTypeError(f"a node cannot have a parameter of type {annotation}; see Operator.parameters")
    return _SCHEMA_TYPES[annotation]


def _fits(x: Any, kind: str) -> bool:
    if x is None:
        return kind.endswith("?")
    kind = kind.removesuffix("?")
    if kind.endswith("[]"):
        return isinstance(x, (tuple, list)) and all(_fits(item, kind[:-2]) for item in x)
    if kind in ("int", "SymInt"):
        return isinstance(x, (int, torch.SymInt)) and not isinstance(x, bool)
    if kind == "Scalar":
        return isinstance(x, (int, float, torch.SymInt, torch.SymFloat))
    if kind == "ScalarType":
        return not isinstance(x, (tuple, list))
    return isinstance(x, torch.Tensor if kind == "Tensor" else str if kind == "str" else bool)


def _to_schema(x: Any, kind: str, name: str) -> Any:
    if x is not None and kind.startswith("ScalarType") and not isinstance(x, torch.dtype):
        return getattr(torch, as_dtype(x, name).name)
    return list(x) if isinstance(x, tuple) else x


def _from_schema(x: Any, shapes_only: bool) -> Any:
    if isinstance(x, (list, tuple)):
        return tuple([_from_schema(item, shapes_only) for item in x])
    if shapes_only and isinstance(x, torch.Tensor):
        return ShapedArray(tuple(x.shape), as_dtype(x.dtype), x.stride())
    return (FROM_TORCH.get(x) or as_dtype(x)) if isinstance(x, torch.dtype) else x


def _first_tensor(arguments: Sequence[Any]) -> torch.Tensor:
    items = itertools.chain.from_iterable(x if isinstance(x, (list, tuple)) else (x,) for x in arguments)
    return next(x for x in items if isinstance(x, torch.Tensor))


def _packed(wanted: Sequence[Allocation | None]) -> tuple[list[int], str]:
    """Returns the sizes of all the gradients, and a word for each, such as `float32:2:1,0` or `none`."""
    words = [f"{x.dtype}:{len(x.shape)}:{','.join(map(str, x.order or ()))}" if x else "none" for x in wanted]
    return [size for x in wanted if x for size in x.shape], " ".join(words)


def _unpacked(sizes: Sequence[int], kinds: str) -> list[Allocation | None]:
    remaining = iter(sizes)

    def one(dtype: str, rank: str, order: str) -> Allocation:
        shape = tuple(itertools.islice(remaining, int(rank)))
        return Allocation(shape, BY_NAME[dtype], tuple(map(int, order.split(","))) if order else None)

    return [None if word == "none" else one(*word.split(":")) for word in kinds.split()]
