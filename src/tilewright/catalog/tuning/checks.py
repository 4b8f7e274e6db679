"""Compares candidates' results. Their inputs are small integers, so every order of summation gives the same sums."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy

from tilewright.arrays.dtypes import DType
from tilewright.catalog.tuning.scratch import HostArray

_CHUNK = 1 << 22
_ROUNDING_STEPS = {"bfloat16": 2**-7, "float16": 2**-10, "float8_e4m3fn": 2**-3, "float8_e5m2": 2**-2}
_FLOAT32_SLACK = 1e-5  # The compiler may fuse a function's multiplies and adds differently in each kernel.


class Tolerance(NamedTuple):
    """The difference that two right results may have."""

    relative: float
    absolute: float


EXACT = Tolerance(0.0, 0.0)


def after_function(dtype: DType, slack: float) -> Tolerance:
    """The tolerance of an output that a fused function has computed, with the absolute `slack` that it asks for."""
    if not dtype.is_float:
        return Tolerance(0.0, slack)
    return Tolerance(_ROUNDING_STEPS.get(dtype.name, _FLOAT32_SLACK), max(slack, _FLOAT32_SLACK))


class Vote:
    """Groups the kernels whose outputs agree in every element, those between the rows included."""

    def __init__(self, tolerances: Sequence[Tolerance]) -> None:
        self._tolerances = tolerances
        self._groups: list[tuple[Sequence[HostArray], list[str]]] = []

    def cast(self, name: str, outputs: Sequence[HostArray]) -> None:
        for theirs, names in self._groups:
            if all(map(_agree, outputs, theirs, self._tolerances)):
                names.append(name)
                return
        self._groups.append((outputs, [name]))

    def majority(self) -> list[str]:
        """The largest group. A tie goes to the group of the kernel that voted first."""
        return max((names for _, names in self._groups), key=len, default=[])


def _agree(ours: HostArray, theirs: HostArray, tolerance: Tolerance) -> bool:
    bits = f"u{ours.itemsize}"
    for start in range(0, len(ours), _CHUNK):
        x, y = ours[start : start + _CHUNK], theirs[start : start + _CHUNK]
        if (differ := x.view(bits) != y.view(bits)).any():
            x, y = x[differ].astype(numpy.float64), y[differ].astype(numpy.float64)
            if not numpy.allclose(x, y, tolerance.relative, tolerance.absolute, equal_nan=True):
                return False
    return True
