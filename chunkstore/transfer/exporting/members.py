"""Turns samples into members whose names read back as the same ids and fields, and writes them as a tar."""

from __future__ import annotations

import hashlib
import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from chunkstore.checks import check_choice
from chunkstore.codecs.encoding import default_extension, encode_for_field, encoder_for
from chunkstore.codecs.times import is_not_a_time
from chunkstore.errors import ChunkstoreError, SchemaError, UsageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.names import decode_text, encode_text
from chunkstore.tar import packing
from chunkstore.tar.samples import field_of, first_litter
from chunkstore.transfer.exporting.sinks import Output, Written

NamedValue = tuple[bytes, Any]
"""What follows the id in a member's name, and its bytes or a `LargeValue`."""

_WIDS_NAME = 100
_FLUSH_MEMBERS = 2048
_FLUSH_BYTES = 4 << 20

# Each pattern is searched for in one id, or in several with NULs between them.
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


@dataclass(frozen=True)
class Style:
    """What decides a shard's bytes, and what is told about it."""

    renumber: bool
    key_split: Literal["first", "last"]
    on_error: Literal["raise", "skip"]
    for_wids: bool
    """Whether wids is to read it, which needs its MD5 and knows no long names."""

    def __post_init__(self) -> None:
        check_choice("key_split", self.key_split, ("first", "last"))
        check_choice("on_error", self.on_error, ("raise", "skip"))


class LargeValue(NamedTuple):
    """A value that is too large to hold."""

    size: int
    pieces: Iterable[Buffer]


def running_key(number: int) -> bytes:
    return b"%09d" % number


def key_fault(key: bytes, key_split: str) -> str | None:
    """Why the id would not read back as itself. Several may be given at once, with NULs between."""
    if b"." not in key and b"/" not in key and key:
        return None
    for pattern, cause in _CAUSES.items():
        applies = key_split == "first" or pattern != _DOTTED
        if applies and re.search(pattern, key):
            return cause
    return None


def are_plain_keys(keys: Sequence[Buffer], key_split: str) -> bool:
    joined = b"\0".join(keys)
    return joined.count(b"\0") == len(keys) - 1 and key_fault(joined, key_split) is None


def check_key(key: bytes, previous: bytes | None, key_split: str) -> None:
    fault: str | None
    if b"\0" in key:
        fault = "holds a NUL"
    elif key == previous:
        fault = "is the same as its neighbour's"
    else:
        fault = key_fault(key, key_split)
    if fault:
        other = ", or key_split='last' if the readers split there" if fault == _CAUSES[_DOTTED] else ""
        raise SchemaError(
            f"The id {decode_text(key)!r} {fault}. Pass renumber=True to replace the ids{other}."
        )


@lru_cache(maxsize=4096)
def suffix_of(field: str, key_split: str) -> bytes:
    if key_split == "last" and "." in field:
        cause = "has a dot, where key_split='last' ends the id"
    elif not field or re.search(r"[/\0]|\A__.*__\Z", field):
        cause = "cannot end a file's name"
    else:
        return b"." + encode_text(field)
    raise SchemaError(f"The field {field!r} {cause}. Leave it out with select(), or rename it.")


def to_member(field: str, value: Any, key_split: str) -> NamedValue:
    """A typed value whose field has no fitting extension gains one."""
    if not isinstance(value, bytes | memoryview):
        if not isinstance(value, bytearray) and encoder_for(field, value) is None:
            field = f"{field}.{default_extension(value)}"
        value = encode_for_field(field, value)
    return suffix_of(field, key_split), value


def to_members(key: bytes, sample: Iterable[tuple[str, Any]], key_split: str) -> list[NamedValue]:
    members = []
    for field, value in sample:
        try:
            if not isinstance(field, str):
                raise TypeError("a field's name must be a str")
            if (
                value is not None
                and not is_not_a_time(value)
                and not (field.startswith("__") and field.endswith("__"))
            ):
                members.append(to_member(field, value, key_split))
        except SchemaError:
            raise
        except (TypeError, ValueError, OverflowError, OSError) as error:
            raise SchemaError(
                f"Cannot export field {field!r} of sample {decode_text(key)!r}: {error}."
            ) from error
    return in_order(key, members)


def in_order(key: bytes, members: list[NamedValue]) -> list[NamedValue]:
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


