"""The parts of libraries that are known to read nothing but their arguments. Anything else may read hidden state."""

import builtins
import collections.abc
import functools
import logging
import sys
import types
import warnings
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from tilewright.lang.origins import is_library

_MODULES = (
    "abc argparse bisect _bisect cmath collections contextlib copy dataclasses enum fractions functools _functools "
    "heapq _heapq itertools math numbers operator _operator reprlib string struct _struct types typing"
)
_PACKAGES = ("tilewright.", "collections.", "torch.nn.modules.")
_STATEFUL = ("tilewright.base.options", "tilewright.driver")
_BUILTINS = (
    "abs all any ascii bin callable chr delattr dir divmod format getattr hasattr hash hex isinstance issubclass iter "
    "len locals max min next oct ord pow print repr round setattr sorted sum vars Ellipsis NotImplemented"
)
_LOGGING = ("debug", "info", "warning", "error", "exception", "critical", "log")
_NAMED = {
    "numpy": "arange array asarray clip dtype finfo full iinfo linspace max mean min ndarray ones prod round sum "
    "where zeros",
    "torch": "Size dtype finfo iinfo",
    "ml_dtypes": "finfo iinfo",
}

# Printing, logging and warning give nothing back, so the state that they read cannot reach a trace.
_LISTED = {
    id(x): x
    for x in (
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *(getattr(owner, name) for owner in (logging, logging.Logger, logging.LoggerAdapter) for name in _LOGGING),
        warnings.warn,
    )
}

# The instances of these never change, and each is equal only to those that behave as it does.
_CONSTANT_TYPES = frozenset(
    (
        object,
        types.GenericAlias,
        types.MemberDescriptorType,
        types.UnionType,
        type(vars(collections.namedtuple("Record", "field"))["field"]),
        type(vars(collections.abc.Sized)["_abc_impl"]),
    )
)
_CONSTANT_MODULES = ("typing", "decimal", "re")


@functools.lru_cache(4096)
def is_pure_module(name: str | None) -> bool:
    """Returns whether the functions and classes of the module of that name are all pure."""
    name = name or ""
    if name.startswith(_PACKAGES):
        return not name.startswith(_STATEFUL)
    return name in _MODULES.split() and is_library(name)


def is_logging(function: Any) -> bool:
    """Returns whether `function` is one of the standard ways to write to a log."""
    return id(function) in _LISTED and getattr(function, "__module__", None) == "logging"


def is_pure(x: Any) -> bool:
    """Returns whether `x` is a library's function, class, module or constant that always behaves in the same way."""
    kind = type(x)
    if id(x) in _LISTED or kind in _CONSTANT_TYPES:
        return True
    if kind is ModuleType:
        return is_pure_module(x.__name__)
    if kind is FunctionType:
        is_published = "<locals>" not in x.__qualname__  # A closure may hold something of the user's.
        if is_published and is_pure_module(x.__module__) and is_pure_module(x.__globals__.get("__name__")):
            return True
    elif kind is BuiltinFunctionType:
        if not isinstance(owner := x.__self__, ModuleType | None):
            return False  # A method is as pure as its object is.
        if owner is not None and is_pure(owner):
            return True
    elif kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return is_pure(x.__objclass__)
    elif isinstance(x, type):
        if x.__module__ == "builtins" or is_pure_module(x.__module__):
            return getattr(sys.modules.get(x.__module__), x.__name__, None) is x or x.__module__.startswith(_PACKAGES)
    elif kind.__module__ in _CONSTANT_MODULES and kind.__name__ != "Context" and kind.__hash__ is not None:
        return is_library(kind.__module__)
    return _is_numerical(x)


def _is_numerical(x: Any) -> bool:
    """Returns whether `x` is a dtype, a ufunc or one of the named parts of an array library."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and (type(x) is numpy.ufunc and getattr(numpy, x.__name__, None) is x):
        return True
    if numpy and (isinstance(x, numpy.dtype) or (isinstance(x, type) and issubclass(x, numpy.generic))):
        return is_library(type(x).__module__ if isinstance(x, numpy.dtype) else x.__module__)
    if torch and type(x) in (torch.dtype, torch.device):
        return True
    name = getattr(x, "__name__", "") if callable(x) else ""
    modules = [module for module, names in _NAMED.items() if name in names.split()]
    return any(x is getattr(sys.modules.get(module), name, None) for module in modules)
