"""How the command line describes a reduction. It is along the last axis, and a norm has its weight and bias."""

from typing import Any

from tilewright.arrays import dtypes
from tilewright.base.errors import ArgumentError
from tilewright.catalog.metadata import KernelMetadata
from tilewright.catalog.problems import DTYPE, OUT_DTYPE, Option, Problem, Template, register_template
from tilewright.kernels.reduce.arguments import ARRAY_FUNCTIONS, ROW, SIGNATURES, ReductionArguments

_OPTIONS = {
    "dtype": DTYPE,
    "shape": Option("SIZES", "the input's sizes", "4096,4096"),
    "layout": Option("LETTERS", "n (row-major) or t (transposed)", "n"),
    "out_dtype": OUT_DTYPE,
    "function": Option("PLACE:NAME", "the name of an array function, such as sum", "softmax", labeled=False),
}


def _reduction(problem: Problem) -> ReductionArguments:
    shape, dtype = problem.sizes("shape"), problem.dtype
    if (function := problem.words["function"]) not in ARRAY_FUNCTIONS:
        raise ArgumentError(f"--function is {function!r}; it must be one of {', '.join(ARRAY_FUNCTIONS)}")
    x, weight = problem.array(shape, dtype, problem.layout("n", "t")), problem.array(shape[-1:], dtype)
    inputs: dict[str, Any] = {"residual": x, "weight": weight, "bias": weight, "eps": 1.0, "correction": 1.0}
    inputs |= {"target": problem.array(shape[:-1], dtypes.int64), "ignore_index": -100}
    signature = SIGNATURES[function]
    result = signature.outputs["out"]
    outputs = [problem.array(shape[:-1] if result.extent == ROW else shape, problem.out_dtype or result.dtype(dtype))]
    if "summed" in signature.outputs:
        outputs.append(problem.array(shape, dtype))
    taken = {name: value for name, value in inputs.items() if name in signature.inputs}
    return ReductionArguments(function, x, outputs, axis=-1, **taken)


def _shape_for(metadata: KernelMetadata) -> str:
    """Some kernels hold a whole row, and take no longer one."""
    return f"4096,{metadata.design.tile[1]}"


register_template(Template(ReductionArguments, _reduction, _OPTIONS, other_layouts=("t",), shape_for=_shape_for))
