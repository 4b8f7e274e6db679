"""What a tensor means beyond its memory is respected or refused, on cold and warm calls."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import tilewright as tw

from support.matmuls import (
    Kind,
    assert_equal,
    assert_untouched,
    assert_wrote,
    exact,
    ref_matmul,
    refused,
    run_python,
    unseen_identity,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated)")


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


DISGUISES = {
    "gradient": (lambda x: x.detach().requires_grad_(), RuntimeError, "needs a gradient"),
    "parameter": (torch.nn.Parameter, RuntimeError, "needs a gradient"),
    "negated": (torch._neg_view, ValueError, "is a lazily negated view"),
    "meta": (lambda x: x.to("meta"), ValueError, "is on meta"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x.detach().clone()), TypeError, "is a FakeTensor"),
    "sparse": (lambda x: x.to_sparse(), TypeError, "is not a dense tensor"),
    "compressed": (lambda x: x.to_sparse_csr(), TypeError, "is not a dense tensor"),
    "nested": (lambda x: torch.nested.nested_tensor(list(x)), TypeError, "is not a dense tensor"),
    "freed": (freed, ValueError, "has no memory"),
}


def arrays_of(kind):
    return {"x": kind.integers(8, 8), "weight": kind.integers(8, 8), "bias": kind.integers(8, 8), "out": kind.out(8, 8)}


def check_linear(arrays, **keywords):
    tw.linear(**arrays, **keywords)
    assert_equal(arrays["out"], ref_matmul(arrays["x"], arrays["weight"].T) + exact(arrays["bias"]))


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_tensor_that_is_more_than_memory_is_refused(device, disguise):
    kind, epilogue, (disguised, builtin, words) = Kind(device), unseen_identity(), DISGUISES[disguise]
    for _ in ("cold", "warm"):
        for name in ("x", "weight", "bias", "out"):
            arrays = arrays_of(kind)
            with refused(builtin, f"^{name} {words}"):
                tw.linear(**arrays | {name: disguised(arrays[name])}, epilogue=epilogue)
            assert_untouched(arrays["out"])
        check_linear(arrays_of(kind), epilogue=epilogue)


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_a_view_into_freed_storage_is_refused(warm):
    """Sharded training frees the storage under its parameters. In a process of its own, since a read would crash."""
    script = """
        import sys, torch, tilewright as tw
        a, b = torch.ones(256)[16:144].view(8, 16), torch.ones(16, 8)
        if sys.argv[1] == "True":
            tw.matmul(a, b)
        a.untyped_storage().resize_(0)
        try:
            tw.matmul(a, b)
        except ValueError as error:
            print(error)
    """
    assert run_python(script, warm) == "a has no memory"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_are_plain_memory_only_while_gradients_are_off(device, mode):
    kind = Kind(device)
    x, weight = kind.integers(8, 16), torch.nn.Parameter(kind.integers(8, 16))
    for _ in range(2):
        out = kind.out(8, 8)
        with mode():
            result = tw.linear(x, weight)
            assert not result.requires_grad
            assert_equal(result, ref_matmul(x, weight.T))
            assert_equal(tw.linear(x, weight, out=result.zero_()), ref_matmul(x, weight.T))
            assert_wrote(tw.linear(x, weight, out=out), ref_matmul(x, weight.T))
        assert tw.linear(x, weight).requires_grad
        with refused(RuntimeError, r"^weight needs a gradient.*torch\.no_grad"):
            tw.linear(x, weight, out=out)


def test_transforms_are_refused(device):
    a, b = Kind(device).integers(8, 16), Kind(device).integers(16, 8)
    assert_equal(tw.matmul(a, b), ref_matmul(a, b))
    with forward_ad.dual_level():
        assert_equal(tw.matmul(a, b), ref_matmul(a, b))
        with refused(RuntimeError, "^a needs a gradient"):
            tw.matmul(forward_ad.make_dual(a.clone(), a.clone()), b)
    with refused(RuntimeError, "^a needs a gradient"):
        torch.func.grad(lambda x: tw.matmul(x, b).sum())(a)
    with refused(TypeError, "^a is not a dense tensor"):
        torch.vmap(lambda x: tw.matmul(x, b))(torch.stack([a, a]))


def test_writing_to_a_saved_tensor_fails_its_backward_pass(device):
    kind, epilogue = Kind(device), unseen_identity()
    for _ in ("cold", "warm"):
        a, b, out, leaf = kind.ones(8, 16), kind.ones(16, 8), kind.ones(8, 8), kind.ones(8, 8).requires_grad_()
        loss = (leaf * out).sum()
        before = a._version, b._version, out._version + 1
        tw.matmul(a, b, out=out, epilogue=epilogue)
        assert (a._version, b._version, out._version) == before
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_writing_to_a_lazy_clone_leaves_the_original(device):
    kind, epilogue = Kind(device), unseen_identity()
    for _ in ("cold", "warm"):
        original = kind.ones(8, 8)
        clone = tw.matmul(kind.ones(8, 16), kind.ones(16, 8), out=torch._lazy_clone(original), epilogue=epilogue)
        assert_equal(clone, torch.full((8, 8), 16))
        assert_equal(original, torch.ones(8, 8))


def test_a_subclass_over_plain_memory(device):
    class Tagged(torch.Tensor):
        pass

    a, b = Kind(device).integers(8, 16), Kind(device).integers(16, 8)
    for first in (a.as_subclass(Tagged), a) * 2:
        result = tw.matmul(first, b)
        assert type(result) is type(first)
        assert_equal(result.as_subclass(torch.Tensor), ref_matmul(a, b))


def test_the_result_ignores_the_default_device(device):
    a, b = Kind(device).integers(8, 16), Kind(device).integers(16, 8)
    with torch.device("meta"):
        results = [tw.matmul(a, b) for _ in range(2)]
    for result in results:
        assert_equal(result, ref_matmul(a, b))


@tw.kernel
def increment(x):
    x[0, 0] += 1


def test_torch_compile_breaks_its_graph_and_traces_no_further():
    from torch._dynamo.utils import counters

    def model(a, b):
        y = tw.matmul(a + 1, b, epilogue=lambda acc: acc * 7)
        increment.launch(y, grid=1, block=1)
        return y * 2

    compiled, before = torch.compile(model, backend="eager"), counters["frames"]["total"]
    for rows in (8, 8, 9):
        a, b = Kind("cpu").integers(rows, 16), Kind("cpu").integers(16, 8)
        assert torch.equal(compiled(a, b), model(a, b))
    assert counters["frames"]["total"] - before < 30


@pytest.mark.gpu
def test_pinned_tensors_run_on_the_host():
    for _ in range(2):
        a, b = Kind("cpu").integers(8, 16).pin_memory(), Kind("cpu").integers(16, 8)
        assert_equal(tw.matmul(a, b), ref_matmul(a, b))


@pytest.mark.gpu
def test_arrays_on_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:0", "cuda:1") * 2:
        kind = Kind(device, torch.bfloat16)
        a, b = kind.integers(256, 256), kind.integers(256, 256)
        assert_equal(tw.matmul(a, b), ref_matmul(a, b))
        assert torch.cuda.current_device() == 0
    with refused(ValueError, "^b is on cuda:0 and a on cuda:1"):
        tw.matmul(a, b.to("cuda:0"))
