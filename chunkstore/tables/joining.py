"""Sets fields from the rows of a table, which are matched with samples by a key.

Memory does not grow with either side. The table is read once, into a temporary file. Keys are matched a heap
at a time, and the matched rows are then brought into the samples' order, a stretch of samples at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.codecs.kinds import FieldType
from chunkstore.commit.change import Read
from chunkstore.errors import AmbiguousKeyError, SchemaError, UnknownKeyError, UsageError
from chunkstore.format.manifest import KEY, Field
from chunkstore.format.rows import Ints
from chunkstore.read.selection import Selection, unknown_field
from chunkstore.tables import join_keys
from chunkstore.tables.incoming import IncomingTable, for_writer
from chunkstore.tables.inputs.arrow_cells import ArrowCells
from chunkstore.tables.inputs.cells import RowBatch, classes_among, no_column
from chunkstore.tables.inputs.options import check_names
from chunkstore.tables.inputs.pieces import ColumnChoice
from chunkstore.tables.join_keys import KeyHeaps, KeySide, accented, match, shown
from chunkstore.tables.references import Name, Wanted
from chunkstore.tables.spills import Spill, by_heap
from chunkstore.tables.streams import SampleTable
from chunkstore.write.differences import successor_of
from chunkstore.write.staging import Staging

_BYTES_AT_ONCE = 16 << 20
_BINS = 1 << 20
"""The matched samples are counted in so many bins of positions, to cut them into stretches of equal work."""


class Joined(NamedTuple):
    """The counts of a `JoinReport`, and what the matching has read of the samples."""

    matched: int
    unmatched: int
    unused_rows: int
    read: Read


def join(
    staging: Staging,
    table: IncomingTable,
    on: str,
    table_on: str | None,
    columns: Iterable[str] | None,
    attrs: dict[str, Any],
) -> Joined:
    """Give each sample the values of the row that has its key."""
    base = staging.base
    name, path = _split_key(base, on)
    if staging.pending.appended or staging.has_changed(name):
        raise UsageError(f"join goes by the committed samples and their {name!r}. Call commit() first.")
    titles = [table_on] if table_on is not None else [on.rpartition(".")[2], on]
    if table_on is None and on == KEY:
        titles.append("file_name")
    rows = _TableRows(table, titles, check_names("columns", columns))

    samples = KeySide(on)
    sample_keys = KeyHeaps(max(-(-max(rows.count, len(base)) // join_keys.KEYS_AT_ONCE), 1))
    for keys, positions in _sample_keys(base, name, path, samples):
        sample_keys.add(keys, positions)
    samples.check_beside(rows.side)
    table_keys = rows.keys_for(samples, sample_keys.count)

    matches = _Matches(staging, rows)
    for heap in range(table_keys.count):
        matches.add_heap(sample_keys, table_keys, heap, are_ids=name == KEY)
    if not matches.has_any and samples.first is not None and rows.side.first is not None:
        raise UnknownKeyError(
            f"No row matches a sample: {on} is like {shown(samples.first)}, and column {rows.key!r} like "
            f"{shown(rows.side.first)}. Check on= and table_on=."
        )
    table.check_classes(attrs, staging)
    _write(staging, table, matches.in_stretches(), rows.titles)
    staging.classes |= table.classes

    key_field = base.stored_field(name)
    read = Read(
        base.but(fields=(key_field,)),
        would_take=partial(_has_any_row, table_keys, rows.side, key_field, path),
    )
    return Joined(matches.count, matches.samples_left - matches.count, rows.count - matches.used_rows, read)


class _TableRows:
    """The table's batches and their keys, in temporary files.

    Attributes:
        key: The column to match by: the first of the given titles that the table has.
        titles: The columns to set.
        starts: The number of each batch's first row.
    """

    def __init__(self, table: IncomingTable, titles: list[str], columns: tuple[str, ...] | None) -> None:
        self.key = ""
        self.count = 0
        self.nbytes = 0
        self.starts: list[int] = []
        self.batches = Spill()
        self.side = KeySide("")
        self._keys = Spill()
        self._are_files = bool(table.files)
        choice = ColumnChoice(columns and [*columns, *titles])
        for batch in table.batches(choice):
            if not self.key and (len(batch) or batch.columns):
                self.key = next((title for title in titles if title in batch.columns), "")
                if not self.key:
                    break
                self.side.what = f"column {self.key!r}"
            self._add(batch, table, columns)
        if not self.key:
            raise no_column(titles[0], list(choice.met), " Name the one to match by with table_on=.")
        for title in columns or ():
            if title not in choice.met:
                raise no_column(title, list(choice.met))
        self.titles = [title for title in columns or table.forms if title != self.key]
        if not self.titles:
            raise UsageError(f"The table has no column to set, beside its key {self.key!r}.")

    def _add(self, batch: RowBatch, table: IncomingTable, columns: tuple[str, ...] | None) -> None:
        cells = batch.columns.pop(self.key, None)
        batch.columns = {
            name: own
            for name, own in batch.columns.items()
            if name != KEY and (not columns or name in columns)
        }
        batch.classes = classes_among(batch.classes, batch.columns)
        table.note(batch)
        if cells is not None and len(batch):
            keys = self.side.comparable(cells.array if isinstance(cells, ArrowCells) else cells.as_written())
            # A slice would be saved with all that it is a slice of.
            whole = np.arange(len(batch))
            self._keys.add(0, (keys.take(whole), self.count))
            self.batches.add(len(self.starts), batch.take(whole))
            self.starts.append(self.count)
        self.count += len(batch)
        self.nbytes += batch.nbytes

    def keys_for(self, samples: KeySide, heaps: int) -> KeyHeaps:
        found = KeyHeaps(heaps)
        for keys, start in self._keys.items(0):
            found.add(
                self.side.like(samples, keys) if self._are_files else keys, start + np.arange(len(keys))
            )
        self._keys.close()
        return found


class _Matches:
    """The pairs of a row and a sample, by the row's batch.

    Attributes:
        has_any: Whether a row matches any sample, even one that the writer has deleted.
    """

    def __init__(self, staging: Staging, rows: _TableRows) -> None:
        self.count = 0
        self.used_rows = 0
        self.has_any = False
        self._pending = staging.pending
        self._rows = rows
        self._starts = np.array(rows.starts, np.int64)
        self._pairs = Spill()
        total = len(staging.base)
        self._bin = total // _BINS + 1
        self._counts = np.zeros(total // self._bin + 1, np.int64)
        self.samples_left = total
        for start in range(0, total if self._pending.has_deletes else 0, _BINS):
            self.samples_left -= int(
                self._pending.are_deleted(np.arange(start, min(start + _BINS, total))).sum()
            )

    def add_heap(self, samples: KeyHeaps, table: KeyHeaps, heap: int, are_ids: bool) -> None:
        ((table_keys, rows),) = table.parts(heap)
        samples_of_row = np.zeros(len(rows), np.int64)
        unmatched: set[str] = set()
        for keys, positions in samples.parts(heap, 2 * join_keys.KEYS_AT_ONCE):
            places = match(keys, table_keys, rows, self._rows.key)
            self.has_any |= bool((places >= 0).any())
            is_left = ~self._pending.are_deleted(positions)
            unmatched |= accented(keys.filter(is_left & (places < 0)))
            is_matched = is_left & (places >= 0)
            samples_of_row += np.bincount(places[is_matched], minlength=len(rows))
            self._add(rows[places[is_matched]], positions[is_matched])
        self.used_rows += int(np.count_nonzero(samples_of_row))
        if are_ids:
            _check_unambiguous(table_keys, samples_of_row)
        if both := unmatched and unmatched & accented(table_keys.filter(samples_of_row == 0)):
            raise SchemaError(
                f"The key {min(both)!r:.80} matches no row, because the table has its accents in another "
                "Unicode form. Give the table's keys the samples' form, with unicodedata.normalize."
            )

    def _add(self, rows: Ints, positions: Ints) -> None:
        self.count += len(rows)
        self._counts += np.bincount(positions // self._bin, minlength=len(self._counts))
        for batch, places in by_heap(self._starts.searchsorted(rows, "right") - 1):
            self._pairs.add(batch, np.stack([rows[places] - self._starts[batch], positions[places]]))

    def in_stretches(self) -> Iterator[list[tuple[Ints, RowBatch]]]:
        """For each stretch of samples in turn, the positions of some matched ones with their rows."""
        most = min(
            max(_BYTES_AT_ONCE * self._rows.count // (self._rows.nbytes + 1), 1), join_keys.KEYS_AT_ONCE
        )
        stretch_of_bin = (self._counts.cumsum() - self._counts) // most
        stretches = Spill()
        for number in self._pairs.heaps():
            (batch,) = self._rows.batches.items(number)
            for places, positions in _joined_pairs(self._pairs.items(number)):
                for stretch, own in by_heap(stretch_of_bin[positions // self._bin]):
                    stretches.add(stretch, (positions[own], batch.take(places[own])))
        self._rows.batches.close()
        self._pairs.close()
        return (list(stretches.items(stretch)) for stretch in stretches.heaps())


def _joined_pairs(parts: Iterable[Ints]) -> Iterator[Ints]:
    waiting: list[Ints] = []
    count = 0
    for part in parts:
        waiting.append(part)
        count += part.shape[1]
        if count >= join_keys.KEYS_AT_ONCE:
            yield np.concatenate(waiting, axis=1)
            waiting = []
            count = 0
    if waiting:
        yield np.concatenate(waiting, axis=1)


def _write(
    staging: Staging,
    table: IncomingTable,
    stretches: Iterable[list[tuple[Ints, RowBatch]]],
    titles: list[str],
) -> None:
    """If it stops after some of the stretches, the staging is torn."""
    types = {title: table.type_of(title, staging) for title in titles if table.forms[title]}
    has_written = False
    try:
        for parts in stretches:
            updates = []
            for title, own in types.items():
                positions, values = _in_order(table, parts, title, own)
                if len(positions):
                    is_new = staging.field_named(title) is None
                    updates.append((positions, {title: for_writer(values, own, is_new)}))
            staging.set_together(updates)
            has_written = True
    except BaseException:
        staging.is_torn |= has_written
        raise


def _in_order(
    table: IncomingTable, parts: list[tuple[Ints, RowBatch]], title: str, own: FieldType
) -> tuple[Ints, Any]:
    """The positions that get a value from one column, in order, and those values."""
    parts = [(positions, batch) for positions, batch in parts if title in batch.columns]
    # Python's objects are slow to shuffle, so Arrow does it before they are made.
    joined = ArrowCells.joined([batch.columns[title] for _, batch in parts])
    if joined is not None:
        positions = np.concatenate([own_positions for own_positions, _ in parts])
        order = positions.argsort()
        with suppress(SchemaError):  # Part by part, the row at fault gets named.
            places, values = table.values(RowBatch("", {title: joined.take(order)}, order), title, own)
            return positions[order][places], values
    all_positions = [np.zeros(0, np.int64)]
    all_values: list[Any] = []
    for positions, batch in parts:
        places, values = table.values(batch, title, own)
        all_positions.append(positions[places])
        all_values.extend(for_writer(values, own))
    positions = np.concatenate(all_positions)
    order = positions.argsort()
    return positions[order], list(map(all_values.__getitem__, order.tolist()))


def _check_unambiguous(ids: pa.Array, samples_of_row: Ints) -> None:
    """Many samples may share a label, and so a row. An id is meant to name one."""
    if samples_of_row.max(initial=0) > 1:
        row = int(samples_of_row.argmax())
        raise AmbiguousKeyError(
            f"{samples_of_row[row]:,} samples have the id {shown(ids[row])}, so its row could be for any of "
            "them. Join on a key that tells them apart, such as on='json.uid'; or use update_many, with the "
            "positions from `indices_of`."
        )


def _has_any_row(table_keys: KeyHeaps, table: KeySide, field: Field, path: Name, samples: Selection) -> bool:
    """Whether the table has the key of one of these samples. Keys that cannot be matched count as if so."""
    successor = successor_of(field, samples.snapshot.manifest)
    if successor is None:
        return False
    side = KeySide(field.name)
    sample_keys = KeyHeaps(table_keys.count)
    try:
        for keys, positions in _sample_keys(samples, successor.name, path, side):
            sample_keys.add(keys, positions)
        side.check_beside(table)
    except (SchemaError, UsageError):
        return True
    for heap in range(table_keys.count):
        for keys, _ in sample_keys.parts(heap, join_keys.KEYS_AT_ONCE):
            if len(keys) and (match(keys, *next(table_keys.parts(heap)), field.name) >= 0).any():
                return True
    return False


def _split_key(selection: Selection, on: str) -> tuple[str, Name]:
    """The field, whose own name may have dots, and the keys inside it."""
    if not isinstance(on, str):
        raise UsageError(f"on must be a field or a JSON key, such as 'json.uid'; not {on!r:.60}.")
    known = [KEY, *selection.snapshot.manifest.fields]
    parts = on.split(".")
    for count in range(len(parts), 0, -1):
        name = ".".join(parts[:count])
        if name in known:
            return name, tuple(parts[count:])
    raise unknown_field(parts[0], known)


def _sample_keys(
    selection: Selection, name: str, path: Name, side: KeySide
) -> Iterator[tuple[pa.Array, Ints]]:
    """The keys, some at a time, with their samples' places in the selection."""
    table = SampleTable(selection, {name: Wanted({path})}, stand_ins=[])
    if path and not table.settles:
        raise UsageError(f"Field {name!r} holds neither JSON nor dicts, so it has no key {path[0]!r}.")
    start = 0
    for batch in table.batches():
        if table.json_text_names():
            raise SchemaError(
                f"The values of {'.'.join((name, *path))} are not all text, nor all whole numbers, so they "
                "cannot be matched. Mend them, or join on another key."
            )
        keys = batch[name]
        for key in path:
            keys = pc.struct_field(keys, [key])
        yield side.comparable(keys), start + np.arange(len(batch))
        start += len(batch)
    table.check_keys()
