"""The Hopper matmuls of 16-bit activations and quantized weights."""

import contextlib
import dataclasses
import itertools
import math
import re

import pytest
import torch

import tilewright as tw
from tilewright.driver import nvrtc
from tilewright.kernels import gemm

from support.catalog import case
from support.catalog_kernels import named
from support.compiled import assert_in_bounds, assert_lean
from support.matmuls import (
    Kind,
    assert_as_accurate,
    assert_equal,
    assert_wrote,
    exact,
    generator,
    options,
    ref_matmul,
)
from support.weights import NAMES, Coded

INT4, ZEROS, INT8 = Coded(), Coded(zero_points=True), Coded("int8", (1, 64), activations="float16")
FP8 = Coded("float8_e4m3fn", (1, -1))
CODED = [
    INT4,
    ZEROS,
    INT8,
    FP8,
    Coded(block=(1, 32), zero_points=True, activations="float16"),
    Coded(block=(1, 64), activations="float16"),
    Coded(block=(1, 96)),
    Coded(block=(1, -1), zero_points=True),
    Coded(block=None),
    Coded("int8", (1, -1)),
    Coded("float8_e4m3fn", (128, 128), activations="float16"),
    Coded("float8_e5m2", (1, 256)),
]
SMALL = "hopper_weights_16x64"
slow = pytest.mark.exhaustive


def cases(names, formats, quick):
    pairs = itertools.product(names, formats)
    return [case(name, x, quick=(name.removeprefix("hopper_weights_"), x) in quick) for name, x in pairs]


def check_linear(device, name, coded, m, n, k, layout="dense", **how):
    kind = coded.kind(device)
    (q, real), x = coded.weights(device, n, k, **how), kind.integers(m, k, layout="pitched")
    out = kind.out(m, n, dtype=torch.float32, layout=layout)
    tw.linear(x, q, out=out, kernel=name)
    assert_wrote(out, ref_matmul(x, real.T))


QUICK = [("8x64", INT4), ("16x128", INT8), ("128x128_cluster2", ZEROS)]


@pytest.mark.parametrize(("name", "coded"), cases(NAMES, (INT4, ZEROS, INT8), QUICK))
def test_each_config_in_the_simulator(name, coded):
    """K ends within a group, and takes a second round of scales. A block has several tiles."""
    rows = int(name.split("_")[2].split("x")[0])
    with tw.simulate(multiprocessors=2):
        check_linear("cpu", name, coded, min(rows + 3, 40), 270, 2100 if rows <= 16 else 1100)


@pytest.mark.hopper
@pytest.mark.parametrize(("name", "coded"), [(name, CODED[i % 4]) for i, name in enumerate(NAMES)], ids=str)
def test_each_config_on_a_gpu(name, coded):
    for shape in ((1, 14336, 1024), (3, 270, 4500), (333, 5000, 1100)):
        check_linear("cuda", name, coded, *shape)


@pytest.mark.parametrize("coded", [pytest.param(x, marks=[slow] * (x not in CODED[3:5]), id=str(x)) for x in CODED])
def test_each_format(hopper, coded):
    for k in (1, 601):
        check_linear(hopper, SMALL, coded, 5, 70, k)


@pytest.mark.parametrize("activations", ["bfloat16", pytest.param("float16", marks=slow)])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", *(pytest.param(x, marks=slow) for x in ("float8_e5m2", "int8"))])
def test_every_byte_keeps_its_value(hopper, dtype, activations):
    """NaN, infinity and subnormals too. Each has a channel of its own, and a place of its own in a fragment."""
    kind, codes = Kind(hopper, getattr(torch, activations)), torch.arange(256, dtype=torch.uint8)
    values = (codes[:, None] * torch.eye(32, dtype=torch.uint8).repeat(8, 1)).view(getattr(torch, dtype))
    q = tw.Quantized(values.to(hopper), torch.ones(256, 1, device=hopper), tw.QuantFormat(dtype, (1, -1)))
    result = tw.linear(kind.ones(2, 32), q, out_dtype="float32", kernel=SMALL)
    assert_equal(result, exact(codes.view(values.dtype)).expand(2, 256))


