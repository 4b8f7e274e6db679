"""How the command line describes a dense, quantized or grouped matmul."""

import re
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.quant_format import QuantFormat
from tilewright.arrays.quantized import Quantized
from tilewright.base.errors import ArgumentError, Error
from tilewright.catalog.arguments.stand_ins import ArraySpec
from tilewright.catalog.problems import DTYPE, OUT_DTYPE, Option, Problem, Template, flag_of, register_template
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.epilogue import ACTIVATIONS, gating_of
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments

EPILOGUE_OPTIONS = {
    "out_dtype": OUT_DTYPE,
    "bias": Option(None, "fuse a bias"),
    "activation": Option("NAME", f"fuse one of {', '.join(ACTIVATIONS)}", labeled=False),
    "function": Option("PLACE:NAME", "the epilogue, as FILE.py:NAME or MODULE:NAME", labeled=False),
}
_OPTIONS = {
    "dtype": DTYPE,
    "shape": Option("SIZES", "M,N,K", "4096,4096,4096"),
    "layout": Option("LETTERS", "n (row-major) or t (transposed) for A and for B", "nt"),
    **EPILOGUE_OPTIONS,
    "a_format": Option("FORMAT", "quantize (M, K), as in int8:1x-1", changes_kernels=True),
    "b_format": Option("FORMAT", "quantize (N, K), as in int4:1x128", changes_kernels=True),
}
_GROUPS = Option("COUNT", "the number of groups", "8")
_FORMAT = re.compile(r"(\w+)(?::(-?[0-9]{1,9})x(-?[0-9]{1,9}))?(:zero_points)?")


def epilogue_keywords(problem: Problem, bias: ArraySpec) -> dict[str, Any]:
    """The keywords of the arguments that `EPILOGUE_OPTIONS` ask for."""
    return {
        "bias": bias if "bias" in problem.words else None,
        "activation": problem.words.get("activation"),
        "epilogue": problem.load_function(problem.words.get("function")),
    }


def _matmul(problem: Problem) -> GemmArguments:
    if len(shape := problem.sizes("shape")) != 3:
        raise ArgumentError(f"--shape has {len(shape)} sizes; it must be M,N,K")
    (m, n, k), batch, layout = shape, problem.batch, problem.layout("nn", "nt", "tn", "tt")
    groups = (problem.number("groups"),) if "groups" in problem.words else ()
    a_format, b_format = _format(problem, "a_format"), _format(problem, "b_format")
    a = _operand(problem, (*batch, m, k), layout[0], a_format)
    b = _operand(problem, (*batch, *groups, k, n), layout[1], b_format and b_format.mT)
    if (dtype := problem.dtype).bits <= 8:
        dtype = dtypes.bfloat16 if dtype.is_float or a_format or b_format else dtypes.int32
    keywords = epilogue_keywords(problem, problem.array((*groups, n), dtype))
    out = problem.array((*batch, m, n // gating_of(keywords["activation"]).width), problem.out_dtype or dtype)
    if groups:
        return GroupedArguments(a, b, problem.array(groups, dtypes.int32), out, **keywords)
    return GemmArguments(a, b, out, **keywords)


def _format(problem: Problem, option: str) -> QuantFormat | None:
    """Reads int8, float8_e4m3fn:1x128 or int4:1x32:zero_points."""
    if (text := problem.words.get(option)) is None:
        return None
    flag = flag_of(option)
    if not (match := _FORMAT.fullmatch(text)):
        raise ArgumentError(f"{flag} is {text!r}; it must be DTYPE[:ROWSxCOLUMNS][:zero_points], such as int4:1x128")
    try:
        return QuantFormat(match[1], (int(match[2]), int(match[3])) if match[2] else None, zero_points=bool(match[4]))
    except Error as error:
        raise ArgumentError(f"{flag} is {text!r}: {error}") from None


def _operand(problem: Problem, shape: tuple[int, ...], letter: str, fmt: QuantFormat | None) -> ArraySpec | Quantized:
    """A plain array or, given a format, a `Quantized` whose arrays are all in the layout."""
    if fmt is None:
        return problem.array(shape, problem.dtype, letter)
    values, blocks = problem.array(fmt.values_shape(shape), fmt.storage, letter), fmt.scales_shape(shape)
    scales, zero_points = (problem.array(blocks, x, letter if blocks else "n") for x in (dtypes.float32, dtypes.uint8))
    return Quantized(values, scales, fmt, zero_points=zero_points if fmt.zero_points else None, shape=shape)


register_template(Template(GemmArguments, _matmul, _OPTIONS, takes_tables=True))
register_template(Template(GroupedArguments, _matmul, _OPTIONS | {"groups": _GROUPS}, takes_tables=True))
