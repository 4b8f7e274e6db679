"""Keeps ptxas from moving arithmetic across a wait."""

from tilewright.arrays import dtypes
from tilewright.base.errors import CompileError
from tilewright.lang.inline import assembly
from tilewright.lang.ir import Intrinsic
from tilewright.lang.trace import emit
from tilewright.lang.values import Value


def compute_first(*values: Value) -> None:
    """Makes a GPU compute the float32 `values`, and all that they depend on, before whatever follows.

    ptxas reorders freely within a basic block, and moves a `wgmma_wait` above the arithmetic that was meant to run
    beside the MMA. This ends the block with a branch that needs the values. The whole warp must take part.
    """
    if not all(isinstance(x, Value) and x.dtype is dtypes.float32 and x.lanes == 1 for x in values):
        raise CompileError(f"compute_first takes run-time float32 scalars, not {values!r}")
    tests = "".join(f"setp.gt.or.f32 p, %{i}, 0f7E000000, p; " for i in range(len(values)))
    tests += "vote.sync.any.pred p, p, -1; @!p bra.uni DONE;" if values else ""
    loop = "AGAIN: mov.u32 t, %%clock; setp.eq.u32 p, t, 0; vote.sync.any.pred p, p, -1; @p bra.uni AGAIN;"
    text = f"{{.reg .pred p; .reg .u32 t; setp.ne.u32 p, 0, 0; {tests} {loop} DONE:}}"
    emit(Intrinsic("compute_first", assembly(text, values), ";"), *values)
