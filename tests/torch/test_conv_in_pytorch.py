"""Convolutions under autograd, autocast, `torch.compile` and the takeover."""

import pytest
import torch

import tilewright as tw
import tilewright.torch
from tilewright.base.errors import GradientError

from support.convolutions import convolved, last
from support.matmuls import Kind, assert_equal, options, refused


def operands(device, dtype=torch.float32):
    kind = Kind(device, dtype)
    return last(kind.integers, 2, 8, 5, 6).clone(), kind.integers(8, 8, 3, 3).clone(), kind.integers(8).clone()


@pytest.mark.parametrize("position", range(3))
def test_a_gradient_is_refused(position, device):
    arrays = operands(device)
    expected = tw.conv(*arrays)
    arrays[position].requires_grad_()
    with refused(RuntimeError, f"{('x', 'weight', 'bias')[position]} needs a gradient, and conv has none") as caught:
        tw.conv(*arrays)
    assert caught.type is GradientError
    with torch.no_grad():
        assert torch.equal(tw.conv(*arrays), expected)


def test_writing_a_saved_tensor_is_noticed(device):
    x, weight, bias = operands(device)
    saved = tw.conv(x, weight, bias)
    loss = (saved * torch.ones_like(saved, requires_grad=True)).sum()
    tw.conv(x, weight, bias, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast_lowers_the_operands(device):
    arrays = operands(device)
    tw.conv(*arrays)
    with torch.autocast(device, torch.bfloat16):
        result = tw.conv(*arrays)
    assert result.dtype is torch.bfloat16
    assert_equal(result, convolved(*arrays))


def test_a_quantized_result_follows_autocast_unless_it_is_given(device):
    x, weight = torch.full((1, 4, 3, 3), 1 + 2**-10, device=device), torch.ones(2, 4, 1, 1, device=device)
    fmt = tw.QuantFormat("int8")
    given = tw.conv(-x, weight, quantize=fmt)
    with torch.autocast(device, torch.bfloat16):
        made = tw.conv(x, weight, quantize=fmt)
        tw.conv(x, weight, quantize=fmt, out=given)
    assert (made.dtype.name, given.dtype.name) == ("bfloat16", "float32")
    for q, expected in ((made, 4), (given, 4 + 2**-8)):
        assert q.dequantize(out_dtype="float32").unique().item() == pytest.approx(expected, rel=1e-6)


def test_a_quantized_array_is_refused_by_name():
    x, q = torch.ones(1, 2, 3, 3), tw.quantize(torch.ones(1, 2, 1, 1), tw.QuantFormat("int8"))
    with refused(TypeError, "^weight is a Quantized, and must be a plain array"):
        tw.conv(x, q)
    with refused(TypeError, "^out is a Quantized.*quantize= asks"):
        tw.conv(x, x, out=q)


def test_it_compiles_without_a_break(device):
    def layer(x, weight, bias):
        return tw.conv(x, weight, bias, padding="same", dilation=(1, 2), activation="relu")

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x, weight, bias = operands(device)
    for part in (x, x[:, :, 1:].clone(memory_format=torch.channels_last)):
        result, expected = compiled(part, weight, bias), layer(part, weight, bias)
        assert torch.equal(result, expected) and result.stride() == expected.stride()


def test_the_takeover_serves_the_forward_pass_and_leaves_the_backward_one(device):
    def step(arrays):
        leaves = [x.detach().requires_grad_() for x in arrays]
        result = torch.nn.functional.conv2d(*leaves, padding=1)
        return result, *torch.autograd.grad(result.sum(), leaves)

    arrays = operands(device, torch.float64 if device == "cpu" else torch.bfloat16)
    theirs = step(arrays)
    with tilewright.torch.use(include="convolution", device=device, force=True, check=True):
        step(arrays)
    with tilewright.torch.use(include="convolution", device=device, force=True) as report:
        ours = [step(arrays), step(arrays)][1]
    assert report.served == {"aten::convolution": 2}
    for x, y in zip(ours, theirs, strict=True):
        torch.testing.assert_close(x, y, check_stride=True, rtol=2**-7, atol=0.5)
    assert_equal(ours[0], convolved(*arrays, padding=1))


def test_the_takeover_hands_back_what_is_transposed_or_wrong(device):
    x, weight, bias = operands(device)
    expected = torch.nn.functional.conv_transpose2d(x, weight, bias)
    with tilewright.torch.use(include="convolution", device=device, force=True) as report:
        torch.testing.assert_close(torch.nn.functional.conv_transpose2d(x, weight, bias), expected)
        with pytest.raises(RuntimeError, match="to have 4 channels, but got 8"):
            torch.nn.functional.conv2d(x, weight[:, :4], bias)
    assert not report.served and sum(report.declined["aten::convolution"].values()) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("theirs", "ours"), [(False, False), (False, True), (True, False)])
def test_float32_is_served_only_at_cudnns_precision(theirs, ours):
    arrays, before = operands("cuda"), torch._C._get_cudnn_allow_tf32()
    torch._C._set_cudnn_allow_tf32(theirs)
    try:
        with options(allow_tf32=ours), tilewright.torch.use(include="convolution", force=True) as report:
            torch.nn.functional.conv2d(*arrays)
    finally:
        torch._C._set_cudnn_allow_tf32(before)
    assert bool(report.served) == (theirs == ours)
