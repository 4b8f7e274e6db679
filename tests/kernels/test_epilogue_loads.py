"""Hopper's matmuls whose epilogue reads matrices through TMA, and the schedule that halves a last wave."""

import contextlib

import pytest
import torch

import tilewright as tw
from tilewright.kernels.gemm.configs.dense import DENSE_CONFIGS
from tilewright.torch.blocks.activations import activation_of

from support.compiled import assert_lean
from support.matmuls import Kind, assert_equal, assert_wrote, exact, ref_matmul

PINGPONG, WIDE = "hopper_pingpong_128x128_cluster2", "hopper_pingpong_128x192_cluster2"
COOPERATIVE = "hopper_cooperative_128x256_cluster2"
HALVING = f"{COOPERATIVE}_halving"
M, N, K = 600, 328, 72

SWIGLU, GELU = activation_of("silu", True), activation_of("gelu", False)


def add(acc, skip):
    return acc + skip


def mix(acc, first, row, second, third):
    return acc + first, acc * row - second, first * second + third


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive_on_host)


@pytest.mark.parametrize("name", [PINGPONG, *(slow(x.name) for x in DENSE_CONFIGS if x.name != PINGPONG)])
def test_three_matrices_give_three_outputs(hopper, name):
    kind = Kind(hopper, torch.bfloat16)
    for _ in range(2):  # The second call is warm, and has other addresses.
        a, b, outputs = kind.integers(M, K), kind.integers(N, K).T, [kind.out(M, N, layout="pitched") for _ in "abc"]
        extras = kind.integers(M, N, layout="pitched"), kind.integers(N), kind.integers(M, N), kind.integers(M, N)
        tw.matmul(a, b, out=outputs, epilogue=mix, epilogue_args=extras, kernel=name)
        for out, expected in zip(outputs, mix(ref_matmul(a, b), *map(exact, extras)), strict=True):
            assert_wrote(out, expected)


@pytest.mark.parametrize(
    ("name", "dtype", "out_dtype", "layout"),
    [
        (COOPERATIVE, torch.float32, torch.float32, "dense"),
        slow(WIDE, torch.bfloat16, torch.bfloat16, "dense"),
        slow(HALVING, torch.bfloat16, torch.bfloat16, "dense"),
        slow(PINGPONG, torch.bfloat16, torch.bfloat16, "transposed"),
        slow(PINGPONG, torch.float16, torch.float32, "pitched"),
        slow(PINGPONG, torch.float32, torch.bfloat16, "pitched"),
        slow(PINGPONG, torch.int32, torch.float32, "transposed"),
    ],
)
def test_a_residual_of_any_dtype_is_added(hopper, name, dtype, out_dtype, layout):
    kind = Kind(hopper, torch.bfloat16)
    a, b, skip = kind.integers(2, M, K), kind.integers(2, K, N), kind.integers(M, N, layout=layout, dtype=dtype)
    out = kind.out(2, M, N, layout=layout, dtype=out_dtype)
    tw.matmul(a, b, out=out, epilogue=add, epilogue_args=(skip,), kernel=name)
    assert_wrote(out, ref_matmul(a, b) + exact(skip))


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("name", [PINGPONG, HALVING])
def test_a_gated_matmul_adds_to_its_own_output(hopper, name):
    kind = Kind(hopper, torch.bfloat16)
    a, b, out = kind.integers(M, K), kind.integers(2 * N, K).T, kind.integers(M, N)
    left, right = ref_matmul(a, b).chunk(2, 1)
    expected = left - right + exact(out)
    tw.matmul(a, b, out=out, gate=lambda g, u: g - u, epilogue=add, epilogue_args=(out,), kernel=name)
    assert_equal(out, expected)


@pytest.mark.exhaustive_on_host
def test_a_kernel_takes_a_matrix_that_it_was_not_found_for(hopper):
    kind = Kind(hopper, torch.bfloat16)
    a, b, out = kind.integers(M, K), kind.integers(K, N), kind.out(M, N)
    skips = kind.integers(M, N), kind.integers(M, N, layout="offset"), kind.integers(M, N, dtype=torch.float32)
    calls = [tw.GemmArguments(a, b, out, epilogue=add, epilogue_args=(skip,)) for skip in skips]
    (kernel,) = tw.find_kernels(calls[0], filter=lambda metadata: metadata.name == PINGPONG)
    for call, skip in zip(calls, skips, strict=True):
        kernel.run(call)
        assert_wrote(out, ref_matmul(a, b) + exact(skip))


@pytest.mark.hopper
@pytest.mark.parametrize("name", [PINGPONG, WIDE, HALVING])
def test_no_box_is_overwritten_before_it_is_read(name):
    """It takes a GPU whose shared memory is busy with wgmma."""
    a, b, first, second = (
        torch.randint(-3, 4, shape, device="cuda").bfloat16()
        for shape in [(8192, 1024), (1024, 3072), *[(8192, 3072)] * 2]
    )
    expected = (a.float() @ b.float() + first - second).bfloat16()
    for _ in range(20):
        found = tw.matmul(a, b, epilogue=lambda acc, x, y: acc + x - y, epilogue_args=(first, second), kernel=name)
        assert torch.equal(found, expected)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.hopper)])
@pytest.mark.parametrize(("m", "n"), [(8, 8), (250, 1288), (330, 776), (601, 264), (1030, 200), (1280, 256)])
def test_a_halved_last_wave_covers_every_row(on_gpu, m, n):
    """The simulator has four clusters, and the GPU gets eight times the rows and about twice the columns."""
    kind, (m, n) = Kind("cuda" if on_gpu else "cpu", torch.bfloat16), (8 * m, 2 * n) if on_gpu else (m, n)
    a, b, out = kind.integers(m, K), kind.integers(n, K).T, kind.out(m, n)
    with contextlib.nullcontext() if on_gpu else tw.simulate(multiprocessors=8):
        tw.matmul(a, b, out=out, kernel=HALVING)
    assert_wrote(out, ref_matmul(a, b))


@pytest.mark.parametrize(
    ("shape", "keywords", "reads", "writes"),
    [
        ((8192, 8192, 2048), {"epilogue": SWIGLU.backward_with_result}, 2, 3),
        slow((8192, 8192, 2048), {"epilogue": SWIGLU.backward}, 2, 2),
        slow((16384, 3072, 768), {"epilogue": GELU.backward}, 1, 1),
        slow((16384, 3072, 768), {"epilogue": GELU.with_input}, 0, 2),
        slow((16384, 768, 3072), {"epilogue": add}, 1, 1),
        slow((4700, 2048, 8192), {"epilogue": add}, 1, 1),
    ],
)
def test_the_epilogues_of_an_mlp_spill_nothing(shape, keywords, reads, writes):
    m, n, k = shape
    a, b, out = (tw.ArraySpec(x, "bfloat16") for x in ((m, k), (k, n), (m, n)))
    arguments = tw.GemmArguments(a, b, (out,) * writes, epilogue_args=(out,) * reads, **keywords)
    assert_lean(*tw.find_kernels(arguments, cc=90)[0].compile(arguments).live_form)
