"""What a module is made of, as far as a proof about it depends on that."""

import copy
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig

from tilewright.arrays.frameworks.pytorch_private import CHILDREN, HOOKS
from tilewright.torch.selecting import original_class as original_class

Module = Any

SITE = "_tilewright"  # An optimized module keeps its `Site` under this attribute.

_CAPTURING = "transformers.utils.output_capturing"
_IMPLEMENTATION = "_attn_implementation_internal"
_NOT_SETTINGS = {*vars(torch.nn.Module()), SITE} - {"training"}
_hook_tables = operator.itemgetter(*HOOKS)


def settings_of(module: Module) -> dict[str, Any]:
    """Returns the module's own attributes but for its tensors, with copies of any lists, dicts and sets."""
    return _copied({k: x for k, x in vars(module).items() if k not in _NOT_SETTINGS and not torch.is_tensor(x)})


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: copy.copy(x) if isinstance(x, list | dict | set) else x for k, x in attributes.items()}


def hooks_of(module: Module) -> Iterator[Callable[..., Any]]:
    """Yields the hooks of both passes."""
    for table in _hook_tables(vars(module)):
        yield from table.values()


def captured_output(hook: Callable[..., Any]) -> str | None:
    """Returns the output, such as "attentions", that one of transformers' hooks collects. Other hooks have None."""
    if getattr(hook, "__module__", None) != _CAPTURING:
        return None
    return inspect.getclosurevars(hook).nonlocals.get("key")


def wanted_outputs() -> Any:
    """Returns the outputs that the running model collects from its modules. Until then those hooks do nothing."""
    return vars(sys.modules[_CAPTURING])["_active_collector"].get() or ()


class Guard:
    """Tells whether a module is still what it was. It holds no module and no tensor, which may all be replaced.

    The module's own hooks run around its block, so only those of its descendants count.
    """

    def __init__(self, module: Module) -> None:
        self._tree = _Snapshot(module, is_root=True)
        configs = {id(x): x for each in module.modules() if isinstance(x := vars(each).get("config"), PreTrainedConfig)}
        self._configs = [(config, _copied(vars(config))) for config in configs.values()]

    def holds(self, module: Module) -> bool:
        try:
            return self._tree.matches(module) and all(vars(config) == was for config, was in self._configs)
        except (RuntimeError, ValueError):  # Some setting has become an array.
            return False


class _Snapshot:
    __slots__ = ("_children", "_count", "_forward", "_hooks", "_names", "_original", "_settings")

    def __init__(self, module: Module, is_root: bool = False) -> None:
        attributes = vars(module)
        self._original: Any = original_class(module)
        self._forward, self._count = self._original.forward, len(attributes) - (SITE in attributes)
        self._settings = settings_of(module).items()
        self._hooks = None if is_root else tuple(map(dict, _hook_tables(attributes)))
        self._names = list(attributes[CHILDREN])
        self._children = [None if x is None else _Snapshot(x) for x in attributes[CHILDREN].values()]

    def matches(self, module: Module) -> bool:
        attributes, original = vars(module), self._original
        if (
            type(module) is not original and original_class(module) is not original
        ) or original.forward is not self._forward:
            return False
        if len(attributes) - (SITE in attributes) != self._count or not self._settings <= attributes.items():
            return False
        if self._hooks is not None and _hook_tables(attributes) != self._hooks:
            return False
        if not (children := attributes[CHILDREN]):
            return not self._names
        if list(children) != self._names:
            return False
        for snapshot, child in zip(self._children, children.values(), strict=True):
            if not (child is None if snapshot is None else snapshot.matches(child)):
                return False
        return True


def implementation_of(config: Any) -> str | None:
    """Returns the name of a config's attention implementation."""
    return vars(config).get(_IMPLEMENTATION)  # type: ignore[no-any-return]


def with_implementation(config: Any, name: str) -> Any:
    """Returns a copy of a config that names another attention implementation. Its sub-configs stay as they are."""
    config = copy.copy(config)
    vars(config)[_IMPLEMENTATION] = name
    return config
