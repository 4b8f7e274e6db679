"""`linear_cross_entropy` and its gradients, on each of its paths, beside the plain linear layer and loss."""

import contextlib
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.arrays.frameworks.pytorch import FRAMEWORK
from tilewright.base.bounded import forget_choices
from tilewright.ops.head import chunks, steps

from support.gradients import assert_compiles_alike, assert_same, leaves, outcome
from support.matmuls import exact, generator, options, refused

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated)")

REDUCTIONS = "mean", "sum", "none"
SLOW = pytest.mark.exhaustive_on_host


def slow(*values):
    return [pytest.param(x, marks=SLOW) for x in values]


def ours(x, weight, target, bias=None, **keywords):
    return tw.linear_cross_entropy(x, weight, target, bias=bias, **keywords)


def plain(x, weight, target, bias=None, softcap=None, **keywords):
    """As transformers computes it: the logits are rounded to the operands' dtype, and the loss is in float32."""
    logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.reshape(target.numel(), len(weight)), target.flatten().long(), **keywords)
    return loss.view(target.shape) if keywords.get("reduction") == "none" else loss


def problem(device, rows, classes=37, features=16, dtype=torch.float64, ignored=0.3, bias=False):
    """x, weight, target and perhaps a bias. The logits are of order one."""
    x, weight, offsets = leaves(device, (*rows, features), (classes, features), (classes,), dtype=dtype)
    weight.detach().mul_(max(features, 1) ** -0.5)
    target = torch.randint(classes, rows, generator=generator(0))
    target = target.masked_fill(torch.rand(rows, generator=generator(1)) < ignored, -100)
    return (x, weight, target.to(device), offsets)[: 3 + bias]


def assert_as_plain(inputs, **keywords):
    assert_same(outcome(partial(ours, **keywords), *inputs), outcome(partial(plain, **keywords), *inputs))


def assert_accurate(inputs, scale=1.0, **keywords):
    """Each gradient, and a loss for each row, errs at most twice as much as PyTorch's."""

    def found(function, inputs):
        return outcome(lambda *x: scale * function(*x, **keywords), *inputs, weights=torch.bfloat16)

    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    outcomes = zip(found(ours, inputs), found(plain, inputs), found(plain, wide), strict=True)
    for position, (mine, peer, expected) in enumerate(outcomes):
        assert (mine.dtype, mine.shape) == (peer.dtype, peer.shape)
        our_error, their_error = ((exact(x) - exact(expected)).norm() for x in (mine, peer))
        # The error of a lone number is a matter of luck, so it may also be what the logits' rounding could give.
        luck = 0 if mine.ndim else torch.finfo(inputs[0].dtype).eps * expected.abs().item()
        assert our_error <= 2 * their_error + luck, position


@pytest.fixture(params=["one chunk", "chunks"])
def chunking(request, monkeypatch):
    """With "chunks", a chunk has 16 rows of float64, or 64 of 16 bits."""
    if request.param == "chunks":
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 0)
        monkeypatch.setattr(chunks, "LEAST_CLASS_BYTES", 128)
        request.addfinalizer(forget_choices)
        forget_choices()  # A pass that has been seen before is replayed.


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_it_is_the_plain_loss(device, chunking, reduction):
    assert_as_plain(problem(device, (3, 21)), reduction=reduction)
    assert_as_plain(problem(device, (3, 21), bias=True), reduction=reduction, label_smoothing=0.25, softcap=1.5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("needed", [(0,), (1,), (3,), (0, 3)])
def test_any_input_may_be_frozen(device, chunking, reduction, needed):
    inputs = [x if i in needed else x.detach() for i, x in enumerate(problem(device, (3, 21), bias=True))]
    assert_as_plain(inputs, reduction=reduction, label_smoothing=0.25, softcap=1.5)


def test_a_frozen_weight_costs_no_matmul(chunking, monkeypatch):
    monkeypatch.delattr(chunks, "grouped_outer")
    x, weight, target = problem("cpu", (3, 21))
    assert_as_plain((x, weight.detach(), target))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, *slow(torch.float16)])
def test_it_is_as_accurate_as_pytorch(hopper, chunking, dtype, reduction):
    assert_accurate(problem(hopper, (200,), 131, 32, dtype), reduction=reduction)


