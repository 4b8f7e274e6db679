"""The parts and stages that run their matmuls in block-scaled FP8, in both passes.

Each of a projection's three matmuls has scales of 1 x 128 on its left operand and of 128 x 128 on its right one:

    result = x @ W.T      gradient of x = gradient @ W      gradient of W = gradient.T @ x

Every operand must be contiguous along the axis that is summed, so each matrix is quantized once as it lies and once
transposed. Each pass quantizes the weights anew, and no FP8 array is kept between the passes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks.pytorch import FROM_TORCH
from tilewright.arrays.quantized import Quantized, assemble
from tilewright.kernels.quantize.tiles import BY_ROWS, BY_TILES, LINE, TILE, OperandSpec
from tilewright.kernels.reduce.programs import affine
from tilewright.ops.matmul.activated import activated_linear
from tilewright.ops.matmul.quantized import QUANTIZED_MATMUL
from tilewright.ops.matmul.stacked import Finish
from tilewright.ops.operator import Inputs
from tilewright.ops.quantize.conversions import quantized_norm
from tilewright.ops.quantize.operands import quantize_operands
from tilewright.ops.rows.base import over_rows
from tilewright.torch.blocks import projection, stages
from tilewright.torch.blocks.norm import Norm
from tilewright.torch.blocks.projection import PLAIN, Linear
from tilewright.torch.blocks.tape import Tape, Tensor

_LEFT, _RIGHT = OperandSpec(BY_ROWS), OperandSpec(BY_TILES)
_RIGHT_TRANSPOSED = OperandSpec(BY_TILES, transposed=True)


def obstacle(linears: Sequence[Linear], is_gated: bool = False) -> str | None:
    """Returns why linear layers that share their input cannot run in FP8, or None. A gate may take their result."""
    width, depth = sum(len(x.weight) for x in linears), linears[0].weight.shape[1]
    if any(x.adapters for x in linears):
        return "its adapters need their operands in 16 bits"
    if any(x.weight.dtype is torch.float64 for x in linears):
        return "its weights are float64"
    if odd := [size for size in (depth, *(len(x.weight) for x in linears)) if size % LINE or not size]:
        return f"it has a width of {odd[0]}, which is not a multiple of {LINE}"
    if is_gated and width // 2 % TILE:
        return f"its gate has a width of {width // 2}, which is not a multiple of {TILE}"
    return None


class GradientOperands(NamedTuple):
    """The gradient of a projection's result. It is transposed only if a parameter needs it, and summed for a bias."""

    plain: Quantized
    transposed: Quantized | None = None
    sums: Tensor | None = None


class _Activating(Finish):
    """A projection hands this kind of finish to `activated_linear`."""


class Projection(projection.Projection):
    """It takes linear layers that have no `obstacle`. Its operands may be quantized already."""

    def forward(self, tape: Tape, x: Tensor | Quantized, finish: Finish = PLAIN) -> Any:
        weights = [linear.weight for linear in self.linears]
        tape.save(self, None, None, None, *weights)
        weight = _quantize_weights(tape, weights, _RIGHT)
        operand = x if type(x) is Quantized else _quantize(tape, (x,), (_LEFT,))[0]
        if type(finish) is _Activating:
            return activated_linear(operand, weight, self._bias(), finish, BY_ROWS)
        return _linear(operand, weight, self._bias(), finish)

    def backward(self, tape: Tape, gradient: Tensor | GradientOperands) -> "ProjectionGradient":
        if type(gradient) is not GradientOperands:
            gradient = GradientOperands(*_quantize(tape, (gradient,), self.gradient_specs(tape)))
        return ProjectionGradient(self, tape, gradient)

    def gradient_specs(self, tape: Tape, results: range = range(1)) -> tuple[OperandSpec, ...]:
        """Returns what makes the `GradientOperands` of a function's `results`."""
        plain, sums = OperandSpec(BY_ROWS, False, results), any(tape.needs(x.bias) for x in self.linears)
        return (plain, OperandSpec(BY_ROWS, True, results, sums)) if sums or self.reads_input(tape) else (plain,)


