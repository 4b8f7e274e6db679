import pytest

from tilewright.catalog.tuning import trial, winners
from tilewright.runtime import timing

from support.catalog_kernels import registered
from support.matmuls import options
from support.tuning import Staged


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    """The tuning file, which does not exist yet."""
    monkeypatch.setattr(trial, "ROUNDS", 1)
    monkeypatch.setattr(trial, "TURN_SECONDS", 1e-4)
    with options(tuning_file=tmp_path / "tuning.json"):
        yield tmp_path / "tuning.json"


@pytest.fixture
def times(monkeypatch):
    """The microseconds that each kernel is found to take. The others take 100."""
    figures = {}
    monkeypatch.setattr(timing, "medians", lambda samplers, _: {name: figures.get(name, 100.0) for name in samplers})
    return figures


@pytest.fixture
def staged(monkeypatch, times):
    """Makes the `Staged` kernels the only candidates, with `third` the fastest."""
    for name, value in (("runs", []), ("spoilers", {}), ("most_rows", {})):
        monkeypatch.setattr(Staged, name, value)
    monkeypatch.setattr(winners, "CANDIDATES", 3)
    times.update(second=80.0, third=50.0)
    with registered(Staged):
        yield Staged
