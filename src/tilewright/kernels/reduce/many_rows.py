"""A choice among the row kernels that is the same for every number of rows, so that a new length compiles nothing."""

from typing import Any

from tilewright.catalog.kernel import Kernel
from tilewright.catalog.registry import candidates
from tilewright.catalog.selection import Recipe, select
from tilewright.kernels.reduce.arguments import ReductionArguments
from tilewright.kernels.reduce.configs import MANY_ROWS
from tilewright.kernels.reduce.kernel import RowKernel


class _ForManyRows(Recipe):
    def kernel(self, args: ReductionArguments) -> Kernel[Any]:
        """Returns the best for rows of this size, if there were very many. A user's kernel keeps its place."""
        if type(best := select(args)) is not RowKernel:
            return best
        ours = [x for x in candidates(args).everything if type(x) is RowKernel]
        return next(x for x in sorted(ours, key=lambda x: x.cost_of_rows(args, MANY_ROWS)) if x.supports(args))


FOR_MANY_ROWS = _ForManyRows()
