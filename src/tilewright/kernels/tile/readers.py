"""The readers of plain tensors, for the strategies in which threads move the data."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.base.errors import CompileError
from tilewright.kernels.common import divide, is_constant
from tilewright.kernels.tile.loaders import Reader
from tilewright.kernels.tile.stages import CHUNK_BYTES
from tilewright.lang import ir
from tilewright.lang.trace import compute
from tilewright.lang.values import Index, multiple_of, where

_MASKED_LANES = 4  # A longer line that may cross the edge is worth a branch.
_PAST_CHUNK = f"int((u64)$0 % {CHUNK_BYTES})"
_MISALIGNMENT = ir.Intrinsic("misalignment", _PAST_CHUNK, _PAST_CHUNK)


class StridedReader(Reader):
    """Reads a tensor under any strides, whose last axis is K if `k_major` and the outer one if not."""

    def __init__(self, tensor: lang.Tensor, k_major: bool = True) -> None:
        if not isinstance(tensor, lang.Tensor):
            raise CompileError(f"{type(self).__name__} takes an array, not a {type(tensor).__name__}")
        self.tensor = tensor
        self._take_shape(tensor, k_major)

    def read(self, spot: Any, k: Index, lanes: int) -> Any:
        return read_line(self.tensor, self._index(spot, k), lanes)

    def source(self, spot: Any, k: Index, lanes: int) -> tuple[lang.Tensor, Any]:
        index, tensor = self._index(spot, k), self.tensor
        first = tensor.at(*index)
        alignment = tensor.memory.alignment // self.dtype.itemsize
        proved = min(alignment, multiple_of(first.offset), multiple_of(tensor.shape[-1]))
        if lanes > 1 and (proved < lanes or not is_constant(tensor.strides[-1], 1)):
            raise CompileError(f"an asynchronous copy of {lanes} elements needs aligned, contiguous rows in {tensor!r}")
        return first, _inside(tensor, index)

    def prefetch(self, spot: Any, k: Index) -> None:
        self.tensor.prefetch(index := self._index(spot, k), mask=_inside(self.tensor, index), cache="L2")


class ScaledReader(StridedReader):
    """Reads quantized values, which a synchronous loader multiplies by their scales on the way to the stage.

    `scales` has the axes of `tensor`, and one scale for each `block` of its last two.
    """

    def __init__(self, tensor: lang.Tensor, scales: lang.Tensor, block: tuple[int, int], k_major: bool = True) -> None:
        super().__init__(tensor, k_major)
        require_scales(scales, block)
        if scales.ndim != tensor.ndim:
            raise CompileError(f"the scales have {scales.ndim} axes, and the values have {tensor.ndim}")
        self._scales, self._block = scales, block

    def read(self, spot: Any, k: Index, lanes: int) -> Any:
        *batch, row, column = self._index(spot, k)
        rows, columns = self._block
        shared = columns % lanes == 0
        starts = [divide(column + lane, columns)[0] for lane in range(1 if shared else lanes)]
        scales = [read_line(self._scales, (*batch, divide(row, rows)[0], start), 1) for start in starts]
        inside = [_inside(self.tensor, (*batch, row, column + lane)) for lane in range(lanes)]
        return super().read(spot, k, lanes), scales * (lanes // len(scales)), inside

    def decode(self, loaded: Any) -> lang.Value:
        # An infinite scale must not turn the zeros outside into NaNs.
        scaled = [where(inside, x.to(lang.float32) * scale, 0) for x, scale, inside in zip(*loaded, strict=True)]
        return lang.line(scaled, lang.float32)

    def source(self, spot: Any, k: Index, lanes: int) -> tuple[lang.Tensor, Any]:
        return Reader.source(self, spot, k, lanes)


class _Chunks(NamedTuple):
    """Two aligned chunks, in which a line starts at the byte `shift`."""

    low: lang.Value
    high: lang.Value
    shift: lang.Value


class RealigningReader(StridedReader):
    """Loads the two aligned chunks that a line of 16 bytes lies in, and shifts it out of them.

    Where that would reach outside the array or past K, it reads element by element. Past the end of the outer axis it
    may give the array's other elements in place of zeros, which changes only results that are never stored.
    """

    @lang.function
    def read_all(
        self, spots: Sequence[Any], moves: Sequence[tuple[Index, Index]], k: Index, lanes: int
    ) -> Sequence[Any]:
        tensor, itemsize = self.tensor, self.dtype.itemsize
        alike = all(isinstance(down, int) and down % lanes == 0 for down, _ in moves)  # They then share one shift.
        if lanes * itemsize != CHUNK_BYTES or not is_constant(tensor.strides[-1], 1) or not alike or any(moves[0]):
            return super().read_all(spots, moves, k, lanes)
        *_, row, column = index = self._index(spots[0], k)
        (rows, columns), pitch = tensor.shape[-2:], tensor.strides[-2]
        memory, offset = dataclasses.replace(tensor.memory, alignment=CHUNK_BYTES), tensor.at(*index).offset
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
    start._multiple = lanes  # This holds for the address, which is what the tracer needs.
    chunks = lang.Tensor(memory, start, (2 * lanes,), (1,))
    return tuple(chunks.load(i, lanes, mask=inside).bitcast(lang.uint32) for i in (0, lanes))


def require_scales(scales: Any, block: Any) -> None:
    """Refuses what cannot be a tensor of scales and the shape of the block that each covers."""
    if not isinstance(scales, lang.Tensor):
        raise CompileError(f"the scales must be an array, not a {type(scales).__name__}")
    if not (isinstance(block, tuple) and len(block) == 2 and all(type(x) is int and x > 0 for x in block)):
        raise CompileError(f"the scales' block is {block!r}; it must be two positive constants")


@lang.function
def read_line(tensor: lang.Tensor, index: Sequence[Index], lanes: int) -> lang.Value:
    """Loads a line along the last axis from a multiple of `lanes`, with zeros past the last two axes."""
    if lanes > _MASKED_LANES and multiple_of(tensor.shape[-1]) < lanes:
        if _inside(tensor, (*index[:-1], index[-1] + (lanes - 1))):
            return tensor.load(tuple(index), lanes)
        cells = lang.registers(tensor.dtype, lanes, 0)
        for lane in lang.loop(lanes, unroll=lanes):
            cells[lane] = read_line(tensor, (*index[:-1], index[-1] + lane), 1)
        return cells.load(0, lanes)
    pieces = [tensor.load(start, count, mask=inside) for start, count, inside in pieces_inside(tensor, index, lanes)]
    return pieces[0] if len(pieces) == 1 else lang.line(pieces)


def pieces_inside(tensor: lang.Tensor, index: Sequence[Index], lanes: int) -> list[tuple[Any, int, Any]]:
    """Splits a line into pieces that each lie wholly inside or outside: their indices, lengths and masks."""
    count = lanes if multiple_of(tensor.shape[-1]) >= lanes else 1
    starts = [(*index[:-1], index[-1] + lane) for lane in range(0, lanes, count)]
    return [(start, count, _inside(tensor, start)) for start in starts]


def _inside(tensor: lang.Tensor, index: Sequence[Index]) -> Any:
    return (index[-2] < tensor.shape[-2]) & (index[-1] < tensor.shape[-1])
