"""The matmuls in which an operand or the result is a `Quantized`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.frameworks import framework_of
from tilewright.arrays.frameworks.foreign import FOREIGN
from tilewright.arrays.quant_format import QuantFormat, require_axes, require_format
from tilewright.arrays.quantized import REAL_DTYPES, Quantized, assemble
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.base.options import options
from tilewright.catalog.arguments.outputs import as_dtypes
from tilewright.catalog.arguments.stand_ins import ArraySpec, stand_in_view
from tilewright.catalog.selection import by_cost, plan_of
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.configs.scaled import ScaledGemm
from tilewright.kernels.gemm.epilogue import Fusion
from tilewright.kernels.gemm.quantized.arguments import (
    OUT_NAMES,
    ScaledGemmArguments,
    Scheme,
    array_names,
    can_fuse,
    default_dtype,
    taken_apart,
)
from tilewright.kernels.quantize.arguments import infer_parts
from tilewright.ops.arrays import Array, Arrays, DTypeLike, dtype_of, is_array
from tilewright.ops.matmul.rules import GemmOperator, matmul_shape, operand_count, result_dtype
from tilewright.ops.operator import Composite, Inputs, KernelChoice, Operator, Request, Size, UserFunction, register
from tilewright.ops.quantize import conversions
from tilewright.ops.quantize.conversions import arrays_of, format_fields, format_of, parts_of
from tilewright.runtime.call import Allocation, Call, describe
from tilewright.runtime.plans import Plan

_FEW_ROWS = 64  # Up to this M, a kernel for few rows and a second pass beat a kernel that quantizes in its store.


class QuantizedSettings(NamedTuple):
    is_linear: bool
    has_bias: bool
    activation: str | None
    out_dtype: DTypeLike | Sequence[DTypeLike]  # With `quantize`, the result stands for this dtype.
    kernel: KernelChoice
    quantize: QuantFormat | None


class LaunchSettings(NamedTuple):
    is_linear: bool
    has_bias: bool
    activation: str | None
    out_dtype: DTypeLike | Sequence[DTypeLike]
    kernel: KernelChoice
    quantize: QuantFormat | None
    schemes: tuple[Scheme | None, Scheme | None]
    inputs: int  # This counts the inputs of the `QuantizedMatmul`.
    given_parts: int  # This counts the arrays of a `Quantized` that was given as `out`.


class ScaledLaunch(Operator[LaunchSettings]):
    """The launch of a `QuantizedMatmul`, which sees the arrays of each `Quantized` one by one.

    Its inputs are that operator's, with the values in place of a `Quantized`, then the scales and zero points, and then
    the arrays of a quantized `out`. If its plan cannot quantize, it returns a new float32 array for the caller to.
    """

    Settings = LaunchSettings

    def __init__(self, owner: "QuantizedMatmul") -> None:
        super().__init__(owner.name)
        self._owner, self._plain, self._scaled = owner, owner.plain_arguments, owner.scaled_arguments

    def input_names(self, settings: LaunchSettings, count: int) -> Sequence[str]:
        names = self._owner.input_names(settings, settings.inputs)
        return [*names, *array_names(names, settings.schemes), *OUT_NAMES[: settings.given_parts]]

    def plan(self, call: Call, request: Request[LaunchSettings]) -> Plan:
        inputs, _, settings, epilogue, key = request
        fusion = self._owner.fusion(settings, epilogue, key, settings.inputs)
        schemes, spare = settings.schemes, settings.given_parts
        arguments, read = self._scaled if any(schemes) else self._plain, len(inputs) - spare
        if settings.quantize is None:
            args = arguments.from_call(call, fusion, read, as_dtypes(settings.out_dtype), schemes=schemes)
        elif self._quantizes_in_store(call, settings, fusion, read):
            args = self._scaled.from_call(call, fusion, read, None, schemes=schemes, out_format=settings.quantize)
        else:
            call.temporary = spare > 0
            passed_over = {"spare_inputs": spare, "trailing_inputs": self._plain.trailing_inputs + spare}
            args = arguments.from_call(call, fusion, len(inputs), dtypes.float32, schemes=schemes, **passed_over)
            if len(args.outputs) > 1:
                raise ArgumentError(f"the epilogue returns {len(args.outputs)} values, and quantize= takes one")
        return plan_of(args, call, settings.kernel)

    def _quantizes_in_store(self, call: Call, settings: LaunchSettings, fusion: Fusion, inputs: int) -> bool:
        """Says whether one kernel should also quantize. It leaves any error for the other plan to raise."""
        if not can_fuse(settings.quantize) or options.batch_invariant:
            return False
        attributes, wanted = {"schemes": settings.schemes, "out_format": settings.quantize}, settings.kernel
        try:
            args = self._scaled.from_call(_DryRun(call), fusion, inputs, None, **attributes)
        except ArgumentError:
            return False
        if wanted is None:
            return args.m > _FEW_ROWS and not args.is_empty and any(x.supports(args) for x in by_cost(args))
        return any(wanted in (x.metadata.name, x) for x in by_cost(args) if isinstance(x, ScaledGemm) and x.quantizes)


class _DryRun(Call):
    """A copy of a call that only pretends to allocate."""

    def __init__(self, call: Call) -> None:
        for name, x in vars(call).items():
            setattr(self, name, x.copy() if type(x) is list else x)

    def append(self, allocation: Allocation) -> View:
        self.items.append(view := stand_in_view(ArraySpec(allocation.shape, allocation.dtype), len(self.items)))
        return view


class QuantizedMatmul(Composite[QuantizedSettings], GemmOperator[QuantizedSettings]):
    """`matmul` or `linear`. It takes each `Quantized` apart for its launch, and assembles a quantized result."""

    Settings = QuantizedSettings
    description = "a quantized matmul"
    plain_arguments: type[GemmArguments] = GemmArguments
    scaled_arguments: type[ScaledGemmArguments] = ScaledGemmArguments

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._launch = ScaledLaunch(self)

    def operand_names(self, settings: QuantizedSettings) -> tuple[str, str]:
        return ("x", "weight") if settings.is_linear else ("a", "b")

    def matrix_shape(self, b: tuple[int, ...], is_linear: bool) -> tuple[int, ...]:
        """Returns the shape that the first operand is multiplied by, given that of the second."""
        return b[::-1] if is_linear else b

    def evaluate(self, inputs: Inputs, out: Any, settings: QuantizedSettings, function: UserFunction = None) -> Any:
        is_linear, has_bias, activation, out_dtype, kernel, fmt = settings
        (a, scales_a, scheme_a), (b, scales_b, scheme_b) = taken_apart(inputs[0]), taken_apart(inputs[1])
        arrays, schemes = (a, b, *inputs[2:], *scales_a, *scales_b), (scheme_a, scheme_b)
        if fmt is None and type(out) is not Quantized:
            plain = is_linear, has_bias, activation, out_dtype, kernel, None, schemes, len(inputs), 0
            return self._launch.run(arrays, out, plain, function, None, True)

        dtype = check_quantized_out(out, fmt, out_dtype)
        parts = () if out is None else (out.values, out.scales)
        launch = is_linear, has_bias, activation, None, kernel, fmt, schemes, len(inputs), len(parts)
        made = self._launch.run(arrays + parts, None, launch, function, None, True)
        assert fmt is not None
        if (shape := getattr(made, "shape", None)) is not None:  # The array is still to be quantized.
            require_axes(fmt, shape, "the result")
        if out is not None:
            return out if made is None else conversions.quantize(made, fmt, out=out)
        dtype = dtype or dtype_stood_for([dtype_of(x) for x in inputs[:2] if type(x) is not Quantized], schemes)
        if type(made) is tuple:
            return assemble(made[0], made[1], None, fmt, tuple(made[0].shape), dtype)
        result = conversions.quantize(made, fmt)
        result.dtype = dtype
        return result

    def infer(self, inputs: Inputs, settings: QuantizedSettings, training: bool) -> Sequence[Allocation]:
        """The arrays of a quantized result are followed by an empty one with its shape, which int4 does not tell."""
        shape = matmul_shape(
            inputs[0].shape, self.matrix_shape(inputs[1].shape, settings.is_linear), settings.activation
        )
        if settings.quantize is None:
            return [Allocation(shape, _result_dtype(inputs, settings))]
        parts = infer_parts(shape, settings.quantize, None, "the result")
        return [*parts, Allocation((*shape, 0), settings.quantize.storage)]

    def forward(self, inputs: Inputs, settings: QuantizedSettings, training: bool) -> Arrays:
        made = self.evaluate(inputs, None, settings)
        if settings.quantize is None:
            return [made]
        framework = framework_of(made.values) or FOREIGN
        return [*arrays_of(made), framework.empty((*made.shape, 0), made.format.storage, made.values)]

    def result(self, outputs: Arrays, inputs: Inputs, settings: QuantizedSettings) -> Any:
        if (fmt := settings.quantize) is None:
            return outputs[0]
        shape, dtype = tuple(outputs[-1].shape[:-1]), _result_dtype(inputs, settings)
        return assemble(outputs[0], outputs[1], outputs[2] if fmt.zero_points else None, fmt, shape, dtype)

    def parameters(self) -> Mapping[str, object]:
        inputs = {"tensors": tuple[Array | None, ...], "a_shape": tuple[Size, ...], "b_shape": tuple[Size, ...]}
        settings = {"is_linear": bool, "activation": str | None, "dtype": DType, "kernel": str | None}
        fields = {"format": str | None, "block": tuple[int, ...] | None, "zero_points": bool, "packed_axis": int}
        formats = {f"{owner}_{name}": kind for owner in ("a", "b", "out") for name, kind in fields.items()}
        return {**inputs, **settings, **formats}

    def flatten(self, inputs: Inputs, settings: QuantizedSettings) -> Inputs | None:
        is_linear, has_bias, activation, out_dtype, kernel, fmt = settings
        a, b, trailing = inputs[0], inputs[1], inputs[operand_count(has_bias) :]
        if len(trailing) != len(self.trailing_names) or not all(is_array(x) for x in (a, b, *trailing)):
            return None
        if isinstance(out_dtype, (tuple, list)) or not (fmt is None or isinstance(fmt, QuantFormat)):
            return None
        dtype = _result_dtype(inputs, settings)
        if fmt is not None and dtype not in REAL_DTYPES:
            return None
        arrays = *parts_of(a), *parts_of(b), inputs[2] if has_bias else None, *trailing
        of_a, of_b = (format_fields(x.format if isinstance(x, Quantized) else None) for x in (a, b))
        formats = *of_a, *of_b, *format_fields(fmt)
        return arrays, tuple(a.shape), tuple(b.shape), is_linear, activation, dtype, kernel, *formats

    def unflatten(self, *arguments: Any) -> tuple[Inputs, QuantizedSettings]:
        arrays, a_shape, b_shape, is_linear, activation, dtype, kernel, *fields = arguments
        of_a, of_b, fmt = (fields[i] and format_of(*fields[i : i + 4]) for i in (0, 4, 8))
        a = assemble(arrays[0], arrays[1], arrays[2], of_a, a_shape, dtypes.float32) if of_a else arrays[0]
        b = assemble(arrays[3], arrays[4], arrays[5], of_b, b_shape, dtypes.float32) if of_b else arrays[3]
        has_bias = arrays[6] is not None
        inputs = a, b, *(arrays[6:] if has_bias else arrays[7:])
        return inputs, QuantizedSettings(is_linear, has_bias, activation, dtype, kernel, fmt)


QUANTIZED_MATMUL = register(QuantizedMatmul("quantized_product"))


def check_quantized_out(out: Any, fmt: Any, out_dtype: DTypeLike) -> DType | None:
    """Checks `quantize=` and `out=`, and returns the dtype that the result is asked to stand for."""
    if fmt is None:
        raise ArgumentError("out is a Quantized; pass its format as quantize=")
    require_format(fmt, "quantize")
    dtype = None if out_dtype is None else conversions.require_dtype(out_dtype, "out_dtype", REAL_DTYPES)
    if out is None:
        return dtype
    if type(out) is not Quantized:
        raise ArgumentTypeError(f"out is {describe(out)}; with quantize= it must be a tw.Quantized")
    if out.format != fmt:
        raise ArgumentError(f"out has the format {out.format}, and the one asked for is {fmt}")
    if dtype not in (None, out.dtype):
        raise ArgumentTypeError(f"out stands for {out.dtype}, and out_dtype is {dtype}")
    return dtype


def dtype_stood_for(plain: Sequence[DType], quantized: Sequence[Any]) -> DType:
    """Returns the `dtype` of a quantized result, from those of the plain operands and the schemes of the others."""
    return dtype if (dtype := default_dtype(plain, quantized)) in REAL_DTYPES else dtypes.float32


def _result_dtype(inputs: Inputs, settings: QuantizedSettings) -> DType:
    """Returns the dtype that the result has or stands for."""
    plain = [as_dtype(x.dtype) for x in inputs[:2] if not isinstance(x, Quantized)]
    if settings.out_dtype is not None or (len(plain) == 2 and settings.quantize is None):
        bias = inputs[2] if settings.has_bias else None
        return result_dtype(as_dtype(inputs[0].dtype), bias, settings.activation, settings.out_dtype)
    return dtype_stood_for(plain, [x for x in inputs[:2] if isinstance(x, Quantized)])
