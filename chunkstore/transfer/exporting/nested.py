"""Hugging Face's features for the media and the labels inside a column of lists or structs.

A part of a column goes by its path: the field, and the keys that lead to it. Lists add no key.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.codecs.media import SIGNATURE_BYTES, sniff

MEDIA_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_FILE_TYPES = ({"bytes": pa.binary(), "path": pa.string()}, {"bytes": pa.binary(), "path": pa.null()})
_LABEL = "ClassLabel"

Classes = Mapping[str, list[str]]
Findings = set[tuple[str, str | None]]
"""Pairs of a path and the feature that some values there have; `None` for values that have none."""


def _is_file(own: pa.DataType) -> bool:
    return pa.types.is_struct(own) and {child.name: child.type for child in own} in _FILE_TYPES


def may_have_features(own: pa.DataType, path: str, classes: Classes) -> bool:
    if pa.types.is_list(own):
        return may_have_features(own.value_type, path, classes)
    if pa.types.is_struct(own) and not _is_file(own):
        return any(may_have_features(child.type, f"{path}.{child.name}", classes) for child in own)
    return _is_file(own) or path in classes


def findings_in(array: pa.Array, path: str, classes: Classes) -> Iterator[tuple[str, str | None]]:
    if pa.types.is_list(array.type):
        yield from findings_in(array.flatten(), path, classes)
    elif _is_file(array.type):
        starts = pc.binary_slice(pc.struct_field(array, "bytes"), 0, SIGNATURE_BYTES).drop_null().unique()
        for found in map(sniff, starts.to_pylist()):
            yield path, found.medium.capitalize() if found else None
    elif pa.types.is_struct(array.type):
        for name, child in zip(array.type.names, array.flatten(), strict=True):
            yield from findings_in(child, f"{path}.{name}", classes)
    elif path in classes and array.type == pa.int64() and array.null_count < len(array):
        least, most = pc.min_max(array).as_py().values()
        # To `datasets`, -1 is no label.
        yield path, _LABEL if -1 <= least <= most < len(classes[path]) else None


def described(own: pa.DataType, path: str, classes: Classes, findings: Findings) -> tuple[pa.DataType, Any]:
    """The type that `datasets` wants for a column, and its feature. All values of a part must agree."""
    if pa.types.is_list(own):
        items, feature = described(own.value_type, path, classes, findings)
        return pa.list_(items), [feature]
    found = [name for place, name in findings if place == path]
    agreed = found[0] if len(found) == 1 else None
    if agreed == _LABEL and own == pa.int64():
        return own, {"names": classes[path], "_type": _LABEL}
    if agreed and _is_file(own):
        return MEDIA_TYPE, {"_type": agreed}
    if pa.types.is_struct(own):
        parts = {
            child.name: described(child.type, f"{path}.{child.name}", classes, findings) for child in own
        }
        types, features = zip(*parts.values(), strict=True)
        return pa.struct(zip(parts, types, strict=True)), dict(zip(parts, features, strict=True))
    return own, {"dtype": "float64" if own == pa.float64() else str(own), "_type": "Value"}
