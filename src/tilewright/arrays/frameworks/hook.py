"""Where the layers above register what the layers below may call: the operators, and each library's bridge.

A bridge gives an array library's gradients, autocast and graphs to every operator. A warm call asks only whether
`torch.compile` is tracing it, whether `casting()` and whether `profiling()`. Whatever else concerns a bridge makes the
call miss, and then it asks `wanted`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tilewright.arrays.frameworks import framework_of, known

PYTORCH, JAX = "PyTorch", "JAX"


class Bridge(Protocol):
    """The module that connects the operators to one array library."""

    def call(self, operator: Any, inputs: tuple[Any, ...], out: Any, settings: tuple[Any, ...], function: Any) -> Any:
        """Carries out `operator.run` in the library's sight."""

    def lowered(self, x: Any) -> Any:
        """Returns `x` as autocast gives it to a matmul."""


operators: dict[str, Any] = {}  # Each registered `Operator`, by its name.
bridge_loaders: dict[str, Callable[[], Bridge]] = {}  # By `Framework.name`. A bridge is imported on first need.

# This says whether PyTorch's profiler may be on in this thread. The adapter replaces it together with the next.
profiling: Callable[[], bool] = bool

# This says whether autocast is on in this thread. PyTorch's adapter replaces it before any call on a tensor is warm.
casting: Callable[[], bool] = bool


@functools.cache
def _loaded(name: str) -> Bridge:
    return bridge_loaders[name]()


def wanted(values: Sequence[Any]) -> Bridge | None:
    """Returns the bridge that must see a call on these values, if one must. The first array decides the library."""
    for value in values:
        if (framework := known.get(type(value)) or framework_of(value)) is not None:
            return _loaded(framework.name) if framework.wants_hook(values) else None
    return None
