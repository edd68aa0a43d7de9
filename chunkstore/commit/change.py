"""What one commit does to a dataset."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from chunkstore.errors import UsageError
from chunkstore.format.key_runs import Run
from chunkstore.format.manifest import Field, Manifest
from chunkstore.format.rows import Ints
from chunkstore.format.segment import Segment
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.write.layout import Layout
from chunkstore.write.pending import SegmentEdit
from chunkstore.write.segment_writer import Draft

Mode = Literal["create", "overwrite", "edit"]
Duplicates = Literal["refuse", "count", "ignore"]

_MAX_MESSAGE = 4096


class Totals(NamedTuple):
    """What a field has in a version, or a change in that."""

    length: int = 0
    nbytes: int = 0
    stored_nbytes: int = 0


class Rewrite(NamedTuple):
    """Consecutive segments, and the one that has the same samples; `None` if nothing is left of them."""

    old: Sequence[Segment]
    new: Segment | None


class Expiry(NamedTuple):
    """What `gc` claims: unnamed objects from `cutoff` or earlier, and versions before `oldest`."""

    cutoff: float
    oldest: int


class Read(NamedTuple):
    """Values that a change was computed from. It is committed only while they are as they were.

    Attributes:
        samples: The samples and the fields that were read, in the version that they were read from.
        needs_all: Whether the change is also wrong once one of those samples is deleted.
        would_take: Tells whether the change would have taken in any of some samples that are new since.
    """

    samples: Selection
    needs_all: bool = False
    would_take: Callable[[Selection], bool] | None = None


@dataclass(kw_only=True)
class Change:
    """Holds no version's result, only the difference, so `apply` can put it on top of any version.

    Every object that it names is in the base, or belongs to the transaction that commits it.
    """

    operation: str
    message: bytes = b""
    base: Manifest | None
    """The version that it was worked out from."""
    mode: Mode = "edit"
    """Without a base, `edit` creates the dataset, or adds to one that has appeared meanwhile."""
    reads: Sequence[Read] = ()
    read_attrs: Collection[str] = ()
    """The keys of `old_attrs` that it was computed from. One that they lack must still be lacking."""
    guard: Callable[[Snapshot], None] | None = None
    """May refuse a version that another writer has committed since the base."""

    # Writers and importers.
    layout: Layout = field(default_factory=Layout)
    drafts: Sequence[Draft] = ()
    edits: Sequence[SegmentEdit] = ()
    fields: Sequence[Field] = ()
    """Fields to have, in this order, even with no value."""
    dropped: Sequence[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    """With `dropped`, by the names that the fields have in the base. All else uses the new names."""
    old_attrs: dict[str, Any] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    """Of these, only what differs from `old_attrs` is set or removed."""
    described: Collection[str] = ()
    """The fields that `attrs` were made for, if the change may turn out to have others."""
    classes: Mapping[str, list[str]] = field(default_factory=dict)
    """Class names, by field, for those that would otherwise have none."""
    fills: bool = False
    """Whether it counts on the samples being those of the base."""
    duplicates: Duplicates = "refuse"
    new_split: str | None = None
    """A name for the root's list of splits."""
    job: bytes | None = None
    """The fingerprint of the long job that it completes."""
    progress: tuple[bytes, Ints] | None = None
    """The fingerprint of a job that overwrites samples, and the row numbers that it has now done."""

    # Upkeep.
    rewrites: Sequence[Rewrite] = ()
    key_index: tuple[Run, ...] | None = None
    """A new key index for the samples of the base."""
    corrections: Mapping[int, Totals] = field(default_factory=dict)
    """By the id of a field, what its totals in the base lack."""
    reverts_to: Manifest | None = None
    """Its content replaces the base's. Damaged manifests after the base are passed over."""
    expiry: Expiry | None = None

    @property
    def base_version(self) -> int:
        return self.base.version if self.base else 0

    def field_in_base(self, name: str) -> Field | None:
        """The stored field that this change knows by that name."""
        if self.base is None:
            return None
        for old, new in self.renamed.items():
            if new == name:
                return self.base.fields[old]
        if name in self.dropped or name in self.renamed:
            return None
        return self.base.fields.get(name)


def check_message(message: object) -> bytes:
    if isinstance(message, str):
        data = message.encode("utf-8", "replace")
        if len(data) <= _MAX_MESSAGE:
            return data
    raise UsageError(f"message must be a str of at most {_MAX_MESSAGE:,} bytes. Keep more in attrs.")
