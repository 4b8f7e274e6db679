"""A reader that makes full-width loads from rows that start anywhere."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.tile.layouts import CHUNK_BYTES
from tilewright.kernels.tile.readers import StridedReader
from tilewright.lang import ir
from tilewright.lang.trace import compute
from tilewright.lang.values import Index, where

_PAST_CHUNK = f"int((u64)$0 % {CHUNK_BYTES})"
_MISALIGNMENT = ir.Intrinsic("misalignment", _PAST_CHUNK, _PAST_CHUNK)


class _Chunks(NamedTuple):
    """Two aligned chunks, in which a line starts at the byte `shift`."""

    low: lang.Value
    high: lang.Value
    shift: lang.Value


class RealigningReader(StridedReader):
    """Loads the two aligned chunks that a line of 16 bytes lies in, and shifts it out of them.

    Where that would reach outside the array or past K, it reads element by element. Past the end of the outer axis it
    may give the array's other elements in place of zeros, which changes only sums that are never stored.
    """

    @lang.function
    def read_all(
        self, spots: Sequence[Any], moves: Sequence[tuple[Index, Index]], k: Index, lanes: int
    ) -> Sequence[Any]:
        tensor, itemsize = self.tensor, self.dtype.itemsize
        alike = all(isinstance(down, int) and down % lanes == 0 for down, _ in moves)  # so they share one shift
        if lanes * itemsize != CHUNK_BYTES or not tensor._has_unit_stride() or not alike or any(moves[0]):
            return super().read_all(spots, moves, k, lanes)
        *_, row, column = index = self._index(spots[0], k)
        (rows, columns), pitch = tensor.shape[-2:], tensor.strides[-2]
        memory, offset = dataclasses.replace(tensor._memory, alignment=CHUNK_BYTES), tensor.at(*index)._offset
        shift = (offset + compute(lang.Value(lang.int32), _MISALIGNMENT, memory.pointer) // itemsize) % lanes
        start, (height, width) = offset - shift, map(max, zip(*moves, strict=True))
        end = 1 + sum((size - 1) * max(stride, 0) for size, stride in zip(tensor.shape, tensor.strides, strict=True))
        last = start + min(rows - 1 - row, height) * pitch + width
        whole = column + width + lanes <= columns if self.k_major else True
        if whole & (start >= 0) & (pitch >= 0) & (last <= end - 2 * lanes):
            pairs = tuple(
                _around(memory, start + down * pitch + along, lanes, row + down < rows) for down, along in moves
            )
        else:
            shift, lines = lang.cast(0, shift.dtype), [self.read(spot, k, lanes).bitcast(lang.uint32) for spot in spots]
            pairs = tuple((line, line) for line in lines)
        return [_Chunks(low, high, lang.cast(shift, lang.int32) * itemsize) for low, high in pairs]

    def decode(self, loaded: Any) -> lang.Value:
        if not isinstance(loaded, _Chunks):
            return super().decode(loaded)
        words, bits = [*loaded.low, *loaded.high], (loaded.shift % 4 * 8).to(lang.uint64)
        for step in (2, 1):
            words = [where(loaded.shift & 4 * step, x, y) for x, y in zip(words[step:], words, strict=False)]
        shifted = [lang.line(words[i : i + 2]).bitcast(lang.uint64) >> bits for i in range(4)]
        return lang.line(shifted, lang.uint32).bitcast(self.dtype)


def _around(memory: Any, start: Any, lanes: int, inside: Any) -> tuple[lang.Value, ...]:
    start._multiple = lanes  # of the address, which is what the tracer wants to know
    chunks = lang.Tensor(memory, start, (2 * lanes,), (1,))
    return tuple(chunks.load(i, lanes, mask=inside).bitcast(lang.uint32) for i in (0, lanes))
