"""From what the user typed to a list of shards."""

from __future__ import annotations

import hashlib
import os
import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from chunkstore.errors import ShardError, StorageError, UsageError
from chunkstore.ingest.pipes import PIPE
from chunkstore.ingest.shard_lists import read_expected_count, read_shard_list
from chunkstore.storage import paths, patterns
from chunkstore.storage.base import Files, Stat
from chunkstore.storage.grant import Grant
from chunkstore.storage.place import Place
from chunkstore.storage.retries import Refusal
from chunkstore.storage.urls import local_path, redact, scheme_of
from chunkstore.tar.samples import is_system_name
from chunkstore.threads import ordered_map

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

STDIN = "-"
SHARD_NAME = re.compile(r"[^.].*\.(tar|tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zstd?))", re.IGNORECASE | re.DOTALL)
_IPV6_HOST = re.compile(r"\[[0-9a-f:]*::")
_LOOKS_AT_ONCE = 32
_LOOKS_IN_A_ROUND = 1024
_MAX_FOLDERS = 100
"""What a larger pattern stands for is taken for files, to spare a listing of each one that is missing."""
_STREAM = Stat(None, "", ranges=False)


@dataclass(frozen=True)
class Shard:
    place: Place
    """For a command or standard input, its `url` is the source as it was typed."""
    stat: Stat | None
    """`None` if it is missing."""
    split: str | None = None
    name: str = ""
    """What the dataset will know it by."""

    @property
    def url(self) -> str:
        return self.place.url

    @property
    def is_piped(self) -> bool:
        return self.url == STDIN or self.url.startswith(PIPE)

    @property
    def path_parts(self) -> list[str]:
        """The end of its location, from which its name is made. They hold no host, query or command."""
        if self.url == STDIN:
            return ["stdin.tar"]
        if self.is_piped:
            words = re.split(r"""[\s'"|;<>=]+""", self.url.removeprefix(PIPE))
            names = (paths.name_of(re.split(r"[?#]", word)[0]) for word in words)
            return [next(filter(SHARD_NAME.fullmatch, names), "pipe.tar")]
        parts = self.place.address.path.replace("\0", "").split("/")
        return [part for part in parts if part.strip(".")] or ["shard.tar"]

    @property
    def label(self) -> str:
        """For messages. A command may hold a secret, so it is not shown."""
        if self.is_piped:
            return "Standard input" if self.url == STDIN else f"{self.name or self.path_parts[-1]} (piped)"
        return redact(self.url)

    @property
    def origin(self) -> bytes:
        """Tells its location from others, without giving it away."""
        return hashlib.sha256(os.fsencode(redact(self.url) + self.url.partition("?")[2])).digest()[:8]


@dataclass
class Found:
    shards: list[Shard]
    expected: list[tuple[str, int, list[Shard]]]
    """Each index file, the number of samples that it promises, and the shards that it speaks of."""
    notes: list[str]
    """What the report should mention, though no shard is left out for it."""


def missing(shard: Shard) -> str:
    return f"{shard.label} does not exist. Check the name and the pattern, or pass on_error='skip'."


def find_shards(sources: Sources, grant: Grant, missing_ok: bool = False, *, variables: bool = True) -> Found:
    """`variables` is false for sources that come from a file, which must not read the environment."""
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    if not isinstance(sources, Iterable) or isinstance(sources, bytes):
        raise UsageError(f"sources must be a path, a URL, a pattern or a list of them, not {sources!r:.60}.")
    finder = _Finder(grant, missing_ok, variables)
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            raise UsageError(f"A source must be a path, a URL or a pattern, not {source!r:.60}.")
        finder.add(os.fsdecode(source))
    _check_shards(finder.found.shards, missing_ok)
    finder.note_tables()
    finder.refuse_shards_left_out()
    return finder.found


def _check_shards(shards: list[Shard], missing_ok: bool) -> None:
    if not shards:
        raise UsageError("The list of sources is empty. Give at least one shard.")
    if sum(shard.url == STDIN for shard in shards) > 1:
        raise UsageError("Standard input can be read only once. Give '-' once.")
    if len({shard.split is None for shard in shards}) > 1:
        raise UsageError(
            "A folder of splits cannot be imported together with other shards. Import each on its own."
        )
    absent = [shard for shard in shards if shard.stat is None]
    if absent and (not missing_ok or len(absent) == len(shards)):
        more = f" Of the {len(shards):,} shards, {len(absent):,} are missing." if len(absent) > 1 else ""
        raise ShardError(missing(absent[0]) + more)


