"""The list of imported shards that stands beside a segment."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgpack
import msgspec
import numpy as np

from chunkstore.format.names import decode_text, encode_text
from chunkstore.format.records import Blob, Count, Record, damage, decode, encode
from chunkstore.format.segment import Segment


@dataclass(frozen=True, kw_only=True)
class ShardFacts:
    """What an import has recorded of a shard."""

    origin: bytes = b""
    """A hash of its location."""
    size: int | None = None
    stamp: str = ""
    rules: list[Any] = field(default_factory=list)
    """The options that decided its samples."""
    damaged: str = ""
    """The `on_error` that was applied to it."""
    digest: bytes = b""
    plain_size: int = 0
    compression: str | None = None
    """These three describe the tar, if it was whole."""
    location: bytes = b""
    """Where it was indexed in place."""
    in_place: bool = False
    """Whether values stayed there."""
    partial: bool = False
    """Whether a copy took only some of its samples or fields."""

    nulls: dict[str, bytes] = field(default_factory=dict)
    """For each column of a table, `pack_marks` of the rows in which JSON had a null, and not just no key."""
    valueless: list[str] = field(default_factory=list)
    """Those of these columns that had nothing else."""

    @property
    def is_table(self) -> bool:
        """Whether it is rows of a table, and no tar. A large table is recorded as several."""
        return self.rules[:1] == ["table"]

    def to_map(self) -> dict[str, Any]:
        always = {"origin", "size", "stamp", "rules"}
        if self.digest:
            always |= {"plain_size", "compression"}
        return {name: value for name, value in vars(self).items() if value or name in always}


def pack_marks(marks: np.ndarray) -> bytes:
    return zlib.compress(np.packbits(marks).tobytes())


def marks_at(packed: bytes, rows: int, places: np.ndarray) -> np.ndarray:
    """Whether each of these places is marked, among so many rows. Raises `zlib.error` or `IndexError`."""
    bits = np.frombuffer(zlib.decompressobj().decompress(packed, rows // 8 + 1), np.uint8)
    return (bits[places >> 3] << (places & 7)) & 0x80 != 0


@dataclass(frozen=True)
class Source:
    """One imported shard."""

    name: str
    start: int
    """The number of its first row, less its segment's base."""
    rows: int
    version: int
    """The version that imported it. A writer leaves it 0, which stands for the segment's own."""
    residue: tuple[Blob, ...] | None
    """What is left of the tar without its values; `None` once compaction has dropped it."""
    facts: ShardFacts


class _Stored(Record, frozen=True):
    name: bytes
    start: Count
    rows: Count
    version: Count
    residue: tuple[Blob, ...] | None
    details: bytes


def encode_sources(sources: Sequence[Source]) -> bytes:
    def store(source: Source) -> _Stored:
        details = msgpack.packb(source.facts.to_map(), unicode_errors="surrogateescape")
        return _Stored(
            encode_text(source.name), source.start, source.rows, source.version, source.residue, details
        )

    return encode([store(source) for source in sources])


def decode_sources(data: bytes, segment: Segment, name: str) -> list[Source]:
    sources = []
    for stored in decode(data, list[_Stored], name):
        try:
            details = msgpack.unpackb(stored.details, unicode_errors="surrogateescape")
            facts = msgspec.convert(details, ShardFacts)
        except (ValueError, TypeError, OverflowError, msgspec.ValidationError):
            facts = None
        if facts is None or stored.start + stored.rows > segment.span:
            raise damage(name, "holds a malformed list of shards")
        source = Source(decode_text(stored.name), stored.start, stored.rows, 0, stored.residue, facts)
        sources.append(replace(source, version=stored.version or segment.version))
    return sources
