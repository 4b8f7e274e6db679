"""`scaled_dot_product_attention` under the takeover."""

import contextlib
import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
import tilewright.torch
from tilewright.ops.attention.attention import Attention
from tilewright.torch.takeover import policy

from support.attention import error, inputs

NAME, DIM = "aten::scaled_dot_product_attention", 16


def taken(device, **settings):
    return tilewright.torch.use(include=NAME, device=device, **{"force": True} | settings)


def arrays(device, kv_heads=4, queries=9, keys=12, dim=DIM, dtype=None):
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    return [x.requires_grad_() for x in inputs(2, 4, kv_heads, queries, keys, dim, dtype=dtype, device=device)]


def both_passes(function, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, torch.arange(out.numel()).sin().view(out.shape).to(out))


def assert_near(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert x.shape == y.shape
        assert error(x, y.double()) < (2e-2 if x.itemsize == 2 else 1e-5)


def assert_served(device, function, *tensors, calls=1):
    expected = both_passes(function, *(x.double() for x in tensors))
    with taken(device) as report:
        found = both_passes(function, *tensors)
    assert (report.served, report.declined) == ({NAME: calls}, {})
    assert_near(found, expected)
    return found[0]


def reason_of(report):
    assert not report.served
    (reason,) = report.declined[NAME]
    return reason


def test_causal_is_top_left(device):
    q, k, v = (torch.zeros_like(x) for x in arrays(device, queries=3, keys=7))
    with taken(device) as report:
        out = sdpa(q, k, v + torch.arange(7).to(v)[:, None], is_causal=True)
    assert out[0, 0, :, 0].tolist() == pytest.approx([0, 0.5, 1])
    assert report.served == {NAME: 1}


def test_both_passes_are_ours_and_shared_heads_are_not_copied(device):
    q, k, v = arrays(device, kv_heads=2)
    out = assert_served(device, functools.partial(sdpa, is_causal=True, scale=0.3, enable_gqa=True), q, k, v)
    assert type(out.grad_fn).__name__ == "TilewrightAttentionBackward"
    assert out.transpose(1, 2).is_contiguous()
    with taken(device):
        out = sdpa(q, k, v, enable_gqa=True)
    assert k.data_ptr() in {x.data_ptr() for x in out.grad_fn.saved_tensors[:5]}


@pytest.mark.parametrize("is_additive", [False, pytest.param(True, marks=pytest.mark.exhaustive_on_host)])
def test_a_mask_arrives_as_it_is(device, is_additive):
    q, k, v = arrays(device)
    mask = torch.arange(9 * 12, device=device).view(9, 12) % 5 > 1
    mask[3] = False

    def masked(q, k, v):
        return sdpa(q, k, v, torch.where(mask, 0.5, -torch.inf).to(q) if is_additive else mask)

    assert not assert_served(device, masked, q, k, v)[:, :, 3].any()
    with taken(device):
        out = masked(q, k, v)
    assert out.grad_fn.saved_tensors[5].dtype == (q.dtype if is_additive else torch.bool)


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: (q[0], k[0], v[0]),
        lambda q, k, v: (q[0, 0], k[0, 0], v[0, 0]),
        lambda q, k, v: (q, k[:1], v[0]),
        lambda q, k, v: (q[:, :1], k, v),
        lambda q, k, v: (q[None], k[None], v[None]),
    ],
    ids=["3-d", "2-d", "one batch of keys", "one head of queries", "5-d"],
)
def test_other_ranks_and_broadcasts_are_served_through_views(device, change):
    assert assert_served(device, lambda *x: sdpa(*change(*x)), *arrays(device)).is_contiguous()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(device, mode):
    q, k, v = arrays(device)
    with taken(device, check=True) as report, mode():
        out = sdpa(q + 0, k + 0, v + 0)
    assert report.served == {NAME: 1}
    assert_near([out], [sdpa(q, k, v)])


