"""What the host works out about an operand's way to its stage."""

from typing import NamedTuple

from tilewright.kernels.gemm.mainloops.lockstep import Mainloop
from tilewright.kernels.tile.geometry import OperandTile
from tilewright.kernels.tile.loaders import MAX_TASKS
from tilewright.kernels.tile.strategies import Share, Strategy


class LoadConfig(NamedTuple):
    """An operand's strategy, its sheet as the threads share it, and its sheet as the stage holds it."""

    strategy: Strategy
    share: Share
    staged: OperandTile

    def refusal(self, mainloop: Mainloop) -> str | None:
        """Why that mainloop cannot load the operand in this way, or None."""
        strategy, share, staged = self
        if strategy.kind not in mainloop.kinds:
            return f"{type(mainloop).__name__} runs only {' and '.join(mainloop.kinds)} strategies"
        if strategy.kind != "sync":
            if staged.dtype is not share.sheet.dtype:
                return f"only a synchronous strategy converts {share.sheet.dtype} to {staged.dtype}"
            if staged.k_major != share.sheet.k_major and (strategy.kind == "tma" or share.lanes > 1):
                axis = "K" if staged.k_major else "the outer axis"
                return f"the tile needs {axis} contiguous, and it cannot transpose"
        if reason := strategy.refusal(share) or strategy.layout.refusal(staged):
            return reason
        holds = strategy.precompute_job or mainloop.holds_loads or strategy.kind != "sync"
        if holds and (tasks := strategy.tasks(share)) > MAX_TASKS:
            return f"each thread would hold {tasks} tasks, and the limit is {MAX_TASKS}"
        return None
