"""Each config that quantizes: its result, what the compiler makes of it, and compute-sanitizer's verdict."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright import ArraySpec, QuantFormat

from support.compiled import assert_in_bounds, assert_lean
from support.matmuls import Kind, assert_wrote, exact
from support.quantizing import assert_guards_stand, assert_quantizes, assert_stands_for, guarded

BLOCKS, ROWS = QuantFormat("float8_e4m3fn", (1, 128)), QuantFormat("float8_e4m3fn", (1, -1))
GROUPS = QuantFormat("int4", (1, 96), zero_points=True)


def arguments(norm, x, q, weight, summed):
    inputs = {"weight": weight, "eps": 0.125} if norm else {}
    inputs |= {"add_rms_norm": {"residual": x}, "layer_norm": {"bias": weight}}.get(norm, {})
    return tw.QuantizeArguments(x, (q, summed) if norm == "add_rms_norm" else q, norm=norm, **inputs)


def imagined(norm, fmt, shape=(4096, 8192), dtype="bfloat16"):
    scales, zeros = (ArraySpec(fmt.scales_shape(shape), x) for x in ("float32", "uint8"))
    values = ArraySpec(fmt.values_shape(shape), fmt.storage)
    q = tw.Quantized(values, scales, fmt, zero_points=zeros if fmt.zero_points else None)
    return arguments(norm, ArraySpec(shape, dtype), q, ArraySpec(shape[-1:], dtype), ArraySpec(shape, dtype))


def check(kind, norm, fmt, name):
    """Runs a kernel on rows that fill it but for a tail, or that take it three steps."""
    (kernel,) = tw.find_kernels(imagined(norm, fmt, (8, 32)), filter=lambda x: x.name == name, cc=90)
    size = kernel.metadata.design.tile[1] * (1 if "held" in name else 3) // 32 * 32 - (32 if "whole" in name else 3)
    x, weight = kind.integers(5, size := max(size, 29 + 3 * ("whole" in name))), kind.normal(size, seed=1)
    x *= kind.normal(5, size, seed=2)
    q, summed = guarded(kind, fmt, x.shape), kind.out(5, size)
    given = arguments(norm, x, q, weight, summed)
    tw.find_kernels(given, filter=lambda x: x.name == name)[0].run(given)
    assert_guards_stand(q.values, q.scales, q.zero_points)
    if norm is None:
        assert_quantizes(q, x)
    elif norm == "layer_norm":
        assert_stands_for(q, F.layer_norm(exact(x), (size,), exact(weight), exact(weight), 0.125))
    else:
        assert_wrote(summed, x + x)
        assert_stands_for(q, F.rms_norm(exact(x + x), (size,), exact(weight), 0.125))


QUICK = {
    (None, BLOCKS, "quantize_along_split_256x4_whole"),
    (None, ROWS, "quantize_along_held_256x4_whole"),
    (None, GROUPS, "quantize_along_split_32x3_whole"),
    ("add_rms_norm", BLOCKS, "quantize_along_held_128x4_whole"),
    ("add_rms_norm", ROWS, "quantize_along_looped_32x3_whole"),
    ("layer_norm", ROWS, "quantize_along_held_64x3_whole"),
    ("layer_norm", GROUPS, "quantize_along_looped_32x4_whole"),
}
EVERY = [
    (norm, fmt, kernel.metadata.name)
    for norm in (None, "add_rms_norm", "layer_norm")
    for fmt in (BLOCKS, ROWS, GROUPS)
    for kernel in tw.find_kernels(imagined(norm, fmt, (8, 32)), cc=90)
]
each_config = pytest.mark.parametrize(
    ("norm", "fmt", "name"),
    [pytest.param(*x, marks=() if x in QUICK else pytest.mark.exhaustive) for x in EVERY],
    ids=str,
)


def test_the_quick_configs_exist():
    assert QUICK.issubset(EVERY)


@each_config
def test_a_config_is_right(hopper, norm, fmt, name):
    check(Kind(hopper, torch.bfloat16), norm, fmt, name)


@each_config
def test_a_config_does_not_spill(norm, fmt, name):
    (kernel,) = tw.find_kernels(given := imagined(norm, fmt, (8, 32)), filter=lambda x: x.name == name, cc=90)
    for compiled in kernel.compile(given).live_form:
        assert_lean(compiled)


@pytest.mark.parametrize(("fmt", "cc"), [(BLOCKS, 90), (ROWS, 90), (BLOCKS, 80)], ids=str)
def test_activations_take_one_launch_of_whole_lines_with_pdl(fmt, cc):
    kernel = tw.find_kernels(given := imagined(None, fmt), cc=cc)[0]
    (compiled,) = kernel.compile(given).live_form
    assert kernel.metadata.name.endswith("x4_whole") and "looped" not in kernel.metadata.name
    assert ("griddepcontrol.wait" in compiled.source.text) == (cc == 90)


def test_a_saved_artifact_serves_other_sizes_and_no_other_format():
    kind, fmt = Kind("cpu", torch.bfloat16), QuantFormat("float8_e4m3fn", (128, 128))
    kernel = tw.find_kernels(first := tw.QuantizeArguments(kind.ones(2, 16), guarded(kind, fmt, (2, 16))))[0]
    artifact, x = tw.Artifact.load(bytes(kernel.compile(first))), kind.normal(130, 144, seed=1)
    kernel.run(tw.QuantizeArguments(x, q := guarded(kind, fmt, x.shape)), artifact)
    assert_quantizes(q, x)
    assert "it is for quantize with" in str(kernel.supports(tw.QuantizeArguments(x, guarded(kind, ROWS, x.shape))))


MEMCHECK = """
for size in (416, 77):
    x = ones(37, size)
    for dtype, block in (("float8_e4m3fn", (1, 128)), ("int8", (1, -1)), ("int8", (16, 16)), ("int4", (-1, 1))):
        fmt = tw.QuantFormat(dtype, block, zero_points=dtype == "int4")
        (q := tw.quantize(x, fmt)).dequantize()
        if block[0] == 1:
            tw.add_rms_norm(x, x, x[0].clone(), quantize=fmt)
torch.cuda.synchronize()
"""


@pytest.mark.hopper
@pytest.mark.exhaustive
def test_no_access_is_out_of_bounds(tmp_path):
    assert_in_bounds(MEMCHECK, tmp_path)
