"""The index files that other tools keep beside shards."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from chunkstore.storage.files import Files
from chunkstore.storage.names import redact

_MAX_META = 1 << 20
_META_KEYS = ("n_shards", "samples_per_shard", "n_leftover")


class Entry(NamedTuple):
    """One exported shard."""

    name: str
    samples: int
    size: int
    md5: str | None


def _wids(shards: Sequence[Entry], title: str) -> dict[str, Any]:
    listed = [{"url": s.name, "nsamples": s.samples, "filesize": s.size, "md5sum": s.md5} for s in shards]
    return {"__kind__": "wids-shard-index-v1", "wids_version": 1, "name": title, "shardlist": listed}


def _open_clip(shards: Sequence[Entry], title: str) -> dict[str, Any]:
    return {shard.name: shard.samples for shard in shards}


def _composer(shards: Sequence[Entry], title: str) -> dict[str, Any]:
    each = shards[0].samples if shards else 0
    full = [shard for shard in shards if shard.samples == each]
    rest = shards[len(full) :]
    if list(shards[: len(full)]) != full or len(rest) > 1:
        raise ValueError("the shards' counts differ")
    return dict(zip(_META_KEYS, (len(full), each, sum(shard.samples for shard in rest)), strict=True))


SIDECARS: dict[str, tuple[str, Callable[[Sequence[Entry], str], dict[str, Any]]]] = {
    "wids": ("shardindex.json", _wids),
    "open_clip": ("sizes.json", _open_clip),
    "composer": ("meta.json", _composer),
}


def read_expected_count(files: Files, url: str) -> int | None:
    """The samples that a `meta.json` promises. One that is about something else is passed over."""
    try:
        meta = json.loads(files.read_bytes(url, _MAX_META))
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        warnings.warn(
            f"{redact(url)} is not valid JSON ({error}), so the count is not checked.", stacklevel=2
        )
        return None
    if not isinstance(meta, dict) or not any(key in meta for key in _META_KEYS):
        return None
    numbers = [meta.get(key, 0 if key == "n_leftover" else None) for key in _META_KEYS]
    if not all(
        isinstance(n, int | float) and not isinstance(n, bool) and 0 <= n < 1e18 and n == int(n)
        for n in numbers
    ):
        warnings.warn(
            f"{redact(url)} needs whole numbers for {', '.join(_META_KEYS)}, so the count is not checked.",
            stacklevel=2,
        )
        return None
    shards, each, leftover = map(int, numbers)  # type: ignore[arg-type]
    return shards * each + leftover
