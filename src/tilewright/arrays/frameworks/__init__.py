"""Finds the adapter for an array. An adapter loads on first sight of its type, so no library is imported early."""

import importlib
import sys
from typing import Any

from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.frameworks.foreign import FOREIGN
from tilewright.base.bounded import BoundedDict
from tilewright.base.errors import ArgumentError, SetupError

# The library's module, its array type, and the adapter's module.
_ADAPTERS = (
    ("torch", "Tensor", "pytorch"),
    ("numpy", "ndarray", "numpy"),
    ("cupy", "ndarray", "cupy"),
    ("jax", "Array", "jax"),
)
_PLACEHOLDERS = f"{__name__}.placeholders", "Placeholder", "placeholders"

known: BoundedDict[type, Framework | None] = BoundedDict(1024)


def framework_of(value: Any) -> Framework | None:
    """The adapter for `value`, or None if it is not an array."""
    try:
        return known[type(value)]
    except KeyError:
        pass
    for library, array_type, adapter in (*_ADAPTERS, _PLACEHOLDERS):
        if isinstance(value, getattr(sys.modules.get(library), array_type, ())):
            framework: Framework = importlib.import_module(f"{__name__}.{adapter}").FRAMEWORK
            known[type(value)] = framework
            return framework
    # These protocols may be attributes of the instance, so the answer does not hold for the whole type.
    if not isinstance(value, type) and (hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")):
        return FOREIGN
    return None


def framework_named(library: Any) -> Framework:
    """The adapter for a library that is given by the name of its module."""
    adapters = {name: adapter for name, _, adapter in _ADAPTERS}
    if not isinstance(library, str) or library not in adapters:
        raise ArgumentError(f"library is {library!r}; it must be one of {', '.join(map(repr, adapters))}")
    try:
        framework: Framework = importlib.import_module(f"{__name__}.{adapters[library]}").FRAMEWORK
    except ImportError as error:
        raise SetupError(f"library is {library!r}, which cannot be imported: {error}") from error
    return framework


known.update(dict.fromkeys((int, float, bool, str, tuple, type(None))))
