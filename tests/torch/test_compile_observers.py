"""`FlopCounterMode`, selective checkpoints and the profiler see eager calls."""

import collections
import functools
import gc
import os

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
import tilewright.torch
from tilewright.torch.bridge import registry

from support.gradients import assert_same, leaves, outcome
from support.matmuls import run_python


def flops_of(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        function(*inputs)
    return counter.get_total_flops()


@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_matmuls_count_as_pytorchs_do(device, frozen):
    x, w, bias = leaves(device, (2, 3, 4), (6, 4), (6,))
    if frozen is not None:
        (x, w)[frozen].requires_grad_(False)
    expected = flops_of(outcome, F.linear, x, w, bias)
    assert flops_of(outcome, functools.partial(tw.linear, activation="swiglu"), x, w, bias) == expected > 0
    assert flops_of(outcome, lambda x, w: tw.matmul(x, w.T), x, w) == expected


def test_attention_counts_as_flash_attention_does(device):
    inputs = leaves(device, (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), dtype=torch.float32)
    with sdpa_kernel(SDPBackend.MATH):
        forward = flops_of(functools.partial(F.scaled_dot_product_attention, enable_gqa=True), *inputs)
    assert flops_of(tw.attention, *inputs) == forward > 0
    assert flops_of(outcome, tw.attention, *inputs) == 3.5 * forward


@torch.no_grad()
def test_the_other_matmuls_count(device):
    x, w, experts, image = leaves(device, (4, 8), (6, 8), (2, 8, 6), (1, 2, 4, 4), dtype=torch.float32)
    ends, rows = torch.tensor([1, 4], dtype=torch.int32, device=device), tw.QuantFormat("int8", (1, -1))
    for call in (
        lambda: tw.grouped_matmul(x, experts, ends),
        lambda: tw.linear(x, tw.quantize(w, rows)),
        lambda: tw.linear(x, w, epilogue=lambda y: y * 2.0),
        lambda: tw.linear(x, w, out=x.new_empty(4, 6)),
    ):
        assert flops_of(call) == 2 * 4 * 8 * 6
    taps = image[:, :, :3, :3]
    assert flops_of(lambda: tw.conv(image, taps, padding=1)) == flops_of(lambda: F.conv2d(image, taps, padding=1))


def test_a_backward_pass_counts_whose_forward_pass_did_not(device):
    y = tw.linear(*leaves(device, (3, 4), (6, 4)))
    assert flops_of(y.backward, torch.ones_like(y)) == 2 * 2 * 3 * 4 * 6


def test_the_first_call_of_a_process_counts():
    script = """
        import torch, tilewright as tw
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            tw.matmul(torch.ones(1, 1), torch.ones(1, 1))
        print(counter.get_total_flops())
    """
    assert run_python(script) == "2"


def test_a_watched_call_leaves_nothing_in_the_registry(monkeypatch):
    monkeypatch.setenv("FACTOR", "2")
    gc.collect()
    before, one = set(registry._functions), torch.ones(1, 1)
    with FlopCounterMode(display=False):
        assert tw.matmul(one, one, epilogue=lambda y: y * float(os.environ["FACTOR"])).item() == 2
    gc.collect()
    assert set(registry._functions) <= before


class Runs(TorchDispatchMode):
    """Counts the operators that get past the modes which are entered after it."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func] += 1
        return func(*args, **kwargs or {})


def test_a_selective_checkpoint_keeps_the_operators_that_it_names(device):
    def block(x, w):
        return tw.softmax(tw.linear(x, w, gate=lambda g, u: g * u))

    inputs, ours = leaves(device, (3, 4), (6, 4)), torch.ops.tilewright
    contexts = functools.partial(create_selective_checkpoint_contexts, [ours.linear.default])
    with Runs() as runs:
        found = outcome(functools.partial(checkpoint, block, use_reentrant=False, context_fn=contexts), *inputs)
    assert_same(found, outcome(block, *inputs), rtol=0, atol=0)
    assert (runs.counts[ours.linear.default], runs.counts[ours.softmax.default]) == (1, 2)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_profiler_shows_warm_calls_and_both_passes(device):
    x, w = leaves(device, (3, 4), (6, 4))

    def step():
        outcome(tw.linear, x, w)
        with torch.no_grad():
            tw.softmax(x)

    step()
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    events = {event.name: event for event in profile.events()}
    assert {"tilewright::linear", "tilewright::linear_backward", "tilewright::softmax"} <= events.keys()
    assert events["tilewright::linear"].input_shapes == [[3, 4], [6, 4]]
    assert device == "cpu" or events["tilewright::softmax"].device_time_total > 0
