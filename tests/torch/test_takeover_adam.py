"""Fused Adam and AdamW under the takeover, beside PyTorch's own and float64."""

import pytest
import torch

import tilewright.torch
from tilewright.torch.takeover import adam, policy
from tilewright.torch.takeover.report import Tally

SIZES = [(), (0,), (7,), (4096,), (3, 2731), (2, 3, 4, 5), *[(n,) for n in range(1, 80)]]
SETTINGS = {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
PLAIN = {"amsgrad": False, "maximize": False}


def served(device, **settings):
    return tilewright.torch.use(include=policy.OPTIMIZERS, device=device, force=True, **settings)


def state(dtype, device, amsgrad=False, sizes=SIZES):
    """Each parameter is at another step. One is channels-last, and every third gradient is not aligned."""
    torch.manual_seed(0)

    def make(shape, offset=0):
        x = torch.randn(torch.Size(shape).numel() + offset, device=device).to(dtype)[offset:].view(shape)
        return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x

    parameters, means, squares, largest = ([make(shape) for shape in sizes] for _ in range(4))
    gradients = [make(shape, i % 3 == 1) for i, shape in enumerate(sizes)]
    steps = [torch.tensor(1.0 + i * i, device=device) for i in range(len(sizes))]
    return [parameters, gradients, means, [x.abs_() for x in squares], [x.abs_() for x in largest if amsgrad], steps]


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors]).double()


@pytest.mark.parametrize(
    ("name", "dtype", "changes"),
    [
        ("_fused_adamw_", torch.bfloat16, {}),
        ("_fused_adam_", torch.float32, {"amsgrad": True, "maximize": True, "grad_scale": 3.0, "found_inf": 0.0}),
        ("_fused_adamw_", torch.float16, {"weight_decay": 0.0, "beta1": 0.0, "tensor_lr": True}),
        pytest.param("_fused_adamw_", torch.float64, {}, marks=pytest.mark.exhaustive_on_host),
    ],
)
def test_a_step_is_as_accurate_as_pytorchs(name, dtype, changes, device):
    settings = SETTINGS | PLAIN | changes
    for key in {"grad_scale", "found_inf", *["lr"] * settings.pop("tensor_lr", 0)} & settings.keys():
        settings[key] = torch.tensor(settings[key], device=device)
    ours, theirs = (state(dtype, device, settings["amsgrad"]) for _ in range(2))
    exact = [[x.to(torch.float64, copy=True) for x in tensors] for tensors in ours[:5]] + ours[5:]
    for lists in (theirs, exact):
        getattr(torch, name)(*lists, **settings)
    with served(device) as report:
        getattr(torch, name)(*ours, **settings)
    assert sum(report.served.values()) == 1, report
    for a, b, c in (map(flat, lists) for lists in zip(ours, theirs, exact, strict=True) if lists[0]):
        assert (a - c).norm() <= 2 * (b - c).norm() + 1e-14 * c.norm()
        assert (a - c).abs().max() <= 2 * (b - c).abs().max() + 1e-13


def test_an_overflow_skips_the_step(device):
    lists, settings = state(torch.float32, device, True), SETTINGS | {"amsgrad": True, "maximize": True}
    before, one = list(map(flat, lists)), torch.ones((), device=device)
    with served(device) as report:
        torch._fused_adam_(*lists, **settings, grad_scale=one * 4, found_inf=one)
    assert report.served == {"aten::_fused_adam_": 1} and all(map(torch.equal, map(flat, lists), before))


def test_an_optimizer_is_served_and_checked(device, monkeypatch):
    model = torch.nn.Linear(40, 30, device=device, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    held = []
    with served(device, check=True) as report:
        for _ in range(3):
            held.append(model.weight.grad if len(held) % 2 else optimizer.zero_grad())  # The addresses may change.
            model(torch.randn(5, 40, device=device, dtype=torch.bfloat16)).square().sum().backward()
            optimizer.step()
        assert report.served == {"aten::_fused_adamw_": 3}
        monkeypatch.setattr(adam, "_step", lambda *_, **__: None)
        with pytest.raises(tilewright.torch.MismatchError, match="tensor 0 in argument 0"):
            optimizer.step()


@pytest.mark.parametrize(
    ("slot", "change", "reason"),
    [
        (1, lambda x: [x[0].mT, x[1]], "same order"),
        (0, lambda x: [x[0], x[0]], "comes twice"),
        (2, lambda x: [x[0].double(), x[1]], "different dtypes"),
        (3, lambda x: [x[0].repeat(2, 1), x[1]], "different sizes"),
        (5, lambda x: [*x, x[0]], "different lengths"),
    ],
)
def test_what_is_declined(slot, change, reason, device):
    lists = state(torch.float32, device, sizes=[(4, 4)] * 2)
    kernel = adam.kernel_for(adam.overloads()["aten::_fused_adam_"], True, Tally(), lambda why, *_: why)
    assert kernel(*lists, **SETTINGS, **PLAIN) is None
    lists[slot] = change(lists[slot])
    assert reason in kernel(*lists, **SETTINGS, **PLAIN)


@pytest.mark.parametrize(("size", "declined"), [(16 * 2048, True), (2048 * 2048, False)])
def test_small_parameters_are_left_to_pytorch(size, declined):
    parameters = [torch.empty(size, dtype=torch.bfloat16, device="meta")] * 200
    assert (policy.why_adam_is_slower(parameters) is not None) == declined


@pytest.mark.gpu
def test_a_graph_replays_its_own_tensors():
    (ours, theirs), other = (state(torch.bfloat16, "cuda") for _ in range(2)), state(torch.bfloat16, "cuda")
    graph = torch.cuda.CUDAGraph()
    with served("cuda") as report:
        with torch.cuda.graph(graph):
            torch._fused_adamw_(*ours, **SETTINGS, **PLAIN)
        for _ in range(2):
            torch._fused_adamw_(*other, **SETTINGS, **PLAIN)
            torch._fused_adamw_(*theirs, **SETTINGS, **PLAIN)
            graph.replay()
    assert report.served == {"aten::_fused_adamw_": 5} and torch.equal(flat(ours[0]), flat(theirs[0]))


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_a_parameter_of_over_four_gigabytes():
    lists = [[torch.ones(2**31 + 9, dtype=torch.bfloat16, device="cuda")] for _ in range(4)]
    with served("cuda") as report:
        torch._fused_adamw_(*lists, [], [torch.tensor(1e4, device="cuda")], **SETTINGS | {"lr": 0.5}, **PLAIN)
    assert report.served and [x.item() for x in lists[0][0].aminmax()] == pytest.approx([0.45, 0.45], abs=0.002)
