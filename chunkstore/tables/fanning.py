"""`where` on workers. Each judges a stretch of the view, since no sample's verdict depends on another's."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from chunkstore.format.rows import Ints
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.workers import Workers
from chunkstore.read.selection import Selection
from chunkstore.tables.engine import Engine
from chunkstore.tables.sql import UnseenKeys, condition_on

_LEAST_SAMPLES = 1 << 14
_MOST_SAMPLES = 1 << 22
_PROCESSES_FROM = 1 << 20
"""Fewer samples are judged sooner than a process starts."""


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
        step = len(view)
        if workers.least_tasks > 1:
            step = min(max(-(-len(view) // (4 * workers.least_tasks)), _LEAST_SAMPLES), _MOST_SAMPLES)
        starts = range(0, len(view), step)
        tasks = (
            _Stretch(view.but(rows=view.rows[start : start + step], criteria=()), condition, parameters)
            for start in starts
        )
        processes = len(view) >= _PROCESSES_FROM and not view.snapshot.storage.in_process
        results = dict(workers.run("where", _judge, tasks, len(view), "samples", processes))
        statement.check_keys(set.intersection(*(unseen for _, unseen in results.values())))
    indexes = np.concatenate([results.pop(number)[0] + start for number, start in enumerate(starts)])
    return view.chosen(indexes, statement.criterion)


def _judge(task: _Stretch, report: Report) -> tuple[Ints, UnseenKeys]:
    with closing(Engine()) as engine:
        return condition_on(task.samples, task.condition, task.parameters, engine).judge(report)
