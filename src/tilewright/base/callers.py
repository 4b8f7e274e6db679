"""Finds the line that called into Tilewright, for errors and warnings."""

import sys
import warnings
from types import FrameType


def caller() -> tuple[FrameType, int]:
    """Returns the nearest frame outside this package, and its `stacklevel` for the function that asks."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "tilewright":
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str) -> None:
    """Warns at the user's line."""
    warnings.warn(message, stacklevel=caller()[1])
