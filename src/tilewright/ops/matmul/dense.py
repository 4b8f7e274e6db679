"""`matmul` and `linear`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tilewright.kernels.gemm  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import DType
from tilewright.arrays.quant_format import QuantFormat
from tilewright.arrays.quantized import Quantized
from tilewright.catalog.arguments.outputs import as_dtypes
from tilewright.catalog.selection import plan_of
from tilewright.kernels.gemm.arguments import GemmArguments, require_sequence
from tilewright.kernels.gemm.epilogue import with_gate
from tilewright.ops.arrays import Array, Arrays, DTypeLike
from tilewright.ops.matmul.fused import DifferentiableGemm
from tilewright.ops.matmul.gradient import operand_gradients
from tilewright.ops.matmul.quantized import QUANTIZED_MATMUL
from tilewright.ops.matmul.rules import matmul_shape
from tilewright.ops.operator import Backward, Inputs, KernelChoice, Request, UserFunction, register
from tilewright.runtime.call import Allocation, Call
from tilewright.runtime.plans import Plan


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    activation: str | None = None,
    gate: Callable[..., Any] | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    quantize: QuantFormat | None = None,
    kernel: KernelChoice = None,
) -> Any:
    """`epilogue(activation(a @ b), *epilogue_args)` in one kernel, with NumPy's rules for vectors and batches.

    Args:
        a, b: Arrays of one library, device and dtype, a float or int8. The result belongs to that library.
            Either may be `Quantized`, and the other then has any such dtype.
        out: An array to write to and return, or a tuple. It may be one of `epilogue_args`, and overlap nothing else.
        out_dtype: The result's dtype, or a tuple. By default that of `out`, or else that of `a`; int32 for int8.
            Without it, an integer or bool output that may not hold the result is refused.
        activation: "relu", "gelu", "gelu_tanh", "silu", or "swiglu": SiLU of the left half times the right half.
        gate: In place of an activation, a function of an element of the left half and the same one of the right half.
        epilogue: A function of one accumulated element and of the matching element of each of `epilogue_args`.
            If it returns a tuple, so does the matmul.
        epilogue_args: Numbers, and arrays that broadcast against the result.
        quantize: A format. The result, and any `out`, is then a `Quantized`, which stands for `out_dtype`.
        kernel: A kernel of the catalog, its name or a `Composition`, to use in place of the best.
    """
    if type(epilogue_args) is not tuple:
        require_sequence(epilogue_args)
    function: UserFunction = epilogue
    if gate is not None:
        activation, function = with_gate(gate, activation, epilogue)
    inputs = a, b, *epilogue_args
    if quantize is not None or type(a) is Quantized or type(b) is Quantized:
        return QUANTIZED_MATMUL.run(inputs, out, (False, False, activation, out_dtype, kernel, quantize), function)
    return _MATMUL.run(inputs, out, (False, activation, out_dtype, kernel), function)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    activation: str | None = None,
    gate: Callable[..., Any] | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    quantize: QuantFormat | None = None,
    kernel: KernelChoice = None,
) -> Any:
    """`epilogue(activation(x @ weight.T + bias), *epilogue_args)` in one kernel. The keywords are those of `matmul`."""
    if type(epilogue_args) is not tuple:
        require_sequence(epilogue_args)
    function: UserFunction = epilogue
    if gate is not None:
        activation, function = with_gate(gate, activation, epilogue)
    has_bias = bias is not None
    inputs = (x, weight, bias, *epilogue_args) if has_bias else (x, weight, *epilogue_args)
    if quantize is not None or type(x) is Quantized or type(weight) is Quantized:
        return QUANTIZED_MATMUL.run(inputs, out, (True, has_bias, activation, out_dtype, kernel, quantize), function)
    return _LINEAR.run(inputs, out, (has_bias, activation, out_dtype, kernel), function)


class MatmulSettings(NamedTuple):
    has_bias: bool
    activation: str | None
    out_dtype: DTypeLike | Sequence[DTypeLike]
    kernel: KernelChoice


class Matmul(DifferentiableGemm[MatmulSettings]):
    """`matmul` or `linear` of plain arrays."""

    Settings = MatmulSettings

    def __init__(self, name: str, operands: tuple[str, str]) -> None:
        super().__init__(name)
        self._operands, self.is_linear = operands, name == "linear"

    def operand_names(self, settings: MatmulSettings) -> tuple[str, str]:
        return self._operands

    def plan(self, call: Call, request: Request[MatmulSettings]) -> Plan:
        inputs, _, settings, epilogue, key = request
        fusion = self.fusion(settings, epilogue, key, len(inputs))
        args = GemmArguments.from_call(call, fusion, len(inputs), as_dtypes(settings.out_dtype))
        return plan_of(args, call, settings.kernel)

    def infer(self, inputs: Inputs, settings: MatmulSettings, training: bool) -> Sequence[Allocation]:
        a, b = inputs[0].shape, inputs[1].shape
        shape = matmul_shape(a, b[::-1] if self.is_linear else b, settings.activation)
        return [Allocation(shape, dtype) for dtype in self.output_dtypes(inputs, settings, training)]

    def operand_gradients(self, backward: Backward[MatmulSettings], gradient: Array, dtype: DType) -> Arrays:
        return operand_gradients(matmul, backward, gradient, dtype, self.is_linear)


_MATMUL = register(Matmul("matmul", ("a", "b")))
_LINEAR = register(Matmul("linear", ("x", "weight")))
