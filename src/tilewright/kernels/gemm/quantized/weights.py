"""The tiled MMA and the accumulator for quantized weights as A and 16-bit activations as B.

The weights are unpacked exactly into wgmma's registers, and each group of K is scaled in float32 afterwards.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.gemm.mainloops.promoted import ScaledAccumulator
from tilewright.kernels.gemm.quantized.scales import ScalePair
from tilewright.kernels.tile.mma.base import QUAD, WARP_ROWS, BlockShape, Staged, Step
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, Descriptor, WgmmaTile, start_wgmma, wait_wgmma
from tilewright.kernels.tile.readers import read_line
from tilewright.kernels.tile.stages import CHUNK_BYTES
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.values import Index, where

# These are the exponents of the smallest subnormal and of the largest power of two.
_EXPONENTS = {lang.bfloat16: (-133, 127), lang.float16: (-24, 15)}
_PTX_NAMES = {lang.bfloat16: "bf16", lang.float16: "f16", lang.float8_e4m3fn: "e4m3", lang.float8_e5m2: "e5m2"}

SMALLEST_GROUP, LARGEST_GROUP = 32, 128
FEW_COLUMNS = 64
_MAX_COLUMNS = 160  # Every accumulator needs a second register for its total.
DEPTH = 16  # One instruction takes this much of K.
_SLICE = 64  # This much of K is unpacked at a time.


class Unpacker(abc.ABC):
    """Turns 4- or 8-bit weights into exact fragments of `dtype`, whose values are the weights divided by `unit`.

    The four threads of a row read the same chunk of 16 bytes, and each picks its own values from it. So K keeps its
    order, and neither operand needs a private layout.
    """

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


class Int8Unpacker(Unpacker):
    """Up to 8 low bits of a float count its smallest subnormals, so one multiply-add makes them a centered number."""

    def __init__(self, stored: DType, dtype: DType) -> None:
        super().__init__(stored, dtype)
        self.unit = 2.0 ** -sum(_EXPONENTS[dtype])

    def fragments(self, words: Sequence[lang.Value], addend: lang.Value | None) -> list[lang.Value]:
        return self._centered(self._own_bytes(words, 0x1100), 8, 0, addend)

    def _centered(self, spread: list[lang.Value], bits: int, shift: int, addend: lang.Value | None) -> list[lang.Value]:
        """Each half of a word has a field of `bits`, which in the upper half starts at bit `shift`."""
        top, places, middle = 2.0 ** _EXPONENTS[self.dtype][1], 1 | 1 << 16 + shift, 1 << bits - 1
        signs, addend = (middle * places, self.addend(middle)) if addend is None else (0, addend)
        factors = _pair(top, top / 2**shift, self.dtype)
        return [_fma(_field(x, (2 * middle - 1) * places, signs), factors, addend, self.dtype) for x in spread]


class Int4Unpacker(Int8Unpacker):
    packing = 2

    def fragments(self, words: Sequence[lang.Value], addend: lang.Value | None) -> list[lang.Value]:
        return self._centered([_permute(word, word, self._quad_lane * 0x1111) for word in words], 4, 4, addend)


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


def group_of(block: tuple[int, int] | None, depth: int) -> int:
    """Returns how much of K is accumulated before it is scaled. Steps of any number of largest groups add up alike."""
    return math.gcd(block[1] if block else 0, depth, LARGEST_GROUP)


@dataclasses.dataclass(frozen=True)
class DequantizingTile(WgmmaTile):
    """Unpacks A, whose values have 4 or 8 `bits`, into wgmma's registers. It needs `DequantizingAccumulator`."""

    bits: int = 4

    def wants_k_major(self, dtype: DType, is_b: bool) -> bool | None:
        return None if is_b else True

    def accumulator_dtype(self, staged: DType) -> DType:
        return lang.float32

    def packing(self, is_b: bool) -> int:
        return 2 if self.bits == 4 and not is_b else 1

    def refusal(self, block: BlockShape, a: Staged, b: Staged, slices: int) -> str | None:
        stored, dtype = a[1].dtype, b[1].dtype
        if stored not in UNPACKERS or UNPACKERS[stored].packing * self.bits != 8:
            return f"a is {stored}; 4 bits need uint8, and 8 need int8 or float8"
        if dtype not in (lang.bfloat16, lang.float16):
            return f"b is {dtype}; it must be bfloat16 or float16"
        if block.m != self.warpgroups * WGMMA_ROWS or block.n > _MAX_COLUMNS or block.k % (2 * DEPTH):
            most = self.warpgroups * WGMMA_ROWS, _MAX_COLUMNS
            return f"the block is {tuple(block)}; M must be {most[0]}, N at most {most[1]}, and K a multiple of 32"
        if a[0].run(a[1]) < CHUNK_BYTES:
            return f"it reads a in chunks of {CHUNK_BYTES} bytes"
        return super().refusal(block, b, b, slices)

    def multiply(self, block: BlockShape, warp: Index, step: Step, acc: lang.Tensor) -> None:
        raise CompileError(f"{type(self).__name__} needs a composition with accumulator=DequantizingAccumulator")


