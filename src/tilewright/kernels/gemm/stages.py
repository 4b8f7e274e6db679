"""Stages: the shared-memory buffers that an operand passes through, and how a tile lies in them."""

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.lang.values import Index

SWIZZLE = "128B"
SWIZZLE_BYTES = 128
SWIZZLE_PERIOD = 8 * SWIZZLE_BYTES  # the pattern repeats every eight rows, and a buffer must start on it


class StridedStage:
    """One tile with the outer axis contiguous. `padding` spreads a column over the banks."""

    def __init__(self, dtype: DType, outer: int, k: int, padding: int) -> None:
        self.outer, self.k = outer, k
        self._elements = lang.shared(dtype, (k, outer + padding), alignment=64)

    def write(self, outer: Index, k: Index, x: lang.Value) -> None:
        self._elements[k, outer] = x

    def read(self, outer: Index, k: Index, lanes: int) -> lang.Value:
        """A line along the outer axis."""
        return self._elements.load((k, outer), lanes)


class SwizzledStage:
    """`count` tiles in rows of 128 swizzled bytes, as TMA writes them and wgmma reads them.

    A K-major tile has a row for each outer index. Any other is cut into panels one row wide, with a row for each k.
    """

    def __init__(self, dtype: DType, outer: int, count: int, k_major: bool) -> None:
        self.outer, self.k_major = outer, k_major
        self.k = self.width = SWIZZLE_BYTES // dtype.itemsize
        self.nbytes = outer * SWIZZLE_BYTES
        self._rows = lang.shared(dtype, (count, outer, self.width), alignment=SWIZZLE_PERIOD)

    def start(self, buffer: Index, outer: Index, k: Index = 0) -> lang.Tensor:
        """Where a part of a tile begins, before swizzling. `outer` starts a panel or a group of eight rows."""
        return self._rows.at(buffer, outer, k) if self.k_major else self._rows.at(buffer, outer + k, 0)

    def descriptor(self, buffer: Index, outer: Index) -> lang.Value:
        """What wgmma reads the tile by, from `outer` on."""
        panel_bytes = self.k * SWIZZLE_BYTES
        return lang.wgmma_descriptor(
            self.start(buffer, outer), leading_bytes=panel_bytes, stride_bytes=SWIZZLE_PERIOD, swizzle=SWIZZLE
        )

    def descriptor_step(self, k: int) -> int:
        """What to add to a descriptor to move it along K."""
        return k * (SWIZZLE_BYTES // self.width if self.k_major else SWIZZLE_BYTES) // 16
