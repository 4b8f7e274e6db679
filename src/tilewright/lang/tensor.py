"""Tensors in global memory, shared memory and registers."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NoReturn

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.view import contiguous_strides
from tilewright.base.errors import CompileError
from tilewright.lang import ir, joins
from tilewright.lang.flow import condition
from tilewright.lang.threads import HOPPER, cluster_rank
from tilewright.lang.trace import compute, current, emit
from tilewright.lang.values import (
    Index,
    Operand,
    Value,
    as_operand,
    as_value,
    cast,
    line,
    multiple_of,
    require_lanes,
    scalar,
)

MAX_SHARED_BYTES = 1 << 20
MAX_REGISTER_BYTES = 1 << 19

# ALIGNMENT is what the tracer has proved of the address. It decides how wide the GPU's accesses are.
_ACCESS = ir.Helper(
    """
template <int BYTES> struct alignas(BYTES) Word { u32 parts[BYTES / 4]; };
template <> struct Word<2> { u16 part; };
template <> struct Word<1> { u8 part; };
template <class T, int ALIGNMENT> struct Words { Word<ALIGNMENT> words[sizeof(T) / ALIGNMENT]; };
template <class T, int ALIGNMENT> TW_FUNCTION T load(const void* p, bool mask = true, T other = {}) {
  Words<T, ALIGNMENT> copy = bit_cast<Words<T, ALIGNMENT>>(other);
  if (mask) copy = *(const Words<T, ALIGNMENT>*)p;
  return bit_cast<T>(copy);
}
template <class T, int ALIGNMENT> TW_FUNCTION void store(void* p, T x) {
  *(Words<T, ALIGNMENT>*)p = bit_cast<Words<T, ALIGNMENT>>(x);
}""",
    """
template <class T, int ALIGNMENT> TW_FUNCTION T load(Thread* self, const void* p, bool mask = true, T x = T()) {
  if (!mask) return x;
  observe(self, p, sizeof x, ALIGNMENT, READ);
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}
template <class T, int ALIGNMENT> TW_FUNCTION void store(Thread* self, void* p, T x) {
  observe(self, p, sizeof x, ALIGNMENT, WRITE);
  __builtin_memcpy(p, &x, sizeof x);
}""",
)
_MAP_TO_RANK = ir.Helper(
    """
template <class T> TW_FUNCTION T* map_to_rank(T* p, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(p) : "r"(rank));
  return p;
}""",
    "",
)

_SHARED_ADDRESS = ir.Intrinsic(
    "shared address", "(int)__cvta_generic_to_shared($0)", "int((char*)$0 - self->shared) + SHARED_WINDOW"
)
_PREFETCHES = {
    cache: ir.Intrinsic("prefetch", f'if ($2) asm volatile("prefetch.global.{cache} [%0];" :: "l"($0 + $1));', ";")
    for cache in ("L1", "L2")
}


@functools.cache
def _access(form: str) -> ir.Intrinsic:
    access = "WRITE" if "$0[$1] = " in form else "READ"
    watched = form.replace("$0[$1]", f"*watch(self, $0 + $1, {access})") if "$0[$1]" in form else None
    return ir.Intrinsic("memory access", form, form.replace(">(", ">(self, "), (_ACCESS,), watched=watched)


@functools.lru_cache(1024)
def bounds_check(name: str, lanes: int) -> ir.Intrinsic:
    """Returns the simulator's check of a position against a size, where a mask holds."""
    report = ir.simulated("OUT_OF_BOUNDS", ir.string_literal(name).replace("$", "$$"), 0, str(lanes), 1)
    return ir.Intrinsic("bounds check", "", "", simulated=f"if ($2 && ($0 < 0 || $0 > $1 - {lanes})) {report}")


