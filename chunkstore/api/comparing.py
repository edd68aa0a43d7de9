"""`diff`: what differs between two versions of a dataset."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.errors import UsageError
from chunkstore.format.rows import Ints
from chunkstore.read.matching import WINDOW, same_samples
from chunkstore.read.passes import as_array
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.write.differences import ComparedValues, differing


@dataclass(frozen=True, kw_only=True)
class Diff:
    """What `diff` found. It is true if anything differs.

    Example:
        >>> bool(cs.diff(cs.open("photos"), cs.open("photos")))
        False
    """

    added: list[str]
    """The ids that only the new version has, in its order."""
    removed: list[str]
    """The ids that only the old version has, in its order."""
    changed: dict[str, list[str]]
    """For each field that both have, the ids whose value was changed, given or removed, if there are any."""
    added_fields: list[str]
    dropped_fields: list[str]
    """A field that was renamed is among the dropped and the added."""

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed or self.added_fields or self.dropped_fields)


def diff(old: Dataset, new: Dataset) -> Diff:
    """Compare an `old` version of a dataset, or a view of it, with a `new` one, by id.

    Values that both share are not read.

    Example:
        >>> cs.diff(cs.open("photos"), cs.open("photos")[2:]).removed
        ['photo0', 'photo1']
    """
    for given in (old, new):
        if not isinstance(given, Dataset):
            raise UsageError(
                f"diff takes two datasets, as from open(url, version=1); not a {type(given).__name__}."
            )
    comparison = _Comparison(_Side(selection_of(old)), _Side(selection_of(new)))
    removed, added = comparison.run()
    return Diff(
        added=added,
        removed=removed,
        changed=comparison.changed_keys(),
        added_fields=[name for name in new.field_names if name not in old.field_names],
        dropped_fields=[name for name in old.field_names if name not in new.field_names],
    )


class _Side:
    def __init__(self, selection: Selection) -> None:
        self.snapshot = selection.snapshot.for_one_pass()
        self.fields = {field.name: field for field in selection.fields}
        self.chosen = None if selection.is_whole else np.unique(as_array(selection.rows))

    def has(self, positions: Ints) -> np.ndarray:
        if self.chosen is None:
            return positions >= 0
        return np.isin(positions, self.chosen)

    def windows(self, other: _Side, pass_over_shared: bool) -> Iterator[Ints]:
        """Its positions, but perhaps not those of segments that the other side has exactly the same."""
        if self.chosen is not None:
            yield from (self.chosen[start : start + WINDOW] for start in range(0, len(self.chosen), WINDOW))
            return
        for reader in self.snapshot.catalog:
            segment = reader.segment
            twin = other.snapshot.run(other.snapshot.catalog.covering, segment.base)
            if pass_over_shared and other.chosen is None and twin and twin.segment == segment:
                continue
            end = reader.start + segment.live
            yield from (
                np.arange(start, min(start + WINDOW, end)) for start in range(reader.start, end, WINDOW)
            )

    def counterparts(self, positions: Ints, other: _Side) -> Ints:
        """The other side's positions of these samples, or -1."""
        found = same_samples(self.snapshot, positions, other.snapshot)
        return np.where(other.has(found), found, -1)


class _Comparison:
    def __init__(self, old: _Side, new: _Side) -> None:
        self._old = old
        self._new = new
        self._fields = [(old.fields[name], field) for name, field in new.fields.items() if name in old.fields]
        self._changed: dict[str, list[Ints]] = defaultdict(list)
        """Positions in the new version."""

    def run(self) -> tuple[list[str], list[str]]:
        """Note the changed values, and return the removed ids and the added ones."""
        old = self._old
        new = self._new
        only_old = [np.zeros(0, np.int64)]
        only_new = [np.zeros(0, np.int64)]
        # A field that was dropped and added again differs even in a segment that is shared.
        has_same_ids = all(before.id == after.id for before, after in self._fields)
        for positions in old.windows(new, pass_over_shared=has_same_ids):
            found = old.counterparts(positions, new)
            only_old.append(positions[found < 0])
            self._compare(positions[found >= 0], found[found >= 0])
        for positions in new.windows(old, pass_over_shared=True):
            only_new.append(positions[new.counterparts(positions, old) < 0])
        return self._pair_by_id(np.concatenate(only_old), np.concatenate(only_new))

    def _pair_by_id(self, only_old: Ints, only_new: Ints) -> tuple[list[str], list[str]]:
        """An id that was deleted and added again is the same sample to a user, with another row number."""
        removed = dict(zip(only_old.tolist(), _keys(self._old.snapshot, only_old), strict=True))
        waiting: dict[str, deque[int]] = defaultdict(deque)
        for position, key in removed.items():
            waiting[key].append(position)
        added = []
        pairs = []
        for position, key in zip(only_new.tolist(), _keys(self._new.snapshot, only_new), strict=True):
            if waiting.get(key):
                pairs.append((waiting[key].popleft(), position))
                del removed[pairs[-1][0]]
            else:
                added.append(key)
        for start in range(0, len(pairs), WINDOW):
            before, after = np.array(pairs[start : start + WINDOW]).T
            self._compare(before, after)
        return list(removed.values()), added

    def _compare(self, before: Ints, after: Ints) -> None:
        if not len(before):
            return
        for old_field, new_field in self._fields:
            old = ComparedValues(self._old.snapshot, old_field, before)
            new = ComparedValues(self._new.snapshot, new_field, after)
            self._changed[new_field.name].append(after[differing(old, new)])

    def changed_keys(self) -> dict[str, list[str]]:
        positions = {name: np.sort(np.concatenate(parts)) for name, parts in self._changed.items()}
        return {name: _keys(self._new.snapshot, own) for name, own in positions.items() if len(own)}


def _keys(snapshot: Snapshot, positions: Ints) -> list[str]:
    starts = range(0, len(positions), WINDOW)
    return [key for start in starts for key in snapshot.keys(positions[start : start + WINDOW])]
