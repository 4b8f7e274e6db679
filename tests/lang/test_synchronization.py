"""Named barriers that are passed without waiting, elections, and acquire and release."""

import pytest
import torch

import tilewright as tw
from tilewright import lang
from tilewright.targets.cuda import cuda_target

from support.kernels import assert_refused, launch, program_of

ROUNDS = 5


def ping_pong(out, waits):
    """Warp 0 fills a slot and warp 1 empties it, each on a run-time barrier."""
    slot, warp, lane = lang.shared(lang.int32, 32), lang.warp_index(), lang.lane_index()
    if warp == 1:
        lang.arrive_named(1, 64)
    for i in lang.loop(ROUNDS):
        if waits:
            lang.sync_named(1 + warp, 64)
        if warp == 0:
            slot[lane] = 100 * i + lane
        else:
            out[i, lane] = slot[31 - lane]
        if warp == 0 or i < ROUNDS - 1:
            lang.arrive_named(2 - warp, 64)


def test_an_arrival_lets_the_waiters_go_on_and_shows_them_its_writes(everywhere):
    out = torch.zeros(ROUNDS, 32, dtype=torch.int32, device=everywhere)
    launch(ping_pong, out, True, block=64, grid=3)
    assert out.tolist() == [[100 * i + 31 - lane for lane in range(32)] for i in range(ROUNDS)]


def test_an_arrival_orders_nothing_for_the_warp_that_arrives():
    with pytest.raises(tw.SimulationError, match="shared-memory race"), tw.simulate():
        launch(ping_pong, torch.zeros(ROUNDS, 32, dtype=torch.int32), False, block=64)


@tw.kernel
def misuse(x, fault):
    if fault == "two counts":
        lang.arrive_named(1, 64)
        lang.sync_named(1, 96)
    elif fault == "two barriers":
        lang.arrive_named(1 + lang.lane_index() % 2, 64)
    elif fault == "too few" and lang.warp_index() < 2:
        lang.sync_named(1, 96) if lang.warp_index() == 0 else lang.arrive_named(1, 96)
    elif fault == "half an election":
        if lang.lane_index() < 16:
            x[0] = lang.elect_one()
        lang.sync_warp()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("two counts", "divergence: .*(counts 96 threads|another number of threads)"),
        ("two barriers", "divergence: .* arrives at another barrier"),
        ("too few", "(?s)deadlock: .* which 64 of 96 threads have reached"),
        ("half an election", "divergence"),
    ],
)
def test_the_simulator_reports_a_misused_barrier_or_election(fault, words):
    with pytest.raises(tw.SimulationError, match=words), tw.simulate():
        misuse.launch(torch.zeros(1), fault, grid=1, block=96)


def count_elected(out):
    if lang.elect_one():
        lang.atomic_add(out, lang.warp_index(), 1)


def test_an_election_compiles_for_a_gpu_that_lacks_the_instruction():
    ampere = cuda_target((8, 0))
    assert ampere.build(ampere.emit(program_of(count_elected, torch.zeros(1, dtype=torch.int32), block=32))).image


def test_each_warp_elects_one_lane(everywhere):
    launch(count_elected, out := torch.zeros(3, dtype=torch.int32, device=everywhere), block=96)
    assert out.tolist() == [1, 1, 1]


def chain(turn, digits, step):
    """Each block waits for its turn, and then appends to what the block before it wrote."""
    place = lang.block_index() if step > 0 else lang.grid_size() - 1 - lang.block_index()
    if lang.thread_index() == 0:
        while lang.load_acquire(turn, 0) != place:
            lang.sleep(20)
    lang.sync_block()
    digits[lang.thread_index()] = (digits[lang.thread_index()] * 3 + place) % 1009
    lang.sync_block()
    if lang.thread_index() == 0:
        lang.store_release(turn, 0, place + 1)


def run_chain(blocks, step, device="cpu"):
    turn, digits = (torch.zeros(size, dtype=torch.int32, device=device) for size in (1, 40))
    launch(chain, turn, digits, step, grid=blocks, block=40)
    expected = sum(place * 3 ** (blocks - 1 - place) for place in range(blocks)) % 1009
    assert (turn.item(), digits.tolist()) == (blocks, [expected] * 40)


