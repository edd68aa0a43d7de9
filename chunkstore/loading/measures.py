"""Reading each sample's `cost` or `bucket_by` from one column, without its media."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import xxhash

from chunkstore.api.dataset import Dataset, title_of
from chunkstore.codecs.extensions import FORMATS, split_extension
from chunkstore.errors import CorruptionError, DecodeError, UsageError
from chunkstore.loading.sources import Sources
from chunkstore.read import by_id
from chunkstore.threads import ordered_map

# An outage of the store is no sample's fault, and replacing through it would differ from run to run.
SAMPLE_ERRORS = (CorruptionError, DecodeError)

_REMOTE_SHAPES_AT_ONCE = 32
# No number or label is this long, so a byte field whose values are holds media.
_LONGEST_LABEL = 1024


class _Unreadable:
    """Stands for a damaged value. Each is a bucket of its own."""


class _Column:
    """A field of one dataset, selected or not, or a key inside its JSON."""

    def __init__(self, dataset: Dataset, argument: str, name: str) -> None:
        self._dataset = dataset.decode(None, audio=None)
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
        self._info = fields[self._name]
        form = None
        if self._info.kind == "bytes":
            form = FORMATS.get(split_extension(self._name.lower().removesuffix(".gz"))[1])
        is_array = self._info.kind == "array" or form == "npy"
        self._gives_lengths = argument == "cost" and is_array
        # Where only the first axis varies, a value's size tells its length.
        low, high, dtype = self._info.min_shape, self._info.max_shape, self._info.dtype
        self._item_bytes = 0
        if dtype is not None and low and high and low[1:] == high[1:]:
            self._item_bytes = dtype.itemsize * math.prod(low[1:])
        has_keys = self._info.kind == "json" or form in ("json", "msgpack")
        if self._path and not has_keys:
            raise UsageError(f"{argument}={name!r} names a key, but field {self._name!r} is not JSON.")
        is_long = self._info.nbytes > _LONGEST_LABEL * self._info.length
        if is_long and not has_keys and not self._gives_lengths:
            raise UsageError(
                f"{argument}={name!r} would read the whole of a large field. Name a number, a label or a "
                f"JSON key, or give one value for each sample, such as ds.field({name!r}).sizes()."
            )

    def read(self, positions: np.ndarray) -> list[Any]:
        """`None` stands for an absent value."""
        if self._gives_lengths:
            return self._lengths(positions)
        values = self._dataset.field(self._name).values(positions)
        for key in self._path:
            values = [value.get(key) if isinstance(value, Mapping) else None for value in values]
        return values

    def _lengths(self, positions: np.ndarray) -> list[Any]:
        field = self._dataset.field(self._name)
        sizes = field.sizes(positions).tolist()
        if self._item_bytes:
            return [size // self._item_bytes if size >= 0 else None for size in sizes]

        def length(index: int) -> int | None:
            shape = field.shape(int(positions[index])) if sizes[index] >= 0 else ()
            return shape[0] if shape else None

        threads = _REMOTE_SHAPES_AT_ONCE if self._dataset.remote else 0
        return list(ordered_map(length, range(len(sizes)), threads))


class Measure:
    """The value that the argument `cost` or `bucket_by` gives each row.

    Unless `on_error` is to raise, a value that cannot be read puts its sample in a batch of its own.
    """

    def __init__(self, argument: str, given: Any, mix: Sources, on_error: str) -> None:
        self._argument = argument
        self._mix = mix
        self._tolerates_damage = on_error != "raise"
        self._has_warned = False
        self._numbers: np.ndarray | None = None
        self._columns: dict[int, _Column] = {}
        if isinstance(given, str):
            self.identity = given
            for number, source in enumerate(mix.sources):
                if mix.counts[number]:
                    self._columns[number] = _Column(source.dataset, argument, given)
        else:
            self._numbers = self._as_numbers(given)
            self.identity = f"values, {xxhash.xxh3_64_hexdigest(self._numbers.data)}"

    def costs(self, rows: np.ndarray) -> np.ndarray:
        """Floats, with infinity for a damaged value."""
        if self._numbers is not None:
            return self._numbers[rows]
        costs = np.array(list(map(_as_cost, self._read(rows))))
        invalid = rows[np.isnan(costs)]
        if len(invalid):
            (value,) = self._read(invalid[:1])
            (key,) = self._mix.keys(invalid[:1])
            found = "missing" if value is None else f"{value!r:.60}"
            raise UsageError(
                f"cost={self.identity!r} must be a number, 0 or more, but for sample {key!r} "
                f"it is {found}. Mend such samples, or leave them out with filter or subset."
            )
        return costs

    def buckets(self, rows: np.ndarray) -> np.ndarray:
        """Numbers that are equal where the values are. Those of two calls do not compare."""
        if self._numbers is not None:
            return self._numbers[rows]
        values = self._read(rows)
        if not self._has_warned and all(value is None for value in values):
            self._has_warned = True
            warnings.warn(
                f"bucket_by={self.identity!r} is missing in all of {len(rows):,} samples, so they are "
                "batched as one bucket. Check the name.",
                stacklevel=2,
            )
        return _number_distinct(values)

    def _as_numbers(self, given: Any) -> np.ndarray:
        wanted = self._mix.first_rows[-1]
        if not hasattr(given, "__len__") or isinstance(given, Mapping | bytes | set):
            raise UsageError(
                f"{self._argument} must be a field, a JSON key such as 'json.duration', or one value for "
                f"each sample; not {given!r:.60}."
            )
        if by_id.labels_of(given) is None:
            by_id.check_in_order(self._argument, given)
        else:
            keys = [key for source in self._mix.sources for key in source.dataset.keys()]  # noqa: SIM118
            given = by_id.in_order_of(keys, self._argument, given)
        if len(given) != wanted:
            raise UsageError(
                f"{self._argument} has {len(given):,} values, but there are {wanted:,} samples. Give one for "
                "each; for a mix, those of its datasets one after another."
            )
        if self._argument == "bucket_by":
            return _number_distinct(given.tolist() if hasattr(given, "tolist") else given)
        try:
            costs = np.asarray(given).astype("<f8").reshape(wanted)
        except (TypeError, ValueError) as error:
            raise UsageError(f"cost must hold one number for each sample: {error}.") from None
        invalid = np.flatnonzero(~np.isfinite(costs) | (costs < 0))
        if len(invalid):
            raise UsageError(f"cost[{invalid[0]}] must be a number, 0 or more, not {costs[invalid[0]]}.")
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


def _number_distinct(values: Any) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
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
