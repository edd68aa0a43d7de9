"""From what the user typed to a list of shards."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from chunkstore.errors import ShardError, StorageError, UsageError
from chunkstore.ingest.pipes import PIPE
from chunkstore.ingest.shard_lists import read_expected_count, read_shard_list
from chunkstore.storage import paths, patterns
from chunkstore.storage.base import Stat
from chunkstore.storage.grant import Grant
from chunkstore.storage.listing import File, InputFile, Lister, Sources, refuse_dataset
from chunkstore.storage.place import Place
from chunkstore.storage.urls import redact, scheme_of

STDIN = "-"
SHARD_NAME = re.compile(r"[^.].*\.(tar|tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zstd?))", re.IGNORECASE | re.DOTALL)
_SIDECARS = (".json", ".tmp", ".parquet", ".txt", ".md")
_STREAM = Stat(None, "", ranges=False)


class Shard(InputFile):
    """A tar. For a command or standard input, its `url` is the source as it was typed."""

    @property
    def is_piped(self) -> bool:
        return self.url == STDIN or self.url.startswith(PIPE)

    @property
    def path_parts(self) -> list[str]:
        if self.url == STDIN:
            return ["stdin.tar"]
        if self.is_piped:
            words = re.split(r"""[\s'"|;<>=]+""", self.url.removeprefix(PIPE))
            names = (paths.name_of(re.split(r"[?#]", word)[0]) for word in words)
            return [next(filter(SHARD_NAME.fullmatch, names), "pipe.tar")]
        return super().path_parts

    @property
    def label(self) -> str:
        """For messages. A command may hold a secret, so it is not shown."""
        if self.is_piped:
            return "Standard input" if self.url == STDIN else f"{self.name or self.path_parts[-1]} (piped)"
        return super().label


@dataclass
class Found:
    shards: list[Shard] = field(default_factory=list)
    expected: list[tuple[str, int, list[Shard]]] = field(default_factory=list)
    """Each index file, the number of samples that it promises, and the shards that it speaks of."""
    notes: list[str] = field(default_factory=list)
    """What the report should mention, though no shard is left out for it."""


def find_shards(sources: Sources, grant: Grant, missing_ok: bool = False, *, variables: bool = True) -> Found:
    lister = _ShardLister(grant, missing_ok, variables)
    found = lister.found
    found.shards = lister.find(sources)
    if sum(shard.url == STDIN for shard in found.shards) > 1:
        raise UsageError("Standard input can be read only once. Give '-' once.")
    lister.note_tables()
    lister.refuse_shards_left_out()
    return found


class _ShardLister(Lister[Shard]):
    file_type = Shard
    noun = "shard"

    def __init__(self, grant: Grant, missing_ok: bool, variables: bool) -> None:
        super().__init__(grant, missing_ok, variables)
        self.found = Found()
        self._listings: dict[str, dict[str, bool]] = {}
        self._folders: list[str] = []
        """The sources that are folders."""

    def children(self, folder: str) -> dict[str, bool]:
        key = _folder_key(folder)
        if key not in self._listings:
            self._listings[key] = super().children(folder)
        return self._listings[key]

    def note_tables(self) -> None:
        """A remote folder is not listed for this alone, which costs requests and may be forbidden."""
        urls = (shard.url for shard in self.found.shards if not shard.is_piped)
        for folder in dict.fromkeys(map(paths.folder_of, urls)):
            if folder and not scheme_of(folder):
                with suppress(StorageError):
                    self.children(folder)
            if tables := [
                name for name in self._listings.get(folder, ()) if name.lower().endswith(".parquet")
            ]:
                self.found.notes.append(
                    f"Parquet files beside the shards, such as {min(tables)!r}, were not imported. "
                    "`chunkstore join URL TABLE --on ...` adds their columns as fields."
                )
                return

    def refuse_shards_left_out(self) -> None:
        """Look for a shard that is under a folder that was given, but is neither in it nor in a split."""
        taken = {paths.folder_of(shard.url) for shard in self.found.shards}
        for top in map(_folder_key, self._folders):
            folders = [top]
            for folder in folders:
                try:
                    entries = self.children(folder)
                except StorageError:  # Such as lost+found, which only root may list.
                    continue
                if folder not in taken and (names := _shard_names(entries)):
                    raise ShardError(
                        f"{redact(top)} also has shards in other folders, such as "
                        f"{redact(paths.join(folder, names[0]))}. Give a pattern: {redact(top)}/**/*.tar "
                        f"takes them all, and {redact(top)}/*.tar only those at the top."
                    )
                if folder in taken or not (entries.get("versions") and entries.get("segments")):
                    folders += [paths.join(folder, name) for name in _subfolder_names(entries)]

    def of_source(self, text: str) -> list[Shard]:
        if text == STDIN:
            return [Shard(Place(text), _STREAM)]
        if not text.startswith(PIPE):
            return super().of_source(text)
        if self.variables:
            text = patterns.with_variables(text)
        parts = text.removeprefix(PIPE).split(f"::{PIPE}")
        return [
            Shard(Place(PIPE + command), _STREAM)
            for part in parts
            for command in patterns.expand_braces(part)
        ]

    def of_file(self, file: Shard) -> list[Shard]:
        """The file itself, or the shards that it lists."""
        name = file.path_parts[-1]
        if SHARD_NAME.fullmatch(name) or (file.stat and file.stat.size is None and not scheme_of(file.url)):
            return [file]
        files = self.files(file.place)
        listed = read_shard_list(files, file.url, name)
        if listed is None:
            return [file]
        if files.remote:
            self.grant.settle()
        shards = []
        for shard in self.look(listed.urls):
            is_pattern = not shard.stat and ("{" in shard.url or patterns.has_wildcard(shard.url))
            shards += self.of_pattern(shard.url) if is_pattern else [shard]
        if not any(shard.stat for shard in shards):
            raise ShardError(
                f"{file.label} was read as a list of shards, but its first, {shards[0].label}, does not "
                "exist, nor does any other. Give one path or URL a line, with nothing else on it."
            )
        if listed.samples is not None:
            self.found.expected.append((file.label, listed.samples, shards))
        return shards

    def of_glob(self, pattern: str, urls: list[str]) -> list[Shard]:
        # Where some look like shards, the others are sidecars. Otherwise the pattern is taken at its word.
        meant = [url for url in urls if SHARD_NAME.fullmatch(paths.name_of(url))]
        shards = self.look(meant or [url for url in urls if not _is_sidecar(paths.name_of(url))])
        if not shards and any(url.lower().endswith(".parquet") for url in urls):
            raise ShardError(f"{redact(pattern)} matches tables, and no shard. Use import_tables.")
        folders = {paths.folder_of(shard.url) for shard in shards}
        if len(folders) == 1 and paths.name_of(pattern).lower() in ("*", "*.tar"):
            self._expect(folders.pop(), shards)
        return shards

    def of_folder(self, folder: str, entries: dict[str, bool]) -> list[Shard]:
        self._folders.append(folder)
        return self._shards_or_splits(folder, entries)

    def _shards_or_splits(self, folder: str, entries: dict[str, bool]) -> list[Shard]:
        """Those in it, or else those of each subfolder as a split."""
        if shards := self._shards_in(folder, None):
            return shards
        if entries.get("versions"):
            refuse_dataset(self.children, folder)
        if entries.get("data"):
            data = paths.join(folder, "data")
            inner = self.children(data)
            if any(inner.values()) or sum(entries.values()) == 1:
                return self._shards_or_splits(data, inner)
        for name in _subfolder_names(entries):
            shards += self._shards_in(paths.join(folder, name), name)
        if not shards:
            example = f", only others such as {max(entries)!r}" if entries else ""
            raise ShardError(
                f"{redact(folder)} holds no shards (*.tar, *.tar.gz and the like){example}. Name the files "
                "with a pattern; or use import_folder for images and sounds, or import_tables for tables."
            )
        return shards

    def _shards_in(self, folder: str, split: str | None) -> list[Shard]:
        entries = self.children(folder)
        shards = self.look([paths.join(folder, name) for name in _shard_names(entries)], split)
        if shards and "meta.json" in entries:
            self._expect(folder, shards)
        return shards

    def _expect(self, folder: str, shards: list[Shard]) -> None:
        url = paths.join(folder, "meta.json")
        try:
            count = read_expected_count(self.files(self.grant.place(url)), url)
        except ValueError as error:
            self.found.notes.append(f"{redact(url)} {error}, so the count is not checked.")
            return
        if count is not None:
            self.found.expected.append((redact(url), count, shards))


def _folder_key(folder: str) -> str:
    """As `paths.folder_of` gives it for a shard in it."""
    return Place.of(folder).url.removesuffix("/")


def _shard_names(entries: dict[str, bool]) -> list[str]:
    names = (name for name, is_folder in entries.items() if not is_folder and SHARD_NAME.fullmatch(name))
    return sorted(names, key=paths.natural)


def _subfolder_names(entries: dict[str, bool]) -> list[str]:
    names = (name for name, is_folder in entries.items() if is_folder and not name.startswith("__"))
    return sorted((name for name in names if not paths.is_hidden(name)), key=paths.natural)


def _is_sidecar(name: str) -> bool:
    return name.lower().endswith(_SIDECARS) or paths.is_system_name(name)


def plain_name(name: str) -> str:
    """The name of the tar that a compressed shard holds."""
    return re.sub(r"(\.tar)?\.(tgz|tbz2?|txz|tzst|gz|bz2|xz|zstd?)$", ".tar", name, flags=re.IGNORECASE)


def with_names(shards: list[File], taken: Iterable[str]) -> list[File]:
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