@dataclasses.dataclass(eq=False)
class Memory:
    """One allocation or array argument. `alignment` is in bytes."""

    pointer: ir.Symbol
    dtype: DType
    space: Literal["global", "shared", "cluster", "register"]
    alignment: int
    written: bool = False
    shared_address: Value | None = None
    writes: int = 0  # this many stores have been traced


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A strided window on memory. `x[i, j]` is an element, and fewer indices or a slice give a smaller tensor.

    A constant index is checked against a constant size, and counts from the end if negative. A run-time index must
    lie within the size.
    """

    memory: Memory
    offset: Index
    shape: tuple[Index, ...] = dataclasses.field(metadata=joins.FIXED)
    strides: tuple[Index, ...] = dataclasses.field(metadata=joins.FIXED)

    # The simulator checks these run-time indices that led here, each with its axis's size and its lanes. This is
    # no field, so a copy that merges two paths has none.
    _indices: ClassVar[tuple[tuple[Index, Index, int], ...]] = ()

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> Any:
        window = self._select(index)
        return window if window.shape else window._read(1, None, 0)

    def __setitem__(self, index: Any, x: Operand) -> None:
        if isinstance(x, Value) and x.lanes > 1:
            raise CompileError("one element cannot hold a line; use .store(index, line)")
        self.store(index, x)

    def load(self, index: Any, lanes: int = 1, *, mask: Any = None, other: Operand = 0) -> Value:
        """Loads `lanes` elements from `index` along the last axis. Where `mask` is false, it gives `other` instead."""
        require_lanes(lanes)
        first = self._element(index, lanes)
        if lanes == 1 or self._has_unit_stride():
            return first._read(lanes, mask, other)
        fill = list(other) if isinstance(other, Value) and other.lanes == lanes else [other] * lanes
        return line([self._lane(first, lane)._read(1, mask, fill[lane]) for lane in range(lanes)])

    def store(self, index: Any, x: Operand, *, mask: Any = None) -> None:
        """Writes a scalar or a line, converted to this tensor's dtype, from `index` along the last axis."""
        value = cast(x, self.dtype)
        first = self._element(index, value.lanes)
        if value.lanes == 1 or self._has_unit_stride():
            first._write(value, mask)
        else:
            for lane, element in enumerate(value):
                self._lane(first, lane)._write(element, mask)

    def prefetch(self, index: Any, *, mask: Any = True, cache: str = "L1") -> None:
        """Asks for the global memory at `index` to be brought into the cache "L1" or "L2"."""
        if cache not in _PREFETCHES:
            raise CompileError(f"cache is {cache!r}; it must be 'L1' or 'L2'")
        emit(_PREFETCHES[cache], *tensor_in("global", self._element(index, 1), "prefetch")._pointer(), _mask(mask))

    def reshape(self, *shape: int) -> Tensor:
        """Returns the same elements under another constant shape. The tensor must be contiguous, of constant shape."""
        constant = all(isinstance(x, int) for x in (*self.shape, *self.strides))
        shape = _constant_shape(shape[0] if len(shape) == 1 else shape)
        sizes: Any = self.shape
        if not constant or self.strides != contiguous_strides(sizes) or math.prod(shape) != math.prod(sizes):
            raise CompileError(f"cannot reshape {self!r} to {shape}")
        return Tensor(self.memory, self.offset, shape, contiguous_strides(shape))._indexed_by(self._indices)

    def at(self, *index: Index) -> Tensor:
        """Returns the element at `index` as a tensor of no axes, for an intrinsic that takes an address."""
        return self._element(index, 1)

    def in_block(self, rank: Index) -> Tensor:
        """Returns this shared tensor in the cluster's block of that rank, which must still be running."""
        memory = tensor_in("shared", self, "in_block").memory
        host = f"({memory.pointer.ctype})((char*)$0 + ($1 - $2) * self->shared_span)"
        intrinsic = ir.Intrinsic("in_block", "map_to_rank($0, $1)", host, (_MAP_TO_RANK,), HOPPER, synchronizes=True)
        ranks = scalar(rank, dtypes.int32, "a rank"), cluster_rank()
        pointer = compute(ir.Symbol(memory.pointer.ctype), intrinsic, memory.pointer, *ranks)
        pointer.hint = memory.pointer.hint
        twin = dataclasses.replace(self, memory=Memory(pointer, self.dtype, "cluster", memory.alignment))
        return twin._indexed_by(self._indices)

    @property
    def address(self) -> Value:
        """The first element's address for inline PTX: int32 in shared memory, uint64 in global memory."""
        if (base := self.memory.shared_address) is not None:
            return cast(base + self.offset * self.dtype.itemsize, dtypes.int32)
        tensor_in("global", self, ".address").memory.written = True  # nothing is known of what the PTX does
        return self.address_to_read()

    def address_to_read(self) -> Value:
        """Returns `address` in global memory, for PTX that does not write there."""
        return compute(Value(dtypes.uint64), _access("(u64)($0 + $1)"), *self._pointer())

    def _shared_address(self, mask: Any = None) -> Value:
        """Returns the address for an instruction that uses it where `mask` holds."""
        self._check_bounds(mask)
        return self.address

    def rebased(self) -> Tensor:
        """Moves this shared tensor's offset into its address, so that indexing the result adds only one term."""
        memory = self.memory
        pointer = compute(ir.Symbol(memory.pointer.ctype), _access("$0 + $1"), *self._pointer())
        pointer.hint, alignment = memory.pointer.hint, min(memory.alignment, multiple_of(address := self.address))
        moved = Memory(pointer, self.dtype, "shared", alignment, shared_address=address)
        return Tensor(moved, 0, self.shape, self.strides)._indexed_by(self._indices)

    def bitcast(self, dtype: DType) -> Tensor:
        """Returns a whole allocation of shared memory with another dtype, and so another length of its last axis."""
        memory, ctype = tensor_in("shared", self, "bitcast").memory, f"{ir.c_type(dtype)}*"
        with current().revisiting(current().preamble):
            pointer = compute(ir.Symbol(ctype), _access(f"({ctype})$0"), memory.pointer)
        pointer.hint, pointer.serial = memory.pointer.hint, 0
        sizes: Any = (*self.shape[:-1], self.shape[-1] * self.dtype.itemsize // dtype.itemsize)
        shape = _constant_shape(sizes)
        return Tensor(dataclasses.replace(memory, pointer=pointer, dtype=dtype), 0, shape, contiguous_strides(shape))

    def aligned(self, start: Value, count: int, dtype: DType | None = None) -> Tensor:
        """Returns `count` elements from `start` past the first one, where the caller knows of a 16-byte boundary.

        They may be read as another `dtype` of the same size.
        """
        element, offset = dtype or self.dtype, cast(self.offset + start, current().index_dtype)
        offset._multiple = 16 // element.itemsize  # This holds for the address, which is what an access needs.
        return Tensor(dataclasses.replace(self.memory, dtype=element, alignment=16), offset, (count,), (1,))

    def _pointer(self) -> tuple[ir.Symbol, Value]:
        return self.memory.pointer, as_value(self.offset)

    def _has_unit_stride(self) -> bool:
        return isinstance(self.strides[-1], int) and self.strides[-1] == 1

    def _lane(self, first: Tensor, lane: int) -> Tensor:
        element = Tensor(self.memory, first.offset + lane * self.strides[-1], (), ())
        return element._indexed_by(() if lane else first._indices)

    def _indexed_by(self, indices: tuple[tuple[Index, Index, int], ...]) -> Tensor:
        object.__setattr__(self, "_indices", indices)
        return self

    def _check_bounds(self, mask: Any) -> None:
        name = self.memory.pointer.hint or ""
        for position, size, lanes in self._indices:
            operands = as_value(position), as_value(size)
            if all(x.block is None or x.block.is_open for x in operands):
                emit(bounds_check(name, lanes), *operands, _mask(True if mask is None else mask))

    def _select(self, index: Any, lanes: int = 1) -> Tensor:
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) > self.ndim:
            raise CompileError(f"{len(indices)} indices for {self!r}")
        offset, kept, unchecked = self.offset, list(range(len(indices), self.ndim)), self._indices
        sizes = list(self.shape)
        for axis, position in enumerate(indices):
            if isinstance(position, slice):
                start, sizes[axis] = _span(position, sizes[axis])
                if start:
                    offset = offset + start * self.strides[axis]
                kept.append(axis)
                continue
            size, stride, count = self.shape[axis], self.strides[axis], lanes if axis == self.ndim - 1 else 1
            position = _position(position, size, count)
            if isinstance(position, Value) or isinstance(size, Value):
                unchecked += ((position, size, count),)
            if not any(isinstance(x, int) and x == 0 for x in (position, stride)):
                offset = offset + position * stride
        kept.sort()
        shape, strides = tuple(sizes[i] for i in kept), tuple(self.strides[i] for i in kept)
        return Tensor(self.memory, offset, shape, strides)._indexed_by(unchecked)

    def _element(self, index: Any, lanes: int) -> Tensor:
        element = self._select(index, lanes)
        if element.shape or (lanes > 1 and not self.shape):
            raise CompileError(f"{self!r} needs {self.ndim} indices here, and no slice")
        return element

    def _types(self, dtype: DType, lanes: int) -> str:
        proved = min(self.memory.alignment, multiple_of(self.offset) * self.dtype.itemsize)
        return f"{ir.c_type(dtype, lanes)}, {min(proved, lanes * self.dtype.itemsize, 16)}"

    def _read(self, lanes: int, mask: Any, other: Operand) -> Value:
        self._check_bounds(mask)
        # NumPy and PyTorch take any byte but 0 for true, and C++ takes only 1. So their bools are read as bytes.
        as_bytes = self.dtype is dtypes.bool_ and self.memory.space == "global"
        stored = dtypes.uint8 if as_bytes else self.dtype
        if mask is None or mask is True:
            plain = self.memory.space == "register" and lanes == 1
            form = "$0[$1]" if plain else f"load<{self._types(stored, lanes)}>($0 + $1)"
            loaded = compute(Value(stored, lanes), _access(form), *self._pointer())
            if self.memory.space == "register":
                loaded._source = self, self.memory.writes
        else:
            fill = cast(other, self.dtype)
            if fill.lanes != lanes:
                fill = line([fill] * lanes)
            form = f"load<{self._types(stored, lanes)}>($0 + $1, $2, $3)"
            loaded = compute(Value(stored, lanes), _access(form), *self._pointer(), _mask(mask), fill)
        return cast(loaded, self.dtype)

    def _write(self, value: Value, mask: Any) -> None:
        self._check_bounds(mask)
        self.memory.written = True
        self.memory.writes += 1
        plain = self.memory.space == "register" and value.lanes == 1
        form = "$0[$1] = $2;" if plain else f"store<{self._types(self.dtype, value.lanes)}>($0 + $1, $2);"
        if mask is None or mask is True:
            emit(_access(form), *self._pointer(), value)
        else:
            emit(_access(f"if ($3) {form}"), *self._pointer(), value, _mask(mask))

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __iter__(self) -> Any:
        return iter([self[i] for i in range(len(self))])

    def __bool__(self) -> NoReturn:
        raise CompileError(f"{self!r} has no truth value; index it, or compare it with `is None`")

    def __eq__(self, other: object) -> NoReturn:
        raise CompileError(f"{self!r} cannot be compared; index it first")

    def __repr__(self) -> str:
        sizes = ", ".join("?" if isinstance(size, Value) else str(size) for size in self.shape)
        return f"<{self.memory.space} {self.dtype} tensor {self.memory.pointer.hint} of shape ({sizes})>"


