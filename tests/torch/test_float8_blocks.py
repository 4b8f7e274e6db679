"""The stages of fused blocks in FP8, against the same roundings in PyTorch and against float64."""

import operator

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.kernels.quantize.tiles import BY_ROWS, BY_TILES
from tilewright.ops.matmul.activated import activated_linear
from tilewright.ops.matmul.stacked import Finish
from tilewright.torch.blocks import float8, stages
from tilewright.torch.blocks.activations import activation_of
from tilewright.torch.blocks.heads import Heads
from tilewright.torch.blocks.projection import Linear
from tilewright.torch.blocks.tape import run

from support.blocks import ACTIVATIONS, Maker, normalized
from support.catalog_kernels import named
from support.quantizing import assert_stands_for, largest, spread


def rounded(x, fmt):
    scales = spread(largest(x.float().abs(), fmt).clamp(min=1e-30) / 448, fmt, x.shape)
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


class RoundedMatmul(torch.autograd.Function):
    """`x @ weight.T`, with the operands of all three matmuls rounded to FP8."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (rounded(x, BY_ROWS) @ rounded(weight, BY_TILES).T).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return rounded(gradient, BY_ROWS) @ rounded(weight, BY_TILES), rounded(gradient.T, BY_ROWS) @ rounded(
            x, BY_TILES
        )


def projected(matmul, x, linears):
    biases = [x.new_zeros(len(weight)) if bias is None else bias for weight, bias, _ in linears]
    return matmul(x, torch.cat([each.weight for each in linears])) + torch.cat(biases)


def assert_as_exact_as_float8(build, device, dtype=torch.bfloat16):
    """`build(maker)` returns our results, and PyTorch's given a matmul. Ours may err a quarter more than its FP8."""

    def outcome(dtype, matmul):
        maker = Maker(device, dtype)
        ours, theirs = build(maker)
        return maker.outcome(theirs(matmul) if matmul else ours())

    ours, theirs, exact = outcome(dtype, None), outcome(dtype, RoundedMatmul.apply), outcome(torch.float64, F.linear)
    for i, (x, y, z) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert (x - z).norm() <= 1.25 * (y - z).norm() + 2**-8 * z.norm() <= 0.25 * z.norm(), i


def mlp(tokens, name, widths, freezes=(), **keywords):
    def build(make):
        x, norm = make.leaf(tokens, 144), make.norm(144, centers=len(widths) == 1)
        up, down = [make.linear(144, n, **keywords) for n in widths], [make.linear(widths[0], 144, **keywords)]
        for weight in [[*up, *down][i].weight for i in freezes]:
            make.leaves = [leaf for leaf in make.leaves if leaf is not weight.requires_grad_(False)]
        entry, activation = float8.Entry(norm, float8.Projection(up)), activation_of(name, len(widths) == 2)
        stage = float8.Mlp(entry, activation, float8.Projection(down), False)

        def theirs(matmul):
            first, *others = projected(matmul, normalized(x, norm), up).chunk(len(widths), -1)
            inner = ACTIVATIONS[name](first)
            return [projected(matmul, inner * others[0] if others else inner, down), x]

        return lambda: run(stage, torch.bfloat16, x), theirs

    return build


@pytest.mark.parametrize("tokens", [150, pytest.param(3, marks=pytest.mark.exhaustive_on_host)])
def test_gated_mlp(device, tokens):
    assert_as_exact_as_float8(mlp(tokens, "silu", (256, 256)), device)


@pytest.mark.parametrize(
    ("name", "widths"), [("silu", (256, 256)), pytest.param("gelu", (272,), marks=pytest.mark.exhaustive_on_host)]
)
def test_the_first_matmul_quantizes_the_activation(hopper, name, widths):
    make, activation = Maker(hopper, torch.bfloat16), activation_of(name, len(widths) == 2)
    x, weight, bias = make.constant(150, 144), make.constant(sum(widths), 144, scale=0.1), make.constant(sum(widths))
    x, weight = tw.quantize(x, BY_ROWS), tw.quantize(weight, BY_TILES)
    finish = Finish(activation.function, True) if activation.is_gated else Finish(epilogue=activation.with_input)
    inner, *kept = activated_linear(x, weight, bias, finish, BY_ROWS)
    hidden = tw.linear(x, weight, bias, out_dtype=torch.float32)
    torch.testing.assert_close(torch.cat(kept, 1), hidden.bfloat16())
    first, *others = hidden.chunk(len(widths), 1)
    assert_stands_for(inner, ACTIVATIONS[name](first) * (others[0] if others else 1), slack=2**-8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.exhaustive_on_host)])
