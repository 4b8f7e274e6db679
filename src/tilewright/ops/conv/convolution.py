"""`conv`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tilewright.kernels.conv  # noqa: F401  (registers the kernels)
from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.quant_format import QuantFormat
from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments.outputs import as_dtypes
from tilewright.catalog.selection import plan_of
from tilewright.kernels.conv.arguments import ConvArguments, result_order, settings_of, window_of
from tilewright.kernels.gemm.arguments import require_sequence
from tilewright.kernels.gemm.epilogue import gating_of, with_gate
from tilewright.ops.arrays import Array, DTypeLike, are_integers, intermediate
from tilewright.ops.matmul.quantized import check_quantized_out, dtype_stood_for
from tilewright.ops.matmul.rules import GemmOperator
from tilewright.ops.operator import Inputs, KernelChoice, Request, UserFunction, bridge_for, register
from tilewright.ops.quantize import conversions
from tilewright.runtime import dynamo
from tilewright.runtime.call import Allocation, Call
from tilewright.runtime.plans import Plan

_checked_params = dynamo.untraceable(settings_of)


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
    gate: Callable[..., Any] | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    quantize: Any = None,
    kernel: KernelChoice = None,
) -> Any:
    """PyTorch's `conv1d`, `conv2d` or `conv3d`, with `activation`, `gate` and `epilogue` applied as in `matmul`.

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
    if type(epilogue_args) is not tuple:
        require_sequence(epilogue_args)
    function: UserFunction = epilogue
    if gate is not None:
        activation, function = with_gate(gate, activation, epilogue)
    has_bias = bias is not None
    inputs = (x, weight, bias, *epilogue_args) if has_bias else (x, weight, *epilogue_args)
    params = stride, padding, dilation, groups
    for param in params:
        if type(param) is not int and type(param) is not str and not are_integers(param):
            params = _checked_params(*params)
            break
    if quantize is None:
        return _CONV.run(inputs, out, (*params, has_bias, activation, out_dtype, kernel), function)
    settings = ConvSettings(*params, has_bias, activation, "float32", kernel)
    if out is None:
        return _quantized(inputs, settings, function, quantize, out_dtype)
    return _quantized_into(out, inputs, settings, function, quantize, out_dtype)


class ConvSettings(NamedTuple):
    stride: int | Sequence[int]
    padding: int | Sequence[int] | str
    dilation: int | Sequence[int]
    groups: int
    has_bias: bool
    activation: str | None
    out_dtype: DTypeLike | Sequence[DTypeLike]
    kernel: KernelChoice


class Conv(GemmOperator[ConvSettings]):
    """A convolution, which runs as an implicit GEMM."""

    Settings = ConvSettings

    def plan(self, call: Call, request: Request[ConvSettings]) -> Plan:
        inputs, _, settings, epilogue, key = request
        params, out_dtype = settings_of(*settings[:4]), as_dtypes(settings.out_dtype)
        fusion = self.fusion(settings, epilogue, key, len(inputs))
        args = ConvArguments.from_call(call, fusion, len(inputs), out_dtype, conv_params=params)
        return plan_of(args, call, settings.kernel)

    def infer(self, inputs: Inputs, settings: ConvSettings, training: bool) -> Sequence[Allocation]:
        x, weight = inputs[:2]
        window = window_of(settings_of(*settings[:4]), x.shape, weight.shape)
        shape = window.result_shape(x.shape, weight.shape[0], gating_of(settings.activation))
        order = result_order(x.shape, x.strides, weight.shape, weight.strides)
        return [Allocation(shape, dtype, order) for dtype in self.result_dtypes(inputs, settings)]


_CONV = register(Conv("conv"))


def _quantized(inputs: Inputs, settings: ConvSettings, epilogue: UserFunction, fmt: QuantFormat, out_dtype: Any) -> Any:
    """Quantizes a float32 result in a second call, since no convolution has a store that quantizes."""
    dtype = check_quantized_out(None, fmt, out_dtype)
    if bridge := bridge_for(inputs):  # The result stands for the dtype that autocast gives to `x`.
        inputs = bridge.lowered(inputs[0]), *inputs[1:]
    made = conversions.quantize(_single(_CONV.run(inputs, None, settings, epilogue)), fmt)
    made.dtype = dtype or dtype_stood_for([as_dtype(inputs[0].dtype)], ())
    return made


@dynamo.untraceable
def _quantized_into(
    out: Any, inputs: Inputs, settings: ConvSettings, epilogue: UserFunction, fmt: QuantFormat, out_dtype: Any
) -> Any:
    """Works as `_quantized`. Autocast leaves a call with `out=` alone."""
    check_quantized_out(out, fmt, out_dtype)
    wide = intermediate(out.shape, dtypes.float32, inputs, out.values)
    return conversions.quantize(_single(_CONV.evaluate(inputs, wide, settings, epilogue)), fmt, out=out)


def _single(result: Any) -> Array:
    if isinstance(result, tuple):
        raise ArgumentError(f"the epilogue returns {len(result)} values, and quantize= takes one")
    return result
