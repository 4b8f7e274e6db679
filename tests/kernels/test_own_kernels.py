"""`Composition.multiply` in a user's kernel, with readers and scales."""

import dataclasses
import math
import runpy
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.kernels import gemm

from support.matmuls import Kind, assert_equal, assert_wrote, exact, generator, ref_matmul, refused

SYNC = gemm.Composition((64, 64, 64), gemm.SyncCyclic(), gemm.SyncCyclic(), gemm.DoubleBuffered(), gemm.MmaTile())
ASYNC = dataclasses.replace(SYNC, a=gemm.AsyncCyclic(), b=gemm.AsyncCyclic())
SCALED = dataclasses.replace(ASYNC, accumulator=gemm.ScaledAccumulator)
TMA = gemm.Composition(
    (64, 128, 64), gemm.Tma(), gemm.Tma(multicast=2), gemm.PingPong(3), gemm.WgmmaTile(), store=gemm.TmaStore()
)


@tw.kernel
def call(body, composition, *arrays):
    body(composition, *arrays)


def launch(body, composition, *arrays, grid=2):
    call.launch(body, composition, *arrays, grid=grid, block=composition.threads, cluster=composition.cluster)


def scales_for(shape, block, device):
    """Powers of two, and the same with one for each element."""
    blocks = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    scales = 2 ** torch.randint(0, 4, blocks, generator=generator()) / 4
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return scales.to(device), spread[: shape[0], : shape[1]]


@pytest.fixture(scope="module")
def fp8():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/block_scaled_fp8.py"))["scaled_linear"]


@pytest.mark.parametrize(
    ("base", "dtype", "block", "k_major"),
    [
        (SYNC, torch.int8, (1, 32), True),
        (
            dataclasses.replace(SYNC, mainloop=gemm.Cooperative(2), tile=gemm.WgmmaTile()),
            torch.float8_e4m3fn,
            (5, 3),
            False,
        ),
    ],
    ids=["a scale for each line", "several"],
)
def test_a_loader_scales_on_the_way_to_the_stage(hopper, base, dtype, block, k_major):
    def body(composition, a, b, scales, out):
        composition.multiply(gemm.StridedReader(a), gemm.ScaledReader(b, scales, block, k_major), out)

    shape, kind = (75, 150) if k_major else (150, 75), Kind(hopper, torch.bfloat16)
    a, b, out = kind.integers(70, 150), kind.integers(*shape, dtype=dtype), kind.out(70, 75, dtype=torch.float32)
    scales, spread = scales_for(shape, block, hopper)
    launch(body, dataclasses.replace(base, stage_dtype="bfloat16"), a, b, scales, out)
    assert_wrote(out, ref_matmul(a, (exact(b) * spread).T if k_major else exact(b) * spread))


def test_an_infinite_scale_leaves_the_zeros_past_k_alone(hopper):
    def body(composition, a, scales, out):
        composition.multiply(gemm.StridedReader(a), gemm.ScaledReader(a, scales, (8, 64)), out)

    kind = Kind(hopper, torch.bfloat16)
    launch(
        body,
        dataclasses.replace(SYNC, stage_dtype="bfloat16"),
        kind.ones(8, 5),
        math.inf * kind.ones(1, 1),
        out := kind.out(8, 8),
    )
    assert_wrote(out, torch.full((8, 8), math.inf))


def test_scaled_integer_sums_become_floats(hopper):
    def body(composition, a, b, of_a, of_b, out):
        scales = gemm.Scales(of_a, (3, 64)), gemm.Scales(of_b, (1, 128))
        composition.multiply(gemm.StridedReader(a), gemm.StridedReader(b), out, scales=scales)

    kind = Kind(hopper, torch.int8)
    a, b, out = kind.integers(70, 272), kind.integers(75, 272), kind.out(70, 75, dtype=torch.float32)
    (of_a, spread_a), (of_b, spread_b) = scales_for(a.shape, (3, 64), hopper), scales_for(b.shape, (1, 128), hopper)
    launch(body, SCALED, a, b, of_a, of_b, out)
    assert_wrote(out, ref_matmul(exact(a) * spread_a, (exact(b) * spread_b).T))


