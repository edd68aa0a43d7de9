"""Where shards go: the pattern, what is there already, and the journal that lets an export be finished."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import xxhash

from chunkstore.errors import DatasetExistsError, StorageError, UsageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage.base import Files, Sink
from chunkstore.storage.resolve import Options, check_url, files_at
from chunkstore.storage.urls import redact, scheme_of
from chunkstore.transfer import paths
from chunkstore.transfer.exporting.members import Style, TarWriter, Written
from chunkstore.transfer.pipes import PIPE, CommandInput

STDOUT = "-"

_NUMBER = re.compile(r"%%|%(0?[0-9]{0,2})d")
_OTHER_NUMBERING = re.compile(r"\{\d+\.\.\d+\}|\{:?\d*d?\}")
_ALWAYS_SAVED = 100
"""Up to this many shards, the journal is saved after each."""
_SAVE_SECONDS_A_SHARD = 0.001


class Targets:
    """The shards that a pattern names. It pickles, so that a worker can open one."""

    def __init__(self, pattern: str | os.PathLike[str], options: Options) -> None:
        self._pattern = check_url(pattern, options)
        self._options = options
        self._listings: dict[str, dict[str, bool]] = {}
        self.is_standard_output = pattern == STDOUT
        self.is_piped = self.is_standard_output or self._pattern.startswith(PIPE)
        self.in_process = self.is_standard_output or scheme_of(self._pattern) == "memory"
        places = sum(match[0] != "%%" for match in _NUMBER.finditer(self._pattern))
        self.is_numbered = places > 0
        # A worker, or a later `write`, may have another current folder.
        self._start = "" if self.is_piped or not paths.is_relative(self._pattern) else os.getcwd()
        if not self.is_piped and (places > 1 or (places == 0 and not self._names_one_file())):
            raise UsageError(
                f"{redact(self._pattern)} must name one file, or have one place for the shard's number, "
                "as in out/train-%06d.tar."
            )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = self.__dict__ | {"_listings": {}}
        state.pop("files", None)
        return state

    def _names_one_file(self) -> bool:
        is_folder = not paths.name_of(self._pattern) or os.path.isdir(self.url(0))
        return not is_folder and not _OTHER_NUMBERING.search(self._pattern)

    @cached_property
    def files(self) -> Files:
        return files_at(self._pattern, self._options)

    def path(self, number: int) -> str:
        """As the caller would write it."""
        if not self.is_numbered:
            return self._pattern
        return _NUMBER.sub(lambda match: "%" if match[0] == "%%" else match[0] % number, self._pattern)

    def url(self, number: int) -> str:
        path = self.path(number)
        if self.is_piped:
            return path
        return paths.absolute(paths.join(self._start, path) if self._start else path)

    def label(self, number: int) -> str:
        """For messages. A command may hold a secret, so it is not shown."""
        return f"shard {number}" if self.is_piped else redact(self.path(number))

    def reported(self, number: int) -> str:
        return self.path(number) if self.is_piped else self.label(number)

    @cached_property
    def _folder(self) -> str:
        """The deepest that holds all the shards."""
        first = self.url(0)
        shared = paths.shared_length([first, self.url(10**9 - 1)])
        return paths.folder_of(first[:shared])

    def beside(self, name: str) -> str:
        return paths.join(self._folder, name)

    def name_in_folder(self, number: int) -> str:
        """The way from a sidecar to the shard, as it is written on every system."""
        return paths.with_slashes(self.url(number)).removeprefix(paths.with_slashes(self.beside("")))

    def open(self, number: int, style: Style) -> TarWriter:
        url = self.url(number)
        if self.is_standard_output:
            return TarWriter(_StandardOutput(), "", style)
        if self.is_piped:
            return TarWriter(CommandInput(url.removeprefix(PIPE), self.label(number)), "", style)
        return TarWriter(self.files.write(url), url, style)

    def _listing(self, folder: str) -> dict[str, bool]:
        """As it was when it was first looked at."""
        if folder not in self._listings:
            self._listings[folder] = self.files.children(folder)
        return self._listings[folder]

    def exists(self, url: str) -> bool:
        if self.is_piped:
            return False
        if not scheme_of(url):
            # Only the system knows whether its names differ by case.
            return os.path.lexists(url)
        folder, name = paths.split(url)
        return name in self._listing(folder)

    def check_free(self, urls: Iterable[str]) -> None:
        for url in filter(self.exists, urls):
            raise DatasetExistsError(
                f"{redact(url)} exists already, and is not from an unfinished export of the same samples. "
                "Pass overwrite=True, or use another pattern or start_shard."
            )

    def remove_leftovers(self, urls: Sequence[str]) -> None:
        """Remove the temporary files that a killed write of these files has left."""
        if self.is_piped:
            return
        folders = set(map(paths.folder_of, urls))
        if any(name.endswith(".tmp") for folder in folders for name in self._listing(folder)):
            self.files.remove_leftovers(urls)


class _StandardOutput(Sink):
    """A discarded tar has no end marker, so its reader can tell."""

    def __init__(self) -> None:
        if sys.stdout.isatty():
            raise UsageError("A tar is binary, and the output is a terminal. Send it on with | or >.")
        sys.stdout.flush()

    def write(self, parts: Sequence[Buffer]) -> None:
        rest = memoryview(b"".join(parts))
        # Unbuffered output (python -u) may take only a part.
        while rest:
            rest = rest[sys.stdout.buffer.write(rest) :]

    def publish(self) -> None:
        sys.stdout.buffer.flush()

    def discard(self) -> None:
        pass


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
        return stat.stamp == self._stamps.get(str(number), stat.stamp)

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
