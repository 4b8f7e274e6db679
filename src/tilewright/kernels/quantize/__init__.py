"""Quantizing and dequantizing. Importing this package puts them in the catalog."""

from tilewright.catalog import register
from tilewright.kernels.quantize.kernel import PatchKernel, QuantizingRowKernel

register(PatchKernel)
register(QuantizingRowKernel)
