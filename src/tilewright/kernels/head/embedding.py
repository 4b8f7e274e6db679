"""Adds the gradient of an embedding to that of the head which shares its weight."""

import math

from tilewright import lang
from tilewright.kernels.common import divide, pdl_sync
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.values import multiple_of
from tilewright.runtime.kernel import kernel


@kernel
def add_rows(
    pdl: lang.Constant[bool], rows: Tensor, tokens: Tensor, order: Tensor, ends: Tensor, skipped: Value, total: Tensor
) -> None:
    """Adds row `order[i]` of `rows` to row `tokens[i]` of `total`, unless that token is `skipped`.

    The tokens are sorted, and the run that holds `i` stops before `ends[i]`. The threads of a run's first position add
    all its rows in order, and round once.
    """
    width, wide = total.shape[1], working(total.dtype)
    lanes = math.gcd(multiple_of(width), VECTOR_BYTES // total.dtype.itemsize)
    lines, threads = width // lanes, lang.grid_size() * lang.block_size()
    pdl_sync(pdl)
    for number in lang.loop(lang.global_index(), tokens.shape[0] * lines, threads, unroll=1):
        first, line = divide(number, lines)
        token, column = tokens[first], line * lanes
        if token != skipped and (first == 0 or tokens[first - 1] != token):
            found = total.load((token, column), lanes).to(wide)
            for position in lang.loop(first, ends[first], unroll=8).known_to_fit():
                found += rows.load((order[position], column), lanes).to(wide)
            total.store((token, column), found)
