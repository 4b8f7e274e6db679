"""Compiles the first choice of every family of kernels. `.ci/check_dependencies.py` runs this with each NVRTC."""

import pytest

import tilewright as tw
from tilewright import ArraySpec

from support.compiled import assert_lean

X, W, OUT = (ArraySpec(shape, "bfloat16") for shape in [(4096, 2048), (1024, 2048), (4096, 1024)])
FP8_ROWS, FP8_TILES = (tw.QuantFormat("float8_e4m3fn", (rows, 128)) for rows in (1, 128))


def quantized(like, fmt):
    (rows, columns), (height, width) = like.shape, fmt.block
    values = ArraySpec((rows, columns // 2), "uint8") if fmt.dtype == "int4" else ArraySpec(like.shape, fmt.dtype)
    return tw.Quantized(values, ArraySpec((rows // height, columns // width), "float32"), fmt)


def channels_last(batch, channels, side):
    return ArraySpec((batch, channels, side, side), "bfloat16", (side * side * channels, 1, side * channels, channels))


FAMILIES = {
    "dense": lambda: tw.GemmArguments(X, W.T, OUT, activation="gelu"),
    "split": lambda: tw.GemmArguments(*(ArraySpec(x, "bfloat16") for x in [(64, 65536), (65536, 64), (64, 64)])),
    "float32": lambda: tw.GemmArguments(*(ArraySpec((512, 512), "float32") for _ in range(3))),
    "scaled": lambda: tw.GemmArguments(quantized(X, FP8_ROWS), quantized(W, FP8_TILES).mT, OUT),
    "int4": lambda: tw.GemmArguments(X, quantized(W, tw.QuantFormat("int4", (1, 128))).mT, OUT),
    "grouped": lambda: tw.GroupedArguments(X, ArraySpec((8, 2048, 1024), "bfloat16"), ArraySpec((8,), "int32"), OUT),
    "conv": lambda: tw.ConvArguments(*(channels_last(n, 128, side) for n, side in [(64, 30), (128, 3), (64, 28)])),
    "elementwise": lambda: tw.ElementwiseArguments(X, X, X),
    "fill": lambda: tw.FillArguments(X),
    "reduction": lambda: tw.ReductionArguments("softmax", X, X, axis=-1),
    "quantize": lambda: tw.QuantizeArguments(X, quantized(X, FP8_ROWS)),
}


def launches(family, cc):
    arguments = FAMILIES[family]()
    return tw.find_kernels(arguments, cc=cc)[0].compile(arguments).live_form


@pytest.mark.parametrize("family", FAMILIES)
def test_on_hopper_the_next_kernel_is_signalled_only_after_the_wait_for_the_previous(family):
    for compiled in launches(family, 90):
        assert_lean(compiled)
        source = compiled.source.text
        assert 0 <= source.find("griddepcontrol.wait") < source.find("griddepcontrol.launch_dependents")


@pytest.mark.compiler
@pytest.mark.exhaustive
@pytest.mark.parametrize("cc", [80, 89, 100, 120])
@pytest.mark.parametrize("family", FAMILIES)
def test_other_gpus(family, cc):
    assert all(compiled.binary.image.startswith(b"\x7fELF") for compiled in launches(family, cc))
