"""The bulk of `verify`, cut into tasks for workers. They say only what is sound.

What they do not vouch for is read again by the caller, which works out what the damage touches.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from chunkstore.commit.change import Totals
from chunkstore.errors import CorruptionError
from chunkstore.format.index_map import PAGE_ENTRIES, IndexPage
from chunkstore.format.key_runs import Run
from chunkstore.format.segment import Column
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.workers import Workers
from chunkstore.read.columns import ColumnReader
from chunkstore.read.passes import cut_by_size, read_ahead
from chunkstore.read.snapshot import Snapshot
from chunkstore.upkeep import audit
from chunkstore.write.key_merging import windows_of

READ_AT_ONCE = 8 << 20
_TASK_BYTES = 256 << 20
_TASK_CHECKS = 256
_ENTRY_BYTES = 64
"""What checking one id or one size costs, as the bytes that could be read instead."""


class Screened(NamedTuple):
    """What the workers found to be sound.

    Attributes:
        totals: The true totals of the version's fields, if all could be counted.
        is_indexed: Whether the key index is whole, and leads to each sample of the version once.
    """

    columns: set[Column]
    totals: dict[int, Totals] | None
    is_indexed: bool


class _Check(NamedTuple):
    """A call that raises `CorruptionError`, or returns what adds up with the other checks of its subject."""

    subject: Hashable
    weight: int
    call: partial[Any]


def blocks_to_read(page: IndexPage) -> Iterator[range]:
    """The page's blocks, in groups that suit one read."""
    for part in cut_by_size(np.diff(page.bounds), READ_AT_ONCE, len(page.bounds)):
        yield range(part.start, part.stop)


def screen(snapshot: Snapshot, columns: Sequence[Column], workers: Workers, is_main: bool) -> Screened:
    """Check the columns and, of the main version, also the totals and the key index."""
    checks = [check for column in columns for check in _column_checks(column)]
    if is_main:
        with suppress(CorruptionError):
            checks += list(_version_checks(snapshot))
    if not checks:
        return Screened(set(), None, False)
    total = sum(check.weight for check in checks)
    tasks = [
        (snapshot, own) for own in _grouped(checks, min(_TASK_BYTES, total // (4 * workers.least_tasks)))
    ]
    sums: dict[Hashable, Any] = {}
    unsound = set()
    for _, results in workers.run("verify", _run_checks, tasks, total):
        for subject, result in results:
            if result is None:
                unsound.add(subject)
            else:
                sums[subject] = sums.get(subject, 0) + result
    sound = {subject: result for subject, result in sums.items() if subject not in unsound}
    totals = audit.by_field(snapshot, sound["totals"]) if "totals" in sound else None
    is_indexed = "index" in sound and not sound["index"] % (1 << 64)
    return Screened({subject for subject in sound if isinstance(subject, Column)}, totals, is_indexed)


def _column_checks(column: Column) -> Iterator[_Check]:
    pages = range(-(-column.count // PAGE_ENTRIES))
    step = max(len(pages) * (_TASK_BYTES // 4) // max(column.stored, 1), 1)
    for start in range(0, len(pages), step):
        own = pages[start : start + step]
        yield _Check(column, column.stored * len(own) // len(pages), partial(_read_pages, column, own))


def _version_checks(snapshot: Snapshot) -> Iterator[_Check]:
    for reader in snapshot.catalog:
        segment = reader.segment
        yield _Check("totals", _ENTRY_BYTES * segment.live, partial(_count, segment.base))
    for window in windows_of(range(len(snapshot))):
        yield _Check("index", _ENTRY_BYTES * len(window), partial(audit.digest_of_samples, window=window))
    for run in snapshot.manifest.runs:
        for buckets in audit.bucket_batches(run):
            weight = _ENTRY_BYTES * run.count * len(buckets) // run.buckets
            yield _Check("index", weight, partial(_subtract_buckets, run, buckets))


def _grouped(checks: list[_Check], weight: int) -> Iterator[list[_Check]]:
    """Consecutive checks of about this weight."""
    weights = np.array([check.weight for check in checks], np.int64)
    for part in cut_by_size(weights, max(weight, READ_AT_ONCE), _TASK_CHECKS):
        yield checks[part]


def _run_checks(task: tuple[Snapshot, list[_Check]], report: Report) -> list[tuple[Hashable, Any]]:
    snapshot, checks = task
    results = []
    for subject, own in groupby(checks, lambda check: check.subject):
        # A snapshot keeps what it has read, and threads would share the task's.
        fresh = snapshot.for_one_pass(cached=False)
        for check in own:
            try:
                results.append((subject, check.call(fresh)))
            except CorruptionError:
                results.append((subject, None))
            report(check.weight)
    return results


def _read_pages(column: Column, numbers: range, snapshot: Snapshot) -> int:
    reader = ColumnReader(column, snapshot.fetcher)

    def read(piece: tuple[IndexPage, range]) -> int:
        snapshot.run(reader.read_blocks, *piece)
        return 0

    pages = (snapshot.run(reader.page, number) for number in numbers)
    pieces = ((page, blocks) for page in pages for blocks in blocks_to_read(page))
    return sum(read_ahead(read, pieces, snapshot.remote and column.stored > READ_AT_ONCE))


def _count(base: int, snapshot: Snapshot) -> np.ndarray:
    reader = snapshot.run(snapshot.catalog.covering, base)
    assert reader
    return audit.segment_totals(snapshot, reader)


def _subtract_buckets(run: Run, buckets: range, snapshot: Snapshot) -> int:
    return -audit.digest_of_buckets(snapshot, run, buckets)
