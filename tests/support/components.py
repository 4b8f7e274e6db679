"""Seeded combinations of the matmul components."""

import functools
import itertools
import random
from typing import NamedTuple

import torch

from tilewright import lang
from tilewright.kernels import gemm

SYNC = gemm.SyncCyclic, gemm.SyncStrided, gemm.SyncTilewise, gemm.SyncOrdered
ASYNC = gemm.AsyncCyclic, gemm.AsyncStrided, gemm.AsyncCooperative
STRATEGIES = *SYNC, *ASYNC, gemm.Tma

# The strategies that each mainloop must run.
MAINLOOPS = {
    gemm.SingleStage(): (*SYNC, *ASYNC),
    gemm.DoubleBuffered(): (*SYNC, *ASYNC),
    gemm.Multistage(3): ASYNC,
    gemm.Cooperative(3): STRATEGIES,
    gemm.PingPong(2): STRATEGIES,
}
LAYOUTS = gemm.SwizzledLayout(), gemm.StridedLayout(), gemm.ContiguousLayout("row"), gemm.ContiguousLayout("column")
TILES = gemm.RegisterTile((8, 16)), gemm.MmaTile((2, 2)), gemm.WgmmaTile(1)
SCHEDULES = gemm.TilePerBlock(), gemm.Persistent(band=2), gemm.SplitK(parts=2)
STORES = gemm.DirectStore(), gemm.StagedStore(), gemm.TmaStore()

_ODD_TILES = gemm.RegisterTile((4, 8), 2, 2, 2, 2), gemm.MmaTile((1, 1)), gemm.MmaTile((3, 2)), gemm.WgmmaTile(2)
_ODD_LAYOUTS = gemm.StridedLayout(0), gemm.ContiguousLayout("row", 64), gemm.ContiguousLayout("column", 32)
_ACCUMULATORS = gemm.PlainAccumulator, gemm.PromotedAccumulator, gemm.CompensatedAccumulator, gemm.ScaledAccumulator
_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.float8_e4m3fn


class Case(NamedTuple):
    """A composition, and whether each operand has K contiguous."""

    composition: gemm.Composition
    k_major: tuple[bool, bool]
    dtype: torch.dtype = torch.bfloat16

    @property
    def out_dtype(self):
        return torch.int32 if self.dtype is torch.int8 else torch.float16

    @property
    def loads(self):
        """The strategy, mainloop, operand layout and precompute of each operand."""
        x = self.composition
        return [
            (type(y), x.mainloop, major, y.precompute_job) for y, major in zip((x.a, x.b), self.k_major, strict=True)
        ]

    def refusal(self):
        x = self.composition
        a, b = (gemm.Operand(_ours(self.dtype), k_major) for k_major in self.k_major)
        return x.refusal(a, b, [lang.float32 if x.schedule.splits else _ours(self.out_dtype)])

    def pairs(self):
        """Every two choices on an operand's way to the tile, and the mainloop with each later choice."""
        x = self.composition
        found = {(x.mainloop, x.schedule), (x.mainloop, x.store), (x.tile, x.schedule)}
        for (strategy, mainloop, k_major, precompute), layout in zip(self.loads, (x.a.layout, x.b.layout), strict=True):
            choices = strategy, mainloop, ("k_major", k_major), ("precompute", precompute), layout, x.tile
            found.update(itertools.combinations(choices, 2))
        return found

    def __str__(self):
        x = self.composition
        loads = [f"{y.__name__}_{'k' if major else 'outer'}{'_precomputed' * pre}" for y, _, major, pre in self.loads]
        return "-".join([*loads, *(type(y).__name__ for y in (x.mainloop, x.tile, x.schedule, x.store))])


def _ours(dtype):
    return getattr(lang, str(dtype).removeprefix("torch."))


def _drawn(rng, strategies, mainloop, k_major, precompute):
    a, b = (x(layout=rng.choice(LAYOUTS), precompute_job=y) for x, y in zip(strategies, precompute, strict=True))
    tile = TILES[-1] if isinstance(mainloop, gemm.Cooperative) else rng.choice(TILES)
    store = rng.choice(STORES) if tile.asynchronous else STORES[0]
    return Case(gemm.Composition((64, 64, 64), a, b, mainloop, tile, rng.choice(SCHEDULES), store=store), k_major)


def _accepted(draw, tries):
    """The first draw that is not refused, or else the last."""
    for _ in range(tries):
        if (case := draw()).refusal() is None:
            break
    return case


def _flips(rng):
    return rng.random() < 0.5, rng.random() < 0.5


def every_combination():
    """Strategy x mainloop x operand layouts x precompute. The other choices are drawn so that it runs, if it can."""
    rng, flags = random.Random(0), (False, True)
    return [
        _accepted(
            functools.partial(_drawn, rng, (strategy, strategy), mainloop, (a, b), (precompute, precompute)),
            400 if strategy in MAINLOOPS[mainloop] else 1,
        )
        for strategy, mainloop, a, b, precompute in itertools.product(STRATEGIES, MAINLOOPS, flags, flags, flags)
    ]


def pairwise_sample():
    """Few cases that between them have every pair of choices that a large draw has."""
    rng, pool = random.Random(1), []
    for mainloop, strategies in list(MAINLOOPS.items()) * 500:
        case = _drawn(rng, rng.choices(strategies, k=2), mainloop, _flips(rng), _flips(rng))
        if case.refusal() is None:
            pool.append((case, case.pairs()))
    numbers = {}
    masks = [(case, sum(1 << numbers.setdefault(x, len(numbers)) for x in pairs)) for case, pairs in pool]
    sample, missing = [], (1 << len(numbers)) - 1
    while missing:
        case, mask = max(masks, key=lambda x: (x[1] & missing).bit_count())
        sample.append(case)
        missing &= ~mask
    return sample


def odd_case(seed):
    """Other blocks, vectors, consumers, dtypes and accumulators too."""
    rng = random.Random(seed)
    (mainloop, strategies), dtype = rng.choice(list(MAINLOOPS.items())), rng.choice(_DTYPES)
    tiles = [x for x in TILES + _ODD_TILES if mainloop.refusal(x) is None]

    def strategy(is_b):
        kind, precompute = rng.choice(strategies), rng.random() < 0.5
        if kind is gemm.Tma:
            return kind(precompute_job=precompute, multicast=rng.choice((1, 2)) if is_b else 1)
        layout, line_bytes = rng.choice(LAYOUTS + _ODD_LAYOUTS), rng.choice((2, 4, 8, 16, 32))
        return kind(layout=layout, line_bytes=line_bytes, aligned=rng.random() < 0.7, precompute_job=precompute)

    def draw():
        block = rng.choice((32, 48, 64, 96, 128)), rng.choice((16, 24, 32, 64, 96)), rng.choice((16, 32, 48, 64))
        later = rng.choice(SCHEDULES), rng.choice(_ACCUMULATORS), rng.choice(STORES)
        return Case(
            gemm.Composition(block, strategy(False), strategy(True), mainloop, tile, *later), _flips(rng), dtype
        )

    tile = rng.choice(tiles)
    return _accepted(draw, 2000)
