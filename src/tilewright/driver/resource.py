"""Manages the lifetime of the driver's handles."""

import contextlib
import weakref
from typing import Self

from tilewright.base.errors import ArgumentError
from tilewright.driver import api
from tilewright.driver.device import Device, activated
from tilewright.driver.errors import DriverError


class Resource:
    """A driver handle, which `close`, the end of a `with` block or the garbage collector releases."""

    def __init__(self, device: Device, handle: int, destroy: str | None) -> None:
        self.device = device
        self._handle: int | None = handle
        self._finalizer = None
        if destroy is not None:
            self._finalizer = weakref.finalize(self, release, device, destroy, handle)
            self._finalizer.atexit = False

    @property
    def handle(self) -> int:
        """The driver's handle, as an integer."""
        if self._handle is None:
            raise ArgumentError(f"this {type(self).__name__} has been closed")
        return self._handle

    @property
    def is_closed(self) -> bool:
        return self._handle is None

    def close(self) -> None:
        """Releases the handle. Closing twice is harmless."""
        self._handle = None
        if self._finalizer is not None:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._summary()} on cuda:{self.device.ordinal}>"

    def _summary(self) -> str:
        return "closed" if self._handle is None else hex(self._handle)


def release(device: Device, destroy: str, handle: int) -> None:
    """Calls `destroy`. It fails after a kernel fault or a fork, when there is nothing left to release."""
    with contextlib.suppress(DriverError), activated(device.context), api.outside_capture():
        api.call(destroy, handle)
