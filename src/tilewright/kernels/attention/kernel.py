"""The base of attention's kernels in the catalog, and the arrays that they cut from their workspace."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View, contiguous_strides
from tilewright.catalog import Launch, TensorAttributes
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.kernels.attention.arguments import BaseArguments, has_unit_stride
from tilewright.kernels.common import ceil_div
from tilewright.lang.parameters import ALIGNED, UNIT, VECTOR_BYTES, TensorSpec
from tilewright.runtime.specs import any_wide, is_wide

A = TypeVar("A", bound=BaseArguments)

HEAD_ARRAYS = "q", "k", "v", "out", "d_out", "dq", "dk", "dv"  # The last axis of these is a head's.
_SCRATCH_ALIGNMENT = 128

Scratch = Mapping[str, tuple[tuple[int, ...], DType]]


class AttentionKernel(BuiltinKernel[A]):
    """A chain of launches for either pass. Every size but the heads' is a run-time value, so it compiles nothing.

    A subclass gives `_scratch`, `_launches` and `_steps`. Each array of the user's must reach a kernel as its operand
    or as a tensor map, since any other view is taken for scratch memory.
    """

    fuses = True

    def leaves_dq(self, args: A) -> bool:
        """Says whether it can give the output `dq_sums`, and then leave `dq` unwritten."""
        return False

    def refusal(self, args: A) -> str | None:
        if "dq_sums" in args.operands and not self.leaves_dq(args):
            return "it does not add up dQ in float32"
        return None if args.kind == self._kind else "it is for other head sizes, dtypes or rules"

    def workspace_bytes(self, args: A) -> int:
        return sum(_padded_bytes(shape, dtype) for shape, dtype in self._scratch(args).values())

    def launch(self, args: A, workspace: View | None) -> Launch:
        arrays, offset = {}, 0
        for name, (shape, dtype) in self._scratch(args).items():
            assert workspace is not None
            arrays[name] = view = workspace.restrided(shape, contiguous_strides(shape))
            view.dtype, view.address = dtype, view.address + offset
            offset += _padded_bytes(shape, dtype)
        launches = self._launches(args, arrays)
        for launch, following in itertools.pairwise(launches):
            launch.next_launch = following
        return launches[0]

    def _attributes_of(self, args: A, aligned: bool) -> dict[str, TensorAttributes]:
        """Returns the operands for the metadata. With `aligned`, each head's row must be whole 16-byte vectors."""
        self._kind, self._aligned = args.kind, aligned
        attributes = {}
        for name, view in args.operands.items():
            is_vectors = aligned and name in HEAD_ARRAYS
            units = (int(is_vectors or has_unit_stride(view)),) if view.shape else ()
            divisibility = VECTOR_BYTES // view.dtype.itemsize if is_vectors else 1
            attributes[name] = TensorAttributes(view.dtype, (0,) * (len(view.shape) - 1) + units, divisibility)
        return attributes

    def _scratch(self, args: A) -> Scratch:
        """Returns the shape and dtype of each scratch array. With several axes, rows must be whole 16-byte vectors."""
        return {}

    def _launches(self, args: A, scratch: Mapping[str, View]) -> Sequence[Launch]:
        """Returns one launch for each of `_steps`. One that is not needed has a grid of 0."""
        raise NotImplementedError

    def _spec(self, args: A, view: View) -> TensorSpec:
        if any(view is x for x in args.operands.values()):
            spec = super()._spec(args, view)
            return spec._replace(aligned_rows=spec.aligned_address)
        strides = (ALIGNED,) * (len(view.shape) - 1) + (UNIT,)
        return TensorSpec(view.dtype, strides, True, False, is_wide(view))

    def _class_key(self, args: A, arguments: Sequence[Any]) -> Hashable:
        """The kind has settled all but the width of the offsets, and the types of the numbers in `score_args`."""
        return any_wide(arguments), *[x.dtype for x in args.score_args]

    def _traits(self, args: A) -> dict[str, str]:
        return {"head sizes": f"{args.traits.dim} and {args.traits.value_dim}"}


def _padded_bytes(shape: tuple[int, ...], dtype: DType) -> int:
    """An empty array takes room too, so that the workspace exists whenever a launch refers to it."""
    return int(ceil_div(max(math.prod(shape) * dtype.itemsize, 1), _SCRATCH_ALIGNMENT)) * _SCRATCH_ALIGNMENT
