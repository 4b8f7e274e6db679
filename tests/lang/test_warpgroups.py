"""Slices as accumulators, the registers of a wgmma in flight, `compute_first` and register budgets."""

import math
import struct

import pytest
import torch

import tilewright as tw
from tilewright import lang
from tilewright.driver import nvrtc

from support.kernels import assert_refused, for_hopper, launch, program_of

ONES = 0x3C003C00  # two float16


def matrix_of_twos():
    tile, i = lang.shared(lang.float16, (64, 16), alignment=128), lang.thread_index()
    tile.store((i // 2, i % 2 * 8), lang.line([2.0] * 8))
    lang.fence_proxy_async()
    lang.sync_block()
    return lang.wgmma_descriptor(tile, leading_bytes=128, stride_bytes=256)


def two_products(out, fault):
    """Two wgmmas and an mma add to slices of one row, whose first slice is used while the second is in flight."""
    b, sums, a = matrix_of_twos(), lang.registers("float32", (2, 16), 1), lang.registers("uint32", 4, ONES)
    first, second = sums[1][:4], sums[1, 4:12]
    lang.wgmma_fence()
    lang.wgmma(first, b, b, lang.float16)
    lang.wgmma_commit()
    lang.wgmma(second, list(a), b, lang.float16)
    lang.wgmma_commit()
    lang.wgmma_wait(1, first)
    first[0] += sums[1, 4 if fault == "next slice" else 12]
    if fault == "fragment":
        a[2] = 0
    lang.mma(sums[1, 8:12] if fault == "mma" else sums[1, -4:], list(a), list(a[:2]), lang.float16)
    lang.wgmma_wait(0, second)
    a[2] = 0
    for i in range(16):
        out[lang.thread_index(), i] = sums[1, i]


def test_slices_of_registers_are_accumulators(hopper):
    launch(two_products, out := torch.zeros(128, 16, device=hopper), None, block=128)
    assert out.tolist() == [[66] + [65] * 3 + [33] * 8 + [17] * 4] * 128


@pytest.mark.parametrize(
    ("fault", "words"),
    [("next slice", "reads an accumulator"), ("mma", "writes an accumulator"), ("fragment", "writes a fragment of A")],
)
def test_the_simulator_reports_the_use_of_a_register_in_flight(fault, words):
    with pytest.raises(tw.SimulationError, match=f"register in flight: .* {words} of the wgmma at"), tw.simulate():
        launch(two_products, torch.zeros(128, 16), fault, block=128)


def overlapped(out, pin):
    """Takes exponentials of one product while the next one runs."""
    b, scores, sums = matrix_of_twos(), lang.registers("float32", 16), lang.registers("float32", 16)
    lang.wgmma_fence()
    for i, accumulator in enumerate((scores, sums)):
        lang.wgmma(accumulator, b, b + 64 * i, lang.float16, accumulate=False)
        lang.wgmma_commit()
    lang.wgmma_wait(1, scores)
    total = sum(lang.fast_exp2(x * -0.125) for x in scores)
    pin(total)
    lang.wgmma_wait(0, sums)
    out[lang.thread_index()] = total + sum(sums)


def exponentials_and_waits(cubin):
    """Returns "e" for each MUFU instruction and "w" for each WARPGROUP.DEPBAR, in their order in the machine code."""
    (table,), (count,) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<H", cubin, 0x3C)
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, table + 64 * i) for i in range(count)]
    (code,) = [cubin[start : start + size] for flags, start, size in sections if flags & 4]  # It is executable.
    opcodes = [word & 0x8000_0000_0FFF for (word,) in struct.iter_unpack("<Q8x", code)]
    return "".join({0x308: "e", 0x8000_0000_09C5: "w"}.get(opcode, "") for opcode in opcodes)


def test_compute_first_keeps_arithmetic_between_two_waits():
    binary = for_hopper(program_of(overlapped, torch.zeros(128), lang.compute_first, block=128))
    assert exponentials_and_waits(binary.image) == f"w{'e' * 16}w"
    assert not nvrtc.resources(binary.log).warnings
    unpinned = for_hopper(program_of(overlapped, torch.zeros(128), lambda total: None, block=128))
    assert exponentials_and_waits(unpinned.image).endswith("e")


