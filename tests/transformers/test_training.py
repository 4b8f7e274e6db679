"""What people train with, each beside the model that is not optimized: the `Trainer`, peft, DDP and FSDP2."""

import copy
import json
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

import tilewright.transformers as twt  # noqa: E402

from support.attention import error  # noqa: E402
from support.ranks import two_ranks  # noqa: E402
from support.tiny_models import MODELS, fused_calls, layers_of, tiny_model  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing:FutureWarning")  # 5.17 has no other name.

STEPS = 4
LANGUAGE_MODELS = [name for name in MODELS if name != "vit"]


def examples():
    """Returns sequences of uneven lengths, whose first two tokens have no label."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 50, (length,), generator=generator) for length in (12, 5, 9, 12, 7, 4, 11, 8)]
    return [{"input_ids": x, "labels": x.masked_fill(torch.arange(len(x)) < 2, -100)} for x in rows]


def padded(chosen):
    def stacked(name, filler):
        return torch.nn.utils.rnn.pad_sequence([x[name] for x in chosen], batch_first=True, padding_value=filler)

    tokens = stacked("input_ids", 0)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": stacked("labels", -100)}


def trainer_of(model, folder, device="cpu", compute_metrics=None, **changes):
    """Plain SGD shows a gradient's scale, which Adam would hide."""
    settings = {"max_steps": STEPS, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 3}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"use_cpu": device == "cpu", "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments(folder, **settings | changes)
    return transformers.Trainer(model, arguments, padded, examples(), examples(), compute_metrics=compute_metrics)


def flat(model):
    return torch.cat([x.detach().flatten().double().cpu() for x in model.parameters()])


def trained(model, folder, **changes):
    """Returns the loss of each step and then of an evaluation, and the change in the weights."""
    start, trainer = flat(model), trainer_of(model, folder, **changes)
    trainer.train()
    losses = [x["loss"] for x in trainer.state.log_history if "loss" in x]
    return [*losses, trainer.evaluate()["eval_loss"]], flat(model) - start


def optimized(model):
    model = copy.deepcopy(model)
    assert twt.optimize_(model).replaced
    return model


def assert_trains_alike(ours, eager, folder, monkeypatch, tolerance=1e-4, **changes):
    served = fused_calls(monkeypatch)
    (our_losses, our_change), (losses, change) = (trained(x, folder, **changes) for x in (ours, eager))
    assert all(served.count(layer) >= STEPS for layer in layers_of(ours))
    assert our_losses == pytest.approx(losses, rel=tolerance)
    assert error(our_change, change) < 10 * tolerance


def checkpointing(reentrant):
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}


SETTINGS = {
    "plain": {},
    "accumulation": {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2},
    "autocast": {"bf16": True, "tolerance": 5e-3},
    "reentrant checkpoints": checkpointing(True),
    "checkpoints": checkpointing(False),
    "checkpoints under autocast": checkpointing(False) | {"bf16": True, "tolerance": 5e-3},
    "label smoothing": {"label_smoothing_factor": 0.2},
    "AdamW with clipping": {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "max_grad_norm": 1, "tolerance": 1e-3},
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    "name", [x if x == "llama" else pytest.param(x, marks=pytest.mark.exhaustive) for x in LANGUAGE_MODELS]
)
def test_the_trainer(name, settings, tmp_path, monkeypatch):
    dropouts = ("attention_probs_dropout_prob", "hidden_dropout_prob") if name == "bert" else ()
    dropouts += ("attn_pdrop", "resid_pdrop", "embd_pdrop") if name == "gpt2" else ()
    model = tiny_model(name, **dict.fromkeys(dropouts, 0.0))
    assert_trains_alike(optimized(model), model, tmp_path, monkeypatch, **SETTINGS[settings])


def test_metrics_get_the_logits(tmp_path):
    def predictions(model):
        seen = []
        trainer = trainer_of(model, tmp_path, "cpu", lambda x: seen.append(x) or {"count": len(x.predictions)})
        assert trainer.evaluate()["eval_count"] == len(examples())
        logits = torch.from_numpy(seen[0].predictions)
        return torch.cat([row[: len(x["input_ids"])] for row, x in zip(logits, examples(), strict=True)])

    model = tiny_model("llama")
    assert error(predictions(optimized(model)), predictions(model).double()) < 1e-5


def test_training_resumes_from_a_checkpoint(tmp_path, monkeypatch):
    model, settings = tiny_model("llama"), {"optim": "adamw_torch", "learning_rate": 1e-3}
    whole, resumed = optimized(model), optimized(model)
    trainer_of(whole, tmp_path, save_strategy="steps", save_steps=2, **settings).train()
    served = fused_calls(monkeypatch)
    trainer_of(resumed, tmp_path, **settings).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert served.count(layers_of(resumed)[0]) == STEPS - 2
    assert error(flat(resumed) - flat(model), flat(whole) - flat(model)) < 1e-3


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe"])
def test_save_pretrained_writes_the_same_files(name, tmp_path):
    model = tiny_model(name, tie_word_embeddings=True)
    optimized(model).save_pretrained(tmp_path / "ours")
    model.save_pretrained(tmp_path / "eager")
    ours, eager = ({x.name: x.read_bytes() for x in (tmp_path / which).iterdir()} for which in ("ours", "eager"))
    assert ours == eager
    assert json.loads(ours["config.json"])["architectures"] == [type(model).__name__]


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    vars(config).update(settings)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    "settings", ["plain", pytest.param("autocast", marks=pytest.mark.exhaustive), "reentrant checkpoints"]
)
@pytest.mark.parametrize("optimizes_first", [True, False])
def test_lora_in_either_order(optimizes_first, settings, tmp_path, monkeypatch):
    model = tiny_model("llama")
    ours = with_lora(optimized(model)) if optimizes_first else optimized(with_lora(copy.deepcopy(model)))
    changes = SETTINGS[settings] | {"learning_rate": 0.02}
    assert_trains_alike(ours, with_lora(model), tmp_path, monkeypatch, **changes)


@pytest.mark.gpu
@pytest.mark.parametrize("adapted", [copy.deepcopy, pytest.param(with_lora, marks=pytest.mark.exhaustive)])
def test_the_trainer_under_autocast_on_a_gpu(adapted, tmp_path, monkeypatch):
    model = adapted(tiny_model("llama"))
    assert_trains_alike(optimized(model), model, tmp_path, monkeypatch, device="cuda", **SETTINGS["autocast"])


def test_trained_adapters_are_saved_and_merged(tmp_path):
    ours, tokens = optimized(with_lora(tiny_model("llama"), modules_to_save=["lm_head"])), padded(examples()[:1])
    trained(ours, tmp_path, learning_rate=0.02)
    ours.eval().save_pretrained(tmp_path / "adapter")
    loaded = type(ours).from_pretrained(tiny_model("llama"), tmp_path / "adapter")
    with torch.no_grad():
        expected = loaded(**tokens).loss.item()
        assert ours(**tokens).loss.item() == pytest.approx(expected, rel=1e-5)
        assert ours.merge_and_unload()(**tokens).loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.exhaustive
def test_two_ranks_of_ddp_and_fsdp2_match_eager(tmp_path):
    for runs in two_ranks(Path(__file__).with_name("distributed_training.py"), tmp_path):
        assert len(runs) == 8
        for name, run in runs.items():
            assert run["ours"] == pytest.approx(run["eager"], rel=5e-3 if "bfloat16" in name else 1e-5), name
            assert run["ours"][-1] < 0.9 * run["ours"][0], name
            assert run["fused layers"] >= 2 * len(run["ours"]), name
