"""A launch in the form that the launcher takes. The structures are those of `csrc/plan.h`."""

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.arrays import dtypes
from tilewright.lang.keys import Watch
from tilewright.lang.tracing import Shape
from tilewright.runtime.shapes import check_grid

MAX_PARAMETER_BYTES, MAX_PARAMETERS = 4096, 256

HEADER = struct.Struct("<QQ10I")
TAIL = struct.Struct("<6I")
PATCH = struct.Struct("<IIQQ")  # kind, offset, slot, address
RANGE = struct.Struct("<Qqq")

CUDA, HOST, SIMULATED, RANGES = 1, 2, 3, 4
POINTER, TENSOR_MAP, DIRECTION = 0, 1, 7
# The key is the parameter's dtype. An integer parameter takes a Python int or bool, and a float one a Python float.
SCALAR_PATCHES = {dtypes.bool_: 2, dtypes.int64: 3, dtypes.float64: 4, dtypes.int32: 5, dtypes.float32: 6}


class Plan(NamedTuple):
    """A launch, if there is one to make, and the positions of the call's values that get written.

    A plan that is not `reusable` serves only the call that it was made for. `encoded` has addresses in `code`, which
    must outlive it. The plan is right only while all its `watches` hold.
    """

    encoded: bytes = b""
    written: Sequence[int] = ()
    reusable: bool = True
    code: tuple[object, ...] = ()
    watches: tuple[Watch, ...] = ()


class Range(NamedTuple):
    """What a plan asks of the call's integer at `slot`. If that is a host vector, it must also never decrease."""

    slot: int
    least: int
    most: int


def within(ranges: Sequence[Range], encoded: bytes) -> bytes:
    """Guards a plan, so that the launcher finds it only for values in `ranges` and others are planned anew."""
    header = launch_header(0, 0, RANGES, (1, 1, 1), (1, 1, 1), 0) + launch_tail(0, 0, (1, 1, 1))
    return chained(Plan(header + b"".join(RANGE.pack(*x) for x in ranges)), Plan(encoded)).encoded


def launch_header(
    function: int,
    context: int,
    backend: int,
    block: Shape,
    cluster: Shape,
    shared_bytes: int,
    stack_bytes: int = 0,
    pdl: bool = False,
) -> bytes:
    """Returns the start of a plan, which is the same for all launches of a kernel on a device."""
    return HEADER.pack(function, context, backend, *block, *cluster, shared_bytes, stack_bytes, pdl)


def launch_tail(parameters: int, patches: int, grid: Shape) -> bytes:
    """Packs what follows the header. Then come the patches, the 32-bit offset of each parameter, and the parameters."""
    check_grid(grid)
    return TAIL.pack(parameters, patches, *grid, 0)


def launches_of(encoded: bytes) -> Iterator[bytes]:
    """Takes a chain of launches apart."""
    while encoded:
        length = TAIL.unpack_from(encoded, HEADER.size)[-1] or len(encoded)
        yield encoded[:length]
        encoded = encoded[length:]


def in_sequence(plans: Sequence[Plan]) -> Plan:
    """Joins plans into one that makes all their launches, in the same stream."""
    return functools.reduce(lambda later, earlier: chained(earlier, later), reversed(plans))


def chained(first: Plan, second: Plan) -> Plan:
    """Returns a plan that makes the launches of `first` and then those of `second`, in the same stream."""
    encoded, last = bytearray(first.encoded), 0
    if encoded and second.encoded:
        while distance := TAIL.unpack_from(encoded, last + HEADER.size)[-1]:
            last += distance
        struct.pack_into("<I", encoded, last + HEADER.size + TAIL.size - 4, len(encoded) - last)
    written, reusable = [*first.written, *second.written], first.reusable and second.reusable
    code, watches = first.code + second.code, first.watches + second.watches
    return Plan(bytes(encoded) + second.encoded, written, reusable, code, watches)
