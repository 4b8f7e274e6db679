"""Reads what `generate` hands to its loop, and says why ours cannot serve it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import DynamicCache

from tilewright.torch.blocks.choosing import Rules
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.proofs.probe import Unproved
from tilewright.transformers.proofs.recognition import CACHE_NAMES

# The loop applies these in this order.
_PENALTY, _MIN_LENGTH, _MIN_NEW, _TEMPERATURE, _TOP_K, _TOP_P, _MIN_P = _PROCESSORS = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
)
_PAD = "_pad_token_tensor"  # Here `generate` leaves the pad token, which is the first end token if none was given.
_KNOWN_INPUTS = "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", "tokenizer"


class Request(NamedTuple):
    """One call of `generate`.

    Attributes:
        tokens, config, inputs: The prompts, the generation config and the model's other arguments.
        cache_name: The name among `inputs` of the empty cache that `generate` has made.
        length, lengths: How long the prompts are with their padding, and how long each is without it.
        steps: The most tokens to add.
        ends: The tokens that end a sequence.
        penalizer: Any processor of the repetition penalty.
    """

    tokens: Tensor
    config: Any
    inputs: dict[str, Any]
    streamer: Any
    cache_name: str
    length: int
    lengths: list[int]
    steps: int
    rules: Rules
    ends: list[int]
    penalizer: Any

    @property
    def cache(self) -> Any:
        return self.inputs[self.cache_name]

    @property
    def longest(self) -> int:
        return max(self.lengths)

    def wants(self, output: str) -> bool:
        """Takes "scores" or "logits"."""
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{output}"))

    def seen(self, logits: Tensor) -> Tensor | None:
        """Returns which tokens of the prompts get the penalty. Versions of transformers differ about padding."""
        if self.rules.penalty == 1:
            return None
        return self.penalizer(self.tokens.to(logits.device), torch.ones_like(logits, dtype=torch.float64)) != 1


def read_request(
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Request:
    """Takes the arguments of transformers' own loop."""
    config = generation_config
    if synced_gpus:
        raise Unproved("its processes take each step together (synced_gpus)")
    if config.prefill_chunk_size is not None:
        raise Unproved("it reads its prompts in chunks")
    if config.is_assistant:
        raise Unproved("it assists another model")
    for output in ("attentions", "hidden_states", *["scores"] * bool(config.do_sample)):
        if config.return_dict_in_generate and getattr(config, f"output_{output}"):
            raise Unproved(f"it was asked for output_{output}{' while sampling' * (output == 'scores')}")
    for name, value in inputs.items():
        is_off = value is None or (value is False and name.startswith("output_")) or (type(value) is dict and not value)
        if not (is_off or name in _KNOWN_INPUTS or name in CACHE_NAMES):
            raise Unproved(f"it was given {name}")
    cache_name = _cache_name(inputs)
    length, lengths = _lengths(input_ids, inputs)
    most, ends = _limits(stopping_criteria)
    processors = _by_kind(logits_processor, bool(config.do_sample))
    rules = _rules(processors, config, input_ids.shape[1], ends)
    steps, penalizer = max(most - input_ids.shape[1], 1), processors.get(_PENALTY)
    return Request(input_ids, config, inputs, streamer, cache_name, length, lengths, steps, rules, ends, penalizer)


def _cache_name(inputs: dict[str, Any]) -> str:
    name = next((name for name in CACHE_NAMES if inputs.get(name) is not None), None)
    if name is None or not inputs.get("use_cache"):
        raise Unproved("use_cache is off")
    if getattr(cache := inputs[name], "_is_user_defined", False):
        raise Unproved("it was given a cache")
    if type(cache) is not DynamicCache or cache.offloading:
        raise Unproved("it was given a cache_implementation")
    return name


def _lengths(tokens: Tensor, inputs: dict[str, Any]) -> tuple[int, list[int]]:
    embedded, mask, positions = map(inputs.get, ("inputs_embeds", "attention_mask", "position_ids"))
    batch, length = (tokens if embedded is None else embedded).shape[:2]
    if not batch * length or (tokens if embedded is None else embedded[..., 0]).dim() != 2:
        raise Unproved("its prompts are empty, or are no batch of sequences")
    if mask is not None and mask.shape != (batch, length):
        raise Unproved("its attention_mask does not have the prompts' shape")
    seen = np.ones((batch, length), bool) if mask is None else mask.bool().numpy(force=True)
    if not seen[:, -1].all() or (seen[:, :-1] > seen[:, 1:]).any():
        raise Unproved("its prompts are not padded on the left alone")
    if positions is None or positions.shape not in ((batch, length), (1, length)):
        raise Unproved("it has no position for each token")
    if (positions.numpy(force=True) + 1 != seen.cumsum(1))[seen].any():
        raise Unproved("its position_ids do not count the tokens")
    return length, seen.sum(1).tolist()


def _limits(criteria: Any) -> tuple[int, list[int]]:
    """Returns the greatest length, and the end tokens."""
    lengths, ends = [], []
    for criterion in criteria:
        if type(criterion) is transformers.MaxLengthCriteria:
            lengths.append(criterion.max_length)
        elif type(criterion) is transformers.EosTokenCriteria:
            ends += criterion.eos_token_id.flatten().tolist()
        else:
            raise Unproved(f"it has the stopping criterion {type(criterion).__name__}")
    if not lengths or type(criteria) is not transformers.StoppingCriteriaList:
        raise Unproved("its stopping criteria have no greatest length")
    return min(lengths), ends


def _by_kind(processors: Any, samples: bool) -> dict[type, Any]:
    """A `min_p` of 0, which some checkpoints have, keeps every token."""
    kinds = iter(_PROCESSORS if samples else _PROCESSORS[:3])
    for processor in processors:
        keeps_one = getattr(processor, "min_tokens_to_keep", 1) == 1
        is_usual = keeps_one and getattr(processor, "filter_value", -math.inf) == -math.inf
        if type(processor) not in kinds or not is_usual or vars(processor).get("min_p"):
            raise Unproved(f"it has the logits processor {type(processor).__name__}")
    return {type(processor): processor for processor in processors}


def _rules(processors: dict[type, Any], config: Any, length: int, ends: list[int]) -> Rules:
    least = [0]
    for kind in processors.keys() & {_MIN_LENGTH, _MIN_NEW}:
        if set((x := processors[kind]).eos_token_id.flatten().tolist()) != set(ends):
            raise Unproved("its least length is for other tokens than those that end a sequence")
        least.append((x.min_length if kind is _MIN_LENGTH else x.prompt_length_to_skip + x.min_new_tokens) - length)
    pad = vars(config).get(_PAD)
    if ends and (pad is None or pad.numel() != 1):
        raise Unproved("it has end tokens, but not one token to pad with")
    fields = {"temperature": _TEMPERATURE, "top_p": _TOP_P, "penalty": _PENALTY, "top_k": _TOP_K}
    given = {name: getattr(processors[kind], name) for name, kind in fields.items() if kind in processors}
    return Rules(bool(config.do_sample), **given, least=max(least), pad=int(pad) if ends else 0)
