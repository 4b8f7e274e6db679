"""Every config of the reduction family, with every function, at sizes that leave each of its steps ragged."""

import collections
import zlib

import pytest
import torch

import tilewright as tw
from tilewright.arrays.view import Device
from tilewright.catalog.machine import imagined
from tilewright.catalog.registry import candidates
from tilewright.driver import nvrtc, occupancy

from support.matmuls import Kind
from support.rows import REFERENCES, Problem

HOPPER = imagined((9, 0))


def configs(function, device):
    for across in (False, True):
        arguments = Problem(function, Kind("cpu", torch.bfloat16), 16, 16, across).arguments
        yield from (x.config for x in candidates(arguments.on_machine(None if device == "cpu" else HOPPER)).everything)


def cases(device):
    """Each config takes the function that has had the fewest turns, so a GPU's quick cases have all of both."""
    by_config, turns = collections.defaultdict(list), collections.Counter()
    for function in (x for x in REFERENCES if x != "norm_gradients"):  # That one has configs and tests of its own.
        for config in configs(function, device):
            by_config[config.name].append((config, function))
    for pairs in by_config.values():
        pairs.sort(key=lambda pair: turns[pair[1]])
        for number, (config, function) in enumerate(pairs):
            turns[function] += (quick := number < (3 if device == "cpu" else 1))
            marks = [] if quick else [pytest.mark.exhaustive]
            if device == "cuda" and zlib.crc32(config.name.encode()) % 3:  # The simulator takes a third of the configs.
                marks.append(pytest.mark.exhaustive_on_host)
            yield pytest.param(config, function, marks=marks, id=f"{config.name}-{function}")


def check(config, function, kind):
    """A looped config gets several steps and a part of one. Each also gets less than a line for every thread."""
    uneven = 0 if config.mode == "whole" else 3
    longest = config.elements_per_step * (3 if config.loops else 1) - 8 * (config.elements_per_step > 8)
    for size in longest, min(longest, 16):
        size, rows = max(size - (3 if config.across else uneven), 2), config.rows_per_block + 1
        size = size if config.across or uneven else -(-size // config.lanes) * config.lanes
        size *= 171 if config.split and config.threads == 1 else 1  # enough for several parts
        rows = config.rows_per_block + 16 + uneven if config.across else rows + 2 * (config.mode == "ragged")
        problem = Problem(function, kind, rows, size, config.across)
        (kernel,) = tw.find_kernels(problem.arguments, filter=lambda x: x.name == f"reduction_{config.name}")
        problem.check(kernel)


@pytest.mark.parametrize(("config", "function"), list(cases("cuda")))
def test_a_config_for_the_gpu(hopper, config, function):
    check(config, function, Kind(hopper, torch.bfloat16))


@pytest.mark.parametrize(("config", "function"), list(cases("cpu")))
def test_a_config_for_the_host(config, function):
    check(config, function, Kind("cpu", torch.float32))


def usual_kernels():
    """Those chosen for the shapes of models."""
    for function, shape, axis in [
        ("sum", (16384, 8192), 1),
        ("sum", (16384, 8192), 0),
        ("sum", (32768, 30522), 0),
        ("softmax", (32768, 4096), 1),
        ("softmax", (1024, 131072), 1),
        ("log_softmax", (16384, 50257), 1),
        ("softmax", (4096, 50257), 1),
        ("layer_norm", (131072, 768), 1),
        ("layer_norm", (4096, 768), 1),
        ("rms_norm", (32768, 4096), 1),
    ]:
        x, more = tw.ArraySpec(shape, "bfloat16"), {}
        if function.endswith("norm"):
            more = {"weight": tw.ArraySpec(shape[1:], "bfloat16"), "eps": 1e-5}
        out = tw.ArraySpec((shape[1 - axis],), "bfloat16") if function == "sum" else x
        arguments = tw.ReductionArguments(function, x, out, axis=axis, **more)
        yield pytest.param(tw.find_kernels(arguments, cc=90)[0], arguments, id=f"{function}-{shape}-{axis}")


each_usual_kernel = pytest.mark.parametrize(("kernel", "arguments"), list(usual_kernels()))


@each_usual_kernel
def test_the_usual_kernels_read_once_and_do_not_spill(kernel, arguments):
    assert arguments.function == "sum" or "held" in kernel.metadata.name
    for compiled in kernel.compile(arguments).live_form:
        used = nvrtc.resources(compiled.binary.log)
        assert (used.spill_store_bytes, used.stack_bytes) == (0, 0), compiled.binary.log


@pytest.mark.hopper
@each_usual_kernel
def test_the_occupancy_model_agrees_with_the_driver(kernel, arguments):
    for compiled in kernel.compile(arguments).live_form:
        function, used = compiled.function_on(Device("cuda", 0)), nvrtc.resources(compiled.binary.log)
        threads, shared = compiled.block[0], compiled.shared_bytes
        model = occupancy(registers=used.registers, shared_bytes=shared, threads=threads, barriers=used.barriers)
        assert function.max_active_blocks(threads, shared) == model.blocks


@pytest.mark.parametrize("shape", [(4096, 768), (1024, 4096), (512, 8192), (1, 16384), (32, 16384)])
def test_aligned_rows_move_as_whole_vectors(shape):
    x, weight = tw.ArraySpec(shape, "bfloat16"), tw.ArraySpec(shape[1:], "bfloat16")
    for function in ("rms_norm", "layer_norm"):
        arguments = tw.ReductionArguments(function, x, x, axis=1, weight=weight, eps=1e-5)
        assert tw.find_kernels(arguments, cc=90)[0].metadata.name.endswith("_whole")


def test_a_gpu_without_clusters_loops_over_a_long_row():
    x = tw.ArraySpec((1024, 131072), "bfloat16")
    arguments = tw.ReductionArguments("softmax", x, x, axis=1)
    kernel = tw.find_kernels(arguments, cc=80)[0]
    assert kernel.metadata.design.cluster == 1 and kernel.compile(arguments).live_form
