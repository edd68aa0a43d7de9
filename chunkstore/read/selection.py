"""What a `Dataset` shows of a snapshot: which samples, which fields, and in what form."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from chunkstore.checks import suggest
from chunkstore.codecs.decoding import Decode, Decoder
from chunkstore.codecs.kinds import type_of_field
from chunkstore.errors import DecodeError, UnknownKeyError, UsageError
from chunkstore.format.manifest import KEY, KEY_FIELD, Field
from chunkstore.format.rows import Index, Ints, Position
from chunkstore.read.passes import Positions, as_array, cut_batches, pick_rows, read_ahead
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.mapping import keep_freed_memory

Sample = dict[str, Any]
Alternatives = dict[str, tuple[str, ...]]
"""For each name that samples get, the stored fields that may give its value, the best first."""

_BULK_FROM = 16
"""Values that are not mapped are read by plans in bulk, once a batch has this many."""
_FIRST_WINDOW = 16
_MAX_WINDOW = 1024
_WINDOW_BYTES = 16 << 20
_LARGE_BATCH = 256 << 10
_LISTED_FIELDS = 20


def unknown_field(name: object, known: Sequence[str]) -> UnknownKeyError:
    lower = str(name).lower()
    if lower != name and lower in known:
        return UnknownKeyError(f"There is no field {name!r}. An import lower-cases fields: use {lower!r}.")
    near = suggest(name, known)
    if near:
        return UnknownKeyError(f"There is no field {name!r}. Did you mean {near!r}?")
    listed = ", ".join(map(repr, known[:_LISTED_FIELDS])) or "none"
    if len(known) > _LISTED_FIELDS:
        listed += ", ..."
    return UnknownKeyError(f"There is no field {name!r}. The fields are: {listed}.")


def decode_value(decode: Decode, data: bytes, field: str, key: str) -> Any:
    try:
        return decode(data)
    except Exception as error:
        raise DecodeError(
            f"Cannot decode field {field!r} of sample {key!r}: {error or repr(error)}. Mend the sample, or "
            f"pass decoders={{{field!r}: None}} to get its bytes."
        ) from error


def decode_values(decode: Decode, values: list[Any], field: str, key_at: Callable[[int], str]) -> list[Any]:
    """Decode in place all that are not `None`. `key_at` gives the id at a place, for an error."""
    for place, data in enumerate(values):
        if data is not None:
            try:
                values[place] = decode(data)
            except Exception:
                values[place] = decode_value(decode, data, field, key_at(place))
    return values


class Criterion(NamedTuple):
    """What `where` or `filter` has read to choose a view's samples."""

    fields: tuple[Field, ...]
    among: Positions | None = None
    """The samples that a subquery has read. Without one, each was chosen by its own values."""


