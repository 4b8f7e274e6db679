"""An optimized model stays the user's: it can be changed, copied, saved and restored."""

import contextlib
import copy
import gc
import inspect
import pickle
import threading
import weakref

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

transformers = pytest.importorskip("transformers")

from transformers.models.llama import modeling_llama  # noqa: E402

import tilewright as tw  # noqa: E402
import tilewright.torch  # noqa: E402
import tilewright.transformers as twt  # noqa: E402
from tilewright.transformers.blocks import layer as layers  # noqa: E402

from support.tiny_models import Trio, fused_calls, layers_of, tiny_model  # noqa: E402

PARTS = [
    *("input_layernorm", "self_attn", "self_attn.k_proj", "self_attn.o_proj"),
    *("mlp", "mlp.act_fn", "mlp.down_proj"),
]


@pytest.fixture
def trio():
    return Trio(tiny_model("llama"), "cpu")


@pytest.fixture
def served(monkeypatch):
    return fused_calls(monkeypatch)


def doubled(module, args, result):
    return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result


@pytest.mark.parametrize("path", PARTS)
def test_a_hook_that_comes_later_takes_effect_until_it_is_removed(path, trio, served):
    handles = [layers_of(model)[0].get_submodule(path).register_forward_hook(doubled) for model in trio]
    trio.compare()
    for handle in handles:
        handle.remove()
    served.clear()
    trio.compare()
    assert layers_of(trio.ours)[0] in served


class Scaled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.factor = inner, torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.inner(x) * self.factor


