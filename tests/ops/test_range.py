"""Values at the ends of a dtype's range are kept, or the call is refused."""

import math

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.torch import quantize_

from support.matmuls import refused
from support.quantizing import LIMITS, dequantized

INF = math.inf


def e5m2(values, device):
    return torch.tensor(values, device=device).to(torch.float8_e5m2)


def test_the_extremes_of_e5m2_may_be_infinite(everywhere):
    x = e5m2([[INF, 1], [-INF, -INF], [57344, 1]], everywhere)
    assert tw.amax(x, 1).float().tolist() == [INF, -INF, 57344]
    assert tw.amin(x, 1).float().tolist() == [1, -INF, 1]


def test_e5m2_keeps_infinities_and_saturates_finite_values(device):
    x = e5m2([0.0] * 4, device)
    source = torch.tensor([INF, -INF, 1e9, -1e9], device=device)
    assert tw.copy_(x, source).float().tolist() == [INF, -INF, 57344, -57344]
    flipped = tw.elementwise(lambda x: tw.math.where(x > 0, -x, abs(x) * 2))(x)
    assert flipped.float().tolist() == [-INF, INF, -57344, 57344]
    assert tw.fill_(x, -INF).float().tolist() == [-INF] * 4


def saturated(x, fmt, scale_dtype):
    """Runs the catalog's kernel, which does not check the range as `tw.quantize` does on the host."""
    q = tw.quantize(torch.zeros_like(x), fmt, scale_dtype=scale_dtype)
    arguments = tw.QuantizeArguments(x, q)
    tw.find_kernels(arguments)[0].run(arguments)
    return dequantized(q)


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("int4", None),
        ("int8", (1, -1)),
        *(pytest.param(name, (1, 32), marks=pytest.mark.exhaustive) for name in LIMITS),
    ],
)
def test_values_saturate_under_the_largest_float16_scale(everywhere, name, block):
    x = torch.tensor([[3e38, -1e10, 65504, 0] * 8], device=everywhere)
    end = LIMITS[name] * 65504
    assert saturated(x, tw.QuantFormat(name, block), "float16").tolist() == [[end, -end, 65504, 0] * 8]


def test_both_sides_of_a_zero_point_saturate(everywhere):
    x = torch.tensor([[2e9, -1e9, 65504, 0], [-1e9, 0, 0, 0]], device=everywhere)
    steps = saturated(x, tw.QuantFormat("int4", (1, -1), zero_points=True), "float16") / 65504
    assert steps.tolist() == [[10, -5, 1, 0], [-15, 0, 0, 0]]


def test_a_float64_beyond_float32_saturates_in_the_kernel_and_is_refused_on_the_host(device):
    x, fmt = torch.tensor([[-1e300, 0], [INF, 0]], dtype=torch.float64), tw.QuantFormat("int8", (1, -1))
    result = saturated(x.to(device), fmt, None)
    assert result[0].tolist() == pytest.approx([torch.finfo(torch.float32).min, 0]) and result[1].isnan().all()
    with refused(ValueError, "beyond the range of float32"):
        tw.quantize(x, fmt)


def test_a_block_too_large_for_a_float16_scale_is_refused_on_the_host():
    fmt, x = tw.QuantFormat("int4", (1, -1)), np.array([[5e5, 1e5, 1, 0], [math.nan] * 4], np.float32)
    q = tw.quantize(fitting := np.full_like(x, 7 * 65504), fmt, scale_dtype="float16")
    assert (q.dequantize() == fitting).all()
    for call in (
        lambda: tw.quantize(x, fmt, scale_dtype="float16"),
        lambda: tw.quantize(x, fmt, out=q),
        lambda: tw.rms_norm(fitting, x[0], quantize=fmt, out=q),
        lambda: tw.matmul(fitting, np.ones((4, 4), np.float32), quantize=fmt, out=q),
    ):
        with refused(ValueError, "too large for a float16 scale"):
            call()


def test_a_weight_too_large_for_a_float16_scale_is_refused(device):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2, device=device))
    torch.nn.init.constant_(model[0].weight, 5e5)
    with refused(ValueError, "too large for a float16 scale"):
        quantize_(model, tw.QuantFormat("int4", (1, -1)), scale_dtype="float16")
    assert type(model[0]) is torch.nn.Linear


def test_a_float_sum_is_narrowed_only_at_the_end(device):
    x = torch.tensor([1e5, -1e5, 3], device=device)
    assert tw.sum(x, out=x.new_empty((), dtype=torch.float16)).item() == 3
    assert tw.mean(x.int(), dtype="float16").item() == 1


def test_an_integer_sum_goes_to_a_narrower_out_only_if_it_fits_or_is_asked_to():
    x, out = np.ones(128, bool), np.zeros((), np.int8)
    assert tw.sum(x[:127], out=out) == 127
    with refused(TypeError, "out is int8 and cannot hold .*pass dtype='int8'"):
        tw.sum(x, out=out)
    assert out == 127 and tw.sum(x, dtype="int8", out=out) == -128


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint64], ids=str)
def test_unsigned_targets(device, dtype):
    logits = torch.zeros(2, 4, device=device, requires_grad=True)
    target = torch.tensor([1, 3]).to(dtype).to(device)
    (loss := tw.cross_entropy(logits, target, ignore_index=3)).backward()
    assert loss.item() == pytest.approx(math.log(4))
    torch.testing.assert_close(logits.grad.cpu(), torch.tensor([[0.25, -0.75, 0.25, 0.25], [0, 0, 0, 0]]))
    wrapped = torch.tensor([1, -100]).to(dtype).to(device)
    if device == "cuda":
        assert tw.cross_entropy(logits, wrapped).isnan()
    else:
        with refused(ValueError, "target has an index outside 0 to 3, at position 1"):
            tw.cross_entropy(logits, wrapped)
