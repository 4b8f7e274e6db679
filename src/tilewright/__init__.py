"""Tilewright: GPU kernels written in Python."""

from tilewright import catalog, driver, lang, math, vendors  # noqa: F401
from tilewright.arrays.frameworks import hook as _hook
from tilewright.arrays.quant_format import QuantFormat
from tilewright.arrays.quantized import Quantized
from tilewright.base.errors import CompileError, Error, SetupError
from tilewright.base.options import options
from tilewright.catalog import Artifact, KernelMetadata, TensorAttributes
from tilewright.catalog.arguments.stand_ins import ArraySpec
from tilewright.catalog.selection import explain, find_kernels
from tilewright.catalog.tuning.winners import autotune
from tilewright.kernels.attention.arguments import AttentionArguments
from tilewright.kernels.conv.arguments import ConvArguments
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, FillArguments
from tilewright.kernels.quantize.arguments import QuantizeArguments
from tilewright.kernels.reduce.arguments import ReductionArguments
from tilewright.ops.attention.attention import attention
from tilewright.ops.conv.convolution import conv
from tilewright.ops.head.loss import linear_cross_entropy
from tilewright.ops.matmul.dense import linear, matmul
from tilewright.ops.matmul.grouped import grouped_matmul
from tilewright.ops.pointwise.elementwise import elementwise
from tilewright.ops.pointwise.writes import copy_, fill_, zero_
from tilewright.ops.quantize.conversions import quantize
from tilewright.ops.rope import rope
from tilewright.ops.rows.losses import cross_entropy
from tilewright.ops.rows.norms import add_rms_norm, layer_norm, log_softmax, rms_norm, softmax
from tilewright.ops.rows.reductions import amax, amin, argmax, argmin, mean, sum, var
from tilewright.ops.rows.selection import sample, topk
from tilewright.runtime.kernel import kernel
from tilewright.runtime.simulation import SimulationError, simulate
from tilewright.tma import TensorMapDescriptor, im2col_map, im2col_wide_map, tensor_map


def _load_pytorch_bridge() -> _hook.Bridge:
    """Imports the bridge with a statement, since `torch.compile` can trace no other way to load a module."""
    import tilewright.torch.bridge.calls as bridge

    return bridge


def _load_jax_bridge() -> _hook.Bridge:
    import tilewright.jax.calls as bridge

    return bridge


_hook.bridge_loaders.update({_hook.PYTORCH: _load_pytorch_bridge, _hook.JAX: _load_jax_bridge})

__version__ = "0.1.0"

__all__ = [
    "ArraySpec",
    "Artifact",
    "AttentionArguments",
    "CompileError",
    "ConvArguments",
    "ElementwiseArguments",
    "Error",
    "FillArguments",
    "GemmArguments",
    "GroupedArguments",
    "KernelMetadata",
    "QuantFormat",
    "QuantizeArguments",
    "Quantized",
    "ReductionArguments",
    "SetupError",
    "SimulationError",
    "TensorAttributes",
    "TensorMapDescriptor",
    "add_rms_norm",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "attention",
    "autotune",
    "catalog",
    "conv",
    "copy_",
    "cross_entropy",
    "driver",
    "elementwise",
    "explain",
    "fill_",
    "find_kernels",
    "grouped_matmul",
    "im2col_map",
    "im2col_wide_map",
    "kernel",
    "lang",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "math",
    "matmul",
    "mean",
    "options",
    "quantize",
    "rms_norm",
    "rope",
    "sample",
    "simulate",
    "softmax",
    "sum",
    "tensor_map",
    "topk",
    "var",
    "zero_",
]
