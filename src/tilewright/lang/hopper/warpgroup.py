"""Matrix instructions and register budgets. All 128 threads of a warpgroup run each of these together."""

from collections.abc import Sequence

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import as_dtype
from tilewright.base.errors import CompileError
from tilewright.lang import ir
from tilewright.lang.hopper import instruction
from tilewright.lang.tensor import Tensor
from tilewright.lang.threads import HOPPER
from tilewright.lang.trace import current, emit
from tilewright.lang.values import Index, Value, as_value, cast

WARPGROUP_SIZE = 128

_SWIZZLE_MODES = {"none": 0, "128B": 1, "64B": 2, "32B": 3}
_OPERAND_TYPES = {dtypes.bfloat16: "bf16", dtypes.float16: "f16"}


def wgmma_descriptor(start: Tensor, *, leading_bytes: int, stride_bytes: int, swizzle: str = "none") -> Value:
    """The uint64 that tells wgmma how a matrix lies in shared memory. Adding n moves its start by 16 n bytes.

    `leading_bytes` and `stride_bytes` are the two offsets of the PTX manual's matrix descriptor.
    """
    if swizzle not in _SWIZZLE_MODES:
        raise CompileError(f"swizzle is {swizzle!r}; it must be one of {', '.join(map(repr, _SWIZZLE_MODES))}")
    for name, offset in (("leading_bytes", leading_bytes), ("stride_bytes", stride_bytes)):
        if offset not in range(0, 1 << 18, 16):
            raise CompileError(f"{name} must be a multiple of 16 below 2^18, not {offset}")
    address = start._require("shared", "wgmma").address
    layout = leading_bytes // 16 << 16 | stride_bytes // 16 << 32 | _SWIZZLE_MODES[swizzle] << 62
    return ((address & 0x3FFFF) // 16).to(dtypes.uint32).to(dtypes.uint64) | layout


def _accumulators(accumulator: Tensor) -> tuple[ir.Symbol, list[str]]:
    """The array's symbol, and an in-out assembly operand for each element."""
    first, count = accumulator._require("register", "an accumulator")._offset, len(accumulator)
    if accumulator.dtype is not dtypes.float32 or isinstance(first, Value) or accumulator.strides != (1,):
        raise CompileError(f"an accumulator is a row of float32 registers at a constant index, not {accumulator!r}")
    return accumulator._memory.pointer, [f'"+f"($0[{first + i}])' for i in range(count)]


def wgmma(
    accumulator: Tensor,
    a: Value,
    b: Value,
    dtype: object,
    *,
    accumulate: Index = True,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> None:
    """Starts a 64 x N x 16 product of the matrices that descriptors `a` and `b` name.

    `accumulator` is N / 2 float32 registers, which are added to if `accumulate` and overwritten otherwise. An operand
    has K as its contiguous axis unless it is transposed.
    """
    array, registers = _accumulators(accumulator)
    count, kind = len(registers), _OPERAND_TYPES.get(as_dtype(dtype))
    if kind is None or count not in range(4, 129, 4):
        raise CompileError(f"wgmma takes bfloat16 or float16 and 4, 8, ... 128 accumulators, not {dtype} and {count}")
    text = (
        f"{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} "
        f"{{{', '.join(f'%{i}' for i in range(count))}}}, %{count}, %{count + 1}, "
        f"p, 1, 1, {int(transpose_a)}, {int(transpose_b)};}}"
    )
    form = f'asm volatile("{text}" : {", ".join(registers)} : "l"($1), "l"($2), "r"((int)$3));'
    operands = cast(a, dtypes.uint64), cast(b, dtypes.uint64), as_value(accumulate).to(dtypes.bool_)
    emit(ir.Intrinsic("wgmma", form, None, capability=HOPPER), array, *operands)


def wgmma_fence() -> None:
    """Orders earlier accesses to the accumulators before the products that follow."""
    instruction("wgmma_fence", "wgmma.fence.sync.aligned;")


def wgmma_commit() -> None:
    """Closes a group of products."""
    instruction("wgmma_commit", "wgmma.commit_group.sync.aligned;")


def wgmma_wait(pending: int = 0, *accumulators: Tensor) -> None:
    """Waits for all but the last `pending` groups. Name the accumulators that are read next, or a read may be early."""
    instruction("wgmma_wait", f"wgmma.wait_group.sync.aligned {int(pending)};")
    for accumulator in accumulators:
        array, registers = _accumulators(accumulator)
        emit(ir.Intrinsic("wgmma_wait", f'asm volatile("" : {", ".join(registers)} :: "memory");', ";"), array)


def stmatrix(row: Tensor, fragments: Sequence[Value], *, transpose: bool = False) -> None:
    """Stores 1, 2 or 4 matrices of 8 x 8 16-bit elements from a warp's registers to shared memory.

    Each fragment is a line of two elements. Lanes 8 i to 8 i + 7 pass the starts of the rows of matrix i as `row`.
    """
    if len(fragments) not in (1, 2, 4) or any(x.lanes * x.dtype.bits != 32 for x in fragments):
        raise CompileError(f"stmatrix takes 1, 2 or 4 fragments of 32 bits, not {list(fragments)}")
    names = ", ".join(f"%{1 + i}" for i in range(len(fragments)))
    text = f"stmatrix.sync.aligned.m8n8.x{len(fragments)}{'.trans' * transpose}.shared.b16 [%0], {{{names}}};"
    address = row._require("shared", "stmatrix").address
    instruction("stmatrix", text, address, *(x.bitcast(dtypes.uint32) for x in fragments))


def _set_registers(direction: str, count: int) -> None:
    if count not in range(24, 257, 8):
        raise CompileError(f"a register budget is a multiple of 8 from 24 to 256, not {count}")
    current().owns_multiprocessor = True  # the instruction is ignored unless the budget at entry is fixed
    instruction("setmaxnreg", f"setmaxnreg.{direction}.sync.aligned.u32 {count};")


def release_registers(count: int) -> None:
    """Lowers each thread's register budget to `count` (setmaxnreg.dec)."""
    _set_registers("dec", count)


def claim_registers(count: int) -> None:
    """Raises each thread's register budget to `count` (setmaxnreg.inc), once others have released enough."""
    _set_registers("inc", count)
