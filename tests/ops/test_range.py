"""Values at the ends of a dtype's range are kept, or the call is refused."""

import math

import torch

import tilewright as tw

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
