"""Atomic accesses to one element in global or shared memory. Each update returns the element's earlier value.

An `order` holds among all threads of the GPU. A thread that acquires what another released sees all that the other had
written, or had seen, before.
"""

from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.lang.inline import constraint
from tilewright.lang.ir import Helper, Intrinsic, Symbol, c_type
from tilewright.lang.tensor import Tensor
from tilewright.lang.trace import compute, emit
from tilewright.lang.values import Operand, Value, as_operand, cast, common_dtype

_INTEGERS = (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64)
_FLOATS = (dtypes.float32, dtypes.float64)
_ORDERS = ("relaxed", "acquire", "release", "acq_rel")

_ON_HOST = Helper(
    "",
    """
template <int ORDER, class T, class Change> TW_FUNCTION T atomic_update(Thread* self, T* p, Change change) {
  observe(self, p, sizeof(T), sizeof(T), UPDATE);
  if (ORDER == __ATOMIC_RELEASE || ORDER == __ATOMIC_ACQ_REL) released(self, p);
  T old, next;
  __atomic_load(p, &old, __ATOMIC_RELAXED);
  do next = change(old);
  while (!__atomic_compare_exchange(p, &old, &next, true, ORDER, __ATOMIC_RELAXED));
  if (ORDER == __ATOMIC_ACQUIRE || ORDER == __ATOMIC_ACQ_REL) acquired(self, p);
  return old;
}
template <class T> TW_FUNCTION T load_acquire(Thread* self, T* p) {
  observe(self, p, sizeof(T), sizeof(T), POLL);
  T x;
  __atomic_load(p, &x, __ATOMIC_ACQUIRE);
  acquired(self, p);
  return x;
}""",
)


def _checked(
    target: Tensor, index: Any, operands: tuple[Operand, ...], floats: tuple[DType, ...]
) -> tuple[Symbol, ...]:
    """Returns the element's pointer and offset, and then the operands in its dtype."""
    if not isinstance(target, Tensor):
        raise CompileError(f"an atomic takes a tensor and an index, and got {target!r}")
    dtype, allowed = target.dtype, _INTEGERS + floats
    if dtype not in allowed or target.memory.space == "register":
        raise CompileError(f"this atomic needs global or shared {', '.join(map(str, allowed))}, and got {target!r}")
    if dtype.is_integer and operands and common_dtype(*map(as_operand, operands))[0].is_float:
        raise CompileError(f"an atomic on {dtype} takes an integer; convert the float with .to(dtype)")
    values = [cast(x, dtype) for x in operands]
    if any(value.lanes > 1 for value in values):
        raise CompileError("an atomic takes a scalar, not a line")
    element = target._element(index, 1)
    element._check_bounds(None)
    return *element._pointer(), *values


def _space(target: Tensor) -> str:
    return ".global" if target.memory.space == "global" else ""


def _expression(text: str, dtype: DType, count: int) -> str:
    """Returns the CUDA form of PTX whose operands are its result, the element's address and `count` values."""
    kind = constraint(dtype)
    inputs = "".join(f', "{kind}"(${2 + position})' for position in range(count))
    statement = f'asm volatile("{text}" : "={kind}"(r) : "l"($0 + $1){inputs} : "memory");'
    return f"[&] {{ {c_type(dtype)} r; {statement} return r; }}()"


def _update_form(cuda: str, order: str, target: Tensor, count: int) -> str:
    dtype = target.dtype
    # CUDA has signed 64-bit forms only where the sign matters.
    word = dtypes.uint64 if dtype is dtypes.int64 and cuda not in ("Min", "Max") else dtype
    if order == "relaxed":
        arguments = ", ".join(f"({c_type(word)})${2 + position}" for position in range(count))
        return f"atomic{cuda}(({c_type(word)}*)($0 + $1), {arguments})"
    kind = {"f": "f", "i": "s", "u": "u"}[word.name[0]] if cuda in ("Add", "Min", "Max") else "b"
    arguments = ", ".join(f"%{2 + position}" for position in range(count))
    text = f"atom.{order}.gpu{_space(target)}.{cuda.lower()}.{kind}{dtype.bits} %0, [%1], {arguments};"
    return _expression(text, dtype, count)


