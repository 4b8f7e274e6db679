"""Bulk copies, and the copies that add."""

import pytest
import torch

import tilewright as tw
from tilewright import lang

from support.kernels import assert_refused, launch

SUMMED = [torch.float32, torch.float16, torch.bfloat16, torch.int32]


def started_barrier(nbytes):
    barrier = lang.mbarriers(1)[0]
    barrier.init(1)
    lang.fence_mbarrier_init()
    barrier.arrive_expecting(nbytes)
    return barrier


def finish_stores():
    lang.tma_store_commit()
    lang.tma_store_wait(written=True)


def relay(source, target, nbytes, start, store, fault=None):
    buffer, barrier = lang.shared(source.dtype, 64), started_barrier(nbytes)
    lang.fence_proxy_async("global")
    lang.bulk_load(buffer, source.at(start), nbytes, barrier)
    if fault != "no wait for the load":
        barrier.wait(0)
    if fault == "the wrong fence":
        buffer[0] = 1
        lang.fence_proxy_async("global")
    store(target, buffer, nbytes)
    if fault == "an early write":
        buffer[0] = 1
    if fault != "no wait for the store":
        finish_stores()


def test_bulk_copies_move_a_run_time_number_of_bytes(hopper):
    source, target = torch.arange(64.0, device=hopper), torch.zeros(64, device=hopper)
    launch(relay, source, target, 48, 8, lang.bulk_store)
    assert target.tolist() == [*range(8, 20), *[0] * 52]


def test_a_prefetch_changes_no_value(hopper):
    def hinted(source, target):
        buffer, barrier = lang.shared(source.dtype, 64), started_barrier(256)
        lang.bulk_prefetch(source, 256)
        lang.bulk_load(buffer, source, 256, barrier)
        barrier.wait(0)
        lang.bulk_store(target, buffer, 256)
        finish_stores()

    source, target = torch.arange(64.0, device=hopper), torch.zeros(64, device=hopper)
    launch(hinted, source, target)
    assert torch.equal(source, target)


def terms(dtype, device):
    """Returns two arrays whose sums round, and in float16 also overflow or are subnormal."""
    values = torch.randn(2, 64, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 1000
    values[:, :4] = torch.tensor([[6e4, 3e-7, 2048, -0.5], [6e4, -1e-7, 1, 0.5]])
    return [x.to(dtype).to(device) for x in values]


@pytest.mark.parametrize("dtype", [*SUMMED, torch.int64, torch.float64], ids=str)
def test_every_block_adds_in_bulk_to_one_place(hopper, dtype):
    source, target = terms(dtype, hopper)
    expected = target + source + source
    launch(relay, source, target, source.nbytes, 0, lang.bulk_reduce_add, grid=2)
    assert torch.equal(target, expected)


def add_box(source, target):
    box, barrier = lang.shared(source.dtype, source.box_dim, alignment=1024), started_barrier(source.transfer_bytes)
    lang.tma_load(box, source, (0, 0), barrier)
    barrier.wait(0)
    lang.tma_reduce_add(target, (1, 0), box)
    finish_stores()


@pytest.mark.parametrize("dtype", SUMMED, ids=str)
def test_every_block_adds_a_swizzled_box_that_overhangs_the_array(hopper, dtype):
    source, target = (x.view(-1, 32 // dtype.itemsize).repeat(2, 1) for x in terms(dtype, hopper))
    expected = target.clone()
    for _ in range(2):
        expected[1:] += source[:-1]
    launch(add_box, *(tw.tensor_map(x, x.shape, swizzle="32B") for x in (source, target)), grid=2)
    assert torch.equal(target, expected)


def test_a_map_that_the_copy_engine_cannot_add_is_refused():
    box = tw.tensor_map(torch.zeros(2, 16, dtype=torch.uint8), (2, 16))
    with pytest.raises(tw.CompileError, match=r"takes a map of float16, .* not uint8"), tw.simulate():
        launch(add_box, box, box)


@pytest.mark.parametrize(
    ("nbytes", "start", "fault", "words"),
    [
        (24, 0, None, "wrong byte count: .* 24 bytes, not a positive multiple of 16"),
        (16, 1, None, "misaligned access: .* 4 bytes past a multiple of 16"),
        (32, 124, None, "out-of-bounds access: .* outside every array"),
        (512, 0, None, "out-of-bounds access: .* 512 bytes from shared byte 0"),
        (16, 0, "no wait for the load", "missing wait"),
        (16, 0, "no wait for the store", "missing wait"),
        (16, 0, "the wrong fence", "missing fence.proxy.async"),
        (16, 0, "an early write", "stage overwritten while it is being read"),
    ],
)
def test_the_simulator_reports_a_faulty_bulk_copy(nbytes, start, fault, words):
    with pytest.raises(tw.SimulationError, match=words), tw.simulate():
        tw.kernel(relay).launch(
            torch.zeros(128), torch.zeros(128), nbytes, start, lang.bulk_reduce_add, fault, grid=1, block=1
        )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: lang.bulk_store(x, lang.shared("float32", 8), 8), "a positive multiple of 16 bytes, not 8"),
        (lambda x: lang.bulk_store(x, lang.shared("float32", 8).at(1), 16), "aligned to 16 bytes"),
        (lambda x: lang.bulk_store(lang.shared("float32", 8), x, 16), "buffer of bulk_store needs shared memory"),
        (lambda x: lang.bulk_reduce_add(x, lang.shared("float16", 8), 16), "not float16 into float32"),
        (lambda x: lang.bulk_load(lang.shared("float32", 8), x, 16, 0), "needs one of tw.lang.mbarriers"),
    ],
)
def test_bad_arguments_of_a_bulk_copy_are_refused(call, words):
    with pytest.raises(tw.CompileError, match=words):
        launch(call, torch.zeros(8))


def test_a_fence_names_a_memory_space():
    assert_refused(lambda a, b: lang.fence_proxy_async("local"), "it must be 'shared' or 'global'")
