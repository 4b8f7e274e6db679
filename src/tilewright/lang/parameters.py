"""The classes of arguments that a kernel is specialized on, and their layout in its parameter block."""

import struct
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.lang import ir
from tilewright.lang.hopper.copies import TensorMap
from tilewright.lang.tensor import Memory, Tensor
from tilewright.lang.values import NUMBER, STRONG, Index, Value
from tilewright.tma.encode import MAP_ALIGNMENT, MAP_BYTES
from tilewright.tma.spec import MapSpec

T = TypeVar("T")

Constant: TypeAlias = Annotated[T, "tilewright.lang.Constant"]
"""Annotates a number argument that is compiled in: each new value gives a new kernel."""

VECTOR_BYTES = 16

# These are the classes of a stride. The first two are the stride itself.
ZERO, UNIT, ALIGNED, ANY = range(4)


class TensorSpec(NamedTuple):
    """The class of arrays that share one compiled kernel. "Aligned" means to `VECTOR_BYTES`."""

    dtype: DType
    strides: tuple[int, ...]
    aligned_address: bool
    aligned_rows: bool  # the last axis is contiguous and its length is aligned
    wide: bool  # offsets need 64 bits


class Fixed:
    """A compile-time argument. `key` decides whether two of them are the same."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any, key: Any) -> None:
        self.value, self.key = value, key

    def rekeyed(self, old: Any, new: Any) -> "Fixed":
        """Returns the same value, with `new` in place of the object `old` among the nested tuples of its key."""

        def replaced(part: Any) -> Any:
            return new if part is old else tuple(map(replaced, part)) if type(part) is tuple else part

        return Fixed(self.value, replaced(self.key))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self.key == other.key


Spec: TypeAlias = TensorSpec | MapSpec | DType | Fixed  # a dtype stands for a scalar

_CODES = {dtypes.bool_: "?", dtypes.int32: "i", dtypes.int64: "q", dtypes.float32: "f", dtypes.float64: "d"}


class Layout:
    """Lays out the parameter block, and makes what the kernel's function receives."""

    def __init__(self, specs: Sequence[Spec], names: Sequence[str]) -> None:
        wide = any(isinstance(spec, TensorSpec) and spec.wide for spec in specs)
        self.index_dtype = dtypes.int64 if wide else dtypes.int32
        self.parameters: list[ir.Parameter] = []
        self.format = "<"  # struct.pack takes a tensor's address, sizes and strides, and a map's bytes and sizes
        self.nbytes = 0
        self.offsets: list[int] = []  # each argument's first field lies at this offset
        self.arguments: list[Any] = []
        for spec, name in zip(specs, names, strict=True):
            first = len(self.parameters)
            self.arguments.append(self._argument(spec, name))
            self.offsets.append(self.parameters[first].offset if len(self.parameters) > first else -1)

    def _add(self, symbol: ir.Symbol, name: str, code: str, alignment: int) -> None:
        padding, symbol.hint = -self.nbytes % alignment, name
        self.parameters.append(ir.Parameter(symbol, self.nbytes + padding))
        self.format += "x" * padding + code
        self.nbytes += padding + struct.calcsize(code)

    def _number(self, dtype: DType, name: str, multiple: int = 1) -> Value:
        value = Value(dtype, multiple=multiple, weak=NUMBER if dtype is dtypes.float64 else STRONG)
        self._add(value, name, _CODES[dtype], dtype.itemsize)
        return value

    def _argument(self, spec: Spec, name: str) -> Any:
        if isinstance(spec, Fixed):
            return spec.value
        if isinstance(spec, DType):
            return self._number(spec, name)
        return self._tensor(spec, name) if isinstance(spec, TensorSpec) else self._tensor_map(spec, name)

    def _tensor(self, spec: TensorSpec, name: str) -> Tensor:
        self._add(pointer := ir.Symbol(f"{ir.c_type(spec.dtype)}*"), name, "Q", 8)
        rank, vector = len(spec.strides), VECTOR_BYTES // spec.dtype.itemsize
        shape = tuple(
            self._number(
                self.index_dtype, f"{name}_size{axis}", vector if spec.aligned_rows and axis == rank - 1 else 1
            )
            for axis in range(rank)
        )
        strides: list[Index] = []
        for axis, kind in enumerate(spec.strides):
            stride = self._number(self.index_dtype, f"{name}_stride{axis}", vector if kind == ALIGNED else 1)
            strides.append(kind if kind in (ZERO, UNIT) else stride)
        alignment = VECTOR_BYTES if spec.aligned_address else spec.dtype.itemsize
        return Tensor(Memory(pointer, spec.dtype, "global", alignment), 0, shape, tuple(strides))

    def _tensor_map(self, spec: MapSpec, name: str) -> TensorMap:
        address = Value(dtypes.uint64)
        address.ctype = ir.TENSOR_MAP
        self._add(address, name, f"{MAP_BYTES}s", MAP_ALIGNMENT)
        shape = tuple(self._number(dtypes.int32, f"{name}_size{axis}") for axis in range(spec.rank))
        return TensorMap(Memory(address, spec.dtype, "global", VECTOR_BYTES), spec, address, shape)
