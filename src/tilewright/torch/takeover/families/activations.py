"""Activations and their backwards. A backward takes `g`, the gradient of the result, and `x` or the result `y`."""

import math
from typing import Any

import torch

from tilewright.lang import math as m
from tilewright.lang.values import where
from tilewright.torch.takeover.families.pointwise import NUMBERS, pointwise

_GELU = {"none": m.gelu, "tanh": m.gelu_tanh}
_GELU_SLOPE = {"none": m.gelu_slope, "tanh": m.gelu_tanh_slope}


def _is_a_gelu(*arguments: Any) -> bool:
    *tensors, form = arguments
    return form in _GELU and len({x.shape for x in tensors}) == 1


def _mish_weight(x: Any) -> Any:
    """tanh(softplus(x)), from one exponential. Beyond 20 it is 1 even in float64."""
    grown = m.exp(m.minimum(x, 20))
    return (excess := grown * (grown + 2)) / (excess + 2)


def _mish_backward(g: Any, x: Any) -> Any:
    weight = _mish_weight(x)
    return g * (weight + x * m.sigmoid(x) * (1 - weight * weight))


def _elu(x: Any, alpha: Any, scale: Any, input_scale: Any) -> Any:
    return where(x > 0, x * scale, m.expm1(x * input_scale) * (alpha * scale))


def _elu_backward(g: Any, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Any) -> Any:
    below = x + alpha * scale if is_result else alpha * scale * m.exp(x * input_scale)
    return g * where(x <= 0, input_scale * below, scale)


def _softplus(x: Any, beta: Any, threshold: Any) -> Any:
    return where(x * beta > threshold, x, m.log1p(m.exp(x * beta)) / beta)


def _softplus_backward(g: Any, x: Any, beta: Any, threshold: Any) -> Any:
    return where(x * beta > threshold, g, g * m.sigmoid(x * beta))


def _hardswish_backward(g: Any, x: Any) -> Any:
    return where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g))


ENTRIES = [
    pointwise("relu", m.relu, NUMBERS),
    pointwise("threshold", lambda x, threshold, value: where(x <= threshold, value, x), precise_on_host=True),
    pointwise(
        "threshold_backward",
        lambda g, x, threshold: where(x <= threshold, 0, g),
        precise_on_host=True,
        layout="reversed",
    ),
    pointwise("gelu", lambda x, form: _GELU[form](x), valid=_is_a_gelu),
    pointwise("gelu_backward", lambda g, x, form: g * _GELU_SLOPE[form](x), valid=_is_a_gelu),
    pointwise("silu", m.silu),
    pointwise("silu_backward", lambda g, x: g * m.silu_slope(x)),
    pointwise("mish", lambda x: x * _mish_weight(x)),
    pointwise("mish_backward", _mish_backward),
    pointwise("sigmoid_backward", lambda g, y: g * (1 - y) * y),
    pointwise("tanh_backward", lambda g, y: g * (1 - y * y)),
    pointwise("leaky_relu", lambda x, slope: where(x > 0, x, x * slope), precise=True),
    pointwise(
        "leaky_relu_backward",
        lambda g, x, slope, is_result: where(x > 0, g, g * slope),
        precise=True,
        layout="reversed",
        valid=lambda g, x, slope, is_result: not is_result or slope >= 0,
    ),
    pointwise("elu", _elu, precise=True),
    pointwise("elu_backward", _elu_backward, precise=True, valid=lambda *given: not given[4] or given[1] >= 0),
    pointwise("softplus", _softplus, precise=True),
    pointwise("softplus_backward", _softplus_backward, precise=True),
    pointwise("hardtanh", m.clamp, layout="like"),
    pointwise("hardtanh_backward", lambda g, x, low, high: where((x <= low) | (x >= high), 0, g), precise=True),
    pointwise("hardsigmoid", lambda x: m.clamp(x + 3, 0, 6) / 6),
    pointwise("hardsigmoid_backward", lambda g, x: where((x > -3) & (x < 3), g / 6, 0)),
    pointwise("hardswish", lambda x: x * m.clamp(x + 3, 0, 6) / 6),
    pointwise("hardswish_backward", _hardswish_backward),
    pointwise("hardshrink", lambda x, limit: where(abs(x) <= limit, 0, x)),
    pointwise("hardshrink_backward", lambda g, x, limit: where(abs(x) <= limit, 0, g)),
    pointwise(
        "softshrink",
        lambda x, limit: x - m.clamp(x, -limit, limit),
        precise_on_host=torch.__version__ < "2.14",  # Since then, the CPU rounds the limit as a GPU does.
        valid=lambda x, limit: 0 <= limit < math.inf,
    ),
    pointwise("softshrink_backward", lambda g, x, limit: where(abs(x) <= limit, 0, g)),
]
