"""The register of hardware vendors, and what kernel selection knows of a vendor's device."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from tilewright.arrays.view import Device
from tilewright.base.bounded import Choices, forget_choices
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError, SetupError, warn
from tilewright.base.options import options
from tilewright.catalog import plugins
from tilewright.runtime.compiled import target_of
from tilewright.runtime.simulation import SIMULATED
from tilewright.targets.cuda import cuda_target
from tilewright.targets.target import Target

Policies = Mapping[str, Mapping[str, Any]]  # The keys are an operation and then a setting.

operation_names: set[str] = set()  # Each subclass of `Arguments` adds its name.
_IMAGINED_UNITS = 132  # An H100 has so many.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Vendor:
    """A maker of chips.

    Attributes:
        name: In lower case, as `TILEWRIGHT_VENDOR` gives it.
        detect: Whether the machine has this vendor's chips.
        device_name: What array libraries call the devices: "cuda" or "cpu".
        dispatch_key: PyTorch's key for them.
        compute_units: Their number, or a function of a device's ordinal that gives it.
        target: "cuda" or "cpu" if Tilewright's compilers serve the chip, or else a word of the vendor's own.
        architecture: A function of a device's ordinal that names its generation.
        lacks: The names of the operations that the chips must not be given.
        policies: Launch settings, which beat a kernel's generic ones.
        architecture_policies: The same by architecture, which beat the vendor's.
    """

    name: str
    detect: Callable[[], bool]
    device_name: str
    dispatch_key: str
    compute_units: int | Callable[[int], int]
    target: str
    architecture: Callable[[int], str] | None = None
    lacks: Collection[str] = ()
    policies: Policies = dataclasses.field(default_factory=dict)
    architecture_policies: Mapping[str, Policies] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or self.name != self.name.strip().lower():
            raise ArgumentError(f"a vendor's name is {self.name!r}; it must be a word in lower case")
        if self.device_name not in ("cuda", "cpu"):
            raise ArgumentError(f"the device_name of {self.name} is {self.device_name!r}; it must be 'cuda' or 'cpu'")
        for field, fits, wanted in (
            ("detect", callable(self.detect), "a function"),
            ("dispatch_key", isinstance(self.dispatch_key, str), "a string"),
            ("target", isinstance(self.target, str), "a string"),
            ("architecture", self.architecture is None or callable(self.architecture), "a function, or None"),
            ("lacks", isinstance(self.lacks, Collection) and not isinstance(self.lacks, str), "a collection of names"),
            ("policies", _nests(self.policies, 2), "a dictionary of settings for each operation"),
            ("architecture_policies", _nests(self.architecture_policies, 3), "policies for each architecture"),
        ):
            if not fits:
                raise ArgumentTypeError(f"the {field} of {self.name} is {getattr(self, field)!r}; it must be {wanted}")
        for name in itertools.chain(self.lacks, self.policies, *self.architecture_policies.values()):
            if not isinstance(name, str) or name not in operation_names:
                known = ", ".join(sorted(operation_names))
                raise ArgumentError(f"{self.name} names {name!r}; the operations are {known}")
        if not callable(self.compute_units):
            integer(f"the compute_units of {self.name}", self.compute_units, 1)
        if self.target in ("cuda", "cpu", "simulator") and self.target != self.device_name:
            raise ArgumentError(f"the target {self.target!r} of {self.name} cannot run on {self.device_name} arrays")


def _nests(x: Any, depth: int) -> bool:
    return depth == 0 or (isinstance(x, Mapping) and all(_nests(item, depth - 1) for item in x.values()))


_vendors: dict[str, Vendor] = {}


def register_vendor(vendor: Vendor) -> Vendor:
    """Adds a vendor. Of those that are detected, the latest wins."""
    if not isinstance(vendor, Vendor):
        raise ArgumentTypeError(f"expected a Vendor, and got {vendor!r}")
    if _vendors.setdefault(vendor.name, vendor) is not vendor:
        raise ArgumentError(f"there is already a vendor named {vendor.name!r}")
    forget_choices()
    return vendor


def vendors() -> dict[str, Vendor]:
    """Every vendor by name, the earliest first."""
    plugins.load_once(plugins.VENDORS, register_vendor)
    return _vendors


def vendor_named(name: str) -> Vendor:
    """The vendor that an option or a kernel names."""
    if name not in vendors():
        raise ArgumentError(
            f"there is no vendor {name!r} (see TILEWRIGHT_VENDOR); the vendors are {', '.join(_vendors)}"
        )
    return _vendors[name]


def detected(device_name: str) -> Vendor:
    """The vendor of this machine's devices of that kind."""
    fitting = [vendor for vendor in vendors().values() if vendor.device_name == device_name]
    # With none detected, the earliest is left to say what is missing.
    return next((vendor for vendor in reversed(fitting) if _is_here(vendor)), fitting[0])


def _is_here(vendor: Vendor) -> bool:
    """Another package's detector must not stop work on chips that are not its own."""
    try:
        return vendor.detect()
    except Exception as error:
        warn(f"the vendor {vendor.name} is passed over, because its detection failed: {error!r}")
        return False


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
