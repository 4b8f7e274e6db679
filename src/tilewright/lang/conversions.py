"""Generates C++ for literals and for conversions between dtypes. Both targets round and saturate alike."""

import functools
import math
import struct

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.lang.ir import Helper, Intrinsic, c_type

# This rounds to nearest even in a format with M mantissa bits and exponent bias B. The result has no sign and no limit.
_ROUND = Helper("""
template <int M, int B> TW_FUNCTION u32 round_magnitude(float x) {
  const u32 bits = bit_cast<u32>(x) & 0x7FFFFFFF, dropped = 23 - M;
  const float aligner = bit_cast<float>(u32(127 - B + dropped + 1) << 23);
  const u32 subnormal = bit_cast<u32>(bit_cast<float>(bits) + aligner) - bit_cast<u32>(aligner);
  const u32 normal = (bits - (u32(127 - B) << 23) + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
  return bits < u32(128 - B) << 23 ? subnormal : normal;
}""")

_BFLOAT16 = Helper(
    """
TW_FUNCTION float from_bfloat16(u16 x) { return bit_cast<float>(u32(x) << 16); }
TW_FUNCTION u16 to_bfloat16(float x) { u16 r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r; }""",
    """
TW_FUNCTION float from_bfloat16(u16 x) { return bit_cast<float>(u32(x) << 16); }
TW_FUNCTION u16 to_bfloat16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}""",
)

_FLOAT16 = Helper(
    """
TW_FUNCTION float from_float16(u16 x) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r; }
TW_FUNCTION u16 to_float16(float x) { u16 r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r; }""",
    """
TW_FUNCTION float from_float16(u16 x) {
  const u32 magnitude = x & 0x7FFF;
  const u32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 0x70000000 : 0x38000000);
  return bit_cast<float>((magnitude < 0x400 ? bit_cast<u32>(int(magnitude) * 0x1p-24f) : normal) | u32(x >> 15) << 31);
}
TW_FUNCTION u16 to_float16(float x) {
  const u32 magnitude = round_magnitude<10, 15>(x);
  return x != x ? 0x7FFF : (magnitude < 0x7C00 ? magnitude : 0x7C00) | (bit_cast<u32>(x) >> 16 & 0x8000);
}""",
)

_FLOAT8 = Helper("""
template <int M, int B, u32 LARGEST> TW_FUNCTION u8 saturate_float8(float x) {
  const u32 magnitude = round_magnitude<M, B>(x);
  return x != x ? 0x7F : (magnitude < LARGEST ? magnitude : LARGEST) | (bit_cast<u32>(x) >> 24 & 0x80);
}
TW_FUNCTION u8 saturate_float8_e4m3fn(float x) { return saturate_float8<3, 7, 0x7E>(x); }
TW_FUNCTION u8 saturate_float8_e5m2(float x) { return saturate_float8<2, 15, 0x7B>(x); }
TW_FUNCTION u8 to_float8_e4m3fn(float x) { return saturate_float8_e4m3fn(x); }
TW_FUNCTION u8 to_float8_e5m2(float x) {
  const u32 bits = bit_cast<u32>(x);
  return (bits & 0x7FFFFFFF) == 0x7F800000 ? 0x7C | (bits >> 24 & 0x80) : saturate_float8_e5m2(x);
}
TW_FUNCTION float from_float8_e5m2(u8 x) { return from_float16(x << 8); }
TW_FUNCTION float from_float8_e4m3fn(u8 x) {
  return from_float16((x & 0x7F) == 0x7F ? 0x7FFF : (x & 0x80) << 8 | (x & 0x7F) << 7) * 256.0f;
}""")

_TRUNCATE = Helper(
    "template <class To, class From> TW_FUNCTION To truncate(From x) { return x != x ? To(0) : To(x); }",
    """
template <class To, class From> TW_FUNCTION To truncate(From x) {
  const To smallest = To(-1) < 0 ? To(To(1) << (8 * sizeof(To) - 1)) : To(0), largest = ~smallest;
  return x != x ? To(0) : x <= From(smallest) ? smallest : x >= From(largest) ? largest : To(x);
}""",
)

# g++ 12 can vectorize the integer of a bool as its comparison's mask, which is -1. So the host hides the bool.
_COUNT = Helper(
    "TW_FUNCTION int count_of(bool x) { return x; }",
    'TW_FUNCTION int count_of(bool x) { asm("" : "+r"(x)); return x; }',
)

