"""`conv` as PyTorch sees it: cast by autocast, and a node of graphs. It has no gradient."""

from typing import Any

import torch

from tilewright.kernels.conv.arguments import names_of
from tilewright.kernels.conv.window import result_order, settings_of, window_of
from tilewright.ops.conv import convolve
from tilewright.torch.gradients.autocast import is_casting, lowered, without_autocast
from tilewright.torch.gradients.calls import is_traced, needs_gradient
from tilewright.torch.gradients.operators import define
from tilewright.torch.gradients.products import output_dtypes
from tilewright.torch.gradients.rule import Tensor, torch_dtype

_PARAMETERS = (
    *("Tensor x", "Tensor weight", "Tensor? bias"),
    *("int[] stride", "int[] padding", "str? named_padding", "int[] dilation", "int groups"),
    *("str? activation", "ScalarType? out_dtype", "str? kernel"),
)


def convolution(
    inputs: tuple[Any, ...],
    moves: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    activation: Any,
    epilogue: Any,
    epilogue_args: Any,
    kernel: Any,
) -> Any:
    """Takes the arguments of `convolve`, and gives `NotImplemented` for a call that it leaves alone."""
    if not isinstance(epilogue_args, (tuple, list)):
        return NotImplemented
    names = names_of(len(inputs) == 3, len(epilogue_args), 1)[:-1]
    needs_gradient(names, (*inputs, *epilogue_args), "conv")
    if not is_traced():
        if out is not None or not is_casting():
            return NotImplemented
        inputs = tuple(map(lowered, inputs))
        with without_autocast():
            return convolve(inputs, moves, out, out_dtype, activation, epilogue, epilogue_args, kernel)

    is_plain = out is None and epilogue is None and not epilogue_args and not isinstance(out_dtype, (tuple, list))
    is_named = all(x is None or isinstance(x, str) for x in (activation, kernel))
    if not (is_plain and is_named and all(isinstance(x, torch.Tensor) for x in inputs)):
        return NotImplemented
    (x, weight, bias), (stride, padding, dilation, groups) = (*map(lowered, inputs), None)[:3], moves
    padding, named = (0, padding) if isinstance(padding, str) else (padding, None)
    stride, padding, dilation = ([*x] if isinstance(x, (tuple, list)) else [x] for x in (stride, padding, dilation))
    rest = activation, torch_dtype(out_dtype, "out_dtype"), kernel
    return _OPERATOR(x, weight, bias, stride, padding, named, dilation, groups, *rest)[0]


def _forward(x: Tensor, weight: Tensor, bias: Tensor, *others: Any) -> list[Tensor]:
    stride, padding, named, dilation, groups, activation, out_dtype, kernel = others
    moves = tuple(stride), named or tuple(padding), tuple(dilation), groups
    inputs = (x, weight) if bias is None else (x, weight, bias)
    return [convolve(inputs, moves, None, out_dtype, activation, None, (), kernel)]


def _fake(x: Tensor, weight: Tensor, bias: Tensor, *others: Any) -> list[Tensor]:
    stride, padding, named, dilation, groups, activation, out_dtype, _ = others
    window = window_of(settings_of(stride, named or padding, dilation, groups), x.shape, weight.shape)
    shape = *x.shape[: x.dim() - weight.dim() + 1], weight.shape[0] // (1 + (activation == "swiglu")), *window.outputs
    (dtype,) = output_dtypes(x, bias, None, activation, out_dtype, False)
    order = result_order(x.shape, x.stride(), weight.shape, weight.stride())
    return [torch.empty_permuted(shape, order, dtype=dtype, device=x.device)]


_OPERATOR = define("conv", _PARAMETERS, _forward, _fake)
