"""Kernels in the place of PyTorch's own."""

import collections
import time
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from tilewright.torch.takeover.warm import Kernel

_GRACE_SECONDS = 30

# Removing a kernel frees it, though another thread may be inside it, waiting for the GIL. A handle keeps it alive.
_retired: collections.deque[tuple[float, list[Any]]] = collections.deque()


class Registration:
    """Registers kernels for a dispatch key, by their overloads' full names: all of them, or none."""

    def __init__(self, kernels: Mapping[str, Kernel], key: str) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        self._handles: list[Any] = []
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for name, kernel in kernels.items():
                    self._library.impl(name.removeprefix("aten::"), kernel, key, allow_override=True)
                    self._handles.append(torch.library.get_kernel(name, key))
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        """Brings back the kernels that were there before."""
        self._library._destroy()
        _retired.append((now := time.monotonic(), self._handles))
        while _retired[0][0] < now - _GRACE_SECONDS:
            _retired.popleft()
