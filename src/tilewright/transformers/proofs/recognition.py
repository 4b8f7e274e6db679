"""Probes a module that may be a layer, an attention or an MLP, with each kind of arguments that a model gives it."""

import collections
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedConfig

from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.modules import (
    Module,
    captured_output,
    hooks_of,
    original_class,
    parameter_names,
    with_implementation,
)
from tilewright.transformers.proofs import leaves
from tilewright.transformers.proofs.parsing import AttentionCall, Parser
from tilewright.transformers.proofs.probe import Call, Crashed, Probe, Unproved, copy_of, probing, require_plain
from tilewright.transformers.proofs.structure import AttentionAt, CacheUse, Structure

CACHE_NAMES = "cache", "past_key_values", "layer_past"

_PROBING = "tilewright_probe"  # This names an attention implementation, and the attribute of a copy that it calls.
_BATCH, _LENGTH = 2, 3
_NUMBERS = "dropout", "scaling", "softcap", "sliding_window", "is_causal"
_PASSED_ON = "position_ids", "use_cache", "output_attentions"
_OTHER_DTYPES = torch.float16, torch.bfloat16, torch.float64
_TABLE_SHARES = 1, 1 / 2, 1 / 4, 3 / 4  # The rotary tables may have these shares of a head's elements.


def eager_function(module: Module) -> Callable[..., Any] | None:
    """Returns the function that an attention module calls under the "eager" implementation."""
    forward = inspect.unwrap(original_class(module).forward)
    return forward.__globals__.get("eager_attention_forward")  # type: ignore[no-any-return]


def recognize_structure(module: Module, excluded: Collection[str] = (), table_width: int | None = None) -> Structure:
    """Proves what a module computes. The descendants at the `excluded` paths must be called as they are."""
    reasons: list[Unproved] = []
    for width in [table_width] if table_width else _table_widths(module):
        for kept, returns_tuple in _ways_to_keep(module):
            try:
                with probing():
                    return _Trial(module, excluded, width, kept, returns_tuple).structure()
            except Unproved as reason:
                reasons.append(reason)
        if not all(type(reason) is Crashed for reason in reasons):
            break
    raise next((reason for reason in reasons[::-1] if type(reason) is not Crashed), reasons[0])


def _table_widths(module: Module) -> list[int | None]:
    size = next((each.head_dim for each in module.modules() if isinstance(getattr(each, "head_dim", None), int)), None)
    if size is None or "position_embeddings" not in parameter_names(original_class(module)):
        return [None]
    return [int(size * share) for share in _TABLE_SHARES]


def _ways_to_keep(module: Module) -> list[tuple[str | None, bool]]:
    """If a layer cannot be fused whole, its feed-forward module may be called as it is."""
    large = [
        (name, x) for name, x in module.named_children() if not leaves.is_norm(x) and any(True for _ in x.parameters())
    ]
    others = [name for name, x in large if "attention_mask" not in parameter_names(original_class(x))]
    is_layer = len(large) == 2 and len(others) == 1
    return [(None, False), *([(others[0], False), (others[0], True)] if is_layer else [])]


def _input_width(module: Module) -> int:
    """Returns the size that the most linear layers have."""
    layers = [x for x in module.modules() if leaves.is_linear(x) and getattr(x, "weight", None) is not None]
    sizes = [size for x in layers for size in x.weight.shape[:: 1 if hasattr(x, "nf") else -1]]
    return int(collections.Counter(sizes).most_common(1)[0][0])


