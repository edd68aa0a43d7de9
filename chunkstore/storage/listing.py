"""`Lister`: from the paths, patterns and folders that a user typed to the files that they stand for."""

from __future__ import annotations

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from chunkstore.errors import ShardError, UsageError
from chunkstore.storage import paths, patterns
from chunkstore.storage.base import Files, Stat
from chunkstore.storage.grant import Grant
from chunkstore.storage.place import Place
from chunkstore.storage.retries import Refusal
from chunkstore.storage.urls import local_path, redact, scheme_of
from chunkstore.threads import ordered_map

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Steps = tuple[str, ...]
"""The names that lead from a folder to something under it."""

_IPV6_HOST = re.compile(r"\[[0-9a-f:]*::")
_LOOKS_AT_ONCE = 32
_LOOKS_IN_A_ROUND = 1024
_MAX_DEPTH = 32
_MAX_FOLDERS = 100
"""What a larger pattern stands for is taken for files, to spare a listing of each one that is missing."""


@dataclass(frozen=True)
class InputFile:
    """A file that was named as an input.

    Attributes:
        stat: `None` if it is missing.
        name: What a dataset will know it by.
    """

    place: Place
    stat: Stat | None
    split: str | None = None
    name: str = ""

    @property
    def url(self) -> str:
        return self.place.url

    @property
    def is_piped(self) -> bool:
        return False

    @property
    def path_parts(self) -> list[str]:
        """The end of its location, from which its name is made. They hold no host, query or command."""
        parts = self.place.address.path.replace("\0", "").split("/")
        return [part for part in parts if part.strip(".")] or ["shard.tar"]

    @property
    def label(self) -> str:
        return redact(self.url)

    @property
    def origin(self) -> bytes:
        """Tells its location from others, without giving it away."""
        return hashlib.sha256(os.fsencode(redact(self.url) + self.url.partition("?")[2])).digest()[:8]


File = TypeVar("File", bound=InputFile)


def walk(
    list_folder: patterns.ListFolder,
    folder: str,
    is_hidden: Callable[[str], bool] = paths.is_hidden,
    steps: Steps = (),
) -> Iterator[tuple[Steps, bool]]:
    """Each entry under a folder and whether it is a folder, in order, but for hidden ones."""
    if len(steps) > _MAX_DEPTH:
        raise ShardError(
            f"{redact(folder)} is nested too deeply. Remove the link that leads back to its own folder."
        )
    for name, is_folder in sorted(list_folder(folder).items()):
        if not is_hidden(name):
            yield (*steps, name), is_folder
            if is_folder:
                yield from walk(list_folder, paths.join(folder, name), is_hidden, (*steps, name))


def refuse_dataset(list_folder: patterns.ListFolder, folder: str) -> None:
    """Raise if what was given to an import has been imported already."""
    if any(name.endswith(".msgpack") for name in list_folder(paths.join(folder, "versions"))):
        raise ShardError(
            f"{redact(folder)} is a chunkstore dataset already, so it needs no import. Read it as it is, or "
            "write shards from it with export_tars."
        )


