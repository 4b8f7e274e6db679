""" "tilewright" as an attention implementation, beside "eager" on tiny random models."""

import copy
import functools
import pickle
import types

import pytest
import torch

import tilewright as tw

from support.attention import error
from support.matmuls import run_python

transformers = pytest.importorskip("transformers")

import tilewright.transformers  # noqa: E402
from tilewright.transformers import attention as implementation  # noqa: E402
from tilewright.transformers.masks import make_mask  # noqa: E402

from support.tiny_models import CAUSAL_LM, DECODER, EXPERTS, LENGTH, MASKED_LM, SIZES, SLIDING, TEXT, WINDOW  # noqa: E402

MODELS = {
    "llama": (CAUSAL_LM, DECODER),
    "mistral": (CAUSAL_LM, SLIDING),
    "gemma2": (CAUSAL_LM, SLIDING | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9}),
    "gpt_oss": (CAUSAL_LM, SLIDING | EXPERTS),
    "llama4_text": (
        CAUSAL_LM,
        DECODER | {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 32},
    ),
    "gpt2": (CAUSAL_LM, TEXT | {"scale_attn_by_inverse_layer_idx": True}),
    "bert": (MASKED_LM, TEXT),
    "modernbert": (MASKED_LM, TEXT | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2}),
    "vit": ("AutoModelForImageClassification", SIZES | {"image_size": 12, "patch_size": 4, "initializer_range": 0.1}),
    "t5": ("AutoModelForSeq2SeqLM", TEXT | {"d_kv": 16, "d_ff": 32, "num_layers": 2}),
}
# Each of these compiles host kernels of its own.
OWN_KERNELS = pytest.mark.exhaustive_on_host


