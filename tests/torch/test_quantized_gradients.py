"""The gradients that pass through a matmul with a quantized operand, against float64."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.base.bounded import forget_choices
from tilewright.torch import quantize_

from support.gradients import assert_as_accurate_as_pytorch, assert_same, leaves, outcome
from support.grouped import by_groups, ends_on
from support.matmuls import Kind, exact, kinds, refused
from support.quantizing import dequantized

M, N, K = 20, 40, 75
INT4 = tw.QuantFormat("int4", (1, 32), zero_points=True)
ROWS = tw.QuantFormat("int8", (1, -1))
FORMATS = [
    INT4,
    *(
        pytest.param(x, marks=pytest.mark.exhaustive_on_host)
        for x in (
            ROWS,
            tw.QuantFormat("int4", (5, 3), packed_axis=-2),
            tw.QuantFormat("int4", (-1, 1)),
            tw.QuantFormat("float8_e4m3fn", (16, 32)),
            tw.QuantFormat("float8_e5m2"),
        )
    ),
]


def assert_gradients(ours, theirs, device, *shapes):
    """Ours runs in float32 on the device, and theirs in float64 on the host."""
    inputs = leaves(device, *shapes, dtype=torch.float32)
    expected = outcome(theirs, *[exact(x).requires_grad_() for x in inputs], weights=torch.float32)
    assert_same(outcome(ours, *inputs), [x.to(inputs[0]) for x in expected], rtol=1e-4, atol=1e-4)


@pytest.fixture(params=["whole", "in panels"])
def panels(request, monkeypatch):
    """Has even a small weight cut into panels."""
    if request.param != "whole":
        monkeypatch.setattr("tilewright.ops.quantize.panels.PANEL_BYTES", 1)
        monkeypatch.setattr("tilewright.ops.quantize.panels._GRAIN", 8)
        request.addfinalizer(forget_choices)
        forget_choices()  # A pass that has been seen before is replayed.


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_the_input_and_the_bias_of_linear(device, fmt, panels):
    kind = Kind(device)
    weight = tw.quantize(kind.normal(N, K, seed=0), fmt)
    assert_gradients(
        lambda x, bias: tw.linear(x, weight, bias),
        lambda x, bias: F.linear(x, dequantized(weight), bias),
        device,
        (2, M, K),
        (N,),
    )


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("quantized", [0, 1])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "shapes", [((M, K), (K, N)), ((K,), (K, N)), ((M, K), (K,)), ((3, M, K), (K, N)), ((M, K), (3, K, N))], ids=str
)
def test_either_operand_of_matmul(device, quantized, transposed, shapes, panels):
    x, order = Kind(device).normal(*shapes[quantized], seed=9), 2 * quantized - 1
    q = tw.quantize(x.mT.contiguous(), INT4).mT if transposed and x.ndim > 1 else tw.quantize(x, INT4)
    assert_gradients(
        lambda y: tw.matmul(*(y, q)[::order]),
        lambda y: torch.matmul(*(y, dequantized(q))[::order]),
        device,
        shapes[1 - quantized],
    )


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_quantized_experts(device, fmt, panels):
    kind, ends = Kind(device), ends_on(device, [5, 5, 17])
    w = tw.quantize(kind.normal(3, N, K, seed=0), fmt).mT
    assert_gradients(
        lambda x, bias: tw.grouped_matmul(x, w, ends, bias=bias),
        lambda x, bias: by_groups(x, dequantized(w), ends, bias),
        device,
        (M, K),
        (3, N),
    )


def gated(x, weight, bias, skip):
    return tw.linear(
        x, weight, bias, gate=lambda g, u: tw.math.silu(g) * u, epilogue=lambda y, z: y + z, epilogue_args=(skip,)
    )


@pytest.mark.parametrize("fmt", [INT4, pytest.param(ROWS, marks=pytest.mark.exhaustive_on_host)], ids=str)
@kinds(torch.bfloat16, gpu_only=[torch.float16])
def test_a_gate_errs_at_most_twice_as_much_as_pytorchs(kind, fmt):
    weight = tw.quantize(kind.normal(272, 256, seed=0) / 16, fmt)
    inputs = leaves(kind.device, (72, 256), (272,), (72, 136), dtype=kind.dtype)

    def reference(x, bias, skip):
        gate, up = F.linear(x, dequantized(weight).to(x), bias).chunk(2, -1)
        return F.silu(gate) * up + skip

    assert_as_accurate_as_pytorch(lambda x, *others: gated(x, weight, *others), reference, inputs)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.parametrize("grouped", [False, pytest.param(True, marks=pytest.mark.exhaustive_on_host)])
@pytest.mark.parametrize(("size", "incoming"), [(1e6, 1e-3), (1e-9, 1e4)])
def test_weights_beyond_the_range_of_float16(device, fmt, grouped, size, incoming):
    weight, ends = tw.quantize(Kind(device).normal(1, N, K, seed=0) * size, fmt).mT, ends_on(device, [M])
    x = torch.zeros(M, K, dtype=torch.float16, device=device, requires_grad=True)
    gradient = (Kind(device).normal(M, N, seed=1) * incoming).half()
    (tw.grouped_matmul(x, weight, ends) if grouped else tw.matmul(x, weight)[0]).backward(gradient)
    expected = exact(gradient) @ dequantized(weight)[0].T
    assert (exact(x.grad) - expected).norm() <= 2**-10 * expected.norm()


def test_the_bias_beside_two_quantized_operands(device):
    kind = Kind(device)
    x, weight = (tw.quantize(kind.normal(rows, K, seed=rows), ROWS) for rows in (M, N))
    assert_gradients(
        lambda bias: tw.linear(x, weight, bias, activation="silu"),
        lambda bias: F.silu(F.linear(dequantized(x), dequantized(weight), bias)),
        device,
        (N,),
    )


def test_only_the_quantized_arrays_are_kept():
    weight, x, kept = tw.quantize(torch.ones(N, K), INT4), torch.ones(M, K, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved) or saved, lambda saved: saved):
        y = tw.linear(x, weight)
    assert {saved.data_ptr() for saved in kept} == {
        z.data_ptr() for z in (weight.values, weight.scales, weight.zero_points)
    }
    y.sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, N))


@pytest.mark.parametrize("activations", [None, ROWS], ids=str)
@pytest.mark.parametrize("compiles", [False, True])
def test_a_quantized_model_passes_gradients_on(device, activations, compiles):
    """Under `activations` the gradient is straight-through, so it is the same as without."""
    kind, model = Kind(device), torch.nn.Sequential(torch.nn.Linear(K, N, device=device))
    quantize_(model, ROWS, activations=activations)
    x, incoming = kind.normal(M, K, seed=0).requires_grad_(), kind.normal(M, N, seed=1)
    y = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model)(x)
    y.backward(incoming)
    assert torch.equal(y, model(x.detach()))
    expected = exact(incoming) @ dequantized(model[0].weight.quantized()), exact(incoming).sum(0)
    assert_same(map(exact, (x.grad, model[0].bias.grad)), expected, rtol=1e-4, atol=1e-4)


def test_what_has_no_gradient():
    x, weight = torch.ones(M, K, requires_grad=True), tw.quantize(torch.ones(N, K), ROWS)
    with refused(RuntimeError, "x needs a gradient, and a call with quantize= has none"):
        tw.linear(x, weight, quantize=ROWS)
    weight.scales.requires_grad_()
    with refused(RuntimeError, "weight.scales needs a gradient, and a Quantized has none"):
        tw.linear(x, weight)
