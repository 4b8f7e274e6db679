"""Hopper's matmuls of operands that lie in several arrays, which act as one without being copied.

Such a matmul is a sum of *terms*, which follow one another along K. Each term has its own A, and a B whose *pieces* lie
side by side. The readers choose a tensor map for each box, so the mainloop is the dense one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.kernels.common import ceil_div
from tilewright.kernels.gemm.arguments import GemmArguments, plain_operands
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.dense import DENSE_CONFIGS, DenseHopperGemm, hopper_kernels
from tilewright.kernels.gemm.kernel import OperandSpec
from tilewright.kernels.gemm.mainloops.base import PlainAccumulator
from tilewright.kernels.tile.loaders import Reader, TmaReader
from tilewright.kernels.tile.mma.base import DEPTH_BYTES, Step
from tilewright.kernels.tile.stages import WIDEST_SWIZZLE
from tilewright.lang.values import Index, where
from tilewright.runtime.call import Call, array_at

_BOX_COLUMNS = 64  # A box has at most this many columns of a B in several pieces, whose widths must be multiples.
_CONFIGS = [x for x in DENSE_CONFIGS if not x.unaligned]


class Term(NamedTuple):
    """(M, K) `a` times the (K, N_i) `pieces`."""

    a: View
    pieces: Sequence[View]


class StackedGemmArguments(GemmArguments):
    """The inputs are those of a matmul with the first weight, then the other weights, and then any `t` and `u`.

    If the call `is_linear`, it is `x @ W.T + t @ u.T`, and otherwise `x @ W + t @ u`. `W` is the weights' stack.
    `a` and `b` stand for the whole operands, and only the `terms` may be read. `rank` is R, rounded up to the depth of
    whole MMA instructions.
    """

    tunable = False

    is_linear: bool
    has_low_rank: bool
    terms: list[Term]
    rank: int

    def _read_operands(self, call: Call) -> tuple[View, View]:
        plain_operands(call)
        slots = 0, 1, *range(self.input_count - self.trailing_inputs, self.input_count)
        x, *weights = views = [array_at(call, slot) for slot in slots]
        for view in views:
            if len(view.shape) != 2:
                raise ArgumentError(f"{call.names[view.slot]} has shape {view.shape}; it must be a matrix")
            if view.dtype is not x.dtype:
                names = f"x is {x.dtype} and {call.names[view.slot]} is {view.dtype}"
                raise ArgumentTypeError(f"{names}; they must have one dtype")
        weights, low_rank = (weights[:-2], weights[-2:]) if self.has_low_rank else (weights, [])
        shape = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
        if any(weight.shape[1] != shape[1] for weight in weights):
            raise ArgumentError(f"cannot stack weights of shapes {', '.join(str(x.shape) for x in weights)}")
        self._shapes, whole = (x.shape, shape), weights[0].restrided(shape, weights[0].strides)
        if self.is_linear:
            self.terms, whole = [Term(x, [weight.transposed() for weight in weights])], whole.transposed()
        else:
            self.terms = list(map(Term, _columns(x, [weight.shape[0] for weight in weights]), zip(weights)))
        if low_rank:
            t, u = low_rank[0], low_rank[1].transposed() if self.is_linear else low_rank[1]
            if (t.shape[0], *u.shape) != (x.shape[0], t.shape[1], whole.shape[1]):
                given = f"t of shape {t.shape} and u of shape {low_rank[1].shape}"
                raise ArgumentError(f"{given} do not make a term of shape {(x.shape[0], whole.shape[1])}")
            self.terms.append(Term(t, [u]))
        return x, whole

    def _describe(self, a: View, b: View, outputs: list[View]) -> None:
        super()._describe(a, b, outputs)
        self.a, (self.unsplit_b, *_) = self.terms[0]  # The launch passes these as its operands.
        depth = WIDEST_SWIZZLE // a.dtype.itemsize
        self.k = sum(ceil_div(term.a.shape[1], depth) * depth for term in self.terms)
        grain = max(DEPTH_BYTES // a.dtype.itemsize, 1)
        self.rank = ceil_div(self.terms[-1].a.shape[1], grain) * grain if self.has_low_rank else 0
        self.kind = "stacked", tuple(len(term.pieces) for term in self.terms), self.rank, self.kind
        self.size_class, self.is_regular = (self.size_class, self.k), False


def _columns(x: View, widths: Sequence[int]) -> Iterator[View]:
    start = 0
    for width in widths:
        part = x.restrided((x.shape[0], width), x.strides)
        part.address += start * x.strides[1] * x.dtype.itemsize
        start += width
        yield part


class StackedReader(TmaReader):
    """Reads the tensor maps of each term's pieces. No box may span two pieces.

    Each term starts on a multiple of `depth` along K, and TMA fills the gap before it with zeros.
    """

    def __init__(self, terms: Sequence[Sequence[lang.TensorMap]], k_major: bool, depth: int) -> None:
        super().__init__(terms[0][0], k_major)
        self._terms = [[TmaReader(x, k_major) for x in pieces] for pieces in terms]
        self._depths = [ceil_div(pieces[0].k, depth) * depth for pieces in self._terms]
        self.outer, self.k = sum(x.outer for x in self._terms[0]), sum(self._depths)

    def box(self, spot: Any, k: Index) -> tuple[Any, ...]:
        _, outer, first = spot
        in_terms = [
            _find(outer, [x.outer for x in pieces], [(x.tensor_map._address,) for x in pieces])
            for pieces in self._terms
        ]
        address, outer, k = _find(first + k, self._depths, in_terms)
        return dataclasses.replace(self.tensor_map, _address=address), (outer, k) if self.k_major else (k, outer)


def _find(position: Index, sizes: Sequence[Index], choices: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Returns the choice for the span that `position` lies in, and then the position within it. The last has no end."""
    found = *choices[0], position
    for size, choice in zip(sizes, choices[1:], strict=False):
        position = position - size
        found = tuple(map(functools.partial(where, position >= 0), (*choice, position), found))
    return found


