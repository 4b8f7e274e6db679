"""A call with a user's function is one node of PyTorch's graphs, for each operator that takes one."""

import functools
import operator

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw

from support.gradients import assert_compiles_alike, assert_same, leaves, outcome
from support.matmuls import run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated)")

FACTOR = 2.0


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def fused_layer(x, w, bias, residual, slope):
    y, sign = tw.linear(
        x,
        w,
        bias,
        gate=lambda g, u: tw.math.gelu(g) * u,
        epilogue=lambda y, r: (y * slope + r, y > 0),
        epilogue_args=(residual,),
    )
    return tw.elementwise(lambda a, b, c, keep: a * b + c if keep else b + c)(0.5, y, residual, sign)


def layer_inputs(device, rows):
    return leaves(device, (rows, 4), (12, 4), (12,), (rows, 6))


def test_both_passes_are_nodes_for_every_size(device):
    model = functools.partial(fused_layer, slope=3.0)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_compiles_alike(compiled, model, layer_inputs(device, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiles_alike(compiled, model, layer_inputs(device, 7))
    graph = make_fx(lambda *inputs: model(*inputs))(*layer_inputs(device, 3))
    ours = [str(x.target) for x in graph.graph.nodes if x.op == "call_function" and x.target is not operator.getitem]
    assert ours == ["tilewright.linear.default", "tilewright.elementwise.default"]
    assert_compiles_alike(graph, model, layer_inputs(device, 3))


def test_a_function_decides_the_results_of_the_other_matmuls(device):
    def model(x, experts, ends, image):
        def split(y):
            return y * FACTOR, (y > 0).to(tw.lang.int8)

        weight = tw.quantize(experts[0].T, tw.QuantFormat("int8", (1, -1)))
        return (
            *tw.grouped_matmul(x, experts, ends, epilogue=split),
            *tw.linear(x, weight, epilogue=split),
            *tw.conv(image, image[:, :, :3, :3], padding=1, epilogue=split),
        )

    x, experts, image = (x.detach() for x in leaves(device, (4, 8), (2, 8, 6), (1, 2, 4, 4), dtype=torch.float32))
    inputs = x, experts, torch.tensor([1, 4], dtype=torch.int32, device=device), image
    with FakeTensorMode() as mode:
        fakes = model(*map(mode.from_tensor, inputs))
    assert [(x.shape, x.dtype) for x in fakes] == [(x.shape, x.dtype) for x in model(*inputs)]
    assert_same(torch.compile(model, backend="aot_eager", fullgraph=True)(*inputs), model(*inputs), rtol=0, atol=0)


def test_attentions_functions_are_one_node_for_every_length(device):
    def model(q, k, v, slopes, reach=2):
        return tw.attention(
            q,
            k,
            v,
            mask=lambda b, h, i, j, _: i - j <= reach,
            score_mod=lambda score, b, h, i, j, slopes: score + slopes[h] * (j - i),
            score_args=(slopes,),
            window=(None, q.shape[2] // 2),
        )

    def inputs(length):
        return leaves(device, *[(2, 3, length, 8)] * 3, (3,), dtype=torch.float32)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(outcome(compiled, *inputs(5)), outcome(model, *inputs(5)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(outcome(compiled, *inputs(11)), outcome(model, *inputs(11)))


@pytest.mark.exhaustive
def test_the_disk_caches_tell_functions_apart(device, tmp_path):
    script = """
        import os, sys
        device, os.environ["TORCHINDUCTOR_CACHE_DIR"], factor, dtype = sys.argv[1:]
        import torch, tilewright as tw
        from torch._dynamo.utils import counters
        factor, dtype = float(factor), getattr(tw.lang, dtype)
        model = lambda x: tw.elementwise(lambda y: (y * factor).to(dtype))(x).float().sum()
        x = torch.ones(4, device=device, requires_grad=True)
        (y := torch.compile(model, fullgraph=True)(x)).backward()
        print(y.item(), x.grad.unique().item(), counters["aot_autograd"]["autograd_cache_hit"])
    """
    for factor, dtype, hits in ((2, "float32", 0), (2, "float32", 1), (3, "float32", 0), (2, "float16", 0)):
        assert run_python(script, device, str(tmp_path), str(factor), dtype) == f"{4.0 * factor} {1.0 * factor} {hits}"
