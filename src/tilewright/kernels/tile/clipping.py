"""Clips TMA's copies at a row that is known only at run time, without changing the tensor map.

The map gets two first axes that spell any offset, modulo 2 ** 64, and each copy moves the rows so that their end is the
map's. The map itself cannot start before the array, since the hardware touches its first address to fill in zeros.
"""

from collections.abc import Sequence

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.lang.values import Index

CLIPPED_RANK = 4
_LANES, _DIGIT = 8, 1 << 30  # An offset counts vectors of 8 elements, in two digits of this base.


def clippable(view: View) -> View:
    """Returns what the tensor map is made of, on the host. The elements have 16 bits."""
    return view.restrided((_DIGIT, _DIGIT, *view.shape[-2:]), (_DIGIT * _LANES, _LANES, *view.strides[-2:]))


def clipped_corner(array: lang.Tensor, batch: Sequence[Index], row: Index, end: Index) -> tuple[Index, ...]:
    """Returns the map's coordinates for a row of one matrix of `array`, such that `end` is out of bounds."""
    shift = lang.cast(array.shape[-2], lang.int32) - end
    index = zip((*batch, -shift), array.strides, strict=False)
    vectors = sum(lang.cast(i, lang.int64) * stride for i, stride in index) // _LANES
    return *[lang.cast(x % _DIGIT, lang.int32) for x in (vectors // _DIGIT, vectors)], row + shift