class Models:
    """One model with our attention, with eager's in the same dtype, and with eager's in float32 as the reference."""

    def __init__(self, name, device, **changes):
        torch.manual_seed(0)
        auto, settings = MODELS[name]
        config = transformers.AutoConfig.for_model(name, **settings | changes)
        model = getattr(transformers, auto).from_config(config, attn_implementation="eager")
        self.device, self.dtype = device, torch.bfloat16 if device == "cuda" else torch.float32
        self.eager = model.eval().to(device, self.dtype)
        self.ours, self.exact = copy.deepcopy(self.eager), copy.deepcopy(self.eager).float()
        for module in self.ours.modules():  # T5's stacks have configs of their own.
            if isinstance(module, transformers.PreTrainedModel):
                module.set_attn_implementation("tilewright")
        self.tokens = torch.randint(3, 50, (3, LENGTH)).to(device)

    def compare(self, logits_of, backward=True):
        def run(model):
            torch.manual_seed(1)
            with torch.set_grad_enabled(backward):
                logits = logits_of(model).float()
            if not backward:
                return [logits]
            gradients = torch.autograd.grad(logits.square().mean(), list(model.parameters()), allow_unused=True)
            return logits, torch.cat([x.flatten() for x in gradients if x is not None])

        for found, usual, exact in zip(run(self.ours), run(self.eager), run(self.exact), strict=True):
            assert error(found, exact.double()) <= max(2 * error(usual, exact.double()), 1e-5)


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of `tw.attention`."""
    found = []
    monkeypatch.setattr(
        implementation, "attention", lambda *x, **given: found.append(given) or tw.attention(*x, **given)
    )
    return found


def padding(device):
    """One row is padded on the left, one on the right, and one has holes."""
    mask = torch.ones(3, LENGTH, dtype=torch.long, device=device)
    mask[0, :5] = mask[1, -3:] = mask[2, 2] = mask[2, 6:8] = 0
    return mask


def marked(*names):
    own = ("gemma2", "gpt_oss", "llama4_text", "t5")
    return [pytest.param(x, marks=OWN_KERNELS) if x in own else x for x in names]


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "gpt2", "bert", "modernbert"])
def test_plain_text_needs_no_mask(device, name, calls):
    models = Models(name, device)
    models.compare(lambda model: model(models.tokens).logits)
    assert [x["mask"] for x in calls] == [None, None]


def test_images(device, calls):
    models = Models("vit", device)
    images = torch.randn(2, 3, 12, 12).to(device, models.dtype)
    models.compare(lambda model: model(images.to(model.dtype)).logits)
    assert [(x["mask"], x["causal"]) for x in calls] == [(None, False)] * 2


@pytest.mark.parametrize("name", marked("llama", "mistral", "gemma2", "gpt_oss", "gpt2", "bert", "modernbert"))
def test_padding_stays_one_row_for_each_sequence(device, name, calls):
    models, mask = Models(name, device), padding(device)
    models.compare(lambda model: model(models.tokens, attention_mask=mask).logits[mask.bool()])
    assert [x["mask"].shape for x in calls] == [(3, 1, 1, LENGTH)] * 2


def test_chunked_attention_has_a_dense_mask(device, calls):
    models, mask = Models("llama4_text", device), padding(device)
    models.compare(lambda model: model(models.tokens, attention_mask=mask).logits[mask.bool()])
    assert calls[0]["mask"].shape == (3, 1, LENGTH, LENGTH)


def test_the_edge_of_a_window(device):
    q = torch.zeros(1, 4, 5, 16, device=device, dtype=torch.bfloat16 if device == "cuda" else torch.float32)
    v, function = q + torch.arange(5).to(q)[:, None], transformers.masking_utils.sliding_window_causal_mask_function(3)
    for mask in (None, make_mask(1, 5, 5, mask_function=function)):
        out, _ = transformers.AttentionInterface()["tilewright"](
            types.SimpleNamespace(), q, q, v, mask, sliding_window=3
        )
        assert out[0, :, 0, 0].tolist() == pytest.approx([0, 0.5, 1, 2, 3])


def packed_positions(device):
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ([7, 5], [12], [1, 9, 2])]).to(device)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packed_positions_become_boundaries(device, name, calls):
    models, positions = Models(name, device), packed_positions(device)
    models.compare(lambda model: model(models.tokens, position_ids=positions, use_cache=False).logits)
    assert (calls[0]["mask"], calls[0]["cu_seqlens_q"].tolist()) == (None, [0, 7, 12, 24, 25, 34, 36])


def test_given_boundaries_separate_the_sequences(device):
    models, positions = Models("mistral", device), packed_positions(device)[:1]
    tokens, ends = models.tokens[:1], torch.tensor([0, 7, 12], device=device)

    def logits_of(model):
        if model is models.ours:
            return model(tokens, position_ids=positions, cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits
        return torch.cat([model(x).logits for x in tokens.split([7, 5], 1)], 1)

    models.compare(logits_of)
    with pytest.raises(ValueError, match="need both cu_seq_lens_q and cu_seq_lens_k"):
        models.ours(tokens, cu_seq_lens_q=ends)


def boundaries(ends, device):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(ends, device=device, dtype=torch.int32))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("dropout", [0.0, 1e-12])
def test_padding_wins_over_the_boundaries_of_the_unpadded_tokens(device, dropout, rows):
    models, mask = Models("mistral", device, attention_dropout=dropout), padding(device)[:rows]
    given = boundaries([0, 7, 16, 25][: rows + 1], device)
    models.compare(lambda model: model.train()(models.tokens[:rows], mask, **given).logits[mask.bool()])


@pytest.mark.parametrize(
    ("ends", "keyword"),
    [([0, 7, 12, 24, 25, 34, 36], None), ([0, 7, 12, 24, 25, 34, 36], "attention_mask"), ([0, 7, 12], "position_ids")],
)
def test_boundaries_count_through_the_rows_of_a_batch_without_padding(device, ends, keyword):
    models, positions = Models("llama", device), packed_positions(device)
    extras = {"attention_mask": torch.ones_like(positions)} if keyword == "attention_mask" else {}

    def logits_of(model):
        given = boundaries(ends, device) | extras if model is models.ours else {}
        has_cache = model is models.ours and keyword != "position_ids"  # A cache keeps the positions from packing.
        return model(models.tokens, position_ids=positions, use_cache=has_cache, **given).logits

    models.compare(logits_of)


def test_rows_after_the_last_boundary_are_not_padding(device):
    models = Models("llama", device)
    models.compare(lambda model: model(models.tokens, **boundaries([0, LENGTH], device)).logits)


@pytest.mark.parametrize("is_additive", [False, pytest.param(True, marks=OWN_KERNELS)])
def test_a_users_own_mask_is_the_whole_rule(device, is_additive):
    models = Models("llama", device)
    seen = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5).to(device) | torch.eye(LENGTH, dtype=torch.bool, device=device)

    def logits_of(model):
        additive = torch.where(seen, 0, torch.finfo(model.dtype).min).to(model.dtype)
        mask = seen if model is models.ours and not is_additive else additive
        return model(models.tokens, mask, **boundaries([0, 7], device)).logits

    models.compare(logits_of)


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("name", marked("llama", "mistral", "gemma2", "gpt_oss", "llama4_text"))
def test_prefill_and_decoding_after_a_cache(device, name, is_static, calls):
    models, mask = Models(name, device), padding(device)

    def logits_of(model):
        config, parts = model.config, []
        cache = transformers.StaticCache(config, 20) if is_static else transformers.DynamicCache(config=config)
        for start, end in ((0, 2), (2, 3), (3, 6), (6, 7), (7, 11), (11, 12)):
            parts.append(model(models.tokens[:, start:end], mask[:, :end], past_key_values=cache).logits)
        return torch.cat(parts, 1)[mask.bool()]

    models.compare(logits_of, backward=False)
    assert name == "llama4_text" or {x["mask"].shape[2] for x in calls} == {1}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", marked("llama", "mistral", "gpt2", "gemma2"))
def test_generation(device, name, cache):
    models, mask = Models(name, device), padding(device)[::2]
    settings = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True, "attention_mask": mask}
    tokens = models.exact.generate(models.tokens[::2], **settings)

    def logits_of(model):
        """Every model is led along the same tokens, since rounding may change a choice."""
        steps = model.generate(
            models.tokens[::2],
            prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far)])],
            output_logits=True,
            return_dict_in_generate=True,
            **settings,
        )
        return torch.stack(steps.logits)

    models.compare(logits_of, backward=False)


def test_cross_attention(device, calls):
    models, mask = Models("gpt2", device, add_cross_attention=True), padding(device)
    states = torch.randn(3, LENGTH, 64).to(device, models.dtype)

    def logits_of(model):
        encoded = {"encoder_hidden_states": states.to(model.dtype), "encoder_attention_mask": mask}
        return model(models.tokens[:, :5], **encoded).logits

    models.compare(logits_of)
    assert [x["causal"] for x in calls] == [True, False] * 2


@pytest.mark.parametrize("backward", [pytest.param(False, marks=OWN_KERNELS), True])
def test_a_position_bias_is_ours_unless_it_needs_a_gradient(device, backward, calls):
    models, mask = Models("t5", device), padding(device)
    models.compare(lambda model: model(models.tokens, mask, models.tokens[:, :5]).logits, backward)
    assert backward or len(calls) == 6


@pytest.mark.parametrize("case", ["padded", "packed"])
@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss"])
def test_dropout_is_left_to_transformers(device, name, case, calls):
    """So small a rate drops nothing, which leaves the mask, the cap and the sinks to be compared."""
    models, mask = Models(name, device, attention_dropout=1e-12), padding(device)
    given = {"attention_mask": mask} if case == "padded" else {"position_ids": packed_positions(device)}
    models.compare(lambda model: model.train()(models.tokens, use_cache=False, **given).logits[mask.bool()])
    assert not calls
    dropping = Models(name, device, attention_dropout=0.5).ours.train()
    assert not torch.equal(dropping(models.tokens).logits, dropping(models.tokens).logits)


def test_the_weights_cannot_be_returned(device):
    models = Models("llama", device)
    with pytest.raises(ValueError, match=r'output_attentions .* attn_implementation="eager"'):
        models.ours(models.tokens, output_attentions=True)
    models = Models("llama", device, output_attentions=True)
    with pytest.raises(ValueError, match="output_attentions needs the weights"):
        models.ours(models.tokens)
    assert models.ours(models.tokens, output_attentions=False).attentions is None


@pytest.mark.parametrize("name", ["bloom", "doge"])
def test_a_model_that_applies_masks_itself_is_told_what_to_use(name):
    config = transformers.AutoConfig.for_model(name, **TEXT)
    model = transformers.AutoModel.from_config(config, attn_implementation="tilewright")
    with pytest.raises(tw.Error, match='"eager" or "sdpa"'):
        model(torch.ones(1, 4, dtype=torch.long))


@pytest.mark.parametrize(
    "use",
    [
        *("m.dtype", "m.size()", "m[:, 0]", "x + m", "x.add_(m)", "1 - m", "~m", "m < 0", "torch.where(m, x, x)"),
        *("m.to(x.dtype)", "m.to(dtype=x.dtype)", "m.to(x)", "m.to('cpu', x.dtype)"),
    ],
)
def test_a_mask_refuses_to_be_a_tensor(use):
    with pytest.raises(tw.Error, match='"eager" or "sdpa"'):
        eval(use, {"m": make_mask(1, 4, 4), "x": torch.ones(4), "torch": torch})


def test_a_mask_can_be_probed_copied_and_moved():
    mask = make_mask(3, LENGTH, LENGTH, attention_mask=padding("cpu"))
    for other in (copy.copy(mask), copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)), mask.to("cpu", True)):
        assert other.causal and torch.equal(other.array, mask.array) and torch.equal(other.padding, mask.padding)

    def probe(x, mask):
        return x + hasattr(mask, "shape") + hasattr(mask, "other") + getattr(mask, "requires_grad", 0)

    for function in (probe, torch.compile(probe, backend="eager", fullgraph=True)):
        assert function(torch.zeros(()), mask) == 0


def test_from_pretrained(tmp_path, calls):
    models = Models("llama", "cpu")
    models.eager.save_pretrained(tmp_path)
    models.ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="tilewright")
    models.compare(lambda model: model(models.tokens).logits, backward=False)
    assert len(calls) == 2


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("case", ["padded", "packed", "static"])
def test_a_model_compiles_into_one_graph(device, case):
    models, mask = Models("mistral", device, sliding_window=None if case == "static" else WINDOW), padding(device)

    def logits_of(model):
        given = {"position_ids": packed_positions(device)} if case == "packed" else {"attention_mask": mask}
        if case == "static":
            given["past_key_values"] = cache = transformers.StaticCache(model.config, 20)
            cache.early_initialization(3, 2, 16, model.dtype, device)
        torch.compiler.reset()
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if model is models.ours else model
        return run(models.tokens, use_cache=case == "static", **given).logits[mask.bool()]

    models.compare(logits_of, backward=case != "static")


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("case", ["padded", "packed"])
def test_compiled_and_checkpointed_layers_need_no_dense_mask(device, case):
    models, mask, graphs = Models("mistral", device), padding(device), []
    given = {"attention_mask": mask} if case == "padded" else {"position_ids": packed_positions(device)}
    torch.compiler.reset()
    models.ours.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in models.ours.model.layers:
        layer.self_attn.compile(backend=lambda graph, inputs: graphs.append(inputs) or graph, fullgraph=True)
    models.compare(lambda model: model.train()(models.tokens, use_cache=False, **given).logits[mask.bool()])
    shapes = {tuple(x.shape) for inputs in graphs for x in inputs if isinstance(x, torch.Tensor)}
    assert ((3, 1, 1, LENGTH) if case == "padded" else (7,)) in shapes


@pytest.mark.exhaustive_on_host
def test_generation_compiles_its_decoding_step_once(device):
    models, graphs = Models("llama", device), []
    torch.compiler.reset()
    forward = models.ours.forward
    step = torch.compile(forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    models.ours.forward = functools.wraps(forward)(lambda **x: (step if x["input_ids"].shape[1] == 1 else forward)(**x))
    settings = {"max_new_tokens": 5, "cache_implementation": "static", "disable_compile": True}
    tokens = models.ours.generate(models.tokens, attention_mask=padding(device), **settings)
    del models.ours.forward
    assert torch.equal(tokens, models.ours.generate(models.tokens, attention_mask=padding(device), **settings))
    assert len(graphs) == 1


def test_without_transformers_the_import_says_what_to_install():
    run_python(
        "import sys, pytest, tilewright\n"
        "sys.modules['transformers'] = None\n"
        "with pytest.raises(tilewright.SetupError, match='pip install'):\n"
        "    import tilewright.transformers"
    )
