"""One adapter module for each contender. It defines those of these functions that the contender can do:

write(samples, fields, folder)   store the samples
by_position(folder, fields)      open the store; return a function from a position to a sample
by_id(folder, fields)            the same, from an id
by_batch(folder, fields)         the same, from a list of positions to a list of samples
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
NATIVE = ("bagz", "lmdb")
"""The read targets are set against the faster of these."""


def load(name: str) -> ModuleType:
    return import_module(f"{__name__}.{MODULES[name]}")


def share(name: str, ability: str) -> float:
    return getattr(load(name), "SHARE", {}).get(ability, 1.0)
