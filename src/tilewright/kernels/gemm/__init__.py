"""Matrix products composed from components. Importing this package puts them in the catalogue."""

from tilewright.catalog.arguments import GemmArguments
from tilewright.catalog.selection import register
from tilewright.kernels.gemm.hopper import hopper_kernels
from tilewright.kernels.gemm.portable import portable_kernels

register(GemmArguments, hopper_kernels)
register(GemmArguments, portable_kernels)
