"""What all matmuls and convolutions share: the result's shape and dtype, and the order of their inputs."""

from collections.abc import Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import ArgumentError
from tilewright.catalog.arguments.elements import signature_of
from tilewright.catalog.arguments.outputs import as_dtypes
from tilewright.kernels.gemm.arguments import extra_names, new_dtypes, result_shape, sum_dtype
from tilewright.kernels.gemm.epilogue import Fusion, fusion_of, gating_of
from tilewright.lang.conversions import working
from tilewright.lang.parameters import Fixed
from tilewright.ops.arrays import dtype_of, dtype_of_input, number_dtype
from tilewright.ops.operator import Inputs, Operator, S, UserFunction


class GemmOperator(Operator[S]):
    """The inputs are two operands, any bias, the epilogue's arguments, and those that `trailing_names` names.

    The settings have `has_bias` and `activation`.
    """

    trailing_names: tuple[str, ...] = ()

    def operand_names(self, settings: Any) -> tuple[str, str]:
        """Returns what errors call the two operands."""
        return "x", "weight"

    def input_names(self, settings: Any, count: int) -> Sequence[str]:
        names = [*self.operand_names(settings), "bias"][: operand_count(settings.has_bias)]
        return [*names, *extra_names(self._extras(settings, count)), *self.trailing_names]

    def lowered_inputs(self, settings: Any) -> int:
        return operand_count(settings.has_bias)

    def fusion(self, settings: Any, epilogue: UserFunction, key: Any, count: int) -> Fusion:
        """Checks and joins what follows the accumulator, for a call with `count` inputs."""
        return fusion_of(settings.has_bias, settings.activation, epilogue, key, self._extras(settings, count))

    def default_dtype(self, inputs: Inputs) -> DType:
        """Returns the dtype of the result, unless that is asked for or this is int8."""
        return dtype_of(inputs[0])

    def result_dtypes(self, inputs: Inputs, settings: Any) -> Sequence[DType]:
        """Returns the dtype of each result, with the function that is bound."""
        default = self.default_dtype(inputs)
        if self.function is None and default.is_float:
            return new_dtypes(default, (default,), as_dtypes(settings.out_dtype))
        return new_dtypes(default, signature_of(*self.traced(inputs, settings)).dtypes, as_dtypes(settings.out_dtype))

    def result_count(self, inputs: Inputs, settings: Any) -> int:
        return 1 if self.function is None else len(signature_of(*self.traced(inputs, settings)).dtypes)

    def traced(self, inputs: Inputs, settings: Any) -> tuple[Fixed, tuple[Any, ...]]:
        """Returns all that follows the accumulator, with the function that is bound, as `signature_of` takes it."""
        fusion = self.fusion(settings, self.function, self.key, len(inputs))
        width, extras = fusion.gating.width, inputs[2 : len(inputs) - len(self.trailing_names)]
        accumulator = fusion.gating.joined([sum_dtype(self.default_dtype(inputs))] * width)
        kinds = list(map(_kind, extras))
        return fusion.function, (accumulator, *kinds[:1] * (width - 1 if settings.has_bias else 0), *kinds)

    def _extras(self, settings: Any, count: int) -> int:
        return count - operand_count(settings.has_bias) - len(self.trailing_names)


def _kind(extra: Any) -> Any:
    """Returns how the epilogue gets an extra: in a dtype, as a type of number, or as None."""
    dtype = dtype_of_input(extra)
    return dtype and (float if number_dtype(extra) is dtypes.float64 else working(dtype))


def matmul_shape(a: Sequence[int], b: Sequence[int], activation: str | None = None) -> tuple[int, ...]:
    """Returns the shape of `activation(a @ b)`. It leaves K to the plan, so that no symbolic size is compared."""
    if (shape := result_shape(a, b, gating_of(activation))) is None:
        shapes = f"a of shape {tuple(a)} by b of shape {tuple(b)}"
        raise ArgumentError(f"cannot multiply {shapes}: their batch axes do not broadcast")
    return shape


def operand_count(has_bias: bool) -> int:
    """Returns how many inputs come before the epilogue's arguments."""
    return 3 if has_bias else 2
