"""The keys by which users' functions cross a graph.

A graph may outlive anything that could own its functions, so those stay for good. Each is a snapshot, which holds no
array and no model, and equal functions share an entry. An eager call's function stays only while the call needs it.
"""

import uuid
import weakref
from typing import Any

from tilewright.arrays.frameworks.pytorch_private import has_mode
from tilewright.base.errors import ArgumentError
from tilewright.catalog.fingerprint import fingerprint
from tilewright.lang.keys import Opaque
from tilewright.ops.functions import Frozen

UNSEEN = "the {} reads state that no key can see; pass those values as arguments"

_kept: dict[Any, tuple[str, Frozen]] = {}  # By the function's key.
_functions: weakref.WeakValueDictionary[str, Frozen] = weakref.WeakValueDictionary()


def keep(frozen: Frozen) -> str | None:
    """Returns a function's key for a graph, or None if the function reads state that no key can see.

    PyTorch's disk caches take graphs with equal text for the same, so the key is a digest of the function.
    """
    if type(frozen.key) is Opaque:
        return None
    if (entry := _kept.get(frozen.key)) is None or not entry[1].is_unchanged():
        key = fingerprint(frozen.function)
        if _functions.setdefault(key, frozen) is not frozen:  # The digest does not tell two classes of one name apart.
            _functions[key := uuid.uuid4().hex] = frozen
        entry = _kept[frozen.key] = key, frozen
    return entry[0]


def key_now(frozen: Frozen) -> str:
    """Returns a key for a graph if one is being traced, or else one that is good while the caller holds `frozen`."""
    if not has_mode("PROXY", "FAKE", "FUNCTIONAL"):
        _functions[lent := f"eager {id(frozen)}"] = frozen
        return lent
    if (key := keep(frozen)) is None:
        raise ArgumentError(f"the call cannot be traced: {UNSEEN.format(frozen.name)}")
    return key


def find(key: str) -> Frozen:
    """Returns the function that a node names."""
    if (frozen := _functions.get(key)) is None:
        raise ArgumentError("the graph calls a function that this process has not traced; trace the graph again")
    return frozen
