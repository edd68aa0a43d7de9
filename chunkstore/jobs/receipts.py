"""Receipts: the stored records of finished work, by which a later run of a job passes over it."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import xxhash

from chunkstore.format import names
from chunkstore.format.records import Count, Damage, Record, decode, seal, unseal
from chunkstore.storage.base import Storage
from chunkstore.write.segment_writer import Draft

_NAME = re.compile(r"([0-9a-f]{32})([1-9a-f][0-9a-f]*)")
"""Only hexadecimal digits, or `gc` would not take it for one of ours."""


def fingerprint_of(facts: object) -> bytes:
    return xxhash.xxh3_128_digest(ascii(facts).encode())


class Outcome(Record, frozen=True):
    """What became of one unit."""

    samples: Count
    nbytes: Count = 0
    """What was read for them."""
    skipped: Count = 0
    """What it passed over, as no sample."""
    errors: tuple[bytes, ...] = ()
    """A sentence for each thing that `on_error` left out."""
    facts: bytes = b""
    """Whatever else its job needs to know."""


class Receipt(Record, frozen=True):
    """A durable segment that a worker has made of consecutive units, with an item for each of those."""

    fingerprints: tuple[bytes, ...]
    outcomes: tuple[Outcome, ...]
    draft: Draft
    objects: tuple[str, ...]

    @property
    def is_filed(self) -> bool:
        """Whether it is stored, so that a later run can use it."""
        return all(self.fingerprints)


class ReceiptFolder(NamedTuple):
    """Where the runs of one job, with one set of options, keep their receipts. It travels with the tasks.

    A receipt is named after its first unit and its length, so runs with other workers replace none.
    """

    storage: Storage
    prefix: str

    def name_of(self, first_unit: str, length: int) -> str:
        return f"{self.prefix}{first_unit}{length:x}"

    def put(self, first_unit: str, receipt: Receipt) -> None:
        self.storage.put(self.name_of(first_unit, len(receipt.outcomes)), seal(receipt))

    def lengths(self) -> dict[str, list[int]]:
        """By the name of a unit, the length of each receipt that starts with it."""
        found = defaultdict(list)
        for info in self.storage.list(self.prefix):
            match = _NAME.fullmatch(info.name.removeprefix(self.prefix))
            if match:
                found[match[1]].append(int(match[2], 16))
        return found

    def read(self, name: str) -> Receipt | None:
        with suppress(FileNotFoundError, Damage):
            receipt = decode(unseal(self.storage.read(name), name), Receipt, name)
            if len(receipt.outcomes) == len(receipt.fingerprints) and all(
                map(names.is_collectable, receipt.objects)
            ):
                return receipt
        return None
