import threading

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import lang

from support.catalog import first_named


@tw.kernel
def peek(out):
    out[lang.global_index()] = lang.shared(out.dtype, 4)[lang.thread_index()]


def test_fresh_shared_memory_is_poisoned():
    out = np.zeros(8, np.float32)
    with tw.simulate():
        peek.launch(out, grid=2, block=4)
    assert np.isnan(out).all()


@tw.kernel
def ask_a_lane_that_left(out):
    if lang.thread_index() == 0:
        out[0], out[1] = lang.shuffle_xor(1.0, 16), lang.ballot(True)


def test_a_lane_that_has_returned_offers_poison_and_no_vote():
    out = np.zeros(2, np.float32)
    with tw.simulate():
        ask_a_lane_that_left.launch(out, grid=1, block=32)
    assert np.isnan(out[0])
    assert out[1] == 1


@tw.kernel
def queue_up(counter, order):
    order[lang.atomic_add(counter, 0, 1)] = lang.global_index()


def order_under(seed):
    counter, order = np.zeros(1, np.int32), np.zeros(192, np.int32)
    with tw.simulate(seed=seed):
        queue_up.launch(counter, order, grid=3, block=64)
    assert sorted(order) == list(range(192))
    return order.tolist()


def test_the_seed_decides_the_order():
    assert order_under(1) == order_under(1) != order_under(2)


@tw.kernel
def hand_over(flag, out):
    if lang.thread_index() == 0:
        while lang.atomic_add(flag, 0, 0) == 0:
            pass
        out[0] = 7
    elif lang.thread_index() == 63:
        lang.atomic_exchange(flag, 0, 1)


def test_a_thread_may_spin_on_an_atomic():
    flag, out = np.zeros(1, np.int32), np.zeros(1, np.int32)
    with tw.simulate():
        hand_over.launch(flag, out, grid=1, block=64)
    assert out[0] == 7


@tw.kernel
def fetch(source, out):
    buffer, barrier = lang.shared(source.dtype, source.box_dim, alignment=128), lang.mbarriers(1)[0]
    barrier.init(1)
    lang.fence_mbarrier_init()
    barrier.arrive_expecting(source.transfer_bytes)
    lang.tma_load(buffer, source, (0,) * len(source.shape), barrier)
    barrier.wait(0)
    out[0] = buffer.reshape(source.transfer_bytes // 4)[3]


def test_a_map_over_host_memory_needs_the_simulator_and_follows_its_array():
    x, out = np.arange(8, dtype=np.float32), np.zeros(1, np.float32)
    source = tw.tensor_map(x, (4,))
    with pytest.raises(ValueError, match=r"source is a tensor map over host memory.*tw\.simulate"):
        fetch.launch(source, out, grid=1, block=1)
    with tw.simulate():
        fetch.launch(source, out, grid=1, block=1)
        assert out[0] == 3
        source.replace_address(-x)
        fetch.launch(source, out, grid=1, block=1)
        assert out[0] == -3


@pytest.mark.hopper
def test_a_gpu_launch_takes_a_pinned_array_and_refuses_an_ordinary_one():
    x, out = torch.arange(8.0), torch.zeros(1, device="cuda")
    fetch.launch(tw.tensor_map(x.pin_memory(), (4,)), out, grid=1, block=1)
    assert out.item() == 3
    with pytest.raises(ValueError, match="the array behind source is in ordinary host memory"):
        fetch.launch(tw.tensor_map(x, (4,)), out, grid=1, block=1)
    with tw.simulate():  # device arrays are not simulated
        fetch.launch(tw.tensor_map(-x.cuda(), (4,)), out, grid=1, block=1)
    assert out.item() == -3


def test_maps_that_the_model_cannot_run_are_refused():
    x, out = np.zeros((2, 4, 32), np.float32), np.zeros(1, np.float32)
    with tw.simulate():
        with pytest.raises(tw.Error, match="wide"):
            fetch.launch(tw.im2col_wide_map(x, 0, 0, 32, 8), out, grid=1, block=1)
        with pytest.raises(tw.Error, match="a row spans 512 bytes, and rows lie 128 apart"):
            fetch.launch(tw.tensor_map(x, (4, 4, 4), interleave="16B"), out, grid=1, block=1)


@tw.kernel
def gather(source, offset):
    pixels, arrived = lang.shared(source.dtype, (8, 32), alignment=128), lang.mbarriers(1)[0]
    arrived.init(1)
    arrived.arrive_expecting(8 * 32 * 4)
    lang.tma_load(pixels, source, (0, 0, 0, 0), arrived, offsets=(0, offset))
    arrived.wait(0)


def test_two_spatial_axes_have_eight_bits_each_for_their_offsets():
    source = tw.im2col_map(np.zeros((1, 4, 4, 32), np.float32), (0, 0), (0, 0), 32, 8)
    with tw.simulate():
        gather.launch(source, 255, grid=1, block=1)
        with pytest.raises(tw.Error, match="im2col offset of 256, and the most is 255"):
            gather.launch(source, 256, grid=1, block=1)


def test_a_buffer_must_hold_a_whole_swizzle_span_for_each_row():
    source = tw.tensor_map(np.zeros((8, 32), np.float32), (8, 8), swizzle="128B")
    with pytest.raises(tw.CompileError, match="box of 1024 bytes, in which each row takes"), tw.simulate():
        fetch.launch(source, np.zeros(1, np.float32), grid=1, block=1)


def test_hoppers_shared_memory_is_the_limit():
    @tw.kernel
    def greedy(out):
        out[0] = lang.shared(lang.uint8, 227 * 1024 + 1)[0]

    with pytest.raises(tw.CompileError, match="232449 bytes of shared memory"), tw.simulate():
        greedy.launch(np.zeros(1, np.uint8), grid=1, block=1)


def test_simulation_ends_with_its_block_and_stays_in_its_thread():
    a, name, errors = torch.ones(8, 8, dtype=torch.bfloat16), first_named("hopper_pingpong"), []

    def attempt():
        try:
            tw.matmul(a, a, kernel=name)
        except ValueError as error:
            errors.append(str(error))

    with tw.simulate():
        assert (tw.matmul(a, a, kernel=name) == 8).all()
        (thread := threading.Thread(target=attempt)).start()
        thread.join()
    attempt()
    assert ["not on cpu" in error for error in errors] == [True, True]


@pytest.mark.parametrize("settings", [{"seed": -1}, {"seed": 0.5}, {"multiprocessors": 0}])
def test_bad_settings_are_named(settings):
    with pytest.raises(tw.Error, match=next(iter(settings))), tw.simulate(**settings):
        pass
