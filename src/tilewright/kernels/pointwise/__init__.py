"""Elementwise functions, copies and fills. Importing this package puts them in the catalog."""

from tilewright.catalog import register
from tilewright.kernels.pointwise import problems  # noqa: F401
from tilewright.kernels.pointwise.rows import RowsElementwise, RowsFill
from tilewright.kernels.pointwise.transpose import TiledElementwise

register(RowsFill)
register(TiledElementwise)
register(RowsElementwise)
