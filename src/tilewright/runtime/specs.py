"""Sorts a kernel's arguments into the classes that it is compiled for."""

from collections.abc import Iterable
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.lang.parameters import ALIGNED, ANY, VECTOR_BYTES, ZERO, Fixed, Spec, TensorSpec
from tilewright.tma.spec import MapSpec

# This leaves room for an index that has stepped a whole grid past the end.
NARROW_LIMIT = 2**31 - 2**26

_SCALAR_DTYPES = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}


class Scalar:
    """A number among the values of a call, with its position there. A position of -1 makes it part of the plan."""

    __slots__ = ("dtype", "slot", "value")
    address = 0

    def __init__(self, value: float, slot: int) -> None:
        self.value, self.slot, self.dtype = value, slot, _SCALAR_DTYPES[type(value)]


# These say whether a kernel takes its blocks last to first. The launcher decides `EITHER_WAY` anew at each launch.
FORWARDS, EITHER_WAY = Fixed(False, False), Scalar(False, -1)


class Mapped:
    """A view that the kernel receives as a tensor map.

    The kernel is compiled for `spec`. The map is made for `actual`, if that is set, which may differ in what no
    instruction depends on: an im2col map's corners and element strides.
    """

    __slots__ = ("actual", "slot", "spec", "view")

    def __init__(self, view: View, spec: MapSpec) -> None:
        self.view, self.spec, self.slot = view, spec, view.slot
        self.actual: MapSpec | None = None


def spec_of(argument: Any) -> Spec:
    """Returns the class of one argument."""
    kind = type(argument)
    if kind is View:
        return tensor_spec(argument)
    spec: Spec = argument.spec if kind is Mapped else argument.dtype if kind is Scalar else argument
    return spec


def key_of_spec(spec: Any) -> Any:
    """Returns the key alone of a compile-time argument, because the argument itself may refer to arrays."""
    return (Fixed, spec.key) if type(spec) is Fixed else spec


def why_outside(spec: Spec, argument: Any) -> str | None:
    """Returns why a kernel compiled for `spec` cannot take `argument`, or None. A more regular argument fits."""
    actual = spec_of(argument)
    if not isinstance(spec, TensorSpec) or not isinstance(actual, TensorSpec):
        return None if spec == actual else f"is {actual}, not {spec}"
    if (actual.dtype, len(actual.strides)) != (spec.dtype, len(spec.strides)):
        return f"is {actual.dtype} of rank {len(actual.strides)}, not {spec.dtype} of rank {len(spec.strides)}"
    for axis, (wanted, kind) in enumerate(zip(spec.strides, actual.strides, strict=True)):
        if argument.shape[axis] > 1 and wanted not in (kind, ANY) and (wanted, kind) != (ALIGNED, ZERO):
            needed = "divisible by 16 bytes" if wanted == ALIGNED else wanted
            return f"has stride {argument.strides[axis]} on axis {axis}, which is not {needed}"
    if spec.aligned_address and not actual.aligned_address:
        return "is not aligned to 16 bytes"
    if spec.aligned_rows and not actual.aligned_rows:
        return "has rows whose length is not divisible by 16 bytes"
    return None


def tensor_spec(view: View) -> TensorSpec:
    """Returns the class of a view. Sizes matter only through alignment and index width."""
    vector = VECTOR_BYTES // view.dtype.itemsize
    kinds = [stride if stride in (0, 1) else ANY if stride % vector else ALIGNED for stride in view.strides]
    aligned_rows = bool(kinds) and kinds[-1] == 1 and view.shape[-1] % vector == 0
    return TensorSpec(view.dtype, tuple(kinds), view.address % VECTOR_BYTES == 0, aligned_rows, is_wide(view))


def is_wide(view: View) -> bool:
    """Returns whether a view's sizes, strides or offsets need 64 bits."""
    reach = 0
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size >= NARROW_LIMIT or not -NARROW_LIMIT < stride < NARROW_LIMIT:
            return True
        reach += (size - 1) * abs(stride)
    return reach >= NARROW_LIMIT


def any_wide(arguments: Iterable[Any]) -> bool:
    """Returns whether any array among a launch's arguments is wide."""
    return any(is_wide(x) for x in arguments if type(x) is View)
