"""The exceptions, and the user's line that a warning names.

Each exception derives from `Error` and from the builtin that a caller would expect.
"""

import sys
import warnings
from types import FrameType


class Error(Exception):
    """The base of everything that Tilewright raises."""


class ArgumentError(Error, ValueError):
    """An argument has the right type and a wrong value."""


class ArgumentTypeError(Error, TypeError):
    """An argument has a wrong type or dtype."""


class GradientError(Error, RuntimeError):
    """A tensor needs a gradient that the operation cannot give."""


class CompileError(Error, RuntimeError):
    """A kernel or an epilogue cannot be compiled."""


class SetupError(Error, RuntimeError):
    """The machine lacks a driver, a compiler or a library. The message says what to install."""


def caller() -> tuple[FrameType, int]:
    """Returns the nearest frame outside this package, and its `stacklevel` for the function that asks."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "tilewright":
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str) -> None:
    """Warns at the user's line."""
    warnings.warn(message, stacklevel=caller()[1])
