"""Every grouped kernel of the catalog: its results, and what the compiler makes of it."""

import dataclasses

import pytest
import torch

import tilewright as tw
from tilewright.kernels import gemm

from support.compiled import assert_in_bounds, assert_lean
from support.grouped import ENDS, FP8_BLOCKS, FP8_ROWS, M, N, ends_on, operands, reference, scaled, swiglu
from support.matmuls import Kind, assert_equal, assert_wrote, exact, refused
from support.quantizing import assert_stands_for

QUICK = ("hopper_cooperative_128x256_cluster2", "hopper_pingpong_128x128_cluster2")


def stand_ins(fp8=False, by_k=True, dtype="bfloat16", groups=32, m=16384, n=2048, k=4096):
    def array(fmt, *shape):
        if not fp8:
            return tw.ArraySpec(shape, dtype)
        return tw.Quantized(tw.ArraySpec(shape, fmt.dtype), tw.ArraySpec(fmt.scales_shape(shape), "float32"), fmt)

    w = array(FP8_BLOCKS, groups, n, k).mT if by_k else array(FP8_BLOCKS, groups, k, n)
    ends, out, bias = tw.ArraySpec((groups,), "int32"), tw.ArraySpec((m, n), dtype), tw.ArraySpec((groups, n), dtype)
    return tw.GroupedArguments(array(FP8_ROWS, m, k), w, ends, out, bias=bias)


def each_kernel(*variants):
    """Runs a test with the `name` of each kernel for each of the keywords for `stand_ins`."""
    cases = [
        pytest.param(name, variant, id=f"{name}-{number}", marks=[pytest.mark.exhaustive] * (name not in QUICK))
        for number, variant in enumerate(variants)
        for name in (kernel.metadata.name for kernel in tw.find_kernels(stand_ins(**variant), cc=90))
    ]
    return pytest.mark.parametrize(("name", "variant"), cases)


@each_kernel({}, {"by_k": False}, {"fp8": True})
def test_ragged_groups(hopper, name, variant):
    kind = Kind(hopper, torch.bfloat16)
    x, w, ends = operands(kind, layout="transposed" if variant.get("by_k", True) else "dense")
    (rows, weights), bias, out = (x, w), kind.integers(len(ENDS), N), kind.out(M, N)
    if variant.get("fp8"):
        (x, rows), (w, weights) = scaled(kind, FP8_ROWS, M, 272), scaled(kind, FP8_BLOCKS, len(ENDS), N, 272)
        w, weights = w.mT, weights.mT
    assert_wrote(tw.grouped_matmul(x, w, ends, bias=bias, out=out, kernel=name), reference(rows, weights, ends, bias))


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["transposed", "dense", "fp8", "quantized result"])
def test_a_cluster_that_shares_no_weights_still_pairs_their_halves(hopper, variant):
    kind, name, fmt = Kind(hopper, torch.bfloat16), "hopper_cooperative_128x256_cluster2", None
    x, w, ends = operands(kind, n=768, layout="dense" if variant == "dense" else "transposed")
    rows, weights = x, w
    if variant == "fp8":
        (x, rows), (w, weights) = scaled(kind, FP8_ROWS, M, 144), scaled(kind, FP8_BLOCKS, len(ENDS), 768, 144)
        w, weights = w.mT, weights.mT
    if variant == "quantized result":
        name, fmt = f"{name}_quantizing", FP8_ROWS
    result = tw.grouped_matmul(x, w, ends, activation="swiglu", quantize=fmt, kernel=name)
    expected = reference(rows, weights, ends, None, swiglu)
    if fmt:
        assert_stands_for(result, expected, 1e-3)
    else:
        torch.testing.assert_close(exact(result), expected, rtol=2**-7, atol=5e-2)


