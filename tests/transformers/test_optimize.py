"""`optimize_` changes no result beyond rounding, whatever the model and the batch."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

import tilewright.transformers as twt  # noqa: E402
from tilewright.runtime import builds  # noqa: E402
from tilewright.torch.blocks import chain  # noqa: E402
from tilewright.transformers.blocks import segments  # noqa: E402
from tilewright.transformers.deferred import padding  # noqa: E402

from support.tiny_models import (  # noqa: E402
    DECODER,
    LENGTH,
    MODELS,
    Trio,
    cache_keyword,
    fused_calls,
    layers_of,
    tiny_model,
)

SLOW = pytest.mark.exhaustive_on_host
AT = torch.arange(LENGTH)
MASKS = {
    "right": torch.tensor([[12], [3], [7]]) > AT,
    "left": torch.tensor([[0], [9], [4]]) <= AT,
    "holes": (torch.tensor([[1], [2], [3]]) != AT % 5) & (torch.tensor([[12], [6], [9]]) > AT),
    "an empty row": torch.tensor([[12], [0], [7]]) > AT,
}


@pytest.fixture
def served(monkeypatch):
    return fused_calls(monkeypatch)


@pytest.fixture
def dropped(monkeypatch):
    """The number of tokens that each layer keeps when it drops padding."""
    counts, mask = [], padding.Packing.mask

    def spy(packing, whole):
        counts.append(int((packing.rows[0] >= 0).sum()))
        return mask(packing, whole)

    monkeypatch.setattr(padding.Packing, "mask", spy)
    return counts


@pytest.mark.parametrize("name", MODELS)
def test_each_model_has_its_layers_fused(name, device, served):
    trio = Trio(tiny_model(name), device)
    trio.compare()
    assert all(layer in served for layer in layers_of(trio.ours))
    assert not [x for x in trio.report.skipped if "attention" in x]
    trio.compare(lambda model: [torch.no_grad()(model)(**trio.batch(model) | {"labels": None}).logits])


@pytest.mark.parametrize("labelled", [False, True], ids=["", "labels on padding"])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        ("mistral", "sdpa"),
        ("mistral", "eager"),
        ("bert", "sdpa"),
        *[pytest.param(*x, marks=SLOW) for x in [("llama", "tilewright"), ("gpt2", "sdpa"), ("gpt_oss", "eager")]],
    ],
)
def test_padded_batches(name, implementation, mask, labelled, device, served):
    trio, seen = Trio(tiny_model(name, implementation), device), MASKS[mask].to(device)
    labels = trio.tokens if labelled else trio.tokens.masked_fill(~seen, -100)
    trio.compare(attention_mask=seen.long(), labels=labels)
    assert all(layer in served for layer in layers_of(trio.ours))


def test_padding_is_dropped_only_where_no_loss_reads_it(device, dropped):
    trio, seen = Trio(tiny_model("gemma3_text"), device), MASKS["right"].to(device)
    labels = trio.tokens.masked_fill(~seen, -100)

    def loss_logits_and_cache(model):
        output = model(trio.tokens, attention_mask=seen, labels=labels, use_cache=True)
        keys = output[cache_keyword(model)].layers[1].keys
        return [output.loss, output.logits[seen], keys.transpose(1, 2)[seen]]

    trio.compare(loss_logits_and_cache)
    assert dropped == [22, 22]
    labels[1, 5] = 7
    trio.compare(attention_mask=seen, labels=labels)
    assert dropped[2:] == [25, 25]
    trio.compare(lambda model: [model(trio.tokens, attention_mask=seen).logits])
    trio.compare(
        lambda model: model(trio.tokens, attention_mask=seen, labels=labels, output_hidden_states=True).hidden_states[
            1:
        ]
    )
    assert len(dropped) == 4


@pytest.mark.parametrize("path", ["model.layers.1.mlp", "model.layers.0", "model.norm", "loss_function"])
def test_padding_stays_if_anything_may_mix_tokens(path, device, dropped):
    trio, seen = Trio(tiny_model("llama"), device), MASKS["right"].to(device)
    for model in trio:
        if path == "loss_function":
            model.loss_function = lambda logits, **_: logits.float().square().mean()
        else:
            model.get_submodule(path).register_forward_hook(lambda module, args, y: y + y.mean(1, keepdim=True))
    trio.compare(attention_mask=seen, labels=trio.tokens.masked_fill(~seen, -100))
    assert not dropped


def test_a_further_loss_on_the_paddings_logits_is_refused_or_right(device):
    trio, seen = Trio(tiny_model("llama"), device), MASKS["right"].to(device)

    def with_z_loss(model, where=slice(None)):
        output = model(trio.tokens, attention_mask=seen, labels=trio.tokens.masked_fill(~seen, -100))
        return [output.loss + output.logits[where].float().logsumexp(-1).square().mean()]

    trio.compare(lambda model: with_z_loss(model, seen))
    with pytest.raises(RuntimeError, match=r'read the results at padding.*exclude="lm_head"'):
        with_z_loss(trio.ours)[0].backward()
    twt.optimize_(trio.ours, exclude="lm_head")
    trio.compare(with_z_loss)


def test_the_masks_buffer_may_be_refilled_before_the_backward_pass(device):
    trio = Trio(tiny_model("llama"), device)

    def refilling(model):
        seen = MASKS["holes"].to(device, copy=True)
        logits = model(trio.tokens, attention_mask=seen).logits
        seen.fill_(True)
        return [logits]

    trio.compare(refilling)


def test_a_cache_that_changes_what_it_is_given():
    class Coarse(transformers.DynamicCache):
        def update(self, k, v, *args, **keywords):
            return super().update(k / 2, v / 2, *args, **keywords)

    trio = Trio(tiny_model("llama"), "cpu")
    trio.compare(lambda model: [model(trio.tokens, **{cache_keyword(model): Coarse()}).logits])


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_positions(use_cache, device):
    trio = Trio(tiny_model("mistral"), device)
    trio.compare(position_ids=torch.stack([AT % 5, AT, AT % 7]).to(device), use_cache=use_cache)


def test_other_positions_in_each_sample_and_far_ones(device):
    trio = Trio(tiny_model("phi3", max_position_embeddings=16384), device)
    trio.compare(position_ids=(AT + torch.tensor([[0], [4100], [9000]])).to(device))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_mask_of_the_users_own(implementation, device):
    seen = (torch.rand(3, 1, LENGTH, LENGTH, generator=torch.Generator().manual_seed(0)) < 0.5) | torch.eye(
        LENGTH
    ).bool()
    Trio(tiny_model("llama", implementation), device).compare(attention_mask=seen.to(device))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["gemma3_text", pytest.param("gpt2", marks=SLOW), pytest.param("gpt_oss", marks=SLOW)])
def test_transformers_own_generation_loop(name, cache, device, served):
    trio = Trio(tiny_model(name), device, torch.float32)
    settings = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    for seen in (MASKS["left"], torch.ones(3, LENGTH)):
        settings.update(attention_mask=seen.long().to(device), cache_implementation=cache, max_time=1e6)
        trio.compare(lambda model: model.generate(trio.tokens, do_sample=False, **settings).logits)
    assert served.count(layers_of(trio.ours)[0]) == 10


@pytest.mark.parametrize("result", ["logits", "loss", "last_hidden_state"])
def test_a_vectorized_jacobian_is_refused_by_name(result):
    trio = Trio(tiny_model("llama"), "cpu", torch.float32)
    embedded = trio.eager.get_input_embeddings()(trio.tokens[:1]).detach()

    def jacobian(model, vectorize):
        def function(x):
            if result == "last_hidden_state":
                return model.model(inputs_embeds=x)[result].flatten()[-2:]
            return model(inputs_embeds=x, labels=trio.tokens[:1])[result].flatten()[-2:]

        return torch.autograd.functional.jacobian(function, embedded, vectorize=vectorize)

    with pytest.raises(RuntimeError, match=r"one gradient at a time, and vectorize=True.*restore_"):
        jacobian(trio.ours, True)
    torch.testing.assert_close(jacobian(trio.ours, False), jacobian(trio.eager, False))


def test_gradients_pass_through_a_cache(device):
    trio = Trio(tiny_model("llama"), device)

    def in_two_calls(model):
        cache = transformers.DynamicCache()
        model(trio.tokens[:, :5], **{cache_keyword(model): cache})
        return [model(trio.tokens[:, 5:], **{cache_keyword(model): cache}).logits]

    trio.compare(in_two_calls)


def test_hidden_states_and_attention_weights_come_when_asked_for(device, served):
    trio = Trio(tiny_model("llama", "eager"), device)

    def everything(model):
        output = model(trio.tokens, output_hidden_states=True, output_attentions=True)
        return [output.logits, *output.hidden_states, *output.attentions]

    trio.compare(everything)
    served.clear()
    trio.compare(lambda model: model(trio.tokens, output_hidden_states=True).hidden_states[::-1])
    assert all(layer in served for layer in layers_of(trio.ours))


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_dropout_draws_what_eager_does(name, served):
    trio = Trio(tiny_model(name).train(), "cpu")
    trio.compare(attention_mask=MASKS["right"])
    assert all(layer in served for layer in layers_of(trio.ours))


@pytest.mark.parametrize("name", ["qwen3", pytest.param("bert", marks=SLOW), pytest.param("gemma2", marks=SLOW)])
def test_autocast_over_float32_weights(name, device):
    trio = Trio(tiny_model(name), device, torch.float32)

    def under_autocast(model):
        with torch.autocast(device, torch.bfloat16, enabled=model is not trio.exact):
            output = model(trio.tokens, output_hidden_states=True)
        assert output.hidden_states[-1].dtype is torch.float32
        return [output.logits, output.hidden_states[-1]]

    trio.compare(under_autocast)


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize(
    "name", ["qwen3", *(pytest.param(x, marks=SLOW) for x in ("llama", "gemma3_text", "phi3", "gpt2", "gpt_oss"))]
)
def test_a_cache_passes_between_the_models_under_autocast(name, is_static, device):
    trio = Trio(tiny_model(name), device, torch.float32)

    def outcome(first, second):
        config = first.config
        cache = transformers.StaticCache(config, LENGTH) if is_static else transformers.DynamicCache(config=config)
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            first(trio.tokens[:, :3], **{cache_keyword(first): cache})
            dtypes = [(x.keys.dtype, x.values.dtype) for x in cache.layers]
            return dtypes, second(trio.tokens[:, 3:4], **{cache_keyword(second): cache}).logits.float()

    try:
        dtypes, logits = outcome(trio.eager, trio.eager)
    except RuntimeError as error:
        assert is_static and "same dtype" in str(error)
        pytest.skip("this release of transformers gives a static cache's keys and values one dtype")
    for found in outcome(trio.ours, trio.eager), outcome(trio.eager, trio.ours):
        assert found[0] == dtypes
        assert (found[1] - logits).norm() < 0.05 * logits.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_same_random_draws(reentrant, device, dropped):
    model, seen = tiny_model("gpt2", attn_pdrop=0.0).to(device).train(), MASKS["right"].to(device)
    twt.optimize_(model)
    checkpointed, tokens = copy.deepcopy(model), torch.randint(3, 50, (3, LENGTH), device=device)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, checkpointed):
        torch.manual_seed(0)
        each(tokens, attention_mask=seen, labels=tokens.masked_fill(~seen, -100), use_cache=False).loss.backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, checkpointed)))
    assert len(dropped) == 6


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("optimizes_first", [False, True])
def test_lora(optimizes_first, dropout, device, served):
    peft = pytest.importorskip("peft")
    if dropout and device == "cuda":
        pytest.skip("a GPU draws other masks in each dtype")
    trio = Trio(tiny_model("qwen2"), device)
    if not optimizes_first:
        twt.restore_(trio.ours)
    config = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False)
    for role in ("ours", "eager", "exact"):
        torch.manual_seed(0)
        setattr(trio, role, peft.get_peft_model(getattr(trio, role), copy.deepcopy(config)).train())
    peft.set_peft_model_state_dict(trio.exact, peft.get_peft_model_state_dict(trio.eager))
    if not optimizes_first:
        twt.optimize_(trio.ours)

    def compare_fused():
        served.clear()
        trio.compare()
        assert all(layer in served for layer in layers_of(trio.ours))
        assert not any(layer.mlp in served for layer in layers_of(trio.ours))

    compare_fused()
    for model in trio:
        model.base_model.disable_adapter_layers()
    compare_fused()
    for model in trio:
        model.base_model.enable_adapter_layers()
        layers_of(model)[0].mlp.up_proj.scale_layer(3.0)
    compare_fused()


@pytest.mark.parametrize(
    ("name", "changes", "replaced"),
    [
        ("granite", {"residual_multiplier": 0.5}, {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm"}),
        ("olmo", {"clip_qkv": 1e4}, {"mlp"}),
        ("cohere", {}, {"mlp", "input_layernorm"}),
        ("starcoder2", {}, {""}),
    ],
)
def test_other_models_get_the_blocks_that_can_be_proved(name, changes, replaced, device):
    trio = Trio(tiny_model(name, **DECODER | changes), device)
    prefix = "model.layers.0"
    assert {x[len(prefix) + 1 :] for x in trio.report.replaced if x.startswith(prefix)} == replaced
    assert replaced == {""} or trio.report.skipped[prefix]
    seen = MASKS["left"].to(device)
    trio.compare(attention_mask=seen, labels=trio.tokens.masked_fill(~seen, -100))


@pytest.mark.parametrize(
    "name", ["qwen3_moe", pytest.param("gpt_oss", marks=SLOW), pytest.param("mixtral", marks=SLOW)]
)
def test_padding_is_dropped_before_experts_unless_the_routers_loss_is_wanted(name, device, dropped):
    trio, seen = Trio(tiny_model(name), device, torch.float32), MASKS["right"].to(device)
    inputs = {"attention_mask": seen, "labels": trio.tokens.masked_fill(~seen, -100)}
    trio.compare(**inputs)
    assert dropped == [22, 22]
    trio.compare(**inputs, output_router_logits=True)
    assert len(dropped) == 2


@pytest.mark.gpu
def test_a_step_without_a_mask_never_waits_for_the_gpu():
    trio = Trio(tiny_model("qwen3"), "cuda")
    for mode in ("default", "default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            trio.ours(trio.tokens, labels=trio.tokens, use_cache=False).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["qwen2", "gpt2", pytest.param("gemma3_text", marks=SLOW)])
def test_later_steps_replay_each_pass_and_give_the_same_bits(name, monkeypatch):
    trio, seen, built = Trio(tiny_model(name), "cpu"), MASKS["holes"], []

    def step():
        trio.ours.zero_grad()
        loss = trio.ours(trio.tokens, attention_mask=seen, labels=trio.tokens.masked_fill(~seen, -100)).loss
        loss.backward()
        return [loss, *(x.grad for x in trio.ours.parameters())]

    with monkeypatch.context() as patch:
        patch.setattr(chain, "replayed", lambda key, values, run: run(values))
        expected = step()
    builds.finish()
    step(), step()
    build = segments.Segment._build
    monkeypatch.setattr(segments.Segment, "_build", lambda *args: built.append(args) or build(*args))
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    assert not built


def test_saved_tensors_may_come_back_in_other_layouts(device):
    trio = Trio(tiny_model("qwen3"), device)
    trio.compare()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous().clone(), lambda x: x):
        trio.compare()
        trio.compare()
