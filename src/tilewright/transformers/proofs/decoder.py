"""Proves what a language model does around its layers, for the prompts and in a decoding step."""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import AttentionMaskInterface, DynamicCache, PreTrainedConfig, PreTrainedModel

from tilewright.arrays.frameworks.pytorch_private import BUFFERS, PARAMETERS
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.masks import mask_by_rules
from tilewright.transformers.modules import (
    Module,
    named_arguments,
    original_class,
    parameter_names,
    with_implementation,
)
from tilewright.transformers.proofs import leaves
from tilewright.transformers.proofs.leaves import LinearAt, NormAt
from tilewright.transformers.proofs.probe import Probe, Unproved, agree, copy_of, probing, require_plain
from tilewright.transformers.proofs.recognition import CACHE_NAMES

_PROBING = "tilewright_decoder_probe"  # This names an attention implementation, whose mask function is the trial's.
_BATCH, _PAST, _TOKENS = 2, 5, 7
_VAST = 1e12
_OF_TOKENS = "_token_id", "_token_index"
_FURTHER_OUTPUTS = {"output_hidden_states", "output_router_logits", "output_attentions", "_output_attentions"}
_OF_MASKS = "batch_size", "q_length", "kv_length", "q_offset", "kv_offset", "mask_function", "attention_mask", "device"

_trial: contextvars.ContextVar["_Trial"] = contextvars.ContextVar("trial")


class TablesAt(NamedTuple):
    """A call of a rotary embedding, with these arguments after the hidden states and the positions."""

    path: str
    others: tuple[tuple[str, str], ...]


class LayerAt(NamedTuple):
    """A layer whose token sees the last `window` tokens, or all. `others` are its further arguments."""

    path: str
    tables: TablesAt | None
    window: int | None
    others: dict[str, Any]


class DecoderAt(NamedTuple):
    """The logits are `cap * tanh(multiplier * head(norm(x)) / cap)`, or have no cap.

    The first layer's input is `scale` times the result of `embedding`, plus the position's row of any `places`. If
    it `takes_embeddings`, the caller's `inputs_embeds` stand for that result.
    """

    embedding: str
    scale: float
    places: str | None
    layers: tuple[LayerAt, ...]
    norm: NormAt | None
    head: LinearAt
    multiplier: float
    cap: float | None
    takes_embeddings: bool = False


def recognize_decoder(model: Module, is_layer: Callable[[Module], bool]) -> DecoderAt:
    """The layers are stubs, which have proofs of their own."""
    with probing():
        found = _Trial(model, is_layer, _PAST).decoder()
        if _Trial(model, is_layer, 0).decoder() != found:
            raise Unproved("it treats its prompts in another way than its later tokens")
    with contextlib.suppress(Unproved), probing():
        is_same = _Trial(model, is_layer, 0, is_embedded=True).decoder()._replace(embedding=found.embedding) == found
        return found._replace(takes_embeddings=is_same)
    return found


def embedding_scale(module: Module, dtype: Any) -> float:
    """Returns the number by which a proved embedding multiplies its rows. Some round it to the weight's dtype."""
    if original_class(module).forward is torch.nn.Embedding.forward:
        return 1.0
    return float(_embedded(module, torch.ones((1, 1), dtype=dtype, device="cpu")))


def _embedded(module: Module, weight: Tensor) -> Tensor:
    """Returns what the embedding gives for each token, if its weight were this one on the host."""
    twin = copy_of(module)
    twin.padding_idx, vars(twin)[PARAMETERS]["weight"] = None, weight
    vars(twin)[BUFFERS].update((name, x.cpu()) for name, x in module.named_buffers())
    return twin.forward(torch.arange(len(weight), device="cpu")[None])[0]


def _ratio(found: Tensor, given: Tensor) -> float:
    ratio = float(found.flatten()[0] / given.flatten()[0])
    return 1.0 if abs(ratio - 1) < 1e-7 else float(f"{ratio:.12g}")


