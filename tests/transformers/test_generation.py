"""`generate` on an optimized model takes our loop where it can, and gives what transformers' loop does."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

transformers = pytest.importorskip("transformers")

import tilewright as tw  # noqa: E402
import tilewright.transformers as twt  # noqa: E402
from tilewright.transformers.proofs.probe import probing  # noqa: E402

from support.attention import error  # noqa: E402
from support.generating import LEFT, Pair, Recorded, reason  # noqa: E402
from support.tiny_models import (  # noqa: E402
    CAUSAL_LM,
    LENGTH,
    MODELS,
    SIZES,
    Trio,
    cache_keyword,
    fused_calls,
    perturbed,
    tiny_model,
)

DECODERS = [name for name, (auto, _) in MODELS.items() if auto == CAUSAL_LM]
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 4.0, "residual_multiplier": 1.0}


@pytest.fixture
def pair(device):
    return Pair("llama", device)


@pytest.mark.parametrize("name", DECODERS)
def test_each_model_gives_eagers_tokens_logits_and_cache_in_float32(name, device):
    pair = Pair(name, device)
    ours, theirs = pair.same(attention_mask=LEFT.to(device), output_logits=True, return_dict_in_generate=True)
    assert type(ours) is type(theirs)
    assert list(ours) == list(theirs)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)

    # Each goes on from the cache that it got, in transformers' loop.
    keyword, mask = cache_keyword(pair.eager), torch.nn.functional.pad(LEFT, (0, 9), value=1).to(device)
    with torch.no_grad():
        found, expected = (
            pair.eager(
                x.sequences[:, -1:], attention_mask=mask, position_ids=mask.sum(1, True) - 1, **{keyword: x[keyword]}
            )
            for x in (ours, theirs)
        )
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 3, 24])
@pytest.mark.parametrize("name", DECODERS)
def test_in_bfloat16_each_steps_logits_are_as_close_to_float32s_as_eagers(name, batch):
    """All three read the tokens that ours chose. Routers choose every expert, so that no near tie decides the error."""
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 512,
        "head_dim": 64,
        "vocab_size": 1000,
        "initializer_range": 0.05,
    }
    sizes |= {"num_experts_per_tok": 4} if "num_experts_per_tok" in MODELS[name][1] else {}
    trio = Trio(tiny_model(name, **sizes), "cuda")
    tokens = torch.randint(3, 1000, (batch, 70), generator=torch.Generator().manual_seed(0)).cuda()
    found = trio.ours.generate(
        tokens, max_new_tokens=20, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert reason(trio.report) is None
    with torch.no_grad():
        usual, exact = (x(found.sequences[:, :-1]).logits[:, 69:].double() for x in (trio.eager, trio.exact))
    for step, logits in enumerate(found.logits):
        assert error(logits, exact[:, step]) <= 2 * error(usual[:, step], exact[:, step]), step


@pytest.mark.hopper
@pytest.mark.parametrize("batch", [1, 8, 16, 17])
def test_steps_that_fill_the_gpu_are_right(batch):
    """At Llama 1B's width, each matmul shares its multiprocessors with the loads of the kernel after it."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        trio = Trio(tiny_model("llama", head_dim=64, vocab_size=32000, initializer_range=0.02, **sizes), "cuda")
    tokens = torch.randint(3, 32000, (batch, 512), generator=torch.Generator().manual_seed(0)).cuda()
    found = trio.ours.generate(tokens, max_new_tokens=100, output_logits=True, return_dict_in_generate=True)
    assert reason(trio.report) is None
    with torch.no_grad():
        usual, exact = (x(found.sequences[:, :-1], logits_to_keep=100).logits for x in (trio.eager, trio.exact))
    ours, theirs = ((x - exact).norm(dim=2) for x in (torch.stack(found.logits, 1), usual))
    assert (ours > 2 * theirs).nonzero().tolist() == []  # Each is a sequence and a step. Step 0 is the prompt's.


