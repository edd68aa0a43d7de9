"""Checked msgpack records, and the error for bytes that fail a check."""

from typing import Annotated, Any, TypeVar

import msgspec
import xxhash
import zstandard

from chunkstore.errors import CorruptionError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.names import BLOB_PATTERN, ID_SIZE

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 56)]
Id = Annotated[bytes, msgspec.Meta(min_length=ID_SIZE, max_length=ID_SIZE)]

checksum = xxhash.xxh3_64_intdigest
encode = msgspec.msgpack.encode


class Damage(CorruptionError):
    """A failed check, with the objects that it implicates, so that cached copies of them can be dropped."""

    def __init__(self, message: str, *objects: str) -> None:
        super().__init__(message)
        self.objects = objects


def damage(name: str, cause: str) -> Damage:
    return Damage(f"{name} {cause}", name)


class Record(msgspec.Struct, array_like=True, frozen=True):
    """Stored as a msgpack array of its fields. Readers pass over any further items."""


class Blob(Record, frozen=True):
    """Some bytes of an object, with their checksum."""

    name: Annotated[str, msgspec.Meta(pattern=BLOB_PATTERN)]
    offset: Count
    size: Count
    checksum: int

    @classmethod
    def of(cls, name: str, data: Buffer, offset: int = 0) -> "Blob":
        return cls(name, offset, len(data), checksum(data))

    def check(self, data: bytes) -> bytes:
        if checksum(data) != self.checksum:
            raise damage(self.name, "fails its checksum")
        return data


def decode(data: Buffer | msgspec.Raw, kind: type[T], name: str) -> T:
    """Parse and validate a record whose checksum has passed."""
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError, OverflowError) as error:
        raise damage(name, f"is malformed ({error})") from None


def seal(record: Any) -> bytes:
    """A record that carries its own checksum: the msgpack array `[record, 8 bytes]`."""
    head = b"\x92" + encode(record) + b"\xc4\x08"
    return head + checksum(head).to_bytes(8, "little")


def unseal(data: bytes, name: str) -> bytes:
    """The msgpack bytes of a sealed record."""
    if len(data) < 12 or checksum(data[:-8]) != int.from_bytes(data[-8:], "little"):
        raise damage(name, "fails its checksum")
    return data[1:-10]


def inflate(data: Buffer, limit: int, name: str) -> bytes:
    """Decompress one zstd frame that declares a size of at most `limit`."""
    try:
        if not 0 <= zstandard.frame_content_size(data) <= limit:
            raise damage(name, "holds a compressed part of an impossible size")
        return zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise damage(name, f"does not decompress ({error})") from None
