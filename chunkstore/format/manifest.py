"""The manifest, which names all that one version is made of."""

from typing import Annotated, Any, Literal, Self

import msgspec

from chunkstore.errors import UnsupportedFormatError
from chunkstore.format.key_runs import Run
from chunkstore.format.limits import MAX_VERSION
from chunkstore.format.names import NO_ID, decode_text, manifest_name
from chunkstore.format.progress import Progress
from chunkstore.format.records import Blob, Count, Id, Record, damage, decode, encode, seal, unseal
from chunkstore.format.segment import ChunkSize, Compression, Segment, Shape
from chunkstore.threads import lazy_property

FORMAT = 1
TARS_IN_PLACE = "tars-in-place"
TIMES = "times"
MEDIA = "media"
FEATURES = frozenset({TARS_IN_PLACE, TIMES, MEDIA})
"""The additions to the format that this release knows."""

KEY = "__key__"

Kind = Literal[
    "bytes", "str", "int", "float", "bool", "scalar", "array", "json", "date", "datetime", "zoned_datetime"
]
Version = Annotated[int, msgspec.Meta(ge=1, le=MAX_VERSION)]


class Field(Record, frozen=True):
    """A field's type, the settings of its new columns, and its totals."""

    id: Count
    stored_name: bytes
    kind: Kind
    dtype: str | None
    chunk_size: ChunkSize
    compression: Compression
    length: Count = 0
    nbytes: Count = 0
    stored_nbytes: Count = 0
    min_shape: Shape | None = None
    max_shape: Shape | None = None
    updated: Count = 0
    """The last version that changed it in samples that were there already."""
    media: str | None = None
    """image, audio or video, if its bytes are such files whatever its name says."""

    @property
    def name(self) -> str:
        return decode_text(self.stored_name)


_TOTALS = slice(6, 9)
"""Where a stored field has its `length`, `nbytes` and `stored_nbytes`."""

KEY_FIELD = Field(0, KEY.encode(), "str", None, 16 << 20, None)


class Listed(Record, frozen=True):
    """A segment in a group. It stays encoded until it is needed."""

    base: Count
    end: Count
    live: Count
    segment: bytes

    @classmethod
    def of(cls, segment: Segment) -> Self:
        return cls(segment.base, segment.base + segment.span, segment.live, encode(segment))

    def parse(self, name: str) -> Segment:
        segment = decode(self.segment, Segment, name)
        if (segment.base, segment.base + segment.span, segment.live) != (self.base, self.end, self.live):
            raise damage(name, "lists a segment with the wrong row counts")
        return segment


class Group(Record, frozen=True):
    """Consecutive segments, listed in the manifest itself or else in a page."""

    base: Count
    end: Count
    live: Count
    segments: tuple[Listed, ...] = ()
    page: Blob | None = None


class Fence(Record, frozen=True):
    """What `gc` has claimed. No commit may start to name anything that is behind it."""

    version: Count = 0
    cutoff: float = 0.0
    """Objects from this time or earlier, by the store's clock, that no version names."""
    oldest: Count = 0
    """Versions before this one..."""
    pinned: tuple[Count, ...] = ()
    """...other than these."""

    def keeps(self, version: int) -> bool:
        return version >= self.oldest or version in self.pinned


class DoneJob(Record, frozen=True):
    """A long job that a version holds the result of, so that the same call does not do it again."""

    fingerprint: bytes
    version: Count
    """The version that committed it."""
    is_intact: bool = True
    """False once any value has been changed or deleted since."""


class Header(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """What every format version has. With `expired` set, it is all that is left of a version."""

    format: int = FORMAT
    reader_features: tuple[str, ...] = ()
    writer_features: tuple[str, ...] = ()
    version: Version
    commit: Id
    expired: bool = False


class Manifest(Header, frozen=True, kw_only=True):
    lineage: Id
    """The commit that last created, overwrote or reverted the dataset."""
    time: Annotated[float, msgspec.Meta(ge=0, le=1e11)] = 0.0
    operation: str = ""
    message: bytes = b""
    schema: tuple[Field, ...] = ()
    next_field: Count = 1
    next_row: Count = 0
    groups: tuple[Group, ...] = ()
    runs: tuple[Run, ...] = ()
    attrs: bytes | Blob = b"\x80"
    split_names: tuple[bytes, ...] = ()
    chunk_size: ChunkSize = KEY_FIELD.chunk_size
    compression: Compression = None
    """With `chunk_size`, the settings of new fields."""
    filled: Count = 0
    """The last version that gave every sample a new field."""
    fence: Fence = Fence()
    jobs: tuple[DoneJob, ...] = ()
    """The last few, oldest first."""
    progress: tuple[Progress, ...] = ()

    @lazy_property
    def fields(self) -> dict[str, Field]:
        return {field.name: field for field in self.schema}

    @property
    def samples(self) -> int:
        return sum(group.live for group in self.groups)

    @property
    def splits(self) -> list[str]:
        return [decode_text(name) for name in self.split_names]

    @property
    def name(self) -> str:
        return manifest_name(self.version)

    @property
    def is_vacant(self) -> bool:
        """Whether it is only the fence of a `gc` that ran where no dataset had been committed."""
        is_empty = not (self.next_row or self.schema or self.split_names) and self.attrs == b"\x80"
        return self.lineage == NO_ID and self.operation == "gc" and is_empty

    def check_writable(self) -> None:
        _check_features(self.writer_features, "change")


class _Format(msgspec.Struct):
    format: int
    reader_features: tuple[str, ...] = ()


def encode_manifest(manifest: Header) -> bytes:
    return seal(manifest)


def encode_tombstone(version: int, commit: bytes) -> bytes:
    return seal(Header(version=version, commit=commit, expired=True))


def decode_without_totals(data: bytes, name: str) -> Header:
    """For a manifest that is sound but for its totals, which are read as zeros."""
    record = decode(unseal(data, name), dict[str, Any], name)
    try:
        for field in record["schema"]:
            field[_TOTALS] = [0, 0, 0]
    except (KeyError, TypeError):
        raise damage(name, "has a malformed schema") from None
    return decode_manifest(seal(record), name)


def decode_manifest(data: bytes, name: str) -> Header:
    """A `Manifest`, or the bare `Header` of an expired version."""
    body = unseal(data, name)
    needs = decode(body, _Format, name)
    if needs.format != FORMAT:
        raise UnsupportedFormatError(
            f"The dataset has format version {needs.format}, and this chunkstore knows only "
            f"version {FORMAT}. Upgrade chunkstore."
        )
    _check_features(needs.reader_features, "read")
    header = decode(body, Header, name)
    if header.expired:
        return header
    manifest = decode(body, Manifest, name)
    if manifest.samples > 1 << 56:
        raise damage(name, "counts an impossible number of samples")
    fields = (KEY_FIELD, *manifest.schema)
    if not len({field.id for field in fields}) == len({field.name for field in fields}) == len(fields):
        raise damage(name, "lists a field twice")
    return manifest


def _check_features(features: tuple[str, ...], verb: str) -> None:
    unknown = sorted(set(features) - FEATURES)
    if unknown:
        raise UnsupportedFormatError(
            f"To {verb} this dataset takes features that this chunkstore does not know: "
            f"{', '.join(map(repr, unknown))}. Upgrade chunkstore."
        )
