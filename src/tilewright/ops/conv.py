"""`conv`."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tilewright.kernels.conv  # noqa: F401  (registers the kernels)
from tilewright.arrays.frameworks import hook
from tilewright.base.bounded import Choices
from tilewright.catalog.arguments.outputs import as_dtypes, require_outputs
from tilewright.catalog.selection import plan_of, require_kernel
from tilewright.kernels.conv.arguments import ConvArguments, names_of
from tilewright.kernels.conv.window import Settings, settings_of
from tilewright.kernels.gemm.arguments import require_sequence
from tilewright.kernels.gemm.fusion import fusion_of
from tilewright.lang.keys import key_of
from tilewright.ops.quantized_products import quantized_afterwards
from tilewright.runtime import dynamo
from tilewright.runtime.dispatch import UNREAD, Dispatcher, Miss, make_dispatcher

_dispatchers: Choices[Any, Dispatcher] = Choices(1024)


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    out: Any = None,
    out_dtype: Any = None,
    activation: str | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    quantize: Any = None,
    kernel: Any = None,
) -> Any:
    """PyTorch's `conv1d`, `conv2d` or `conv3d`, with `activation` and `epilogue` applied as in `matmul`.

    It has no gradient. The result has the memory format that PyTorch's would, and channels-last is the fastest.

    Args:
        x: (images, channels, *spatial), or one image without the first axis.
        weight: (filters, channels / groups, *taps), with one to three axes of taps.
        bias: (filters,), or a number.
        stride, padding, dilation: An integer, or one for each spatial axis. `padding` may be "same" or "valid".
        groups: The channels and the filters are cut into this many parts, and each part of one meets that of the other.
        epilogue_args: Numbers, and arrays that broadcast against the result: one for each filter is (filters, 1, 1).
        quantize: The format of a `Quantized` result. Its blocks lie over the last two axes, as always.
    """
    inputs = (x, weight) if bias is None else (x, weight, bias)
    moves = stride, padding, dilation, groups
    if quantize is not None:
        require_sequence(epilogue_args)
        call = moves, out, out_dtype, activation, epilogue, epilogue_args, kernel, quantize
        if (dynamo.MODULE in sys.modules and dynamo.is_tracing()) or hook.wanted(inputs):
            return hook.functions().with_autocast(_quantized, inputs, out, call)
        return _quantized(inputs, *call)
    return convolve(inputs, moves, out, out_dtype, activation, epilogue, epilogue_args, kernel)


def _quantized(inputs: tuple[Any, ...], moves: tuple[Any, ...], out: Any, out_dtype: Any, *others: Any) -> Any:
    activation, epilogue, epilogue_args, kernel, quantize = others
    read, rest = (*inputs, *epilogue_args), ("float32", activation, epilogue, epilogue_args, kernel)
    return quantized_afterwards(lambda sums: convolve(inputs, moves, sums, *rest), read, out, out_dtype, quantize)


def convolve(
    inputs: tuple[Any, ...],
    moves: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    activation: Any,
    epilogue: Any,
    epilogue_args: Any,
    kernel: Any,
) -> Any:
    """`conv`, with its arrays and its stride, padding, dilation and groups in a tuple each."""
    call = inputs, moves, out, out_dtype, activation, epilogue, epilogue_args, kernel
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        returned = hook.functions().convolution(*call)
        return dynamo.untraced(convolve, *call) if returned is NotImplemented else returned
    require_sequence(epilogue_args)
    several = isinstance(out, tuple | list)
    values = (*inputs, *epilogue_args, *(require_outputs(out) if several else (out,)))
    if not _are_plain(moves):
        moves = settings_of(*moves)
    key = None if epilogue is None else key_of(epilogue, "epilogue")
    out_dtype = tuple(out_dtype) if type(out_dtype) is list else out_dtype
    settings = moves, len(inputs), len(epilogue_args), len(values), activation, key, out_dtype, kernel
    try:
        dispatcher = _dispatchers[settings]
    except (KeyError, TypeError):
        dispatcher = None
    returned = UNREAD if dispatcher is None or (out is None and hook.casting()) else dispatcher.warm(values)
    if type(returned) is Miss:
        is_hooked = returned is UNREAD and hook.wanted(values)
        if is_hooked and (hooked := hook.functions().convolution(*call)) is not NotImplemented:
            return hooked
        returned = _cold(dispatcher, returned, values, settings, epilogue)
    return tuple(out) if several else returned


def _are_plain(moves: tuple[Any, ...]) -> bool:
    """Whether they can be a key unchecked. 1.0 and True cannot, since they would pass for 1."""
    for x in moves:
        if type(x) is not int and type(x) is not str and (type(x) is not tuple or {*map(type, x)} != {int}):
            return False
    return True


def _cold(dispatcher: Dispatcher | None, miss: Miss, values: tuple[Any, ...], settings: Any, epilogue: Any) -> Any:
    moves, arrays, extras, _, activation, key, out_dtype, kernel = settings
    checked: Settings = settings_of(*moves)
    fusion, inputs = fusion_of(arrays == 3, activation, epilogue, key, extras), arrays + extras
    wanted = as_dtypes(out_dtype)
    if dispatcher is None:
        require_kernel(kernel)
        dispatcher = _dispatchers[settings] = make_dispatcher(names_of(arrays == 3, extras, len(values) - inputs))
    planning = functools.partial(ConvArguments.from_call, conv_params=checked)
    return dispatcher.cold(miss, values, lambda call: plan_of(planning(call, fusion, inputs, wanted), call, kernel))
