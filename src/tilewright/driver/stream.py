"""Streams, and the events that order and time them."""

from __future__ import annotations

from typing import Any

from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver.device import Device, activated, as_device
from tilewright.driver.errors import NOT_READY, DriverError
from tilewright.driver.resource import Resource

LEGACY_DEFAULT = 1  # 0 stands for this stream; 2 is the per-thread default stream

_NON_BLOCKING = 1
_DISABLE_TIMING = 2


class Stream(Resource):
    """A new stream, which does not synchronize with the default one. A lower `priority` runs first."""

    _owner: object = None

    def __init__(self, device: Device | int | None = None, *, priority: int = 0) -> None:
        priority = integer("priority", priority, -(2**31), 2**31 - 1)
        device = as_device(device)
        handle = device.call("cuStreamCreateWithPriority", _NON_BLOCKING, priority)
        super().__init__(device, int(handle), "cuStreamDestroy")

    @classmethod
    def from_handle(cls, handle: object, device: Device | int | None = None) -> Stream:
        """Wraps a handle, or another library's stream, without owning it. 0, 1 and 2 are the default streams."""
        owner = handle.device if isinstance(handle, Stream) and device is None else as_device(device)
        stream = cls.__new__(cls)
        Resource.__init__(stream, owner, handle_on(owner, handle), None)
        stream._owner = handle
        return stream

    @property
    def done(self) -> bool:
        """Whether all work in the stream has finished."""
        return _is_done(self, "cuStreamQuery")

    def synchronize(self) -> None:
        """Waits for all work in the stream."""
        self.device.call("cuStreamSynchronize", self.handle)

    def record(self, *, timing: bool = False) -> Event:
        """Records a new event after the work now in the stream, and returns it."""
        with activated(int(self.device.call("cuStreamGetCtx", self.handle))):  # an event is bound to a context
            event = Event(self.device, timing=timing)
            event.record(self)
        return event

    def wait(self, other: object) -> None:
        """Makes later work wait for an event, or for the work now in another stream. The host does not wait."""
        if isinstance(other, Event):
            self.device.call("cuStreamWaitEvent", self.handle, other.handle, 0)
            return
        producer = other if isinstance(other, Stream) else Stream.from_handle(other, self.device)
        with producer.record() as event:
            self.wait(event)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Event(Resource):
    """A point in a stream. Only one made with `timing=True` can be timed."""

    def __init__(self, device: Device | int | None = None, *, timing: bool = False) -> None:
        device = as_device(device)
        handle = device.call("cuEventCreate", 0 if timing else _DISABLE_TIMING)
        super().__init__(device, int(handle), "cuEventDestroy")
        self._timing, self._recorded = timing, False

    @property
    def done(self) -> bool:
        """Whether the work before the event has finished."""
        return _is_done(self, "cuEventQuery")

    def record(self, stream: object = None) -> None:
        """Moves the event to the end of the work now in `stream`."""
        self.device.call("cuEventRecord", self.handle, handle_on(self.device, stream))
        self._recorded = True

    def synchronize(self) -> None:
        """Waits for the work before the event."""
        self.device.call("cuEventSynchronize", self.handle)

    def seconds_since(self, start: Event) -> float:
        """Waits for both events, and returns the device time from `start` to this one."""
        if not isinstance(start, Event):
            raise ArgumentTypeError(f"start is a {type(start).__name__}; it must be a tilewright.driver.Event")
        for name, event in (("start", start), ("the end event", self)):
            if not event._timing:
                raise ArgumentError(f"{name} cannot be timed; make it with timing=True")
            if not event._recorded:
                raise ArgumentError(f"{name} has not been recorded")
            event.synchronize()
        return float(self.device.call("cuEventElapsedTime", start.handle, self.handle)) / 1e3


def handle_of(stream: Any) -> int:
    """Returns the handle of our stream, of another library's, or of a plain integer."""
    if isinstance(stream, Stream):
        return stream.handle
    if hasattr(stream, "__index__") and not isinstance(stream, bool) and not getattr(stream, "ndim", 0):
        handle = stream
    elif (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        answer = protocol() if callable(protocol) else protocol
        if not (isinstance(answer, tuple | list) and len(answer) == 2 and answer[0] == 0):
            raise ArgumentTypeError(f"the __cuda_stream__ of stream gave {answer!r}; it must give (0, handle)")
        handle = answer[1]
    elif hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    # CuPy's events and allocations have `ptr` too, and the driver crashes on a handle that is not a stream's.
    elif hasattr(stream, "ptr") and (hasattr(stream, "wait_event") or not type(stream).__module__.startswith("cupy")):
        handle = stream.ptr
    else:
        raise ArgumentTypeError(
            f"stream is a {type(stream).__name__}; it must be an integer handle, a stream of PyTorch or CuPy, "
            "or an object with __cuda_stream__"
        )
    return integer("the stream's handle", handle, 0, 2**64 - 1)


def handle_on(device: Device, stream: object) -> int:
    """Returns the handle of a `stream=` argument for work on `device`. None and 0 become `LEGACY_DEFAULT`.

    The driver is never given 0, because an environment variable can make cuda-bindings take that for the per-thread
    default stream, while the native launcher and the array libraries mean the legacy one.
    """
    if stream is None:
        return LEGACY_DEFAULT
    if isinstance(stream, Stream) and stream.device is not device:
        raise ArgumentError(f"stream is on cuda:{stream.device.ordinal}, but the work is on cuda:{device.ordinal}")
    return handle_of(stream) or LEGACY_DEFAULT


def _is_done(resource: Resource, query: str) -> bool:
    try:
        resource.device.call(query, resource.handle)
    except DriverError as error:
        if error.code != NOT_READY:
            raise
        return False
    return True
