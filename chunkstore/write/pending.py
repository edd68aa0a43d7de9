"""What a writer has written since its last commit: new segments, overlays and deletes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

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
from chunkstore.write import thresholds
from chunkstore.write.folder_writer import ColumnWriter, FinishedColumn, FolderWriter
from chunkstore.write.layout import Layout
from chunkstore.write.segment_writer import Draft, SegmentWriter
from chunkstore.write.stored_values import values_in_rows


@dataclass(eq=False)
class SegmentEdit:
    """Changes to one segment."""

    segment: Segment | int
    """A stored segment as the writer saw it, or the index of one of the writer's own drafts."""
    overlays: list[FinishedColumn] = field(default_factory=list)
    """Later ones win. A field may have several."""
    deleted: Ints = field(default_factory=lambda: np.zeros(0, np.int64))


class EditedRows(NamedTuple):
    """Some rows of one segment, and where they are among the samples that a call named."""

    edit: SegmentEdit
    where: Where
    rows: Ints


class Pending:
    """A sample's *place* is its position in the base or, past the base's end, its turn among the appended.

    Its objects go through the uploader, whose owner decides what becomes of them.
    """

    def __init__(self, base: Snapshot, layout: Layout, uploader: Uploader) -> None:
        self.appended = 0
        self._base = base
        self._layout = layout
        self._uploader = uploader
        self._open_segment: SegmentWriter | None = None
        self._drafts: list[Draft] = []
        self._draft_starts: list[int] = []
        """The first place of each new segment, the open one too."""
        self._recent: dict[bytes, list[int]] = {}
        self._recent_from = len(base)
        """`_recent` has the places of the ids that were appended from this place on."""
        self._stored_edits: dict[int, SegmentEdit] = {}
        """By the base of the segment."""
        self._draft_edits: list[SegmentEdit] = []
        self._deleted: dict[SegmentEdit, np.ndarray] = {}
        self._overlay_folder: FolderWriter | None = None
        self._overlays: dict[tuple[SegmentEdit, int], ColumnWriter] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.appended or self._stored_edits)

    @property
    def has_deletes(self) -> bool:
        return bool(self._deleted)

    def segment(self) -> SegmentWriter:
        """The segment that takes the next samples."""
        if self._open_segment and self._open_segment.is_full:
            self._end_segment()
        if self._open_segment is None:
            self._open_segment = SegmentWriter(self._uploader, self._layout)
            self._draft_starts.append(len(self._base) + self.appended)
            self._draft_edits.append(SegmentEdit(len(self._drafts)))
        return self._open_segment

    def _end_segment(self) -> None:
        if self._open_segment:
            self._drafts.append(self._open_segment.finish())
            self._open_segment = None

    def note_appended(self, keys: Sequence[bytes]) -> None:
        first_place = len(self._base) + self.appended
        self.appended += len(keys)
        if len(keys) > thresholds.KEYS_CHECKED_EARLY:
            self._forget_before(first_place + len(keys))
            return
        if len(self._recent) >= thresholds.RECENT_KEYS:
            self._forget_before(first_place)
        for place, key in enumerate(keys, first_place):
            self._recent.setdefault(key, []).append(place)

    def _forget_before(self, place: int) -> None:
        self._recent = {}
        self._recent_from = place

    def recent_places(self, key: bytes) -> list[int]:
        return self._recent.get(key, [])

    @property
    def has_forgotten(self) -> bool:
        """Whether some appended ids are no longer remembered."""
        return self._recent_from > len(self._base)

    def store_forgotten(self) -> None:
        """Make the ids that are no longer remembered readable, for `older_places`."""
        if self._open_segment and self._draft_starts[-1] < self._recent_from:
            self._end_segment()
        self._uploader.wait()

    def older_places(self, key: bytes) -> list[int]:
        """The places of this id among the appended samples that are no longer remembered."""
        digest = checksum(key)
        places = []
        for start, draft in zip(self._draft_starts, self._drafts, strict=False):
            _, rows = self._base.run(read_between, [draft.entries], digest, digest + 1)
            reader = SegmentReader(draft.segment, 0, "", self._base.fetcher)
            found = zip(rows.tolist(), values_in_rows(self._base, reader, KEY_FIELD.id, rows), strict=True)
            places += [start + row for row, stored in found if stored == key]
        return [place for place in places if place < self._recent_from]

    def rows_at(self, places: Ints) -> list[EditedRows]:
        """The segments and rows of the samples at these places."""
        stored = (places < len(self._base)).nonzero()[0]
        appended = (places >= len(self._base)).nonzero()[0]
        found = []
        for reader, where in self._base.run(self._base.catalog.split, places[stored]):
            if len(appended):
                where = stored[where]
            edit = self._stored_edits.setdefault(reader.segment.base, SegmentEdit(reader.segment))
            found.append(EditedRows(edit, where, reader.rows_at(places[where])))
        drafts = np.searchsorted(self._draft_starts, places[appended], "right") - 1
        for draft, inner in groups(drafts):
            where = appended[inner]
            rows = places[where] - self._draft_starts[draft]
            found.append(EditedRows(self._draft_edits[draft], where, rows))
        return found

    def are_deleted(self, places: Ints) -> np.ndarray:
        mask = np.zeros(len(places), bool)
        if self.has_deletes:
            for edit, where, rows in self.rows_at(places):
                if edit in self._deleted:
                    mask[where] = self._deleted[edit][rows]
        return mask

    def delete(self, edit: SegmentEdit, rows: Ints) -> None:
        if edit not in self._deleted:
            most_rows = thresholds.SEGMENT_ROWS + thresholds.STEP_ROWS
            if isinstance(edit.segment, Segment):
                most_rows = edit.segment.rows
            self._deleted[edit] = zeros(most_rows, np.bool_)
        self._deleted[edit][rows] = True

    def overlay(self, edit: SegmentEdit, field: Field) -> ColumnWriter:
        if (edit, field.id) not in self._overlays:
            if len(self._overlays) >= thresholds.OPEN_OVERLAYS:
                self._end_overlays()
            if self._overlay_folder is None:
                self._overlay_folder = FolderWriter(self._uploader)
            self._overlays[edit, field.id] = self._overlay_folder.column(field)
        return self._overlays[edit, field.id]

    def _end_overlays(self) -> None:
        for (edit, _), column in self._overlays.items():
            edit.overlays.append(column.finish())
        if self._overlay_folder:
            self._overlay_folder.finish()
        self._overlay_folder = None
        self._overlays = {}

    def finish(self, fields: Sequence[Field]) -> tuple[list[Draft], list[SegmentEdit]]:
        """Only the values of these fields are kept, under the names that the fields have now."""
        self._end_segment()
        self._end_overlays()
        names = {field.id: field.stored_name for field in fields}
        drafts = []
        for draft in self._drafts:
            kept = tuple(_as_named(field, names) for field in draft.fields if field.id in names)
            drafts.append(replace(draft, fields=kept))
        for edit, mask in self._deleted.items():
            edit.deleted = mask.nonzero()[0]
        edits = [*self._stored_edits.values(), *self._draft_edits]
        for edit in edits:
            edit.overlays = [
                FinishedColumn(_as_named(field, names), layers)
                for field, layers in edit.overlays
                if field.id in names and layers
            ]
        return drafts, [edit for edit in edits if edit.overlays or len(edit.deleted)]

    def close(self) -> None:
        """Free the memory and the temporary files of what is unfinished."""
        if self._overlay_folder:
            self._overlay_folder.close()
        if self._open_segment:
            self._open_segment.folder.close()


def _as_named(field: Field, names: Mapping[int, bytes]) -> Field:
    return replace(field, stored_name=names[field.id])
