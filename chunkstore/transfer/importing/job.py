"""The import into one dataset or split: what is left to do, and its commit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from chunkstore.api.changing import find_target
from chunkstore.commit.changes import Change
from chunkstore.commit.commit import commit, register_split
from chunkstore.commit.conflicts import conflict
from chunkstore.commit.duplicates import Repeats
from chunkstore.errors import (
    ConflictError,
    CorruptionError,
    DatasetExistsError,
)
from chunkstore.format.manifest import Fence
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import Storage
from chunkstore.storage.resolve import Options
from chunkstore.storage.uploads import delete_quietly
from chunkstore.transfer.importing.earlier import match_earlier
from chunkstore.transfer.importing.receipts import Outcome, Receipt, ReceiptFolder
from chunkstore.transfer.importing.shard import Rules
from chunkstore.transfer.importing.tasks import Task
from chunkstore.transfer.sources import (
    Shard,
    plain_name,
    with_names,
)
from chunkstore.write.key_building import MapTasks


class Job:
    def __init__(
        self,
        root: Storage,
        split: str | None,
        given: list[Shard],
        rules: Rules,
        options: Options,
        append: bool,
        template: Change,
    ) -> None:
        self._root, self.split, self._given, self._rules, self._options, self._append = (
            root,
            split,
            given,
            rules,
            options,
            append,
        )
        self.storage, base = find_target(root, split)
        snapshot = Snapshot(self.storage, base) if base else None
        self.shards = self._new_shards(snapshot)
        old = snapshot.attrs if snapshot is not None else {}
        self._change = replace(
            template,
            base=base,
            layout=template.layout.for_dataset(base),
            old_attrs=old,
            attrs=old | template.attrs,
        )
        self._book = ReceiptFolder.of(self.storage, (rules, self._change.layout))
        self.receipts = self._book.usable(self.shards, base.fence if base else Fence()) if self.shards else {}
        self.resumed = sum(len(receipt.outcomes) for receipt in self.receipts.values())
        self.repeats = Repeats()

    def _new_shards(self, snapshot: Snapshot | None) -> list[Shard]:
        sources = [shelved.source for shelved in snapshot.sources()] if snapshot is not None else []
        matches = match_earlier(self._given, sources, self._rules, self._options, self._append)
        self.earlier = [(shard, source) for shard, source in zip(self._given, matches, strict=True) if source]
        new = [shard for shard, source in zip(self._given, matches, strict=True) if not source]
        if new and snapshot is not None and not self._append:
            known = any(source.details.get("origin") == new[0].origin for source in sources)
            cause = "has changed since it was imported, or had other options" if known else "is not in it"
            raise DatasetExistsError(
                f"There is a dataset at {self.storage} already, and {new[0].label} {cause}. "
                "Pass append=True to add "
                "to it, or import to another place."
            )
        # Naming them all gives a shard the same name, whichever others are in the dataset already.
        own = {id(source) for _, source in self.earlier}
        named = with_names(
            self._given,
            (s.name for s in sources if id(s) not in own and (s.rows or "damaged" not in s.details)),
        )
        fresh = [shard for shard, source in zip(named, matches, strict=True) if not source]
        if {plain_name(shard.name) for shard in fresh}.isdisjoint(
            plain_name(source.name) for _, source in self.earlier
        ):
            return fresh
        return with_names(new, (source.name for source in sources))

    def unfinished(self) -> list[tuple[int, list[Shard]]]:
        """The runs of consecutive shards that have no receipt, each with the index of its first."""
        done = {at + n for at, receipt in self.receipts.items() for n in range(len(receipt.outcomes))}
        runs = (
            list(run) for is_done, run in groupby(range(len(self.shards)), done.__contains__) if not is_done
        )
        return [(run[0], self.shards[run[0] : run[-1] + 1]) for run in runs]

    def task(self, shards: Sequence[Shard]) -> Task:
        return Task(shards, self._rules, self._change.layout, self._book, self._options)

    @property
    def ordered(self) -> list[Receipt]:
        return [receipt for _, receipt in sorted(self.receipts.items())]

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for receipt in self.ordered for outcome in receipt.outcomes]

    def commit(self, map_tasks: MapTasks) -> None:
        if not self.shards:
            return
        if self.split is not None:
            register_split(self._root, self.split)
        change = replace(self._change, drafts=[receipt.draft for receipt in self.ordered])
        try:
            manifest, self.repeats = commit(self.storage, change, map_tasks, self._guard)
            change.layout.warn_of_unused(manifest.fields)
        except (ConflictError, CorruptionError, DatasetExistsError):
            # The same import may have been running somewhere else too, and have won.
            _, base = find_target(self._root, self.split)
            if (
                base is None
                or base == change.base
                or any(s.is_piped for s in self.shards)
                or self._new_shards(Snapshot(self.storage, base))
            ):
                raise
            self.shards, self.receipts = [], {}
        delete_quietly(
            self.storage,
            [self._book.name(r.outcomes[0].fingerprint) for r in self.ordered if r.outcomes[0].fingerprint],
        )

    def _guard(self, current: Snapshot) -> None:
        base = self._change.base
        if base is None and not self._append:
            raise DatasetExistsError(
                f"Another writer has made a dataset at {self.storage}. Pass append=True to add to it."
            )
        names = {plain_name(shard.name) for shard in self.shards}
        for source, _ in current.sources():
            if source.version > (base.version if base else 0) and plain_name(source.name) in names:
                raise conflict(current, f"also imported a shard named {source.name!r}")