def _host_update(update: str, order: str, dtype: DType) -> str:
    return f"atomic_update<__ATOMIC_{order.upper()}>(self, $0 + $1, [&]({c_type(dtype)} old) {{ return {update}; }})"


def _atomic(
    cuda: str, update: str, order: str, target: Tensor, index: Any, *operands: Operand, floats: tuple[DType, ...] = ()
) -> Value:
    if order not in _ORDERS:
        raise CompileError(f"order is {order!r}; it must be one of {', '.join(map(repr, _ORDERS))}")
    symbols = _checked(target, index, operands, floats)
    target.memory.written = True
    forms = _update_form(cuda, order, target, len(operands)), _host_update(update, order, target.dtype)
    intrinsic = Intrinsic("atomic", *forms, (_ON_HOST,), synchronizes=order in ("acquire", "acq_rel"))
    return compute(Value(target.dtype), intrinsic, *symbols)


def load_acquire(tensor: Tensor, index: Any) -> Value:
    """Reads `tensor[index]` anew each time, before any of the thread's later accesses."""
    symbols = _checked(tensor, index, (), _FLOATS)
    form = _expression(f"ld.acquire.gpu{_space(tensor)}.b{tensor.dtype.bits} %0, [%1];", tensor.dtype, 0)
    intrinsic = Intrinsic("load_acquire", form, "load_acquire(self, $0 + $1)", (_ON_HOST,), synchronizes=True)
    return compute(Value(tensor.dtype), intrinsic, *symbols)


def store_release(tensor: Tensor, index: Any, value: Operand) -> None:
    """Writes `tensor[index]`, after all of the thread's earlier accesses."""
    symbols, dtype = _checked(tensor, index, (value,), _FLOATS), tensor.dtype
    tensor.memory.written = True
    text = f"st.release.gpu{_space(tensor)}.b{dtype.bits} [%0], %1;"
    form = f'asm volatile("{text}" :: "l"($0 + $1), "{constraint(dtype)}"($2) : "memory");'
    emit(Intrinsic("store_release", form, f"{_host_update('$2', 'release', dtype)};", (_ON_HOST,)), *symbols)


def atomic_add(target: Tensor, index: Any, x: Operand, *, order: str = "relaxed") -> Value:
    """Adds `x` to `target[index]`."""
    return _atomic("Add", "old + $2", order, target, index, x, floats=_FLOATS)


def atomic_min(target: Tensor, index: Any, x: Operand, *, order: str = "relaxed") -> Value:
    """Lowers the integer `target[index]` to `x`."""
    return _atomic("Min", "$2 < old ? $2 : old", order, target, index, x)


def atomic_max(target: Tensor, index: Any, x: Operand, *, order: str = "relaxed") -> Value:
    """Raises the integer `target[index]` to `x`."""
    return _atomic("Max", "$2 > old ? $2 : old", order, target, index, x)


def atomic_and(target: Tensor, index: Any, x: Operand, *, order: str = "relaxed") -> Value:
    """Clears the bits of `target[index]` that `x` lacks."""
    return _atomic("And", "old & $2", order, target, index, x)


def atomic_or(target: Tensor, index: Any, x: Operand, *, order: str = "relaxed") -> Value:
    """Sets the bits of `x` in `target[index]`."""
    return _atomic("Or", "old | $2", order, target, index, x)


def atomic_xor(target: Tensor, index: Any, x: Operand, *, order: str = "relaxed") -> Value:
    """Flips the bits of `x` in `target[index]`."""
    return _atomic("Xor", "old ^ $2", order, target, index, x)


def atomic_exchange(target: Tensor, index: Any, x: Operand, *, order: str = "relaxed") -> Value:
    """Replaces `target[index]` with `x`."""
    return _atomic("Exch", "$2", order, target, index, x, floats=(dtypes.float32,))


def atomic_compare_exchange(
    target: Tensor, index: Any, expected: Operand, x: Operand, *, order: str = "relaxed"
) -> Value:
    """Replaces the integer `target[index]` with `x` if it equals `expected`."""
    return _atomic("CAS", "old == $2 ? $3 : old", order, target, index, expected, x)
