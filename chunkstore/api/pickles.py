"""A selection as plain values, which is how datasets and field readers pickle.

People keep such pickles in their checkpoints, so each key here is for ever, and a new one must be optional.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from chunkstore.codecs.decoding import Decoder
from chunkstore.read.passes import Positions
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.tar_locations import TarAccess
from chunkstore.read.versions import reopen
from chunkstore.storage.cache import DiskCache
from chunkstore.storage.prefixed import PrefixedStorage, child
from chunkstore.storage.resolve import address_of, resolve

PlainValues = dict[str, Any]


def to_plain_values(selection: Selection) -> PlainValues:
    """All is plain but what is the user's own: a `Storage` object, and the functions in `decoders`."""
    snapshot = selection.snapshot
    if snapshot.needs_secrets:
        return {"selection": selection}
    storage = snapshot.storage
    address: tuple[Any, ...] | None = address_of(storage)
    if address is None and type(storage) is PrefixedStorage:
        address = (storage.parent, {}, storage.prefix)
    elif address is None:
        address = (storage, {}, "")
    url, storage_options, prefix = address
    cache = snapshot.cache
    return {
        "url": url,
        "storage_options": storage_options,
        "prefix": prefix,
        "split": storage.split if isinstance(storage, PrefixedStorage) else None,
        "version": snapshot.manifest.version,
        "commit": snapshot.manifest.commit,
        "cache": (os.path.dirname(cache.folder), cache.size) if cache else None,
        "memory_map": snapshot.memory_map,
        "source_root": snapshot.access.root,
        "source_options": snapshot.access.options,
        "positions": _pack_positions(selection.rows),
        "fields": [field.name for field in selection.fields],
        "decode": selection.decoder.options if selection.decoder else None,
        "with_source": selection.with_source,
        "alternatives": selection.alternatives,
    }


def from_plain_values(values: PlainValues) -> Selection:
    if "selection" in values:
        return values["selection"]
    storage = child(resolve(values["url"], values["storage_options"]), values["prefix"], values.get("split"))
    cache = DiskCache(*values["cache"]) if values["cache"] else None
    manifest = reopen(storage, values["version"], values["commit"], cache)
    access = TarAccess(values["source_root"], values["source_options"])
    return Selection(
        Snapshot(storage, manifest, cache, values["memory_map"], access=access),
        _unpack_positions(values["positions"]),
        tuple(manifest.fields[name] for name in values["fields"]),
        None if values["decode"] is None else Decoder(**values["decode"]),
        values["with_source"],
        values.get("alternatives"),
    )


def _pack_positions(positions: Positions) -> tuple[int, int, int] | bytes:
    if isinstance(positions, range):
        return positions.start, positions.stop, positions.step
    return positions.astype("<i8", copy=False).tobytes()


def _unpack_positions(packed: tuple[int, int, int] | bytes) -> Positions:
    if isinstance(packed, bytes):
        return np.frombuffer(packed, "<i8").astype(np.int64)
    return range(*packed)
