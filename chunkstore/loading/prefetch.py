"""Bringing the blocks of a "blocks" shuffle into the disk cache, just before their first sample is read."""

from __future__ import annotations

import threading
import warnings
from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

from chunkstore.api.dataset import title_of
from chunkstore.loading.order import Order
from chunkstore.loading.run import sample_bytes
from chunkstore.loading.sources import Sources, split_by_source

# One call's blocks are in flight together, so this bounds both the memory and the requests.
_BLOCKS_A_CALL = 64
# Several times the number of blocks that can be in use at once.
_REMEMBERED = 8192


def sources_to_prefetch(mix: Sources, rows_in_use: int) -> frozenset[int]:
    """The remote sources whose cache holds the blocks in use. Of any other, warn.

    A block that is evicted before it is used up is fetched in vain, so single samples cost less then.
    """
    chosen = set()
    needed = rows_in_use * sample_bytes(mix)
    for number, source in enumerate(mix.sources):
        dataset = source.stored
        if not dataset.remote:
            continue
        if dataset.cache_size and dataset.cache_size >= needed:
            chosen.add(number)
            continue
        if not mix.counts[number]:
            continue
        cache = f"holds only {dataset.cache_size:,}" if dataset.cache_size else "is off"
        warnings.warn(
            f'shuffle="blocks" needs {needed:,} bytes of disk cache for each rank, but the cache of '
            f"{title_of(dataset)} {cache}. The order is the same, but each sample costs a request. Open the "
            "dataset with a cache_dir and a larger cache_size.",
            stacklevel=4,
        )
    return frozenset(chosen)


class BlockPrefetcher:
    """Asks once for each block of an epoch. The cache keeps other processes from fetching it again."""

    def __init__(self, order: Order, sources: frozenset[int]) -> None:
        self._mix = order.mix
        self._order = order
        self._sources = sources
        self._fetched: OrderedDict[Hashable, None] = OrderedDict()
        self._lock = threading.Lock()

    def fetch(self, positions: np.ndarray) -> None:
        """Return once the blocks that hold these positions are in the cache."""
        blocks = self._order.blocks(positions)
        # A thread that ran past a block still in flight would fetch its sample a second time.
        with self._lock:
            new = [name for name in blocks if name not in self._fetched]
            for start in range(0, len(new), _BLOCKS_A_CALL):
                rows = np.concatenate([blocks[name]() for name in new[start : start + _BLOCKS_A_CALL]])
                for number, _, wanted in split_by_source(rows, self._mix.first_rows):
                    if number in self._sources:
                        self._mix.sources[number].dataset.prefetch(np.unique(wanted))
            self._fetched.update(dict.fromkeys(new))
            while len(self._fetched) > _REMEMBERED:
                self._fetched.popitem(last=False)
