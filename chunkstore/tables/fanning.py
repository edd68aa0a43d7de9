"""`where` on workers, which is possible since no sample's verdict depends on another's.

Threads share one statement. Processes and executors each judge a stretch of the view.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from chunkstore.errors import CorruptionError, DecodeError, UsageError
from chunkstore.format.rows import Ints
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.workers import Workers
from chunkstore.progress import track
from chunkstore.read.selection import Selection
from chunkstore.tables.engine import Engine
from chunkstore.tables.sql import MOST_THREADS, Statement, UnseenKeys, condition_on

_LEAST_SAMPLES = 1 << 14
_MOST_SAMPLES = 1 << 22
_PROCESSES_FROM = 1 << 22
"""Fewer documents are decoded before processes would have paid for their start."""
_PROCESSES_FOR_ANY_FROM = 1 << 27
"""The same for work that frees the GIL, where processes only add cores beyond those that threads can use."""


class _Stretch(NamedTuple):
    samples: Selection
    condition: str
    parameters: Sequence[Any]


def where_on(workers: Workers, view: Selection, condition: str, parameters: Sequence[Any]) -> Selection:
    """As `sql.where`. A condition that needs the whole view at once runs in this process."""
    workers.check_reach(view.snapshot.storage)
    with closing(Engine()) as engine:
        statement = condition_on(view, condition, parameters, engine)
        if not statement.is_by_sample or not len(view):
            return view.chosen(statement.matching_indexes(), statement.criterion)
        if workers.executor is None and not _needs_processes(statement, view, workers.count):
            with track("where", len(view), workers.progress, "samples") as advance:
                indexes, unseen = statement.judge(advance, workers.count)
        else:
            indexes, unseen = _judge_in_stretches(workers, _Stretch(view, condition, parameters))
        statement.check_keys(unseen)
    return view.chosen(indexes, statement.criterion)


def _needs_processes(statement: Statement, view: Selection, workers: int) -> bool:
    if workers == 1 or view.snapshot.storage.in_process or statement.settles:
        return False
    if statement.holds_the_gil:
        return len(view) >= _PROCESSES_FROM
    return workers > MOST_THREADS and len(view) >= _PROCESSES_FOR_ANY_FROM


def _judge_in_stretches(workers: Workers, whole: _Stretch) -> tuple[Ints, UnseenKeys]:
    view = whole.samples
    step = min(max(-(-len(view) // (4 * workers.least_tasks)), _LEAST_SAMPLES), _MOST_SAMPLES)
    starts = range(0, len(view), step)

    def stretch_at(start: int) -> _Stretch:
        return whole._replace(samples=view.but(rows=view.rows[start : start + step], criteria=()))

    results: dict[int, tuple[Ints, UnseenKeys]] = {}
    try:
        results.update(workers.run("where", _judge, map(stretch_at, starts), len(view), "samples", True))
    except (CorruptionError, DecodeError, UsageError):
        if workers.executor is not None:
            raise
    for number, start in enumerate(starts):
        # After an error, the one to raise is the first in the view's order, whichever worker was quickest.
        if number not in results:
            results[number] = _judge(stretch_at(start), lambda amount: None)
    unseen = set.intersection(*(own for _, own in results.values()))
    return np.concatenate([results.pop(number)[0] + start for number, start in enumerate(starts)]), unseen


def _judge(task: _Stretch, report: Report) -> tuple[Ints, UnseenKeys]:
    with closing(Engine()) as engine:
        return condition_on(task.samples, task.condition, task.parameters, engine).judge(report, 1)
