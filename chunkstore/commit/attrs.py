"""The attrs of the next version, in which class names have followed their fields."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from chunkstore.codecs import labels
from chunkstore.codecs.values import pack_plain
from chunkstore.commit import conflicts
from chunkstore.commit.change import Change
from chunkstore.read.snapshot import Snapshot


def next_attrs(change: Change, current: Snapshot, fields: Collection[str]) -> dict[str, Any] | None:
    """The attrs for a version with these `fields`, or `None` if they stay as they are."""
    if change.described:
        attrs = labels.following(change.attrs, labels.successors(change.described), _own_fields(change))
        change = replace(change, attrs=attrs)
    merged = conflicts.merge_attrs(change, current)
    before = labels.successors(current.manifest.fields, change.renamed)
    if merged is None and not change.classes and not change.renamed and before.keys() == set(fields):
        return None
    old = current.attrs
    attrs = _with_classes(change, old, old if merged is None else merged, before, fields)
    if change.mode == "edit" and current.manifest.version > change.base_version + 1:
        _check_classes(change, current, attrs, fields)
    return None if pack_plain(attrs) == pack_plain(old) else attrs


def _fields_before(change: Change) -> labels.Successors:
    fields = change.base.fields if change.base and change.mode == "edit" else ()
    return labels.successors(fields, change.renamed)


def _own_fields(change: Change) -> set[str]:
    """The fields that there would be with no other writer."""
    names = {new for old, new in _fields_before(change).items() if old not in change.dropped}
    names.update(field.name for field in change.fields)
    names.update(field.name for draft in change.drafts for field in draft.fields)
    names.update(overlay.field.name for edit in change.edits for overlay in edit.overlays)
    return names


def _with_classes(
    change: Change, old: labels.Attrs, new: labels.Attrs, before: labels.Successors, fields: Collection[str]
) -> dict[str, Any]:
    # A field that takes the place of a dropped one keeps its names, unless a table has brought it others.
    named = {labels.field_of(path, fields) for path in change.classes}
    gone = [field for field in change.dropped if field not in fields or field in named]
    attrs = labels.following_edited(old, new, before, fields, gone)
    return attrs | labels.lacking_class_attrs(attrs, change.classes, fields)


def _check_classes(change: Change, current: Snapshot, attrs: labels.Attrs, fields: Collection[str]) -> None:
    """Refuse if class names that the change gives would miss their field, or replace another writer's."""
    now = current.manifest.fields
    own_fields = _own_fields(change)
    before = _fields_before(change)
    seen = labels.following(change.old_attrs, before, own_fields)
    ours = _with_classes(change, change.old_attrs, change.attrs, before, own_fields)
    theirs = labels.following(current.attrs, labels.successors(now, change.renamed), fields)
    for field in sorted(own_fields):
        known = change.field_in_base(field)
        is_gone = known is not None and (known.name not in now or now[known.name].id != known.id)
        for path in labels.label_paths(ours, field, own_fields):
            old = labels.class_names(seen, path, own_fields)
            new = labels.class_names(ours, path, own_fields)
            if new == old and path not in change.classes:
                continue
            is_contested = labels.class_names(theirs, path, fields) not in (old, new)
            if is_gone or is_contested or labels.class_names(attrs, path, fields) != new:
                cause = f"changed the fields or the class names while this one named the labels of {path!r}"
                raise conflicts.conflict(current.storage, cause)