class _Cache:
    """Stands for a cache that holds one earlier token."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.use: CacheUse | None = None
        self.given: tuple[Tensor, ...] = ()
        self.returned: tuple[Tensor, ...] = ()

    def update(self, k: Tensor, v: Tensor, layer: int, *others: Any, **keywords: Any) -> tuple[Tensor, ...]:
        if self.use is not None or others or keywords.keys() - {"kwargs"}:
            raise Unproved("it updates the cache in its own way")
        with self._probe.unwatched():
            self.use, self.given = CacheUse(layer, bool(keywords)), (k.clone(), v.clone())
            self.returned = tuple(self._probe.random(*x.shape[:2], x.shape[2] + 1, x.shape[3]) for x in (k, v))
            return tuple(x.clone() for x in self.returned)


class _Trial:
    """One copy of the module. The child `kept` is a stub whatever it is, and may return a tuple."""

    def __init__(
        self, module: Module, excluded: Collection[str], table_width: int | None, kept: str | None, returns_tuple: bool
    ) -> None:
        self._excluded, self._table_width, self._kept, self._returns_tuple = excluded, table_width, kept, returns_tuple
        self._probe, self._names = Probe(leaves.activation_of), parameter_names(original_class(module))
        self._captured: set[Any] = set()
        self._mask: Tensor | None = None
        self._cache: _Cache | None = None
        self._has_plain_eager = False
        self._twin = self._probe.disarm(copy_of(module, self._stub))
        self._width = _input_width(module)
        for path, each in self._twin.named_modules():
            if isinstance(vars(each).get("config"), PreTrainedConfig):
                each.config = with_implementation(each.config, _PROBING)
                vars(each)[_PROBING] = functools.partial(self._attend, path)

    def structure(self) -> Structure:
        """A layer must do the same with a mask and without one. It may also be known to update a cache."""
        mask = self._probe.random(_BATCH, 1, _LENGTH, _LENGTH)
        found, use = self._run(mask, None), None
        if any(type(branch.body) is AttentionAt for branch in found.branches):
            if self._run(None, None) != found:
                raise Unproved("what it does depends on whether there is a mask")
            cache = _Cache(self._probe)
            use = cache.use if self._does_the_same(found, mask, cache) else None
        others = _OTHER_DTYPES if self._probe.asked_dtype else ()
        return found._replace(
            unproved_dtypes=frozenset(x for x in others if not self._does_the_same(found, mask, None, x)),
            table_width=self._table_width,
            cache=use,
            has_plain_eager=self._has_plain_eager,
            captured=frozenset(self._captured - {None}),
        )

    def _does_the_same(self, known: Structure, mask: Tensor, cache: _Cache | None, dtype: Any = None) -> bool:
        self._probe.pretended_dtype = dtype
        try:
            with probing():
                return self._run(mask, cache) == known
        except Unproved:
            return False

    def _run(self, mask: Tensor | None, cache: _Cache | None) -> Structure:
        probe, self._mask, self._cache = self._probe, mask, cache
        x, width = probe.random(_BATCH, _LENGTH, self._width), self._table_width
        tables = None if width is None else (probe.random(_BATCH, _LENGTH, width), probe.random(_BATCH, _LENGTH, width))
        offered = {
            "attention_mask": mask,
            "position_embeddings": tables and tuple(table.clone() for table in tables),
            "position_ids": torch.arange(_BATCH * _LENGTH).view(_BATCH, _LENGTH),
            "use_cache": cache is not None,
            **dict.fromkeys(CACHE_NAMES, cache),
        }
        returned = probe.run(self._twin, x, **{name: offered[name] for name in self._names if name in offered})
        return Parser(probe, tables).structure(x, returned)

    def _stub(self, path: str, module: Module) -> Callable[..., Any] | None:
        probe = self._probe
        if path == self._kept:
            stub = probe.stub("module", path)
            return (lambda *args, **keywords: (stub(*args, **keywords), None)) if self._returns_tuple else stub
        if path in self._excluded:
            raise Unproved(f"{path} is excluded")
        self._captured.update(map(captured_output, hooks_of(module)))
        if leaves.is_linear(module):
            linear = leaves.recognize_linear(module, path)
            return probe.stub("linear", linear, linear.outputs)
        require_plain(module, path)
        if leaves.is_norm(module):
            return probe.stub("norm", leaves.recognize_norm(module, path))
        if isinstance(module, torch.nn.Dropout | torch.nn.Identity) or any(module.children()) or module.state_dict():
            return None
        try:
            return probe.stub("activation", leaves.activation_of(copy_of(module)))
        except Unproved:
            return None

    def _attend(
        self, path: str, module: Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **keywords: Any
    ) -> tuple[Tensor, None]:
        probe, cache = self._probe, self._cache
        if attention_mask is not self._mask:
            raise Unproved("it changes the attention mask")
        given = {k: x for k, x in keywords.items() if k in _NUMBERS or (x is not None and k not in _PASSED_ON)}
        sinks = probe.held.get(id(given.pop("s_aux"))) or "" if "s_aux" in given else None
        for name, x in given.items():
            if name not in _NUMBERS or not isinstance(x, int | float | None):
                raise Unproved(f"it passes {name} to the attention function")
        if sinks == "":
            raise Unproved("it computes its attention's sinks")
        with probe.unwatched():
            if cache is not None:
                if cache.use is None or not all(map(torch.equal, (k, v), cache.returned)):
                    raise Unproved("it does not attend to what the cache holds")
                k, v = cache.given
            elif attention_mask is not None:
                self._has_plain_eager = _has_plain_eager(module, q, k, v, attention_mask, keywords)
            output = probe.random(q.shape[0], q.shape[2], q.shape[1], v.shape[3])
            call = AttentionCall(path, q.clone(), k.clone(), v.clone(), tuple(given.items()), sinks)
            probe.calls.append(Call("attention", call, output, output))
            return output.clone(), None


def _has_plain_eager(module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, keywords: dict[str, Any]) -> bool:
    """Compares the model's eager function with the definition, for small scores and for large ones."""
    if (eager := eager_function(module)) is None:
        return False
    scaling, cap, sinks = keywords.get("scaling"), keywords.get("softcap"), keywords.get("s_aux")
    for queries in (q.double(), q.double() * 300):
        keys, values = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = queries @ keys.mT * (q.shape[3] ** -0.5 if scaling is None else scaling)
        scores = (scores if cap is None else cap * torch.tanh(scores / cap)) + mask
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        expected = (scores.softmax(-1)[..., : k.shape[2]] @ values).transpose(1, 2)
        found, _ = eager(module, queries, k.double(), v.double(), mask.double(), **keywords | {"dropout": 0.0})
        if found.shape != expected.shape or not torch.allclose(found, expected, 1e-3, 1e-3):
            return False
    return True


def _attend(module: Module, *args: Any, **keywords: Any) -> Any:
    return vars(module)[_PROBING](module, *args, **keywords)


AttentionInterface.register(_PROBING, _attend)