def test_a_block_may_wait_for_an_earlier_one(everywhere):
    run_chain(150, 1, everywhere)


def test_a_simulated_block_may_wait_for_a_later_one_only_if_both_fit():
    with tw.simulate(multiprocessors=4):
        run_chain(4, -1)
        with pytest.raises(tw.SimulationError, match=r"deadlock: .* spins on a word that no running block changes"):
            run_chain(5, -1)


def hand_over(out, release, acquire):
    """The first thread spins, so the host must let the last one run."""
    flag, message = lang.shared(lang.uint32, 1), lang.shared(lang.int32, 1)
    if lang.thread_index() == 0:
        flag[0] = 0
    lang.sync_block()
    if lang.thread_index() == 0:
        while (lang.load_acquire(flag, 0) if acquire is None else lang.atomic_or(flag, 0, 0, order=acquire)) == 0:
            pass
        out[0] = message[0]
    elif lang.thread_index() == 63:
        message[0] = 7
        lang.store_release(flag, 0, 1) if release is None else lang.atomic_add(flag, 0, 1, order=release)


@pytest.mark.parametrize(("release", "acquire"), [(None, None), ("release", "acquire"), ("acq_rel", "acq_rel")])
def test_a_thread_that_acquires_sees_what_was_released(everywhere, release, acquire):
    launch(hand_over, out := torch.zeros(1, dtype=torch.int32, device=everywhere), release, acquire, block=64)
    assert out.item() == 7


@pytest.mark.parametrize(("release", "acquire"), [("acquire", None), (None, "release")])
def test_a_hand_over_needs_both_halves(release, acquire):
    with pytest.raises(tw.SimulationError, match="shared-memory race"), tw.simulate():
        launch(hand_over, torch.zeros(1, dtype=torch.int32), release, acquire, block=64)


def test_an_order_leaves_the_arithmetic_of_every_atomic_as_it_is(device):
    def update(order, *tensors):
        for x in tensors:
            lang.store_release(x, 0, 5)
            x[1] = lang.atomic_add(x, 0, 9, order=order)
            if x.dtype is not lang.float64:
                x[2] = lang.atomic_exchange(x, 0, 12, order=order)
            if x.dtype.is_integer:
                for i, atomic in enumerate((lang.atomic_min, lang.atomic_max, lang.atomic_xor, lang.atomic_or)):
                    x[3 + i] = atomic(x, 0, lang.cast(i - 2, lang.int32), order=order)
                x[7] = lang.atomic_compare_exchange(x, 0, lang.atomic_and(x, 0, -x[1], order=order), 3, order=order)
            x[8] = lang.load_acquire(x, 0)

    def results(order):
        dtypes = torch.int32, torch.uint32, torch.int64, torch.uint64, torch.float32, torch.float64
        tensors = [torch.zeros(9, dtype=dtype).to(device) for dtype in dtypes]
        launch(lambda a, b, c, d, e, f: update(order, a, b, c, d, e, f), *tensors)
        return [x.tolist() for x in tensors]

    relaxed = results("relaxed")
    assert relaxed[0] == [-5, 5, 14, 12, -2, -1, -1, -5, -5]
    assert results("acq_rel") == relaxed


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: lang.arrive_named(0, 32), "from 1 to 15, not 0"),
        (lambda a, b: lang.arrive_named(1, 48), "whole warps of the block, not 48"),
        (lambda a, b: lang.atomic_add(lang.shared("int32", 1), 0, 1, order="seq_cst"), "order is 'seq_cst'"),
        (lambda a, b: lang.load_acquire(lang.shared("int16", 1), 0), "needs global or shared int32"),
        (lambda a, b: lang.store_release(lang.registers("int32", 1), 0, 1), "needs global or shared int32"),
        (lambda a, b: lang.sleep(-1), "cannot sleep for -1"),
    ],
)
def test_refusals(function, message):
    assert_refused(function, message, block=64)
