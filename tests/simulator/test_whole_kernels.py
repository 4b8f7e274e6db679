"""Kernels as a user would write them, in the simulator and on a GPU, with integer data that makes the answer exact."""

import pytest
import torch

import tilewright as tw
from tilewright import lang

TILE, DEPTH = 64, 32


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.hopper)])
def either_machine(request):
    with torch.device("cuda") if request.param == "gpu" else tw.simulate():
        yield


def integers(*shape, dtype=torch.float16):
    return torch.randint(-2, 3, shape).to(dtype)


def start_filling(stage, x, top, left):
    """Copies a tile of `x`, with zeros past its edges. The stage's rows are padded by 16 bytes."""
    rows, chunks = stage.shape[0], stage.shape[1] // 8 - 1
    for task in range(rows * chunks // lang.block_size()):
        row, chunk = divmod(task * lang.block_size() + lang.thread_index(), chunks)
        inside = top + row < x.shape[0] and left + 8 * chunk < x.shape[1]
        lang.cp_async(stage.at(row, 8 * chunk), x.at(top + row, left + 8 * chunk), 16, mask=inside)


@tw.kernel
def multistage(a, b, out, stages: lang.Constant[int], fault):
    """Four warps each take 32 x 32 of a tile. The rows of `a` and `b` are whole 16-byte chunks."""
    lefts = lang.shared(a.dtype, (stages, TILE, DEPTH + 8))
    rights = lang.shared(b.dtype, (stages, DEPTH, TILE + 8))
    sums = lang.registers(lang.float32, (2, 4, 4), 0)
    top, left, lane = lang.block_index(0) * TILE, lang.block_index(1) * TILE, lang.lane_index()
    row, column = lang.warp_index() // 2 * 32, lang.warp_index() % 2 * 32

    def start(step):
        start_filling(lefts[step % stages], a, top, step * DEPTH)
        start_filling(rights[step % stages], b, step * DEPTH, left)
        lang.cp_async_commit()

    for step in range(stages - 1):
        start(step)
    for step in range((a.shape[1] + DEPTH - 1) // DEPTH):
        lang.cp_async_wait(stages - 2 + (fault == "short wait"))
        if fault == "early refill":
            start(step + stages - 1)
        lang.sync_block()
        if fault != "early refill":
            start(step + stages - 1)
        stage, down, across = step % stages, lane % 16, lane // 16 * 8
        for k in range(0, DEPTH, 16):
            of_a = [lang.ldmatrix(lefts.at(stage, row + i + down, k + across)) for i in (0, 16)]
            for j in range(2):
                of_b = lang.ldmatrix(rights.at(stage, k + down, column + 16 * j + across), transpose=True)
                for i in range(2):
                    lang.mma(sums[i, 2 * j], of_a[i], of_b[:2], a.dtype)
                    lang.mma(sums[i, 2 * j + 1], of_a[i], of_b[2:], a.dtype)
    lang.cp_async_wait()
    for i in range(2):
        for j in range(4):
            for value in range(4):
                m = top + row + 16 * i + value // 2 * 8 + lane // 4
                n = left + column + 8 * j + lane % 4 * 2 + value % 2
                out.store((m, n), sums[i, j, value], mask=m < out.shape[0] and n < out.shape[1])


def run_multistage(dtype, stages, fault=None):
    a, b, out = integers(100, 168, dtype=dtype), integers(168, 72, dtype=dtype), torch.zeros(100, 72)
    multistage.launch(a, b, out, stages, fault, grid=(2, 2), block=128)
    return torch.equal(out.double(), a.double() @ b.double())


@pytest.mark.parametrize(("dtype", "stages"), [(torch.float16, 3), (torch.bfloat16, 2)])
def test_a_multistage_matmul_through_cp_async_ldmatrix_and_mma(either_machine, dtype, stages):
    assert run_multistage(dtype, stages)


@pytest.mark.parametrize(("fault", "kind"), [("short wait", "missing wait"), ("early refill", "stage overwritten")])
def test_a_mistimed_stage_is_reported(fault, kind):
    with pytest.raises(tw.SimulationError, match=kind), tw.simulate():
        run_multistage(torch.float16, 3, fault)
