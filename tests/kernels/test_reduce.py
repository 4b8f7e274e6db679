"""Every design of the reduction family, with every function, at sizes that leave each of its steps ragged."""

import itertools

import pytest
import torch

import tilewright as tw
from tilewright.arrays.view import Device
from tilewright.catalog.registry import candidates
from tilewright.driver import nvrtc, occupancy

from support.products import Kind
from support.rows import REFERENCES, Problem

ROWWISE = ("softmax", "layer_norm", "add_rms_norm", "norm_backward", "log_softmax_backward", "log_softmax")


def designs(function, across, device="cuda"):
    x = tw.ArraySpec((64, 64), "bfloat16", device=device)
    out = x if function == "softmax" else tw.ArraySpec((64,), "bfloat16", device=device)
    arguments = tw.ReductionArguments(function, x, out, axis=int(not across))
    return [kernel._task.design for kernel in candidates(arguments).everything]


def cases(device):
    """Designs and functions take turns, so that the quick cases have each of both."""
    every = [*designs("softmax", False, device), *designs("softmax", True, device)]
    turns = {False: itertools.cycle(ROWWISE), True: itertools.cycle(REFERENCES)}
    for number, design in enumerate(every):
        quick = [next(turns[design.loops]) for _ in range(3 if device == "cpu" else 1)]
        for function in REFERENCES if design.loops else ROWWISE:
            is_quick = function in quick and (design.loops or design.depth != 3 or number % 2)
            marks = [] if is_quick else [pytest.mark.exhaustive]
            yield pytest.param(design, function, marks=marks, id=f"{design.name}-{function}")


def check(design, function, kind):
    """A looped design gets several steps and a part of one. Each also gets less than a line for every thread."""
    uneven = 0 if design.mode == "whole" else 3
    longest = design.elements_per_step * (3 if design.loops else 1) - 8 * (design.elements_per_step > 8)
    for size in longest, min(longest, 16):
        size, rows = max(size - (3 if design.across else uneven), 2), design.rows_per_block + 1
        size = size if design.across or uneven else -(-size // design.lanes) * design.lanes
        size *= 171 if design.splits and design.threads == 1 else 1  # enough for several parts
        rows = design.rows_per_block + 16 + uneven if design.across else rows + 2 * (design.mode == "ragged")
        problem = Problem(function, kind, rows, size, design.across)
        (kernel,) = tw.find_kernels(problem.arguments, filter=lambda x: x.name == f"reduction_{design.name}")
        problem.check(kernel)


@pytest.mark.parametrize(("design", "function"), list(cases("cuda")))
def test_a_design_for_the_gpu(hopper, design, function):
    check(design, function, Kind(hopper, torch.bfloat16))


@pytest.mark.parametrize(("design", "function"), list(cases("cpu")))
def test_a_design_for_the_host(design, function):
    check(design, function, Kind("cpu", torch.float32))


def usual_kernels():
    """Those chosen for the shapes of models."""
    for function, shape, axis in [
        ("sum", (16384, 8192), 1),
        ("sum", (16384, 8192), 0),
        ("sum", (32768, 30522), 0),
        ("softmax", (32768, 4096), 1),
        ("softmax", (1024, 131072), 1),
        ("log_softmax", (16384, 50257), 1),
        ("layer_norm", (131072, 768), 1),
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
    for compiled in kernel.compile(arguments)._loaded:
        used = nvrtc.resources(compiled.binary.log)
        assert (used.spill_store_bytes, used.stack_bytes) == (0, 0), compiled.binary.log


@pytest.mark.hopper
@each_usual_kernel
def test_the_occupancy_model_agrees_with_the_driver(kernel, arguments):
    for compiled in kernel.compile(arguments)._loaded:
        function, used = compiled.function_on(Device("cuda", 0)), nvrtc.resources(compiled.binary.log)
        threads, shared = compiled.block[0], compiled.shared_bytes
        model = occupancy(registers=used.registers, shared_bytes=shared, threads=threads, barriers=used.barriers)
        assert function.max_active_blocks(threads, shared) == model.blocks


def test_a_gpu_without_clusters_loops_over_a_long_row():
    x = tw.ArraySpec((1024, 131072), "bfloat16")
    arguments = tw.ReductionArguments("softmax", x, x, axis=1)
    kernel = tw.find_kernels(arguments, cc=80)[0]
    assert kernel.metadata.design.cluster == 1 and kernel.compile(arguments)._loaded
