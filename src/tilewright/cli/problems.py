"""An operation on stand-ins, as `kernels`, `inspect` and `cache build` describe it."""

import functools
import re
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, NamedTuple, get_type_hints

from typer import Option

from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.arguments.stand_ins import ArraySpec
from tilewright.catalog.machine import Machine
from tilewright.cli.operands import Make, factor, format_named, laid_out
from tilewright.cli.user_kernels import function_named
from tilewright.cli.words import dtype_named, sizes
from tilewright.kernels.conv.arguments import ConvArguments
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.fusion import ACTIVATIONS
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, FillArguments
from tilewright.kernels.reduce.arguments import ReductionArguments
from tilewright.kernels.reduce.signatures import ARRAY_FUNCTIONS, ROW, SIGNATURES

_SHAPE = "M,N,K for a matrix product, the input's sizes for a reduction or conv, or else the result's."
_LAYOUT = "A letter for each input: n row-major, t transposed, r a row vector, c channels-last. By default nt for gemm."
_FUNCTION = "The epilogue or the elementwise function, as FILE.py:NAME or MODULE:NAME; or a reduction, such as sum."

Dtype = Annotated[str | None, Option(metavar="NAME", help="The inputs' dtype. By default bfloat16.")]
OutDtype = Annotated[str | None, Option(metavar="NAME", help="The result's dtype. By default the operation's own.")]
Shape = Annotated[str | None, Option(metavar="SIZES", help=_SHAPE)]
Layout = Annotated[str | None, Option(metavar="LETTERS", help=_LAYOUT)]
Bias = Annotated[bool, Option("--bias", help="Products: fuse a bias.")]
Activation = Annotated[str | None, Option(metavar="NAME", help=f"Products: fuse one of {', '.join(ACTIVATIONS)}.")]
Function = Annotated[str | None, Option(metavar="PLACE:NAME", help=_FUNCTION)]
Value = Annotated[str | None, Option(metavar="NUMBER", help="fill: the value. By default it is zero_.")]
AFormat = Annotated[str | None, Option(metavar="FORMAT", help="Matrix products: quantize (M, K), as in int8:1x-1.")]
BFormat = Annotated[str | None, Option(metavar="FORMAT", help="Matrix products: quantize (N, K), as in int4:1x128.")]
Groups = Annotated[str | None, Option(metavar="COUNT", help="grouped_gemm and conv: the number of groups.")]
Filters = Annotated[str | None, Option(metavar="SIZES", help="conv: the number of filters, and then their taps.")]
Stride = Annotated[str | None, Option(metavar="SIZES", help="conv: one stride, or one for each axis.")]
Padding = Annotated[str | None, Option(metavar="SIZES", help="conv: one padding, or one for each axis.")]
Dilation = Annotated[str | None, Option(metavar="SIZES", help="conv: one dilation, or one for each axis.")]

_NAMED = "a_format", "b_format", "groups", "filters", "stride", "padding", "dilation"


class Problem(NamedTuple):
    """The options, as they were typed."""

    dtype: Dtype = None
    out_dtype: OutDtype = None
    shape: Shape = None
    layout: Layout = None
    bias: Bias = False
    activation: Activation = None
    function: Function = None
    value: Value = None
    a_format: AFormat = None
    b_format: BFormat = None
    groups: Groups = None
    filters: Filters = None
    stride: Stride = None
    padding: Padding = None
    dilation: Dilation = None
    batch: tuple[int, ...] | None = None  # only a table of shapes gives it

    @property
    def flags(self) -> list[str]:
        """Those that were given."""
        given = self._replace(batch=None)._asdict().items()
        return [f"--{name.replace('_', '-')}" for name, x in given if x not in (None, False)]

    def completed(self, operation: str) -> "Problem":
        """With the operation's defaults. Refuses an option that it has no use for."""
        _, defaults, own = OPERATIONS[require_operation(operation)]
        for flag in self.flags:
            if flag not in ("--dtype", "--shape", "--layout", *own):
                raise ArgumentError(f"{flag} is not for {operation}")
        whole = defaults._replace(**{name: x for name, x in self._asdict().items() if x is not None})
        dtype, out_dtype = dtype_named(str(whole.dtype), "--dtype").name, whole.out_dtype
        out_dtype = None if out_dtype is None else dtype_named(out_dtype, "--out-dtype").name
        return whole._replace(dtype=dtype, out_dtype=out_dtype, layout=str(whole.layout).lower())

    def arguments(self, operation: str, machine: Machine) -> Arguments:
        """As the array functions would put them for aligned arrays on `machine`."""
        make = functools.partial(ArraySpec, device="cpu" if machine.target.kind == "cpu" else "cuda")
        problem = self.completed(operation)
        shape, dtype = sizes(str(problem.shape), "--shape"), as_dtype(problem.dtype)
        out_dtype = None if problem.out_dtype is None else as_dtype(problem.out_dtype)
        return OPERATIONS[operation][0](problem, make, shape, dtype, out_dtype).on_machine(machine)

    def __str__(self) -> str:
        dtypes = " to ".join(filter(None, (self.dtype, self.out_dtype)))
        words = [dtypes, " x ".join(map(str, sizes(str(self.shape), "--shape"))), f"layout {self.layout}"]
        words += ["bias" * self.bias, self.activation or "", self.function or ""]
        words += [f"{name.replace('_', ' ')} {x}" for name in _NAMED if (x := getattr(self, name))]
        return ", ".join(filter(None, [*words, self.value and f"value {self.value}"]))


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer an option for each field of `Problem`, in place of the command's keyword `problem`."""
    own = [x for x in signature(command).parameters.values() if x.name != "problem"]
    hints = {name: x for name, x in get_type_hints(Problem, include_extras=True).items() if name != "batch"}
    added = [Parameter(x, Parameter.KEYWORD_ONLY, default=getattr(Problem(), x), annotation=hints[x]) for x in hints]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        problem = Problem(**{name: given.pop(name) for name in hints})
        command(**given, problem=problem)

    vars(run)["__signature__"] = Signature([*own, *added])
    run.__annotations__ = {x.name: x.annotation for x in (*own, *added)}
    return run


