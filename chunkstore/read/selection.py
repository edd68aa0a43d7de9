"""What a `Dataset` shows of a snapshot: which samples, which fields, and in what form.

An *index* counts the samples of a view, and a *position* those of the whole version.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from functools import cached_property
from mmap import PAGESIZE
from typing import Any

import numpy as np

from chunkstore.codecs.decoding import Decode, Decoder
from chunkstore.errors import DecodeError, UnknownKeyError
from chunkstore.format.manifest import KEY, KEY_FIELD, Field
from chunkstore.format.names import LATEST
from chunkstore.format.rows import Ints
from chunkstore.read.batches import Positions, as_array, cut_batches, pick_rows, read_ahead
from chunkstore.read.row_reader import Sample
from chunkstore.read.scans import Parts, scan
from chunkstore.read.single import SingleReader
from chunkstore.read.snapshot import Snapshot

_BULK_FROM = 16
_LAZY_AT_ONCE = 1024


def unknown_field(name: object, known: Sequence[str]) -> UnknownKeyError:
    near = get_close_matches(str(name), known, 1)
    listed = ", ".join(map(repr, known[:20])) + ", ..." * (len(known) > 20)
    hint = f"Did you mean {near[0]!r}?" if near else f"The fields are: {listed or 'none'}."
    return UnknownKeyError(f"There is no field {name!r}. {hint}")


def decode_value(decode: Decode, data: bytes, field: str, key: str) -> Any:
    try:
        return decode(data)
    except Exception as error:
        raise DecodeError(
            f"Cannot decode field {field!r} of sample {key!r}: {error or repr(error)}. Mend the sample, or "
            f"pass decoders={{{field!r}: None}} to get its bytes."
        ) from error


@dataclass(frozen=True, eq=False)
class Selection:
    snapshot: Snapshot
    rows: Positions
    fields: tuple[Field, ...]
    decoder: Decoder | None = None
    with_source: bool = False

    @classmethod
    def whole(cls, snapshot: Snapshot) -> Selection:
        return cls(snapshot, range(len(snapshot)), snapshot.manifest.schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, tuple(getattr(self, field.name) for field in fields(self))

    def __len__(self) -> int:
        return len(self.rows)

    def but(self, **changes: Any) -> Selection:
        view = replace(self, **changes)
        if "fields" not in changes and "snapshot" not in changes:
            view.__dict__["single"] = self.single
        return view

    def stored_field(self, name: str) -> Field:
        known = self.snapshot.manifest.fields
        if name == KEY:
            return KEY_FIELD
        if not isinstance(name, str) or name not in known:
            raise unknown_field(name, list(known))
        return known[name]

    @cached_property
    def is_whole(self) -> bool:
        return isinstance(self.rows, range) and self.rows == range(len(self.snapshot))

    @cached_property
    def single(self) -> SingleReader | None:
        return None if self.snapshot.storage.remote else SingleReader(self.snapshot, self.fields)

    @cached_property
    def _is_resident(self) -> bool:
        """Whether values are slices of memory, so that reading them one by one costs no more than in bulk."""
        storage = self.snapshot.storage
        return (
            self.snapshot.fetcher.memory_map
            and storage.mappable_path(LATEST) is not None
            and not any(field.compression or field.chunk_size % PAGESIZE for field in self.fields)
        )

    @cached_property
    def decoders(self) -> list[tuple[str, Decode]]:
        return [(field.name, decode) for field in self.fields if (decode := self.decoder_of(field))]

    def decoder_of(self, field: Field) -> Decode | None:
        return self.decoder.for_field(field.name) if self.decoder and field.kind == "bytes" else None

    def positions(self, start: int = 0, stop: int | None = None) -> Ints:
        return as_array(self.rows[start:stop])

    def positions_at(self, indexes: Ints) -> Ints:
        return indexes if self.is_whole else pick_rows(self.rows, indexes)

    def indexes_of(self, position: int) -> list[int]:
        if isinstance(self.rows, range):
            return [self.rows.index(position)] if position in self.rows else []
        order, ordered = self._sorted
        low, high = ordered.searchsorted([position, position + 1]).tolist()
        return list(range(low, high)) if order is None else order[low:high].tolist()

    @cached_property
    def _sorted(self) -> tuple[Ints | None, Ints]:
        rows = as_array(self.rows)
        if (rows[1:] >= rows[:-1]).all():
            return None, rows
        order = rows.argsort(kind="stable")
        return order, rows[order]

    def read(self, positions: Ints) -> list[Sample]:
        """The samples as stored. `finish` gives them the view's form."""
        if self.single and (self._is_resident or len(positions) < _BULK_FROM):
            return self.single.take(positions)
        return self._read_bulk(positions)

    def _read_bulk(self, positions: Ints) -> list[Sample]:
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
            samples = list(map(_with_source, samples, self.snapshot.source_names(np.asarray(positions))))
        return list(map(self._decoded, samples)) if self.decoders else samples

    def _decoded(self, sample: Sample) -> Sample:
        for name, decode in self.decoders:
            if name in sample:
                sample[name] = decode_value(decode, sample[name], name, sample[KEY])
        return sample

    def _parts(self, rows: Positions) -> Parts:
        if self.single and self._is_resident:
            for start in range(0, len(rows), _LAZY_AT_ONCE):
                positions = as_array(rows[start : start + _LAZY_AT_ONCE]).tolist()
                yield map(self.single.get, positions), positions
        else:
            batches = cut_batches(self.snapshot, rows, self.fields)
            yield from read_ahead(lambda batch: (self.read(batch), batch), batches, not self.single)

    def batches(self) -> Iterator[Iterable[Sample]]:
        parts = (
            scan(self.snapshot, self.rows, self.fields, self._parts)
            if self.single
            else self._parts(self.rows)
        )
        for samples, positions in parts:
            if self.with_source:
                samples = map(_with_source, samples, self.snapshot.source_names(np.asarray(positions)))
            # A decoded batch may be far larger than the budget, so each sample is decoded in its turn.
            yield (self._decoded(dict(sample)) for sample in samples) if self.decoders else samples


def _with_source(sample: Sample, source: str | None) -> Sample:
    return sample if source is None else sample | {"__url__": source}
