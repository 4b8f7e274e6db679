"""Elementwise functions, copies and fills. Importing this package puts them in the catalog."""

from tilewright.catalog import register
from tilewright.kernels.pointwise import problems  # noqa: F401
from tilewright.kernels.pointwise.kernel import RowsElementwise, RowsFill, TiledElementwise
from tilewright.kernels.pointwise.sums import ColumnSums

register(ColumnSums)
register(RowsFill)
register(TiledElementwise)
register(RowsElementwise)
