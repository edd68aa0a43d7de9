"""The index files that other readers want beside shards."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from chunkstore.ingest.shard_lists import META_KEYS


class IndexedShard(NamedTuple):
    """One exported shard."""

    name: str
    samples: int
    size: int
    md5: str | None


def _wids(shards: Sequence[IndexedShard], title: str) -> dict[str, Any]:
    listed = [{"url": s.name, "nsamples": s.samples, "filesize": s.size, "md5sum": s.md5} for s in shards]
    return {"__kind__": "wids-shard-index-v1", "wids_version": 1, "name": title, "shardlist": listed}


def _open_clip(shards: Sequence[IndexedShard], title: str) -> dict[str, Any]:
    return {shard.name: shard.samples for shard in shards}


def _composer(shards: Sequence[IndexedShard], title: str) -> dict[str, Any]:
    each = shards[0].samples if shards else 0
    full = [shard for shard in shards if shard.samples == each]
    rest = shards[len(full) :]
    if list(shards[: len(full)]) != full or len(rest) > 1:
        raise ValueError("the shards' counts differ")
    return dict(zip(META_KEYS, (len(full), each, sum(shard.samples for shard in rest)), strict=True))


SIDECARS: dict[str, tuple[str, Callable[[Sequence[IndexedShard], str], dict[str, Any]]]] = {
    "wids": ("shardindex.json", _wids),
    "open_clip": ("sizes.json", _open_clip),
    "composer": ("meta.json", _composer),
}
