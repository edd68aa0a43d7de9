"""Tells which of an import's shards a dataset has already, so that no sample is imported twice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from chunkstore.errors import DatasetExistsError
from chunkstore.format.imported import ShardFacts, Source
from chunkstore.ingest.shard_streams import digest_of, is_local_stream
from chunkstore.ingest.shards import Shard, plain_name, with_names
from chunkstore.ingest.unpacking import Rules, facts_of
from chunkstore.storage.base import Storage


class EarlierShards:
    """The shards that a dataset has imported. Each stands for one given shard at most.

    The dataset remembers a shard whose samples were all deleted too, so those never come back.
    """

    def __init__(self, storage: Storage, sources: Sequence[Source], rules: Rules, append: bool) -> None:
        self._storage = storage
        self._sources = sources
        self._rules = rules
        self._append = append
        self._by_file: dict[tuple[str, object], list[Source]] = defaultdict(list)
        for source in sources:
            self._by_file[source.name.rpartition("/")[2], source.facts.size].append(source)
        self._by_digest: dict[object, Source] = {}
        """Those that no given shard stands for."""

    def divide(self, given: list[Shard]) -> tuple[list[tuple[Shard, Source]], list[Shard]]:
        """The shards that the dataset has, and the new ones with their names.

        Raises:
            DatasetExistsError: If the dataset has samples of a shard, but not the shard as it is now.
        """
        matches = list(map(self._take, given))
        earlier = [(shard, source) for shard, source in zip(given, matches, strict=True) if source]
        for shard, source in earlier:
            self._check_stands_alone(shard, source)
        left = [source for sources in self._by_file.values() for source in sources]
        self._by_digest = {source.facts.digest: source for source in left if source.rows}
        self._check_unchanged(given, matches, [source for source in left if source.rows])

        # Naming them all gives a shard the same name, whichever others are in the dataset already.
        taken = (source.name for source in left if source.rows or not source.facts.damaged)
        new = _unmatched(with_names(given, taken), matches)
        earlier_names = {plain_name(source.name) for _, source in earlier}
        if not earlier_names.isdisjoint(plain_name(shard.name) for shard in new):
            new = with_names(_unmatched(given, matches), (source.name for source in self._sources))
        return earlier, new

    def check_digest(self, shard: Shard, digest: bytes) -> None:
        """Refuse a new shard, once it has been read, if the dataset has its content."""
        if digest and digest in self._by_digest:
            raise DatasetExistsError(
                f"{shard.label} is the same as {self._by_digest[digest].name}, which {self._storage} has "
                "imported already. Leave it out."
            )

    def _take(self, shard: Shard) -> Source | None:
        facts = facts_of(shard, self._rules)
        namesakes = self._by_file[shard.path_parts[-1], facts.size]
        alike = [source for source in namesakes if self._has_same_options(source.facts, facts)]
        stamped = alike if facts.stamp else []
        matches = [
            one for one in stamped if (one.facts.origin, one.facts.stamp) == (facts.origin, facts.stamp)
        ]
        # Reading a stream that comes only once would leave nothing to append.
        if alike and not matches and not (self._append and is_local_stream(shard)):
            # A shard that has moved, or been touched, is read to find out whether it is the same.
            digest = digest_of(shard)
            matches = [source for source in alike if digest and source.facts.digest == digest]
        if not matches:
            return None
        namesakes.remove(matches[0])
        return matches[0]

    def _has_same_options(self, stored: ShardFacts, given: ShardFacts) -> bool:
        return (
            stored.rules == given.rules
            and not stored.partial
            and stored.damaged in ("", self._rules.on_error)
        )

    def _check_stands_alone(self, shard: Shard, source: Source) -> None:
        if source.facts.in_place and not self._rules.in_place:
            raise DatasetExistsError(
                f"{self._storage} has indexed {shard.label} in place, and still needs it. Pass in_place=True "
                "to go on so, or use `copy` to make a dataset that stands alone."
            )

    def _check_unchanged(self, given: list[Shard], matches: list[Source | None], left: list[Source]) -> None:
        by_origin = {source.facts.origin: source for source in left}
        named = with_names(given, ())
        # If their neighbours are the dataset's shards under the same names, the whole folder has moved.
        has_moved = any(
            source and source.name == shard.name for shard, source in zip(named, matches, strict=True)
        )
        by_name = {plain_name(source.name): source for source in left if has_moved}
        for shard in _unmatched(named, matches):
            source = by_origin.get(shard.origin) or by_name.get(plain_name(shard.name))
            if source and not is_local_stream(shard):
                raise DatasetExistsError(
                    f"{shard.label} {self._difference(shard, source)}, so {self._storage} would get some of "
                    "its samples twice. Import all the shards to another place; or, if all its samples are "
                    "new, give it a name of its own."
                )

    def _difference(self, shard: Shard, source: Source) -> str:
        if source.facts.partial or source.facts.damaged:
            return "is in the dataset only in part"
        if source.facts.rules != facts_of(shard, self._rules).rules:
            return "was imported with other options"
        return "has changed since it was imported"


def _unmatched(shards: list[Shard], matches: list[Source | None]) -> list[Shard]:
    return [shard for shard, source in zip(shards, matches, strict=True) if source is None]
