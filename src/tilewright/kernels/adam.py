"""Adam's update of many tensors in one launch. The kernel finds them in a table of addresses on the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import pdl_sync
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.math import expm1, maximum, sqrt
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.tensor import at_address
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

# The table has a column for each parameter. Its rows are the parameter's first block, its size, the address of its
# step count, and then those of the parameter, its gradient, its two moments and AMSGrad's largest second moment.
FIRST_BLOCK, SIZE, STEP, ARRAYS = range(4)
THREADS = 256
_LINES = 2  # A thread takes this many of each array.


class AdamConfig(NamedTuple):
    """What is compiled in."""

    dtype: DType
    decay: str | None  # It is "decoupled" for AdamW, and "l2" for Adam.
    amsgrad: bool
    maximize: bool
    pdl: bool

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def tile(self) -> int:
        """The number of elements for each block."""
        return THREADS * _LINES * self.lanes


class Beta(NamedTuple):
    """The host works out the last two in double precision, since a beta is close to 1."""

    value: Any
    complement: Any
    logarithm: Any


@kernel
def write_words(pdl: lang.Constant[bool], *values: Any) -> None:
    """Writes the numbers to the array that follows them. Unlike a copy from the host, this can be part of a graph."""
    *words, out = values
    pdl_sync(pdl)
    if lang.thread_index() == 0:
        for position, word in enumerate(words):
            out[position] = word


@kernel
def adam(
    config: AdamConfig,
    table: Tensor,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    lr: Any,
    weight_decay: float,
    eps: float,
    *betas: float,
) -> None:
    """Each block updates one tile of one parameter. `betas` are the fields of two `Beta`s."""
    pdl_sync(config.pdl)
    if found_inf is not None and found_inf[()] == 1:
        return
    column = table[:, _owner(table[FIRST_BLOCK], lang.block_index())]
    start = (lang.block_index() - column[FIRST_BLOCK]) * config.tile
    size = lang.cast(min(column[SIZE] - start, config.tile), lang.int32)
    addresses = [column[ARRAYS + i] + start * config.dtype.itemsize for i in range(4 + config.amsgrad)]

    # Whole lines come first, if every array is aligned. Their loads are in flight while the corrections are computed.
    is_aligned = sum(x % VECTOR_BYTES for x in addresses) == 0
    whole, thread = where(is_aligned, size // config.lanes * config.lanes, 0), lang.thread_index()
    vectors = [at_address(x, config.dtype, size, VECTOR_BYTES) for x in addresses]
    positions = [(thread + i * THREADS) * config.lanes for i in range(_LINES)]
    loaded = [[x.load(position, config.lanes, mask=position < whole) for x in vectors] for position in positions]

    wide = working(config.dtype)
    step = at_address(column[STEP], lang.float32, 1, 4)[0].to(wide)
    numbers = [lang.cast(x, wide) for x in (lr[()] if isinstance(lr, Tensor) else lr, weight_decay, eps, *betas)]
    update = _Update(config, step, None if grad_scale is None else grad_scale[()].to(wide), *numbers)
    for position, lines in zip(positions, loaded, strict=True):
        update.store(vectors, position, lines, position < whole)

    scalars = [at_address(x, config.dtype, size, config.dtype.itemsize) for x in addresses]
    for rest in lang.loop(whole + thread, size, THREADS, unroll=1).known_to_fit():
        update.store(scalars, rest, [x[rest] for x in scalars])


@lang.function
def _owner(first_blocks: Tensor, block: Value) -> Value:
    """Returns the last column whose first block is not after `block`, by bisection."""
    low, high = lang.cast(0, lang.int32), first_blocks.shape[0]
    while high - low > 1:
        middle = (low + high) >> 1
        is_later = first_blocks[middle] > block
        low, high = where(is_later, low, middle), where(is_later, middle, high)
    return low


class _Update:
    """The arithmetic of one parameter's step."""

    def __init__(self, config: AdamConfig, step: Value, grad_scale: Value | None, *numbers: Value) -> None:
        self._config, self._grad_scale = config, grad_scale
        self._lr, self._weight_decay, self._eps = numbers[:3]
        self._first, self._second = Beta(*numbers[3:6]), Beta(*numbers[6:])
        self._step_size = self._lr / -expm1(step * self._first.logarithm)
        self._correction = 1 / sqrt(-expm1(step * self._second.logarithm))

    def store(self, arrays: Sequence[Tensor], position: Value, lines: Sequence[Value], mask: Any = None) -> None:
        """Takes a line of each array, and writes what they become."""
        results = [self._element(*lane) for lane in zip(*(x.to(self._lr.dtype) for x in lines), strict=True)]
        for array, elements in zip(arrays, zip(*results, strict=True), strict=True):
            if elements[0] is not None:
                array.store(position, lang.line(elements), mask=mask)

    def _element(self, parameter: Value, gradient: Value, mean: Value, square: Value, *largest: Value) -> list[Any]:
        """Returns the new element of each array, or None for one that stays."""
        config, unscaled = self._config, None
        if self._grad_scale is not None:
            gradient = unscaled = gradient / self._grad_scale
        if config.maximize:
            gradient = -gradient
        if config.decay == "l2":
            gradient += self._weight_decay * parameter
        elif config.decay == "decoupled":
            parameter -= self._lr * self._weight_decay * parameter
        beta, difference = self._first, gradient - mean  # The mean starts from the nearer end, as in `torch.lerp`.
        is_slow = beta.value > 0.5
        mean = where(is_slow, mean, gradient) + where(is_slow, beta.complement, -beta.value) * difference
        square = self._second.value * square + self._second.complement * gradient * gradient
        largest = tuple(maximum(x, square) for x in largest)
        change = self._quotient(self._step_size * mean, largest[0] if largest else square)
        return [parameter - change, unscaled, mean, square, *largest]

    def _quotient(self, numerator: Value, square: Value) -> Any:
        """The exact root and quotient take slow paths on zeros and tiny numbers, and 16 bits need neither."""
        if self._config.dtype.bits > 16:
            return numerator / (sqrt(square) * self._correction + self._eps)
        root = lang.ptx("sqrt.approx.f32 %0, %1;", square, returns=lang.float32, host=sqrt)
        return numerator * lang.fast_reciprocal(root * self._correction + self._eps)
