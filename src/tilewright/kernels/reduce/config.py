"""How a kernel shares rows among threads."""

from typing import NamedTuple

# How a line's elements lie. Whole lines are aligned vectors. A ragged row has single elements before its first
# aligned line and after its last. The rows of a gathered line are a block's width apart, under any strides.
WHOLE, RAGGED, GATHERED, SCALAR = "whole", "ragged", "gathered", "scalar"


class Design(NamedTuple):
    """A block has `width` threads along a row, times `breadth`. Each takes `depth` lines at a step.

    Lines lie along a row, or `across` neighboring rows. A row that a block or a cluster takes in one step stays in
    registers; otherwise the kernel `loops`, and reads it again to write. One that `splits` gives a row several blocks.
    """

    width: int
    breadth: int
    depth: int
    cluster: int = 1
    loops: bool = True
    splits: bool = False
    across: bool = False
    mode: str = WHOLE
    lanes: int = 1
    registers: int = 64  # that a thread needs

    @property
    def threads(self) -> int:
        return self.width * self.breadth

    @property
    def rows_per_thread(self) -> int:
        return self.lanes if self.across else 1

    @property
    def rows_per_block(self) -> int:
        return self.breadth * self.rows_per_thread

    @property
    def elements_per_step(self) -> int:
        """Of one row."""
        return self.width * self.cluster * self.depth * self.lanes // self.rows_per_thread

    @property
    def grain(self) -> int:
        """What a ragged row's lines start at a multiple of: a cache line, if there are threads for so many edges."""
        return self.lanes * (8 if self.width >= 16 * self.lanes else 1)

    @property
    def name(self) -> str:
        sizes = "x".join(map(str, (self.width, self.depth, self.cluster)[: 2 + (self.cluster > 1)]))
        way = "split" if self.splits else "looped" if self.loops else "held"
        return f"{'across' if self.across else 'along'}_{way}_{sizes}_{self.mode}"
