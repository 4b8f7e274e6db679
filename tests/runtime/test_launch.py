"""The arguments of `kernel.launch`."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import lang

from support.matmuls import Kind, assert_equal, assert_untouched, assert_wrote, exact, options, refused


@tw.kernel
def scale(factor: float, x: lang.Tensor, y: lang.Tensor, shift: lang.Constant[int] = 0) -> None:
    i = lang.block_index() * 32 + lang.thread_index()
    if i < y.shape[0]:
        y[i] = factor * x[i] + shift


SHAPES = {"grid": 2, "block": 32}


def test_numbers_are_run_time_values_and_constants_are_not(device, tmp_path):
    kind = Kind(device)
    for shift in (0, 1):
        scale.launch(1.0, kind.integers(40), kind.out(40), shift, **SHAPES)
    with options(cache_dir=tmp_path, on_compile="error"):
        for factor, shift in [(2.5, 0), (3, 1), (True, 0), (np.float32(4), 1)]:
            x, y = kind.integers(40), kind.out(40)
            scale.launch(factor, x, y, shift, **SHAPES)
            assert_wrote(y, float(factor) * exact(x) + shift)
        with refused(RuntimeError, "the kernel scale .*not in the cache"):
            scale.launch(1.0, x, y, 2, **SHAPES)


def test_only_written_tensors_change_version_and_an_empty_grid_writes_nothing(device):
    kind = Kind(device)
    for _ in range(2):
        x, y = kind.integers(40), kind.out(40)
        before = x._version, y._version + 1
        scale.launch(2.0, x, y, grid=0, block=32)
        assert_untouched(y)
        scale.launch(2.0, x, y, **SHAPES)
        assert (x._version, y._version) == before


@pytest.mark.parametrize(
    ("keywords", "builtin", "words"),
    [
        ({"grid": 1.5}, TypeError, "^grid is 1.5"),
        ({"grid": ()}, TypeError, r"^grid is \(\)"),
        ({"grid": -1}, ValueError, "^grid is -1"),
        ({"grid": (1, 1, 1, 1)}, ValueError, "^grid is .*one to three"),
        ({"grid": (1, 65536)}, ValueError, "grid .*beyond the limit"),
        ({"grid": 2**31}, ValueError, "grid .*beyond the limit"),
        ({"block": 0}, ValueError, "^block is 0"),
        ({"block": (32, 33)}, ValueError, "^block is .*1024 threads"),
        ({"block": None}, TypeError, "^block is None"),
        ({"cluster": 4}, ValueError, "not a whole number of clusters"),
        ({"grid": 16, "cluster": 16}, ValueError, "^cluster is .*the limit is 8"),
        ({"stream": "default"}, TypeError, "^stream is a str"),
    ],
    ids=str,
)
def test_bad_shapes_and_streams(device, keywords, builtin, words):
    kind = Kind(device)
    x, y = kind.integers(40), kind.out(40)
    scale.launch(2.0, x, kind.out(40), **SHAPES)
    for _ in range(2):
        with refused(builtin, words):
            scale.launch(2.0, x, y, **SHAPES | keywords)
    assert_untouched(y)


@pytest.mark.parametrize(
    ("arguments", "builtin", "words"),
    [
        (lambda x, y: (2.0, x), TypeError, "^the kernel scale: missing .*'y'"),
        (lambda x, y: (2.0, x, y, 0, 0), TypeError, "^the kernel scale: too many"),
        (lambda x, y: (x, x, y), TypeError, "^factor is annotated float"),
        (lambda x, y: ("2", x, y), TypeError, "^factor is annotated float"),
        (lambda x, y: (2.0, 3.0, y), TypeError, "^x is annotated Tensor"),
        (lambda x, y: (2.0, [1.0] * 40, y), TypeError, "^x is annotated Tensor"),
        (lambda x, y: (2.0, x, y, x), TypeError, "^`shift` is an array"),
        (lambda x, y: (2.0, np.ones(40, np.float32), y), TypeError, "y is from PyTorch and x from NumPy"),
        (lambda x, y: (2.0, x.clone().requires_grad_(), y), RuntimeError, "^x needs a gradient"),
        (lambda x, y: (2.0, x, y[:1].expand(40)), ValueError, "writes to y, whose elements overlap"),
    ],
)
def test_bad_arguments(device, arguments, builtin, words):
    kind = Kind(device)
    x, y = kind.integers(40), kind.out(40)
    for _ in range(2):
        with refused(builtin, words):
            scale.launch(*arguments(x, y), **SHAPES)
        assert_untouched(y)
        scale.launch(2.0, x, kind.out(40), **SHAPES)


def test_a_read_only_array_may_be_read_and_not_written():
    frozen, y = np.ones(40, np.float32), np.zeros(40, np.float32)
    frozen.flags.writeable = False
    for _ in range(2):
        with refused(ValueError, "writes to y, which is read-only"):
            scale.launch(2.0, y, frozen, **SHAPES)
        scale.launch(2.0, frozen, y, **SHAPES)
        assert (frozen == 1).all() and (y == 2).all()


def test_what_is_not_a_kernel_and_a_kernel_called_directly():
    with refused(TypeError, "a kernel is a plain Python function"):
        tw.kernel(print)
    with refused(TypeError, r"scale\.launch"):
        scale(2.0, np.ones(4), np.ones(4))


@pytest.mark.gpu
def test_an_explicit_stream():
    x, y, side = torch.ones(40, device="cuda"), torch.zeros(40, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    for value, stream in enumerate((side, side, side.cuda_stream), 2):
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            x.fill_(value)
        scale.launch(2.0, x, y, **SHAPES, stream=stream)
        side.synchronize()
        assert_equal(y, torch.full((40,), 2 * value))
