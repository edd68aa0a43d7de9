"""Finds the samples that a writer is asked about, among the stored ones and its own."""

from __future__ import annotations

import numpy as np

from chunkstore.format.rows import Ints
from chunkstore.read import lookup
from chunkstore.read.selection import Selection
from chunkstore.write.pending import Pending
from chunkstore.write.schema import taken


class Places:
    def __init__(self, view: Selection, origin: Selection, pending: Pending, unique: bool) -> None:
        """Ids are looked up in `view`, and positions refer to `origin`."""
        self._selection, self._origin, self._pending, self._unique = view, origin, pending, unique

    def check_free(self, key: str, stored: bytes) -> None:
        """Refuse at once the repeats that are cheap to see. The commit finds the rest."""
        if self._unique:
            places = self._pending.recent_places(stored)
            if len(self._selection) and self._selection.single:
                places = places + lookup.find(self._selection, key)
            if places and not self._pending.are_deleted(np.array(places)).all():
                raise taken(key)

    def check_all_free(self, keys: list[str], stored: list[bytes]) -> None:
        seen = set()
        for key, data in zip(keys, stored, strict=True):
            if data in seen:
                raise taken(key)
            seen.add(data)
            self.check_free(key, data)

    def of(self, ids: lookup.Ids, masks: bool = False) -> Ints:
        """Where these samples are. Those that this writer has deleted are not found by id."""
        view, pending = self._selection, self._pending
        places, keys = lookup.split_ids(self._origin, ids, masks)
        if view is not self._origin:
            given = (places >= 0).nonzero()[0]
            places[given] = view.snapshot.positions_of(self._origin.snapshot.numbers_of(places[given]))
        if keys:
            wanted = list(keys.values())
            found = lookup.confirm(view, wanted, lookup.candidates(view, wanted))
            for (at, key), own in zip(keys.items(), found, strict=True):
                own = self._live(own + pending.recent_places(lookup.stored_key(key)))
                if not own or not self._unique:
                    own += self._live(pending.older_places(lookup.stored_key(key)))
                if len(own) != 1:
                    raise lookup.ambiguous_key(key, len(own)) if own else lookup.unknown_key(view, key)
                places[at] = own[0]
        return places

    def _live(self, places: list[int]) -> list[int]:
        if not (places and self._pending.has_deletes):
            return places
        return np.array(places)[~self._pending.are_deleted(np.array(places))].tolist()
