"""Hugging Face models with random weights, and their steps."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.libraries import PyTorch

NEEDS = ("torch", "transformers")

# Two right runs differ by their roundings, which add up through the layers.
MOST_DISTANCE = {"bfloat16": 1 / 8, "float32": 1e-3}


class Family(NamedTuple):
    """A model's class, its settings, and the sequences and tokens of a batch. The host's are `toy` in size."""

    model: str
    settings: dict[str, Any]
    batch: tuple[int, int]
    toy: dict[str, Any]


_TOY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
_TOY_BATCH = 2, 16

FAMILIES = {
    "gpt2": Family(
        "GPT2LMHeadModel",
        {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        (16, 1024),
        {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0},
    ),
    "bert": Family(
        "BertForMaskedLM", {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}, (64, 512), _TOY
    ),
    "llama": Family(  # these are the dimensions of Llama 3.2 1B
        "LlamaForCausalLM",
        {
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 128256,
            "tie_word_embeddings": True,
        },
        (4, 2048),
        _TOY | {"num_key_value_heads": 1},
    ),
}


def taken_over(library: PyTorch, force: bool = False) -> Any:
    """Returns the takeover of the library's device, for a `with` block."""
    return importlib.import_module("tilewright.torch").use(device=library.device, force=force)


def model_class(family: str) -> Any:
    """Imports the model's class, which takes seconds."""
    return getattr(importlib.import_module("transformers"), FAMILIES[family].model)


def build(library: PyTorch, family: str) -> tuple[Any, Any]:
    """Returns the model on the library's device and in its dtype, and a batch of tokens."""
    torch, made, (_, settings, batch, toy) = library.torch, model_class(family), FAMILIES[family]
    config = made.config_class(**(settings if library.on_gpu else settings | toy), use_cache=False)
    torch.manual_seed(0)
    with torch.device(library.device):
        model, tokens = made(config), torch.randint(config.vocab_size, batch if library.on_gpu else _TOY_BATCH)
    return model.to(getattr(torch, library.dtype)), tokens


class Inference:
    """A call gives the logits of the batch."""

    def __init__(self, torch: Any, model: Any, tokens: Any) -> None:
        self.torch, self.model, self.tokens = torch, model.eval(), tokens

    def __call__(self) -> Any:
        with self.torch.no_grad():
            return self.model(input_ids=self.tokens).logits


class Decoding:
    """A call gives the logits after one more token. The first call reads a prompt."""

    def __init__(self, torch: Any, model: Any, tokens: Any, prompt: int) -> None:
        self.torch, self.model, self.cache = torch, model.eval(), None
        self.pieces = iter([tokens[:, :prompt], *tokens[:, prompt:].split(1, dim=1)])

    def __call__(self) -> Any:
        with self.torch.no_grad():
            output = self.model(input_ids=next(self.pieces), past_key_values=self.cache, use_cache=True)
        self.cache = output.past_key_values
        return output.logits


class Training:
    """A call takes a step of AdamW on the batch, and gives its loss."""

    def __init__(self, torch: Any, model: Any, tokens: Any) -> None:
        self.model, self.tokens = model.train(), tokens
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        self.losses: list[Any] = []

    def loss(self) -> Any:
        """Returns the loss of the weights as they are."""
        return self.model(input_ids=self.tokens, labels=self.tokens).loss

    def __call__(self) -> Any:
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())
        return self.losses[-1]

    def mean_gradients(self) -> list[Any]:
        """Returns the optimizer's running means, which after one step are a multiple of its gradients."""
        return [state["exp_avg"] for state in self.optimizer.state.values()]

    def resident_bytes(self) -> int:
        """Returns the bytes that it holds between steps."""
        states = [x for state in self.optimizer.state.values() for x in state.values()]
        return sum(x.nbytes for x in (*self.model.parameters(), *self.model.buffers(), *states))


def distance(library: PyTorch, case: str, ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """Returns the norm of the tensors' difference over that of `theirs`, and refuses more than rounding explains."""
    norm = library.torch.linalg.vector_norm
    apart, size = (
        sum(float(norm(x, dtype=library.torch.float32)) ** 2 for x in tensors) ** 0.5
        for tensors in ((x - y for x, y in zip(ours, theirs, strict=True)), theirs)
    )
    if not apart <= (limit := MOST_DISTANCE[library.dtype]) * size:  # in this form a NaN fails
        raise WrongResultError(
            f"{case}: the result is wrong; it is {apart:.3g} from eager's, and the limit is {limit * size:.3g}"
        )
    return float(apart / size)
