"""Where shards go: the pattern, and what is there already."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import xxhash

from chunkstore.errors import UsageError
from chunkstore.ingest.pipes import PIPE, CommandInput
from chunkstore.storage import paths
from chunkstore.storage.base import Files, Sink, Storage
from chunkstore.storage.place import Place
from chunkstore.storage.resolve import Options
from chunkstore.storage.urls import redact, scheme_of
from chunkstore.threads import lazy_property
from chunkstore.transfer.exporting.sinks import Comparison, NewFile, Output, StandardOutput, taken

STDOUT = "-"

_NUMBER = re.compile(r"%%|%(0?[0-9]{0,2})d")
_OTHER_NUMBERING = re.compile(r"\{\d+\.\.\d+\}|\{:?\d*d?\}")
_ENDING = re.compile(
    r"\.(parquet|pq|jsonl|ndjson|json|csv|tsv|arrow)(\.(?:gz|zstd?|bz2|xz))?\Z", re.IGNORECASE
)


def form_of(pattern: str | os.PathLike[str]) -> Literal["tar", "parquet", "jsonl"]:
    """The form of file that a pattern's ending asks for. A pipe takes a tar."""
    text = os.fsdecode(pattern)
    ending = None if text.startswith(PIPE) else _ENDING.search(text)
    if ending is None:
        return "tar"
    if ending[1].lower() in ("jsonl", "ndjson"):
        return "jsonl"
    if ending[0].lower() in (".parquet", ".pq"):
        return "parquet"
    raise UsageError(
        f"No export writes {ending[0]} files. End the pattern in .parquet, or in .jsonl or .tar, which may "
        "be followed by .gz, .zst, .bz2 or .xz."
    )


class Targets:
    """The shards that a pattern names. It pickles, so that a worker can open one."""

    def __init__(self, pattern: str | os.PathLike[str], options: Options, overwrite: bool) -> None:
        self._place = Place.of(pattern, options)
        self._pattern = os.fsdecode(pattern)
        self.overwrite = overwrite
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

    @lazy_property
    def files(self) -> Files:
        return self._place.files()

    def path(self, number: int) -> str:
        """As the caller would write it."""
        if not self.is_numbered:
            return self._pattern
        return _NUMBER.sub(lambda match: "%" if match[0] == "%%" else match[0] % number, self._pattern)

    def url(self, number: int) -> str:
        path = self.path(number)
        if self.is_piped:
            return path
        return Place.of(paths.join(self._start, path) if self._start else path).url

    def label(self, number: int) -> str:
        """For messages. A command may hold a secret, so it is not shown."""
        return f"shard {number}" if self.is_piped else redact(self.path(number))

    def reported(self, number: int) -> str:
        return self.path(number) if self.is_piped else self.label(number)

    @lazy_property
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

    def hidden_name(self, first: int) -> str:
        """What the names of an export's own records start with."""
        return f".export-{xxhash.xxh3_64_hexdigest(os.fsencode(paths.name_of(self.url(first))))}"

    def journal_url(self, first: int) -> str:
        return "" if self.is_piped else self.beside(self.hidden_name(first))

    def folder_storage(self) -> Storage:
        """The shards' folder as a store, which alone can create a file only if it is absent."""
        return Place.of(self._folder, self._place.options).storage()

    def open(self, number: int, compare: bool = False) -> Output:
        """With `compare`, nothing is written: the file must hold what the output is given."""
        url = self.url(number)
        if self.is_standard_output:
            return Output(StandardOutput())
        if self.is_piped:
            return Output(CommandInput(url.removeprefix(PIPE), self.label(number)))
        return Output(Comparison(self.files, url) if compare else self.write(url), url)

    def write(self, url: str) -> Sink:
        sink = self.files.write(url)
        return sink if self.overwrite else NewFile(self.files, url, sink)

    def _listing(self, folder: str) -> dict[str, bool]:
        """As it was when it was first looked at."""
        if folder not in self._listings:
            self._listings[folder] = self.files.children(folder)
        return self._listings[folder]

    def look_again(self) -> None:
        self._listings = {}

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
            raise taken(url)

    def remove_leftovers(self, urls: Sequence[str]) -> None:
        """Remove the temporary files that a killed write of these files has left."""
        if self.is_piped:
            return
        folders = set(map(paths.folder_of, urls))
        if any(name.endswith(".tmp") for folder in folders for name in self._listing(folder)):
            self.files.remove_leftovers(urls)
