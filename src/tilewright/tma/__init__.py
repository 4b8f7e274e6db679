"""Tensor maps: the descriptors of the Tensor Memory Accelerator (TMA).

The descriptor and the functions that make it are public as names of `tilewright`.
"""

from tilewright.tma.descriptor import TensorMapDescriptor as TensorMapDescriptor
from tilewright.tma.enums import (
    TensorMapDataType,
    TensorMapIm2ColWideMode,
    TensorMapInterleave,
    TensorMapL2Promotion,
    TensorMapOOBFill,
    TensorMapSwizzle,
)
from tilewright.tma.maps import im2col_map as im2col_map
from tilewright.tma.maps import im2col_wide_map as im2col_wide_map
from tilewright.tma.maps import tensor_map as tensor_map
from tilewright.tma.options import TensorMapDescriptorOptions
from tilewright.tma.rules import TensorMapError

__all__ = [
    "TensorMapDataType",
    "TensorMapDescriptorOptions",
    "TensorMapError",
    "TensorMapIm2ColWideMode",
    "TensorMapInterleave",
    "TensorMapL2Promotion",
    "TensorMapOOBFill",
    "TensorMapSwizzle",
]
