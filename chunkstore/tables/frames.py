"""A dataset as a pandas frame."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from chunkstore.codecs.decoding import Decoder
from chunkstore.codecs.extensions import DOCUMENTS
from chunkstore.codecs.kinds import format_of, type_of_field
from chunkstore.errors import SchemaError
from chunkstore.format.manifest import KEY, KEY_FIELD, Field
from chunkstore.read.passes import cut_batches, read_ahead
from chunkstore.read.selection import Selection, decode_values

if TYPE_CHECKING:
    import pandas as pd

Path = tuple[Any, ...]

_TABULAR = ("int", "text", *DOCUMENTS)
"""A table is for labels, captions and metadata, so these are decoded even if the view does not decode."""


def to_frame(selection: Selection, flatten: bool) -> pd.DataFrame:
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("to_pandas needs pandas. Install it with: pip install pandas") from error

    keys = list(_stored_values(selection, KEY_FIELD))
    columns: dict[str, Any] = {}
    for field in selection.fields:
        values = _values(selection, field, keys)
        by_path = _spread(field.name, values) if flatten else {(field.name,): values}
        for path, cells in by_path.items():
            title = ".".join(map(str, path))
            if title in columns:
                raise SchemaError(
                    f"Two columns would be named {title!r}. Pass flatten=False, "
                    "or leave one out with fields=."
                )
            columns[title] = _column(cells)
    index = pd.Index(_column(keys), name=KEY)
    return pd.DataFrame(columns, copy=False, index=pd.RangeIndex(len(keys))).set_axis(index)


def _stored_values(selection: Selection, field: Field) -> Iterator[Any]:
    snapshot = selection.snapshot
    batches = cut_batches(snapshot, selection.rows, [field])
    for (values,) in read_ahead(lambda batch: snapshot.columns(batch, [field]), batches, snapshot.remote):
        yield from values


def _values(selection: Selection, field: Field, keys: list[str]) -> list[Any]:
    decode = selection.decoder_of(field)
    if selection.decoder is None and type_of_field(field).is_bytes and format_of(field) in _TABULAR:
        decode = Decoder().for_field(field.name)
    stored = list(_stored_values(selection, field))
    return decode_values(decode, stored, field.name, keys.__getitem__) if decode else stored


def _spread(name: str, values: list[Any]) -> dict[Path, list[Any]]:
    """A column for each path through the objects among `values`. Other values stay under the field's name."""
    if not any(isinstance(value, dict) for value in values):
        return {(name,): values}
    columns: dict[Path, list[Any]] = defaultdict(lambda: [None] * len(values))
    for row, value in enumerate(values):
        for path, leaf in _leaves((name,), value):
            columns[path][row] = leaf
    # A null where other samples have an object is no column of its own.
    parents = {path[:depth] for path in columns for depth in range(1, len(path))}
    return {
        path: cells
        for path, cells in columns.items()
        if path not in parents or any(cell is not None and not isinstance(cell, dict) for cell in cells)
    }


def _leaves(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves((*path, key), item)
    else:
        yield path, value


def _column(cells: list[Any]) -> pd.Series:
    """The cells in the narrowest column that holds them exactly: pandas would turn integers with gaps into
    floats.
    """
    import pandas as pd

    present = [cell for cell in cells if cell is not None]
    types = set(map(type, present))
    if types == {int, float} and all(type(cell) is float or abs(cell) <= 1 << 53 for cell in present):
        types = {float}
    only = types.pop() if len(types) == 1 else object
    try:
        if only is str or (present and all(isinstance(cell, datetime) for cell in present)):
            return pd.Series(cells)
        if only is float or issubclass(only, np.floating):
            return pd.Series([np.nan if cell is None else cell for cell in cells], dtype=only)
        if issubclass(only, int | np.integer | np.bool_):
            numbers = np.array([0 if cell is None else cell for cell in cells], dtype=only)
            if len(present) == len(cells):
                return pd.Series(numbers)
            masked = pd.arrays.BooleanArray if numbers.dtype == bool else pd.arrays.IntegerArray
            return pd.Series(masked(numbers, np.array([cell is None for cell in cells])))
    except (OverflowError, UnicodeEncodeError):
        pass  # Integers past 64 bits, and text that is not Unicode, stay Python objects.
    return pd.Series(np.fromiter(cells, dtype=object, count=len(cells)), dtype=object)
