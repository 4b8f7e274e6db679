"""How the command line describes attention's forward pass."""

from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments.stand_ins import ArraySpec
from tilewright.catalog.problems import DTYPE, Option, Problem, Template, register_template
from tilewright.kernels.attention.arguments import AttentionArguments

_OPTIONS = {
    "dtype": DTYPE,
    "shape": Option("SIZES", "the batch, the heads, the queries and the head size", "4,32,4096,128"),
    "layout": Option("LETTERS", "n (row-major) or h (the heads lie inside the rows, as a model has them)", "h"),
    "keys": Option("COUNT", "the number of keys, if not that of the queries"),
    "kv_heads": Option("COUNT", "the heads of K and V, if not those of Q"),
    "causal": Option(None, "hide the keys after each query"),
    "function": Option("PLACE:NAME", "the score_mod, as FILE.py:NAME or MODULE:NAME", labeled=False),
}


def _attention(problem: Problem) -> AttentionArguments:
    if len(shape := problem.sizes("shape")) != 4:
        raise ArgumentError(f"--shape has {len(shape)} sizes; it must be the batch, heads, queries and head size")
    (batch, heads, queries, size), layout = shape, problem.layout("n", "h")

    def array(heads: int, length: int) -> ArraySpec:
        strides = (length * heads * size, size, heads * size, 1) if layout == "h" else None
        return ArraySpec((batch, heads, length, size), problem.dtype, strides, problem.device)

    def number(option: str, default: int) -> int:
        return problem.number(option) if option in problem.words else default

    q, k = array(heads, queries), array(number("kv_heads", heads), number("keys", queries))
    score_mod = problem.load_function(problem.words.get("function"))
    return AttentionArguments(q, k, k, array(heads, queries), causal="causal" in problem.words, score_mod=score_mod)


register_template(Template(AttentionArguments, _attention, _OPTIONS))
