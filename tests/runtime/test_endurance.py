"""A long run of mixed calls from several threads stays right, and its memory stays flat."""

import contextlib
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.base.bounded import BoundedDict

from support.matmuls import Kind, options
from support.operators import OPERATORS
from support.trials import Trial, flat, same_bits

THREADS = 4
MEBIBYTE = 1 << 20
NAMES = [name for name, entry in OPERATORS.items() if entry.typical] + ["linear", "softmax", "copy_"]


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024


class Worker:
    """Has its own arrays and, on a GPU, its own stream. The sizes include those of split sums, with a workspace."""

    def __init__(self, device, seed):
        on_gpu = device == "cuda"
        sizes = [(72, 80, 160), (8, 80, 8192)] if on_gpu else [(8, 16, 32)]
        self.random, self.stream = random.Random(seed), torch.cuda.Stream() if on_gpu else None
        self.jobs = []
        for trial in (Trial(name, device, each) for name in NAMES for each in sizes):
            trial.check(result := trial.call(new=True))
            self.jobs.append((trial, trial.given(), [x.clone() for x in flat(result)]))

    def run(self, calls):
        """Only every fiftieth call is waited for."""
        with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
            for call in range(calls):
                trial, arrays, expected = self.random.choice(self.jobs)
                if checked := call % 50 == 0:
                    trial.clear()
                result = trial.call(arrays, new=self.random.random() < 0.5)
                assert not checked or all(map(same_bits, flat(result), expected))


def device_bytes(device):
    """In PyTorch's live tensors, and in what it keeps for reuse."""
    if device == "cpu":
        return 0, 0
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@pytest.mark.parametrize(
    ("device", "calls"),
    [
        ("cpu", 20_000),
        pytest.param("cpu", 100_000, marks=pytest.mark.exhaustive),
        pytest.param("cuda", 100_000, marks=pytest.mark.gpu),
    ],
)
def test_mixed_calls_from_four_threads(device, calls):
    workers = [Worker(device, seed) for seed in range(THREADS)]
    device_bytes(device)  # the other streams must find the inputs written
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(Worker.run, workers, [1000] * THREADS))
        host, (live, kept) = resident_bytes(), device_bytes(device)
        list(pool.map(Worker.run, workers, [calls // THREADS] * THREADS))
        assert resident_bytes() - host < 2 * MEBIBYTE
    live_after, kept_after = device_bytes(device)
    assert live_after <= live and kept_after - kept <= 8 * MEBIBYTE


def test_shapes_without_end_fill_no_table_without_end():
    memory, out = torch.ones(30_000), torch.empty(())

    def sums(sizes):
        for size in sizes:
            tw.sum(memory[:size], out=out)
        assert out.item() == size

    sums(range(1000, 10_000))
    before = resident_bytes()
    sums(range(10_000, 30_000))
    assert resident_bytes() - before < 2 * MEBIBYTE


def test_a_full_dictionary_forgets_its_oldest():
    known = BoundedDict(3)
    for key in "abc":
        known[key] = 0
    known["b"] = 1
    assert known.setdefault("d", 2) == 2 and known.setdefault("b", 3) == 1
    assert known == {"b": 1, "c": 0, "d": 2}


def test_the_hosts_code_goes_with_its_kernel(tmp_path):
    def mapped():
        gc.collect()
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "/tilewright-" in line}

    def store(x):
        x[0] = 41.5

    before, kernel, x = mapped(), tw.kernel(store), Kind("cpu").ones(1)
    with options(cache_dir=tmp_path):
        kernel.launch(x, grid=1, block=1)
        (ours,) = mapped() - before
        kernel.launch(x.zero_(), grid=1, block=1)
    assert x.item() == 41.5
    del kernel
    assert ours not in mapped()