def tensor_in(space: str, x: Any, what: str) -> Tensor:
    """Returns `x`, which must be a tensor in that memory space. `what` names its user in the error."""
    if not isinstance(x, Tensor) or x.memory.space != space:
        advice = "; `t[i]` reads an element, and `t.at(i)` names its place" if isinstance(x, Value) else ""
        raise CompileError(f"{what} needs {space} memory, and got {x!r}{advice}")
    return x


def _mask(mask: Any) -> Value:
    return condition(as_value(mask))


def _position(position: Any, size: Index, lanes: int) -> Index:
    position = as_operand(position)
    if isinstance(position, Value) and position.dtype.is_integer and position.lanes == 1:
        wide = position.dtype.bits == 64 or position.dtype is dtypes.uint32
        return cast(position, dtypes.int64 if wide else dtypes.int32)
    if type(position) is not int:
        raise CompileError(f"an index must be an integer, not {position!r}")
    if isinstance(size, int) and not -size <= position <= (size if position >= 0 else 0) - lanes:
        raise CompileError(f"index {position}{f' with {lanes} lanes' * (lanes > 1)} is outside an axis of size {size}")
    return size + position if position < 0 else position


def _span(part: slice, size: Index) -> tuple[int, Index]:
    """Returns where a slice of an axis starts, and its size."""
    if part.start is None and part.stop is None and part.step is None:
        return 0, size
    bounds = [0 if part.start is None else as_operand(part.start), size if part.stop is None else as_operand(part.stop)]
    constants = [x for x in bounds if type(x) is int]
    if part.step is not None or not isinstance(size, int) or len(constants) < 2:
        raise CompileError(
            "a slice is `:`, or has constant bounds and no step on an axis of constant size; use .load(index, lanes) "
            "for several elements"
        )
    start, stop = (x + size if x < 0 else x for x in constants)
    if not 0 <= start < stop <= size:
        raise CompileError(f"the slice {constants[0]}:{constants[1]} is empty, or leaves an axis of size {size}")
    return start, stop - start


