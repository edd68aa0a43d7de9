"""Where shards go: the pattern, what is there already, and the journal that lets an export be finished."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress

import xxhash

from chunkstore.errors import DatasetExistsError, UsageError
from chunkstore.storage.files import files_at
from chunkstore.storage.names import local_path, redact
from chunkstore.storage.resolve import Options, check_url
from chunkstore.transfer.exporting.shard_writer import Written
from chunkstore.transfer.pipes import PIPE

_NUMBER = re.compile(r"%%|%(0?[0-9]{0,2})d")
_SAVE_SECONDS_A_SHARD = 0.001


class Targets:
    def __init__(self, pattern: str | os.PathLike[str], options: Options) -> None:
        self._pattern, self.options = check_url(pattern, options), options
        self.is_piped = self._pattern.startswith(PIPE)
        count = sum(match[0] != "%%" for match in _NUMBER.finditer(self._pattern))
        self.is_numbered = count > 0
        if self.is_piped:
            return
        self.files = files_at(self._pattern, options)
        self._listings: dict[str, dict[str, bool]] = {}
        braces = re.search(r"\{\d+\.\.\d+\}|\{:?\d*d?\}", self._pattern)
        if count > 1 or (not count and (braces or self._pattern.endswith("/") or os.path.isdir(self.url(0)))):
            raise UsageError(
                f"{redact(self._pattern)} must name one file, "
                "or have one place for the shard's number, as in "
                "out/train-%06d.tar."
            )

    def url(self, number: int) -> str:
        path = self.path(number)
        return path if self.is_piped else local_path(path) or path

    def path(self, number: int) -> str:
        """As the caller would write it."""
        return (
            _NUMBER.sub(lambda m: "%" if m[0] == "%%" else m[0] % number, self._pattern)
            if self.is_numbered
            else self._pattern
        )

    def label(self, number: int) -> str:
        return f"shard {number}" if self.is_piped else redact(self.path(number))

    def beside(self, name: str) -> str:
        """A file in the deepest folder that holds all the shards."""
        return os.path.commonprefix([self.url(0), self.url(10**9 - 1)]).rpartition("/")[0] + "/" + name  # noqa: RUF071

    def _listing(self, folder: str) -> dict[str, bool]:
        if folder not in self._listings:
            self._listings[folder] = self.files.children(folder or "/")
        return self._listings[folder]

    def exists(self, url: str) -> bool:
        """As it was when its folder was first looked at."""
        folder, _, name = url.rpartition("/")
        return not self.is_piped and name in self._listing(folder)

    def check_free(self, urls: Iterable[str]) -> None:
        for url in filter(self.exists, urls):
            raise DatasetExistsError(
                f"{redact(url)} exists already, "
                "and is not from an unfinished export of the same samples. Pass "
                "overwrite=True, or use another pattern or start_shard."
            )

    def remove_leftovers(self, urls: Iterable[str]) -> None:
        """Remove the temporary files of these files that a killed export has left."""
        own = set(urls)
        for folder in {url.rpartition("/")[0] for url in own}:
            for name in self._listing(folder):
                if (
                    match := re.fullmatch(r"(.*)\.[0-9a-f]{16}\.tmp", name)
                ) and f"{folder}/{match[1]}" in own:
                    self.files.remove(f"{folder}/{name}")


class Journal:
    """A hidden file beside the shards, from the start of an export to its end. It lists the finished ones."""

    def __init__(self, targets: Targets, first: int, identity: object) -> None:
        self._targets = targets
        self._identity = xxhash.xxh3_128_hexdigest(ascii(identity).encode())
        self.url = (
            ""
            if targets.is_piped
            else targets.beside(
                f".export-{xxhash.xxh3_64_hexdigest(os.fsencode(targets.url(first).rpartition('/')[2]))}"
            )
        )
        self.done: dict[int, Written] = {}
        self.is_resumed, self._saved_at = False, 0.0
        if self.url and targets.exists(self.url):
            with suppress(ValueError, TypeError, LookupError, AttributeError, FileNotFoundError):
                saved = json.loads(targets.files.read_bytes(self.url))
                if saved["export"] == self._identity:
                    done = {int(number): Written(*written) for number, written in saved["done"].items()}
                    self.done = {
                        number: written for number, written in done.items() if self._is_there(number, written)
                    }
                    self.is_resumed = True

    def _is_there(self, number: int, written: Written) -> bool:
        stat = self._targets.files.stat(self._targets.url(number))
        return stat is not None and stat.size == written.size

    def note(self, number: int, written: Written) -> None:
        self.done[number] = written
        if len(self.done) < 100 or time.monotonic() - self._saved_at > _SAVE_SECONDS_A_SHARD * len(self.done):
            self.save()

    def save(self) -> None:
        if self.url:
            self._targets.files.write_bytes(
                self.url, json.dumps({"export": self._identity, "done": self.done}).encode()
            )
            self._saved_at = time.monotonic()

    def remove(self) -> None:
        if self.url:
            self._targets.files.remove(self.url)
