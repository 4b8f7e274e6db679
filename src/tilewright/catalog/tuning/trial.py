"""Runs a product's candidates on scratch arrays, checks them, and races those that are right."""

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import driver
from tilewright.arrays.view import View
from tilewright.base.errors import Error
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.kernel import Kernel
from tilewright.catalog.tuning import checks
from tilewright.catalog.tuning.scratch import Memory, Scratch
from tilewright.driver import api
from tilewright.runtime import timing
from tilewright.runtime.call import Call

ROUNDS = 7
TURN_SECONDS = 0.01

_L2_MULTIPLE = 2
_MOST_SETS = 32


class Outcome(NamedTuple):
    """`microseconds` is None for a kernel whose result is wrong. `failures` says why the others did not run."""

    microseconds: dict[str, float | None]
    failures: dict[str, str]


def race(args: Arguments, call: Call, kernels: Sequence[Kernel[Any]], step: Callable[[], None]) -> Outcome:
    """Takes only layouts and numbers from `call`. It calls `step` after each kernel's first run."""
    samplers: dict[str, Callable[[], float]] = {}
    outcome = Outcome({}, {})
    with contextlib.ExitStack() as held:
        trial = _Trial(args, call, max(kernel.workspace_bytes(args) for kernel in kernels), held)
        vote = checks.Vote([checks.tolerance(x.dtype, args.function is not None) for x in args.outputs])
        for kernel in kernels:
            name = kernel.metadata.name
            try:
                outputs, samplers[name] = trial.run(kernel)
            except driver.KernelFaultError:
                raise
            except Error as error:
                outcome.failures[name] = str(error)
            else:
                outcome.microseconds[name] = None
                if trial.passes_sample(outputs[0]):
                    vote.cast(name, outputs)
            step()
        if right := vote.majority():
            outcome.microseconds.update(timing.medians({name: samplers[name] for name in right}, ROUNDS))
    return outcome


class _Trial:
    """One set of outputs and, on a GPU, enough sets of operands for none to be found in L2."""

    def __init__(self, args: Arguments, call: Call, workspace_bytes: int, held: contextlib.ExitStack) -> None:
        device, count = args.machine.device, 1
        assert device is not None
        self._stream = None
        if device.kind == "cuda":
            held.enter_context(api.outside_capture())  # another stream may be capturing
            self._stream = held.enter_context(driver.Stream(device.ordinal))
            nbytes = sum(end - start for start, end in (x.extent() for x in call.items[:2]))
            count = min(math.ceil(_L2_MULTIPLE * self._stream.device.l2_bytes / max(nbytes, 1)), _MOST_SETS)

        def scratch(like: View) -> Scratch:
            return Scratch(like, device, self._stream, held)

        rest = [scratch(x) if type(x) is View else x and x.value for x in call.items[2:]]
        self._outputs: list[Scratch] = rest[args.input_count - 2 :]
        for extra in rest[: args.input_count - 2]:
            if isinstance(extra, Scratch):
                extra.memory.write(extra.integers(1, 3))  # safe to divide by
        self._workspace = Memory(max(workspace_bytes, 1), self._stream, held)
        shared = [*(x.view if isinstance(x, Scratch) else x for x in rest), self._workspace.array]

        sets = [(scratch(call.items[0]), scratch(call.items[1])) for _ in range(count)]
        contents = [operand.integers(-2, 2) for operand in sets[0]]
        self._calls: list[tuple[Arguments, Call]] = []
        names, handle = [*call.names, "workspace"], None if self._stream is None else self._stream.handle
        for a, b in sets:
            a.memory.write(contents[0])
            b.memory.write(contents[1])
            ours, our_call = copy.copy(args), Call([a.view, b.view, *shared], names, handle, device)
            ours._read(our_call, len(call.items))
            self._calls.append((ours, our_call))
        first = self._calls[0][0]
        self._factors = list(map(Scratch.part, sets[0], contents, (first.a, first.b)))

    def run(self, kernel: Kernel[Any]) -> tuple[list[Any], Callable[[], float]]:
        """Host copies of the outputs' memory, and what times the kernel."""

        def launched(args: Arguments, call: Call) -> timing.Launch:
            return timing.launched(lambda _: kernel._planned(args, call, None, call.items[-1]), call)

        for memory in (self._workspace, *(x.memory for x in self._outputs)):
            memory.spoil()
        launches = [launched(*self._calls[0])]
        outputs = [x.memory.read().view(x.dtype) for x in self._outputs]
        launches += [launched(*each) for each in self._calls[1:]]
        return outputs, timing.sampler(launches, self._stream, TURN_SECONDS)

    def passes_sample(self, output: Any) -> bool:
        """The host can judge only a plain product, in a dtype that has room for its sums."""
        args = self._calls[0][0]
        if args.function is not None or args.out.dtype.bits < 16 or args.out.dtype.kind == "uint":
            return True
        a, b = self._factors
        return checks.is_product(a, b, self._outputs[0].part(output, args.out))
