"""One decoding step of attention over a ring, against float64."""

import pytest
import torch

import tilewright as tw
from tilewright.runtime import builds
from tilewright.torch.blocks.replays import replayed

from support.cached import Case, check, ours
from support.matmuls import options

BF16, FP16 = torch.bfloat16, torch.float16
sweep = pytest.mark.exhaustive_on_host


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case((9, 3, 20), 7, (0, 3, 6, 7, 30), "layer", 8, True, softcap=2.0, sinks=True), torch.float32),
        pytest.param(Case((14, 2, 80), 70, (69, 5, 200), "rms", 20), BF16, marks=sweep),
        pytest.param(Case((2, 2, 7), 1, (0, 4), width=0, scale=-0.3), torch.float64, marks=sweep),
    ],
)
def test_any_head_and_dtype(everywhere, case, dtype):
    check(case, everywhere, dtype)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case((4, 1, 64), 1100, (0, 15, 16, 127, 128, 1099, 1100, 3000)), BF16),
        (Case((7, 1, 128), 300, (299, 5, 700), "rms", 64, True, softcap=3.0, sinks=True), FP16),
        pytest.param(Case((9, 3, 64), 1, (0, 9), "offset"), FP16, marks=sweep),
        pytest.param(Case((18, 2, 128), 777, (776, 40, 1000), width=0, scale=-0.1, sinks=True), BF16, marks=sweep),
        pytest.param(Case((3, 3, 64), 400, (399, 17, 401), "layer", 16, scale=0.0, sinks=True), BF16, marks=sweep),
        pytest.param(Case((8, 1, 256), 900, (899, 95, 96, 1234), "offset", softcap=50.0), BF16, marks=sweep),
        pytest.param(Case((8, 1, 128), 500, (499, 3, 650), width=0, gain=2.0**17), BF16, marks=sweep),
    ],
)
def test_one_launch(hopper, case, dtype):
    check(case, hopper, dtype)


@sweep
@pytest.mark.parametrize("batch", [1, 3, 6])
def test_clusters_of_every_size(everywhere, batch):
    check(Case((16, 8, 64), 200, tuple(199 + 150 * i for i in range(batch)), sinks=True), everywhere, BF16)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "case",
    [
        *(Case((32, 4, size), 3000, (3500, 1, 2047), "rms") for size in (64, 128, 256)),
        Case((16, 8, 64), 3100, (3099, 0, 5000, 200, 1500)),
        Case((2, 1, 256), 20000, (40000,), sinks=True),
        Case((1, 1, 64), 80000, (79000,)),
    ],
)
def test_caches_too_long_to_simulate(case):
    check(case, "cuda", BF16)


@pytest.mark.parametrize("positions", [(3, 900), pytest.param((9000,), marks=sweep)])
def test_several_clusters_share_a_long_cache(everywhere, positions):
    check(Case((2, 1, 64), 6000, positions, sinks=True), everywhere, BF16)


@sweep
def test_a_long_cache_on_a_full_gpu(hopper):
    heads = (17, 17, 64) if hopper == "cuda" else (1, 1, 64)
    check(Case(heads, 8192, (15, 1024)), hopper, BF16)


def test_a_sequence_has_the_same_bits_in_any_batch(hopper):
    stage, qkv = Case((4, 1, 64), 400, (399,) * 20).make(hopper, BF16)
    first = stage._replace(keys=stage.keys[:1], values=stage.values[:1], positions=stage.positions[:1])
    with options(batch_invariant=True):
        assert torch.equal(ours(first, qkv[:1])[0], ours(stage, qkv)[0][:1])


@pytest.mark.hopper
def test_new_sizes_compile_nothing():
    check(Case((8, 4, 64), 64, (9,), softcap=9.0), "cuda", FP16)
    builds.finish()
    with options(on_compile="error"):
        for batch, capacity in (3, 1), (8, 700), (17, 300), (1, 21000):
            check(Case((8, 4, 64), capacity, (500,) * batch, softcap=9.0), "cuda", FP16)


def test_it_can_be_replayed(device):
    """A replay's values are read-only, so the pass makes its own caches. The first token needs none of their slots."""
    stage, qkv = Case((4, 1, 64), 20, (0, 0), width=0).make(device, BF16)
    runs = []

    def run(values):
        runs.append(values[0].is_meta)
        keys, cached = (values[0].new_empty(stage.keys.shape) for _ in range(2))
        return stage._replace(keys=keys, values=cached, positions=values[1]).forward(None, values[0]), None

    for _ in range(3):
        (found,), _ = replayed(run, (qkv, stage.positions), run)
        builds.finish()
        assert torch.equal(found, qkv[:, -64:].repeat(1, 4))
    assert runs == [False, True]


@sweep
def test_offsets_beyond_32_bits(everywhere):
    case = Case((4, 1, 64), 200, (150, 230))
    stage, qkv = case.make(everywhere, BF16)
    far = stage.keys.new_empty((1 << 31) + stage.keys.numel()).as_strided(stage.keys.shape, (1 << 31, 0, 64, 1))
    found = ours(stage._replace(keys=far.copy_(stage.keys)), qkv)
    torch.testing.assert_close(found, ours(stage, qkv), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"positions": x.positions.long()}, "positions is int64; it must be int32"),
        (lambda x: {"positions": x.positions[:1]}, r"positions has shape \(1,\)"),
        (lambda x: {"keys": x.keys[:, :, :0]}, "keys has shape"),
        (lambda x: {"values": x.values[:, :, :3]}, "values has shape"),
        (lambda x: {"values": x.keys}, "values overlaps keys"),
        (lambda x: {"keys": x.keys.double()}, "must have one dtype"),
        (lambda x: {"heads": x.heads._replace(queries=2)}, "the projection has shape"),
        (lambda x: {"heads": x.heads._replace(rotary=x.heads.rotary._replace(width=6))}, "cos has shape"),
    ],
)
def test_bad_input(change, message):
    stage, qkv = Case((4, 2, 8), 5, (1, 2)).make("cpu", torch.float32)
    with pytest.raises(tw.Error, match=message):
        ours(stage._replace(**change(stage)), qkv)
