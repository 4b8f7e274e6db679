"""Calls under the takeover behave as PyTorch's do."""

import concurrent.futures
import contextlib
import gc
import itertools
import math
import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tilewright.torch
from tilewright.base.bounded import forget_choices
from tilewright.torch.takeover.families import overloads
from tilewright.torch.takeover.report import Tally
from tilewright.torch.takeover.warm import kernel_for
from tilewright.vendors import kunlunxin

from support.matmuls import options
from support.providers import in_interpreter, where_triton_runs

aten = torch.ops.aten


@pytest.fixture
def report(device):
    with tilewright.torch.use(device=device, force=True) as report:
        yield report


def test_the_three_forms_of_zero(device, report):
    x, out = torch.ones(3, 10, device=device), torch.ones(3, 10, device=device)
    assert aten.zero(x).count_nonzero() == 0
    assert aten.zero.out(x, out=out) is out
    assert (x.sum(), out.count_nonzero()) == (30, 0)
    columns = x[:, 1::3]
    assert columns.zero_() is columns
    assert x[2].tolist() == [1, 0, 1, 1, 0, 1, 1, 0, 1, 1]
    assert {"aten::zero", "aten::zero.out", "aten::zero_"} <= report.served.keys()


def test_tritons_interpreter():
    pytest.importorskip("triton")
    in_interpreter(__file__)


@where_triton_runs
def test_zero_reaches_a_forced_vendors_kernel(place, monkeypatch):
    launches, launch = [], kunlunxin.Fill.launch
    monkeypatch.setattr(kunlunxin.Fill, "launch", lambda self, *rest: launches.append(self) or launch(self, *rest))
    x = torch.ones(100, device=place)
    with options(vendor="kunlunxin"), tilewright.torch.use(device=place) as report:
        x.zero_()
    assert {kernel.metadata.name for kernel in launches} == {"kunlunxin_zero"}
    assert (report.served, x.count_nonzero()) == ({"aten::zero_": 1}, 0)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_declined_number_keeps_its_promotion(device):
    dtypes = torch.bool, torch.uint8, torch.int32, torch.float16, torch.float64, torch.complex64
    tensors = [torch.ones(shape, dtype=dtype, device=device) for dtype in dtypes for shape in ((0,), (), (2,))]
    cases = list(itertools.product(tensors, (True, 1, 1.0, -0.0, 0.0, 300, 1.5j)))
    expected = [repr(x * number) for x, number in cases]
    with options(use_tvm_ffi=False), tilewright.torch.use(include="mul", device=device) as report:
        results = [x * number for x, number in cases]
    assert list(map(repr, results)) == expected
    assert (report.served, sum(report.declined["aten::mul.Tensor"].values())) == ({}, len(cases))


def test_a_warm_call_still_refuses_a_number_out_of_range(device, report):
    x = torch.ones(4, dtype=torch.int8, device=device)
    for number in (5, 127, -128):
        assert x.fill_(number).tolist() == [number] * 4
    for refused in (lambda: x.fill_(128), lambda: x.add_(x, alpha=300), lambda: x.masked_fill_(x < 0, -129)):
        with pytest.raises(RuntimeError, match="overflow"):
            refused()
    assert x.tolist() == [-128] * 4


def test_numbers_that_equal_a_served_one_in_python(device, report):
    x, wide = torch.full((2,), 3.0, device=device), torch.ones(2, dtype=torch.int64, device=device)
    assert [(x**2).dtype, (x ** (2 + 0j)).dtype] == [torch.float32, torch.complex64]
    assert wide.fill_(2.0**62).tolist() == [2**62] * 2
    with pytest.raises(RuntimeError, match="overflow"):
        wide.fill_(2.0**64)


def test_a_number_is_handed_back_under_checkpointing(device, report):
    x = torch.ones(2, dtype=torch.complex64, device=device, requires_grad=True)
    checkpoint(lambda y: (y * 0.8125).abs().sum(), x, use_reentrant=False).backward()
    assert x.grad.tolist() == [0.8125] * 2


def test_tuning_leaves_a_matmul_in_place_right(device, report, tmp_path):
    c, a = torch.ones(72, 72, device=device), torch.ones(72, 32, device=device)
    with options(tuning_file=tmp_path / "tuning.json", autotune=True):
        assert [c.addmm_(a, a.T).unique().item() for _ in range(2)] == [33, 65]
    assert (tmp_path / "tuning.json").exists()


