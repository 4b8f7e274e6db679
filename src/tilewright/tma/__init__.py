"""Tensor maps: the descriptors that the Tensor Memory Accelerator copies by."""

from tilewright.tma.descriptor import TensorMapDescriptor
from tilewright.tma.enums import (
    TensorMapDataType,
    TensorMapIm2ColWideMode,
    TensorMapInterleave,
    TensorMapL2Promotion,
    TensorMapOOBFill,
    TensorMapSwizzle,
)
from tilewright.tma.maps import im2col_map, im2col_wide_map, tensor_map
from tilewright.tma.options import TensorMapDescriptorOptions
from tilewright.tma.rules import TensorMapError

__all__ = [
    "TensorMapDataType",
    "TensorMapDescriptor",
    "TensorMapDescriptorOptions",
    "TensorMapError",
    "TensorMapIm2ColWideMode",
    "TensorMapInterleave",
    "TensorMapL2Promotion",
    "TensorMapOOBFill",
    "TensorMapSwizzle",
    "im2col_map",
    "im2col_wide_map",
    "tensor_map",
]
