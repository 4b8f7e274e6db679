"""Stage readers that turn 4- or 8-bit weights into exact 16-bit fragments, in registers.

The four threads of a row read the same chunk of 16 bytes, and each picks its own values from it. So K keeps its order,
and neither operand needs a private layout.
"""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.lang.values import where

# These are the exponents of the smallest subnormal and of the largest power of two.
_EXPONENTS = {lang.bfloat16: (-133, 127), lang.float16: (-24, 15)}
_PTX_NAMES = {lang.bfloat16: "bf16", lang.float16: "f16", lang.float8_e4m3fn: "e4m3", lang.float8_e5m2: "e5m2"}


class Unpacker(abc.ABC):
    """Gives fragments of `dtype`, whose values are those of the weights divided by `unit`."""

    packing: ClassVar[int] = 1  # A byte has this many values of K.
    unit = 1.0

    def __init__(self, stored: DType, dtype: DType) -> None:
        self.stored, self.dtype, self._quad_lane = stored, dtype, lang.lane_index() % 4

    def scale(self, of_weights: Any) -> Any:
        """Returns what the fragments' accumulators are to be multiplied by."""
        return of_weights * self.unit

    def addend(self, zero_point: Any) -> lang.Value:
        """Returns the form in which `fragments` takes a zero point."""
        half = zero_point * (-1 / self.unit)
        return _pair(half, half, self.dtype)

    @abc.abstractmethod
    def fragments(self, words: Sequence[lang.Value], addend: lang.Value | None) -> list[lang.Value]:
        """Returns this thread's fragment of each 8 values in a chunk. Without zero points, integers are signed."""

    def _own_bytes(self, words: Sequence[lang.Value], pattern: int) -> list[lang.Value]:
        selector = self._quad_lane * 0x2222 + pattern
        return [_permute(words[i], words[i + 1], selector) for i in (0, 2)]


class _Integers(Unpacker):
    """Up to 8 low bits of a float count its smallest subnormals, so one multiply-add makes them a centered number."""

    def __init__(self, stored: DType, dtype: DType) -> None:
        super().__init__(stored, dtype)
        self.unit = 2.0 ** -sum(_EXPONENTS[dtype])

    def _centred(self, spread: list[lang.Value], bits: int, shift: int, addend: lang.Value | None) -> list[lang.Value]:
        """Each half of a word has a field of `bits`, which in the upper half starts at bit `shift`."""
        top, places, middle = 2.0 ** _EXPONENTS[self.dtype][1], 1 | 1 << 16 + shift, 1 << bits - 1
        signs, addend = (middle * places, self.addend(middle)) if addend is None else (0, addend)
        factors = _pair(top, top / 2**shift, self.dtype)
        return [_fma(_field(x, (2 * middle - 1) * places, signs), factors, addend, self.dtype) for x in spread]


class Int4Unpacker(_Integers):
    packing = 2

    def fragments(self, words: Sequence[lang.Value], addend: lang.Value | None) -> list[lang.Value]:
        return self._centred([_permute(word, word, self._quad_lane * 0x1111) for word in words], 4, 4, addend)


class Int8Unpacker(_Integers):
    def fragments(self, words: Sequence[lang.Value], addend: lang.Value | None) -> list[lang.Value]:
        return self._centred(self._own_bytes(words, 0x1100), 8, 0, addend)


class Float8Unpacker(Unpacker):
    """It goes by way of float16, since moving the bits into place would turn NaN into a number."""

    def fragments(self, words: Sequence[lang.Value], addend: lang.Value | None) -> list[lang.Value]:
        halves = [self._widened(x.to(lang.uint16)) for x in self._own_bytes(words, 0x1010)]
        if self.dtype is lang.float16:
            return halves
        singles = [x.bitcast(lang.float16).to(lang.float32).bitcast(lang.uint32) for x in halves]
        return [_permute(low, high, 0x7632) for low, high in singles]

    def _widened(self, pair: lang.Value) -> lang.Value:
        def host(x: lang.Value) -> lang.Value:
            return x.bitcast(self.stored).to(lang.float32).to(lang.float16).bitcast(lang.uint32)

        return _word(f"cvt.rn.f16x2.{_PTX_NAMES[self.stored]}x2 %0, %1;", host, pair)


UNPACKERS: dict[DType, type[Unpacker]] = {
    lang.uint8: Int4Unpacker,
    lang.int8: Int8Unpacker,
    lang.float8_e4m3fn: Float8Unpacker,
    lang.float8_e5m2: Float8Unpacker,
}


def _word(text: str, host: Any, *inputs: Any) -> lang.Value:
    word: lang.Value = lang.ptx(text, *inputs, returns=lang.uint32, host=host)
    return word


def _pair(low: Any, high: Any, dtype: DType) -> lang.Value:
    return lang.line([low, high], lang.float32).to(dtype).bitcast(lang.uint32)


def _permute(low: lang.Value, high: lang.Value, selector: Any) -> lang.Value:
    """Byte i of the result is the one of the eight that hexadecimal digit i of `selector` names."""

    def host(low: lang.Value, high: lang.Value, selector: lang.Value) -> Any:
        digits = [(selector >> 4 * i & 7).to(lang.uint32) for i in range(4)]
        return sum((where(x < 4, low, high) >> x % 4 * 8 & 0xFF) << 8 * i for i, x in enumerate(digits))

    return _word("prmt.b32 %0, %1, %2, %3;", host, low, high, selector)


def _field(word: lang.Value, mask: int, flipped: int) -> lang.Value:
    """The compiler would make two instructions of `word & mask ^ flipped`."""
    return _word(f"lop3.b32 %0, %1, {mask}, {flipped}, 0x6A;", lambda x: x & mask ^ flipped, word)


def _fma(a: lang.Value, b: lang.Value, c: lang.Value, dtype: DType) -> lang.Value:
    def host(*words: lang.Value) -> lang.Value:
        x, y, z = (word.bitcast(dtype).to(lang.float32) for word in words)
        return (x * y + z).to(dtype).bitcast(lang.uint32)

    return _word(f"fma.rn.{_PTX_NAMES[dtype]}x2 %0, %1, %2, %3;", host, a, b, c)
