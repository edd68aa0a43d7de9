"""Finds the same samples, and the same fields, in another version of a dataset."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from chunkstore.format.manifest import Field
from chunkstore.format.names import encode_text
from chunkstore.format.rows import Ints
from chunkstore.read.passes import Positions, as_array
from chunkstore.read.selection import Selection, unknown_field
from chunkstore.read.snapshot import Snapshot

WINDOW = 1 << 18
"""Samples that are matched at one time."""


def carry_over(selection: Selection, other: Snapshot) -> Selection:
    """The selection's samples and fields, in its order, in another version."""
    parts = []
    for start in range(0, len(selection), WINDOW):
        positions = as_array(selection.rows[start : start + WINDOW])
        found = same_samples(selection.snapshot, positions, other)
        if selection.snapshot.manifest.lineage != other.manifest.lineage:
            # An overwrite has given the samples that it wrote again new row numbers.
            unmatched = (found < 0).nonzero()[0]
            keys = selection.snapshot.keys(positions[unmatched])
            # An id that several samples shared does not tell which of them is left.
            is_unique = _by_id(keys, selection.snapshot) >= 0
            found[unmatched] = np.where(is_unique, _by_id(keys, other), -1)
        parts.append(_as_range_if_possible(found[found >= 0]))
    carried = selection.but(
        snapshot=other, rows=_joined(parts), fields=other.manifest.schema, alternatives=None, criteria=()
    )
    if selection.alternatives:
        return carried.named(
            {
                name: tuple(_same_field(selection, option, other).name for option in options)
                for name, options in selection.alternatives.items()
            }
        )
    if selection.fields == selection.snapshot.manifest.schema:
        return carried
    fields = (_same_field(selection, field.name, other) for field in selection.fields)
    return carried.but(fields=tuple(dict.fromkeys(fields)))


def same_samples(snapshot: Snapshot, positions: Ints, other: Snapshot) -> Ints:
    """The positions of these samples in the other version, by their row numbers; -1 where it lacks one."""
    found = other.positions_of(snapshot.numbers_of(positions))
    if snapshot.manifest.lineage != other.manifest.lineage:
        # The dataset may have been made anew, and have used the numbers again.
        matched = (found >= 0).nonzero()[0]
        pairs = zip(snapshot.keys(positions[matched]), other.keys(found[matched]), strict=True)
        found[matched[[ours != theirs for ours, theirs in pairs]]] = -1
    return found


def positions_from(snapshot: Snapshot, number: int) -> range:
    """The samples with this row number or a higher one. Compaction may have joined them to earlier ones."""
    if number < snapshot.manifest.next_row:
        for reader in snapshot.catalog:
            segment = reader.segment
            if number < segment.base + segment.span:
                own = reader.positions_between(max(number - segment.base, 0), segment.span)
                return range(own.start, len(snapshot))
    return range(0)


def _by_id(keys: list[str], snapshot: Snapshot) -> Ints:
    """The position of the one sample that has each id, or -1."""
    found = np.full(len(keys), -1, np.int64)
    if keys:
        places, positions = snapshot.candidates(list(map(encode_text, keys)))
        stored = zip(places.tolist(), snapshot.keys(positions), strict=True)
        has_id = np.array([keys[place] == key for place, key in stored], bool)
        found[places[has_id]] = positions[has_id]
        found[np.bincount(places[has_id], minlength=len(keys)) > 1] = -1
    return found


def _as_range_if_possible(positions: Ints) -> Positions:
    if len(positions) and (np.diff(positions) == 1).all():
        return range(int(positions[0]), int(positions[-1]) + 1)
    return positions


def _joined(parts: Sequence[Positions]) -> Positions:
    parts = [part for part in parts if len(part)]
    if not parts:
        return range(0)
    first = int(parts[0][0])
    count = sum(map(len, parts))
    if all(isinstance(part, range) for part in parts):
        starts = first + np.cumsum([0, *map(len, parts[:-1])])
        if starts.tolist() == [part[0] for part in parts]:
            return range(first, first + count)
    return np.concatenate(list(map(as_array, parts)))


def _same_field(selection: Selection, name: str, other: Snapshot) -> Field:
    """A field keeps its name or, if the other version has no such name, follows its renaming."""
    manifest = other.manifest
    if name in manifest.fields:
        return manifest.fields[name]
    if manifest.lineage == selection.snapshot.manifest.lineage:
        for field in manifest.schema:
            if field.id == selection.stored_field(name).id:
                return field
    raise unknown_field(name, list(manifest.fields))
