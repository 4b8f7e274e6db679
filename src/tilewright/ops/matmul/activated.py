"""The first matmul of an MLP in FP8, which quantizes the activation's result and may keep its inputs."""

from typing import Any

from tilewright.arrays.quant_format import QuantFormat
from tilewright.arrays.quantized import Quantized, assemble
from tilewright.catalog.selection import plan_of
from tilewright.kernels.gemm.epilogue import GATE, Keeping
from tilewright.kernels.gemm.quantized.arguments import taken_apart
from tilewright.ops.arrays import Array
from tilewright.ops.matmul.quantized import QUANTIZED_MATMUL, LaunchSettings, ScaledLaunch
from tilewright.ops.matmul.stacked import Finish
from tilewright.ops.operator import Request
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan


class ActivatingLaunch(ScaledLaunch):
    """The launch of `activated_linear`."""

    _keeps = True

    def plan(self, call: Call, request: Request[LaunchSettings]) -> Plan:
        inputs, _, settings, function, key = request
        fusion = self._owner.fusion(settings, function, key, settings.inputs)
        if self._quantizes_in_store(call, settings, fusion, len(inputs)):
            return plan_of(self._quantizing_arguments(call, settings, fusion, len(inputs)), call, settings.kernel)
        return super().plan(call, Request(inputs, None, settings._replace(activation=None, quantize=None), None, None))


_ACTIVATING = ActivatingLaunch(QUANTIZED_MATMUL)


def activated_linear(x: Quantized, weight: Quantized, bias: Array | None, finish: Finish, fmt: QuantFormat) -> Any:
    """Returns a tuple of the results of `finish`'s gate or epilogue, of which the first is quantized to `fmt`.

    Where no kernel can do all that, it returns the plain array `x @ weight.T + bias`. It has no gradient.
    """
    (a, of_a, first), (b, of_b, second) = taken_apart(x), taken_apart(weight)
    inputs, activation = (a, b) if bias is None else (a, b, bias), finish.gate and GATE
    settings = True, bias is not None, Keeping(GATE) if finish.keeps_halves else activation, None, None, fmt
    function = finish.epilogue if finish.gate is None else (finish.gate, None)
    launch = *settings, (first, second), len(inputs), 0
    made = _ACTIVATING.run(inputs + of_a + of_b, None, launch, function, None, True)
    if type(made) is not tuple:
        return made
    values, *kept, scales = made
    return assemble(values, scales, None, fmt, tuple(values.shape), x.dtype), *kept
