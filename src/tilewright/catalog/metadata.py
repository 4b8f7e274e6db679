"""What a kernel says of itself, and of the operands that it takes."""

import dataclasses
import re
import struct
from collections.abc import Mapping
from typing import Any

from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.view import View
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.runtime import native
from tilewright.runtime.call import pack

MAX_ALIGNMENT = 256  # GPU allocators give this alignment.

# No major number is 1, so a bare 12 is not taken for 1.2.
_CAPABILITY = re.compile(r"(?:sm_?)?([2-9]|[1-9][0-9])\.?([0-9])a?")

_DTYPE, _RANK, _ALIGNMENT, _STRIDE = 1, 2, 3, 4  # These are the faults of csrc/requirements.cc.


@dataclasses.dataclass(frozen=True, init=False)
class TensorAttributes:
    """What a kernel needs of one operand. The stride of an axis of size 1 is never looked at.

    `stride` has an entry for each axis: 1 marks the unit stride, and 0 a free one. The free strides must be divisible
    by `divisibility`, in elements. `alignment` is of the address, in bytes: by default `divisibility` elements.
    """

    dtype: DType
    stride: tuple[int, ...]
    divisibility: int
    alignment: int

    def __init__(
        self, dtype: Any, stride: tuple[int, ...], divisibility: int = 1, alignment: int | None = None
    ) -> None:
        element, divisibility = as_dtype(dtype), integer("divisibility", divisibility, 1, 1 << 20)
        if not isinstance(stride, tuple | list) or not all(x in (0, 1) for x in stride) or sum(stride) > 1:
            raise ArgumentError(f"stride is {stride!r}; it must have a 0 or a 1 for each axis, and at most one 1")
        if alignment is None:
            alignment = min((divisibility & -divisibility) * element.itemsize, MAX_ALIGNMENT)
        elif integer("alignment", alignment, 1, MAX_ALIGNMENT) & (alignment - 1):
            raise ArgumentError(f"alignment is {alignment}; it must be a power of two")
        native.distinguish(alignment := int(alignment))
        vars(self).update(dtype=element, stride=tuple(stride), divisibility=divisibility, alignment=alignment)

    def refusal(self, name: str, view: View, natively: bool = False) -> str | None:
        """Why `view` does not have these attributes, or None."""
        fault = native.first_fault(pack(view), self._packed()) if natively else self.first_fault(view)
        if not fault:
            return None
        if fault == _DTYPE:
            return f"{name} is {view.dtype}, not {self.dtype}"
        if fault == _RANK:
            return f"{name} has {len(view.shape)} axes, not {len(self.stride)}"
        if fault == _ALIGNMENT:
            return (
                f"{name} is not aligned to {self.alignment} bytes: it starts {view.address % self.alignment} past that"
            )
        axis = fault - _STRIDE
        needed = "1" if self.stride[axis] else f"divisible by {self.divisibility}"
        return f"{name} has stride {view.strides[axis]} on axis {axis}, which is not {needed}"

    def first_fault(self, view: View) -> int:
        """The code of the first attribute that `view` lacks, or 0."""
        strides = view.strides
        if view.dtype is not self.dtype:
            return _DTYPE
        if len(strides) != len(self.stride):
            return _RANK
        for axis, is_unit in enumerate(self.stride):
            if (strides[axis] != 1 if is_unit else strides[axis] % self.divisibility) and view.shape[axis] > 1:
                return _STRIDE + axis
        return _ALIGNMENT if view.address % self.alignment else 0

    def _packed(self) -> bytes:
        unit_axis = self.stride.index(1) if 1 in self.stride else -1
        element, axes = (self.dtype.dlpack_code, self.dtype.bits), (len(self.stride), unit_axis)
        return struct.pack("<6i", *element, *axes, self.divisibility, self.alignment)


@dataclasses.dataclass(frozen=True)
class KernelDesign:
    """What one block computes, the blocks in a cluster, and the buffers in its pipeline."""

    tile: tuple[int, ...] = ()
    cluster: int = 1
    stages: int = 1


@dataclasses.dataclass(frozen=True, eq=False)
class KernelMetadata:
    """A kernel's description.

    `operands` has the attributes of each array, by its name in the arguments. `targets` holds kinds ("cuda", "cpu",
    "simulator", a vendor's own) or single GPUs ("sm_90a"). `min_cc` is the lowest compute capability of a GPU. A kernel
    that names a `vendor`, and perhaps its `architecture`, runs only there and beats those that are less particular.
    """

    name: str
    kernel_class: type
    operands: Mapping[str, TensorAttributes]
    _: dataclasses.KW_ONLY
    design: KernelDesign = dataclasses.field(default_factory=KernelDesign)
    targets: tuple[str, ...] = ("cuda", "cpu", "simulator")
    min_cc: tuple[int, int] = (8, 0)
    vendor: str | None = None
    architecture: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ArgumentTypeError(f"a kernel's name is {self.name!r}; it must be a string that is not empty")
        if not isinstance(self.operands, Mapping) or not all(
            isinstance(x, TensorAttributes) for x in self.operands.values()
        ):
            raise ArgumentTypeError(f"the operands of {self.name} must map names to TensorAttributes")
        if self.architecture and not self.vendor:
            raise ArgumentError(f"{self.name} names an architecture, and must name its vendor too")
        targets = (self.targets,) if isinstance(self.targets, str) else tuple(self.targets)
        vars(self).update(operands=dict(self.operands), targets=targets, min_cc=capability(self.min_cc, "min_cc"))


@dataclasses.dataclass(frozen=True)
class Status:
    """True if a kernel supports the arguments. Otherwise false, with the reason."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        return self.reason or "supported"


SUPPORTED = Status()


def capability(cc: Any, name: str) -> tuple[int, int]:
    """A compute capability given as (9, 0), 90, 9.0, "9.0" or "sm_90a"."""
    text = ".".join(map(str, cc)) if isinstance(cc, tuple | list) and len(cc) == 2 else str(cc)
    if not (match := _CAPABILITY.fullmatch(text.strip().lower())):
        raise ArgumentError(f"{name} is {cc!r}; it must be a compute capability, such as 9.0, 90 or sm_90")
    return int(match[1]), int(match[2])
