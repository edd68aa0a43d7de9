"""The one rule for a pandas `Series` or frame, and masks with nulls. It does not import pandas.

Rows go by their index if that holds ids, and in order if it counts from 0. Any other index is refused, since
the rows may have been sorted or filtered, and nothing tells which samples they are for.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkstore.errors import AmbiguousKeyError, UnknownKeyError, UsageError
from chunkstore.format.manifest import KEY


def is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def labels_of(value: Any) -> list[str] | None:
    """The index of a `Series` or a frame, if it is text. They are ids if it says so, or if any is one."""
    if not is_pandas(value):
        return None
    is_text = value.index.inferred_type == "string"
    if not is_text and not says_ids(value):
        return None
    labels = value.index.tolist()
    for label in () if is_text else labels:
        if not isinstance(label, str):
            raise not_an_id("the index", label)
    return labels


def index_columns(frame: Any) -> dict[str, Any]:
    """A frame's index as columns, unless it only numbers the rows. Text with no name is the ids."""
    index = frame.index
    if index.nlevels == 1 and not index.name:
        if labels_of(frame) is not None:
            if KEY not in frame.columns:
                return {KEY: index.to_series()}
            index = index.rename(KEY)
        elif index.inferred_type in ("integer", "empty"):
            return {}
    columns: dict[str, Any] = {}
    for level, name in enumerate(index.names):
        values = index.get_level_values(level)
        if name:
            named = values.to_series(index=index)
            other = frame[name] if name in frame.columns else columns.setdefault(name, named)
            if not named.astype(object).equals(other.astype(object)):
                raise UsageError(
                    f"The frame has two columns or index levels named {name!r}, with different values. "
                    "Rename one, or leave the index out with reset_index(drop=True)."
                )
        elif len(values) and values.inferred_type != "integer":
            raise UsageError(
                f"The frame's index holds values such as {values[0]!r:.60}, but has no name to store them "
                "under. Name it with rename_axis, or leave it out with reset_index(drop=True)."
            )
    return columns


def not_an_id(where: str, value: Any) -> UsageError:
    return UsageError(
        f"An id is a str, but {where} has {value!r:.60}. Read ids as text, as in "
        f"read_csv(path, dtype={{{KEY!r}: str}}). For positions, pass .to_numpy()."
    )


def check_in_order(what: str, value: Any, samples: Any = None) -> None:
    """Refuse rows that are not indexed by id, unless their index shows that they are in order.

    It does if it counts from 0, or if it equals `samples`: the labels or positions that name their samples.
    """
    if not is_pandas(value):
        return
    labels = value.index.to_numpy()
    if np.array_equal(labels, np.arange(len(labels))):
        return
    if samples is not None and np.array_equal(labels, np.asarray(samples)):
        return
    raise UsageError(
        f"The index of {what} is neither the samples' ids nor 0, 1, 2 and so on, so the rows may be in "
        f"another order than the samples. Index them by id, as with set_index({KEY!r}); or pass .to_numpy() "
        "to take them in the order that they have."
    )


def says_ids(value: Any) -> bool:
    """Whether its index has the name that `to_pandas` gives it."""
    return is_pandas(value) and value.index.name == KEY


def in_order_of(keys: Sequence[str], name: str, value: Any, samples: Any = None) -> Any:
    """The values of a field for these ids, in their order. `samples` is as for `check_in_order`."""
    labels = labels_of(value)
    if labels == list(keys):
        return value
    rows = {label: row for row, label in enumerate(labels or ())}
    if not says_ids(value) and not any(key in rows for key in keys):
        check_in_order(f"the values for {name!r}", value, samples)
        return value
    repeated = set(value.index[value.index.duplicated()])
    for key in keys:
        if key in repeated:
            raise repeated_label(key)
        if key not in rows:
            raise UnknownKeyError(
                f"The values for {name!r} are indexed by id, and have none for {key!r}. Give one, or leave "
                "that sample out."
            )
    return value.iloc[[rows[key] for key in keys]]


def repeated_label(key: str) -> AmbiguousKeyError:
    return AmbiguousKeyError(
        f"The index has the id {key!r} more than once, so its rows cannot be matched with samples. To go "
        "by position, pass .to_numpy()."
    )


def is_masked_array(value: Any) -> bool:
    # Naming `np.ma` imports it, which takes as long as reading a batch.
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


def as_mask(items: Any) -> np.ndarray | None:
    """Booleans among which there may be nulls, as a plain mask; `None` if the items are anything else."""
    if is_masked_array(items):
        return items.filled(False) if items.dtype == bool else None
    values = np.asarray(items) if hasattr(items, "__array__") else items
    if isinstance(values, np.ndarray):
        if values.dtype == bool:
            return values
        if values.dtype != object or values.ndim != 1:
            return None
    is_typed = str(getattr(items, "dtype", getattr(items, "type", ""))).lower().startswith("bool")
    verdicts = []
    for value in values:
        if isinstance(value, bool | np.bool_):
            is_typed = True
            verdicts.append(bool(value))
        elif _is_null(value):
            verdicts.append(False)
        else:
            return None
    return np.array(verdicts, bool) if is_typed else None


def _is_null(value: Any) -> bool:
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or value is getattr(sys.modules.get("pandas"), "NA", None)
