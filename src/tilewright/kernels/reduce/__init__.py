"""Reductions, softmax, norms and losses. Importing this package puts them in the catalog."""

from tilewright.catalog import register
from tilewright.kernels.reduce import problems  # noqa: F401
from tilewright.kernels.reduce.kernel import RowKernel
from tilewright.kernels.reduce.norm_gradients import NormGradientsKernel

register(RowKernel)
register(NormGradientsKernel)
