"""The attrs of a dataset that is made of several others."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from chunkstore.api.dataset import Dataset, selection_of, title_of
from chunkstore.codecs import labels
from chunkstore.codecs.values import pack_plain
from chunkstore.errors import SchemaError
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot


class _Part(NamedTuple):
    title: str
    samples: Selection
    attrs: dict[str, Any]
    """With its class names under the keys that they have in the whole."""


def fields_of_all(existing: Snapshot | None, views: list[Dataset]) -> set[str]:
    own = {field.name for view in views for field in selection_of(view).fields}
    return own if existing is None else own | existing.manifest.fields.keys()


def merged_attrs(existing: Snapshot | None, views: list[Dataset], given: dict[str, Any]) -> dict[str, Any]:
    """The attrs of them all. A key on which they differ is refused, unless the caller has `given` it."""
    fields = fields_of_all(existing, views)
    sources = [] if existing is None else [(format(existing.storage), Selection.whole(existing))]
    sources += [(title_of(view), selection_of(view)) for view in views]
    parts = [_Part(title, own, _attrs_among(own, fields)) for title, own in sources]
    stored = {} if existing is None else existing.attrs
    # The commit takes a bare `classes` that looks unchanged for that of the field which had it.
    has_moved = labels.CLASSES in stored and labels.CLASSES not in parts[0].attrs
    # A stored `FIELD.classes` stays: a `classes` that is given may be for a `cls` that a map adds.
    settled = {*given, *stored.keys() - {labels.CLASSES}}
    if field := labels.main_field(fields):
        _use_one_key(field, parts, fields, settled, is_bare_taken=has_moved)
    merged: dict[str, Any] = {}
    for part in parts:
        for key, value in part.attrs.items():
            merged[key] = given[key] if key in given else _agreed(key, merged.get(key, value), value, part)
    merged |= given
    for part in parts:
        _check_labels(part, merged, fields, given)
    return merged


def _attrs_among(samples: Selection, fields: set[str]) -> dict[str, Any]:
    """A field that a view leaves out takes its class names with it, as one that is dropped does."""
    attrs, stored = samples.snapshot.attrs, samples.snapshot.manifest.fields
    left_out = stored.keys() - {field.name for field in samples.fields}
    return labels.following_edited(attrs, attrs, labels.successors(stored), fields, left_out)


def _use_one_key(
    field: str, parts: list[_Part], fields: set[str], settled: Collection[str], *, is_bare_taken: bool
) -> None:
    """Put a field's class names under the same key in every part: one that is `settled`, or else the first.

    Beside `FIELD.classes`, a bare `classes` would be hidden, and would later pass to another field.
    """
    own = f"{field}.{labels.CLASSES}"
    named = [
        (part.attrs, labels.class_key(part.attrs, field, fields))
        for part in parts
        if labels.class_names(part.attrs, field, fields) is not None
        and any(field == chosen.name for chosen in part.samples.fields)
    ]
    keys = [key for _, key in named]
    if labels.CLASSES not in keys:
        return
    is_bare_taken |= any(key == own and labels.CLASSES in attrs for attrs, key in named)
    usual = own if is_bare_taken else keys[0]
    shared = next((key for key in (own, labels.CLASSES) if key in settled), usual)
    for attrs, key in named:
        attrs[shared] = attrs.pop(key)


def _check_labels(part: _Part, merged: dict[str, Any], fields: set[str], given: Collection[str]) -> None:
    """Refuse to give a part's labels names that they did not have."""
    filled = part.samples.fields if len(part.samples) else ()
    for path in (path for field in filled for path in labels.label_paths(merged, field.name, fields)):
        key = labels.class_key(merged, path, fields)
        names = labels.class_names(merged, path, fields)
        if names is None or key in given:
            continue
        own = labels.class_names(part.attrs, path, fields)
        if own is None or names[: len(own)] != own:
            raise SchemaError(
                f"The labels of {part.title} have {'no' if own is None else 'other names than'} "
                f"attrs[{key!r}], and would take the names of the others. If those are right for them, give "
                "them in attrs=."
            )


def _agreed(key: str, earlier: Any, value: Any, part: _Part) -> Any:
    if pack_plain(earlier) == pack_plain(value):
        return earlier
    has_classes = labels.is_class_key(key)
    if has_classes and isinstance(earlier, list) and isinstance(value, list):
        # Classes that were only added at the end leave every label its meaning.
        shorter, longer = sorted((earlier, value), key=len)
        if longer[: len(shorter)] == shorter:
            return longer
    risk = ", so one label would mean two things. Renumber the labels of one" if has_classes else ""
    raise SchemaError(
        f"attrs[{key!r}] of {part.title} differs from that of the samples before it{risk}. "
        "Give the value that is to hold for all in attrs=."
    )
