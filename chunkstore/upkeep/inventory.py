"""The objects that versions name."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from chunkstore.errors import CorruptionError
from chunkstore.format import names
from chunkstore.format.index_map import PAGE_ENTRIES
from chunkstore.format.manifest import Manifest
from chunkstore.format.records import Blob
from chunkstore.format.segment import Segment
from chunkstore.format.tables import Table
from chunkstore.read import versions
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot, uncached
from chunkstore.storage.base import Storage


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
    """The objects of the versions that have been added.

    What cannot be read raises `CorruptionError` if it is `strict`, and otherwise clears `is_complete`.
    """

    def __init__(self, *, strict: bool = True) -> None:
        self.objects: set[str] = set()
        """All but chunks."""
        self.is_complete = True
        self._strict = strict
        self._columns: set[str] = set()
        """A column is kept or freed whole, so its first chunk stands for all."""
        self._visits = Visits()

    def __contains__(self, name: str) -> bool:
        return name in self.objects or f"{name.rpartition('/')[0]}/0" in self._columns

    def add_kept(self, storage: Storage, last: Manifest) -> None:
        """Add `last`, and the versions that it keeps."""
        older = versions.kept_versions(last)[:-1]
        for header in (last, *versions.read_headers(storage, older)):
            with self._reading():
                if isinstance(header, CorruptionError):
                    raise header
                if isinstance(header, Manifest):
                    self.add(uncached(storage, header))

    def add(self, snapshot: Snapshot) -> None:
        manifest = snapshot.manifest
        for run in manifest.runs:
            for name, part in zip(run.objects, run.parts, strict=True):
                self._add_table(name, part.table, run.part_buckets)
        for packed in (manifest.attrs, *(record.packed for record in manifest.progress)):
            if isinstance(packed, Blob):
                self._add_blob(packed)
        for index, group in enumerate(manifest.groups):
            if group.page:
                self._add_blob(group.page)
            if group.page is None or self._visits.is_first(group.page):
                with self._reading():
                    self._add_group(snapshot, index)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except CorruptionError:
            self.is_complete = False
            if self._strict:
                raise

    def _add_blob(self, blob: Blob) -> None:
        self.objects.add(blob.name)

    def _add_table(self, name: str, table: Table, pages: int) -> None:
        self.objects.add(name)

    def _add_group(self, snapshot: Snapshot, group: int) -> None:
        for index, listed in enumerate(snapshot.run(snapshot.catalog.listing, group)):
            if self._visits.is_first(listed.segment):
                with self._reading():
                    reader = snapshot.catalog.segment_of(group, index)
                    self._add_segment(reader.segment)
                    self._add_residues(snapshot, reader)

    def _add_segment(self, segment: Segment) -> None:
        all_rows = (segment.deleted, segment.numbers, *(layer.rows for layer in segment.layers))
        for blob in filter(None, (segment.sources, *(rows.blob for rows in all_rows if rows))):
            self._add_blob(blob)
        for column in filter(None, (layer.column for layer in segment.layers)):
            self._add_table(names.index_name(column.folder), column.index, -(-column.count // PAGE_ENTRIES))
            self._columns.add(column.chunk_name(0))

    def _add_residues(self, snapshot: Snapshot, reader: SegmentReader) -> None:
        if self._visits.is_first(reader.segment.sources):
            for source in snapshot.run(reader.sources):
                for blob in source.residue or ():
                    self._add_blob(blob)