def _constant_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    if any(size < 1 for size in sizes):
        raise CompileError(f"every size must be at least 1, and the shape is {sizes}")
    return sizes


def shared(dtype: object, shape: int | Sequence[int], *, alignment: int = 16) -> Tensor:
    """Allocates a row-major tensor in the block's shared memory, not initialized. `alignment` is in bytes."""
    trace, element, sizes = current(), as_dtype(dtype), _constant_shape(shape)
    if alignment not in [1 << power for power in range(11)]:
        raise CompileError(f"alignment must be a power of two up to 1024, not {alignment}")
    alignment = max(alignment, element.itemsize)
    start = (trace.shared_bytes + alignment - 1) // alignment * alignment
    trace.shared_bytes = start + math.prod(sizes) * element.itemsize
    if trace.shared_bytes > MAX_SHARED_BYTES:
        raise CompileError(f"the kernel needs {trace.shared_bytes:,} bytes of shared memory, more than any target has")
    ctype = f"{ir.c_type(element)}*"
    place = ir.Intrinsic("shared", f"({ctype})(shared_memory + {start})", f"({ctype})(self->shared + {start})")
    with trace.revisiting(trace.preamble):
        pointer = compute(ir.Symbol(ctype), place)
        address = compute(Value(dtypes.int32, multiple=alignment), _SHARED_ADDRESS, pointer)
    pointer.hint, pointer.serial, address.serial = "shared", 0, 0
    memory = Memory(pointer, element, "shared", alignment, shared_address=address)
    return Tensor(memory, 0, sizes, contiguous_strides(sizes))


