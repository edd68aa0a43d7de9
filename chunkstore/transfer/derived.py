"""Decides which samples `derive` is to compute, and commits their values while their inputs still hold."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from chunkstore.api.writer import Writer, state_progress, state_read
from chunkstore.commit.change import Read
from chunkstore.errors import ConflictError
from chunkstore.format.manifest import Manifest
from chunkstore.format.names import NO_ID
from chunkstore.format.rows import Ints
from chunkstore.read.matching import WINDOW, same_samples
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.versions import open_newest, read_header
from chunkstore.write.differences import changed_since, successor_of
from chunkstore.write.intake import Intake
from chunkstore.write.layout import Layout

_COMMIT_SECONDS = 60.0
_COMMIT_BYTES = 96 << 20
_VALUE_OVERHEAD = 160
_NESTED_FACTOR = 16
"""About how much larger a list or a dict is in memory than stored."""
_TRIES = 20


class Goal(NamedTuple):
    """What one call is to store."""

    names: tuple[str, ...]
    overwrite: bool
    job: bytes | None
    """The fingerprint under which the dataset records what has been overwritten."""
    message: str


class Computed(NamedTuple):
    """The values of some samples, which are at these positions in the version that was read."""

    positions: Ints
    columns: dict[str, Any]


class Derived:
    """Holds values until they are committed, so that after a conflict none has to be computed again.

    Attributes:
        left: How many of the view's samples are to be computed.
        stored: How many it has committed a value for.
    """

    def __init__(self, view: Selection, goal: Goal) -> None:
        self.stored = 0
        self._view = view
        self._goal = goal
        self._source = view.snapshot
        inputs = tuple(field for field in view.fields if goal.overwrite or field.name not in goal.names)
        self._inputs = Selection(view.snapshot, view.rows, inputs)
        self._outdated = [np.empty(0, np.int64)]
        """The positions of the samples whose inputs have changed since the view's version."""
        self._field_ids: dict[str, int] = {}
        newest = self._open_newest()
        self._intake = Intake(newest.manifest.schema, Layout(), None)
        self._waiting: list[Computed] = []
        self._waiting_bytes = 0
        self._due = time.monotonic() + _COMMIT_SECONDS
        self.left = 0
        self._is_left = []
        """For each window of the view, a bit for each sample."""
        for start in range(0, len(view), WINDOW):
            targets, _ = self._targets(view.positions(start, start + WINDOW), newest)
            self.left += int((targets >= 0).sum())
            self._is_left.append(np.packbits(targets >= 0))

    def _open_newest(self) -> Snapshot:
        _, manifest = open_newest(self._source.storage, None, None)
        manifest.check_writable()
        if not self._leads_to(manifest):
            raise ConflictError(
                f"{self._source.storage} was overwritten, reverted or made anew after version "
                f"{self._source.manifest.version}, which derive reads. Open it again."
            )
        ids = {field.name: field.id for field in manifest.schema if field.name in self._goal.names}
        # Which samples were left to do was decided by those fields.
        for name, _ in self._field_ids.items() - ids.items():
            raise ConflictError(
                f"Field {name!r} of {self._source.storage} was dropped or renamed while derive was at "
                "work on it. Run it again."
            )
        self._field_ids = ids
        return self._source.of_version(manifest)

    def _leads_to(self, newest: Manifest) -> bool:
        """Whether the view's version is an ancestor. A backup that was put back has the same lineage."""
        source = self._source.manifest
        if newest.lineage != source.lineage or newest.version < source.version:
            return False
        if newest.version == source.version:
            return newest.commit == source.commit
        same = read_header(self._source.storage, source.version)
        return same is None or same.commit in (source.commit, NO_ID)

    def batches(self, size: int) -> Iterator[Ints]:
        """The positions of the samples that are to be computed, in order."""
        rest = np.empty(0, np.int64)
        for start, bits in zip(range(0, len(self._view), WINDOW), self._is_left, strict=True):
            positions = self._view.positions(start, start + WINDOW)
            rest = np.append(rest, positions[np.unpackbits(bits, count=len(positions)).view(bool)])
            while len(rest) >= size:
                yield rest[:size].copy()
                rest = rest[size:]
        if len(rest):
            yield rest

    def _targets(self, positions: Ints, newest: Snapshot) -> tuple[Ints, dict[str, np.ndarray]]:
        """Where these samples are now, and for each field which of them are to get a value.

        The place is -1 for a sample that is gone, needs no value, or is now noted as outdated.
        """
        targets = same_samples(self._source, positions, newest)
        is_there = targets >= 0
        there = targets[is_there]
        may_replace = np.full(len(there), self._goal.overwrite)
        if self._goal.job and len(there):
            may_replace = ~newest.done_by(self._goal.job).has(newest.numbers_of(there))
        wanted = {name: is_there.copy() for name in self._goal.names}
        for name, field in newest.manifest.fields.items():
            if name in wanted:
                wanted[name][is_there] = may_replace | ~newest.present(there, field)
        targets[~np.any(list(wanted.values()), axis=0)] = -1
        for _, changed in changed_since(self._inputs.but(rows=positions[targets >= 0]), newest):
            self._outdated.append(changed)
            targets[np.isin(positions, changed)] = -1
        return targets, {name: mask & (targets >= 0) for name, mask in wanted.items()}

    def outdated(self) -> Selection:
        """The samples that are still to be computed since their inputs have changed, as they are now."""
        positions = np.unique(np.concatenate(self._outdated))
        if not len(positions):
            return self._view.but(rows=positions)
        newest = self._open_newest()
        known = newest.manifest.fields
        missing = [name for name in self._inputs.names if name not in known]
        if missing:
            raise ConflictError(
                f"Field {missing[0]!r} of {newest.storage}, which derive reads, was dropped or renamed. "
                "Open the dataset again."
            )
        rows = same_samples(self._source, positions, newest)
        fields = tuple(known[field.name] for field in self._view.fields if field.name in known)
        return self._view.but(snapshot=newest, rows=rows[rows >= 0], fields=fields)

    def add(self, batches: list[Computed]) -> None:
        """Values that a field cannot take are refused now, and not a minute later."""
        for batch in batches:
            name_sample = partial(self._name_sample, batch.positions)
            for name, values in batch.columns.items():
                encoded = self._intake.column(name, values, len(batch.positions), name_sample)
                self._intake.accept([encoded.field])
                is_nested = isinstance(values, list) and any(isinstance(one, list | dict) for one in values)
                self._waiting_bytes += encoded.nbytes * (_NESTED_FACTOR if is_nested else 1)
                self._waiting_bytes += _VALUE_OVERHEAD * len(values)
            self._waiting.append(batch)
        if self._waiting_bytes >= _COMMIT_BYTES or time.monotonic() >= self._due:
            self.commit()

    def _name_sample(self, positions: Ints, place: int) -> str:
        return repr(self._source.keys(positions[place : place + 1])[0])

    def commit(self) -> None:
        batches = self._waiting
        self._waiting = []
        self._waiting_bytes = 0
        if batches:
            self._write_with_retries(batches)
        self._due = time.monotonic() + _COMMIT_SECONDS

    def _write_with_retries(self, batches: list[Computed]) -> None:
        for tries in range(1, _TRIES + 1):
            newest = self._open_newest()
            try:
                self.stored += self._write(batches, newest)
                break
            except ConflictError:
                if tries == _TRIES:
                    raise
                time.sleep(random.uniform(0, 0.05 * tries))

    def _write(self, batches: list[Computed], newest: Snapshot) -> int:
        count = 0
        read = [np.empty(0, np.int64)]
        message = self._goal.message
        with Writer(newest.storage, None, newest.manifest, "edit", Layout(), message=message) as writer:
            for positions, columns in batches:
                targets, wanted = self._targets(positions, newest)
                is_stored = np.zeros(len(positions), bool)
                for name, values in columns.items():
                    kept, values = _those_with_values(wanted[name], values)
                    writer.update_many(targets[kept], {name: values})
                    is_stored[kept] = True
                count += int(is_stored.sum())
                read.append(targets[targets >= 0])
            rows = np.concatenate(read)
            inputs = (successor_of(field, newest.manifest) for field in self._inputs.fields)
            state_read(writer, Read(Selection(newest, rows, tuple(filter(None, inputs)))))
            if self._goal.job and len(rows):
                state_progress(writer, self._goal.job, newest.numbers_of(rows))
        return count


def _those_with_values(wanted: np.ndarray, values: Any) -> tuple[Ints, Any]:
    if isinstance(values, np.ndarray):
        return wanted.nonzero()[0], values[wanted]
    kept = np.flatnonzero(wanted & [value is not None for value in values])
    return kept, [values[place] for place in kept.tolist()]
