"""What a source holds, by permanent row numbers, and how to know again what it held before."""

from __future__ import annotations

import numpy as np
import zstandard
from msgspec.structs import replace

from chunkstore.api.dataset import Dataset, identity_of, selection_of, title_of
from chunkstore.errors import DatasetNotFoundError, UsageError
from chunkstore.format.records import Record
from chunkstore.format.rows import Ints
from chunkstore.loading.packing import SUM_PERIODS, Cut, Packed, digest_of, lengths_in, sums_of
from chunkstore.loading.runs import Runs
from chunkstore.permutation import derive_key
from chunkstore.read import lookup
from chunkstore.read.passes import as_array
from chunkstore.read.plans import together
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.threads import lazy_property

MAX_LISTED_BYTES = 4096
"""A state lists a source's row numbers only if they compress to this."""
_MAX_LOST_BYTES = 16384
_MAX_LISTED_RUNS = 1 << 17
_SURELY_LISTED_RUNS = 64
_MAX_TRACKED_RUNS = 1 << 22
_AT_ONCE = 1 << 20


class Holding(Record, frozen=True):
    """What a state says of a `Stock`."""

    version: int
    samples: int
    rows: int
    """As many as the samples, unless they are packed."""
    is_whole: bool = False
    stamp: int | None = None
    """The same for one view of two versions, if no sample came or went between them."""
    digest: int | None = None
    """Of the row numbers, in order."""
    bounds: tuple[int, int] | None = None
    listed: bytes | None = None
    lengths: int | None = None
    """A digest of the lengths of packed documents."""
    sums: bytes = b""
    lost: tuple[bytes, bytes] | None = None
    """The indexes, as `Runs`, and the lengths of deleted documents that only the old version could tell."""
    sketch: bytes = b""
    """Of row numbers that are too scattered to be `listed`."""


class Stock:
    """Samples that a source had at one time. Its "rows" are those, or the rows that they were packed in."""

    def __init__(self, live: LiveStock, members: Runs, version: int, cut: Cut | None = None) -> None:
        self.live = live
        self.members = members
        """The samples' row numbers, in the view's order."""
        self.version = version
        self.cut = cut

    def __len__(self) -> int:
        return len(self.members) if self.cut is None else len(self.cut.layout)

    @lazy_property
    def holding(self) -> Holding:
        members = self.members
        lengths, sums = (self.cut.digest, self.cut.sums) if self.cut else (None, b"")
        facts = (members.digest(), members.bounds, listed(members), lengths, sums)
        return self._sketched(Holding(self.version, len(members), len(self), False, None, *facts))

    def _sketched(self, holding: Holding) -> Holding:
        # What a whole dataset lost can never come back, so only packed rows need to know it.
        is_needed = holding.listed is None and holding.digest is not None
        is_needed &= self.cut is not None or not holding.is_whole
        is_possible = is_needed and self.members.is_increasing
        return replace(holding, sketch=self.members.sketch()) if is_possible else holding

    def widened(self) -> Stock:
        """Every number between its bounds. That fits in a state, and a pass leaves out the gaps."""
        return Stock(self.live, Runs.span(*self.members.bounds), self.version)

    def samples_in(self, rows: Ints) -> tuple[Ints, Ints]:
        """For each sample in these rows: its row's index among them, and its own index."""
        return (np.arange(len(rows)), rows) if self.cut is None else self.cut.layout.spans(rows)[:2]

    def rows_left_in(self, other: Stock) -> Runs:
        """Its rows that hold a sample of the other."""
        left = Runs.span(0, len(self.members)) if other is self else self.members.within(other.members)
        if len(left) == len(self.members):
            return Runs.span(0, len(self))
        if self.cut is None:
            return left
        parts = []
        for start in range(0, len(self), _AT_ONCE >> 4):
            owners, samples = self.samples_in(np.arange(start, min(start + (_AT_ONCE >> 4), len(self))))
            parts.append(Runs.of(start + np.flatnonzero(np.bincount(owners[left.find(samples) >= 0]))))
        return Runs.join(parts)

    def keys(self, indexes: Ints) -> list[str | None]:
        """The ids of these samples; `None` for one that is deleted, if `gc` has expired its version."""
        numbers = self.members.at(indexes)
        keys = np.full(len(numbers), None, object)
        for snapshot in filter(None, map(self.live.snapshot_at, (self.live.version, self.version))):
            positions = snapshot.positions_of(numbers)
            keys[positions >= 0] = snapshot.keys(positions[positions >= 0])
        return keys.tolist()

    def indexes_of(self, key: str) -> Ints:
        """Those of its samples that have an id."""
        snapshot = self.live.snapshot_at(self.version) or self.live.view.snapshot
        numbers = snapshot.numbers_of(np.array(lookup.find(Selection.whole(snapshot), key), np.int64))
        return self.members.within(Runs.of(numbers)).numbers()


