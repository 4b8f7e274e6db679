"""A linear layer that quantizes its input, with the straight-through gradient that takes that rounding for exact."""

from typing import Any, NamedTuple

from tilewright.arrays.quant_format import QuantFormat
from tilewright.arrays.quantized import Quantized
from tilewright.kernels.quantize.arguments import QUANTIZE
from tilewright.ops.arrays import Array, DTypeLike
from tilewright.ops.matmul.quantized import QuantizedMatmul
from tilewright.ops.operator import Inputs, UserFunction, register
from tilewright.ops.quantize.conversions import QUANTIZER, QuantizeSettings


def quantizing_linear(x: Array, weight: Quantized, bias: Array | None, fmt: QuantFormat) -> Array:
    """Returns `linear(quantize(x, fmt), weight, bias)` in the dtype of `x`, with the gradient of `linear(x, ...)`."""
    inputs = (x, weight) if bias is None else (x, weight, bias)
    return _QUANTIZING_LINEAR.run(inputs, None, (True, bias is not None, None, x.dtype, None, None, fmt))


class QuantizingSettings(NamedTuple):
    """These are `QuantizedSettings`, and then the format of the input."""

    is_linear: bool
    has_bias: bool
    activation: None
    out_dtype: DTypeLike
    kernel: None
    quantize: None
    input_format: QuantFormat


class QuantizingLinear(QuantizedMatmul):
    """Only its forward pass differs from that of a matmul with quantized weights."""

    Settings = QuantizingSettings

    def evaluate(self, inputs: Inputs, out: Any, settings: Any, function: UserFunction = None) -> Any:
        x = QUANTIZER.evaluate(inputs[:1], None, QuantizeSettings(QUANTIZE, settings[-1], None, None, None))
        return super().evaluate((x, *inputs[1:]), out, settings[:-1], function)


_QUANTIZING_LINEAR = register(QuantizingLinear("quantizing_linear"))
