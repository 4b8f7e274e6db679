"""`grouped_matmul` and its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays.dtypes import DType, float32
from tilewright.arrays.frameworks.base import Framework
from tilewright.base.errors import ArgumentTypeError, GradientError
from tilewright.kernels.gemm.arguments import require_sequence
from tilewright.kernels.gemm.epilogue import with_gate
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments, ScaledGroupedArguments
from tilewright.lang.conversions import working
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.values import where
from tilewright.ops.arrays import Array, Arrays, dtype_of
from tilewright.ops.matmul.quantized import QuantizedMatmul, QuantizedSettings
from tilewright.ops.matmul.ragged import grouped_inner, grouped_outer
from tilewright.ops.operator import Backward, KernelChoice, UserFunction, register
from tilewright.ops.pointwise.elementwise import elementwise
from tilewright.ops.pointwise.gradient import sum_into, summed
from tilewright.ops.pointwise.writes import dense_copy, fill_
from tilewright.runtime.call import Allocation

_masked = elementwise(lambda x, in_a_group: where(in_a_group > 0, x, 0))


def grouped_matmul(
    x: Any,
    w: Any,
    ends: Any,
    *,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    activation: str | None = None,
    gate: Callable[..., Any] | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    quantize: Any = None,
    kernel: KernelChoice = None,
) -> Any:
    """`x[ends[g - 1] : ends[g]] @ w[g] + bias[g]` for each group `g`, in one kernel.

    Rows past the last end are zero, whatever the bias and the epilogue. The other keywords are those of `matmul`.

    Args:
        x, w: (M, K) and (G, K, N). Either may be `Quantized`.
        ends: (G,), int32 or int64. They rise from 0 to at most M. On the host any others are refused. On a GPU only
            the kernel reads them, and an end counts as at least 0 and the ends before it, and as at most M.
        bias: A number, or an array that broadcasts to (G, N).
        epilogue_args: Numbers, and arrays that broadcast against the result. One of (G, 1, N) has a row for each group.
    """
    if isinstance(ends, (list, tuple, range)):
        raise ArgumentTypeError(f"ends is a {type(ends).__name__}; it must be an array on the device of x")
    if type(epilogue_args) is not tuple:
        require_sequence(epilogue_args)
    function: UserFunction = epilogue
    if gate is not None:
        activation, function = with_gate(gate, activation, epilogue)
    has_bias = bias is not None
    inputs = (x, w, bias, *epilogue_args, ends) if has_bias else (x, w, *epilogue_args, ends)
    return _GROUPED_MATMUL.run(inputs, out, (False, has_bias, activation, out_dtype, kernel, quantize), function)


class GroupedMatmul(QuantizedMatmul):
    """A matmul with a matrix of `w` for each group. Its last input is `ends`, and nothing need be quantized."""

    trailing_names = ("ends",)
    plain_arguments = GroupedArguments
    scaled_arguments = ScaledGroupedArguments

    def operand_names(self, settings: QuantizedSettings) -> tuple[str, str]:
        return "x", "w"

    def matrix_shape(self, b: tuple[int, ...], is_linear: bool) -> tuple[int, ...]:
        return b[1:]

    def plain_gradients(
        self, backward: Backward[QuantizedSettings], gradient: Array, dtype: DType, **fused: Any
    ) -> Arrays:
        wanted, _, (x, w, ends), _, settings, framework = backward
        to_x, to_w, *to_bias = found = [
            form and form.make(framework, gradient) for form in wanted[: 2 + settings.has_bias]
        ]
        if to_bias and to_bias[0] is not None:
            sum_into(to_bias[0], _group_sums(framework, gradient, ends)[:, 0])
        if to_x is not None or to_w is not None:
            gradient = _by_rows(framework, gradient, dtype)
        if to_x is not None:
            w = w if dtype_of(w) is dtype else dense_copy(framework, w, dtype)
            grouped_inner(gradient, w.mT, ends, to_x, **fused)
        if to_w is not None:
            x = _by_rows(framework, x, dtype)
            left, right, out = (x, gradient, to_w) if framework.strides(to_w)[-1] == 1 else (gradient, x, to_w.mT)
            grouped_outer(left, right, ends, out=out, out_dtype=out.dtype, **fused)
        return found

    def argument(self, backward: Backward[QuantizedSettings], x: Any) -> Any:
        """An argument with an axis of groups becomes one with each row's own values."""
        if getattr(x, "ndim", 0) < 3:
            return x
        if x.shape[0] == 1:
            return x[0]
        rows = next(gradient for gradient in backward.gradients if gradient is not None).shape[0]
        return _spread(backward, x, (rows, x.shape[-1]), dtype_of(x))

    def argument_gradient(
        self, backward: Backward[QuantizedSettings], wanted: Allocation, unsummed: Array | None, like: Array
    ) -> Array:
        """The rows past the last end are constant, so they add nothing, whatever `unsummed` has there."""
        framework, (groups, rows, columns) = backward.framework, (1, 1, 1, *wanted.shape)[-3:]
        if unsummed is None:
            return summed(framework, wanted, None, like)
        out = wanted.make(framework, like)
        if rows == 1:
            return sum_into(out, _group_sums(framework, unsummed, backward.saved[-1]))
        if groups != 1:
            raise GradientError(f"an argument of shape {wanted.shape} has no gradient, since it has groups and rows")
        of_rows = summed(framework, Allocation((rows, columns), dtype_of(unsummed)), unsummed, like)
        _masked(of_rows, _spread(backward, 1.0, (rows, 1), float32), out=out if out.ndim == 2 else out[0])
        return out


_GROUPED_MATMUL = register(GroupedMatmul("grouped_matmul"))


def _by_rows(framework: Framework, x: Array, dtype: DType) -> Array:
    """Returns `x` with contiguous rows, which the tensor cores' loads need, since a group may start at any of them."""
    return x if dtype_of(x) is dtype and framework.strides(x)[-1] == 1 else dense_copy(framework, x, dtype)


def _group_sums(framework: Framework, x: Array, ends: Array) -> Array:
    """Returns the sum of each group's rows as (G, 1, N), unrounded. It is their product with a column of ones."""
    dtype = dtype_of(x)
    ones = fill_(framework.empty((x.shape[0], VECTOR_BYTES // dtype.itemsize), dtype, x), 1)  # Its rows are aligned.
    return grouped_outer(ones[:, :1], _by_rows(framework, x, dtype), ends, out_dtype=working(dtype))


def _spread(backward: Backward[Any], x: Any, shape: tuple[int, int], dtype: DType) -> Array:
    """Returns what an epilogue reads of `x` at each element of a result, with zeros past the last end."""
    framework, ends = backward.framework, backward.saved[-1]
    a, b = (framework.empty(empty, float32, ends) for empty in ((shape[0], 0), (ends.shape[0], 0, shape[1])))
    return grouped_inner(a, b, ends, framework.empty(shape, dtype, ends), _second, (x,))


def _second(accumulator: Any, x: Any) -> Any:
    return x