class DequantizingAccumulator(ScaledAccumulator):
    """Applies the scales and zero points of A, if it has any. A step may span several groups.

    A load takes longer than a step. So each thread of a quad loads for one step of the next round of four, and hands
    its values to the others by shuffles.
    """

    spans_blocks = True

    @classmethod
    def check_scales(cls, scales: ScalePair | None, batch_axes: int, depth: int) -> None:
        if scales is None:
            raise CompileError(f"{cls.__name__} needs multiply(scales=...), which may be (None, None)")
        super().check_scales(scales, batch_axes, depth)
        if scales[1] is not None or (scales[0] is not None and scales[0].block[1] % SMALLEST_GROUP):
            raise CompileError(f"{cls.__name__} scales only a, in blocks of a multiple of {SMALLEST_GROUP} along K")

    def allocate(self, dtype: DType) -> None:
        super().allocate(dtype)
        a, depth = self.params.scales[0], self.params.block.k
        self._a, self._group, self._depth = a, group_of(a.block if a else None, depth), depth
        self._tensors = [] if a is None else [x for x in (a.tensor, a.zero_points) if x is not None]
        shape = depth // self._group, self.layout.lines
        self._loaded = [lang.registers(x.dtype, shape) for x in self._tensors]
        self._ready = [lang.registers(x, shape, 0) for x in (lang.float32, lang.uint32)[: len(self._tensors)]]
        self._turn = lang.Variable(0)
        self._load(self.work.k)
        self._prefetch(self.work.k + QUAD * depth)

    def issue(self, step: Step, k: Index, release: Callable[[], None]) -> None:
        """Each slice of K is unpacked while the one before is multiplied. Nothing is pending at the end."""
        block, warp = self.params.block, self.warp
        if not isinstance(self.params.mma, DequantizingTile):
            raise CompileError(f"{type(self).__name__} needs a composition whose tile is a DequantizingTile")
        unpacker = UNPACKERS[step.a.tile.dtype](step.a.tile.dtype, step.b.tile.dtype)
        self._take_loaded(k, unpacker)
        # With few columns there are registers to start one group before the last one is scaled.
        depth, overlaps = math.gcd(self._group, _SLICE), block.n <= FEW_COLUMNS and self._group < block.k
        accs = [self.acc, lang.registers(self.acc.dtype, self.layout.shape) if overlaps else self.acc]
        chunks = _chunks(step, warp, unpacker.packing, 0, depth)
        scales: dict[int, list[Any]] = {}

        def finish_group(group: int, pending: int) -> None:
            wait_wgmma(pending, accs[group % 2])
            self._add_group(accs[group % 2], scales[group])

        for first in range(0, block.k, depth):
            group, within = divmod(first, self._group)
            follows_a_group, is_last = group > 0 and not within, first + depth >= block.k
            if not within:
                scales[group], addends = self._of_group(group, unpacker)
            weights = _fragments(unpacker, chunks, addends)
            if not is_last:
                chunks = _chunks(step, warp, unpacker.packing, first + depth, depth)
            if follows_a_group and not overlaps:
                finish_group(group - 1, 0)
            start_wgmma(accs[group % 2], weights, Descriptor.of(step.b, step.buffer), depth, within > 0, first)
            if follows_a_group and overlaps:
                finish_group(group - 1, 1)
            elif within and not is_last:
                wait_wgmma(1)  # This frees the registers of the slice before.
        # One thread releases the buffer for all that have read it.
        lang.sync_named(1 + lang.thread_index() // WARPGROUP_SIZE, WARPGROUP_SIZE)
        finish_group(len(scales) - 1, 0)
        step.between(0, 1)
        release()
        self._end_step(k)

    @lang.function
    def _take_loaded(self, k: Index, unpacker: Unpacker) -> None:
        """Converts the loaded scales and zero points, if the step at `k` starts a round."""
        if self._tensors and self._turn.value == 0:
            forms = unpacker.scale, unpacker.addend
            for loaded, ready, form in zip(self._loaded, self._ready, forms, strict=False):
                for slot in self._slots():
                    ready[slot] = form(loaded[slot].to(lang.float32))
            # It also makes this too long to be predicated, which would have every step wait for the loads.
            self._prefetch(k + 2 * QUAD * self._depth)

    def _of_group(self, number: int, unpacker: Unpacker) -> tuple[list[Any], list[Any]]:
        """Returns the scale of each of the thread's rows in one of the step's groups, and its unpacker's addend."""
        holder = lang.lane_index() & -QUAD | self._turn.value
        found: list[list[Any]] = [[unpacker.unit] * self.layout.lines, [None] * self.layout.lines]
        for i, ready in reversed(list(enumerate(self._ready))):  # The addends are wanted first.
            found[i] = [lang.shuffle(x, holder) for x in ready[number]]
        return found[0], found[1]

    def _add_group(self, acc: lang.Tensor, scales: list[Any]) -> None:
        for line, scale in enumerate(scales):
            for column in range(self.layout.columns):
                index, lanes = (0, column, line, 0), self.layout.lanes
                self.total.store(index, self.total.load(index, lanes) + acc.load(index, lanes) * scale)

    @lang.function
    def _end_step(self, k: Index) -> None:
        # In one branch with `_take_loaded`, the compiler would load into other registers, and wait to move them.
        if self._tensors and self._turn.value == 0:
            self._load(k + QUAD * self._depth)
        self._turn.value = (self._turn.value + 1) % QUAD

    def _slots(self) -> Iterator[tuple[int, int]]:
        return ((group, line) for line in range(self.layout.lines) for group in range(self._depth // self._group))

    def _index(self, k: Index, group: int, line: int) -> tuple[Any, ...]:
        assert self._a is not None
        row, first = self.work.row + self.layout.position(0, 0, line)[0], k + lang.lane_index() % QUAD * self._depth
        if self._a.block[1] > self._group:
            return self._a.index(self.work, row, first + group * self._group)
        *rest, column = self._a.index(self.work, row, first)
        return *rest, column + group

    def _load(self, k: Index) -> None:
        """Loads for the round that starts at `k`."""
        for tensor, loaded in zip(self._tensors, self._loaded, strict=True):
            for slot in self._slots():
                loaded[slot] = read_line(tensor, self._index(k, *slot), 1)

    def _prefetch(self, k: Index) -> None:
        for tensor in self._tensors:
            for line in range(self.layout.lines):
                *_, row, column = index = self._index(k, 0, line)
                tensor.prefetch(index, mask=(row < tensor.shape[-2]) & (column < tensor.shape[-1]), cache="L2")


def _chunks(step: Step, warp: Index, packing: int, k: int, depth: int) -> list[list[lang.Value]]:
    """Loads a slice of each of the thread's two rows."""
    top, firsts = warp * WARP_ROWS + lang.lane_index() // 4, range(k // packing, (k + depth) // packing, CHUNK_BYTES)
    return [[step.a.moved(down, 0).chunk(step.buffer, top, first) for first in firsts] for down in (0, 8)]


def _fragments(unpacker: Unpacker, chunks: list[list[lang.Value]], addends: list[Any]) -> list[list[lang.Value]]:
    """Unpacks the four fragments of each instruction."""
    upper, lower = (
        [x for chunk in row for x in unpacker.fragments(list(chunk), addend)]
        for row, addend in zip(chunks, addends, strict=True)
    )
    return [[upper[i], lower[i], upper[i + 1], lower[i + 1]] for i in range(0, len(upper), 2)]
