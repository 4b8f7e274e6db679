"""`grouped_matmul`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import tilewright.kernels.gemm.grouped.kernel  # noqa: F401  (registers the kernels)
from tilewright.arrays.frameworks import hook
from tilewright.base.errors import ArgumentTypeError
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments, ScaledGroupedArguments
from tilewright.ops.quantized_products import quantized_product
from tilewright.runtime import dynamo

_NAMES, _NAMES_WITH_BIAS = ("x", "w"), ("x", "w", "bias")
_OPERATIONS = GroupedArguments, ScaledGroupedArguments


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
    kernel: Any = None,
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
    names, inputs = (_NAMES, (x, w)) if bias is None else (_NAMES_WITH_BIAS, (x, w, bias))
    call = names, inputs, out, out_dtype, activation, epilogue, epilogue_args, kernel, quantize
    tracing = dynamo.MODULE in sys.modules and dynamo.is_tracing()
    seen = ends is not None and (tracing or hook.wanted((ends,)))
    if seen and (hooked := hook.functions().quantized_product(*call, ends=ends)) is not NotImplemented:
        return hooked
    return dynamo.untraced(product, *call, ends=ends) if tracing else product(*call, ends=ends)


def product(*call: Any, ends: Any) -> Any:
    """`grouped_matmul` with the arguments of `quantized_product`, unseen by PyTorch."""
    if isinstance(ends, (list, tuple, range)):
        raise ArgumentTypeError(f"ends is a {type(ends).__name__}; it must be an array on the device of x")
    return quantized_product(*call, own={"ends": ends}, operations=_OPERATIONS)  # type: ignore[misc]
