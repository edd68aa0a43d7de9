"""Finds the values that differ between two versions, and reads none that both share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from chunkstore.codecs.kinds import type_of_field
from chunkstore.format.manifest import KEY_FIELD, Field, Manifest
from chunkstore.format.rows import Ints
from chunkstore.format.segment import Column
from chunkstore.read.matching import WINDOW, same_samples
from chunkstore.read.passes import cut_by_size
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.write import thresholds


def changed_since(samples: Selection, now: Snapshot) -> Iterator[tuple[Field, Ints]]:
    """Each of the selection's fields that differs in `now`, with the positions of samples in which it does.

    The positions are of the selection's own version, and come a window at a time. A sample that is gone has
    not changed.
    """
    for field in samples.fields:
        successor = successor_of(field, now.manifest)
        if successor is None or (successor.id, successor.updated) == (field.id, field.updated):
            continue
        for start in range(0, len(samples), WINDOW):
            before = samples.positions(start, start + WINDOW)
            after = same_samples(samples.snapshot, before, now)
            before = before[after >= 0]
            old = ComparedValues(samples.snapshot, field, before)
            places = differing(old, ComparedValues(now, successor, after[after >= 0]))
            if len(places):
                yield field, before[places]


def successor_of(field: Field, manifest: Manifest) -> Field | None:
    """The field that has this one's name in another version, or else this one under its new name."""
    if field.id == KEY_FIELD.id:
        return field
    renamed = (other for other in manifest.schema if other.id == field.id)
    return manifest.fields.get(field.name) or next(renamed, None)


@dataclass(frozen=True)
class ComparedValues:
    """One field of some samples of one version."""

    snapshot: Snapshot
    field: Field
    positions: Ints

    def places(self, numbering: dict[Column, int]) -> Ints:
        """Two rows: the number of each value's column, and its entry; -1 where it is absent."""
        places = np.full((2, len(self.positions)), -1, np.int64)
        for reader, where, entries in self.snapshot.run(self.snapshot.parts, self.positions, self.field):
            places[0, where] = numbering.setdefault(reader.column, len(numbering))
            places[1, where] = entries
        return places

    def sizes(self, some: Ints) -> Ints:
        return self.snapshot.sizes(self.positions[some], [self.field])[0]

    def contents(self, some: Ints) -> list[object]:
        (values,) = self.snapshot.columns(self.positions[some], [self.field], raw=True)
        return list(zip(map(bytes, values), self.shapes(some), strict=True))

    def shapes(self, some: Ints) -> Sequence[object]:
        if not type_of_field(self.field).has_shapes:
            return [None] * len(some)
        return self.snapshot.shapes(self.positions[some], self.field)

    def pieces(self, place: int) -> Iterator[object]:
        """One large value."""
        yield from self.shapes(np.array([place]))
        yield from self.snapshot.stream(int(self.positions[place]), self.field)


def differing(old: ComparedValues, new: ComparedValues) -> Ints:
    """The places at which the values differ. Only those that have moved, and kept their size, are read."""
    numbering: dict[Column, int] = {}
    moved = (old.places(numbering) != new.places(numbering)).any(axis=0).nonzero()[0]
    if not len(moved) or type_of_field(old.field) != type_of_field(new.field):
        return moved
    sizes = new.sizes(moved)
    differs = sizes != old.sizes(moved)
    undecided = (~differs).nonzero()[0]
    for part in cut_by_size(sizes[undecided], thresholds.STEP_BYTES, thresholds.STEP_ROWS):
        turns = undecided[part]
        places = moved[turns]
        if sizes[turns].sum() > thresholds.STEP_BYTES:
            pieces = zip_longest(old.pieces(places[0]), new.pieces(places[0]))
            differs[turns] = any(before != after for before, after in pieces)
        else:
            pairs = zip(old.contents(places), new.contents(places), strict=True)
            differs[turns] = [before != after for before, after in pairs]
    return moved[differs]
