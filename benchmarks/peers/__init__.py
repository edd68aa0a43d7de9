"""One adapter module for each contender. It defines those of these functions that the contender can do:

write(samples, fields, folder)   store the samples
by_position(folder, fields)      open the store; return a function from a position to a sample
by_id(folder, fields)            the same, from an id
by_batch(folder, fields)         the same, from a list of positions to a list of samples
by_cold_batch(folder, fields)    the same, at the settings that suit files that are not in memory
in_order(folder, fields)         the same, from nothing to an iterable of all the samples

Every sample is a dict of the id and the undecoded values. `SHARE` maps a function's name to the part
of the reads that a slow contender is timed on. Nothing is compressed, as in chunkstore by default.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

MODULES = {
    "chunkstore": "chunkstore_adapter",
    "webdataset": "webdataset_adapter",
    "bagz": "bagz_adapter",
    "lmdb": "lmdb_adapter",
    "arrayrecord": "arrayrecord_adapter",
    "lance": "lance_adapter",
    "mosaic": "mosaic_adapter",
    "wids": "wids_adapter",
}
COLD_THREADS = 16
"""How many reads a peer keeps going on a cold disk, where it can."""
NATIVE = ("bagz", "lmdb")
"""The read targets are set against the faster of these."""


def load(name: str) -> ModuleType:
    return import_module(f"{__name__}.{MODULES[name]}")


def share(name: str, ability: str) -> float:
    return getattr(load(name), "SHARE", {}).get(ability, 1.0)