@pytest.mark.parametrize("name", ["granite", "gemma3_text", "gpt2"])
def test_what_is_done_to_embeddings_and_logits_is_followed(name, device):
    pair = Pair(name, device, **GRANITE if name == "granite" else {})
    embedded = pair.eager.get_input_embeddings()(pair.tokens).detach()
    for prompts in ({}, {"tokens": None, "inputs_embeds": embedded, "attention_mask": LEFT.to(device)}):
        ours, theirs = pair.same(output_logits=True, return_dict_in_generate=True, **prompts)
        torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("image_token", "cause"), [(49, None), (50, "looks up neither")])
def test_a_multimodal_model_that_is_given_only_text(image_token, cause):
    """Gemma 3 replaces an image token that lies outside its vocabulary."""
    torch.manual_seed(0)
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=MODELS["gemma3_text"][1], vision_config=vision, mm_tokens_per_image=1, image_token_index=image_token
    )
    pair = Pair(perturbed(transformers.Gemma3ForConditionalGeneration(config)).eval(), "cpu")
    ours, theirs = pair.same(attention_mask=LEFT, cause=cause, output_logits=True, return_dict_in_generate=True)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


def test_sequences_end_at_any_end_token_and_are_padded(pair):
    free = pair.same(max_new_tokens=12)[0][:, LENGTH:]
    ends = [int(free[0, 2]), int(free[1, 6]), int(free[2, 4]), 1000]
    found, _ = pair.same(max_new_tokens=30, eos_token_id=ends, pad_token_id=2)
    assert found.shape[1] <= LENGTH + 7
    assert (found[:, -1] == 2).any()
    for least in ({"min_new_tokens": 8}, {"min_length": LENGTH + 8}):
        assert pair.same(max_new_tokens=30, eos_token_id=ends, **least)[0].shape[1] > LENGTH + 8
    assert pair.same(eos_token_id=free[:, 0].tolist())[0].shape[1] == LENGTH + 1
    assert pair.same(max_new_tokens=1)[0].shape[1] == LENGTH + 1


def test_a_sliding_cache_is_returned_whole_after_an_early_end(device):
    pair = Pair("mistral", device)
    ends = pair.same()[0][:, LENGTH + 6].tolist()
    ours, theirs = pair.same(max_new_tokens=30, eos_token_id=ends, return_dict_in_generate=True)
    for found, expected in zip(*(x[cache_keyword(pair.eager)].layers for x in (ours, theirs)), strict=True):
        assert found.get_seq_length() == expected.get_seq_length()
        torch.testing.assert_close((found.keys, found.values), (expected.keys, expected.values), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("penalty", [1.7, 0.6])
def test_the_repetition_penalty_and_the_scores_are_transformers(pair, penalty):
    settings = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 3}
    settings |= {"attention_mask": LEFT.to(pair.device), "repetition_penalty": penalty}
    ours, theirs = pair.same(eos_token_id=int(pair.same(**settings)[0].sequences[0, LENGTH + 4]), **settings)
    torch.testing.assert_close((ours.scores, ours.logits), (theirs.scores, theirs.logits), atol=1e-4, rtol=1e-4)


def test_a_streamer_gets_the_prompt_each_token_and_the_end(pair):
    ends, streamers = pair.same()[0][:, LENGTH + 4].tolist(), (Recorded(), Recorded())
    for model, streamer in zip(pair, streamers, strict=True):
        model.generate(pair.tokens, max_new_tokens=20, eos_token_id=ends, do_sample=False, streamer=streamer)
    assert reason(pair.report) is None
    assert streamers[0].calls == streamers[1].calls
    assert streamers[0].calls[-1] == "end"


