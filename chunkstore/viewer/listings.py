"""Narrows and sorts the samples that the grid lists, by a column."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import msgspec
import numpy as np

from chunkstore.errors import UsageError
from chunkstore.read.selection import Selection
from chunkstore.viewer.columns import MISSING, NUMBER, UNREADABLE, PageCells, PageColumn, cells_of

MOST_SORTED = 10_000_000
_NARROWED_AT_ONCE = 1 << 18


class Narrowing(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The samples whose value in a column is a label, is absent, or else is a number in a range.

    A range has `least` and not `below`, and either may be open. `equal` is a range of one number.
    """

    column: str
    label: str | None = None
    absent: Literal["missing", "unreadable"] | None = None
    equal: float | None = None
    least: float | None = None
    below: float | None = None

    def holds(self, cells: PageCells) -> np.ndarray:
        if self.label is not None:
            return cells.codes == cells.labels.get(self.label, len(cells.labels))
        if self.absent:
            return cells.codes == (MISSING if self.absent == "missing" else UNREADABLE)
        if self.equal is not None:
            return (cells.codes == NUMBER) & (cells.numbers == self.equal)
        least = -math.inf if self.least is None else self.least
        below = math.inf if self.below is None else self.below
        return (cells.codes == NUMBER) & (cells.numbers >= least) & (cells.numbers < below)


def narrowed(
    view: Selection, column: PageColumn, narrowing: Narrowing, is_abandoned: Callable[[], bool]
) -> Selection:
    found = [np.empty(0, np.int64)]
    for start in range(0, len(view), _NARROWED_AT_ONCE):
        part = view.but(rows=view.rows[start : start + _NARROWED_AT_ONCE])
        found.append(part.positions()[narrowing.holds(cells_of(part, column, is_abandoned))])
    return view.but(rows=np.concatenate(found))


def in_order(
    view: Selection, column: PageColumn, descending: bool, is_abandoned: Callable[[], bool]
) -> Selection:
    """Numbers come first, then labels, and then samples with no value. Equal ones keep their order."""
    if len(view) > MOST_SORTED:
        raise UsageError(f"The page sorts at most {MOST_SORTED:,} samples. Filter them first.")
    cells = cells_of(view, column, is_abandoned)
    labels = list(cells.labels)
    ranks = np.empty(len(labels), np.int64)
    ranks[sorted(range(len(labels)), key=labels.__getitem__)] = np.arange(len(labels))
    numbered = (cells.codes == NUMBER).nonzero()[0]
    labelled = (cells.codes >= 0).nonzero()[0]
    parts = [
        own[np.argsort(-keys if descending else keys, kind="stable")]
        for own, keys in ((numbered, cells.numbers[numbered]), (labelled, ranks[cells.codes[labelled]]))
    ]
    parts += [(cells.codes == code).nonzero()[0] for code in (UNREADABLE, MISSING)]
    return view.but(rows=view.positions_at(np.concatenate(parts)))
