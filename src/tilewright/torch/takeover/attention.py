"""`scaled_dot_product_attention`, which is taken whole, above autograd.

PyTorch's kernel for it is a composite. That chooses a back end, makes a bool mask additive, may copy K and V for each
query head, and records the back end's own gradient. So ours takes the composite's place, for every device at once.
"""

import contextlib
import contextvars
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

import tilewright.ops.attention.attention  # noqa: F401  (registers the operator)
from tilewright.arrays.frameworks import hook
from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.base.options import options
from tilewright.kernels.attention.arguments import INPUTS
from tilewright.kernels.attention.checks import MAX_HEAD_SIZE
from tilewright.ops.attention.base import AttentionSettings
from tilewright.ops.operator import Backward
from tilewright.torch.bridge.autograd import Record
from tilewright.torch.takeover import policy
from tilewright.torch.takeover.entries import Decline, Entry, Form, Overload, require, schema_of
from tilewright.torch.takeover.originals import Original
from tilewright.torch.takeover.report import Tally
from tilewright.torch.takeover.routes import declining
from tilewright.torch.takeover.warm import HandBack, Kernel, unseen_by_dynamo

NAME = f"aten::{policy.ATTENTION}"
ALIAS = "CompositeImplicitAutograd"  # The kernel is registered under this key.

_OPERATOR = hook.operators["attention"]
_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_NO_OTHERS = (None,) * (len(INPUTS) - 4)


@functools.cache
def overload() -> Overload:
    """Returns the one overload. It has no route, so its entry's functions are never called."""
    return Overload(NAME, Form.FUNCTIONAL, (), schema_of(policy.ATTENTION), Entry(policy.ATTENTION, tuple, tuple))  # type: ignore[arg-type]


def kernel_for(original: Original, device: str, force: bool, tally: Tally, hand_back: HandBack) -> Kernel:
    """Returns the function to register. It passes on the calls of any other `device` without counting them."""
    server = _Server(original, force, tally)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with private.without_torch_function():
            reason = None
            if args[0].device.type == device:
                try:  # The context is empty, so that `simulate` does not apply.
                    return contextvars.Context().run(server.serve, *args, **kwargs)
                except Decline as decline:
                    reason = str(decline)
        return original.pass_on(*args, **kwargs) if reason is None else hand_back(reason, args, kwargs)

    return unseen_by_dynamo(kernel)


