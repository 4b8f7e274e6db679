"""Folds the axis of a `vmap` into an operator's own batch or rows, so that one call serves all the members.

A rule returns the inputs and the settings of that call, or None if there is none. Each result of the call has the
members' results one after the other in row-major order.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tilewright.arrays.quantized import Quantized
from tilewright.catalog.arguments.axes import axes_named
from tilewright.jax.tasks import Forward, Task
from tilewright.ops.operator import Inputs

Folded = tuple[Sequence[Any], Any] | None


@dataclasses.dataclass
class Batch:
    """The inputs of `size` calls of a task. Those at the positions `mapped` have one more axis, in front."""

    task: Forward
    inputs: Inputs
    mapped: frozenset[int]
    size: int

    @property
    def settings(self) -> Any:
        return self.task.settings

    def shape(self, slot: int) -> tuple[int, ...]:
        """Returns the shape of one member's input."""
        return tuple(getattr(self.inputs[slot], "shape", ())[slot in self.mapped :])

    def stacked(self, slot: int) -> Any:
        """Returns an input with an axis for the members, even if they share it."""
        x = self.inputs[slot]
        return x if slot in self.mapped or x is None else jnp.broadcast_to(x, (self.size, *x.shape))

    def merged(self, slot: int) -> Any:
        """Returns an input whose first axis runs over all the members."""
        if self.inputs[slot] is None:
            return None
        first, *others = self.shape(slot)
        return self.stacked(slot).reshape(self.size * first, *others)

    def aligned(self, slot: int, rank: int) -> Any:
        """Returns an input that broadcasts against the members' stacked arrays of that rank."""
        x, shape = self.inputs[slot], self.shape(slot)
        return x.reshape(self.size, *(1,) * (rank - len(shape)), *shape) if slot in self.mapped else x

    def broadcasts(self, slots: range) -> list[Any] | None:
        """Returns inputs that broadcast against the result, unless a new axis would change how one promotes."""
        if any(slot in self.mapped and not self.shape(slot) for slot in slots) and self.task.operator.function:
            return None
        return [self.aligned(slot, len(self.task.results[0].shape)) for slot in slots]


def folded(task: Task, arrays: Sequence[Any], mapped: Collection[int], size: int) -> tuple[Task, list[Any]] | None:
    """Returns the task for a whole batch and its operands, if there is one. The `mapped` arrays start with its axis."""
    if not isinstance(task, Forward) or (rule := _RULES.get(task.operator.name)) is None:
        return None
    batch = Batch(task, task.inputs_of(arrays), frozenset(task.owners[position] for position in mapped), size)
    if any(isinstance(batch.inputs[slot], Quantized) for slot in batch.mapped):
        return None
    if getattr(task.settings, "kernel", None) is not None or getattr(task.settings, "quantize", None) is not None:
        return None  # A chosen kernel may not take the new shapes, and a scale must not span members.
    if (call := rule(batch)) is None:
        return None
    whole = task.on(inputs := tuple(call[0]), call[1])
    found = [(math.prod(x.shape), x.dtype) for x in whole.results]
    if found != [(size * math.prod(x.shape), x.dtype) for x in task.results]:
        return None
    return whole, [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array)]


def _matmul(batch: Batch) -> Folded:
    a, b = len(batch.shape(0)), len(batch.shape(1))
    is_plain = batch.task.operator.name == "matmul"  # The weight of the others has no batch axes.
    if not batch.mapped & {0, 1} or (1 in batch.mapped and not (is_plain and min(a, b) > 1)) or (a == 1 and b > 2):
        return None
    if (extras := batch.broadcasts(range(2, len(batch.inputs)))) is None:
        return None
    rank = max(a, b) if a > 1 else 1
    return (batch.aligned(0, rank), batch.aligned(1, rank), *extras), batch.settings


def _elementwise(batch: Batch) -> Folded:
    if not batch.task.results[0].shape:  # Where no input has an axis, they all promote alike.
        return [batch.stacked(i) if i in batch.task.owners else x for i, x in enumerate(batch.inputs)], batch.settings
    inputs = batch.broadcasts(range(len(batch.inputs)))
    return None if inputs is None else (inputs, batch.settings)


