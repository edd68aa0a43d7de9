"""Turns samples into members whose names read back as the same ids and fields."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from chunkstore.codecs.encoding import default_extension, encode_for_field, encoder_for
from chunkstore.errors import SchemaError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.names import decode_text, encode_text

Member = tuple[bytes, Any]
"""What follows the id in its name, and its bytes."""

_ESCAPES = rb"(?:\A|\0)/|(?:\A|[\0/\\])\.\.[/\\]"
_LITTER = rb"(?:\A|\0)(?:\./)*__[^/\0]*__/|(?:\A|[\0/])__MACOSX/"
_NO_BASE = rb"(?:\A|[\0/])(?:\.[^/\0]*)?(?:\0|\Z)"
_DOTTED = rb"\.[^/\0]*(?:\0|\Z)"
_CAUSES = {
    _ESCAPES: "could escape the folder that it is unpacked in",
    _LITTER: "is in a folder that readers pass over",
    _NO_BASE: "has a base name that is empty or starts with a dot",
    _DOTTED: "has a dot in its base name, where readers end the id",
}


def key_fault(key: bytes, key_split: str) -> str | None:
    """Why the id would not read back as itself. Several may be given at once, with NULs between."""
    if b"." not in key and b"/" not in key and key:
        return None
    faults = (
        cause
        for pattern, cause in _CAUSES.items()
        if (key_split == "first" or pattern != _DOTTED) and re.search(pattern, key)
    )
    return next(faults, None)


def are_plain_keys(keys: Sequence[Buffer], key_split: str) -> bool:
    joined = b"\0".join(keys)
    return joined.count(b"\0") == len(keys) - 1 and key_fault(joined, key_split) is None


def check_key(key: bytes, previous: bytes | None, key_split: str) -> None:
    fault = (
        "holds a NUL"
        if b"\0" in key
        else "is the same as its neighbour's"
        if key == previous
        else key_fault(key, key_split)
    )
    if fault:
        other = ", or key_split='last' if the readers split there" if fault == _CAUSES[_DOTTED] else ""
        raise SchemaError(
            f"The id {decode_text(key)!r} {fault}. Pass renumber=True to replace the ids{other}."
        )


@lru_cache(maxsize=4096)
def suffix_of(field: str, key_split: str) -> bytes:
    if not field or re.search(r"[/\0]|\A__.*__\Z", field) or (key_split == "last" and "." in field):
        cause = (
            "has a dot, where key_split='last' ends the id"
            if "." in field and key_split == "last"
            else "cannot end a file's name"
        )
        raise SchemaError(f"The field {field!r} {cause}. Leave it out with select(), or rename it.")
    return b"." + encode_text(field)


def to_member(field: str, value: Any, key_split: str) -> Member:
    """A typed value whose field has no fitting extension gains one."""
    if not isinstance(value, bytes | memoryview):
        if not isinstance(value, bytearray) and encoder_for(field, value) is None:
            field = f"{field}.{default_extension(value)}"
        value = encode_for_field(field, value)
    return suffix_of(field, key_split), value


def to_members(key: bytes, sample: Mapping[str, Any], key_split: str) -> list[Member]:
    members = []
    for field, value in sample.items():
        try:
            if not isinstance(field, str):
                raise TypeError("a field's name must be a str")
            if value is not None and not (field.startswith("__") and field.endswith("__")):
                members.append(to_member(field, value, key_split))
        except SchemaError:
            raise
        except (TypeError, ValueError, OverflowError, OSError) as error:
            raise SchemaError(
                f"Cannot export field {field!r} of sample {decode_text(key)!r}: {error}."
            ) from error
    return in_order(key, members)


def in_order(key: bytes, members: list[Member]) -> list[Member]:
    if not members:
        raise SchemaError(
            f"Sample {decode_text(key)!r} has no value to export. Filter it out, or pass on_error='skip'."
        )
    if len({decode_text(suffix).lower() for suffix, _ in members}) < len(members):
        names = sorted(decode_text(suffix[1:]) for suffix, _ in members)
        raise SchemaError(
            f"Two fields of sample {decode_text(key)!r} would read back under one name: {names}. Rename one."
        )
    return sorted(members, key=lambda member: member[0])
