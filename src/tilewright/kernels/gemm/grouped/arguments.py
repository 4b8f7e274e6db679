"""The arguments of a grouped matmul."""

import collections
import copy
import itertools
import random
from collections.abc import Sequence
from typing import Any, Self

from tilewright.arrays import dtypes
from tilewright.arrays.quantized import Quantized
from tilewright.arrays.view import HOST, View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.outputs import check_output
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.quantized.arguments import ScaledGemmArguments
from tilewright.runtime.call import Call, array_at, host_integers
from tilewright.runtime.plans import Range

_FEW_ROWS = 64  # The cost model counts so few rows exactly, since each may bring in another group's weights.


class GroupedArguments(GemmArguments):
    """The arguments of `tilewright.grouped_matmul`, with the keywords of `GemmArguments`.

    Kernels see a batch of G matmuls, in which `a`, `outputs` and what else the groups share have a batch stride of 0.
    Matmul `g` is wanted only for the rows from `ends[g - 1]` to `ends[g]`, and the rows after the last are to be zero.
    """

    name = "grouped_gemm"

    ends: View
    _operand_names = "x", "w"
    _merges_batches = False
    trailing_inputs = _own_trailing = 1

    def __new__(cls, x: Any = None, w: Any = None, ends: Any = None, out: Any = None, **_: Any) -> Self:
        quantized = cls is GroupedArguments and Quantized in (type(x), type(w), type(out))
        return object.__new__(ScaledGroupedArguments if quantized else cls)  # type: ignore[return-value]

    def __init__(self, x: Any, w: Any, ends: Any, out: Any, **keywords: Any) -> None:
        self._given_ends = ends
        super().__init__(x, w, out, **keywords)

    def _flatten_operands(self, a: Any, b: Any) -> tuple[Any, Any, Sequence[Any], Sequence[str]]:
        a, b, arrays, names = super()._flatten_operands(a, b)
        return a, b, (self._given_ends, *arrays), ("ends", *names)

    def _read_operands(self, call: Call) -> tuple[View, View]:
        for slot, (rank, axes) in enumerate(((2, "(M, K)"), (3, "(G, K, N)"))):
            if len(shape := array_at(call, slot).shape) != rank:
                raise ArgumentError(f"{call.names[slot]} has shape {shape}; it must be {axes}")
        a, b = super()._read_operands(call)
        self.ends = ends = array_at(call, self.input_count - self.trailing_inputs)
        if ends.dtype not in (dtypes.int32, dtypes.int64):
            raise ArgumentTypeError(f"ends is {ends.dtype}; it must be int32 or int64")
        if ends.shape != b.shape[:1]:
            raise ArgumentError(f"ends has shape {ends.shape}, and {call.names[1]} has {b.shape[0]} groups")
        return a, b

    def _read_extras(self, call: Call, shape: tuple[int, ...]) -> None:
        call, groups, result, columns = copy.copy(call), shape[0], shape[1:], shape[-1] * self.gating.width
        call.items = items = list(call.items)
        if self._has_bias and type(bias := items[2]) is View:
            if (stretched := bias.broadcast_to((groups, columns))) is None:
                raise ArgumentError(f"bias has shape {bias.shape}, which does not broadcast to {(groups, columns)}")
            items[2] = stretched.with_axis(1)
        for x in items[2 + self._has_bias : self.input_count - self.trailing_inputs]:
            if type(x) is View and x.broadcast_to(shape) is None:
                raise ArgumentError(
                    f"{call.names[x.slot]} has shape {x.shape}, which broadcasts neither to the result's {result} "
                    f"nor, for each group, to {shape}"
                )
        super()._read_extras(call, shape)

    def _read_outputs(self, call: Call, count: int, shape: tuple[int, ...]) -> list[View]:
        given, outputs = call.items[self.input_count] is not None, super()._read_outputs(call, count, shape[1:])
        for out in outputs if given and self._has_bias else ():  # A row of the bias is read for other rows.
            check_output(call, out, out.shape, range(3, self.input_count))
        # With no group, there is still a result to make zero.
        return [x.restrided((self.ends.shape[0] or 1, *x.shape), (0, *x.strides)) for x in outputs]

    def _require_values(self, call: Call) -> None:
        """Ends on a GPU cannot be read without waiting for it, so there the kernel keeps them in bounds."""
        super()._require_values(call)
        if self.ends.device == HOST:
            require_ends(host_integers(self.ends), self.m)
            call.ranges.append(Range(self.ends.slot, 0, self.m))

    def _describe(self, a: View, b: View, outputs: list[View]) -> None:
        super()._describe(a, b, outputs)
        # A tile may start at any row, so nothing may be loaded in lines along M.
        self.contiguous_axes = (-1 if self.contiguous_axes[0] == -1 else 0), *self.contiguous_axes[1:]
        self.rounded_m = self.m if self.m <= _FEW_ROWS else self.rounded_m
        self.kind, self.size_class = (self.kind, "grouped"), (self.size_class, self.rounded_m)
        self.is_regular = False

    def tuning_class(self) -> list[str]:
        return ["grouped", *super().tuning_class()]

    def trial_values(self, slot: int) -> range | list[int]:
        """The rows fall into the groups at random, as the cost model supposes."""
        if slot != self.ends.slot:
            return super().trial_values(slot)
        groups = range(self.ends.shape[0])
        sizes = collections.Counter(random.Random(0).choices(groups, k=self.m) if groups else ())
        return list(itertools.accumulate(sizes[group] for group in groups))


class ScaledGroupedArguments(GroupedArguments, ScaledGemmArguments):
    """What `GroupedArguments` gives for `Quantized` values."""


def require_ends(ends: Sequence[int], rows: int) -> None:
    """Refuses ends that decrease, or that lie outside the rows."""
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        if not start <= end <= rows:
            raise ArgumentError(
                f"ends[{group}] is {end}; it must be from {start}, where its group starts, to {rows}, the rows of x"
            )
