"""Exact data, guarded arrays and child processes for the tests of matmuls.

Small integers multiply and add exactly in float32, so a right kernel equals the float64 product rounded once.
"""

import contextlib
import itertools
import math
import os
import subprocess
import sys
import textwrap
from typing import NamedTuple

import pytest
import torch

import tilewright as tw

# Every tile has a tail, 16-bit rows are 16-byte aligned, and K is long enough for the Hopper kernel to be chosen.
M, N, K = 136, 200, 136

GUARD = -96  # exact in every signed dtype
LAYOUTS = ("pitched", "odd_pitch", "offset", "stepped", "transposed")

_MARGIN = 256
_seeds = itertools.count()


class Kind(NamedTuple):
    """Makes tensors of one dtype on one device."""

    device: str
    dtype: torch.dtype = torch.float32

    def integers(self, *shape, layout="dense", dtype=None):
        """Values from -3 to 3, new at each call. Floats lie among NaNs, so that a stray read shows."""
        dtype = dtype or self.dtype
        values = torch.randint(-3 if dtype.is_signed else 0, 4, shape, generator=generator())
        return self._among(math.nan if dtype.is_floating_point else 99, shape, layout, dtype).copy_(values.to(dtype))

    def out(self, *shape, layout="dense", dtype=None):
        """An output full of `GUARD`, with more of it all around."""
        return self._among(GUARD, shape, layout, dtype or self.dtype)

    def ones(self, *shape):
        return torch.ones(shape, dtype=self.dtype, device=self.device)

    def normal(self, *shape, seed):
        return torch.randn(shape, dtype=torch.float64, generator=generator(seed)).to(self.dtype).to(self.device)

    def _among(self, filler, shape, layout, dtype):
        axes = list(reversed(range(len(shape))))
        if layout == "transposed":
            axes[:2] = reversed(axes[:2])
        strides, step = [0] * len(shape), 2 if layout == "stepped" else 1
        for axis in axes:
            strides[axis], step = step, step * max(shape[axis], 1)
            if axis == axes[0] and layout in ("pitched", "odd_pitch"):
                step = step // 16 * 16 + (16 if layout == "pitched" else 19)
        buffer = torch.full((step + 2 * _MARGIN,), float(filler), device=self.device).to(dtype)
        return buffer.as_strided(shape, strides, _MARGIN + (layout == "offset"))

    def __str__(self):
        return f"{self.device}-{str(self.dtype).removeprefix('torch.')}"


def kinds(*dtypes, gpu_only=()):
    """Runs a test with a `kind` for each dtype on each device."""
    cases = [pytest.param(Kind("cpu", dtype)) for dtype in dtypes]
    cases += [pytest.param(Kind("cpu", dtype), marks=pytest.mark.exhaustive) for dtype in gpu_only]
    cases += [pytest.param(Kind("cuda", dtype), marks=pytest.mark.gpu) for dtype in (*dtypes, *gpu_only)]
    return pytest.mark.parametrize("kind", cases, ids=str)


# float32 takes the portable kernel everywhere, and bfloat16 the Hopper one where there is one.
each_kernel = kinds(torch.float32, gpu_only=[torch.bfloat16])


def generator(seed=None):
    return torch.Generator().manual_seed(next(_seeds) if seed is None else seed)


def exact(x):
    """A float64 copy on the host."""
    return x.detach().cpu().to(torch.float64, copy=True)


def ref_matmul(a, b):
    return exact(a) @ exact(b)


def assert_equal(result, expected):
    """`result` is `expected` rounded to its dtype."""
    torch.testing.assert_close(exact(result), exact(expected.to(result.dtype)), rtol=0, atol=0, equal_nan=True)


def assert_as_accurate(ours, theirs, expected):
    our_error, their_error = exact(ours) - expected, exact(theirs) - expected
    assert our_error.abs().max() <= 2 * their_error.abs().max()
    assert our_error.norm() <= 2 * their_error.norm()


def assert_wrote(out, expected):
    """An array from `Kind.out` holds `expected`, and nothing around it has changed."""
    assert_equal(out, expected)
    whole = exact(out._base)
    whole.as_strided(out.shape, out.stride(), out.storage_offset()).fill_(GUARD)
    assert (whole == GUARD).all(), "memory around the output has changed"


def assert_untouched(out):
    assert (exact(out._base) == GUARD).all(), "a refused call has written to the output"


def check_matmul(kind, a, b, layout="dense"):
    """Checks `a @ b` on a new layout, and again on the warm path with another output."""
    expected = ref_matmul(a, b)
    for _ in range(2):
        out = kind.out(*expected.shape, layout=layout)
        assert tw.matmul(a, b, out=out) is out
        assert_wrote(out, expected)


def unseen_identity():
    """An epilogue with a key of its own, so that no call with it has been planned. Its binary is always the same."""
    tag = next(_seeds) + 1
    return lambda acc: acc if tag else None


@contextlib.contextmanager
def refused(builtin, words):
    """Expects an error that is both ours and of the builtin class."""
    with pytest.raises(builtin, match=words) as caught:
        yield caught
    assert isinstance(caught.value, tw.Error)


@contextlib.contextmanager
def options(**values):
    """Sets `tw.options` for a while."""
    try:
        for name, value in values.items():
            setattr(tw.options, name, value)
        yield
    finally:
        for name in values:
            setattr(tw.options, name, None)


def start_python(script, *arguments, **variables):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def output_of(process):
    """What a process prints. It must succeed."""
    try:
        output, errors = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run_python(script, *arguments, **variables):
    return output_of(start_python(script, *arguments, **variables))
