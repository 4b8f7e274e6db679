"""GPU memory with nothing mapped on either side of it."""

import contextlib
import types

import torch
from cuda.bindings import driver as cuda

_BYTES = 2 << 20


def _result(status, value=None):
    assert status == cuda.CUresult.CUDA_SUCCESS, status
    return value


@contextlib.contextmanager
def island():
    """Gives a tensor of bytes. Any access just outside it faults."""
    properties, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (properties.location, access.location):
        location.type, location.id = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, torch.cuda.current_device()
    reserved = _result(*cuda.cuMemAddressReserve(3 * _BYTES, 0, 0, 0))
    handle, start = _result(*cuda.cuMemCreate(_BYTES, properties, 0)), int(reserved) + _BYTES
    _result(*cuda.cuMemMap(start, _BYTES, 0, handle, 0))
    _result(*cuda.cuMemSetAccess(start, _BYTES, [access], 1))
    interface = {"shape": (_BYTES,), "typestr": "|u1", "data": (start, False), "version": 2}
    yield torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    torch.cuda.synchronize()
    _result(*cuda.cuMemUnmap(start, _BYTES))
    _result(*cuda.cuMemRelease(handle))
    _result(*cuda.cuMemAddressFree(reserved, 3 * _BYTES))
