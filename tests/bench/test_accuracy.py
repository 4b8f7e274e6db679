import numpy as np
import pytest
import torch

from tilewright.bench.accuracy import Errors, WrongResultError, check


@pytest.fixture(params=[np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def judge(request):
    """Checks a result that is off by `error`, beside a peer that is off by `peer` everywhere."""

    def run(error, peer=1 / 64):
        exact = np.full((100, 100), 4.0)
        results = [(exact + off).astype("float32") for off in (error, peer)]
        return check("case", *map(request.param, (*results, exact)))

    return run


def one_element(value):
    error = np.zeros((100, 100))
    error[37, 59] = value
    return error


def test_twice_the_peers_error_passes(judge):
    assert judge(-2 / 64) == Errors(2 / 256, 1 / 256)


def test_more_than_twice_fails(judge):
    with pytest.raises(WrongResultError, match=r"case: .* root-mean-square error"):
        judge(2.1 / 64)


def test_one_wrong_element_fails(judge):
    with pytest.raises(WrongResultError, match="worst error"):
        judge(one_element(5 / 64))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_fails_on_either_side(judge, value):
    with pytest.raises(WrongResultError):
        judge(one_element(value))
    with pytest.raises(WrongResultError):
        judge(0.0, peer=one_element(value))


def test_a_shape_that_would_broadcast_fails():
    with pytest.raises(WrongResultError, match=r"shape \(1, 4\), not \(3, 4\)"):
        check("case", np.ones((1, 4)), np.ones((3, 4)), np.ones((3, 4)))
