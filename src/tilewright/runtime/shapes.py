"""The grid, the block and the cluster of a launch, and their limits."""

import math
import operator
from typing import Any

from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver.function import MAX_GRID
from tilewright.lang.tracing import Shape

MAX_BLOCK_THREADS, MAX_BLOCK_DEPTH, MAX_CLUSTER_BLOCKS = 1024, 64, 8


def as_shape(sizes: Any, name: str, least: int) -> Shape:
    """Pads one to three integers to three."""
    try:
        x, y, z, *rest = (*map(operator.index, sizes if isinstance(sizes, tuple | list) else (sizes,)), 1, 1)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{name} is {sizes!r}; it must be one to three integers") from None
    if len(rest) > 2 or min(x, y, z) < least:
        raise ArgumentError(f"{name} is {sizes!r}; it must be one to three integers, each at least {least}")
    return x, y, z


def check_block(block: Shape, cluster: Shape) -> None:
    """Refuses a block or a cluster that no GPU runs."""
    if math.prod(block) > MAX_BLOCK_THREADS or block[2] > MAX_BLOCK_DEPTH:
        raise ArgumentError(f"block is {block}; the limit is {MAX_BLOCK_THREADS} threads, {MAX_BLOCK_DEPTH} on axis 2")
    if math.prod(cluster) > MAX_CLUSTER_BLOCKS:
        raise ArgumentError(f"cluster is {cluster}; the limit is {MAX_CLUSTER_BLOCKS} blocks")


def check_whole_clusters(grid: Shape, cluster: Shape) -> None:
    """Refuses a grid that would cut a cluster."""
    if grid[0] % cluster[0] or grid[1] % cluster[1] or grid[2] % cluster[2]:
        raise ArgumentError(f"the grid {grid} is not a whole number of clusters of {cluster}")


def check_grid(grid: Shape) -> None:
    """Refuses a grid that is too large, unless it is empty."""
    if (grid[0] > MAX_GRID[0] or grid[1] > MAX_GRID[1] or grid[2] > MAX_GRID[2]) and 0 not in grid:
        raise ArgumentError(f"the grid {grid} is beyond the limit of {MAX_GRID}")
