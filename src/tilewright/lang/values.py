"""Run-time values: immutable scalars and lines whose Python operators add to the trace."""

from __future__ import annotations

import numbers
import operator as python
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType, as_dtype, promote
from tilewright.base.errors import CompileError
from tilewright.lang import conversions, ir, operators
from tilewright.lang.conversions import working
from tilewright.lang.trace import active, compute

_LARGEST_MULTIPLE = 1 << 30

# These say how weak a dtype is. A weaker one counts in promotion only if it is of a higher kind: bool, integer, float.
STRONG, ZERO_DIMENSIONAL, NUMBER = range(3)

NARROWING = "narrowing"  # this names an implicit conversion by promotion, which may wrap a weak integer


def _forward(operator: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: binary(operator, self, other)


def _reflected(operator: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: binary(operator, other, self)


class Value(ir.Symbol):
    """A scalar, or a line of `lanes` scalars, that exists only while the kernel runs."""

    __slots__ = ("_literal", "_multiple", "_source", "_weak", "dtype")
    __array_ufunc__ = None  # NumPy scalars defer to our reflected operators
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, dtype: DType, lanes: int = 1, text: str | None = None, multiple: int = 1, weak: int = STRONG):
        super().__init__(ir.c_type(dtype, lanes), lanes, text)
        self.dtype = dtype
        self._multiple = multiple  # this power of two is known to divide an integer
        self._weak = weak
        self._literal: int | None = None  # an integer constant keeps its number here
        self._source: tuple[Any, int] | None = None  # it was read from this register, after so many stores

    def to(self, dtype: object) -> Value:
        """Converts this value to `dtype`."""
        return rounded(cast(self, dtype), as_dtype(dtype), self._weak % NUMBER)

    def bitcast(self, dtype: object) -> Value:
        """Reinterprets the bits as `dtype`. The number of lanes changes if the widths differ."""
        target = as_dtype(dtype)
        lanes, rest = divmod(self.lanes * self.dtype.bits, target.bits)
        if rest or target is dtypes.bool_:
            raise CompileError(f"cannot read the bits of {self!r} as {target}")
        require_lanes(lanes)
        form = f"bit_cast<{ir.c_type(target, lanes)}>($0)"
        return compute(Value(target, lanes), ir.Intrinsic("bitcast", form, form), self)

    def __getitem__(self, lane: int) -> Value:
        if self.lanes == 1:
            raise CompileError(f"{self!r} is a scalar and cannot be indexed")
        position = range(self.lanes)[python.index(lane)]
        return compute(Value(self.dtype), operators.LANE, self, cast(position, dtypes.int32))

    def __iter__(self) -> Iterator[Value]:
        # Elsewhere a scalar is a line of one lane. In an epilogue, `acc / sum(acc)` would be 1 without a word.
        if self.lanes == 1 and (trace := active.get()) is not None and trace.result_dtype is not None:
            raise CompileError(
                f"{self!r} is one element and cannot be iterated over; the function never sees a row, so it cannot "
                "sum one or take its maximum"
            )
        return iter([self] if self.lanes == 1 else [self[lane] for lane in range(self.lanes)])

    __add__, __radd__ = _forward("+"), _reflected("+")
    __sub__, __rsub__ = _forward("-"), _reflected("-")
    __mul__, __rmul__ = _forward("*"), _reflected("*")
    __truediv__, __rtruediv__ = _forward("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _forward("//"), _reflected("//")
    __mod__, __rmod__ = _forward("%"), _reflected("%")
    __and__, __rand__ = _forward("&"), _reflected("&")
    __or__, __ror__ = _forward("|"), _reflected("|")
    __xor__, __rxor__ = _forward("^"), _reflected("^")
    __lshift__, __rlshift__ = _forward("<<"), _reflected("<<")
    __rshift__, __rrshift__ = _forward(">>"), _reflected(">>")
    __lt__, __le__, __gt__, __ge__ = _forward("<"), _forward("<="), _forward(">"), _forward(">=")
    __eq__, __ne__ = _forward("=="), _forward("!=")  # type: ignore[assignment]
    __rpow__ = _reflected("**")

    def __pow__(self, exponent: Operand) -> Value:
        if not isinstance(exponent, int) or not 0 <= exponent <= (8 if self.dtype.is_float else 64):
            return binary("**", self, exponent)
        base = cast(self, working(self.dtype))
        power = base if exponent else apply(operators.COPY, base.dtype, cast(1, base.dtype), lanes=self.lanes)
        for _ in range(exponent - 1):
            power = power * base
        counts = self.dtype is dtypes.bool_ and type(exponent) is not bool
        return rounded(power, _whole_number() if counts else self.dtype, self._weak)

    def __divmod__(self, other: Operand) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Value, Value]:
        return other // self, other % self

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        return unary(operators.NEGATE, cast(self, _whole_number()) if self.dtype is dtypes.bool_ else self)

    def __abs__(self) -> Value:
        if not self.dtype.is_float:
            return where(self < 0, -self, self) if self.dtype.kind == "int" else self
        suffix = "" if self.dtype is dtypes.float64 else "f"
        return unary(operators.lanewise("abs", f"TW_MATH(fabs{suffix})($0)"), self)

    def __invert__(self) -> Value:
        if self.dtype.is_float:
            raise CompileError(f"`~` needs an integer or a bool, not {self.dtype}")
        return unary(operators.NOT if self.dtype is dtypes.bool_ else operators.INVERT, self)

    def __bool__(self) -> NoReturn:
        raise CompileError(
            f"Python needs the truth of {self!r}, which is known only at run time. Test it with if, while, and, or, "
            "not or tw.math.where. Those statements need the function's unchanged source, and @tw.lang.function "
            "unless a kernel calls the function directly"
        )

    def __index__(self) -> NoReturn:
        raise CompileError(
            f"Python needs the number in {self!r}, which is known only at run time. Use tw.math for functions, "
            ".to(dtype) to convert, tw.lang.registers for a run-time index, or tw.lang.Constant for an argument"
        )

    __int__ = __float__ = __index__

    def __round__(self, digits: object = None) -> NoReturn:
        self.__index__()

    def __deepcopy__(self, memo: object = None) -> Value:
        return self  # a copy would name nothing in the generated code

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        kind = self.dtype.name if self.lanes == 1 else f"{self.dtype} x {self.lanes}"
        return f"<{kind} {self.hint or 'value'}>"


Operand: TypeAlias = Value | int | float
Index: TypeAlias = Value | int


def as_operand(x: Any) -> Operand:
    """Returns `x` as a run-time value or a Python number."""
    if isinstance(x, Value | int) or type(x) is float:
        return x
    if isinstance(x, numbers.Real):
        return int(x) if isinstance(x, numbers.Integral) else float(x)
    if getattr(x, "shape", None) == () and hasattr(x, "item"):  # it is a NumPy bool, 0-d array or ml_dtypes scalar
        return as_operand(x.item())
    advice = "; pass an array as an argument of the kernel, or in epilogue_args" if hasattr(x, "__dlpack__") else ""
    raise CompileError(f"expected a number or a run-time value, and got {type(x).__name__}{advice}")


def multiple_of(x: Index) -> int:
    """Returns a power of two that is known to divide `x`."""
    return x._multiple if isinstance(x, Value) else min(x & -x, _LARGEST_MULTIPLE) or _LARGEST_MULTIPLE


def lanes_of(*operands: Operand) -> int:
    """Returns the number of lanes that an operation on `operands` has."""
    counts = {x.lanes for x in operands if isinstance(x, Value)} - {1}
    if len(counts) > 1:
        raise CompileError(f"cannot combine lines of {' and '.join(map(str, sorted(counts)))} lanes")
    return counts.pop() if counts else 1


def _as_arrays() -> bool:
    return (trace := active.get()) is not None and trace.as_arrays


def _whole_number() -> DType:
    return dtypes.int64 if _as_arrays() else dtypes.int32


def _kind(dtype: DType) -> int:
    return 2 * dtype.is_float + dtype.is_integer


def common_dtype(*operands: Operand) -> tuple[DType, int]:
    """Returns the dtype that `operands` promote to, and how weak it is."""
    by_weakness: dict[int, DType] = {}
    for x in operands:
        if isinstance(x, Value):
            dtype, weak = x.dtype, x._weak
        elif isinstance(x, float | bool):
            dtype, weak = dtypes.float64 if isinstance(x, float) else dtypes.bool_, NUMBER
        else:
            dtype, weak = _whole_number() if -(2**31) <= x < 2**31 else dtypes.int64, NUMBER
        by_weakness[weak] = promote(by_weakness.get(weak, dtype), dtype)
    if (weak := min(by_weakness)) == NUMBER:
        dtype = by_weakness[NUMBER]
        return dtype, NUMBER if dtype.is_float or _as_arrays() else STRONG
    if by_weakness.get(NUMBER) is dtypes.float64:
        by_weakness[NUMBER] = dtypes.float32
    return max((by_weakness[level] for level in sorted(by_weakness)), key=_kind), weak


def float_for(dtype: DType, weak: int) -> DType:
    """Returns the dtype of a quotient or a transcendental function of `dtype`."""
    return dtype if dtype.is_float else dtypes.float64 if weak == NUMBER else dtypes.float32


def _settled(dtype: DType, weak: int) -> DType:
    return dtypes.float32 if weak == NUMBER and dtype.is_float else dtype


def as_value(x: Any) -> Value:
    """Returns `x` as a run-time value. A Python int becomes int32 if it fits, and a Python float becomes float32."""
    x = as_operand(x)
    return cast(x, _settled(*common_dtype(x)))


def cast(x: Operand, dtype: object) -> Value:
    """Returns `x`, a value or a Python number, as a run-time value of `dtype`."""
    target, x = as_dtype(dtype), as_operand(x)
    if not isinstance(x, Value):
        if working(target) is not target:
            conversions.require_fit(x, target)
            return cast(cast(x, dtypes.float32), target)
        constant = Value(target, text=conversions.literal(x, target))
        if target.is_integer:
            constant._literal, constant._multiple = int(x), multiple_of(int(x))
        return constant
    if x.dtype is target:
        return apply(operators.COPY, target, x) if x._weak else x
    if x.dtype is dtypes.float32 and x.lanes > 1 and target in (dtypes.bfloat16, dtypes.float16):
        return compute(Value(target, x.lanes), conversions.paired_conversion(target, x.lanes), x)
    multiple = x._multiple if target.is_integer else 1
    return compute(Value(target, x.lanes, multiple=multiple), conversions.conversion(x.dtype, target), x)


def promoted(x: Operand, dtype: DType) -> Value:
    """Casts to a promoted `dtype`. A step that may wrap a weak integer is marked for the host to check."""
    if not isinstance(x, Value) or not x._weak or not _may_wrap(x, dtype):
        return cast(x, dtype)
    return compute(Value(dtype, x.lanes), conversions.conversion(x.dtype, dtype)._replace(name=NARROWING), x)


def _may_wrap(x: Operand, dtype: DType) -> bool:
    least, most = (x.dtype.smallest, x.dtype.largest) if isinstance(x, Value) else (x, x)
    return dtype.is_integer and not dtype.smallest <= least <= most <= dtype.largest


def _holding(dtype: DType, *operands: Operand) -> DType:
    """Returns the working dtype, or int64 if a weak operand may lie outside that. Nothing is wider than uint64."""
    return dtypes.int64 if dtype.bits < 64 and any(_may_wrap(x, dtype) for x in operands) else working(dtype)


def apply(intrinsic: ir.Intrinsic, dtype: DType, *operands: Value, lanes: int | None = None) -> Value:
    """Returns the result of a lanewise intrinsic."""
    return compute(Value(dtype, lanes or lanes_of(*operands)), intrinsic, *operands)


def rounded(result: Value, dtype: DType, weak: int) -> Value:
    """Rounds a fresh `result` from its working dtype to `dtype`."""
    result = cast(result, dtype)
    result._weak = weak
    return result


def unary(intrinsic: ir.Intrinsic, x: Value) -> Value:
    """Applies `intrinsic` in the working dtype of `x`."""
    wide = cast(x, working(x.dtype))
    return rounded(apply(intrinsic, wide.dtype, wide), x.dtype, x._weak)


def binary(operator: str, a: Any, b: Any) -> Value:
    """Evaluates `a operator b`, where at least one is a run-time value."""
    a, b = as_operand(a), as_operand(b)
    dtype, weak = common_dtype(a, b)
    if dtype is dtypes.bool_ and weak != NUMBER and _as_arrays():
        operator = {"+": "|", "*": "&"}.get(operator, operator)
    if dtype is dtypes.bool_ and operator not in ("&", "|", "^"):
        dtype = _whole_number()
    if operator == "**" and not dtype.is_float:
        raise CompileError("an integer's exponent must be a constant from 0 to 64; convert the base to a float")
    if operator == "/":
        dtype = float_for(dtype, weak)
    if operator in ("/", "//", "%") and not isinstance(b, Value) and b == 0:
        raise CompileError("division by zero")
    if operator in ("<<", ">>") and isinstance(b, int) and b < 0:
        raise CompileError("negative shift count")
    if dtype.is_integer and (shortcut := _integer_shortcut(operator, a, b, dtype)) is not None:
        return rounded(shortcut, dtype, weak)
    if operator in operators.COMPARISONS:
        if dtype.is_float and dtype.bits == 16:  # as in PyTorch, a bfloat16 0.1 equals 0.1
            a, b = (cast(x, dtype) if isinstance(x, Value) or abs(x) <= dtype.largest else x for x in (a, b))
        return rounded(_compare(operator, a, b, _holding(dtype, a, b)), dtypes.bool_, weak if _as_arrays() else STRONG)
    # The host cannot check a 0-d array on a GPU, and these operators would turn its wrapping into a wrong result.
    unchecked = [x for x in (a, b) if isinstance(x, Value) and x._weak == ZERO_DIMENSIONAL]
    wide = _holding(dtype, *unchecked) if operator in ("//", "%", "<<", ">>") else working(dtype)
    x, y = promoted(a, wide), promoted(b, wide)
    result = rounded(apply(operators.binary(operator, wide), wide, x, y), dtype, weak)
    if operator in ("+", "-"):
        result._multiple = min(x._multiple, y._multiple)
    elif operator == "*":
        result._multiple = min(x._multiple * y._multiple, _LARGEST_MULTIPLE)
    return result


def _compare(operator: str, a: Operand, b: Operand, dtype: DType) -> Value:
    """No dtype holds both uint64 and a signed integer, so a negative one is compared as -1 is with 0."""
    types = [x.dtype for x in (a, b) if isinstance(x, Value)]
    if dtypes.uint64 in types and any(x.kind == "int" for x in types):
        signed, signs = (b, (0, -1)) if types[0] is dtypes.uint64 else (a, (-1, 0))
        unsigned = binary(operator, cast(a, dtypes.uint64), cast(b, dtypes.uint64))
        return where(signed < 0, binary(operator, *map(as_value, signs)), unsigned)  # type: ignore[no-any-return]
    return apply(operators.binary(operator, dtype), dtypes.bool_, cast(a, dtype), cast(b, dtype))


def _integer_shortcut(operator: str, a: Operand, b: Operand, dtype: DType) -> Value | None:
    if operator in ("+", "*") and isinstance(b, Value):
        a, b = b, a
    if not isinstance(a, Value) or not isinstance(b, int) or a.dtype is not dtype:
        return None
    if (operator, b) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
        return a
    if operator in ("//", "%") and 0 < b <= dtype.largest and b & (b - 1) == 0:
        if operator == "%":
            return a & (b - 1)
        return apply(operators.SHIFT_RIGHT_IN_RANGE, dtype, a, cast(b.bit_length() - 1, dtypes.int32))
    return None


def where(condition: Any, a: Any, b: Any) -> Any:
    """Returns `a` where `condition` holds and `b` elsewhere, lane by lane. Both are computed."""
    if not isinstance(condition, Value):
        return a if condition else b
    a, b = as_operand(a), as_operand(b)
    dtype, weak = common_dtype(a, b)
    if _as_arrays() and condition._weak < weak:
        dtype, weak = _settled(dtype, weak), condition._weak
    test = cast(condition, dtypes.bool_)
    if dtype.is_integer and isinstance(a, int) and isinstance(b, int):
        test = cast(test, dtypes.int32)  # otherwise the compiler finds that conversion itself: see `conversions._COUNT`
    # A weak integer must fit only where it is chosen, so a clamp may have a bound beyond the dtype.
    wide = _holding(dtype, *(x for x in (a, b) if isinstance(x, Value))) if dtype.is_integer else dtype
    chosen = apply(operators.SELECT, wide, test, promoted(a, wide), promoted(b, wide))
    return rounded(chosen if wide is dtype else promoted(rounded(chosen, wide, NUMBER), dtype), dtype, weak)


def line(values: Sequence[Operand], dtype: object = None) -> Value:
    """Makes a line (a vector) of the given scalars, whose number must be a power of two."""
    scalars = [as_operand(x) for x in values]
    require_lanes(len(scalars))
    if lanes_of(*scalars) != 1:
        raise CompileError("a line is made of scalars, not of lines")
    target = _settled(*common_dtype(*scalars)) if dtype is None else as_dtype(dtype)
    if len(scalars) == 1:
        return cast(scalars[0], target)
    form = f"{ir.c_type(target, len(scalars))}{{{', '.join(f'${i}' for i in range(len(scalars)))}}}"
    return compute(Value(target, len(scalars)), ir.Intrinsic("line", form, form), *(cast(x, target) for x in scalars))


def require_lanes(lanes: int) -> None:
    """Refuses a number of lanes that no line has."""
    if python.index(lanes) not in (1, 2, 4, 8, 16, 32, 64):
        raise CompileError(f"a line has 1, 2, 4, 8, 16, 32 or 64 lanes, not {lanes}")


def scalar(x: Any, dtype: DType, what: str) -> Value:
    """Converts `x`, a scalar integer or bool, to `dtype`. `what` names it in the error."""
    x = as_operand(x)
    if isinstance(x, float) or (isinstance(x, Value) and (x.dtype.is_float or x.lanes != 1)):
        raise CompileError(f"{what} must be an integer, not {x!r}")
    return cast(x, dtype)
