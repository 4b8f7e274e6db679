"""Takes a call's values apart into a node's arguments: tensors, numbers, and a text that says where each belongs.

The text reads as Python, as in `((tensor,tensor,real,),(True,'gelu',float32,None,),)`. It describes itself, so a
graph that holds it means the same in another process. `torch.compile` traces `Packed`.
"""

import ast
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.arrays.dtypes import BY_NAME, DType, as_dtype
from tilewright.arrays.quant_format import QuantFormat
from tilewright.arrays.quantized import Quantized, assemble
from tilewright.runtime.call import Allocation

_HOLES = "tensor", "integer", "real"
_Builder = Callable[[Sequence[Iterator[Any]]], Any]  # It takes what fills each kind of hole.

_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "Allocation": Allocation,
    "Quantized": assemble,
    "QuantFormat": lambda dtype, block, zero, axis: QuantFormat(dtype, block, zero_points=zero, packed_axis=axis),
}


class Node(NamedTuple):
    """The arguments of every custom operator. `function` is a key of the registry's."""

    tensors: Sequence[Any]
    integers: Sequence[Any]
    reals: Sequence[Any] | None  # `torch.export` cannot save an empty list of scalars.
    layout: str
    function: str | None = None

    def unpacked(self, tensors: Iterable[Any] | None = None) -> Any:
        """Returns the value that the layout spells, with tuples for its lists and `DType`s for its dtypes.

        `tensors` take the place of the node's own.
        """
        fillings = self.tensors if tensors is None else tensors, self.integers, self.reals or ()
        return _parsed(self.layout)(tuple(map(iter, fillings)))


class Packed:
    """Collects the tensors and the numbers of the values that it spells.

    Attributes:
        obstacle: The type of a value that a node cannot hold, if there was one.
    """

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.integers: list[Any] = []
        self.reals: list[Any] = []
        self.obstacle: str | None = None

    def text(self, x: Any, symbolic: bool = True) -> str:
        """Spells a value. Unless it is `symbolic`, its integers are spelled out, which fixes them in the graph."""
        if x is None:
            return "None"
        if isinstance(x, torch.Tensor):
            self.tensors.append(x)
            return "tensor"
        if isinstance(x, (bool, torch.SymBool)):
            return "True" if x else "False"
        if isinstance(x, (int, torch.SymInt)) and not symbolic:
            return f"{operator.index(x)}"
        if isinstance(x, (int, torch.SymInt)):
            self.integers.append(x)
            return "integer"
        if isinstance(x, (float, torch.SymFloat)):
            self.reals.append(x)
            return "real"
        if type(x) is str:
            return f"{x!r}"
        if isinstance(x, Allocation):
            return "Allocation" + self.row(x, (True, False, False))
        if type(x) is tuple or type(x) is list or type(x) is torch.Size:
            return self.row(x, [symbolic] * len(x))
        if isinstance(x, Quantized):
            return "Quantized" + self.text((x.values, x.scales, x.zero_points, x.format, x.shape, x.dtype))
        if isinstance(x, QuantFormat):
            return "QuantFormat" + self.text((x.dtype, x.block, x.zero_points, x.packed_axis), False)
        if isinstance(x, (DType, torch.dtype, type)) or type(x).__name__.endswith("DType"):
            return as_dtype(x, "a dtype of the call").name
        self.obstacle = type(x).__name__
        return "None"

    def row(self, values: Sequence[Any], symbolic: Sequence[bool]) -> str:
        """Spells a tuple, of whose values some are symbolic."""
        return "(" + "".join([self.text(x, free) + "," for x, free in zip(values, symbolic, strict=True)]) + ")"

    def arguments(self, layout: str, function: str | None = None) -> tuple[Any, ...]:
        """Returns the fields of a `Node`."""
        return self.tensors, self.integers, self.reals or None, layout, function


@functools.lru_cache(4096)
def _parsed(text: str) -> _Builder:
    return _builder(ast.parse(text, mode="eval").body)


def _builder(node: ast.expr) -> _Builder:
    if isinstance(node, ast.Name) and node.id in _HOLES:
        kind = _HOLES.index(node.id)
        return lambda fillings: next(fillings[kind])
    if isinstance(node, ast.Name):
        value = BY_NAME[node.id]
    elif isinstance(node, ast.Tuple | ast.Call):
        parts = [_builder(x) for x in (node.elts if isinstance(node, ast.Tuple) else node.args)]
        make = _CONSTRUCTORS[ast.unparse(node.func)] if isinstance(node, ast.Call) else lambda *items: items

        def build(fillings: Sequence[Iterator[Any]]) -> Any:
            return make(*[part(fillings) for part in parts])

        if any(isinstance(x, ast.Name) and x.id in _HOLES for x in ast.walk(node)):
            return build
        value = build(())
    else:
        value = ast.literal_eval(node)
    return lambda _: value