def test_prompts_may_be_embeddings_int32_or_of_any_length(pair):
    pair.same(tokens=None, inputs_embeds=pair.eager.get_input_embeddings()(pair.tokens).detach())
    pair.same(tokens=pair.tokens.int())
    pair.same(tokens=pair.tokens[:, :1])
    pair.same(
        tokens=pair.tokens.repeat(1, 7), attention_mask=torch.nn.functional.pad(LEFT, (0, 72), value=1).to(pair.device)
    )
    pair.same(tokens=pair.tokens[1:2], attention_mask=LEFT[1:2].to(pair.device))


def test_sampling_follows_the_seed(pair):
    def sampled(seed):
        torch.manual_seed(seed)
        return pair.ours.generate(pair.tokens, do_sample=True, top_k=0, max_new_tokens=12, num_return_sequences=2)

    first = sampled(1)
    assert reason(pair.report) is None
    assert torch.equal(first, sampled(1))
    assert not torch.equal(first, sampled(2))
    assert len({tuple(row) for row in first.tolist()}) == 6


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.7, "top_k": 0}, {"top_k": 4}, {"temperature": 1.3, "top_k": 9, "top_p": 0.6}]
)
def test_sampled_tokens_have_transformers_distribution(device, settings):
    """It is that of the first two tokens together, so it also shows that the steps' numbers are independent."""
    pair, count = Pair("llama", device, vocab_size=12, initializer_range=0.15), 1500
    prompt, settings = (
        torch.tensor([[3, 7, 5]], device=device),
        settings | {"do_sample": True, "repetition_penalty": 1.2},
    )
    scored = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    longer = torch.cat([prompt.expand(12, -1), torch.arange(12, device=device)[:, None]], 1)
    first, second = (
        pair.eager.generate(x, attention_mask=torch.ones_like(x), **scored, **settings).scores[0].softmax(1)
        for x in (prompt, longer)
    )
    expected = (first.T * second).flatten().cpu() * count
    torch.manual_seed(0)
    drawn = pair.ours.generate(prompt, max_new_tokens=2, num_return_sequences=count, **settings)
    assert reason(pair.report) is None
    found = (drawn[:, 3] * 12 + drawn[:, 4]).bincount(minlength=144).cpu()
    assert not found[expected == 0].any()
    common = expected >= 5
    chi_square, freedom = ((found - expected).square() / expected)[common].sum(), int(common.sum())
    assert freedom >= 5
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("targets", ["all-linear", ["v_proj", "lm_head"]])
def test_adapters_take_part_and_may_be_trained_or_turned_off(device, targets):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    pair = Pair(peft.get_peft_model(tiny_model("qwen2"), config).eval(), device)
    before, _ = pair.same()
    for model in pair:
        for parameter in filter(lambda x: x.requires_grad, model.parameters()):
            parameter.data *= -2
    assert not torch.equal(before, pair.same()[0])
    with pair.ours.disable_adapter(), pair.eager.disable_adapter():
        pair.same()


