"""Matrix products composed from components. Importing this package puts them in the catalogue."""

from tilewright.catalog import register
from tilewright.kernels.gemm.hopper import HopperGemm
from tilewright.kernels.gemm.portable import PortableGemm

register(PortableGemm)
register(HopperGemm)
