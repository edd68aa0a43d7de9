"""The "blocks" shuffle: well mixed batches from few, large reads.

Blocks of neighbouring rows are permuted into a sequence, which is cut into equal lanes. Position p of an
epoch is in lane p mod L, so a batch draws on many blocks at once, and a rank that takes every W-th position
meets only its own lanes when W divides L. Each lane is shuffled within windows of a few blocks.
"""

from __future__ import annotations

import math

import numpy as np

from chunkstore.permutation import derive_key, keyed_hash, permute, permute_each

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


def permute_blocks(places: np.ndarray, length: int, block_rows: int, key: int) -> np.ndarray:
    """Entries of a permutation of `range(length)` that moves whole blocks."""
    blocks, within = np.divmod(places, block_rows)
    whole = blocks < length // block_rows
    blocks[whole] = permute(blocks[whole], length // block_rows, key)
    # The rotation moves the edges of the blocks, and the short block that is left at the end.
    return (blocks * block_rows + within + key % length) % length


class BlockShuffle:
    """One permutation of `range(length)`. A "place" is an index into the sequence of permuted blocks."""

    def __init__(self, length: int, block_rows: int, key: int) -> None:
        self._length = length
        self._block_rows = block_rows
        self._window = block_rows * _WINDOW_BLOCKS
        self._block_key = derive_key(key, "blocks")
        self._window_key = derive_key(key, "windows")
        self.lanes = next((count for count in _LANE_COUNTS if 2 * count * block_rows <= length), 1)

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        return self._rows(self._places(positions)[0])

    def runs(self, positions: np.ndarray) -> list[tuple[int, int]]:
        """The blocks that hold these positions, as ranges of places, less any part in another lane."""
        places, lane_start, lane_stop = self._places(positions)
        start = places - places % self._block_rows
        stop = np.minimum(start + self._block_rows, lane_stop)
        return list(dict.fromkeys(zip(np.maximum(start, lane_start).tolist(), stop.tolist(), strict=True)))

    def rows_in(self, runs: list[tuple[int, int]]) -> np.ndarray:
        return self._rows(np.concatenate([np.arange(start, stop) for start, stop in runs]))

    def rows_in_use(self, world_size: int) -> int:
        """The most rows that one rank has fetched and may still need."""
        sharing = math.gcd(self.lanes, world_size)
        return min(self.lanes * self._window, self._length) // sharing

    def _rows(self, places: np.ndarray) -> np.ndarray:
        return permute_blocks(places, self._length, self._block_rows, self._block_key)

    def _places(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each position's place, and where its lane starts and stops."""
        depth, lane = np.divmod(positions, self.lanes)
        size, longer = divmod(self._length, self.lanes)
        lane_start = lane * size + np.minimum(lane, longer)
        lane_stop = lane_start + size + (lane < longer)
        # Windows line up with the blocks, not with the lane, so no block is needed in two of them.
        place = lane_start + depth
        edge = place - place % self._window
        start = np.maximum(edge, lane_start)
        stop = np.minimum(edge + self._window, lane_stop)
        shuffled = permute_each(place - start, stop - start, keyed_hash(start, self._window_key))
        return start + shuffled, lane_start, lane_stop
