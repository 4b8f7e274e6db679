"""Every operator on data that is special, badly scaled or inexact."""

import math

import pytest
import torch

import tilewright as tw
from tilewright.runtime import simulation

from support.matmuls import assert_as_accurate, exact, generator
from support.operators import OPERATORS, Data
from support.quantizing import dequantized
from support.trials import SIZES, Trial, flat, operators, same_bits

LONG = 8, 80, 8192  # a GPU splits such a matmul, and such rows


def quantizes(entry):
    return isinstance(entry.results(torch.float32)[0], tw.QuantFormat)


def quantized_inputs(entry):
    return [x for x in entry.inputs(Data(1, 1, 1, torch.float32)).values() if isinstance(x, tw.Quantized)]


def reads(entry):
    return entry.function not in (tw.zero_, tw.fill_)


def floats(trial):
    """The plain inputs that are floats, or else the first scales."""
    plain = [x for name, x in trial.inputs.items() if "." not in name and x.tensor.is_floating_point()]
    return plain or [next(x for name, x in trial.inputs.items() if name.endswith(".scales"))]


def randomize(trial, offset=0.0):
    for seed, x in enumerate(floats(trial)):
        x.write((torch.randn(x.tensor.shape, generator=generator(seed)) + offset).to(x.tensor.dtype))


def run_with(special, trial):
    first = floats(trial)[0]
    values = first.read()
    values[(0,) * values.ndim] = special
    first.write(values)
    trial.run()


@operators(reads, simulator="all")
def test_nan_reaches_what_it_reaches_in_pytorch(everywhere, name):
    run_with(math.nan, Trial(name, everywhere))


@pytest.mark.parametrize("special", [math.inf, -math.inf])
@operators(lambda entry: reads(entry) and entry is not OPERATORS["matmul_fp8"], simulator="all")
def test_infinity_reaches_what_it_reaches_in_pytorch(everywhere, name, special):
    """A matmul of quantized arrays alone has only scales to hold one, and those apply to sums, not to elements."""
    run_with(special, Trial(name, everywhere))


@operators(quantizes, simulator="all")
def test_a_block_of_zeros_has_a_finite_scale(everywhere, name):
    trial = Trial(name, everywhere)
    for x in floats(trial):
        x.write(torch.zeros_like(x.read()))
    result = trial.call()
    q = result[0] if isinstance(result, tuple) else result
    assert (q.scales == 1).all() and not dequantized(q).any()


@operators(lambda entry: len(quantized_inputs(entry)) == 2, cpu="all", simulator="exhaustive")
def test_small_fp8_matmuls_survive_beside_a_large_one(everywhere, name):
    trial = Trial(name, everywhere, (72, 80, 8192), dtype=torch.float32)
    for part, x in trial.inputs.items():
        if part.endswith(".values"):
            values = torch.full(x.tensor.shape, 1 / 16)
            values.select(values.shape.index(8192), 0).fill_(256)
            x.write(values.to(x.tensor.dtype))
        elif part != "ends":
            x.write(torch.full_like(x.read(), part.endswith(".scales")))
    (expected,) = trial.expected()
    assert expected.max() == 65536 + 8191 / 256 and (exact(trial.call()) - expected).abs().max() <= 0.5


def welford(x, axis, correction):
    """The peer of a simulated GPU: PyTorch takes a float32 variance in float32 there, and in float64 on the host."""
    mean = squares = 0
    for count, values in enumerate(x.unbind(axis), 1):
        step = values - mean
        mean = mean + step / count
        squares = squares + step * (values - mean)
    return squares / (count - correction)


@pytest.mark.parametrize("offset", [0.0, 1e3])
@operators(lambda x: reads(x) and not quantizes(x) and not quantized_inputs(x), simulator="exhaustive")
def test_badly_scaled_data_is_as_accurate_as_in_pytorch(everywhere, name, offset):
    """Of one number, PyTorch's error is luck, so there a unit in the last place is as good."""
    trial = Trial(name, everywhere, dtype=torch.float32)
    randomize(trial, offset)
    theirs = trial.expected(arguments := trial.arguments(trial.given()))
    if name == "var" and simulation.active.get():
        theirs = (welford(**arguments),)
    for ours, peer, expected in zip(flat(trial.call()), theirs, trial.expected(), strict=True):
        if ours.ndim or (exact(ours) - expected).abs() > 2**-23 * expected.abs():
            assert_as_accurate(ours, peer, exact(expected))


@operators(reads, cpu="typical")
def test_two_hundred_calls_give_the_same_bits(everywhere, name):
    trial = Trial(name, everywhere, LONG if everywhere == "cuda" else SIZES)
    randomize(trial)
    first = [x.clone() for x in flat(trial.call())]
    for _ in range(199):
        assert all(map(same_bits, flat(trial.call()), first))


@operators(lambda entry: entry.differentiable, cpu="exhaustive")
def test_the_gradient_of_a_sum_has_zero_strides(everywhere, name):
    trial = Trial(name, everywhere, dtype=torch.float32)
    trained = {name for name, x in trial.inputs.items() if x.tensor.is_floating_point()} - {*trial.entry.constants}
    ours = {name: x.tensor.requires_grad_(name in trained) for name, x in trial.inputs.items()}
    theirs = {name: exact(x).requires_grad_() if x.requires_grad else x.cpu() for name, x in ours.items()}
    for results in (flat(trial.call(ours, new=True)), trial.expected(trial.arguments(theirs))):
        sum(x.sum() for x in results).backward()
    for argument in (x for x in ours if ours[x].requires_grad):
        expected = theirs[argument].grad
        assert (exact(ours[argument].grad) - expected).abs().max() <= 1e-5 * expected.abs().max() + 1e-7
