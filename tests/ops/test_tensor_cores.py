"""int8, TF32, and arrays that TMA cannot address."""

import pytest
import torch

import tilewright as tw

from support.catalog import GPU_MATMULS, case, first_named, names_for
from support.matmuls import (
    K,
    Kind,
    M,
    N,
    assert_as_accurate,
    assert_equal,
    assert_wrote,
    check_matmul,
    generator,
    options,
    ref_matmul,
)
from support.placement import vast


def test_int8_sums_are_exact_in_int32(everywhere):
    """They are beyond the integers that float32 holds."""
    a, b = (torch.randint(100, 128, (x, 2064), generator=generator()).to(everywhere, torch.int8) for x in (40, 48))
    a[0], b[0] = -128, -128
    result = tw.matmul(a, b.T)
    assert result.dtype == torch.int32 and (result.float().int() != result).any()
    assert_equal(result, ref_matmul(a, b.T))


def test_int8_with_float_scales_gives_floats(device):
    kind = Kind(device, torch.int8)
    a, b, scales = kind.integers(M, K), kind.integers(K, N), kind.integers(N, dtype=torch.float32) / 4
    result = tw.matmul(a, b, epilogue=lambda acc, scale: acc * scale, epilogue_args=(scales,))
    assert result.dtype == torch.float32
    assert_equal(result, ref_matmul(a, b) * scales.cpu())


def test_int8_rows_that_lie_2_to_the_30_apart(device):
    memory = vast(device, torch.int8, 2**31 + 64)
    rows = memory.as_strided((3, 64), (2**30, 1)).copy_(torch.tensor([[1], [2], [3]]).expand(3, 64))
    assert tw.matmul(rows, rows.new_ones(64)).tolist() == [64, 128, 192]


def finely_spaced(device):
    """Values that TF32 rounds up, and an identity with K contiguous."""
    return torch.full((64, 64), 1 + 3 * 2.0**-12, device=device), torch.eye(64, device=device).T


def test_float32_has_no_tensor_core_kernel_unless_tf32_is_allowed():
    x = tw.ArraySpec((4096, 4096), "float32")
    for cc, family in ((80, "ampere"), (90, "hopper")):
        assert all(name.startswith("portable") for name in names_for("float32", cc))
        with options(allow_tf32=True):
            assert tw.find_kernels(tw.GemmArguments(x, x.T, x), cc=cc)[0].metadata.name.startswith(family)


@pytest.mark.parametrize("words", [("hopper_pingpong",), ("hopper", "any_a_b"), ("ampere_64x64",)], ids=str)
def test_tf32_rounds_to_nearest_and_no_plan_outlives_the_option(hopper, words):
    (a, identity), name = finely_spaced(hopper), first_named(*words)
    with options(allow_tf32=True):
        assert (tw.matmul(a, identity, kernel=name) == 1 + 2.0**-10).all()
        assert (tw.matmul(identity.T, a.T, kernel=name) == 1 + 2.0**-10).all()
    with pytest.raises(ValueError, match="float32"):
        tw.matmul(a, identity, kernel=name)


def test_float32_is_whole_again_once_tf32_is_forbidden(everywhere):
    a, identity = finely_spaced(everywhere)
    with options(allow_tf32=True):
        tw.matmul(a, identity)
    assert torch.equal(tw.matmul(a, identity), a)


@pytest.mark.gpu
@pytest.mark.parametrize("one_sided", [False, True], ids=["centered", "one_sided"])
@pytest.mark.parametrize("transposed", [False, True], ids=["nn", "nt"])
def test_tf32_is_as_accurate_as_pytorchs(one_sided, transposed):
    a, b = (Kind("cuda").normal(1024, 1024, seed=seed) for seed in range(2))
    a, b = (a.abs(), b.abs()) if one_sided else (a, b)
    b = b.T if transposed else b
    torch.set_float32_matmul_precision("high")
    try:
        theirs = a @ b
    finally:
        torch.set_float32_matmul_precision("highest")
    with options(allow_tf32=True):
        assert_as_accurate(tw.matmul(a, b), theirs, (a.double() @ b.double()).cpu())


def test_gpt2s_head_and_its_gradients_stay_on_the_tensor_cores():
    x, w, logits = (tw.ArraySpec(shape, "bfloat16") for shape in ((8192, 768), (50257, 768), (8192, 50257)))
    for operands in ((x, w.T, logits), (logits, w, x), (logits.T, x, w)):
        name = tw.find_kernels(tw.GemmArguments(*operands), cc=90)[0].metadata.name
        assert name.startswith("hopper") and "_any_" in name


def unaligned_cases():
    layouts = "odd_pitch", "transposed", "offset", "stepped"
    for number, name in enumerate(x for x in GPU_MATMULS if x.startswith("hopper") and "_any_" in x):
        yield from (case(name, x, quick=turn == number % len(layouts)) for turn, x in enumerate(layouts))


@pytest.mark.parametrize(("name", "layout"), list(unaligned_cases()))
def test_a_kernel_takes_any_layout_of_the_arrays_that_it_names(hopper, name, layout):
    kind, free = Kind(hopper, torch.bfloat16), name.partition("_any_")[2].split("_")
    of_a, of_b, of_out = (layout if operand in free else "pitched" for operand in ("a", "b", "out"))
    for m, n, k in [(131, 137, 141), (3, 5, 7)] + [(1543, 3001, 333)] * (hopper == "cuda"):
        a, b, out = kind.integers(m, k, layout=of_a), kind.integers(k, n, layout=of_b), kind.out(m, n, layout=of_out)
        assert_wrote(tw.matmul(a, b, out=out, kernel=name), a.double() @ b.double())


def test_an_odd_pitch(everywhere):
    kind = Kind(everywhere, torch.bfloat16)
    check_matmul(kind, kind.ones(48, 43)[:, :40], kind.ones(40, 24))
