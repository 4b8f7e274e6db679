"""The part of a tensor map that does not depend on the array's address, sizes or strides."""

import dataclasses
import math

from tilewright.arrays.dtypes import DType


@dataclasses.dataclass(frozen=True)
class MapSpec:
    """What a kernel is compiled for. Axes are in row-major order."""

    dtype: DType
    rank: int
    box_dim: tuple[int, ...]
    swizzle: str = "none"
    l2_promotion: str = "none"

    @property
    def transfer_bytes(self) -> int:
        """The bytes that one copy moves, and that its mbarrier must expect."""
        return math.prod(self.box_dim) * self.dtype.itemsize
