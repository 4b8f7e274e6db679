"""Dense arrays of more than 2**31 elements. Rows repeat with a period that no power of two divides."""

import pytest
import torch

import tilewright as tw

from support.matmuls import Kind, exact, ref_matmul
from support.placement import bits, vast
from support.quantizing import assert_stands_for
from support.rows import assert_close
from support.scaled import FINE

PERIOD, COLUMNS = 7 * 37, 256


@pytest.fixture(
    params=[
        pytest.param(("cpu", 2**18), id="small"),  # which tries the tests themselves
        pytest.param(("cuda", 2**31), id="gpu", marks=pytest.mark.gpu),
    ]
)
def rows(request):
    """One period, and the array of many."""
    device, least = request.param
    period = Kind(device, torch.bfloat16).integers(PERIOD, COLUMNS)
    repeats = least // period.numel() + 2
    x = vast(device, period.dtype, repeats * period.numel()).view(repeats, PERIOD, COLUMNS).copy_(period)
    return period, x.flatten(0, 1)


def one_period(result):
    """The first, once all the others are known to have its bits."""
    periods = bits(result).unflatten(0, (-1, PERIOD))
    assert all(torch.equal(some, periods[:1].expand_as(some)) for some in periods.split(1024))
    return result[:PERIOD]


def assert_periodic(result, expected):
    assert torch.equal(one_period(result).cpu(), expected.to(result.dtype))


def test_pointwise(rows):
    period, x = rows
    assert_periodic(tw.elementwise(lambda a, b: a * b + 1)(x, period[0]), exact(period * period[0] + 1))
    assert_periodic(tw.copy_(torch.empty_like(x), tw.copy_(x.new_empty(x.shape[::-1]).T, x)), exact(period))
    assert_periodic(tw.fill_(x, 5), torch.full(period.shape, 5))


def test_reductions(rows):
    period, x = rows
    assert_periodic(tw.sum(x, -1, dtype="float32"), exact(period).sum(-1))
    assert torch.equal(tw.sum(x, 0, dtype="float32").cpu(), (exact(period).sum(0) * (len(x) // PERIOD)).float())
    x[-1, -3] = 9
    assert tw.argmax(x).item() == x.numel() - 3


def test_softmax_and_a_norm(rows):
    period, x = rows
    assert_close(one_period(tw.softmax(x, -1)), exact(period).softmax(-1))
    expected = torch.nn.functional.rms_norm(exact(period), (COLUMNS,), exact(period[0]), 0.125)
    assert_close(one_period(tw.rms_norm(x, period[0], eps=0.125)), expected)


def test_matmuls(rows):
    period, x = rows
    w = period[:COLUMNS]
    assert_periodic(tw.matmul(x, w.T), ref_matmul(period, w.T))
    ends = torch.tensor([PERIOD, len(x)], device=x.device)
    assert_periodic(tw.grouped_matmul(x, torch.stack([w, w]).mT, ends), ref_matmul(period, w.T))
    images = x.view(-1, 7, 37, COLUMNS).movedim(-1, 1)
    assert_periodic(tw.conv(images, w[..., None, None]).movedim(1, -1).flatten(0, 2), ref_matmul(period, w.T))


def test_quantizing(rows):
    period, x = rows
    q = tw.quantize(x, FINE)
    first = tw.Quantized(one_period(q.values), one_period(q.scales.contiguous()), FINE, dtype=x.dtype)
    assert_stands_for(first, exact(period))
    assert_periodic(q.dequantize(), exact(first.dequantize()))
