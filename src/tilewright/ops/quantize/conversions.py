"""`quantize`, `Quantized.dequantize`, and the norms with `quantize=`."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import tilewright.kernels.quantize  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import DType, as_dtype, float16, float32, float64, promote
from tilewright.arrays.frameworks import framework_of
from tilewright.arrays.quant_format import SCALE_DTYPES, QuantFormat, require_format
from tilewright.arrays.quantized import REAL_DTYPES, Quantized, assemble, is_odd
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.selection import plan_of
from tilewright.kernels.quantize.arguments import (
    DEQUANTIZE,
    QUANTIZE,
    Conversion,
    QuantizeArguments,
    infer_parts,
    taken_apart,
)
from tilewright.lang.math import isfinite
from tilewright.ops.arrays import Array, Arrays, DTypeLike, dtype_of
from tilewright.ops.operator import Composite, Inputs, KernelChoice, Operator, Request, Size, UserFunction, register
from tilewright.ops.pointwise.elementwise import elementwise
from tilewright.ops.rows.base import over_rows
from tilewright.runtime import dynamo
from tilewright.runtime.call import Allocation, Call, describe, lone_view
from tilewright.runtime.plans import Plan

_LAST_BUT_ONE = 65472.0  # This is the largest float16 scale that cannot have saturated.
_is_beyond = elementwise(lambda x, limit: (abs(x) > limit) & isfinite(x))


def quantize(x: Any, fmt: QuantFormat, *, scale_dtype: Any = None, out: Any = None, kernel: KernelChoice = None) -> Any:
    """`x` as a `Quantized` of the format `fmt`, whose arrays belong to the library of `x`.

    Each block's scale takes its largest magnitude to the format's largest value. A block of zeros has the scale 1, and
    one that holds NaN or an infinity has the scale NaN. Finite numbers beyond the range of the scales are refused on
    the host, and saturate on a GPU.

    Args:
        x: An array of bfloat16, float16, float32 or float64.
        scale_dtype: float32, which is the default, bfloat16 or float16.
        out: A `Quantized` of this format and of the shape of `x`, to write to and return.
        kernel: A kernel of the catalog or its name, to use in place of the best.
    """
    settings: Any = QUANTIZE, fmt, scale_dtype, None, kernel
    # A call with `out` has no gradient and is not cast.
    if out is not None and not (dynamo.MODULE in sys.modules and dynamo.is_tracing()):
        return QUANTIZER.evaluate((x,), out, settings)
    return QUANTIZER.run((x,), out, settings)


class LaunchSettings(NamedTuple):
    function: str
    fmt: QuantFormat
    odd: bool  # This says that the last half byte of a given int4 `out` is unused.
    scale_dtype: DTypeLike
    kernel: KernelChoice
    training: bool


class QuantizeLaunch(Operator[LaunchSettings]):
    """The launch of `Quantize`, whose outputs are the arrays of a `Quantized`."""

    Settings = LaunchSettings

    def plan(self, call: Call, request: Request[LaunchSettings]) -> Plan:
        function, fmt, odd, scale_dtype, kernel, training = request.settings
        dtype = None if scale_dtype is None else require_dtype(scale_dtype, "scale_dtype", SCALE_DTYPES)
        return plan_of(QuantizeArguments.from_call(call, Conversion(function, fmt, odd, dtype, training)), call, kernel)

    def input_names(self, settings: LaunchSettings, count: int) -> Sequence[str]:
        return Conversion(settings.function, settings.fmt).inputs

    def output_names(self, settings: LaunchSettings, count: int) -> Sequence[str]:
        conversion = Conversion(settings.function, settings.fmt)
        return conversion.names[len(conversion.inputs) :][:count]


class QuantizeSettings(NamedTuple):
    function: str  # This is "quantize" or the name of a norm.
    fmt: QuantFormat
    scale_dtype: DTypeLike
    out_dtype: DTypeLike  # The result stands for this dtype.
    kernel: KernelChoice


class Quantize(Composite[QuantizeSettings]):
    """Quantizes its first input, or a norm of its inputs, whose last is then eps."""

    Settings = QuantizeSettings
    description = "quantizing"

    def evaluate(self, inputs: Inputs, out: Any, settings: QuantizeSettings, function: UserFunction = None) -> Any:
        name, fmt, scale_dtype, out_dtype, kernel = settings
        if type(fmt) is not QuantFormat:
            require_format(fmt, "fmt" if name == QUANTIZE else "quantize")
        x = inputs[0]
        if out_dtype is not None:
            out_dtype = require_dtype(out_dtype, "out_dtype", REAL_DTYPES)
        if out is not None:
            q, outputs = taken_apart(out, name)
            if q.format is not fmt and q.format != fmt:
                raise ArgumentError(f"out has the format {q.format}, and the one asked for is {fmt}")
            if out_dtype not in (None, q.dtype):
                raise ArgumentTypeError(f"out stands for {q.dtype}, and the dtype asked for is {out_dtype}")
            _LAUNCH.run(inputs, outputs, (name, fmt, is_odd(q), scale_dtype, kernel, False), None, None, True)
            if not getattr(x, "is_cuda", False):  # This spares a warm call on a GPU the longer test.
                _check_on_host(name, x, q)
            return q if q is out else tuple(out)

        made = _LAUNCH.run(inputs, None, (name, fmt, False, scale_dtype, kernel, False), None, None, True)
        shape, dtype = getattr(x, "shape", None), dtype_of(x)
        shape = lone_view(x, "x").shape if shape is None else tuple(shape)  # `x` may offer only DLPack.
        q = assemble(made[0], made[1], made[2] if fmt.zero_points else None, fmt, shape, out_dtype or dtype)
        if scale_dtype is not None or dtype is float64:
            _check_on_host(name, x, q)
        return (q, made[-1]) if name == "add_rms_norm" else q

    def input_names(self, settings: QuantizeSettings, count: int) -> Sequence[str]:
        return Conversion(settings.function, settings.fmt).inputs

    def infer(self, inputs: Inputs, settings: QuantizeSettings, training: bool) -> Sequence[Allocation]:
        x = inputs[0]
        outputs = infer_parts(x.shape, settings.fmt, settings.scale_dtype, "x")
        if settings.function == "add_rms_norm":
            outputs.append(Allocation(x.shape, promote(x.dtype, inputs[1].dtype)))
        return outputs

    def forward(self, inputs: Inputs, settings: QuantizeSettings, training: bool) -> Arrays:
        q, *summed = super().forward(inputs, settings, training)
        return [*arrays_of(q), *summed]

    def result(self, outputs: Arrays, inputs: Inputs, settings: QuantizeSettings) -> Any:
        x, fmt = inputs[0], settings.fmt
        dtype = require_dtype(x.dtype if settings.out_dtype is None else settings.out_dtype, "out_dtype", REAL_DTYPES)
        q = assemble(outputs[0], outputs[1], outputs[2] if fmt.zero_points else None, fmt, tuple(x.shape), dtype)
        return (q, outputs[-1]) if settings.function == "add_rms_norm" else q


class DequantizeSettings(NamedTuple):
    fmt: QuantFormat
    packed_size: Size | None  # This is the size of int4's packed axis, which the arrays do not tell.
    out_dtype: DTypeLike
    kernel: KernelChoice


class Dequantize(Operator[DequantizeSettings]):
    """Dequantizes the arrays of a `Quantized`."""

    inputs: ClassVar = {"values": Array, "scales": Array, "zero_points": Array | None}
    Settings = DequantizeSettings
    description = "dequantizing"

    def apply(self, q: Quantized, out_dtype: DTypeLike, out: Any, kernel: KernelChoice) -> Array:
        """Carries out `Quantized.dequantize`, which finds this operator by its name."""
        fmt, dtype = q.format, q.dtype if out_dtype is None and out is None else out_dtype
        settings = fmt, q.shape[fmt.packed_axis] if fmt.dtype == "int4" else None, dtype, kernel
        return self.run((q.values, q.scales, q.zero_points), out, settings)

    def plan(self, call: Call, request: Request[DequantizeSettings]) -> Plan:
        fmt, packed_size, out_dtype, kernel = request.settings
        if isinstance(request.out, tuple | list):
            raise ArgumentTypeError(f"out is {describe(request.out)}; it must be an array")
        dtype = None if out_dtype is None else require_dtype(out_dtype, "out_dtype", REAL_DTYPES)
        conversion = Conversion(DEQUANTIZE, fmt, packed_size is not None and packed_size % 2 == 1, dtype)
        return plan_of(QuantizeArguments.from_call(call, conversion), call, kernel)

    def infer(self, inputs: Inputs, settings: DequantizeSettings, training: bool) -> Sequence[Allocation]:
        return [Allocation(_dequantized_shape(inputs[0], settings), as_dtype(settings.out_dtype))]


def _dequantized_shape(values: Array, settings: DequantizeSettings) -> tuple[int, ...]:
    shape = list(values.shape)
    if settings.packed_size is not None:
        shape[settings.fmt.packed_axis] = settings.packed_size
    return tuple(shape)


_LAUNCH = QuantizeLaunch(QUANTIZE)
QUANTIZER = register(Quantize(QUANTIZE))
register(Dequantize(DEQUANTIZE))


def quantized_norm(function: str, inputs: Inputs, fmt: QuantFormat, dtype: DType) -> tuple[Any, ...]:
    """Returns a norm of a matrix's rows as a `Quantized` that stands for `dtype`, and then the norm's statistics."""
    values, scales, *statistics = _LAUNCH.run(inputs, None, (function, fmt, False, None, None, True), None, None, True)
    return assemble(values, scales, None, fmt, tuple(values.shape), dtype), *statistics


def require_dtype(dtype: Any, name: str, allowed: tuple[DType, ...]) -> DType:
    """The `DType` that an argument names, if it is `allowed`."""
    if (found := as_dtype(dtype, name)) not in allowed:
        raise ArgumentTypeError(f"{name} is {found}; it must be {' or '.join(map(str, allowed))}")
    return found


def require_range(x: Array, q: Quantized) -> None:
    """Refuses a `q` whose values have saturated. It was made of `x`, or of a norm's result if that is None."""
    if x is not None and dtype_of(x) is float64 and _exceeds(x, float32.largest):
        raise ArgumentError("x holds a number beyond the range of float32, in which quantizing works; scale it down")
    at_limit = dtype_of(q.scales) is float16 and _exceeds(q.scales, _LAST_BUT_ONE)
    if at_limit and (x is None or _exceeds(quantize(x, q.format).scales, float16.largest)):
        raise ArgumentError("a block is too large for a float16 scale, which ends at 65504; use bfloat16 or float32")


def _check_on_host(function: str, x: Array, q: Quantized) -> None:
    """A call on a GPU does not wait for the device, so it cannot check."""
    may_saturate = dtype_of(x) is float64 or dtype_of(q.scales) is float16
    if may_saturate and (framework := framework_of(x)) and framework.device(x, "x").kind == "cpu":
        require_range(x if function == QUANTIZE else None, q)


def _exceeds(x: Array, limit: float) -> bool:
    return bool(over_rows("any", (_is_beyond(x, limit),), None).item())


def parts_of(x: Any) -> tuple[Array, Array | None, Array | None]:
    """Returns the values, the scales and the zero points. A plain array has only the first."""
    return (x.values, x.scales, x.zero_points) if isinstance(x, Quantized) else (x, None, None)


def arrays_of(q: Quantized) -> list[Array]:
    """Returns the arrays that `infer_parts` describes."""
    return [x for x in parts_of(q) if x is not None]