@slow
@pytest.mark.parametrize(
    ("layout", "dtype"), [("transposed", torch.bfloat16), ("stepped", torch.float16), ("offset", torch.float32)]
)
def test_scales_and_outputs_may_have_any_layout(hopper, layout, dtype):
    kind, (q, real) = ZEROS.kind(hopper), ZEROS.weights(hopper, 70, 1200, layout=layout, scales_dtype=dtype)
    x, out = kind.integers(5, 1200), kind.out(5, 70, layout=layout)
    assert_wrote(tw.linear(x, q, out=out, kernel=SMALL), ref_matmul(x, real.T))


@slow
@pytest.mark.parametrize("layout", ["odd_pitch", "offset", "stepped", "transposed"])
def test_activations_may_have_any_layout(hopper, layout):
    (q, real), x = INT4.weights(hopper, 70, 300), INT4.kind(hopper).integers(24, 300, layout=layout)
    name = SMALL if layout == "transposed" else "hopper_weights_32x128_any"
    assert_equal(tw.linear(x, q, kernel=name), ref_matmul(x, real.T))


@slow
def test_batches_of_weights_on_the_left(hopper):
    (q, real), x = ZEROS.weights(hopper, 2, 70, 320), ZEROS.kind(hopper).integers(2, 320, 24)
    assert_equal(tw.matmul(q, x, kernel=SMALL), ref_matmul(real, x))


def test_bias_swiglu_and_an_epilogue_after_a_split(hopper):
    kind, (q, real) = INT4.kind(hopper), INT4.weights(hopper, 140, 1088)
    x, bias, skip = kind.integers(5, 1088), kind.integers(140), kind.integers(5, 70)
    how = {"activation": "swiglu", "epilogue": lambda y, skip: y + skip, "epilogue_args": (skip,)}
    with tw.simulate() if hopper == "cpu" else contextlib.nullcontext():
        result = tw.linear(x, q, bias, out_dtype="float32", kernel="hopper_weights_8x128_split", **how)
    gate, up = (ref_matmul(x, real.T) + exact(bias)).chunk(2, -1)
    torch.testing.assert_close(exact(result), torch.nn.functional.silu(gate) * up + exact(skip), rtol=1e-5, atol=1e-4)


@slow
def test_bias_and_an_epilogue_follow_the_scales_of_channels(hopper):
    kind, (q, real) = FP8.kind(hopper), FP8.weights(hopper, 70, 160)
    x, bias, skip = kind.integers(20, 160), kind.integers(70), kind.integers(20, 70)
    expected = (ref_matmul(x, real.T) + exact(bias)).relu() + exact(skip)
    tw.linear(x, q, bias, activation="relu", epilogue=lambda y, z: y + z, epilogue_args=(skip,), out=skip, kernel=SMALL)
    assert_equal(skip, expected)


@slow
def test_the_result_may_be_quantized(hopper):
    (q, real), x = INT4.weights(hopper, 256, 256), INT4.kind(hopper).integers(5, 256)
    result = tw.linear(x, q, quantize=tw.QuantFormat("int8", (1, 128)))
    expected = tw.quantize(ref_matmul(x, real.T).float().to(hopper), result.format)
    assert torch.equal(result.values, expected.values) and torch.equal(result.scales, expected.scales)


@pytest.mark.parametrize("coded", [CODED[4], *(pytest.param(x, marks=slow) for x in CODED[:4])], ids=str)
@pytest.mark.parametrize("data", ["normal", "one-sided", "outliers"])
def test_accuracy(hopper, coded, data):
    """The result is in float32, so an error that rounding to 16 bits would hide shows."""
    kind = coded.kind(hopper)
    x, w = kind.normal(16, 2048, seed=1), kind.normal(64, 2048, seed=2).float()
    if data == "one-sided":
        x, w = x.relu() + 1, w + 0.5
    elif data == "outliers":
        x[:, ::97] *= 200
        w[::3, 5::301] *= 50
    q = tw.quantize(w, coded.format)
    real = exact(q.dequantize(out_dtype="float64"))
    result, expected = tw.linear(x, q, out_dtype="float32", kernel=SMALL), ref_matmul(x, real.T)
    assert (exact(result) - expected).norm() <= 2e-5 * expected.norm()
    assert_as_accurate(result.to(x.dtype), x.cpu() @ real.to(x.dtype).T, expected)


