"""Elementwise functions, copies and fills. Importing this package puts them in the catalog."""

from tilewright.catalog import register
from tilewright.kernels.pointwise import problems  # noqa: F401
from tilewright.kernels.pointwise.kernel import RowsElementwise, RowsFill, TiledElementwise

register(RowsFill)
register(TiledElementwise)
register(RowsElementwise)
