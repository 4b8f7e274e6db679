"""Shapes and dtypes in place of arrays, to choose and compile kernels with."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tilewright import driver
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.frameworks import framework_of
from tilewright.arrays.view import HOST, Device, View, contiguous_strides
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.runtime import simulation
from tilewright.runtime.call import MAX_RANK, Call, as_number

_SPACING = 1 << 58  # between the made-up addresses, so that no two stand-ins overlap


@dataclasses.dataclass(frozen=True, init=False)
class ArraySpec:
    """Stands in for an aligned array. `strides` are in elements, row-major by default; `device` is "cuda" or "cpu"."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    device: str

    def __init__(
        self, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None, device: Any = "cuda"
    ) -> None:
        if not isinstance(shape, Sequence) or not isinstance(strides, Sequence | None):
            raise ArgumentTypeError(f"shape is {shape!r} and strides {strides!r}; each must be a sequence of integers")
        sizes = tuple(integer("a size", size, 0, 1 << 48) for size in shape)
        steps = (
            contiguous_strides(sizes) if strides is None else tuple(integer("a stride", x, -(1 << 56)) for x in strides)
        )
        if len(steps) != len(sizes) or len(sizes) > MAX_RANK:
            raise ArgumentError(f"shape is {sizes} and strides {steps}; they must be as long, and at most {MAX_RANK}")
        if (device := str(device).partition(":")[0]) not in ("cuda", "cpu"):
            raise ArgumentError(f"device is {device!r}; it must be 'cuda' or 'cpu'")
        element = as_dtype(dtype)
        if sum(size * abs(step) for size, step in zip(sizes, steps, strict=True)) * element.itemsize >= _SPACING // 2:
            raise ArgumentError(f"shape is {sizes} and strides {steps}, which span more bytes than any memory has")
        vars(self).update(shape=sizes, dtype=element, strides=steps, device=device)

    @property
    def T(self) -> "ArraySpec":
        """The stand-in with its axes reversed."""
        return ArraySpec(self.shape[::-1], self.dtype, self.strides[::-1], self.device)

    @property
    def mT(self) -> "ArraySpec":
        """The stand-in with its last two axes swapped."""
        shape, strides = self.shape, self.strides
        return ArraySpec(shape[:-2] + shape[:-3:-1], self.dtype, strides[:-2] + strides[:-3:-1], self.device)


def as_stand_in(value: Any) -> ArraySpec | None:
    """`value` as an `ArraySpec` if it has a shape and a dtype but no memory, like a meta tensor."""
    if isinstance(value, ArraySpec):
        return value
    if getattr(value, "is_meta", False) is True or type(value).__name__ == "FakeTensor":
        device = "cpu" if value.device.type == "cpu" else "cuda"
        return ArraySpec(tuple(value.shape), value.dtype, value.stride(), device)
    if hasattr(value, "shape") and hasattr(value, "dtype") and framework_of(value) is None and as_number(value) is None:
        return ArraySpec(tuple(value.shape), value.dtype)
    return None


def stand_in_view(spec: ArraySpec, slot: int) -> View:
    """A view at an address that nothing reads."""
    return View((slot + 1) * _SPACING, spec.shape, spec.strides, spec.dtype, Device(spec.device), slot=slot)


class ImaginedCall(Call):
    """A call with stand-ins among its values. `device` is None where they stand for arrays on a GPU that is absent."""

    def __init__(self, values: Sequence[Any], names: Sequence[str], stand_ins: Sequence[ArraySpec | None]) -> None:
        real = [None if spec else value for value, spec in zip(values, stand_ins, strict=True)]
        super().__init__(real, names, None, HOST)
        kinds = {spec.device for spec in stand_ins if spec} | ({self.place.kind} if self.like >= 0 else set())
        if len(kinds) > 1:
            raise ArgumentError("some arrays or stand-ins are on the host and some on a GPU; give ArraySpec a device=")
        for slot, spec in enumerate(stand_ins):
            self.items[slot] = stand_in_view(spec, slot) if spec else self.items[slot]
        if self.like < 0 and kinds == {"cuda"} and simulation.active.get() is None:
            self.device = Device("cuda", driver.Device.current().ordinal) if driver.device_count() else None  # type: ignore[assignment]