def require_operation(name: str) -> str:
    """Refuses an unknown name."""
    if name not in OPERATIONS:
        raise ArgumentError(f"there is no operation {name!r}; the operations are {', '.join(OPERATIONS)}")
    return name


def _product(problem: Problem, make: Make, shape: tuple[int, ...], dtype: DType, out_dtype: DType | None) -> Arguments:
    if len(shape) != 3:
        raise ArgumentError(f"--shape has {len(shape)} sizes; it must be M,N,K")
    if (layout := problem.layout or "") not in ("nn", "nt", "tn", "tt"):
        raise ArgumentError(f"--layout is {layout!r}; it must be one of nn, nt, tn, tt")
    (m, n, k), batch, groups = shape, problem.batch or (), () if problem.groups is None else (_groups(problem),)
    of_a, of_b = format_named(problem.a_format, "--a-format"), format_named(problem.b_format, "--b-format")
    a = factor(layout[0], make, (*batch, m, k), dtype, of_a)
    b = factor(layout[1], make, (*batch, *groups, k, n), dtype, of_b and of_b.mT)
    usual = dtype if dtype.bits > 8 else as_dtype("bfloat16" if dtype.is_float or of_a or of_b else "int32")
    out = make((*batch, m, n >> (problem.activation == "swiglu")), out_dtype or usual)
    if not groups:
        return GemmArguments(a, b, out, **_fused(problem, make((n,), usual)))
    return GroupedArguments(a, b, make(groups, as_dtype("int32")), out, **_fused(problem, make((*groups, n), usual)))


