"""Where one shard ends and the next starts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from chunkstore.errors import UsageError


@dataclass(frozen=True)
class Limits:
    count: float
    size: float
    shards: int | None

    def cuts(self, total: int, sizes: Iterable[np.ndarray] | None = None) -> list[int]:
        """Where each shard starts, and the last ends.

        `sizes` gives the samples' sizes, a window at a time.
        """
        if self.shards:
            if total < self.shards:
                raise UsageError(f"{total:,} samples cannot fill shards={self.shards:,}. Ask for fewer.")
            return list(
                dict.fromkeys([*range(0, total - total % self.shards + 1, total // self.shards), total])
            )
        if sizes is None:
            return [*range(0, total, int(min(self.count, max(total, 1)))), total]
        cuts, start, held = [0], 0, 0
        for window in sizes:
            ends = window.cumsum() + held
            while (last := min(int(ends.searchsorted(self.size)), cuts[-1] + self.count - 1 - start)) < len(
                ends
            ):
                cuts.append(start + int(last) + 1)
                ends -= ends[int(last)]
            start, held = start + len(window), int(ends[-1])
        return cuts + [total] * (cuts[-1] < total)
