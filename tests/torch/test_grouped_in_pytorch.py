"""`grouped_matmul` under autocast and `torch.compile`, and the takeover of `_grouped_mm`."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tilewright as tw
import tilewright.torch

from support.grouped import FP8_BLOCKS, FP8_ROWS, ends_on, operands, reference
from support.matmuls import Kind, assert_equal

NAME = "aten::_grouped_mm"


def small(device, dtype=torch.float32, n=24, layout="transposed"):
    return operands(Kind(device, dtype), [5, 5, 37, 40], 48, n, 16, layout)


def test_autocast(device):
    x, w, ends = small(device)
    assert tw.grouped_matmul(x, w, ends).dtype is torch.float32
    with torch.autocast(device, torch.bfloat16):
        result = tw.grouped_matmul(x, w.bfloat16(), ends)
    assert result.dtype is torch.bfloat16
    assert_equal(result, reference(x, w, ends))


def test_one_graph_serves_all_sizes(device):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(
        lambda x, w, ends, bias: tw.grouped_matmul(x, w, ends, bias=bias, activation="relu") + 1,
        backend=backend,
        fullgraph=True,
        dynamic=True,
    )
    kind = Kind(device)
    for sizes, m in (([5, 5, 37, 40], 48), ([1, 2, 50, 60, 70], 72)):
        (x, w, ends), bias = operands(kind, sizes, m, 24, 16, "dense"), kind.integers(len(sizes), 24)
        result = compiled(*(y.clone() for y in (x, w, ends, bias)))
        assert_equal(result, reference(x, w, ends, bias).relu() + 1)
    assert len(graphs) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_a_traced_call_has_the_shape_and_dtype_of_a_real_one(dtype):
    x, w, ends = small("cpu", dtype)
    with FakeTensorMode() as mode:
        fake = tw.grouped_matmul(*map(mode.from_tensor, (x, w, ends)))
    real = tw.grouped_matmul(x, w, ends)
    assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)


def test_an_fp8_expert_layer_is_one_graph(device):
    def experts(x, ends):
        hidden = tw.grouped_matmul(tw.quantize(x, FP8_ROWS), up.mT, ends, activation="swiglu", quantize=FP8_ROWS)
        return tw.grouped_matmul(hidden, down.mT, ends)

    kind, ends = Kind(device, torch.bfloat16), ends_on(device, [5, 5, 37, 40])
    up, down = (tw.quantize(kind.normal(4, n, 128, seed=n), FP8_BLOCKS) for n in (256, 32))
    x = kind.normal(48, 128, seed=0)
    result = torch.compile(experts, backend="aot_eager", fullgraph=True)(x, ends)
    assert torch.equal(result, experts(x, ends)) and result[:40].any(1).all() and not result[40:].any()


@pytest.mark.parametrize(("n", "layout"), [(24, "dense"), (24, "transposed"), (21, "transposed")])
def test_the_takeover_gives_pytorchs_result_and_strides(device, n, layout):
    x, w, ends = small(device, torch.bfloat16, n, layout)
    theirs = torch._grouped_mm(x, w, ends)
    with tilewright.torch.use(include=[NAME], device=device, force=True) as report:
        results = [torch._grouped_mm(x, w, offs=ends) for _ in range(2)]
    assert report.served == {NAME: 2}
    for ours in results:
        assert ours.stride() == theirs.stride() and torch.equal(ours[:40], theirs[:40]) and not ours[40:].any()


def test_the_check_passes_over_rows_that_pytorch_leaves_unwritten(device):
    x, w, ends = small(device, torch.bfloat16)
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new tensors with NaN
    try:
        with tilewright.torch.use(include=[NAME], device=device, force=True, check=True) as report:
            torch._grouped_mm(x, w, ends)
    finally:
        torch.use_deterministic_algorithms(False)
    assert report.served == {NAME: 1}


def test_a_backward_pass_leaves_the_weights_gradient_to_pytorch(device):
    def gradients():
        x, w = (y.clone().requires_grad_() for y in operands)
        return torch.autograd.grad(torch._grouped_mm(x, w, ends), (x, w), incoming)

    (*operands, _), ends = small(device, torch.bfloat16), ends_on(device, [8, 16, 40, 48])
    incoming = Kind(device, torch.bfloat16).integers(48, 24)
    theirs = gradients()
    with tilewright.torch.use(include=[NAME], device=device, force=True) as report:
        assert all(map(torch.equal, gradients(), theirs))
    assert report.served == {NAME: 2} and report.declined[NAME] == {"a group along K or N is not supported": 1}
