"""Runs a call's candidate kernels on scratch arrays, checks their results, and times those that are right.

The inputs are small integers, so every order of summation gives the same sums.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

from tilewright import driver
from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks.numpy import numpy_dtype
from tilewright.arrays.view import Device, View
from tilewright.base.errors import Error
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.kernel import Kernel
from tilewright.catalog.metadata import MAX_ALIGNMENT
from tilewright.driver import api
from tilewright.runtime import timing
from tilewright.runtime.call import Call

HostArray = NDArray[Any]
Tolerance = tuple[float, float]  # Two right results may have this relative and this absolute difference.

_PERIOD = 65521  # It is prime, so that no two rows of a usual pitch are alike.
_UNWRITTEN = 0xFF  # These bytes are a NaN in every float dtype.
ROUNDS = 7
TURN_SECONDS = 0.01

_L2_MULTIPLE = 2
_MOST_SETS = 32

_CHUNK = 1 << 22
_ROUNDING_STEPS = {"bfloat16": 2**-7, "float16": 2**-10, "float8_e4m3fn": 2**-3, "float8_e5m2": 2**-2}
_FLOAT32_SLACK = 1e-5  # The compiler may fuse a function's multiplies and adds differently in each kernel.


class Memory:
    """Aligned bytes on the host or, given a stream, on its GPU. `array` is what a kernel's `execute` can be given."""

    def __init__(self, nbytes: int, stream: driver.Stream | None, held: contextlib.ExitStack) -> None:
        self.nbytes, self._stream = nbytes, stream
        if stream is None:
            room = numpy.empty(nbytes + MAX_ALIGNMENT, numpy.uint8)
            self.array: Any = room[-room.ctypes.data % MAX_ALIGNMENT :][:nbytes]
            self.address: int = self.array.ctypes.data
        else:
            self.array = held.enter_context(driver.Buffer(nbytes, stream.device))
            self.address = self.array.address

    def write(self, data: HostArray) -> None:
        if self._stream is None:
            self.array[:] = data.view(numpy.uint8)
        else:
            self.array.write(data.view(numpy.uint8), stream=self._stream)

    def read(self) -> HostArray:
        if self._stream is None:
            return numpy.array(self.array)
        return numpy.frombuffer(self.array.read(stream=self._stream), numpy.uint8)

    def spoil(self) -> None:
        if self._stream is None:
            self.array.fill(_UNWRITTEN)
        else:
            self.array.fill(_UNWRITTEN, stream=self._stream)


class Scratch:
    """An array with the shape, strides and alignment of `like`, whose own memory is never touched."""

    def __init__(
        self, like: View, slot: int, device: Device, stream: driver.Stream | None, held: contextlib.ExitStack
    ) -> None:
        start, end = like.extent()
        start -= start % MAX_ALIGNMENT
        self.memory, self.dtype = Memory(max(end - start, 0), stream, held), numpy_dtype(like.dtype)
        address = self.memory.address + like.address - start
        self.view = View(address, like.shape, like.strides, like.dtype, device, False, self.memory.array, slot)

    def contents(self, values: range | list[int]) -> HostArray:
        """Seeded contents for the whole memory. They are drawn from a range, and a list gives a vector's elements."""
        count = self.memory.nbytes // self.dtype.itemsize
        if isinstance(values, range):
            period = numpy.random.default_rng(self.view.slot).integers(values.start, values.stop, _PERIOD)
            return numpy.resize(period.astype(self.dtype), count)
        contents = numpy.zeros(count, self.dtype)
        if values:
            self.part(contents, self.view)[:] = values
        return contents

    def part(self, contents: HostArray, view: View) -> HostArray:
        """What `view`, which is derived from this array, sees in a host copy of the memory."""
        strides = [stride * self.dtype.itemsize for stride in view.strides]
        offset = view.address - self.memory.address
        return numpy.ndarray(view.shape, self.dtype, contents.view(numpy.uint8), offset, strides)


def race(
    args: Arguments, kernels: Sequence[Kernel[Any]], step: Callable[[], None]
) -> tuple[dict[str, float | None], dict[str, str]]:
    """Returns the microseconds of each kernel that ran, with None for a wrong result, and why the others did not run.

    It takes only layouts and numbers from `args`, and calls `step` after each kernel's first run.
    """
    microseconds: dict[str, float | None] = {}
    failures: dict[str, str] = {}
    # A group has outputs, and the samplers of the kernels that agree with them, even between the rows.
    groups: list[tuple[list[HostArray], dict[str, Callable[[], float]]]] = []
    with contextlib.ExitStack() as held:
        trial = _Trial(args, max(kernel.workspace_bytes(args) for kernel in kernels), held)
        tolerances = trial.tolerances()
        for kernel in kernels:
            name = kernel.metadata.name
            try:
                outputs, sampler = trial.run(kernel)
            except driver.KernelFaultError:
                raise
            except Error as error:
                failures[name] = str(error)
            else:
                microseconds[name] = None
                if trial.passes_spot_check():
                    group = next((x for theirs, x in groups if all(map(_agree, outputs, theirs, tolerances))), None)
                    if group is None:
                        groups.append((outputs, group := {}))
                    group[name] = sampler
            step()
        if groups:  # The largest is right. A tie goes to the group of the kernel that ran first.
            microseconds |= timing.medians(max((samplers for _, samplers in groups), key=len), ROUNDS)
    return microseconds, failures


