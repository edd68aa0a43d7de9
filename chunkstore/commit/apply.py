"""`apply`: makes the next version from a change. Nothing else keeps the totals or the key index."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from chunkstore.codecs.kinds import type_of_field
from chunkstore.codecs.values import pack_plain
from chunkstore.commit import conflicts, fences
from chunkstore.commit.attrs import next_attrs
from chunkstore.commit.change import Change, Rewrite, Totals
from chunkstore.commit.folding import fold_overlays
from chunkstore.commit.new_keys import NewKeys
from chunkstore.commit.paging import regroup, store_page
from chunkstore.errors import CorruptionError
from chunkstore.format import names
from chunkstore.format.key_runs import Run
from chunkstore.format.manifest import (
    KEY_FIELD,
    MEDIA,
    TARS_IN_PLACE,
    DoneJob,
    Field,
    Manifest,
    decode_manifest,
    encode_manifest,
)
from chunkstore.format.progress import Progress
from chunkstore.format.records import Blob, Damage, damage
from chunkstore.format.rows import Ints, RowMap
from chunkstore.format.segment import Layer, Segment
from chunkstore.read.matching import positions_from
from chunkstore.read.options import ONE_PASS
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import Storage
from chunkstore.storage.uploads import Uploader
from chunkstore.write import key_merging, thresholds
from chunkstore.write.folder_writer import FolderWriter
from chunkstore.write.pending import SegmentEdit
from chunkstore.write.schema import add_totals, blank, check_field_count, widen
from chunkstore.write.segment_writer import Draft
from chunkstore.write.stored_values import sizes_in_rows

_JOBS_KEPT = 64
_INLINE_PROGRESS = 256


def apply(
    change: Change, parent: Manifest | None, commit: bytes, uploader: Uploader, new_keys: NewKeys
) -> Manifest:
    """The version after `parent`, checked, and with all that it names durable.

    It raises `ConflictError` if the change does not hold on top of `parent`. What it stores goes through
    `uploader`, and is of use only for this parent.
    """
    storage = uploader.storage
    start = _starting_point(change, parent, commit, storage)
    current = Snapshot(storage, start, ONE_PASS)
    if change.mode == "edit" and parent and parent.version > change.base_version and not parent.is_vacant:
        conflicts.check_dataset(change, current)
    manifest = _Application(change, current, uploader).result()
    runs = _key_index(change, current, uploader, new_keys)
    manifest = replace(manifest, runs=runs)
    uploader.wait()
    _check(manifest, storage, has_new_content=change.expiry is None)
    new_keys.check_ids(manifest, start.next_row)
    return manifest


def _starting_point(change: Change, parent: Manifest | None, commit: bytes, storage: Storage) -> Manifest:
    """What the change's samples and fields are added to, already under the new number."""
    if parent is None:
        start = Manifest(version=1, commit=commit, lineage=names.NO_ID)
    else:
        parent.check_writable()
        start = replace(parent, version=parent.version + 1, commit=commit)
    start = replace(start, time=time.time(), operation=change.operation, message=change.message)
    dataset = None if parent is None or parent.is_vacant else parent
    conflicts.check_parent(change, dataset, storage)
    if change.expiry:
        return replace(start, fence=fences.next_fence(storage, parent, change.expiry))
    if change.reverts_to:
        return _with_content_of(start, change.reverts_to)
    if dataset is None or change.mode == "overwrite":
        chunk_size, compression = change.layout.default
        empty = Manifest(
            version=1, commit=commit, lineage=commit, chunk_size=chunk_size, compression=compression
        )
        start = _with_content_of(start, empty)
    if change.new_split is not None and change.new_split not in start.splits:
        return replace(start, split_names=(*start.split_names, names.encode_text(change.new_split)))
    return start


def _with_content_of(start: Manifest, other: Manifest) -> Manifest:
    """It begins a new lineage. The counters go on, so that no row number or field id is used twice."""
    return replace(
        start,
        lineage=start.commit,
        reader_features=other.reader_features,
        schema=other.schema,
        groups=other.groups,
        runs=other.runs,
        attrs=other.attrs,
        chunk_size=other.chunk_size,
        compression=other.compression,
        filled=0,
        jobs=other.jobs,
        progress=other.progress,
    )


def _key_index(change: Change, current: Snapshot, uploader: Uploader, new_keys: NewKeys) -> tuple[Run, ...]:
    runs = current.manifest.runs
    if change.key_index is not None:
        assert change.base
        later = positions_from(current, change.base.next_row)
        runs = change.key_index + key_merging.index_anew(uploader, current, later)
    if new_keys.count:
        runs = key_merging.with_entries(uploader, runs, new_keys.entries(current.manifest.next_row))
    return runs


