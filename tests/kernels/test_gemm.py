"""Every GPU matmul in the catalog, on a GPU and in the simulator, with integer data that makes the answer exact."""

import pytest
import torch

import tilewright as tw

from support.catalog import Variant, case, first_named, sampled
from support.matmuls import Kind, assert_equal, assert_wrote, options, ref_matmul

LAYOUTS = "nnn", "ntn", "tnn", "ttn"
PREFERRED = [
    Variant("bfloat16", "ntn", "arguments"),
    Variant("float16", "nnn"),
    Variant("bfloat16", "nnn", "swiglu"),
    Variant("int8", "ntn", "none", "int32"),
    Variant("float16", "tnn", "two_outputs"),
    Variant("float32", "ntn"),
    Variant("bfloat16", "ttt"),
    Variant("bfloat16", "ntn", "swiglu"),
    Variant("float16", "tnn", "arguments", "float32"),
]
OTHERS = [
    *(Variant("bfloat16", x, y) for x in (*LAYOUTS, "ntt") for y in ("none", "arguments", "swiglu", "two_outputs")),
    *(Variant(x, y, "none", "float32") for x in ("float16", "float32", "float64", "int8") for y in LAYOUTS),
    *(Variant("float32", x, "swiglu") for x in LAYOUTS),
]
CASES = [
    *(case("simulator", name, x, quick=quick) for name, x, quick in sampled(PREFERRED, OTHERS)),
    *(case("gpu", name, x, quick=y, marks=[pytest.mark.hopper]) for name, x, y in sampled(PREFERRED, OTHERS, 3)),
]


def combine(acc, row, column, full, scale):
    return (acc + row) * column - full * scale


def check(name, variant, device, m, n, k):
    kind, out_dtype = Kind(device, getattr(torch, variant.dtype)), getattr(torch, variant.out_dtype or variant.dtype)
    of_a, of_b, of_out = ("dense" if x == "n" else "transposed" for x in variant.layout)
    batches = ((2, 1), (2,), (2, 2)) if variant.fusion == "arguments" else ((), (), ())
    a = kind.integers(*batches[0], m, k, layout=of_a)
    b = kind.integers(*batches[1], k, n * (1 + (variant.fusion == "swiglu")), layout=of_b)
    out = kind.out(*batches[2], m, n, layout="pitched" if of_out == "dense" else of_out, dtype=out_dtype)
    expected = a.double() @ b.double()
    if variant.fusion == "arguments":
        full = kind.integers(*out.shape, dtype=torch.int8)
        extras = kind.integers(n), kind.integers(m, 1, dtype=torch.float32), full, 0.5
        tw.matmul(a, b, out=out, epilogue=combine, epilogue_args=extras, kernel=name)
        expected = combine(expected, *extras)
    elif variant.fusion == "swiglu":
        bias = kind.integers(2 * n, dtype=torch.float32)
        bias[:n] += 2048  # SiLU leaves so large a gate as it is
        tw.linear(a, b.T, bias, out=out, activation="swiglu", kernel=name)
        expected = torch.mul(*(expected + bias).chunk(2, -1))
    elif variant.fusion == "two_outputs":
        other = kind.out(m, n, layout=of_out, dtype=torch.bfloat16)
        tw.matmul(a, b, out=(out, other), epilogue=lambda acc: (acc, 1 - acc), kernel=name)
        assert_wrote(other, 1 - expected)
    else:
        tw.matmul(a, b, out=out, kernel=name)
    assert_wrote(out, expected)


@pytest.mark.parametrize(("hopper", "name", "variant"), CASES, indirect=["hopper"])
def test_layouts_tails_and_fusions(hopper, name, variant):
    """A contiguous axis is whole 16 bytes, which every matmul takes. The last shape is several waves of a GPU."""
    unit = 16 // getattr(torch, variant.dtype).itemsize
    odd_rows = variant.layout[::2] == "nn"
    shapes = [(unit, unit, unit), (128, 128, 64), (272 + unit, 144 + unit, 64 + unit), (64 + unit, unit, 528 + unit)]
    with options(allow_tf32=True):
        for m, n, k in shapes + [(1408 + unit, 3200 + unit, 320 + unit)] * (hopper == "cuda"):
            check(name, variant, hopper, m - odd_rows * (m != 128), n, k)


@pytest.mark.parametrize("n", [1, 61])
def test_nothing_is_written_past_a_row_that_ends_within_16_bytes(hopper, n):
    kind = Kind(hopper, torch.bfloat16)
    a, b, out = kind.integers(9, 8), kind.integers(n, 8).T, kind.out(9, n, layout="pitched")
    assert_wrote(tw.matmul(a, b, out=out, kernel=first_named("hopper", "any_out")), ref_matmul(a, b))


def test_a_row_of_one_and_an_epilogue_with_64_bit_offsets(hopper):
    kind, name = Kind(hopper, torch.bfloat16), first_named("hopper_pingpong")
    a, b = kind.integers(2, 8), kind.integers(8, 8)
    far = torch.empty(2**31 + 8, dtype=torch.int8, device=hopper).as_strided((2, 8), (2**31, 1)).copy_(a)
    for rows in (1, 2):
        out = tw.matmul(a[:rows], b, epilogue=lambda acc, x: acc + x, epilogue_args=(far[:rows],), kernel=name)
        assert_equal(out, ref_matmul(a[:rows], b) + a[:rows].cpu())


@pytest.mark.hopper
@pytest.mark.parametrize("words", [None, ("hopper", "split"), ("ampere",), ("portable",)], ids=str)
def test_a_chain_of_matmuls_sees_each_earlier_result(words):
    """Each kernel starts before the last has ended, and must still wait for its output."""
    x, name = Kind("cuda", torch.bfloat16).integers(2048, 2048), words and first_named(*words)
    y, shift, expected = torch.empty_like(x), torch.eye(2048).to(x).roll(1, 0), x.clone()
    for _ in range(100):
        tw.matmul(shift, x, out=y, kernel=name)
        tw.matmul(y.T, shift, out=x, kernel=name)
    for _ in range(100):
        expected = expected.roll(1, 0).T.roll(-1, 1)
    assert torch.equal(x, expected)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "words", [("hopper_pingpong",), ("hopper", "any_a_b"), ("hopper", "split"), ("ampere",), ("portable",)], ids=str
)
def test_an_output_beyond_32_bits(words):
    kind, name = Kind("cuda", torch.bfloat16), first_named(*words)
    a, b = kind.integers(66_000, 16), kind.integers(16, 32_768)
    out = a.new_ones(66_000, 32_768)
    tw.matmul(a, b, out=out, epilogue=lambda acc, old: acc + old, epilogue_args=(out,), kernel=name)
    for rows in (slice(0, 200), slice(65_400, 65_700), slice(-200, None)):
        assert torch.equal(out[rows], a[rows] @ b + 1)
    del out
    torch.cuda.empty_cache()


@pytest.mark.parametrize("m", [1, 200])
def test_an_output_that_the_epilogue_reads_is_written_once(hopper, m):
    """Otherwise the last tiles are drawn back over their neighbors."""
    kind = Kind(hopper, torch.bfloat16)
    a, b, out = kind.integers(m, 16), kind.integers(16, 200), kind.out(m, 200)
    for name in (first_named("hopper_pingpong", "cluster2"), first_named("hopper", "any_a_b", without="split")):
        tw.linear(a.squeeze(0), b.T, out.fill_(1).squeeze(0), out=out.squeeze(0), kernel=name)
        assert_wrote(out, ref_matmul(a, b) + 1)
