"""What `quantize_` and `optimize_` share as they go through a model."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from tilewright.base.errors import ArgumentError, ArgumentTypeError

Patterns = str | Iterable[str] | None

ORIGINAL = "_tilewright_original"  # The class of an optimized module names its former class under this attribute.


def original_class(module: Any) -> Any:
    """Returns the module's class, or the one that it had before `optimize_`."""
    return getattr(type(module), ORIGINAL, type(module))


def require_module(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")


def matching(names: Sequence[str], patterns: Any, keyword: str, noun: str) -> Iterator[str]:
    """Yields the names that a pattern matches, and those below them. Errors call what is named a `noun`."""
    is_several = isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes)
    for pattern in [] if patterns is None else patterns if is_several else [patterns]:
        if not isinstance(pattern, str):
            raise ArgumentTypeError(f"{keyword} holds {pattern!r}; it must be a name or a list of names")
        found = [x for x in names if fnmatch.fnmatchcase(x, pattern) or fnmatch.fnmatchcase(x, f"{pattern}.*")]
        if not found:
            known = ", ".join(names[:3]) or "none"
            raise ArgumentError(f"{keyword} has {pattern!r}, which matches no {noun}; the first are {known}")
        yield from found


def aligned(x: torch.Tensor) -> torch.Tensor:
    """A checkpoint that is mapped into memory may lie at any byte."""
    return x.detach().clone() if x.data_ptr() % x.itemsize else x