def _check(manifest: Manifest, storage: Storage, has_new_content: bool) -> None:
    """Refuse a manifest that a reader would refuse, or that contradicts itself."""
    try:
        decode_manifest(encode_manifest(manifest), manifest.name)
        if has_new_content and any(field.length > manifest.samples for field in manifest.schema):
            raise damage(manifest.name, "counts more values than samples")
        if has_new_content and sum(run.count for run in manifest.runs) < manifest.samples:
            raise damage(manifest.name, "indexes fewer ids than it has samples")
    except Damage as error:
        raise CorruptionError(
            f"Nothing was committed to {storage}, because the new version would be damaged: {error}. "
            "`repair` mends the totals and the key index of the version before it."
        ) from None
    Snapshot(storage, manifest)  # Checks the order of the groups.


class _Application:
    """The schema, the segments and the attrs that a change makes of one version."""

    def __init__(self, change: Change, current: Snapshot, uploader: Uploader) -> None:
        self._change = change
        self._current = current
        self._uploader = uploader
        self._manifest = current.manifest
        self._folder = FolderWriter(uploader)
        self._next_field = self._manifest.next_field
        self._next_row = self._manifest.next_row
        self._fields: dict[int, Field] = {}
        for field in self._manifest.schema:
            if field.name not in change.dropped:
                name = change.renamed.get(field.name, field.name)
                self._fields[field.id] = replace(field, stored_name=names.encode_text(name))
        self._ids = {field.name: field.id for field in self._fields.values()}
        self._replaced: dict[int, Segment | None] = {}
        """By the base of a segment, what takes its place."""

    def result(self) -> Manifest:
        change = self._change
        for field in change.fields:
            self._adopt(field)
        added = list(map(self._place, change.drafts))
        for edit in change.edits:
            if isinstance(edit.segment, int):
                draft = SegmentReader(added[edit.segment], 0, self._manifest.name, self._current.fetcher)
                added[edit.segment] = self._edited(draft, edit)
            else:
                self._edit_stored(edit.segment, edit)
        for rewrite in change.rewrites:
            self._rewrite(rewrite)
        for field_id, correction in change.corrections.items():
            self._count(field_id, correction)
        self._folder.finish()
        has_tars = TARS_IN_PLACE in self._manifest.reader_features or any(segment.tars for segment in added)
        types = set(map(type_of_field, self._fields.values()))
        reader_features = {own.reader_feature for own in types} | {TARS_IN_PLACE if has_tars else None}
        return replace(
            self._manifest,
            reader_features=tuple(sorted(filter(None, reader_features))),
            writer_features=(MEDIA,) if any(own.media for own in types) else (),
            schema=tuple(self._fields.values()),
            next_field=self._next_field,
            next_row=self._next_row,
            groups=regroup(self._current, self._uploader, self._replaced, added),
            attrs=self._attrs(),
            filled=self._manifest.version if change.fills else self._manifest.filled,
            jobs=self._jobs(),
            progress=self._progress(),
        )

    def _jobs(self) -> tuple[DoneJob, ...]:
        change = self._change
        jobs = self._manifest.jobs
        if change.edits or change.dropped or change.renamed:
            jobs = tuple(replace(job, is_intact=False) for job in jobs)
        if change.job is None:
            return jobs
        others = [job for job in jobs if job.fingerprint != change.job]
        return (*others, DoneJob(change.job, self._manifest.version))[-_JOBS_KEPT:]

    def _progress(self) -> tuple[Progress, ...]:
        if self._change.progress is None:
            return self._manifest.progress
        job, numbers = self._change.progress
        done = self._current.done_by(job).plus(numbers)
        packed = done.pack()
        stored = packed if len(packed) <= _INLINE_PROGRESS else store_page(self._uploader, packed)
        others = (other for other in self._manifest.progress if other.job != job)
        return (*others, Progress(job, len(done.bounds), stored))

    def _adopt(self, ours: Field) -> int:
        """The dataset's id for one of the change's fields, which it gains if need be."""
        if ours.name not in self._ids:
            check_field_count(len(self._fields) + 1, ours.name)
            self._ids[ours.name] = self._next_field
            self._fields[self._next_field] = blank(ours, self._next_field)
            self._next_field += 1
        field = self._fields[self._ids[ours.name]]
        conflicts.check_type(self._change, self._current.storage, ours, field)
        field = replace(field, chunk_size=ours.chunk_size, compression=ours.compression)
        self._fields[field.id] = widen(field, ours.min_shape, ours.max_shape)
        return field.id

    def _count(self, field_id: int, change: Totals) -> None:
        """The ids, and fields that were dropped, have no totals."""
        if field_id in self._fields:
            self._fields[field_id] = add_totals(self._fields[field_id], *change)

    def _count_layers(self, gained: Iterable[Layer], lost: Iterable[Layer] = ()) -> None:
        for sign, layers in ((1, gained), (-1, lost)):
            for layer in layers:
                if layer.column:
                    self._count(layer.field, Totals(stored_nbytes=sign * layer.column.own_bytes))

    def _place(self, draft: Draft) -> Segment:
        """Give a draft its row numbers, and the dataset's ids for its fields."""
        ids = {KEY_FIELD.id: KEY_FIELD.id}
        for field in draft.fields:
            ids[field.id] = self._adopt(field)
            self._count(ids[field.id], Totals(field.length, field.nbytes))
        kept = (layer for layer in draft.segment.layers if layer.field in ids)
        layers = tuple(replace(layer, field=ids[layer.field]) for layer in kept)
        self._count_layers(layers)
        segment = replace(draft.segment, base=self._next_row, version=self._manifest.version, layers=layers)
        self._next_row += segment.span
        return segment

    def _edit_stored(self, seen: Segment, edit: SegmentEdit) -> None:
        reader = conflicts.current_segment(seen, self._current)
        overlays = self._overlays(edit)
        if reader.segment != seen:
            updated = {field: self._rows_of(reader, layers) for field, layers in overlays.items()}
            conflicts.check_rows(self._current, seen, reader, self._fields, updated, edit.deleted)
        segment = self._edited(reader, edit)
        for field_id in overlays:
            self._fields[field_id] = replace(self._fields[field_id], updated=self._manifest.version)
            segment = self._folded(segment, reader, self._fields[field_id])
        self._replaced[segment.base] = segment

    def _overlays(self, edit: SegmentEdit) -> dict[int, list[Layer]]:
        """The edit's layers, by the dataset's ids of their fields."""
        overlays: dict[int, list[Layer]] = defaultdict(list)
        for overlay in edit.overlays:
            field_id = self._adopt(overlay.field)
            overlays[field_id] += [replace(layer, field=field_id) for layer in overlay.layers]
        return dict(overlays)

    def _rows_of(self, reader: SegmentReader, layers: list[Layer]) -> Ints:
        """Each row that any of the layers has, once, in order."""
        rows = [self._current.run(reader.layer_rows, layer).rows() for layer in layers]
        return rows[0] if len(rows) == 1 else np.unique(np.concatenate(rows))

    def _edited(self, before: SegmentReader, edit: SegmentEdit) -> Segment:
        """The segment with the edit on top. Totals change by what a reader finds before and after."""
        overlays = self._overlays(edit)
        new_layers = [layer for layers in overlays.values() for layer in layers]
        self._count_layers(new_layers)
        segment = replace(before.segment, layers=(*before.segment.layers, *new_layers))
        after = SegmentReader(segment, 0, before.name, self._current.fetcher)
        deleted = edit.deleted[before.deleted.entries(edit.deleted) < 0]
        for field_id, layers in overlays.items():
            rows = self._rows_of(before, layers)
            self._count_values(before, field_id, rows, -1)
            self._count_values(after, field_id, rows, 1)
        if not len(deleted):
            return segment
        for field_id in {layer.field for layer in segment.layers} & self._fields.keys():
            self._count_values(after, field_id, deleted, -1)
        all_deleted = RowMap.of(np.union1d(before.deleted.rows(), deleted))
        return replace(segment, deleted=self._folder.store_rows(all_deleted))

    def _count_values(self, reader: SegmentReader, field_id: int, rows: Ints, sign: int) -> None:
        sizes = sizes_in_rows(self._current, reader, field_id, rows)
        sizes = sizes[sizes >= 0]
        self._count(field_id, Totals(sign * len(sizes), sign * int(sizes.sum())))

    def _folded(self, segment: Segment, before: SegmentReader, field: Field) -> Segment:
        """The segment, with the small overlays that the field had before this commit as one."""
        old, new = fold_overlays(self._current, before, field, self._folder)
        if not old:
            return segment
        self._count_layers(new, old)
        others = [layer for layer in segment.layers if layer.field != field.id]
        own = [layer for layer in segment.layers if layer.field == field.id]
        end = sum(layer.field == field.id for layer in before.segment.layers)
        own[end - len(old) : end] = new
        # A writer of the first release takes a segment with an unchanged id to have only gained layers.
        return replace(segment, id=names.new_id(), layers=(*others, *own))

    def _rewrite(self, rewrite: Rewrite) -> None:
        for segment in rewrite.old:
            conflicts.check_untouched(segment, self._current)
            self._count_layers((), segment.layers)
            self._replaced[segment.base] = None
        if rewrite.new:
            self._count_layers(rewrite.new.layers)
            self._replaced[rewrite.new.base] = rewrite.new

    def _attrs(self) -> bytes | Blob:
        attrs = next_attrs(self._change, self._current, self._ids)
        if attrs is None:
            return self._manifest.attrs
        packed = pack_plain(attrs)
        return packed if len(packed) <= thresholds.INLINE_ATTRS else store_page(self._uploader, packed)
