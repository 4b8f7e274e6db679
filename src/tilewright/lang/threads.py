"""Thread indices and synchronization. Axis 0 is CUDA's x."""

import math

from tilewright.arrays.dtypes import DType, int32
from tilewright.base.errors import CompileError
from tilewright.lang.ir import Intrinsic
from tilewright.lang.trace import compute, current, emit
from tilewright.lang.values import Index, Value, cast, scalar

WARP_SIZE = 32
HOPPER = (9, 0)

_SYNC_BLOCK = Intrinsic("sync_block", "__syncthreads();", "sync(self, BLOCK, 0, 0);", synchronizes=True)
_SYNC_WARP = Intrinsic("sync_warp", "__syncwarp();", "sync(self, WARP, 0, 0);", synchronizes=True)
_SYNC_NAMED = Intrinsic(
    "sync_named",
    'asm volatile("bar.sync %0, %1;" :: "r"($0), "r"($1) : "memory");',
    "sync(self, BLOCK, $0, $1);",
    synchronizes=True,
)
_ARRIVE_NAMED = Intrinsic(
    "arrive_named",
    'asm volatile("bar.arrive %0, %1;" :: "r"($0), "r"($1) : "memory");',
    "self->services->arrive(self, $0, $1);",
    synchronizes=True,
)
_SYNC_CLUSTER = Intrinsic(
    "sync_cluster",
    'asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");',
    "sync(self, CLUSTER, 0, 0);",
    capability=HOPPER,
    synchronizes=True,
)
_ANNOUNCE = Intrinsic("announce_block", 'asm volatile("barrier.cluster.arrive.relaxed;");', ";", capability=HOPPER)
_AWAIT = Intrinsic(
    "await_blocks",
    'asm volatile("barrier.cluster.wait;" ::: "memory");',
    "sync(self, CLUSTER, 0, 0);",
    capability=HOPPER,
    synchronizes=True,
)
_FENCE = Intrinsic("fence", "__threadfence();", "__atomic_thread_fence(__ATOMIC_SEQ_CST);")
_SLEEP = Intrinsic("sleep", 'asm volatile("nanosleep.u32 %0;" :: "r"($0));', ";")


def _axis(axis: int) -> int:
    if type(axis) is not int or axis not in (0, 1, 2):
        raise CompileError(f"the axis must be the constant 0, 1 or 2, not {axis!r}")
    return axis


def _special(cuda: str, host: str, axis: int, dtype: DType) -> Value:
    return compute(Value(dtype), Intrinsic(host, f"{cuda}.{'xyz'[_axis(axis)]}", f"self->{host}[{axis}]"))


def thread_index(axis: int = 0) -> Value:
    """Returns the thread's position in its block."""
    return _special("threadIdx", "thread", axis, int32)


def block_index(axis: int = 0) -> Value:
    """Returns the block's position in the grid: int32, or int64 if a tensor argument needs 64-bit offsets."""
    return _special("blockIdx", "block", axis, current().index_dtype)


def grid_size(axis: int = 0) -> Value:
    """Returns the number of blocks along an axis."""
    return _special("gridDim", "grid", axis, current().index_dtype)


def block_size(axis: int = 0) -> int:
    """Returns the number of threads along an axis of the block, a constant."""
    return current().block_shape[_axis(axis)]


def cluster_size(axis: int = 0) -> int:
    """Returns the number of blocks along an axis of the cluster, a constant."""
    return current().cluster_shape[_axis(axis)]


def global_index(axis: int = 0) -> Value:
    """Returns the thread's position in the grid."""
    return block_index(axis) * block_size(axis) + thread_index(axis)


def cluster_index(axis: int = 0) -> Value:
    """Returns the cluster's position in the grid."""
    return block_index(axis) // cluster_size(axis)


def cluster_rank() -> Value:
    """Returns the block's number within its cluster."""
    return _linear([block_index(axis) % cluster_size(axis) for axis in range(3)], current().cluster_shape)


def thread_rank() -> Value:
    """Returns the thread's number within its block."""
    return _linear([thread_index(axis) for axis in range(3)], current().block_shape)


def _linear(position: list[Value], shape: tuple[int, ...]) -> Value:
    return cast(sum(position[axis] * math.prod(shape[:axis]) for axis in range(3) if shape[axis] > 1), int32)


def warp_index() -> Value:
    """Returns the warp's number within its block."""
    return thread_rank() // WARP_SIZE


def lane_index() -> Value:
    """Returns the thread's number within its warp."""
    return thread_rank() % WARP_SIZE


def sync_block() -> None:
    """Waits for every thread of the block that has not returned."""
    if math.prod(current().block_shape) > 1:
        emit(_SYNC_BLOCK)


def sync_warp() -> None:
    """Waits for every thread of the warp."""
    emit(_SYNC_WARP)


def _at_named_barrier(intrinsic: Intrinsic, barrier: Index, threads: int) -> None:
    if isinstance(barrier, int) and not 1 <= barrier <= 15:
        raise CompileError(f"a named barrier's number is from 1 to 15, not {barrier}")
    if threads not in range(WARP_SIZE, math.prod(current().block_shape) + 1, WARP_SIZE):
        raise CompileError(f"a named barrier takes whole warps of the block, not {threads} threads")
    emit(intrinsic, scalar(barrier, int32, "the barrier's number"), cast(threads, int32))


def sync_named(barrier: Index, threads: int) -> None:
    """Waits until `threads` threads, a whole number of warps, have reached the barrier numbered 1 to 15."""
    _at_named_barrier(_SYNC_NAMED, barrier, threads)


def arrive_named(barrier: Index, threads: int) -> None:
    """Counts this whole warp among the `threads` that `sync_named` waits for, and goes on without waiting."""
    _at_named_barrier(_ARRIVE_NAMED, barrier, threads)


def sync_cluster() -> None:
    """Waits for every thread of the cluster."""
    if math.prod(current().cluster_shape) > 1:
        emit(_SYNC_CLUSTER)
    else:
        sync_block()


def announce_block() -> None:
    """Tells the cluster that this block has started. `await_blocks` must follow before any `sync_cluster`."""
    emit(_ANNOUNCE)


def await_blocks() -> None:
    """Waits until every block of the cluster has started, so that its shared memory may be written."""
    emit(_AWAIT)


def fence() -> None:
    """Makes the thread's earlier writes visible to the whole device before its later ones."""
    emit(_FENCE)


def sleep(nanoseconds: Index) -> None:
    """Suspends a GPU's thread for up to twice that time, and a millisecond at most. Elsewhere it does nothing."""
    if isinstance(nanoseconds, int) and nanoseconds < 0:
        raise CompileError(f"a thread cannot sleep for {nanoseconds} nanoseconds")
    emit(_SLEEP, scalar(nanoseconds, int32, "the time to sleep"))
