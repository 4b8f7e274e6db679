"""The matmuls in which an operand or the result is a `Quantized`."""

import functools
from collections.abc import Sequence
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
from tilewright.ops.arrays import Array, Arrays, DTypeLike, dtype_of
from tilewright.ops.matmul.fused import DifferentiableGemm
from tilewright.ops.matmul.gradient import operand_gradients
from tilewright.ops.matmul.rules import matmul_shape
from tilewright.ops.operator import Backward, Composite, Inputs, KernelChoice, Operator, Request, UserFunction, register
from tilewright.ops.pointwise.writes import copy_
from tilewright.ops.quantize import conversions
from tilewright.ops.quantize.conversions import arrays_of
from tilewright.ops.quantize.panels import along, dequantized, fitted_to_float16, panels, resized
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
    _keeps = False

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
            args = self._quantizing_arguments(call, settings, fusion, read)
        else:
            call.temporary = spare > 0
            passed_over = {"spare_inputs": spare, "trailing_inputs": self._plain.trailing_inputs + spare}
            args = arguments.from_call(call, fusion, len(inputs), dtypes.float32, schemes=schemes, **passed_over)
            if len(args.outputs) > 1:
                raise ArgumentError(f"the epilogue returns {len(args.outputs)} values, and quantize= takes one")
        return plan_of(args, call, settings.kernel)

    def _quantizing_arguments(self, call: Call, settings: LaunchSettings, fusion: Fusion, inputs: int) -> GemmArguments:
        attributes = {"schemes": settings.schemes, "out_format": settings.quantize, "keeps": self._keeps}
        return self._scaled.from_call(call, fusion, inputs, None, **attributes)

    def _quantizes_in_store(self, call: Call, settings: LaunchSettings, fusion: Fusion, inputs: int) -> bool:
        """Says whether one kernel should also quantize. It leaves any error for the other plan to raise."""
        if not can_fuse(settings.quantize) or options.batch_invariant:
            return False
        wanted = settings.kernel
        try:
            args = self._quantizing_arguments(_DryRun(call), settings, fusion, inputs)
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


class QuantizedMatmul(Composite[QuantizedSettings], DifferentiableGemm[QuantizedSettings]):
    """`matmul` or `linear`. It takes each `Quantized` apart for its launch, and assembles a quantized result."""

    Settings: Any = QuantizedSettings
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
            return [Allocation(shape, dtype) for dtype in self.output_dtypes(inputs, settings, training)]
        parts = infer_parts(shape, settings.quantize, None, "the result")
        return [*parts, Allocation((*shape, 0), settings.quantize.storage)]

    def forward(self, inputs: Inputs, settings: QuantizedSettings, training: bool) -> Arrays:
        if settings.quantize is None:
            return super().forward(inputs, settings, training)
        made = self.evaluate(inputs, None, settings)
        framework = framework_of(made.values) or FOREIGN
        return [*arrays_of(made), framework.empty((*made.shape, 0), made.format.storage, made.values)]

    def result(self, outputs: Arrays, inputs: Inputs, settings: QuantizedSettings) -> Any:
        if (fmt := settings.quantize) is None:
            return outputs[0]
        if settings.out_dtype is None:
            dtype = dtype_stood_for(*_by_kind(inputs))
        else:
            dtype = conversions.require_dtype(settings.out_dtype, "out_dtype", REAL_DTYPES)
        zero_points = outputs[2] if fmt.zero_points else None
        return assemble(outputs[0], outputs[1], zero_points, fmt, tuple(outputs[-1].shape[:-1]), dtype)

    def default_dtype(self, inputs: Inputs) -> DType:
        return default_dtype(*_by_kind(inputs))

    def obstacle(self, inputs: Inputs, settings: QuantizedSettings) -> str | None:
        return None if settings.quantize is None else "a call with quantize="

    def operand_gradients(self, backward: Backward[QuantizedSettings], gradient: Array, dtype: DType) -> Arrays:
        """The gradient's matmul sums across the scales, so the `Quantized` is dequantized first, in panels along K."""
        wanted, _, saved, _, settings, framework = backward
        if Quantized not in (kinds := list(map(type, saved))):
            return self.plain_gradients(backward, gradient, dtype)
        slot = kinds.index(Quantized)
        q, other = saved[slot], 1 - slot
        form = wanted[other]
        assert form is not None
        axes = -1, -1 if settings.is_linear or len((q if slot else form).shape) == 1 else -2
        fused: dict[str, Any] = {}
        if dtype is dtypes.float16 and 0 not in q.shape:  # The forward pass has the range of float32.
            q, factor = fitted_to_float16(framework, q)
            fused = {"epilogue": _times, "epilogue_args": (factor,)}

        def of_panel(panel: range) -> Arrays:
            forms, operands = list(wanted if panel.start == 0 else [None] * len(wanted)), list(saved)
            forms[other] = form._replace(shape=resized(form.shape, axes[other], panel))
            operands[slot] = dequantized(framework, q, axes[slot], panel, dtype)
            return self.plain_gradients(backward._replace(wanted=forms, saved=operands), gradient, dtype, **fused)

        first, *rest = panels(q, axes[slot], dtype)
        found = list(of_panel(first))
        if rest:
            part, found[other] = found[other], form.make(framework, gradient)
            for panel in first, *rest:
                copy_(along(found[other], axes[other], panel), part if panel is first else of_panel(panel)[other])
        return found

    def plain_gradients(
        self, backward: Backward[QuantizedSettings], gradient: Array, dtype: DType, **fused: Any
    ) -> Arrays:
        """Is `operand_gradients` where all that was saved is plain. Its matmuls take the keywords `fused`."""
        from tilewright.ops.matmul.dense import matmul  # That module hands its quantized calls to this one.

        return operand_gradients(
            functools.partial(matmul, **fused), backward, gradient, dtype, backward.settings.is_linear
        )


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


def _by_kind(inputs: Inputs) -> tuple[list[DType], list[Any]]:
    """Returns the dtypes of the plain operands, and the quantized operands."""
    plain = [as_dtype(x.dtype) for x in inputs[:2] if not isinstance(x, Quantized)]
    return plain, [x for x in inputs[:2] if isinstance(x, Quantized)]


def _times(accumulator: Any, factor: Any) -> Any:
    return accumulator * factor