class Selection:
    """It never changes: `but` makes another. `rows` has the position of each of its samples.

    `fields` are those that are read. Each comes under its own name, unless there are `alternatives`.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        rows: Positions,
        fields: tuple[Field, ...],
        decoder: Decoder | None = None,
        with_source: bool = False,
        alternatives: Alternatives | None = None,
        criteria: tuple[Criterion, ...] = (),
    ) -> None:
        self.snapshot = snapshot
        self.rows = rows
        self.fields = fields
        self.decoder = decoder
        self.with_source = with_source
        self.alternatives = alternatives
        self.criteria = criteria
        self.is_whole = isinstance(rows, range) and rows == range(len(snapshot))
        self.local_fields = snapshot.local.fields((KEY_FIELD, *fields)) if snapshot.local else ()
        """The id and the fields, as the local reader takes them."""
        self.decoders: dict[str, Decode] = {}
        for field in fields:
            decode = self.decoder_of(field)
            if decode:
                self.decoders[field.name] = decode
        self._is_mapped = all(map(snapshot.maps, (KEY_FIELD, *fields)))
        self._sample_bytes = sum(field.nbytes for field in fields) // max(len(snapshot), 1)
        self._sorted: tuple[Ints | None, Ints] | None = None

    @classmethod
    def whole(cls, snapshot: Snapshot) -> Selection:
        return cls(snapshot, range(len(snapshot)), snapshot.manifest.schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, tuple(self._arguments().values())

    def __len__(self) -> int:
        return len(self.rows)

    def but(self, **changes: Any) -> Selection:
        return Selection(**(self._arguments() | changes))

    def chosen(self, indexes: Ints, criterion: Criterion) -> Selection:
        """The samples at these indexes, which remember what chose them."""
        return self.but(rows=self.positions_at(indexes), criteria=(*self.criteria, criterion))

    @property
    def names(self) -> Alternatives:
        """What a sample may have besides its id, and where from."""
        return self.alternatives or {field.name: (field.name,) for field in self.fields}

    def named(self, names: Alternatives) -> Selection:
        """The same samples, with only these."""
        stored = dict.fromkeys(name for options in names.values() for name in options)
        is_plain = all(options == (name,) for name, options in names.items())
        fields = tuple(map(self.stored_field, stored))
        return self.but(fields=fields, alternatives=None if is_plain else names)

    def select(self, texts: Iterable[str], among_stored: bool = False) -> Selection:
        """Each text is a name, or names with `;` between them, of which one at least must exist."""
        known = self.names
        if among_stored:
            known = {name: (name,) for name in self.snapshot.manifest.fields} | known
        names: Alternatives = {}
        for text in texts:
            if not isinstance(text, str):
                raise UsageError(
                    f"Give each field as an argument, as in select('jpg', 'cls'); not {text!r:.60}."
                )
            if text == KEY:
                continue
            parts = [text] if text in known else [part.strip() for part in text.split(";") if part.strip()]
            options = tuple(dict.fromkeys(option for part in parts for option in known.get(part, ())))
            if not options or (";" not in text and text not in known):
                raise unknown_field(text, list(known))
            if parts[0] == KEY or names.setdefault(parts[0], options) != options:
                raise UsageError(
                    f"Two things would have the name {parts[0]!r}. Put another first in {text!r}."
                )
        return self.named(names)

    def stored_field(self, name: str) -> Field:
        """A field of the version, whether or not it is selected."""
        known = self.snapshot.manifest.fields
        if name == KEY:
            return KEY_FIELD
        if not isinstance(name, str) or name not in known:
            raise unknown_field(name, list(known))
        return known[name]

    def decoder_of(self, field: Field) -> Decode | None:
        if self.decoder is None or not type_of_field(field).is_bytes:
            return None
        return self.decoder.for_field(field.name, field.media)

    def positions(self, start: int = 0, stop: int | None = None) -> Ints:
        return as_array(self.rows[start:stop])

    def position_at(self, index: Index) -> Position:
        return Position(int(self.rows[index]))

    def positions_at(self, indexes: Ints) -> Ints:
        return indexes if self.is_whole else pick_rows(self.rows, indexes)

    def indexes_of(self, position: int) -> list[int]:
        if isinstance(self.rows, range):
            return [self.rows.index(position)] if position in self.rows else []
        if self._sorted is None:
            self._sorted = _sort(self.rows)
        order, ordered = self._sorted
        low, high = ordered.searchsorted([position, position + 1]).tolist()
        if order is None:
            return list(range(low, high))
        return order[low:high].tolist()

    def sample_at(self, position: Position) -> Sample:
        """One sample, in the selection's form."""
        local = self.snapshot.local
        if local is None:
            (sample,) = self.read(np.array([position]))
        else:
            sample = local.sample(position, self.local_fields)
        return self.finish([sample], [position])[0]

    def read(self, positions: Ints) -> list[Sample]:
        """The samples as stored. `finish` gives them the selection's form."""
        if len(positions) * self._sample_bytes > _LARGE_BATCH:
            keep_freed_memory()
        local = self.snapshot.local
        if local is not None and (self._is_mapped or len(positions) < _BULK_FROM):
            return local.take(positions, self.local_fields)
        keys, *columns = self.snapshot.columns(positions, (KEY_FIELD, *self.fields))
        samples = [{KEY: key} for key in keys]
        for field, values in zip(self.fields, columns, strict=True):
            name = field.name
            for sample, value in zip(samples, values, strict=True):
                if value is not None:
                    sample[name] = value
        return samples

    def finish(self, samples: list[Sample], positions: Sequence[int] | Ints) -> list[Sample]:
        if self.with_source:
            samples = list(self._with_sources(samples, positions))
        if self.decoders or self.alternatives:
            samples = list(map(self._decoded, samples))
        return samples

    def ask_ahead(self, indexes: Ints) -> None:
        """Have a local disk start on samples that will be read soon. It neither waits for them nor fails."""
        local = self.snapshot.local
        if local is not None:
            local.ask_ahead(self.positions_at(indexes), self.local_fields)

    def batches(self) -> Iterator[Iterable[Sample]]:
        """All the samples, in order. A damaged one raises only when its turn comes, if it is mapped."""
        stored = self._mapped_batches() if self._is_mapped else self._planned_batches()
        for samples, positions in stored:
            if self.with_source:
                samples = self._with_sources(samples, as_array(positions))
            if self.decoders or self.alternatives:
                # A decoded batch may be far larger than the budget, so each sample is decoded in its turn.
                samples = (self._decoded(dict(sample)) for sample in samples)
            yield samples

    def _arguments(self) -> dict[str, Any]:
        return {
            "snapshot": self.snapshot,
            "rows": self.rows,
            "fields": self.fields,
            "decoder": self.decoder,
            "with_source": self.with_source,
            "alternatives": self.alternatives,
            "criteria": self.criteria,
        }

    def _mapped_batches(self) -> Iterator[tuple[Iterable[Sample], Positions]]:
        local = self.snapshot.local
        assert local is not None
        largest = min(_WINDOW_BYTES // (self._sample_bytes + 1) + 1, _MAX_WINDOW)
        size = min(_FIRST_WINDOW, largest)
        start = 0
        while start < len(self.rows):
            positions = self.rows[start : start + size]
            yield local.iterate(as_array(positions), self.local_fields), positions
            start += size
            size = min(2 * size, largest)

    def _planned_batches(self) -> Iterator[tuple[Iterable[Sample], Positions]]:
        batches = cut_batches(self.snapshot, self.rows, self.fields)
        return read_ahead(lambda batch: (self.read(batch), batch), batches, self.snapshot.remote)

    def _with_sources(self, samples: Iterable[Sample], positions: Sequence[int] | Ints) -> Iterator[Sample]:
        names = self.snapshot.source_names(np.asarray(positions, np.int64))
        for sample, name in zip(samples, names, strict=True):
            yield sample if name is None else sample | {"__url__": name}

    def _decoded(self, sample: Sample) -> Sample:
        if self.alternatives:
            return self._chosen(sample, self.alternatives)
        for name, decode in self.decoders.items():
            if name in sample:
                sample[name] = decode_value(decode, sample[name], name, sample[KEY])
        return sample

    def _chosen(self, stored: Sample, alternatives: Alternatives) -> Sample:
        sample = {KEY: stored[KEY]}
        for name, options in alternatives.items():
            found = next((option for option in options if option in stored), None)
            if found in self.decoders:
                sample[name] = decode_value(self.decoders[found], stored[found], found, stored[KEY])
            elif found is not None:
                sample[name] = stored[found]
        if self.with_source and "__url__" in stored:
            sample["__url__"] = stored["__url__"]
        return sample


def _sort(positions: Ints) -> tuple[Ints | None, Ints]:
    """The order that sorts them, or `None` if they are sorted already; and the sorted positions."""
    if (positions[1:] >= positions[:-1]).all():
        return None, positions
    order = positions.argsort(kind="stable")
    return order, positions[order]
