"""In every pointwise kernel, a thread loads all its lines, applies the function, and stores the results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import is_constant
from tilewright.lang import Tensor, Value
from tilewright.lang.values import Index


class TensorRef(NamedTuple):
    """A line of `tensor` starts at `position`."""

    tensor: Tensor
    position: tuple[Index, ...]

    def advanced(self, elements: Index) -> tuple[Index, ...]:
        return *self.position[:-1], self.position[-1] + elements


class LineRefs(NamedTuple):
    """These locate one line of every operand. `remaining` counts elements to the row's end, and may be negative."""

    inputs: Sequence[TensorRef | Value]
    outputs: Sequence[TensorRef]
    remaining: Index


def refs_at(operands: Sequence[Tensor | Value], *position: Index) -> list[Any]:
    """Refers to the same position in each operand that is a tensor. A number stays as it is."""
    return [TensorRef(x, position) if isinstance(x, Tensor) else x for x in operands]


@lang.function
def transform(function: Callable[..., Any], lines: Sequence[LineRefs], lanes: int) -> None:
    """Every load of a whole line is in flight before the first result is needed."""
    loaded = [[_load(x, 0, lanes, line.remaining >= lanes) for x in line.inputs] for line in lines]
    for line, elements in zip(lines, loaded, strict=True):
        if line.remaining >= lanes:
            _apply_and_store(function, elements, line.outputs, 0, lanes)
        elif lanes > 1:
            transform_scalars(function, line, unroll=1)


@lang.function
def transform_scalars(function: Callable[..., Any], line: LineRefs, unroll: int | None = None) -> None:
    """Goes to the row's end one element at a time."""
    for step in lang.loop(line.remaining, unroll=unroll):
        _apply_and_store(function, [_load(x, step, 1, None) for x in line.inputs], line.outputs, step, 1)


def _load(x: TensorRef | Value, step: Index, lanes: int, mask: Value | bool | None) -> list[Value]:
    if not isinstance(x, TensorRef):
        return [x] * lanes
    is_broadcast = is_constant(x.tensor.strides[-1], 0)
    elements = list(x.tensor.load(x.advanced(step), 1 if is_broadcast else lanes, mask=mask))
    return elements * (lanes // len(elements))


def _apply_and_store(
    function: Callable[..., Any], elements: Sequence[list[Value]], outputs: Sequence[TensorRef], step: Index, lanes: int
) -> None:
    returned = [function(*(x[lane] for x in elements)) for lane in range(lanes)]
    for number, out in enumerate(outputs):
        results = [x[number] if isinstance(x, tuple) else x for x in returned]
        out.tensor.store(out.advanced(step), lang.line(results, getattr(results[0], "dtype", out.tensor.dtype)))