class _Trial:
    """One call of a copy of the model, on a left-padded batch whose cache has `past` tokens."""

    def __init__(self, model: Module, is_layer: Callable[[Module], bool], past: int, is_embedded: bool = False) -> None:
        self._past, self._is_embedded = past, is_embedded
        self._model, self._is_layer, self._probe = model, is_layer, Probe(leaves.activation_of)
        self._width = model.get_input_embeddings().weight.shape[1]
        # The last tokens are those that a model may treat in a way of its own, such as the one for an image.
        special = [x for name, x in vars(model.config).items() if type(x) is int and name.endswith(_OF_TOKENS)]
        count = _BATCH * (_PAST + 1)
        self._tokens = torch.tensor([*range(1, count + 1), *special][-count:]).view(-1, _BATCH).T.contiguous()
        self._padding = (torch.arange(_PAST + 1) >= torch.arange(_BATCH)[:, None]).long()
        self._positions = (self._padding.cumsum(1) - 1).clamp(min=0)
        self._cache = DynamicCache()
        self._calls: list[tuple[str, Any, Tensor, Tensor]] = []  # Each has a kind, a part, an input and a result.
        self._made: dict[int, tuple[Tensor, Any]] = {}  # This has each mask and table, and its meaning, by its id.

    def decoder(self) -> DecoderAt:
        logits = self._run()
        kinds = [call[0] for call in self._calls if call[0] not in ("embedding", "places")]
        found = {kind: call for kind, *call in self._calls}
        chain = self._calls[len(self._calls) - len(kinds) :]
        if kinds != ["layer"] * kinds.count("layer") + ["norm"] * ("norm" in kinds) + ["head"] or "layer" not in kinds:
            raise Unproved("it is not an embedding, layers, a norm and a head")
        if len(chain) + ("places" in found) + 1 != len(self._calls) or any(x[0] not in kinds for x in chain):
            raise Unproved("it does not embed its tokens once, before its layers")

        embedded, (places, _, placed) = found["embedding"][2], found.get("places", (None, None, 0))
        scale = _ratio(chain[0][2] - placed, embedded)
        given = [embedded * scale + placed, *(call[3] for call in chain[:-1])]
        if not all(agree(call[2], x) for call, x in zip(chain, given, strict=True)):
            raise Unproved("it changes the hidden states between its layers")

        x = chain[-1][3].flatten()
        multiplier, largest = _ratio(logits.flatten()[:1], x), float(logits.max())
        cap = largest if largest < _VAST * abs(multiplier) / 2 else None
        expected = x * multiplier if cap is None else cap * torch.tanh(x * multiplier / cap)
        if logits.shape != chain[-1][3].shape or not torch.allclose(logits.flatten().double(), expected, 1e-6, 0):
            raise Unproved("its logits are not its head's, with any scale and soft cap")
        layers = tuple(call[1] for call in chain if call[0] == "layer")
        norm = found["norm"][0] if "norm" in found else None
        return DecoderAt(found["embedding"][0], scale, places, layers, norm, chain[-1][1], multiplier, cap)

    def _run(self) -> Tensor:
        twin = copy_of(self._model, self._stub_or_refusal)
        for each in twin.modules():
            if isinstance(vars(each).get("config"), PreTrainedConfig):
                each.config = _for_probe(each.config)
        for number in range(sum(map(self._is_layer, self._model.modules())) if self._past else 0):
            self._cache.update(*torch.zeros(2, _BATCH, 1, _PAST, 1), number)
        names = parameter_names(original_class(twin))
        offered = {"attention_mask": self._padding, "position_ids": self._positions, "use_cache": True}
        offered[next(name for name in CACHE_NAMES if name in names)] = self._cache
        offered |= {"next_sequence_length": 1 if self._past else None, "is_first_iteration": not self._past}
        if self._is_embedded:
            offered["inputs_embeds"] = self._note("embedding", "", self._tokens)
        token = _trial.set(self)
        try:
            inputs = twin.prepare_inputs_for_generation(self._tokens, **offered)
            return twin.forward(**{name: _on_host(x) for name, x in inputs.items()}, return_dict=True).logits
        finally:
            _trial.reset(token)

    def _stub_or_refusal(self, path: str, module: Module) -> Callable[..., Any] | None:
        """A part that the trial never calls, such as a vision tower, is no obstacle."""
        try:
            return self._stub(path, module)
        except Unproved as reason:
            return functools.partial(_refuse, str(reason))

    def _stub(self, path: str, module: Module) -> Callable[..., Any] | None:
        if module is not self._model.get_input_embeddings() or "forward" in vars(module):
            require_plain(module, path)  # A guard does not tell one hook from another, so each call looks at those.
        if isinstance(module, PreTrainedModel):
            return None
        if self._is_layer(module):
            return functools.partial(self._layer, path, module)
        if module is self._model.get_output_embeddings():
            return functools.partial(self._head, leaves.recognize_linear(module, path))
        if isinstance(module, torch.nn.Embedding):
            return self._embedding(path, module)
        if leaves.is_norm(module):
            return functools.partial(self._note, "norm", leaves.recognize_norm(module, path))
        if "position_ids" in parameter_names(original_class(module)) and not any(True for _ in module.parameters()):
            return functools.partial(self._rotary, path, module)
        if leaves.is_linear(module) or any(True for _ in module.parameters(recurse=False)):
            raise Unproved(f"{path} is not part of a fused layer")
        return None

    def _note(self, kind: str, part: Any, x: Tensor, result: Tensor | None = None) -> Tensor:
        result = self._probe.random(*x.shape[:2], self._width).double() if result is None else result
        self._calls.append((kind, part, x.clone(), result))
        return result.clone()

    def _embedding(self, path: str, module: Module) -> Callable[[Tensor], Tensor]:
        is_of_tokens, weight = module is self._model.get_input_embeddings(), self._probe.random(_TOKENS, 3).double()
        scale = embedding_scale(module, weight.dtype) if is_of_tokens else 1.0
        if module.max_norm is not None or not agree(_embedded(module, weight), weight * scale):
            raise Unproved(f"{path} does not just look up its rows")

        def forward(indices: Tensor) -> Tensor:
            if not torch.equal(indices, (self._tokens if is_of_tokens else self._positions)[:, self._past :]):
                raise Unproved(f"{path} looks up neither the tokens nor their positions")
            return self._note("embedding" if is_of_tokens else "places", path, indices)

        return forward

    def _head(self, linear: LinearAt, x: Tensor) -> Tensor:
        sizes = torch.logspace(-1, 1, 25, _VAST, dtype=torch.float64)
        sizes = torch.cat([sizes, torch.linspace(0.1, 100, 30)])
        return self._note("head", linear, x, torch.stack([sizes, -sizes])[:, None])

    def _rotary(self, path: str, module: Module, *args: Any, **keywords: Any) -> tuple[Tensor, ...]:
        given = named_arguments(module, args, keywords)
        del given[parameter_names(original_class(module))[0]]
        is_usual = torch.equal(given.pop("position_ids"), self._positions[:, self._past :])
        if not is_usual or not all(type(x) is str for x in given.values()):
            raise Unproved(f"{path} is given more than the tokens' positions")
        tables = tuple(self._probe.random(_BATCH, 1, 2) for _ in range(2))
        return tuple(self._make(x, (TablesAt(path, tuple(given.items())), i)) for i, x in enumerate(tables))

    def mask(self, **keywords: Any) -> Tensor:
        """Stands for the mask function."""
        rules = mask_by_rules(*(keywords[name] for name in _OF_MASKS))
        if not (rules and rules.causal and rules.boundaries is rules.kv_lengths is None and rules.padding is not None):
            raise Unproved("its mask is not causal, with any sliding window")
        if not torch.equal(rules.padding.bool(), self._padding.bool()):
            raise Unproved("it changes the attention mask")
        return self._make(self._probe.random(_BATCH, 1, 1, _PAST + 1), rules.window and rules.window[0] + 1)

    def _make(self, x: Tensor, meaning: Any) -> Tensor:
        self._made[id(x)] = x, (meaning, x.clone())
        return x

    def _meaning(self, x: Any) -> Any:
        meaning, was = self._made.get(id(x), (None, (None, None)))[1]
        if was is None or not torch.equal(x, was):
            raise Unproved("it makes its layers' masks or rotary tables in its own way")
        return meaning

    def _layer(self, path: str, module: Module, *args: Any, **keywords: Any) -> Tensor:
        given = named_arguments(module, args, keywords)
        x, window = given.pop(parameter_names(original_class(module))[0]), self._meaning(given.pop("attention_mask"))
        if [cache for name in CACHE_NAMES if (cache := given.pop(name, None)) is not None] != [self._cache]:
            raise Unproved(f"{path} is not given the cache")
        tables = [self._meaning(each) for each in given.pop("position_embeddings", None) or ()]
        if tables and tables != [(tables[0][0], i) for i in range(2)]:
            raise Unproved("it mixes its rotary tables")
        others = {name: each for name, each in given.items() if name != "position_ids"}
        return self._note("layer", LayerAt(path, tables[0][0] if tables else None, window, others), x)


def _refuse(reason: str, *_: Any, **__: Any) -> NoReturn:
    raise Unproved(reason)


def _for_probe(config: Any) -> Any:
    attributes = vars(config := with_implementation(config, _PROBING))
    attributes.update(dict.fromkeys(attributes.keys() & _FURTHER_OUTPUTS, False))
    attributes.update({name: _for_probe(x) for name, x in attributes.items() if isinstance(x, PreTrainedConfig)})
    return config


def _on_host(x: Any) -> Any:
    """`prepare_inputs_for_generation` moves its results to the model's device."""
    return x.cpu() if torch.is_tensor(x) else x


AttentionMaskInterface.register(_PROBING, lambda **keywords: _trial.get().mask(**keywords))
