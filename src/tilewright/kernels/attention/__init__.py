"""Attention's kernels. Importing this package puts them in the catalog."""

from tilewright.catalog import register
from tilewright.kernels.attention.hopper.configs import HopperBackward, HopperDecode, HopperForward

register(HopperDecode)
register(HopperForward)
register(HopperBackward)
