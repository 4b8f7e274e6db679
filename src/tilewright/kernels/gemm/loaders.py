"""Loaders: one operand's way from its reader to its stage."""

from collections.abc import Sequence

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.gemm.readers import StridedReader, TmaReader
from tilewright.kernels.gemm.stages import SWIZZLE, SWIZZLE_BYTES, StridedStage, SwizzledStage
from tilewright.lang.values import Index
from tilewright.tma.spec import MapSpec

_UNROLLED_TASKS = 16


class CyclicLoader:
    """The block's threads take the tile's elements in turn, along the axis that is contiguous in memory."""

    def __init__(self, reader: StridedReader, stage: StridedStage) -> None:
        self.reader, self.stage = reader, stage

    @lang.function
    def fill(self, batch: Sequence[Index], outer: Index, k: Index) -> None:
        threads, stage = lang.block_size(), self.stage
        tasks = stage.outer * stage.k // threads
        for task in lang.loop(tasks, unroll=tasks if tasks <= _UNROLLED_TASKS else None):
            element = task * threads + lang.thread_index()
            if self.reader.rows_are_contiguous:
                i, j = divmod(element, stage.k)
            else:
                j, i = divmod(element, stage.outer)
            stage.write(i, j, self.reader.read(batch, outer + i, k + j))


class TmaLoader:
    """One thread has the copy engine fetch the tile. Blocks that share it fetch a part each, for all of them."""

    def __init__(self, reader: TmaReader, stage: SwizzledStage, sharers: int) -> None:
        self.reader, self.stage, self._sharers = reader, stage, sharers

    @staticmethod
    def map_spec(dtype: DType, rank: int, outer: int, k_major: bool, sharers: int) -> MapSpec:
        """The tensor map that this loader needs."""
        width = SWIZZLE_BYTES // dtype.itemsize
        box = (1,) * (rank - 2) + ((outer if k_major else width) // sharers, width)
        return MapSpec(dtype, rank, box, swizzle=SWIZZLE, l2_promotion="256B")

    def start(self, buffer: Index, batch: Sequence[Index], outer: Index, k: Index, barrier: lang.MBarrier) -> None:
        """Starts filling a buffer. `barrier` will count `stage.nbytes`."""
        stage, tensor_map = self.stage, self.reader.tensor_map
        multicast = (1 << self._sharers) - 1 if self._sharers > 1 else None
        share = lang.cluster_rank() * tensor_map.box_dim[-2] if multicast else 0
        boxes = [(share, 0)] if stage.k_major else [(panel, share) for panel in range(0, stage.outer, stage.width)]
        for i, j in boxes:
            coordinates = self.reader.coordinates(batch, outer + i, k + j)
            lang.tma_load(stage.start(buffer, i, j), tensor_map, coordinates, barrier, multicast=multicast)