def test_a_zero_group_adds_nothing_and_nan_stays_in_its_row_or_channel(hopper):
    coded = CODED[4]
    (q, real), x = coded.weights(hopper, 70, 160), coded.kind(hopper).integers(5, 160)
    q.scales[3, 1], q.scales[9, 4], x[2, 7] = 0, math.nan, math.nan
    real[3, 32:64], real[9, 128:] = 0, math.nan
    assert_equal(tw.linear(x, q, out_dtype="float32", kernel=SMALL), ref_matmul(x, real.T))


@slow
def test_a_row_has_the_same_bits_in_any_batch(hopper):
    kind = INT4.kind(hopper)
    x, q = kind.normal(100, 1024, seed=3), tw.quantize(kind.normal(130, 1024, seed=4), INT4.format)
    with options(batch_invariant=True):
        whole = tw.linear(x, q, out_dtype="float32")
        for rows in (x[:1], x[:20], kind.integers(3, 1024, layout="odd_pitch").copy_(x[:3])):
            assert torch.equal(tw.linear(rows, q, out_dtype="float32"), whole[: len(rows)])


@pytest.mark.hopper
@pytest.mark.parametrize("n", [14336, 1024])
def test_a_graph_replays_with_new_values_and_takes_no_copy_of_the_weights(n):
    kind, (q, real) = INT4.kind("cuda"), INT4.weights("cuda", n, 2048)
    x, out, graph = kind.ones(16, 2048), kind.out(16, n, dtype=torch.float32), torch.cuda.CUDAGraph()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.graph(graph):
        tw.linear(x, q, out=out)
    assert torch.cuda.max_memory_allocated() - before < q.values.nbytes
    x.copy_(kind.integers(16, 2048))
    q.scales *= 2
    graph.replay()
    assert_wrote(out, ref_matmul(x, 2 * real.T))


@pytest.mark.hopper
@slow
def test_no_access_is_out_of_bounds(tmp_path):
    script = """
q = tw.quantize(ones(270, 1056), tw.QuantFormat("int4", (1, 128), zero_points=True))
run_all(lambda: tw.GemmArguments(ones(21, 1056), q.mT, ones(21, 270), bias=ones(270)), "hopper_weights")
"""
    assert_in_bounds(script, tmp_path)


LEAN = [("16x128", INT4), ("64x128", INT4), ("16x64", ZEROS), ("160x128_cluster2", ZEROS), ("32x128", FP8)]


@pytest.mark.parametrize(("name", "coded"), cases(NAMES, CODED[:6], LEAN))
def test_nothing_spills_or_is_serialized(name, coded):
    bias = tw.ArraySpec((14336,), coded.activations)
    arguments = coded.stand_ins(64, 14336, 4096, bias=bias, activation="gelu")
    compiled = named(arguments, name, cc=90).compile(arguments).live_form[0]
    assert_lean(compiled)
    used = nvrtc.resources(compiled.binary.log)
    fit = tw.driver.occupancy(registers=used.registers, shared_bytes=compiled.shared_bytes, threads=compiled.block[0])
    assert fit.blocks == (2 if "x64" in name else 1)


@pytest.mark.parametrize(
    ("shape", "keywords", "start", "splits"),
    [
        ((1, 14336, 4096), {}, "8x", False),
        ((16, 14336, 4096), {}, "16x", False),
        ((64, 14336, 4096), {}, "64x", False),
        ((4096, 14336, 4096), {}, "128x", False),
        ((16, 4096, 14336), {}, "16x", True),
        ((16, 28672, 4096), {"activation": "swiglu"}, "16x", True),
    ],
)
def test_the_choice_of_kernel(shape, keywords, start, splits):
    for coded in (INT4, FP8):
        name = tw.find_kernels(coded.stand_ins(*shape, **keywords), cc=90)[0].metadata.name
        assert name.startswith(f"hopper_weights_{start}") and name.endswith("split") == splits