class LiveStock(Stock):
    """What a loader's source holds now.

    Its row numbers are worked out when they are needed. For a state, millions of scattered ones are worth
    that only to a run that `expects_changes`.
    """

    def __init__(self, data: Dataset | Packed, expects_changes: bool) -> None:
        self.data = data
        self.packed = data if isinstance(data, Packed) else None
        self.dataset = data.dataset if isinstance(data, Packed) else data
        self.view = selection_of(self.dataset)
        self.version = self.dataset.version
        self.cut = self.packed.cut if self.packed is not None else None
        self.expects_changes = expects_changes
        self._restored: dict[Holding, Stock] = {}
        self._snapshots: dict[int, Snapshot | None] = {self.version: self.view.snapshot}

    def __len__(self) -> int:
        return len(self.data)

    @property
    def live(self) -> LiveStock:  # type: ignore[override]
        return self

    @lazy_property
    def members(self) -> Runs:  # type: ignore[override]
        snapshot, rows = self.view.snapshot, self.view.rows
        if isinstance(rows, range) and rows.step == 1:
            return _numbers_in(snapshot).picked(Runs.span(rows.start, rows.stop))
        parts = (as_array(rows[start : start + _AT_ONCE]) for start in range(0, len(rows), _AT_ONCE))
        return Runs.join(Runs.of(snapshot.numbers_of(part)) for part in parts)

    @lazy_property
    def identity(self) -> dict[str, str]:
        return identity_of(self.dataset)

    @lazy_property
    def holding(self) -> Holding:
        manifest = self.view.snapshot.manifest
        stamp = derive_key(manifest.next_row, manifest.samples, self.identity["view"])
        facts = (None, None, None)
        if self._is_tracked:
            facts = (self.members.digest(), self.members.bounds, listed(self.members))  # type: ignore[assignment]
        lengths, sums = (self.cut.digest, self.cut.sums) if self.cut else (None, b"")
        counts = (len(self.view), len(self))
        return self._sketched(
            Holding(self.version, *counts, self.view.is_whole, stamp, *facts, lengths, sums)
        )

    def needs_widening(self, by_blocks: bool) -> bool:
        """Whether an order must go by row numbers for a state to outlive this version.

        Blocks do so only on request, since the ranks then share them.
        """
        if self.cut or (by_blocks and not self.expects_changes) or self._scatter <= _SURELY_LISTED_RUNS:
            return False
        return self._is_tracked and listed(self.members) is None and self.members.is_increasing

    def is_as(self, holding: Holding) -> bool:
        """Whether it has the same samples, in the same order and the same rows."""
        own = self.holding
        if (own.samples, own.lengths) != (holding.samples, holding.lengths):
            return False
        return own.stamp == holding.stamp or self.members.digest() == holding.digest

    def keys(self, indexes: Ints) -> list[str | None]:
        return [*self.view.snapshot.keys(self.view.positions_at(indexes))]

    def indexes_of(self, key: str) -> Ints:
        return np.array(self.dataset.indices_of(key), np.int64)

    def snapshot_at(self, version: int) -> Snapshot | None:
        """Another version of the dataset, unless it is gone."""
        if version not in self._snapshots:
            try:
                snapshot = selection_of(self.dataset[:0].select().at(version)).snapshot
            except DatasetNotFoundError:
                return None
            is_ours = snapshot.manifest.lineage == self.view.snapshot.manifest.lineage
            self._snapshots[version] = snapshot if is_ours else None
        return self._snapshots[version]

    def part(self, members: Runs) -> Stock:
        """Some of its samples, packed by themselves if it is packed."""
        if self.packed is None:
            return Stock(self, members, self.version)
        lengths = self._lengths(members, self.view.snapshot)
        return Stock(self, members, self.version, Cut(lengths.astype(np.uint32), self.packed.packing))

    def restore(self, holding: Holding) -> Stock:
        """What it held then, from the state and this version if they tell, and else from that version."""
        if holding not in self._restored:
            self._restored[holding] = self if self.is_as(holding) else self._restore(holding)
        return self._restored[holding]

    def _restore(self, holding: Holding) -> Stock:
        members = self._restore_members(holding)
        if self.packed is None:
            return Stock(self, members, holding.version)
        lengths = self._lengths(members, self.view.snapshot)
        gone = np.flatnonzero(lengths < 0)
        if holding.lost:
            indexes, data = holding.lost
            lengths[Runs.from_bytes(indexes).numbers()] = np.frombuffer(zstandard.decompress(data), "<i4")
        _recover(lengths, np.frombuffer(holding.sums, "<u4"))
        lost = np.flatnonzero(lengths < 0)
        if len(lost):
            need = "the lengths of so many deleted documents"
            lengths[lost] = self._lengths(Runs.of(members.at(lost)), self._needed(holding.version, need))
            kept = (Runs.of(gone).to_bytes(), zstandard.compress(lengths[gone].astype("<i4").tobytes()))
            if sum(map(len, kept)) <= _MAX_LOST_BYTES:
                holding = replace(holding, lost=kept)
        lengths = lengths.view(np.uint32)
        if digest_of(lengths) == holding.lengths:
            stock = self._restored[holding] = Stock(
                self, members, holding.version, Cut(lengths, self.packed.packing)
            )
            stock.holding = holding
            return stock
        raise UsageError(
            f"documents of {title_of(self.dataset)} have other lengths than in version {holding.version}, so "
            "the rows that they were in cannot be finished"
        )

    def _restore_members(self, holding: Holding) -> Runs:
        if holding.listed is not None:
            return Runs.from_bytes(holding.listed)

        def among(members: Runs) -> Runs:
            return members.picked(members.within(Runs.span(*holding.bounds))) if holding.bounds else members

        if among(self.members).digest() == holding.digest:
            return among(self.members)
        sketched = among(self.members).as_sketched(holding.sketch) if holding.sketch else None
        if sketched is not None and sketched.digest() == holding.digest:
            return sketched
        if holding.is_whole or holding.stamp is None:
            then = among(_numbers_in(self._needed(holding.version, "which samples it had")))
            if holding.is_whole or then.digest() == holding.digest:
                return then
        raise UsageError(
            f"the view of {title_of(self.dataset)} had too many scattered samples for a state to list them. "
            "Within a pass, such a view can change only if it is in the dataset's order, and in about 500 "
            "places at one resume; with millions of gaps, only if the run began with allow_changes=True"
        )

    def _needed(self, version: int, need: str) -> Snapshot:
        snapshot = self.snapshot_at(version)
        if snapshot is None:
            raise UsageError(
                f"only version {version} of {title_of(self.dataset)} tells {need}, and it is gone"
            )
        return snapshot

    def _lengths(self, members: Runs, snapshot: Snapshot) -> np.ndarray:
        """Those of some documents in a version; -1 for one that it lacks."""
        assert self.packed is not None
        lengths = np.full(len(members), -1, np.int32)
        for start in range(0, len(members), _AT_ONCE):
            own = lengths[start : start + _AT_ONCE]
            positions = snapshot.positions_of(members.at(np.arange(start, start + len(own))))
            view = Dataset(Selection.whole(snapshot).but(rows=positions[positions >= 0]))
            own[positions >= 0] = lengths_in(view, self.packed.packing)
        return lengths

    @property
    def _is_tracked(self) -> bool:
        return self.expects_changes or self._scatter <= _MAX_TRACKED_RUNS

    @lazy_property
    def _scatter(self) -> int:
        """A bound on the gaps in its row numbers, for which no segment is read."""
        snapshot, rows = self.view.snapshot, self.view.rows
        gaps = (
            len(rows) * (rows.step != 1) if isinstance(rows, range) else np.count_nonzero(np.diff(rows) != 1)
        )
        if snapshot.manifest.next_row > len(snapshot):
            gaps += sum(min(end - base - live, live) + 1 for base, end, live in _spans_of(snapshot))
        return min(int(gaps), len(rows))


