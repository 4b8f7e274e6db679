"""Generates C++ for Python's operators, with Python's meaning where C++ has another or none."""

import functools

from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.lang.ir import Helper, Intrinsic, c_type

COMPARISONS = frozenset(("<", "<=", ">", ">=", "==", "!="))
BITWISE = frozenset(("&", "|", "^", "<<", ">>"))

# A zero divisor gives zero, and so cannot kill the process on the host.
_INTEGER_DIVISION = Helper("""
template <class T> TW_FUNCTION T floor_divide(T a, T b) {
  if (b == 0) return 0;
  if (T(-1) < 0 && b == T(-1)) return T(0 - u64(a));
  const T q = a / b, r = a - q * b;
  return q - (r != 0 && (r < 0) != (b < 0));
}
template <class T> TW_FUNCTION T floor_modulo(T a, T b) { return b == 0 ? T(0) : T(a - floor_divide(a, b) * b); }""")

_FLOAT_DIVISION = Helper("""
TW_FUNCTION float truncated_modulo(float a, float b) { return TW_MATH(fmodf)(a, b); }
TW_FUNCTION double truncated_modulo(double a, double b) { return TW_MATH(fmod)(a, b); }
template <class T> TW_FUNCTION T float_modulo(T a, T b) {
  const T r = truncated_modulo(a, b);
  return r == 0 ? T(TW_MATH(copysign)(0.0, double(b))) : (r < 0) != (b < 0) ? r + b : r;
}
template <class T> TW_FUNCTION T float_floor_divide(T a, T b) {
  if (b == 0) return a / b;
  const T r = truncated_modulo(a, b), q = (a - r) / b - T(r != 0 && (r < 0) != (b < 0));
  return T(q == 0 ? TW_MATH(copysign)(0.0, double(a / b)) : TW_MATH(rint)(double(q)));
}""")

_SHIFTS = Helper("""
template <class T> TW_FUNCTION T shift_left(T a, T n) { return u64(n) < 8 * sizeof(T) ? T(u64(a) << n) : T(0); }
template <class T> TW_FUNCTION T shift_right(T a, T n) { return u64(n) < 8 * sizeof(T) ? T(a >> n) : T(-(a < 0)); }""")


def lanewise(name: str, form: str, *helpers: Helper, host_vector: bool = False) -> Intrinsic:
    """Returns an operation on each lane whose two forms are the same."""
    return Intrinsic(name, form, form, helpers, lanewise=True, host_vector=host_vector)


@functools.cache
def binary(operator: str, dtype: DType) -> Intrinsic:
    """Returns the intrinsic for `$0 operator $1` on operands of `dtype`."""
    if operator in BITWISE and dtype.is_float:
        raise CompileError(f"`{operator}` needs integers, not {dtype}")
    ctype = c_type(dtype)
    if operator in ("//", "%"):
        name = "floor_divide" if operator == "//" else "modulo" if dtype.is_float else "floor_modulo"
        if dtype.is_float:
            return lanewise(operator, f"float_{name}<{ctype}>($0, $1)", _FLOAT_DIVISION)
        return lanewise(operator, f"{name}<{ctype}>($0, $1)", _INTEGER_DIVISION)
    if operator in ("<<", ">>"):
        return lanewise(operator, f"shift_{'left' if operator == '<<' else 'right'}<{ctype}>($0, $1)", _SHIFTS)
    if operator == "**":
        return lanewise(operator, f"TW_MATH(pow{'f' if dtype.bits == 32 else ''})($0, $1)")
    return lanewise(operator, f"$0 {operator} $1", host_vector=operator not in COMPARISONS and dtype.bits >= 32)


SHIFT_RIGHT_IN_RANGE = lanewise(">>", "$0 >> $1")
NEGATE = lanewise("-", "-$0")
INVERT = lanewise("~", "~$0")
NOT = lanewise("not", "!$0")
SELECT = lanewise("where", "$0 ? $1 : $2")
COPY = lanewise("copy", "$0")
READ = Intrinsic("read", "$0", "$0")
ASSIGN = Intrinsic("assign", "$0 = $1;", "$0 = $1;")
LANE = Intrinsic("lane", "$0[$1]", "$0[$1]")
