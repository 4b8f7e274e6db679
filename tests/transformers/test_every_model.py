"""Every language model of transformers' that can be built tiny gives the same results after `optimize_`."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.models.auto import modeling_auto  # noqa: E402

from support.tiny_models import CAUSAL_LM, DECODER, LENGTH, MASKED_LM, Trio, perturbed  # noqa: E402

pytestmark = pytest.mark.exhaustive

SETTINGS = DECODER | {
    "d_model": 64,
    "n_embd": 64,
    "n_head": 4,
    "n_layer": 2,
    "num_layers": 2,
    "ffn_dim": 32,
    "init_std": 0.1,
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "sliding_window"), 4),
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 64,
}
MOST_PARAMETERS = 8e6
RIGHT = torch.arange(LENGTH) < torch.tensor([[12], [3], [7]])


def built(name, auto):
    usual = transformers.AutoConfig.for_model(name)
    if usual.sub_configs:
        pytest.skip("it is made of several models")
    known = {*usual.to_dict(), *usual.attribute_map}
    config = transformers.AutoConfig.for_model(name, **{k: x for k, x in SETTINGS.items() if k in known})
    with torch.device("meta"):
        if auto.from_config(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
            pytest.skip("it is still large")
    torch.manual_seed(0)
    model, tokens = perturbed(auto.from_config(config)).eval(), torch.randint(3, 50, RIGHT.shape)
    loss = copy.deepcopy(model)(input_ids=tokens, attention_mask=RIGHT.flip(1).long(), labels=tokens).loss
    assert loss.isfinite()
    model(input_ids=tokens * RIGHT)
    loss.backward()
    return model


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        *((name, CAUSAL_LM) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        *((name, MASKED_LM) for name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    ],
)
def test_loss_gradients_and_generation(name, auto):
    try:
        model = built(name, getattr(transformers, auto))
    except Exception as error:
        pytest.skip(f"the model itself fails at this size: {error}")
    trio = Trio(model, "cpu")
    trio.compare(input_ids=trio.tokens * RIGHT)
    for seen in (RIGHT, RIGHT.flip(1)):
        trio.compare(attention_mask=seen.long(), labels=trio.tokens.masked_fill(~seen, -100))

    def generated(model):
        settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(trio.tokens, attention_mask=RIGHT.flip(1).long(), **settings).logits

    try:
        generated(trio.eager)
    except Exception:
        return
    trio.compare(generated)
