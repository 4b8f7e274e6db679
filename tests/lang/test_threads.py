"""Indices, barriers, warp exchanges and atomics."""

import functools
import operator

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import lang

from support.kernels import assert_refused, assert_same, launch, numpy_dtype, to_numpy, to_torch

CLUSTER_DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)]


def test_indices(device):
    def record(out):
        row = out[lang.global_index(0), lang.global_index(1), lang.global_index(2)]
        for axis in range(3):
            row[axis], row[3 + axis] = lang.thread_index(axis), lang.block_index(axis)
            row[6 + axis] = 100 * lang.grid_size(axis) + lang.block_size(axis)
        row[9], row[10] = lang.warp_index(), lang.lane_index()

    grid, block = (2, 3, 2), (5, 4, 3)
    out = torch.zeros(10, 12, 6, 11, dtype=torch.int32, device=device)
    launch(record, out, grid=grid, block=block)
    for position, row in zip(np.ndindex(10, 12, 6), out.reshape(-1, 11).tolist(), strict=True):
        blocks, (x, y, z) = np.divmod(position, block)
        assert row == [x, y, z, *blocks, 205, 304, 203, *divmod(x + 5 * y + 20 * z, 32)]


@pytest.mark.parametrize("device", CLUSTER_DEVICES)
def test_clusters(device):
    def exchange(posted, out):
        x, y = lang.block_index(0), lang.block_index(1)
        posted[x, y] = 10 * x + y
        lang.sync_cluster()
        facts = lang.cluster_index(0), lang.cluster_index(1), lang.cluster_rank(), lang.cluster_size(1)
        for position, fact in enumerate((*facts, posted[x ^ 1, y ^ 1])):
            out[x, y, position] = fact

    posted, out = (torch.zeros(shape, dtype=torch.int32, device=device) for shape in ((4, 6), (4, 6, 5)))
    launch(exchange, posted, out, grid=(4, 6), cluster=(2, 2))
    expected = [[x // 2, y // 2, x % 2 + y % 2 * 2, 2, 10 * (x ^ 1) + (y ^ 1)] for x, y in np.ndindex(4, 6)]
    assert out.reshape(-1, 5).tolist() == expected


def test_barriers_in_a_loop_after_some_threads_return(device):
    def scan(x):
        i, sums = lang.thread_index(), lang.shared(x.dtype, 96)
        if i >= 96:
            return
        sums[i], distance = x[lang.block_index(), i], lang.cast(1, lang.int32)
        while distance < 96:
            lang.sync_block()
            addend = sums[i - distance] if i >= distance else 0
            lang.sync_block()
            sums[i] += addend
            distance *= 2
        x[lang.block_index(), i] = sums[i]

    x = torch.arange(3 * 96, device=device).reshape(3, 96)
    expected = x.cumsum(1)
    launch(scan, x, grid=3, block=128)
    assert torch.equal(x, expected)


def test_named_and_warp_barriers(device):
    def reverse(out):
        i, board = lang.thread_index(), lang.shared(lang.int32, (2, 128))
        board[0, i] = i
        lang.sync_named(1 + i // 64, 64)
        board[1, i] = board[0, i ^ 63]
        lang.sync_warp()
        out[i] = board[1, i ^ 1]

    out = torch.zeros(128, dtype=torch.int32, device=device)
    launch(reverse, out, block=128)
    assert out.tolist() == [i ^ 62 for i in range(128)]


def test_the_host_reports_a_deadlock_and_carries_on():
    @tw.kernel
    def waits(x, split):
        lang.sync_named(2 if lang.thread_index() < split else 1, 64)
        x[lang.thread_index()] = 1

    x = torch.zeros(64)
    with pytest.raises(tw.Error, match="deadlocked"):
        waits.launch(x, 32, grid=1, block=64)
    assert not x.any()
    waits.launch(x, 0, grid=1, block=64)
    assert x.all()


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "int64", "float64"])
def test_shuffles(dtype, device):
    def exchange(x, out):
        i = lang.thread_index()
        moved = lang.shuffle(x[i], 37), lang.shuffle(x[i], 3 * i), lang.shuffle_xor(x[i], 5)
        moved += lang.shuffle_up(x[i], 3), lang.shuffle_down(x[i], 3), lang.shuffle(lang.line([x[0], x[i]]), 2)[1]
        for position, value in enumerate(moved):
            out[position, i] = value

    x = (np.random.default_rng(0).integers(-2, 3, 64) * np.arange(64) * (2**33 + 1)).astype(numpy_dtype(dtype))
    out = to_torch(np.zeros((6, 64), x.dtype), device)
    launch(exchange, to_torch(x, device), out, block=64)
    warp, lane = np.divmod(np.arange(64), 32)
    sources = [5, 3 * lane % 32, lane ^ 5, lane - 3 * (lane >= 3), lane + 3 * (lane < 29), 2]
    assert_same(to_numpy(out), np.array([x[32 * warp + source] for source in sources]))


def test_ballot(device):
    def vote(out):
        out[lang.thread_index()] = lang.ballot(lang.thread_index() % 3)

    out = torch.zeros(64, dtype=torch.int64, device=device)
    launch(vote, out, block=64)
    assert out.tolist() == [sum(1 << lane for lane in range(32) if (i // 32 * 32 + lane) % 3) for i in range(64)]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_integer_atomics(dtype, device):
    updates = lang.atomic_min, lang.atomic_max, lang.atomic_and, lang.atomic_or, lang.atomic_xor

    def update(x, cells, earlier):
        i = lang.global_index()
        for position, atomic in enumerate(updates):
            atomic(cells, position, x[i])
        earlier[0, i] = lang.atomic_add(cells, 5, 2)
        earlier[1, i] = lang.atomic_exchange(cells, 6, i + 1)
        earlier[2, i] = lang.atomic_compare_exchange(cells, 7, 0, i + 1)

    info = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(info.min, info.max, 512, dtype) >> 2 << 2 | 1
    cells = to_torch(np.array([x[0]] * 4 + [0] * 4, dtype), device)
    earlier = to_torch(np.zeros((3, 512), dtype), device)
    launch(update, to_torch(x, device), cells, earlier, grid=16, block=32)
    cells, (added, exchanged, compared) = to_numpy(cells).tolist(), to_numpy(earlier).tolist()
    folds = min, max, operator.and_, operator.or_, operator.xor
    assert cells[:6] == [*(functools.reduce(fold, x.tolist()) for fold in folds), 1024]
    assert sorted(added) == list(range(0, 1024, 2))
    assert sorted([*exchanged, cells[6]]) == list(range(513))
    assert compared == [0 if i + 1 == cells[7] else cells[7] for i in range(512)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_last_block_sees_every_shared_sum(dtype, device):
    def total(partial, arrivals, out):
        block_sum = lang.shared(dtype, 1)
        if lang.thread_index() == 0:
            block_sum[0] = 0
        lang.sync_block()
        lang.atomic_add(block_sum, 0, lang.global_index() / 2)
        lang.sync_block()
        if lang.thread_index() == 0:
            partial[lang.block_index()] = block_sum[0]
            lang.fence()
            if lang.atomic_add(arrivals, 0, 1) == lang.grid_size() - 1:
                lang.fence()
                for block in range(lang.grid_size()):
                    out[0] += lang.atomic_add(partial, block, 0)

    partial, out = torch.zeros(20, dtype=dtype, device=device), torch.zeros(1, dtype=dtype, device=device)
    launch(total, partial, torch.zeros(1, dtype=torch.int32, device=device), out, grid=20, block=40)
    assert out.item() == sum(range(800)) / 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: lang.thread_index(3), "the axis must be the constant 0, 1 or 2"),
        (lambda a, b: lang.block_index(a), "the axis must be the constant 0, 1 or 2"),
        (lambda a, b: lang.sync_named(0, 32), "from 1 to 15"),
        (lambda a, b: lang.sync_named(1, 48), "whole warps of the block"),
        (lambda a, b: lang.sync_named(1, 96), "whole warps of the block"),
        (lambda a, b: lang.shuffle(a, a / b), "a lane must be an integer"),
        (lambda a, b: lang.ballot(lang.line([a, b])), "differs by lane"),
        (lambda a, b: lang.atomic_add(lang.registers(lang.int32, 1), 0, a), "needs global or shared"),
        (lambda a, b: lang.atomic_max(lang.shared(lang.float32, 1), 0, a), "needs global or shared int32"),
        (lambda a, b: lang.atomic_add(lang.shared(lang.int32, 2), 0, lang.line([a, b])), "takes a scalar"),
    ],
)
def test_is_refused(function, message):
    assert_refused(function, message, block=64)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x: lang.atomic_add(x, 0, 0.5), "takes an integer"),
        (lambda x: lang.atomic_add(x[0], 0, 1), "takes a tensor"),
    ],
)
def test_an_atomic_refuses_a_float_for_integers_and_a_value_for_a_tensor(body, words):
    with pytest.raises(RuntimeError, match=words):
        launch(body, torch.zeros(1, dtype=torch.int32))
