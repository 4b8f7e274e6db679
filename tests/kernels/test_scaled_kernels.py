"""Each kernel of two 8-bit operands, and each that quantizes its result."""

import dataclasses

import pytest
import torch

import tilewright as tw
from tilewright.kernels import gemm

from support.catalog_kernels import named
from support.compiled import assert_in_bounds, assert_lean
from support.matmuls import Kind, exact, refused
from support.quantizing import assert_guards_stand, assert_quantizes, guarded
from support.scaled import COARSE, E5M2, FINE, PAIRS, check_matmul, imagined, operand, pair, swiglu, true

exhaustive = pytest.mark.exhaustive
WIDEST = "hopper_cooperative_128x256_cluster2"
QUICK = {
    "blocks": (WIDEST, "hopper_cooperative_32x64_swapped_split_shallow"),
    "rows": (WIDEST,),
    "int8": ("hopper_pingpong_128x128_cluster2",),
}


def arguments(name, m=4096, n=7168, k=8192, out=None, **keywords):
    (of_x, of_w), columns = PAIRS[name], n >> (keywords.get("activation") == "swiglu")
    out = tw.ArraySpec((m, columns), "bfloat16") if out is None else imagined(out, m, columns)
    return tw.GemmArguments(imagined(of_x, m, k), imagined(of_w, n, k).mT, out, **keywords)


def cases():
    for name in PAIRS:
        for kernel in sorted(x.metadata.name for x in tw.find_kernels(arguments(name), cc=90)):
            yield pytest.param(name, kernel, marks=[exhaustive] * (kernel not in QUICK.get(name, ())))


each_kernel = pytest.mark.parametrize(("name", "kernel"), list(cases()))


@each_kernel
def test_it_is_exact_with_tails_on_every_axis(hopper, name, kernel):
    """A GPU gets enough tiles and steps for its ring of buffers to go round many times."""
    x, w = pair(hopper, name, *((2100, 4360, 1680) if hopper == "cuda" else (270, 264, 656)))
    check_matmul(hopper, x, w.mT, torch.bfloat16, kernel=kernel)


@each_kernel
def test_nothing_spills(name, kernel):
    for compiled in named(args := arguments(name), kernel, cc=90).compile(args).live_form:
        assert_lean(compiled)


@pytest.mark.parametrize("name", ["blocks", pytest.param("rows", marks=exhaustive)])
def test_the_widest_kernels_have_room_for_swiglu_and_for_quantizing(name):
    bias = tw.ArraySpec((7168,), "bfloat16")
    for out, kernel in ((None, WIDEST), (FINE, f"{WIDEST}_quantizing")):
        args = arguments(name, out=out, bias=bias, activation="swiglu")
        assert_lean(*named(args, kernel, cc=90).compile(args).live_form)


@exhaustive
@pytest.mark.parametrize("out", [None, FINE], ids=str)
def test_offsets_beyond_32_bits_compile(out):
    args = arguments("blocks", m=1 << 26, out=out)
    (compiled,) = tw.find_kernels(args, cc=90)[0].compile(args).live_form
    assert compiled.wide


@pytest.mark.parametrize(("name", "cc"), [("blocks", 80), pytest.param("rows", 89, marks=exhaustive)])
def test_older_gpus_use_their_tensor_cores(name, cc):
    kernel = tw.find_kernels(args := arguments(name), cc=cc)[0]
    assert kernel.metadata.name.startswith("ampere")
    assert_lean(*kernel.compile(args).live_form)


@pytest.mark.parametrize(("m", "part"), [(4096, "cluster2"), (8, "swapped")])
@pytest.mark.parametrize("name", ["blocks", "rows"])
def test_the_choice_of_kernel(name, m, part):
    assert part in tw.find_kernels(arguments(name, m), cc=90)[0].metadata.name


