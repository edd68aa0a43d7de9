"""Decides whether a change still holds on top of what other writers have committed since its base."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkstore.codecs.kinds import type_of_field
from chunkstore.codecs.values import pack_plain
from chunkstore.commit.change import Change, Read
from chunkstore.errors import ConflictError, DatasetExistsError, SchemaError
from chunkstore.format.manifest import KEY_FIELD, Field, Manifest
from chunkstore.format.names import decode_text
from chunkstore.format.rows import Ints
from chunkstore.format.segment import Segment
from chunkstore.read.matching import WINDOW, positions_from, same_samples
from chunkstore.read.passes import cut_by_size
from chunkstore.read.segments import SegmentReader
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import Storage
from chunkstore.write import thresholds
from chunkstore.write.differences import changed_since
from chunkstore.write.stored_values import shapes_in_rows, sizes_in_rows, values_in_rows

_START_AGAIN = "Start again from the newest version."


def conflict(storage: Storage, cause: str, advice: str = _START_AGAIN) -> ConflictError:
    return ConflictError(f"Another writer {cause} in {storage}, so nothing was committed. {advice}")


def exists(storage: Storage) -> DatasetExistsError:
    return DatasetExistsError(
        f"There is a dataset at {storage} already. Use edit() to change it, or pass overwrite=True to start "
        "an empty new version."
    )


def check_divisible(root: Storage, manifest: Manifest | None) -> None:
    if manifest and not manifest.splits:
        raise DatasetExistsError(
            f"The dataset at {root} is not divided into splits. Put the splits somewhere else."
        )


def check_parent(change: Change, parent: Manifest | None, storage: Storage) -> None:
    """Whether the change may follow this version at all, or may be the first."""
    base = change.base
    if change.new_split is not None:
        check_divisible(storage, parent)
    elif change.expiry:
        if base and (parent is None or parent.version < base.version):
            raise ConflictError(f"The dataset at {storage} was removed while gc was at work.")
    elif parent and (parent.splits or (base is None and change.mode != "edit")):
        raise exists(storage)
    elif base:
        if parent is None or parent.lineage != base.lineage:
            raise ConflictError(
                f"{storage} was overwritten, reverted or removed after version {base.version}, where this "
                "writer started. Start again from the newest version."
            )
        if change.reverts_to or change.mode == "overwrite":
            _check_replaceable(change, base, parent, storage)


def _check_replaceable(change: Change, base: Manifest, parent: Manifest, storage: Storage) -> None:
    if (parent.groups, parent.schema, parent.attrs) != (base.groups, base.schema, base.attrs):
        action = "a revert" if change.reverts_to else "overwriting it"
        raise ConflictError(
            f"Another writer changed {storage} after version {base.version}, and {action} would undo its "
            "work. Look at the newest version, then try again."
        )
    if change.reverts_to and not parent.fence.keeps(change.reverts_to.version):
        raise ConflictError(
            f"gc has expired version {change.reverts_to.version} of {storage}. `history` lists the others."
        )


def check_dataset(change: Change, current: Snapshot) -> None:
    """The conflicts that show in the manifest, where another writer has committed since the base."""
    now = current.manifest
    storage = current.storage
    if any(job.fingerprint == change.job and job.version > change.base_version for job in now.jobs):
        raise conflict(storage, "finished the same job")
    seen = (change.base.next_row, change.base.samples) if change.base else (0, 0)
    if change.fills and (now.next_row, now.samples) != seen:
        raise conflict(storage, "appended or deleted samples while this one gave every sample a field")
    moves_samples = change.drafts or any(len(edit.deleted) for edit in change.edits)
    if moves_samples and now.filled > change.base_version:
        raise conflict(storage, "gave every sample a new field while this one appended or deleted samples")
    if change.corrections and change.base and now.schema != change.base.schema:
        raise conflict(storage, "changed the totals that were being repaired")
    if change.base:
        _check_fields(change, change.base, now, storage)
    for read in change.reads:
        # The reader's own snapshot knows where the tars are.
        check_read(read, read.samples.snapshot.of_version(now))
    for key in change.read_attrs:
        if _state(current.attrs, key) != _state(change.old_attrs, key):
            raise conflict(storage, f"changed attrs[{key!r}], which this one has read,")
    if change.guard:
        change.guard(current)


def check_read(read: Read, now: Snapshot, advice: str = _START_AGAIN) -> None:
    """Refuse a change if what it was computed from is no longer so in this version."""
    samples = read.samples
    before = samples.snapshot

    def refuse(deed: str, positions: Ints) -> None:
        if len(positions):
            (key,) = before.keys(positions[:1])
            cause = f"{deed} sample {key!r}, which this one has read in version {before.manifest.version},"
            raise conflict(now.storage, cause, advice)

    for field, positions in changed_since(samples, now):
        refuse(f"changed field {field.name!r} of", positions)
    for start in range(0, len(samples) if read.needs_all else 0, WINDOW):
        positions = samples.positions(start, start + WINDOW)
        refuse("deleted", positions[same_samples(before, positions, now) < 0])
    if read.would_take:
        added = positions_from(now, before.manifest.next_row)
        if added and read.would_take(Selection.whole(now).but(rows=added)):
            raise conflict(now.storage, "appended samples that this one would have changed too", advice)


def _check_fields(change: Change, base: Manifest, now: Manifest, storage: Storage) -> None:
    names_now = {field.id: field.name for field in now.schema}

    def is_still_there(field: Field) -> bool:
        return names_now.get(field.id) == field.name

    for name in change.dropped:
        field = base.fields[name]
        is_gone = name not in now.fields and field.id not in names_now
        if not is_gone and (not is_still_there(field) or now.fields[name].updated > base.version):
            raise conflict(storage, f"changed field {name!r}, which this one drops,")
    for old, new in change.renamed.items():
        if not is_still_there(base.fields[old]):
            raise conflict(storage, f"dropped or renamed field {old!r}, which this one renames,")
        if new in now.fields and new not in change.dropped and new not in change.renamed:
            raise conflict(storage, f"also made a field {new!r}")
    written = [overlay.field for edit in change.edits for overlay in edit.overlays]
    written += [field for draft in change.drafts for field in draft.fields]
    for name in dict.fromkeys(field.name for field in (*written, *change.fields)):
        known = change.field_in_base(name)
        if known and not is_still_there(known):
            raise conflict(storage, f"dropped or renamed field {name!r}, which this one changes,")
        theirs = now.fields.get(name)
        if theirs and theirs.id < base.next_field and name not in base.fields and known is None:
            raise conflict(storage, f"also made a field {name!r}")


def check_type(change: Change, storage: Storage, ours: Field, theirs: Field) -> None:
    our_type = type_of_field(ours)
    their_type = type_of_field(theirs)
    if our_type == their_type:
        return
    known = change.field_in_base(ours.name)
    if known and known.id == theirs.id:
        raise SchemaError(
            f"Field {ours.name!r} of {storage} holds {their_type}, and cannot take {our_type}. "
            "Use another dataset, or another name for the field."
        )
    raise conflict(storage, f"made field {ours.name!r} {their_type}, and this one {our_type},")


def check_untouched(segment: Segment, current: Snapshot) -> None:
    reader = current.run(current.catalog.covering, segment.base)
    if reader is None or reader.segment != segment:
        raise conflict(current.storage, "changed samples that were being compacted")


def current_segment(seen: Segment, current: Snapshot) -> SegmentReader:
    """A segment as it is now, which must still have each sample in the same row."""
    reader = current.run(current.catalog.covering, seen.base)
    if reader is None or _numbering(reader.segment) != _numbering(seen):
        raise conflict(current.storage, "compacted samples that this one changes")
    return reader


def _numbering(segment: Segment) -> tuple[object, ...]:
    return segment.base, segment.span, segment.rows, segment.numbers


def check_rows(
    current: Snapshot,
    seen: Segment,
    now: SegmentReader,
    fields: Mapping[int, Field],
    updated: Mapping[int, Ints],
    deleted: Ints,
) -> None:
    """Refuse to update these rows of these fields, or to delete those, if another writer has changed them."""
    before = SegmentReader(seen, 0, now.name, current.fetcher)

    def refuse(rows: Ints, verb: str, rest: str) -> None:
        if len(rows):
            (key,) = values_in_rows(current, now, KEY_FIELD.id, rows[:1])
            more = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            raise conflict(current.storage, f"{verb} sample {decode_text(key)!r}{more}, {rest},")

    for field_id, rows in updated.items():
        field = fields[field_id]
        refuse(rows[now.deleted.entries(rows) >= 0], "deleted", "which this one updates")
        refuse(_changed_rows(current, before, now, field, rows), "also changed", f"field {field.name!r}")
    deleted = deleted[now.deleted.entries(deleted) < 0]
    if not len(deleted):
        return
    for field in fields.values():
        refuse(_changed_rows(current, before, now, field, deleted), "updated", "which this one deletes")


def _changed_rows(
    current: Snapshot, before: SegmentReader, now: SegmentReader, field: Field, rows: Ints
) -> Ints:
    """Those of these rows that have been given another value of the field."""
    old_layers = before.segment.layers_of(field.id)
    new_layers = now.segment.layers_of(field.id)
    shared = 0
    while shared < min(len(old_layers), len(new_layers)) and old_layers[shared] == new_layers[shared]:
        shared += 1
    touched = np.zeros(len(rows), bool)
    for layer in (*old_layers[shared:], *new_layers[shared:]):
        touched |= current.run(now.layer_rows, layer).entries(rows) >= 0
    if shared == len(old_layers):
        return rows[touched]
    if any(layer.column and layer.column.tar for layer in old_layers[shared:]) and touched.any():
        raise conflict(current.storage, "compacted samples that this one changes")
    # Layers were folded or compacted, which moves values that nobody has changed.
    return _differing_rows(current, before, now, field, rows[touched])


def _differing_rows(
    current: Snapshot, old: SegmentReader, new: SegmentReader, field: Field, rows: Ints
) -> Ints:
    sizes = sizes_in_rows(current, new, field.id, rows)
    differs = sizes != sizes_in_rows(current, old, field.id, rows)
    if differs.any():
        return rows[differs]

    def contents(reader: SegmentReader, some: Ints) -> list[tuple[Any, Any]]:
        shapes = shapes_in_rows(current, reader, field, some) or [None] * len(some)
        return list(zip(values_in_rows(current, reader, field.id, some), shapes, strict=True))

    for part in cut_by_size(np.maximum(sizes, 0), thresholds.STEP_BYTES, thresholds.STEP_ROWS):
        pairs = zip(contents(old, rows[part]), contents(new, rows[part]), strict=True)
        differs[part] = [was != now for was, now in pairs]
    return rows[differs]


def merge_attrs(change: Change, current: Snapshot) -> dict[str, Any] | None:
    """The new attrs, if the change has any."""
    old = change.old_attrs
    new = change.attrs
    changed = [key for key in old | new if _state(old, key) != _state(new, key)]
    if not changed:
        return None
    attrs = current.attrs
    for key in changed:
        if _state(attrs, key) not in (_state(old, key), _state(new, key)):
            raise conflict(current.storage, f"also changed attrs[{key!r}]")
        if key in new:
            attrs[key] = new[key]
        else:
            attrs.pop(key, None)
    return attrs


def _state(attrs: dict[str, Any], key: Any) -> bytes | None:
    return pack_plain([attrs[key]]) if key in attrs else None
