"""Seeded mixtures of attention's dtypes, sizes, layouts and rules, against float64. Each compiles its own kernels."""

import contextlib
import math
import random

import pytest
import torch

import tilewright as tw

from support.attention import FAMILIES, check, inputs, kernels, paged
from support.placement import DENSE, LAYOUTS, UNREAD, Layout, Placed

# On each target, each family runs for this many seeds, of which the first few are quick.
SEEDS = {
    "cpu": {"portable": (150, 4)},
    "simulator": {"hopper": (24, 0), "decode": (16, 0), "ampere": (10, 0), "portable": (10, 0)},
    "gpu": {"hopper": (24, 24), "decode": (16, 16), "ampere": (10, 10), "portable": (10, 10)},
}
ALIGNED = DENSE, DENSE, LAYOUTS["pitched"], Layout(order=(0, 2, 1)), Layout(offset=8)
UNALIGNED = *(LAYOUTS[x] for x in ("odd_pitch", "offset", "stepped", "transposed")), Layout(repeated=(3,))


def cases():
    for target, families in SEEDS.items():
        for family, (count, quick) in families.items():
            gpu = [pytest.mark.hopper if family in ("hopper", "decode") else pytest.mark.gpu] * (target == "gpu")
            for seed in range(count):
                yield pytest.param(target, family, seed, marks=gpu + [pytest.mark.exhaustive] * (seed >= quick))


def striped(b, h, i, j, slopes, width):
    return (i // width + j // width + b) % 3 != 1


def by_head(b, h, i, j, slopes, width):
    return (j + 16 * h) % (2 * width) < width


def biased(score, b, h, i, j, slopes, width):
    return score - slopes[h] * abs(i - j)


class Case:
    """Draws one call. `arrays` are Q, K and V, and `keywords` are those of `check`."""

    def __init__(self, family, seed, device, is_host):
        self.chance, self.device = random.Random(f"{family} {seed}"), device
        self.generator, choice = torch.Generator().manual_seed(seed), self.chance.choice
        self.needs_tma = family in ("hopper", "decode")
        dtypes = [torch.bfloat16, torch.float16] * (is_host or family != "portable")
        dtype = choice(dtypes + [torch.float32, torch.float32, torch.float64] * (family == "portable"))
        dim = self.head_size()
        value_dim = self.head_size() if self.sometimes(0.3) else dim
        storage = choice(["plain", "plain", "packed", "lengths", "paged"])
        batch, kv_heads, group = (
            1 if storage == "packed" else choice([1, 2, 3]),
            choice([1, 2]),
            choice([1, 1, 2, 3, 4]),
        )
        queries = choice([1, 1, 2, 7, 20] if family == "decode" else [1, 3, 64, 65, 129, 200])
        keys = choice([5, 63, 128, 129, 257, 400])
        self.shape = batch, kv_heads * group, queries, keys
        self.arrays = inputs(*self.shape[:2], kv_heads, queries, keys, dim, value_dim, dtype, device, seed)
        self.keywords = {"backward": storage != "paged"}
        self.draw_storage(storage)
        self.draw_rules()
        self.draw_mask(dtype)
        layouts = ALIGNED if self.needs_tma or self.sometimes(0.5) else ALIGNED + UNALIGNED[: 4 + (storage == "plain")]
        self.arrays = [Placed(x, device, choice(layouts), UNREAD).write(x).tensor for x in self.arrays]

    def sometimes(self, share):
        return self.chance.random() < share

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator).to(self.device)

    def integers(self, values):
        return torch.tensor(values, dtype=self.chance.choice([torch.int32, torch.int64]), device=self.device)

    def head_size(self):
        if self.sometimes(0.4):
            return self.chance.choice([64, 128, 256])
        return 8 * self.chance.randint(1, 32) if self.needs_tma or self.sometimes(0.6) else self.chance.randint(1, 256)

    def draw_storage(self, storage):
        (batch, _, queries, keys), (q, k, v), chance = self.shape, self.arrays, self.chance
        if storage == "packed":
            count = chance.randint(1, 5)
            for name, length, arrays in (("cu_seqlens_q", queries, [q]), ("cu_seqlens_k", keys, [k, v])):
                end = length - chance.choice([0, length // 4])
                self.keywords[name] = self.integers([0, *sorted(chance.randint(0, end) for _ in range(count - 1)), end])
                for x in arrays:
                    x[:, :, end:] = math.nan
        elif storage != "plain":
            lengths = [keys - chance.randint(0, 3), *(chance.randint(0, keys) for _ in range(batch - 1))]
            self.keywords["kv_lengths"] = self.integers(lengths)
            for b, length in enumerate(lengths):
                k[b, :, length:], v[b, :, length:] = math.nan, math.nan
        if storage == "paged":
            page = chance.choice([16, 32, 48, 256] if self.needs_tma else [1, 5, 16, 100])
            *self.arrays[1:], table = paged(k, v, page, self.keywords["kv_lengths"])
            self.keywords["block_table"] = self.integers(table.tolist())
            self.shape = *self.shape[:3], table.shape[1] * page

    def draw_rules(self):
        choice, keywords = self.chance.choice, self.keywords
        keywords["causal"] = choice([False, True, True, "top_left"])
        keywords["window"] = choice([None, None, (choice([3, 70, 200]), choice([None, 0, 9])), (None, 40)])
        keywords["scale"], keywords["softcap"] = choice([None, None, None, 0.1, -0.1, 0.0]), choice([None, None, 2.0])
        if self.sometimes(0.3):
            keywords["sinks"] = self.uniform(self.shape[1]) * 4

    def draw_mask(self, dtype):
        kind, keywords = self.chance.choice([None, None, None, "bool", "bool", "additive", "function"]), self.keywords
        form = [
            size if self.sometimes(share) else 1 for size, share in zip(self.shape, (0.5, 0.3, 0.8, 1), strict=True)
        ]
        if kind in ("bool", "additive"):
            visible = self.uniform(*form) < 0.7
            visible[..., 64:192] = self.sometimes(0.5)
            bias = self.uniform(*form).to(self.chance.choice([dtype, torch.float32]))
            keywords["mask"] = visible if kind == "bool" else bias.masked_fill(~visible, -math.inf)
        elif kind == "function":
            keywords["mask"] = self.chance.choice([striped, by_head])
        if self.sometimes(0.15):
            keywords["score_mod"] = biased
        if kind == "function" or "score_mod" in keywords:
            keywords["score_args"] = self.uniform(self.shape[1]) / 16, self.chance.choice([5, 128])


@pytest.mark.parametrize(("target", "family", "seed"), list(cases()))
def test_any_mixture(target, family, seed):
    case = Case(family, seed, "cuda" if target == "gpu" else "cpu", target == "cpu")
    simulated = tw.simulate(multiprocessors=4) if target == "simulator" else contextlib.nullcontext()
    with simulated, kernels(*FAMILIES[family][:2]) as names:
        check(*case.arrays, **case.keywords)
    assert len(names) == 1 + case.keywords["backward"]
