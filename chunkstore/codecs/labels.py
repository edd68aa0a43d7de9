"""Where a dataset's attrs keep the names of its labels."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

_CLASSES = "classes"
_LABEL_FIELDS = ("cls", "label")


def class_attrs(names: Mapping[str, Sequence[str]], fields: Collection[str]) -> dict[str, list[str]]:
    """The attrs that give some of a dataset's `fields` these class names."""
    main = [field for field in _LABEL_FIELDS if field in fields]
    return {_CLASSES if [field] == main else f"{field}.{_CLASSES}": list(own) for field, own in names.items()}


def class_names(attrs: Mapping[str, Any], field: str, fields: Collection[str]) -> list[Any] | None:
    """The name of each label of one of a dataset's `fields`, if the attrs have them."""
    main = next((name for name in _LABEL_FIELDS if name in fields), None)
    names = attrs.get(f"{field}.{_CLASSES}", attrs.get(_CLASSES) if field == main else None)
    return names if isinstance(names, list) else None
