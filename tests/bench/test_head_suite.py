"""The suite of `linear_cross_entropy`, with a small shape on the host."""

import pytest

from tilewright.bench import bandwidth, head, timing
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.libraries import PyTorch
from tilewright.bench.results import OURS


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setattr(bandwidth, "BACKEND", "eager")
    monkeypatch.setattr(timing, "race", lambda runners: {who: 10.0 if who == OURS else 16.0 for who in runners})
    monkeypatch.setattr(head, "_ON_THE_HOST", [head.Case("small", 40, 50, 16, 0.5, 3.0, ("speed", "skipping"))])
    return PyTorch("cpu")


def test_each_goal_has_its_peer(library):
    (row,) = head.head(library, print)
    assert row.target.goal == "1.05x torch.compile, 1.70x all rows" and not row.target.met
    assert row.flops_per_second == pytest.approx(6 * 20 * 50 * 16 / 10e-6)


def test_a_wrong_gradient_is_not_timed(library, monkeypatch):
    right = head.linear_cross_entropy
    monkeypatch.setattr(
        head, "linear_cross_entropy", lambda x, w, t, softcap: right(2 * x - x.detach(), w, t, softcap=3)
    )
    with pytest.raises(WrongResultError, match="dx: the result is wrong"):
        list(head.head(library, print))
