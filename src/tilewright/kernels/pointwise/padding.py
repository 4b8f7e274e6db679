"""Copies several small matrices, each into some rows of a larger one, in one launch."""

from typing import Any

from tilewright import lang
from tilewright.kernels.common import divide, pdl_sync
from tilewright.lang.conversions import working
from tilewright.runtime.kernel import kernel

ELEMENTS_PER_THREAD = 4


@kernel
def pad_matrices(pdl: bool, *arguments: Any) -> None:
    """Takes a source, its first row and a scale for each job, and then the jobs' outputs.

    An output gets zeros around its source. The blocks take the jobs by turns.
    """
    count = len(arguments) // 4
    block, job = divide(lang.block_index(), count)
    pdl_sync(pdl)
    for number in range(count):
        if job == number:
            _pad(block, arguments[3 * count + number], *arguments[3 * number : 3 * number + 3])


@lang.function
def _pad(block: lang.Value, out: lang.Tensor, source: lang.Tensor, first_row: lang.Value, scale: lang.Value) -> None:
    """All of a thread's loads come before its first store, so that they are in flight together."""
    first, width = block * (ELEMENTS_PER_THREAD * lang.block_size()) + lang.thread_index(), out.shape[1]
    if first < out.shape[0] * width:
        places = [divide(first + i * lang.block_size(), width) for i in range(ELEMENTS_PER_THREAD)]
        values = [_element(source, row - first_row.to(row.dtype), column) for row, column in places]
        for (row, column), value in zip(places, values, strict=True):
            out.store((row, column), value * scale, mask=row < out.shape[0])


def _element(source: lang.Tensor, row: lang.Value, column: lang.Value) -> lang.Value:
    is_inside = (row >= 0) & (row < source.shape[0]) & (column < source.shape[1])
    return source.load((row, column), mask=is_inside).to(working(source.dtype))