class _Server:
    """Serves the calls of one takeover, and remembers the kinds of call whose kernels have failed."""

    def __init__(self, original: Original, force: bool, tally: Tally) -> None:
        self.original, self.tally, self._force = original, tally, force
        self._failures: dict[tuple[Any, ...], str] = {}

    def serve(
        self,
        q: Any,
        k: Any,
        v: Any,
        mask: Any = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        """Takes ATen's arguments, and gives the result or declines."""
        require(not dropout, "dropout is not supported")
        _require_plain((q, k, v) if mask is None else (q, k, v, mask))
        require(q.dtype is k.dtype is v.dtype, "the tensors have different dtypes")
        require(min(q.dim(), k.dim(), v.dim()) >= 2 + enable_gqa, "a tensor has too few axes")
        require(max(q.shape[-1], v.shape[-1]) <= MAX_HEAD_SIZE, f"a head size is over {MAX_HEAD_SIZE}")
        if mask is not None:
            require(not is_causal, "a mask is given with is_causal")
            require(mask.dtype in (torch.bool, q.dtype), "the mask has another dtype than bool or the query's")
            require(2 <= mask.dim() <= max(q.dim(), k.dim()), "the mask has too few axes or too many")
            require(not (mask.requires_grad and torch.is_grad_enabled()), "the mask needs a gradient")
        cuda = torch.backends.cuda  # Programs turn cuDNN off only to avoid its stalls, so that is no choice of theirs.
        is_free = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled()
        require(is_free, "the program has chosen among PyTorch's back ends, as with sdpa_kernel")

        outer = None
        if not (q.dim() == k.dim() == v.dim() == 4 and q.shape[0] == k.shape[0] == v.shape[0] and q.shape[1] > 1):
            outer, (q, k, v, mask) = _with_four_axes(q, k, v, mask, enable_gqa)
        require(enable_gqa or k.shape[1] in (1, q.shape[1]), "the heads differ, and enable_gqa is off")
        if not self._force and (reason := policy.why_attention_is_slower(q, k, v)):
            raise Decline(reason)
        settings = AttentionSettings("top_left" if is_causal else False, None, scale, None, ("out",), None)
        out = self._attend(settings, q, k, v, mask)
        return out if outer is None else out.contiguous().view(*outer, *out.shape[2:])

    def _attend(self, settings: AttentionSettings, *tensors: Any) -> Any:
        q, k, v, mask = tensors
        kind = q.device, q.dtype, q.shape[3], v.shape[3], mask is not None and mask.dtype, options.on_compile
        if kind in self._failures:
            raise Decline(self._failures[kind])
        training = torch.is_grad_enabled() and private.any_requires_grad(q, k, v)
        try:
            with torch.no_grad():
                outputs = _OPERATOR.forward(tensors + _NO_OTHERS, settings, training)
        except torch.OutOfMemoryError:
            raise Decline("there is not enough free memory") from None
        except Exception as error:  # Whatever stops us, PyTorch can still run the call.
            if type(decline := declining(error)) is not Decline:
                self._failures[kind] = str(decline)
            raise decline from None
        self.tally.served += 1
        # This is outside the handlers, since a checkpoint ends its second run by raising from the saving of a tensor.
        return TilewrightAttention.apply((self, settings, outputs), *tensors)[0] if training else outputs[0]


class TilewrightAttention(torch.autograd.Function):  # type: ignore[misc]
    """Attention with our gradient. Where that cannot be given, PyTorch repeats the call and gives its own."""

    @staticmethod
    def forward(ctx: Any, served: tuple[_Server, AttentionSettings, Any], *tensors: Any) -> Any:
        """Records a call that has already been served."""
        ctx.server, settings, outputs = served
        Record(_OPERATOR, inputs := tensors + _NO_OTHERS, settings).remember(ctx, inputs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Any, _: Any) -> tuple[Any, ...]:
        saved: list[Any] = []  # A checkpoint lets the saved tensors be read only once.

        def vjp(_: Any, backward: Backward[AttentionSettings]) -> Any:
            saved.extend(backward.saved)
            return contextvars.Context().run(_OPERATOR.vjp, backward)

        if gradient is None:
            return (None,) * 5
        if torch.is_grad_enabled():
            reason = "create_graph is on"
        else:
            try:
                return None, *ctx.record.propagate(ctx, (gradient,), vjp)[:4]
            except Exception as error:
                if not saved:
                    raise
                reason = str(declining(error))
        ctx.server.tally.declined[f"in the backward pass, {reason}"] += 1
        return None, *_pytorchs_gradients(ctx, (saved or ctx.saved_tensors)[2:6], gradient), None


def _pytorchs_gradients(ctx: Any, tensors: Sequence[Any], gradient: Any) -> list[Any]:
    """Returns the gradients of Q, K and V, which can be differentiated as far as PyTorch's own can."""
    needs, create_graph, settings = ctx.needs_input_grad[1:4], torch.is_grad_enabled(), ctx.record.settings
    with torch.enable_grad(), private.without_autocast():
        q, k, v = inputs = [x.view_as(x) for x in tensors[:3]]  # The three may be one tensor.
        keywords = {"scale": settings.scale, "enable_gqa": q.shape[1] != k.shape[1]}
        out = ctx.server.original.pass_on(q, k, v, tensors[3], 0.0, bool(settings.causal), **keywords)
    wanted = [x for x, is_needed in zip(inputs, needs, strict=True) if is_needed]
    found = iter(torch.autograd.grad(out, wanted, gradient, create_graph=create_graph))
    return [next(found) if is_needed else None for is_needed in needs]


def _require_plain(tensors: Sequence[Any]) -> None:
    """Declines what the dispatcher would have dealt with below autograd."""
    require(not private.dispatch_modes(), "a dispatch mode is on, as while torch.compile traces")
    require(not private.in_functorch(), "the call is inside torch.func")
    for x in tensors:
        require(type(x) in _PLAIN, "a tensor is of a subclass")
        require(x.layout is torch.strided and not x.is_nested, "a tensor is nested or sparse")
        require(not x.is_neg() and not private.is_zero_tensor(x), "a tensor's values are not in its memory")
        require(x.device == tensors[0].device, "the tensors are on different devices")
        require(x.numel(), "a tensor is empty")
        if private.forward_ad_level() >= 0:
            require(forward_ad.unpack_dual(x).tangent is None, "a tensor needs a gradient in forward mode")


def _with_four_axes(q: Any, k: Any, v: Any, mask: Any, enable_gqa: bool) -> tuple[tuple[int, ...], list[Any]]:
    """Broadcasts the outer axes, and joins all but the heads' into one. Returns the result's outer sizes, and views."""
    rank = max(q.dim(), k.dim(), v.dim())
    q, k, v, mask = (x if x is None else x[(None,) * (max(rank, 4) - x.dim())] for x in (q, k, v, mask))
    with contextlib.suppress(RuntimeError):
        of_scores = torch.broadcast_tensors(q[..., 0, 0, 0], k[..., 0, 0, 0])[0]
        if mask is not None:  # PyTorch adds the mask to the scores in place, so V's batch cannot make room for it.
            mask = mask.expand(*of_scores.shape, -1, -1, -1)
        batch = torch.broadcast_tensors(of_scores, v[..., 0, 0, 0])[0].shape
        heads = q.shape[-3] if enable_gqa or q.shape[-3] > 1 else k.shape[-3]
        tensors = q.expand(*q.shape[:-3], heads, -1, -1), k, v, mask
        views = [x if x is None else x.expand(*batch, -1, -1, -1).view(-1, *x.shape[-3:]) for x in tensors]
        return (*batch, heads)[len(batch) + 3 - rank :], views
    raise Decline("the batch axes do not broadcast, or cannot be joined without a copy")
