"""Which source gives each position of an epoch that is not shuffled.

A source that gives n samples owns n consecutive "slots". Both orders here map positions to slots, and use
each source's slots from first to last.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from chunkstore.permutation import derive_key, keyed_hash

MAX_LENGTH = 1 << 48
"""The longest epoch for which `_scale` is exact."""


def take_turns(positions: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    """One slot from each source in turn, passing over those that are used up."""
    sizes = np.array(counts, np.int64)
    first_slots = np.cumsum(sizes) - sizes
    # A phase is a stretch of rounds in which no source runs out.
    first_rounds = np.unique(np.append(sizes, 0))[:-1]
    phase_starts = np.minimum(sizes, first_rounds[:, None]).sum(axis=1)
    phases = np.searchsorted(phase_starts, positions, side="right") - 1
    slots = np.empty_like(positions)
    for phase in np.unique(phases):
        chosen = phases == phase
        active = first_slots[sizes > first_rounds[phase]]
        rounds, turn = np.divmod(positions[chosen] - phase_starts[phase], len(active))
        slots[chosen] = active[turn] + first_rounds[phase] + rounds
    return slots


def count_turns(total: int, sizes: Sequence[int]) -> list[int]:
    """What each source gives in the first `total` turns, starting over when all are used up."""
    cycles, left = divmod(total, sum(sizes))
    rounds = bisect_right(range(max(sizes)), left, key=lambda rounds: np.minimum(sizes, rounds).sum()) - 1
    counts = np.minimum(sizes, rounds)
    # The turns of the unfinished round go to the first sources that are not used up.
    counts[np.flatnonzero(counts < sizes)[: left - counts.sum()]] += 1
    return [cycles * size + count for size, count in zip(sizes, counts.tolist(), strict=True)]


def spread(positions: np.ndarray, counts: Sequence[int], key: int) -> np.ndarray:
    """Each source's slots spread evenly over the epoch, at random within their own stretch of it.

    A fixed pattern would fall in step with the ranks, so that a rank might see only one source.
    """
    if len(counts) == 1 or not len(positions):
        return positions
    middle = len(counts) // 2
    left = sum(counts[:middle])
    right = sum(counts[middle:])
    is_rare, number = _mark_rare(positions, min(left, right), left + right, key)
    is_left = is_rare if left <= right else ~is_rare
    slots = np.empty_like(positions)
    slots[is_left] = spread(number[is_left], counts[:middle], derive_key(key, 0))
    slots[~is_left] = left + spread(number[~is_left], counts[middle:], derive_key(key, 1))
    return slots


def _mark_rare(positions: np.ndarray, rare: int, total: int, key: int) -> tuple[np.ndarray, np.ndarray]:
    """Mark one position in each of `rare` equal stretches. Give the marks, and each position's number
    among the marked or among the rest."""
    if not rare:
        return np.zeros(len(positions), bool), positions
    stretch = _scale(positions, rare, total)
    # Negating twice rounds up.
    start = -_scale(-stretch, total, rare)
    stop = -_scale(-stretch - 1, total, rare)
    offset = keyed_hash(stretch, key) % (stop - start).astype(np.uint64)
    marked = start + offset.astype(np.int64)
    is_rare = positions == marked
    marks_before = stretch + (positions > marked)
    return is_rare, np.where(is_rare, stretch, positions - marks_before)


def _scale(values: np.ndarray, times: int, over: int) -> np.ndarray:
    """Exactly `values * times // over`. The products wrap around, but their small difference is right."""
    estimate = (values * (times / over)).astype(np.int64)
    return estimate + (values * times - estimate * over) // over