class Lister(ABC, Generic[File]):
    """Expands lists, variables, braces, ranges and globs. A subclass knows one kind of file."""

    file_type: type[File]
    noun: str

    def __init__(self, grant: Grant, missing_ok: bool = False, variables: bool = True) -> None:
        """`variables` is false for sources that come from a file, which must not read the environment."""
        self.grant = grant
        self.missing_ok = missing_ok
        self.variables = variables
        self._stores: dict[tuple[str, bool], Files] = {}
        """By the scheme, and by whether it has the options."""

    @abstractmethod
    def of_folder(self, folder: str, entries: dict[str, bool]) -> list[File]:
        """The files that a folder stands for."""

    @abstractmethod
    def of_glob(self, pattern: str, urls: list[str]) -> list[File]:
        """Those of a glob's matches that are meant."""

    def of_file(self, file: File) -> list[File]:
        return [file]

    def find(self, sources: Sources) -> list[File]:
        """The files in order. With `missing_ok`, those that were named and are missing are among them."""
        if isinstance(sources, str | os.PathLike):
            sources = [sources]
        if not isinstance(sources, Iterable) or isinstance(sources, bytes):
            raise UsageError(
                f"sources must be a path, a URL, a pattern or a list of them, not {sources!r:.60}."
            )
        found = []
        for source in sources:
            if not isinstance(source, str | os.PathLike):
                raise UsageError(f"A source must be a path, a URL or a pattern, not {source!r:.60}.")
            found += self.of_source(os.fsdecode(source))
        if not found:
            raise UsageError(f"The list of sources is empty. Give at least one {self.noun}.")
        if len({file.split is None for file in found}) > 1:
            raise UsageError(
                f"A folder of splits cannot be imported together with other {self.noun}s. "
                "Import each on its own."
            )
        absent = [file for file in found if file.stat is None]
        if absent and (not self.missing_ok or len(absent) == len(found)):
            more = f" Of the {len(found):,} {self.noun}s, {len(absent):,} are missing."
            raise self.missing(absent[0].label, more if len(absent) > 1 else "")
        return found

    def missing(self, label: str, more: str = "") -> Exception:
        return ShardError(
            f"{label} does not exist. Check the name and the pattern, or pass on_error='skip'.{more}"
        )

    def of_source(self, text: str) -> list[File]:
        if not text:
            raise UsageError("A source is empty. Give a path, a URL or a pattern.")
        if found := self.as_typed(text):
            return found
        if "::" in text.removeprefix(scheme_of(text)) and not _IPV6_HOST.search(text):
            return [file for part in text.split("::") for file in self.of_source(part)]
        if not self.variables or not patterns.first_variable(text):
            return self.of_pattern(text)
        text = patterns.with_variables(text)
        if name := patterns.first_variable(text):
            raise UsageError(
                f"${{{name}}} stands for the environment variable WDS_{name}, which is not set. Set it, or "
                "write the path out."
            )
        return self.of_source(text)

    def files(self, place: Place) -> Files:
        key = scheme_of(place.url), bool(place.options)
        if key not in self._stores:
            self._stores[key] = place.files()
        return self._stores[key]

    def children(self, folder: str) -> dict[str, bool]:
        return self.files(self.grant.place(folder)).children(folder)

    def look(self, urls: list[str], split: str | None = None) -> list[File]:
        def look(place: Place) -> File:
            return self.file_type(place, self.files(place).stat(place.url), split)

        places = list(map(self.grant.place, urls))
        is_slow = len(places) > 1 and self.files(places[0]).remote
        return list(ordered_map(look, places, _LOOKS_AT_ONCE if is_slow else 0))

    def as_typed(self, url: str) -> list[File]:
        """What a file or a folder of just this name stands for, if there is one."""
        is_pattern = "{" in patterns.with_brace_ranges(url) or "::" in url.removeprefix(scheme_of(url))
        if is_pattern and scheme_of(url).startswith("http"):
            return []
        try:
            [file] = self.look([url])
        except Refusal as error:
            # A bucket that may not be listed answers 403 for what it does not have.
            if is_pattern and error.status == 403:
                return []
            raise
        if file.stat:
            return self.of_file(file)
        entries = self.children(url)
        return self.of_folder(url, entries) if entries or os.path.isdir(local_path(url) or "") else []

    def of_pattern(self, pattern: str) -> list[File]:
        with_braces = patterns.with_brace_ranges(pattern)
        texts = patterns.expand_braces(with_braces)
        matches = self._matches_of_each(texts)
        if not any(matches) and with_braces != pattern:
            literal = patterns.expand_braces(patterns.with_literal_ranges(pattern))
            literal_matches = self._matches_of_each(literal)
            if any(literal_matches):
                texts = literal
                matches = literal_matches
        if not any(matches) and patterns.has_wildcard(texts[0]):
            raise self.unmatched(redact(pattern))
        absent = set(_absent(texts, matches))
        found = []
        for text, own in zip(texts, matches, strict=True):
            found += own
            if text in absent:
                found.append(self.file_type(self.grant.place(text), None))
        return found

    def unmatched(self, pattern: str) -> Exception:
        return ShardError(f"No {self.noun} matches {pattern}. Check the pattern, and the current folder.")

    def _matches_of_each(self, texts: list[str]) -> list[list[File]]:
        """A long range is refused at its first missing file, since its end may be mistyped."""
        may_be_folders = len(texts) < _MAX_FOLDERS
        matches: list[list[File]] = []
        for start in range(0, len(texts), _LOOKS_IN_A_ROUND):
            some = texts[start : start + _LOOKS_IN_A_ROUND]
            for text, as_typed in zip(some, self.look(some), strict=True):
                matches.append([as_typed] if as_typed.stat else self._matches(text, may_be_folders))
            if len(matches) < len(texts) and not self.missing_ok:
                # The last one's other endings may be in the next round.
                last = patterns.without_ending(some[-1])
                earlier = slice(max(start - _LOOKS_IN_A_ROUND, 0), len(matches))
                for text in _absent(texts[earlier], matches[earlier]):
                    if text in some and patterns.without_ending(text) != last:
                        raise self.missing(str(Place.of(text)))
        return matches

    def _matches(self, text: str, may_be_folder: bool) -> list[File]:
        if patterns.has_wildcard(text):
            return self.of_glob(text, patterns.glob(text, self.children))
        entries = self.children(text) if may_be_folder else {}
        return self.of_folder(text, entries) if entries else []


def _absent(texts: list[str], matches: list[list[File]]) -> list[str]:
    """The first text of each that matched nothing under any ending, as in `{0..9}.{tar,tgz}`."""
    seen = {patterns.without_ending(text) for text, own in zip(texts, matches, strict=True) if own}
    absent = []
    for text in texts:
        stem = patterns.without_ending(text)
        if stem not in seen:
            seen.add(stem)
            absent.append(text)
    return absent
