"""Looks up a run-time index in a Python sequence or a small NumPy array."""

import functools
import hashlib
import struct
import sys
from collections.abc import Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.base.errors import CompileError
from tilewright.lang import conversions, ir
from tilewright.lang.tensor import bounds_check
from tilewright.lang.trace import compute, emit
from tilewright.lang.values import STRONG, Operand, Value, as_operand, as_value, cast, common_dtype, rounded, where

_MOST_SELECTS = 8  # A longer table of constants is an array in memory.
_MAX_ITEMS = 4096
_SUBSCRIPTS = tuple(kind.__getitem__ for kind in (list, tuple, range, bytes))


def indexable(container: Any) -> Any:
    """Returns the object that rewritten code subscripts in place of `container`."""
    is_table = getattr(type(container), "__getitem__", None) in _SUBSCRIPTS or is_numpy_array(container)
    return _Table(container) if is_table else container


def is_numpy_array(x: Any) -> bool:
    """Returns whether `x` is a plain NumPy array. NumPy is not imported to find out."""
    return type(x) is getattr(sys.modules.get("numpy"), "ndarray", None)


class _Table:
    __slots__ = ("_items",)

    def __init__(self, items: Any) -> None:
        self._items = items

    def __getitem__(self, index: Any) -> Any:
        items = self._items
        if isinstance(index, Value):
            return _item(items, _position(index, len(items)))
        if type(index) is not tuple or not is_numpy_array(items) or not any(isinstance(x, Value) for x in index):
            return items[index]
        if len(index) != items.ndim or any(isinstance(x, slice | None) or x is ... for x in index):
            raise CompileError(f"with a run-time index, a table of shape {items.shape} needs an integer for each axis")
        items = items[tuple(slice(None) if isinstance(x, Value) else x for x in index)]
        flat: Any = 0
        for x, size in zip([x for x in index if isinstance(x, Value)], items.shape, strict=True):
            flat = flat * size + _position(x, size)
        return _item(items.ravel(), flat)


def _position(index: Value, size: int) -> Value:
    """Returns an int32 within the table. A negative index counts from the end; the simulator reports one outside."""
    if index.dtype.is_float or index.lanes != 1:
        raise CompileError(f"a table's index must be one integer, not {index!r}")
    if not 0 < size <= _MAX_ITEMS:
        raise CompileError(f"a table with a run-time index has 1 to {_MAX_ITEMS} items, and this one has {size}")
    position = cast(index, dtypes.int64 if index.dtype.bits == 64 or index.dtype is dtypes.uint32 else dtypes.int32)
    if index.dtype.kind == "int":
        position = where(position < 0, position + size, position)
    emit(bounds_check("the table", 1), position, as_value(size), as_value(True))
    return cast(where((position < 0) | (position >= size), size - 1, position), dtypes.int32)


def _item(items: Any, position: Value) -> Any:
    """Returns the item at `position`, which is a tuple in a table of rows."""
    if all(isinstance(x, tuple | list) or (is_numpy_array(x) and x.ndim) for x in items):
        if len(set(map(len, items))) > 1:
            raise CompileError("a table with a run-time index needs rows of one length")
        columns = items.swapaxes(0, 1) if is_numpy_array(items) else zip(*items, strict=True)
        row = [_item(column, position) for column in columns]
        return type(items[0])._make(row) if hasattr(items[0], "_make") else tuple(row)
    try:
        numbers = [as_operand(x) for x in items]
    except CompileError as error:
        raise CompileError(f"a table with a run-time index holds only numbers, or rows of them: {error}") from None
    dtype, weak = (as_dtype(items.dtype), STRONG) if is_numpy_array(items) else common_dtype(*numbers)
    if any(isinstance(x, Value) for x in numbers):
        return _selected(numbers, position, dtype, weak)
    if not dtype.is_float:
        weak = STRONG  # A Python int would have to fit in the other operand's dtype, and an item need not.
    if len(numbers) <= _MOST_SELECTS:
        return _selected(numbers, position, dtype, weak)
    wide = conversions.working(dtype)
    load = _load(tuple(_bits(x, wide) for x in numbers), wide)
    return rounded(compute(Value(wide), load, position), dtype, weak)


def _selected(numbers: Sequence[Operand], position: Value, dtype: DType, weak: int) -> Value:
    chosen: Any = numbers[-1]
    for number, x in enumerate(numbers):
        chosen = where(position == number, cast(x, dtype), cast(chosen, dtype))
    return rounded(chosen, dtype, weak)


def _bits(number: Any, dtype: DType) -> int:
    if dtype.is_float:
        return int.from_bytes(struct.pack("<f" if dtype.bits == 32 else "<d", number), "little")
    conversions.require_fit(number, dtype)
    return int(number) % (1 << 8 * dtype.itemsize)


@functools.lru_cache(64)
def _load(words: tuple[int, ...], dtype: DType) -> ir.Intrinsic:
    """Reads a constant array. It is written as bits, because an infinity or a NaN has no literal."""
    listed = ", ".join(map(hex, words))
    name = f"table_{dtype}_{hashlib.sha256(listed.encode()).hexdigest()[:16]}"
    definition = f"const u{8 * dtype.itemsize} {name}[] = {{{listed}}};"
    form = f"bit_cast<{ir.c_type(dtype)}>({name}[$0])"
    return ir.Intrinsic("table", form, form, (ir.Helper(f"static __device__ {definition}", f"static {definition}"),))