@pytest.mark.exhaustive_on_host
def test_the_check_allows_rounded_weights_and_finds_a_wrong_rule(device, monkeypatch):
    q, k, v = arrays(device, queries=1024, keys=1024, dtype=torch.bfloat16)
    with taken(device, check=True) as report:
        sdpa(q, k, v, is_causal=True)
    assert report.served == {NAME: 1}
    right = Attention.forward
    monkeypatch.setattr(Attention, "forward", lambda self, x, how, *y: right(self, x, how._replace(causal=False), *y))
    with taken(device, check=True), pytest.raises(tilewright.torch.MismatchError, match="elements of the result"):
        sdpa(q, k, v, is_causal=True)


@pytest.mark.exhaustive_on_host
def test_autocast_lowers_the_inputs(device):
    q, k, v = arrays(device, dtype=torch.float32)
    with taken(device) as report, torch.autocast(device, torch.bfloat16):
        out, *gradients = both_passes(sdpa, q, k, v)
    assert (report.served, out.dtype, gradients[0].dtype) == ({NAME: 1}, torch.bfloat16, torch.float32)
    assert_near([out, *(x.bfloat16() for x in gradients)], both_passes(sdpa, q, k, v))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_it_twice(device, reentrant):
    ours, theirs = arrays(device), arrays(device)
    with taken(device) as report:
        checkpoint(sdpa, *ours, use_reentrant=reentrant).square().sum().backward()
    sdpa(*theirs).square().sum().backward()
    assert (report.served, report.declined) == ({NAME: 2}, {})
    assert_near([x.grad for x in ours], [x.grad for x in theirs])


def test_a_second_derivative_is_as_pytorchs(device):
    x = arrays(device)[0]
    expected = torch.autograd.grad(sdpa(x, x, x).square().sum(), x, create_graph=True)
    with taken(device) as report:
        loss = sdpa(x, x, x).square().sum()
    found = torch.autograd.grad(loss, x, create_graph=True, retain_graph=True)
    assert_near(found, expected)
    assert report.declined == {NAME: {"in the backward pass, create_graph is on": 1}}
    with pytest.raises(RuntimeError, match=r"derivative for .* is not implemented"):
        found[0].sum().backward()

    def second(loss):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.autograd.grad(torch.autograd.grad(loss(), x, create_graph=True)[0].square().sum(), x)

    assert_near(second(lambda: loss), second(lambda: sdpa(x, x, x).square().sum()))


@pytest.mark.parametrize("method", ["forward", "vjp"])
def test_a_pass_that_fails_is_left_to_pytorch(device, monkeypatch, method):
    def fail(*_):
        raise tw.SetupError("no compiler")

    tensors = arrays(device)
    monkeypatch.setattr(Attention, method, fail)
    with taken(device) as report:
        found = both_passes(sdpa, *tensors)
    assert_near(found, both_passes(sdpa, *tensors))
    assert all("SetupError: no compiler" in reason for reason in report.declined[NAME])


def test_compiled_graphs_are_pytorchs_during_a_takeover_and_after_it(device):
    tensors = arrays(device)
    expected = both_passes(sdpa, *tensors)
    for context in (taken(device), contextlib.nullcontext()):
        torch.compiler.reset()
        with context as report:
            compiled = torch.compile(lambda *x: sdpa(*x), backend="aot_eager", fullgraph=True)
            assert_near(both_passes(compiled, *tensors), expected)
        assert report is None or "torch.compile" in reason_of(report)


