"""The suite of `optimize_`: its models, its targets, and what happens when a contestant fails."""

import math

import pytest
import torch
from msgspec.structs import replace

from tilewright.bench import models, races
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.children import ChildError
from tilewright.bench.contestants import COMPILED, LIGER, TAKEOVER, TORCHAO
from tilewright.bench.libraries import PyTorch
from tilewright.bench.results import OURS, Losses, Row, Target


class Scripted:
    """Stands for a contestant's process. Ours has wrong gradients in one case, and the peer crashes in another."""

    def __init__(self, *_):
        self.entered = None

    def ask(self, method, *arguments):
        if method in ("enter", "leave"):
            self.entered = arguments[:2]
            return None
        if self.entered == ("qwen3-train", COMPILED):
            raise ChildError(f"qwen3-train, {COMPILED}: the process ended")
        gradient = 2.0 if self.entered == ("llama-train", OURS) else 1.0
        time = 10.0 if self.entered[1] == OURS else 25.0
        return {"compile": True, "start": [gradient], "turn": time, "losses": [5.0, 4.0]}[method]

    def close(self):
        pass


def test_a_case_that_fails_leaves_the_others_their_rows(monkeypatch):
    monkeypatch.setattr(races, "Child", Scripted)
    rows = []
    with pytest.raises(WrongResultError) as error:
        rows.extend(races.races(PyTorch("cpu"), print, ["llama-train", "qwen3-train", "vit-train"]))
    assert f"llama-train: the result is wrong; it is 1 from {COMPILED}'s" in str(error.value)
    assert f"qwen3-train, {COMPILED}: the process ended" in str(error.value)
    assert [(row.case, row.speedups, row.losses) for row in rows] == [
        ("vit-train", {COMPILED: 2.5, TAKEOVER: 2.5}, Losses(5, 4, 0))
    ]


def test_a_race_must_meet_each_of_its_targets():
    times = {OURS: 100, COMPILED: 108, TAKEOVER: 100}
    row = Row("gpt2-train", times, losses=Losses(11, 9, 0.08), peak_bytes={OURS: 5, COMPILED: 9, LIGER: 5})
    goal = "1.08x torch.compile, 1.00x takeover, Liger's peak, loss within 8.6e-02"
    assert races.target_of(row, on_gpu=True) == Target(goal, True)
    for miss in (
        {"microseconds": times | {COMPILED: 107}},
        {"microseconds": times | {TAKEOVER: 99}},
        {"peak_bytes": {OURS: 6, COMPILED: 9, LIGER: 5}},
        {"losses": Losses(11, 9, math.nan)},
    ):
        assert not races.target_of(replace(row, **miss), on_gpu=True).met


def test_the_target_of_float8_is_only_beside_torchao():
    assert races.target_of(Row("llama-train-float8", {OURS: 10, COMPILED: 13}), on_gpu=True) is None
    assert races.target_of(Row("llama-train-float8", {OURS: 10, TORCHAO: 11}), True) == Target("1.20x torchao", False)


def test_the_padded_batch_has_its_shares_of_tokens_and_labels():
    family = models.FAMILIES["padded"]
    batch = family.batch(torch, type("Config", (), family.settings), family.shape)
    assert batch["attention_mask"].sum(1).tolist() == [256, 853, 1450, 2048]
    assert (batch["labels"] >= 0).sum(1).tolist() == [171, 569, 967, 1366]
