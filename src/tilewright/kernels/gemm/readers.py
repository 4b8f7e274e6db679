"""Readers: how an operand's elements are found in global memory. Outside its bounds an operand is zero."""

from collections.abc import Sequence

from tilewright import lang
from tilewright.lang.values import Index, multiple_of


class StridedReader:
    """A matrix, or a batch of them, under any strides."""

    def __init__(self, tensor: lang.Tensor) -> None:
        self.tensor = tensor
        self.rows_are_contiguous = not is_constant(tensor.strides[-2], 1) or is_constant(tensor.strides[-1], 1)
        self.repeats_rows = is_constant(tensor.strides[-2], 0)

    def read(self, batch: Sequence[Index], row: Index, column: Index, lanes: int = 1) -> lang.Value:
        """A line along a row. `column` is a multiple of `lanes`."""
        pieces = [
            self.tensor.load((*batch, row, start), count, mask=inside)
            for start, count, inside in pieces_inside(self.tensor, row, column, lanes)
        ]
        return pieces[0] if len(pieces) == 1 else lang.line(pieces)


def pieces_inside(
    tensor: lang.Tensor, row: Index, column: Index, lanes: int
) -> list[tuple[Index, int, "lang.Value | bool"]]:
    """Splits a line into pieces that each lie wholly inside or outside: their starts, lengths and masks."""
    rows, columns = tensor.shape[-2:]
    count = lanes if multiple_of(columns) >= lanes else 1
    return [(column + lane, count, (row < rows) & (column + lane < columns)) for lane in range(0, lanes, count)]


def is_constant(x: Index, number: int) -> bool:
    """Whether `x` is known while tracing to be `number`."""
    return isinstance(x, int) and x == number


class TmaReader:
    """A matrix, or a batch of them, behind a tensor map whose last axis is K if `k_major` and the outer one if not."""

    def __init__(self, tensor_map: lang.TensorMap, k_major: bool) -> None:
        self.tensor_map, self.k_major = tensor_map, k_major

    def coordinates(self, batch: Sequence[Index], outer: Index, k: Index) -> tuple[Index, ...]:
        return (*batch, outer, k) if self.k_major else (*batch, k, outer)
