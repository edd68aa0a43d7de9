"""Reading each sample's `cost`, `bucket_by`, `weights` or `balance_by` from one column, without its media."""

from __future__ import annotations

import json
import math
from collections.abc import Hashable, Iterator, Mapping
from itertools import chain, pairwise
from numbers import Real
from typing import Any

import numpy as np
import xxhash

from chunkstore.api.dataset import Dataset, selection_of, title_of
from chunkstore.codecs.kinds import format_of, is_document
from chunkstore.errors import CorruptionError, DecodeError, UsageError
from chunkstore.loading.sources import Sources
from chunkstore.read import by_id
from chunkstore.threads import ordered_map

# An outage of the store is no sample's fault, and replacing through it would differ from run to run.
SAMPLE_ERRORS = (CorruptionError, DecodeError)

_OF_NUMBERS = ("cost", "weights")
_REMOTE_SHAPES_AT_ONCE = 32
_READ_AT_ONCE = 16384
# No number or label is this long, so a byte field whose values are holds media.
_LONGEST_LABEL = 1024
_SHAPES_OF_SIZES = ((1,), (2,), (3,), (4,))


class _Unreadable:
    """Stands for a damaged value. Each is a bucket of its own."""


class _Column:
    """A field of one dataset, selected or not, or a key inside its JSON.

    An array or a list costs its length. An array's bucket is its shape, unless it holds a size itself.
    """

    def __init__(self, dataset: Dataset, argument: str, name: str) -> None:
        self._dataset = dataset.decode(None, audio=None)
        self._argument = argument
        fields = dataset.fields
        self._name = name
        self._path: list[str] = []
        while self._name not in fields and "." in self._name:
            self._name, _, key = self._name.rpartition(".")
            self._path.insert(0, key)
        if self._name not in fields:
            raise UsageError(
                f"{argument}={name!r} is no field of {title_of(dataset)}, nor a key in one. "
                f"Its fields are {', '.join(map(repr, fields))}."
            )
        info = fields[self._name]
        self._field = selection_of(dataset).stored_field(self._name)
        self.stamp = (self._field.id, self._field.updated)
        low, high, dtype = info.min_shape, info.max_shape, info.dtype
        # Where only the first axis varies, a value's size tells its length.
        self._item_bytes = 0
        if dtype is not None and low and high and low[1:] == high[1:] and argument == "cost":
            self._item_bytes = dtype.itemsize * math.prod(low[1:])
        is_size = dtype is not None and dtype.kind in "iu" and low == high and low in _SHAPES_OF_SIZES
        is_array = format_of(self._field) == "npy"
        self._goes_by_shape = is_array and (argument == "cost" or (argument == "bucket_by" and not is_size))
        has_keys = is_document(self._field)
        if self._path and not has_keys:
            raise UsageError(f"{argument}={name!r} names a key, but field {self._name!r} is not JSON.")
        if info.nbytes > _LONGEST_LABEL * info.length and not has_keys and not self._goes_by_shape:
            raise UsageError(
                f"{argument}={name!r} would read the whole of a large field. Name a number, a label or a "
                "JSON key, which derive can add, or give one value for each sample."
            )

    def read(self, positions: np.ndarray) -> list[Any]:
        """`None` stands for an absent value."""
        field = self._dataset.field(self._name)
        if self._item_bytes:
            return [
                size // self._item_bytes if size >= 0 else None for size in field.sizes(positions).tolist()
            ]
        if self._goes_by_shape:
            shapes = self._shapes(positions)
            return [shape[0] if shape else None for shape in shapes] if self._argument == "cost" else shapes
        values = field.values(positions)
        for key in self._path:
            values = [value.get(key) if isinstance(value, Mapping) else None for value in values]
        if self._argument == "cost":
            return [len(value) if isinstance(value, list) else value for value in values]
        return values

    def _shapes(self, positions: np.ndarray) -> list[Any]:
        if self._field.dtype:
            view = selection_of(self._dataset)
            return view.snapshot.shapes(view.positions_at(positions), self._field)
        field = self._dataset.field(self._name)
        present = zip(positions.tolist(), (field.sizes(positions) >= 0).tolist(), strict=True)
        threads = _REMOTE_SHAPES_AT_ONCE if self._dataset.remote else 0
        return list(ordered_map(lambda own: field.shape(own[0]) if own[1] else None, present, threads))


