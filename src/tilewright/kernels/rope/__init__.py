"""Rotary position embeddings (RoPE). Importing this package puts them in the catalog."""

from tilewright.catalog import register
from tilewright.kernels.rope import problems  # noqa: F401
from tilewright.kernels.rope.kernel import RopeKernel

register(RopeKernel)