def at_address(address: Value, dtype: DType, size: Index, alignment: int) -> Tensor:
    """Returns the vector of `size` elements at a run-time address of global memory, aligned to `alignment` bytes."""
    ctype = f"{ir.c_type(dtype)}*"
    place = ir.Intrinsic("at_address", f"({ctype})__cvta_global_to_generic($0)", f"({ctype})$0")
    pointer = compute(ir.Symbol(ctype), place, address)
    return Tensor(Memory(pointer, dtype, "global", alignment), 0, (size,), (1,))


def registers(dtype: object, shape: int | Sequence[int], fill: Operand | None = None) -> Tensor:
    """Allocates a row-major tensor that is private to the thread. On a GPU, a run-time index spills it to memory."""
    trace, element, sizes = current(), as_dtype(dtype), _constant_shape(shape)
    count = math.prod(sizes)
    trace.register_bytes += count * element.itemsize
    if trace.register_bytes > MAX_REGISTER_BYTES:
        raise CompileError(f"a thread's register tensors exceed {MAX_REGISTER_BYTES:,} bytes")
    pointer = trace.declare(ir.Symbol(ir.c_type(element)), count)
    pointer.hint = "registers"
    if fill is not None:
        form = f"TW_UNROLL for (int i = 0; i < {count}; ++i) $0[i] = $1;"
        watched = f"watch(self, $0, WRITE, {count}); {form}"
        emit(ir.Intrinsic("fill", form, form, watched=watched), pointer, cast(fill, element))
    return Tensor(Memory(pointer, element, "register", element.itemsize), 0, sizes, contiguous_strides(sizes))


class Variable:
    """A mutable scalar or line, for state that an object keeps across run-time control flow."""

    __slots__ = ("_local",)

    def __init__(self, initial: Operand) -> None:
        value = as_value(initial)
        self._local = current().declare(Value(value.dtype, value.lanes))
        joins.assign(self._local, value)

    @property
    def value(self) -> Value:
        """Reading gives a copy of what the variable holds now. Assigning converts to its dtype."""
        return joins.read(self._local)

    @value.setter
    def value(self, x: Operand) -> None:
        joins.assign(self._local, x)

    def __bool__(self) -> NoReturn:
        raise CompileError("a Variable has no truth value; test its .value")

    def __eq__(self, other: object) -> NoReturn:
        raise CompileError("a Variable cannot be compared; compare its .value")
