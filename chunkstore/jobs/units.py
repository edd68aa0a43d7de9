"""The units that a job is made of, and how a worker turns them into segments with receipts."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from chunkstore.commit.transaction import Transaction
from chunkstore.errors import ChunkstoreError, StorageError
from chunkstore.jobs.receipts import Outcome, Receipt, ReceiptFolder, fingerprint_of
from chunkstore.jobs.tasks import Report
from chunkstore.storage.hints import will_write_bulk
from chunkstore.write import thresholds
from chunkstore.write.layout import Layout
from chunkstore.write.segment_writer import SegmentWriter

_RECEIPT_SECONDS = 60
"""Slow units get smaller segments, so that an interruption loses little time."""


def weight_of(rows: int, nbytes: int) -> int:
    """A worker keeps some bytes for each row until its segment ends, so rows count fourfold."""
    return max(nbytes, 4 * rows * thresholds.SEGMENT_BYTES // thresholds.SEGMENT_ROWS)


class Unit(ABC):
    """The smallest piece of a job's input, such as a shard or a run of samples. It must pickle.

    How a job is cut into units never depends on its workers, so any number of them can finish it.
    """

    @property
    @abstractmethod
    def identity(self) -> object:
        """Plain values that tell it from the job's other units, in every run."""

    @property
    @abstractmethod
    def weight(self) -> int:
        """What it costs, in bytes of a segment."""

    @property
    def amount(self) -> int | None:
        """What its reports will add up to, if that is known."""
        return self.weight

    def stamp(self) -> object:
        """Plain values that change with its content, or `None` if nothing tells. It may make requests."""
        return ()

    @abstractmethod
    def write(self, writer: SegmentWriter, report: Report) -> Outcome:
        """Add its samples. Rows that it has begun beyond the outcome's `samples` are dropped."""

    @property
    def name(self) -> str:
        return fingerprint_of(self.identity).hex()

    def fingerprint(self) -> bytes:
        """It is empty if a change could not be seen, and then no later run trusts the unit's receipt."""
        stamp = self.stamp()
        return b"" if stamp is None else fingerprint_of((self.identity, stamp))


class UnitTask(NamedTuple):
    units: Sequence[Unit]
    layout: Layout
    receipts: ReceiptFolder
    is_of_share: bool


def write_units(task: UnitTask, report: Report) -> list[Receipt]:
    """Write consecutive units as one segment or more, each with its receipt."""
    if task.is_of_share:
        # The worker says so, since one in another process has a store of its own.
        will_write_bulk(task.receipts.storage)
    receipts = []
    left = task.units
    while left:
        with Transaction(task.receipts.storage) as transaction:
            receipt = _Segment(task, transaction).write(left, report)
        receipts.append(receipt)
        left = left[len(receipt.outcomes) :]
    return receipts


class _Segment:
    """One segment, of as many whole units as suit it."""

    def __init__(self, task: UnitTask, transaction: Transaction) -> None:
        self._task = task
        self._transaction = transaction
        self._writer = SegmentWriter(transaction.uploader, task.layout)
        self._fingerprints: list[bytes] = []
        self._outcomes: list[Outcome] = []
        self._kept_rows = 0

    def write(self, units: Sequence[Unit], report: Report) -> Receipt:
        deadline = time.monotonic() + _RECEIPT_SECONDS
        with closing(self._writer.folder):
            try:
                for unit in units:
                    self._add(unit, report)
                    # A segment can lose only its last rows, so a unit that drops some ends it.
                    has_lost_rows = self._writer.rows > self._kept_rows
                    if self._writer.is_full or has_lost_rows or time.monotonic() > deadline:
                        break
            except (StorageError, MemoryError):
                raise
            except Exception:
                if self._outcomes and all(self._fingerprints):
                    with suppress(ChunkstoreError):
                        self._finish(units[0])
                raise
            return self._finish(units[0])

    def _add(self, unit: Unit, report: Report) -> None:
        fingerprint = unit.fingerprint()
        outcome = unit.write(self._writer, report)
        self._fingerprints.append(fingerprint)
        self._outcomes.append(outcome)
        self._kept_rows += outcome.samples

    def _finish(self, first: Unit) -> Receipt:
        draft = self._writer.finish(self._kept_rows)
        objects = self._transaction.hand_over()
        receipt = Receipt(tuple(self._fingerprints), tuple(self._outcomes), draft, tuple(objects))
        if receipt.is_filed:
            self._task.receipts.put(first.name, receipt)
        return receipt
