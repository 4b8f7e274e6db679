"""Hugging Face models with random weights, and their steps."""

import importlib
import importlib.util
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.libraries import PyTorch
from tilewright.bench.results import Losses, Target

NEEDS = ("torch", "transformers")

# Two right runs differ by their roundings, which add up through the layers.
MOST_DISTANCE = {"bfloat16": 1 / 8, "float32": 1e-3}

Batch = dict[str, Any]


def _text(torch: Any, config: Any, shape: Sequence[int]) -> Batch:
    tokens = torch.randint(config.vocab_size, shape)
    return {"input_ids": tokens, "labels": tokens}


def _padded_text(torch: Any, config: Any, shape: Sequence[int]) -> Batch:
    """The examples have uneven lengths and are padded on the right. The first third of each has no label."""
    (count, longest), tokens = shape, torch.randint(config.vocab_size, shape)
    lengths = torch.linspace(longest // 8, longest, count, dtype=torch.float32).long()[:, None]
    is_real, is_prompt = torch.arange(longest) < lengths, torch.arange(longest) < lengths // 3
    labels = tokens.masked_fill(~is_real | is_prompt, _NO_LABEL)
    return {"input_ids": tokens, "attention_mask": is_real.long(), "labels": labels}


def _images(torch: Any, config: Any, shape: Sequence[int]) -> Batch:
    pixels = torch.randn(shape[0], config.num_channels, config.image_size, config.image_size)
    return {"pixel_values": pixels, "labels": torch.randint(config.num_labels, shape[:1])}


class Family(NamedTuple):
    """A model and its batch.

    Attributes:
        model: The name of its class.
        settings: Those of its config.
        shape: The sequences and tokens of a batch, or the number of images.
        toy: The settings that make it small enough for the host.
        batch: The function that makes a batch.
        lora_rank: The rank of the adapters on all its linear layers, if it has any.
        dtype: That of its weights, if not the library's.
        distinct_layers: How many of its first layers include one of every kind.
    """

    model: str
    settings: dict[str, Any]
    shape: tuple[int, ...]
    toy: dict[str, Any]
    batch: Callable[[Any, Any, Sequence[int]], Batch] = _text
    lora_rank: int = 0
    dtype: str | None = None
    distinct_layers: int = 2


def _sizes(hidden: int, inner: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(names, (hidden, inner, layers, heads), strict=True)) | others


_NO_LABEL = -100
_TOY, _TOY_SHAPE = _sizes(32, 64, 1, 2, vocab_size=99), (2, 16)
_TOY_DECODER = _TOY | {"num_key_value_heads": 1, "head_dim": 16}
_TIED = {"tie_word_embeddings": True}

_LLAMA = Family(  # Llama 3.2 1B
    "LlamaForCausalLM",
    _sizes(2048, 8192, 16, 32, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=32768) | _TIED,
    (4, 2048),
    _TOY_DECODER,
)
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
    "vit": Family(
        "ViTForImageClassification", {"num_labels": 1000}, (256,), _sizes(32, 64, 1, 2, image_size=32), _images
    ),
    "llama": _LLAMA,
    "llama8b": _LLAMA._replace(  # Llama 3.1 8B
        settings=_LLAMA.settings | _sizes(4096, 14336, 32, 32, tie_word_embeddings=False)
    ),
    "lora": _LLAMA._replace(shape=(2, 2048), lora_rank=16),
    "padded": _LLAMA._replace(batch=_padded_text),
    "qwen3": Family(  # Qwen3 0.6B
        "Qwen3ForCausalLM",
        _sizes(1024, 3072, 28, 16, num_key_value_heads=8, head_dim=128) | _TIED,
        (2, 4096),
        _TOY_DECODER,
    ),
    "moe": Family(  # Four layers of Qwen3 30B-A3B
        "Qwen3MoeForCausalLM",
        {"num_hidden_layers": 4, "head_dim": 128, "vocab_size": 32000},
        (4, 2048),
        _TOY_DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "gemma3": Family(  # Gemma 3 1B
        "Gemma3ForCausalLM",
        _sizes(1152, 6912, 26, 4, num_key_value_heads=1, head_dim=256, vocab_size=262144, sliding_window=512),
        (3, 1500),
        _TOY_DECODER | {"sliding_window": 8},
        distinct_layers=6,
    ),
    "qwen2": Family(  # Qwen2.5 0.5B
        "Qwen2ForCausalLM",
        _sizes(896, 4864, 24, 14, num_key_value_heads=2) | _TIED,
        (12, 700),
        _TOY_DECODER,
        dtype="float32",
    ),
}


def taken_over(library: PyTorch, force: bool = False) -> Any:
    """Returns the takeover of the library's device, for a `with` block."""
    return importlib.import_module("tilewright.torch").use(device=library.device, force=force)


def model_class(family: str) -> Any:
    """Imports the model's class and all that building it needs, which takes seconds."""
    if FAMILIES[family].lora_rank:
        importlib.import_module("peft")
    return getattr(importlib.import_module("transformers"), FAMILIES[family].model)


def can_build(family: str) -> bool:
    """Says whether the packages beyond `NEEDS` are installed."""
    return not FAMILIES[family].lora_rank or importlib.util.find_spec("peft") is not None


def build(library: PyTorch, name: str, shallow: bool = False, dtype: str | None = None) -> tuple[Any, Batch]:
    """Returns the model on the library's device, and a batch. A `shallow` model has only its distinct layers."""
    torch, made, family = library.torch, model_class(name), FAMILIES[name]
    depth = {"num_hidden_layers": family.distinct_layers} if shallow else {}
    config = made.config_class(**family.settings | (depth if library.on_gpu else family.toy))
    config.use_cache, usual = False, torch.get_default_dtype()
    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, dtype or family.dtype or library.dtype))
    try:
        with torch.device(library.device):
            model = made(config)
            if family.lora_rank:
                peft = importlib.import_module("peft")
                model = peft.get_peft_model(model, peft.LoraConfig(r=family.lora_rank, target_modules="all-linear"))
            return model, family.batch(torch, config, family.shape if library.on_gpu else _TOY_SHAPE)
    finally:
        torch.set_default_dtype(usual)


