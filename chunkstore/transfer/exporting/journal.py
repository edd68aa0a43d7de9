"""The journal that lets an interrupted export be finished."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress

import xxhash

from chunkstore.errors import StorageError
from chunkstore.storage import paths
from chunkstore.transfer.exporting.members import Written
from chunkstore.transfer.exporting.targets import Targets

_ALWAYS_SAVED = 100
"""Up to this many shards, the journal is saved after each."""
_SAVE_SECONDS_A_SHARD = 0.001


class Journal:
    """A hidden file beside the shards, from the start of an export to its end. It lists the finished ones.

    A pipe has no folder, and so its journal is never stored.
    """

    def __init__(self, targets: Targets, first: int, identity: object) -> None:
        self._targets = targets
        self._identity = xxhash.xxh3_128_hexdigest(ascii(identity).encode())
        self._saved_at = 0.0
        self.done: dict[int, Written] = {}
        self._stamps: dict[str, str] = {}
        """By shard number. Another export's shard may well have the same size, since tars are padded."""
        self.is_resumed = False
        self.url = ""
        if targets.is_piped:
            return
        first_name = os.fsencode(paths.name_of(targets.url(first)))
        self.url = targets.beside(f".export-{xxhash.xxh3_64_hexdigest(first_name)}")
        if targets.exists(self.url):
            with suppress(ValueError, TypeError, LookupError, AttributeError, FileNotFoundError):
                self._load()

    def _load(self) -> None:
        saved = json.loads(self._targets.files.read_bytes(self.url))
        if saved["export"] != self._identity:
            return
        self._stamps = dict(saved.get("stamps", {}))
        noted = {int(number): Written(*written) for number, written in saved["done"].items()}
        self.done = {number: written for number, written in noted.items() if self._is_there(number, written)}
        self.is_resumed = True

    def _is_there(self, number: int, written: Written) -> bool:
        stat = self._targets.files.stat(self._targets.url(number))
        if stat is None or stat.size != written.size:
            return False
        return bool(stat.stamp) and stat.stamp == self._stamps.get(str(number))

    def note(self, number: int, written: Written) -> None:
        self._note_stamp(number)
        self.done[number] = written
        is_due = time.monotonic() - self._saved_at > _SAVE_SECONDS_A_SHARD * len(self.done)
        if len(self.done) < _ALWAYS_SAVED or is_due:
            self.save()

    def _note_stamp(self, number: int) -> None:
        if not self.url:
            return
        # Credentials may allow writing and not reading.
        with suppress(StorageError):
            stat = self._targets.files.stat(self._targets.url(number))
            self._stamps[str(number)] = stat.stamp if stat else ""

    def save(self) -> None:
        if self.url:
            content = json.dumps({"export": self._identity, "done": self.done, "stamps": self._stamps})
            self._targets.files.write_bytes(self.url, content.encode())
            self._saved_at = time.monotonic()

    def remove(self) -> None:
        if self.url:
            self._targets.files.remove(self.url)
