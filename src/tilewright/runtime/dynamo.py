"""Keeps `torch.compile` out of Tilewright's own code, where it would compile a thousand frames of planner and tracer.

An entry point tests `MODULE in sys.modules and is_tracing()`, so that most calls pay for one dictionary look-up.
"""

import sys
from collections.abc import Callable
from typing import Any

from tilewright.arrays.frameworks import pytorch_private as private

MODULE = private.DYNAMO


def is_tracing() -> bool:
    """Whether `torch.compile` is tracing the caller, or would trace what it calls. PyTorch must have been imported.

    It passes over a frame whose tensors are all inside objects, such as a `Quantized`, and takes up the next.
    """
    return bool(sys.modules["torch"].compiler.is_dynamo_compiling() or private.eval_frame_callback())


def untraced(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Breaks the graph, and calls `function` as plain Python."""
    return sys.modules["torch"].compiler.disable(function)(*arguments, **keywords)