def test_a_residual_comes_through_tma(hopper, dtype):
    make = Maker(hopper, torch.bfloat16)
    x, weight = tw.quantize(make.constant(600, 144), BY_ROWS), tw.quantize(make.constant(272, 144), BY_TILES)
    residual, name = make.constant(600, 272).to(dtype), f"hopper_cooperative_128x{512 // dtype.itemsize}_cluster2"
    keywords = {"epilogue": operator.add, "epilogue_args": (residual,)}
    arguments = tw.GemmArguments(x, weight.mT, out := torch.empty_like(residual), **keywords)
    kernel = named(arguments, name)
    assert kernel.composition._loads
    kernel.run(arguments)
    torch.testing.assert_close(out, (tw.linear(x, weight, out_dtype=torch.float32) + residual).to(dtype))


def test_mlp_with_biases_and_transposed_weights(device):
    assert_as_exact_as_float8(mlp(150, "gelu_tanh", (272,), bias=True, transposed=True), device)


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("freezes", [(0,), (2,), (0, 1, 2)])
@pytest.mark.parametrize("bias", [False, True])
def test_frozen_weights(device, freezes, bias):
    assert_as_exact_as_float8(mlp(150, "silu", (128, 128), freezes, bias=bias), device)


@pytest.mark.exhaustive_on_host
def test_qkv_whose_weights_meet_inside_blocks(device):
    def build(make):
        x, norm = make.leaf(2 * 75, 144), make.norm(144, offset=1.0)
        linears = [make.linear(144, 48 * heads, bias=heads == 3) for heads in (3, 1, 1)]
        stage = stages.Qkv(float8.Entry(norm, float8.Projection(linears)), Heads(3, 1, 48, None, None, None), 2)

        def theirs(matmul):
            qkv = projected(matmul, normalized(x, norm), linears).view(2, 75, 5, 48)
            return *qkv.transpose(1, 2).split([3, 1, 1], 1), x

        return lambda: run(stage, x.dtype, x), theirs

    assert_as_exact_as_float8(build, device)


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_output_keeps_the_dtypes_of_the_residual_and_the_weights(device, dtype):
    def build(make):
        x, residual, linears = make.leaf(150, 144), make.leaf(150, 80), [make.linear(144, 80)]
        stage = stages.Output(float8.Entry(None, float8.Projection(linears)))
        return lambda: run(stage, torch.bfloat16, x, residual), lambda f: [residual + projected(f, x, linears)]

    assert_as_exact_as_float8(build, device, dtype)


def test_inference_sees_a_changed_weight_and_no_tokens(device):
    make = Maker(device, torch.bfloat16)
    x, linear = make.leaf(150, 144), make.linear(144, 80)
    stage = stages.Output(float8.Entry(None, float8.Projection([linear])))
    with torch.no_grad():
        (before,) = run(stage, x.dtype, x, None)
        linear.weight.data.mul_(2)
        assert torch.equal(run(stage, x.dtype, x, None)[0], 2 * before)
    (nothing,) = run(stage, x.dtype, x[:0], None)
    assert nothing.shape == (0, 80)
    assert not torch.autograd.grad(nothing.sum(), linear.weight)[0].any()


def test_obstacles():
    make = Maker("cpu", torch.bfloat16)
    assert float8.obstacle([make.linear(576, 192)] * 3) is None
    assert "adapters" in float8.obstacle([make.linear(128, 128, rank=4)])
    assert "width of 72" in float8.obstacle([make.linear(72, 128)])
    assert "gate has a width of 192" in float8.obstacle([make.linear(128, 192)] * 2, is_gated=True)
    assert "float64" in float8.obstacle([Linear(torch.ones(16, 16, dtype=torch.float64))])
