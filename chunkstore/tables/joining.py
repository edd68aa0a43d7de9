"""Sets fields from the rows of a table, which are matched with samples by a key."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.checks import suggest
from chunkstore.commit.change import Read
from chunkstore.errors import AmbiguousKeyError, SchemaError, UnknownKeyError, UsageError
from chunkstore.format.limits import RESERVED_FIELDS
from chunkstore.format.manifest import KEY, Field
from chunkstore.format.rows import Ints
from chunkstore.read.selection import Selection, unknown_field
from chunkstore.storage.resolve import Options
from chunkstore.tables.extra import names_files
from chunkstore.tables.files import check_unique_names
from chunkstore.tables.incoming import holds_text, read_table, to_values
from chunkstore.tables.references import Name, Wanted
from chunkstore.tables.streams import SampleTable
from chunkstore.write.differences import successor_of
from chunkstore.write.staging import Staging

_LISTED_COLUMNS = 20


class Joined(NamedTuple):
    """The counts of a `JoinReport`, and what the matching has read of the samples."""

    matched: int
    unmatched: int
    unused_rows: int
    read: Read


def join(
    staging: Staging,
    table: Any,
    on: str,
    table_on: str | None,
    columns: Iterable[str] | None,
    options: Options,
) -> Joined:
    """Give each sample the values of the row that has its key."""
    name, path = _split_key(staging.base, on)
    if staging.pending.appended or staging.has_changed(name):
        raise UsageError(f"join goes by the committed samples and their {name!r}. Call commit() first.")
    choice = _ColumnChoice(on, table_on, columns)
    rows = read_table(
        table, choice.choose, lambda own: own == choice.key or holds_text(staging, own), options
    )
    table_keys = _comparable(rows[choice.key], f"Column {choice.key!r}")
    sample_keys = _comparable(_sample_keys(staging.base, name, path), on)
    sample_keys, table_keys = _as_one_type(sample_keys, table_keys, on, choice.key)
    if names_files(table):
        table_keys = _without_stray_spaces(table_keys, sample_keys)
    row_of_sample = _match(sample_keys, table_keys, choice.key)

    is_left = ~staging.pending.are_deleted(np.arange(len(staging.base)))
    positions = (is_left & (row_of_sample >= 0)).nonzero()[0]
    matched_rows = row_of_sample[positions]
    samples_of_row = np.bincount(matched_rows, minlength=len(rows))
    if name == KEY:
        _check_unambiguous(table_keys, samples_of_row)
    _check_accents(sample_keys.filter(is_left & (row_of_sample < 0)), table_keys.filter(samples_of_row == 0))
    if not (row_of_sample >= 0).any() and len(sample_keys) and len(table_keys):
        raise UnknownKeyError(
            f"No row matches a sample: {on} is like {_shown(sample_keys[0])}, and column "
            f"{choice.key!r} like {_shown(table_keys[0])}. Check on= and table_on=."
        )

    updates = []
    for title in rows.column_names:
        if title != choice.key:
            cells = rows[title].take(matched_rows)
            has_value = cells.is_valid().to_numpy()
            values = to_values(title, cells.drop_null().combine_chunks(), staging.field_named(title))
            updates.append((positions[has_value], {title: values}))
    staging.set_together(updates)

    key_field = staging.base.stored_field(name)
    read = Read(
        staging.base.but(fields=(key_field,)), would_take=partial(_has_any_row, table_keys, key_field, path)
    )
    unused_rows = int(np.count_nonzero(samples_of_row == 0))
    return Joined(len(positions), int(is_left.sum()) - len(positions), unused_rows, read)


def _check_unambiguous(ids: pa.ChunkedArray, samples_of_row: Ints) -> None:
    """Many samples may share a label, and so a row. An id is meant to name one."""
    if samples_of_row.max(initial=0) > 1:
        row = int(samples_of_row.argmax())
        raise AmbiguousKeyError(
            f"{samples_of_row[row]:,} samples have the id {_shown(ids[row])}, so its row could be for any of "
            "them. Join on a key that tells them apart, such as on='json.uid'; or use update_many, with the "
            "positions from `indices_of`."
        )


def _has_any_row(table_keys: pa.ChunkedArray, field: Field, path: Name, samples: Selection) -> bool:
    """Whether the table has the key of one of these samples. Keys that cannot be matched count as if so."""
    successor = successor_of(field, samples.snapshot.manifest)
    if successor is None:
        return False
    try:
        keys = _comparable(_sample_keys(samples, successor.name, path), field.name)
        keys, table_keys = _as_one_type(keys, table_keys, field.name, field.name)
    except (SchemaError, UsageError):
        return True
    return bool((_match(keys, table_keys, field.name) >= 0).any())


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


class _ColumnChoice:
    """Which columns of the table are read. `key` is known once `choose` has seen their names."""

    def __init__(self, on: str, table_on: str | None, columns: Iterable[str] | None) -> None:
        self._candidates = [on.rpartition(".")[2], on] if table_on is None else [table_on]
        self.key = self._candidates[0]
        self._columns = None
        if columns is not None:
            self._columns = [columns] if isinstance(columns, str) else list(columns)

    def choose(self, names: list[str]) -> list[str]:
        self.key = next((name for name in self._candidates if name in names), self.key)
        if self.key not in names:
            raise _no_column(self.key, names, " Name the one to match by with table_on=.")
        self._candidates = [self.key]
        wanted = self._columns
        if wanted is None:
            wanted = [name for name in names if name not in RESERVED_FIELDS and not _is_row_number(name)]
        for name in wanted:
            if name not in names:
                raise _no_column(name, names, "")
        chosen = list(dict.fromkeys([self.key, *wanted]))
        if len(chosen) < 2:
            raise UsageError(f"The table has no column to set, beside its key {self.key!r}.")
        check_unique_names([name for name in names if name in chosen])
        return chosen


def _is_row_number(name: object) -> bool:
    """pandas saves an index that has no name under such a one."""
    return str(name).startswith("__index_level_")


def _no_column(name: str, names: list[str], remedy: str) -> UnknownKeyError:
    near = suggest(name, map(str, names))
    listed = ", ".join(f"{own!r:.60}" for own in names[:_LISTED_COLUMNS]) or "none"
    hint = f"Did you mean {near!r}?" if near else f"Its first row names: {listed}."
    return UnknownKeyError(f"The table has no column {name!r}. {hint}{remedy}")


def _sample_keys(selection: Selection, name: str, path: Name) -> pa.ChunkedArray:
    table = SampleTable(selection, {name: Wanted({path})}, stand_ins=[])
    if path and not table.settles:
        raise UsageError(f"Field {name!r} holds neither JSON nor dicts, so it has no key {path[0]!r}.")
    keys = table.read_all()[name]
    table.check_keys()
    for key in path:
        keys = pc.struct_field(keys, [key])
    if table.json_text_names():
        raise SchemaError(
            f"The values of {'.'.join((name, *path))} are not all text, nor all whole numbers, so they "
            "cannot be matched. Mend them, or join on another key."
        )
    return keys


def _comparable(keys: pa.ChunkedArray, what: str) -> pa.ChunkedArray:
    """Whole numbers, or the bytes of text."""
    kind = keys.type.value_type if pa.types.is_dictionary(keys.type) else keys.type
    keys = keys.cast(kind)
    try:
        if pa.types.is_uint64(kind):
            return keys
        # pandas makes floats of whole numbers that have gaps.
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            return keys.cast(pa.int64())
        return keys.cast(pa.large_binary())
    except pa.ArrowException:
        raise SchemaError(f"{what} holds {kind}, but a key must be text or a whole number.") from None


def _as_one_type(
    sample_keys: pa.ChunkedArray, table_keys: pa.ChunkedArray, on: str, column: str
) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """A number matches its own digits. Whether 7 is meant to match `007`, nobody can tell."""
    if sample_keys.type == table_keys.type:
        return sample_keys, table_keys
    both = []
    for keys in (sample_keys, table_keys):
        if pa.types.is_integer(keys.type):
            keys = keys.cast(pa.large_string()).cast(pa.large_binary())
        padded = keys.filter(pc.match_substring_regex(keys, r"^0[0-9]+$"))
        if len(padded):
            raise SchemaError(
                f"One of {on} and column {column!r} holds numbers, and the other text such as "
                f"{padded[0].as_py().decode()!r}. Make both text, with the same zeros."
            )
        both.append(keys)
    return both[0], both[1]


def _without_stray_spaces(table_keys: pa.ChunkedArray, sample_keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """A file may have spaces around its cells. They are stray unless the samples' keys have some too."""

    def has_spaces(keys: pa.ChunkedArray) -> bool:
        return pc.any(pc.or_(pc.starts_with(keys, " "), pc.ends_with(keys, " "))).as_py()

    if pa.types.is_integer(table_keys.type) or not has_spaces(table_keys) or has_spaces(sample_keys):
        return table_keys
    return pc.replace_substring_regex(table_keys, "^ +| +$", "")


