"""The first call of each kind: decides about it, plans it, and leaves both in a native table."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tilewright.arrays.frameworks import framework_of
from tilewright.arrays.frameworks.pytorch import allocator
from tilewright.arrays.overlap import overlap, overlaps_itself
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError, Error
from tilewright.base.options import options
from tilewright.runtime.call import Call
from tilewright.runtime.dispatch import UNEXPORTED, Dispatcher, Launched, Miss, NeedsArrays
from tilewright.runtime.plans import Plan
from tilewright.torch.takeover import policy
from tilewright.torch.takeover.entries import Decline, Form, Job, Layout, Overload, require
from tilewright.torch.takeover.rules import require_supported

UNREADABLE = (*UNEXPORTED, AttributeError, LookupError, OverflowError)
CANNOT_READ = "an argument is of a kind that is not supported"

_MOST_RESULTS = 3
_MOST_QUOTED = 256
_LONGEST_REASON = 400  # This counts characters. A compiler may say much more.

_quoted: set[str] = set()


@dataclasses.dataclass(slots=True, eq=False)
class Declined:
    """The outcome of values that go back to PyTorch. They are `plain` if they are the arguments, and all tensors."""

    reason: str
    plain: bool


@dataclasses.dataclass(slots=True, eq=False)
class _Failed(Declined):
    """The outcome of values that could not be planned or launched, as when a compile fails.

    It holds only for its `attempt`. The warm path tests for the exact class, and so passes it by.
    """

    attempt: object


class _Failure(Decline):
    """A call is declined for a cause that lies outside its arguments, and may pass."""


@dataclasses.dataclass(slots=True, eq=False)
class Result:
    """The outcome of a functional call's inputs. `make` allocates what it returns."""

    make: Callable[[], Any]


class _ResultInFloat32(Result):
    """Holds only while the default dtype is float32. The warm path tests for the exact class, and so passes it by."""


