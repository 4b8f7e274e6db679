"""`tw.sample`, against the kept set and the inverse CDF in float64."""

import math

import numpy as np
import pytest
import torch

import tilewright as tw

from support.matmuls import generator, options, refused

LAST = 1 - 2.0**-24  # This is the largest float32 below 1.
SLACK = 1e-6  # Rounding may move a cumulative probability by this much.


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0):
    """Returns one row's distribution after the filters."""
    x = logits.double().cpu()
    weights = ((x - x.max()) / temperature).exp()
    if 0 < top_k < len(x):
        weights[x < x.topk(top_k).values[-1]] = 0
    if top_p < 1:
        ranked, order = x.sort(descending=True)
        short = int((weights[order].cumsum(0) < top_p * weights.sum()).sum())
        weights[x < ranked[min(short, len(x) - 1)]] = 0
    return weights / weights.sum()


def assert_drawn(token, logits, point, temperature, top_k, top_p):
    """The token must be right for some `top_p` and `point` within rounding of those given."""
    for share in (top_p, top_p - SLACK, top_p + SLACK) if top_p < 1 else (1,):
        p = probabilities(logits, temperature, top_k, share)
        if p[token] > 0 and p[:token].sum() - SLACK <= point <= p[: token + 1].sum() + SLACK:
            return
    expected = torch.searchsorted(probabilities(logits, temperature, top_k, top_p).cumsum(0), point, right=True)
    pytest.fail(f"drew {token}, not {expected}, at {point} with {temperature=}, {top_k=}, {top_p=}")


