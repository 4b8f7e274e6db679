"""The pairs that RoPE rotates: which of them a thread takes, and the rotation."""

from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import promote
from tilewright.lang import Value
from tilewright.lang.math import fma
from tilewright.lang.values import Index, where


def paired_lines(number: Value, pairs: Index, lanes: int) -> tuple[Any, Any]:
    """Locates a head's two lines of this number, which lie in the two halves of the rotated part.

    So a warp's accesses are contiguous. Past that part, the two lines are neighbors.
    """
    rotates = number * lanes < pairs
    return where(rotates, number, 2 * number), where(rotates, number + pairs // lanes, 2 * number + 1)


def rotated(lines: tuple[Value, Value], cos: tuple[Value, Value], sin: tuple[Value, Value]) -> tuple[Value, Value]:
    """Rotates the pairs across two lines. Each line has its own factors. The explicit FMA fixes the rounding."""
    dtype = promote(lines[0].dtype, promote(cos[0].dtype, sin[0].dtype))
    first, second, cos_first, cos_second, sin_first, sin_second = (lang.cast(x, dtype) for x in (*lines, *cos, *sin))
    return fma(first, cos_first, -(second * sin_first)), fma(second, cos_second, first * sin_second)
