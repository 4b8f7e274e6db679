"""A program says what one function does with a row. It is written once, for every way to share rows among threads.

A program takes a `Row` and the operands of its signature. An input with one value for each row arrives as that value.
"""

from collections.abc import Callable

from tilewright.kernels.reduce.programs import losses, norms, statistics

PROGRAMS: dict[str, Callable[..., None]] = statistics.PROGRAMS | norms.PROGRAMS | losses.PROGRAMS
