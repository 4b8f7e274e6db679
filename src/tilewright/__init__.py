"""Tilewright: GPU kernels written in Python."""

from tilewright import driver, lang, math
from tilewright.base.errors import CompileError, Error, SetupError
from tilewright.base.options import options
from tilewright.ops.products import linear, matmul
from tilewright.runtime.kernel import kernel
from tilewright.runtime.simulation import SimulationError, simulate
from tilewright.tma import TensorMapDescriptor, im2col_map, im2col_wide_map, tensor_map

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Error",
    "SetupError",
    "SimulationError",
    "TensorMapDescriptor",
    "driver",
    "im2col_map",
    "im2col_wide_map",
    "kernel",
    "lang",
    "linear",
    "math",
    "matmul",
    "options",
    "simulate",
    "tensor_map",
]
