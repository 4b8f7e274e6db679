"""The passes of `linear_cross_entropy` over chunks of labelled rows.

The host knows only how many rows there are in all. How many of a chunk's have a label is in device memory, and each
matmul reads that as its M or its K.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType, bfloat16, float32
from tilewright.arrays.frameworks.base import Framework
from tilewright.base.options import options
from tilewright.kernels.common import ceil_div
from tilewright.lang.conversions import working
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.values import where
from tilewright.ops.arrays import Array, Arrays, dtype_of
from tilewright.ops.head import steps
from tilewright.ops.head.steps import scaled, take_rows
from tilewright.ops.matmul.ragged import can_sum_rows, grouped_outer
from tilewright.ops.pointwise.elementwise import elementwise
from tilewright.ops.pointwise.writes import copy_
from tilewright.runtime.call import Allocation

CHUNK_BYTES = 1 << 30
# Each chunk reads and writes the whole sum of dW. So it has at least this many bytes of logits for each class, which
# keeps that pass to a twentieth of its time.
LEAST_CLASS_BYTES = 8192
LEAST_FUSED_CLASSES = 8192  # With fewer, a pass over the logits costs less than the launches that avoid it.

_ROW_MULTIPLE = 256  # A chunk is whole tiles of the matmuls.
_LINE_BYTES = 128  # Each row of logits starts on a cache line, whatever the vocabulary.
_BIAS_COLUMNS = VECTOR_BYTES // 2  # The bias's gradient is a matmul by ones, whose rows TMA must be able to address.


Numbers = tuple[float | None, float | None]  # These are the label smoothing and the soft cap.


class Sizes(NamedTuple):
    """The sizes of a call, which may be symbolic, and the dtype of its operands."""

    rows: int
    classes: int
    features: int
    dtype: DType

    @property
    def padded_classes(self) -> int:
        multiple = _LINE_BYTES // self.dtype.itemsize
        padded: int = ceil_div(self.classes, multiple) * multiple
        return padded

    def fits_one_chunk(self, sums_weight: bool) -> bool:
        """A lone chunk needs no float32 sum of dW, and so its logits may take that room too."""
        room = self.features * working(self.dtype).itemsize if sums_weight and self.dtype.bits == 16 else 0
        itemsize = self.dtype.itemsize
        return bool(self.rows * itemsize <= LEAST_CLASS_BYTES + room or self.rows * self._row_bytes <= CHUNK_BYTES)

    def chunk_rows(self, sums_weight: bool) -> int:
        if self.fits_one_chunk(sums_weight):
            return max(self.rows, 1)
        whole_tiles = CHUNK_BYTES // self._row_bytes // _ROW_MULTIPLE * _ROW_MULTIPLE
        return max(whole_tiles, LEAST_CLASS_BYTES // self.dtype.itemsize)

    def has_factors(self, numbers: Numbers) -> bool:
        """Says whether the matmul may store exponentials, as `kernels/head/exponentials.py` describes."""
        return self.dtype is bfloat16 and numbers == (None, None) and bool(self.classes >= LEAST_FUSED_CLASSES)

    def sums(self, needed: Sequence[Any], dx: DType, dw: DType) -> list[Allocation | None]:
        """Describes the totals of `Sums` that are needed, given the dtypes of the first two."""
        shapes = (self.rows, self.features), (self.classes, self.features), (self.classes, _BIAS_COLUMNS)
        described = map(Allocation, shapes, (dx, dw, working(self.dtype)))
        return [x if need else None for x, need in zip(described, needed, strict=False)]

    @property
    def _row_bytes(self) -> int:
        return (self.padded_classes + self.features) * self.dtype.itemsize


class Chunk(NamedTuple):
    """Some of the listed rows of `x`, from `start` on, and their logits. The first `count[0]` have a label.

    With a column of `factors`, the logits' gradient is `logits * factors`, and `x` has been multiplied by them.
    """

    start: int
    count: Array
    x: Array | None
    logits: Array
    factors: Array | None


class Head:
    """A call's inputs, and the list of their labelled rows.

    `losses` is in the order of that list. `listed_x` and the padded `logits` hold one chunk at a time.
    """

    def __init__(
        self, framework: Framework, inputs: Arrays, sizes: Sizes, ignore_index: int, sums_weight: bool
    ) -> None:
        self._framework, self._sizes, self._chunk_rows = framework, sizes, sizes.chunk_rows(sums_weight)
        (self._x, self._weight, self._bias, target), self._sums_weight = inputs, sums_weight
        self.labels = steps.list_labelled(framework, target, ignore_index, self._chunk_rows)
        self.losses = framework.empty((sizes.rows,), working(sizes.dtype), target)
        height, widths = min(self._chunk_rows, sizes.rows), (sizes.features, sizes.padded_classes)
        self.listed_x, self.logits = (framework.empty((height, width), sizes.dtype, target) for width in widths)

    def chunks(self, numbers: Numbers, differentiates: bool, weights: Array | None = None) -> Iterator[Chunk]:
        """Computes each chunk's losses. The arguments are those of `steps.row_losses`."""
        framework, sizes, labels = self._framework, self._sizes, self.labels
        for number, start in enumerate(range(0, sizes.rows or 1, self._chunk_rows)):
            height = min(self._chunk_rows, sizes.rows - start)
            rows, count = slice(start, start + height), labels.ends[number : number + 1]
            x, logits = self.listed_x[:height], self.logits[:height, : sizes.classes]
            take_rows(x, self._x, labels.rows[rows])
            losses, classes, own_weights = (y if y is None else y[rows] for y in (self.losses, labels.classes, weights))
            factors, left = framework.empty((height, 1), float32, x) if sizes.has_factors(numbers) else None, count
            if factors is not None and self._can_fuse():
                outputs, operands = (logits, losses, factors[:, 0]), (x, self._weight, self._bias)
                left = steps.exponential_losses(framework, outputs, operands, count, classes, own_weights)
            steps.multiply_rows(logits, x, self._weight.mT, left, bias=self._bias)
            steps.row_losses(framework, losses, logits, left, classes, numbers, own_weights, differentiates)
            if factors is not None and differentiates:
                _unless_redone(factors, left, out=factors)
                if self._sums_weight and left is not count:
                    _times(x, factors, out=x)
            yield Chunk(start, count, x, logits, factors)

    def _can_fuse(self) -> bool:
        """One row can make its whole chunk be done again, with other bits."""
        return not options.batch_invariant and can_sum_rows(steps.device_of(self._x), self._sizes.dtype)


