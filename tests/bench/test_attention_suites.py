"""The suites of attention run only on a GPU, so these tests give them small shapes on the host."""

import pytest
import torch

from tilewright.bench import attention, timing
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.attention import Shape
from tilewright.bench.libraries import PyTorch
from tilewright.bench.results import OURS

SMALL = Shape(1, 4, 2, 40, 16)


def unfused(library, rule, softcap):
    """Stands in for FlexAttention, which has no backward pass on the host."""

    def call(q, k, v):
        scores = q @ k.repeat_interleave(2, 1).mT / 4
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        seen = rule(0, 0, torch.arange(40)[:, None], torch.arange(40))
        return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)

    return call


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setattr(timing, "race", lambda runners: {who: 30.0 if "both" in who else 10.0 for who in runners})
    small = {"MASKED": SMALL, "WINDOW": 9, "DOCUMENT_STARTS": (7, 30), "NEW_LENGTH": SMALL, "_flex": unfused}
    for name, value in (small | {"DECODING": {"small": SMALL._replace(batch=2)}, "_LARGE_CACHE_BYTES": 0}).items():
        monkeypatch.setattr(attention, name, value)
    return PyTorch("cpu")


def test_the_backward_pass_is_both_less_the_forward_pass(library):
    rows = list(attention.passes({"causal": (SMALL, True), "full": (SMALL, False)}, library, print))
    assert [row.microseconds[OURS] for row in rows] == pytest.approx([10, 20, 20] * 2 + [10, 20])
    assert [row.target.goal for row in rows[-3:]] == ["0.85x nondeterministic", "1.20x cuDNN", "1.15x cuDNN"]
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.exhaustive
def test_each_way_to_give_a_mask_has_its_peer(library):
    goals = [row.target.goal for row in attention.masks(library, print)]
    assert goals == (["1.50x FlexAttention"] * 2 + ["12.00x SDPA"]) * 2 + ["3.00x SDPA", "2.00x FlexAttention"]


@pytest.mark.exhaustive
def test_a_large_cache_is_also_set_beside_a_copy(library):
    goals = [row.target.goal for row in attention.decode(library, print)]
    assert goals == ["1.00x cuDNN, 0.95x copy"] * 3 + ["under 0.2 ms, no compile"] * 2


def test_a_wrong_result_is_not_timed(library, monkeypatch):
    right = attention.attention
    monkeypatch.setattr(attention, "attention", lambda *arrays, causal: right(*arrays, causal=not causal))
    with pytest.raises(WrongResultError, match="causal, output: the result is wrong"):
        list(attention.passes({"causal": (SMALL, True)}, library, print))
