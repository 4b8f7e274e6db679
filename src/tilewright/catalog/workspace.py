"""A kernel's scratch memory."""

from tilewright import driver
from tilewright.arrays import dtypes
from tilewright.arrays.overlap import overlap
from tilewright.arrays.view import View, contiguous_strides
from tilewright.base.errors import ArgumentError
from tilewright.runtime.call import Call

ALIGNMENT = 16


def checked_workspace(view: View, nbytes: int, call: Call) -> View:
    """The first `nbytes` of the caller's workspace, as uint8."""
    start, end = view.extent()
    if end - start < nbytes:
        raise ArgumentError(f"workspace has {end - start} bytes, and the kernel needs {nbytes}")
    axes = zip(view.shape, view.strides, contiguous_strides(view.shape), strict=True)
    if view.readonly or view.address % ALIGNMENT or any(size > 1 and stride != dense for size, stride, dense in axes):
        raise ArgumentError(f"workspace must be writable, contiguous and aligned to {ALIGNMENT} bytes")
    for item in call.items[:-1]:
        if type(item) is View and overlap(item, view):
            raise ArgumentError(f"workspace overlaps {call.names[item.slot]} in memory")
    return View(view.address, (nbytes,), (1,), dtypes.uint8, view.device, False, view.owner, view.slot)


class Loan:
    """Orders a run on another stream against the library's current one, whose allocator lends the workspace.

    That allocator may hand out memory that its stream is still using, and hands ours out again once it is dropped.
    """

    def __init__(self, call: Call) -> None:
        self._call, device = call, driver.Device(call.place.ordinal)  # The call keeps the workspace alive.
        self._ours = driver.Stream.from_handle(call.stream, device)
        self._theirs = driver.Stream.from_handle(call.framework.stream(call.place), device)
        self._ours.wait(self._theirs)

    def repay(self) -> None:
        """Comes after the launch."""
        self._theirs.wait(self._ours)
