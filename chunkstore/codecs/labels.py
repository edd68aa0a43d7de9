"""Where a dataset's attrs keep the names of its labels.

`FIELD.classes` is that field's. A bare `classes` is that of `cls`, or else of `label`, so it must move when
a change of the fields would hand it to another. `FIELD.KEY.classes` is for labels inside documents.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from chunkstore.codecs.values import pack_plain

CLASSES = "classes"
_LABEL_FIELDS = ("cls", "label")

Attrs = Mapping[str, Any]
Successors = Mapping[str, str]
"""Each field from before a change, and its name after it. One that is dropped keeps its name."""


def main_field(fields: Collection[str]) -> str | None:
    """The one field that a bare `classes` can name."""
    return next((name for name in _LABEL_FIELDS if name in fields), None)


def class_attrs(names: Mapping[str, Sequence[str]], fields: Collection[str]) -> dict[str, list[str]]:
    """The attrs that give some of a dataset's `fields` these class names."""
    main = [field for field in _LABEL_FIELDS if field in fields]
    return {CLASSES if [field] == main else f"{field}.{CLASSES}": list(own) for field, own in names.items()}


def is_class_key(key: object) -> bool:
    return str(key).rpartition(".")[2] == CLASSES


def class_key(attrs: Attrs, field: str, fields: Collection[str]) -> str:
    """The key that has the class names of one of a dataset's `fields`, if any does."""
    own = f"{field}.{CLASSES}"
    return CLASSES if own not in attrs and field == main_field(fields) else own


def class_names(attrs: Attrs, field: str, fields: Collection[str]) -> list[Any] | None:
    """The name of each label of one of a dataset's `fields`, if the attrs have them."""
    names = attrs.get(class_key(attrs, field, fields))
    return names if isinstance(names, list) else None


def is_within(path: str, field: str) -> bool:
    return f"{path}.".startswith(f"{field}.")


def field_of(path: str, fields: Collection[str]) -> str | None:
    """The field that a path is in. `meta.json.kind` is in `meta` only if there is no `meta.json`."""
    return max((field for field in fields if is_within(path, field)), key=len, default=None)


def label_paths(attrs: Attrs, field: str, fields: Collection[str]) -> list[str]:
    """The field, and each `FIELD.KEY` that the attrs have class names for."""
    paths = (key.removesuffix(f".{CLASSES}") for key in map(str, attrs) if key.endswith(f".{CLASSES}"))
    inner = (path for path in paths if path.startswith(f"{field}."))
    return [field, *(path for path in inner if field_of(path, [field, *fields]) == field)]


def successors(fields: Collection[str], renamed: Mapping[str, str] | None = None) -> Successors:
    return {field: (renamed or {}).get(field, field) for field in fields}


def following(attrs: Attrs, before: Successors, fields: Collection[str]) -> dict[str, Any]:
    """The attrs in which each field of `before` still has its class names, once there are these `fields`."""
    before = {
        path: name + path.removeprefix(field)
        for field, name in before.items()
        for path in (label_paths(attrs, field, before) if name != field else [field])
    }
    named = [field for field in before if class_names(attrs, field, before) is not None]
    # A field that takes the name of a dropped one comes later, and so prevails.
    named.sort(key=lambda field: before[field] != field)
    keys = {field: class_key(attrs, field, before) for field in named}
    moved = {key: value for key, value in attrs.items() if key not in keys.values()}
    for name, key in {before[field]: key for field, key in keys.items()}.items():
        is_nobodys = name not in fields and main_field(fields) is None
        stays = key == CLASSES and (is_nobodys or class_key(moved, name, fields) == CLASSES)
        moved[CLASSES if stays else f"{name}.{CLASSES}"] = attrs[key]
    return moved


def following_edited(
    old: Attrs, new: Attrs, before: Successors, fields: Collection[str], gone: Collection[str]
) -> dict[str, Any]:
    """As `following`, for a commit, which may also edit the attrs. Names that it gives to its `fields` hold.

    The old names of the fields that are `gone` go with them, or another field would inherit them.
    """

    def is_edited(key: str) -> bool:
        return pack_plain([new[key]]) != pack_plain([old.get(key)])

    given = {key: new[key] for key in _keys_of(new, fields, fields) if is_edited(key)}
    rest = {key: (old if key in given else new)[key] for key in new if key in old or key not in given}
    for key in _keys_of(rest, gone, before):
        if isinstance(rest[key], list) and (key in given or not is_edited(key)):
            del rest[key]
    return following(rest, before, fields) | given


def _keys_of(attrs: Attrs, some: Collection[str], fields: Collection[str]) -> list[str]:
    """The keys that have the class names of `some` of a dataset's `fields`."""
    keys = {class_key(attrs, path, fields) for field in some for path in label_paths(attrs, field, fields)}
    return [key for key in attrs if key in keys]


def lacking_class_attrs(
    attrs: Attrs, names: Mapping[str, Sequence[str]], fields: Collection[str]
) -> dict[str, list[str]]:
    """The attrs to add, so that those of the `fields` which have no class names have these."""
    lacking = {field: own for field, own in names.items() if not class_names(attrs, field, fields)}
    return class_attrs(lacking, () if CLASSES in attrs else fields)