def listed(members: Runs) -> bytes | None:
    data = members.to_bytes() if len(members.starts) <= _MAX_LISTED_RUNS else None
    return data if data and len(data) <= MAX_LISTED_BYTES else None


def _spans_of(snapshot: Snapshot) -> list[tuple[int, int, int]]:
    """The bounds of the row numbers and the count of samples, of each full group and each other segment."""
    groups = snapshot.manifest.groups
    holed = [number for number, group in enumerate(groups) if group.live < group.end - group.base]
    listings = dict(
        zip(holed, snapshot.run(together, list(map(snapshot.catalog.listing, holed))), strict=True)
    )
    items = [item for number, group in enumerate(groups) for item in listings.get(number, [group])]
    return [(item.base, item.end, item.live) for item in items if item.live]


def _numbers_in(snapshot: Snapshot) -> Runs:
    """The row numbers of a version's samples."""
    spans = _spans_of(snapshot)
    parts = {base: Runs.span(base, end) for base, end, _ in spans}
    holed = np.array([base for base, end, live in spans if live < end - base], np.int64)
    for reader, _ in snapshot.run(snapshot.catalog.split, holed, True):
        base = reader.segment.base
        for rows in filter(None, (reader.numbered, reader.kept)):
            parts[base] = parts[base].picked(Runs(rows.starts, rows.ends - rows.starts))
    return Runs.join(parts.values())


def _recover(lengths: np.ndarray, sums: np.ndarray) -> None:
    """Fill in the lengths that are -1, as far as one after another is the only one missing from a sum."""
    lost = np.flatnonzero(lengths < 0)
    if not 0 < len(lost) <= len(sums):
        return
    rests = (sums - sums_of(np.maximum(lengths, 0).view(np.uint32))).astype(np.int64)
    cells = lost[:, None] % SUM_PERIODS + (np.cumsum(SUM_PERIODS) - SUM_PERIODS)
    while len(alone := np.argwhere(np.bincount(cells.ravel(), minlength=len(sums))[cells] == 1)):
        which, period = alone[0]
        length = rests[cells[which, period]] % (1 << 31)
        lengths[lost[which]] = length
        rests[cells[which]] -= length
        lost, cells = np.delete(lost, which), np.delete(cells, which, axis=0)
