"""Streams a warp's tiles of K and V through buffers of its own, with cp.async."""

from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.attention.cached.append import Token
from tilewright.kernels.attention.cached.configs import THREADS_PER_HEAD, TILE, FusedConfig
from tilewright.kernels.common import ceil_div, divide
from tilewright.kernels.rope.heads import Lines
from tilewright.kernels.tile.stages import CHUNK_BYTES, GROUP_ROWS, WIDEST_SWIZZLE, OperandTile, Stage, SwizzledLayout
from tilewright.lang import Tensor, Value
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, where

CHUNK, PANEL = CHUNK_BYTES // 2, WIDEST_SWIZZLE // 2  # These are in 16-bit elements.


class WarpRing:
    """The warps of all `blocks` take the `tiles` by turns. This one has those from `first` on, `stride` apart.

    The tiles are counted from the one with the new slot, so the warp that has that tile has it from the start.
    """

    def __init__(
        self, config: FusedConfig, caches: Sequence[Tensor], token: Token, warp: Value, block: Value, blocks: Value
    ) -> None:
        self._config, self._caches, self._token, self._block, self._blocks = config, caches, token, block, blocks
        self.warp, self.tiles, self.first_buffer = warp, ceil_div(token.length, TILE), warp * config.buffers
        self.first, self.stride = self.first_of(warp), config.warps * blocks
        tile = OperandTile(caches[0].dtype, TILE, config.size, True)
        self.stage = Stage(SwizzledLayout(), tile, config.warps * config.buffers)

    def first_of(self, warp: Index) -> Value:
        """Returns the first tile of one of the block's warps."""
        return warp * self._blocks + self._block

    def keys_from(self, tile: Value) -> Value:
        """Returns how many slots are in use from a tile's first on."""
        return self._token.length - self._top(tile)

    def after(self, buffer: Value) -> Value:
        following: Value = where(buffer == self.first_buffer + self._config.buffers - 1, self.first_buffer, buffer + 1)
        return following

    @lang.function
    def fill(self) -> None:
        for entry in lang.loop(self._config.buffers, unroll=1):
            self._load(self.first_buffer + entry, self.first, entry)

    def wait(self) -> None:
        """Waits for the next tile's K and V."""
        lang.cp_async_wait(self._config.buffers - 2)
        lang.sync_warp()

    def refill(self, buffers: Sequence[Value], tile: Value) -> None:
        """Reuses the buffers that had a tile's K and V."""
        lang.sync_warp()
        for entry, buffer in enumerate(buffers, self._config.buffers):
            self._load(buffer, tile, entry)

    def append(self, columns: Sequence[Any], key: Lines, value: Lines, writes_cache: Value) -> None:
        """Puts the new token in tile 0, over what was loaded from its slot, and in the cache."""
        self.wait()
        slot, is_first_half = self._token.slot, lang.lane_index() < THREADS_PER_HEAD
        for entry, (cache, lines) in enumerate(zip(self._caches, (key, value), strict=True)):
            for (column, _), line in zip(columns, lines, strict=True):
                place = self.first_buffer + entry, self.stage.offset(slot % TILE, column)
                self.stage.elements.store(place, line, mask=is_first_half)
                cache.store((slot, column), line, mask=is_first_half & writes_cache)

    def _top(self, tile: Value) -> Value:
        number = tile + self._token.slot // TILE
        top: Value = where(number < self.tiles, number, number - self.tiles) * TILE
        return top

    @lang.function
    def _load(self, buffer: Value, start: Value, entry: Index) -> None:
        """Entries are K and V by turns, from the tile `start` on. One past the end is an empty group of copies."""
        tile = start + entry // 2 * self.stride
        if tile < self.tiles:
            if entry % 2 == 0:
                self._copy(buffer, tile, self._caches[0])
            else:
                self._copy(buffer, tile, self._caches[1])
        lang.cp_async_commit()

    def _copy(self, buffer: Value, tile: Value, cache: Tensor) -> None:
        """Slots that are not in use become zeros."""
        (row, chunk), top = divide(lang.lane_index(), PANEL // CHUNK), self._top(tile)
        left = self._token.length - top - row
        for down in range(0, TILE, WARP_SIZE * CHUNK // PANEL):
            within = down % GROUP_ROWS
            for panel in range(0, self._config.size, PANEL):
                target = self.stage.moved(down - within, panel).at(buffer, row + within, chunk * CHUNK)
                lang.cp_async(target, cache.at(top + row + down, panel + chunk * CHUNK), CHUNK_BYTES, mask=down < left)
