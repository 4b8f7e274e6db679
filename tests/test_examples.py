"""Runs the examples."""

import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw
from tilewright import driver
from tilewright.driver import nvrtc

ROOT = Path(__file__).parents[1]
LAYERS = "llama_layer.py", "mixture_of_experts.py"
KERNELS = "first_kernel.py", "tma_swizzle.py", "tma_matmul.py"
ANYWHERE = (
    *LAYERS,
    *KERNELS,
    "llama_layer_jax.py",
    "attention.py",
    "gathering_loader.py",
    "block_scaled_fp8.py",
    "int4_weights.py",
)


def run(path, *arguments):
    result = subprocess.run([sys.executable, path, *arguments], capture_output=True, text=True, cwd=path.parent)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "name",
    [*ANYWHERE, *(pytest.param(x, marks=pytest.mark.hopper, id=f"gpu-{x}") for x in ("cuda_source.py", *ANYWHERE))],
)
def test_an_example_checks_its_result_and_says_so(name):
    assert re.search("right|transposed", run(ROOT / "examples" / name))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_right_on_the_gpus_kernels_too(name, capsys):
    with tw.simulate():
        runpy.run_path(str(ROOT / "examples" / name))
    assert "right" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_distilgpt2_generates_the_same_tokens_under_the_takeover():
    pytest.importorskip("transformers")
    assert "The tokens are right." in run(ROOT / "examples/distilgpt2.py")


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipes", [["fp8"], []], ids=["fp8", "all"])
def test_distilgpt2_keeps_its_perplexity_when_quantized(recipes):
    pytest.importorskip("transformers")
    assert "The perplexities are about right." in run(ROOT / "examples/quantized_perplexity.py", *recipes)


@pytest.mark.exhaustive
def test_the_trainer_fine_tunes_smollm2_through_optimize():
    pytest.importorskip("transformers")
    output = run(ROOT / "examples/fine_tune.py")
    assert "model.layers.* (30): layer of attention and gated MLP" in output
    assert "The answers are right." in output


@pytest.mark.exhaustive
def test_the_chat_streams_eagers_greedy_tokens_from_the_fast_loop(monkeypatch, capsys):
    twt = pytest.importorskip("tilewright.transformers")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["chat.py", "--greedy"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("What is the capital of France?\nAnd of Italy?\n"))
    example = runpy.run_path(str(ROOT / "examples/chat.py"))
    chat, output = example["chat"], capsys.readouterr().out
    assert "Paris" in chat[1]["content"]
    assert all(turn["content"] in output for turn in chat[1::2])
    assert output.count("it took the fast loop") == 2
    ours = [example["reply_to"](chat[:turns]).tolist() for turns in (1, 3)]
    twt.restore_(example["model"])
    assert ours == [example["reply_to"](chat[:turns]).tolist() for turns in (1, 3)]


@pytest.mark.parametrize("provider", ["language", "cuda", "triton"])
def test_a_providers_example_is_chosen(provider):
    if provider == "triton":
        pytest.importorskip("triton")
    output = run(ROOT / "examples" / f"provider_{provider}.py")
    assert "chose" in output
    assert "right" in output or (provider == "cuda" and not driver.device_count())


def test_the_cuda_source_example_compiles():
    source = runpy.run_path(str(ROOT / "examples/cuda_source.py"))["SOURCE"]
    assert "cp.async.bulk.tensor" in nvrtc.compile_source(source, "example.cu", ["-arch=sm_90a"]).ptx
