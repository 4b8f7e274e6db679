"""Small Hugging Face models train under the takeover as they do without it."""

import contextlib

import pytest
import torch

import tilewright.torch

transformers = pytest.importorskip("transformers")

VOCABULARY = 101
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": VOCABULARY}


def model_of(family):
    torch.manual_seed(0)
    if family == "gpt2":
        config = transformers.GPT2Config(
            **SIZES, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0
        )
        return transformers.GPT2LMHeadModel(config)
    if family == "bert":
        still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, intermediate_size=64, **still))
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=64, num_key_value_heads=1))


def losses(model, steps, around_forward=contextlib.nullcontext):
    ids = torch.randint(VOCABULARY, (4, 16), generator=torch.Generator().manual_seed(1)).to(model.device)
    optimizer, history = torch.optim.AdamW(model.train().parameters(), lr=3e-3), []
    for _ in range(steps):
        with around_forward():
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
    return history


@pytest.mark.exhaustive_on_host
def test_fifty_steps_in_bfloat16_follow_eager(device):
    theirs = losses(model_of("gpt2").to(device, torch.bfloat16), 50)
    model = model_of("gpt2").to(device, torch.bfloat16)
    with tilewright.torch.use(device=device, force=True) as report:
        ours = losses(model, 50)
    assert theirs[-1] < theirs[0] / 2
    assert ours == pytest.approx(theirs, rel=2**-5)
    assert report.served["aten::addmm"] == 50 * 8


def test_autocast_with_checkpointing(device):
    def run(model):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return losses(model, 3, lambda: torch.autocast(device, torch.bfloat16))

    theirs, model = run(model_of("llama").to(device)), model_of("llama").to(device)
    with tilewright.torch.use(device=device, force=True) as report:
        ours = run(model)
    assert ours == pytest.approx(theirs, rel=2**-8)
    assert report.served["aten::silu"] == 3 * 2 * 2  # steps, layers, and once more to recompute


@pytest.mark.parametrize(
    "family", ["bert", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("gpt2", "llama"))]
)
def test_every_call_of_a_step_passes_the_check(family, device):
    model = model_of(family).to(device, torch.bfloat16)
    with tilewright.torch.use(device=device, force=True, check=True) as report:
        losses(model, 1)
    assert sum(report.served.values()) > 100
    assert not report.declined.keys() & {"aten::mm", "aten::addmm"}
