"""How an array of a call reaches a composed kernel: what it must be like, and the form that it is passed in."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.catalog import TensorAttributes
from tilewright.lang.parameters import ALIGNED, ANY, UNIT, VECTOR_BYTES, TensorSpec
from tilewright.runtime.specs import Mapped
from tilewright.tma.spec import MapSpec

MAX_COORDINATE = 2**31 - 2**16  # a tile's far corner must fit int32 too
MAX_MAP_RANK = 5


class Later:
    """A value that is made when it is first asked for. Most kernels are never run."""

    __slots__ = ("_make", "_value")

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._make, self._value = functools.partial(make, *arguments), None

    def __call__(self) -> Any:
        if self._value is None:
            self._value = self._make()
        return self._value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Later) and self() == other()

    def __hash__(self) -> int:
        return hash(self())


class OperandSpec(NamedTuple):
    """An array with its unit stride on `axis`, which is -1, -2 or 0 for none. The kernel gets it `transposed` or not.

    If it is `aligned` its rows start on 16 bytes, and if they must be `whole` they end there too. `map_spec` gives the
    tensor map, if it needs one.
    """

    dtype: DType
    rank: int
    axis: int
    transposed: bool
    aligned: bool
    whole: bool
    map_spec: Later | None = None

    def attributes(self) -> TensorAttributes:
        return _attributes(self.dtype, self.rank, self.axis, self.aligned)

    def refusal(self, name: str, view: View) -> str | None:
        """What the attributes cannot say."""
        if self.whole and (size := view.shape[self.axis]) * self.dtype.itemsize % VECTOR_BYTES:
            what = "columns" if self.axis == -1 else "rows"
            return f"the {size} {what} of {name} are not divisible by {VECTOR_BYTES // self.dtype.itemsize}"
        if self.map_spec is not None:
            if self.rank > MAX_MAP_RANK or 0 in view.shape or min(view.strides) < 0:
                return f"TMA cannot address an empty axis, a negative stride or more than {MAX_MAP_RANK} axes"
            if max(view.shape) > MAX_COORDINATE:
                return f"a size of {name} does not fit TMA's 32-bit coordinates"
        return None

    def argument(self, view: View) -> Any:
        view = view.transposed() if self.transposed else view
        return view if self.map_spec is None else Mapped(view, self.map_spec())

    def spec(self, wide: bool) -> TensorSpec | MapSpec:
        """The class that every size has."""
        if self.map_spec is not None:
            spec: MapSpec = self.map_spec()
            return spec
        unit = -3 - self.axis if self.transposed and self.axis else self.axis
        strides = tuple([UNIT if axis == unit else ALIGNED if self.aligned else ANY for axis in range(-self.rank, 0)])
        return TensorSpec(self.dtype, strides, self.aligned, self.whole, wide)


@functools.cache
def _attributes(dtype: DType, rank: int, unit: int, aligned: bool) -> TensorAttributes:
    pattern = tuple([int(axis == unit) for axis in range(-rank, 0)])
    return TensorAttributes(dtype, pattern, VECTOR_BYTES // dtype.itemsize if aligned else 1)
