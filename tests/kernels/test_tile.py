"""A kernel that is no matmul, built from `kernels/tile/` alone: the forward pass of flash attention."""

import functools
import math
import operator

import pytest
import torch

import tilewright as tw
from tilewright import lang
from tilewright.kernels.tile.loaders import LoadConfig, Loader, TileIterator, Tma, TmaReader, tensor_map_for
from tilewright.kernels.tile.mma.base import BlockShape
from tilewright.kernels.tile.mma.wgmma import Descriptor, WgmmaTile, as_operand, start_wgmma, wait_wgmma
from tilewright.kernels.tile.pipeline import Pipeline, PipelineState, Turns, uniform_warp_index
from tilewright.kernels.tile.stages import OperandTile
from tilewright.kernels.tile.stores import Results, TmaStore

from support.matmuls import generator

DIM, KEYS, STAGES = 64, 32, 2
STORE = TmaStore()


def load_configs(consumers):
    """Q K^T sums over the head dimension, and P V over the keys, which are not V's contiguous axis."""
    q = OperandTile(lang.bfloat16, outer=64 * consumers, k=DIM, k_major=True)
    k = OperandTile(lang.bfloat16, outer=KEYS, k=DIM, k_major=True)
    v = OperandTile(lang.bfloat16, outer=DIM, k=KEYS, k_major=False)
    return [LoadConfig.of(Tma(), tile) for tile in (q, k, v)]


def load(loader, pipeline, state, head, outer, k):
    full = pipeline.acquire(state)
    full.arrive_expecting(loader.nbytes)
    TileIterator(loader, (head,), outer).request(state.buffer, k, full)


def row_of(acc, line):
    """Returns the indices of a thread's accumulators in its upper or its lower row."""
    return [(0, column, line, lane) for column in range(acc.shape[1]) for lane in range(2)]


def across_row(function, values):
    x = functools.reduce(function, values)
    for mask in (1, 2):
        x = function(x, lang.shuffle_xor(x, mask))
    return x


def online_softmax(scores, output, peak, total):
    for line in range(2):
        new_peak = across_row(tw.math.maximum, [peak[line], *(scores[i] for i in row_of(scores, line))])
        factor = tw.math.exp((peak[line] - new_peak) / math.sqrt(DIM))
        for i in row_of(scores, line):
            scores[i] = tw.math.exp((scores[i] - new_peak) / math.sqrt(DIM))
        for i in row_of(output, line):
            output[i] *= factor
        total[line] = total[line] * factor + across_row(operator.add, [scores[i] for i in row_of(scores, line)])
        peak[line] = new_peak


@tw.kernel
def attention(consumers: lang.Constant[int], q_map, k_map, v_map, out_map):
    q_config, k_config, v_config = load_configs(consumers)
    q = Loader(TmaReader(q_map), q_config, buffers=1)
    k = Loader(TmaReader(k_map), k_config, STAGES)
    v = Loader(TmaReader(v_map, k_major=False), v_config, STAGES)
    q_pipeline, k_pipeline, v_pipeline = [Pipeline(buffers, 1, consumers) for buffers in (1, STAGES, STAGES)]
    turns = Turns(consumers)
    if lang.thread_index() == 0:
        for barriers in (turns, q_pipeline, k_pipeline, v_pipeline):
            barriers.initialize()
    lang.sync_block()

    head, top, steps = lang.block_index(1), lang.block_index(0) * 64 * consumers, k_map.shape[1] // KEYS
    warp, thread, state = uniform_warp_index() - 4, lang.thread_index() % 128, PipelineState()
    if warp < 0:
        if thread == 0:
            load(q, q_pipeline, state, head, top, 0)
            for step in lang.loop(steps, unroll=1):
                load(k, k_pipeline, state, head, step * KEYS, 0)
                load(v, v_pipeline, state, head, 0, step * KEYS)
                state = k_pipeline.advance(state)
    else:
        mma, block, consumer = WgmmaTile(consumers), BlockShape(64 * consumers, DIM, KEYS), warp // 4
        layout = mma.layout(block, lang.float32, warp)
        output = lang.registers(lang.float32, layout.shape, 0)
        scores = lang.registers(lang.float32, mma.layout(block._replace(n=KEYS), lang.float32, warp).shape)
        peak, total = lang.registers(lang.float32, 2, -1e30), lang.registers(lang.float32, 2, 0)
        query = Descriptor.of(q.stage, 0, mma.first_row(block, warp))
        q_pipeline.wait(state)
        for _ in lang.loop(steps, unroll=1):
            # One warpgroup's Q K^T runs beside another's softmax.
            k_pipeline.wait(state)
            turns.take(consumer)
            start_wgmma(scores, query, Descriptor.of(k.stage, state.buffer), DIM, accumulate=False)
            turns.give(consumer, thread)
            wait_wgmma(0, scores)
            k_pipeline.release(state.buffer, thread)
            online_softmax(scores, output, peak, total)

            # P comes straight from registers.
            v_pipeline.wait(state)
            weights = as_operand(scores, lang.bfloat16)
            start_wgmma(output, weights, Descriptor.of(v.stage, state.buffer), KEYS, accumulate=True)
            wait_wgmma(0, output)
            v_pipeline.release(state.buffer, thread)
            state = k_pipeline.advance(state)

        def lines(row, column):
            return [[(output.load((row, column, line, 0), 2) / total[line]).to(lang.bfloat16) for line in range(2)]]

        STORE.store([out_map], Results(layout, (head,), top, 0, lines), STORE.staging(warp, 4 * consumers))
        STORE.drain()


@pytest.mark.parametrize("consumers", [2, 3])
def test_attention_is_built_from_the_same_parts_as_the_matmuls(hopper, consumers):
    """The last block of queries is partial, and the keys go round the pipelines more than twice."""
    heads, queries, keys = 2, 200, 5 * KEYS
    values = torch.randn(heads, queries + 2 * keys, DIM, generator=generator()).to(hopper, torch.bfloat16)
    q, k, v = values.split([queries, keys, keys], dim=1)
    out = torch.full(q.shape, math.nan, dtype=q.dtype, device=hopper)
    specs = [*(config.map_spec(3) for config in load_configs(consumers)), STORE.map_spec(lang.bfloat16, 3)]
    maps = map(tensor_map_for, (q, k, v, out), specs)
    attention.launch(consumers, *maps, grid=(math.ceil(queries / 64 / consumers), heads), block=128 * (1 + consumers))
    expected = torch.softmax(q.double() @ k.double().mT / math.sqrt(DIM), -1) @ v.double()
    torch.testing.assert_close(out.double(), expected, rtol=2**-7, atol=2**-8)
