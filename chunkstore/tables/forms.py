"""What a field is in a table."""

from __future__ import annotations

from chunkstore.codecs.extensions import FORMATS, split_extension
from chunkstore.format.manifest import Field

KeyPath = tuple[str, ...]
"""The keys that lead to a part of a value. The whole value has none."""

DOCUMENTS = ("json", "msgpack")
"""The formats whose values may have keys."""
TABULAR = ("int", "text", *DOCUMENTS)
"""A table is for labels, captions and metadata, so these are decoded even if the view does not decode."""


def format_of(field: Field) -> str | None:
    """What a byte field's extension says that it holds, under any gzip."""
    if field.kind != "bytes":
        return None
    _, extension = split_extension(field.name.lower().removesuffix(".gz"))
    return FORMATS.get(extension)


def is_text(field: Field) -> bool:
    return field.kind == "str" or format_of(field) == "text"


def is_document(field: Field) -> bool:
    return field.kind == "json" or format_of(field) in DOCUMENTS