class Route(Dispatcher):
    """One overload with fixed settings, and `count` values before its outputs.

    A functional call looks up its values and None for a `Result`, and then its values and results for the launch.
    """

    __slots__ = ("_count", "_force", "_overload", "_settings")

    def __init__(self, overload: Overload, settings: Hashable, count: int, force: bool) -> None:
        require(options.use_tvm_ffi, "options.use_tvm_ffi is off")
        names = [f"argument {i}" for i in range(count)] + ["out"] * _MOST_RESULTS
        super().__init__(names, 0 if overload.form is Form.IN_PLACE else count)
        self._overload, self._settings, self._count, self._force = overload, settings, count, force

    def lend(self, outcome: Any, *values: Any) -> bool:
        """Launches a plan that has asked for a workspace. It is false for any other outcome, or if it cannot."""
        if type(outcome) is not NeedsArrays or outcome.scratch is None:
            return False
        try:
            workspace = allocator(_first_tensor(values).device)(outcome.scratch.shape, (1,), torch.uint8)
        except torch.OutOfMemoryError:
            return False
        return type(self.run(None, *values, workspace)) is Launched

    def serve(self, values: tuple[Any, ...], attempt: object) -> Any:
        """Carries out a call whatever the table holds, and gives any new results. It may decline.

        A call that has failed is tried again only under another `attempt`.
        """
        is_functional = self._overload.form is Form.FUNCTIONAL
        key = (*values, None) if is_functional else values
        try:
            outcome = self.run(None, *key)
        except UNREADABLE:
            outcome = None
        require(outcome is not None, CANNOT_READ)
        if type(outcome) is Declined or (type(outcome) is _Failed and outcome.attempt == attempt):
            raise Decline(outcome.reason)
        try:
            if not is_functional:
                return self._launch(outcome, values, None)
            job = None if isinstance(outcome, Result) else self._job(values)
            if job is not None:
                outcome = _result_of(job, _first_tensor(values).device)
                self._add(b"", outcome, None, *key)
        except Decline as decline:
            self._add(b"", self._declined(decline, values, attempt), None, *key)
            raise
        return self._fill(outcome, values, job, attempt)

    def _declined(self, decline: Decline, values: tuple[Any, ...], attempt: object) -> Declined:
        if isinstance(decline, _Failure):
            return _Failed(str(decline), False, attempt)
        return Declined(str(decline), self._settings is None and all(isinstance(x, torch.Tensor) for x in values))

    def _fill(self, result: Result, values: tuple[Any, ...], job: Job | None, attempt: object) -> Any:
        if type(result) is _ResultInFloat32:
            is_float32 = torch.get_default_dtype() is torch.float32
            require(is_float32, "the result depends on a default dtype that is not float32")
        made = result.make()
        everything = (*values, *made) if type(made) is tuple else (*values, made)
        try:
            self._launch(self.run(None, *everything), everything, job)
        except Decline as decline:
            self._add(b"", self._declined(decline, values, attempt), None, *values, None)
            raise
        return made

    def _job(self, values: tuple[Any, ...]) -> Job:
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        require(tensors, "no argument is a tensor")
        require(len({x.device for x in tensors}) == 1, "the tensors are on different devices")
        for tensor in tensors:
            require_supported(tensor.dtype)
            require(tensor.numel(), "a tensor is empty")
        inputs = values[: self._count]
        try:
            job = self._overload.entry.prepare(self._settings, *inputs)
        except Error as error:
            raise declining(error) from None
        if self._overload.form is not Form.FUNCTIONAL:
            _check_outputs(job, values[self._count :] or values[:1])
        if not self._force and (reason := policy.why_slower(self._overload.operator, inputs)):
            raise Decline(reason)
        return job

    def _launch(self, outcome: Any, values: tuple[Any, ...], job: Job | None) -> None:
        """A launch that has just failed is planned anew, and declined if it fails again."""
        if type(outcome) is Launched or self.lend(outcome, *values):
            return
        given = values[: self._count] if self._overload.form is Form.FUNCTIONAL else values
        planner = functools.partial(self._plan, job or self._job(given))
        self._leader = next(i for i in range(self._leader, len(values)) if values[i] is not None)
        framework_of(values[self._leader])  # A subclass of Tensor may be new to the adapters.
        miss = Miss(outcome if isinstance(outcome, bytes) else b"")
        try:  # The context is empty, since a plan made under `simulate` must not be kept.
            contextvars.Context().run(self.cold, miss, values, planner)
        except (Decline, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Whatever stops us, PyTorch can still run the call.
            raise declining(error) from None

    def _plan(self, job: Job, call: Call) -> Plan:
        inputs, outputs = call.items[: self._count], call.items[self._count :] or call.items[:1]
        if self._overload.form is not Form.FUNCTIONAL:
            _check_overlap(job, inputs, outputs)
        return job.plan(call, *inputs, *outputs)._replace(written=())  # The dispatcher counts the new version.


def declining(error: Exception) -> Decline:
    """An error's words may hold sizes, and a report keeps every reason, so only so many are passed on."""
    if isinstance(error, ArgumentError | ArgumentTypeError):
        kind, reason, summary = Decline, str(error), "the arguments are not supported"
    else:
        kind, summary = _Failure, type(error).__name__
        reason = f"{summary}: {' '.join(str(error).split())[:_LONGEST_REASON]}"
    if len(_quoted) < _MOST_QUOTED:
        _quoted.add(reason)
    return kind(reason if reason in _quoted else summary)


def _first_tensor(values: Sequence[Any]) -> Any:
    for value in values:
        if isinstance(value, torch.Tensor):
            return value


def _result_of(job: Job, device: torch.device) -> Result:
    makers = [layout and functools.partial(allocator(device), *layout) for layout in job.results]
    kind = _ResultInFloat32 if job.assumes_float32 else Result
    if len(makers) == 1 and makers[0]:
        return kind(makers[0])
    return kind(lambda: tuple([make and make() for make in makers]))


def _check_outputs(job: Job, outputs: Sequence[Any]) -> None:
    require(not job.assumes_float32, "integers are computed in the default dtype for a given output")
    for layout, out in zip(job.results, outputs, strict=True):
        require(isinstance(layout, Layout), "an output is given for a result that is not wanted")
        assert layout is not None
        require(out.shape == layout.shape, "the output has another shape than the result")
        require(not job.needs_contiguous or out.is_contiguous(), "the output is not contiguous")
        converts = job.converts and torch.can_cast(layout.dtype, out.dtype)
        require(converts or out.dtype is layout.dtype, "the output has another dtype than the result")
        require(out.shape != outputs[0].shape or out.stride() == outputs[0].stride(), "the outputs differ in strides")


def _check_overlap(job: Job, inputs: Sequence[Any], outputs: Sequence[View]) -> None:
    for number, out in enumerate(outputs):
        require(not overlaps_itself(out), "the output overlaps itself")
        for x in (*inputs, *outputs[:number]):
            if type(x) is View and not (x.slot in job.may_be_output and _place(x) == _place(out)):
                require(not overlap(x, out), "the output overlaps another argument")


def _place(view: View) -> tuple[Any, ...]:
    return view.address, view.shape, view.strides, view.dtype
