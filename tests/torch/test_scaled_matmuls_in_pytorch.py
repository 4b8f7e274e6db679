"""Quantized matmuls under autograd, autocast and `torch.compile`, and the takeover of PyTorch's own."""

import contextlib

import pytest
import torch

import tilewright as tw
import tilewright.torch

from support.matmuls import Kind, assert_equal, exact
from support.quantizing import assert_quantizes
from support.scaled import COARSE, FINE, ONE, ROWS, operand, true


def test_autocast_lowers_a_plain_operand(device):
    x, w = Kind(device).integers(4, 16), operand(device, COARSE, 8, 16)
    with torch.autocast(device, torch.bfloat16):
        result = tw.linear(x, w)
    assert result.dtype is torch.bfloat16
    assert_equal(result, exact(x) @ true(w).T)


def test_a_compiled_function_has_no_graph_break(device):
    x, w = operand(device, FINE, 2, 5, 144), operand(device, COARSE, 24, 144)
    layers = torch.compile(
        lambda x, w: (tw.linear(x, w, activation="relu", quantize=FINE), tw.matmul(x, w.mT, out_dtype="float32")),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    made, plain = layers(x, w)
    assert_quantizes(made, (true(x) @ true(w).T).relu())
    assert_equal(plain, true(x) @ true(w).T)


def served(operator, device, *arguments, **keywords):
    """PyTorch's own result, which the takeover must give too, cold and warm."""
    function = getattr(torch, operator)
    theirs = function(*arguments, **keywords)
    with tilewright.torch.use(include=[operator], device=device, force=True) as report:
        for _ in range(2):
            torch.testing.assert_close(function(*arguments, **keywords), theirs, rtol=0, atol=0)
    assert report.served == {f"aten::{operator}": 2}, report.declined
    return theirs


def on_hopper(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.hopper)


@pytest.mark.parametrize(
    ("device", "of_x", "of_w", "has_bias"),
    [
        ("cpu", ONE, ONE, False),
        ("cpu", ONE, ONE, True),
        on_hopper(ONE, ONE, True),
        on_hopper(ROWS, ROWS, True),
        on_hopper(FINE, COARSE, False),
        on_hopper(FINE, FINE, False),
        on_hopper(COARSE, FINE, False),
    ],
    ids=str,
)
def test_scaled_mm(device, of_x, of_w, has_bias):
    """The sums are small enough to be exact in float16, wherever PyTorch rounds."""
    x, w = operand(device, of_x, 256, 512), operand(device, of_w, 384, 512)
    for q in (x, w):
        q.values.copy_(q.values.float().sign())
        q.scales.clamp_(min=1)
    scale_x, scale_w = (q.scales.T.contiguous().T if q.format == FINE else q.scales.clone() for q in (x, w))
    dtype = torch.float16 if of_x == ONE else torch.bfloat16
    bias = Kind(device, dtype).integers(384).clone() if has_bias else None
    arguments = x.values.clone(), w.values.clone().T, scale_x, scale_w.t(), bias
    result = served("_scaled_mm", device, *arguments, out_dtype=dtype)
    assert_equal(result, true(x) @ true(w).T + (0 if bias is None else exact(bias)))


@pytest.mark.hopper
def test_block_scales_are_served_by_default():
    x, w = operand("cuda", FINE, 256, 512), operand("cuda", COARSE, 384, 512)
    arguments = x.values.clone(), w.values.clone().T, x.scales.T.contiguous().T, w.scales.clone().T
    with tilewright.torch.use() as report:
        result = torch._scaled_mm(*arguments, out_dtype=torch.float32)
    assert report.served["aten::_scaled_mm"] == 1
    assert torch.equal(result, torch._scaled_mm(*arguments, out_dtype=torch.float32))


def test_int_mm(device):
    a, b = (Kind(device, torch.int8).integers(rows, 144).clone() for rows in (40, 72))
    assert_equal(served("_int_mm", device, a, b.T), exact(a) @ exact(b).T)


def test_a_float8_result_is_left_to_pytorch():
    x, w = operand("cpu", ONE, 16, 32), operand("cpu", ONE, 16, 32)
    with tilewright.torch.use(include=["_scaled_mm"], device="cpu", force=True) as report:
        assert torch._scaled_mm(x.values, w.values.T, x.scales, w.scales).dtype is torch.float8_e4m3fn
    assert not report.served and "such a dtype for the result is not supported" in report.declined["aten::_scaled_mm"]


def test_what_pytorch_refuses_is_not_served():
    x, a, out = operand("cpu", ONE, 16, 32).values, torch.ones(24, 32, dtype=torch.int8), torch.zeros(24, 24).int()
    one, deep = torch.ones(1), torch.ones(1, 1, 1)
    with tilewright.torch.use(include=["_scaled_mm", "_int_mm"], device="cpu", force=True) as report:
        assert (torch._int_mm(a, a.T, out=out) == 32).all()
        with pytest.raises(RuntimeError, match="contiguous"):
            torch._int_mm(a, a.T, out=out.T)
        refuses = torch.__version__ >= "2.13"  # 2.11 takes such scales, and we still leave them to it.
        with pytest.raises(RuntimeError, match="dimensions") if refuses else contextlib.suppress(RuntimeError):
            torch._scaled_mm(x, x.T, one, deep, out_dtype=torch.bfloat16)
    assert report.served == {"aten::_int_mm.out": 1}
