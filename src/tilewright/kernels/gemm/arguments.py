"""The arguments of a matmul, with as few batch axes as the strides allow."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.arrays.quantized import Quantized
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.axes import broadcast_shapes
from tilewright.catalog.arguments.base import Arguments, Stated
from tilewright.catalog.arguments.elements import Signature, interval_of, require_no_wrap, signature_of
from tilewright.catalog.arguments.outputs import (
    OutDtype,
    as_dtypes,
    asked_dtypes,
    check_output,
    output_names,
    require_dtypes,
    require_outputs,
)
from tilewright.catalog.tuning.keys import layout_key, rounded
from tilewright.kernels.common import ABSENT
from tilewright.kernels.gemm.epilogue import Fusion, Gating, fusion_of, with_gate
from tilewright.kernels.tile.mma.base import accumulator_dtype_of
from tilewright.lang.conversions import working
from tilewright.lang.intervals import Interval
from tilewright.lang.keys import key_of
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.runtime.call import Call, array_at, describe
from tilewright.runtime.specs import Scalar
from tilewright.tma.rules import STRIDE_LIMIT

_LARGEST_INT8_PRODUCT = 128 * 128
DEEPEST_INT32_SUM = (2**31 - 1) // _LARGEST_INT8_PRODUCT

_CACHE_LINE_BYTES = 128
_MAX_STAGED_EXTRAS = 2  # More would take too much shared memory from the operands.
_SPOT_CHECKED = 48  # A trial compares so many rows and so many columns.


class GemmArguments(Arguments):
    """`out = epilogue(activation(a @ b + bias), *epilogue_args)`, with the rules of `tilewright.matmul`.

    Kernels see `a` as (..., M, K), `b` as (..., K, N) and each of `outputs` as (..., M, N), with the same batch axes,
    as few as the strides allow. `function` takes the accumulator and an element of each of `extras`, which are numbers
    and arrays of the shape of `out`, the first output. `m`, `n`, `k` and `batches` are the sizes. With a gate, `b`
    is the gate's half, the operand `up` is the other, and the accumulator is a pair.

    An output that cannot hold the result is refused when a kernel runs, unless `out_dtype` is given.
    `divisibility` and `alignment` state what the operands have, as in `TensorAttributes`: one number, or one by name.
    With a `Quantized` among `a`, `b` and `out`, the result is of a subclass, which has kernels of its own.
    """

    name = "gemm"
    tunable = True

    a: View
    b: View
    out: View
    outputs: list[View]
    extras: list[Any]
    m: int
    n: int
    k: int
    batches: int
    # Tilewright's own kernels also read these.
    gating: Gating
    unsplit_b: View  # This is B with both halves.
    b_columns: int  # It has so many columns.
    accumulator_dtype: DType
    contiguous_axes: tuple[int, ...]  # It has the `unit_axis` of A, of B and of each output.
    is_regular: bool  # The launcher has seen that every array is small and aligned throughout.
    staged_extras: dict[int, int]  # TMA may load the extras at these positions, whose elements have these sizes.
    # The cost models see only these of the sizes and strides, beside N, K and the batches.
    rounded_m: int
    row_alignments: tuple[int, int]  # The rows of A and of B are aligned to so many bytes, up to a cache line.
    has_heavy_epilogue: bool
    epilogue_bytes: int  # The epilogue reads so many for each result, from arguments that are whole matrices.

    _operand_names = "a", "b"  # Errors call the operands so.
    _shapes: Sequence[tuple[int, ...]] = ()  # Errors give these shapes for them, if not those of their arrays.
    _merges_batches = True
    _has_scales = False  # They must take part in that, which `_describe` then sees to.
    _default_dtype: DType | None = None  # A new output has this dtype, or else that of `a`.
    _order: tuple[int, ...] | None = None  # Its axes lie in memory in this order, or else by rows.
    trailing_inputs = 0  # So many inputs follow the epilogue's arguments.
    quantized_class: ClassVar[type["GemmArguments"]]

    def __new__(cls, a: Any = None, b: Any = None, out: Any = None, *_: Any, **__: Any) -> Self:
        quantized = cls is GemmArguments and Quantized in (type(a), type(b), type(out))
        return object.__new__(cls.quantized_class if quantized else cls)  # type: ignore[return-value]

    def __init__(
        self,
        a: Any,
        b: Any,
        out: Any,
        *,
        bias: Any = None,
        activation: str | None = None,
        gate: Callable[..., Any] | None = None,
        epilogue: Callable[..., Any] | None = None,
        epilogue_args: Sequence[Any] = (),
        divisibility: Stated = None,
        alignment: Stated = None,
        out_dtype: Any = None,
    ) -> None:
        require_sequence(epilogue_args)
        self.out_dtype = as_dtypes(out_dtype)
        if out is None:
            raise ArgumentTypeError("out is None; it must be an array or a stand-in")
        outputs, last = self._flatten_outputs(out)
        biases, count = {} if bias is None else {"bias": bias}, len(epilogue_args)
        activation, function = (activation, epilogue) if gate is None else with_gate(gate, activation, epilogue)
        key = None if function is None else key_of(function, "epilogue")
        a, b, trailing, more = self._flatten_operands(a, b)
        inputs = a, b, *biases.values(), *epilogue_args, *trailing
        self._fuse(fusion_of(bool(biases), activation, function, key, count), len(inputs))
        names = [*self._operand_names, *biases, *extra_names(count), *more, *last]
        self._build((*inputs, *outputs), names, divisibility, alignment)

    def _flatten_operands(self, a: Any, b: Any) -> tuple[Any, Any, Sequence[Any], Sequence[str]]:
        """The arrays of `a` and `b`, and any others that they bring, with their names."""
        return a, b, (), ()

    def _flatten_outputs(self, out: Any) -> tuple[Sequence[Any], Sequence[str]]:
        """The arrays of `out`, and their names."""
        outputs = require_outputs(out) if isinstance(out, tuple | list) else (out,)
        return outputs, output_names(len(outputs))

    @classmethod
    def from_call(cls, call: Call, fusion: Fusion, inputs: int, out_dtype: OutDtype, **attributes: Any) -> Self:
        """The arguments of an array function's call, whose values after the `inputs` are outputs, or one None."""
        self = object.__new__(cls)
        if attributes:
            vars(self).update(attributes)
        self._fuse(fusion, inputs)
        self._bind(call)
        self.out_dtype = out_dtype
        self._read(call, len(call.items))
        if fusion.epilogue is not None or len(self.outputs) > 1:
            self.require_results()
        self._require_values(call)
        return self

    def _fuse(self, fusion: Fusion, inputs: int) -> None:
        self.fixed_function, self._has_bias, self.gating = fusion.function, fusion.has_bias, fusion.gating
        self.builtin_function, self.user_function, self.user_key = fusion.named, fusion.epilogue, fusion.key
        self.input_count = inputs
        self.function = self.fixed_function.value if fusion.named or fusion.epilogue is not None else None

    def _read(self, call: Call, count: int) -> None:
        a, b = self._read_operands(call)
        has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
        shape = result_shape(a.shape, b.shape, self.gating)
        a, b = a if has_rows else a.with_axis(0), b if has_columns else b.with_axis(1)
        if a.shape[-1] != b.shape[-2] or shape is None:
            why = "their batch axes do not broadcast" if shape is None else f"{a.shape[-1]} is not {b.shape[-2]}"
            shapes = self._shapes or [array_at(call, i).shape for i in range(2)]
            first, second = (f"{call.names[i]} of shape {shapes[i]}" for i in range(2))
            raise ArgumentError(f"cannot multiply {first} by {second}: {why}")
        if b.shape[-1] % self.gating.width:
            raise ArgumentError(
                f"a gate such as swiglu needs an even number of columns, and the matmul has {b.shape[-1]}"
            )
        self.a, self.accumulator_dtype = a, self._accumulator_dtype(a, b)
        self._read_extras(call, shape)
        batch, outputs = shape[: len(shape) - has_rows - has_columns], self._read_outputs(call, count, shape)

        if batch or not (has_rows and has_columns):
            views = [*outputs, *(extra for extra in self.extras if type(extra) is View)]
            views = [view if has_rows else view.with_axis(len(batch)) for view in views]
            views = [view if has_columns else view.with_axis(len(batch) + 1) for view in views]
            a, b = (view.broadcast_to(batch + view.shape[-2:]) or view for view in (a, b))
            if self._merges_batches and not self._has_scales:
                b, (a, *views) = merge_batches(b, [a, *views])
            outputs = [views.pop(0) for _ in outputs]
            self.extras = [views.pop(0) if type(extra) is View else extra for extra in self.extras]
        # Beside a vector, the output's contiguous axis may be a batch axis.
        self.is_regular = call.regular and not self.gating.moves_columns and (not batch or (has_rows and has_columns))
        self._describe(a, b, outputs)

    def _read_operands(self, call: Call) -> tuple[View, View]:
        a, b = plain_operands(call)
        if not a.shape or not b.shape:
            require_factor(call, int(bool(a.shape)))
        return a, self._as_matrix(call, b)

    def _as_matrix(self, call: Call, b: View) -> View:
        if call.names[1] != "weight" or len(b.shape) == 1:
            return b
        if len(b.shape) > 2:
            raise ArgumentError(f"weight has shape {b.shape}; it must be (out_features, in_features)")
        return b.transposed()

    def _accumulator_dtype(self, a: View, b: View) -> DType:
        return sum_dtype(a.dtype, a.shape[-1])

    def _read_extras(self, call: Call, shape: tuple[int, ...]) -> None:
        """`shape` is the result's. The bias has as many columns as B."""
        items, biases = call.items[2 : self.input_count - self.trailing_inputs], []
        if self._has_bias and self.gating.width > 1:
            biases = self.gating.split(extra_of(call, items.pop(0), (*shape[:-1], shape[-1] * self.gating.width)))
        self.extras = biases + [extra_of(call, item, shape) for item in items] if items else biases

    def _read_outputs(self, call: Call, count: int, shape: tuple[int, ...]) -> list[View]:
        first = self.input_count
        if call.items[first] is None and count == first + 1:
            return [call.allocate(shape, dtype, self._order) for dtype in self._new_dtypes(call)]
        outputs = [array_at(call, slot) for slot in range(first, count)]
        moves_bias = self._has_bias and self.gating.moves_columns  # The bias is then read for other elements.
        for out in outputs:
            check_output(call, out, shape, range(2 + moves_bias, first - self.trailing_inputs))
        require_dtypes(outputs, self.out_dtype)
        return outputs

    def _new_dtypes(self, call: Call) -> Sequence[DType]:
        dtype, wanted = self._default_dtype or self.a.dtype, self.out_dtype
        results = self._signature().dtypes if self.user_function is not None or not dtype.is_float else (dtype,)
        if wanted is None and dtype.is_float and dtype.bits == 8:
            raise ArgumentTypeError(f"{call.names[0]} is {dtype}, which is too narrow for the result; pass out_dtype")
        return new_dtypes(dtype, results, wanted)

    def _signature(self, dtype: DType | None = None) -> Signature:
        """`dtype` is that in which the function gets the accumulator, if it is converted first."""
        dtype = dtype or self.accumulator_dtype
        extras = [
            working(x.dtype) if isinstance(x, View) else None if x is ABSENT else type(x.value) for x in self.extras
        ]
        return signature_of(self.fixed_function, (self.gating.joined([dtype] * self.gating.width), *extras))

    def _traced_code(self) -> tuple[Any, ...]:
        return self._signature().code

    def require_results(self) -> None:
        count = 1 if self.user_function is None else len(self._signature().dtypes)
        if count != len(self.outputs):
            raise ArgumentError(f"the epilogue returns {count} values, and out has {len(self.outputs)} arrays")

    def _require_values(self, call: Call) -> None:
        """`out_dtype` asks for a conversion, but not for the wrapping of a sum whose K is too long for int32."""
        is_long = self.accumulator_dtype is dtypes.int64
        if (self.out_dtype is not None and not is_long) or all(x.dtype.is_float for x in self.outputs):
            return
        self.require_results()
        signature, outputs, reach = self._signature(), {}, self.k * _LARGEST_INT8_PRODUCT
        for i, (result, out) in enumerate(zip(signature.dtypes, self.outputs, strict=True)):
            if self.out_dtype is None or (result.is_integer and out.dtype.is_integer):
                name = "the output" if call.allocations else call.names[out.slot]
                outputs[i] = f"{name} of a sum over K = {self.k}" if is_long else name, out.dtype
        bounds = None if self.accumulator_dtype.is_float else Interval(-reach, reach)
        accumulators = [bounds] * self.gating.width
        extras = enumerate(self.extras, len(accumulators))
        numbers = {i: (x.slot, int(x.value)) for i, x in extras if type(x) is Scalar and x.dtype.is_integer}
        intervals = list(map(interval_of, self.extras))
        if self._has_bias and self.extras[0].dtype is self.accumulator_dtype is dtypes.int32:
            # An int32 bias into an int32 result is the usual case, and only its elements could tell whether it fits.
            room = int(dtypes.int32.largest) - reach
            intervals[: len(accumulators)] = [Interval(-room, room)] * len(accumulators)
        require_no_wrap(call, signature, [*accumulators, *intervals], numbers, outputs)

    def _describe(self, a: View, b: View, outputs: list[View]) -> None:
        self.a, self.b, self.unsplit_b, self.operands = a, b, b, {"a": a, "b": b}
        if self.gating.width > 1:
            self.b, self.operands["up"] = self.gating.split(b)
            self.operands["b"] = self.b
        self._describe_outputs(outputs, unit_axis(a), unit_axis(b))
        self.k, axes, step = a.shape[-1], self.contiguous_axes, 8 if self.m <= 64 else 32
        self.staged_extras = _staged_extras(self.extras, axes[2]) if self.epilogue_bytes else {}
        self.kind = "gemm", a.dtype, self.kind, *self.staged_extras.values()
        self.rounded_m = (self.m + step - 1) // step * step
        self.row_alignments = _row_alignment(a, axes[0], a.dtype), _row_alignment(b, axes[1], a.dtype)
        epilogue = self.has_heavy_epilogue, self.epilogue_bytes
        self.size_class = self.rounded_m, self.n, self.k, self.batches, self.row_alignments, epilogue

    def _describe_outputs(self, outputs: list[View], a_axis: int, b_axis: int) -> None:
        """An epilogue is heavy if it has several outputs, or an argument that differs along both rows and columns."""
        out, extras = outputs[0], self.extras
        self.out, self.outputs = out, outputs
        axes: tuple[int, ...] = a_axis, b_axis, unit_axis(out)
        if len(outputs) == 1:
            self.operands["out"], self.output_slots, types = out, (out.slot,), out.dtype
        else:
            self.operands.update(zip(output_names(len(outputs)), outputs, strict=True))
            self.output_slots, types = tuple(x.slot for x in outputs), tuple(x.dtype for x in outputs)  # type: ignore[assignment]
            axes += tuple(map(unit_axis, outputs[1:]))
        *batch, self.m, self.n = out.shape
        self.batches, self.b_columns, self.is_empty = math.prod(batch), self.n * self.gating.width, 0 in out.shape
        matrices = [x.dtype.itemsize for x in extras if type(x) is View and all(x.strides[-2:])] if extras else ()
        self.contiguous_axes, self.epilogue_bytes = axes, sum(matrices)
        self.has_heavy_epilogue = bool(matrices) or len(outputs) > 1
        self.kind = self.accumulator_dtype, types, len(batch), axes, self.gating

    def tuning_class(self) -> list[str]:
        parts = [
            f"{self.a.dtype.name} to {'+'.join([x.dtype.name for x in self.outputs])}",
            f"{rounded(self.batches)} of {rounded(self.m)}x{rounded(self.n)}x{rounded(self.k)}",
            " ".join(map(layout_key, (self.a, self.b, self.out), self.contiguous_axes)),
        ]
        if self.builtin_function:
            parts.append(self.builtin_function)
        if self.user_function is not None:
            parts.append("epilogue")
        return parts

    def trial_values(self, slot: int) -> range | list[int]:
        return range(-2, 3) if slot in (self.a.slot, self.b.slot) else super().trial_values(slot)

    def passes_spot_check(self, on_host: Callable[[View], Any]) -> bool:
        """The host judges only a dense matmul with nothing fused, in a dtype that has room for its result."""
        is_plain, dtype = type(self) is GemmArguments and self.function is None, self.out.dtype
        if not is_plain or dtype.bits < 16 or dtype.kind == "uint":
            return True
        return is_matmul(on_host(self.a), on_host(self.b), on_host(self.out))


