"""What a manifest says about a segment: its rows, and the layers of columns that hold their values."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from chunkstore.format import names
from chunkstore.format.byte_ranges import Range
from chunkstore.format.limits import MAX_CHUNK_SIZE, MAX_RANK, MAX_SEGMENT_ROWS, MAX_SEGMENT_SPAN
from chunkstore.format.records import Blob, Count, Id, Record
from chunkstore.format.tables import Table

PAGE_BITS = 12
"""A page of an index map describes two to this power of values."""

Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_RANK)]
ChunkSize = Annotated[int, msgspec.Meta(ge=1, le=MAX_CHUNK_SIZE)]
Compression = Literal["zstd"] | None
RowCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_SEGMENT_ROWS)]
Delta = Annotated[int, msgspec.Meta(ge=-MAX_SEGMENT_SPAN, le=MAX_SEGMENT_SPAN)]


class Rows(Record, frozen=True):
    """A stored `RowMap`: its deltas if they are few, or else where they are."""

    count: RowCount
    deltas: tuple[Delta, ...] = ()
    blob: Blob | None = None


class Tar(Record, frozen=True, cache_hash=True):
    """A shard that was indexed in place, and what tells it from other files."""

    stored_location: Annotated[bytes, msgspec.Meta(min_length=1, max_length=1 << 14)]
    size: Annotated[int, msgspec.Meta(ge=512, le=1 << 56)]
    header: int
    """The checksum of its first 512 bytes."""

    @property
    def location(self) -> str:
        return names.decode_text(self.stored_location)


class Column(Record, frozen=True, omit_defaults=True):
    """The values of one layer: a byte stream cut into chunks, and its index map."""

    folder: Id
    slot: Count
    count: Annotated[int, msgspec.Meta(ge=1, le=4 * MAX_SEGMENT_ROWS)]
    nbytes: Count
    stored: Count
    chunk_size: ChunkSize
    compression: Compression
    index: Table
    size: Count | None
    """The size of every value, if they all have the same."""
    shape: Shape | None
    """The shape of every value, if they are arrays and all have the same."""
    tar: Tar | None = None
    """Where its blocks are, if not in its chunks. The chunks' names then serve only the disk cache."""

    def __post_init__(self) -> None:
        if (self.count - 1 >> PAGE_BITS) * self.index.stride >= self.index.size:
            raise ValueError("a column has more values than its index map has room for")
        if self.tar and (self.compression or self.stored != self.nbytes):
            raise ValueError("a column in a tar is compressed")

    @property
    def own_bytes(self) -> int:
        """What the dataset itself stores of it."""
        return 0 if self.tar else self.stored

    @property
    def chunks(self) -> int:
        return -(-self.stored // self.chunk_size)

    def chunk_name(self, number: int) -> str:
        return names.chunk_name(self.folder, self.slot, number)

    def chunk_length(self, number: int) -> int:
        return min(self.chunk_size, self.stored - number * self.chunk_size)

    def ranges(self, start: int, end: int) -> Iterator[Range]:
        """Where the stream's stored bytes from `start` up to `end` are."""
        while start < end:
            number, offset = divmod(start, self.chunk_size)
            size = min(end - start, self.chunk_size - offset)
            yield self.chunk_name(number), offset, offset + size
            start += size


class Layer(Record, frozen=True):
    """Gives some rows a value for one field or, with no column, removes theirs. Later layers win."""

    field: Count
    rows: Rows
    column: Column | None


class Segment(Record, frozen=True):
    """Consecutive samples. It covers the permanent row numbers from `base` up to `base + span`."""

    id: Id
    base: Count
    span: Annotated[int, msgspec.Meta(ge=1, le=MAX_SEGMENT_SPAN)]
    rows: RowCount
    version: Count
    """The version that added it."""
    layers: tuple[Layer, ...]
    deleted: Rows | None = None
    numbers: Rows | None = None
    """Each row's number less `base`, where compaction has left gaps."""
    sources: Blob | None = None

    def __post_init__(self) -> None:
        if self.live < 0 or self.rows != (self.numbers.count if self.numbers else self.span):
            raise ValueError("a segment's row counts disagree")

    def layers_of(self, field: int) -> list[Layer]:
        return [layer for layer in self.layers if layer.field == field]

    @property
    def live(self) -> int:
        return self.rows - (self.deleted.count if self.deleted else 0)

    @property
    def tars(self) -> list[Tar]:
        """Those that it keeps values in."""
        columns = (layer.column for layer in self.layers if layer.column)
        return list(dict.fromkeys(column.tar for column in columns if column.tar))
