"""Turns a writer's calls into pending work: finds their samples, checks their values, and writes them."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any, cast

import numpy as np

from chunkstore.codecs import labels
from chunkstore.errors import SchemaError, UnknownKeyError, UsageError
from chunkstore.format.limits import RESERVED_FIELDS
from chunkstore.format.manifest import KEY, Field
from chunkstore.format.rows import Ints
from chunkstore.read import by_id, lookup
from chunkstore.read.selection import Selection, unknown_field
from chunkstore.storage.uploads import Uploader
from chunkstore.write import thresholds
from chunkstore.write.intake import Encoders, Intake, Values, as_column, encode_keys
from chunkstore.write.layout import Layout
from chunkstore.write.pending import Pending
from chunkstore.write.schema import check_field_name, check_key, taken

_FILLED_AT_ONCE = 256


def unique_keys() -> Iterator[str]:
    """Ids for samples that come without one."""
    token = secrets.token_hex(6)
    return (f"{token}-{number}" for number in count())


class Staging:
    """A writer's work on top of one version. Only one thread may use it at a time.

    Each call checks all that it was given before it writes, so a call that is refused changes nothing.
    One that stops while it writes leaves `is_torn` set, and then the work must not be committed.
    """

    def __init__(
        self,
        base: Selection,
        origin: Selection,
        uploader: Uploader,
        layout: Layout,
        encoders: Encoders | None,
        unique: bool,
        new_keys: Iterator[str],
    ) -> None:
        """Ids are looked up in `base`, and positions refer to `origin`."""
        self.base = base
        self.origin = origin
        self.layout = layout
        self.pending = Pending(base.snapshot, layout, uploader)
        self.is_torn = False
        self.fills = False
        """Whether it counts on the samples being those of the base."""
        self.dropped: list[str] = []
        self.renamed: dict[str, str] = {}
        """Both by the names that the fields have in the base."""
        self.classes: dict[str, list[str]] = {}
        """The class names that tables have brought, by field. Their keys wait for the commit's fields."""
        self._intake = Intake(base.snapshot.manifest.schema, layout, encoders)
        self._unique = unique
        self._new_keys = new_keys

    @property
    def fields(self) -> list[Field]:
        """Those that have been given a value."""
        return list(self._intake.fields.values())

    @property
    def field_names(self) -> list[str]:
        """Stored or new."""
        return self._intake.known_names()

    @property
    def successors(self) -> labels.Successors:
        return labels.successors(self.base.snapshot.manifest.fields, self.renamed)

    def field_named(self, name: str) -> Field | None:
        """With the type that it has now, whether it is stored or new."""
        return self._intake.known_field(name)

    def has_changed(self, name: str) -> bool:
        """Whether a field may no longer be what it is in the base."""
        return name in (*self._intake.fields, *self.dropped, *self.renamed)

    def append(self, sample: Mapping[str, Any]) -> None:
        key = sample.get(KEY)
        if key is None:
            key = next(self._new_keys)
        stored_key = check_key(key)
        label = repr(key)
        encoded = [
            self._intake.value(name, value, label)
            for name, value in sample.items()
            if name not in RESERVED_FIELDS
        ]
        values = [(field, value) for field, value in encoded if field and value]
        self._check_free([key], [stored_key])
        self._intake.accept(field for field, _ in values)
        self.is_torn = True
        segment = self.pending.segment()
        row = segment.add_key(stored_key)
        for field, value in values:
            segment.column(field).add_one(row, *value)
        self.pending.note_appended([stored_key])
        self.is_torn = False

    def extend(self, columns: Mapping[str, Any]) -> None:
        given = _as_columns(_with_ids_of_index(columns))
        keys = given.pop(KEY, None)
        if keys is None:
            first_column = next(iter(given.values()), ())
            keys = list(islice(self._new_keys, len(first_column)))
        stored_keys = encode_keys(keys)
        encoded = [
            self._intake.column(name, values, len(keys), lambda place: repr(keys[place]))
            for name, values in given.items()
        ]
        encoded = [values for values in encoded if values.has_any]
        if len(keys) <= thresholds.KEYS_CHECKED_EARLY:
            self._check_free(keys, stored_keys)
        self._intake.accept(values.field for values in encoded)
        nbytes = sum(values.nbytes for values in encoded)
        step = min(max(thresholds.STEP_BYTES * len(keys) // (nbytes + 1), 1), thresholds.STEP_ROWS)
        self.is_torn = True
        for start in range(0, len(keys), step):
            where = slice(start, start + step)
            segment = self.pending.segment()
            rows = segment.add_keys(stored_keys[where])
            for values in encoded:
                assert values.field
                values.write(segment.column(values.field), rows, where, removes=False)
            self.pending.note_appended(stored_keys[where])
        self.is_torn = False

    def update(self, ids: lookup.Ids, columns: Mapping[str, Any]) -> None:
        if isinstance(ids, Iterator):
            ids = list(ids)
        places = self._places_of(ids)
        gone = (places < 0) | self.pending.are_deleted(np.maximum(places, 0))
        if gone.any():
            raise IndexError(
                f"The sample at place {int(gone.argmax())} of the ids was deleted by this writer."
            )
        if by_id.is_frame(ids):
            ids = cast(Any, ids).index
        if any(map(by_id.is_pandas, columns.values())):
            keys = self._keys_at(places, ids)
            samples = self._index_for(ids, columns)
            columns = {name: by_id.in_order_of(keys, name, own, samples) for name, own in columns.items()}
        encoded = self._encode(places, columns, ids)
        for name, values in encoded.items():
            if values.field is None and len(places):
                unknown = unknown_field(name, self._intake.known_names())
                raise UnknownKeyError(f"{unknown} None removes a value, and makes no field.")
        self._write([(places, encoded)])

    def _index_for(self, ids: Any, columns: Mapping[str, Any]) -> Any:
        """The index that a `Series` has if its rows are in the order of these samples."""
        if by_id.is_pandas(columns.get(KEY)):
            return columns[KEY].index
        is_mask = not isinstance(ids, slice) and by_id.as_mask(ids) is not None
        if by_id.is_pandas(ids) and not is_mask:
            return ids.index
        return lookup.split_ids(self.origin, ids, masks=True)[0]

    def _keys_at(self, places: Ints, ids: Any) -> list[str]:
        """An appended sample can only have been named by its id."""
        is_stored = places < len(self.base)
        stored = iter(self.base.snapshot.keys(places[is_stored]))
        if is_stored.all():
            return list(stored)
        return [next(stored) if own else str(key) for own, key in zip(is_stored, ids, strict=True)]

    def set_together(self, updates: Sequence[tuple[Ints, Mapping[str, Any]]]) -> None:
        """Give each of several fields values for its own stored samples, as one call."""
        self._write([(positions, self._encode(positions, columns, ())) for positions, columns in updates])

    def _encode(self, places: Ints, columns: Mapping[str, Any], ids: Any) -> dict[str, Values]:
        def name_sample(turn: int) -> str:
            if places[turn] < len(self.base):
                return repr(self.base.snapshot.keys(places[turn : turn + 1])[0])
            return repr(str(list(ids)[turn]))

        given = _as_columns(columns)
        keys = given.pop(KEY, None)
        if keys is not None and list(keys) != self._keys_at(places, ids):
            raise SchemaError("An id cannot be changed. Delete the sample, and append it with its new id.")
        return {
            name: self._intake.column(name, values, len(places), name_sample)
            for name, values in given.items()
        }

    def _write(self, updates: Sequence[tuple[Ints, dict[str, Values]]]) -> None:
        edits = [(self.pending.rows_at(places), encoded.values()) for places, encoded in updates]
        self._intake.accept(values.field for _, columns in edits for values in columns)
        self.is_torn = True
        for edited, columns in edits:
            for edit, where, rows in edited:
                for values in columns:
                    if values.field:
                        values.write(self.pending.overlay(edit, values.field), rows, where, removes=True)
        self.is_torn = False

    def delete(self, ids: lookup.Ids) -> None:
        places = self._places_of(ids)
        edited = self.pending.rows_at(places[places >= 0])
        self.is_torn = True
        for edit, _, rows in edited:
            self.pending.delete(edit, rows)
        self.is_torn = False

    def add_field(self, name: str, values: Iterable[Any]) -> None:
        check_field_name(name)
        if self._intake.knows(name):
            raise SchemaError(f"There is a field {name!r} already. Use update_many, or drop_field first.")
        if self.pending.appended:
            raise UsageError(
                "add_field is for committed samples. Call it before append, or call commit() first."
            )
        try:
            self._fill(name, values)
            self.fills = True
        except BaseException:
            self._intake.drop(name)
            raise

    def _fill(self, name: str, values: Any) -> None:
        positions = lookup.match_index(self.base, values)
        if positions is not None:
            order = positions.argsort()
            self.set_together([(positions[order], {name: values.iloc[order]})])
            return
        by_id.check_in_order(f"the values for {name!r}", values)
        total = len(self.base)
        done = 0
        for part in _in_parts(name, values, total):
            if done + len(part) > total:
                raise _miscount(name, f"more than {total:,}", total)
            self.set_together([(np.arange(done, done + len(part)), {name: part})])
            done += len(part)
        if done < total:
            raise _miscount(name, f"{done:,}", total)

    def drop_field(self, name: str) -> None:
        stored_name = self._name_in_base(name)
        self.is_torn = True
        self._intake.drop(name)
        self._move_classes(name, None)
        if stored_name is not None:
            self.renamed.pop(stored_name, None)
            self.dropped.append(stored_name)
        self.is_torn = False

    def rename_field(self, old: str, new: str) -> None:
        stored_name = self._name_in_base(old)
        check_field_name(new)
        if new == old:
            return
        if self._intake.knows(new):
            raise SchemaError(f"There is a field {new!r} already. Use another name, or drop_field first.")
        self.is_torn = True
        self._intake.rename(old, new)
        self._move_classes(old, new)
        if stored_name == new:
            del self.renamed[new]
        elif stored_name is not None:
            self.renamed[stored_name] = new
        self.is_torn = False

    def _move_classes(self, old: str, new: str | None) -> None:
        fields = {old, *self._intake.known_names()} - {new}
        for path in [path for path in self.classes if labels.field_of(path, fields) == old]:
            names = self.classes.pop(path)
            if new is not None:
                self.classes[new + path.removeprefix(old)] = names

    def _name_in_base(self, name: str) -> str | None:
        """What a field that the writer knows is called in the base, if it is from there."""
        if not isinstance(name, str) or not self._intake.knows(name):
            raise unknown_field(name, self._intake.known_names())
        for stored_name in self.base.snapshot.manifest.fields:
            if stored_name not in self.dropped and self.renamed.get(stored_name, stored_name) == name:
                return stored_name
        return None

    def _check_free(self, keys: list[str], stored_keys: list[bytes]) -> None:
        """Refuse at once the repeats that are cheap to see. The commit finds the rest."""
        if not self._unique:
            return
        looks_in_base = len(self.base) and not self.base.snapshot.storage.remote
        seen = set()
        for key, stored_key in zip(keys, stored_keys, strict=True):
            places = self.pending.recent_places(stored_key)
            if looks_in_base:
                places = places + lookup.find(self.base, key)
            if stored_key in seen or self._not_deleted(places):
                raise taken(key)
            seen.add(stored_key)

    def _places_of(self, ids: lookup.Ids) -> Ints:
        """Where these samples are. One that this writer has deleted is unknown by id."""
        places, keys = lookup.split_ids(self.origin, ids, masks=True)
        if self.origin is not self.base:
            by_position = (places >= 0).nonzero()[0]
            numbers = self.origin.snapshot.numbers_of(places[by_position])
            places[by_position] = self.base.snapshot.positions_of(numbers)
        if keys:
            wanted = list(keys.values())
            in_base = lookup.confirm(self.base, wanted, lookup.candidates(self.base, wanted))
            places[list(keys)] = list(map(self._place_of, wanted, in_base))
        return places

    def _place_of(self, key: str, in_base: list[int]) -> int:
        stored_key = lookup.stored_key(key)
        places = self._not_deleted(in_base + self.pending.recent_places(stored_key))
        if self.pending.has_forgotten and not (places and self._unique):
            self.is_torn = True
            self.pending.store_forgotten()
            self.is_torn = False
            places += self._not_deleted(self.pending.older_places(stored_key))
        if not places:
            raise lookup.unknown_key(self.base, key)
        if len(places) > 1:
            raise lookup.ambiguous_key(key, len(places))
        return places[0]

    def _not_deleted(self, places: list[int]) -> list[int]:
        if not places or not self.pending.has_deletes:
            return places
        array = np.array(places)
        return array[~self.pending.are_deleted(array)].tolist()


def _as_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The ids and the fields, without the other names that readers add to a sample."""
    return {
        name: as_column(name, values)
        for name, values in columns.items()
        if name == KEY or name not in RESERVED_FIELDS
    }


def _with_ids_of_index(columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """Columns that are indexed by id are put in one order, and give the ids if no column does."""
    series = {name: values for name, values in columns.items() if by_id.is_pandas(values)}
    indexed = [values for values in series.values() if by_id.labels_of(values) is not None]
    # The columns of one frame are in step with each other, whatever their index.
    shared = next(iter(series.values())).index if series and len(series) == len(columns) else None
    if shared is not None and not all(shared.equals(values.index) for values in series.values()):
        shared = None
    if not indexed:
        for name, values in series.items():
            by_id.check_in_order(f"the values for {name!r}", values, shared)
        return columns
    labels = by_id.labels_of(indexed[0])
    assert labels is not None
    keys = columns.get(KEY)
    if keys is None and any(map(by_id.says_ids, indexed)):
        columns = {**columns, KEY: labels}
    elif keys is not None:
        # A Series of ids may hold new ones, under an index of the old ones.
        given = by_id.labels_of(keys) or as_column(KEY, keys)
        if shared is None or not set(labels).isdisjoint(given):
            labels = list(given)
    for name, values in columns.items():
        if by_id.is_pandas(values) and len(values) != len(labels):
            raise SchemaError(f"Field {name!r} has {len(values):,} values for {len(labels):,} samples.")
    return {name: by_id.in_order_of(labels, name, values) for name, values in columns.items()}


def _in_parts(name: str, values: Any, total: int) -> Iterator[Any]:
    """A whole field's values, so few at a time that an array on disk or a generator takes little memory."""
    is_stream = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
    if hasattr(values, "ndim") or not is_stream:
        values = as_column(name, values)
    if hasattr(values, "ndim") and len(values) == total:
        value_bytes = max(getattr(values[:1], "nbytes", 1), 1)
        step = max(thresholds.STEP_BYTES // value_bytes, 1)
        return (values[start : start + step] for start in range(0, total, step))
    iterator = iter(values)
    return iter(lambda: list(islice(iterator, _FILLED_AT_ONCE)), [])


def _miscount(name: str, given: str, total: int) -> SchemaError:
    return SchemaError(
        f"Field {name!r} has {given} values for {total:,} samples. Give one for each; None is absent."
    )
