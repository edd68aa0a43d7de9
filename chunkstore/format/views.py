"""The record of a saved view."""

from __future__ import annotations

import numpy as np
import zstandard

from chunkstore.format import names
from chunkstore.format.manifest import Manifest, Version
from chunkstore.format.records import Count, Id, Record, damage, decode, inflate, seal, unseal
from chunkstore.format.rows import Ints


class SavedView(Record, frozen=True):
    stored_name: bytes
    version: Version
    commit: Id
    count: Count
    start: Count
    step: int
    deltas: bytes | None
    """Each position less the one before, where the positions are not `start`, `start + step` and so on."""

    @property
    def name(self) -> str:
        return names.decode_text(self.stored_name)

    def positions(self, samples: int) -> range | Ints:
        name = names.view_name(self.name)
        rows: range | Ints
        if self.deltas is None:
            rows = range(self.start, self.start + self.count * (self.step or 1), self.step or 1)
            ends = [rows[0], rows[-1]] if self.count else []
        else:
            data = inflate(self.deltas, 8 * self.count, name)
            rows = np.frombuffer(data, "<i8", len(data) // 8).cumsum(dtype=np.int64)
            ends = [int(rows.min()), int(rows.max())] if len(rows) else []
        if len(rows) != self.count or not all(0 <= end < samples for end in ends):
            raise damage(name, "lists samples that its version does not have")
        return rows


def encode_view(name: str, manifest: Manifest, rows: range | Ints) -> bytes:
    head = names.encode_text(name), manifest.version, manifest.commit, len(rows)
    if isinstance(rows, range):
        start = rows.start if rows else 0
        step = rows.step if len(rows) > 1 else 1
        return seal(SavedView(*head, start, step, None))
    deltas = np.diff(rows, prepend=0).astype("<i8")
    return seal(SavedView(*head, 0, 0, zstandard.compress(deltas.tobytes())))


def decode_view(data: bytes, name: str) -> SavedView:
    view = decode(unseal(data, name), SavedView, name)
    if names.view_name(view.name) != name:
        raise damage(name, "holds another view")
    return view
