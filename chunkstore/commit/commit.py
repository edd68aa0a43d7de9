"""Applies a change to the newest version, whichever that is by then, and commits the result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from chunkstore.codecs.values import pack_plain
from chunkstore.commit import conflicts
from chunkstore.commit.changes import Change, Edit
from chunkstore.commit.duplicates import Repeats, find_late_repeats, find_repeats, total
from chunkstore.commit.inventory import layer_objects, segment_objects
from chunkstore.commit.paging import regroup, store_page
from chunkstore.commit.transaction import check_fence, check_lineage, check_unchanged, transact
from chunkstore.errors import CorruptionError, DatasetExistsError
from chunkstore.format import names
from chunkstore.format.manifest import KEY_FIELD, Field, Manifest
from chunkstore.format.rows import Ints, RowMap
from chunkstore.format.segment import Segment
from chunkstore.format.sources import Source
from chunkstore.read.fetching import ONE_PASS_MEMORY, Fetcher
from chunkstore.read.key_index import Entries, MemoryRun, read_between
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import Storage
from chunkstore.storage.uploads import Uploader, delete_quietly
from chunkstore.write import key_building
from chunkstore.write.folder_writer import FolderWriter
from chunkstore.write.key_building import MapTasks
from chunkstore.write.schema import add_totals, blank, check_field_count, taken, widen

_INLINE_ATTRS = 4096
_LOOSE_ENTRIES = 1 << 20


class Committed(NamedTuple):
    manifest: Manifest
    repeats: Repeats


def exists(storage: Storage) -> DatasetExistsError:
    return DatasetExistsError(
        f"There is a dataset at {storage} already. Use edit() to change it, or pass overwrite=True to start "
        "an empty new version."
    )


def commit(
    storage: Storage,
    change: Change,
    map_tasks: MapTasks = map,
    guard: Callable[[Snapshot], None] | None = None,
) -> Committed:
    """`guard` may refuse a version that another writer has committed since the base."""
    job = _Commit(storage, change, map_tasks, guard)
    manifest = transact(storage, change.operation, change.message, job.build)
    assert manifest
    named = {name for run in manifest.runs for name in run.objects}
    delete_quietly(storage, [name for name in job.key_objects if name not in named])
    return Committed(manifest, job.repeats)


def register_split(root: Storage, split: str) -> None:
    """List a split in the manifest at the root, which holds no samples of its own."""

    def build(parent: Manifest | None, stub: Manifest, _: Uploader) -> Manifest | None:
        check_divisible(root, parent)
        return (
            None
            if split in stub.splits
            else replace(stub, split_names=(*stub.split_names, names.encode_text(split)))
        )

    transact(root, "create", b"", build)


def check_divisible(root: Storage, manifest: Manifest | None) -> None:
    if manifest and not manifest.splits:
        raise DatasetExistsError(
            f"The dataset at {root} is not divided into splits. Put the splits somewhere else."
        )


class _Commit:
    def __init__(
        self, storage: Storage, change: Change, map_tasks: MapTasks, guard: Callable[[Snapshot], None] | None
    ) -> None:
        self._storage, self._change, self._map_tasks, self._guard = storage, change, map_tasks, guard
        self.repeats = Repeats()
        self._checked_up_to: int | None = None
        self._entries: Entries | None = None
        self.key_objects = key_building.objects_of(draft.entries for draft in change.drafts)

    def _own_objects(self) -> Iterator[str]:
        yield from self.key_objects
        for draft in self._change.drafts:
            yield from segment_objects(draft.segment)
            for source in self._sources(draft.segment):
                yield from (blob.name for blob in source.residue or ())
        for edit in self._change.edits:
            yield from (name for o in edit.overlays for layer in o.layers for name in layer_objects(layer))

    def _sources(self, segment: Segment) -> list[Source]:
        fetcher = Fetcher(self._storage)
        try:
            return fetcher.run(SegmentReader(segment, 0, "", fetcher).sources)
        except CorruptionError:
            return []  # Its list of sources is gone, which the caller is about to find.

    def _new_entries(self) -> Entries:
        """The drafts' entries of the key index, with rows that count from 0."""
        if self._entries is None:
            inputs, rows = [], 0
            for draft in self._change.drafts:
                inputs.append(key_building.shifted(draft.entries, rows))
                rows += draft.segment.span
            if rows <= _LOOSE_ENTRIES and all(isinstance(entries, MemoryRun) for entries in inputs):
                self._entries = MemoryRun(
                    0, rows, *Fetcher(self._storage).run(read_between, inputs, 0, 1 << 64)
                )
            else:
                self._entries = key_building.merge_runs(self._storage, inputs, self._map_tasks)
                self.key_objects += self._entries.objects
        return self._entries

    def _start(self, parent: Manifest | None, stub: Manifest) -> Manifest:
        """The version to apply the change to, under the new number."""
        change, storage, base = self._change, self._storage, self._change.base
        if parent and (parent.splits or (base is None and change.mode != "edit")):
            raise exists(storage)
        if base and change.mode == "overwrite":
            check_unchanged(storage, base, parent, "overwriting it")
            stub = replace(
                stub, lineage=stub.commit, schema=(), groups=(), runs=(), attrs=pack_plain({}), filled=0
            )
        elif base:
            check_lineage(storage, base, parent)
        if parent is None or change.mode == "overwrite":
            layout = change.layout
            return replace(stub, chunk_size=layout.default_chunk_size, compression=layout.default_compression)
        return stub

    def build(self, parent: Manifest | None, stub: Manifest, uploader: Uploader) -> Manifest:
        change, storage = self._change, self._storage
        since = change.base.version if change.base else 0
        start = self._start(parent, stub)
        check_fence(storage, parent, since, self._own_objects())
        current = Snapshot(storage, start, memory=ONE_PASS_MEMORY)
        if parent and parent.version > since and change.mode == "edit":
            conflicts.check_dataset(change, current)
            if self._guard:
                self._guard(current)
        manifest = _Application(change, current, uploader).result()
        if (attrs := conflicts.merge_attrs(change, current)) is not None:
            packed = pack_plain(attrs)
            manifest = replace(
                manifest, attrs=packed if len(packed) <= _INLINE_ATTRS else store_page(uploader, packed)
            )
        if not any(draft.segment.rows for draft in change.drafts):
            return manifest
        new = key_building.shifted(self._new_entries(), start.next_row)
        manifest = replace(manifest, runs=key_building.with_entries(storage, start.runs, new))
        uploader.names += [name for name in manifest.runs[-1].objects if name not in self.key_objects]
        uploader.wait()
        self._check_ids(manifest, new)
        return manifest

    def _check_ids(self, manifest: Manifest, new: Entries) -> None:
        change = self._change
        if change.duplicates == "ignore":
            return
        snapshot = Snapshot(self._storage, manifest, memory=ONE_PASS_MEMORY)
        if self._checked_up_to is None:
            seen = change.base.next_row if change.base else 0
            self.repeats = find_repeats(self._storage, manifest, new, seen, self._map_tasks)
        else:
            self.repeats = total(
                [self.repeats, find_late_repeats(snapshot, range(self._checked_up_to, new.base))]
            )
        self._checked_up_to = new.base
        count, example, raced = self.repeats
        if count and change.duplicates == "refuse":
            if raced:
                raise conflicts.conflict(snapshot, f"also added the id {example!r}")
            raise taken(example or "", count)


