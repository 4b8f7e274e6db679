"""Mixtures of experts, under `optimize_` and under the "tilewright" experts implementation."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

import tilewright.transformers as twt  # noqa: E402
from tilewright.transformers.blocks.experts import FusedExperts, Gate, has_experts, recognize_experts  # noqa: E402
from tilewright.transformers.blocks.router import is_router, recognize_router  # noqa: E402
from tilewright.transformers.proofs.probe import Unproved  # noqa: E402

from support.attention import error  # noqa: E402
from support.tiny_models import EXPERTS, Trio, fused_calls, layers_of, tiny_model  # noqa: E402

SMALL = EXPERTS | {"moe_intermediate_size": 32, "num_experts": 4}


@pytest.fixture
def served(monkeypatch):
    return fused_calls(monkeypatch)


def moe_model(name, **changes):
    """The routers and biases are random, and gpt-oss's gate often reaches its limit."""
    model = tiny_model(name, **changes)
    with torch.no_grad():
        for part in parts_of(model):
            for parameter in part.parameters():
                parameter.normal_(std=0.15)
            if hasattr(part, "limit"):
                part.limit = 1.0
    return model


def parts_of(model):
    return [x for x in model.modules() if has_experts(x) or is_router(x)]


def first_parts(name="qwen3_moe", **changes):
    """Returns a model's first router and its first experts."""
    return sorted(parts_of(layers_of(moe_model(name, **changes))[0]), key=has_experts)


def with_router_losses(trio):
    def results_of(model):
        found = model(**trio.batch(model), output_router_logits=True)
        return [found.loss, found.aux_loss, *found.router_logits]

    return results_of


def assert_same_gradients(trio):
    for (name, ours), theirs in zip(trio.ours.named_parameters(), trio.eager.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        assert ours.grad is None or (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm() + 1e-9, name


# Whole models run in float32, since in 16 bits a token's choice of experts may hang on a rounding.
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixtral", {}),
        ("qwen3_moe", {"experts_implementation": "grouped_mm"}),
        ("gpt_oss", {}),
        pytest.param("qwen3_moe", {"norm_topk_prob": True, "hidden_act": "gelu"}, marks=pytest.mark.exhaustive),
        pytest.param("gpt_oss", {"experts_implementation": "batched_mm"}, marks=pytest.mark.exhaustive),
        *[pytest.param(name, SMALL, marks=pytest.mark.exhaustive) for name in ("olmoe", "qwen2_moe")],
    ],
)
def test_training(name, changes, device, served):
    trio = Trio(moe_model(name, router_aux_loss_coef=0.5, **changes).train(), device, torch.float32)
    trio.compare(with_router_losses(trio))
    assert_same_gradients(trio)
    assert len(parts := parts_of(trio.ours)) == 4 and all(part in served for part in parts)
    assert trio.ours.get_experts_implementation() == trio.eager.get_experts_implementation()


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_first_proof_of_training_runs_inside_a_checkpoint(reentrant, device):
    trio = Trio(moe_model("mixtral"), device, torch.float32)
    for model in trio:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    trio.compare()


