"""Turns the ids and positions that a caller gives into indexes of a view."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from chunkstore.errors import AmbiguousKeyError, UnknownKeyError, UsageError
from chunkstore.format.names import encode_text
from chunkstore.format.rows import Ints
from chunkstore.read.batches import as_array
from chunkstore.read.selection import Selection

Ids = Iterable[Any]
"""Ids, positions, or both."""


def unknown_key(view: Selection, key: str) -> UnknownKeyError:
    where = view.snapshot.storage if view.is_whole else f"this view of {view.snapshot.storage}"
    return UnknownKeyError(f"No sample of {where} has the id {key!r}. `keys()` lists the ids.")


def ambiguous_key(key: str, count: int) -> AmbiguousKeyError:
    return AmbiguousKeyError(f"{count:,} samples have the id {key!r}. `indices_of` gives their positions.")


def stored_key(key: str) -> bytes:
    """Text that no id can be gives bytes that none has."""
    try:
        return encode_text(key)
    except UnicodeError:
        return b""


def check_index(index: Any, length: int) -> int:
    try:
        if isinstance(index, bool | np.bool_):
            raise TypeError
        number = operator.index(index)
    except TypeError:
        raise TypeError(
            f"A sample is named by its id, a str, or its position, an integer; not by {index!r:.60}. "
            "For several, use take() or subset()."
        ) from None
    if not -length <= number < length:
        raise IndexError(f"Position {number:,} is out of range for {length:,} samples.")
    return number % length


def candidates(view: Selection, keys: list[str]) -> list[list[int]]:
    """For each id, the positions in the view of the samples that may have it."""
    if view.single:
        found = [view.single.candidates(stored_key(key)) for key in keys]
    else:
        found = [[] for _ in keys]
        places, positions = view.snapshot.candidates([stored_key(key) for key in keys])
        for place, position in zip(places.tolist(), positions.tolist(), strict=True):
            found[place].append(position)
    if view.is_whole:
        return found
    return [[position for position in own if view.indexes_of(position)] for own in found]


def confirm(view: Selection, keys: list[str], found: list[list[int]]) -> list[list[int]]:
    """Those candidates that do have their ids, sorted."""
    flat = [position for own in found for position in own]
    stored = iter(view.snapshot.keys(np.array(flat, np.int64)) if flat else ())
    return [sorted(p for p in own if next(stored) == key) for key, own in zip(keys, found, strict=True)]


def find(view: Selection, key: str) -> list[int]:
    """The positions in the view of the samples with this id."""
    return confirm(view, [key], candidates(view, [key]))[0]


def likely_positions(view: Selection, keys: list[str]) -> list[int]:
    """The one position that may have each id, or -1. The caller checks the id that it reads there."""
    found = candidates(view, keys)
    for place in [place for place, own in enumerate(found) if len(own) > 1]:
        found[place] = confirm(view, [keys[place]], [found[place]])[0]
        if len(found[place]) > 1:
            raise ambiguous_key(keys[place], len(found[place]))
    return [own[0] if own else -1 for own in found]


def split_ids(view: Selection, ids: Ids, masks: bool = False) -> tuple[Ints, dict[int, str]]:
    """The positions of what was given as indexes, with -1 at the places of ids; and those ids."""
    length = len(view)
    if isinstance(ids, slice):
        return as_array(view.rows[ids]), {}
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise UsageError(f"Give a list of ids or positions, not {ids!r:.60}. For one, put it in a list.")
    items: Any = (
        np.asarray(ids) if hasattr(ids, "__array__") else ids if isinstance(ids, range) else list(ids)
    )
    if isinstance(items, range):
        items = as_array(items)
    elif isinstance(items, list) and (kinds := set(map(type, items))) in (
        {int},
        {np.int64},
        {bool},
        {np.bool_},
    ):
        items = np.array(items) if kinds != {int} or max(map(abs, items)) < 1 << 63 else items
    if isinstance(items, np.ndarray):
        if items.ndim != 1:
            raise UsageError(f"Give a flat list of ids or positions, not an array of shape {items.shape}.")
        if items.dtype == bool:
            return view.positions_at(_from_mask(items, length, masks)), {}
        if items.dtype.kind in "iu" and len(items):
            low, high = int(items.min()), int(items.max())
            if low < -length or high >= length:
                check_index(low if low < -length else high, length)
            indexes = items.astype(np.int64)
            return view.positions_at(indexes % length if low < 0 else indexes), {}
        items = items.tolist()
    keys = {place: item for place, item in enumerate(items) if isinstance(item, str)}
    positions = np.full(len(items), -1, np.int64)
    if len(keys) < len(items):
        places = [place for place in range(len(items)) if place not in keys]
        positions[places] = view.positions_at(np.array([check_index(items[p], length) for p in places]))
    return positions, keys


def _from_mask(mask: np.ndarray, length: int, allowed: bool) -> Ints:
    if not allowed:
        raise UsageError("Booleans are not positions. For a mask, use subset().")
    if len(mask) != length:
        raise UsageError(f"The mask has {len(mask):,} entries, but there are {length:,} samples.")
    return mask.nonzero()[0]


def positions_of(view: Selection, ids: Ids, masks: bool = False) -> Ints:
    """The position of each id or index."""
    positions, keys = split_ids(view, ids, masks)
    if keys:
        wanted = list(keys.values())
        guessed = np.array(likely_positions(view, wanted), np.int64)
        stored = iter(view.snapshot.keys(guessed[guessed >= 0]))
        for key, position in zip(wanted, guessed.tolist(), strict=True):
            if position < 0 or next(stored) != key:
                raise unknown_key(view, key)
        positions[list(keys)] = guessed
    return positions


def position_of(view: Selection, index: Any) -> int:
    if isinstance(index, str):
        return int(positions_of(view, [index])[0])
    return int(view.rows[check_index(index, len(view))])
