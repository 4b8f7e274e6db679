"""Intrinsics for Tensor Memory Accelerator (TMA) copies. Coordinates are in row-major order."""

import dataclasses
import math
from collections.abc import Sequence, Sized

from tilewright.arrays.dtypes import DType, int32, uint16
from tilewright.base.errors import CompileError
from tilewright.lang.async_copies import pending_groups
from tilewright.lang.hopper import instruction
from tilewright.lang.hopper.mbarrier import MBarrier, require_barrier
from tilewright.lang.ir import simulated
from tilewright.lang.joins import FIXED
from tilewright.lang.matrices import names
from tilewright.lang.tensor import Memory, Tensor, tensor_in
from tilewright.lang.values import Index, Value, multiple_of, scalar
from tilewright.tma.spec import MapSpec

_BOX_ALIGNMENT = 128
_OFFSET_BITS = 16  # the spatial axes share these bits

# The copy engine adds these data types. Each has its name in PTX and in the simulator.
SUMS = {
    "float16": ("noftz.f16", "FLOAT16"),
    "bfloat16": ("noftz.bf16", "BFLOAT16"),
    "float32": ("f32", "FLOAT32"),
    "float64": ("f64", "FLOAT64"),
    "int32": ("s32", "UINT32"),
    "uint32": ("u32", "UINT32"),
    "int64": ("u64", "UINT64"),
    "uint64": ("u64", "UINT64"),
}
_MAP_SUMS = [name for name in SUMS if name not in ("float64", "int64")]


@dataclasses.dataclass(frozen=True, eq=False)
class TensorMap:
    """A tensor-map argument, as a kernel sees it. `shape` is the array's, known at run time."""

    memory: Memory
    _spec: MapSpec = dataclasses.field(metadata=FIXED)
    _address: Value
    shape: tuple[Value, ...]

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def box_dim(self) -> tuple[int, ...]:
        return self._spec.box_dim

    @property
    def transfer_bytes(self) -> int:
        """The bytes that one load brings, which its barrier must expect."""
        return self._spec.transfer_bytes


def _spec_of(tensor_map: TensorMap) -> MapSpec:
    if not isinstance(tensor_map, TensorMap):
        raise CompileError(f"expected a tensor map, and got {tensor_map!r}; make one with tw.tensor_map and pass it in")
    return tensor_map._spec


def _offset(x: Index, spatial: int) -> Value:
    limit = 1 << _OFFSET_BITS // spatial
    if isinstance(x, int) and not 0 <= x < limit:
        raise CompileError(f"an im2col offset over {spatial} spatial axes is from 0 to {limit - 1}, not {x}")
    return scalar(x, uint16, "an offset")


def _coordinates(tensor_map: TensorMap, coordinates: Sequence[Index], first: int) -> tuple[str, list[Value]]:
    rank = _spec_of(tensor_map).rank
    if not isinstance(coordinates, Sized):
        raise CompileError(f"the coordinates must be a tuple with one for each axis, not {coordinates!r}")
    if len(coordinates) != rank:
        raise CompileError(f"a tensor map of rank {rank} takes {rank} coordinates, not {len(coordinates)}")
    return names(first, rank), [scalar(x, int32, "a coordinate") for x in reversed(coordinates)]


def _box(buffer: Tensor, tensor_map: TensorMap) -> Value:
    address = tensor_in("shared", buffer, "a TMA copy")._shared_address()
    if buffer.memory.alignment < _BOX_ALIGNMENT or (
        isinstance(buffer.offset, int) and multiple_of(address) < _BOX_ALIGNMENT
    ):
        raise CompileError(f"a TMA copy needs shared memory aligned to 128 bytes; give {buffer!r} alignment=128")
    needed = tensor_map._spec.buffer_bytes
    if buffer.shape and math.prod(map(int, buffer.shape)) * buffer.dtype.itemsize < needed:
        why = ", in which each row takes the swizzle's whole span" if needed > tensor_map.transfer_bytes else ""
        raise CompileError(f"{buffer!r} is smaller than the box of {needed} bytes{why}")
    return address


def _copy(opcode: str, arguments: str, evict_first: bool) -> str:
    """Returns the PTX of a copy."""
    if not evict_first:
        return f"{opcode} {arguments};"
    policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
    return f"{{{policy} {opcode}.L2::cache_hint {arguments}, policy;}}"


