"""`Job`: the units that are to become one version of one dataset, and the receipts that they have so far."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from chunkstore.codecs.kinds import type_of_field
from chunkstore.commit.change import Change
from chunkstore.commit.fences import out_of_reach
from chunkstore.commit.transaction import Transaction, find_destination
from chunkstore.errors import ConflictError, CorruptionError, DatasetExistsError, SchemaError
from chunkstore.format.manifest import Fence, Field, Manifest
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
        own: The units that this run answers for: all, or those of its share.
        resumed: How many of those had their receipts before.
        committed: The version that this run has committed.
        is_overtaken: Whether another run has committed the job while this one was at work.
        parts_to_come: The shares that the commit waits for.
        checks_types: Whether to refuse at once receipts that disagree on a field's type.
    """

    def __init__(
        self,
        destination: Destination,
        units: Sequence[Unit],
        change: Change,
        request: object,
        settings: object = (),
        *,
        retries_errors: bool = False,
    ) -> None:
        """
        Args:
            destination: Where the version goes.
            units: The input, in order.
            change: What to commit with their segments.
            request: The caller's options that decide the result, as plain values. With `None`, the dataset
                does not record the job.
            settings: What else decides the segments, and may be different once they are committed.
            retries_errors: Whether to do again the units in which an earlier run has skipped something.
        """
        self.destination = destination
        self.units = units
        self.change = change
        self.request = request
        self.transaction = Transaction(destination.root, destination.split)
        options = fingerprint_of((request, settings, change.layout, change.fields))
        self.folder = ReceiptFolder(destination.storage, f"imports/{options.hex()}/")
        self.own = range(len(units))
        self.resumed = 0
        self.is_overtaken = False
        self.parts_to_come: list[int] = []
        self.checks_types = True
        self._retries_errors = retries_errors
        self._fields: dict[str, Field] = {}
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
        return (
            fingerprint_of((self.request, of_units)) if self.request is not None and all(of_units) else None
        )

    def resume(self) -> None:
        """Take what earlier runs have done of its own units."""
        self.resumed = self.take_receipts([self.own], with_errors=not self._retries_errors)

    def take_receipts(self, stretches: Sequence[range], with_errors: bool = True) -> int:
        """Take the stored receipts whose units are unchanged and whose objects are safe from `gc`.

        Returns:
            How many units of the stretches they cover.
        """
        storage = self.folder.storage
        lengths = self.folder.lengths() if any(stretches) else {}
        if not lengths:
            return 0
        spans = [
            range(first, first + length)
            for stretch in stretches
            for first in stretch
            for length in lengths.get(self.units[first].name, ())
            if first + length <= stretch.stop
        ]
        found = {}
        read = ordered_map(self._read_receipt, spans, requests_at_once(storage))
        for span, receipt in zip(spans, read, strict=True):
            if receipt and (with_errors or not any(outcome.errors for outcome in receipt.outcomes)):
                found[span] = receipt
        last = last_commit(storage)
        objects = (name for receipt in found.values() for name in receipt.objects)
        lost = out_of_reach(storage, last.fence if last else Fence(), objects)
        cover = _best_cover([span for span in found if lost.isdisjoint(found[span].objects)])
        for span in cover:
            self.add(span.start, [found[span]])
        return sum(map(len, cover))

    def _read_receipt(self, span: range) -> Receipt | None:
        receipt = self.folder.read(self.folder.name_of(self.units[span.start].name, len(span)))
        if receipt and receipt.fingerprints == tuple(self.units[index].fingerprint() for index in span):
            return receipt
        return None

    def gaps(self) -> list[range]:
        """The stretches of its own units that have no receipt."""
        gaps = []
        start = self.own.start
        for first, receipt in sorted(self._receipts.items()):
            gaps.append(range(start, first))
            start = first + len(receipt.outcomes)
        gaps.append(range(start, self.own.stop))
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
        for field in (field for receipt in receipts for field in receipt.draft.fields):
            known = self._fields.setdefault(field.name, field)
            if self.checks_types and type_of_field(known) != type_of_field(field):
                raise mixed_types(known, field)

    def forget(self, is_unfit: Callable[[Receipt], bool]) -> None:
        """Give up some receipts, so that their units are gaps again. `gc` frees their objects."""
        self._receipts = {
            first: receipt for first, receipt in self._receipts.items() if not is_unfit(receipt)
        }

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
            if not self.look_for_winner():
                raise

    def look_for_winner(self) -> bool:
        """Find out whether another run has committed the job since this one began."""
        newest = last_commit(self.folder.storage)
        since = self.destination.base.version if self.destination.base else 0
        done = {job.fingerprint for job in newest.jobs if job.version > since} if newest else set()
        if done:
            own = self.change.job or self._fingerprint(unit.fingerprint() for unit in self.units)
            self.is_overtaken = own in done
        return self.is_overtaken


def mixed_types(one: Field, other: Field) -> SchemaError:
    return SchemaError(
        f"Field {one.name!r} gets {type_of_field(one)} from some samples, and {type_of_field(other)} from "
        "others. Give it one kind of value, as with float(); a function that is changed needs a new job name."
    )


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
