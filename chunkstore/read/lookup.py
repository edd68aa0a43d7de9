"""Turns the ids and indexes that a caller gives into positions."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from chunkstore.errors import AmbiguousKeyError, UnknownKeyError, UsageError
from chunkstore.format.manifest import KEY
from chunkstore.format.names import encode_text
from chunkstore.format.rows import Index, Ints, Position
from chunkstore.read import by_id
from chunkstore.read.passes import as_array
from chunkstore.read.selection import Selection

Ids = Iterable[Any]
"""Ids, indexes, or both."""

_ARRAY_TYPES = {int: np.int64, np.int64: np.int64, bool: np.bool_, np.bool_: np.bool_}


def unknown_key(selection: Selection, key: str) -> UnknownKeyError:
    where = format(selection.snapshot.storage)
    if not selection.is_whole:
        where = f"this view of {where}"
    return UnknownKeyError(f"No sample of {where} has the id {key!r}. `keys()` lists the ids.")


def ambiguous_key(key: str, count: int) -> AmbiguousKeyError:
    return AmbiguousKeyError(f"{count:,} samples have the id {key!r}. `indices_of` gives their positions.")


def stored_key(key: str) -> bytes:
    """Text that no id can be gives bytes that none has."""
    try:
        return encode_text(key)
    except UnicodeError:
        return b""


def check_index(index: Any, length: int) -> Index:
    """The index as a plain number from 0. A negative one counts from the end."""
    if isinstance(index, bool | np.bool_):
        raise _not_an_index(index)
    try:
        number = operator.index(index)
    except TypeError:
        raise _not_an_index(index) from None
    if not -length <= number < length:
        raise IndexError(f"Position {number:,} is out of range for {length:,} samples.")
    return Index(number % length)


def _not_an_index(index: Any) -> TypeError:
    return TypeError(
        f"A sample is named by its id, a str, or its position, an integer; not by {index!r:.60}. "
        "For several, use take() or subset()."
    )


def candidates(selection: Selection, keys: list[str]) -> list[list[int]]:
    """For each id, the positions of the selected samples that may have it."""
    snapshot = selection.snapshot
    stored = [stored_key(key) for key in keys]
    if snapshot.local is not None:
        found = snapshot.local.candidates(stored)
    else:
        found = [[] for _ in keys]
        places, positions = snapshot.candidates(stored)
        for place, position in zip(places.tolist(), positions.tolist(), strict=True):
            found[place].append(position)
    if selection.is_whole:
        return found
    return [[position for position in own if selection.indexes_of(position)] for own in found]


def confirm(selection: Selection, keys: list[str], found: list[list[int]]) -> list[list[int]]:
    """Those candidates that do have their ids, sorted."""
    positions = [position for own in found for position in own]
    if not positions:
        return [[] for _ in keys]
    key_at = dict(zip(positions, selection.snapshot.keys(np.array(positions, np.int64)), strict=True))
    return [
        sorted(position for position in own if key_at[position] == key)
        for key, own in zip(keys, found, strict=True)
    ]


def find(selection: Selection, key: str) -> list[int]:
    """The positions of the selected samples with this id."""
    return confirm(selection, [key], candidates(selection, [key]))[0]


def likely_positions(selection: Selection, keys: list[str]) -> list[int]:
    """The one position that may have each id, or -1. The caller checks the id that it reads there."""
    positions = []
    for key, own in zip(keys, candidates(selection, keys), strict=True):
        if len(own) > 1:
            (own,) = confirm(selection, [key], [own])
        if len(own) > 1:
            raise ambiguous_key(key, len(own))
        positions.append(own[0] if own else -1)
    return positions


def split_ids(selection: Selection, ids: Ids, masks: bool = False) -> tuple[Ints, dict[int, str]]:
    """The positions of what was given as indexes, with -1 at the places of ids; and those ids, by place."""
    if isinstance(ids, slice):
        return as_array(selection.rows[ids]), {}
    length = len(selection)
    if by_id.is_frame(ids) and by_id.labels_of(ids) is not None:
        ids = cast(Any, ids).index
    items = _as_sequence(ids)
    if isinstance(items, np.ndarray):
        if items.ndim != 1:
            raise UsageError(f"Give a flat list of ids or positions, not an array of shape {items.shape}.")
        if items.dtype.kind == "b":
            indexed = match_index(selection, ids) if masks else None
            if indexed is not None:
                return _marked(selection, indexed[items]), {}
            if masks:
                by_id.check_in_order("the mask", ids)
            return selection.positions_at(_from_mask(items, length, masks)), {}
        if items.dtype.kind in "iu" and len(items):
            _check_not_ids(selection, ids, items)
            return selection.positions_at(_check_indexes(items, length)), {}
        items = items.tolist()
    keys = {place: item for place, item in enumerate(items) if isinstance(item, str)}
    positions = np.full(len(items), -1, np.int64)
    if len(keys) < len(items):
        places = [place for place in range(len(items)) if place not in keys]
        indexes = [check_index(items[place], length) for place in places]
        positions[places] = selection.positions_at(np.array(indexes))
    return positions, keys


def _check_not_ids(selection: Selection, column: Any, numbers: Ints) -> None:
    """Refuse a table's column of numbers that may be ids, since a reader of CSV makes numbers of digits."""
    name = getattr(column, "name", None)
    if name == KEY:
        raise by_id.not_an_id(f"the column {KEY!r}", int(numbers[0]))
    if name is None and not by_id.is_pandas(column):
        return
    indexes = numbers[(numbers >= 0) & (numbers < len(selection))].astype(np.int64)
    keys = selection.snapshot.keys(selection.positions_at(indexes))
    for index, key in zip(indexes.tolist(), keys, strict=True):
        if key.isdecimal() and key.lstrip("0") != str(index).lstrip("0"):
            raise by_id.not_an_id(f"the samples have ids of digits, such as {key!r}, and the column", index)


