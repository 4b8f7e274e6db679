"""A recorded pass gives what the pass itself gives, and one that cannot be recorded runs as it is written."""

import pytest
import torch

import tilewright as tw
from tilewright.runtime import builds
from tilewright.torch.blocks.replays import replayed

_double = tw.elementwise(lambda x: 2 * x)


class Counted:
    """Counts how often the pass runs on real tensors."""

    def __init__(self, function):
        self.function, self.real = function, 0

    def __call__(self, *values):
        def run(given):
            self.real += not given[0].is_meta
            return self.function(*given), "a note"

        found, note = replayed(self, values, run)
        builds.finish()
        assert note == "a note"
        return list(found)


def chained(x, y):
    first = _double(x, out=torch.empty_like(x))
    second = _double(first, out=x.new_empty(x.shape))
    whole = x.new_empty((2, *x.shape))
    _double(second, out=whole[0])
    _double(y, out=whole[1])
    return whole[1].T, None, whole[0, 1:], y, x[2], _double(first, out=x.new_empty(x.shape))


def test_results_views_and_temporaries_on_other_tensors(device):
    run, results, expected = Counted(chained), [], []
    for step in range(12):
        x, y = torch.randn(2, 5, 16, device=device)
        x = [x, x.T.contiguous().T, y][step % 3]
        results.append(run(x, y))
        expected.append([2 * y.T, None, 8 * x[1:], y, x[2], 4 * x])
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert run.real == 1


CONSTANT = torch.ones(8)


def _adds_in_pytorch(x):
    return [_double(x + 1, out=torch.empty_like(x))]


def _writes_in_pytorch(x):
    return [_double(x, out=torch.empty_like(x)).add_(2)]


def _reads_another_tensor(x):
    return [tw.elementwise(lambda x, y: 2 * (x + y))(x, CONSTANT, out=torch.empty_like(x))]


@pytest.mark.parametrize("function", [_adds_in_pytorch, _writes_in_pytorch, _reads_another_tensor])
def test_a_pass_that_does_more_than_launch_runs_as_it_is_written(function):
    run = Counted(function)
    for _ in range(8):
        x = torch.randn(8)
        torch.testing.assert_close(run(x), [2 * x + 2])
    assert run.real == 8
