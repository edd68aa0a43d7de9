"""Receipts: what lets an interrupted import go on from the segments that it finished."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import xxhash

from chunkstore.commit.inventory import out_of_reach, segment_objects
from chunkstore.format.manifest import Fence
from chunkstore.format.records import Count, Damage, Record, decode, seal, unseal
from chunkstore.storage.base import Storage
from chunkstore.transfer.sources import Shard
from chunkstore.write.key_building import objects_of
from chunkstore.write.segment_writer import Draft


class Outcome(Record, frozen=True):
    """What became of one shard."""

    fingerprint: bytes
    samples: Count
    nbytes: Count
    skipped: Count
    strange: Count
    problem: bytes | None
    """What is wrong with it, as the rest of a sentence that starts with its name."""


class Receipt(Record, frozen=True):
    """A finished segment, and the consecutive shards that it holds."""

    draft: Draft
    outcomes: tuple[Outcome, ...]
    residue_objects: tuple[str, ...]

    @property
    def objects(self) -> list[str]:
        return [
            *segment_objects(self.draft.segment),
            *objects_of([self.draft.entries]),
            *self.residue_objects,
        ]


class ReceiptFolder(NamedTuple):
    """The receipts of imports with one set of options."""

    storage: Storage
    folder: str

    @classmethod
    def of(cls, storage: Storage, options: object) -> ReceiptFolder:
        return cls(storage, f"imports/{xxhash.xxh3_64_hexdigest(ascii(options).encode())}/")

    def name(self, first: bytes) -> str:
        return self.folder + first.hex()

    def file(self, receipt: Receipt) -> None:
        if all(outcome.fingerprint for outcome in receipt.outcomes):
            self.storage.put(self.name(receipt.outcomes[0].fingerprint), seal(receipt))

    def usable(self, shards: Sequence[Shard], fence: Fence) -> dict[int, Receipt]:
        """By the index of its first shard, each receipt whose shards are unchanged and whose objects are
        safe.
        """
        listed = {info.name for info in self.storage.list(self.folder)}
        prints, found, at = [fingerprint(shard) for shard in shards] if listed else [], {}, 0
        while at < len(prints):
            receipt = self._read(self.name(prints[at])) if self.name(prints[at]) in listed else None
            if (
                receipt
                and [outcome.fingerprint for outcome in receipt.outcomes]
                == prints[at : at + len(receipt.outcomes)]
            ):
                found[at] = receipt
                at += len(receipt.outcomes) - 1
            at += 1
        lost = out_of_reach(
            self.storage, fence, (name for receipt in found.values() for name in receipt.objects)
        )
        return {at: receipt for at, receipt in found.items() if lost.isdisjoint(receipt.objects)}

    def _read(self, name: str) -> Receipt | None:
        with suppress(FileNotFoundError, Damage):
            receipt = decode(unseal(self.storage.read(name), name), Receipt, name)
            return receipt if receipt.outcomes else None
        return None


def fingerprint(shard: Shard) -> bytes:
    """Changes with the shard. It is empty where a change could not be seen without reading."""
    if not shard.stat or not shard.stat.stamp:
        return b""
    return xxhash.xxh3_128_digest(
        ascii((shard.origin, shard.name, shard.stat.size, shard.stat.stamp)).encode()
    )
