"""Passes over tensors that stay where they are, such as a decoding step. On a GPU each pass is one CUDA graph."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tilewright.arrays.frameworks.placeholders import Buffer
from tilewright.arrays.frameworks.pytorch import FRAMEWORK
from tilewright.arrays.frameworks.pytorch_private import without_autocast
from tilewright.driver import DriverError, Graph
from tilewright.runtime import builds, native, simulation
from tilewright.runtime.call import Call
from tilewright.runtime.dispatch import Launched, Planner
from tilewright.torch.blocks.recording import Recorder, Steps, Unrecordable, can_record
from tilewright.torch.blocks.tape import Tensor

Pass = Callable[[Tensor], object]


class Program:
    """Runs passes, which take `x` and may read and write any other tensors of its device.

    They are recorded at once if their kernels are there. Otherwise those start to compile, and the first launch
    records. From then on the program holds neither the passes nor the `borrowed` tensors, so its owner must see that
    those are still there. Passes that cannot be recorded run as they are written.
    """

    def __init__(self, passes: Sequence[Pass], x: Tensor, borrowed: Iterable[Tensor]) -> None:
        self._passes, self._x, self._borrowed = passes, x, {each.untyped_storage() for each in borrowed}
        self._launches: list[_Launches] = []
        self._kept: list[Any] = []
        self._may_record = can_record() and simulation.active.get() is None
        if self._may_record:
            try:
                with builds.without_waiting():
                    self._record()
            except Exception:  # If the cause is no missing kernel, the first launch meets it again.
                with contextlib.suppress(Exception):
                    _Compiler(x).record_all(passes)

    @property
    def is_recorded(self) -> bool:
        return bool(self._launches)

    @property
    def nbytes(self) -> int:
        """The size of all the memory that a recorded program keeps alive."""
        return sum(storage.nbytes() for storage in self._kept)

    def launch(self, number: int) -> None:
        """Runs one of the passes on the current stream."""
        if self._may_record:
            self._may_record = False
            with contextlib.suppress(Unrecordable):
                self._record()
        if self._launches:
            self._launches[number]()
            return
        with without_autocast():
            self._passes[number](self._x)

    def _record(self) -> None:
        recorder = _FixedRecorder(self._x)
        self._launches = [_Launches(steps, recorder) for steps in recorder.record_all(self._passes)]
        self._kept = [*recorder.storages - self._borrowed, *(x.arena.untyped_storage() for x in self._launches)]
        self._passes, self._borrowed, self._may_record = (), set(), False


class _FixedRecorder(Recorder):
    """A real tensor has its real address. What the passes allocate like `x`, which has a stand-in, goes to an arena."""

    def __init__(self, x: Tensor) -> None:
        super().__init__(x)
        self.storages: set[Any] = set()
        self.fixed: set[Buffer | None] = set()
        self._x = self.stand_in(x)
        self._buffers[self._x.untyped_storage()] = self._fix(x)

    def _fix(self, x: Tensor) -> Buffer:
        if x.device != self.device:
            raise Unrecordable
        self.storages.add(storage := x.untyped_storage())
        self.fixed.add(buffer := Buffer(storage.data_ptr(), storage.nbytes(), False))
        self._buffers[storage] = buffer
        return buffer

    def buffer(self, x: Any) -> Buffer | None:
        is_new = torch.is_tensor(x) and x.untyped_storage() not in self._buffers
        return self._fix(x) if is_new else super().buffer(x)

    def meet(self, x: Tensor, is_empty: bool, arguments: Any) -> None:
        is_view = torch.is_tensor(arguments[0]) and arguments[0].untyped_storage() is x.untyped_storage()
        if x.is_meta or not (is_empty or is_view):
            super().meet(x, is_empty, arguments)

    def record_all(self, passes: Sequence[Pass]) -> list[Steps]:
        with without_autocast():
            return [self.record(function, self._x)[1] for function in passes]


class _Compiler(_FixedRecorder):
    """It only starts to compile the kernels."""

    def plan(self, planner: Planner, call: Call) -> None:
        with builds.only_compiling():
            planner(call)


class _Launches:
    """The launches of one pass. The first call makes them natively, and the later ones replay a graph."""

    def __init__(self, steps: Steps, recorder: _FixedRecorder) -> None:
        starts, size = steps.arena(recorder.fixed)
        self.arena, self._place = torch.empty(size, dtype=torch.uint8, device=recorder.device), recorder.place
        self._plan = steps.plan({buffer: (0, self.arena.data_ptr() + start) for buffer, start in starts.items()})
        if self._plan.watches:
            raise Unrecordable
        self._run: Callable[..., Any] | None = None
        self._graph: Graph | None = None

    def __call__(self) -> None:
        if not self._plan.encoded:
            return
        if self._run is None:
            run, add = native.make_table()
            _check(add(self._plan.encoded, Launched((), self._plan.code), None, self.arena))
            self._run = run
            return
        if self._graph is None and self.arena.is_cuda:
            with contextlib.suppress(DriverError):  # Another thread that waits for the whole device spoils a capture.
                with (graph := Graph(self._place.ordinal)).capture() as stream:
                    _check(self._run(stream.handle, self.arena))
                self._graph = graph
        if self._graph is None:
            _check(self._run(None, self.arena))
        else:
            self._graph.launch(FRAMEWORK.stream(self._place))


def _check(outcome: Any) -> None:
    if type(outcome) is not Launched:
        native.raise_status(outcome)