class _Trial:
    """One set of outputs and, on a GPU, enough sets of inputs for none to be found in L2."""

    def __init__(self, args: Arguments, workspace_bytes: int, held: contextlib.ExitStack) -> None:
        device, items, set_count = args.machine.device, args.call.items, 1
        assert device is not None
        arrays = [slot for slot, item in enumerate(items) if type(item) is View]
        input_slots = [slot for slot in arrays if slot < args.input_count]
        self._stream = None
        if device.kind == "cuda":
            held.enter_context(api.outside_capture())  # Another stream may be capturing.
            self._stream = held.enter_context(driver.Stream(device.ordinal))
            nbytes = sum(end - start for start, end in (items[slot].extent() for slot in input_slots))
            set_count = min(math.ceil(_L2_MULTIPLE * self._stream.device.l2_bytes / max(nbytes, 1)), _MOST_SETS)

        def allocate(slots: Sequence[int]) -> dict[int, Scratch]:
            return {slot: Scratch(items[slot], slot, device, self._stream, held) for slot in slots}

        self._outputs = allocate(arrays[len(input_slots) :])
        self._workspace = Memory(max(workspace_bytes, 1), self._stream, held)
        input_sets = [allocate(input_slots) for _ in range(set_count)]
        self._arrays = input_sets[0] | self._outputs
        self._runs = [self._on_scratch(args, inputs | self._outputs) for inputs in input_sets]
        self._args = self._runs[0]
        # These are host copies of the inputs and, once a kernel has run, of its outputs.
        self._contents = {slot: x.contents(self._args.trial_values(slot)) for slot, x in input_sets[0].items()}
        for inputs in input_sets:
            for slot, array in inputs.items():
                array.memory.write(self._contents[slot])

    def _on_scratch(self, args: Arguments, arrays: dict[int, Scratch]) -> Arguments:
        """The arguments with scratch arrays in place of the caller's. The workspace is their call's last value."""
        values = [arrays[slot].view if slot in arrays else x and x.value for slot, x in enumerate(args.call.items)]
        names = [*args.call.names, *["out"] * len(values)][: len(values)]
        stream = None if self._stream is None else self._stream.handle
        call = Call([*values, self._workspace.array], [*names, "workspace"], stream, args.machine.device)
        return args.for_trial(call, len(values))

    def tolerances(self) -> list[Tolerance]:
        """How far two right results may differ, for each output."""
        if self._args.function is None:
            return [(0.0, 0.0)] * len(self._outputs)
        return [_after_function(x.view.dtype, self._args.trial_slack(slot)) for slot, x in self._outputs.items()]

    def run(self, kernel: Kernel[Any]) -> tuple[list[HostArray], Callable[[], float]]:
        """Returns host copies of the outputs' memory, and a function that times the kernel."""

        def launched(args: Arguments) -> timing.Launch:
            return timing.launched(lambda call: kernel.plan_supported(args, call, None, call.items[-1]), args.call)

        for memory in (self._workspace, *(x.memory for x in self._outputs.values())):
            memory.spoil()
        launches = [launched(self._args)]
        outputs = {slot: x.memory.read().view(x.dtype) for slot, x in self._outputs.items()}
        self._contents |= outputs
        launches += map(launched, self._runs[1:])
        return list(outputs.values()), timing.sampler(launches, self._stream, TURN_SECONDS)

    def passes_spot_check(self) -> bool:
        """Whether the operation finds no fault with the last kernel's result."""
        return self._args.passes_spot_check(lambda x: self._arrays[x.slot].part(self._contents[x.slot], x))


def _after_function(dtype: DType, slack: float) -> Tolerance:
    """The tolerance of an output that a fused function has computed, with the absolute `slack` that it asks for."""
    if not dtype.is_float:
        return (0.0, slack)
    return (_ROUNDING_STEPS.get(dtype.name, _FLOAT32_SLACK), max(slack, _FLOAT32_SLACK))


def _agree(ours: HostArray, theirs: HostArray, tolerance: Tolerance) -> bool:
    bits = f"u{ours.itemsize}"
    for start in range(0, len(ours), _CHUNK):
        x, y = ours[start : start + _CHUNK], theirs[start : start + _CHUNK]
        if (differ := x.view(bits) != y.view(bits)).any():
            x, y = x[differ].astype(numpy.float64), y[differ].astype(numpy.float64)
            if not numpy.allclose(x, y, *tolerance, equal_nan=True):
                return False
    return True
