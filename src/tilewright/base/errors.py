"""The exceptions. Each derives from `Error` and from the builtin that a caller would expect."""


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