def tma_load(
    buffer: Tensor,
    tensor_map: TensorMap,
    coordinates: Sequence[Index],
    barrier: MBarrier,
    *,
    offsets: Sequence[Index] | None = None,
    multicast: Index | None = None,
    evict_first: bool = False,
) -> None:
    """Starts copying the box at `coordinates` into `buffer`. `barrier` counts the bytes as they arrive.

    With an im2col map, `coordinates` are the column's first pixel and channel, and `offsets` are added to each pixel's
    spatial position. `multicast` is a bit mask of cluster ranks, whose blocks each get the box and the count. With
    `evict_first`, the L2 cache gives up the box before other data.
    """
    require_barrier(barrier, "tma_load")
    corner, position = _coordinates(tensor_map, coordinates, 3)
    operands = [_box(buffer, tensor_map), tensor_map._address, barrier.address, *position]
    opcode = f"cp.async.bulk.tensor.{len(position)}d.shared::cluster.global"
    arguments, kind, spatial = f"[%0], [%1, {corner}], [%2]", tensor_map._spec.kind, len(position) - 2
    if kind == "im2col_wide" or (kind == "tiled" and offsets is not None):
        raise CompileError("tma_load takes a tiled map, or an im2col map with offsets; Hopper has no wide mode")
    if kind == "im2col":
        if len(offsets := [0] * spatial if offsets is None else offsets) != spatial:
            raise CompileError(f"this im2col map takes {spatial} offsets, not {len(offsets)}")
        opcode, arguments = f"{opcode}.im2col", f"{arguments}, {names(len(operands), spatial)}"
        operands += [_offset(x, spatial) for x in reversed(offsets)]
    opcode += ".mbarrier::complete_tx::bytes"
    form = simulated("TMA_LOAD", 0, 1, 2, "-1" if multicast is None else len(operands), *range(3, len(operands)))
    if multicast is not None:
        opcode, arguments = f"{opcode}.multicast::cluster", f"{arguments}, %{len(operands)}"
        operands.append(scalar(multicast, uint16, "the multicast mask"))
    instruction("tma_load", _copy(opcode, arguments, evict_first), form, *operands)


def _store(
    name: str, opcode: str, operation: str, tensor_map: TensorMap, coordinates: Sequence[Index], buffer: Tensor
) -> None:
    if _spec_of(tensor_map).kind != "tiled":
        raise CompileError(f"{name} takes a tiled map")
    corner, position = _coordinates(tensor_map, coordinates, 2)
    tensor_map.memory.written = True
    text = f"{opcode.format(rank=len(position))}.bulk_group [%1, {corner}], [%0];"
    form = simulated(operation, *range(2 + len(position)))
    instruction(name, text, form, _box(buffer, tensor_map), tensor_map._address, *position)


def tma_store(tensor_map: TensorMap, coordinates: Sequence[Index], buffer: Tensor) -> None:
    """Starts copying `buffer` to the box at `coordinates`. What lies past the array is dropped, 16 bytes at a time."""
    _store("tma_store", "cp.async.bulk.tensor.{rank}d.global.shared::cta", "TMA_STORE", tensor_map, coordinates, buffer)


def tma_reduce_add(tensor_map: TensorMap, coordinates: Sequence[Index], buffer: Tensor) -> None:
    """Starts adding `buffer` to the box at `coordinates`, each element atomically. It joins the groups of stores."""
    if (data_type := _spec_of(tensor_map).data_type) not in _MAP_SUMS:
        raise CompileError(f"tma_reduce_add takes a map of {', '.join(_MAP_SUMS)}, not {data_type}")
    opcode = "cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.add.tile"
    _store("tma_reduce_add", opcode, f"TMA_REDUCE_ADD, {SUMS[data_type][1]}", tensor_map, coordinates, buffer)


def tma_store_commit() -> None:
    """Closes a group of this thread's stores."""
    instruction("tma_store_commit", "cp.async.bulk.commit_group;", simulated("TMA_STORE_COMMIT"))


def tma_store_wait(pending: int = 0, *, written: bool = False) -> None:
    """Waits until all but the last `pending` groups have read their buffers or, with `written`, have finished."""
    text = f"cp.async.bulk.wait_group{'' if written else '.read'} {pending_groups(pending)};"
    instruction("tma_store_wait", text, simulated("TMA_STORE_WAIT", str(pending)))


def tma_prefetch(tensor_map: TensorMap, coordinates: Sequence[Index]) -> None:
    """Asks for the box of a tiled map at `coordinates` to be brought into the L2 cache."""
    corner, position = _coordinates(tensor_map, coordinates, 1)
    text = f"cp.async.bulk.prefetch.tensor.{len(position)}d.L2.global [%0, {corner}];"
    instruction("tma_prefetch", text, ";", tensor_map._address, *position)


def tma_prefetch_map(tensor_map: TensorMap) -> None:
    """Brings the descriptor into the copy engine's cache."""
    _spec_of(tensor_map)
    instruction("tma_prefetch_map", "prefetch.tensormap [%0];", ";", tensor_map._address)


def fence_proxy_async(space: str = "shared") -> None:
    """Orders this thread's ordinary accesses to "shared" or "global" memory against those of TMA and wgmma."""
    if space == "shared":
        instruction("fence_proxy_async", "fence.proxy.async.shared::cta;", simulated("FENCE_PROXY_ASYNC"))
    elif space == "global":
        instruction("fence_proxy_async", "fence.proxy.async.global;", ";")
    else:
        raise CompileError(f"space is {space!r}; it must be 'shared' or 'global'")
