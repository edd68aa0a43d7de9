"""Reads as plans: generators that yield the byte ranges they need, and are sent the bytes.

A plan does no I/O of its own, so many can advance in step and share each round trip.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from chunkstore.format.byte_ranges import Range
from chunkstore.format.records import Blob
from chunkstore.format.rows import Ints, RowMap, inflate_deltas
from chunkstore.format.segment import Rows, Tar
from chunkstore.format.tables import Table

T = TypeVar("T")


class Wide(NamedTuple):
    """A range that is best fetched, and kept, as whole aligned pieces of an object of `limit` bytes."""

    name: str
    start: int
    end: int
    piece: int
    limit: int

    def pieces(self) -> list[Range]:
        first = self.start - self.start % self.piece
        starts = range(first, self.end, self.piece)
        return [(self.name, start, min(start + self.piece, self.limit)) for start in starts]


class InTar(NamedTuple):
    """A range of a column's chunk, whose bytes are in a tar, from byte `place` on."""

    name: str
    start: int
    end: int
    tar: Tar
    place: int


Request = Range | Wide | InTar
Plan = Generator[Sequence[Request], Sequence[bytes], T]
Where = Ints | slice
"""Some places in a batch."""


def together(plans: Iterable[Plan[T]]) -> Plan[list[T]]:
    """Run plans side by side, and return their results in order."""
    waiting: list[tuple[int, Plan[T], Any]] = [(index, plan, None) for index, plan in enumerate(plans)]
    results: list[Any] = [None] * len(waiting)
    while waiting:
        requests: list[Request] = []
        asked = []
        for index, plan, reply in waiting:
            try:
                wanted = plan.send(reply)
            except StopIteration as stop:
                results[index] = stop.value
            else:
                asked.append((index, plan, slice(len(requests), len(requests) + len(wanted))))
                requests += wanted
        if not asked:
            break
        replies = yield requests
        waiting = [(index, plan, replies[own]) for index, plan, own in asked]
    return results


def read_blob(blob: Blob) -> Plan[bytes]:
    if not blob.size:
        return blob.check(b"")
    (data,) = yield [(blob.name, blob.offset, blob.offset + blob.size)]
    return blob.check(data)


def read_page(table: Table, number: int, name: str) -> Plan[memoryview]:
    (data,) = yield [(name, *table.slot(number, name))]
    overflow = table.overflow(data, name)
    if overflow:
        (rest,) = yield [(name, *overflow)]
        data += rest
    return table.open(number, data, name)


def read_rows(rows: Rows, limit: int, entries: int | None, name: str) -> Plan[RowMap]:
    """Rows below `limit` that map to entries below `entries`, or that form a set."""
    if rows.blob is None:
        deltas = np.array(rows.deltas, np.int64)
    else:
        name = rows.blob.name
        data = yield from read_blob(rows.blob)
        deltas = inflate_deltas(data, rows.count, name)
    return RowMap.from_deltas(deltas, rows.count, limit, entries, name)


def groups(labels: Ints) -> list[tuple[int, Where]]:
    """Each distinct label, with the places that have it, in order."""
    if not len(labels):
        return []
    changes = (labels[1:] != labels[:-1]).nonzero()[0]
    if not len(changes):
        return [(int(labels[0]), slice(0, len(labels)))]
    if (labels[changes] < labels[changes + 1]).all():
        cuts = [0, *(changes + 1).tolist(), len(labels)]
        return [(int(labels[start]), slice(start, stop)) for start, stop in pairwise(cuts)]
    order = labels.argsort(kind="stable")
    return [(label, order[where]) for label, where in groups(labels[order])]


def within(outer: Where, inner: Where) -> Where:
    """The places `inner` of the places `outer`."""
    if not isinstance(outer, slice):
        return outer[inner]
    if isinstance(inner, slice):
        return slice(outer.start + inner.start, outer.start + inner.stop)
    return inner + outer.start


def scatter(out: list[Any], where: Where, values: Iterable[Any]) -> None:
    """`out[where] = values`, for a list."""
    if isinstance(where, slice):
        out[where] = values
    else:
        for place, value in zip(where.tolist(), values, strict=True):
            out[place] = value