class Inference:
    """A call gives the logits of the batch."""

    def __init__(self, torch: Any, model: Any, batch: Batch) -> None:
        self.torch, self.model, self.batch = torch, model.eval(), batch

    def __call__(self) -> Any:
        with self.torch.no_grad():
            return self.model(**{name: x for name, x in self.batch.items() if name != "labels"}).logits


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
    """A call takes a step of AdamW on the batch, and gives its loss. On a GPU, float32 weights train under autocast."""

    def __init__(self, torch: Any, model: Any, batch: Batch) -> None:
        self.torch, self.model, self.batch = torch, model.train(), batch
        trained = [x for x in model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
        self._casts = trained[0].is_cuda and trained[0].dtype == torch.float32
        self.losses: list[Any] = []

    def loss(self) -> Any:
        """Returns the loss of the weights as they are."""
        with self.torch.autocast("cuda", self.torch.bfloat16, enabled=self._casts):
            return self.model(**self.batch).loss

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


STEPS: dict[str, Any] = {"train": Training, "infer": Inference}


def microseconds_per_step(library: PyTorch, step: Callable[[], Any], steps: int) -> float:
    """Takes the steps, and times them by the host's clock."""
    library.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    library.synchronize()
    return (time.perf_counter() - start) / steps * 1e6


def compared_losses(ours: Any, theirs: Any) -> Losses:
    """Takes two vectors, each with a run's losses."""
    return Losses(float(theirs[0]), float(theirs[-1]), float((ours.double() - theirs.double()).abs().max()))


def loss_target(losses: Losses, is_narrow: bool) -> Target:
    """Two runs in a narrow dtype may be apart by bfloat16's widest spacing."""
    limit = (2**-7 if is_narrow else 1e-4) * losses.first
    return Target(f"loss within {limit:.1e}", losses.gap <= limit)


def distance(
    library: PyTorch, case: str, ours: Sequence[Any], theirs: Sequence[Any], peer: str = "eager", most: float = 0.0
) -> float:
    """Returns the norm of the tensors' difference over that of `theirs`.

    It refuses more than `most`, and by default more than rounding explains.
    """
    norm = library.torch.linalg.vector_norm
    apart, size = (
        sum(float(norm(x, dtype=library.torch.float32)) ** 2 for x in tensors) ** 0.5
        for tensors in ((x - y for x, y in zip(ours, theirs, strict=True)), theirs)
    )
    if not apart <= (limit := most or MOST_DISTANCE[library.dtype]) * size:  # in this form a NaN fails
        raise WrongResultError(
            f"{case}: the result is wrong; it is {apart:.3g} from {peer}'s, and the limit is {limit * size:.3g}"
        )
    return float(apart / size)
