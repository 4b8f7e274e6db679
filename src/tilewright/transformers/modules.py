"""Reads a module: its settings, its hooks, its arguments and its attention implementation."""

import copy
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tilewright.arrays.frameworks.pytorch_private import CHILDREN, HOOKS, PARAMETERS
from tilewright.torch.selecting import original_class as original_class

Module = Any

SITE = "_tilewright"  # An optimized module keeps its `Site` under this attribute.

_CAPTURING = "transformers.utils.output_capturing"
_ATTENTION_ATTRIBUTE = "_attn_implementation_internal"
_NOT_SETTINGS = {*vars(torch.nn.Module()), SITE, "generation_config"} - {"training"}
hook_tables = operator.itemgetter(*HOOKS)


def settings_of(module: Module) -> dict[str, Any]:
    """Returns the module's own attributes but for its tensors."""
    return with_copies({k: x for k, x in vars(module).items() if k not in _NOT_SETTINGS and not torch.is_tensor(x)})


def with_copies(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns attributes that a later change to a list, a dict or a set leaves as they are."""
    return {k: copy.copy(x) if isinstance(x, list | dict | set) else x for k, x in attributes.items()}


def attribute_at(module: Module, names: Sequence[str]) -> Any:
    """Follows a path to a parameter without `Module.__getattr__`, which takes a microsecond at each step."""
    try:
        owner = module
        for name in names[:-1]:
            owner = owner.__dict__[CHILDREN][name]
        return owner.__dict__[PARAMETERS][names[-1]]
    except KeyError:
        return functools.reduce(getattr, names, module)


def hooks_of(module: Module) -> Iterator[Callable[..., Any]]:
    """Yields the hooks of both passes."""
    for table in hook_tables(vars(module)):
        yield from table.values()


def captured_output(hook: Any) -> str | None:
    """Returns the output, such as "attentions", that one of transformers' hooks collects. Other hooks have None."""
    if getattr(hook, "__module__", None) != _CAPTURING:
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return cells["key"].cell_contents if "key" in cells else None


def only_asks_for_gradients(hook: Any) -> bool:
    """Says whether it is the hook that gradient checkpointing leaves on an embedding, which changes no value."""
    names = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    return names == ("transformers.modeling_utils", "make_inputs_require_grads")


def wanted_outputs() -> Any:
    """Returns the outputs that the running model collects from its modules. Until then those hooks do nothing."""
    return vars(sys.modules[_CAPTURING])["_active_collector"].get() or ()


def implementation_of(config: Any) -> str:
    """Returns the name of a config's attention implementation."""
    return vars(config).get(_ATTENTION_ATTRIBUTE) or "eager"


def with_implementation(config: Any, name: str) -> Any:
    """Returns a copy of a config that names another attention implementation. Its sub-configs stay as they are."""
    config = copy.copy(config)
    vars(config)[_ATTENTION_ATTRIBUTE] = name
    return config


@functools.cache
def parameter_names(kind: Any) -> tuple[str, ...]:
    """Returns the names of the arguments that a class's `forward` takes by position, without `self`."""
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    return tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)


def named_arguments(module: Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a call of the module by their names."""
    return dict(zip(parameter_names(original_class(module)), args, strict=False)) | keywords
