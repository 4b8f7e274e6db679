"""What all matmuls and convolutions share: the result's shape and dtype, and the order of their inputs."""

from collections.abc import Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.base.errors import ArgumentError
from tilewright.kernels.gemm.arguments import extra_names, result_shape
from tilewright.kernels.gemm.epilogue import Fusion, fusion_of, gating_of
from tilewright.ops.arrays import DTypeLike, is_array
from tilewright.ops.operator import Operator, S, UserFunction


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

    def _extras(self, settings: Any, count: int) -> int:
        return count - operand_count(settings.has_bias) - len(self.trailing_names)


def matmul_shape(a: Sequence[int], b: Sequence[int], activation: str | None = None) -> tuple[int, ...]:
    """Returns the shape of `activation(a @ b)`. It leaves K to the plan, so that no symbolic size is compared."""
    if (shape := result_shape(a, b, gating_of(activation))) is None:
        shapes = f"a of shape {tuple(a)} by b of shape {tuple(b)}"
        raise ArgumentError(f"cannot multiply {shapes}: their batch axes do not broadcast")
    return shape


def result_dtype(operand: DType, bias: Any, activation: str | None, out_dtype: DTypeLike) -> DType:
    """Returns the dtype of a matmul of plain operands that has no epilogue. `bias` is an array, a number or None."""
    if out_dtype is not None:
        return as_dtype(out_dtype, "out_dtype")
    if operand.is_float:
        return operand
    if is_array(bias) and as_dtype(bias.dtype).is_float:
        return dtypes.promote(as_dtype(bias.dtype), dtypes.float32)
    is_exact = activation in (None, "relu") and type(bias).__name__ not in ("float", "SymFloat")
    return dtypes.int32 if is_exact else dtypes.float32


def operand_count(has_bias: bool) -> int:
    """Returns how many inputs come before the epilogue's arguments."""
    return 3 if has_bias else 2
