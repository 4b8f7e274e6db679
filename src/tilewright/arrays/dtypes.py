"""Element types and their promotion, which follows PyTorch."""

from typing import Any, Literal

from tilewright.base.errors import ArgumentTypeError

Kind = Literal["bool", "int", "uint", "float"]

BY_NAME: dict[str, "DType"] = {}
BY_DLPACK: dict[tuple[int, int], "DType"] = {}


class DType:
    """An element type. There is one object per type, so compare with `is` or `==`."""

    __slots__ = ("bits", "dlpack_code", "is_float", "is_integer", "itemsize", "kind", "largest", "name", "smallest")

    def __init__(self, name: str, kind: Kind, bits: int, dlpack_code: int, largest: float = 0) -> None:
        self.name, self.kind, self.bits, self.dlpack_code = name, kind, bits, dlpack_code
        self.itemsize = bits // 8
        self.is_float = kind == "float"
        self.is_integer = kind in ("int", "uint")
        self.largest: float = largest or (1 << (bits - (kind == "int"))) - 1
        self.smallest: float = -largest if self.is_float else -self.largest - 1 if kind == "int" else 0
        BY_NAME[name] = BY_DLPACK[dlpack_code, bits] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


bool_ = DType("bool", "bool", 8, 6, 1)
int8 = DType("int8", "int", 8, 0)
int16 = DType("int16", "int", 16, 0)
int32 = DType("int32", "int", 32, 0)
int64 = DType("int64", "int", 64, 0)
uint8 = DType("uint8", "uint", 8, 1)
uint16 = DType("uint16", "uint", 16, 1)
uint32 = DType("uint32", "uint", 32, 1)
uint64 = DType("uint64", "uint", 64, 1)
float8_e4m3fn = DType("float8_e4m3fn", "float", 8, 10, 448.0)
float8_e5m2 = DType("float8_e5m2", "float", 8, 12, 57344.0)
float16 = DType("float16", "float", 16, 2, 65504.0)
bfloat16 = DType("bfloat16", "float", 16, 4, 3.3895313892515355e38)
float32 = DType("float32", "float", 32, 2, 3.4028234663852886e38)
float64 = DType("float64", "float", 64, 2, 1.7976931348623157e308)


def as_dtype(dtype: object, name: str = "dtype") -> DType:
    """Returns the `DType` for a name or for a dtype of PyTorch, NumPy, CuPy or JAX. `name` is used in the error."""
    if isinstance(dtype, DType):
        return dtype
    spelling = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if spelling not in BY_NAME:
        raise ArgumentTypeError(f"{name} is {spelling}, which is not supported; the dtypes are {', '.join(BY_NAME)}")
    return BY_NAME[spelling]


def promote(a: DType, b: DType) -> DType:
    """Returns the dtype of arithmetic on `a` and `b`."""
    if a is b or b is bool_:
        return a
    if a is bool_:
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    narrow, wide = (a, b) if a.bits < b.bits else (b, a)
    if a.is_float:
        return wide if narrow.bits < wide.bits else float32
    if a.kind == b.kind:
        return wide
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    if unsigned is uint64:
        raise ArgumentTypeError(f"no dtype holds both {a} and {b}; convert one of them")
    return BY_NAME[f"int{max(signed.bits, 2 * unsigned.bits)}"]
