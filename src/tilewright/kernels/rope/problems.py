"""How the command line describes RoPE. The float32 tables cover the whole head, and each token has a position."""

from tilewright.arrays import dtypes
from tilewright.base.errors import ArgumentError
from tilewright.catalog.problems import DTYPE, Option, Problem, Template, register_template
from tilewright.kernels.rope.arguments import RopeArguments

_OPTIONS = {
    "dtype": DTYPE,
    "shape": Option("SIZES", "the batch, the heads, the tokens and the head size", "4,32,4096,128"),
    "layout": Option("LETTERS", "n (row-major)", "n"),
}


def _rope(problem: Problem) -> RopeArguments:
    if len(shape := problem.sizes("shape")) != 4:
        raise ArgumentError(f"--shape has {len(shape)} sizes; it must be the batch, heads, tokens and head size")
    batch, _, length, size = shape
    x, table = (
        problem.array(shape, problem.dtype, problem.layout("n")),
        problem.array((length, size // 2), dtypes.float32),
    )
    return RopeArguments(x, table, table, x, positions=problem.array((batch, length), dtypes.int64))


register_template(Template(RopeArguments, _rope, _OPTIONS))
