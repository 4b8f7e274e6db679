"""Each kernel is right when `fault` is None. Each fault must be reported at the line marked with its name."""

import re
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright import lang

LINES = Path(__file__).read_text().splitlines()
SEEDS = range(4)


def place(marker):
    (number,) = [i for i, line in enumerate(LINES, 1) if marker in line.partition("  # ")[2].split(", ")]
    return f"{__file__}:{number}"


def report_of(run, fault, kind, marker=None):
    """Checks the fault's kind, line and thread under several seeds, and returns the last report."""
    for seed in SEEDS:
        with pytest.raises(tw.SimulationError) as caught, tw.simulate(seed=seed):
            run(fault)
        report = str(caught.value)
        assert f": {kind}: " in report.splitlines()[0]
        assert re.search(re.escape(place(marker or fault)) + r"\b", report), report
        assert re.search(r"threads? \d+(-\d+)? of block \d+", report)
    return report


@tw.kernel
def reverse(x, out, fault):
    staging, i = lang.shared(lang.float32, 64), lang.thread_index()
    staging[i + (fault == "past shared")] = x[1, i + (fault == "past row")]  # past shared, past row
    if fault != "no barrier" and (fault != "divergent barrier" or i < 32):
        lang.sync_block()  # divergent barrier
    if fault == "divergent barrier" and i >= 32:
        lang.sync_named(1, 64)
    out[i] = staging[63 - i]  # no barrier


def run_reverse(fault):
    x, out = torch.arange(192.0).view(3, 64), torch.zeros(64)
    reverse.launch(x, out, fault, grid=1, block=64)
    return torch.equal(out, x[1].flip(0))


