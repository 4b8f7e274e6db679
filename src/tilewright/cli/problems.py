"""An operation on stand-ins, as `kernels`, `inspect` and `cache build` describe it."""

import functools
import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from typer import Option

from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.arguments.elementwise import ElementwiseArguments, FillArguments
from tilewright.catalog.arguments.fusion import ACTIVATIONS
from tilewright.catalog.arguments.gemm import GemmArguments
from tilewright.catalog.arguments.reduction import ReductionArguments
from tilewright.catalog.arguments.signatures import ARRAY_FUNCTIONS, ROW, SIGNATURES
from tilewright.catalog.arguments.stand_ins import ArraySpec
from tilewright.catalog.machine import Machine
from tilewright.cli.user_kernels import function_named

_SHAPE = "M,N,K for gemm, the input's sizes for a reduction, or else the result's. By default 4096 each."
_LAYOUT = "A letter for each input: n row-major, t transposed, r a row vector. By default nt for gemm, nn for an add."
_FUNCTION = "The epilogue or the elementwise function, as FILE.py:NAME or MODULE:NAME; or a reduction, such as sum."

Dtype = Annotated[str | None, Option(metavar="NAME", help="The inputs' dtype. By default bfloat16.")]
OutDtype = Annotated[str | None, Option(metavar="NAME", help="The result's dtype. By default the operation's own.")]
Shape = Annotated[str | None, Option(metavar="SIZES", help=_SHAPE)]
Layout = Annotated[str | None, Option(metavar="LETTERS", help=_LAYOUT)]
Bias = Annotated[bool, Option("--bias", help="gemm: fuse a bias.")]
Activation = Annotated[str | None, Option(metavar="NAME", help=f"gemm: fuse one of {', '.join(ACTIVATIONS)}.")]
Function = Annotated[str | None, Option(metavar="PLACE:NAME", help=_FUNCTION)]
Value = Annotated[str | None, Option(metavar="NUMBER", help="fill: the value. By default it is zero_.")]

Make = Callable[[tuple[int, ...], DType], ArraySpec]


class Problem(NamedTuple):
    """The options, as they were typed."""

    dtype: str | None = None
    out_dtype: str | None = None
    shape: str | None = None
    layout: str | None = None
    bias: bool = False
    activation: str | None = None
    function: str | None = None
    value: str | None = None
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
        return defaults._replace(**{name: x for name, x in self._asdict().items() if x is not None})

    def arguments(self, operation: str, machine: Machine) -> Arguments:
        """As the array functions would put them for aligned arrays on `machine`."""
        make = functools.partial(ArraySpec, device="cpu" if machine.target.kind == "cpu" else "cuda")
        problem = self.completed(operation)
        shape, dtype = sizes(str(problem.shape), "--shape"), as_dtype(problem.dtype, "--dtype")
        out_dtype = None if problem.out_dtype is None else as_dtype(problem.out_dtype, "--out-dtype")
        return OPERATIONS[operation][0](problem, make, shape, dtype, out_dtype)._on(machine)

    def __str__(self) -> str:
        dtypes = " to ".join(filter(None, (self.dtype, self.out_dtype)))
        words = [dtypes, " x ".join(map(str, sizes(str(self.shape), "--shape"))), f"layout {self.layout}"]
        words += ["bias" * self.bias, self.activation or "", self.function or ""]
        return ", ".join(filter(None, [*words, self.value and f"value {self.value}"]))


def sizes(text: str, flag: str) -> tuple[int, ...]:
    """Reads 64,128 or 64x128."""
    parts = [part.strip() for part in re.split("[,x]", text)]
    if not all(re.fullmatch("[0-9]{1,18}", part) and int(part) for part in parts):
        raise ArgumentError(f"{flag} is {text!r}; it must be positive integers with commas between them")
    return tuple(map(int, parts))


def require_operation(name: str) -> str:
    """Refuses an unknown name."""
    if name not in OPERATIONS:
        raise ArgumentError(f"there is no operation {name!r}; the operations are {', '.join(OPERATIONS)}")
    return name


def _laid_out(letter: str, make: Make, shape: tuple[int, ...], dtype: DType) -> ArraySpec:
    if letter != "t":
        return make(shape if letter == "n" else shape[-1:], dtype)
    if len(shape) < 2:
        raise ArgumentError("--layout has a t, which needs a --shape of two sizes or more")
    stored = make((*shape[:-2], shape[-1], shape[-2]), dtype)
    return ArraySpec(shape, dtype, (*stored.strides[:-2], stored.strides[-1], stored.strides[-2]), stored.device)


