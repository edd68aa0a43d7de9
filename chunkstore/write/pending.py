"""What a writer has written since its last commit: new segments, overlays and deletes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from chunkstore.commit.changes import Edit
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.records import checksum
from chunkstore.format.rows import Ints
from chunkstore.format.segment import Segment
from chunkstore.read.key_index import read_between
from chunkstore.read.plans import Where, groups
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.mapping import zeros
from chunkstore.storage.uploads import Uploader
from chunkstore.write.folder_writer import ColumnWriter, FolderWriter
from chunkstore.write.layout import Layout
from chunkstore.write.segment_writer import Draft, SegmentWriter

_RECENT_KEYS = 1 << 17
_REMEMBERED_BATCH = 4096
_MAX_OVERLAYS = 4096


class Target(NamedTuple):
    """Some rows of one segment, and their places among the samples that a call named."""

    segment: bytes
    where: Where
    rows: Ints


class Pending:
    """A sample's *place* is its position in the base, or the base's length plus its number among the
    appended.
    """

    def __init__(self, base: Snapshot, layout: Layout) -> None:
        self._base, self._layout = base, layout
        self.uploader = Uploader(base.storage)
        self.appended = 0
        self.has_deletes = False
        self._segment: SegmentWriter | None = None
        self._drafts: list[Draft] = []
        self._starts: list[int] = []
        self._ids: list[bytes] = []
        """With `_starts`, each new segment's id and the place of its first sample."""
        self._recent: dict[bytes, list[int]] = {}
        self._recent_from = len(base)
        """The places of the ids that were appended from this place on."""
        self._seen: dict[bytes, Segment] = {}
        self._edits: dict[bytes, Edit] = {}
        self._deleted: dict[bytes, np.ndarray] = {}
        self._folder: FolderWriter | None = None
        self._overlays: dict[tuple[bytes, int], ColumnWriter] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.appended or self._seen)

    def segment(self) -> SegmentWriter:
        """The segment that takes the next samples."""
        if self._segment and self._segment.is_full:
            self._end_segment()
        if self._segment is None:
            self._segment = SegmentWriter(self.uploader, self._layout)
            self._starts.append(len(self._base) + self.appended)
            self._ids.append(self._segment.folder.id)
        return self._segment

    def _end_segment(self) -> None:
        if self._segment:
            self._drafts.append(self._segment.finish())
            self._segment = None

    def note_appended(self, keys: Sequence[bytes]) -> None:
        place = len(self._base) + self.appended
        self.appended += len(keys)
        if len(keys) > _REMEMBERED_BATCH:
            self._recent, self._recent_from = {}, place + len(keys)
            return
        if len(self._recent) >= _RECENT_KEYS:
            self._recent, self._recent_from = {}, place
        for key in keys:
            self._recent.setdefault(key, []).append(place)
            place += 1

    def recent_places(self, key: bytes) -> list[int]:
        return self._recent.get(key, [])

    def older_places(self, key: bytes) -> list[int]:
        """The places of this id among the appended samples that are no longer remembered."""
        if self._recent_from == len(self._base):
            return []
        if self._segment and self._starts[-1] < self._recent_from:
            self._end_segment()
        self.uploader.wait()
        run, digest, places = self._base.run, checksum(key), []
        for start, draft in zip(self._starts, self._drafts, strict=False):
            _, rows = run(read_between, [draft.entries], digest, digest + 1)
            reader = SegmentReader(draft.segment, 0, "", self._base.fetcher)
            for column, _, entries in run(reader.stack, KEY_FIELD.id).split(rows) if len(rows) else ():
                found = zip(rows.tolist(), run(column.read, entries), strict=True)
                places += [start + row for row, stored in found if stored == key]
        return [place for place in places if place < self._recent_from]

    def targets(self, places: Ints) -> list[Target]:
        base, targets = self._base, []
        own = places >= len(base)
        everywhere = np.arange(len(places))
        for reader, where in base.run(base.catalog.split, places[~own]):
            where = everywhere[~own][where] if own.any() else where
            targets.append(Target(reader.segment.id, where, reader.rows_at(places[where])))
            self._seen.setdefault(reader.segment.id, reader.segment)
        for index, where in groups(np.searchsorted(self._starts, places[own], "right") - 1):
            where = everywhere[own][where]
            targets.append(Target(self._ids[index], where, places[where] - self._starts[index]))
        return targets

    def are_deleted(self, places: Ints) -> np.ndarray:
        mask = np.zeros(len(places), bool)
        if self.has_deletes:
            for segment, where, rows in self.targets(places):
                if segment in self._deleted:
                    mask[where] = self._deleted[segment][rows]
        return mask

    def delete(self, target: Target, most_rows: int) -> None:
        if target.segment not in self._deleted:
            seen = self._seen.get(target.segment)
            self._deleted[target.segment] = zeros(seen.rows if seen else most_rows, np.bool_)
        self._deleted[target.segment][target.rows] = True
        self.has_deletes = True

    def overlay(self, segment: bytes, field: Field) -> ColumnWriter:
        if (column := self._overlays.get((segment, field.id))) is None:
            if len(self._overlays) >= _MAX_OVERLAYS:
                self._end_overlays()
            self._folder = self._folder or FolderWriter(self.uploader)
            column = self._overlays[segment, field.id] = self._folder.column(field)
        return column

    def _edit(self, segment: bytes) -> Edit:
        return self._edits.setdefault(segment, Edit(segment, self._seen.get(segment)))

    def _end_overlays(self) -> None:
        for (segment, _), column in self._overlays.items():
            self._edit(segment).overlays.append(column.finish())
        if self._folder:
            self._folder.finish()
        self._folder, self._overlays = None, {}

    def finish(self, fields: Collection[int]) -> tuple[list[Draft], list[Edit]]:
        """Make everything durable. The values of other fields than these are left out."""
        self._end_segment()
        self._end_overlays()
        self.uploader.wait()
        for segment, mask in self._deleted.items():
            self._edit(segment).deleted = mask.nonzero()[0]
        for edit in self._edits.values():
            edit.overlays = [
                overlay for overlay in edit.overlays if overlay.field.id in fields and overlay.layers
            ]
        drafts = [replace(d, fields=tuple(f for f in d.fields if f.id in fields)) for d in self._drafts]
        return drafts, [edit for edit in self._edits.values() if edit.overlays or len(edit.deleted)]

    def close(self, discard: bool) -> None:
        for folder in (self._folder, self._segment and self._segment.folder):
            if folder:
                folder.close()
        if discard:
            self.uploader.discard()
        self.uploader.stop()
