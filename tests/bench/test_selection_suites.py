"""The suites of `topk` and `sample`, with small shapes on the host."""

import pytest

from tilewright.bench import selection, timing
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.libraries import PyTorch
from tilewright.bench.results import EAGER, OURS

pytest.importorskip("transformers")


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setattr(timing, "race", lambda runners: {who: x.seconds(1) for who, x in runners.items()})
    return PyTorch("cpu")


def test_every_case_races_eager_pytorch(library):
    rows = [*selection.topk(library, print), *selection.sample(library, print)]
    assert [list(row.microseconds) for row in rows] == [[OURS, EAGER]] * 7
    assert rows[-1].case == "2 x 1000, peaked, both"


@pytest.mark.parametrize("name", ["topk", "sample"])
def test_a_wrong_result_is_not_timed(library, monkeypatch, name):
    right = getattr(selection.selection, name)
    monkeypatch.setattr(selection.selection, name, lambda x, *rest, **named: right(-x, *rest, **named))
    with pytest.raises(WrongResultError, match="the result is wrong"):
        list(getattr(selection, name)(library, print))
