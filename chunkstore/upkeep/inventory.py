"""The objects that versions name."""

from __future__ import annotations

from collections.abc import Hashable

from chunkstore.format import names
from chunkstore.format.records import Blob
from chunkstore.format.segment import Segment
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot


class Visits:
    """Versions share most of what they name, and a job that goes through several looks at each thing once."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def is_first(self, thing: Hashable) -> bool:
        if thing in self._seen:
            return False
        self._seen.add(thing)
        return True


class Inventory:
    """The objects of the versions that have been added. One that cannot be read raises `CorruptionError`."""

    def __init__(self) -> None:
        self.objects: set[str] = set()
        """All but chunks."""
        self._columns: set[str] = set()
        """A column is kept or freed whole, so its first chunk stands for all."""
        self._visits = Visits()

    def __contains__(self, name: str) -> bool:
        return name in self.objects or f"{name.rpartition('/')[0]}/0" in self._columns

    def add(self, snapshot: Snapshot) -> None:
        manifest = snapshot.manifest
        self.objects.update(name for run in manifest.runs for name in run.objects)
        if isinstance(manifest.attrs, Blob):
            self.objects.add(manifest.attrs.name)
        for index, group in enumerate(manifest.groups):
            if group.page:
                self.objects.add(group.page.name)
            if group.page is None or self._visits.is_first(group.page):
                self._add_group(snapshot, index)

    def _add_group(self, snapshot: Snapshot, group: int) -> None:
        for index, listed in enumerate(snapshot.run(snapshot.catalog.listing, group)):
            if self._visits.is_first(listed.segment):
                reader = snapshot.catalog.segment_of(group, index)
                self._add_segment(reader.segment)
                self._add_residues(snapshot, reader)

    def _add_segment(self, segment: Segment) -> None:
        all_rows = (segment.deleted, segment.numbers, *(layer.rows for layer in segment.layers))
        blobs = (segment.sources, *(rows.blob for rows in all_rows if rows))
        self.objects.update(blob.name for blob in blobs if blob)
        for layer in segment.layers:
            if layer.column:
                self.objects.add(names.index_name(layer.column.folder))
                self._columns.add(layer.column.chunk_name(0))

    def _add_residues(self, snapshot: Snapshot, reader: SegmentReader) -> None:
        if self._visits.is_first(reader.segment.sources):
            for source in snapshot.run(reader.sources):
                self.objects.update(blob.name for blob in source.residue or ())
