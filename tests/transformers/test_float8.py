"""`optimize_(model, float8=True)`. Run the training with `-m exhaustive -s` to see its losses."""

from pathlib import Path

import pytest
import torch
import transformers

import tilewright.transformers as twt

from support.attention import error
from support.tiny_models import Trio, tiny_model

STEPS, WINDOW, BATCH, LENGTH = 300, 50, 16, 256


@pytest.mark.parametrize(
    "name", ["llama", *[pytest.param(x, marks=pytest.mark.exhaustive) for x in ("gemma2", "gpt2", "bert")]]
)
def test_the_loss_and_the_gradients_are_those_of_float8(device, name):
    trio = Trio(tiny_model(name, intermediate_size=128), device, torch.bfloat16, float8=True)
    assert not any("float8" in name for name in trio.report.skipped)

    def outcome(model):
        loss = model(**trio.batch(model)).loss
        loss.backward()
        return loss.item(), torch.cat([x.grad.flatten().double() for x in model.parameters()])

    (loss, gradient), (_, usual), (exact_loss, exact) = map(outcome, trio)
    assert loss == pytest.approx(exact_loss, rel=0.01)
    assert 2 * error(usual, exact) < error(gradient, exact) < 0.25


def test_the_report_says_what_stays_in_16_bits():
    skipped = twt.optimize_(tiny_model("llama"), float8=True).skipped
    assert "gate has a width of 32" in skipped["model.layers.0.mlp.gate_proj (in float8)"]


def train(text, dtype, float8):
    """Returns the mean loss of each window of steps, and then the loss on text that was held out."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=256, num_key_value_heads=4, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).to("cuda", dtype)
    assert not any("float8" in name for name in twt.optimize_(model, float8=float8).skipped)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 30, STEPS)

    def loss_of(tokens):
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.float32):
            return model(tokens, labels=tokens).loss

    held_out = 4 * BATCH * LENGTH
    examples, losses = text[held_out:].unfold(0, LENGTH, 1), []
    for starts in torch.randint(len(examples), (STEPS, BATCH)).cuda():
        (loss := loss_of(examples[starts])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        return [
            *torch.stack(losses).view(-1, WINDOW).mean(1).tolist(),
            loss_of(text[:held_out].view(-1, LENGTH)).item(),
        ]


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_on_the_manual_stays_within_a_percent_of_bfloat16(dtype):
    pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    text = torch.tensor(list(b"".join(x.read_bytes() for x in pages)), device="cuda")
    usual, found = train(text, dtype, False), train(text, dtype, True)
    for name, losses in ("bfloat16", usual), ("float8", found):
        print(f"\n{name:8} with weights in {dtype}:", *(f"{x:.4f}" for x in losses))
    assert usual[-2] < 0.7 * usual[0]
    assert found != usual
    assert found == pytest.approx(usual, rel=0.01)
