"""Tilewright's own matmul kernels share this base class."""

from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.options import options
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.gating import GATED
from tilewright.kernels.gemm.kernel import ComposedGemm

HALF_DTYPES = (lang.bfloat16, lang.float16)


class BuiltinGemm(ComposedGemm):
    """Under `options.batch_invariant` only `invariant` kernels run, which all accumulate along K in one order."""

    _takes_regular = False

    def __init__(
        self, args: GemmArguments, composition: Composition, name: str, invariant: bool, **keywords: Any
    ) -> None:
        super().__init__(args, composition, name, **keywords)
        self._kind = args.kind
        # A sum in int64 is the same in any order, and few kernels can make it.
        order_matters = options.batch_invariant and args.accumulator_dtype is not lang.int64
        self.varies_with_batch_size = order_matters and (not invariant or composition.schedule.splits)

    def operand_refusal(self, args: GemmArguments, natively: bool = False) -> str | None:
        """Regular arguments of the kernel's kind all get one answer, and an unseen shape has no time to ask again.

        Those of another kind may pass only because an axis has size 1.
        """
        regular = args.is_regular and not args.stated_attributes and args.kind == self._kind
        if regular and self._takes_regular:
            return None
        if (reason := super().operand_refusal(args, natively)) is None and regular:
            self._takes_regular = True
        return reason

    def _kind_refusal(self) -> str | None:
        """Our components fit unless they pair, transpose or load along an odd M. A search has no time to ask."""
        transposes = any(not x.k_major and x.dtype.bits != 16 for x in self.operands)
        narrow = not self.operands[self.swapped].k_major and self.block[self.swapped] % 32
        return super()._kind_refusal() if self.gating is GATED or transposes or narrow else None

    def refusal(self, args: GemmArguments) -> str | None:
        if self.varies_with_batch_size:
            return "its order of summation is not the batch-invariant one"
        return super().refusal(args)


def tensor_core_dtype(args: GemmArguments) -> DType:
    """Gives the operands' dtype if tensor cores may take it, or else bfloat16, so that their kernels say why not."""
    dtype = args.a.dtype
    suits = dtype in (*HALF_DTYPES, lang.int8) or (dtype is lang.float32 and options.allow_tf32)
    return dtype if suits else lang.bfloat16
