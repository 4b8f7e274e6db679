"""A checked tensor map over one array."""

from typing import Any

from tilewright import driver
from tilewright.arrays.frameworks import framework_of
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver import pointers
from tilewright.tma import rules
from tilewright.tma.encode import encode
from tilewright.tma.spec import MapSpec


class TensorMapDescriptor:
    """A TMA descriptor of an array. It keeps the array alive, and passes to a kernel by value."""

    # `array` is what the caller passed. The driver is first asked for the bytes when a GPU needs them.
    __slots__ = ("__weakref__", "array", "spec", "usable_on", "view")

    array: object
    spec: MapSpec
    usable_on: object  # a launch last checked it against this device
    view: View

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise ArgumentTypeError("a TensorMapDescriptor is made by tensor_map, im2col_map or im2col_wide_map")

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self.view.shape

    @property
    def box_dim(self) -> tuple[int, ...]:
        """The box. That of an im2col map is (pixels per column, channels per pixel)."""
        return self.spec.box_dim

    @property
    def transfer_bytes(self) -> int:
        """The bytes that one copy moves, and that its mbarrier must expect."""
        return self.spec.transfer_bytes

    @property
    def device(self) -> driver.Device | None:
        """The array's GPU, or None for host memory."""
        kind, ordinal = self.view.device
        return driver.Device(ordinal) if kind == "cuda" else None

    @property
    def context(self) -> int | None:
        """The handle of the context that owns the array, or None for host memory."""
        if (device := self.device) is None:
            return None
        return pointers.locate(self.view.address).context or device.context

    def replace_address(self, x: object) -> None:
        """Points the map at `x`, an array with the same layout. Launches already queued keep the old address."""
        old, new = self.view, view_of(x)
        if new.dtype is not old.dtype:
            raise ArgumentTypeError(f"x is {new.dtype}, but the map is of {old.dtype}; make a new map")
        if new.shape != old.shape:
            raise ArgumentError(f"x has shape {new.shape}, but the map has {old.shape}; make a new map")
        if any(a != b and size > 1 for a, b, size in zip(new.strides, old.strides, old.shape, strict=True)):
            raise ArgumentError(f"x has strides {new.strides}, but the map has {old.strides}; make a new map")
        to_gpu = new.device.kind == "cuda"
        if new.device != old.device and not (_suits_any_device(new) or (_suits_any_device(old) and to_gpu)):
            raise ArgumentError(f"x is on {new.device}, but the map is on {old.device}; make a new map")
        if new.address % self.spec.alignment:
            rules.check(self.spec, new)
        self.view, self.array, self.usable_on = new, x, None

    def __bytes__(self) -> bytes:
        """Returns the driver's CUtensorMap, for launching through another library."""
        device = self.device or driver.Device.current()
        _require_reachable("the tensor map", self.spec, self.view, device)
        return encode(self.spec, self.view, device)

    def __repr__(self) -> str:
        spec, view = self.spec, self.view
        parts = [spec.kind, f"{view.dtype}{list(view.shape)} on {view.device}", f"box_dim={spec.box_dim}"]
        plain = MapSpec(spec.dtype, spec.rank, spec.box_dim, kind=spec.kind)
        for name in spec.__dataclass_fields__:
            if (value := getattr(spec, name)) != getattr(plain, name):
                parts.append(f"{name}={value!r}")
        return f"<TensorMapDescriptor {', '.join(parts)}, {spec.transfer_bytes} bytes a copy>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentTypeError("a TensorMapDescriptor holds an address, so it cannot be pickled or copied")

    def _kernel_argument(self, name: str, device: driver.Device) -> tuple[bytes, object]:
        view = self.view
        require_usable(name, self.spec, view, device)
        return encode(self.spec, view, device), view.owner


def describe(spec: MapSpec, view: View, array: object) -> TensorMapDescriptor:
    """Returns the descriptor for a map that has passed the rules."""
    descriptor = object.__new__(TensorMapDescriptor)
    descriptor.spec, descriptor.view, descriptor.array, descriptor.usable_on = spec, view, array, None
    return descriptor


def view_of(x: object) -> View:
    """Returns the view of the array argument `x`."""
    if isinstance(x, View):
        return x
    if (framework := framework_of(x)) is None:
        raise ArgumentTypeError(f"x is a {type(x).__name__}; it must be an array")
    return framework.view(x, "x", 0)


def require_usable(name: str, spec: MapSpec, view: View, device: driver.Device) -> None:
    """Refuses a map that a kernel on `device` cannot use. Pinned and managed memory suit any device."""
    _require_reachable(name, spec, view, device)
    rules.require_room_for_slices(spec, view)


def _require_reachable(name: str, spec: MapSpec, view: View, device: driver.Device) -> None:
    require_capability(spec, device)
    pointers.require_reachable(
        f"the array behind {name}", pointers.locate(view.address), device.ordinal, device.context
    )


def require_capability(spec: MapSpec, device: driver.Device) -> None:
    """Refuses a map of a kind that `device` is too old for."""
    needed, advice = (10, "use im2col_map") if spec.kind == "im2col_wide" else (9, "use plain loads, or the simulator")
    major, minor = device.compute_capability
    if major < needed:
        raise rules.refusal(
            "compute-capability",
            f"a map of kind {spec.kind!r} needs compute capability {needed}.0, but {device.name} has {major}.{minor}; "
            + advice,
        )


def _suits_any_device(view: View) -> bool:
    return driver.device_count() > 0 and pointers.suits_any_device(view.address)