def refuse_dataset(files: Files, folder: str) -> None:
    """Raise if what was given to an import has been imported already."""
    if any(name.endswith(".msgpack") for name in files.children(paths.join(folder, "versions"))):
        raise ShardError(
            f"{redact(folder)} is a chunkstore dataset already, so it needs no import. Read it as it is, or "
            "write shards from it with export_tars."
        )


class _Finder:
    """Gathers the shards of one source after another in `found`."""

    def __init__(self, grant: Grant, missing_ok: bool, variables: bool) -> None:
        self._grant = grant
        self._missing_ok = missing_ok
        self._variables = variables
        self._stores: dict[tuple[str, bool], Files] = {}
        """By the scheme, and by whether it has the options."""
        self._tables: dict[str, str | None] = {}
        """For each folder that has been listed, one of its Parquet files."""
        self._subfolders: dict[str, list[str]] = {}
        """For each folder that has been listed, the folders in it."""
        self._folders: list[str] = []
        """The sources that are folders."""
        self.found = Found([], [], [])

    def add(self, text: str) -> None:
        if not text:
            raise UsageError("A source is empty. Give a path, a URL or a pattern.")
        if text == STDIN:
            self.found.shards.append(Shard(Place(text), _STREAM))
        elif text.startswith(PIPE):
            self._add_commands(text)
        elif self._add_as_typed(text):
            return
        elif "::" in text.removeprefix(scheme_of(text)) and not _IPV6_HOST.search(text):
            for part in text.split("::"):
                self.add(part)
        elif self._variables and patterns.first_variable(text):
            self.add(_substituted(text))
        else:
            self.found.shards += self._shards_of_pattern(text)

    def note_tables(self) -> None:
        """A remote folder is not listed for this alone, which costs requests and may be forbidden."""
        urls = (shard.url for shard in self.found.shards if not shard.is_piped)
        for folder in dict.fromkeys(map(paths.folder_of, urls)):
            if not scheme_of(folder) and folder not in self._tables:
                with suppress(StorageError):
                    self._list(folder)
            if table := self._tables.get(folder):
                self.found.notes.append(
                    f"Parquet files beside the shards, such as {table!r}, were not imported. "
                    "`chunkstore join URL TABLE --on ...` adds their columns as fields."
                )
                return

    def refuse_shards_left_out(self) -> None:
        """Look for a shard that is under a folder that was given, but is neither in it nor in a split."""
        taken = {paths.folder_of(shard.url) for shard in self.found.shards}
        for top in map(_folder_key, self._folders):
            waiting = deque([top])
            while waiting:
                folder = waiting.popleft()
                name = None if folder in taken else self._first_shard_in(folder)
                if name:
                    raise ShardError(
                        f"{redact(top)} also has shards in other folders, such as "
                        f"{redact(paths.join(folder, name))}. Give a pattern: {redact(top)}/**/*.tar takes "
                        f"them all, and {redact(top)}/*.tar only those at the top."
                    )
                waiting += self._subfolders.get(folder, [])

    def _first_shard_in(self, folder: str) -> str | None:
        try:
            entries = self._list(folder)
        except StorageError:  # Such as lost+found, which only root may list.
            return None
        if entries.get("versions") and entries.get("segments"):
            self._subfolders[folder] = []
        return next(iter(_shard_names(entries)), None)

    def _files(self, place: Place) -> Files:
        key = scheme_of(place.url), bool(place.options)
        if key not in self._stores:
            self._stores[key] = place.files()
        return self._stores[key]

    def _list(self, folder: str) -> dict[str, bool]:
        entries = self._files(self._grant.place(folder)).children(folder)
        tables = (name for name in entries if name.lower().endswith(".parquet"))
        key = _folder_key(folder)
        self._tables[key] = min(tables, default=None)
        self._subfolders[key] = [paths.join(key, name) for name in _subfolder_names(entries)]
        return entries

    def _look(self, urls: list[str], split: str | None = None) -> list[Shard]:
        def look(place: Place) -> Shard:
            return Shard(place, self._files(place).stat(place.url), split)

        places = list(map(self._grant.place, urls))
        is_slow = len(places) > 1 and self._files(places[0]).remote
        return list(ordered_map(look, places, _LOOKS_AT_ONCE if is_slow else 0))

    def _add_commands(self, text: str) -> None:
        if self._variables:
            text = patterns.with_variables(text)
        for part in text.removeprefix(PIPE).split(f"::{PIPE}"):
            commands = patterns.expand_braces(part)
            self.found.shards += [Shard(Place(PIPE + command), _STREAM) for command in commands]

    def _add_as_typed(self, url: str) -> bool:
        """Whether there is a file or a folder of just this name."""
        is_pattern = "{" in patterns.with_brace_ranges(url) or "::" in url.removeprefix(scheme_of(url))
        if is_pattern and scheme_of(url).startswith("http"):
            return False
        try:
            [shard] = self._look([url])
        except Refusal as error:
            # A bucket that may not be listed answers 403 for what it does not have.
            if is_pattern and error.status == 403:
                return False
            raise
        if shard.stat:
            self.found.shards += self._shards_of_file(shard)
            return True
        entries = self._list(url)
        if entries or os.path.isdir(local_path(url) or ""):
            self.found.shards += self._shards_of_folder(url, entries)
            self._folders.append(url)
            return True
        return False

    def _shards_of_file(self, file: Shard) -> list[Shard]:
        """The file itself, or the shards that it lists."""
        name = file.path_parts[-1]
        if SHARD_NAME.fullmatch(name) or (file.stat and file.stat.size is None and not scheme_of(file.url)):
            return [file]
        files = self._files(file.place)
        listed = read_shard_list(files, file.url, name)
        if listed is None:
            return [file]
        if files.remote:
            self._grant.settle()
        shards = []
        for shard in self._look(listed.urls):
            if shard.stat:
                shards.append(shard)
            elif "{" in shard.url or patterns.has_wildcard(shard.url):
                shards += self._shards_of_pattern(shard.url)
            else:
                shards.append(shard)
        if not any(shard.stat for shard in shards):
            raise ShardError(
                f"{file.label} was read as a list of shards, but its first, {shards[0].label}, does not "
                "exist, nor does any other. Give one path or URL a line, with nothing else on it."
            )
        if listed.samples is not None:
            self.found.expected.append((file.label, listed.samples, shards))
        return shards

    def _shards_of_pattern(self, pattern: str) -> list[Shard]:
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
            raise ShardError(
                f"No shard matches {redact(pattern)}. Check the pattern, and the current folder."
            )
        absent = set(_absent(texts, matches))
        shards = []
        for text, own in zip(texts, matches, strict=True):
            shards += own
            if text in absent:
                shards.append(Shard(self._grant.place(text), None))
        return shards

    def _matches_of_each(self, texts: list[str]) -> list[list[Shard]]:
        """A long range is refused at its first missing shard, since its end may be mistyped."""
        may_be_folders = len(texts) < _MAX_FOLDERS
        matches: list[list[Shard]] = []
        for start in range(0, len(texts), _LOOKS_IN_A_ROUND):
            some = texts[start : start + _LOOKS_IN_A_ROUND]
            found = [
                self._matches(text, as_typed, may_be_folders)
                for text, as_typed in zip(some, self._look(some), strict=True)
            ]
            matches += found
            if len(matches) < len(texts) and not self._missing_ok:
                # The last one's other endings may be in the next round.
                last = patterns.without_ending(some[-1])
                earlier = slice(max(start - _LOOKS_IN_A_ROUND, 0), len(matches))
                for text in _absent(texts[earlier], matches[earlier]):
                    if text in some and patterns.without_ending(text) != last:
                        raise ShardError(missing(Shard(Place.of(text), None)))
        return matches

    def _matches(self, text: str, as_typed: Shard, may_be_folder: bool) -> list[Shard]:
        if as_typed.stat:
            return [as_typed]
        if patterns.has_wildcard(text):
            return self._shards_of_glob(text)
        entries = self._list(text) if may_be_folder else {}
        return self._shards_of_folder(text, entries) if entries else []

    def _shards_of_glob(self, pattern: str) -> list[Shard]:
        matches = patterns.glob(pattern, self._list)
        # Where some look like shards, the others are sidecars. Otherwise the pattern is taken at its word.
        urls = [url for url in matches if SHARD_NAME.fullmatch(paths.name_of(url))]
        if not urls:
            urls = [url for url in matches if not _is_sidecar(paths.name_of(url))]
        shards = self._look(urls)
        folders = set(map(paths.folder_of, urls))
        if len(folders) == 1 and paths.name_of(pattern).lower() in ("*", "*.tar"):
            self._expect(folders.pop(), shards)
        return shards

    def _shards_of_folder(self, folder: str, entries: dict[str, bool]) -> list[Shard]:
        """Those in it, or else those of each subfolder as a split."""
        if shards := self._shards_in(folder, entries, None):
            return shards
        if entries.get("versions"):
            refuse_dataset(self._files(self._grant.place(folder)), folder)
        if entries.get("data"):
            data = paths.join(folder, "data")
            inner = self._list(data)
            if any(inner.values()) or sum(entries.values()) == 1:
                return self._shards_of_folder(data, inner)
        for name in _subfolder_names(entries):
            subfolder = paths.join(folder, name)
            shards += self._shards_in(subfolder, self._list(subfolder), name)
        if not shards:
            example = f", only others such as {max(entries)!r}" if entries else ""
            raise ShardError(
                f"{redact(folder)} holds no shards (*.tar, *.tar.gz and the like){example}. Name the files "
                "with a pattern; or, for a folder of images, use import_folder."
            )
        return shards

    def _shards_in(self, folder: str, entries: dict[str, bool], split: str | None) -> list[Shard]:
        shards = self._look([paths.join(folder, name) for name in _shard_names(entries)], split)
        if shards and "meta.json" in entries:
            self._expect(folder, shards)
        return shards

    def _expect(self, folder: str, shards: list[Shard]) -> None:
        url = paths.join(folder, "meta.json")
        try:
            count = read_expected_count(self._files(self._grant.place(url)), url)
        except ValueError as error:
            self.found.notes.append(f"{redact(url)} {error}, so the count is not checked.")
            return
        if count is not None:
            self.found.expected.append((redact(url), count, shards))