class Sums:
    """Adds up the chunks' terms of the gradients that are `described`. `totals` has None for the others.

    The total of dx has the listed rows, and each column of the bias's is its gradient. Each is allocated when it is
    first written, so the workspace of dx's matmul is gone before dW is there.
    """

    def __init__(self, framework: Framework, described: Sequence[Allocation | None], weight: Array) -> None:
        self._framework, self._described, self._weight = framework, described, weight
        self.totals: list[Array] = [None] * len(described)

    def add(self, chunk: Chunk, scale: Array, factors: Array | None = None) -> None:
        """Adds `scale` times the terms of a chunk whose logits have become their gradient.

        `factors` is a column with a further factor for each row. It is applied to the smaller operands.
        """
        start, count, x, gradient, stored = chunk
        rows, dtype = gradient.shape[0], dtype_of(gradient)
        both = stored if factors is None else factors if stored is None else _times(factors, stored, out_dtype=float32)
        if (total := self._total(0, gradient)) is not None:
            own = scale if both is None else _times(both, scale)
            steps.multiply_rows(total[start : start + rows], gradient, self._weight, count, scale=own)
        if (total := self._total(1, gradient)) is not None:
            _add_outer(total[None], chunk, x if factors is None else _times(x, factors, out_dtype=dtype), scale)
        if (total := self._total(2, gradient)) is not None:
            ones = self._framework.empty((rows, _BIAS_COLUMNS), dtype, gradient)
            _add_outer(total[None], chunk, copy_(ones, 1 if both is None else both), scale)

    def _total(self, slot: int, like: Array) -> Array | None:
        if self.totals[slot] is None and (described := self._described[slot]) is not None:
            self.totals[slot] = described.make(self._framework, like)
        return self.totals[slot]


def gradients_of(
    framework: Framework, totals: Arrays, wanted: Sequence[Allocation | None], places: Array, scale: Array | None = None
) -> list[Array | None]:
    """Returns the gradients that are wanted. With a `scale`, the totals are left as they are, for another pass."""
    (dx, dw, db), (of_x, of_weight, of_bias) = totals, wanted[:3]

    def finished(total: Array, allocation: Allocation) -> Array:
        return _times(total, 1.0 if scale is None else scale, out=allocation.make(framework, places))

    return [
        of_x and take_rows(of_x.make(framework, places), dx, places, scale),
        of_weight and (dw if scale is None and dtype_of(dw) is of_weight.dtype else finished(dw, of_weight)),
        of_bias and finished(db[:, 0], of_bias),
    ]


def _add_outer(total: Array, chunk: Chunk, other: Array, scale: Array) -> None:
    """The first chunk does not read the total, and a later one with no labelled row leaves it alone."""
    if chunk.start == 0:
        grouped_outer(chunk.logits, other, chunk.count, out=total, epilogue=scaled, epilogue_args=(scale,))
    else:
        steps.add_outer(total, chunk.logits, other, chunk.count, scale)


@elementwise
def _unless_redone(factor: Any, redone: Any) -> Any:
    return where(redone > 0, 1, factor)


_times = elementwise(scaled)
