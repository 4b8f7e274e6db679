"""`quantize`, `Quantized.dequantize`, and the road of a norm with `quantize=`."""

import sys
from typing import Any

import tilewright.kernels.quantize  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import DType, as_dtype, float16, float32, float64
from tilewright.arrays.frameworks import framework_of, hook
from tilewright.arrays.quant_format import SCALE_DTYPES, QuantFormat, require_format
from tilewright.arrays.quantized import REAL_DTYPES, Quantized, assemble, is_odd
from tilewright.base.bounded import BoundedDict, Choices
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.selection import plan_of, require_kernel
from tilewright.kernels.quantize.arguments import DEQUANTIZE, QUANTIZE, Conversion, QuantizeArguments, taken_apart
from tilewright.lang.math import isfinite
from tilewright.ops.pointwise import elementwise
from tilewright.ops.rows import over_rows
from tilewright.runtime import dynamo
from tilewright.runtime.call import lone_view
from tilewright.runtime.dispatch import UNREAD, Dispatcher, Miss, make_dispatcher

_dispatchers: Choices[Any, Dispatcher] = Choices(1024)
_dtypes: BoundedDict[Any, DType] = BoundedDict(64)  # by their library's, which is slow to spell

_LAST_BUT_ONE = 65472.0  # This is the largest float16 scale that cannot have saturated.
_is_beyond = elementwise(lambda x, limit: (abs(x) > limit) & isfinite(x))


def quantize(x: Any, fmt: QuantFormat, *, scale_dtype: Any = None, out: Any = None, kernel: Any = None) -> Any:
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
    return quantized(QUANTIZE, (x,), fmt, scale_dtype, None, out, kernel)


def quantized(
    function: str, inputs: tuple[Any, ...], fmt: Any, scale_dtype: Any, out_dtype: Any, out: Any, kernel: Any
) -> Any:
    """Quantizes the first of `inputs`, or the norm `function` of them. `out_dtype` becomes the result's `dtype`."""
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        call = function, inputs, fmt, scale_dtype, out_dtype, out, kernel
        returned = hook.quantization().quantized(*call)
        return dynamo.untraced(quantized, *call) if returned is NotImplemented else returned
    require_format(fmt, "fmt" if function == QUANTIZE else "quantize")
    if out_dtype is not None:
        out_dtype = require_dtype(out_dtype, "out_dtype", REAL_DTYPES)
    if out is not None:
        q, outputs = taken_apart(out, function)
        if q.format is not fmt and q.format != fmt:
            raise ArgumentError(f"out has the format {q.format}, and the one asked for is {fmt}")
        if out_dtype not in (None, q.dtype):
            raise ArgumentTypeError(f"out stands for {q.dtype}, and the dtype asked for is {out_dtype}")
        _run((function, fmt, is_odd(q), scale_dtype, kernel, False), (*inputs, *outputs))
        if not getattr(inputs[0], "is_cuda", False):  # This spares a warm call on a GPU the longer test.
            _check_on_host(function, inputs[0], q)
        return q if q is out else tuple(out)

    def hooked() -> Any:
        return hook.quantization().quantized(function, inputs, fmt, scale_dtype, out_dtype, None, kernel)

    made = _run((function, fmt, False, scale_dtype, kernel, True), (*inputs, None), hooked)
    if type(made) is not tuple or type(made[0]) is Quantized:
        return made
    try:
        shape, dtype = tuple(inputs[0].shape), _dtypes[inputs[0].dtype]
    except (AttributeError, KeyError, TypeError):
        shape, dtype = _described(inputs[0])
    q = assemble(made[0], made[1], made[2] if fmt.zero_points else None, fmt, shape, out_dtype or dtype)
    if scale_dtype is not None or dtype is float64:
        _check_on_host(function, inputs[0], q)
    return (q, made[-1]) if function == "add_rms_norm" else q


def dequantize(q: Quantized, out_dtype: Any, out: Any, kernel: Any) -> Any:
    """`Quantized.dequantize`."""
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        returned = hook.quantization().dequantize(q, out_dtype, out, kernel)
        return dynamo.untraced(dequantize, q, out_dtype, out, kernel) if returned is NotImplemented else returned
    dtype = q.dtype if out_dtype is None and out is None else out_dtype
    settings = DEQUANTIZE, q.format, is_odd(q), dtype, kernel, out is None
    values = q.values, q.scales, q.zero_points, out
    return _run(settings, values, lambda: hook.quantization().dequantize(q, out_dtype, out, kernel))


Quantized._dequantize = dequantize


def require_dtype(dtype: Any, name: str, allowed: tuple[DType, ...]) -> DType:
    """The `DType` that an argument names, if it is `allowed`."""
    if (found := as_dtype(dtype, name)) not in allowed:
        raise ArgumentTypeError(f"{name} is {found}; it must be {' or '.join(map(str, allowed))}")
    return found


def require_range(x: Any, q: Quantized) -> None:
    """Refuses a `q` whose values have saturated. It was made of `x`, or of a norm's result if that is None."""
    if x is not None and _dtype_of(x) is float64 and _exceeds(x, float32.largest):
        raise ArgumentError("x holds a number beyond the range of float32, in which quantizing works; scale it down")
    at_limit = _dtype_of(q.scales) is float16 and _exceeds(q.scales, _LAST_BUT_ONE)
    if at_limit and (x is None or _exceeds(quantize(x, q.format).scales, float16.largest)):
        raise ArgumentError("a block is too large for a float16 scale, which ends at 65504; use bfloat16 or float32")


def _check_on_host(function: str, x: Any, q: Quantized) -> None:
    """A call on a GPU does not wait for the device, so it cannot check."""
    may_saturate = _dtype_of(x) is float64 or _dtype_of(q.scales) is float16
    if may_saturate and (framework := framework_of(x)) and framework.device(x, "x").kind == "cpu":
        require_range(x if function == QUANTIZE else None, q)


def _exceeds(x: Any, limit: float) -> bool:
    return bool(over_rows("any", (_is_beyond(x, limit),), None).item())


def _dtype_of(x: Any) -> DType:
    try:
        return _dtypes[x.dtype]
    except (AttributeError, KeyError, TypeError):
        return _described(x)[1]


def _run(settings: tuple[Any, ...], values: tuple[Any, ...], hooked: Any = None) -> Any:
    try:
        dispatcher = _dispatchers[settings]
    except (KeyError, TypeError):
        dispatcher = None
    if type(returned := UNREAD if dispatcher is None else dispatcher.warm(values)) is not Miss:
        return returned
    if hooked and returned is UNREAD and hook.wanted(values) and (traced := hooked()) is not NotImplemented:
        return traced
    function, fmt, odd, dtype, kernel, _ = settings
    name, allowed = ("out_dtype", REAL_DTYPES) if function == DEQUANTIZE else ("scale_dtype", SCALE_DTYPES)
    conversion = Conversion(function, fmt, odd, None if dtype is None else require_dtype(dtype, name, allowed))
    require_kernel(kernel)
    if dispatcher is None:
        dispatcher = _dispatchers[settings] = make_dispatcher(conversion.names[: len(values)])
    return dispatcher.cold(
        returned, values, lambda call: plan_of(QuantizeArguments.from_call(call, conversion), call, kernel)
    )


def _described(x: Any) -> tuple[tuple[int, ...], DType]:
    """An array that offers only DLPack need not have a shape or a dtype."""
    view = lone_view(x, "x")
    if type(getattr(x, "dtype", [])).__hash__ is not None:
        _dtypes[x.dtype] = view.dtype
    return view.shape, view.dtype
