"""The overview of one column: a histogram of its numbers, its commonest values, and what is absent."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from chunkstore.codecs.labels import class_names
from chunkstore.display.text import printable, shortened
from chunkstore.progress import size_text
from chunkstore.read.selection import Selection
from chunkstore.viewer.columns import MISSING, NUMBER, UNREADABLE, PageCells, PageColumn, fill, label_text
from chunkstore.viewer.listings import Narrowing

FIRST_SAMPLE = 2000
MOST_LOCAL = 2_000_000
MOST_REMOTE = 20_000
"""A larger view is summed up from a sample of this size."""

_BARS = 20
_TOP = 20
_REPORT_SECONDS = 0.25
_TIME_UNITS = (86400, 3600, 60)
"""Bars of times are whole days, hours or minutes wide."""


class Wording:
    """How the page writes the values of one column."""

    def __init__(self, view: Selection, column: PageColumn) -> None:
        self.column = column
        snapshot = view.snapshot
        is_whole_value = not column.path and not column.is_size
        names = class_names(snapshot.attrs, column.field.name, snapshot.manifest.fields)
        self.classes = names if names and is_whole_value else []

    def number(self, number: float) -> str:
        if self.column.unit == "bytes":
            return size_text(number)
        if self.column.unit == "time":
            return _time_text(number)
        if number % 1:
            return f"{number:.10g}"
        if 0 <= number < len(self.classes):
            return printable(shortened(str(self.classes[int(number)]), 60))
        return f"{number:.15g}"

    def of(self, narrowing: Narrowing) -> str:
        if narrowing.label is not None:
            return label_text(narrowing.label)
        if narrowing.absent or narrowing.equal is not None:
            return narrowing.absent or self.number(narrowing.equal or 0)
        if narrowing.least is None:
            return "any number" if narrowing.below is None else f"under {self.number(narrowing.below)}"
        if narrowing.below is None:
            return f"{self.number(narrowing.least)} or more"
        return f"{self.number(narrowing.least)} to under {self.number(narrowing.below)}"

    def choices(self, cells: PageCells) -> list[Narrowing]:
        """For each sample, what chooses those with the same value."""
        name = self.column.name
        labels = list(cells.labels)
        return [
            Narrowing(name, equal=number)
            if code == NUMBER
            else Narrowing(name, label=labels[code])
            if code >= 0
            else Narrowing(name, absent="missing" if code == MISSING else "unreadable")
            for code, number in zip(cells.codes.tolist(), cells.numbers.tolist(), strict=True)
        ]

    def link(self, narrowing: Narrowing) -> dict[str, Any]:
        return {"text": self.of(narrowing), "narrow": msgspec.to_builtins(narrowing)}


def _time_text(seconds: float) -> str:
    first, last = (edge.replace(tzinfo=UTC).timestamp() for edge in (datetime.min, datetime(9999, 12, 31)))
    moment = datetime.fromtimestamp(min(max(seconds, first), last), UTC).replace(tzinfo=None)
    return moment.isoformat(" ", "seconds").removesuffix(" 00:00:00")


def overviews(view: Selection, column: PageColumn) -> Iterator[dict[str, Any]]:
    """An overview from a small sample, reports of progress, and the overview from all that is read."""
    most = min(len(view), MOST_REMOTE if view.snapshot.remote else MOST_LOCAL)
    wording = Wording(view, column)
    for count in [FIRST_SAMPLE, most] if most > 2 * FIRST_SAMPLE else [most]:
        cells = PageCells(count)
        due = time.monotonic() + _REPORT_SECONDS
        for done in fill(cells, _sample_of(view, count), column):
            if time.monotonic() > due:
                yield {"progress": done / most}
                due = time.monotonic() + _REPORT_SECONDS
        yield _overview(cells, wording) | {"samples": len(view), "progress": count / most if most else 1}


def _sample_of(view: Selection, count: int) -> Selection:
    """In the order of the store, which reads best."""
    if count == len(view):
        return view if isinstance(view.rows, range) else view.but(rows=np.sort(view.rows))
    indexes = np.random.default_rng(0).choice(len(view), count, replace=False)
    return view.but(rows=np.sort(view.positions_at(indexes)))


def _overview(cells: PageCells, wording: Wording) -> dict[str, Any]:
    name = wording.column.name
    numbers = np.sort(cells.numbers[cells.codes == NUMBER])
    distinct, counts = np.unique(numbers, return_counts=True)
    is_few = len(distinct) <= _TOP or bool(wording.classes)
    bars = [] if is_few else _histogram(wording.column, numbers)
    values = _commonest([Narrowing(name, equal=own) for own in distinct.tolist()], counts) if is_few else []
    labels = list(cells.labels)
    counts = np.bincount(cells.codes[cells.codes >= 0], minlength=len(labels))
    places = np.argsort(-counts, kind="stable")[:_TOP]
    values += _commonest([Narrowing(name, label=labels[place]) for place in places], counts[places])
    values = sorted(values, key=lambda value: -value[1])[:_TOP]
    absent = [
        (Narrowing(name, absent="missing"), int((cells.codes == MISSING).sum())),
        (Narrowing(name, absent="unreadable"), int((cells.codes == UNREADABLE).sum())),
    ]
    facts = []
    if bars:
        marks = {"least": numbers[0], "median": numbers[len(numbers) // 2], "greatest": numbers[-1]}
        facts = [f"{what} {wording.number(number)}" for what, number in marks.items()]

    def linked(items: list[tuple[Narrowing, int]]) -> list[dict[str, Any]]:
        return [wording.link(narrowing) | {"count": count} for narrowing, count in items]

    return {
        "read": len(cells.codes),
        "bars": linked(bars),
        "values": linked(values),
        "other_values": len(labels) + is_few * len(distinct) - len(values),
        "absent": linked(absent if absent[1][1] else absent[:1]),
        "facts": facts,
    }


def _commonest(choices: list[Narrowing], counts: np.ndarray) -> list[tuple[Narrowing, int]]:
    return [(choices[place], int(counts[place])) for place in np.argsort(-counts, kind="stable")[:_TOP]]


def _histogram(column: PageColumn, numbers: np.ndarray) -> list[tuple[Narrowing, int]]:
    """Bars between round edges. The first and the last are open, and take the outliers."""
    low, high = np.quantile(numbers, [0.005, 0.995], method="nearest").tolist()
    if low == high:
        low, high = numbers[[0, -1]].tolist()
    rough = high / _BARS - low / _BARS
    unit = next((own for own in _TIME_UNITS if own <= rough), 1) if column.unit == "time" else 1
    power = unit * 10.0 ** max(math.floor(math.log10(rough / unit or 1)), -300)
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough or factor == 10)
    if not (numbers % 1).any():
        step = max(step, 1)
    multiples = range(math.floor(low / step) + 1, math.floor(high / step) + 1)
    edges = sorted({float(f"{multiple * step:.15g}") for multiple in multiples[: 2 * _BARS]})
    counts = np.diff([0, *numbers.searchsorted(edges), len(numbers)]).tolist()
    bounds = pairwise([None, *edges, None])
    name = column.name
    return [(Narrowing(name, least=a, below=b), count) for (a, b), count in zip(bounds, counts, strict=True)]
