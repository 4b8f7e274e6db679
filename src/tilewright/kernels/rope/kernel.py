"""The RoPE kernel. A thread loads a few angles of one token, and rotates their pairs in several heads."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.catalog import KernelDesign, KernelMetadata, Launch, TensorAttributes
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import ABSENT, ceil_div, cluster_number, pdl_sync, supports_pdl, unravel
from tilewright.kernels.reduce.row import as_index, upcast
from tilewright.kernels.rope.arguments import NAMES, RopeArguments
from tilewright.kernels.rope.pairs import paired_lines, rotated
from tilewright.lang import Tensor, Value
from tilewright.lang.parameters import VECTOR_BYTES, Fixed
from tilewright.lang.trace import current
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specs import EITHER_WAY

_MAX_LANES = 8
_THREADS_TO_FILL_SM = 1024  # With fewer, a launch takes as long as one thread does.
_SETUP_COST = 1.0  # Finding a token and loading its angles costs as much as rotating this many heads.


class RopeConfig(NamedTuple):
    """A thread takes two lines of `lanes` elements in each of `heads` heads."""

    lanes: int
    heads: int
    threads: int
    interleaved: bool
    pdl: bool


@kernel
def rotate_pairs(
    config: RopeConfig,
    backwards: Value,
    inverse: Value,
    heads_inside: Value,
    threads_per_head: Value,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    out: Tensor,
) -> None:
    """Threads follow the order of memory, in which the heads lie either inside the tokens or outside them."""
    (batches, heads, length, size), (table_rows, pairs), lanes = x.shape, cos.shape, config.lanes
    groups, index_dtype = ceil_div(heads, config.heads), current().index_dtype
    sizes = where(heads_inside, length, groups), where(heads_inside, groups, length), threads_per_head.to(index_dtype)
    thread = cluster_number(backwards) * config.threads + lang.thread_index()
    batch, outer, inner, number = unravel(thread, (batches, *sizes))
    token, group = where(heads_inside, outer, inner), where(heads_inside, inner, outer)

    rotates, is_one_pair = number * lanes < pairs, lanes == 1 and config.interleaved
    lines = (2 * number, 2 * number + 1) if is_one_pair else paired_lines(number, pairs, lanes)
    columns = [line * lanes for line in lines]
    angles = [line * (lanes // 2) for line in lines] if config.interleaved and lanes > 1 else [number * lanes]
    pdl_sync(config.pdl)
    if batch >= batches:
        return

    position = token if positions is None else as_index(positions[batch, token])
    own_heads = [group + i * groups for i in range(config.heads)]
    places = [[((batch, h, token, c), (h < heads) & (c < size)) for c in columns] for h in own_heads]
    loaded = [[x.load(index, lanes, mask=mask) for index, mask in head] for head in places]

    # A position outside the tables reads nothing, and gives NaN.
    in_table = (position >= 0) & (position < table_rows)
    row, count, mask = where(in_table, position, 0).to(index_dtype), lanes // len(angles), rotates & in_table
    cosines, sines = (
        lang.line([y for angle in angles for y in upcast(table.load((row, angle), count, mask=mask, other=math.nan))])
        for table in (cos, sin)
    )
    sines = where(inverse, -sines, sines)

    for head, halves in zip(places, loaded, strict=True):
        first, second = map(upcast, halves)
        results = _rotated(first, second, cosines, sines, config.interleaved)
        for (index, mask), result, unchanged in zip(head, results, (first, second), strict=True):
            out.store(index, where(rotates, result, unchanged), mask=mask)


def _rotated(first: Value, second: Value, cos: Value, sin: Value, interleaved: bool) -> tuple[Value, Value]:
    """Rotates the pairs in two lines."""
    if interleaved:
        elements = [*first, *second]
        first, second = lang.line(elements[::2]), lang.line(elements[1::2])
    first, second = rotated((first, second), (cos, cos), (sin, sin))
    if not interleaved:
        return first, second
    elements = [y for pair in zip(first, second, strict=True) for y in pair]
    return lang.line(elements[: first.lanes]), lang.line(elements[first.lanes :])


class RopeKernel(BuiltinKernel[RopeArguments]):
    """A vector kernel needs alignment only of the operands whose last axis is contiguous, and gathers the others."""

    operation = RopeArguments

    def __init__(self, args: RopeArguments, lanes: int, heads: int, threads: int = 128) -> None:
        self.config = RopeConfig(lanes, heads, threads, args.interleaved, supports_pdl(args.machine.target))
        operands = {name: _attributes(view, lanes > 1 and name != "positions") for name, view in args.operands.items()}
        name = f"rope_{'vector' if lanes > 1 else 'scalar'}_{heads}"
        super().__init__(KernelMetadata(name, type(self), operands, design=KernelDesign((heads, 2 * lanes * threads))))

    @classmethod
    def generate_kernels(cls, args: RopeArguments) -> Iterator[Self]:
        widest = max(args.operands[name].dtype.itemsize for name in ("x", "out"))
        yield from (cls(args, min(VECTOR_BYTES // widest, _MAX_LANES), heads) for heads in (1, 2))
        yield cls(args, 1, 4)

    def refusal(self, args: RopeArguments) -> str | None:
        lanes, size, pairs = self.config.lanes, args.operands["x"].shape[-1], args.operands["cos"].shape[-1]
        if args.interleaved != self.config.interleaved:
            return f"it is for interleaved={self.config.interleaved}"
        if size % lanes or pairs % lanes:
            return f"a head has {size} elements and {pairs} pairs, which are not both divisible by {lanes}"
        return None

    def cost(self, args: RopeArguments) -> float:
        threads = max(self._threads(args) / args.machine.units, _THREADS_TO_FILL_SM / self.config.lanes * _MAX_LANES)
        return threads * (self.config.heads + _SETUP_COST)

    def _steps(self, args: RopeArguments) -> list[Step]:
        return [(rotate_pairs, self.config.threads, 1)]

    def _traits(self, args: RopeArguments) -> dict[str, str]:
        return {"interleaved": str(args.interleaved)}

    def launch(self, args: RopeArguments, workspace: View | None) -> Launch:
        _, head_stride, token_stride, _ = args.operands["out"].strides
        settings = EITHER_WAY, args.inverse, abs(head_stride) < abs(token_stride), self._threads_per_head(args)
        operands = (args.operands.get(name, ABSENT) for name in NAMES)
        grid = ceil_div(self._threads(args), self.config.threads)
        return Launch(Fixed(self.config, self.config), *settings, *operands, grid=grid)

    def _threads_per_head(self, args: RopeArguments) -> int:
        return int(ceil_div(args.width, 2 * self.config.lanes))

    def _threads(self, args: RopeArguments) -> int:
        batch, heads, length, _ = args.operands["x"].shape
        return int(batch * ceil_div(heads, self.config.heads) * length * self._threads_per_head(args))


def _attributes(view: View, vector: bool) -> TensorAttributes:
    free = (0,) * (len(view.shape) - 1)
    if vector and view.strides[-1] == 1:
        return TensorAttributes(view.dtype, (*free, 1), VECTOR_BYTES // view.dtype.itemsize)
    return TensorAttributes(view.dtype, (*free, 0))
