"""Readers: how an operand's elements are found in global memory. Outside its bounds an operand is zero."""

import abc
from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.common import divide
from tilewright.kernels.tile.geometry import Operand
from tilewright.lang.values import Index, multiple_of, where

_MASKED_LANES = 4  # a longer line that may cross the edge is worth a branch


class Reader(abc.ABC):
    """An operand of `batch` matrices of `outer` by `k`. A line runs along K if `k_major`, else along the outer axis.

    A loader locates each of its lines for the first step, and then reads them moved along K.
    """

    dtype: DType
    k_major: bool
    batch: tuple[Index, ...]
    outer: Index
    k: Index

    @property
    def operand(self) -> Operand:
        return Operand(self.dtype, self.k_major)

    def locate(self, batch: Sequence[Index], outer: Index, k: Index) -> Any:
        """What the other methods take as `spot`. MainloopParams that is the same for all steps belongs here."""
        return tuple(batch), outer, k

    def read(self, spot: Any, k: Index, lanes: int) -> Any:
        """Starts the loads of the line `k` further along. Arithmetic on them belongs in `decode`, or it will wait."""
        raise CompileError(f"{type(self).__name__} does not serve a synchronous strategy")

    def read_all(
        self, spots: Sequence[Any], moves: Sequence[tuple[Index, Index]], k: Index, lanes: int
    ) -> Sequence[Any]:
        """`read` of a thread's lines. `moves` are their rows and columns, counted from the thread's first."""
        return [self.read(spot, k, lanes) for spot in spots]

    def decode(self, loaded: Any) -> lang.Value:
        """The line for what `read` gave."""
        line: lang.Value = loaded
        return line

    def source(self, spot: Any, k: Index, lanes: int) -> tuple[lang.Tensor, Any]:
        """For an asynchronous copy: the line's first element, and whether the line lies inside."""
        raise CompileError(f"{type(self).__name__} does not serve an asynchronous strategy")

    def box(self, spot: Any, k: Index) -> tuple[Any, ...]:
        """For TMA: the map, the coordinates of the box that starts here and, for an im2col map, its offsets."""
        raise CompileError(f"{type(self).__name__} does not serve TMA")

    def prefetch(self, spot: Any, k: Index) -> None:  # noqa: B027
        """May ask for the line to be brought into the L2 cache."""

    def _take_shape(self, array: lang.Tensor | lang.TensorMap, k_major: bool) -> None:
        if len(array.shape) < 2:
            raise CompileError(f"a reader needs a matrix, and got {array!r}")
        self.dtype, self.k_major, self.batch = array.dtype, k_major, array.shape[:-2]
        self.outer, self.k = array.shape[-2:] if k_major else array.shape[:-3:-1]

    def _index(self, spot: Any, k: Index) -> tuple[Index, ...]:
        batch, outer, first = spot
        return (*batch, outer, first + k) if self.k_major else (*batch, first + k, outer)


class StridedReader(Reader):
    """A tensor under any strides, whose last axis is K if `k_major` and the outer one if not."""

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
        proved = min(
            tensor._memory.alignment // self.dtype.itemsize, *map(multiple_of, (first._offset, tensor.shape[-1]))
        )
        if lanes > 1 and (proved < lanes or not tensor._has_unit_stride()):
            raise CompileError(f"an asynchronous copy of {lanes} elements needs aligned, contiguous rows in {tensor!r}")
        return first, _inside(tensor, index)

    def prefetch(self, spot: Any, k: Index) -> None:
        self.tensor.prefetch(index := self._index(spot, k), mask=_inside(self.tensor, index), cache="L2")


class ScaledReader(StridedReader):
    """Quantized values, which a synchronous loader multiplies by their scales on the way to the stage.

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
        products = [where(inside, x.to(lang.float32) * scale, 0) for x, scale, inside in zip(*loaded, strict=True)]
        return lang.line(products, lang.float32)

    def source(self, spot: Any, k: Index, lanes: int) -> tuple[lang.Tensor, Any]:
        return Reader.source(self, spot, k, lanes)


class TmaReader(Reader):
    """A tensor map whose last axis is K if `k_major` and the outer one if not."""

    def __init__(self, tensor_map: lang.TensorMap, k_major: bool = True) -> None:
        if not isinstance(tensor_map, lang.TensorMap):
            raise CompileError(f"{type(self).__name__} takes a tensor map, as Composition.tensor_map makes them")
        self.tensor_map = tensor_map
        self._take_shape(tensor_map, k_major)

    def box(self, spot: Any, k: Index) -> tuple[lang.TensorMap, Sequence[Index]]:
        return self.tensor_map, self._index(spot, k)


class GatedReader(Reader):
    """Brings an operand's two halves together: each `width` of the outer axis has half from the one, then the other.

    The halves start on a multiple of `factor`.
    """

    def __init__(self, whole: Reader, width: int, factor: int) -> None:
        self.dtype, self.k_major, self.batch, self.outer, self.k = (*whole.operand, whole.batch, whole.outer, whole.k)
        vars(self).update(read=whole.read, decode=whole.decode, source=whole.source)
        vars(self).update(box=whole.box, prefetch=whole.prefetch)
        self._whole, self._width, self._factor = whole, width, factor

    def locate(self, batch: Sequence[Index], outer: Index, k: Index) -> Any:
        factor, half = min(self._factor, multiple_of(outer)), self._width // 2
        piece, within = divide(outer, half)
        position = piece // 2 * half + within + piece % 2 * (self.outer // 2)
        return self._whole.locate(batch, position // factor * factor, k)


def require_scales(scales: Any, block: Any) -> None:
    """Refuses what cannot be a tensor of scales and the shape of the block that each covers."""
    if not isinstance(scales, lang.Tensor):
        raise CompileError(f"the scales must be an array, not a {type(scales).__name__}")
    if not (isinstance(block, tuple) and len(block) == 2 and all(type(x) is int and x > 0 for x in block)):
        raise CompileError(f"the scales' block is {block!r}; it must be two positive constants")


@lang.function
def read_line(tensor: lang.Tensor, index: Sequence[Index], lanes: int) -> lang.Value:
    """A line along the last axis from a multiple of `lanes`, with zeros past the last two axes."""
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