def test_transformers_own_generation_loop(device, served):
    trio = Trio(moe_model("qwen3_moe").train(), device, torch.float32)
    settings = {"max_new_tokens": 3, "do_sample": False, "max_time": 1e6}
    with torch.inference_mode():
        ours, theirs, _ = (x.eval().generate(trio.tokens[:1], **settings) for x in trio)
    assert torch.equal(ours, theirs) and all(served.count(part) == 3 for part in parts_of(trio.ours))


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("name", [pytest.param("mixtral", marks=pytest.mark.exhaustive), "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("dtype", "autocast"), [("bfloat16", False), ("float16", False), ("float32", True)])
def test_16_bits(name, dtype, autocast, device):
    router, experts = (x.to(device, getattr(torch, dtype)) for x in first_parts(name))
    x = torch.randn(200, 64, generator=torch.Generator().manual_seed(0)).to(device, router.weight.dtype)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        found, wanted = recognize_router(router)(router, x), router(x)
    assert [(each.dtype, each.shape) for each in found] == [(each.dtype, each.shape) for each in wanted]
    assert error(found[1], wanted[1].double()) < 0.01
    assert torch.equal(found[0].gather(1, found[2]), found[0].topk(2).values)

    def outcome(module, call, *floats):
        leaves = [each.detach().requires_grad_() for each in floats]
        with torch.autocast(device, torch.bfloat16, enabled=autocast and module is experts):
            y = call(module, leaves[0], wanted[2], leaves[1])
        return y, *torch.autograd.grad(y, [*leaves, *module.parameters()], x.to(y.dtype))

    ours, theirs = (
        outcome(experts, call, x, wanted[1]) for call in (recognize_experts(experts), type(experts).forward)
    )
    exact = outcome(copy.deepcopy(experts).double(), type(experts).forward, x.double(), wanted[1].double())
    for i, (a, b, c) in enumerate(zip(ours, theirs, exact, strict=True)):
        floor = 2**-9 * autocast  # gpt-oss adds its last bias in float32, where a linear layer's would be rounded.
        assert a.dtype is b.dtype and error(a, c) <= max(2 * error(b, c), floor), i


def test_the_experts_implementation(device, monkeypatch):
    trio, calls, call = Trio(moe_model("gpt_oss"), device, torch.float32), [], FusedExperts.__call__
    monkeypatch.setattr(FusedExperts, "__call__", lambda *args: calls.append(found := call(*args)) or found)
    twt.restore_(trio.ours)
    trio.ours.set_experts_implementation("tilewright")
    trio.compare()
    assert len(calls) == 2 and all(map(torch.is_tensor, calls))
    for part in (x for model in trio for x in parts_of(model) if has_experts(x)):
        part._apply_gate = lambda x: x[..., ::2].sin() * x[..., 1::2]
    trio.compare()
    assert len(calls) == 2


def test_later_changes_take_effect(device, monkeypatch):
    trio = Trio(moe_model("gpt_oss"), device, torch.float32)
    trio.compare()
    for model in trio:
        mlp = layers_of(model)[0].mlp
        mlp.router.top_k = 3
        mlp.router.register_forward_hook(lambda _, args, found: (found[0], found[1] * 2, found[2]))
        mlp.experts.down_proj_bias.requires_grad_(False)
    trio.compare()
    assert_same_gradients(trio)
    monkeypatch.setattr(type(mlp.experts), "_apply_gate", lambda _, x: x[..., ::2].sin() * x[..., 1::2])
    trio.compare()


def test_adapted_experts_keep_their_adapters(device):
    peft = pytest.importorskip("peft")
    trio = Trio(moe_model("qwen3_moe"), device, torch.float32)
    config = {"r": 2, "target_modules": [], "target_parameters": ["experts.gate_up_proj"], "init_lora_weights": False}
    for model in trio:
        torch.manual_seed(0)
        peft.get_peft_model(model, peft.LoraConfig(**config))
    trio.compare()
    assert_same_gradients(trio)


def usual(changed):
    return super(type(changed), changed).forward


def with_method(module, name, function):
    module.__class__ = type("Changed", (type(module),), {name: function})
    return module


@pytest.mark.parametrize("limit", [3, 5000.0])
def test_a_clamp_is_found(limit):
    def gate(self, x):
        return torch.nn.functional.silu(x[..., ::2]).clamp(max=self.limit) * x[..., 1::2].clamp(-self.limit, self.limit)

    experts = with_method(first_parts("gpt_oss")[1], "_apply_gate", gate)
    experts.limit = limit
    limits_result = limit < 10  # Far out, silu(x) is x, and the two places for the clamp are alike.
    assert recognize_experts(experts).gate == Gate("silu", 0.0, limit, limits_result)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: setattr(x, "act_fn", torch.nn.Tanh()), "known activation"),
        (lambda x: setattr(x, "act_fn", torch.nn.ReLU6()), "known activation"),
        (lambda x: setattr(x, "act_fn", torch.nn.PReLU()), "holds act_fn.weight"),
        (lambda x: x.act_fn.register_forward_hook(lambda *_: None), "act_fn has a hook"),
        (lambda x: torch.nn.utils.parametrizations.weight_norm(x, "down_proj"), "parametrized"),
        (lambda x: x.requires_grad_(False).to(torch.float8_e4m3fn), "quantized to torch.float8_e4m3fn"),
        (lambda x: vars(x.config).update(_experts_implementation_internal="deepgemm"), "'deepgemm'"),
        (
            lambda x: with_method(x, "forward", lambda self, a, b, c: usual(self)(a, b, c.detach())),
            "grad",
        ),
    ],
)
def test_other_experts_are_left_alone(change, reason):
    change(experts := first_parts()[1])
    with pytest.raises(Unproved, match=reason):
        recognize_experts(experts)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda logits, weights, chosen: (logits, weights * 2, chosen), "not a softmax"),
        (lambda logits, weights, chosen: (logits, weights.sigmoid(), chosen), "calls sigmoid"),
        (lambda logits, weights, chosen: (logits * 2, weights, chosen), "largest results"),
        (lambda logits, weights, chosen: (weights, chosen), "does not return"),
    ],
)
def test_other_routers_are_left_alone(change, reason):
    router = first_parts()[0]
    with_method(router, "forward", lambda self, x: change(*usual(self)(x)))
    with pytest.raises(Unproved, match=reason):
        recognize_router(router)
