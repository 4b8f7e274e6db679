"""Every kernel that produces quantized values uses this arithmetic. All of it is in float32.

    scale = scale_for(amax, fmt, scales.dtype)  # `amax` is the block's largest magnitude.
    values.store(index, quantize_line(x, reciprocal(scale), fmt, scales.dtype))

Scales, amaxes and zero points may be lines, with one for each lane of `x`. Finite numbers always give finite ones: a
float16 scale stops at 65504, and its block's values then saturate.
"""

import functools

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.quant_format import QuantFormat
from tilewright.lang import ir, math
from tilewright.lang.conversions import NARROW_HELPERS
from tilewright.lang.operators import lanewise
from tilewright.lang.trace import compute
from tilewright.lang.values import Value, apply, where

_LIMITS = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0, "int4": 7.0}
_LEVELS = 15.0  # int4 with zero points has this many levels above the lowest.
_MIN_SCALE = 2.0**-126
_MAGIC = 1.5 * 2.0**23  # A sum with it is rounded to an integer, which its low bits hold in two's complement.

# These are the steps of the GPU's own exact division, without its branch for a subnormal operand or result.
_RECIPROCAL = lanewise(
    "reciprocal",
    "normal_reciprocal($0)",
    ir.Helper(
        """
TW_FUNCTION float normal_reciprocal(float x) {
  float r;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
  return fmaf(r, fmaf(-x, r, 1.0f), r);
}""",
        "TW_FUNCTION float normal_reciprocal(float x) { return 1 / x; }",
    ),
)


def as_float32(x: Value) -> Value:
    """Converts `x` to float32. A finite float64 stays finite."""
    if x.dtype is lang.float64:
        x = where(math.isfinite(x), math.clamp(x, lang.float32.smallest, lang.float32.largest), x)
    return x.to(lang.float32)


def max_lane(x: Value) -> Value:
    """Gives the largest lane of a line, or NaN. Combine several with `math.maximum`, which keeps NaN too."""
    while x.lanes > 1:
        lanes, half = list(x), x.lanes // 2
        x = math.maximum(lang.line(lanes[:half]), lang.line(lanes[half:]))
    return x


def scale_for(amax: Value, fmt: QuantFormat, dtype: DType = lang.float32) -> Value:
    """The scale takes `amax` to the format's largest value. It is 1 for 0, and NaN if `amax` is not finite.

    It is float32, and `dtype` holds it exactly.
    """
    return _scale(amax, _LIMITS[fmt.dtype], dtype)


def scale_and_zero_for(above: Value, below: Value, dtype: DType = lang.float32) -> tuple[Value, Value]:
    """Gives the float32 scale and zero point of int4 that reaches from `-below` to `above`. 0 stays exact."""
    above, below = math.maximum(above, 0.0), math.maximum(below, 0.0)
    radius = above * 0.5 + below * 0.5  # The sum of halves cannot overflow.
    scale = _scale(radius, _LEVELS / 2, dtype)
    if dtype is lang.float16:  # Where the scale saturates, both sides shrink alike.
        below = below * math.minimum(_LEVELS / 2 * dtype.largest / math.maximum(radius, 1.0), 1.0)
    zero = math.fma(below, reciprocal(scale), _MAGIC) - _MAGIC
    return scale, where(math.isnan(zero), 0.0, zero)


def reciprocal(scale: Value) -> Value:
    """Gives `1 / scale` for what the two functions above give."""
    return apply(_RECIPROCAL, lang.float32, scale)


def quantize_line(
    x: Value, inverse: Value | float, fmt: QuantFormat, scale_dtype: DType, zero: Value | None = None
) -> Value:
    """Rounds `x * inverse` to nearest even, as `fmt.storage`. int4 gives half as many lanes.

    `x` must lie within the amax that the scale came from.
    """
    if fmt.storage.is_float:
        scaled = x * inverse
        if scaled.lanes == 1:
            return quantize_line(lang.line([scaled, scaled]), 1.0, fmt, scale_dtype)[0]
        return compute(Value(fmt.storage, scaled.lanes), _float8_conversion(fmt.storage, scaled.lanes), scaled)
    rounded = math.fma(x, inverse, _MAGIC)
    if zero is not None:  # The zero point has been rounded, so the ends may be a level out.
        rounded = math.clamp(rounded + zero, _MAGIC, _MAGIC + _LEVELS)
    elif scale_dtype is lang.float16:
        rounded = math.clamp(rounded, _MAGIC - _LIMITS[fmt.dtype], _MAGIC + _LIMITS[fmt.dtype])
    bits: Value = rounded.bitcast(lang.uint32)
    if fmt.dtype == "int4":
        lanes = list(bits)
        bits = lang.line(lanes[::2]) & 15 | lang.line(lanes[1::2]) * 16
    return bits.to(fmt.storage)


def _scale(amax: Value, limit: float, dtype: DType) -> Value:
    estimate = amax * (1 / limit)
    quotient = math.fma(math.fma(estimate, -limit, amax), 1 / limit, estimate)  # It equals `/`, but infinity gives NaN.
    scale: Value = where(amax <= 0, 1.0, math.maximum(quotient, _MIN_SCALE))
    if dtype is lang.float32:
        return scale
    if dtype is lang.float16:
        scale = math.minimum(scale, dtype.largest)
    nearest = scale.to(dtype)  # A scale that is too small would take the amax out of range.
    return (nearest.bitcast(lang.uint16) + (nearest.to(lang.float32) < scale)).bitcast(dtype).to(lang.float32)


@functools.cache
def _float8_conversion(dtype: DType, lanes: int) -> ir.Intrinsic:
    """Converts a float32 line to float8 with saturation, two lanes to an instruction where there is one."""
    signature = f"template <int N> TW_FUNCTION Line<u8, N> saturated_{dtype}(Line<float, N> x)"
    one_by_one = f"""
  Line<u8, N> r;
  TW_UNROLL for (int i = 0; i < N; ++i) r[i] = saturate_{dtype}(x[i]);
  return r;"""
    instruction = f"cvt.rn.satfinite.{dtype.name[7:11]}x2.f32"
    helper = ir.Helper(
        f"""
{signature} {{
#if __CUDA_ARCH__ >= 890
  u32 words[(N + 3) / 4];  // not pairs, which the compiler would take apart and join again byte by byte
  TW_UNROLL for (int i = 0; i < N; i += 4)
    asm("{{ .reg .b16 a, b; {instruction} a, %2, %1; {instruction} b, %4, %3; mov.b32 %0, {{a, b}}; }}"
        : "=r"(words[i / 4]) : "f"(x[i]), "f"(x[i + 1]), "f"(x[(i + 2) % N]), "f"(x[(i + 3) % N]));
  return bit_cast<Line<u8, N>>(words);
#else{one_by_one}
#endif
}}""",
        f"\n{signature} {{{one_by_one}\n}}",
    )
    form = f"saturated_{dtype}<{lanes}>($0)"
    return ir.Intrinsic("cast", form, form, (*NARROW_HELPERS[dtype], helper))
