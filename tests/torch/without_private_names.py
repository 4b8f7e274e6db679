"""Uses Tilewright while PyTorch seems to lack some private names. `test_private_names.py` runs this file.

The arguments are a device and then sets of names, with commas. Each set gets a process of its own, by a fork.
"""

import multiprocessing
import sys

import pytest
import torch
import torch._dynamo  # once, for all the processes
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw
from tilewright.arrays.frameworks import pytorch_private as private


def check_plain_calls(device):
    x, out = torch.ones(8, 8, device=device), torch.zeros(8, 8, device=device)
    for version in (1, 2):
        assert tw.matmul(x, x).unique().item() == tw.matmul(x, x, out=out).unique().item() == 8
        assert out._version == version
    with forward_ad.dual_level(), pytest.raises(tw.Error, match="forward mode"):
        tw.matmul(forward_ad.make_dual(x, x), x)
    assert make_fx(lambda y: tw.matmul(y, y))(x)(2 * x).unique().item() == 32
    with torch.autocast(device, torch.bfloat16):
        assert tw.matmul(x, x).dtype is torch.bfloat16
    if device == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for value, y in ((2, x), (3, x.as_subclass(type("Tagged", (torch.Tensor,), {})))):
                torch.cuda._sleep(50_000_000)
                assert tw.matmul(y.fill_(value), y).unique().item() == 8 * value**2


def check_gradients(device):
    x = torch.ones(8, 8, device=device, requires_grad=True)
    assert torch.autograd.grad(tw.matmul(x, x), x, torch.ones_like(x))[0].unique().item() == 16
    compiled = torch.compile(lambda y: tw.matmul(y, y), backend="eager", fullgraph=True)
    assert torch.autograd.grad(compiled(x), x, torch.ones_like(x))[0].unique().item() == 16


def check_features(device, features):
    import tilewright.torch

    x = torch.ones(1, 8, 8, device=device)
    if private.QUANTIZED_LAYERS in features:
        with pytest.raises(tw.SetupError, match=r"has no torch\..*renamed, which quantize_ needs"):
            tilewright.torch.quantize_(torch.nn.Sequential(torch.nn.Linear(8, 8)), tw.QuantFormat("int8"))
    if private.TAKEOVER in features:
        with pytest.raises(tw.SetupError, match=r"has no torch\..*renamed, which the takeover needs"):
            tilewright.torch.enable(device=device)
        return
    with tilewright.torch.use(include=["add", "bmm", "convolution"], device=device, force=True) as report:
        results = [y @ y for y in (x, x.half(), x.bfloat16())] + [torch.conv1d(x.double(), x.double())]
        assert [(y + y).unique().item() for y in results] == [16, 16, 16, 128]
    is_blamed = any("renamed" in reason for reasons in report.declined.values() for reason in reasons)
    assert is_blamed == any(feature.startswith("the takeover of") for feature in features)
    assert report.served["aten::add.Tensor"] == 4


def check(device, keys):
    for key in keys:
        private.NAMES[key] = private.NAMES[key]._replace(path=f"{private.NAMES[key].path}_renamed")
    check_plain_calls(device)
    check_gradients(device)
    check_features(device, [x for key in keys if isinstance(x := private.NAMES[key].otherwise, str)])


for names in sys.argv[2:]:
    child = multiprocessing.get_context("fork").Process(target=check, args=(sys.argv[1], names.split(",")))
    child.start()
    child.join()
    assert child.exitcode == 0, f"without {names}"
