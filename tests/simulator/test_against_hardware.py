import json

import pytest

from support import experiments

each_experiment = pytest.mark.parametrize("experiment", experiments.EXPERIMENTS, ids=lambda x: x.__name__)


def differing_seeds(ours, theirs):
    return [seed for seed, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b]


@each_experiment
def test_the_simulator_gives_the_recorded_bytes(experiment):
    recorded = json.loads(experiments.RECORDING.read_text())[experiment.__name__].split()
    assert len(set(recorded)) > len(recorded) // 2
    assert not differing_seeds(experiments.checksums(experiment, "cpu"), recorded)


@pytest.mark.hopper
@each_experiment
def test_the_simulator_gives_the_bytes_of_this_gpu(experiment):
    assert not differing_seeds(experiments.checksums(experiment, "cpu"), experiments.checksums(experiment, "cuda"))
