"""Exchanges within a warp. Every thread of the warp must take part."""

from tilewright.arrays import dtypes
from tilewright.lang.flow import condition
from tilewright.lang.ir import Helper, Intrinsic
from tilewright.lang.threads import WARP_SIZE, lane_index
from tilewright.lang.trace import compute
from tilewright.lang.values import Index, Operand, Value, as_value, line, scalar, where

_FROM_LANE = Intrinsic("shuffle", "__shfl_sync(~0u, $0, $1)", "shuffle(self, $0, $1)", synchronizes=True)
_XOR = Intrinsic("shuffle", "__shfl_xor_sync(~0u, $0, $1)", "shuffle(self, $0, self->rank ^ $1)", synchronizes=True)
_BALLOT = Intrinsic("ballot", "__ballot_sync(~0u, $0)", "ballot(self, $0)", synchronizes=True)
_ELECTION = Helper(
    """
TW_FUNCTION bool elect_one() {
  u32 elected;
#if __CUDA_ARCH__ >= 900
  asm volatile("{.reg .pred p; elect.sync _|p, %1; selp.u32 %0, 1, 0, p;}" : "=r"(elected) : "r"(-1) : "memory");
#else
  asm("{.reg .pred p; .reg .u32 l; mov.u32 l, %%laneid; setp.eq.u32 p, l, 0; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
#endif
  return elected;
}""",
    "",
)
# The simulator's ballot finds the lanes that do not take part.
_ELECT = Intrinsic(
    "elect_one", "elect_one()", "self->rank % 32 == 0", (_ELECTION,), simulated="ballot(self, 1) && !(self->rank % 32)"
)


def _exchange(intrinsic: Intrinsic, x: Operand, lane: Index) -> Value:
    value = as_value(x)
    if value.lanes > 1:
        return line([_exchange(intrinsic, element, lane) for element in value])
    unsigned = dtypes.as_dtype(f"uint{value.dtype.bits}")
    carrier = dtypes.promote(unsigned, dtypes.uint32)
    moved = compute(
        Value(carrier), intrinsic, value.bitcast(unsigned).to(carrier), scalar(lane, dtypes.int32, "a lane")
    )
    return moved != 0 if value.dtype is dtypes.bool_ else moved.to(unsigned).bitcast(value.dtype)


def shuffle(x: Operand, lane: Index) -> Value:
    """Returns the `x` of the thread in `lane`, which is taken modulo 32."""
    return _exchange(_FROM_LANE, x, lane)


def shuffle_xor(x: Operand, mask: Index) -> Value:
    """Returns the `x` of the thread whose lane is this one's exclusive-or `mask`."""
    return _exchange(_XOR, x, mask)


def shuffle_up(x: Operand, distance: Index) -> Value:
    """Returns the `x` of the thread `distance` lanes below, or its own where there is none."""
    lane = lane_index()
    return shuffle(x, where(lane >= distance, lane - distance, lane))


def shuffle_down(x: Operand, distance: Index) -> Value:
    """Returns the `x` of the thread `distance` lanes above, or its own where there is none."""
    lane = lane_index()
    return shuffle(x, where(lane + distance < WARP_SIZE, lane + distance, lane))


def ballot(test: Operand) -> Value:
    """Returns a uint32 with a bit set for each lane in which `test` holds."""
    return compute(Value(dtypes.uint32), _BALLOT, condition(as_value(test)))


def elect_one() -> Value:
    """Returns true in one lane of the warp. Unlike a test of the lane's index, it lets TMA use uniform registers."""
    return compute(Value(dtypes.bool_), _ELECT)
