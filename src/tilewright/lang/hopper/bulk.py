"""Bulk copies, by which the copy engine moves contiguous bytes with no tensor map.

A tensor or an element gives each side's first address. Both addresses and the size are multiples of 16 bytes.
"""

from tilewright.arrays.dtypes import int32
from tilewright.base.errors import CompileError
from tilewright.lang.hopper import instruction
from tilewright.lang.hopper.copies import SUMS
from tilewright.lang.hopper.mbarrier import MBarrier, require_barrier
from tilewright.lang.ir import simulated
from tilewright.lang.tensor import Tensor, tensor_in
from tilewright.lang.values import Index, Value, multiple_of, scalar

_CHUNK = 16


def _operands(name: str, buffer: Tensor, array: Tensor, nbytes: Index) -> tuple[Value, Value, Value]:
    """Returns the shared address, the global address and the size."""
    address = tensor_in("shared", buffer, f"the buffer of {name}")._shared_address()
    if isinstance(buffer.offset, int) and multiple_of(address) < _CHUNK:
        raise CompileError(f"{name} needs shared memory aligned to 16 bytes, and {buffer!r} is not")
    return address, *_global_operands(name, array, nbytes)


def _global_operands(name: str, array: Tensor, nbytes: Index) -> tuple[Value, Value]:
    tensor_in("global", array, f"the array of {name}")._check_bounds(None)
    if isinstance(nbytes, int) and (nbytes <= 0 or nbytes % _CHUNK):
        raise CompileError(f"{name} copies a positive multiple of 16 bytes, not {nbytes}")
    return array.address_to_read(), scalar(nbytes, int32, "a byte count")


def bulk_load(buffer: Tensor, source: Tensor, nbytes: Index, barrier: MBarrier) -> None:
    """Starts copying `nbytes` from global to shared memory. `barrier` counts them as they arrive."""
    require_barrier(barrier, "bulk_load")
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
    operands = _operands("bulk_load", buffer, source, nbytes)
    instruction("bulk_load", text, simulated("BULK_LOAD", 0, 1, 2, 3), *operands, barrier.address)


def bulk_prefetch(source: Tensor, nbytes: Index) -> None:
    """Asks for `nbytes` of global memory to be brought into the L2 cache."""
    text = "cp.async.bulk.prefetch.L2.global [%0], %1;"
    instruction("bulk_prefetch", text, ";", *_global_operands("bulk_prefetch", source, nbytes))


def bulk_store(destination: Tensor, buffer: Tensor, nbytes: Index) -> None:
    """Starts copying `nbytes` from shared to global memory. It joins the groups of `tma_store`."""
    operands = _operands("bulk_store", buffer, destination, nbytes)
    destination.memory.written = True
    text = "cp.async.bulk.global.shared::cta.bulk_group [%1], [%0], %2;"
    instruction("bulk_store", text, simulated("BULK_STORE", 0, 1, 2), *operands)


def bulk_reduce_add(destination: Tensor, buffer: Tensor, nbytes: Index) -> None:
    """Starts adding `nbytes` of `buffer` to global memory, each element atomically. It joins the groups of stores."""
    operands = _operands("bulk_reduce_add", buffer, destination, nbytes)
    if destination.dtype.name not in SUMS or buffer.dtype is not destination.dtype:
        raise CompileError(
            f"bulk_reduce_add takes one of {', '.join(SUMS)} on both sides, not {buffer.dtype} into {destination.dtype}"
        )
    destination.memory.written = True
    kind, element = SUMS[destination.dtype.name]
    text = f"cp.reduce.async.bulk.global.shared::cta.bulk_group.add.{kind} [%1], [%0], %2;"
    instruction("bulk_reduce_add", text, simulated("BULK_STORE", 0, 1, 2, element), *operands)
