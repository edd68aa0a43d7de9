"""The "blocks" shuffle: well mixed batches from few, large reads.

Blocks of neighbouring rows are permuted into a sequence, which is cut into equal lanes. Position p of an
epoch is in lane p mod L, so a batch draws on many blocks at once, and a rank that takes every W-th position
meets only its own lanes when W divides L. Each lane is shuffled within windows of a few blocks.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from chunkstore.permutation import derive_key, keyed_hash, permute, permute_each

Shuffle = bool | Literal["blocks"]

# These decide the order, so they must not change between releases.
_LANE_COUNTS = (768, 384, 192, 96, 48, 24, 8, 4, 2, 1)
_WINDOW_BLOCKS = 3
_BLOCK_BYTES = 1 << 20
_MAX_BLOCK_ROWS = 4096
_SMALL_BLOCK_ROWS = 8


def choose_block_rows(length: int, sample_bytes: int) -> int:
    """Rows in a block: at most a MiB of them, and fewer where that leaves too few blocks to mix."""
    by_size = min(_BLOCK_BYTES // max(sample_bytes, 1), _MAX_BLOCK_ROWS)
    by_count = max(length // _LANE_COUNTS[1], _SMALL_BLOCK_ROWS)
    # A power of two keeps the order from depending on the last digits of a size estimate.
    return 1 << (max(min(by_size, by_count), 1).bit_length() - 1)


def permute_blocks(
    places: np.ndarray, length: int, block_rows: int, key: int, *, backward: bool = False
) -> np.ndarray:
    """Entries of a permutation of `range(length)` that moves whole blocks, or of its inverse."""
    # The rotation moves the edges of the blocks, and the short block that is left at the end.
    rotation = key % length
    blocks, within = np.divmod((places - rotation) % length if backward else places, block_rows)
    whole = blocks < length // block_rows
    blocks[whole] = permute(blocks[whole], length // block_rows, key, backward=backward)
    moved = blocks * block_rows + within
    return moved if backward else (moved + rotation) % length


def shuffled(
    positions: np.ndarray, length: int, shuffle: Shuffle, block_rows: int, key: int, *, backward: bool = False
) -> np.ndarray:
    """Entries of a shuffle of `range(length)`, or of its inverse. It keeps `block_rows` rows together."""
    if not shuffle or not len(positions):
        return positions
    if shuffle == "blocks":
        blocks = BlockShuffle(length, block_rows, key)
        return blocks.positions_of(positions) if backward else blocks(positions)
    if block_rows > 1:
        return permute_blocks(positions, length, block_rows, key, backward=backward)
    return permute(positions, length, key, backward=backward)


class BlockShuffle:
    """One permutation of `range(length)`. A "place" is an index into the sequence of permuted blocks."""

    def __init__(self, length: int, block_rows: int, key: int) -> None:
        self.length = length
        self._block_rows = block_rows
        self._window = block_rows * _WINDOW_BLOCKS
        self._block_key = derive_key(key, "blocks")
        self._window_key = derive_key(key, "windows")
        self.lanes = next((count for count in _LANE_COUNTS if 2 * count * block_rows <= length), 1)

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        return self._rows(self._places(positions)[0])

    def positions_of(self, rows: np.ndarray) -> np.ndarray:
        places = permute_blocks(rows, self.length, self._block_rows, self._block_key, backward=True)
        starts = self._lane_starts()
        lane = starts.searchsorted(places, "right") - 1
        depth = self._in_windows(places, starts[lane], starts[lane + 1], backward=True) - starts[lane]
        return depth * self.lanes + lane

    def runs(self, positions: np.ndarray) -> list[tuple[int, int]]:
        """The blocks that hold these positions, as ranges of places, less any part in another lane."""
        places, lane_start, lane_stop = self._places(positions)
        start = places - places % self._block_rows
        stop = np.minimum(start + self._block_rows, lane_stop)
        return list(dict.fromkeys(zip(np.maximum(start, lane_start).tolist(), stop.tolist(), strict=True)))

    def rows_in(self, run: tuple[int, int]) -> np.ndarray:
        return self._rows(np.arange(*run))

    def rows_in_use(self, world_size: int) -> int:
        """The most rows that one rank has fetched and may still need."""
        sharing = math.gcd(self.lanes, world_size)
        return min(self.lanes * self._window, self.length) // sharing

    def _rows(self, places: np.ndarray) -> np.ndarray:
        return permute_blocks(places, self.length, self._block_rows, self._block_key)

    def _places(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each position's place, and where its lane starts and stops."""
        depth, lane = np.divmod(positions, self.lanes)
        starts = self._lane_starts()
        lane_start, lane_stop = starts[lane], starts[lane + 1]
        return self._in_windows(lane_start + depth, lane_start, lane_stop), lane_start, lane_stop

    def _lane_starts(self) -> np.ndarray:
        size, longer = divmod(self.length, self.lanes)
        lanes = np.arange(self.lanes + 1)
        return lanes * size + np.minimum(lanes, longer)

    def _in_windows(
        self, places: np.ndarray, lane_start: np.ndarray, lane_stop: np.ndarray, backward: bool = False
    ) -> np.ndarray:
        # Windows line up with the blocks, not with the lane, so no block is needed in two of them.
        edge = places - places % self._window
        start = np.maximum(edge, lane_start)
        stop = np.minimum(edge + self._window, lane_stop)
        keys = keyed_hash(start, self._window_key)
        return start + permute_each(places - start, stop - start, keys, backward=backward)
