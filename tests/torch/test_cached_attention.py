"""One decoding step of attention over a ring, against float64."""

import pytest
import torch

from support.cached import Case, check


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case((9, 3, 20), 7, (0, 3, 6, 7, 30), "layer", 8, True, softcap=2.0, sinks=True), torch.float32),
        (Case((4, 2, 64), 70, (69, 5, 200), "rms"), torch.bfloat16),
    ],
)
def test_step(everywhere, case, dtype):
    check(case, everywhere, dtype)