def _prune_heads(layer):
    attention = layer.self_attn
    for linear in (attention.q_proj, attention.k_proj, attention.v_proj):
        linear.weight.data, linear.weight.grad = linear.weight.data[: len(linear.weight) // 2], None
    attention.o_proj.weight = torch.nn.Parameter(attention.o_proj.weight.data[:, :32].clone())


def _double_gradient(module, of_inputs, of_results):
    return (2 * of_inputs[0],)


CHANGES = {
    "a number": lambda layer: setattr(layer.self_attn, "scaling", 1.0),
    "a norm's epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
    "the activation": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.GELU()),
    "an unknown activation": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Hardtanh(-1e3, 0.1)),
    "a new weight": lambda layer: setattr(layer.mlp.up_proj, "weight", torch.nn.Parameter(torch.ones(32, 64) / 9)),
    "a new bias": lambda layer: setattr(layer.self_attn.v_proj, "bias", torch.nn.Parameter(torch.ones(32))),
    "tied weights": lambda layer: setattr(layer.mlp.up_proj, "weight", layer.mlp.gate_proj.weight),
    "fewer heads": _prune_heads,
    "a frozen weight": lambda layer: layer.self_attn.k_proj.requires_grad_(False),
    "a wrapper": lambda layer: setattr(layer.self_attn, "q_proj", Scaled(layer.self_attn.q_proj)),
    "a forward of its own": lambda layer: setattr(layer.post_attention_layernorm, "forward", torch.tanh),
    "a parametrization": lambda layer: torch.nn.utils.parametrizations.weight_norm(layer.self_attn.o_proj),
    "a backward hook": lambda layer: layer.mlp.down_proj.register_full_backward_hook(_double_gradient),
    "a pre-hook": lambda layer: layer.self_attn.v_proj.register_forward_pre_hook(lambda module, args: args[0] + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_takes_effect(change, trio):
    trio.compare()
    for model in trio:
        CHANGES[change](layers_of(model)[1])
    trio.compare()


def test_a_later_change_of_the_config_takes_effect():
    trio = Trio(tiny_model("olmo"), "cpu")
    trio.compare()
    for model in trio:
        model.config.clip_qkv = 0.1
    trio.compare()
    for model in trio:
        model.set_attn_implementation("eager")
    trio.compare()


def _halving(function):
    def halved(*args, **keywords):
        found = function(*args, **keywords)
        return (found[0] / 2, *found[1:]) if isinstance(found, tuple) else found / 2

    return halved


@pytest.mark.parametrize(
    ("implementation", "owner", "name"),
    [
        ("sdpa", vars(modeling_llama), "apply_rotary_pos_emb"),
        ("sdpa", vars(modeling_llama), "rotate_half"),
        ("eager", vars(modeling_llama), "eager_attention_forward"),
        ("eager", vars(modeling_llama), "repeat_kv"),
        ("sdpa", modeling_llama.ALL_ATTENTION_FUNCTIONS, "sdpa"),
        ("sdpa", vars(torch.nn.functional), "scaled_dot_product_attention"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_function_that_is_patched_later_takes_effect(implementation, owner, name, monkeypatch):
    trio = Trio(tiny_model("llama", implementation), "cpu")
    trio.compare()
    monkeypatch.setitem(owner, name, _halving(owner[name]))
    trio.compare()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("path", ["", "self_attn"])
def test_a_hook_may_edit_the_mask_for_the_later_layers(path, mode):
    trio = Trio(tiny_model("llama", "eager", num_hidden_layers=3), "cpu")

    def knock_out(module, args, keywords):
        keywords["attention_mask"][:, :, 5:, 2] = -1e9

    for model in trio:
        layers_of(model)[1].get_submodule(path).register_forward_pre_hook(knock_out, with_kwargs=True)
    trio.compare(lambda model: [mode()(model)(trio.tokens).logits])


def test_a_loss_that_is_kept_holds_no_mask(trio):
    mask = torch.ones(3, 1, 12, 12, dtype=torch.bool).tril()
    (loss := trio.ours(trio.tokens, attention_mask=mask, labels=trio.tokens).loss).backward()
    mask = weakref.ref(mask)
    assert mask() is None and loss.grad_fn is not None


def test_states_that_alternate_are_proved_once_and_ever_new_ones_seldom(trio, monkeypatch):
    proofs, prove, layer = [], layers.recognize_structure, layers_of(trio.ours)[0]
    monkeypatch.setattr(layers, "recognize_structure", lambda *args: proofs.append(args[0]) or prove(*args))
    for step in range(9):
        with layer.mlp.register_forward_hook(lambda *_: None) if step % 3 else contextlib.nullcontext():
            trio.ours.train(step % 3 == 1)(trio.tokens)
    assert proofs.count(layer) == 2
    for step in range(40):
        layer.mlp.step = step
        trio.ours(trio.tokens)
    assert proofs.count(layer) < 20


def test_a_checkpoint_repeats_the_choice_of_the_forward_pass(trio):
    def with_a_passing_hook(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        with layers_of(model)[0].self_attn.q_proj.register_forward_hook(lambda *_: None):
            return [model(trio.tokens, use_cache=False).logits]

    trio.compare(with_a_passing_hook)


def test_a_proof_draws_no_random_numbers(trio):
    layers_of(trio.ours)[0].mlp.act_fn = torch.nn.RReLU()
    before = torch.get_rng_state()
    assert "rrelu" in twt.optimize_(trio.ours.train()).skipped["model.layers.0.mlp"]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_layer_that_clamps_float16_runs_its_own_code_in_float16(trio, served, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward

    def clamping(self, x):
        return forward(self, x).clamp(max=0.01) if x.dtype == torch.float16 else forward(self, x)

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", clamping)
    trio.compare()
    assert layers_of(trio.ours)[0] in served
    twt.optimize_(trio.ours.half(), include="model.layers")
    assert torch.equal(trio.ours(trio.tokens).logits, trio.eager.half()(trio.tokens).logits)


def test_a_resized_head_is_fused_too(trio, served):
    trio.ours.resize_token_embeddings(56, mean_resizing=False)
    trio.ours(trio.tokens, labels=trio.tokens)
    assert trio.ours.lm_head in served


def test_a_layer_that_is_compiled_gets_a_plain_mask(trio):
    for layer in layers_of(trio.ours):
        layer.compile(backend="eager", fullgraph=True)
    trio.compare(attention_mask=torch.arange(12).expand(3, -1) < 9, use_cache=False)


def test_a_global_hook_sees_every_module(trio):
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, result: 2 * result if isinstance(module, torch.nn.Linear) else None
    ):
        trio.compare()


def clipped(self, x):
    return self.down_proj((self.act_fn(self.gate_proj(x)) * self.up_proj(x)).clamp(max=1e4))


def swapped(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x) * self.up_proj(x)))


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def mixing(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x[:, :1].expand(x.shape)))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (clipped, "it calls clamp"),
        (swapped, "its MLP is not"),
        (counting, "changes its own"),
        (mixing, "its MLP is not"),
    ],
)
def test_a_block_that_computes_something_else_is_left_alone_by_name(forward, reason, trio, monkeypatch):
    trio.compare()
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    trio.compare()
    report = twt.optimize_(trio.ours)
    assert reason in report.skipped["model.layers.0.mlp"]
    assert report.replaced["model.layers.0"] == "layer of attention and a call of mlp"


def test_only_this_instance_changes(trio, served):
    sibling = type(trio.eager)(trio.ours.config).eval()
    before = sibling(trio.tokens).logits
    assert not served
    twin, expected = copy.deepcopy(trio.ours), trio.ours(trio.tokens).logits
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.mul_(2)
    assert not torch.allclose(twin(trio.tokens).logits, expected)
    assert layers_of(twin)[0] in served
    assert torch.equal(trio.ours(trio.tokens).logits, expected)
    assert torch.equal(sibling(trio.tokens).logits, before)