def _conv(problem: Problem, make: Make, shape: tuple[int, ...], dtype: DType, out_dtype: DType | None) -> Arguments:
    if not 1 <= (axes := len(shape) - 2) <= 3:
        raise ArgumentError(f"--shape has {len(shape)} sizes; it must be images, channels and one to three more")
    if (layout := problem.layout or "") not in ("cc", "cn", "nc", "nn"):
        raise ArgumentError(f"--layout is {layout!r}; it must be one of cc, cn, nc, nn")
    (filters, *taps), groups = sizes(str(problem.filters), "--filters"), _groups(problem)
    if not taps:
        raise ArgumentError(f"--filters is {problem.filters!r}; it must be their number and their taps, such as 128,3")
    window: dict[str, Any] = {"filters": tuple(taps)}
    window |= {x: sizes(getattr(problem, x), f"--{x}", int(x != "padding")) for x in ("stride", "padding", "dilation")}
    for name, given in window.items():
        if len(given) not in (1, axes):
            raise ArgumentError(f"--{name} has {len(given)} sizes for the axes, and --shape has {axes} such axes")
        window[name] = given * (axes // len(given))
    if shape[1] % groups:
        raise ArgumentError(f"--groups is {groups}, which does not divide the {shape[1]} channels")
    each = zip(shape[2:], *window.values(), strict=True)
    pixels = [max((size + 2 * pad - gap * (tap - 1) - 1) // step + 1, 0) for size, tap, step, pad, gap in each]
    x = laid_out(layout[0], make, shape, dtype)
    weight = laid_out(layout[1], make, (filters, shape[1] // groups, *window.pop("filters")), dtype)
    result = shape[0], filters >> (problem.activation == "swiglu"), *pixels
    out = laid_out("c" if "c" in layout else "n", make, result, out_dtype or dtype)
    return ConvArguments(x, weight, out, groups=groups, **window | _fused(problem, make((filters,), dtype)))


def _groups(problem: Problem) -> int:
    if len(counts := sizes(str(problem.groups), "--groups")) != 1:
        raise ArgumentError(f"--groups is {problem.groups!r}; it must be one number")
    return counts[0]


def _fused(problem: Problem, bias: ArraySpec) -> dict[str, Any]:
    epilogue = function_named(problem.function)
    return {"bias": bias if problem.bias else None, "activation": problem.activation, "epilogue": epilogue}


def _map(problem: Problem, make: Make, shape: tuple[int, ...], dtype: DType, out_dtype: DType | None) -> Arguments:
    layout, function = problem.layout or "", function_named(problem.function)
    if not re.fullmatch("[ntr]+", layout):
        raise ArgumentError(f"--layout is {layout!r}; it must have n, t or r for each input")
    if function is None and len(layout) > 2:
        raise ArgumentError("--layout has more than two inputs, so it needs a --function")
    inputs = [laid_out(letter, make, shape, dtype) for letter in layout]
    first: list[Any] = [*inputs, None][:2]

    def writing(*dtypes: DType) -> ElementwiseArguments:
        outputs = tuple(make(shape, x) for x in dtypes)
        return ElementwiseArguments(first[0], first[1], outputs, more=inputs[2:], function=function)

    results = writing(dtype).result_dtypes(inputs) or (dtype,)
    arguments = writing(*(out_dtype or x for x in results))
    arguments.out_dtype = out_dtype
    return arguments.merged()


def _lone(problem: Problem, make: Make, shape: tuple[int, ...], dtype: DType) -> ArraySpec:
    if (layout := problem.layout or "") not in ("n", "t"):
        raise ArgumentError(f"--layout is {layout!r}; it must be n or t")
    return laid_out(layout, make, shape, dtype)


def _fill(problem: Problem, make: Make, shape: tuple[int, ...], dtype: DType, out_dtype: DType | None) -> Arguments:
    return FillArguments(_lone(problem, make, shape, dtype), _number(problem.value)).merged()


def _rows(problem: Problem, make: Make, shape: tuple[int, ...], dtype: DType, out_dtype: DType | None) -> Arguments:
    """Along the last axis, and with a norm's weight and bias."""
    if (function := problem.function) not in ARRAY_FUNCTIONS:
        raise ArgumentError(f"--function is {function!r}; it must be one of {', '.join(ARRAY_FUNCTIONS)}")
    x, row, weight = _lone(problem, make, shape, dtype), SIGNATURES[function], make(shape[-1:], dtype)
    inputs: dict[str, Any] = {"residual": x, "weight": weight, "bias": weight, "eps": 1.0, "correction": 1.0}
    inputs |= {"target": make(shape[:-1], as_dtype("int64")), "ignore_index": -100}
    result = row.outputs["out"]
    outputs = [make(shape[:-1] if result.extent == ROW else shape, out_dtype or result.dtype(dtype))]
    outputs += [make(shape, dtype)] * ("summed" in row.outputs)
    taken = {name: value for name, value in inputs.items() if name in row.inputs}
    return ReductionArguments(function, x, outputs, axis=-1, **taken)


def _number(text: str | None) -> float | None:
    if text is None or text.lower() in ("true", "false"):
        return None if text is None else text.lower() == "true"
    try:
        return int(text) if text.strip().lstrip("+-").isdigit() else float(text)
    except ValueError:
        raise ArgumentError(f"--value is {text!r}; it must be a number") from None


_FUSED, _FORMATS = ("--out-dtype", "--bias", "--activation", "--function"), ("--a-format", "--b-format")

# What builds the arguments, the defaults, and the options beyond --dtype, --shape and --layout.
OPERATIONS: dict[str, tuple[Callable[..., Arguments], Problem, tuple[str, ...]]] = {
    "gemm": (_product, Problem("bfloat16", shape="4096,4096,4096", layout="nt"), (*_FUSED, *_FORMATS)),
    "elementwise": (_map, Problem("bfloat16", shape="4096,4096", layout="nn"), ("--out-dtype", "--function")),
    "fill": (_fill, Problem("bfloat16", shape="4096,4096", layout="n"), ("--value",)),
    "reduction": (
        _rows,
        Problem("bfloat16", shape="4096,4096", layout="n", function="softmax"),
        ("--out-dtype", "--function"),
    ),
    "grouped_gemm": (
        _product,
        Problem("bfloat16", shape="4096,4096,4096", layout="nt", groups="8"),
        (*_FUSED, *_FORMATS, "--groups"),
    ),
    "conv": (
        _conv,
        Problem(
            "bfloat16", None, "32,128,56,56", "cc", groups="1", filters="128,3", stride="1", padding="0", dilation="1"
        ),
        (*_FUSED, "--groups", "--filters", "--stride", "--padding", "--dilation"),
    ),
}
