"""What `FlopCounterMode` counts for each operator. As for PyTorch's own, only the multiply-adds of matmuls count."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.kernels.attention.arguments import INPUTS
from tilewright.kernels.conv.arguments import settings_of, window_of
from tilewright.ops.matmul.rules import matmul_shape

Shapes = Sequence[Any]  # It has the shape of each input that is an array, and None for the others.
Wanted = (
    Sequence[Any] | None
)  # It has a true value for each gradient of a backward pass, and is None in a forward pass.
Formula = Callable[[Shapes, Any, Wanted], int]

_MODULE = "torch.utils.flop_counter"  # It imports Triton, so it is left to the program to import.


def _passes(wanted: Wanted) -> int:
    """Each operand's gradient costs as much as the result."""
    return 1 if wanted is None else sum(map(bool, wanted[:2]))


def _matmul(shapes: Shapes, settings: Any, wanted: Wanted) -> int:
    depth: int = shapes[0][-1]
    return 2 * math.prod(matmul_shape(shapes[0], shapes[1])) * depth * _passes(wanted)


def _linear(shapes: Shapes, settings: Any, wanted: Wanted) -> int:
    return _matmul((shapes[0], shapes[1][::-1]), settings, wanted)


def _linear_cross_entropy(shapes: Shapes, settings: Any, wanted: Wanted) -> int:
    """The gradient of a loss for each row needs the logits again."""
    again = wanted is not None and settings.reduction == "none"
    return _linear(shapes, settings, None) * (_passes(wanted) + again)


def _quantized(shapes: Shapes, settings: Any, wanted: Wanted) -> int:
    return (_linear if settings.is_linear else _matmul)(shapes, settings, wanted)


def _grouped(shapes: Shapes, settings: Any, wanted: Wanted) -> int:
    return _matmul((shapes[0], shapes[1][1:]), settings, wanted)


def _conv(shapes: Shapes, settings: Any, wanted: Wanted) -> int:
    x, weight = shapes[:2]
    pixels = math.prod(window_of(settings_of(*settings[:4]), x, weight).outputs)
    return 2 * math.prod(x[: 1 - len(weight)]) * pixels * math.prod(weight) * _passes(wanted)


def _attention(shapes: Shapes, settings: Any, wanted: Wanted) -> int:
    """Counts hidden scores too, as PyTorch does. It reads no lengths, so packed sequences count as equally long."""
    named = dict(zip(INPUTS, shapes, strict=False))
    (batch, heads, queries, size), (_, _, keys, value_size) = named["q"], named["v"]
    if named["block_table"] is not None:
        keys *= named["block_table"][1]
    scores: int = batch * heads * queries * keys
    if named["cu_seqlens_q"] is not None and named["cu_seqlens_k"] is not None:
        scores //= max(named["cu_seqlens_q"][0] - 1, 1)
    depth: int = size + value_size if wanted is None else 3 * size + 2 * value_size
    return 2 * scores * depth


FORMULAS: dict[str, Formula] = {
    "matmul": _matmul,
    "linear": _linear,
    "linear_cross_entropy": _linear_cross_entropy,
    "quantized_product": _quantized,
    "quantizing_linear": _quantized,
    "grouped_matmul": _grouped,
    "conv": _conv,
    "attention": _attention,
    "attention_with_lse": _attention,
}

_counted: dict[Any, Callable[..., int]] = {}  # By the custom operator.


def add(op: Any, count: Callable[..., int]) -> None:
    """Gives a custom operator a function of its arguments, which counters will know from the next `publish`."""
    _counted[op.overloadpacket] = lambda *arguments, out_val=None: count(*arguments)


def publish() -> None:
    """Tells PyTorch the formulas. A counter that is already on has its own copy of them."""
    if (module := sys.modules.get(_MODULE)) is not None:
        for known in (module.flop_registry, *[counter.flop_registry for counter in _counters()]):
            for packet in _counted.keys() - known.keys():
                known[packet] = _counted[packet]


def record(op: Any, flops: Callable[[], int]) -> None:
    """Counts a call that no counter saw, because it could not be a custom operator."""
    for counter in _counters():
        for module in set(counter.mod_tracker.parents):
            counter.flop_counts[module][op.overloadpacket] += flops()


def _counters() -> list[Any]:
    if (module := sys.modules.get(_MODULE)) is None:
        return []
    owners = [getattr(private.dispatch_mode_at(i), "counter", None) for i in range(private.dispatch_modes())]
    return [x for x in owners if isinstance(x, module.FlopCounterMode)]
