"""Python that people write in a function without a thought works, or is refused with its cause."""

import logging
from typing import NamedTuple

import numpy as np
import pytest
import torch

import tilewright as tw

log = logging.getLogger(__name__)

SHORT, LONG = [0.5, 1.5, 300.0], tuple(i * i - 7 for i in range(20))
LEVELS = np.array([*np.linspace(-1, 1, 15), np.inf], np.float32)
GRID = np.arange(12, dtype=np.uint8).reshape(3, 4)


class Line(NamedTuple):
    slope: int
    offset: float


LINES = [Line(1, 0.5), Line(2, 1.5), Line(3, 2.5)]


def agrees(device, function, firsts, seconds):
    """Compares the tuple that `function` gives with Python's, for every pair of integers."""
    a, b = torch.cartesian_prod(torch.tensor(firsts), torch.tensor(seconds)).unbind(1)
    found = tw.elementwise(function)(a.to(device), b.to(device))
    assert list(zip(*(x.tolist() for x in found), strict=True)) == list(map(function, a.tolist(), b.tolist()))


def memberships(a, b):
    return (
        0 in (a, b),
        1 not in [a, 2, b],
        a in {1: "one", 2: "two"},
        (a, b) in [(0, 1), (2, 2), None],
        a in GRID,
        a in range(-2, 10**9, 3),
        a in range(3, -2, -2),
        1 in range(a, b),
        2 in (x + 1 for x in (a, b)),
        a in (None, "a", 1),
    )


def test_membership_is_pythons(device):
    agrees(device, memberships, range(-3, 4), range(-1, 4))


def lookups(i, j):
    return (
        SHORT[i],
        LONG[i * 5 + j],
        LEVELS[j * 5],
        GRID[i, j],
        GRID[i][j],
        GRID[1, j],
        (i, j, 7)[i],
        SHORT[j > 1],
        LINES[i].slope * j + LINES[i].offset,
    )


def test_a_table_takes_a_run_time_index(device):
    agrees(device, lookups, range(-3, 3), range(4))


def test_a_tables_item_is_not_cut_to_the_other_operand(device):
    x = torch.tensor([19], dtype=torch.uint8, device=device)
    assert tw.elementwise(lambda i: LONG[i] + i)(x).item() == 373


def test_the_simulator_reports_an_index_outside_a_table():
    with tw.simulate(), pytest.raises(tw.SimulationError, match=r"out-of-bounds.*the table"):
        tw.elementwise(lambda i: SHORT[i])(torch.tensor([3]))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda i: SHORT[i / 2], "index must be one integer"),
        (lambda i: [abs, min][i](i), "holds only numbers"),
        (lambda i: [(1,), (1, 2)][i], "rows of one length"),
        (lambda i: [][i], "this one has 0"),
        (lambda i: GRID[i, :], "an integer for each axis"),
        (lambda i: {0: 1.0}[i], "cannot be looked up in a dictionary"),
        (lambda i: f"{i:.2f}", "printf"),
        (lambda i: np.exp(i), "tw.math"),
        (lambda i: torch.exp(i), "tw.math"),
        (lambda i: i.clamp(0, 1), "tw.math"),
        (lambda i: len(i), "one number"),
    ],
)
def test_a_refusal_names_its_cause(function, cause):
    with pytest.raises(tw.CompileError, match=cause):
        tw.elementwise(function)(torch.tensor([0]))


def test_a_function_may_log(caplog):
    def logged(x):
        log.debug("tracing %s", x)
        if x > 0:
            log.debug("in a branch")
            x = x * 2
        return x

    with caplog.at_level(logging.DEBUG, __name__):
        assert tw.elementwise(logged)(torch.tensor([-1.0, 1.0])).tolist() == [-1, 2]
    assert "in a branch" in caplog.messages


@pytest.mark.exhaustive
def test_a_function_may_read_a_models_config():
    config = pytest.importorskip("transformers").GPT2Config()

    def capped(x):
        if x > 0:
            x = x * getattr(config, "cap", 1.0) + (config.to_dict()["n_layer"] - config.n_layer)
        return x

    x = torch.ones(1)
    assert tw.elementwise(capped)(x).item() == 1
    config.cap = 3.0
    assert tw.elementwise(capped)(x).item() == 3
