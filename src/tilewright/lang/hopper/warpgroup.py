"""Hopper's matrix instructions. All 128 threads of a warpgroup run each of these together."""

from collections.abc import Sequence, Sized

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import as_dtype
from tilewright.base.errors import CompileError
from tilewright.lang import ir
from tilewright.lang.async_copies import pending_groups
from tilewright.lang.hopper import instruction
from tilewright.lang.matrices import accumulators_of, names, operand_types, row_address, words
from tilewright.lang.tensor import Tensor, tensor_in
from tilewright.lang.threads import HOPPER
from tilewright.lang.trace import current, emit
from tilewright.lang.values import Index, Value, as_value, cast

WARPGROUP_SIZE = 128
MIXABLE = frozenset((dtypes.float8_e4m3fn, dtypes.float8_e5m2))

_SWIZZLE_MODES = {"none": 0, "128B": 1, "64B": 2, "32B": 3}
_FRAGMENT = ir.Intrinsic("wgmma", "", "", simulated=ir.simulated("WGMMA_FRAGMENT", "$0 + $1"))


def wgmma_descriptor(start: Tensor, *, leading_bytes: int, stride_bytes: int, swizzle: str = "none") -> Value:
    """Returns the uint64 descriptor of a matrix in shared memory. Adding n moves its start by 16 n bytes.

    `leading_bytes` and `stride_bytes` are the two offsets of the PTX manual's matrix descriptor.
    """
    if swizzle not in _SWIZZLE_MODES:
        raise CompileError(f"swizzle is {swizzle!r}; it must be one of {', '.join(map(repr, _SWIZZLE_MODES))}")
    for name, offset in (("leading_bytes", leading_bytes), ("stride_bytes", stride_bytes)):
        if offset not in range(0, 1 << 18, 16):
            raise CompileError(f"{name} must be a multiple of 16 below 2^18, not {offset}")
    address = tensor_in("shared", start, "wgmma")._shared_address()
    layout = leading_bytes // 16 << 16 | stride_bytes // 16 << 32 | _SWIZZLE_MODES[swizzle] << 62
    return ((address & 0x3FFFF) // 16).to(dtypes.uint32).to(dtypes.uint64) | layout


def wgmma(
    accumulator: Tensor,
    a: Value | Sequence[Value],
    b: Value,
    dtype: object,
    *,
    accumulate: Index = True,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> None:
    """Starts an MMA of 64 rows of A with N rows of B, over 32 bytes of K.

    `b` is a descriptor, and `a` is one too or else four fragments as for `mma`. `accumulator` is N / 2 registers,
    which are added to if `accumulate` and overwritten otherwise. In shared memory K is an operand's contiguous axis
    unless it is transposed, which only 16-bit dtypes can be. `dtype` may be a pair of float8s, for A and B.
    """
    element, other = map(as_dtype, dtype if isinstance(dtype, tuple) and len(dtype) == 2 else (dtype, dtype))
    if element is not other and {element, other} != MIXABLE:
        raise CompileError(f"wgmma cannot multiply {element} by {other}")
    (kind, acc_kind), (other_kind, _) = operand_types(element, accumulator), operand_types(other, accumulator)
    array, first, registers = accumulators_of(accumulator)
    count, from_registers = len(registers), not isinstance(a, Value)
    if count not in range(4, 129, 4) or (element is dtypes.int8 and count > 16 and count % 8):
        raise CompileError(f"wgmma takes 4, 8, ... 128 accumulators, and for int8 past 16 every other, not {count}")
    if (element.bits != 16 and (transpose_a or transpose_b)) or (from_registers and transpose_a):
        raise CompileError("wgmma transposes only 16-bit operands in shared memory")
    left = [cast(a, dtypes.uint64)] if isinstance(a, Value) else words(a, 4, "a")
    modifiers = ["p", "1", "1"] if element.is_float else ["p"]
    if element.bits == 16:
        modifiers += [str(int(x)) for x in ([transpose_b] if from_registers else [transpose_a, transpose_b])]
    text = (
        f"{{.reg .pred p; setp.ne.b32 p, %{count}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{256 // element.bits}.{acc_kind}.{kind}.{other_kind} "
        f"{names(0, count)}, {names(count + 2, 4) if from_registers else f'%{count + 2}'}, %{count + 1}, "
        f"{', '.join(modifiers)};}}"
    )
    inputs = ", ".join(f'"{"r" if from_registers else "l"}"(${3 + i})' for i in range(len(left)))
    form = f'asm volatile("{text}" : {", ".join(registers)} : "r"((int)$1), "l"($2), {inputs});'
    flags = f"{2 * count}, $1, {int(transpose_a)}, {int(transpose_b)}"
    elements = element.name.upper() if other is element else f"{element.name.upper()} | {other.name.upper()} << 8"
    simulated = ir.simulated("WGMMA", f"$0 + {first}", elements, flags, *range(2, 3 + len(left)))
    intrinsic = ir.Intrinsic("wgmma", form, None, capability=HOPPER, simulated=simulated, exclusive=True)
    emit(intrinsic, array, as_value(accumulate).to(dtypes.bool_), cast(b, dtypes.uint64), *left)
    current().watched.add(array)
    for fragment in () if isinstance(a, Value) else a:
        _watch_fragment(fragment)


def _watch_fragment(fragment: Value) -> None:
    """Tells the simulator which register the latest wgmma reads, if the fragment still lies in one of a tensor."""
    trace = current()
    if fragment._source is not None and fragment.block is trace.block:
        element, writes = fragment._source
        if element.memory.writes == writes:
            trace.watched.add(element.memory.pointer)
            emit(_FRAGMENT, *element._pointer())


def wgmma_fence() -> None:
    """Orders earlier accesses to the accumulators and fragments before the MMAs that follow."""
    instruction("wgmma_fence", "wgmma.fence.sync.aligned;", ir.simulated("WGMMA_FENCE"), exclusive=True)


def wgmma_commit() -> None:
    """Closes a group of MMAs."""
    instruction("wgmma_commit", "wgmma.commit_group.sync.aligned;", ir.simulated("WGMMA_COMMIT"), exclusive=True)


def wgmma_wait(pending: int = 0, *accumulators: Tensor) -> None:
    """Waits for all but the last `pending` groups. Name the accumulators that are read next, or a read may be early."""
    text = f"wgmma.wait_group.sync.aligned {pending_groups(pending)};"
    instruction("wgmma_wait", text, ir.simulated("WGMMA_WAIT", str(pending)), exclusive=True)
    for accumulator in accumulators:
        array, _, registers = accumulators_of(accumulator)
        emit(ir.Intrinsic("wgmma_wait", f'asm volatile("" : {", ".join(registers)} :: "memory");', ";"), array)


def stmatrix(row: Tensor, fragments: Sequence[Value], *, transpose: bool = False) -> None:
    """Stores 1, 2 or 4 matrices of 8 x 8 16-bit elements from a warp's registers: the reverse of `ldmatrix`."""
    count = len(fragments) if isinstance(fragments, Sized) else 0
    if count not in (1, 2, 4):
        raise CompileError(f"stmatrix takes 1, 2 or 4 fragments of 32 bits in a list, not {fragments!r}")
    text = f"stmatrix.sync.aligned.m8n8.x{count}{'.trans' if transpose else ''}.shared.b16 [%0], {names(1, count)};"
    form = ir.simulated("STMATRIX", 0, str(int(transpose)), *range(1, 1 + count))
    instruction("stmatrix", text, form, row_address(row, count, "stmatrix"), *words(fragments, count, "stmatrix"))