def test_weights_that_it_cannot_take_go_elsewhere_with_a_reason():
    for arguments, words in (
        (Coded(block=(1, 48)).stand_ins(16, 256, 384), "48 long in K"),
        (INT4.stand_ins(16, 256, 200), "divisible|align"),
    ):
        explanation = tw.explain(arguments, cc=90)
        assert "weights" not in explanation.chosen.metadata.name
        assert re.search(words, explanation.reasons[SMALL])


OWN = gemm.Composition(
    (64, 16, 128),
    gemm.AsyncCyclic(),
    gemm.AsyncCyclic(),
    gemm.Multistage(3),
    gemm.DequantizingTile(bits=8),
    accumulator=gemm.DequantizingAccumulator,
)
WIDENING = {"a": gemm.SyncCyclic(), "mainloop": gemm.SingleStage(), "tile": gemm.WgmmaTile(), "stage_dtype": "bfloat16"}


@tw.kernel
def own(composition, scaled, w, x, scales, out):
    of_a, of_b = (gemm.Scales(scales, block) if block else None for block in scaled or (None, None))
    composition.multiply(gemm.StridedReader(w), gemm.StridedReader(x), out, scales=scaled and (of_a, of_b))


def launch_own(device, composition, scaled):
    kind, (q, real) = INT8.kind(device), INT8.weights(device, 70, 320)
    x, out = kind.integers(20, 320), kind.out(70, 20, dtype=torch.float32)
    own.launch(composition, scaled, q.values, x, q.scales, out, grid=2, block=composition.threads)
    assert_wrote(out, ref_matmul(real, x.T))


@slow
@pytest.mark.parametrize("mainloop", [gemm.Multistage(3), gemm.PingPong(3)], ids=str)
def test_the_tile_runs_under_another_mainloop(hopper, mainloop):
    launch_own(hopper, dataclasses.replace(OWN, mainloop=mainloop), (INT8.block, None))


@pytest.mark.parametrize(
    ("changes", "scaled", "words"),
    [
        ({"tile": gemm.DequantizingTile()}, ((1, 64), None), "4 bits need uint8"),
        ({"block": (128, 16, 128)}, ((1, 64), None), "M must be 64"),
        ({"accumulator": gemm.PlainAccumulator}, None, "accumulator=DequantizingAccumulator"),
        (WIDENING | {"b": gemm.SyncCyclic()}, ((1, 128), None), "a DequantizingTile"),
        ({}, None, r"needs multiply\(scales="),
        ({}, ((1, 48), None), "a multiple of 32 along K"),
        ({}, (None, (1, 64)), "scales only a"),
    ],
)
def test_components_that_do_not_fit_are_refused(changes, scaled, words):
    with tw.simulate(), pytest.raises(tw.CompileError, match=words):
        launch_own("cpu", dataclasses.replace(OWN, **changes), scaled)


@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=slow)])
def test_wgmma_multiplies_one_float8_by_the_other(hopper, order):
    mixed = gemm.Composition((64, 32, 64), gemm.SyncCyclic(), gemm.SyncCyclic(), gemm.SingleStage(), gemm.WgmmaTile())

    @tw.kernel
    def multiply(a, b, out):
        mixed.multiply(gemm.StridedReader(a), gemm.StridedReader(b), out)

    dtypes = (torch.float8_e4m3fn, torch.float8_e5m2)[::order]
    a, b = (torch.randint(-3, 4, (64, 64), generator=generator()).to(x).to(hopper) for x in dtypes)
    multiply.launch(a, b, out := Kind(hopper).out(64, 64), grid=4, block=mixed.threads)
    assert_wrote(out, ref_matmul(a, b.T))
