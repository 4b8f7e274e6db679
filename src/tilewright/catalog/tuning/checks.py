"""Judges candidates' results. Their operands are small integers, so every order of summation gives the same sums."""

from collections.abc import Sequence
from typing import Any

import numpy

from tilewright.arrays.dtypes import DType

_SAMPLE = 48  # rows, and as many columns
_CHUNK = 1 << 22
_STEPS = {"bfloat16": 2**-7, "float16": 2**-10, "float8_e4m3fn": 2**-3, "float8_e5m2": 2**-2}
_FLOAT32_SLACK = 1e-5  # for a function whose multiplies and adds the compiler has fused otherwise


def is_product(a: Any, b: Any, out: Any) -> bool:
    """Whether a grid of elements of the last batch, which takes in its corners, is exactly right."""
    a, b, out = (x[(-1,) * (x.ndim - 2)] for x in (a, b, out))
    rows, columns = (numpy.linspace(0, size - 1, min(size, _SAMPLE)).astype(int) for size in out.shape)
    exact = a[rows].astype(numpy.float64) @ b[:, columns].astype(numpy.float64)
    return bool(numpy.array_equal(exact.astype(out.dtype), out[numpy.ix_(rows, columns)]))


def tolerance(dtype: DType, fused: bool) -> float:
    """The relative difference that two right results may have."""
    return _STEPS.get(dtype.name, _FLOAT32_SLACK) if fused and dtype.is_float else 0.0


class Vote:
    """Groups the kernels whose outputs agree in every element, those between the rows included."""

    def __init__(self, tolerances: Sequence[float]) -> None:
        self._tolerances = tolerances
        self._groups: list[tuple[Sequence[Any], list[str]]] = []

    def cast(self, name: str, outputs: Sequence[Any]) -> None:
        for theirs, names in self._groups:
            if all(map(_agree, outputs, theirs, self._tolerances)):
                names.append(name)
                return
        self._groups.append((outputs, [name]))

    def majority(self) -> list[str]:
        """The largest group. Of equal ones, that with the first kernel to vote."""
        return max((names for _, names in self._groups), key=len, default=[])


def _agree(ours: Any, theirs: Any, relative: float) -> bool:
    bits = f"u{ours.itemsize}"
    for start in range(0, len(ours), _CHUNK):
        x, y = ours[start : start + _CHUNK], theirs[start : start + _CHUNK]
        if (differ := x.view(bits) != y.view(bits)).any():
            x, y = x[differ].astype(numpy.float64), y[differ].astype(numpy.float64)
            if not numpy.allclose(x, y, relative, min(relative, _FLOAT32_SLACK), equal_nan=True):
                return False
    return True