def _absent(texts: list[str], matches: list[list[Shard]]) -> list[str]:
    """The first text of each that matched nothing under any ending, as in `{0..9}.{tar,tgz}`."""
    seen = {patterns.without_ending(text) for text, own in zip(texts, matches, strict=True) if own}
    absent = []
    for text in texts:
        stem = patterns.without_ending(text)
        if stem not in seen:
            seen.add(stem)
            absent.append(text)
    return absent


def _folder_key(folder: str) -> str:
    """As `paths.folder_of` gives it for a shard in it."""
    return Place.of(folder).url.removesuffix("/")


def _shard_names(entries: dict[str, bool]) -> list[str]:
    names = (name for name, is_folder in entries.items() if not is_folder and SHARD_NAME.fullmatch(name))
    return sorted(names, key=paths.natural)


def _subfolder_names(entries: dict[str, bool]) -> list[str]:
    """But for the hidden ones, and those of the system."""
    names = (name for name, is_folder in entries.items() if is_folder)
    visible = (name for name in names if not name.startswith((".", "__")) and not is_system_name(name))
    return sorted(visible, key=paths.natural)


def _substituted(text: str) -> str:
    text = patterns.with_variables(text)
    if name := patterns.first_variable(text):
        raise UsageError(
            f"${{{name}}} stands for the environment variable WDS_{name}, which is not set. Set it, or write "
            "the path out."
        )
    return text


def _is_sidecar(name: str) -> bool:
    return name.lower().endswith((".json", ".tmp", ".parquet", ".txt", ".md")) or is_system_name(name)


def plain_name(name: str) -> str:
    """The name of the tar that a compressed shard holds."""
    return re.sub(r"(\.tar)?\.(tgz|tbz2?|txz|tzst|gz|bz2|xz|zstd?)$", ".tar", name, flags=re.IGNORECASE)


def with_names(shards: list[Shard], taken: Iterable[str]) -> list[Shard]:
    """Each with a unique name: its path from the folder that all share, behind a number if that is taken."""
    locations = [shard.path_parts for shard in shards]
    folders = [parts[:-1] for parts, shard in zip(locations, shards, strict=True) if not shard.is_piped]
    shared = paths.shared_length(folders)
    used = set(map(plain_name, taken))
    copies: dict[str, int] = {}
    named = []
    for shard, parts in zip(shards, locations, strict=True):
        path = "/".join(parts if shard.is_piped else parts[shared:])
        name = path
        while plain_name(name) in used:
            copies[path] = copies.get(path, 1) + 1
            name = f"{copies[path]}/{path}"
        used.add(plain_name(name))
        named.append(replace(shard, name=name))
    return named