class ProjectionGradient(projection.ProjectionGradient):
    """Its `give_parameters` takes the input as a tensor, or else quantized and transposed."""

    def __init__(self, part: Projection, tape: Tape, operands: GradientOperands) -> None:
        super().__init__(part, tape, operands.plain)
        self._operands = operands

    def of_input(self, finish: Finish = PLAIN) -> Any:
        return _linear(self._gradient, _quantize_weights(self._tape, self._weights, _RIGHT_TRANSPOSED), None, finish)

    def give_parameters(self, x: Tensor | Quantized | None) -> None:
        if x is not None and type(x) is not Quantized:
            (x,) = _quantize(self._tape, (x,), (_RIGHT_TRANSPOSED,))
        super().give_parameters(x)

    def _outer(self, gradient: Any, rows: slice, x: Any, out: Tensor) -> Tensor:
        left = self._operands.transposed
        assert left is not None
        if len(out) < left.shape[0]:
            left = assemble(left.values[rows], left.scales[rows], None, BY_ROWS, (len(out), left.shape[1]), left.dtype)
        return _linear(left, x, None, Finish(out=out, out_dtype=out.dtype))

    def _sum_over_tokens(self, dtype: Any) -> Tensor:
        return over_rows("sum", (self._operands.sums,), 1, keepdims=False, dtype=dtype)


class Entry(stages.Entry):
    """It takes this module's `Projection`. The norm's result is stored only in FP8, in both passes."""

    def _normalized(self, tape: Tape, norm: Norm, x: Tensor) -> Any:
        return norm.forward(tape, x, FROM_TORCH[tape.dtype], _quantized_norm)

    def _through_norm(self, tape: Tape, norm: Norm, gradient: Tensor, of_residual: Tensor | None) -> tuple[Any, Any]:
        found, _ = norm.backward(tape, gradient, of_residual)
        if not self.projection.reads_input(tape):
            return found, None
        inputs = *tape.saved(norm), float(norm.offset) or None
        return found, *_quantize(tape, inputs, (_RIGHT_TRANSPOSED,), _norm_of)


class Mlp(stages.Mlp):
    """The activation and its derivative run in the kernels that quantize their results, which are never stored."""

    def _through_activation(self, tape: Tape, x: Tensor) -> Any:
        if type(made := self.entry.forward(tape, x, _Activating(*self._activating(tape)))) is tuple:
            inner, *inputs = made
        else:
            inputs = made.chunk(1 + self.activation.is_gated, 1)
            (inner,) = _quantize(tape, inputs, (_LEFT,), self.activation.function)
        tape.save(self, *inputs)
        return inner

    def _through_down(self, tape: Tape, backward: projection.ProjectionGradient) -> Any:
        first, inputs = self.entry.projection, tape.saved(self)
        assert isinstance(first, Projection)
        specs, count = first.gradient_specs(tape, range(len(inputs))), len(inputs)
        if recomputes := self.down.reads_input(tape):
            specs += (_RIGHT_TRANSPOSED._replace(results=range(count, count + 1)),)
        found = _quantize(tape, (backward.of_input(), *inputs), specs, self.activation.backward_with_result)
        backward.give_parameters(found.pop() if recomputes else None)
        return GradientOperands(*found)


def _quantize(
    tape: Tape, inputs: Sequence[Any], specs: tuple[OperandSpec, ...], function: Callable[..., Any] | None = None
) -> list[Any]:
    return quantize_operands(inputs, specs, FROM_TORCH[tape.dtype], function)


def _quantized_norm(function: str, inputs: Inputs, dtype: DType) -> Any:
    return quantized_norm(function, inputs, BY_ROWS, dtype)


def _norm_of(x: Any, weight: Any, bias: Any, mean: Any, rstd: Any, offset: Any) -> Any:
    return affine((x if mean is None else x - mean) * rstd, weight, bias, offset)


def _quantize_weights(tape: Tape, weights: Sequence[Tensor], spec: OperandSpec) -> Any:
    """Quantizes the weights' stack. One that is stored transposed, as a Conv1D's is, is read as it lies."""
    if len(weights) == 1 and weights[0].stride(0) == 1:
        weights, spec = [weights[0].T], spec._replace(transposed=not spec.transposed)
    return _quantize(tape, weights, (spec,))[0]


def _linear(x: Quantized, weight: Quantized, bias: Tensor | None, finish: Finish) -> Any:
    inputs = x, weight, *(() if bias is None else (bias,)), *finish.epilogue_args
    settings: Any = True, bias is not None, None, finish.out_dtype, None, None
    return QUANTIZED_MATMUL.evaluate(inputs, finish.out, settings, finish.epilogue)