@pytest.fixture
def redone(monkeypatch, request):
    """Any vocabulary is then wide enough for the matmul to store exponentials. It lists each chunk's `redone`."""
    found, original = [], steps.exponential_losses
    monkeypatch.setattr(chunks, "LEAST_FUSED_CLASSES", 0)
    monkeypatch.setattr(steps, "exponential_losses", lambda *x: found.append(original(*x)) or found[-1])
    request.addfinalizer(forget_choices)
    forget_choices()
    return lambda: [int(x) for x in found if not x.is_meta]


@pytest.mark.parametrize(("reduction", "bias"), [("mean", False), pytest.param("none", True, marks=SLOW)])
def test_stored_exponentials_are_as_accurate_as_pytorch(hopper, chunking, redone, reduction, bias):
    assert_accurate(problem(hopper, (200,), 328, 32, torch.bfloat16, bias=bias), reduction=reduction)
    assert set(redone()) == {0}


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("size", [1e-3, 1, 3])
def test_stored_exponentials_suit_flat_and_confident_rows(everywhere, redone, size):
    x, weight, target = problem(everywhere, (200,), 331, 64, torch.bfloat16, ignored=0)
    assert_accurate((x.detach().mul(size).requires_grad_(), weight, target), reduction="sum")
    assert_accurate(((weight[target] * 12 * size).detach().requires_grad_(), weight, target), reduction="none")
    assert not any(redone())


@pytest.mark.parametrize("chunking", ["chunks"], indirect=True)
def test_a_chunk_with_a_vast_loss_is_done_again(hopper, chunking, redone):
    x, weight, target = problem(hopper, (200,), 328, 32, torch.bfloat16, ignored=0)
    x.detach()[70] *= 100
    assert_accurate((x, weight, target))
    assert redone() == [0, 64, 0, 0]
    x.detach()[199] = math.nan
    assert ours(x.detach(), weight.detach(), target, reduction="none").isnan().nonzero().tolist() == [[199]]


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("classes", [1000, 50257])
def test_every_option_is_as_accurate_as_pytorch(device, chunking, dtype, classes):
    inputs = problem(device, (300,), classes, 64, dtype, bias=True)
    assert_accurate(inputs, reduction="none", label_smoothing=0.1, softcap=3.0)
    assert_accurate(inputs, label_smoothing=0.1, softcap=3.0)


@pytest.mark.parametrize("dtype", [torch.float16, *slow(torch.bfloat16, torch.float32)])
def test_a_soft_cap_of_any_size_is_accurate(device, dtype):
    for softcap in (0.01, 16, 1e3, 1e5, 1e12):
        assert_accurate(problem(device, (200,), 131, 32, dtype), 1024, softcap=softcap)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "classes"), [(700, 128256), (5, 128256), (300, 262144), (5000, 151936)])
