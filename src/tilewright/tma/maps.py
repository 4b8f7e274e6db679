"""The functions that make tensor maps."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright import driver
from tilewright.arrays.view import View
from tilewright.base.bounded import BoundedDict
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentTypeError
from tilewright.tma import rules
from tilewright.tma.descriptor import TensorMapDescriptor, describe, require_capability, view_of
from tilewright.tma.enums import TensorMapIm2ColWideMode
from tilewright.tma.options import NAMES, TensorMapDescriptorOptions, choice, integers, unbundle
from tilewright.tma.spec import Kind, MapSpec

_KEYWORD_DEFAULTS = (None, None, None, "none", "none", "none", "zero")
_W128_PIXELS = 128

# This caches the arguments and layouts that have passed the rules.
_legal: BoundedDict[tuple[Any, ...], MapSpec] = BoundedDict(4096)


def tensor_map(
    x: object,
    box_dim: Sequence[int] | None = None,
    *,
    options: TensorMapDescriptorOptions | Mapping[str, Any] | None = None,
    element_strides: Sequence[int] | None = None,
    data_type: object = None,
    interleave: str = "none",
    swizzle: str = "none",
    l2_promotion: str = "none",
    oob_fill: str = "zero",
) -> TensorMapDescriptor:
    """Makes a map that copies boxes of `box_dim` elements of `x`. Give the options as keywords or as `options`."""
    values = (box_dim, element_strides, data_type, interleave, swizzle, l2_promotion, oob_fill)
    if options is not None:
        if not (box_dim is element_strides is data_type is None and values == _KEYWORD_DEFAULTS):
            pairs = zip(NAMES, values, _KEYWORD_DEFAULTS, strict=True)
            raise _mixed([name for name, value, default in pairs if repr(value) != repr(default)])
        values = unbundle(options)
    if values[0] is None:
        raise ArgumentTypeError("tensor_map needs box_dim, as an argument or in options")
    return _make(x, "tiled", integers("box_dim", values[0]), (), values)


def im2col_map(
    x: object,
    lower_corner: Sequence[int],
    upper_corner: Sequence[int],
    channels_per_pixel: int,
    pixels_per_column: int,
    **options: Any,
) -> TensorMapDescriptor:
    """Makes a map that gathers a convolution's input pixels from `x`, whose axes are N, the spatial ones, and C.

    The corners offset the first and last position of the filter along each spatial axis. The options are those of
    `tensor_map`.
    """
    box = integer("pixels_per_column", pixels_per_column), integer("channels_per_pixel", channels_per_pixel)
    window = integers("lower_corner", lower_corner), integers("upper_corner", upper_corner), "W"
    return _make(x, "im2col", box, window, _im2col_options(options))


def im2col_wide_map(
    x: object,
    lower_corner: int,
    upper_corner: int,
    channels_per_pixel: int,
    pixels_per_column: int | None = None,
    *,
    mode: str = "W",
    **options: Any,
) -> TensorMapDescriptor:
    """Makes an im2col map that gathers along W alone, so each corner is an integer. It needs compute capability 10.0.

    Mode "W128" always moves 128 pixels, and ignores `pixels_per_column`. The swizzle defaults to "128B".
    """
    mode = choice("mode", mode, TensorMapIm2ColWideMode)
    pixels = _W128_PIXELS if mode == "W128" else integer("pixels_per_column", pixels_per_column)
    box = pixels, integer("channels_per_pixel", channels_per_pixel)
    window = (integer("lower_corner", lower_corner),), (integer("upper_corner", upper_corner),), mode
    return _make(x, "im2col_wide", box, window, _im2col_options(options))


def _make(
    x: object, kind: Kind, box: tuple[int, ...], window: tuple[Any, ...], values: tuple[Any, ...]
) -> TensorMapDescriptor:
    view = view_of(x)
    steps = None if values[1] is None else integers("element_strides", values[1])
    key = (view.shape, view.strides, view.dtype, view.device, view.address & 31, kind, box, window, steps, values[2:])
    try:
        spec = _legal.get(key)
    except TypeError:  # an option that cannot be hashed is a wrong one, and is named below
        spec = None
    if spec is None:
        spec = _legal[key] = _checked(view, kind, box, window, TensorMapDescriptorOptions(None, steps, *values[2:]))
    return describe(spec, view, x)


def _checked(
    view: View, kind: Kind, box: tuple[int, ...], window: tuple[Any, ...], options: TensorMapDescriptorOptions
) -> MapSpec:
    if options.element_strides == () and view.shape:
        raise rules.refusal("lengths", "element_strides is empty; give one value per axis, or None")
    spec = MapSpec(
        view.dtype,
        len(view.shape),
        box,
        options.swizzle or ("128B" if kind == "im2col_wide" else "none"),
        options.l2_promotion,
        kind,
        tuple(options.element_strides or ()),
        str(options.data_type or ""),
        options.interleave,
        options.oob_fill,
        *window,
    )
    rules.check(spec, view)
    if view.device.kind == "cuda" and driver.device_count():  # a stand-in may be for a GPU that is absent
        require_capability(spec, driver.Device(view.device.ordinal))
    return spec


def _im2col_options(keywords: dict[str, Any]) -> tuple[Any, ...]:
    bundle = keywords.pop("options", None)
    if bundle is not None and keywords:
        raise _mixed(list(keywords))
    values = unbundle(keywords if bundle is None else bundle)
    if values[0] is not None:
        raise ArgumentTypeError("an im2col map takes no box_dim; its box is pixels_per_column by channels_per_pixel")
    return values


def _mixed(keywords: list[str]) -> ArgumentTypeError:
    return ArgumentTypeError(f"options was given together with {', '.join(keywords)}; use one form or the other")