def test_numbers_do_not_recompile(device, report):
    x = torch.ones(4, device=device)
    for number, on_compile in ((1.5, "allow"), (-2.25, "error"), (7e5, "error")):
        with options(on_compile=on_compile):
            results = x * number, x.add(x, alpha=number), x**number, x.clamp(number)
        assert [y[0].item() for y in results] == [number, 1 + number, 1, max(1, number)]
    assert not report.declined


def test_sixteen_bits_are_rounded_once(device, report):
    x, a, b = (torch.tensor([n], dtype=torch.bfloat16, device=device) for n in (-289, 17, 17))
    assert torch.addcmul(x, a, b).item() == 1  # -289 is stored as -288, and 17 * 17 would round to 288
    assert (torch.tensor([2.0**-10], dtype=torch.float16, device=device) * 2.0**20).item() == 1024


@pytest.mark.parametrize("force", [False, True])
def test_numbers_that_pytorch_wraps_on_the_device(force, device):
    def calls(edges, number):
        out = torch.empty((), dtype=torch.int64, device=device)
        found = torch.searchsorted(edges, number), torch.searchsorted(edges, number, side="right", out=out)
        others = torch.bucketize(number, edges, out_int32=True), torch.isin(number, edges.repeat(4)), number**edges
        return [*found, *others, torch.isin(number, edges)]

    for dtype, number in itertools.product((torch.int8, torch.float16, torch.float64), (2, 2.0001, 300, -1.5)):
        edges = torch.tensor([0, 1, 2, 3], dtype=dtype, device=device)
        expected = calls(edges, number)
        with tilewright.torch.use(device=device, force=force):
            results = calls(edges, number)
        torch.testing.assert_close(results, expected, equal_nan=True)


def test_sixteen_bits_beside_a_wider_dtype(device):
    def calls():
        half, wide = torch.tensor([1e-3, 1e3], device=device).half(), torch.tensor([1e5, -1e5], device=device)
        return half * wide[0], half / wide[0], wide.mean(dtype=torch.float16)

    expected = calls()
    with tilewright.torch.use(device=device, force=True):
        results = calls()
    torch.testing.assert_close(results, expected, equal_nan=True)


@pytest.mark.parametrize("call", [torch.sub, torch.Tensor.sub_, lambda a, b: torch.sub(a, b, out=a)])
def test_pytorchs_error_has_none_of_ours_behind_it(call, device, report):
    forget_choices()
    with pytest.raises(RuntimeError, match="must match") as caught:
        call(torch.ones(2, device=device), torch.ones(3, device=device))
    assert caught.value.__context__ is None


def test_the_default_dtype_is_followed_when_warm(device, report):
    x = torch.arange(3, device=device)
    try:
        for dtype in (torch.float32, torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            assert (x * 1.5).dtype is x.sin().dtype is (x / x).dtype is dtype
    finally:
        torch.set_default_dtype(torch.float32)
    assert report.served["aten::sin"] == 2


def test_overlap_is_an_error_even_after_the_same_layout_was_served(device, report):
    x, y = torch.arange(8.0, device=device), torch.ones(8, device=device)
    y[1:].add_(x[:-1])
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:1].expand(8).mul_(y)
    assert x.add_(x).tolist() == list(range(0, 16, 2))


def test_an_output_of_another_shape_is_resized(device, report):
    x = torch.ones(2, 3, device=device)
    assert torch.add(x, x, out=x.new_empty(0)).tolist() == [[2] * 3] * 2


def test_two_outputs_with_different_strides_are_pytorchs_affair(device, report):
    x = torch.ones(3, 4, device=device)
    with contextlib.suppress(RuntimeError):  # its CUDA kernel refuses them
        torch.max(x, 1, out=(x.new_empty(6)[::2], x.new_empty(3, dtype=torch.int64)))
    assert report.declined["aten::max.dim_max"] == {"the outputs differ in strides": 1}


def test_a_declined_call_is_counted_each_time(device, report):
    x = torch.tensor([1j, 2], device=device)
    assert [(x + x).tolist() for _ in range(3)] == [[2j, 4]] * 3
    assert report.declined["aten::add.Tensor"] == {"torch.complex64 is not supported": 3}


