"""The matmul of a decoding step, which has few rows, any norm before it, and parameters that no kernel writes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.catalog.selection import by_cost, plan_of
from tilewright.kernels.gemm.epilogue import Keeping
from tilewright.kernels.gemm.thin.arguments import NORM_INPUTS, DecodingGemmArguments
from tilewright.kernels.gemm.thin.configs import MAX_ROWS
from tilewright.kernels.gemm.thin.inputs import InputNorm
from tilewright.ops.arrays import Array, Arrays, DTypeLike
from tilewright.ops.matmul.stacked import Finish, NoKernel, SeveralWeights
from tilewright.ops.operator import KernelChoice, Request
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan


def decoding_linear(
    x: Array,
    norm: InputNorm | None,
    weights: Arrays,
    bias: Array | None,
    finish: Finish,
    following: Arrays = (),
    idles: bool = False,
    kernel: KernelChoice = None,
) -> Any:
    """Returns `finish(norm(x) @ W.T + bias)` from one launch, or None if no kernel takes the arguments.

    `W` is the stack of the (N_i, K) `weights`. They and the norm's parameters are read while the kernel before this one
    runs, so that one must not write them. Later kernels read the `following` weights, which set the pace. Some are
    prefetched if the kernel before this one `idles` the memory, as attention does.
    """
    if x.shape[0] > MAX_ROWS:
        return None
    activation, function, key = finish.fused()
    biases, of_norm = () if bias is None else (bias,), norm[: len(NORM_INPUTS)] if norm else ()
    inputs = x, weights[0], *biases, *finish.epilogue_args, *weights[1:], *of_norm, *following
    counts = len(weights), norm and norm.centers, len(following)
    settings = bool(biases), activation, finish.out_dtype, kernel, *counts, idles
    try:
        return _DECODING.run(inputs, finish.out, settings, function, key, True)
    except NoKernel:
        return None


class DecodingSettings(NamedTuple):
    has_bias: bool
    activation: str | Keeping | None
    out_dtype: DTypeLike | Sequence[DTypeLike]
    kernel: KernelChoice
    weights: int
    centers: bool | None
    following: int
    idles: bool

    @property
    def trailing_names(self) -> list[str]:
        """These inputs follow the epilogue's arguments."""
        weights, norm = [f"weights[{i}]" for i in range(1, self.weights)], () if self.centers is None else NORM_INPUTS
        return [*weights, *norm, *(f"following[{i}]" for i in range(self.following))]


class DecodingMatmul(SeveralWeights[DecodingSettings]):
    Settings = DecodingSettings

    def plan(self, call: Call, request: Request[DecodingSettings]) -> Plan:
        settings = request.settings
        attributes = {"weight_count": settings.weights, "centers": settings.centers, "idles": settings.idles}
        args = self.arguments(DecodingGemmArguments, call, request, **attributes)
        if settings.kernel is None and all(x.operand_refusal(args) for x in by_cost(args)):
            raise NoKernel
        return plan_of(args, call, settings.kernel)


_DECODING = DecodingMatmul("decoding_matmul")
