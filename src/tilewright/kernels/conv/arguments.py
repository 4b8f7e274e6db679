"""The arguments of a convolution: how its filter moves over its input, and the shape and layout of its result."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tilewright.arrays.view import View, contiguous_strides
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.axes import merge_axes
from tilewright.catalog.arguments.base import Stated
from tilewright.catalog.tuning.keys import rounded
from tilewright.kernels.gemm.arguments import GemmArguments, extra_of, plain_operands, sum_dtype
from tilewright.kernels.gemm.epilogue import Gating
from tilewright.runtime.call import Call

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

    def result_shape(self, x: Sequence[int], filters: int, gating: Gating) -> Ints:
        """The result has a batch axis if an input of the shape `x` does. Sizes may be symbolic."""
        return *x[: -1 - len(self.taps)], filters // gating.width, *self.outputs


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


class ConvArguments(GemmArguments):
    """`out = epilogue(activation(conv(x, weight) + bias), *epilogue_args)`, with the rules of `tilewright.conv`.

    Kernels see `x` as (images, *spatial, channels) and `weight` as (filters, *taps, channels of a group). They see each
    of `outputs` and `extras` as (groups, ..., pixels, filters of a group): the images and their pixels keep their
    order, in as few axes as the strides allow. `window` has `taps`, `stride`, `dilation`, the padding `before` and
    `after`, and the sizes of the `outputs`. The rest is as in `GemmArguments`.
    """

    name = "conv"

    conv_params: Settings
    has_inner_channels: bool  # The channels of a tap lie together in a filter. If not, the taps of a channel do.
    _operand_names = "x", "weight"

    def __init__(
        self,
        x: Any,
        weight: Any,
        out: Any,
        *,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        activation: str | None = None,
        gate: Callable[..., Any] | None = None,
        epilogue: Callable[..., Any] | None = None,
        epilogue_args: Sequence[Any] = (),
        divisibility: Stated = None,
        alignment: Stated = None,
        out_dtype: Any = None,
    ) -> None:
        self.conv_params = settings_of(stride, padding, dilation, groups)
        super().__init__(
            x,
            weight,
            out,
            bias=bias,
            activation=activation,
            gate=gate,
            epilogue=epilogue,
            epilogue_args=epilogue_args,
            divisibility=divisibility,
            alignment=alignment,
            out_dtype=out_dtype,
        )

    def _settings_key(self) -> Hashable:
        return self.fixed_function.key, self.conv_params

    def _read(self, call: Call, count: int) -> None:
        x, weight = plain_operands(call)
        self.window, self.groups = window_of(self.conv_params, x.shape, weight.shape), self.conv_params.groups
        filters, self._has_images = weight.shape[0], len(x.shape) == len(weight.shape)
        if filters % self.gating.width or (self.gating.moves_columns and self.groups > 1):
            raise ArgumentError(
                f"a gate such as swiglu needs one group of an even number of filters, not {self.groups} of {filters}"
            )
        self.x, self.weight = self._channels_last(x), _channels_to_end(weight)
        self.a, self.k = self.x, math.prod(weight.shape[1:])
        self.accumulator_dtype = sum_dtype(x.dtype, self.k)

        shape = self.window.result_shape(x.shape, filters, self.gating)
        biases = self.gating.split(self._bias(call.items[2], filters)) if self._has_bias else []
        extras = (extra_of(call, item, shape) for item in call.items[2 + self._has_bias : self.input_count])
        self.extras = biases + [self._channels_last(x) if type(x) is View else x for x in extras]
        self._order = result_order(x.shape, x.strides, weight.shape, weight.strides)
        outputs = self._read_outputs(call, count, shape)
        views = [*map(self._channels_last, outputs), *(x for x in self.extras if type(x) is View)]
        views = _as_matrices(views, self.groups)
        outputs = [views.pop(0) for _ in outputs]
        self.extras = [views.pop(0) if type(x) is View else x for x in self.extras]
        self._describe(self.x, self.weight, outputs)

    def _channels_last(self, view: View) -> View:
        return _channels_to_end(view if self._has_images else view.with_axis(0))

    def _bias(self, bias: Any, filters: int) -> Any:
        """Stretches the bias over the pixels, with the channels last."""
        if type(bias) is not View:
            return bias
        if bias.shape != (filters,):
            raise ArgumentError(f"bias has shape {bias.shape}; it must be ({filters},), one value for each filter")
        pixels = self.x.shape[0], *self.window.outputs
        return bias.restrided((*pixels, filters), (0,) * len(pixels) + bias.strides)

    def _describe(self, x: View, weight: View, outputs: list[View]) -> None:
        self.b, self.unsplit_b, self.operands = weight, weight, {"x": x}
        self.operands.update(zip(("weight", "up"), self.gating.split(weight, axis=0), strict=False))
        self._describe_outputs(outputs, -1 if x.strides[-1] == 1 < x.shape[-1] else -2, -2)
        self.rounded_m, self.is_regular = self.m, False
        steps = [abs(stride) for size, stride in zip(weight.shape[1:-1], weight.strides[1:-1], strict=True) if size > 1]
        self.has_inner_channels = weight.shape[-1] > 1 and all(abs(weight.strides[-1]) < step for step in steps)
        self.kind = "conv", x.dtype, len(x.shape), self.has_inner_channels, self.kind

    def tuning_class(self) -> list[str]:
        window = self.window
        settings = {
            "conv to": map(rounded, window.outputs),
            "taps": window.taps,
            "stride": window.stride,
            "padding": window.before,
            "dilation": window.dilation,
        }
        parts = [f"{name} {'x'.join(map(str, sizes))}" for name, sizes in settings.items()]
        parts += f"groups {self.groups}", "channels inner" if self.has_inner_channels else "taps inner"
        return [" ".join(parts), *super().tuning_class()]


def _channels_to_end(view: View) -> View:
    shape, strides = ((x[0], *x[2:], x[1]) for x in (view.shape, view.strides))
    return view.restrided(shape, strides)


def _as_matrices(views: list[View], groups: int) -> list[View]:
    """Views of (images, *spatial, filters) as (groups, ..., pixels, filters of a group)."""
    *pixels, filters = views[0].shape
    parts = [view.restrided(tuple(pixels), view.strides[:-1]) for view in views]
    merged = merge_axes(parts, parts[0].restrided(tuple(pixels), contiguous_strides(pixels)))
    matrices, width = [], filters // groups
    for view, part in zip(views, merged, strict=True):
        step, strides = view.strides[-1], part.strides if part.shape != (1,) else (0,)
        matrices.append(view.restrided((groups, *part.shape, width), (step * width * (groups > 1), *strides, step)))
    return matrices