def test_real_vocabularies(rows, classes):
    assert_accurate(problem("cuda", (rows,), classes, 256, torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_replayed_pass_gives_the_same_bits(chunking, reduction):
    """A pass is recorded when its shapes come again. K is long enough for dx's matmul to be split."""
    inputs = problem("cuda", (200,), 50257, 32, torch.bfloat16)
    first, *later = (outcome(partial(ours, reduction=reduction), *inputs) for _ in range(4))
    for found in later:
        assert_same(found, first, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", *slow("none")])
def test_float16_keeps_its_range_under_a_loss_scale(device, chunking, reduction):
    """Unscaled, most probabilities are below float16's least number, and so is all of dx."""
    x, weight, target = problem(device, (200,), 131, 32, torch.float16)
    x.detach().mul_(2.0**-6)
    weight.detach().mul_(2.0**-6)
    bias = torch.full((131,), -18.0, dtype=torch.float16, device=device).index_fill(0, target.new_tensor([0, 1]), 0)
    inputs = x, weight, target.clamp(max=1), bias.requires_grad_()
    scale = 2.0**16 if reduction == "mean" else 2.0**11
    assert_accurate(inputs, scale, reduction=reduction)
    found = torch.autograd.grad(ours(*inputs, reduction=reduction).sum() * scale, bias)[0]
    wide = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    expected = torch.autograd.grad(plain(*wide, reduction=reduction).sum() * scale, wide[3])[0]
    torch.testing.assert_close(found[2:].double(), expected[2:], rtol=0.02, atol=0)


@pytest.mark.parametrize("count", [0, 100, *slow(300, 700)])
def test_the_device_splits_k_for_the_rows_that_have_a_label(hopper, count):
    with tw.simulate(multiprocessors=6) if hopper == "cpu" else contextlib.nullcontext():
        a, b = (torch.randint(-2, 3, shape, generator=generator(0)).bfloat16() for shape in ((700, 6000), (6000, 72)))
        a[count:], out, ends = math.nan, torch.empty(700, 72, device=hopper), torch.tensor([count], device=hopper)
        settings = False, None, None, "hopper_cooperative_128x256_cluster2_split", False
        steps._LEADING_ROWS.run((a.to(hopper), b.to(hopper), ends), out, settings)
    assert torch.equal(out[:count].cpu(), a[:count].float() @ b.float())


@pytest.mark.parametrize("rows", [1, 700, 20_000])
def test_the_labelled_rows_are_listed_in_order(everywhere, rows):
    target = problem(everywhere, (rows,), features=1)[2]
    labels, expected = steps.list_labelled(FRAMEWORK, target, -100, 500), (target >= 0).nonzero()[:, 0]
    assert labels.rows.tolist() == expected.tolist() + [-1] * (rows - len(expected))
    assert torch.equal(labels.classes[: len(expected)], target[expected])
    assert torch.equal(labels.places, torch.where(target >= 0, (target >= 0).cumsum(0) - 1, -1).int())
    assert labels.ends.tolist() == [int((x >= 0).sum()) for x in labels.rows.split(500)]
    assert labels.count == len(expected)


def test_each_row_has_its_own_weight(device):
    x, weight = torch.ones(4, 8, device=device).double(), torch.zeros(4, 8, device=device).double().requires_grad_()
    losses = ours(x, weight, torch.tensor([-100, 1, 2, 3], device=device), reduction="none")
    losses.backward(x.new_tensor([math.nan, 1, 2, 5]))
    assert weight.grad[:, 0].tolist() == [2, 1, 0, -3]


@pytest.mark.parametrize("chunking", ["chunks"], indirect=True)
def test_chunks_are_summed_in_float32(device, chunking):
    """In bfloat16 the sum would stop growing at 256 times a chunk's term."""
    x = torch.ones(64 * 300, 32, dtype=torch.bfloat16, device=device)
    weight = torch.zeros(2, 32, dtype=torch.bfloat16, device=device, requires_grad=True)
    ours(x, weight, torch.zeros(len(x), dtype=torch.int64, device=device), reduction="sum").backward()
    assert weight.grad[:, 0].tolist() == [-9600, 9600]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_backward_pass_can_be_repeated(device, chunking, reduction):
    x, weight, target = problem(device, (3, 21))
    loss = ours(x, weight, target, reduction=reduction).sum()
    first = [each.clone() for each in torch.autograd.grad(2 * loss, (x, weight), retain_graph=True)]
    for each in torch.autograd.grad(loss, (x, weight), retain_graph=True):
        each.fill_(math.nan)
    assert_same(torch.autograd.grad(2 * loss, (x, weight)), first, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_what_ignored_rows_hold_has_no_effect(hopper, chunking, reduction):
    x, weight, target = problem(hopper, (200,), 131, 32, torch.bfloat16, ignored=0.6)
    spoiled = x.detach().masked_fill(target[:, None] < 0, math.nan).requires_grad_()
    function = partial(ours, reduction=reduction)
    found = outcome(function, spoiled, weight, target)
    assert_same(found, outcome(function, x, weight, target), rtol=0, atol=0)
    assert found[0].isfinite().all() and not found[1][target < 0].any()


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_no_row_need_have_a_label(device, chunking, reduction):
    assert_as_plain(problem(device, (3, 21), ignored=1), reduction=reduction)
    assert_as_plain(problem(device, (3, 0)), reduction=reduction)


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize(("rows", "classes", "features"), [((), 5, 3), ((1,), 1, 1), ((40,), 3, 0), ((2, 3, 7), 1, 9)])
def test_odd_sizes(device, chunking, rows, classes, features):
    for reduction in ("sum", "none"):
        assert_as_plain(problem(device, rows, classes, features, bias=True), reduction=reduction)


@pytest.mark.exhaustive_on_host
def test_it_takes_any_strides_and_integers(device):
    x, weight, target = problem(device, (3, 21), ignored=0)
    weight = weight.detach().T.contiguous().T.requires_grad_()

    def shifted(function, x, weight):
        return function(x[:, :-1], weight, target.to(torch.uint8)[:, 1:], ignore_index=3)

    assert_same(outcome(partial(shifted, ours), x, weight), outcome(partial(shifted, plain), x, weight))


def test_a_masked_class_has_no_gradient(device):
    x, weight, target, bias = problem(device, (3, 21), bias=True)
    bias.detach()[-1] = -math.inf
    assert_as_plain((x, weight, target.clamp(max=35), bias))


def test_it_runs_without_gradients_and_on_numpy(chunking):
    inputs = [x.detach() for x in problem("cpu", (3, 21))]
    for reduction in REDUCTIONS:
        found = ours(*(x.numpy() for x in inputs), reduction=reduction)
        assert type(found) is np.ndarray
        np.testing.assert_allclose(found, plain(*inputs, reduction=reduction))


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_new_length_compiles_nothing(everywhere, reduction, tmp_path):
    function = partial(ours, reduction=reduction)
    with options(cache_dir=tmp_path):
        # The sum of the losses has one kernel for whole vectors, and another for the rest.
        for length, policy in ((64, "allow"), (63, "allow"), (62, "error"), (61, "error"), (56, "error")):
            with options(on_compile=policy):
                outcome(function, *problem(everywhere, (2, length), 131, 32, torch.bfloat16))


def test_autocast_lowers_the_operands(hopper):
    x, weight, target = problem(hopper, (200,), 131, 32, torch.float32)
    with torch.autocast(hopper, torch.bfloat16):
        found = outcome(ours, x, weight, target)
    assert [each.dtype for each in found] == [torch.float32] * 3
    assert_same(found, outcome(lambda x, w: ours(x.bfloat16(), w.bfloat16(), target), x, weight), rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", *slow("none")])
def test_one_graph_serves_every_size(device, chunking, reduction):
    function = partial(ours, reduction=reduction)
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_compiles_alike(compiled, function, problem(device, (3, 21)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiles_alike(compiled, function, problem(device, (5, 30)))


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_targets(chunking):
    x, weight, target = problem("cuda", (200,), 131, 32, torch.bfloat16)

    def step():
        return (loss := ours(x, weight, target)).detach(), *torch.autograd.grad(loss, (x, weight))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for ignored in (0, 0.9):
        target.copy_(problem("cuda", (200,), 131, ignored=ignored)[2])
        graph.replay()
        assert_same(captured, step(), rtol=0, atol=0)


@pytest.mark.gpu
def test_on_a_gpu_a_bad_target_gives_nan():
    x, weight, target = problem("cuda", (4,), ignored=0)
    target[1:3] = target.new_tensor([-1, 2**32])
    losses, dx, _ = outcome(partial(ours, reduction="none"), x, weight, target)
    assert losses.isnan().tolist() == dx.isnan().all(1).tolist() == [False, True, True, False]


def test_bad_calls_are_refused():
    x, weight, target = problem("cpu", (4,))
    for error, message, changes in [
        (ValueError, "target has an index outside 0 to 36, at position 0", {"target": target * 0 + 37}),
        (ValueError, r"for x of shape \(4, 16\) it must be \(4,\)", {"target": target[:3]}),
        (TypeError, "target is float32; it must hold integers", {"target": target.float()}),
        (TypeError, "target is None; it must be an array", {"target": None}),
        (ValueError, r"they must be \(..., D\) and \(V, D\)", {"weight": weight.T}),
        (ValueError, "it needs a row for at least one class", {"weight": weight[:0]}),
        (TypeError, "x is float64 and weight is float32", {"weight": weight.float()}),
        (TypeError, "x is int64; it must be one of", {"x": x.long()}),
        (
            TypeError,
            "the arrays of a call must come from one library",
            {"x": x.detach().numpy(), "weight": weight.data},
        ),
        (ValueError, r"bias has shape \(16,\)", {"bias": x[0]}),
        (ValueError, "reduction is 'all'", {"reduction": "all"}),
        (ValueError, "softcap is 0", {"softcap": 0}),
        (ValueError, "label_smoothing is 2", {"label_smoothing": 2}),
    ]:
        with refused(error, message):
            ours(**{"x": x, "weight": weight, "target": target} | changes)


def test_memory_is_bounded():
    """Llama 3's head holds at most 2.2 GB of logits and of dW's float32 sum, whatever the rows."""
    for rows in (1, 8192, 8193, 81920, 10**7):
        sizes = chunks.Sizes(rows, 128256, 2048, tw.lang.bfloat16)
        total = 0 if sizes.fits_one_chunk(True) else 128256 * 2048 * 4
        assert sizes.chunk_rows(True) * (128256 + 2048) * 2 + total <= 2.2e9
