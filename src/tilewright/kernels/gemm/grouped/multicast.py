"""Feeds for a cluster whose blocks want the same B for some tiles, and not for others."""

import dataclasses
from typing import Any

from tilewright import lang
from tilewright.kernels.tile.geometry import WorkTile
from tilewright.kernels.tile.loaders import Loader, TileIterator
from tilewright.kernels.tile.tma import Tma
from tilewright.lang.values import Index


def feed_of(loader: Loader, place: WorkTile, outer: Index, thread: Index) -> TileIterator:
    """A loader at work on the tile at `place`."""
    if place.alone is False or not isinstance(loader.strategy, Tma) or loader.strategy.multicast == 1:
        return TileIterator(loader, place.batch, outer, thread)
    return _SometimesShared(loader, loader.strategy, place, outer, thread)


class _SometimesShared(TileIterator):
    """A block that is alone fetches all the same boxes for itself, so its barriers count the same bytes."""

    def __init__(self, loader: Loader, strategy: Tma, place: WorkTile, outer: Index, thread: Index) -> None:
        super().__init__(loader, place.batch, outer, thread)
        own = dataclasses.replace(strategy, multicast=1, _pieces=max(strategy._pieces, strategy.multicast))
        whole = loader._replace(strategy=own, share=own.share(loader.share.sheet, 1))
        self._alone, self._own = place.alone, TileIterator(whole, place.batch, outer, thread)

    @lang.function
    def request(self, *arguments: Any) -> None:
        if self._alone:
            self._own.request(*arguments)
        else:
            TileIterator.request(self, *arguments)
