"""Lowers a task to one XLA FFI call, which replays the task's recorded launches on XLA's buffers and stream."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from tilewright.arrays.dtypes import DType, uint8
from tilewright.arrays.frameworks.numpy import numpy_dtype
from tilewright.arrays.frameworks.placeholders import PLACEHOLDERS, UNREAD_HOST, Placeholder, Recording
from tilewright.arrays.view import Device
from tilewright.base.errors import ArgumentError, SetupError
from tilewright.jax.tasks import Task
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.ops.pointwise.writes import dense_copy
from tilewright.runtime import native
from tilewright.runtime.programs import NAME_LENGTH, Program, install

PLATFORMS = "cpu", "cuda"

_TARGET = "tilewright"
# A program's name crosses in pieces that TVM-FFI stores inline. jax-tvm-ffi 0.1.3 frees a longer string before the
# call, and never frees a number.
_PIECES = {f"name{start // 7}": slice(start, start + 7) for start in range(0, NAME_LENGTH, 7)}


def lower(platform: str, context: Any, *values: Any, task: Task) -> Sequence[Any]:
    """Returns the values of the task's results. It plans for each GPU, since XLA assigns the devices later."""
    _register_target(platform)
    gpus = jax.local_devices(backend=platform) if platform == "cuda" else ()
    places = [Device("cuda", gpu.local_hardware_id) for gpu in gpus] or [UNREAD_HOST]
    first, *others = calls = [_RecordedCall(task, values, place) for place in places]
    if any(other.orders != first.orders for other in others):
        raise SetupError(f"this process's GPUs lay out the results of {task} differently; make only one kind visible")
    if not first.program.steps:  # The results are empty.
        return mlir.lower_fun(lambda: [jax.numpy.zeros(x.shape, x.dtype) for x in context.avals_out])(  # type: ignore[no-any-return]
            context.replace(avals_in=[])
        )
    name, arena_bytes = install([call.program for call in calls])

    stored = [x.transpose(order) for x, order in zip(first.results, first.orders, strict=True)]
    operand_types = [_type(x.shape, x.dtype) for x in first.sources.values()]
    result_types = [_type(x.shape, x.dtype) for x in stored] + [_type((arena_bytes,), uint8)] * (arena_bytes > 0)
    context = context.replace(avals_in=operand_types, avals_out=result_types)
    results = jax.ffi.ffi_lowering(_TARGET)(context, *first.sources, **{key: name[x] for key, x in _PIECES.items()})
    return [_unpermuted(value, order) for value, order in zip(results, first.orders, strict=False)]


class _RecordedCall:
    """A task's program for one device.

    Attributes:
        sources: The call's operands. Each is one of the values, or an array of which those are views.
        results, orders: The task's results, each the whole of a new buffer, and their axes as they lie in memory.
    """

    def __init__(self, task: Task, values: Sequence[Any], place: Device) -> None:
        self._recording = Recording(place)
        self.sources: dict[Any, Placeholder] = {}
        arrays = [self._view(value, form.dtype) for value, form in zip(values, task.operands, strict=True)]
        viewed = {x.buffer for x in arrays}
        self.sources = {value: x for value, x in self.sources.items() if x.buffer in viewed}
        buffers, self.results = [x.buffer for x in self.sources.values()], []
        for x, form in zip(task.run(arrays), task.results, strict=True):
            assert (x.shape, x.dtype) == form[:2]
            if x.buffer in buffers or x.stored_order() is None:
                x = dense_copy(PLACEHOLDERS, x, x.dtype)
            self.results.append(x)
            buffers.append(x.buffer)
        self.orders = [x.stored_order() or () for x in self.results]
        self.program = Program(self._recording, buffers, [x.buffer for x in self.results])

    def _view(self, value: Any, dtype: DType) -> Placeholder:
        """Looks through transposes, slices and reshapes. The kernels take any strides, where XLA would make a copy."""
        shape, view = tuple(ir.RankedTensorType(value.type).shape), None
        maker = getattr(value.owner, "operation", None)  # An argument belongs to a block.
        if maker is not None and maker.name in _VIEWS:
            view = _VIEWS[maker.name](self._view(maker.operands[0], dtype), maker.attributes, shape)
        if view is None and value not in self.sources:
            self.sources[value] = self._recording.array(shape, dtype, readonly=True)
        return view or self.sources[value]


def _transposed(x: Placeholder, attributes: Any, shape: tuple[int, ...]) -> Placeholder | None:
    return x.transpose(_integers(attributes["permutation"]))


def _sliced(x: Placeholder, attributes: Any, shape: tuple[int, ...]) -> Placeholder | None:
    """The fast kernels need aligned vectors, so a slice that would lose them is left for XLA to copy."""
    starts, limits, steps = (_integers(attributes[name]) for name in ("start_indices", "limit_indices", "strides"))
    view, vector = x[tuple(map(slice, starts, limits, steps))], VECTOR_BYTES // x.dtype.itemsize
    strides = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
    is_aligned = view.offset % vector == 0 and all(stride == 1 or stride % vector == 0 for stride in strides)
    return view if is_aligned and 1 in strides else None


def _reshaped(x: Placeholder, attributes: Any, shape: tuple[int, ...]) -> Placeholder | None:
    try:
        return x.reshape(shape)
    except ArgumentError:
        return None


_VIEWS = {"stablehlo.transpose": _transposed, "stablehlo.slice": _sliced, "stablehlo.reshape": _reshaped}


def _integers(attribute: Any) -> list[int]:
    return list(ir.DenseI64ArrayAttr(attribute))


def _type(shape: tuple[int, ...], dtype: DType) -> Any:
    return jax.core.ShapedArray(shape, numpy_dtype(dtype))


def _unpermuted(value: Any, order: tuple[int, ...]) -> Any:
    """Puts a stored result's axes in their own order. A call that reads it looks through this, and so can XLA."""
    if list(order) == sorted(order):
        return value
    return stablehlo.transpose(value, ir.DenseI64ArrayAttr.get([order.index(axis) for axis in sorted(order)]))


@functools.cache
def _register_target(platform: str) -> None:
    runner = native.module().program_runner()
    try:
        library = importlib.import_module("jax_tvm_ffi")
    except ImportError as error:
        raise SetupError(f"cannot import jax_tvm_ffi ({error}); run: pip install 'tilewright[jax]'") from error
    arguments, on_gpu = [*(f"attrs.{key}" for key in _PIECES), "args", "rets"], platform == "cuda"
    library.register_ffi_target(_TARGET, runner, arguments, "gpu" if on_gpu else "cpu", allow_cuda_graph=on_gpu)
