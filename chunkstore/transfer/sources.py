"""From what the user typed to a list of shards."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any
from urllib.parse import unquote

from braceexpand import braceexpand

from chunkstore.errors import ShardError, UsageError
from chunkstore.storage.base import Stat
from chunkstore.storage.files import Files, files_at
from chunkstore.storage.names import local_path, redact, scheme_of
from chunkstore.storage.resolve import Options
from chunkstore.storage.retries import Refusal
from chunkstore.transfer.pipes import PIPE
from chunkstore.transfer.sidecars import read_expected_count

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

STDIN = "-"
MAX_SHARDS = 2_000_000
SHARD_NAME = re.compile(r"[^.].*\.(tar|tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zstd?))", re.IGNORECASE | re.DOTALL)
_STREAM = Stat(None, "", ranges=False)


@dataclass(frozen=True)
class Shard:
    url: str
    stat: Stat | None
    """`None` if it is missing."""
    split: str | None = None
    name: str = ""
    """What the dataset will know it by."""

    @property
    def is_piped(self) -> bool:
        return self.url == STDIN or self.url.startswith(PIPE)

    @property
    def path_parts(self) -> list[str]:
        """The end of its location, from which its name is made. They hold no host, query or command."""
        if self.url == STDIN:
            return ["stdin.tar"]
        if self.is_piped:
            words = (
                re.split(r"[?#]", word)[0].rpartition("/")[2]
                for word in re.split(r"""[\s'"|;<>=]+""", self.url[len(PIPE) :])
            )
            return [next((word for word in words if SHARD_NAME.fullmatch(word)), "pipe.tar")]
        path = local_path(self.url) or redact(self.url).partition("://")[2].partition("/")[2]
        parts = (
            (unquote(path) if scheme_of(self.url).startswith("http") else path)
            .replace(os.sep, "/")
            .split("/")
        )
        return [part.replace("\0", "") for part in parts if part.strip(".\0")] or ["shard.tar"]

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
    """Each `meta.json`, the number of samples that it promises, and the shards that it speaks of."""
    notes: list[str]
    """What the user must be warned of."""


def natural(name: str) -> list[Any]:
    """A key that sorts 2 before 10."""
    return [
        [
            (len(p.lstrip("0")), p.lstrip("0")) if n % 2 else p
            for n, p in enumerate(re.split("([0-9]+)", name))
        ],
        name,
    ]


def join(folder: str, name: str) -> str:
    return folder + "/" * (not folder.endswith("/")) + name


def missing(shard: Shard) -> str:
    return f"{shard.label} does not exist. Check the name and the pattern, or pass on_error='skip'."


def find_shards(sources: Sources, options: Options, missing_ok: bool = False) -> Found:
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    if not isinstance(sources, Iterable) or isinstance(sources, bytes):
        raise UsageError(f"sources must be a path, a URL, a pattern or a list of them, not {sources!r:.60}.")
    finder = _Finder(options)
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            raise UsageError(f"A source must be a path, a URL or a pattern, not {source!r:.60}.")
        finder.add(os.fsdecode(source))
    shards = finder.found.shards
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
    return finder.found


