"""Asks the driver what kind of memory lies at an address."""

from typing import Literal, NamedTuple

from tilewright.base.errors import ArgumentError
from tilewright.driver import api

_HOST_MEMORY = 1


class Placement(NamedTuple):
    """`ordinal` and `context` are those of the allocation. Pooled and mapped memory have no context, shown as 0."""

    kind: Literal["pageable", "pinned", "managed", "device"]
    ordinal: int = -1
    context: int = 0


def locate(address: int) -> Placement:
    """Where `address` lies. It needs no current context."""
    attribute = api.cuda().CUpointer_attribute
    wanted = [
        attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED,
        attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        attribute.CU_POINTER_ATTRIBUTE_CONTEXT,
    ]
    memory_type, managed, ordinal, context = api.call("cuPointerGetAttributes", len(wanted), wanted, address)
    if not memory_type:
        return Placement("pageable")
    if managed:
        return Placement("managed", ordinal, int(context))
    return Placement("pinned" if memory_type == _HOST_MEMORY else "device", ordinal, int(context))


def suits_any_device(address: int) -> bool:
    """Whether `address` is in pinned or managed memory, which every device can reach."""
    return locate(address).kind in ("pinned", "managed")


def require_reachable(name: str, placement: Placement, ordinal: int, context: int) -> None:
    """Refuses memory that a kernel in `context`, the primary one of device `ordinal`, must not be given."""
    if placement.kind == "pageable":
        raise ArgumentError(
            f"{name} is in ordinary host memory, which a GPU cannot read; move it to cuda:{ordinal} or pin it"
        )
    if placement.kind != "device":
        return
    if placement.ordinal != ordinal:
        raise ArgumentError(f"{name} is on cuda:{placement.ordinal}, but the kernel is on cuda:{ordinal}")
    if placement.context not in (0, context):
        raise ArgumentError(
            f"{name} belongs to context {placement.context:#x}, but the kernel runs in the primary context of "
            f"cuda:{ordinal}; allocate it there"
        )
