"""Attention's kernels. Importing this package puts them in the catalog."""

from tilewright.catalog import register
from tilewright.kernels.attention import problems  # noqa: F401
from tilewright.kernels.attention.hopper.kernel import HopperBackward, HopperForward
from tilewright.kernels.attention.portable.configs import PortableBackward, PortableForward

register(PortableForward)
register(PortableBackward)
register(HopperForward)
register(HopperBackward)
