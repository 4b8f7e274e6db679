"""The arguments of a matmul in a decoding step."""

from collections.abc import Sequence
from typing import Any

from tilewright.arrays.view import View
from tilewright.kernels.gemm.arguments import GemmArguments, plain_operands
from tilewright.runtime.call import Call, array_at

NORM_INPUTS = "norm.weight", "norm.bias", "norm.eps", "norm.offset"


class DecodingGemmArguments(GemmArguments):
    """`norm(x) @ W.T`, where `W` is the stack of `weights`, and no kernel that runs earlier writes a parameter.

    The inputs are those of `linear` with the first weight, then the other weights, any `NORM_INPUTS`, and the weights
    of later kernels. `b` stands for the whole stack, and may not be read.
    """

    tunable = False

    weight_count: int
    centers: bool | None  # It is None if there is no norm.
    idles: bool  # Whether the kernel before this one leaves memory idle for some microseconds.
    weights: Sequence[View]
    norm: Sequence[Any]
    following: Sequence[View]

    def _read_operands(self, call: Call) -> tuple[View, View]:
        x, first = plain_operands(call)
        slots, others = range(self.input_count - self.trailing_inputs, self.input_count), self.weight_count - 1
        end = others + (0 if self.centers is None else len(NORM_INPUTS))
        self.weights = [first, *(array_at(call, slot) for slot in slots[:others])]
        self.norm = [call.items[slot] for slot in slots[others:end]]
        self.following = [array_at(call, slot) for slot in slots[end:]]
        shape = sum(weight.shape[0] for weight in self.weights), first.shape[1]
        return x, first.restrided(shape, first.strides).transposed()

    def _describe(self, a: View, b: View, outputs: list[View]) -> None:
        super()._describe(a, b, outputs)
        self.kind, self.is_regular = ("decoding", self.kind), False