def test_small_float8_products_survive_beside_a_large_one(hopper, fp8):
    a, scales = torch.full((16, 8192), 1 / 16, device=hopper), torch.ones(16, 64, device=hopper)
    a[:, 0] = 256
    a = a.to(torch.float8_e4m3fn)
    assert (fp8(a, scales, a, scales[:1]) - 65568).abs().max() <= 0.5


def test_float8_tails_with_scales(hopper, fp8):
    a, b = (torch.ones(rows, 64, device=hopper).to(torch.float8_e4m3fn) for rows in (130, 48))
    of_a, of_b = torch.full((130, 1), 2.0, device=hopper), torch.full((1, 1), 0.5, device=hopper)
    assert_equal(fp8(a, of_a, b, of_b), torch.full((130, 48), 64))


def test_a_batch_through_tensor_maps_with_an_epilogue(hopper):
    def body(composition, a, b, skip, out):
        composition.multiply(gemm.TmaReader(a), gemm.TmaReader(b, False), out, lambda acc, x: acc - x, (skip,))

    kind = Kind(hopper, torch.float16)
    a, b, skip, out = (
        kind.integers(3, 130, 72),
        kind.integers(3, 72, 136),
        kind.integers(3, 130, 136),
        kind.out(3, 130, 136),
    )
    maps = TMA.tensor_map("a", a), TMA.tensor_map("b", b, k_major=False)
    assert TMA.grid(130, 136, 3) == 24
    launch(body, TMA, *maps, skip, TMA.tensor_map("out", out), grid=24)
    assert_wrote(out, ref_matmul(a, b) - exact(skip))


def plain(composition, x, out, **keywords):
    composition.multiply(gemm.StridedReader(x), gemm.StridedReader(x), out, **keywords)


@pytest.mark.parametrize(
    ("composition", "body", "words"),
    [
        (SYNC, lambda c, x, out: c.multiply(x, x, out), "a and b must be readers"),
        (SYNC, lambda c, x, out: gemm.TmaReader(x), "takes a tensor map"),
        (SYNC, lambda c, x, out: plain(c, x, out[0]), "the same batch axes"),
        (SYNC, lambda c, x, out: plain(dataclasses.replace(c, tile=gemm.MmaTile((1, 2))), x, out), "with block=64"),
        (SYNC, lambda c, x, out: plain(dataclasses.replace(c, a=gemm.Tma()), x, out), "do not fit together: a, Tma"),
        (SYNC, lambda c, x, out: c.multiply(*[gemm.ScaledReader(x, x, (1, 1))] * 2, out), "set stage_dtype"),
        (SYNC, lambda c, x, out: gemm.ScaledReader(x, x, (1, 0)), "two positive constants"),
        (SYNC, lambda c, x, out: gemm.ScaledReader(x, x[0], (1, 1)), "the scales have 1 axes"),
        (ASYNC, lambda c, x, out: c.multiply(*[gemm.ScaledReader(x, x, (1, 1))] * 2, out), "serve an asynchronous"),
        (ASYNC, lambda c, x, out: plain(c, out, out), "needs aligned, contiguous rows"),
        (ASYNC, lambda c, x, out: plain(c, x, out, scales=(None, None)), "accumulator=ScaledAccumulator"),
        (SCALED, lambda c, x, out: plain(c, x, out, scales=(x, x)), "Scales or None"),
        (SCALED, lambda c, x, out: plain(c, x, out, scales=(gemm.Scales(x[0], (1, 64)), None)), "of a have 1 axes"),
        (SCALED, lambda c, x, out: plain(c, x, out, scales=(None, gemm.Scales(x, (1, 32)))), "span two of b's blocks"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_mistake_in_a_kernel_is_named(composition, body, words):
    x, out = torch.ones(9, 64, dtype=torch.float16), torch.ones(9, 9, dtype=torch.float16)
    with tw.simulate(), refused(RuntimeError, words):
        launch(body, composition, x, out)


def test_a_tensor_map_is_made_only_where_one_is_used():
    x = torch.ones(64, 64, dtype=torch.float16)
    for composition, name, array, words in [
        (SYNC, "a", x, "a does not go through TMA"),
        (SYNC, "out", x, "out does not go through TMA"),
        (TMA, "c", x, "name is 'c'"),
        (TMA, "b", x[0], "it must be a matrix"),
    ]:
        with refused(ValueError, words):
            composition.tensor_map(name, array)
