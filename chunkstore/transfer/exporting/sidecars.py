"""The index files that other readers want beside shards."""

import json
import re
from collections.abc import Callable
from typing import Any

from chunkstore.ingest.shard_lists import META_KEYS
from chunkstore.transfer.exporting.sinks import Written

Shards = dict[str, Written]
"""By their names in the sidecar's folder."""


def _wids(shards: Shards, title: str) -> dict[str, Any]:
    listed = [
        {"url": name, "nsamples": shard.samples, "filesize": shard.size, "md5sum": shard.md5}
        for name, shard in shards.items()
    ]
    return {"__kind__": "wids-shard-index-v1", "wids_version": 1, "name": title, "shardlist": listed}


def _open_clip(shards: Shards, title: str) -> dict[str, Any]:
    return {name: shard.samples for name, shard in shards.items()}


def _composer(shards: Shards, title: str) -> dict[str, Any]:
    counts = [shard.samples for shard in shards.values()] or [0]
    if len(set(counts[:-1])) > 1:
        raise ValueError("the shards' counts differ")
    rest = 0 if counts[-1] == counts[0] else counts[-1]
    full = len(shards) - (counts[-1] != counts[0])
    return dict(zip(META_KEYS, (full, counts[0], rest), strict=True))


def describes(kind: str, content: bytes, shards: list[str]) -> bool:
    """Whether a stored sidecar tells of any of these shards. That of composer names none."""
    if kind == "composer":
        is_numbered = any(re.fullmatch(r"[0-9]{5}\.tar", name) for name in shards)
        return is_numbered and json.dumps(META_KEYS[0]).encode() in content
    strings = set(re.findall(rb'"(?:[^"\\]|\\.)*"', content))
    return any(json.dumps(name).encode() in strings for name in shards)


SIDECARS: dict[str, tuple[str, Callable[[Shards, str], dict[str, Any]]]] = {
    "wids": ("shardindex.json", _wids),
    "open_clip": ("sizes.json", _open_clip),
    "composer": ("meta.json", _composer),
}
