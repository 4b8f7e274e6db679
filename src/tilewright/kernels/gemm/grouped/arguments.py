"""The arguments of the matmuls that are grouped along M, and along K."""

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
from tilewright.catalog.arguments.elements import Signature
from tilewright.catalog.arguments.outputs import check_output
from tilewright.kernels.common import ceil_div
from tilewright.kernels.gemm.arguments import GemmArguments, plain_operands
from tilewright.kernels.gemm.grouped.row_sums import SUMMED_COLUMNS
from tilewright.kernels.gemm.quantized.arguments import ScaledGemmArguments
from tilewright.runtime.call import Call, array_at, host_integers
from tilewright.runtime.plans import Range

_FEW_ROWS = 64  # The cost model counts so few rows exactly, since each may bring in another group's weights.


class RaggedArguments(GemmArguments):
    """A batch of matmuls, each of which has one group of its first operand's rows. The last input is their `ends`.

    If the operand "a" or "b" is `gathered`, the int32 `indices` of its rows follow `ends`. That operand then has a row
    for each index, and `source` is the array that they come from.
    """

    name = "grouped_gemm"

    ends: View
    gathered: str | None = None
    indices: View
    source: View
    # If this is set, the epilogue's last result is added up along each row, and the last output holds those `sums`.
    sums_rows = False
    sums: View
    _given_ends: Any
    _rows: int
    _merges_batches = False
    trailing_inputs = _own_trailing = 1

    def _flatten_operands(self, a: Any, b: Any) -> tuple[Any, Any, Sequence[Any], Sequence[str]]:
        a, b, arrays, names = super()._flatten_operands(a, b)
        return a, b, (self._given_ends, *arrays), ("ends", *names)

    def _read_ends(self, call: Call, rows: int) -> View:
        self.ends, self._rows = array_at(call, self.input_count - self.trailing_inputs), rows
        if self.ends.dtype not in (dtypes.int32, dtypes.int64):
            raise ArgumentTypeError(f"ends is {self.ends.dtype}; it must be int32 or int64")
        return self.ends

    def _read_gathered(self, call: Call, a: View, b: View) -> tuple[View, View]:
        """Returns the operands, with a row for each index in one that is gathered."""
        if self.gathered is None:
            return a, b
        self.source, self.indices = a if self.gathered == "a" else b, array_at(call, self.input_count - 1)
        if self.indices.dtype is not dtypes.int32 or len(self.indices.shape) != 1 or self.source.strides[1] != 1:
            raise ArgumentError("a gather takes a vector of int32 indices, and an operand whose rows are contiguous")
        rows = self.source.restrided((*self.indices.shape, self.source.shape[1]), self.source.strides)
        return (rows, b) if self.gathered == "a" else (a, rows)

    def _read_outputs(self, call: Call, count: int, shape: tuple[int, ...]) -> list[View]:
        if self.sums_rows:
            count, self.sums = count - 1, array_at(call, count - 1)
            check_output(call, self.sums, (shape[0], ceil_div(shape[1], SUMMED_COLUMNS)), ())
        return super()._read_outputs(call, count, shape)

    def _describe(self, a: View, b: View, outputs: list[View]) -> None:
        super()._describe(a, b, outputs)
        self.kind = self.kind, self.gathered, self.sums_rows
        if self.sums_rows:
            self.output_slots = *self.output_slots, self.sums.slot

    def _signature(self, dtype: dtypes.DType | None = None) -> Signature:
        found = super()._signature(dtype)
        return found._replace(dtypes=found.dtypes[:-1]) if self.sums_rows else found

    def tuning_class(self) -> list[str]:
        return [*super().tuning_class(), *([f"gathering {self.gathered}"] if self.gathered else [])]

    def _require_values(self, call: Call) -> None:
        """Ends on a GPU cannot be read without waiting for it, so there the kernel keeps them in bounds."""
        super()._require_values(call)
        if self.ends.device == HOST:
            require_ends(host_integers(self.ends), self._rows)
            call.ranges.append(Range(self.ends.slot, 0, self._rows))

    def trial_values(self, slot: int) -> range | list[int]:
        """The rows fall into the groups at random, as the cost model supposes."""
        if slot != self.ends.slot:
            return super().trial_values(slot)
        groups = range(self.ends.shape[0])
        sizes = collections.Counter(random.Random(0).choices(groups, k=self._rows) if groups else ())
        return list(itertools.accumulate(sizes[group] for group in groups))


