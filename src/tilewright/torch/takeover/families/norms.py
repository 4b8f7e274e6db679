"""Softmax, LayerNorm and RMSNorm, and their backwards."""

from functools import partial
from typing import Any

import torch

from tilewright.arrays.view import View
from tilewright.catalog.arguments.axes import axes_named
from tilewright.ops.rows.steps import Step, plan_norm_backward, plan_rows
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan
from tilewright.runtime.specs import Scalar
from tilewright.torch.takeover.entries import Entry, Job, Layout, Read, require, row_major
from tilewright.torch.takeover.families.rows import require_floats
from tilewright.torch.takeover.rules import Ints


def read_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Read:
    return (dim, half_to_float), (x,)


def prepare_softmax(function: str, settings: tuple[int, bool], x: torch.Tensor) -> Job:
    dim, widens = settings
    require_floats(x)
    require(not widens or (x.is_cuda and x.dtype is torch.float16), "half_to_float is not supported")
    axes_named(dim, x.dim(), "the tensor")
    result = row_major(x.shape, torch.float32 if widens else x.dtype)
    return Job([result], lambda call, x, out: plan_rows(call, Step(function, dim, (x,), (out,))))


def read_softmax_backward(grad: torch.Tensor, y: torch.Tensor, dim: int, input_dtype: Any) -> Read:
    return (dim, input_dtype), (grad, y)


def prepare_softmax_backward(function: str, settings: tuple[int, Any], grad: torch.Tensor, y: torch.Tensor) -> Job:
    """`y` is the result of the forward pass."""
    dim, dtype = settings
    require_floats(y, grad)
    narrows = y.is_cuda and (y.dtype, dtype) == (torch.float32, torch.float16)
    require(narrows or dtype is y.dtype, "the tensors differ in dtype")
    require(grad.shape == y.shape, "the shapes do not match")
    axes_named(dim, y.dim(), "the tensor")
    result = row_major(y.shape, dtype)
    return Job([result], lambda call, grad, y, out: plan_rows(call, Step(function, dim, (y, grad), (out,))))


def _normalized_axes(shape: Ints, x: torch.Tensor, *parameters: Any) -> Ints:
    require_floats(x, *parameters)
    fits = shape and x.shape[-len(shape) :] == shape and all(y is None or y.shape == shape for y in parameters)
    require(fits, "the shapes do not match")
    return tuple(range(x.dim() - len(shape), x.dim()))


def _wide(x: torch.Tensor) -> Any:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def _statistic(x: torch.Tensor, axes: Ints, dtype: torch.dtype) -> Layout:
    return row_major((*x.shape[: axes[0]], *[1] * len(axes)), dtype)


def _layer_statistic(x: torch.Tensor, axes: Ints) -> Layout:
    return _statistic(x, axes, _wide(x) if x.is_cuda else x.dtype)


def read_layer_norm(x: torch.Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Read:
    return tuple(shape), (x, weight, bias, eps)


def prepare_layer_norm(shape: Ints, x: torch.Tensor, weight: Any, bias: Any, eps: float) -> Job:
    axes = _normalized_axes(shape, x, weight, bias)
    results = row_major(x.shape, x.dtype), _layer_statistic(x, axes), _layer_statistic(x, axes)
    return Job(results, lambda call, *items: plan_rows(call, Step("layer_norm", axes, items[:4], items[4:], True)))


def read_rms_norm(x: torch.Tensor, shape: list[int], weight: Any, eps: float | None) -> Read:
    return tuple(shape), (x, weight, eps)


def prepare_rms_norm(shape: Ints, x: torch.Tensor, weight: Any, eps: float | None) -> Job:
    axes, default = _normalized_axes(shape, x, weight), Scalar(torch.finfo(_wide(x)).eps, -1)

    def plan(call: Call, x: View, weight: View | None, eps: Scalar | None, *outputs: View) -> Plan:
        return plan_rows(call, Step("rms_norm", axes, (x, weight, eps or default), outputs, True))

    return Job([row_major(x.shape, x.dtype), _statistic(x, axes, _wide(x))], plan)


def read_layer_norm_backward(
    grad: Any, x: Any, shape: list[int], mean: Any, rstd: Any, weight: Any, bias: Any, wanted: list[bool]
) -> Read:
    return (tuple(shape), *wanted), (grad, x, mean, rstd, weight, bias)


def read_rms_norm_backward(grad: Any, x: Any, shape: list[int], rstd: Any, weight: Any, wanted: list[bool]) -> Read:
    return (tuple(shape), *wanted), (grad, x, None, rstd, weight, None)


def prepare_norm_backward(settings: Any, grad: Any, x: Any, mean: Any, rstd: Any, weight: Any, bias: Any) -> Job:
    """Without a mean it is RMSNorm's, which has no gradient for a bias."""
    shape, *wanted = settings
    axes = _normalized_axes(shape, x, weight, bias)
    require_floats(x, grad)
    statistic = _statistic(x, axes, _wide(x)) if mean is None else _layer_statistic(x, axes)
    fits = all(y is None or (y.shape, y.dtype) == (statistic.shape, statistic.dtype) for y in (mean, rstd))
    require(fits and grad.shape == x.shape, "the shapes or dtypes do not match")
    pairs = list(zip((x, weight, bias), wanted, strict=False))
    require(any(wanted) and all(y is not None for y, wants in pairs if wants), "the gradients asked for do not match")

    def plan(call: Call, grad: View, x: View, mean: Any, rstd: View, weight: Any, bias: Any, *outputs: Any) -> Plan:
        out, of_weight, of_bias = (*outputs, None)[:3]
        inputs = x, grad, mean, rstd, weight, None, None, None
        return plan_norm_backward(call, axes[0], inputs, (out, None, None, of_weight, of_bias))

    return Job([row_major(y.shape, y.dtype) if wants else None for y, wants in pairs], plan)


ENTRIES = [
    Entry("_softmax", read_softmax, partial(prepare_softmax, "softmax")),
    Entry("_log_softmax", read_softmax, partial(prepare_softmax, "log_softmax")),
    Entry("_softmax_backward_data", read_softmax_backward, partial(prepare_softmax_backward, "softmax_backward")),
    Entry(
        "_log_softmax_backward_data", read_softmax_backward, partial(prepare_softmax_backward, "log_softmax_backward")
    ),
    Entry("native_layer_norm", read_layer_norm, prepare_layer_norm),
    Entry("native_layer_norm_backward", read_layer_norm_backward, prepare_norm_backward),
    Entry("_fused_rms_norm", read_rms_norm, prepare_rms_norm),
    Entry("_fused_rms_norm_backward", read_rms_norm_backward, prepare_norm_backward),
]