NARROW_HELPERS = {
    dtypes.bfloat16: (_BFLOAT16,),
    dtypes.float16: (_ROUND, _FLOAT16),
    dtypes.float8_e4m3fn: (_ROUND, _FLOAT16, _FLOAT8),
    dtypes.float8_e5m2: (_ROUND, _FLOAT16, _FLOAT8),
}


def working(dtype: DType) -> DType:
    """Returns the dtype that arithmetic on `dtype` is carried out in."""
    return dtypes.float32 if dtype in NARROW_HELPERS else dtype


@functools.cache
def conversion(source: DType, target: DType) -> Intrinsic:
    """Converts one lane.

    A float truncates to an integer and saturates at 32 or 64 bits. float8 saturates, but e5m2 keeps infinities.
    """
    form, helpers = "$0", NARROW_HELPERS.get(source, ()) + NARROW_HELPERS.get(target, ())
    if source is dtypes.bool_ and target is dtypes.float32:  # g++ 12 does not vectorize the plain cast
        return Intrinsic("cast", "(float)$0", "($0 ? 1.0f : 0.0f)", lanewise=True)
    if source in NARROW_HELPERS:
        form = f"from_{source}({form})"
    elif source is dtypes.bool_ and target.is_integer:
        form, helpers = "count_of($0)", (_COUNT,)
    if source is dtypes.float64 and target is dtypes.float8_e5m2:  # A finite float64 may be infinite as a float32.
        form = f"($0 - $0 == 0 ? saturate_{target}((float)$0) : to_{target}((float)$0))"
    elif target in NARROW_HELPERS:
        form = f"to_{target}((float){form})"
    elif source.is_float and target.is_integer:
        form = f"({c_type(target)})truncate<{c_type(target) if target.bits >= 32 else 'int'}>({form})"
        helpers += (_TRUNCATE,)
    else:
        form = f"({c_type(target)}){form}"
    return Intrinsic("cast", form, form, helpers, lanewise=True)


@functools.cache
def paired_conversion(target: DType, lanes: int) -> Intrinsic:
    """Converts a float32 line to a 16-bit float line, two lanes to an instruction."""
    kind = "bf16" if target is dtypes.bfloat16 else "f16"
    signature = f"template <int N> TW_FUNCTION Line<u16, N> line_to_{target}(Line<float, N> x)"
    helper = Helper(
        f"""
{signature} {{
  u32 pairs[N / 2];
  TW_UNROLL for (int i = 0; i < N / 2; ++i)
    asm("cvt.rn.{kind}x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(x[2 * i + 1]), "f"(x[2 * i]));
  return bit_cast<Line<u16, N>>(pairs);
}}""",
        f"""
{signature} {{
  Line<u16, N> r;
  for (int i = 0; i < N; ++i) r[i] = to_{target}(x[i]);
  return r;
}}""",
    )
    form = f"line_to_{target}<{lanes}>($0)"
    return Intrinsic("cast", form, form, (*NARROW_HELPERS[target], helper))


def require_fit(number: float, dtype: DType) -> None:
    """Refuses a literal beyond the range of `dtype`."""
    infinite = isinstance(number, float) and not math.isfinite(number)
    slack = 1 + 2**-25 if dtype is dtypes.float32 else 1  # 3.4028235e38 rounds to the largest float32
    if not (dtype.smallest * slack <= number <= dtype.largest * slack or (infinite and dtype.is_float)):
        raise CompileError(f"the literal {number!r} does not fit in {dtype}; convert to a wider type with .to(dtype)")


def literal(number: float, dtype: DType) -> str:
    """Returns `number` as a C++ expression of `dtype`, which is no narrow float."""
    if dtype is dtypes.bool_:
        return "true" if number else "false"
    require_fit(number, dtype)
    if dtype.is_integer:
        number = int(number)
        if dtype is dtypes.int32 and number > dtype.smallest:
            return str(number) if number >= 0 else f"({number})"
        return f"({c_type(dtype)}){number % 2**64}ull"
    code, suffix = ("f", "f") if dtype is dtypes.float32 else ("d", "")
    packed = struct.pack(f"<{code}", number)
    if not math.isfinite(number):
        return f"bit_cast<{c_type(dtype)}>((u{dtype.bits})0x{int.from_bytes(packed, 'little'):X}ull)"
    (rounded,) = struct.unpack(f"<{code}", packed)
    text = repr(float(f"{rounded:.9g}") if suffix else rounded) + suffix
    return f"({text})" if text.startswith("-") else text
