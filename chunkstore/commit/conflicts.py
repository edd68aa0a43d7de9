"""Decides whether a change still holds on top of what other writers have committed since its base."""

from __future__ import annotations

from typing import Any

from chunkstore.codecs.values import pack_plain
from chunkstore.commit.changes import Change, Edit
from chunkstore.errors import ConflictError, SchemaError
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.names import decode_text
from chunkstore.format.rows import Ints, RowMap
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.write.schema import type_of_field


def conflict(snapshot: Snapshot, cause: str) -> ConflictError:
    return ConflictError(
        f"Another writer {cause} in {snapshot.storage}, so nothing was committed. Start again from the "
        "newest version."
    )


def check_dataset(change: Change, current: Snapshot) -> None:
    base, now = change.base, current.manifest
    since = base.version if base else 0
    moved = (now.next_row, now.samples) != ((base.next_row, base.samples) if base else (0, 0))
    if change.fills and moved:
        raise conflict(current, "appended or deleted samples while this one gave every sample a field")
    if now.filled > since and (change.drafts or any(len(edit.deleted) for edit in change.edits)):
        raise conflict(current, "gave every sample a new field while this one appended or deleted samples")
    before = base.fields if base else {}
    for name in change.dropped:
        if name in now.fields and (
            now.fields[name].updated > since or now.fields[name].id != before[name].id
        ):
            raise conflict(current, f"changed field {name!r}, which this one drops,")
    for name in {overlay.field.name for edit in change.edits for overlay in edit.overlays} - {
        *change.dropped
    }:
        if name in before and (name not in now.fields or now.fields[name].id != before[name].id):
            raise conflict(current, f"dropped field {name!r}, which this one changes,")


def check_type(change: Change, current: Snapshot, ours: Field, theirs: Field) -> None:
    if type_of_field(ours) == type_of_field(theirs):
        return
    known = change.base.fields.get(ours.name) if change.base else None
    if known and known.id == theirs.id:
        raise SchemaError(
            f"Field {ours.name!r} of {current.storage} holds {type_of_field(theirs)}, and cannot take "
            f"{type_of_field(ours)}. Use another dataset, or another name for the field."
        )
    raise conflict(
        current, f"made field {ours.name!r} {type_of_field(theirs)}, and this one {type_of_field(ours)},"
    )


def current_segment(edit: Edit, current: Snapshot) -> SegmentReader:
    """The edit's segment as it is now. Between compactions, a segment only gains layers and deleted rows."""
    assert edit.segment
    reader = current.run(current.catalog.covering, edit.segment.base)
    if reader is None or reader.segment.id != edit.segment.id:
        raise conflict(current, "compacted samples that this one changes")
    if reader.segment == edit.segment:
        return reader
    names = {field.id: field.name for field in current.manifest.schema}
    ours = [
        (o.field.name, current.run(reader.layer_rows, layer)) for o in edit.overlays for layer in o.layers
    ]
    deleted = RowMap.of(edit.deleted)

    def refuse(rows: Ints, cause: str) -> None:
        if len(rows):
            ((column, _, entries),) = current.run(reader.stack, KEY_FIELD.id).split(rows[:1])
            key = decode_text(column.get(int(entries[0])))
            more = f" and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            raise conflict(current, cause.replace("$", f"sample {key!r}{more}", 1))

    for _, rows in ours:
        refuse(rows.shared(reader.deleted), "deleted $, which this one updates,")
    for layer in reader.segment.layers[len(edit.segment.layers) :]:
        if layer.field in names:
            theirs = current.run(reader.layer_rows, layer)
            refuse(theirs.shared(deleted), "updated $, which this one deletes,")
            for name, rows in ours:
                if name == names[layer.field]:
                    refuse(theirs.shared(rows), f"also changed $, field {name!r},")
    return reader


def merge_attrs(change: Change, current: Snapshot) -> dict[str, Any] | None:
    """The new attrs, if the change has any."""

    def state(attrs: dict[str, Any], key: Any) -> bytes | None:
        return pack_plain([attrs[key]]) if key in attrs else None

    old, new = change.old_attrs, change.attrs
    changed = [key for key in old | new if state(old, key) != state(new, key)]
    if not changed:
        return None
    attrs = current.attrs
    for key in changed:
        if state(attrs, key) not in (state(old, key), state(new, key)):
            raise conflict(current, f"also changed attrs[{key!r}]")
        if key in new:
            attrs[key] = new[key]
        else:
            attrs.pop(key, None)
    return attrs
