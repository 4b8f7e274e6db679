"""Descriptors of hardware vendors, and the register of them."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tilewright.base.bounded import forget_choices
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError, warn
from tilewright.catalog import plugins

Policies = Mapping[str, Mapping[str, Any]]  # The keys are an operation and then a setting.

operation_names: set[str] = set()  # Each subclass of `Arguments` adds its name.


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
