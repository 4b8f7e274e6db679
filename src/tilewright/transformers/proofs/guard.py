"""Notices any change to a module that could make a proof about it untrue."""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.arrays.frameworks.pytorch_private import CHILDREN, PARAMETERS
from tilewright.transformers.modules import (
    SITE,
    Module,
    captured_output,
    hook_tables,
    hooks_of,
    implementation_of,
    original_class,
    settings_of,
    with_copies,
)

Binding = tuple[Mapping[str, Any], tuple[str, ...]]  # This is a namespace, and some names in it.


class Guard:
    """Tells whether a module is still what it was. It holds no module and no tensor, which may all be replaced.

    The module's own hooks run around its block, so only those of its descendants count.
    """

    def __init__(self, module: Module) -> None:
        self._tree = _Snapshot(module, is_root=True)
        configs = {id(x): x for each in module.modules() if isinstance(x := vars(each).get("config"), PreTrainedConfig)}
        self._configs = [(config, with_copies(vars(config))) for config in configs.values()]
        found = [x for kind in set(map(original_class, module.modules())) for x in _functions_of(kind)]
        found.append((ALL_ATTENTION_FUNCTIONS, tuple(map(implementation_of, configs.values()))))
        found.append((vars(F), ("scaled_dot_product_attention",)))
        self._bindings = list({id(space): (space, names) for space, names in found}.values())
        self._functions = self._bound()

    def _bound(self) -> list[Any]:
        return [[*map(space.get, names)] for space, names in self._bindings]

    def holds(self, module: Module) -> bool:
        try:
            if self._bound() != self._functions:
                return False
            return self._tree.matches(module) and all(vars(config) == was for config, was in self._configs)
        except (RuntimeError, ValueError):  # Some setting has become an array.
            return False


class _Snapshot:
    __slots__ = ("_children", "_count", "_hooks", "_names", "_original", "_settings", "_shapes")

    def __init__(self, module: Module, is_root: bool = False) -> None:
        attributes = vars(module)
        self._original: Any = original_class(module)
        self._count = len(attributes) - (SITE in attributes)
        self._settings = settings_of(module).items()
        self._hooks, self._shapes = None if is_root else _hook_kinds(module), _shapes(attributes)
        self._names = list(attributes[CHILDREN])
        self._children = [None if x is None else _Snapshot(x) for x in attributes[CHILDREN].values()]

    def matches(self, module: Module) -> bool:
        attributes = vars(module)
        if type(module) is not self._original and original_class(module) is not self._original:
            return False
        if len(attributes) - (SITE in attributes) != self._count or not self._settings <= attributes.items():
            return False
        if (
            self._hooks is not None
            and (self._hooks or any(hook_tables(attributes)))
            and _hook_kinds(module) != self._hooks
        ):
            return False
        if (self._shapes or attributes[PARAMETERS]) and _shapes(attributes) != self._shapes:
            return False
        if not (children := attributes[CHILDREN]):
            return not self._names
        if list(children) != self._names:
            return False
        for snapshot, child in zip(self._children, children.values(), strict=True):
            if not (child is None if snapshot is None else snapshot.matches(child)):
                return False
        return True


def _hook_kinds(module: Module) -> set[str | None]:
    """A proof depends on which outputs transformers' own hooks collect, and on whether there is any other hook."""
    return set(map(captured_output, hooks_of(module)))


def _shapes(attributes: Mapping[str, Any]) -> list[Any]:
    return [None if x is None else x.shape for x in attributes[PARAMETERS].values()]


def _functions_of(kind: Any) -> Iterator[Binding]:
    """Yields where a class's `forward` is found, and the methods and the global functions that it could call."""
    for base in itertools.takewhile(lambda x: x is not torch.nn.Module, kind.__mro__):
        yield vars(base), ("forward", *_function_names(vars(base)) * _is_foreign(base))
    if inspect.isfunction(forward := inspect.unwrap(kind.forward)) and _is_foreign(forward):
        yield forward.__globals__, _function_names(forward.__globals__)


def _is_foreign(x: Any) -> bool:
    return not x.__module__.startswith("torch.")


def _function_names(space: Mapping[str, Any]) -> tuple[str, ...]:
    """A script's globals may include a model, which a guard must not keep alive."""
    is_function = (
        inspect.isroutine(x) or (isinstance(x, torch.nn.Module) and not x.state_dict()) for x in space.values()
    )
    return tuple(itertools.compress(space, is_function))