@pytest.mark.parametrize("cluster", [2, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (1, 4))])
@pytest.mark.parametrize("mainloop", [gemm.Cooperative, pytest.param(gemm.PingPong, marks=pytest.mark.exhaustive)])
def test_any_number_of_tiles_under_any_cluster(mainloop, cluster, hopper):
    """Groups of up to seven rows of tiles cross raster groups of four, and K goes round the ring of buffers."""
    tile, schedule = gemm.WgmmaTile(1), gemm.Persistent(band=4)
    composition = gemm.Composition((64, 32, 64), gemm.Tma(), gemm.Tma(multicast=cluster), mainloop(2), tile, schedule)
    kind, ends = Kind(hopper, torch.bfloat16), [40, 200, 640, 641, 960]
    for n in (24, 88):
        x, w, on_device = operands(kind, ends, 970, n, 136)
        with tw.simulate(multiprocessors=2 * cluster):
            assert_equal(tw.grouped_matmul(x, w, on_device, kernel=composition), reference(x, w, on_device))


def test_a_composition_cannot_split_k():
    any_strides = gemm.SyncStrided(line_bytes=1, aligned=False)
    plain = gemm.Composition(
        (32, 32, 16), any_strides, any_strides, gemm.SingleStage(), gemm.RegisterTile((16, 16), 2, 1, 2)
    )
    with refused(ValueError, "a grouped matmul cannot split K"):
        tw.grouped_matmul(*operands(Kind("cpu")), kernel=dataclasses.replace(plain, schedule=gemm.SplitK()))


@each_kernel({}, {"fp8": True})
def test_nothing_spills(name, variant):
    arguments, cc = stand_ins(**variant), 90 if not name.startswith("ampere") else 89 if variant else 80
    (kernel,) = tw.find_kernels(arguments, filter=lambda metadata: metadata.name == name, cc=cc)
    assert_lean(*kernel.compile(arguments).live_form)


@pytest.mark.parametrize(
    ("keywords", "cc", "words"),
    [
        ({}, 90, ("hopper", "128x")),
        ({"by_k": False}, 90, ("hopper", "128x")),
        ({"fp8": True}, 90, ("hopper", "128x")),
        ({"groups": 256, "m": 1024}, 90, ("hopper", "_64x")),
        ({}, 80, ("ampere",)),
        ({"dtype": "float32"}, 90, ("portable",)),
    ],
)
def test_the_choice_of_kernel(keywords, cc, words):
    name = tw.explain(stand_ins(**keywords), cc=cc).chosen.metadata.name
    assert all(word in name for word in words), name


def test_too_many_rows_are_refused():
    explanation = tw.explain(stand_ins(m=2**31, n=8, k=8), cc=90)
    assert explanation.chosen is None and "does not fit in 32 bits" in explanation.reasons["portable_32x32"]


@pytest.mark.hopper
def test_an_output_of_more_than_32_bits():
    rows, columns = 2**16 + 200, 2**15
    x, w = (
        torch.ones(rows, 8, dtype=torch.bfloat16, device="cuda"),
        Kind("cuda", torch.bfloat16).integers(2, 8, columns),
    )
    result, sums = tw.grouped_matmul(x, w, ends_on("cuda", [2**16 + 3, rows - 9])), w.sum(1)
    assert (result[2**16 - 300 : 2**16 + 3] == sums[0]).all() and (result[2**16 + 3 : -9] == sums[1]).all()
    assert not result[-9:].any()


@pytest.mark.hopper
@pytest.mark.exhaustive
def test_no_access_is_out_of_bounds(tmp_path):
    script = """
def fp8(block, *shape):
    return tw.quantize(ones(*shape), tw.QuantFormat("float8_e4m3fn", block=block))

for values in ([0, 131, 132, 190], [-7, 2**31 - 1, 5, 900], [203, 0, 0, 0]):
    ends = torch.tensor(values, dtype=torch.int32).cuda()
    for x, w in ((ones(203, 144), ones(4, 264, 144)), (fp8((1, 128), 203, 144), fp8((128, 128), 4, 264, 144))):
        run_all(lambda: tw.GroupedArguments(x, w.mT, ends, ones(203, 264), bias=ones(4, 264)), "")
"""
    assert_in_bounds(script, tmp_path)
