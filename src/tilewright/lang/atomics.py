"""Atomic updates of one element in global or shared memory. Each returns the element's earlier value."""

from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.lang.ir import Helper, Intrinsic, c_type
from tilewright.lang.tensor import Tensor
from tilewright.lang.trace import compute
from tilewright.lang.values import Operand, Value, as_operand, cast, common_dtype

_INTEGERS = (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64)

_UPDATE = Helper(
    "",
    """
template <class T, class Change> TW_FUNCTION T atomic_update(Thread* self, T* p, Change change) {
  observe(self, p, sizeof(T), sizeof(T), UPDATE);
  T old, next;
  __atomic_load(p, &old, __ATOMIC_RELAXED);
  do next = change(old);
  while (!__atomic_compare_exchange(p, &old, &next, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return old;
}""",
)


def _atomic(
    cuda: str, update: str, target: Tensor, index: Any, *operands: Operand, floats: tuple[DType, ...] = ()
) -> Value:
    if not isinstance(target, Tensor):
        raise CompileError(f"an atomic takes a tensor and an index, and got {target!r}")
    dtype, allowed = target.dtype, _INTEGERS + floats
    if dtype not in allowed or target.memory.space == "register":
        raise CompileError(f"this atomic needs global or shared {', '.join(map(str, allowed))}, and got {target!r}")
    if dtype.is_integer and common_dtype(*map(as_operand, operands))[0].is_float:
        raise CompileError(f"an atomic on {dtype} takes an integer; convert the float with .to(dtype)")
    values = [cast(x, dtype) for x in operands]
    if any(value.lanes > 1 for value in values):
        raise CompileError("an atomic takes a scalar, not a line")
    # CUDA has signed 64-bit forms only where the sign matters.
    ctype = c_type(dtypes.uint64 if dtype is dtypes.int64 and cuda not in ("Min", "Max") else dtype)
    arguments = ", ".join(f"({ctype})${2 + position}" for position in range(len(values)))
    intrinsic = Intrinsic(
        "atomic",
        f"atomic{cuda}(({ctype}*)($0 + $1), {arguments})",
        f"atomic_update(self, $0 + $1, [&]({c_type(dtype)} old) {{ return {update}; }})",
        (_UPDATE,),
    )
    target.memory.written = True
    element = target._element(index, 1)
    element._check_bounds(None)
    return compute(Value(dtype), intrinsic, *element._pointer(), *values)


def atomic_add(target: Tensor, index: Any, x: Operand) -> Value:
    """Adds `x` to `target[index]`."""
    return _atomic("Add", "old + $2", target, index, x, floats=(dtypes.float32, dtypes.float64))


def atomic_min(target: Tensor, index: Any, x: Operand) -> Value:
    """Lowers the integer `target[index]` to `x`."""
    return _atomic("Min", "$2 < old ? $2 : old", target, index, x)


def atomic_max(target: Tensor, index: Any, x: Operand) -> Value:
    """Raises the integer `target[index]` to `x`."""
    return _atomic("Max", "$2 > old ? $2 : old", target, index, x)


def atomic_and(target: Tensor, index: Any, x: Operand) -> Value:
    """Clears the bits of `target[index]` that `x` lacks."""
    return _atomic("And", "old & $2", target, index, x)


def atomic_or(target: Tensor, index: Any, x: Operand) -> Value:
    """Sets the bits of `x` in `target[index]`."""
    return _atomic("Or", "old | $2", target, index, x)


def atomic_xor(target: Tensor, index: Any, x: Operand) -> Value:
    """Flips the bits of `x` in `target[index]`."""
    return _atomic("Xor", "old ^ $2", target, index, x)


def atomic_exchange(target: Tensor, index: Any, x: Operand) -> Value:
    """Replaces `target[index]` with `x`."""
    return _atomic("Exch", "$2", target, index, x, floats=(dtypes.float32,))


def atomic_compare_exchange(target: Tensor, index: Any, expected: Operand, x: Operand) -> Value:
    """Replaces the integer `target[index]` with `x` if it equals `expected`."""
    return _atomic("CAS", "old == $2 ? $3 : old", target, index, expected, x)
