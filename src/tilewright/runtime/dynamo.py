"""Keeps `torch.compile` out of Tilewright's own code, where it would compile a thousand frames of planner and tracer.

A warm path tests `MODULE in sys.modules` before it calls `is_tracing`, so most calls pay for one dictionary look-up.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tilewright.arrays.frameworks import pytorch_private as private

P = ParamSpec("P")
R = TypeVar("R")

MODULE = private.DYNAMO


def is_tracing() -> bool:
    """Says whether `torch.compile` is tracing the caller, or would trace what it calls.

    It passes over a frame whose tensors are all inside objects, such as a `Quantized`, and takes up the next.
    """
    if MODULE not in sys.modules:
        return False
    return bool(sys.modules["torch"].compiler.is_dynamo_compiling() or private.eval_frame_callback())


def untraced(function: Callable[..., R], *arguments: Any, **keywords: Any) -> R:
    """Breaks the graph, and calls `function` as plain Python."""
    returned: R = sys.modules["torch"].compiler.disable(function)(*arguments, **keywords)
    return returned


def untraceable(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a function break the graph whenever `torch.compile` reaches it."""

    @functools.wraps(function)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> R:
        if MODULE in sys.modules and is_tracing():
            return untraced(function, *arguments, **keywords)
        return function(*arguments, **keywords)

    return guarded