def match_index(selection: Selection, value: Any) -> Ints | None:
    """The position in the version of each row of a `Series` or a frame, if it is indexed by id.

    An index that is just the selection's ids, in order, is matched even where ids repeat.
    """
    labels = by_id.labels_of(value)
    if labels is None:
        return None
    snapshot = selection.snapshot
    if len(labels) == len(selection) and labels == snapshot.keys(selection.positions()):
        return selection.positions()
    whole = Selection.whole(snapshot)
    found = confirm(whole, labels, candidates(whole, labels))
    if not by_id.says_ids(value) and not any(found):
        return None
    for label in value.index[value.index.duplicated()]:
        raise by_id.repeated_label(label)
    positions = []
    for label, own in zip(labels, found, strict=True):
        if not own:
            raise unknown_key(whole, label)
        if len(own) > 1:
            own = [position for position in own if selection.indexes_of(position)] or own[:1]
        if len(own) > 1:
            raise ambiguous_key(label, len(own))
        positions.append(own[0])
    return np.array(positions, np.int64)


def _marked(selection: Selection, positions: Ints) -> Ints:
    """Those of the selection's positions that are among these, in its order."""
    if selection.is_whole:
        return np.sort(positions)
    own = selection.positions()
    return own[np.isin(own, positions)]


def _as_sequence(ids: Any) -> Any:
    """An array, where the items plainly make one, and else a list."""
    if hasattr(ids, "__array__") and not isinstance(ids, np.generic):
        mask = by_id.as_mask(ids)
        if mask is not None:
            return mask
        if by_id.is_masked_array(ids) and np.ma.is_masked(ids):
            raise UsageError("A masked entry names no sample. Leave those out with .compressed().")
        return np.asarray(ids)
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise UsageError(f"Give a list of ids or positions, not {ids!r:.60}. For one, put it in a list.")
    if isinstance(ids, range):
        return as_array(ids)
    items = list(ids)
    kinds = set(map(type, items))
    dtype = _ARRAY_TYPES.get(kinds.pop()) if len(kinds) == 1 else None
    if dtype is None:
        mask = by_id.as_mask(items)
        return items if mask is None else mask
    try:
        return np.fromiter(items, dtype, len(items))
    except OverflowError:
        return items


def _check_indexes(items: np.ndarray, length: int) -> Ints:
    indexes = items.astype(np.int64)
    # Seen as unsigned, a negative index is huge, so one comparison passes the usual batch.
    if indexes.view(np.uint64).max() < length:
        return indexes
    check_index(int(items.min()), length)
    check_index(int(items.max()), length)
    return indexes % length


def _from_mask(mask: np.ndarray, length: int, allowed: bool) -> Ints:
    if not allowed:
        raise UsageError("Booleans are not positions. For a mask, use subset().")
    if len(mask) != length:
        raise UsageError(f"The mask has {len(mask):,} entries, but there are {length:,} samples.")
    return mask.nonzero()[0]


def positions_of(selection: Selection, ids: Ids, masks: bool = False) -> Ints:
    """The position of each id or index."""
    positions, keys = split_ids(selection, ids, masks)
    if not keys:
        return positions
    wanted = list(keys.values())
    likely = np.array(likely_positions(selection, wanted), np.int64)
    stored = iter(selection.snapshot.keys(likely[likely >= 0]))
    for key, position in zip(wanted, likely.tolist(), strict=True):
        if position < 0 or next(stored) != key:
            raise unknown_key(selection, key)
    positions[list(keys)] = likely
    return positions


def position_of(selection: Selection, index: Any) -> Position:
    """The position of one id or index."""
    if isinstance(index, str):
        return Position(int(positions_of(selection, [index])[0]))
    return selection.position_at(check_index(index, len(selection)))


def take(selection: Selection, ids: Ids, allow_missing: bool) -> list[Any]:
    """The samples with these ids or indexes. An id is confirmed by the read of its sample."""
    positions, keys = split_ids(selection, ids)
    if not keys:
        return selection.finish(selection.read(positions), positions)
    positions[list(keys)] = likely_positions(selection, list(keys.values()))
    places = (positions >= 0).nonzero()[0]
    found = dict(zip(places.tolist(), selection.read(positions[places]), strict=True))
    for place, key in keys.items():
        if place in found and found[place][KEY] == key:
            continue
        if not allow_missing:
            raise unknown_key(selection, key)
        found.pop(place, None)
    finished = selection.finish(list(found.values()), positions[list(found)])
    if len(finished) == len(positions):
        return finished
    found = dict(zip(found, finished, strict=True))
    return [found.get(place) for place in range(len(positions))]