class ShortEndAccumulator(PlainAccumulator):
    """Its last step multiplies only the first `depth` of K, since the rest of a low-rank term's tiles is zeros."""

    depth: ClassVar[int]

    @lang.function
    def issue(self, step: Step, k: Index, release: Callable[[], None]) -> None:
        params = self.params
        if k + params.block.k < params.a.reader.k:
            params.mma.multiply(params.block, self.warp, step, self.acc)
        else:
            params.mma.multiply(params.block._replace(k=self.depth), self.warp, step, self.acc)


@functools.cache
def _ending_after(depth: int) -> type[ShortEndAccumulator]:
    return type(f"ShortEndAccumulator{depth}", (ShortEndAccumulator,), {"depth": depth, "__module__": __name__})


class StackedGemm(DenseHopperGemm[StackedGemmArguments]):
    """The dense Hopper configs whose operands both go through TMA."""

    operation = StackedGemmArguments

    def __init__(
        self, args: StackedGemmArguments, composition: Composition, *others: Any, swapped: bool = False, **keywords: Any
    ) -> None:
        self._counts = [len(term.pieces) for term in args.terms]
        pairs = args.gating.moves_columns and not composition.schedule.splits  # Each half then has its own boxes.
        if self._counts[0] > 1 and args.contiguous_axes[1] == -2 and not pairs:
            name, width = ("a", composition.block[0]) if swapped else ("b", composition.block[1])
            tma = getattr(composition, name)
            narrower = tma.in_boxes(width // math.gcd(width // tma.multicast, _BOX_COLUMNS))
            composition = dataclasses.replace(composition, **{name: narrower})
        if depth := args.rank % composition.block[2]:
            composition = dataclasses.replace(composition, accumulator=_ending_after(depth))
        super().__init__(args, composition, *others, swapped=swapped, **keywords)

    @classmethod
    def generate_kernels(cls, args: StackedGemmArguments) -> Iterator[Self]:
        return hopper_kernels(cls, args, _CONFIGS)

    def refusal(self, args: StackedGemmArguments) -> str | None:
        if reason := super().refusal(args):
            return reason
        for name, spec, view in self._arrays(args):
            if reason := spec.attributes().refusal(name, view) or spec.refusal(name, view):
                return reason
        if len(widths := [x.shape[1] for x in args.terms[0].pieces]) == 1:
            return None
        if self.mainloop_gating.moves_columns:
            return None if widths == [args.n] * 2 else "the pieces of b are not the halves of the gate"
        box = self._map_spec(not self.swapped, 2).box_dim[0 if self._b.transposed else 1]
        return f"the pieces of b are not multiples of {box} wide" if any(x % box for x in widths) else None

    def _arrays(self, args: StackedGemmArguments) -> Iterator[tuple[str, OperandSpec, View]]:
        for i, (a, pieces) in enumerate(args.terms):
            yield f"a{i}_0", self._a, a
            yield from ((f"b{i}_{j}", self._b, piece) for j, piece in enumerate(pieces))

    def _auxiliaries(self, args: StackedGemmArguments) -> dict[str, Any]:
        return {name: spec.argument(view) for name, spec, view in list(self._arrays(args))[2:]}

    def _readers(self, a: Any, b: Any, auxiliaries: dict[str, Any]) -> tuple[Reader, Reader]:
        names = "ba" if self.swapped else "ab"
        maps = auxiliaries | {f"{names[0]}0_0": a, f"{names[1]}0_0": b}

        def reader(name: str, k_major: bool) -> Reader:
            counts = self._counts if name == "b" else [1] * len(self._counts)
            terms = [[maps[f"{name}{i}_{j}"] for j in range(count)] for i, count in enumerate(counts)]
            return StackedReader(terms, k_major, self.block.k)

        return reader(names[0], self.operands[0].k_major), reader(names[1], self.operands[1].k_major)
