"""The rule of `cross_entropy`."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops.losses import Loss, cross_entropy_backward, cross_entropy_forward
from tilewright.torch.gradients.rows import shape_of_rows
from tilewright.torch.gradients.rule import Rule, Tensor

_SETTINGS = (
    "int axis",
    "str reduction",
    "SymInt ignore_index",
    "Scalar? smoothing",
    "ScalarType? dtype",
    "str? kernel",
)


def _forward(logits: Tensor, target: Tensor, *others: Any) -> Sequence[Tensor]:
    *settings, dtype, kernel, training = others
    outputs = cross_entropy_forward(logits, target, Loss(*settings), training, kernel=kernel, dtype=dtype)
    return [x for x in outputs if x is not None]


def _fake(logits: Tensor, target: Tensor, axis: int, reduction: str, *others: Any) -> Sequence[Tensor]:
    *_, dtype, _, training = others
    rows, wide = shape_of_rows(logits.shape, axis, False), torch.float64 if logits.itemsize == 8 else torch.float32
    statistics = [rows, rows, *[()] * (reduction == "mean")] if training else []
    loss = logits.new_empty(rows if reduction == "none" else (), dtype=dtype)
    return [loss, *(logits.new_empty(shape, dtype=wide) for shape in statistics)]


def _save(needed: Any, outputs: Sequence[Tensor], logits: Tensor, target: Tensor, *_: Any) -> Sequence[Tensor]:
    return (logits, target, *outputs[1:], None)[:5]


def _backward(wanted: Any, gradients: Sequence[Tensor], saved: Sequence[Tensor], *others: Any) -> Sequence[Tensor]:
    logits, target, *statistics = saved
    return cross_entropy_backward(gradients[0], logits, target, Loss(*others[:-2]), *statistics), None


CROSS_ENTROPY = Rule("cross_entropy", ("logits", "target"), _SETTINGS, _forward, _fake, _save, _backward)