def test_the_halves_of_swiglu_have_their_own_scales(hopper):
    x, w = pair(hopper, "blocks", 70, 768, 272)
    result = tw.linear(x, w, activation="swiglu", out_dtype="float32", kernel=WIDEST)
    torch.testing.assert_close(exact(result), swiglu(true(x) @ true(w).T), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_scales_of_any_dtype_and_strides_and_a_nan_in_the_last_row(hopper, dtype):
    """The rows past the end take the last row's scales."""
    x, w = operand(hopper, FINE, 150, 656, scale_dtype=dtype), operand(hopper, COARSE, 264, 656, scale_dtype=dtype)
    expected = true(x) @ true(w).T
    x.scales[-1, 2] = expected[-1] = torch.nan
    x, w = (tw.Quantized(q.values, q.scales.T.contiguous().T, q.format) for q in (x, w))
    result = tw.linear(x, w, out_dtype="float32", kernel=WIDEST)
    torch.testing.assert_close(exact(result), expected, rtol=0, atol=0, equal_nan=True)


@exhaustive
def test_a_column_major_result_swaps_the_scales_too(hopper):
    x, w = pair(hopper, "blocks", 264, 270, 272)
    check_matmul(hopper, x, w.mT, torch.bfloat16, "transposed", kernel=WIDEST)


@pytest.mark.parametrize(
    ("of_x", "of_w", "fmt", "kernel"),
    [
        (FINE, COARSE, FINE, WIDEST),
        pytest.param(*PAIRS["int8"], tw.QuantFormat(E5M2, (1, 64)), WIDEST, marks=exhaustive),
        pytest.param(
            *[torch.bfloat16] * 2, tw.QuantFormat("int8", (1, 32)), "hopper_pingpong_128x128", marks=exhaustive
        ),
    ],
    ids=str,
)
def test_a_store_quantizes_only_what_lies_inside(hopper, of_x, of_w, fmt, kernel):
    """Past the last column the epilogue gives a number far larger than any result."""
    x, w = operand(hopper, of_x, 140, 144), operand(hopper, of_w, 304, 144)
    out, inside = guarded(Kind(hopper), fmt, (140, 304), "pitched"), torch.ones(304, device=hopper)
    keywords = {"epilogue": lambda y, inside: y + 1e6 * (1 - inside), "epilogue_args": (inside,)}
    tw.linear(x, w, quantize=fmt, out=out, kernel=f"{kernel}_quantizing", **keywords)
    assert_quantizes(out, true(x) @ true(w).T)
    assert_guards_stand(out.values, out.scales)


def test_a_kernel_runs_only_the_formats_that_it_was_found_for(hopper):
    (x, w), out = pair(hopper, "blocks", 70, 768, 272), Kind(hopper).out(70, 768)
    kernel = named(args := tw.GemmArguments(x, w.mT, out), WIDEST)
    kernel.run(args, kernel.compile(args))
    assert torch.equal(exact(out), true(x) @ true(w).T)
    other = tw.GemmArguments(x, operand(hopper, FINE, 768, 272).mT, out)
    assert "other formats" in str(kernel.supports(other))
    plain = tw.find_kernels(tw.GemmArguments(x.values, w.values.T, out))[0]
    assert "it takes GemmArguments" in str(plain.supports(args))
    with refused(ValueError, "gives only 8-bit values in blocks of"):
        tw.GemmArguments(x, w.mT, guarded(Kind(hopper), COARSE, (70, 768)))


def test_a_composition_of_ones_own_takes_quantized_operands(hopper):
    loads = gemm.AsyncCyclic()
    plain = gemm.Composition((64, 64, 64), loads, loads, gemm.Multistage(3), gemm.MmaTile())
    x, w = pair(hopper, "int8_blocks", 70, 40, 272)
    check_matmul(hopper, x, w.mT, kernel=dataclasses.replace(plain, accumulator=gemm.ScaledAccumulator))
    with refused(ValueError, "needs a synchronous strategy and a stage_dtype"):
        tw.linear(x, w, kernel=plain)


@pytest.mark.hopper
def test_no_access_is_out_of_bounds(tmp_path):
    script = """
def quantized(rows, block):
    fmt = tw.QuantFormat("float8_e4m3fn", block)
    return tw.Quantized(ones(rows, 400, dtype=torch.float8_e4m3fn), ones(*fmt.scales_shape((rows, 400))), fmt)

x, w = quantized(130, (1, 128)), quantized(144, (128, 128))
families = "hopper_cooperative_128x256_cluster2", "hopper_cooperative_16x64", "ampere_64x64", "portable_128x64"
run_all(lambda: tw.GemmArguments(x, w.mT, ones(130, 144)), families)
out = tw.quantize(ones(130, 144), x.format)
run_all(lambda: tw.GemmArguments(quantized(130, (1, -1)), w.mT, out), "hopper_cooperative_128x128")
"""
    assert_in_bounds(script, tmp_path)
