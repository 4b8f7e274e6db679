"""What kernel selection knows of the machine."""

import dataclasses
import functools
from typing import Any, NoReturn

from tilewright.arrays.view import Device
from tilewright.base.bounded import Choices
from tilewright.base.errors import SetupError
from tilewright.base.options import options
from tilewright.catalog.vendor import Vendor, detected, vendor_named
from tilewright.runtime.compiled import target_of
from tilewright.runtime.simulation import SIMULATED
from tilewright.targets.cuda import cuda_target
from tilewright.targets.target import Target

_IMAGINED_UNITS = 132  # An H100 has so many.


@dataclasses.dataclass(frozen=True, eq=False)
class Machine:
    """A device, or with `device` None a GPU that is only compiled for. `units` are multiprocessors or cores."""

    target: Target
    units: int
    vendor: Vendor
    architecture: str | None
    device: Device | None

    def policy(self, operation: str, **generic: Any) -> dict[str, Any]:
        """The launch settings of an operation: the architecture's, or else the vendor's, or else the `generic` ones."""
        particular = self.vendor.architecture_policies.get(self.architecture or "", {})
        return {**generic, **self.vendor.policies.get(operation, {}), **particular.get(operation, {})}


class _Foreign(Target):
    """A chip that only its vendor's providers can compile for."""

    def __init__(self, name: str) -> None:
        self.name = self.kind = name

    def toolchain(self) -> NoReturn:
        raise SetupError(f"Tilewright's kernel language has no compiler for {self.name}")

    def emit(self, program: object) -> NoReturn:
        self.toolchain()

    def build(self, source: object) -> NoReturn:
        self.toolchain()


_foreign = functools.cache(_Foreign)
_machines: Choices[Any, Machine] = Choices(256)


def machine_of(device: Device) -> Machine:
    """The machine that `device` is."""
    return _machines.get(device) or _machines.setdefault(device, _examined(device))


def imagined(cc: tuple[int, int]) -> Machine:
    """An NVIDIA GPU of that compute capability."""
    if cc not in _machines:
        _machines[cc] = _as_forced(cuda_target(cc), _IMAGINED_UNITS, vendor_named("nvidia"), f"sm_{cc[0]}{cc[1]}", None)
    return _machines[cc]


def _examined(device: Device) -> Machine:
    if device.kind == SIMULATED:
        return _as_forced(target_of(device), device.ordinal, vendor_named("nvidia"), "sm_90", device)
    vendor = detected(device.kind)
    target = target_of(device) if vendor.target == device.kind else _foreign(vendor.target)
    units = vendor.compute_units(device.ordinal) if callable(vendor.compute_units) else vendor.compute_units
    return _as_forced(target, units, vendor, vendor.architecture and vendor.architecture(device.ordinal), device)


def _as_forced(target: Target, units: int, vendor: Vendor, architecture: Any, device: Device | None) -> Machine:
    """A forced vendor brings its kernels, policies and fixed number of units. The hardware keeps its compiler."""
    if (name := options.vendor) is None or (forced := vendor_named(name)) is vendor:
        return Machine(target, units, vendor, architecture, device)
    return Machine(target, units if callable(forced.compute_units) else forced.compute_units, forced, None, device)
