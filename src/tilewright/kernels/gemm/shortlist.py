"""A few matmul kernels that serve every number of rows, for passes whose length changes from call to call.

Over all lengths the catalog's best are some twenty kernels for each fused function, and each compiles when a length
first needs it. A shortlist compiles as a whole in the first call. By the cost model, a layer's matmuls on Hopper then
take up to 5% longer from a thousand rows up, and up to a third longer below that, where the host sets a pass's pace.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from tilewright.base.errors import CompileError
from tilewright.catalog.kernel import Kernel
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.catalog.selection import Recipe, by_cost, select

# The first list that has a kernel for the arguments serves them. Dense and grouped matmuls share these names.
SHORTLISTS = (
    (
        "hopper_cooperative_32x64_swapped_split_shallow",
        "hopper_pingpong_64x128",
        "hopper_pingpong_128x128_cluster2",
        "hopper_cooperative_128x256_cluster2",
    ),
    ("hopper_pingpong_128x96",),  # It takes stacked weights whose rows are only multiples of 32.
    ("hopper_pingpong_128x128_any_out",),
    ("hopper_cooperative_128x128_any_a_b_out",),
    ("ampere_64x64_split", "ampere_64x64", "ampere_128x128"),
    ("ampere_128x64_any",),
    ("portable_32x32", "portable_128x64", "portable_128x128"),
    ("portable_4x32", "portable_96x128"),
)


class Shortlist(Recipe):
    """As `kernel=`, it takes the place of the catalog's whole ranking."""

    def kernel(self, args: Any) -> Kernel[Any]:
        """Returns the cheapest of the shortlist, and starts to compile the others. A user's kernel keeps its place."""
        if not isinstance(best := select(args), BuiltinKernel):
            return best
        for names in SHORTLISTS:
            if listed := [x for x in by_cost(args) if x.metadata.name in names and x.supports(args)]:
                for kernel in listed:
                    with contextlib.suppress(CompileError):  # A call that needs this kernel gets the error.
                        kernel.prepare(args)
                return listed[0]
        return best


_SHORTLIST = Shortlist()
_wanted: ContextVar[Recipe | None] = ContextVar("shortlist", default=None)

shortlist = _wanted.get  # It returns the `kernel=` for a fused block's matmuls, which is None outside `any_length`.


@contextlib.contextmanager
def any_length() -> Iterator[None]:
    """The fused blocks take their matmuls from the shortlist, so that after one pass no length compiles anything."""
    token = _wanted.set(_SHORTLIST)
    try:
        yield
    finally:
        _wanted.reset(token)
