"""Seeded experiments whose raw bytes must be the same on a Hopper GPU and in the simulator.

Run this file on a Hopper GPU to record the checksums that the tests compare with when there is none.
"""

import contextlib
import json
import math
import random
import zlib
from pathlib import Path

import torch

import tilewright as tw
from tilewright import lang

RECORDING = Path(__file__).parents[1] / "data/hopper_recording.json"
WORDS = 4096
SPANS = {"none": 16, "32B": 32, "64B": 64, "128B": 128}
ELEMENTS = [torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.int32, torch.float32, torch.float64]
OPERANDS = ["bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2", "int8"]

# A wait that gives up, so that a wrong idea of the byte count cannot hang the GPU.
PATIENT_WAIT = """{.reg .pred done, more; .reg .b32 n; mov.b32 n, 0;
AGAIN: nanosleep.u32 1000; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], 0;
add.s32 n, n, 1; setp.lt.and.s32 more, n, 20000, !done; @more bra AGAIN;
nanosleep.u32 20000; selp.b32 %0, 1, 0, done;}"""


def filled_from(words):
    buffer = lang.shared(lang.int32, WORDS, alignment=1024)
    for i in range(lang.thread_index(), WORDS, lang.block_size()):
        buffer[i] = words[i]
    lang.fence_proxy_async()
    return buffer


@tw.kernel
def load(tensor_map, words, out, start: int, nbytes: int, spatial: lang.Constant[int], *position: int):
    buffer, barrier, rank = filled_from(words), lang.mbarriers(1)[0], len(tensor_map.shape)
    if lang.thread_index() == 0:
        barrier.init(1)
        lang.fence_mbarrier_init()
    lang.sync_cluster()
    if lang.thread_index() == 0:
        barrier.arrive_expecting(nbytes)
        if lang.cluster_rank() == 0:
            offsets, multicast = position[rank:] if spatial else None, 3 if lang.cluster_size() > 1 else None
            lang.tma_load(buffer.at(start), tensor_map, position[:rank], barrier, offsets=offsets, multicast=multicast)
        waited = lang.ptx(PATIENT_WAIT, barrier.address, returns=lang.int32, host=lambda _: barrier.wait(0) or 1)
        out[lang.block_index(), WORDS] = waited
    lang.sync_cluster()
    for i in range(lang.thread_index(), WORDS, lang.block_size()):
        out[lang.block_index(), i] = buffer[i]


@tw.kernel
def store(tensor_map, words, start: int, *position: int):
    buffer = filled_from(words)
    lang.sync_block()
    if lang.thread_index() == 0:
        lang.tma_store(tensor_map, position, buffer.at(start))
        lang.tma_store_commit()
        lang.tma_store_wait(written=True)


def noise(rng, nbytes, device):
    return torch.frombuffer(bytearray(rng.randbytes(nbytes)), dtype=torch.uint8).clone().to(device)


