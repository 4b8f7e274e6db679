"""A run-time range makes the passes that Python's makes, up to the ends of its dtype."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import lang


@tw.kernel
def walk(bounds, step: lang.Constant[int], found):
    """Counts the passes and keeps the last index. A `step` of 0 stands for the run-time one."""
    case = lang.global_index()
    passes = 0
    for i in range(bounds[case, 0], bounds[case, 1], step or bounds[case, 2]):
        passes += 1
        found[case, 1] = i
        if passes > 20:
            break
    found[case, 0] = passes


def cases(dtype, steps):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return [(a, b, step) for a in (low, 0, high - 1, high) for b in (low, low + 1, 1, high) for step in steps]


def check(device, dtype, bounds, step):
    found = torch.from_numpy(np.zeros((len(bounds), 2), dtype)).to(device)
    given = np.array([(a, b, 0 if step else c) for a, b, c in bounds], dtype)
    walk.launch(torch.from_numpy(given).to(device), step, found, grid=len(bounds), block=1)
    assert found.tolist() == [[len(x), x[-1] if x else 0] for x in (range(*case) for case in bounds)]


@pytest.mark.parametrize(
    ("dtype", "step"),
    [
        ("int32", 2**30),
        ("int32", -(2**30)),
        ("uint64", -(2**62)),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [("int32", 2**31), ("int64", 2**62), ("int64", -(2**63)), ("uint32", -(2**30)), ("int8", 100)]
        ),
    ],
)
def test_a_constant_step_does_not_overflow(device, dtype, step):
    check(device, dtype, cases(dtype, [step]), step)


@pytest.mark.parametrize(
    "dtype", ["int32", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("int64", "uint32", "uint64", "int16"))]
)
def test_a_run_time_step_does_not_overflow(device, dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    check(device, dtype, cases(dtype, [step for step in (high, high // 2 + 1, low // 2, low) if step]), 0)


@tw.kernel
def mark_last(x):
    if lang.block_index() == lang.grid_size() - 1 and lang.thread_index() == 1023:
        x[0] = lang.global_index()


@pytest.mark.exhaustive
def test_a_vast_grid_has_wide_indices_over_a_small_array(device):
    x = torch.zeros(1, dtype=torch.int64, device=device)
    mark_last.launch(x, grid=2**21 + 1, block=1024)
    assert x.item() == 2**31 + 1023