class TarWriter:
    """Writes one shard. It owns the output: call `finish` or `discard`."""

    def __init__(self, output: Output, style: Style) -> None:
        self._output = output
        self._write = output.write
        self._style = style
        if style.for_wids:
            output.md5 = hashlib.md5(usedforsecurity=False)
        self._read_back = _ReadBack(style)
        self._waiting_names: list[bytes] = []
        self._waiting_values: list[Buffer] = []
        self._waiting_bytes = 0
        self._errors: list[str] = []
        self.samples = 0
        self.value_bytes = 0
        self.last_key: bytes | None = None

    def reject(self, error: ChunkstoreError) -> None:
        """Apply the policy to a bad sample."""
        if self._style.on_error == "raise":
            raise error
        self._errors.append(str(error))

    def check(self, key: bytes, members: Sequence[NamedValue]) -> None:
        """Raise `SchemaError` unless the sample would read back as itself, if it came next."""
        check_key(key, self.last_key, self._style.key_split)
        self._read_back.check(key, tuple(suffix for suffix, _ in members))

    def add(self, key: bytes, members: Sequence[NamedValue]) -> None:
        suffixes = []
        for suffix, value in members:
            suffixes.append(suffix)
            if isinstance(value, LargeValue):
                self._write_large(key + suffix, value)
            else:
                self._waiting_names.append(key + suffix)
                self._waiting_values.append(value)
                self._waiting_bytes += len(value)
                self.value_bytes += len(value)
        self._read_back.add((key,), tuple(suffixes))
        self.samples += 1
        self.last_key = key
        if len(self._waiting_names) >= _FLUSH_MEMBERS or self._waiting_bytes >= _FLUSH_BYTES:
            self._flush()

    def add_alike(self, keys: Sequence[bytes], suffixes: Sequence[bytes], values: Sequence[Buffer]) -> bool:
        """Add samples with these fields and plain ids. Returns false if each needs a `check` first."""
        names = [key + suffix for key in keys for suffix in suffixes]
        if not self._read_back.are_alike(names, tuple(suffixes)):
            return False
        self._flush()
        self._write(packing.pack_members(names, values))
        self._read_back.add(keys, tuple(suffixes))
        self.samples += len(keys)
        self.last_key = keys[-1]
        return True

    def finish(self) -> Written:
        self._flush()
        self._write([packing.ending(self._output.size)])
        return self._output.finish(self.samples)._replace(errors=self._errors, notes=self._read_back.notes())

    def discard(self) -> None:
        self._output.discard()

    def _write_large(self, name: bytes, value: LargeValue) -> None:
        self._flush()
        self._write([packing.header(name, value.size)])
        for piece in value.pieces:
            self._write([piece])
        self._write([packing.padding(value.size)])

    def _flush(self) -> None:
        self._write(packing.pack_members(self._waiting_names, self._waiting_values))
        self._waiting_names = []
        self._waiting_values = []
        self._waiting_bytes = 0


class _ReadBack:
    """Refuses the samples that are valid in a tar, yet that an import of this shard would not give back."""

    def __init__(self, style: Style) -> None:
        self._may_repeat = not style.renumber
        self._key_split = style.key_split
        self._for_wids = style.for_wids
        self._field_sets: dict[tuple[bytes, ...], frozenset[str]] = {}
        """For the suffixes that some sample has, the fields that they read back as."""
        self._hashes = array("q")
        """Those of the ids, for as long as all samples have the same fields."""
        self._fields_by_hash: dict[int, frozenset[str]] = {}
        """From then on, the fields of the last sample with each id."""

    def are_alike(self, names: list[bytes], suffixes: tuple[bytes, ...]) -> bool:
        """Whether members of these names, all with these suffixes, need no `check`."""
        is_uniform = not self._may_repeat or self._field_sets.keys() <= {suffixes}
        self._check_for_wids(names)
        return is_uniform and first_litter(names, self._key_split) is None

    def check(self, key: bytes, suffixes: tuple[bytes, ...]) -> None:
        names = [key + suffix for suffix in suffixes]
        self._check_for_wids(names)
        litter = first_litter(names, self._key_split)
        if litter:
            raise SchemaError(
                f"The member {decode_text(litter)!r} is named like a file manager's own file, so an import "
                "would pass over it. Pass renumber=True, or rename the field."
            )
        if self._field_sets.keys() <= {suffixes}:
            return
        if self._hashes:
            (first_fields,) = self._field_sets.values()
            self._fields_by_hash = dict.fromkeys(self._hashes, first_fields)
            del self._hashes[:]
        # An import starts a new sample for a known id only at a field that the id has already.
        earlier = self._fields_by_hash.get(hash(key))
        if earlier is not None and field_of(suffixes[0]) not in earlier:
            raise SchemaError(
                f"The id {decode_text(key)!r} came earlier in its shard with other fields, and an import "
                "would join the two samples. Pass renumber=True to keep them apart."
            )

    def _check_for_wids(self, names: list[bytes]) -> None:
        for name in names if self._for_wids else ():
            if len(name) > _WIDS_NAME:
                raise UsageError(
                    f"wids reads only names of up to {_WIDS_NAME} bytes, which "
                    f"{decode_text(name)!r} is not. Pass renumber=True, or leave out that sidecar."
                )

    def add(self, keys: Sequence[bytes], suffixes: tuple[bytes, ...]) -> None:
        if suffixes not in self._field_sets:
            self._field_sets[suffixes] = frozenset(map(field_of, suffixes))
        if self._fields_by_hash:
            self._fields_by_hash.update(dict.fromkeys(map(hash, keys), self._field_sets[suffixes]))
        elif self._may_repeat:
            self._hashes.fromlist(list(map(hash, keys)))

    def notes(self) -> list[str]:
        fields = {decode_text(suffix[1:]) for suffixes in self._field_sets for suffix in suffixes}
        return [
            f"The field {field!r} will read back as {field.lower()!r}: readers lower-case fields."
            for field in sorted(fields)
            if field != field.lower()
        ]