def random_array(rng, rank, device, slice_bytes=None, lengths=(1, 7, 16, 24, 40)):
    """A padded view and the memory under it. The padding covers what an interleaved map reaches."""
    dtype = rng.choice(ELEMENTS)
    shape = [rng.choice((1, 2, 3, 5, 9)[: 8 - rank]) for _ in range(rank - 1)] + [rng.choice(lengths)]
    strides, nbytes = [1], shape[-1] * (slice_bytes or dtype.itemsize)
    for size in reversed(shape[:-1]):
        nbytes = -(-nbytes // 32) * 32 + rng.choice((0, 32))
        strides.insert(0, nbytes // dtype.itemsize)
        nbytes *= size
    memory = noise(rng, -(-nbytes // 32) * 32, device).view(dtype)
    return memory, memory.as_strided(shape, strides)


def random_options(rng, x, interleave="none"):
    """Options that the rules allow, and the length of the box's rows."""
    swizzle = "32B" if interleave == "32B" else rng.choice(list(SPANS))
    row_bytes = rng.choice((16, 32, 48, 160)) if swizzle == "none" else SPANS[swizzle] // rng.choice((1, 1, 1, 2))
    steps = [rng.choice((1, 1, 2, 3)) for _ in x.shape[:-1]] + [1 if interleave == "none" else rng.choice((1, 2))]
    options = {"swizzle": swizzle, "interleave": interleave, "element_strides": steps}
    if x.is_floating_point():
        options["oob_fill"] = rng.choice(("zero", "nan"))
    if x.dtype is torch.float32:
        options["data_type"] = rng.choice(("float32", "float32_ftz", "tfloat32", "tfloat32_ftz"))
    return options, (row_bytes if interleave == "none" else rng.choice((16, 32))) // x.itemsize


def random_tiled(rng, device, interleave, lowest, **sizes):
    rank = rng.randint(1 if interleave == "none" else 3, 5)
    memory, x = random_array(rng, rank, device, None if interleave == "none" else 32, **sizes)
    options, row = random_options(rng, x, interleave)
    most = 64 if interleave == "none" else 12
    while math.prod(box := [rng.choice((1, 2, 3, 4, 8, 11)) for _ in range(rank - 1)]) > most:
        pass
    unit = 16 // x.itemsize if interleave == "none" else 1
    position = [rng.randint(lowest, size - 1) if rng.random() < 0.4 else 0 for size in x.shape[:-1]]
    position.append(rng.randint(lowest, (x.shape[-1] - 1) // unit) * unit if rng.random() < 0.5 else 0)
    return memory, tw.tensor_map(x, (*box, row), **options), position


def loaded(rng, device, tensor_map, position, spatial=0, blocks=1):
    words = torch.full((WORDS,), 0x5A5A5A5A, dtype=torch.int32, device=device)
    out, start = torch.zeros(blocks, WORDS + 4, dtype=torch.int32, device=device), 32 * rng.choice((0, 0, 1, 3, 8))
    arguments = tensor_map, words, out, start, tensor_map.transfer_bytes, spatial, *position
    load.launch(*arguments, grid=blocks, block=32, cluster=blocks)
    return out


def tiled_load(rng, device, interleave="none"):
    return loaded(rng, device, *random_tiled(rng, device, interleave, -2)[1:])


def interleaved_load(rng, device):
    return tiled_load(rng, device, rng.choice(("16B", "32B")))


def multicast_load(rng, device):
    _, x = random_array(rng, 2, device)
    options, row = random_options(rng, x)
    return loaded(rng, device, tw.tensor_map(x, (8, row), **options), (rng.randint(-1, 1), 0), blocks=2)


def tiled_store(rng, device):
    memory, tensor_map, position = random_tiled(rng, device, "none", 0, lengths=(16, 32, 48))
    words = noise(rng, 4 * WORDS, device).view(torch.int32)
    store.launch(tensor_map, words, 32 * rng.choice((0, 1, 8)), *position, grid=1, block=32)
    return memory


def im2col_load(rng, device, interleave="none"):
    _, x = random_array(rng, rng.randint(3, 5), device, None if interleave == "none" else 32)
    options, channels = random_options(rng, x, interleave)
    sizes = x.shape[1:-1] if interleave == "none" else x.shape[2:]
    lower = [rng.randint(-2, min(1, size - 1)) for size in sizes]
    upper = [rng.randint(max(-2, low - size + 1), 2) for low, size in zip(lower, sizes, strict=True)]
    pixel = [rng.randint(low, size - 1 + high) for low, high, size in zip(lower, upper, sizes, strict=True)]
    image = rng.randrange(x.shape[0]) // 2
    if interleave == "none":
        position = [image, *pixel, rng.choice((0, 0, 16 // x.itemsize))]
    else:
        position = [image, rng.randrange(x.shape[1]), *pixel]
    tensor_map = tw.im2col_map(x, lower, upper, channels, rng.choice((1, 8, 21, 64)), **options)
    return loaded(rng, device, tensor_map, [*position, *(rng.randint(0, 2) for _ in pixel)], spatial=len(pixel))


def interleaved_im2col_load(rng, device):
    return im2col_load(rng, device, rng.choice(("16B", "32B")))


@tw.kernel
def move_matrices(words, rows, out, count: lang.Constant[int], transpose: lang.Constant[bool]):
    buffer, lane = filled_from(words), lang.lane_index()
    lang.sync_warp()
    fragments = lang.ldmatrix(buffer.at(4 * rows[0, lane]), count, transpose=transpose)
    for i in range(count):
        out[WORDS + 32 * i + lane] = fragments[i]
    lang.sync_warp()
    lang.stmatrix(buffer.at(4 * rows[1, lane]), [words[32 * i + lane] for i in range(count)], transpose=transpose)
    lang.sync_warp()
    for i in range(lane, WORDS, 32):
        out[i] = buffer[i]


def matrix_moves(rng, device):
    rows = torch.tensor([rng.sample(range(WORDS // 4), 32) for _ in range(2)], device=device)
    words, out = noise(rng, 4 * WORDS, device).view(torch.int32), rows.new_zeros(WORDS + 128, dtype=torch.int32)
    move_matrices.launch(words, rows, out, rng.choice((1, 2, 4)), rng.random() < 0.5, grid=1, block=32)
    return out


@tw.kernel
def multiply(words, out, dtype, from_registers: lang.Constant[bool], transposed, a_layout: int, b_layout: int):
    buffer, thread, count = filled_from(words), lang.thread_index(), 4 if transposed is None else 16
    sums = lang.registers(out.dtype, count)
    for i in range(count):
        sums[i] = thread - i
    fragments = [words[6 * thread + i] for i in range(6)]
    lang.sync_block()
    if transposed is None:
        lang.mma(sums, fragments[:4], fragments[4:], dtype)
    else:
        start = lang.wgmma_descriptor(buffer, leading_bytes=0, stride_bytes=0)
        a = fragments[:4] if from_registers else start + a_layout.bitcast(lang.uint64)
        b = start + b_layout.bitcast(lang.uint64)
        lang.wgmma_fence()
        for accumulate in (thread < 0, True):
            lang.wgmma(sums, a, b, dtype, accumulate=accumulate, transpose_a=transposed[0], transpose_b=transposed[1])
        lang.wgmma_commit()
        lang.wgmma_wait(0, sums)
    for i in range(count):
        out[thread, i] = sums[i]


def random_layout(rng, transposed):
    """A matrix descriptor's fields, with its start relative to the buffer's."""
    mode = rng.randrange(4)
    span = (16, 128, 64, 32)[mode]
    leading, stride = (8 * span * rng.randint(1, 1 if span == 128 else 2) for _ in range(2))
    leading *= rng.choice((1, 2)) if transposed or span == 16 else 1
    start = 1024 * rng.randrange(3) + (0 if transposed else 32 * rng.randrange(max(span // 32, 1)))
    bits = start // 16 | leading // 16 << 16 | stride // 16 << 32 | mode << 62
    return bits - (bits >> 63 << 64)


def multiplied(rng, device, dtype, from_registers, transposed):
    element = getattr(torch, dtype)
    values = torch.tensor(rng.choices(range(-4, 5), k=4 * WORDS // element.itemsize)).to(element)
    out = torch.zeros(128, 16, dtype=torch.int32 if dtype == "int8" else torch.float32, device=device)
    layouts = [random_layout(rng, flag) for flag in transposed or (False, False)]
    multiply.launch(
        values.view(torch.int32).to(device), out, dtype, from_registers, transposed, *layouts, grid=1, block=128
    )
    return out + 0  # the sign of a zero sum is not modeled


def mma(rng, device):
    return multiplied(rng, device, rng.choice(OPERANDS), True, None)


def wgmma(rng, device):
    dtype, from_registers = rng.choice(OPERANDS + ["bfloat16"] * 4), rng.random() < 0.25
    transposed = (rng.random() < 0.5 and not from_registers, rng.random() < 0.5)
    return multiplied(rng, device, dtype, from_registers, transposed if dtype == "bfloat16" else (False, False))


EXPERIMENTS = {
    tiled_load: 200,
    interleaved_load: 40,
    multicast_load: 10,
    tiled_store: 60,
    im2col_load: 120,
    interleaved_im2col_load: 40,
    matrix_moves: 20,
    mma: 20,
    wgmma: 100,
}


def result(experiment, seed, device):
    """The experiment's bytes, from the GPU or from the simulator."""
    with tw.simulate(seed=seed) if device == "cpu" else contextlib.nullcontext():
        return experiment(random.Random(seed), device).cpu().view(torch.uint8).numpy().tobytes()


def checksums(experiment, device):
    return [f"{zlib.crc32(result(experiment, seed, device)):08x}" for seed in range(EXPERIMENTS[experiment])]


if __name__ == "__main__":
    recording = {"device": tw.driver.Device(0).name}
    recording |= {experiment.__name__: " ".join(checksums(experiment, "cuda")) for experiment in EXPERIMENTS}
    RECORDING.write_text(json.dumps(recording, indent=1) + "\n")
