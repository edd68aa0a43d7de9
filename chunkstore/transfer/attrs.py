"""The attrs of a dataset that is made of several others."""

from __future__ import annotations

from typing import Any, NamedTuple

from chunkstore.api.dataset import Dataset, title_of
from chunkstore.codecs.values import pack_plain
from chunkstore.errors import SchemaError
from chunkstore.read.snapshot import Snapshot

_CLASSES = "classes"
_LABEL = "cls"


class _Part(NamedTuple):
    title: str
    attrs: dict[str, Any]
    has_labels: bool


def merged_attrs(existing: Snapshot | None, views: list[Dataset], given: dict[str, Any]) -> dict[str, Any]:
    """The attrs of them all. A key on which they differ is refused, unless the caller has `given` it."""
    parts = [
        _Part(title_of(view), view.attrs, _LABEL in view.field_names and len(view) > 0) for view in views
    ]
    if existing is not None:
        has_labels = _LABEL in existing.manifest.fields and len(existing) > 0
        parts.insert(0, _Part(format(existing.storage), existing.attrs, has_labels))
    merged: dict[str, Any] = {}
    for part in parts:
        for key, value in part.attrs.items():
            merged[key] = given[key] if key in given else _agreed(key, merged.get(key, value), value, part)
    unnamed = [part for part in parts if part.has_labels and _CLASSES not in part.attrs]
    is_named = any(part.has_labels and _CLASSES in part.attrs for part in parts)
    if unnamed and is_named and _CLASSES not in given:
        raise SchemaError(
            f"The labels of {unnamed[0].title} have no attrs['classes'], and would take the names of the "
            "others. If those are right for them, give them in attrs=."
        )
    return merged | given


def _agreed(key: str, earlier: Any, value: Any, part: _Part) -> Any:
    if pack_plain(earlier) == pack_plain(value):
        return earlier
    if key == _CLASSES and isinstance(earlier, list) and isinstance(value, list):
        # Classes that were only added at the end leave every label its meaning.
        shorter, longer = sorted((earlier, value), key=len)
        if longer[: len(shorter)] == shorter:
            return longer
    risk = ", so one label would mean two things. Renumber the labels of one" if key == _CLASSES else ""
    raise SchemaError(
        f"attrs[{key!r}] of {part.title} differs from that of the samples before it{risk}. "
        "Give the value that is to hold for all in attrs=."
    )