def in_forward_mode(q, k, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(sdpa(forward_ad.make_dual(q[0], q[1]), k[0, :1], v[0, :1])).tangent


def within(context):
    def call(*tensors):
        with context():
            return sdpa(*tensors)

    return call


class Subclass(torch.Tensor):
    pass


DECLINED = {
    "dropout": lambda *x: sdpa(*x, dropout_p=0.5),
    "mask needs a gradient": lambda q, k, v: sdpa(q, k, v, q[0, 0] @ k[0, 0].T),
    "sdpa_kernel": within(lambda: sdpa_kernel(SDPBackend.MATH)),
    "dispatch mode": within(lambda: FlopCounterMode(display=False)),
    "torch.func": lambda q, k, v: torch.func.grad(lambda x: sdpa(x, k, v).sum())(q),
    "forward mode": in_forward_mode,
    "subclass": lambda q, k, v: sdpa(q.as_subclass(Subclass), k, v),
    "over 256": lambda *x: sdpa(*(y.repeat(1, 1, 1, 17) for y in x)),
    "empty": lambda q, k, v: sdpa(q[:, :, :0], k, v),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_cannot_be_served_is_pytorchs(device, reason):
    tensors = arrays(device)
    torch.manual_seed(0)
    expected = DECLINED[reason](*tensors)
    torch.manual_seed(0)
    with taken(device) as report:
        torch.testing.assert_close(DECLINED[reason](*tensors), expected)
    assert reason in reason_of(report)


BAD = {
    "heads": lambda q, k, v: sdpa(q, k[:, :2], v[:, :2]),
    "head ratio": lambda q, k, v: sdpa(q, k[:, :3], v[:, :3], enable_gqa=True),
    "head size": lambda q, k, v: sdpa(q.float(), k.float()[..., :8], v.float()),  # cuDNN crashes on a second try.
    "batch": lambda q, k, v: sdpa(q.repeat(2, 1, 1, 1), k, v),
    "dtypes": lambda q, k, v: sdpa(q, k.double(), v),
    "integers": lambda *x: sdpa(*(y.int() for y in x)),
    "rank": lambda q, k, v: sdpa(q[0, 0, 0], k, v),
    "mask's shape": lambda q, k, v: sdpa(q, k, v, q.new_ones(5, 5, dtype=torch.bool)),
    "mask's batch": lambda q, k, v: sdpa(q[:1], k[:1], v, q.new_ones(2, 1, 9, 12, dtype=torch.bool)),
    "mask's heads": lambda q, k, v: sdpa(q[:, :1], k[:, :1], v, q.new_ones(2, 4, 9, 12, dtype=torch.bool)),
    "mask's dtype": lambda q, k, v: sdpa(q, k, v, q.new_ones(9, 12, dtype=torch.int32)),
    "sparse": lambda q, k, v: sdpa(q.detach().to_sparse(), k, v),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_gives_pytorchs_error(device, case):
    tensors = arrays(device)
    with pytest.raises(RuntimeError) as expected:
        BAD[case](*tensors)
    with taken(device) as report, pytest.raises(expected.type) as found:
        BAD[case](*tensors)
    assert str(found.value).splitlines()[0] == str(expected.value).splitlines()[0]
    assert reason_of(report)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_and_other_devices_are_not_disturbed(device):
    x = arrays(device)[0].detach()
    nested, meta = torch.nested.nested_tensor([x[0, :, :5], x[1]]), x.to("meta")
    with taken(device) as report:
        assert sdpa(meta, meta, meta).shape == x.shape
        out = sdpa(nested, nested, nested)
    assert not report.served
    assert_near([out[1]], [sdpa(x[1], x[1], x[1])])


def test_the_host_is_served_only_by_force():
    with tilewright.torch.use(device="cpu") as report:
        sdpa(*arrays("cpu"))
    assert report.declined[NAME] == {"PyTorch is faster on the CPU": 1}


@pytest.mark.hopper
def test_by_default_only_the_hopper_kernels_serve():
    q, k, v = arrays("cuda")
    with tilewright.torch.use() as report:
        sdpa(q, k, v)
    assert report.served[NAME] == 1
    assert policy.why_attention_is_slower(q[..., 8:], k[..., 8:], v) is None
    assert "float16" in policy.why_attention_is_slower(q.float(), k.float(), v.float())
    for cut in (slice(12), slice(4, 12), slice(0, 16, 2)):
        assert "16 bytes" in policy.why_attention_is_slower(q, k, v[..., cut])
