"""A deferred tensor acts as its value, which it computes once and only when that is needed."""

import copy
import pickle

import numpy as np
import pytest
import torch

import tilewright as tw

pytest.importorskip("transformers")

from tilewright.transformers.deferred.base import Deferred


class Counting(Deferred):
    calls = 0

    def compute(self):
        self.calls += 1
        return torch.arange(6.0, device=self.device).view(1, 2, 3).clone()


def assign(x):
    x[0, 1] = 7
    return x


def replace(x):
    x.data = x.data[0].double() / 2
    return x + 1


USES = {
    "data": replace,
    "operator": lambda x: x + x,
    "list": lambda x: torch.cat([x, x]),
    "keyword": lambda x: torch.add(torch.ones_like(x), other=x),
    "print": lambda x: (repr(x), f"{x}"),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "numpy": lambda x: (x.cpu().numpy().tolist(), np.asarray(x.cpu()).tolist(), x.tolist()),
    "dlpack": torch.from_dlpack,
    "assignment": assign,
    "shape in place": lambda x: (x.squeeze_(0).t_().shape, x.tolist()),
    "inference": torch.inference_mode()(lambda x: x[0].clone()),
    "array function": lambda x: tw.softmax(x) + tw.softmax(x),
    "attention": lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, x[..., :2]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_acts_as_its_value(use, device):
    x = Counting((1, 2, 3), torch.float32, torch.empty(0, device=device).device)
    assert (x.shape, x.ndim, x.numel(), len(x), x.stride(), x.dtype) == ((1, 2, 3), 3, 6, 1, (6, 3, 1), torch.float32)
    assert x.is_floating_point() and x.to(device) is x and x.contiguous() is x and x.calls == 0
    got, calls = use(x), x.calls
    expected = use(x.compute())
    assert calls == 1 and (torch.equal(got, expected) if torch.is_tensor(got) else got == expected)


def test_native_code_gets_an_error_and_no_null_pointer():
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(Counting((1, 2, 3), torch.float32, "cpu"))
