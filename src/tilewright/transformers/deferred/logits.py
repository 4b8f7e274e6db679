"""A head's logits that are not computed yet, and whose cross entropy never computes them whole.

They stay deferred through what lies between a model's head and its loss: casts, views of the rows, scales and a soft
cap. Autograd records those as usual, so code that reads the logits later gets their gradient too.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.base.errors import GradientError
from tilewright.ops.head.loss import linear_cross_entropy
from tilewright.ops.matmul.dense import matmul
from tilewright.runtime.dynamo import untraceable
from tilewright.torch.blocks.tape import Tensor
from tilewright.torch.bridge.autograd import DIFFERENTIABLE, in_memory
from tilewright.transformers.deferred.base import Deferred
from tilewright.transformers.deferred.kept_operands import REMEDY, KeptOperands

Step = Callable[[Tensor], Tensor]
Operands = Callable[[], Any]  # It gives the head's input, weight and bias, or None once the model's call is over.

aten = torch.ops.aten

_RESHAPES = {aten.view.default, aten.alias.default, aten.detach.default, aten.unsqueeze.default, aten.squeeze.dim}
_RESHAPES.add(getattr(aten, "_unsafe_view").default)  # noqa: B009  (it is an operator, and no private attribute)
_SELECTIONS = {aten.slice.Tensor, aten.select.int}
_COPIES = {aten.clone.default, getattr(aten, "_to_copy").default}  # noqa: B009
_POWERS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}
_COMPOSITES = {aten.to, aten.reshape, aten.contiguous, aten.flatten, aten.narrow}  # Inference mode leaves these whole.
_WATCHING = {torch.Tensor.retain_grad, torch.Tensor.register_hook, torch.autograd.grad}
_SHARDING = "torch.distributed.", "deepspeed."  # Their hooks ask only when the backward pass begins.
_LARGEST_FACTOR = 2.0**10  # A scale is applied to the head's input, which must stay within float16's range.


def deferred_linear(kept: KeptOperands, operands: Operands) -> Tensor:
    """Returns `linear(*operands())`, deferred. A loss is fused with it only while `operands()` is not None."""
    x, weight, bias = operands()
    return TilewrightLogits.apply(_Head(operands, x.device), kept, x, weight, bias)


@dataclasses.dataclass(eq=False)
class _Head:
    """What has become of the logits of one call."""

    operands: Operands
    device: Any
    is_computed: bool = False
    is_watched: bool = False
    is_fused: bool = False


@dataclasses.dataclass(eq=False)
class _Recipe:
    """How some logits follow from the head's. It holds no deferred tensor, since autograd's nodes may hold those.

    Attributes:
        kept, steps: They are these steps of the kept operands' logits.
        layout: A meta tensor of their shape, strides and dtype.
        base: If they are a view, the last step is taken from this one's value.
        rows: These take the head's input to the rows that give these logits.
        scale, cap: They are `scale * z`, or else `cap * tanh(scale * z)`.
        is_tracked: Whether each step so far has its usual gradient. One inside an autograd function may not.
    """

    head: _Head
    kept: Any
    layout: Tensor
    steps: tuple[Step, ...] = ()
    base: "_Recipe | None" = None
    rows: tuple[Step, ...] = ()
    scale: float = 1.0
    cap: float | None = None
    is_tracked: bool = True

    @functools.cached_property
    def value(self) -> Tensor:
        """All but a view start afresh, since what they were derived from may have been written to since."""
        self.head.is_computed = True
        value, steps = (self.kept.logits(), self.steps) if self.base is None else (self.base.value, self.steps[-1:])
        for step in steps:
            value = step(value)
        self.kept = self.base = None
        return value

    def after(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "_Recipe | None":
        """Returns the recipe for an operator's result, or None unless a fused loss could follow it."""

        def step(x: Tensor) -> Tensor:
            return func(x, *args, **kwargs)

        if func in _SELECTIONS and self.head.operands() is None:  # A few rows must not keep the operands alive.
            return None
        if func in _RESHAPES or func in _SELECTIONS:
            changes = self._viewed(func, step, args)
        else:
            changes = self._mapped(func, args, kwargs)
        if changes is None:
            return None
        is_tracked = self.is_tracked and torch.is_grad_enabled() and func is not aten.detach.default
        return dataclasses.replace(self, steps=(*self.steps, step), is_tracked=is_tracked, **changes)

    def _viewed(self, func: Any, step: Step, args: Sequence[Any]) -> dict[str, Any] | None:
        layout, rank = step(self.layout), self.layout.dim()
        is_of_rows = func in _SELECTIONS and (args[0] if args else 0) % rank < rank - 1
        if layout.shape[-1:] != self.layout.shape[-1:] or not (is_of_rows or layout.numel() == self.layout.numel()):
            return None
        rows = step if is_of_rows else lambda x: x.reshape(*layout.shape[:-1], x.shape[-1])
        return {"layout": layout, "base": self, "rows": (*self.rows, rows)}

    def _mapped(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        dtype, scale, cap = kwargs.get("dtype") or self.layout.dtype, self.scale, self.cap
        if func in _POWERS and type(args[0]) in (int, float) and args[0]:
            factor = args[0] ** _POWERS[func]
            scale, cap = (scale * factor, None) if cap is None else (scale, cap * factor)
        elif func is aten.tanh.default and cap is None:
            cap = 1.0
        elif func not in _COPIES or dtype not in DIFFERENTIABLE or not self._stays(**kwargs):
            return None
        layout = torch.empty(self.layout.shape, dtype=dtype, device="meta")
        return {"layout": layout, "base": None, "scale": scale, "cap": cap}

    def _stays(self, device: Any = None, memory_format: Any = None, pin_memory: Any = None, **_: Any) -> bool:
        is_row_major = memory_format in (None, torch.preserve_format, torch.contiguous_format)
        return is_row_major and not pin_memory and device in (None, self.head.device)


class DeferredLogits(Deferred):
    """What a head returns while its model computes a loss."""

    recipe: _Recipe

    @classmethod
    def following(cls, recipe: _Recipe) -> "DeferredLogits":
        layout, device = recipe.layout, recipe.head.device
        logits = cls(layout.shape, layout.dtype, device, layout.stride(), layout.storage_offset())
        logits.recipe = recipe
        return logits

    def compute(self) -> Tensor:
        return self.recipe.value

    @classmethod
    @untraceable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.cross_entropy and isinstance(args[0], cls):
            with private.without_subclass_functions():
                if (loss := _fused_loss(*args, **(kwargs or {}))) is not None:
                    return loss
        elif func in _WATCHING:
            _watch(func, args)
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    @untraceable
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if args and isinstance(logits := args[0], cls) and not logits.recipe.head.is_computed:
            if func.overloadpacket in _COMPOSITES:
                return func.decompose(*args, **(kwargs or {}))
            if (recipe := logits.recipe.after(func, args[1:], kwargs or {})) is not None:
                # A view is an inference tensor only if its base is one.
                with torch.inference_mode(logits.is_inference() if recipe.base else torch.is_inference_mode_enabled()):
                    return cls.following(recipe)
        return super().__torch_dispatch__(func, types, args, kwargs)


class TilewrightLogits(torch.autograd.Function):  # type: ignore[misc]
    """The history of deferred logits. The gradient of a fused loss does not pass through it."""

    @staticmethod
    def forward(ctx: Any, head: _Head, kept: KeptOperands, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        layout = torch.empty((*x.shape[:-1], len(weight)), dtype=x.dtype, device="meta")
        return DeferredLogits.following(_Recipe(head, kept, layout))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 5
        (x, weight), (_, _, needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = in_memory(gradient).reshape(-1, len(weight))
        with private.without_autocast():
            dx = matmul(rows, weight).view(x.shape) if needs_x else None
            dw = matmul(rows.mT, x.reshape(len(rows), -1)) if needs_weight else None
        return None, None, dx, dw, rows.sum(0) if needs_bias else None


def _watch(func: Any, args: Sequence[Any]) -> None:
    """Notes that someone wants the gradient of the logits, and refuses if a loss has already bypassed them."""
    is_sharding = False
    if func is torch.Tensor.register_hook:
        is_sharding = str(getattr(getattr(args[1], "func", args[1]), "__module__", "")).startswith(_SHARDING)
    for x in args[1] if func is torch.autograd.grad else args[:1]:
        if isinstance(x, DeferredLogits):
            x.recipe.head.is_watched = True
            if x.recipe.head.is_fused and not is_sharding:
                raise GradientError(f"the loss was computed without the logits, so they lack its gradient; {REMEDY}")


def _fused_loss(
    logits: DeferredLogits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Takes the arguments of `F.cross_entropy`. Returns None where that needs the logits, or would refuse the call."""
    recipe, head = logits.recipe, logits.recipe.head
    cap, scale = recipe.cap and abs(recipe.cap), recipe.scale * (1 if recipe.cap is None else recipe.cap)
    is_plain = weight is None and size_average is None and reduce is None and reduction in ("mean", "sum", "none")
    if not (
        is_plain
        and (operands := head.operands()) is not None
        and 0 <= label_smoothing <= 1
        and logits.dim() == 2
        and (target.dtype, target.shape, target.device) == (torch.int64, logits.shape[:1], logits.device)
        and all(1 / _LARGEST_FACTOR <= abs(x) <= _LARGEST_FACTOR for x in (scale, 1 if cap is None else cap))
        and (logits.dtype is not torch.float64 or operands[0].dtype is torch.float64)
        and (recipe.is_tracked or not logits.requires_grad)
        and not (head.is_computed or head.is_watched)
    ):
        return None
    is_widened = torch.is_autocast_enabled(logits.device.type) and logits.dtype is not torch.float64
    with torch.set_grad_enabled(logits.requires_grad and torch.is_grad_enabled()), private.without_autocast():
        x, matrix, bias = operands
        for step in recipe.rows:
            x = step(x)
        if not math.isclose(scale, 1):
            x, bias = x * scale, None if bias is None else bias * scale
        settings: Any = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": label_smoothing}
        loss = linear_cross_entropy(x, matrix, target, bias=bias, softcap=cap, **settings)
        if loss.requires_grad:
            head.is_fused = True
            loss.grad_fn.register_prehook(functools.partial(_secure, weakref.ref(recipe.kept)))
        return loss.to(torch.float32 if is_widened else logits.dtype)


def _secure(reference: "weakref.ref[KeptOperands]", _: Any) -> None:
    """If the logits are still held when a backward pass begins, they may be read after an optimizer's step."""
    if (kept := reference()) is not None:
        kept.secure(is_training=True)
