"""What the tests know of the catalog."""

import itertools
from typing import NamedTuple

import pytest

import tilewright as tw

from support.matmuls import options


def names_for(dtype, cc=90):
    """The matmuls that a GPU has for aligned operands of that dtype, with K contiguous."""
    x = tw.ArraySpec((256, 256), dtype)
    return sorted(kernel.metadata.name for kernel in tw.find_kernels(tw.GemmArguments(x, x.T, x), cc=cc))


GPU_MATMULS = names_for("bfloat16")
EVERY_GPU_MATMUL = sorted({*GPU_MATMULS, *names_for("float32"), *names_for("float64"), *names_for("int8")})


def first_named(*words, without=None):
    """The first of `GPU_MATMULS` that has all these words in its name."""
    return next(x for x in GPU_MATMULS if all(word in x for word in words) and not (without and without in x))


class Variant(NamedTuple):
    """`layout` has "n" for row-major or "t" for column-major for a, b and out. Each test knows what `fusion` names."""

    dtype: str
    layout: str
    fusion: str = "none"
    out_dtype: str | None = None

    def suits(self, name, cc=90):
        """Whether that matmul takes it, with TF32 allowed."""
        gated = self.fusion == "swiglu"
        shapes = (256, 256), (256, 256), (256, 256 >> gated)
        a, b, out = map(matrix, shapes, (self.dtype, self.dtype, self.out_dtype or self.dtype), self.layout)
        args = tw.GemmArguments(a, b, out, activation="swiglu" if gated else None)
        return bool(tw.find_kernels(args, cc=cc, filter=lambda metadata: metadata.name == name))

    def __str__(self):
        return "-".join(filter(None, self))


def matrix(shape, dtype, letter="n"):
    return tw.ArraySpec(shape, dtype, (shape[1], 1) if letter == "n" else (1, shape[0]))


def sampled(preferred, others, count=1):
    """Each matmul with each variant that it takes, and whether that is one of its `count` turns at `preferred`."""
    with options(allow_tf32=True):
        for number, name in enumerate(EVERY_GPU_MATMUL):
            turn = number * count % len(preferred)
            variants = dict.fromkeys(itertools.chain(preferred[turn:], preferred[:turn], others))
            suiting = [x for x in variants if x.suits(name)]
            assert suiting, f"no test runs {name}"
            yield from ((name, x, rank < count) for rank, x in enumerate(suiting))


def case(*values, quick, marks=()):
    """A test's parameters, left to the exhaustive run unless `quick`."""
    return pytest.param(*values, marks=[*marks, *[pytest.mark.exhaustive] * (not quick)], id="-".join(map(str, values)))
