"""Which source gives each position of an epoch.

A source that gives n samples owns n consecutive "slots". The orders here map positions to slots, and use
each source's slots from first to last; in lanes, only round by round.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from chunkstore.permutation import derive_key, keyed_hash

MAX_LENGTH = 1 << 48
"""The longest epoch for which `_scale` is exact."""
_LANES = 768
_ROUND_ROWS = 16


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
    if not total:
        return [0] * len(sizes)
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


def count_spread(total: int, counts: Sequence[int], key: int) -> list[int]:
    """What each source gives in the first `total` positions of `spread`."""
    if len(counts) == 1:
        return [total]
    if total == sum(counts):
        return list(counts)
    middle = len(counts) // 2
    left = sum(counts[:middle])
    right = sum(counts[middle:])
    (is_rare,), (number,) = _mark_rare(np.array([total]), min(left, right), left + right, key)
    of_left = int(number) if is_rare == (left <= right) else total - int(number)
    first = count_spread(of_left, counts[:middle], derive_key(key, 0))
    return first + count_spread(total - of_left, counts[middle:], derive_key(key, 1))


def unspread(slots: np.ndarray, left: int, right: int, key: int) -> np.ndarray:
    """The positions at which `spread` has these slots of two sources."""
    rare, common = sorted((left, right))
    if not rare:
        return slots
    numbers = np.where(slots < left, slots, slots - left)
    is_rare = (slots < left) == (left <= right)
    stretch = np.where(is_rare, numbers, _scale(numbers, rare, common))
    marked = _marked(stretch, rare, left + right, key)
    return np.where(is_rare, marked, numbers + stretch + (numbers + stretch >= marked))


def suits_lanes(counts: Sequence[int]) -> bool:
    """Whether each source has so many slots that `spread_in_lanes` spreads it evenly."""
    given = [count for count in counts if count]
    return len(given) > 1 and min(given) >= _LANES * _ROUND_ROWS // 2


def spread_in_lanes(positions: np.ndarray, counts: Sequence[int], key: int) -> np.ndarray:
    """As `spread`, but a position and its source's draw are in one lane, so a rank keeps to its own blocks.

    The sources are dealt whole rows, of one position in every lane. Each lane takes the rows of a round from
    another start, which mixes the sources in a batch. What fills no row comes last.
    """
    rows, rests = np.divmod(counts, _LANES)
    first_slots = np.cumsum(counts) - counts
    row, lane = np.divmod(positions, _LANES)
    is_whole = row < rows.sum()
    row, lane = row[is_whole], lane[is_whole]
    first = row - row % _ROUND_ROWS
    turn = (keyed_hash(lane, key) >> np.uint64(32)).astype(np.int64)
    row = spread(first + (row + turn) % np.minimum(rows.sum() - first, _ROUND_ROWS), rows.tolist(), key)
    rest = spread(positions[~is_whole] - rows.sum() * _LANES, rests.tolist(), key)
    slots = np.empty_like(positions)
    owners = np.cumsum(rows).searchsorted(row, "right")
    slots[is_whole] = (first_slots - (np.cumsum(rows) - rows) * _LANES)[owners] + row * _LANES + lane
    owners = np.cumsum(rests).searchsorted(rest, "right")
    slots[~is_whole] = (np.cumsum(counts) - np.cumsum(rests))[owners] + rest
    return slots


def count_in_lanes(total: int, counts: Sequence[int], key: int) -> list[int]:
    """What each source gives in `spread_in_lanes`, in the rounds that have the first `total` positions."""
    rows = [count // _LANES for count in counts]
    rounds = -(-total // (_LANES * _ROUND_ROWS))
    whole = count_spread(min(rounds * _ROUND_ROWS, sum(rows)), rows, key)
    rests = count_spread(max(total - sum(rows) * _LANES, 0), [count % _LANES for count in counts], key)
    return [own * _LANES + rest for own, rest in zip(whole, rests, strict=True)]


def _mark_rare(positions: np.ndarray, rare: int, total: int, key: int) -> tuple[np.ndarray, np.ndarray]:
    """Mark one position in each of `rare` equal stretches. Give the marks, and each position's number
    among the marked or among the rest."""
    if not rare:
        return np.zeros(len(positions), bool), positions
    stretch = _scale(positions, rare, total)
    marked = _marked(stretch, rare, total, key)
    is_rare = positions == marked
    marks_before = stretch + (positions > marked)
    return is_rare, np.where(is_rare, stretch, positions - marks_before)


def _marked(stretch: np.ndarray, rare: int, total: int, key: int) -> np.ndarray:
    # Negating twice rounds up.
    start = -_scale(-stretch, total, rare)
    stop = -_scale(-stretch - 1, total, rare)
    return start + (keyed_hash(stretch, key) % (stop - start).astype(np.uint64)).astype(np.int64)


def _scale(values: np.ndarray, times: int, over: int) -> np.ndarray:
    """Exactly `values * times // over`. The products wrap around, but their small difference is right."""
    estimate = (values * (times / over)).astype(np.int64)
    return estimate + (values * times - estimate * over) // over
