"""`Job`: the units that are to become one version of one dataset, and the receipts that they have so far."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from chunkstore.commit.change import Change
from chunkstore.commit.fences import out_of_reach
from chunkstore.commit.transaction import Transaction, find_destination
from chunkstore.errors import ConflictError, CorruptionError, DatasetExistsError
from chunkstore.format.manifest import Fence, Manifest
from chunkstore.jobs.receipts import Outcome, Receipt, ReceiptFolder, fingerprint_of
from chunkstore.jobs.units import Unit
from chunkstore.jobs.workers import Workers
from chunkstore.read.versions import last_commit
from chunkstore.storage.base import Storage, requests_at_once
from chunkstore.threads import ordered_map
from chunkstore.write.segment_writer import Draft


class Destination(NamedTuple):
    """A dataset or a split that is to be written, with its newest version if it has one."""

    root: Storage
    split: str | None
    storage: Storage
    base: Manifest | None

    @classmethod
    def of(cls, root: Storage, split: str | None) -> Destination:
        return cls(root, split, *find_destination(root, split))


class Job:
    """Gathers a receipt for each unit, from earlier runs or from tasks, and commits them all or none.

    Attributes:
        resumed: The units whose receipts were there before.
        committed: The version that this run has committed.
    """

    def __init__(
        self,
        destination: Destination,
        units: Sequence[Unit],
        change: Change,
        request: object,
        settings: object = (),
    ) -> None:
        """
        Args:
            destination: Where the version goes.
            units: The input, in order.
            change: What to commit with their segments.
            request: The caller's options that decide the result, as plain values.
            settings: What else decides the segments, and may be different once they are committed.
        """
        self.destination = destination
        self.units = units
        self.change = change
        self.request = request
        self.transaction = Transaction(destination.root, destination.split)
        options = fingerprint_of((request, settings, change.layout, change.fields))
        self.folder = ReceiptFolder(destination.storage, f"imports/{options.hex()}/")
        self.resumed = 0
        self.committed: Manifest | None = None
        self._receipts: dict[int, Receipt] = {}
        """By the index of its first unit."""

    @property
    def receipts(self) -> list[Receipt]:
        return [self._receipts[first] for first in sorted(self._receipts)]

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for receipt in self.receipts for outcome in receipt.outcomes]

    @property
    def drafts(self) -> list[Draft]:
        drafts = (receipt.draft for receipt in self.receipts)
        return [draft for draft in drafts if draft.segment.rows or draft.segment.sources]

    def is_finished(self) -> bool:
        """Whether the destination holds the result of this very job, as it left it."""
        base = self.destination.base
        intact = {job.fingerprint for job in base.jobs if job.is_intact} if base else set()
        return bool(intact) and self._fingerprint(unit.fingerprint() for unit in self.units) in intact

    def _fingerprint(self, of_units: Iterable[bytes]) -> bytes | None:
        of_units = list(of_units)
        return fingerprint_of((self.request, of_units)) if all(of_units) else None

    def resume(self) -> None:
        """Take the stored receipts whose units are unchanged and whose objects are safe from `gc`."""
        storage = self.folder.storage
        lengths = self.folder.lengths() if self.units else {}
        if not lengths:
            return
        spans = [
            range(first, first + length)
            for first, unit in enumerate(self.units)
            for length in lengths.get(unit.name, ())
            if first + length <= len(self.units)
        ]
        read = ordered_map(self._read_receipt, spans, requests_at_once(storage))
        found = {span: receipt for span, receipt in zip(spans, read, strict=True) if receipt}
        last = last_commit(storage)
        objects = (name for receipt in found.values() for name in receipt.objects)
        lost = out_of_reach(storage, last.fence if last else Fence(), objects)
        for span in _best_cover([span for span in found if lost.isdisjoint(found[span].objects)]):
            self.add(span.start, [found[span]])
            self.resumed += len(span)

    def _read_receipt(self, span: range) -> Receipt | None:
        receipt = self.folder.read(self.folder.name_of(self.units[span.start].name, len(span)))
        if receipt and receipt.fingerprints == tuple(self.units[index].fingerprint() for index in span):
            return receipt
        return None

    def gaps(self) -> list[range]:
        """The stretches of consecutive units that have no receipt."""
        gaps = []
        start = 0
        for first, receipt in sorted(self._receipts.items()):
            gaps.append(range(start, first))
            start = first + len(receipt.outcomes)
        gaps.append(range(start, len(self.units)))
        return [gap for gap in gaps if gap]

    def add(self, first: int, receipts: Sequence[Receipt]) -> None:
        """Take the receipts for the units from this one on."""
        for receipt in receipts:
            if receipt.is_filed:
                name = self.folder.name_of(self.units[first].name, len(receipt.outcomes))
                self.transaction.borrow([*receipt.objects, name])
            else:
                self.transaction.adopt(receipt.objects)
            self._receipts[first] = receipt
            first += len(receipt.outcomes)

    def commit(self, workers: Workers) -> None:
        """Commit the change with the segments of all the units, unless another run gets in first."""
        assert not self.gaps()
        change = self.change
        change.drafts = self.drafts
        change.job = self._fingerprint(own for receipt in self.receipts for own in receipt.fingerprints)
        try:
            self.committed = self.transaction.commit(change, workers.map)
            change.layout.warn_of_unused(self.committed.fields)
        except (ConflictError, CorruptionError, DatasetExistsError):
            newest = last_commit(self.folder.storage)
            jobs = newest.jobs if newest else ()
            if not any(job.fingerprint == change.job and job.version > change.base_version for job in jobs):
                raise


def _best_cover(spans: list[range]) -> list[range]:
    """The spans that cover the most without overlapping. Racing runs may have cut theirs differently."""
    covers: list[tuple[int, int, tuple[range, int] | None]] = [(0, 0, None)]
    """Each that beats all that end before it: its end, its size, its last span, and the cover before that."""
    for span in sorted(spans, key=lambda span: span.stop):
        before = bisect_right(covers, span.start, key=lambda cover: cover[0]) - 1
        size = covers[before][1] + len(span)
        if size > covers[-1][1]:
            covers.append((span.stop, size, (span, before)))
    chosen = []
    link = covers[-1][2]
    while link:
        span, before = link
        chosen.append(span)
        link = covers[before][2]
    return chosen