def _match(sample_keys: pa.ChunkedArray, table_keys: pa.ChunkedArray, column: str) -> Ints:
    """The row that has each sample's key, or -1."""
    rows = table_keys.is_valid().to_numpy().nonzero()[0]
    keys = pa.concat_arrays(
        [pa.array([], table_keys.type), *table_keys.drop_null().chunks, *sample_keys.chunks]
    )
    # Codes count up in order of first appearance, so one pass finds both the repeats and the matches.
    codes = keys.dictionary_encode().indices.fill_null(len(rows)).to_numpy()
    is_repeat = codes[: len(rows)] != np.arange(len(rows))
    if is_repeat.any():
        second = int(is_repeat.argmax())
        raise SchemaError(
            f"The table has the {column} {_shown(keys[second])} twice, in rows {rows[codes[second]] + 1:,} "
            f"and {rows[second] + 1:,}. Keep one row for each key."
        )
    return np.append(rows, -1)[np.minimum(codes[len(rows) :], len(rows))]


def _check_accents(unmatched: pa.ChunkedArray, unused_keys: pa.ChunkedArray) -> None:
    """`é` may be one character or two, and the two look the same."""
    if pa.types.is_integer(unmatched.type):
        return
    accented = _with_accents_apart(unmatched)
    both = accented and accented & _with_accents_apart(unused_keys)
    if both:
        raise SchemaError(
            f"The key {min(both)!r:.80} matches no row, because the table has its accents in another Unicode "
            "form. Give the table's keys the samples' form, with unicodedata.normalize."
        )


def _with_accents_apart(keys: pa.ChunkedArray) -> set[str]:
    """Those of the keys that are not ASCII, in NFD."""
    others = keys.filter(pc.match_substring_regex(keys, r"[^\x00-\x7f]")).to_pylist()
    return {unicodedata.normalize("NFD", key.decode(errors="surrogateescape")) for key in others}


def _shown(key: pa.Scalar) -> str:
    value = key.as_py()
    return f"{value.decode(errors='replace') if isinstance(value, bytes) else value!r:.80}"