def test_negated_views(device, report):
    x = torch.ones(4, device=device)
    for source, value in ((x, 1), (torch._neg_view(x), -1)):
        results = torch.empty_like(x).copy_(source), source.clone(), source.double(), source + 0
        assert [y.tolist() for y in results] == [[value] * 4] * 4
    torch._neg_view(y := torch.empty_like(x)).copy_(x)
    assert y.tolist() == [-1] * 4


def test_a_write_counts_once_as_a_version(device, report):
    x = torch.ones(4, device=device, requires_grad=True).exp()
    for version in (1, 2):
        assert x.mul_(2)._version == version
    assert (x + 1)._version == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


def test_gradients_with_zero_strides(device, report):
    x, w = (torch.ones(shape, device=device, requires_grad=True) for shape in ((24, 32), (32, 40)))
    (x @ w).sum().backward()
    assert (x.grad.unique().tolist(), w.grad.unique().tolist(), report.served["aten::mm"]) == ([40], [24], 3)


def test_forward_gradients_and_vmap(device, report):
    x = torch.tensor([[1.0, 2.0]], device=device)
    assert torch.func.jvp(lambda y: y * y + 3, (x,), (torch.ones_like(x),))[1].tolist() == [[2, 4]]
    assert torch.vmap(torch.func.grad(lambda y: (y * y).sum()))(x).tolist() == [[2, 4]]


def test_a_matmul_added_in_place_and_a_term_that_is_ignored(device, report):
    c, a = torch.ones(64, 64, device=device), torch.ones(64, 32, device=device)
    assert [c.addmm_(a, a.T).unique().item() for _ in range(2)] == [33, 65]
    assert c.fill_(math.nan).addmm(a, a.T, beta=0, alpha=2).unique().item() == 64
    assert not report.declined.keys() & {"aten::addmm", "aten::addmm_"}


def test_an_index_out_of_range_on_the_host_is_pytorchs_error_when_warm():
    table = torch.ones(4, 3)
    with tilewright.torch.use(device="cpu", force=True) as report:
        for call in (functional.embedding, lambda indices, x: functional.nll_loss(x, indices)):
            call(torch.tensor([0, 1, 2, 2]), table)
            for wrong in (4, -1):
                with pytest.raises(IndexError):
                    call(torch.tensor([0, 1, 2, wrong]), table)
    assert report.served["aten::embedding"] == report.served["aten::nll_loss_forward"] == 1


@pytest.mark.parametrize("wanted", [(True, True, True), (False, False, True), (True, False, False)])
@pytest.mark.parametrize("shape", [(8,), (20000, 8), (2, 70000)])
def test_layer_norms_gradients_with_any_mask(shape, wanted, device):
    torch.manual_seed(0)
    sizes = shape, shape[-1:], shape[-1:]
    x, weight, bias = (torch.randn(y, device=device, requires_grad=z) for y, z in zip(sizes, wanted, strict=True))
    leaves, grad = [y for y in (x, weight, bias) if y.requires_grad], torch.randn(shape, device=device)
    exact = functional.layer_norm(x.double(), shape[-1:], weight.double(), bias.double())
    with tilewright.torch.use(device=device, force=True) as report:
        runs = [torch.autograd.grad(functional.layer_norm(x, shape[-1:], weight, bias), leaves, grad) for _ in "12"]
    torch.testing.assert_close(runs, [torch.autograd.grad(exact, leaves, grad.double())] * 2, rtol=1e-4, atol=1e-3)
    assert report.served["aten::native_layer_norm_backward"] == 2


@pytest.mark.parametrize("eps", [None, 0.25])
def test_rms_norms_kernels_where_pytorch_has_none_to_replace(eps):
    forward, backward = (
        kernel_for(overloads()[f"aten::_fused_rms_norm{ending}"], True, Tally(), None) for ending in ("", "_backward")
    )
    torch.manual_seed(0)
    x, weight, grad = (torch.randn(shape, requires_grad=True) for shape in ((6, 4, 5), (4, 5), (6, 4, 5)))
    y, rstd = forward(x, [4, 5], weight, eps)
    expected = functional.rms_norm(x, [4, 5], weight, eps)
    torch.testing.assert_close(y, expected)
    gradients = backward(grad, x, [4, 5], rstd, weight, [True, True])
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, (x, weight), grad))


