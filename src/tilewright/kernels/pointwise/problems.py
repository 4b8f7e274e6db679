"""How the command line describes an elementwise function and a fill."""

import re

from tilewright.arrays.dtypes import DType
from tilewright.base.errors import ArgumentError
from tilewright.catalog.problems import DTYPE, OUT_DTYPE, Option, Problem, Template, register_template
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, FillArguments

_SHAPE = Option("SIZES", "the result's sizes", "4096,4096")
_ELEMENTWISE_OPTIONS = {
    "dtype": DTYPE,
    "shape": _SHAPE,
    "layout": Option("LETTERS", "n (row-major), t (transposed) or r (a row vector) for each input", "nn"),
    "out_dtype": OUT_DTYPE,
    "function": Option("PLACE:NAME", "the function, as FILE.py:NAME or MODULE:NAME", labeled=False),
}
_FILL_OPTIONS = {
    "dtype": DTYPE,
    "shape": _SHAPE,
    "layout": Option("LETTERS", "n (row-major) or t (transposed)", "n"),
    "value": Option("NUMBER", "the value, without which it is zero_"),
}


def _elementwise(problem: Problem) -> ElementwiseArguments:
    shape, layout = problem.sizes("shape"), problem.words["layout"]
    function = problem.load_function(problem.words.get("function"))
    if not re.fullmatch("[ntr]+", layout):
        raise ArgumentError(f"--layout is {layout!r}; it must have n, t or r for each input")
    if function is None and len(layout) > 2:
        raise ArgumentError("--layout has more than two inputs, so it needs a --function")
    inputs = [problem.array(shape, problem.dtype, letter) for letter in layout]

    def writing(*dtypes: DType) -> ElementwiseArguments:
        outputs, b = tuple(problem.array(shape, x) for x in dtypes), inputs[1] if len(inputs) > 1 else None
        return ElementwiseArguments(inputs[0], b, outputs, more=inputs[2:], function=function)

    results = writing(problem.dtype).result_dtypes(inputs) or (problem.dtype,)
    arguments = writing(*(problem.out_dtype or x for x in results))
    arguments.out_dtype = problem.out_dtype
    return arguments.merged()


def _fill(problem: Problem) -> FillArguments:
    out = problem.array(problem.sizes("shape"), problem.dtype, problem.layout("n", "t"))
    text = problem.words.get("value")
    return FillArguments(out, None if text is None else _number(text)).merged()


def _number(text: str) -> float:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return int(text) if text.strip().lstrip("+-").isdigit() else float(text)
    except ValueError:
        raise ArgumentError(f"--value is {text!r}; it must be a number") from None


register_template(Template(ElementwiseArguments, _elementwise, _ELEMENTWISE_OPTIONS, other_layouts=("t",)))
register_template(Template(FillArguments, _fill, _FILL_OPTIONS))
