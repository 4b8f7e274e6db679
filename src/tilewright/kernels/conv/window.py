"""How a convolution's filter moves over its input, and the shape and memory format of the result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError

Ints = tuple[int, ...]

_MAX_SETTING = 2**31 - 1


class Settings(NamedTuple):
    """The keywords of a call, which can be kept and compared. A tuple of one value serves every axis."""

    stride: Ints
    padding: Ints | str
    dilation: Ints
    groups: int


class Window(NamedTuple):
    """It has, for each spatial axis, the filter's size, stride and dilation, the padding, and the result's size."""

    taps: Ints
    stride: Ints
    dilation: Ints
    before: Ints
    after: Ints
    outputs: Ints


def settings_of(stride: Any, padding: Any, dilation: Any, groups: Any) -> Settings:
    """Checks what can be checked without the arrays."""
    stride = _integers("stride", stride, 1)
    if not isinstance(padding, str):
        padding = _integers("padding", padding, 0)
    elif padding not in ("same", "valid"):
        raise ArgumentError(f"padding is {padding!r}; it must be 'same', 'valid', or one or more integers")
    elif padding == "same" and any(x != 1 for x in stride):
        raise ArgumentError(f"padding='same' needs a stride of 1, and stride is {stride}")
    return Settings(stride, padding, _integers("dilation", dilation, 1), _integer("groups", groups, 1))


def window_of(settings: Settings, x: Sequence[int], weight: Sequence[int]) -> Window:
    """Checks the shapes of the input, with or without its batch axis, and of the weight."""
    x, weight, dimensions, groups = tuple(x), tuple(weight), len(weight) - 2, settings.groups
    if dimensions not in (1, 2, 3):
        raise ArgumentError(f"weight has shape {weight}; it must have filters, channels and 1 to 3 spatial axes")
    if len(x) not in (dimensions + 1, dimensions + 2):
        raise ArgumentError(
            f"x has shape {x}; beside a weight of shape {weight} it must have {dimensions + 2} axes, or "
            f"{dimensions + 1} without a batch"
        )
    (channels, *sizes), (filters, per_group, *taps) = x[-1 - dimensions :], weight
    if channels != per_group * groups:
        raise ArgumentError(
            f"x of shape {x} has {channels} channels, and weight of shape {weight} takes {per_group * groups} "
            f"with groups={groups}"
        )
    if filters % groups:
        raise ArgumentError(f"weight has {filters} filters, which groups={groups} does not divide")
    if any(size == 0 for size in taps):
        raise ArgumentError(f"weight has shape {weight}; a filter must not be empty along a spatial axis")

    stride, dilation = (_each(name, getattr(settings, name), dimensions) for name in ("stride", "dilation"))
    spans = [step * (size - 1) + 1 for step, size in zip(dilation, taps, strict=True)]
    if settings.padding == "same":
        before, after = tuple((span - 1) // 2 for span in spans), tuple(span // 2 for span in spans)
    else:
        before = after = _each("padding", (0,) if isinstance(settings.padding, str) else settings.padding, dimensions)
    padded = [size + first + last for size, first, last in zip(sizes, before, after, strict=True)]
    if any(span > size for span, size in zip(spans, padded, strict=True)):
        raise ArgumentError(f"the dilated filter spans {tuple(spans)}, and x with its padding only {tuple(padded)}")
    outputs = tuple((size - span) // step + 1 for size, span, step in zip(padded, spans, stride, strict=True))
    return Window(tuple(taps), stride, dilation, before, after, outputs)


def result_order(x: Sequence[int], x_strides: Sequence[int], weight: Sequence[int], weight_strides: Any) -> Ints:
    """The result's axes as they lie in memory, outermost first. As in PyTorch, it is channels-last if an operand is."""
    rank, batched = len(weight), len(x) == len(weight)
    if rank == 3:  # It is an image of one row, and PyTorch makes x contiguous first.
        (filters, channels, taps), (*outer, step) = weight, weight_strides
        weight, weight_strides = (filters, channels, 1, taps), (*outer, taps * step, step)
    if not batched:
        x, x_strides = (1, *x), (x[0] * x_strides[0], *x_strides)
    if is_channels_last(x, x_strides) or is_channels_last(weight, weight_strides):
        return (0, *range(2, rank), 1) if batched else (*range(1, rank - 1), 0)
    return tuple(range(rank - (not batched)))


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether PyTorch's operators that keep a memory format take an array to have that one."""
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    reach = strides[1]
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if shape[axis] == 0 or strides[axis] < reach or (axis == 0 and reach == strides[1]):
            return False
        reach = strides[axis] * shape[axis]
    return True


def _integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be an integer")
    return integer(name, value, least, _MAX_SETTING)


def _integers(name: str, value: Any, least: int) -> Ints:
    return tuple([_integer(name, x, least) for x in (value if isinstance(value, tuple | list) else (value,))])


def _each(name: str, values: Ints, dimensions: int) -> Ints:
    if len(values) not in (1, dimensions):
        raise ArgumentError(f"{name} is {values}; it must have one value, or one for each of {dimensions} spatial axes")
    return values * (dimensions // len(values))
