"""`grouped_matmul`."""

from collections.abc import Callable, Sequence
from typing import Any

import tilewright.kernels.gemm.grouped.kernel  # noqa: F401  (registers the kernels)
from tilewright.base.errors import ArgumentTypeError
from tilewright.kernels.gemm.arguments import require_sequence
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments, ScaledGroupedArguments
from tilewright.ops.matmul.quantized import QuantizedMatmul, QuantizedSettings
from tilewright.ops.operator import KernelChoice, register


def grouped_matmul(
    x: Any,
    w: Any,
    ends: Any,
    *,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    activation: str | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    quantize: Any = None,
    kernel: KernelChoice = None,
) -> Any:
    """`x[ends[g - 1] : ends[g]] @ w[g] + bias[g]` for each group `g`, in one kernel. It has no gradient.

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
    has_bias = bias is not None
    inputs = (x, w, bias, *epilogue_args, ends) if has_bias else (x, w, *epilogue_args, ends)
    return _GROUPED_MATMUL.run(inputs, out, (False, has_bias, activation, out_dtype, kernel, quantize), epilogue)


class GroupedMatmul(QuantizedMatmul):
    """A matmul with a matrix of `w` for each group. Its last input is `ends`, and nothing need be quantized."""

    description = "a grouped matmul"
    trailing_names = ("ends",)
    plain_arguments = GroupedArguments
    scaled_arguments = ScaledGroupedArguments

    def operand_names(self, settings: QuantizedSettings) -> tuple[str, str]:
        return "x", "w"

    def matrix_shape(self, b: tuple[int, ...], is_linear: bool) -> tuple[int, ...]:
        return b[1:]


_GROUPED_MATMUL = register(GroupedMatmul("grouped_matmul"))
