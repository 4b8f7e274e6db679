"""Sides: small operands, such as scales, that reach shared memory beside the stages and under their barriers."""

import abc
from typing import Any

from tilewright.kernels.tile.geometry import WorkTile
from tilewright.lang.values import Index


class ScaleLoad(abc.ABC):
    """It has a buffer for each of the stages'. One of the producer's spare warps fills a step's."""

    @abc.abstractmethod
    def locate(self, place: WorkTile, lane: Index) -> Any:
        """Works out what all the steps of a tile share."""

    @abc.abstractmethod
    def load(self, located: Any, k: Index) -> Any:
        """Starts the loads for the step at `k`. The buffer is not free yet."""

    @abc.abstractmethod
    def store(self, buffer: Index, lane: Index, loaded: Any) -> None:
        """Fills a buffer with what `load` gave."""