def test_autocast_over_float32_weights(device):
    pair, settings = Pair("qwen2", device), {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        found = pair.ours.generate(pair.tokens, max_new_tokens=6, **settings)
        usual = pair.eager(found.sequences[:, :-1]).logits[:, LENGTH - 1 :]
    assert reason(pair.report) is None
    exact = pair.eager(found.sequences[:, :-1]).logits[:, LENGTH - 1 :].detach().double()
    assert error(torch.stack(found.logits, 1), exact) <= 2 * error(usual, exact)
    pair.same()


def test_a_step_that_cannot_be_recorded_runs_as_it_is_written(pair, monkeypatch):
    monkeypatch.setattr(tw.options, "use_tvm_ffi", False)
    pair.same(max_new_tokens=3)


class _Favouring(transformers.LogitsProcessor):
    def __call__(self, tokens, scores):
        return scores + (torch.arange(scores.shape[1], device=scores.device) == tokens.shape[1]) * 9


class _Stopping(transformers.StoppingCriteria):
    def __call__(self, tokens, scores, **_):
        return tokens[:, -1] % 2 == 0


OTHER_CALLS = {
    "beams": lambda _: {"num_beams": 2},
    "looks tokens up": lambda pair: {"prompt_lookup_num_tokens": 2, "tokens": pair.tokens[:1]},
    "_Favouring": lambda _: {"logits_processor": [_Favouring()]},
    "NoRepeatNGram": lambda _: {"no_repeat_ngram_size": 2},
    "_Stopping": lambda _: {"stopping_criteria": [_Stopping()]},
    "given a cache": lambda pair: {cache_keyword(pair.eager): transformers.DynamicCache(config=pair.eager.config)},
    "cache_implementation": lambda _: {"cache_implementation": "static", "disable_compile": True},
    "is_causal": lambda _: {"is_causal": False},
    "chunks": lambda _: {"prefill_chunk_size": 5},
    "use_cache": lambda _: {"use_cache": False},
    "padded on the left": lambda pair: {"attention_mask": LEFT.roll(1, 1).to(pair.device)},
    "position_ids": lambda pair: {"position_ids": torch.arange(0, 2 * LENGTH, 2, device=pair.device)[None]},
    "output_hidden_states": lambda _: {"output_hidden_states": True, "return_dict_in_generate": True},
}


@pytest.mark.parametrize("cause", OTHER_CALLS)
def test_other_calls_take_transformers_loop_on_the_fused_layers(cause, monkeypatch):
    pair, served = Pair("llama", "cpu"), fused_calls(monkeypatch)
    pair.same(lambda: OTHER_CALLS[cause](pair), cause=cause, max_new_tokens=3)
    assert served.count(pair.ours.model.layers[0]) > 1
    assert cause in str(pair.report)
    pair.same()


def _shift(module, args, result):
    return result + torch.arange(result.shape[-1]) % 5


@pytest.mark.parametrize(
    "path", ["model.embed_tokens", "model.layers.1", "model.layers.0.mlp", "model.norm", "lm_head"]
)
def test_a_later_hook_sees_every_step(path):
    pair = Pair("llama", "cpu")
    before, _ = pair.same()
    handles = [model.get_submodule(path).register_forward_hook(_shift) for model in pair]
    assert not torch.equal(before, pair.same(cause="hook" if "mlp" not in path else "model.layers.0")[0])
    for handle in handles:
        handle.remove()
    pair.same()


def test_what_else_a_model_does_in_a_step_is_never_skipped(monkeypatch):
    pair, calls = Pair("llama", "cpu"), []
    handle = pair.ours.register_forward_pre_hook(lambda *_: calls.append(1))
    pair.same(cause="the model has a hook")
    assert len(calls) == 9
    handle.remove()

    kind, forward = type(pair.eager.model), type(pair.eager.model).forward

    def doubled(self, *args, **keywords):
        found = forward(self, *args, **keywords)
        found.last_hidden_state = found.last_hidden_state.flip(-1)
        return found

    monkeypatch.setattr(kind, "forward", doubled)
    twt.restore_(pair.ours)
    pair.report = twt.optimize_(pair.ours)
    pair.same(cause="not transformers' own")
    doubled.__module__ = forward.__module__
    pair.report = twt.optimize_(pair.ours)
    pair.same(cause="changes the hidden states")


def test_attention_that_is_not_causal_and_a_call_of_ones_own_are_never_skipped():
    pair = Pair("llama", "cpu")
    for model in pair:
        model.model.layers[0].self_attn.is_causal = False
    pair.same(cause="model.layers.0 is not causal")

    class Banning(transformers.LlamaForCausalLM):
        def __call__(self, *args, **keywords):
            found = super().__call__(*args, **keywords)
            found.logits[..., :25] = -1e9
            return found

    Pair(Banning(pair.eager.config).eval(), "cpu").same(cause="__call__")


def test_what_training_leaves_in_a_model_keeps_it_in_our_loop():
    pair = Pair("mixtral", "cpu")
    pair.ours.gradient_checkpointing_enable()
    pair.ours.config.output_router_logits = pair.ours.config.output_hidden_states = True
    for number in range(20):
        pair.ours.generation_config = transformers.GenerationConfig(max_new_tokens=number + 1)
        pair.ours.generate(pair.tokens, max_new_tokens=1, tokenizer=object())
    pair.same()
    for model in pair:
        model.config.output_router_logits = False
        model.get_input_embeddings().register_forward_hook(_shift)
    pair.same(cause="embed_tokens has a hook")


def test_float16_adapters_with_autocast_and_then_without():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model("llama").half(), peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    report, tokens = twt.optimize_(model), torch.ones(1, 3, dtype=torch.long)
    with torch.autocast("cpu", torch.float16):
        model.generate(input_ids=tokens, max_new_tokens=2)
    assert reason(report) is None
    model.generate(input_ids=tokens, max_new_tokens=2)
    assert "has tensors" in reason(report)


@pytest.mark.parametrize("streams", [False, True])
def test_sampling_from_nan_is_an_error(pair, streams):
    pair.ours.model.norm.weight.data[0], streamer = torch.nan, Recorded()
    with pytest.raises(RuntimeError, match="logits have NaN"):
        pair.ours.generate(pair.tokens, max_new_tokens=4, do_sample=True, streamer=streamer if streams else None)
    assert len(streamer.calls) == streams


def test_a_proof_rewinds_only_the_random_numbers_that_it_draws():
    torch.manual_seed(0)
    expected = torch.rand(2)
    torch.manual_seed(0)
    with probing(), ThreadPoolExecutor(1) as thread:
        first = thread.submit(torch.rand, 1).result()
        torch.rand(5)
    assert torch.equal(torch.cat([first, torch.rand(1)]), expected)


def test_a_narrow_default_dtype_rounds_no_setting(pair):
    torch.set_default_dtype(torch.bfloat16)
    try:
        ours, theirs = pair.same(repetition_penalty=1.003, output_scores=True, return_dict_in_generate=True)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=1e-4)


