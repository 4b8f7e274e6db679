"""Convolutions as implicit GEMMs. Importing this package puts them in the catalog."""

from tilewright.catalog import register
from tilewright.kernels.conv import problems  # noqa: F401
from tilewright.kernels.conv.kernel import AmpereConv, HopperConv, PortableConv

for _family in (PortableConv, AmpereConv, HopperConv):
    register(_family)
