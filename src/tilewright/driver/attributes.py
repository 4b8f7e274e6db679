"""The attributes of a loaded kernel: every `CUfunction_attribute` of cuda.h."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.base.checks import dimensions, integer
from tilewright.base.errors import ArgumentError
from tilewright.driver import api

if TYPE_CHECKING:
    from tilewright.driver.module import Module

CLUSTER_LIMITS = (16, 16, 16)

_CLUSTER_AXES = ("REQUIRED_CLUSTER_WIDTH", "REQUIRED_CLUSTER_HEIGHT", "REQUIRED_CLUSTER_DEPTH")
_POLICIES = ("default", "spread", "load_balancing")

# This lock stops a thread that reserves little from undoing the larger limit that another has just set.
_reserving = threading.Lock()


class Attributes:
    """The base of `Function`. It keeps its module alive."""

    __slots__ = ("_handle", "device", "module", "name")

    def __init__(self, module: Module, name: str, handle: int) -> None:
        self.module, self.device, self.name, self._handle = module, module.device, name, handle

    @property
    def handle(self) -> int:
        """The CUkernel, as an integer."""
        if self.module._handle is None:
            raise ArgumentError(f"the module of {self.name} has been closed")
        return self._handle

    @property
    def registers(self) -> int:
        """Registers per thread."""
        return self._get("NUM_REGS")

    @property
    def static_shared_bytes(self) -> int:
        return self._get("SHARED_SIZE_BYTES")

    @property
    def local_bytes(self) -> int:
        """Local memory per thread: stack and spills."""
        return self._get("LOCAL_SIZE_BYTES")

    @property
    def constant_bytes(self) -> int:
        return self._get("CONST_SIZE_BYTES")

    @property
    def max_threads_per_block(self) -> int:
        return self._get("MAX_THREADS_PER_BLOCK")

    @property
    def ptx_version(self) -> tuple[int, int]:
        """The virtual architecture that the kernel was compiled for."""
        return divmod(self._get("PTX_VERSION"), 10)

    @property
    def binary_version(self) -> tuple[int, int]:
        """The real architecture that the kernel was compiled for."""
        return divmod(self._get("BINARY_VERSION"), 10)

    @property
    def cache_mode_ca(self) -> bool:
        """Whether the kernel was compiled with `-Xptxas --dlcm=ca`."""
        return bool(self._get("CACHE_MODE_CA"))

    @property
    def max_dynamic_shared_bytes(self) -> int:
        """The most dynamic shared memory that a launch may ask for."""
        return self._get("MAX_DYNAMIC_SHARED_SIZE_BYTES")

    @max_dynamic_shared_bytes.setter
    def max_dynamic_shared_bytes(self, nbytes: int) -> None:
        nbytes = integer("max_dynamic_shared_bytes", nbytes, 0)
        static, limit = self.static_shared_bytes, self.device.shared_memory_per_block
        if static + nbytes > limit:
            raise ArgumentError(
                f"{self.name} asks for {nbytes} bytes of dynamic shared memory on top of {static} static, "
                f"but a block on {self.device.name} can have {limit} in all"
            )
        self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", nbytes)

    def reserve_shared(self, nbytes: int) -> None:
        """Raises `max_dynamic_shared_bytes` to `nbytes`, if it is lower."""
        nbytes = integer("shared_bytes", nbytes, 0)
        if nbytes:
            with _reserving:
                if nbytes > self.max_dynamic_shared_bytes:
                    self.max_dynamic_shared_bytes = nbytes

    @property
    def shared_carveout(self) -> int:
        """The percentage of the L1 cache's storage wanted as shared memory. -1 leaves it to the driver."""
        return self._get("PREFERRED_SHARED_MEMORY_CARVEOUT")

    @shared_carveout.setter
    def shared_carveout(self, percent: int) -> None:
        self._set("PREFERRED_SHARED_MEMORY_CARVEOUT", integer("shared_carveout", percent, -1, 100))

    @property
    def cluster_size_must_be_set(self) -> bool:
        return bool(self._get("CLUSTER_SIZE_MUST_BE_SET"))

    @property
    def required_cluster(self) -> tuple[int, int, int] | None:
        """The cluster that every launch must use, if there is one. One fixed by the source cannot be set."""
        x, y, z = _CLUSTER_AXES
        return (width, self._get(y), self._get(z)) if (width := self._get(x)) else None

    @required_cluster.setter
    def required_cluster(self, cluster: int | Sequence[int] | None) -> None:
        sizes = (0, 0, 0) if cluster is None else dimensions("required_cluster", cluster, CLUSTER_LIMITS)
        for axis, size in zip(_CLUSTER_AXES, sizes, strict=True):
            self._set(axis, size)

    @property
    def non_portable_cluster_allowed(self) -> bool:
        """Whether a cluster may have more than 8 blocks."""
        return bool(self._get("NON_PORTABLE_CLUSTER_SIZE_ALLOWED"))

    @non_portable_cluster_allowed.setter
    def non_portable_cluster_allowed(self, allowed: bool) -> None:
        self._set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", integer("non_portable_cluster_allowed", allowed, 0, 1))

    @property
    def cluster_scheduling_policy(self) -> str:
        """How a cluster's blocks are placed: "default", "spread" or "load_balancing"."""
        return _POLICIES[self._get("CLUSTER_SCHEDULING_POLICY_PREFERENCE")]

    @cluster_scheduling_policy.setter
    def cluster_scheduling_policy(self, policy: str) -> None:
        if policy not in _POLICIES:
            raise ArgumentError(
                f"cluster_scheduling_policy is {policy!r}; it must be one of {', '.join(map(repr, _POLICIES))}"
            )
        self._set("CLUSTER_SCHEDULING_POLICY_PREFERENCE", _POLICIES.index(policy))

    def _get(self, name: str) -> int:
        return int(api.call("cuKernelGetAttribute", _attribute(name), self.handle, self.device._handle))

    def _set(self, name: str, value: int) -> None:
        api.call("cuKernelSetAttribute", _attribute(name), int(value), self.handle, self.device._handle)


def _attribute(name: str) -> object:
    return getattr(api.cuda().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