def test_subclasses_and_inference_mode(device, report):
    class Tagged(torch.Tensor):
        pass

    assert type(torch.ones(5, 1, 1, device=device).as_subclass(Tagged) * 2) is Tagged
    with torch.inference_mode():
        assert (torch.ones(5, device=device) * 2).is_inference()
    assert report.served["aten::mul.Tensor"] == 2


def test_threads_make_the_first_call_at_once(device, report):
    x = torch.ones(7, 3, 1, device=device)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: (x - n)[6, 2].item(), range(40))) == [1 - n for n in range(40)]
    assert report.served["aten::sub.Tensor"] == 40


def test_no_tensor_is_kept(device, report):
    gc.disable()
    try:
        x, waves = torch.ones(11, 13, device=device), torch.ones(11, dtype=torch.complex64, device=device)
        references = [weakref.ref(y) for y in (x, x + 1, x.T.mul_(2), x @ x.T, waves, waves + 1)]
        del x, waves
        assert [reference() for reference in references] == [None] * 6
    finally:
        gc.enable()


def test_torch_compile_does_not_trace_the_kernels(device, report):
    graphs = []

    def eager(x):
        return x * 3

    torch._dynamo.eval_frame.skip_code(eager.__code__)
    compiled = torch.compile(eager, backend=lambda graph, inputs: graphs.append(graph) or graph)
    frames = torch._dynamo.utils.counters["frames"]["total"]
    assert compiled(torch.ones(9, 1, device=device)).sum() == 27
    assert (graphs, torch._dynamo.utils.counters["frames"]["total"]) == ([], frames)
    assert report.served["aten::mul.Tensor"] == 1


@pytest.mark.gpu
def test_a_number_on_the_host_mixes_with_cuda_tensors():
    x, two = torch.ones(4, device="cuda"), torch.tensor(2.0)
    with tilewright.torch.use(force=True) as report:
        assert [y.tolist() for y in (x * two, two * x, x.clone().copy_(two), two.cuda() * x)] == [[2] * 4] * 4
    assert report.declined["aten::mul.Tensor"] == {"the tensors are on different devices": 2}


@pytest.mark.gpu
def test_a_graph_captures_shapes_not_seen_before():
    x, w = (torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in ((5, 8192), (8192, 72)))
    graph = torch.cuda.CUDAGraph()
    with tilewright.torch.use(force=True, check=True) as report, torch.cuda.graph(graph):
        y = (x @ w).T * 0.5
    x.fill_(2)
    graph.replay()
    assert (y.unique().item(), report.served["aten::mm"]) == (8192, 1)


@pytest.mark.gpu
def test_a_side_stream():
    x, stream = torch.ones(1 << 20, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with tilewright.torch.use(include="add") as report, torch.cuda.stream(stream):
        for value in (3, 4):
            torch.cuda._sleep(50_000_000)
            assert (x.fill_(value) + 1).unique().item() == value + 1
    assert report.served == {"aten::add.Tensor": 2}


@pytest.mark.gpu
def test_float32_matmuls_follow_the_tf32_setting(monkeypatch):
    x = torch.full((256, 256), 1 + 2**-14, device="cuda")
    with tilewright.torch.use(include="mm", force=True) as report:
        with options(allow_tf32=True):
            assert (x @ x).min() > 256
        assert (x @ x).min() > 256
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
        x @ x
    assert (report.served["aten::mm"], sum(report.declined["aten::mm"].values())) == (1, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.exhaustive)], ids=str)
def test_an_element_that_is_a_limit_rounded_falls_on_pytorchs_side_of_it(device, dtype):
    x = torch.tensor([0.3, -0.3, 0.7, -0.7], dtype=dtype, device=device)
    g = torch.ones_like(x)
    for limit in (0.3, 0.7):
        cases = {"threshold": (x, limit, 5), "hardtanh_backward": (g, x, -limit, limit), "hardshrink": (x, limit)}
        cases |= {"threshold_backward": (g, x, limit), "softshrink_backward": (g, x, limit), "le": (x, limit)}
        for name, arguments in (cases | {"softshrink": (x, limit)}).items():
            expected = getattr(aten, name)(*arguments)
            with tilewright.torch.use(include=name, device=device) as report:
                assert torch.equal(getattr(aten, name)(*arguments), expected), (name, limit)
            assert report.served
