"""Tells which shards a dataset has imported already."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from chunkstore.format.sources import Source
from chunkstore.storage.resolve import Options
from chunkstore.tar.damage import TarDamage
from chunkstore.transfer.importing.opening import open_shard
from chunkstore.transfer.importing.shard import Rules
from chunkstore.transfer.importing.tasks import details_of
from chunkstore.transfer.sources import STDIN, Shard


def _digest(shard: Shard, options: Options) -> bytes | None:
    try:
        with open_shard(shard, options, lambda amount: None) as opened:
            opened.stream.drain()
            return None if opened.stream.failure else opened.stream.digest()
    except TarDamage:
        return None


def match_earlier(
    shards: Sequence[Shard], sources: Sequence[Source], rules: Rules, options: Options, append: bool
) -> list[Source | None]:
    """For each shard, the source that it is. One that has moved or been touched is read to find out."""
    by_name = defaultdict(list)
    for source in sources:
        by_name[source.name.rpartition("/")[2], source.details.get("size")].append(source)
    matches: list[Source | None] = []
    for shard in shards:
        own = details_of(shard, rules)
        left = by_name[shard.path_parts[-1], own["size"]]
        alike = [
            s
            for s in left
            if s.details.get("rules") == own["rules"]
            and s.details.get("damaged", rules.on_error) == rules.on_error
        ]
        match = next(
            (s for s in alike if own["stamp"] and all(s.details.get(key) == own[key] for key in own)), None
        )
        # Reading a stream that comes only once would leave nothing to append.
        once = shard.url == STDIN or (own["size"] is None and not shard.is_piped and "://" not in shard.url)
        if match is None and alike and not (append and once):
            digest = _digest(shard, options)
            match = next((s for s in alike if digest and s.details.get("digest") == digest), None)
        if match:
            left.remove(match)
        matches.append(match)
        if match is None and not append:
            break
    return matches + [None] * (len(shards) - len(matches))