def test_a_module_that_is_excluded_runs_in_every_step():
    pair = Pair("llama", "cpu")
    pair.report = twt.optimize_(pair.ours, exclude="model.norm")
    pair.same(cause="model.norm is to run its own code")
    pair.report = twt.optimize_(pair.ours)
    pair.same()
    twt.restore_(pair.ours.model)
    pair.same(cause="has been restored")


def test_dropout_is_not_skipped():
    model = tiny_model("gpt2").train()
    report = twt.optimize_(model)
    model.generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=2)
    assert reason(report) is not None
    model.eval().generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=2)
    assert reason(report) is None


def test_rotary_frequencies_that_change_with_the_length():
    dynamic = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    pair = Pair("llama", "cpu", max_position_embeddings=24, rope_parameters=dynamic)
    pair.same(max_new_tokens=13)
    pair.same(max_new_tokens=14, cause="rotary frequencies")
    pair.same(max_new_tokens=13)

    factors = {"short_factor": [1.0] * 8, "long_factor": [5.0] * 8, "original_max_position_embeddings": 16}
    longrope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    pair = Pair(
        "phi3", "cpu", max_position_embeddings=64, original_max_position_embeddings=16, rope_parameters=longrope
    )
    pair.same(max_new_tokens=5)
    pair.same(tokens=pair.tokens.repeat(1, 2))
    pair.same(max_new_tokens=6, cause="within this length")


def test_the_last_position_embedding_is_the_limit():
    pair = Pair("gpt2", "cpu", n_positions=16)
    pair.same(max_new_tokens=5)
    with pytest.raises(IndexError):
        pair.ours.generate(pair.tokens, max_new_tokens=6)
    assert "position embeddings" in reason(pair.report)


def test_a_restored_model_and_a_copy_generate_as_before(pair):
    before, _ = pair.same()
    twin = copy.deepcopy(pair.ours)
    twt.restore_(pair.ours)
    for model in (twin, pair.ours):
        assert torch.equal(model.generate(pair.tokens, max_new_tokens=9, do_sample=False), before)
