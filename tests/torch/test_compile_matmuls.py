"""`matmul` and `linear` inside PyTorch's graphs."""

import io
import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw

from support.gradients import ACTIVATIONS, assert_compiles_alike, assert_same, leaves, outcome
from support.matmuls import Kind, refused, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated)")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def block(x, w, bias, v):
    return tw.matmul(tw.linear(x, w, bias, activation="swiglu"), v.T, activation="relu")


def block_inputs(device, rows=3, dtype=torch.float64):
    return leaves(device, (2, rows, 4), (12, 4), (12,), (5, 6), dtype=dtype)


def test_one_graph_serves_every_size(device):
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_compiles_alike(compiled, block, block_inputs(device, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiles_alike(compiled, block, block_inputs(device, 7))


def test_inductor(device):
    def model(x, *others):
        y, total = tw.add_rms_norm(x.transpose(0, 1) * 2, x.transpose(0, 1))
        logits = block(tw.layer_norm(y), *others)
        return logits + 1, total, tw.cross_entropy(tw.softmax(logits), tw.argmax(logits, 2), axis=2)

    assert_compiles_alike(torch.compile(model, fullgraph=True, dynamic=True), model, block_inputs(device))


def test_settings_of_every_kind(device):
    def model(x, w):
        y = tw.linear(x, w, 0.5, activation="gelu", out_dtype="float32")
        return y, tw.matmul(x[0], w[0], out_dtype=torch.float32), tw.linear(x, w, 2)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    inputs = leaves(device, (3, 4), (6, 4))
    assert_compiles_alike(compiled, model, inputs)
    with torch.no_grad():
        assert_same(compiled(*inputs), model(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_autocast_inside_and_outside(device, backend):
    inputs, casting = block_inputs(device, dtype=torch.float32), torch.autocast(device, torch.bfloat16)

    def inside(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return block(*inputs)

    assert inside(*inputs).dtype == torch.bfloat16
    assert_compiles_alike(torch.compile(inside, backend=backend, fullgraph=True), inside, inputs)
    assert_compiles_alike(casting(torch.compile(block, backend=backend, fullgraph=True)), inside, inputs)


def test_the_first_call_of_a_process_is_compiled(device):
    script = """
        import sys, torch, tilewright as tw
        torch._dynamo.config.error_on_recompile = True
        x, w = (torch.ones(shape, device=sys.argv[1], requires_grad=True) for shape in ((24, 32), (32, 40)))
        compiled = torch.compile(lambda x, w: tw.matmul(x, w).sum(), backend="aot_eager", fullgraph=True)
        for _ in range(2):
            compiled(x, w).backward()
            import wave  # a new module must not cause another compile
        print(x.grad.unique().item(), w.grad.unique().item(), [x for x in sys.modules if "takeover.tables." in x])
    """
    assert run_python(script, device) == "80.0 48.0 []"


def test_an_eager_gradient_does_not_load_the_compiler():
    script = """
        import sys, torch, tilewright as tw
        x = torch.ones(24, 24, requires_grad=True)
        tw.matmul(x, x).sum().backward()
        print(x.grad.unique().item(), "torch._dynamo" in sys.modules)
    """
    assert run_python(script) == "48.0 False"


def test_fake_results_have_the_real_shapes_and_dtypes():
    def check(function, *inputs, **keywords):
        with FakeTensorMode() as mode:
            fake = function(*(mode.from_tensor(x) if torch.is_tensor(x) else x for x in inputs), **keywords)
        real = function(*inputs, **keywords)
        assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype), (inputs, keywords)

    for left, right in itertools.product([(4,), (3, 4), (2, 1, 3, 4)], [(4,), (4, 6), (5, 4, 6)]):
        check(tw.matmul, *(x.detach() for x in leaves("cpu", left, right)))
    x = Kind("cpu", torch.int8).ones(4, 4)
    for bias in (None, 2, 2.0, x[0].int(), x[0].bfloat16(), x[0].double()):
        check(tw.linear, x, x, bias)
    check(tw.linear, x, x, x[0].long(), out_dtype=torch.int64)
    for activation in ACTIVATIONS:
        check(tw.linear, x, x, activation=activation)


def test_make_fx_and_export_keep_the_calls(device):
    class Block(torch.nn.Module):
        def forward(self, x, w, bias, v):
            return block(x, w, bias, v)

    inputs = block_inputs(device)
    others = [(x.detach() * -2).requires_grad_() for x in inputs]
    for graph in (make_fx(block)(*inputs), torch.export.export(Block(), tuple(inputs)).module()):
        assert_same(outcome(graph, *others), outcome(block, *others), rtol=0, atol=0)
    without = make_fx(block)(*(x.detach() for x in inputs))
    with refused(RuntimeError, "^matmul was traced without gradients"):
        without(*inputs).sum().backward()


def test_an_exported_program_can_be_saved():
    class Layers(torch.nn.Module):
        def forward(self, x):
            return tw.linear(tw.linear(tw.linear(x, x), x, 0.5), x, x.shape[0])

    (x,), file = leaves("cpu", (4, 4)), io.BytesIO()
    torch.export.save(torch.export.export(Layers(), (x,)).run_decompositions(), file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(x), Layers()(x))


def test_shapes_that_do_not_match_are_refused(device):
    a, b = leaves(device, (3, 4), (5, 4))
    with refused(ValueError, r"^cannot multiply a of shape \(3, 4\) by b of shape \(5, 4\)"):
        torch.compile(lambda a, b: tw.matmul(a, b), backend="aot_eager", fullgraph=True)(a, b)


@pytest.mark.gpu
def test_the_compilers_own_cuda_graphs():
    compiled = torch.compile(block, mode="reduce-overhead", fullgraph=True)
    for scale in range(1, 5):
        inputs = [(x.detach() * scale).requires_grad_() for x in block_inputs("cuda")]
        torch.compiler.cudagraph_mark_step_begin()
        assert_compiles_alike(compiled, block, inputs)
