"""Captures the work given to a stream, and replays it."""

import contextlib
from collections.abc import Iterator

from tilewright.base.errors import ArgumentError
from tilewright.driver import api
from tilewright.driver.device import Device, as_device
from tilewright.driver.errors import DriverError
from tilewright.driver.resource import Resource, release
from tilewright.driver.stream import LEGACY_DEFAULT, Stream, handle_on

# This maps the id of each capture under way to the objects that its graph must keep alive.
_captures: dict[int, dict[int, object]] = {}


class Graph(Resource):
    """Work recorded once by `capture`, which `launch` replays at the cost of one launch."""

    def __init__(self, device: Device | int | None = None) -> None:
        super().__init__(as_device(device), 0, None)
        self._kept: list[object] = []
        self._closable: list[Resource] = []

    @contextlib.contextmanager
    def capture(self, stream: object = None) -> Iterator[Stream]:
        """Records, and does not run, what the `with` block gives to the stream. None makes a new stream."""
        if self.handle:
            raise ArgumentError("this Graph already holds a capture; make a new one")
        device = self.device
        recorded = Stream(device) if stream is None else Stream.from_handle(stream, device)
        handle = recorded.handle
        if handle <= LEGACY_DEFAULT:
            raise ArgumentError("the default stream cannot be captured; pass another stream, or none")
        mode = api.cuda().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        device.call("cuStreamBeginCapture", handle, mode)
        identity = capture_id(device, handle)
        kept = _captures[identity] = {}
        try:
            yield recorded
        except BaseException:
            with contextlib.suppress(DriverError):  # the caller's error is the cause, and must not be hidden
                device.call("cuGraphDestroy", device.call("cuStreamEndCapture", handle))
            raise
        finally:
            del _captures[identity]
        template = device.call("cuStreamEndCapture", handle)
        try:
            executable = device.call("cuGraphInstantiate", template, 0)
        finally:
            release(device, "cuGraphDestroy", int(template))
        Resource.__init__(self, device, int(executable), "cuGraphExecDestroy")
        self._kept = list(kept.values())
        self._closable = [item for item in self._kept if isinstance(item, Resource)]

    def launch(self, stream: object = None) -> None:
        """Replays the work on `stream`."""
        if not self.handle:
            raise ArgumentError("this Graph is empty; record work in `with graph.capture() as stream:` first")
        for kept in self._closable:
            if kept.is_closed:
                raise ArgumentError(f"this Graph uses a {type(kept).__name__} that has been closed")
        self.device.call("cuGraphLaunch", self.handle, handle_on(self.device, stream))

    def close(self) -> None:
        super().close()
        self._kept, self._closable = [], []


def keep_if_captured(device: Device, stream: int, *objects: object) -> None:
    """Ties `objects` to the `Graph` that is capturing `stream`, if there is one."""
    if _captures and stream > LEGACY_DEFAULT:
        kept = _captures.get(capture_id(device, stream))
        if kept is not None:
            kept.update((id(item), item) for item in objects)


def capture_id(device: Device, stream: int) -> int:
    status, identity, *_ = device.call("cuStreamGetCaptureInfo", stream)
    return int(identity) if status else -1
