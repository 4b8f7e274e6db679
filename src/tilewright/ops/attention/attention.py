"""`attention`, its shape rule and its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import tilewright.kernels.attention  # noqa: F401  (registers the kernels)
from tilewright.arrays import dtypes
from tilewright.base.errors import GradientError
from tilewright.kernels.attention import checks
from tilewright.kernels.attention.arguments import (
    INPUTS,
    AttentionArguments,
    FunctionTrace,
    forward_outputs,
    functions_of,
    head_order,
    trace_of,
    working_dtype,
)
from tilewright.ops.arrays import Arrays, dtype_of, is_array, number_dtype
from tilewright.ops.attention.base import AttentionSettings, Pass
from tilewright.ops.attention.gradient import gradients
from tilewright.ops.differentiating import Differentiating
from tilewright.ops.operator import Backward, Inputs, register
from tilewright.ops.pointwise.gradient import restored_inputs
from tilewright.runtime.call import Allocation
from tilewright.runtime.specs import Scalar

_OUT, _OUT_AND_LSE = ("out",), ("out", "lse")
_ZEROS = {dtypes.bool_: False, dtypes.int64: 0, dtypes.float64: 0.0}


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool | str = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    score_mod: Callable[..., Any] | None = None,
    score_args: Sequence[Any] = (),
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    kv_lengths: Any = None,
    block_table: Any = None,
    return_lse: bool = False,
    out: Any = None,
    kernel: Any = None,
) -> Any:
    """`softmax(scale * q @ k.mT) @ v` for each head, without storing the scores. A row that sees no key gives zeros.

    Args:
        q: (B, H, S, D). The result is (B, H, S, Dv), and lies in memory as `q` does.
        k, v: (B, Hkv, T, D) and (B, Hkv, T, Dv), where Hkv divides H.
        causal: True takes the queries for the last S of the keys, and "top_left" for the first, as PyTorch does.
        window: (before, after): how many keys a query sees on each side of its own position. None is no limit.
        mask: A bool or additive array that broadcasts to (B, H, S, T), or a function `mask(b, h, i, j, *score_args)`.
        scale: By default it is `D ** -0.5`.
        softcap: A scaled score x becomes `softcap * tanh(x / softcap)`.
        sinks: (H,): one more logit in each row of a head, with no value.
        score_mod: `score_mod(score, b, h, i, j, *score_args)` changes a score, after the soft cap and before the mask.
        score_args: Numbers, and arrays that the two functions index freely.
        cu_seqlens_q, cu_seqlens_k: The boundaries of packed sequences in a batch of 1. Both start with 0.
        kv_lengths: (B,): how many keys each sequence has.
        block_table: (B, pages): the pages of each sequence. `k` and `v` are then (all pages, Hkv, page, size).
        return_lse: Whether to return a pair, with the (B, H, S) logarithms of the softmax's denominators.
    """
    if type(score_args) is not tuple:
        score_args = checks.as_score_args(score_args)
    is_function = mask is not None and callable(mask)
    inputs = q, k, v, None if is_function else mask, sinks, cu_seqlens_q, cu_seqlens_k, kv_lengths, block_table
    operator, outputs = (_WITH_LSE, _OUT_AND_LSE) if return_lse else (_ATTENTION, _OUT)
    functions = (mask if is_function else None, score_mod) if is_function or score_mod is not None else None
    return operator.run(inputs + score_args, out, (causal, window, scale, softcap, outputs, kernel), functions)


class Attention(Pass, Differentiating[AttentionSettings]):
    """The forward pass."""

    arguments = AttentionArguments

    def __init__(self, name: str, outputs: tuple[str, ...]) -> None:
        super().__init__(name)
        self._outputs, self.results = outputs, len(outputs)

    def infer(self, inputs: Inputs, settings: AttentionSettings, training: bool) -> Sequence[Allocation]:
        checks.require_ranks(*inputs[:3])
        forms = forward_outputs(inputs[0], inputs[2])
        return [forms[name] for name in self._outputs_for(training)]

    def forward(self, inputs: Inputs, settings: AttentionSettings, training: bool) -> Arrays:
        outputs = super().forward(inputs, settings._replace(outputs=self._outputs_for(training)), training)
        if training:
            self.require_same_code(lambda: self._trace(inputs, None).code)
        return outputs

    def lowered_inputs(self, settings: AttentionSettings) -> int:
        return 3

    def save(self, needed: Sequence[bool], inputs: Inputs, outputs: Arrays, settings: AttentionSettings) -> Arrays:
        if inputs[INPUTS.index("block_table")] is not None:
            raise GradientError("attention with a block_table has no gradient; call it under torch.no_grad()")
        if self.function is not None:  # This refuses a `score_mod` that has no derivative.
            self._trace(inputs, self.key, tuple(needed[len(INPUTS) :]))
        return outputs[0], outputs[-1], *[x if is_array(x) else None for x in inputs]

    def gradient_order(self, strides: Sequence[int]) -> tuple[int, ...] | None:
        return head_order(strides) if len(strides) == 4 else None

    def vjp(self, backward: Backward[AttentionSettings]) -> Arrays:
        inputs = restored_inputs(backward.saved[2:], backward.numbers, backward.wanted)
        self.require_same_code(lambda: self._trace(inputs, None).code)
        return gradients(backward, inputs, self.function, self.key)

    def _trace(self, inputs: Inputs, key: Any, learned: tuple[bool, ...] | None = None) -> FunctionTrace:
        """Traces the bound functions on `score_args`, which may be symbolic."""
        score_args = [
            Scalar(_ZEROS[dtype], -1) if (dtype := number_dtype(x)) else Allocation(tuple(x.shape), dtype_of(x))
            for x in inputs[len(INPUTS) :]
        ]
        return trace_of(functions_of(self.function, key), score_args, working_dtype(dtype_of(inputs[0])), learned)

    def _outputs_for(self, training: bool) -> tuple[str, ...]:
        return (*self._outputs, "stats") if training else self._outputs


_ATTENTION = register(Attention("attention", _OUT))
_WITH_LSE = register(Attention("attention_with_lse", _OUT_AND_LSE))
