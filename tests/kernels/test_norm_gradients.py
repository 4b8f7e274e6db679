"""A norm's backward pass in one read: every config, and the calls that reach it or its fallback."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.torch
from tilewright.base.bounded import forget_choices
from tilewright.catalog.machine import imagined
from tilewright.catalog.registry import candidates
from tilewright.kernels.reduce.kernel import RowKernel

from support.compiled import assert_lean
from support.gradients import assert_as_accurate_as_pytorch, assert_same, leaves, outcome, row_case
from support.matmuls import Kind, options
from support.rows import Problem

# Each norm does without these operands.
NORMS = {"gpt2": ("twin", "offset"), "gemma": ("mean", "twin", "bias", "of_bias")}
NORMS["layer_norm"] = (*NORMS["gpt2"], "more", "bias", "normed")
NORMS["add_rms_norm"] = (*NORMS["gemma"], "offset", "normed")
NORMS["rms_norm"] = (*NORMS["add_rms_norm"], "more")


def cases():
    """A GPU's quick cases have each config once, and the simulator's have one in eight of those."""
    seen = set()
    for norm, without in NORMS.items():
        arguments = Problem("norm_gradients", Kind("cpu", torch.bfloat16), 16, 16, without=without).arguments
        for kernel in candidates(arguments.on_machine(imagined((9, 0)))).everything:
            marks = [pytest.mark.exhaustive] * (kernel.config in seen)
            marks += [pytest.mark.exhaustive_on_host] * bool(len(seen) % 8)
            seen.add(kernel.config)
            yield pytest.param(kernel.config, without, marks=marks, id=f"{kernel.config.name}-{norm}")


@pytest.mark.parametrize(("config", "without"), list(cases()))
def test_a_config(hopper, config, without):
    """Some blocks get several rows and some one fewer, and then most threads get none."""
    blocks = max((2 if hopper == "cpu" else 132) * config.blocks_per_sm, 8 * (config.mode == "ragged"))
    uneven = 0 if config.mode == "whole" else 3
    for rows, size in (2 * blocks * config.thread_rows + 1, config.elements_per_step - 8), (2, 16):
        problem = Problem("norm_gradients", Kind(hopper, torch.bfloat16), rows, size - uneven, without=without)
        (kernel,) = tw.find_kernels(problem.arguments, filter=lambda x: x.name == f"reduction_{config.name}")
        problem.check(kernel)


@pytest.mark.parametrize(("norm", "size"), [("rms_norm", 4096), ("layer_norm", 768), ("add_rms_norm", 3072)])
def test_the_usual_kernels_do_not_spill(norm, size):
    arguments = Problem("norm_gradients", Kind("cpu", torch.bfloat16), 2, size, without=NORMS[norm]).arguments
    for compiled in tw.find_kernels(arguments, cc=90)[0].compile(arguments).live_form:
        assert_lean(compiled)


@pytest.fixture
def planned(monkeypatch):
    """The function of rows in each plan that is made. A rehearsal makes its plans twice, which count once."""
    functions, plan = [], RowKernel.plan_supported

    def recording(kernel, args, *others):
        if args.function not in functions:
            functions.append(args.function)
        return plan(kernel, args, *others)

    forget_choices()
    monkeypatch.setattr(RowKernel, "plan_supported", recording)
    return functions


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("rms_norm", (3, 150, 4, 64), torch.bfloat16),
        ("layer_norm", (2, 70, 768), torch.bfloat16),
        ("add_rms_norm", (70, 1001), torch.float16),
        ("layer_norm", (21, 2048), torch.float32),
    ],
)
def test_a_backward_pass_is_one_function_and_as_accurate_as_pytorchs(hopper, planned, name, shape, dtype):
    assert_as_accurate_as_pytorch(*row_case(name, hopper, shape, dtype))
    assert planned == [name, "norm_gradients"]


@pytest.mark.parametrize("needed", [(0, 1), (0, 2)], ids=["weight", "bias"])
def test_one_parameter_and_a_gradient_with_zero_strides_over_sliced_heads(hopper, planned, needed):
    ours, theirs, (x, *parameters) = row_case("layer_norm", hopper, (50, 5, 6))
    inputs = [y if i in needed else y.detach() for i, y in enumerate([x[:, :3], *parameters])]
    assert_same(*(torch.autograd.grad(f(*inputs).sum(), [inputs[i] for i in needed]) for f in (ours, theirs)))
    assert planned == ["layer_norm", "norm_gradients"]


def test_a_float32_residual_gets_its_gradient_from_the_same_pass(hopper, planned):
    ours, theirs, (x, residual, weight) = row_case("add_rms_norm", hopper, (37, 72), torch.float32)
    inputs = x.detach().bfloat16().requires_grad_(), residual, weight
    assert_same(outcome(lambda *inputs: ours(*inputs, out_dtype="float32"), *inputs), outcome(theirs, *inputs))
    assert planned == ["add_rms_norm", "norm_gradients"]


@pytest.mark.parametrize("shape", [(2, 40000), (0, 8), (8, 6)], ids=["long", "none", "transposed"])
def test_other_rows_are_read_twice(hopper, planned, shape):
    ours, theirs, (x, weight) = row_case("rms_norm", hopper, shape)
    x = x.T.contiguous().T if shape == (8, 6) else x
    assert_same(outcome(ours, x, weight), outcome(theirs, x, weight))
    assert planned[-2:] == ["norm_backward", "norm_parameters_backward"]


@pytest.mark.parametrize("size", [256, 257])
def test_a_rows_gradient_can_have_the_same_bits_in_any_batch(hopper, size):
    x, weight, seed = leaves(hopper, (90, size), (size,), (90, size), dtype=torch.float32)
    with options(batch_invariant=True):
        whole, part = (torch.autograd.grad(tw.rms_norm(x[i:], weight), (x, weight), seed[i:])[0] for i in (0, 88))
    assert torch.equal(whole[88:], part[88:])


@pytest.mark.gpu
def test_the_takeover_shares_the_kernel(planned):
    inputs = leaves("cuda", (9, 6, 8), (6, 8), (6, 8), dtype=torch.float32)

    def norm(x, weight, bias):
        return F.layer_norm(x, (6, 8), weight, bias)

    expected = outcome(norm, *inputs)
    with tilewright.torch.use(force=True):
        assert_same(outcome(norm, *inputs), expected)
    assert planned.count("norm_gradients") == 1
