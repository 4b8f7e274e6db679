"""Keeps ptxas from moving arithmetic across a wait."""

from tilewright.arrays import dtypes
from tilewright.base.errors import CompileError
from tilewright.lang.inline import assembly
from tilewright.lang.ir import Intrinsic
from tilewright.lang.threads import grid_size
from tilewright.lang.trace import emit
from tilewright.lang.values import Value


def compute_first(*values: Value) -> None:
    """Makes a GPU compute the float32 `values`, and all that they depend on, before whatever follows.

    ptxas reorders freely within a basic block, and moves a `wgmma_wait` above the arithmetic that was meant to run
    beside the MMA. This ends the block with a branch that needs the values. The whole warp must take part.
    """
    if not all(isinstance(x, Value) and x.dtype is dtypes.float32 and x.lanes == 1 for x in values):
        raise CompileError(f"compute_first takes run-time float32 scalars, not {values!r}")
    # The branch is never taken: no sum is a signaling NaN, and no grid is that high. The vote makes it uniform.
    total = "".join(f"add.f32 x, x, %{i}; " for i in range(len(values)))
    bits = f".reg .f32 x; mov.f32 x, 0f3F800000; {total}mov.b32 t, x;" if values else "mov.b32 t, %0;"
    loop = "setp.eq.b32 p, t, 0x7F800001; AGAIN: vote.sync.any.pred q, p, -1; @q bra.uni AGAIN;"
    text = f"{{.reg .pred p, q; .reg .b32 t; {bits} {loop}}}"
    operands = values or (grid_size(1).to(dtypes.int32),)
    emit(Intrinsic("compute_first", assembly(text, operands), ";", simulated="ballot(self, 0);"), *operands)
