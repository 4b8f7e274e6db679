"""`check=True`."""

import pytest
import torch

import tilewright as tw
import tilewright.torch
from tilewright.base.bounded import forget_choices
from tilewright.torch import MismatchError
from tilewright.torch.takeover.families import overloads
from tilewright.torch.takeover.families.pointwise import pointwise


@pytest.fixture
def plant(monkeypatch):
    """Puts a faulty entry in the place of an overload's."""

    def plant(name, entry, *rule, **fields):
        faulty = overloads()[name]._replace(entry=pointwise(entry, *rule, **fields))
        monkeypatch.setitem(overloads(), name, faulty)
        forget_choices()

    yield plant
    forget_choices()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "call"),
    [("mul.Tensor", torch.mul), ("mul_.Tensor", torch.Tensor.mul_), ("mul.out", lambda a, b: torch.mul(a, b, out=a))],
)
def test_the_first_wrong_call_is_named(name, call, dtype, plant, device):
    plant(f"aten::{name}", "mul.Tensor", lambda a, b: a * b * tw.math.where(a == 5, 1.06, 1))
    x = torch.arange(1, 9, dtype=dtype, device=device)
    with tilewright.torch.use(device=device, check=True) as report:
        call(x[:4] + 0, x[:4])
        with pytest.raises(
            MismatchError, match=rf"aten::{name}\(b?float\d+\[8\].* 1 of 8 elements .* at \(4,\) .* not 25"
        ):
            call(x + 0, x)
    assert (report.served, report.declined) == ({"aten::add.Tensor": 2, f"aten::{name}": 2}, {})


def test_a_mask_hides_no_error_beside_it(plant, device):
    plant("aten::add.Tensor", "add.Tensor", lambda a, b, alpha: a + b + 1)
    scores, mask = torch.ones(8, device=device), torch.tensor([0] + [-1e9] * 7, device=device)
    with (
        tilewright.torch.use(device=device, check=True),
        pytest.raises(MismatchError, match=r"1 of 8 .* 2\.0, not 1\.0"),
    ):
        scores + mask


def test_an_operator_that_does_not_round_must_be_exact(plant, device):
    plant("aten::neg", "neg", lambda x: x * -1.008)
    x = torch.ones(8, dtype=torch.bfloat16, device=device)
    with tilewright.torch.use(include="neg", device=device, check=True), pytest.raises(MismatchError, match="8 of 8"):
        x.neg()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_what_is_converted_from_float64_is_exact(dtype, device):
    halfway = 1 + torch.finfo(dtype).eps / 2 + 2**-40  # one rounding and two differ here
    x = torch.full((4,), halfway, dtype=torch.float64, device=device)
    with tilewright.torch.use(device=device, force=True, check=True) as report:
        x.to(dtype).fill_(halfway).masked_fill_(x > 0, halfway)
    assert {"aten::_to_copy", "aten::fill_.Scalar", "aten::masked_fill_.Scalar"} <= report.served.keys()


def test_wrong_strides_and_a_missing_error_are_differences(plant, device):
    plant("aten::neg", "neg", lambda x: -x, (0, 1, 2), layout="contiguous")
    x = torch.ones(2, 3, device=device)
    with tilewright.torch.use(include="neg", device=device, check=True):
        with pytest.raises(MismatchError, match=r"strides \(2, 1\), not .* strides \(1, 3\)"):
            x.T.neg()
        with pytest.raises(MismatchError, match="PyTorch refuses the call"):
            x.bool().neg()


def test_right_answers_pass_where_terms_cancel(device):
    torch.manual_seed(0)
    a = torch.randn(16, 512, device=device) * 1000
    a, b = torch.cat([a, -a], 1), torch.ones(1024, 16, device=device)
    with tilewright.torch.use(include=["mm", "log"], device=device, force=True, check=True) as report:
        a @ b, a.log()
    assert report.served == {"aten::mm": 1, "aten::log": 1}