class Measure:
    """The value that an argument of the loader gives each row.

    Unless `on_error` is to raise, a value that cannot be read puts its sample in a batch of its own.
    """

    def __init__(self, argument: str, given: Any, mix: Sources, on_error: str = "raise") -> None:
        self._argument = argument
        self._mix = mix
        self._tolerates_damage = on_error != "raise"
        self._has_values = False
        self._numbers: np.ndarray | None = None
        self._columns: dict[int, _Column] = {}
        if not isinstance(given, str):
            self._numbers = self._as_numbers(given)
            self.identity = f"values, {xxhash.xxh3_64_hexdigest(self._numbers.data)}"
            return
        self.identity = given
        for number, source in enumerate(mix.sources):
            if mix.counts[number] and not isinstance(source.dataset, Dataset):
                raise UsageError(
                    f"{argument}={given!r} names a field, but packed rows have none. Leave it out."
                )
            if mix.counts[number]:
                self._columns[number] = _Column(source.stored, argument, given)

    @property
    def stamps(self) -> list[tuple[int, int]]:
        """They change when a field that it reads is edited."""
        return [column.stamp for column in self._columns.values()]

    def costs(self, rows: np.ndarray) -> np.ndarray:
        """Floats, with infinity for a damaged value."""
        if self._numbers is not None:
            return self._numbers[rows]
        values = self._read(rows)
        costs = np.array(list(map(_as_cost, values)))
        for place in np.flatnonzero(np.isnan(costs))[:1].tolist():
            raise self._no_number(f"{self._argument}={self.identity!r}", int(rows[place]), values[place])
        return costs

    def check_within(self, max_cost: float, rows: np.ndarray, costs: np.ndarray) -> None:
        over = np.flatnonzero((costs > max_cost) & (costs < np.inf))
        if len(over):
            dearest = over[costs[over].argmax()]
            raise UsageError(
                f"Sample {self._mix.key(int(rows[dearest]))!r} costs {costs[dearest]:g}, so no batch of "
                f"max_cost={max_cost:g} can hold it; {len(over):,} of {len(rows):,} that were read are so. "
                "Raise max_cost, check its unit, or leave such samples out with where or filter. A run "
                "resumes after either with allow_changes=True."
            )

    def buckets(self, rows: np.ndarray, numbers: dict[Hashable, int] | None = None) -> np.ndarray:
        """Numbers that are equal where the values are. Those of two calls compare if they share `numbers`."""
        if self._numbers is not None:
            return self._numbers[rows]
        values = self._read(rows)
        if not self._has_values:
            everything = chain(values, chain.from_iterable(map(self._read, self.used_rows())))
            if all(value is None for value in everything):
                raise UsageError(
                    f"{self._argument}={self.identity!r} is missing in every sample. Check the name."
                )
            self._has_values = True
        return _number_distinct(values, {} if numbers is None else numbers)

    def used_rows(self) -> Iterator[np.ndarray]:
        """The rows of the sources that give any, some at a time."""
        for count, (first, last) in zip(self._mix.counts, pairwise(self._mix.first_rows), strict=True):
            for start in range(first, last if count else first, _READ_AT_ONCE):
                yield np.arange(start, min(start + _READ_AT_ONCE, last))

    def _no_number(self, what: str, row: int, value: Any) -> UsageError:
        found = "missing" if value is None else f"{value!r:.60}"
        return UsageError(
            f"{what} must be a number, 0 or more, but for sample {self._mix.key(row)!r} it is {found}. "
            "Mend such samples, or leave them out with filter or subset."
        )

    def _as_numbers(self, given: Any) -> np.ndarray:
        argument = self._argument
        wanted = self._mix.first_rows[-1]
        if not hasattr(given, "__len__") or isinstance(given, Mapping | bytes | set):
            raise UsageError(
                f"{argument} must be a field, a JSON key such as 'json.duration', or one value for "
                f"each sample; not {given!r:.60}."
            )
        if by_id.labels_of(given) is None:
            by_id.check_in_order(argument, given)
        else:
            keys = [key for source in self._mix.sources for key in source.stored.keys()]  # noqa: SIM118
            given = by_id.in_order_of(keys, argument, given)
        if len(given) != wanted:
            raise UsageError(
                f"{argument} has {len(given):,} values, but there are {wanted:,} samples. Give one for "
                "each; for a mix, those of its datasets one after another."
            )
        if argument not in _OF_NUMBERS:
            return _number_distinct(given.tolist() if hasattr(given, "tolist") else given, {})
        try:
            costs = np.asarray(given).astype("<f8").reshape(wanted)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{argument} must hold one number for each sample: {error}.") from None
        for row in np.flatnonzero(~np.isfinite(costs) | (costs < 0))[:1].tolist():
            raise self._no_number(f"{argument}[{row}]", row, float(costs[row]))
        return costs

    def _read(self, rows: np.ndarray) -> list[Any]:
        # A column is read fastest in its own order.
        ascending, places = np.unique(rows, return_inverse=True)
        values = self._mix.gather(ascending, self._read_column)
        return [values[place] for place in places.tolist()]

    def _read_column(self, number: int, positions: np.ndarray) -> list[Any]:
        try:
            return self._columns[number].read(positions)
        except SAMPLE_ERRORS:
            if not self._tolerates_damage:
                raise
        if len(positions) == 1:
            return [_Unreadable()]
        first, second = np.array_split(positions, 2)
        return self._read_column(number, first) + self._read_column(number, second)


def _as_cost(value: Any) -> float:
    """NaN if it is no cost."""
    if isinstance(value, _Unreadable):
        return math.inf
    if not isinstance(value, float | int | str | bytes | Real):
        return math.nan
    try:
        cost = float(value)
    except (ValueError, OverflowError):
        return math.nan
    return cost if 0 <= cost < math.inf else math.nan


def _number_distinct(values: Any, numbers: dict[Hashable, int]) -> np.ndarray:
    return np.array([numbers.setdefault(_hashable(value), len(numbers)) for value in values], "<i8")


def _hashable(value: Any) -> Hashable:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True, default=repr)
    if isinstance(value, float) and math.isnan(value):
        return None
    return value