class _Finder:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._stores: dict[str, Files] = {}
        self.found = Found([], [], [])

    def _files(self, url: str) -> Files:
        if (scheme := scheme_of(url)) not in self._stores:
            self._stores[scheme] = files_at(url, self._options)
        return self._stores[scheme]

    def add(self, text: str) -> None:
        if not text:
            raise UsageError("A source is empty. Give a path, a URL or a pattern.")
        if text == STDIN:
            self.found.shards.append(Shard(text, _STREAM))
        elif text.startswith(PIPE):
            commands = (
                command
                for part in text.split(f"::{PIPE}")
                for command in _expand_braces(part.removeprefix(PIPE))
            )
            self.found.shards += [Shard(PIPE + command, _STREAM) for command in commands]
        elif self._add_as_typed(text):
            return
        elif "::" in text.removeprefix(scheme_of(text)) and not re.search(r"\[[0-9a-f:]*::", text):
            for part in text.split("::"):
                self.add(part)
        else:
            self._add_patterns(_expand_braces(text))

    def _add_as_typed(self, url: str) -> bool:
        files = self._files(url)
        is_pattern = "{" in url or "::" in url.removeprefix(scheme_of(url))
        try:
            stat = None if is_pattern and scheme_of(url).startswith("http") else files.stat(url)
        except Refusal as error:
            # A bucket that may not be listed answers 403 for what it does not have.
            if is_pattern and error.status == 403:
                return False
            raise
        if stat:
            self.found.shards.append(Shard(local_path(url) or url, stat))
            return True
        if (entries := files.children(url)) or os.path.isdir(local_path(url) or ""):
            self._add_folder(url, entries)
            return True
        return False

    def _add_patterns(self, patterns: list[str]) -> None:
        urls = []
        for pattern in patterns:
            if (
                re.search(r"[*?[]", pattern)
                and not scheme_of(pattern).startswith("http")
                and not self._files(pattern).stat(pattern)
            ):
                urls += self._glob(pattern)
            else:
                urls.append(pattern)
        for shard in self._stat_all(urls):
            if (
                shard.stat is None
                and len(urls) < 100
                and (entries := self._files(shard.url).children(shard.url))
            ):
                self._add_folder(shard.url, entries)
            else:
                self.found.shards.append(shard)

    def _stat_all(self, urls: list[str], split: str | None = None) -> list[Shard]:
        def look(url: str) -> Shard:
            return Shard(local_path(url) or url, self._files(url).stat(url), split)

        if not urls or not self._files(urls[0]).remote:
            return list(map(look, urls))
        pool = ThreadPoolExecutor(32)
        try:
            return list(pool.map(look, urls))
        finally:
            pool.shutdown(cancel_futures=True)

    def _glob(self, pattern: str) -> list[str]:
        parts = pattern.split("/")
        first = next(at for at, part in enumerate(parts) if re.search(r"[*?[]", part))
        root = "/".join(parts[:first]) or ("/" if first else ".")
        matches = sorted(set(self._match(root, parts[first:])), key=natural)
        # Where some look like shards, the others are sidecars. Where none does, the pattern is taken at its
        # word.
        shards = [url for url in matches if SHARD_NAME.fullmatch(url.rpartition("/")[2])]
        shards = shards or [
            url for url in matches if not url.lower().endswith((".json", ".tmp", ".parquet", ".txt", ".md"))
        ]
        if not shards:
            raise ShardError(
                f"No shard matches {redact(pattern)}. Check the pattern, and the current folder."
            )
        if len(folders := {url.rpartition("/")[0] for url in shards}) == 1 and parts[-1].lower() in (
            "*",
            "*.tar",
        ):
            self._expect(folders.pop(), [Shard(local_path(url) or url, None) for url in shards])
        return shards

    def _match(self, folder: str, parts: list[str]) -> Iterator[str]:
        head, *rest = parts
        if head in ("", ".", "..") and rest:
            yield from self._match(join(folder, head), rest)
            return
        if head == "**":
            yield from self._match(folder, rest or ["*"])
        for name, is_folder in self._files(folder).children(folder).items():
            if name.startswith(".") and not head.startswith("."):
                continue
            if head == "**":
                if is_folder and not os.path.islink(join(folder, name)):
                    yield from self._match(join(folder, name), parts)
            elif (name == head or fnmatchcase(name, head)) and is_folder == bool(rest):
                yield from self._match(join(folder, name), rest) if rest else [join(folder, name)]

    def _add_folder(self, folder: str, entries: dict[str, bool]) -> None:
        if self._add_shards_in(folder, entries, None):
            return
        files, count = self._files(folder), len(self.found.shards)
        if entries.get("data"):
            inner = files.children(data := join(folder, "data"))
            if any(inner.values()) or sum(entries.values()) == 1:
                return self._add_folder(data, inner)
        for name in sorted(entries, key=natural):
            if entries[name] and not name.startswith((".", "__")):
                self._add_shards_in(join(folder, name), files.children(join(folder, name)), name)
        if len(self.found.shards) == count:
            raise ShardError(
                f"{redact(folder)} holds no shards (*.tar, *.tar.gz and the like). "
                "Name the files with a pattern; "
                "or, for class folders of images, use import_folder."
            )

    def _add_shards_in(self, folder: str, entries: dict[str, bool], split: str | None) -> bool:
        names = sorted(
            (name for name in entries if not entries[name] and SHARD_NAME.fullmatch(name)), key=natural
        )
        shards = self._stat_all([join(folder, name) for name in names], split)
        self.found.shards += shards
        if shards and "meta.json" in entries:
            self._expect(folder, shards)
        return bool(shards)

    def _expect(self, folder: str, shards: list[Shard]) -> None:
        url = join(folder, "meta.json")
        if (count := read_expected_count(self._files(url), url)) is not None:
            self.found.expected.append((redact(url), count, shards))


def _expand_braces(text: str) -> list[str]:
    try:
        # In a command, ${NAME} and {} are the shell's.
        guarded = re.sub(r"\$\{([^{}]*)\}", "$\0\\1\1", text)
        urls = [
            url.replace("\0", "{").replace("\1", "}")
            for url in islice(braceexpand(guarded, escape=False), MAX_SHARDS + 1)
        ]
    except ValueError:  # The braces do not balance.
        return [text]
    if len(urls) > MAX_SHARDS:
        raise UsageError(f"The pattern stands for more than {MAX_SHARDS:,} shards. Check its braces.")
    return urls


def plain_name(name: str) -> str:
    """The name of the tar that a compressed shard holds."""
    return re.sub(r"(\.tar)?\.(tgz|tbz2?|txz|tzst|gz|bz2|xz|zstd?)$", ".tar", name, flags=re.IGNORECASE)


def with_names(shards: list[Shard], taken: Iterable[str]) -> list[Shard]:
    """Each with a unique name: its path from the folder that they all share, behind a number if that is
    taken.
    """
    paths = [shard.path_parts for shard in shards]
    folders = [parts[:-1] for parts, shard in zip(paths, shards, strict=True) if not shard.is_piped]
    shared = len(os.path.commonprefix(folders))  # type: ignore[arg-type]  # noqa: RUF071
    used, named = set(map(plain_name, taken)), []
    copies: dict[str, int] = {}
    for shard, parts in zip(shards, paths, strict=True):
        name = first = "/".join(parts[0 if shard.is_piped else shared :])
        while plain_name(name) in used:
            copies[first] = copies.get(first, 1) + 1
            name = f"{copies[first]}/{first}"
        used.add(plain_name(name))
        named.append(replace(shard, name=name))
    return named
