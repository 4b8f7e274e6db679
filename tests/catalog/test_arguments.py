"""Arguments, stand-ins and metadata."""

import operator
import types

import numpy
import pytest
import torch

import tilewright as tw
from tilewright.catalog.metadata import capability

from support.matmuls import refused

MAKERS = {
    "torch": lambda *shape: torch.empty(shape, dtype=torch.float16),
    "numpy": lambda *shape: numpy.empty(shape, "float16"),
    "spec": lambda *shape: tw.ArraySpec(shape, "float16"),
    "meta": lambda *shape: torch.empty(shape, dtype=torch.float16, device="meta"),
}
SQUARE = tw.ArraySpec((16, 16), "float16")


def layouts(args):
    return {name: (str(x.dtype), x.shape, x.strides) for name, x in args.operands.items()}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_arrays_and_stand_ins_give_the_same_operands(make):
    matmul = tw.GemmArguments(make(3, 8, 16), make(24, 16).T, out=make(3, 8, 24))
    assert layouts(matmul) == {
        "a": ("float16", (24, 16), (16, 1)),
        "b": ("float16", (16, 24), (1, 16)),
        "out": ("float16", (24, 24), (24, 1)),
    }
    assert (matmul.m, matmul.n, matmul.k, matmul.batches, matmul.function) == (24, 24, 16, 1, None)
    total = tw.ElementwiseArguments(a=make(8, 16), b=make(16), out=make(8, 16))
    assert [strides for _, _, strides in layouts(total).values()] == [(16, 1), (0, 1), (16, 1)]
    assert total.function is operator.add
    assert layouts(tw.FillArguments(make(4, 2), 1.5)) == {"out": ("float16", (4, 2), (2, 1))}


def test_anything_with_a_shape_and_a_dtype_stands_in():
    x = types.SimpleNamespace(shape=[4, 6], dtype=numpy.dtype("int32"))
    assert layouts(tw.FillArguments(x)) == {"out": ("int32", (4, 6), (6, 1))}


@pytest.mark.parametrize("maker", ["spec", "meta"])
def test_stand_ins_do_not_run_even_after_arrays_like_them_have(launcher, maker):
    real = tw.FillArguments(torch.ones(8, dtype=torch.float16))
    kernel = tw.find_kernels(real)[0]
    kernel.run(real)
    with refused(ValueError, "stand-ins"):
        kernel.run(tw.FillArguments(MAKERS[maker](8)))


@pytest.mark.parametrize(
    ("build", "builtin", "words"),
    [
        (lambda: tw.ArraySpec(4, "float16"), TypeError, "sequence of integers"),
        (lambda: tw.ArraySpec((4, -1), "float16"), ValueError, "a size is -1"),
        (lambda: tw.ArraySpec((4,), "float17"), TypeError, "float17"),
        (lambda: tw.ArraySpec((4,), "float16", (1, 1)), ValueError, "must be as long"),
        (lambda: tw.ArraySpec((4,), "float16", device="tpu"), ValueError, "'cuda' or 'cpu'"),
        (lambda: tw.ArraySpec((2**40, 2**40), "float16"), ValueError, "more bytes than any memory"),
        (lambda: tw.GemmArguments(SQUARE, SQUARE, None), TypeError, "out is None"),
        (lambda: tw.GemmArguments(SQUARE, "b", SQUARE), TypeError, "b is of type str"),
        (lambda: tw.GemmArguments(SQUARE, MAKERS["spec"](8, 16), SQUARE), ValueError, "16 is not 8"),
        (lambda: tw.GemmArguments(SQUARE, SQUARE, MAKERS["spec"](16, 8)), ValueError, "out has shape"),
        (lambda: tw.GemmArguments(SQUARE, SQUARE, MAKERS["torch"](16, 16)), ValueError, "some on a GPU"),
        (lambda: tw.GemmArguments(SQUARE, SQUARE, SQUARE, divisibility=0), ValueError, "divisibility is 0"),
        (lambda: tw.GemmArguments(SQUARE, SQUARE, SQUARE, divisibility="8"), TypeError, "must be an integer"),
        (lambda: tw.GemmArguments(SQUARE, SQUARE, SQUARE, alignment={"c": 16}), ValueError, "operands are a, b, out"),
        (lambda: tw.TensorAttributes("float16", (1, 1)), ValueError, "at most one 1"),
        (lambda: tw.TensorAttributes("float16", (8, 1)), ValueError, "a 0 or a 1"),
        (lambda: tw.TensorAttributes("float16", (1,), alignment=24), ValueError, "power of two"),
        (lambda: tw.KernelMetadata("", object, {}), TypeError, "not empty"),
        (lambda: tw.KernelMetadata("k", object, {"a": "float16"}), TypeError, "TensorAttributes"),
        (lambda: tw.KernelMetadata("k", object, {}, architecture="sm_90"), ValueError, "its vendor too"),
    ],
)
def test_refusals(build, builtin, words):
    with refused(builtin, words):
        build()


@pytest.mark.parametrize(
    ("dtype", "divisibility", "alignment"), [("float16", 8, 16), ("float32", 1, 4), ("int8", 4, 4), ("float32", 6, 8)]
)
def test_the_default_alignment_follows_the_divisibility(dtype, divisibility, alignment):
    assert tw.TensorAttributes(dtype, (0, 1), divisibility).alignment == alignment


def test_the_metadata_of_a_hopper_matmul():
    kernel = tw.find_kernels(tw.GemmArguments(SQUARE, SQUARE.T, SQUARE), cc=90, filter=lambda x: x.design.cluster > 1)[
        0
    ]
    metadata = kernel.metadata
    assert (metadata.kernel_class, metadata.min_cc, metadata.targets) == (type(kernel), (9, 0), ("sm_90a", "simulator"))
    assert metadata.operands["b"] == tw.TensorAttributes("float16", (1, 0), 8, 16)
    assert len(metadata.design.tile) == 3 and metadata.design.stages > 1


@pytest.mark.parametrize("cc", [(9, 0), [9, 0], 90, 9.0, "9.0", "sm_90", "SM90", "sm_90a"])
def test_ways_to_write_a_compute_capability(cc):
    assert capability(cc, "cc") == (9, 0)


@pytest.mark.parametrize("cc", [9, 12, (9, 10), "9.10", "hopper", (9,), True, -90])
def test_what_is_no_compute_capability(cc):
    with refused(ValueError, "must be a compute capability"):
        capability(cc, "cc")


def test_a_stand_in_takes_a_librarys_device():
    assert [tw.ArraySpec((2,), "int8", device=x).device for x in ("cuda:0", torch.device("cpu"))] == ["cuda", "cpu"]
