"""Matrix instructions of one warp. A fragment is 32 bits of a thread's share of a matrix, as a scalar or a line."""

from collections.abc import Sequence, Sized

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.base.errors import CompileError
from tilewright.lang import ir
from tilewright.lang.tensor import Tensor, registers, tensor_in
from tilewright.lang.threads import lane_index
from tilewright.lang.trace import emit
from tilewright.lang.values import Value

_OPERAND_TYPES = {
    dtypes.bfloat16: "bf16",
    dtypes.float16: "f16",
    dtypes.float32: "tf32",
    dtypes.float8_e4m3fn: "e4m3",
    dtypes.float8_e5m2: "e5m2",
    dtypes.int8: "s8",
}


def names(first: int, count: int) -> str:
    """Returns a PTX vector of consecutive assembly operands."""
    return f"{{{', '.join(f'%{first + i}' for i in range(count))}}}"


def words(fragments: Sequence[Value], count: int, what: str) -> list[Value]:
    """Returns `count` fragments, each as a uint32."""
    counted = isinstance(fragments, Sized) and len(fragments) == count
    if not counted or any(not isinstance(x, Value) or x.lanes * x.dtype.bits != 32 for x in fragments):
        raise CompileError(f"{what} takes {count} fragments of 32 bits, not {fragments!r}")
    return [x.bitcast(dtypes.uint32) for x in fragments]


def operand_types(element: DType, accumulator: Tensor) -> tuple[str, str]:
    """Returns PTX's names for the type of the operands and of the accumulator."""
    if element not in _OPERAND_TYPES:
        raise CompileError(f"the tensor cores take {', '.join(map(str, _OPERAND_TYPES))}, not {element}")
    wanted = dtypes.float32 if element.is_float else dtypes.int32
    if tensor_in("register", accumulator, "an accumulator").dtype is not wanted:
        raise CompileError(f"the accumulator for {element} is a row of {wanted} registers, not {accumulator!r}")
    return _OPERAND_TYPES[element], "f32" if element.is_float else "s32"


def accumulators_of(accumulator: Tensor) -> tuple[ir.Symbol, int, list[str]]:
    """Returns the array's symbol, the first element's index in it, and an in-out assembly operand for each element."""
    first = tensor_in("register", accumulator, "an accumulator").offset
    if isinstance(first, Value) or accumulator.strides != (1,) or accumulator.dtype.bits != 32:
        raise CompileError(f"an accumulator is a row of 32-bit registers at a constant index, not {accumulator!r}")
    constraint = "f" if accumulator.dtype.is_float else "r"
    return accumulator.memory.pointer, first, [f'"+{constraint}"($0[{first + i}])' for i in range(len(accumulator))]


def row_address(row: Tensor, count: int, what: str) -> Value:
    """Returns the address that a lane gives for `count` matrices. The instruction ignores those of the later lanes."""
    return tensor_in("shared", row, what)._shared_address(None if count == 4 else lane_index() < 8 * count)


def ldmatrix(row: Tensor, count: int = 4, *, transpose: bool = False) -> tuple[Value, ...]:
    """Loads 1, 2 or 4 matrices of 8 rows of 16 bytes from shared memory, and returns a fragment of each.

    Lanes 8 i to 8 i + 7 pass the starts of the rows of matrix i as `row`. Lane l gets bytes 4 (l % 4) onwards of row
    l // 4, after the matrix's 16-bit elements are transposed if `transpose`.
    """
    if type(count) is not int or count not in (1, 2, 4) or tensor_in("shared", row, "ldmatrix").dtype.bits > 32:
        raise CompileError(
            f"ldmatrix loads 1, 2 or 4 matrices of at most 32-bit elements, not {count!r} of {row.dtype}"
        )
    loaded = registers(dtypes.uint32, count)
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' if transpose else ''}.shared.b16"
    text += f" {names(0, count)}, [%{count}];"
    outputs = ", ".join(f'"=r"($0[{i}])' for i in range(count))
    intrinsic = ir.Intrinsic(
        "ldmatrix",
        f'asm volatile("{text}" : {outputs} : "r"($1) : "memory");',
        None,
        simulated=ir.simulated("LDMATRIX", 1, f"{int(transpose)}, {count}", 0),
    )
    emit(intrinsic, loaded.memory.pointer, row_address(row, count, "ldmatrix"))
    return tuple(word.bitcast(row.dtype) for word in loaded)


def mma(accumulator: Tensor, a: Sequence[Value], b: Sequence[Value], dtype: object) -> None:
    """Adds the product of 16 rows of A with 8 rows of B, over 32 bytes of K, to four accumulators (mma.sync).

    `a` is four fragments and `b` two, laid out as in the PTX manual. float32 operands are read as TF32.
    """
    element = as_dtype(dtype)
    kind, acc_kind = operand_types(element, accumulator)
    array, first, accumulators = accumulators_of(accumulator)
    if len(accumulators) != 4:
        raise CompileError(f"mma takes 4 accumulators, not {len(accumulators)}")
    text = (
        f"mma.sync.aligned.m16n8k{256 // element.bits}.row.col.{acc_kind}.{kind}.{kind}.{acc_kind} "
        f"{names(0, 4)}, {names(4, 4)}, {names(8, 2)}, {names(0, 4)};"
    )
    inputs = ", ".join(f'"r"(${1 + i})' for i in range(6))
    intrinsic = ir.Intrinsic(
        f"mma of {element}",
        f'asm volatile("{text}" : {", ".join(accumulators)} : {inputs});',
        None,
        capability=(8, 9) if element.is_float and element.bits == 8 else (8, 0),
        simulated=ir.simulated("MMA", f"$0 + {first}", element.name.upper(), *range(1, 7)),
    )
    emit(intrinsic, array, *words(a, 4, "a"), *words(b, 2, "b"))
