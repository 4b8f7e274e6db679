"""The checks and figures of the suites that run the takeover."""

import contextlib
import math
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from tilewright.bench import host_cost, models, steps
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.libraries import PyTorch
from tilewright.bench.results import OURS, Losses, Row, Share, Target
from tilewright.bench.steps import share_of


def kernel(name, microseconds, is_user_annotation=False):
    time_range = SimpleNamespace(elapsed_us=lambda: microseconds)
    fields = {"duration": microseconds, "time_range": time_range, "is_user_annotation": is_user_annotation}
    return SimpleNamespace(name=name, device_type=torch.autograd.DeviceType.CUDA, **fields)


def operator(name, number, *kernels, parent=None):
    fields = {"id": number, "kernels": kernels, "cpu_parent": parent}
    return SimpleNamespace(name=name, device_type=torch.autograd.DeviceType.CPU, **fields)


def test_the_share_leaves_out_attention_and_the_optimizer():
    kernels = [kernel(*x) for x in (("tw_gemm", 60), ("tw_copy", 15), ("gemm", 25), ("tw_copy", 40), ("adam", 500))]
    attention, optimizer = operator("aten::_flash_attention_forward", 1), operator("Optimizer.step#AdamW.step", 2)
    operators = [
        operator("aten::mm", 3, kernels[2]),
        operator("aten::copy_", 4, kernels[3], parent=attention),
        operator("Command Buffer Full", 4, kernels[3], parent=attention),
        operator("aten::_fused_adamw_", 5, kernels[4], parent=optimizer),
    ]
    events = [*kernels, kernel("a range", 900, is_user_annotation=True), attention, optimizer, *operators]
    assert share_of(events) == Share(0.75, {"gemm": 0.25})


def test_a_step_must_meet_each_of_its_targets():
    row = Row("gpt2-train", {OURS: 10, "eager": 15}, peak_memory=1.02, share=Share(0.9, {}), losses=Losses(11, 9, 0.08))
    assert steps.target_of(row, on_gpu=True) == Target("1.50x eager, peak 1.02x, share 90%, loss within 8.6e-02", True)
    for miss in (
        {"microseconds": {OURS: 10, "eager": 14.9}},
        {"peak_memory": 1.03},
        {"share": Share(0.89, {})},
        {"share": None},
        {"losses": Losses(11, 9, 0.09)},
        {"losses": Losses(11, 9, math.nan)},
    ):
        assert not steps.target_of(replace(row, **miss), on_gpu=True).met


def test_the_distance_is_over_all_the_tensors():
    library, theirs = PyTorch("cpu", "bfloat16"), [torch.tensor([3.0]), torch.tensor([0.0, 4.0])]
    assert models.distance(library, "case", [theirs[0] + 0.5, theirs[1]], theirs) == pytest.approx(0.1)
    for error in (1, math.nan):
        with pytest.raises(WrongResultError, match="case: the result is wrong"):
            models.distance(library, "case", [theirs[0], theirs[1] + error], theirs)


def test_wrong_gradients_under_a_right_loss_are_not_timed(monkeypatch):
    @contextlib.contextmanager
    def doubling_gradients(*_):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "backward", lambda loss: torch.autograd.backward(2 * loss))
            yield

    pytest.importorskip("transformers")
    monkeypatch.setattr(steps, "taken_over", doubling_gradients)
    with pytest.raises(WrongResultError, match="llama-train: the result is wrong"):
        next(steps.steps(PyTorch("cpu"), print, ["llama-train"]))


def test_a_call_that_was_not_served_does_not_count_as_served():
    sets = [(torch.ones(2) * 1j, torch.ones(2) * 1j)] * 3
    with pytest.raises(WrongResultError, match=r"Calls\(served=3, declined=0\), and the report has Calls\(served=0"):
        host_cost._takeover_row(PyTorch("cpu"), "case", sets, force=True, served=True)
