"""What every pointwise kernel does with a thread's share: read all, apply the function, write."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import is_constant
from tilewright.lang.values import Index


class Spot(NamedTuple):
    """Where a line of one operand starts."""

    tensor: lang.Tensor
    position: tuple[Index, ...]

    def after(self, elements: Index) -> tuple[Index, ...]:
        return *self.position[:-1], self.position[-1] + elements


class Span(NamedTuple):
    """One line of every operand. An input may be a number. `left` counts to the row's end, and may be negative."""

    inputs: Sequence[Any]
    outputs: Sequence[Spot]
    left: Index


def spots(operands: Sequence[Any], *position: Index) -> list[Any]:
    """The same place in each operand that is a tensor."""
    return [Spot(x, position) if isinstance(x, lang.Tensor) else x for x in operands]


@lang.function
def transform(function: Callable[..., Any], spans: Sequence[Span], lanes: int) -> None:
    """Every load of a whole line is under way before the first result is needed."""
    loaded = [[_elements(x, 0, lanes, span.left >= lanes) for x in span.inputs] for span in spans]
    for span, elements in zip(spans, loaded, strict=True):
        if span.left >= lanes:
            _finish(function, elements, span.outputs, 0, lanes)
        elif lanes > 1:
            transform_each(function, span, unroll=1)


@lang.function
def transform_each(function: Callable[..., Any], span: Span, unroll: int | None = None) -> None:
    """One element at a time, to the row's end."""
    for step in lang.loop(span.left, unroll=unroll):
        _finish(function, [_elements(x, step, 1, None) for x in span.inputs], span.outputs, step, 1)


def _elements(x: Any, step: Index, lanes: int, mask: Any) -> list[Any]:
    if not isinstance(x, Spot):
        return [x] * lanes
    repeats = is_constant(x.tensor.strides[-1], 0)
    elements = list(x.tensor.load(x.after(step), 1 if repeats else lanes, mask=mask))
    return elements * (lanes // len(elements))


def _finish(
    function: Callable[..., Any], elements: Sequence[list[Any]], outputs: Sequence[Spot], step: Index, lanes: int
) -> None:
    returned = [function(*(x[lane] for x in elements)) for lane in range(lanes)]
    for number, out in enumerate(outputs):
        results = [x[number] if isinstance(x, tuple) else x for x in returned]
        out.tensor.store(out.after(step), lang.line(results, getattr(results[0], "dtype", out.tensor.dtype)))