class GroupedArguments(RaggedArguments):
    """The arguments of `tilewright.grouped_matmul`, with the keywords of `GemmArguments`.

    Kernels see a batch of G matmuls, in which `a`, `outputs` and what else the groups share have a batch stride of 0.
    Matmul `g` is wanted only for the rows from `ends[g - 1]` to `ends[g]`, and the rows after the last are to be zero.
    """

    _operand_names = "x", "w"

    def __new__(cls, x: Any = None, w: Any = None, ends: Any = None, out: Any = None, **_: Any) -> Self:
        quantized = cls is GroupedArguments and Quantized in (type(x), type(w), type(out))
        return object.__new__(ScaledGroupedArguments if quantized else cls)  # type: ignore[return-value]

    def __init__(self, x: Any, w: Any, ends: Any, out: Any, **keywords: Any) -> None:
        self._given_ends = ends
        super().__init__(x, w, out, **keywords)

    def _read_operands(self, call: Call) -> tuple[View, View]:
        _require_axes(call, "MK", "GKN")
        a, b = self._read_gathered(call, *super()._read_operands(call))
        if (ends := self._read_ends(call, a.shape[0])).shape != b.shape[:1]:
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

    def _describe(self, a: View, b: View, outputs: list[View]) -> None:
        super()._describe(a, b, outputs)
        # A tile may start at any row, so nothing may be loaded in lines along M.
        self.contiguous_axes = (-1 if self.contiguous_axes[0] == -1 else 0), *self.contiguous_axes[1:]
        self.rounded_m = self.m if self.m <= _FEW_ROWS else self.rounded_m
        self.kind, self.size_class = (self.kind, "grouped"), (self.size_class, self.rounded_m)
        self.is_regular = False

    def tuning_class(self) -> list[str]:
        return ["grouped", *super().tuning_class()]


class ScaledGroupedArguments(GroupedArguments, ScaledGemmArguments):
    """What `GroupedArguments` gives for `Quantized` values."""


class OuterArguments(RaggedArguments):
    """The arguments of a matmul that is grouped along K: `out[g] = a[rows].T @ b[rows]` for the rows of group `g`.

    Kernels see a batch of G matmuls, in which both operands have a batch stride of 0 and K is all the rows.
    """

    fills = True  # If not, the result of an empty group stays as it is.
    adds = False  # If so, the results are added to the output, which has at least 32 bits.

    def __init__(self, a: Any, b: Any, ends: Any, out: Any, **keywords: Any) -> None:
        self._given_ends = ends
        super().__init__(a, b, out, **keywords)

    def _read_operands(self, call: Call) -> tuple[View, View]:
        _require_axes(call, "MP", "MQ")
        a, b = self._read_gathered(call, *plain_operands(call))
        if not a.dtype.is_float:
            raise ArgumentTypeError(f"a and b are {a.dtype}; they must be floats")
        if a.shape[0] != b.shape[0]:
            raise ArgumentError(f"a has {a.shape[0]} rows and b has {b.shape[0]}; they must have as many")
        if len(groups := self._read_ends(call, a.shape[0]).shape) != 1:
            raise ArgumentError(f"ends has shape {groups}; it must be (G,)")
        a = a.transposed()
        return a.restrided((*groups, *a.shape), (0, *a.strides)), b

    def _describe(self, a: View, b: View, outputs: list[View]) -> None:
        super()._describe(a, b, outputs)
        # A group may start at any row, so nothing may be loaded in lines along K.
        axes = -2 * (a.strides[-2] == 1), -1 * (b.strides[-1] == 1)
        self.contiguous_axes = *axes, *self.contiguous_axes[2:]
        self.kind, self.is_regular = (self.kind, "grouped along K", axes, self.adds), False

    def tuning_class(self) -> list[str]:
        return ["grouped along K", *super().tuning_class()]


def _require_axes(call: Call, *operands: str) -> None:
    """Each operand must have an axis for each letter."""
    for slot, axes in enumerate(operands):
        if len(shape := array_at(call, slot).shape) != len(axes):
            raise ArgumentError(f"{call.names[slot]} has shape {shape}; it must be ({', '.join(axes)})")


def require_ends(ends: Sequence[int], rows: int) -> None:
    """Refuses ends that decrease, or that lie outside the rows."""
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        if not start <= end <= rows:
            raise ArgumentError(
                f"ends[{group}] is {end}; it must be from {start}, where its group starts, to {rows}, the rows of x"
            )
