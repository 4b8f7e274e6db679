"""The arguments of a matrix product."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.axes import broadcast_shapes, merge_batches
from tilewright.catalog.arguments.base import Arguments, Stated
from tilewright.catalog.arguments.fusion import fused
from tilewright.catalog.arguments.outputs import array_at, check_output
from tilewright.catalog.machine import machine_of
from tilewright.lang.keys import key_of
from tilewright.lang.parameters import Fixed
from tilewright.runtime.call import Call, describe

_NONE = Fixed(None, None)


class GemmArguments(Arguments):
    """`out = epilogue(activation(a @ b + bias), *epilogue_args)`, with the rules of `tilewright.matmul`.

    Kernels see `a` as (..., M, K), `b` as (..., K, N) and `out` as (..., M, N), with the same batch axes, as few as the
    strides allow. `function` takes the accumulator and an element of each of `extras`, which are numbers and arrays of
    the shape of `out`. `m`, `n`, `k` and `batches` are the sizes.

    `divisibility` and `alignment` state what the operands have, as in `TensorAttributes`: one number, or one by name.
    """

    name = "gemm"

    _out_dtype: DType | None = None

    def __init__(
        self,
        a: Any,
        b: Any,
        out: Any,
        *,
        bias: Any = None,
        activation: str | None = None,
        epilogue: Callable[..., Any] | None = None,
        epilogue_args: Sequence[Any] = (),
        divisibility: Stated = None,
        alignment: Stated = None,
    ) -> None:
        require_sequence(epilogue_args)
        if out is None:
            raise ArgumentTypeError("out is None; it must be an array or a stand-in")
        biases, count = [] if bias is None else [bias], len(epilogue_args)
        self._fuse(
            bool(biases), activation, epilogue, None if epilogue is None else key_of(epilogue, "epilogue"), count
        )
        names = ["a", "b", *["bias"] * len(biases), *extra_names(count), "out"]
        self._build((a, b, *biases, *epilogue_args, out), names, divisibility, alignment)

    @classmethod
    def _planning(cls, call: Call, fusion: tuple[Any, ...], out_dtype: DType | None) -> Self:
        """The arguments of an array function's call, whose last value is the output or None."""
        self = object.__new__(cls)
        self._fuse(*fusion)
        self.machine, self._out_dtype = machine_of(call.device), out_dtype
        self._read(call, len(call.items))
        return self

    def _fuse(self, has_bias: bool, activation: Any, epilogue: Any, key: Any, count: int) -> None:
        self._function = Fixed(
            function := fused(has_bias, activation, epilogue, count), (has_bias, activation, key, count)
        )
        self.function = None
        if has_bias or activation or epilogue is not None:
            self.function, self._users_function, self._users_key = function, epilogue, key
            self._named_function = " and ".join(filter(None, ("a bias" * has_bias, activation)))

    def _read(self, call: Call, count: int) -> None:
        a, b = _factors(call)
        has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
        a, b = a if has_rows else a.with_axis(0), b if has_columns else b.with_axis(1)
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2]) if len(a.shape) + len(b.shape) > 4 else ()
        if a.shape[-1] != b.shape[-2] or batch is None:
            why = "their batch axes do not broadcast" if batch is None else f"{a.shape[-1]} is not {b.shape[-2]}"
            first, second = (f"{call.names[i]} of shape {call.items[i].shape}" for i in range(2))
            raise ArgumentError(f"cannot multiply {first} by {second}: {why}")
        shape = batch + a.shape[-2:-1] * has_rows + b.shape[-1:] * has_columns
        extras = [_extra(call, item, shape) for item in call.items[2 : count - 1]] if count > 3 else []
        out = self._output(call, count - 1, shape)

        if batch or not (has_rows and has_columns):
            outputs = [out, *(extra for extra in extras if type(extra) is View)]
            outputs = [view if has_rows else view.with_axis(len(batch)) for view in outputs]
            outputs = [view if has_columns else view.with_axis(len(batch) + 1) for view in outputs]
            a, b = (view.broadcast_to(batch + view.shape[-2:]) or view for view in (a, b))
            b, (a, out, *arrays) = merge_batches(b, [a, *outputs])
            extras = [arrays.pop(0) if type(extra) is View else extra for extra in extras]

        self.a, self.b, self.out, self.extras = a, b, out, extras
        self.operands, self._written = {"a": a, "b": b, "out": out}, (count - 1,)
        *batch_sizes, self.m, self.k = a.shape
        self.n, self.batches, self._is_empty = b.shape[-1], math.prod(batch_sizes), 0 in out.shape
        axes = _unit_axis(a), _unit_axis(b), _unit_axis(out)
        self._unit_axes, self._kind = axes, ("gemm", a.dtype, out.dtype, len(a.shape), axes)
        self._common_pitch = math.gcd(a.strides[-3 - (axes[0] or -1)], b.strides[-3 - (axes[1] or -1)])

    def _output(self, call: Call, slot: int, shape: tuple[int, ...]) -> View:
        if call.items[slot] is None:
            dtype: DType = self._out_dtype or call.items[0].dtype
            if self._out_dtype is None and dtype.bits == 8:
                raise ArgumentTypeError(
                    f"{call.names[0]} is {dtype}, which is too narrow for the result; pass out_dtype"
                )
            return call.allocate(shape, dtype)
        check_output(call, out := array_at(call, slot), shape, range(2, slot))
        if self._out_dtype not in (None, out.dtype):
            raise ArgumentTypeError(f"out is {out.dtype}, and out_dtype is {self._out_dtype}")
        return out


def require_sequence(epilogue_args: Any) -> None:
    """Refuses a lone array, which would be taken apart."""
    if not isinstance(epilogue_args, list | tuple):
        raise ArgumentTypeError(f"epilogue_args is {describe(epilogue_args)}; it must be a tuple, such as (bias,)")


def extra_names(count: int) -> list[str]:
    """What errors call the items of `epilogue_args`."""
    return [f"epilogue_args[{i}]" for i in range(count)]


def _factors(call: Call) -> tuple[View, View]:
    a, b = array_at(call, 0), array_at(call, 1)
    first, second = call.names[:2]
    if a.dtype is not b.dtype:
        raise ArgumentTypeError(f"{first} is {a.dtype} and {second} is {b.dtype}; they must have one dtype")
    if not a.dtype.is_float:
        raise ArgumentTypeError(f"{first} and {second} are {a.dtype}; they must be floats")
    if not a.shape or not b.shape:
        raise ArgumentError(f"{second if a.shape else first} has no axes; it must be a vector or a matrix")
    if second == "weight" and len(b.shape) > 1:
        if len(b.shape) > 2:
            raise ArgumentError(f"weight has shape {b.shape}; it must be (out_features, in_features)")
        return a, b.transposed()
    return a, b


def _extra(call: Call, item: Any, shape: tuple[int, ...]) -> Any:
    if type(item) is not View:
        return _NONE if item is None else item
    if (stretched := item.broadcast_to(shape)) is None:
        name = call.names[item.slot]
        raise ArgumentError(f"{name} has shape {item.shape}, which does not broadcast to the result's {shape}")
    return stretched


def _unit_axis(view: View) -> int:
    """-1 if the matrix's rows are contiguous, -2 if its columns are, and otherwise 0."""
    strides = view.strides
    if strides[-1] == 1:
        return -2 if strides[-2] == 1 and view.shape[-1] == 1 < view.shape[-2] else -1
    return -2 if strides[-2] == 1 else -1 if view.shape[-1] == 1 else 0