class _Application:
    """The schema and the segments that a change makes of one version."""

    def __init__(self, change: Change, current: Snapshot, uploader: Uploader) -> None:
        self._change, self._current, self._uploader = change, current, uploader
        self._manifest = current.manifest
        self._fields = {
            name: field for name, field in self._manifest.fields.items() if name not in change.dropped
        }
        self._next_field = self._manifest.next_field
        self._folder = FolderWriter(uploader)

    def result(self) -> Manifest:
        change, manifest, current = self._change, self._manifest, self._current
        for field in change.fields:
            self._adopt(field)
        edits = {edit.id: edit for edit in change.edits}
        added, next_row = [], manifest.next_row
        for draft in change.drafts:
            ids = {KEY_FIELD.id: KEY_FIELD.id}
            for field in draft.fields:
                ids[field.id] = self._adopt(field)
                self._add(field.name, field.length, field.nbytes, field.stored_nbytes)
            layers = tuple(
                replace(layer, field=ids[layer.field]) for layer in draft.segment.layers if layer.field in ids
            )
            segment = replace(draft.segment, base=next_row, version=manifest.version, layers=layers)
            if edit := edits.pop(segment.id, None):
                segment = self._edited(SegmentReader(segment, 0, manifest.name, current.fetcher), edit)
            added.append(segment)
            next_row += segment.span
        changed = {}
        for edit in edits.values():
            reader = conflicts.current_segment(edit, current)
            changed[reader.segment.base] = self._edited(reader, edit)
            for overlay in edit.overlays:
                self._fields[overlay.field.name] = replace(
                    self._fields[overlay.field.name], updated=manifest.version
                )
        self._folder.finish()
        return replace(
            manifest,
            schema=tuple(self._fields.values()),
            next_field=self._next_field,
            next_row=next_row,
            groups=regroup(current, self._uploader, changed, added),
            filled=manifest.version if change.fills else manifest.filled,
        )

    def _adopt(self, ours: Field) -> int:
        """The dataset's id for one of the change's fields."""
        name = ours.name
        if (field := self._fields.get(name)) is None:
            check_field_count(len(self._fields) + 1, name)
            field, self._next_field = blank(ours, self._next_field), self._next_field + 1
        conflicts.check_type(self._change, self._current, ours, field)
        field = replace(field, chunk_size=ours.chunk_size, compression=ours.compression)
        self._fields[name] = widen(field, ours.min_shape, ours.max_shape)
        return field.id

    def _add(self, name: str, length: int, nbytes: int, stored: int) -> None:
        self._fields[name] = add_totals(self._fields[name], length, nbytes, stored)

    def _edited(self, old: SegmentReader, edit: Edit) -> Segment:
        run, segment = self._current.run, old.segment
        layers, touched = list(segment.layers), {}
        for overlay in edit.overlays:
            number = self._adopt(overlay.field)
            layers += [replace(layer, field=number) for layer in overlay.layers]
            self._add(overlay.field.name, 0, 0, overlay.field.stored_nbytes)
            touched[number] = [run(old.layer_rows, layer).rows() for layer in overlay.layers]
        new = SegmentReader(replace(segment, layers=tuple(layers)), 0, old.name, self._current.fetcher)
        deleted = edit.deleted[old.deleted.entries(edit.deleted) < 0]
        for name, field in self._fields.items():
            rows = np.concatenate([deleted[:0], *touched.get(field.id, ())])
            rows = np.setdiff1d(rows, deleted) if len(deleted) else rows
            before, after = (
                self._measure(old, field, np.concatenate([rows, deleted])),
                self._measure(new, field, rows),
            )
            self._add(name, after[0] - before[0], after[1] - before[1], 0)
        if not len(deleted):
            return new.segment
        return replace(
            new.segment, deleted=self._folder.store_rows(RowMap.of(np.union1d(old.deleted.rows(), deleted)))
        )

    def _measure(self, reader: SegmentReader, field: Field, rows: Ints) -> tuple[int, int]:
        """How many of these rows have a value, and the bytes of those."""
        if not len(rows):
            return 0, 0
        run = self._current.run
        sizes = [run(column.sizes, entries) for column, _, entries in run(reader.stack, field.id).split(rows)]
        return sum(map(len, sizes)), sum(int(part.sum()) for part in sizes)