def rows_of(kind, count, size, seed=0):
    chance = generator(seed)
    x = torch.randn(count, size, generator=chance)
    if kind == "peaked":
        return 2 * x + 12 * (torch.rand(count, size, generator=chance) < 20 / size) - 40
    if kind == "masked":
        x[:, 1:][torch.rand(count, size - 1, generator=chance) < 0.9] = -math.inf
        return x.roll(size // 3, 1)
    if kind == "outlier":  # One histogram of equal steps cannot part the others.
        return (x * 1e-4).index_fill(1, torch.tensor([size // 2]), -1e30)
    if kind == "sloped":
        return x + torch.linspace(8, -8, size)
    return {"flat": x, "rounded": x.bfloat16().float(), "tied": x.round(), "equal": 0 * x}[kind]


KINDS = "flat", "peaked", "rounded", "tied", "masked", "outlier", "equal", "sloped"
CONTROLS = [(1.0, 0, 1.0), (0.7, 50, 1.0), (1.0, 0, 0.9), (0.6, 50, 0.95), (1.5, 5000, 0.5), (0.05, 0, 0.999)]


def check_draws(device, logits, controls, seed=0):
    points = torch.rand(len(logits), generator=generator(seed))
    points[seed % 5 :: 5], points[(seed + 2) % 5 :: 5] = 0, LAST
    columns = [
        torch.tensor(x, dtype=torch.int32 if i == 1 else None) for i, x in enumerate(zip(*controls, strict=True))
    ]
    named = dict(zip(("temperature", "top_k", "top_p"), (x.to(device) for x in columns), strict=True))
    tokens = tw.sample(logits.to(device), points.to(device), **named)
    assert tokens.dtype is torch.int64
    for token, row, *numbers in zip(tokens.tolist(), logits, *(x.tolist() for x in (points, *columns)), strict=True):
        assert_drawn(token, row, *numbers)


@pytest.mark.parametrize("size", [1, 7, 1001])
def test_short_rows_follow_the_reference(everywhere, size):
    for seed, kind in enumerate(KINDS):
        check_draws(everywhere, rows_of(kind, len(CONTROLS), size, seed), CONTROLS, seed)


@pytest.mark.parametrize("kind", ["flat", "tied"])
def test_a_cluster_follows_the_reference(hopper, kind):
    check_draws(hopper, rows_of(kind, 4, 20000), CONTROLS[1:5])


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("size", [1024, 4099, 8192, 32000, 50257, 128256, 151936, 262144, 300001])
def test_vocabularies_follow_the_reference(everywhere, size):
    for seed, kind in enumerate(KINDS):
        check_draws(everywhere, rows_of(kind, len(CONTROLS), size, seed), CONTROLS, seed)


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize(
    ("rows", "size"), [(16, 9001), (16, 100000), (36, 9001), (36, 100000), (70, 9001), (70, 30000)]
)
def test_many_long_rows_follow_the_reference(hopper, rows, size):
    """Each then has a smaller cluster, or one block as on a GPU that has no clusters."""
    logits = torch.cat([rows_of(KINDS[i % len(KINDS)], 1, size, i) for i in range(rows)])
    check_draws(hopper, logits, [CONTROLS[(i + i // len(KINDS)) % len(CONTROLS)] for i in range(rows)])


@pytest.mark.gpu
def test_a_captured_call_follows_its_controls():
    logits, points = rows_of("flat", 4, 32000).cuda(), torch.rand(4, generator=generator(0)).cuda()
    heat, k, p = torch.ones(1).cuda(), torch.zeros(1, dtype=torch.int32).cuda(), torch.ones(1).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = tw.sample(logits, points, temperature=heat, top_k=k, top_p=p)
    for controls in CONTROLS:
        for array, x in zip((heat, k, p), controls, strict=True):
            array.fill_(x)
        graph.replay()
        first = tokens.tolist()
        for token, row, point in zip(first, logits, points.tolist(), strict=True):
            assert_drawn(token, row, point, *controls)
        for _ in range(20):
            graph.replay()
            assert tokens.tolist() == first


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("size", [333, 32000])
def test_other_dtypes_follow_the_reference(everywhere, dtype, size):
    for seed, kind in enumerate(KINDS[:5]):
        check_draws(everywhere, rows_of(kind, len(CONTROLS), size, seed).to(dtype), CONTROLS, seed)


def is_first_kept(device, logits, top_k, top_p):
    """A uniform number of 0 draws the first token that is kept."""
    controls = {"temperature": 1.0, "top_k": top_k, "top_p": top_p}
    arrays = {name: torch.tensor(x, dtype=torch.int32 if name == "top_k" else None) for name, x in controls.items()}
    named = {name: x.to(device) for name, x in arrays.items()}
    return (tw.sample(logits.to(device), torch.zeros(len(logits), device=device), **named) == 0).tolist()


@pytest.mark.parametrize("size", [1001, pytest.param(128256, marks=pytest.mark.exhaustive_on_host)])
def test_the_kept_set_ends_at_the_very_token(everywhere, size):
    x = rows_of("flat", 1, size)[0]
    ranked, order = x.double().sort(descending=True)
    for rank in (1, 40, size // 5, size * 3 // 5):
        x2 = x.clone()
        x2[0], x2[order[rank]] = x[order[rank]], x[0]
        assert is_first_kept(everywhere, x2.repeat(2, 1), [rank, rank + 1], 1.0) == [False, True]
        for top_k in (0, 2 * rank + 1):
            cumulative = torch.cat([torch.zeros(1), ranked[: top_k or size].softmax(0).cumsum(0)])
            shares = [float(cumulative[i : i + 2].mean()) for i in (rank - 1, rank)]
            assert is_first_kept(everywhere, x2.repeat(2, 1), top_k, shares) == [False, True]


def test_it_keeps_what_the_warpers_of_transformers_keep(device):
    warpers = pytest.importorskip("transformers.generation.logits_process")
    logits, points = 3 * rows_of("flat", 64, 500), torch.rand(64, generator=generator(1))
    for temperature, top_k, top_p in [(0.7, 50, 0.9), (1.3, 500, 0.6), (1.0, 7, 1.0), (1.0, 500, 0.0)]:
        scores = warpers.TemperatureLogitsWarper(temperature)(None, logits.double())
        scores = warpers.TopPLogitsWarper(top_p)(None, warpers.TopKLogitsWarper(top_k)(None, scores))
        expected = torch.searchsorted(scores.softmax(-1).cumsum(-1), points.double()[:, None], right=True)[:, 0]
        found = tw.sample(logits.to(device), points.to(device), temperature=temperature, top_k=top_k, top_p=top_p)
        assert found.tolist() == expected.tolist()


def test_draws_have_the_right_distribution(device):
    logits, draws = 2 * rows_of("flat", 1, 100)[0], 20000
    points = torch.rand(draws, generator=generator(2)).to(device)
    tokens = tw.sample(logits.to(device).expand(draws, -1), points, temperature=1.5, top_k=40, top_p=0.9)
    counts, expected = tokens.cpu().bincount(minlength=100), draws * probabilities(logits, 1.5, 40, 0.9)
    kept = expected > 0
    assert counts[~kept].sum() == 0
    chi_squared, freedom = ((counts - expected)[kept] ** 2 / expected[kept]).sum(), int(kept.sum()) - 1
    assert 20 < freedom < 39
    assert chi_squared < freedom + 4 * math.sqrt(2 * freedom)


def test_rows_without_a_distribution_and_a_temperature_of_0_are_greedy(everywhere):
    nan, inf = math.nan, math.inf
    rows = [[1, 5, 5], [inf, nan, nan], [0, inf, inf], [-inf] * 3, [-0.0, 0, -1], [1, 5, 5], [1, 5, 5]]
    heats = torch.tensor([0, 1, 1, 1, 0, -1, nan], device=everywhere)
    k, p, points = (torch.full((7,), x, device=everywhere) for x in (2, 0.9, LAST))
    tokens = tw.sample(torch.tensor(rows, device=everywhere), points, temperature=heats, top_k=k.int(), top_p=p)
    assert tokens.tolist() == [1, 1, 1, 0, 0, 1, 1]


def test_extreme_numbers_draw_a_token_that_has_some_probability(everywhere):
    nan, inf, vast = math.nan, math.inf, 3e38
    cases = [  # Each has the logits, the uniform number, the temperature, top-k, top-p and the token.
        ([-inf, 0, 0, -inf], 1.0, 1, 0, 1, 2),
        ([-inf, 0, 0, -inf], 7.0, 1, 3, 0.9, 2),
        ([-inf, 0, 0, -inf], -1.0, 1, -5, 2, 1),
        ([-inf, 0, 0, -inf], nan, 1, 4, nan, 1),
        ([-inf, 0, 0, -inf], 0.5, 1, 1, -1, 2),
        ([-200, 0, 1, -200], 0.0, 1, 0, 1, 1),
        ([-200, 0, 1, -200], LAST, 1, 0, 1, 2),
        ([-inf, 9, 1, -inf], 0.6, inf, 0, 0.9, 2),
        ([1, 2, 2, 1.9999], LAST, 1e-42, 3, 0.9, 2),
        ([-vast, vast, vast, -vast], LAST, 1, 3, 0.9, 2),
        ([-0.0, -0.0, -0.0, -1], 0.5, 1, 2, 0.9, 1),
        ([0, 0, -0.0, -0.0], 0.3, 1, 0, 0.9, 1),
        ([0, 1e-44, 3e-45, -1e-45], LAST, 1, 2, 0.9, 2),
    ]
    logits, points, heats, k, p, expected = (torch.tensor(x, device=everywhere) for x in zip(*cases, strict=True))
    assert tw.sample(logits, points, temperature=heats, top_k=k.int(), top_p=p).tolist() == expected.tolist()


def test_controls_broadcast_to_the_rows_and_new_numbers_compile_nothing(device):
    logits, points = rows_of("flat", 6, 99).view(2, 3, 99).to(device), torch.rand(2, 3, generator=generator(0))
    points, heats = points.to(device), [0.5, 1.0, 2.0]
    tokens = tw.sample(logits, points, temperature=torch.tensor(heats, device=device), top_k=np.int64(9))
    tw.sample(logits[:, 0], points[:, 0], temperature=np.float32(3), top_p=0.5)
    with options(on_compile="error"):
        for i, heat in enumerate(heats):
            assert tw.sample(logits[:, i], points[:, i], temperature=heat, top_k=9).equal(tokens[:, i])
        assert tw.sample(logits[:1, 0, :51], points[:1, 0], temperature=0).equal(logits[:1, 0, :51].argmax(-1))


def test_it_takes_numpy_and_gives_any_integer():
    logits = np.log(np.array([0.1, 0.2, 0.3, 0.4], np.float32))
    assert [int(tw.sample(logits, np.array(x))) for x in (0.05, 0.25, 0.55, 0.65)] == [0, 1, 2, 3]
    assert tw.sample(logits, np.array(0.1), top_p=0.6, dtype="int32").dtype == np.int32
    out = np.zeros((), np.uint8)
    assert tw.sample(logits, np.array(0.1), top_p=0.6, out=out) is out
    assert out == 2


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"logits": np.zeros((2, 0))}, ValueError, "at least one token"),
        ({"logits": np.zeros((2, 300), np.int32)}, TypeError, "logits is int32; it must hold floats"),
        ({"uniform": 0.5}, TypeError, "uniform is of type float; it must be an array"),
        ({"uniform": np.zeros(1)}, ValueError, r"uniform has shape \(1,\)"),
        ({"temperature": -1}, ValueError, "temperature is -1"),
        ({"temperature": math.nan}, ValueError, "temperature is nan"),
        ({"temperature": np.ones((2, 1))}, ValueError, "does not broadcast to the rows"),
        ({"top_k": -1}, ValueError, "top_k is -1"),
        ({"top_k": 2.0}, TypeError, "top_k is of type float; it must be an integer"),
        ({"top_k": np.ones(2)}, TypeError, "top_k is float64; it must hold integers"),
        ({"top_p": 1.5}, ValueError, "top_p is 1.5"),
        ({"dtype": "float32"}, TypeError, "positions are integers"),
        ({"out": np.zeros(2, np.uint8)}, TypeError, "from 0 to 299, which uint8 cannot hold"),
        ({"out": np.zeros(3, np.int64)}, ValueError, r"out has shape \(3,\)"),
    ],
)
def test_bad_input_is_refused(changes, kind, message):
    with refused(kind, message):
        tw.sample(**{"logits": np.zeros((2, 300)), "uniform": np.zeros(2)} | changes)