def test_compute_first_changes_no_value(everywhere):
    def copy(x, out):
        value = x[lang.thread_index()]
        lang.compute_first(value)
        lang.compute_first(value, -value)
        lang.compute_first()
        out[lang.thread_index()] = value

    x = torch.tensor([0.0, math.inf, -math.inf, math.nan, 3e38, -1, 0, 0] * 4, device=everywhere)
    x.view(torch.int32)[7] = 0x7F800001  # a signaling NaN
    launch(copy, x, out := torch.zeros_like(x), block=32)
    assert torch.equal(out.view(torch.int32), x.view(torch.int32))


def test_compute_first_takes_float32():
    assert_refused(lambda a, b: lang.compute_first(a), "takes run-time float32 scalars")


def specialized(out, released: lang.Constant[int], claimed: lang.Constant[int], how):
    """The first warpgroup releases registers and the others claim them."""
    warp = lang.shuffle(lang.warp_index(), 0)
    if how == "early return" and lang.block_index() >= out.shape[0]:
        return
    if how == "one claims" and warp // 4 == 1 + out[0]:
        return
    if warp < 4 + (out[0] if how == "unknown" else 0):
        lang.release_registers(released)
        return
    lang.claim_registers(claimed)
    if how == "by turns":
        lang.release_registers(released)
    out[1] = 1


@pytest.mark.parametrize(
    ("threads", "released", "claimed", "how"),
    [
        (384, 24, 240, "shuffled"),
        (512, 32, 160, "early return"),
        (384, 80, 256, "one claims"),
    ],
)
def test_a_budget_that_can_be_met_runs(hopper, threads, released, claimed, how):
    out = torch.zeros(2, dtype=torch.int32, device=hopper)
    launch(specialized, out, released, claimed, how, block=threads)
    assert out[1] == 1


def test_warpgroups_may_claim_the_same_registers_by_turns():
    with tw.simulate():
        launch(specialized, out := torch.zeros(2, dtype=torch.int32), 40, 256, "by turns", block=384)
    assert out[1] == 1


@pytest.mark.parametrize(
    ("threads", "released", "claimed", "how", "words"),
    [
        (384, 40, 240, "shuffled", r"40 \+ 240 \+ 240 take 66,560 .* 384 threads start with 168 each, or 64,512"),
        (512, 40, 160, "early return", r"40 \+ 160 \+ 160 \+ 160 take 66,560"),
        (640, 88, 136, "unknown", r"take 62,464 .* start with 96 each"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(threads, released, claimed, how, words):
    with pytest.raises(tw.CompileError, match=rf"claim_registers\({claimed}\) would wait for ever: .*{words}"):
        program_of(specialized, torch.zeros(2, dtype=torch.int32), released, claimed, how, block=threads)


@pytest.mark.parametrize(
    ("released", "claimed", "words"),
    [
        (40, 240, r"(?s)deadlock: .* claim_registers\(240\), which needs 72 more .* started with 168 each"),
        (176, 168, "bad register budget: .* releases down to a budget of 176, and has 168"),
    ],
)
def test_the_simulator_finds_a_bad_budget_that_depends_on_data(released, claimed, words):
    with pytest.raises(tw.SimulationError, match=words), tw.simulate():
        launch(specialized, torch.zeros(2, dtype=torch.int32), released, claimed, "unknown", block=384)


@pytest.mark.parametrize(("threads", "claimed"), [(384, 240), (384, 160), (256, 200), (416, 136)])
def test_ptxas_starts_a_kernel_with_the_budget_that_the_checks_assume(threads, claimed):
    program = program_of(specialized, torch.zeros(2, dtype=torch.int32), 24, claimed, "unknown", block=threads)
    assert nvrtc.resources(for_hopper(program).log).registers == program.entry_registers
