"""The check that a result passes before its time counts."""

import math
from typing import Any

from msgspec import Struct

from tilewright.base.errors import Error

RMS_LIMIT = 2
# A mean hides one wrong element. The worst error is the noisier figure, so it has more room.
WORST_LIMIT = 4


class WrongResultError(Error, RuntimeError):
    """A result is further from float64 than the accuracy rule allows."""


class Errors(Struct, frozen=True):
    """The root-mean-square errors against float64, relative to the size of the result."""

    ours: float
    peer: float


def check(case: str, ours: Any, peer: Any, exact: Any) -> Errors:
    """Compares two results with the float64 `exact`. All three are NumPy arrays, or all PyTorch tensors."""
    if ours.shape != exact.shape:
        raise WrongResultError(f"{case}: the result has shape {tuple(ours.shape)}, not {tuple(exact.shape)}")
    (our_rms, our_worst), (peer_rms, peer_worst) = _sizes(ours - exact), _sizes(peer - exact)
    for kind, error, usual, limit in (
        ("root-mean-square", our_rms, peer_rms, RMS_LIMIT),
        ("worst", our_worst, peer_worst, WORST_LIMIT),
    ):
        if not error <= limit * usual < math.inf:  # in this form a NaN fails
            raise WrongResultError(
                f"{case}: the result is wrong; its {kind} error against float64 is {error:.3g}, "
                f"and the limit is {limit} times the peer's {usual:.3g}"
            )
    scale = _sizes(exact)[0] or 1.0
    return Errors(our_rms / scale, peer_rms / scale)


def _sizes(array: Any) -> tuple[float, float]:
    return math.sqrt(float((array * array).mean())), float(abs(array).max())
