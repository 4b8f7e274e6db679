"""Tilewright: GPU kernels written in Python."""

from tilewright import catalog, driver, lang, math, vendors  # noqa: F401
from tilewright.base.errors import CompileError, Error, SetupError
from tilewright.base.options import options
from tilewright.catalog import Artifact, KernelMetadata, TensorAttributes
from tilewright.catalog.arguments.elementwise import ElementwiseArguments, FillArguments
from tilewright.catalog.arguments.gemm import GemmArguments
from tilewright.catalog.arguments.stand_ins import ArraySpec
from tilewright.catalog.selection import explain, find_kernels
from tilewright.catalog.tuning.winners import autotune
from tilewright.ops.pointwise import copy_, elementwise, fill_, zero_
from tilewright.ops.products import linear, matmul
from tilewright.runtime.kernel import kernel
from tilewright.runtime.simulation import SimulationError, simulate
from tilewright.tma import TensorMapDescriptor, im2col_map, im2col_wide_map, tensor_map

__version__ = "0.1.0"

__all__ = [
    "ArraySpec",
    "Artifact",
    "CompileError",
    "ElementwiseArguments",
    "Error",
    "FillArguments",
    "GemmArguments",
    "KernelMetadata",
    "SetupError",
    "SimulationError",
    "TensorAttributes",
    "TensorMapDescriptor",
    "autotune",
    "catalog",
    "copy_",
    "driver",
    "elementwise",
    "explain",
    "fill_",
    "find_kernels",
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
    "zero_",
]