def _product(problem: Problem, make: Make, shape: tuple[int, ...], dtype: DType, out_dtype: DType | None) -> Arguments:
    if len(shape) != 3:
        raise ArgumentError(f"--shape has {len(shape)} sizes; it must be M,N,K")
    if (layout := problem.layout or "") not in ("nn", "nt", "tn", "tt"):
        raise ArgumentError(f"--layout is {layout!r}; it must be one of nn, nt, tn, tt")
    (m, n, k), batch = shape, problem.batch or ()
    a, b = _laid_out(layout[0], make, (*batch, m, k), dtype), _laid_out(layout[1], make, (*batch, k, n), dtype)
    usual = dtype if dtype.bits > 8 else as_dtype("bfloat16" if dtype.is_float else "int32")
    bias, epilogue = make((n,), usual) if problem.bias else None, function_named(problem.function)
    out = make((*batch, m, n >> (problem.activation == "swiglu")), out_dtype or usual)
    return GemmArguments(a, b, out, bias=bias, activation=problem.activation, epilogue=epilogue)


def _map(problem: Problem, make: Make, shape: tuple[int, ...], dtype: DType, out_dtype: DType | None) -> Arguments:
    layout, function = problem.layout or "", function_named(problem.function)
    if not re.fullmatch("[ntr]+", layout):
        raise ArgumentError(f"--layout is {layout!r}; it must have n, t or r for each input")
    if function is None and len(layout) > 2:
        raise ArgumentError("--layout has more than two inputs, so it needs a --function")
    inputs = [_laid_out(letter, make, shape, dtype) for letter in layout]
    first: list[Any] = [*inputs, None][:2]

    def writing(*dtypes: DType) -> ElementwiseArguments:
        outputs = tuple(make(shape, x) for x in dtypes)
        return ElementwiseArguments(first[0], first[1], outputs, more=inputs[2:], function=function)

    results = writing(dtype)._result_dtypes(inputs) or (dtype,)
    arguments = writing(*(out_dtype or x for x in results))
    arguments._out_dtype_named = out_dtype is not None
    return arguments._merged()


def _lone(problem: Problem, make: Make, shape: tuple[int, ...], dtype: DType) -> ArraySpec:
    if (layout := problem.layout or "") not in ("n", "t"):
        raise ArgumentError(f"--layout is {layout!r}; it must be n or t")
    return _laid_out(layout, make, shape, dtype)


def _fill(problem: Problem, make: Make, shape: tuple[int, ...], dtype: DType, out_dtype: DType | None) -> Arguments:
    return FillArguments(_lone(problem, make, shape, dtype), _number(problem.value))._merged()


def _rows(problem: Problem, make: Make, shape: tuple[int, ...], dtype: DType, out_dtype: DType | None) -> Arguments:
    """Along the last axis, and with a norm's weight and bias."""
    if (function := problem.function) not in ARRAY_FUNCTIONS:
        raise ArgumentError(f"--function is {function!r}; it must be one of {', '.join(ARRAY_FUNCTIONS)}")
    x, signature, weight = _lone(problem, make, shape, dtype), SIGNATURES[function], make(shape[-1:], dtype)
    inputs: dict[str, Any] = {"residual": x, "weight": weight, "bias": weight, "eps": 1.0, "correction": 1.0}
    inputs |= {"target": make(shape[:-1], as_dtype("int64")), "ignore_index": -100}
    result = signature.outputs["out"]
    outputs = [make(shape[:-1] if result.extent == ROW else shape, out_dtype or result.dtype(dtype))]
    outputs += [make(shape, dtype)] * ("summed" in signature.outputs)
    taken = {name: value for name, value in inputs.items() if name in signature.inputs}
    return ReductionArguments(function, x, outputs, axis=-1, **taken)


def _number(text: str | None) -> float | None:
    if text is None or text.lower() in ("true", "false"):
        return None if text is None else text.lower() == "true"
    try:
        return int(text) if text.strip().lstrip("+-").isdigit() else float(text)
    except ValueError:
        raise ArgumentError(f"--value is {text!r}; it must be a number") from None


# What builds the arguments, the defaults, and the options beyond --dtype, --shape and --layout.
OPERATIONS: dict[str, tuple[Callable[..., Arguments], Problem, tuple[str, ...]]] = {
    "gemm": (
        _product,
        Problem("bfloat16", shape="4096,4096,4096", layout="nt"),
        ("--out-dtype", "--bias", "--activation", "--function"),
    ),
    "elementwise": (_map, Problem("bfloat16", shape="4096,4096", layout="nn"), ("--out-dtype", "--function")),
    "fill": (_fill, Problem("bfloat16", shape="4096,4096", layout="n"), ("--value",)),
    "reduction": (
        _rows,
        Problem("bfloat16", shape="4096,4096", layout="n", function="softmax"),
        ("--out-dtype", "--function"),
    ),
}