def test_it_looks_as_it_did_and_can_be_restored(served):
    model = tiny_model("llama")

    def looks():
        signature = inspect.signature(model.forward)
        return (
            repr(model),
            list(model.state_dict()),
            list(map(id, model.parameters())),
            model.config.to_dict(),
            signature,
        )

    def insides():
        return [(type(module), sorted(vars(module))) for module in model.modules()]

    before, original = looks(), insides()
    twt.optimize_(model)
    twt.optimize_(model)
    assert looks() == before
    twt.restore_(model)
    assert insides() == original
    model(torch.tensor([[3, 4]]))
    assert not served


def test_a_pickle_is_optimized_too(trio, served):
    loaded = pickle.loads(pickle.dumps(trio.ours))
    assert torch.equal(loaded(trio.tokens).logits, trio.ours(trio.tokens).logits)
    assert layers_of(loaded)[0] in served


def test_it_keeps_nothing_alive():
    model, tokens = tiny_model("llama"), torch.tensor([[3, 4, 5]])
    gc.collect()
    gc.disable()
    try:
        twt.optimize_(model)
        model(tokens, attention_mask=tokens < 5, labels=tokens).loss.backward()
        replaced = weakref.ref(layers_of(model)[0].mlp.up_proj.weight)
        layers_of(model)[0].mlp.up_proj = torch.nn.Linear(64, 32)
        assert replaced() is None
        weights = [weakref.ref(x) for x in model.parameters()]
        del model
        assert all(x() is None for x in weights)
    finally:
        gc.enable()


def test_threads_share_a_model(trio):
    masks = [torch.arange(12) < torch.tensor([[12], [n], [7]]) for n in (2, 5, 9, 12)]
    found = {}

    def loss(model, seen):
        return model(trio.tokens, attention_mask=seen, labels=trio.tokens.masked_fill(~seen, -100)).loss.item()

    def work(i):
        found[i] = [loss(trio.ours, masks[i]) for _ in range(3)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(len(masks))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {i: [pytest.approx(loss(trio.eager, seen), rel=1e-5)] * 3 for i, seen in enumerate(masks)}


def test_tracers_and_counters_see_the_original_model(trio, served):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(trio.tokens)
        return counter.get_total_flops()

    assert flops(trio.ours) == flops(trio.eager) > 0
    compiled = torch.compile(trio.ours, backend="eager", fullgraph=True)
    assert torch.equal(compiled(trio.tokens, use_cache=False).logits, trio.eager(trio.tokens, use_cache=False).logits)
    assert not served


def test_a_graph_may_be_used_twice_but_not_after_a_weight_has_changed(trio):
    loss, weight = trio.ours(trio.tokens).logits.square().mean(), layers_of(trio.ours)[0].mlp.up_proj.weight
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    with torch.no_grad():
        weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_include_and_exclude(served):
    trio = Trio(tiny_model("llama"), "cpu", include="model.layers", exclude=["*.0.mlp", "*.1.self_attn.q_proj"])
    assert trio.report.replaced == {
        "model.layers.0": "layer of attention and a call of mlp",
        "model.layers.1.mlp": "gated MLP",
        "model.layers.1.input_layernorm": "RMSNorm",
        "model.layers.1.post_attention_layernorm": "RMSNorm",
    }
    assert trio.report.skipped["model.layers.1"] == "self_attn.q_proj is excluded"
    assert trio.report.skipped["model.norm"] == "it is not included"
    assert "  model.layers.0.mlp: it is excluded" in str(trio.report).splitlines()
    trio.compare(attention_mask=torch.arange(12).expand(3, -1) < 9)
    assert set(served) == set(map(trio.ours.get_submodule, trio.report.replaced))


def test_bad_arguments_change_nothing(trio, served):
    with pytest.raises(TypeError, match="model is of type str"):
        twt.optimize_("gpt2")
    with pytest.raises(TypeError, match="float8 is 'yes'"):
        twt.optimize_(trio.ours, float8="yes")
    with pytest.raises(ValueError, match="'decoder', which matches no module"):
        twt.optimize_(trio.ours, exclude="decoder")
    trio.ours(trio.tokens)
    assert layers_of(trio.ours)[0] in served


def test_a_model_without_weights_yet(served):
    with torch.device("meta"):
        model = tiny_model("llama")
    assert "model.layers.1" in twt.optimize_(model).replaced


def test_quantizing_afterwards_takes_the_same_layers(trio):
    fmt = tw.QuantFormat("int8", block=(1, -1))
    assert len({tuple(tilewright.torch.quantize_(model, fmt)) for model in trio}) == 1
    trio.compare(lambda model: [torch.no_grad()(model)(trio.tokens).logits])
