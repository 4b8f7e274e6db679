"""The operators that Tilewright takes over. Each family checks a call, lays out its results and plans its launch."""

import functools
import importlib

from tilewright.torch.takeover.entries import Entry, Overload, overloads_of

_FAMILIES = "arithmetic", "activations", "copies", "matmuls", "rows", "norms", "indexed", "quantized", "convolution"


def entries() -> list[Entry]:
    """Returns the entries of all families. Each names a functional overload, and brings its other forms."""
    return [entry for family in _FAMILIES for entry in importlib.import_module(f"{__name__}.{family}").ENTRIES]


@functools.cache
def overloads() -> dict[str, Overload]:
    """Returns the overloads that this PyTorch has, by their full names."""
    return {overload.name: overload for entry in entries() for overload in overloads_of(entry)}