@tw.kernel
def ring(source, out, fault):
    """A producer streams four boxes through one buffer, and a consumer warp adds them up."""
    buffer, barriers = lang.shared(lang.float32, (9, 32), alignment=128), lang.mbarriers(2)
    full, empty, i = barriers[0], barriers[1], lang.thread_index()
    if i == 0:
        full.init(1)
        empty.init(33 if fault == "one arrival short" else 32)
        lang.fence_mbarrier_init()
    if fault != "no sync after init":
        lang.sync_block()
    if i == 32:
        for step in range(4):
            if fault != "no wait for empty":
                empty.wait(1 - step % 2)  # one arrival short
            elif step:
                full.wait(1 - step % 2)
            extra = {"too many bytes": 16, "too few bytes": -16}.get(fault, 0)
            full.arrive_expecting(source.transfer_bytes + extra)  # too many bytes, too few bytes
            start = buffer.at(0, i // 8 if fault == "odd buffer" else 0)
            corner = 8 * step, int(fault == "odd coordinate")
            lang.tma_load(start, source, corner, full)  # no wait for empty, odd buffer, odd coordinate
    elif i < 32:
        total = 0.0
        for step in range(1 if fault == "no wait for full" else 4):
            if fault != "no wait for full":
                full.wait(step % 2)
            else:
                lang.sync_named(1, 32)
            total += sum(buffer[row, i] for row in range(8))  # no wait for full
            empty.arrive()
        out[i] = total


def run_ring(fault):
    x, out = torch.arange(1024.0).view(32, 32), torch.zeros(32)
    ring.launch(tw.tensor_map(x, (8, 32)), out, fault, grid=1, block=64)
    return torch.equal(out, x.sum(0))


@tw.kernel
def write_out(target, fault):
    buffer, i = lang.shared(lang.float32, 32, alignment=128), lang.thread_index()
    for step in range(2):
        buffer[i] = i + 32 * step  # no wait for the store
        if fault != "no fence":
            lang.fence_proxy_async()
        lang.sync_block()
        if i == 0:
            lang.tma_store(target, (32 * step,), buffer)  # no fence, no last wait, ragged row
            lang.tma_store_commit()
            if fault != ("no wait for the store", "no last wait")[step]:
                lang.tma_store_wait()
        lang.sync_block()


def run_write_out(fault):
    out = torch.zeros(64)
    write_out.launch(tw.tensor_map(out[: 61 if fault == "ragged row" else 64], (32,)), fault, grid=1, block=32)
    return torch.equal(out, torch.arange(64.0))


@tw.kernel
def matmul(out, fault):
    tile, sums, i = (
        lang.shared(lang.float16, (64, 16), alignment=128),
        lang.registers("float32", 4, 0),
        lang.thread_index(),
    )
    tile.store((i // 2, i % 2 * 8), lang.line([2.0] * 8))
    if fault != "no fence for wgmma":
        lang.fence_proxy_async()
    lang.sync_block()
    matrix = lang.wgmma_descriptor(tile, leading_bytes=128, stride_bytes=256)
    if fault != "no wgmma_fence":
        lang.wgmma_fence()
    lang.wgmma(sums, matrix, matrix, lang.float16)  # no fence for wgmma, no wgmma_fence
    lang.wgmma_commit()
    if fault == "overwritten under wgmma":
        lang.sync_block()
        tile[0, 0] = 0  # overwritten under wgmma
    if fault == "early result":
        out[i] = sums[0]  # early result
    if fault == "early line":
        out[i] = sums.load(2, 2)[0]  # early line
    if fault == "early clearing":
        sums[3] = 0  # early clearing
    lang.wgmma_wait(0, sums)
    out[i] = sums[0]


def run_matmul(fault):
    out = torch.zeros(128)
    matmul.launch(out, fault, grid=1, block=128)
    return bool((out == 64).all())


@tw.kernel
def copy_async(x, out, fault):
    staging, i = lang.shared(lang.float32, (32, 4)), lang.thread_index()
    lang.cp_async(staging.at(i, 0), x.at(4 * i + (fault == "odd source")), 16, mask=i < 31)  # odd source
    lang.cp_async_commit()
    lang.cp_async_wait(int(fault == "no wait for cp.async"))
    row = staging.at(i, i % 2 if fault == "odd row" else 0)
    lang.sync_warp()
    if fault == "odd row":
        lang.ldmatrix(row)  # odd row
    out.store(4 * i, staging.load((i, 0), 4))  # no wait for cp.async


def run_copy_async(fault):
    x, out = torch.arange(1.0, 129.0), torch.ones(128)
    copy_async.launch(x, out, fault, grid=1, block=32)
    return torch.equal(out, x * (x <= 124))


@tw.kernel
def swap(out, fault):
    mine = lang.shared(lang.int32, 1)
    mine[0] = lang.cluster_rank() + 10
    lang.sync_cluster()
    out[lang.block_index()] = mine.in_block(1 - lang.cluster_rank())[0]  # early exit
    if fault != "early exit":
        lang.sync_cluster()


def run_swap(fault):
    out = torch.zeros(2, dtype=torch.int32)
    swap.launch(out, fault, grid=2, block=1, cluster=2)
    return out.tolist() == [11, 10]


@pytest.mark.parametrize("run", [run_reverse, run_ring, run_write_out, run_matmul, run_copy_async, run_swap])
def test_without_a_fault_every_order_gives_the_right_answer(run):
    for seed in SEEDS:
        with tw.simulate(seed=seed):
            assert run(None)


@pytest.mark.parametrize(
    ("run", "fault", "kind", "words"),
    [
        (run_reverse, "past row", "out-of-bounds access", "thread 63 of block 0 uses index 64 on an axis of `x`"),
        (run_reverse, "past shared", "out-of-bounds access", "whose size is 64"),
        (run_write_out, "ragged row", "out-of-bounds access", "overwrites 12 bytes past the end of a row"),
        (run_ring, "odd buffer", "misaligned access", "shared byte 16 where a multiple of 128"),
        (run_ring, "odd coordinate", "misaligned access", "4 bytes past a multiple of 16"),
        (run_copy_async, "odd source", "misaligned access", "4 bytes past a multiple of 16"),
        (run_copy_async, "odd row", "misaligned access", "a multiple of 16 is needed"),
        (run_reverse, "divergent barrier", "deadlock", "sync_named, which 32 of 64 threads have reached"),
        (run_ring, "one arrival short", "deadlock", "whose phase 0 has had 32 of 33 arrivals"),
        (run_ring, "too many bytes", "wrong byte count", "expects 1040 bytes, and its copies bring 1024"),
        (run_ring, "too few bytes", "wrong byte count", "expects 1008 bytes, and its copies bring 1024"),
        (run_write_out, "no wait for the store", "stage overwritten while it is being read", "TMA copy that reads"),
        (run_matmul, "overwritten under wgmma", "stage overwritten while it is being read", "wgmma that reads"),
        (run_reverse, "no barrier", "shared-memory race", "with no barrier between them"),
        (run_write_out, "no fence", "missing fence.proxy.async", "needs fence_proxy_async()"),
        (run_matmul, "no fence for wgmma", "missing fence.proxy.async", "starts a wgmma that reads"),
        (run_matmul, "no wgmma_fence", "missing wgmma.fence", "without wgmma_fence()"),
        (run_matmul, "early result", "register in flight", "reads an accumulator of the wgmma at"),
        (run_matmul, "early line", "register in flight", "reads an accumulator of the wgmma at"),
        (run_matmul, "early clearing", "register in flight", "writes an accumulator of the wgmma at"),
        (run_write_out, "no last wait", "missing wait", "returns before this operation has finished"),
        (run_copy_async, "no wait for cp.async", "missing wait", "cp.async that writes"),
        (run_swap, "early exit", "block has ended", "sync_cluster()"),
    ],
)
def test_a_fault_is_reported_with_its_line_and_thread(run, fault, kind, words):
    assert words in report_of(run, fault, kind)


@pytest.mark.parametrize("fault", ["no wait for empty", "no wait for full"])
def test_a_copy_and_a_read_in_no_order_are_reported_whichever_comes_first(fault):
    for seed in range(8):
        kinds = "missing wait|stage overwritten while it is being read"
        with pytest.raises(tw.SimulationError, match=kinds) as caught, tw.simulate(seed=seed):
            run_ring(fault)
        assert place("no wait for empty") in str(caught.value)
        assert place("no wait for full") in str(caught.value)


def test_a_barrier_used_before_its_init_is_visible_is_reported():
    for seed in SEEDS:
        with pytest.raises(tw.SimulationError, match=r"before it is initialized|race"), tw.simulate(seed=seed):
            run_ring("no sync after init")


@pytest.mark.hopper
def test_the_hardware_does_write_past_a_ragged_row():
    out = torch.zeros(64, device="cuda")
    write_out.launch(tw.tensor_map(out[:57], (32,)), None, grid=1, block=32)
    assert out[56:].tolist() == [56, 57, 58, 59, 0, 0, 0, 0]


@tw.kernel
def gather(out, fault):
    """One thread leaves a number in the other block, and reads it back."""
    slot = lang.shared(lang.int32, 1)
    if fault != "no first sync":
        lang.sync_cluster()
    if lang.global_index() == 0:
        slot.in_block(1)[0] = 7  # no first sync
        out[0] = slot.in_block(1)[0]  # no last sync
    if fault != "no last sync" and (fault != "only the host waits" or lang.cluster_rank() == 1):
        lang.sync_cluster()


def run_gather(fault):
    out = torch.zeros(1, dtype=torch.int32)
    gather.launch(out, fault, grid=2, block=128, cluster=2)
    return out.item() == 7


def test_a_visit_outside_a_blocks_life_is_reported_even_when_the_order_is_lucky():
    report_of(run_gather, "no first sync", "block has not started")
    report_of(run_gather, "no last sync", "block has ended")
    with tw.simulate():
        assert run_gather(None)
        assert run_gather("only the host waits")


@tw.kernel
def one_stage_too_far(source, out, stage: int, fault):
    """What follows the stages and the barriers is shared memory too, so only the index shows the fault."""
    stages, _ = lang.shared(lang.float16, (2, 8, 8), alignment=128), lang.shared(lang.float16, 64)
    full, empty, i = lang.mbarriers(2), lang.mbarriers(1), lang.thread_index()
    if i == 0:
        for barrier in (full[0], full[1], empty[0]):
            barrier.init(1)
        if fault == "far barrier":
            full[stage].arrive()  # far barrier
        if fault == "far box":
            lang.tma_load(stages[stage], source, (0, 0), full[0])  # far box
    if fault == "far ldmatrix":
        lang.ldmatrix(stages.at(stage, i, 0), 1)  # far ldmatrix
    if fault == "far stmatrix":
        lang.stmatrix(stages.at(stage, i, 0), [i])  # far stmatrix
    if fault == "far descriptor":
        lang.wgmma_descriptor(stages[stage], leading_bytes=16, stride_bytes=16)  # far descriptor
    if fault == "far reshape":
        out[i] = stages[stage].reshape(64)[i]  # far reshape
    if fault == "far twin":
        out[i] = stages[stage].in_block(0)[0, 0]  # far twin


def run_one_stage_too_far(fault, stage=2):
    source = tw.tensor_map(torch.zeros(8, 8, dtype=torch.float16), (8, 8))
    one_stage_too_far.launch(source, torch.zeros(32), stage, fault, grid=1, block=32)


@pytest.mark.parametrize("use", ["barrier", "box", "ldmatrix", "stmatrix", "descriptor", "reshape", "twin"])
def test_an_index_is_checked_wherever_its_address_goes(use):
    assert "uses index 2 on an axis" in report_of(run_one_stage_too_far, f"far {use}", "out-of-bounds access")


def test_the_rows_that_ldmatrix_ignores_may_lie_outside():
    with tw.simulate():
        run_one_stage_too_far("far ldmatrix", stage=1)


@tw.kernel
def split_warp(out, fault):
    tile, i = lang.shared(lang.float16, (32, 8)), lang.thread_index()
    if fault == "two counts":
        _ = lang.ldmatrix(tile.at(i, 0))[0] if i < 8 else lang.ldmatrix(tile.at(i << 20, 0), 1)[0]  # two counts
    elif i < 16:
        lang.ldmatrix(tile.at(i, 0))  # two lines
    else:
        lang.ldmatrix(tile.at(i, 0))


@pytest.mark.parametrize("fault", ["two lines", "two counts"])
def test_a_warp_split_between_two_instructions_of_one_kind_is_reported(fault):
    report_of(lambda fault: split_warp.launch(torch.zeros(32), fault, grid=1, block=32), fault, "divergence")


@tw.kernel
def spin(flag, fault):
    if fault == "atomic spin":
        while lang.atomic_add(flag, 0, 0) == 0:  # atomic spin
            pass
    else:
        while flag[0] == 0:  # plain spin
            pass


@pytest.mark.parametrize("fault", ["atomic spin", "plain spin"])
def test_a_spin_that_nothing_ends_is_a_deadlock(fault):
    words = re.escape(place(fault)) + r": deadlock: thread \d of block 0 spins"
    with pytest.raises(tw.SimulationError, match=words), tw.simulate():
        spin.launch(torch.zeros(1, dtype=torch.int32), fault, grid=1, block=2)
