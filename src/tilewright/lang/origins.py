"""Tells the user's code, which is rewritten and watched, from libraries, which are taken as they are."""

import functools
import os
import sys
from types import MemberDescriptorType, ModuleType

_LIBRARIES = frozenset(
    ("tilewright", "numpy", "ml_dtypes", "scipy", "torch", "cupy", "jax", "jaxlib", "pytest", "_pytest", "hypothesis")
)
_PYTHON_DIRECTORY = os.path.dirname(functools.__file__) + os.sep


@functools.lru_cache(4096)
def is_library(module: str | None) -> bool:
    """Returns whether the module of that name is Python's, Tilewright's or a well-known library's."""
    package = (module or "").partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    path = getattr(sys.modules.get(package), "__file__", None) or ""  # a user's own `profile.py` hides Python's
    return not path.endswith(".py") or path.startswith(_PYTHON_DIRECTORY)


@functools.lru_cache(4096)
def installed_package(module: str | None) -> str | None:
    """Returns the package of the module of that name, if it is installed in the environment."""
    path = getattr(sys.modules.get(package := (module or "").partition(".")[0]), "__file__", None) or ""
    return package if {"site-packages", "dist-packages"} & set(path.split(os.sep)) else None


def is_users(x: type | ModuleType) -> bool:
    """Returns whether a class or a module is the user's."""
    if isinstance(x, ModuleType):
        return not is_library(x.__name__)
    if x.__module__ in ("builtins", "types", "abc") and x.__flags__ & 1 << 9:  # a heap type, so perhaps generated
        return not hasattr(sys.modules[x.__module__], x.__name__)
    return not is_library(x.__module__)


def members(x: type | ModuleType) -> dict[str, object]:
    """Returns what a class or a module defines, less Python's bookkeeping."""
    return {k: v for k, v in vars(x).items() if not k.startswith("__") or (isinstance(x, type) and _is_method(k, v))}


def _is_method(name: str, x: object) -> bool:
    return (callable(x) or isinstance(x, classmethod)) and not name.startswith("__annotate")


def attributes(x: object) -> dict[str, object]:
    """Returns the instance attributes of `x`, whether in its dictionary or in slots."""
    found = dict(getattr(x, "__dict__", ()))
    for cls in type(x).__mro__:
        if vars(cls).get("__slots__"):
            for name, member in vars(cls).items():
                if type(member) is MemberDescriptorType and hasattr(x, name):
                    found[name] = getattr(x, name)
    return found
