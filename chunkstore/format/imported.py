"""The list of imported shards that stands beside a segment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgpack

from chunkstore.format.names import decode_text, encode_text
from chunkstore.format.records import Blob, Count, Record, damage, decode, encode
from chunkstore.format.segment import Segment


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
    details: dict[str, Any]
    """The importer's own facts about it."""


class _Stored(Record, frozen=True):
    name: bytes
    start: Count
    rows: Count
    version: Count
    residue: tuple[Blob, ...] | None
    details: bytes


def encode_sources(sources: Sequence[Source]) -> bytes:
    def store(source: Source) -> _Stored:
        details = msgpack.packb(source.details, unicode_errors="surrogateescape")
        return _Stored(
            encode_text(source.name), source.start, source.rows, source.version, source.residue, details
        )

    return encode([store(source) for source in sources])


def decode_sources(data: bytes, segment: Segment, name: str) -> list[Source]:
    sources = []
    for stored in decode(data, list[_Stored], name):
        try:
            details = msgpack.unpackb(stored.details, unicode_errors="surrogateescape")
        except (ValueError, TypeError, OverflowError):
            details = None
        if not isinstance(details, dict) or stored.start + stored.rows > segment.span:
            raise damage(name, "holds a malformed list of shards")
        source = Source(decode_text(stored.name), stored.start, stored.rows, 0, stored.residue, details)
        sources.append(replace(source, version=stored.version or segment.version))
    return sources
