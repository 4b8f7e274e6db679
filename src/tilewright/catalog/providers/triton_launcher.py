"""Runs a function through Triton's own launcher: in its interpreter, or on a chip that a vendor's Triton serves."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentTypeError, SetupError
from tilewright.catalog.providers.parameters import ARRAY, CONSTANT, Parameter, first_misfit
from tilewright.catalog.providers.triton_signature import Signature, constant_value, triton_module, triton_type
from tilewright.lang.tracing import Shape
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan

_interpreter_lock = threading.RLock()  # The interpreter keeps the program's index in a global.


def is_interpreting() -> bool:
    """Whether TRITON_INTERPRET is on. It imports nothing."""
    if (knobs := sys.modules.get("triton.knobs")) is not None:
        return bool(knobs.runtime.interpret)
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def is_interpreted(function: Any) -> bool:
    """Whether `@triton.jit` made `function` for the interpreter."""
    return type(function).__name__ == "InterpretedFunction"


def active_backend() -> str:
    """What the installed Triton calls the device that it drives."""
    try:
        return str(triton_module("runtime").driver.active.get_current_target().backend)
    except RuntimeError as error:
        raise SetupError(f"Triton drives no device here ({error}); install the vendor's own Triton") from error


class OwnLauncher:
    """Stands in for a `Cubin`. It does the work while it plans, so nothing is kept."""

    def __init__(self, function: Any, signature: Signature, options: dict[str, Any], units: int) -> None:
        self._function, self._signature, self._options, self._units = function, signature, options, units

    def misfit(self, arguments: Sequence[Any]) -> str | None:
        return first_misfit(self._signature.parameters, arguments, self._signature.narrow)

    def plan(self, arguments: Sequence[Any], grid: Shape, persistent: bool, call: Call) -> Plan:
        grid = (min(grid[0], self._units), *grid[1:]) if persistent else grid
        values = [self._value(*pair, call) for pair in zip(self._signature.parameters, arguments, strict=True)]
        with _interpreter_lock if is_interpreted(self._function) else contextlib.nullcontext(), _stream_of(call):
            self._function[grid](*self._signature.nested(values), **self._options)
        return Plan(reusable=False)

    def _value(self, parameter: Parameter, x: Any, call: Call) -> Any:
        if parameter.kind == CONSTANT:
            return constant_value(x)
        if not is_interpreted(self._function):
            return _tensor(x, call) if parameter.kind == ARRAY else x.value
        if parameter.kind != ARRAY:
            return _interpreted(x.value, parameter.type, triton_type(parameter.type))
        if call.place.kind != "cpu":
            return _tensor(x, call)  # The interpreter copies it to the host and back.
        return _interpreted(x.address, "uint64", triton_module("language").pointer_type(triton_type(parameter.type)))


def _interpreted(value: float, stored: str, of_type: Any) -> Any:
    """A typed value. Left to itself, the interpreter ignores annotations and takes only PyTorch's arrays."""
    import numpy

    with numpy.errstate(over="ignore"):
        handle = triton_module("runtime.interpreter").TensorHandle(numpy.array([value], stored), of_type)
    return triton_module("language").tensor(handle, of_type)


def _tensor(view: View, call: Call) -> Any:
    """The view as a tensor, which is all that Triton's launchers take."""
    torch, whole = sys.modules.get("torch"), call.values[view.slot]
    if torch is None or not isinstance(whole, torch.Tensor):
        raise ArgumentTypeError(f"{call.names[view.slot]} is not a PyTorch tensor, which Triton's launcher needs")
    storage = whole.untyped_storage()
    offset = (view.address - storage.data_ptr()) // view.dtype.itemsize
    return whole.new_empty(0, dtype=getattr(torch, view.dtype.name)).set_(storage, offset, view.shape, view.strides)


@contextlib.contextmanager
def _stream_of(call: Call) -> Iterator[None]:
    """Triton launches on PyTorch's current device and stream, wherever the arrays are."""
    with contextlib.ExitStack() as stack:
        if call.place.kind == "cuda":
            cuda = sys.modules["torch"].cuda
            stack.enter_context(cuda.device(call.place.ordinal))
            if call.stream != call.framework.stream(call.place):
                stack.enter_context(
                    cuda.stream(cuda.ExternalStream(call.stream) if call.stream else cuda.default_stream())
                )
        yield


os.register_at_fork(after_in_child=_interpreter_lock._at_fork_reinit)  # type: ignore[attr-defined]