def _reduction(batch: Batch) -> Folded:
    if not (rank := len(batch.shape(0))):
        return None
    axes = tuple(axis + 1 for axis in axes_named(batch.settings.axis, rank, "x"))
    return batch.inputs, batch.settings._replace(axis=axes)


def _topk(batch: Batch) -> Folded:
    return batch.inputs, batch.settings._replace(axis=batch.settings.axis % len(batch.shape(0)) + 1)


def _sample(batch: Batch) -> Folded:
    controls = (batch.aligned(slot, len(batch.shape(1))) for slot in range(2, len(batch.inputs)))
    return (batch.stacked(0), batch.stacked(1), *controls), batch.settings


def _norm(batch: Batch) -> Folded:
    terms = batch.task.operator.results  # `add_rms_norm` has two arrays of rows, and as many results.
    if max(batch.mapped) >= terms or not batch.shape(0):
        return None
    return (*map(batch.stacked, range(terms)), *batch.inputs[terms:]), batch.settings


def _cross_entropy(batch: Batch) -> Folded:
    if batch.settings.reduction != "none":
        return None
    axis = batch.settings.axis % len(batch.shape(0)) + 1
    return (batch.stacked(0), batch.stacked(1)), batch.settings._replace(axis=axis)


def _linear_cross_entropy(batch: Batch) -> Folded:
    if batch.settings.reduction != "none" or batch.mapped & {1, 2}:
        return None
    return (batch.stacked(0), *batch.inputs[1:3], batch.stacked(3)), batch.settings


def _attention(batch: Batch) -> Folded:
    """The user's functions see the index of the batch, and packed or paged sequences have no batch axis."""
    _, _, _, mask, sinks, cu_seqlens_q, _, _, block_table, *_ = batch.inputs
    is_plain = batch.task.operator.function is None and cu_seqlens_q is None and block_table is None
    if not is_plain or batch.mapped - {0, 1, 2, 3, 7}:  # The last two are the mask and `kv_lengths`.
        return None
    if 3 in batch.mapped or (len(batch.shape(3)) == 4 and batch.shape(3)[0] > 1):
        members, tail = batch.shape(0)[0], (1, 1, 1, *batch.shape(3))[-3:]
        mask = jnp.broadcast_to(batch.aligned(3, 4), (batch.size, members, *tail)).reshape(batch.size * members, *tail)
    return (*map(batch.merged, range(3)), mask, sinks, None, None, batch.merged(7), *batch.inputs[8:]), batch.settings


def _rope(batch: Batch) -> Folded:
    if batch.mapped & {1, 2}:
        return None
    (members, _, length, _), (_, cos, sin, positions) = batch.shape(0), batch.inputs
    if 3 in batch.mapped or len(batch.shape(3)) == 2:
        shape = batch.size, members, length
        positions = jnp.broadcast_to(batch.aligned(3, 2), shape).reshape(batch.size * members, length)
    return (batch.merged(0), cos, sin, positions), batch.settings


def _conv(batch: Batch) -> Folded:
    if batch.mapped != {0} or any(len(batch.shape(i)) >= len(batch.shape(1)) for i in range(2, len(batch.inputs))):
        return None
    has_images = len(batch.shape(0)) == len(batch.shape(1))
    return (batch.merged(0) if has_images else batch.inputs[0], *batch.inputs[1:]), batch.settings


_RULES: dict[str, Callable[[Batch], Folded]] = {
    **dict.fromkeys(("matmul", "linear", "quantized_product"), _matmul),
    **dict.fromkeys(("sum", "mean", "var", "amax", "amin", "argmax", "argmin", "softmax", "log_softmax"), _reduction),
    **dict.fromkeys(("rms_norm", "add_rms_norm", "layer_norm"), _norm),
    **dict.fromkeys(("attention", "attention_with_lse"), _attention),
    "elementwise": _elementwise,
    "cross_entropy": _cross_entropy,
    "linear_cross_entropy": _linear_cross_entropy,
    "rope": _rope,
    "topk": _topk,
    "sample": _sample,
    "conv": _conv,
}
