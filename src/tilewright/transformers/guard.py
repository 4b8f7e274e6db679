"""Notices any change to a module that could make a proof about it untrue."""

import functools
import inspect
import operator
import types
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.arrays.frameworks.pytorch_private import CHILDREN
from tilewright.transformers.modules import (
    SITE,
    Module,
    hook_tables,
    implementation_of,
    original_class,
    settings_of,
    with_copies,
)

Binding = tuple[Mapping[str, Any], str]  # This is a namespace, and a name in it.


class Guard:
    """Tells whether a module is still what it was. It holds no module and no tensor, which may all be replaced.

    The module's own hooks run around its block, so only those of its descendants count.
    """

    def __init__(self, module: Module) -> None:
        self._tree = _Snapshot(module, is_root=True)
        configs = {id(x): x for each in module.modules() if isinstance(x := vars(each).get("config"), PreTrainedConfig)}
        self._configs = [(config, with_copies(vars(config))) for config in configs.values()]
        bindings = _functions_of({original_class(each) for each in module.modules()})
        bindings += [(ALL_ATTENTION_FUNCTIONS, implementation_of(config)) for config in configs.values()]
        bindings.append((vars(F), "scaled_dot_product_attention"))
        self._getters = [functools.partial(space.get, name) for space, name in bindings]
        self._functions = list(map(operator.call, self._getters))

    def holds(self, module: Module) -> bool:
        if list(map(operator.call, self._getters)) != self._functions:
            return False
        try:
            return self._tree.matches(module) and all(vars(config) == was for config, was in self._configs)
        except (RuntimeError, ValueError):  # Some setting has become an array.
            return False


class _Snapshot:
    __slots__ = ("_children", "_count", "_hooks", "_names", "_original", "_settings")

    def __init__(self, module: Module, is_root: bool = False) -> None:
        attributes = vars(module)
        self._original: Any = original_class(module)
        self._count = len(attributes) - (SITE in attributes)
        self._settings = settings_of(module).items()
        self._hooks = None if is_root else tuple(map(dict, hook_tables(attributes)))
        self._names = list(attributes[CHILDREN])
        self._children = [None if x is None else _Snapshot(x) for x in attributes[CHILDREN].values()]

    def matches(self, module: Module) -> bool:
        attributes = vars(module)
        if type(module) is not self._original and original_class(module) is not self._original:
            return False
        if len(attributes) - (SITE in attributes) != self._count or not self._settings <= attributes.items():
            return False
        if self._hooks is not None and hook_tables(attributes) != self._hooks:
            return False
        if not (children := attributes[CHILDREN]):
            return not self._names
        if list(children) != self._names:
            return False
        for snapshot, child in zip(self._children, children.values(), strict=True):
            if not (child is None if snapshot is None else snapshot.matches(child)):
                return False
        return True


def _functions_of(kinds: set[type]) -> list[Binding]:
    """Returns where the classes' `forward` is found, and each method or global function that it may come to call."""
    found: dict[tuple[int, str], Binding] = {}

    def follow(kind: type, function: Any, names: tuple[str, ...]) -> None:
        for name in names:
            for owner, space in (
                (function, getattr(function, "__globals__", {})),
                *((x, vars(x)) for x in kind.__mro__),
            ):
                key = id(owner if isinstance(owner, type) else space), name
                if key not in found and (callable(called := space.get(name)) or name == "forward"):
                    found[key] = space, name
                    if isinstance(called, types.FunctionType) and not called.__module__.startswith("torch."):
                        called = inspect.unwrap(called)
                        follow(kind, called, called.__code__.co_names if inspect.isfunction(called) else ())

    for kind in kinds:
        follow(kind, None, ("forward",))
    return [binding for binding in found.values() if binding[0]]
