"""The journal that lets an interrupted export be finished."""

from __future__ import annotations

import json
import time
from contextlib import suppress

from chunkstore.errors import StorageError
from chunkstore.threads import ordered_map
from chunkstore.transfer.exporting.sinks import Written
from chunkstore.transfer.exporting.targets import Targets

_ALWAYS_SAVED = 100
"""Up to this many shards, the journal is saved after each."""
_SAVE_SECONDS_A_SHARD = 0.001
_LOOKS_AT_ONCE = 16


class Journal:
    """A hidden file beside the shards, from the start of an export to its end. It lists the finished ones.

    A pipe has no folder, and so its journal is never stored.
    """

    def __init__(self, targets: Targets, url: str, identity: str) -> None:
        self._targets = targets
        self._identity = identity
        self._saved_at = 0.0
        self.done: dict[int, Written] = {}
        self._stamps: dict[str, str] = {}
        """By shard number. Another export's shard may well have the same size, since tars are padded."""
        self.is_resumed = False
        self.url = url

    def load(self, trusts_unstamped: bool = False) -> None:
        """Take the shards that the stored journal lists, if they are still as they were written.

        A shard has no stamp if the store gives none, or if `post` has moved it away.
        """
        if not self._targets.exists(self.url):
            return
        with suppress(ValueError, TypeError, LookupError, AttributeError, FileNotFoundError):
            saved = json.loads(self._targets.files.read_bytes(self.url))
            if saved["export"] != self._identity:
                return
            self._stamps = dict(saved.get("stamps", {}))
            noted = {int(number): Written(*written) for number, written in saved["done"].items()}
            files = self._targets.files
            stats = ordered_map(
                files.stat, map(self._targets.url, noted), _LOOKS_AT_ONCE if files.remote else 0
            )
            for (number, written), stat in zip(noted.items(), stats, strict=True):
                stamp = self._stamps.get(str(number))
                is_same = stat and (stat.size, stat.stamp) == (written.size, stamp)
                if is_same if stamp else trusts_unstamped:
                    self.done[number] = written
            self.is_resumed = True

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

    def save(self, url: str | None = None) -> None:
        """With a `url`, a copy goes there instead."""
        if self.url:
            content = json.dumps({"export": self._identity, "done": self.done, "stamps": self._stamps})
            self._targets.files.write_bytes(url or self.url, content.encode())
            self._saved_at = time.monotonic()

    def remove(self) -> None:
        if self.url:
            self._targets.files.remove(self.url)