def is_matmul(a: Any, b: Any, out: Any) -> bool:
    """Whether, of NumPy arrays, a grid of elements of the last batch that includes its corners is exactly right."""
    import numpy  # Only a tuning trial needs it.

    a, b, out = (x[(-1,) * (x.ndim - 2)] for x in (a, b, out))
    rows, columns = (numpy.linspace(0, size - 1, min(size, _SPOT_CHECKED)).astype(int) for size in out.shape)
    exact = a[rows].astype(numpy.float64) @ b[:, columns].astype(numpy.float64)
    return bool(numpy.array_equal(exact.astype(out.dtype), out[numpy.ix_(rows, columns)]))


def result_shape(a: Sequence[int], b: Sequence[int], gating: Gating) -> tuple[int, ...] | None:
    """The result's shape, or None if the batch axes do not broadcast. It takes symbolic sizes, and ignores K."""
    batch = broadcast_shapes(a[:-2], b[:-2]) if len(a) > 2 or len(b) > 2 else ()
    if batch is None:
        return None
    rows, columns = a[-2:-1], (b[-1] // gating.width,) if len(b) > 1 else ()  # A vector has none.
    return *batch, *rows, *columns


def new_dtypes(default: DType, results: Sequence[DType], out_dtype: OutDtype) -> Sequence[DType]:
    """The dtypes of new outputs for the function's `results`. `default` is that of the operands, if they have one."""
    asked = asked_dtypes(out_dtype, len(results), "epilogue")
    return asked or [default if default.is_float else x if x.is_float else dtypes.int32 for x in results]


def sum_dtype(operands: DType, k: int = 0) -> DType:
    """The dtype in which `k` products of `operands` are summed."""
    return dtypes.int64 if k > DEEPEST_INT32_SUM and not operands.is_float else accumulator_dtype_of(operands)


def require_sequence(epilogue_args: Any) -> None:
    """Refuses a lone array, which would be taken apart."""
    if not isinstance(epilogue_args, list | tuple):
        raise ArgumentTypeError(f"epilogue_args is {describe(epilogue_args)}; it must be a tuple, such as (bias,)")


def extra_names(count: int) -> list[str]:
    """What errors call the items of `epilogue_args`."""
    return [f"epilogue_args[{i}]" for i in range(count)]


def plain_operands(call: Call) -> tuple[View, View]:
    """The call's first two values, if they are arrays of one dtype that can be multiplied."""
    a, b = array_at(call, 0), array_at(call, 1)
    first, second = call.names[:2]
    if a.dtype is not b.dtype:
        raise ArgumentTypeError(f"{first} is {a.dtype} and {second} is {b.dtype}; they must have one dtype")
    if not a.dtype.is_float and a.dtype is not dtypes.int8:
        raise ArgumentTypeError(f"{first} and {second} are {a.dtype}; they must be floats or int8")
    return a, b


def require_factor(call: Call, slot: int, quantized: bool = False) -> View:
    """The view of an operand, if it can be multiplied by something."""
    view, name = array_at(call, slot), call.names[slot]
    if not (quantized or view.dtype.is_float or view.dtype is dtypes.int8):
        raise ArgumentTypeError(f"{name} is {view.dtype}; it must be a float or int8")
    if not view.shape:
        raise ArgumentError(f"{name} has no axes; it must be a vector or a matrix")
    return view


def extra_of(call: Call, item: Any, shape: tuple[int, ...]) -> Any:
    if type(item) is not View:
        return ABSENT if item is None else item
    if (stretched := item.broadcast_to(shape)) is None:
        name = call.names[item.slot]
        raise ArgumentError(f"{name} has shape {item.shape}, which does not broadcast to the result's {shape}")
    return stretched


def _staged_extras(extras: Sequence[Any], axis: int) -> dict[int, int]:
    """Finds the first matrices of 16 or 32 bits that TMA can address, and whose contiguous axis is `axis`."""
    found = {}
    for position, x in enumerate(extras):
        if type(x) is View and x.dtype.bits in (16, 32) and axis and x.strides[axis] == 1 and x.strides[-3 - axis]:
            steps = [stride * x.dtype.itemsize for i, stride in enumerate(x.strides, -len(x.shape)) if i != axis]
            if all(0 <= step < STRIDE_LIMIT for step in steps) and math.gcd(x.address, *steps) % VECTOR_BYTES == 0:
                found[position] = x.dtype.itemsize
    return dict(itertools.islice(found.items(), _MAX_STAGED_EXTRAS))


def _row_alignment(view: View, contiguous_axis: int, dtype: DType) -> int:
    pitch = view.strides[-1 if contiguous_axis == -2 else -2]
    return math.gcd(pitch * dtype.itemsize, _CACHE_LINE_BYTES)


def unit_axis(view: View) -> int:
    """Returns -1 if the matrix's rows are contiguous, -2 if its columns are, and otherwise 0."""
    strides = view.strides
    if strides[-1] == 1:
        return -2 if strides[-2] == 1 and view.shape[-1] == 1 < view.shape[-2] else -1
    return -2 if strides[-2] == 1 else -1 if view.shape[-1] == 1 else 0


def merge_batches(b: View, others: list[View], like_b: int = 0, folds: bool = True) -> tuple[View, list[View]]:
    """Merges batch axes, and if it `folds`, puts the last into the rows where `b` is the same all along it.

    `others` are the views whose second-to-last axis is M, but for the first `like_b`, which go with `b`.
    """
    views = [b, *others]
    for axis in reversed(range(len(b.shape) - 2)):
        rows_are_next = axis == len(views[0].shape) - 3
        if views[0].shape[axis] == 1:
            views = [_without(view, axis) for view in views]
        elif not rows_are_next and all(_can_merge(view, axis) for view in views):
            views = [_merged(view, axis) for view in views]
        elif rows_are_next and folds:
            fixed, moving = views[: 1 + like_b], views[1 + like_b :]
            if not any(view.strides[axis] for view in fixed) and all(_can_merge(view, axis) for view in moving):
                views = [*(_without(view, axis) for view in fixed), *(_merged(view, axis) for view in moving)]
    return views[0], views[1:]


def _without(view: View, axis: int) -> View:
    return view.restrided(view.shape[:axis] + view.shape[axis + 1 :], view.strides[:axis] + view.strides[axis + 1 :])


def _can_merge(view: View, axis: int) -> bool:
    return view.shape[axis + 1] == 1 or view.strides[axis] == view.shape[axis + 1] * view.strides[axis + 1]


def _merged(view: View, axis: int) -> View:
    shape, strides = view.shape, view.strides
    stride = strides[axis] if shape[axis + 1] == 1 else strides[axis + 1]
    return view.restrided(
        (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]),
        (*strides[:axis], stride, *strides[axis + 2 :]),
    )
