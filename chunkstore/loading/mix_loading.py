"""`load_mix`: opens the datasets that a mix file lists, and imports its shards into the cache folder."""

from __future__ import annotations

import os
import re
from itertools import product
from typing import Any

import xxhash

from chunkstore.api import opening
from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.errors import ChunkstoreError, DatasetNotFoundError, ShardError, StorageError, UsageError
from chunkstore.ingest.pipes import PIPE
from chunkstore.ingest.shards import STDIN, find_shards
from chunkstore.ingest.tars import import_tars
from chunkstore.loading.mix_file import MAX_BYTES, Entry, parse_mix_file
from chunkstore.loading.mixes import Mix
from chunkstore.loading.packing import pack
from chunkstore.loading.sources import MixSource
from chunkstore.storage import disk, paths
from chunkstore.storage.cache import default_cache_dir
from chunkstore.storage.grant import Grant
from chunkstore.storage.locks import Locks
from chunkstore.storage.resolve import Options
from chunkstore.storage.urls import local_path, redact, scheme_of


def load_mix(
    path: str | os.PathLike[str],
    *,
    allow_pipe: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
) -> Mix:
    """The mix that a `*.ds.yml` file describes.

    Args:
        path: The file's path or URL. Relative paths in it start at its folder.
        allow_pipe: Let the file run commands, as `pipe:` shards.
        progress: Show a bar while shards are imported into the cache. By default, only on a terminal.
        storage_options: The options of the store that holds the file or its datasets.

    Example:
        >>> with open("train.ds.yml", "w") as file:
        ...     print("datasets: [{url: photos, epoch: 200}]", file=file)
        >>> len(cs.load_mix("train.ds.yml"))
        200
    """
    grant = Grant(storage_options)
    place = grant.place(path)
    url = place.url
    name = redact(path)
    if place.service:
        grant.settle()
    try:
        data = place.files().read_bytes(url, MAX_BYTES)
    except FileNotFoundError:
        raise DatasetNotFoundError(f"There is no mix file {name}. Check the path.") from None
    file = parse_mix_file(data, name)
    folder = paths.folder_of(url.partition("?")[0] if scheme_of(url) else url)
    for entry in file.entries:
        _check_commands(entry, file.prefix, allow_pipe)
    sources = []
    for entry in file.entries:
        try:
            shards = _shard_patterns(entry, file.prefix, folder, grant)
            sources.append(_open_source(entry, shards, folder, progress, grant))
        except ChunkstoreError as error:
            raise type(error)(f"{entry.where}: {_variable_hint(entry, file.prefix)}{error}") from error
    try:
        return Mix(sources, file.epoch)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def _variable_hint(entry: Entry, prefix: str) -> str:
    texts = [entry.url] if entry.url else [prefix, *entry.buckets, *entry.shards]
    match = re.search(r"\$\w+|\$\{\w+\}", " ".join(texts))
    if match is None or PIPE in "".join(texts):
        return ""
    return (
        f"{match[0]} is not expanded, because a mix file does not read environment variables. Write the "
        "path out, or give it from the file's folder. "
    )


def _resolved(folder: str, location: str) -> str:
    """A mix file's relative paths start at its own folder."""
    if paths.is_relative(location):
        return paths.join(folder, location)
    return location


def _split_patterns(text: str) -> list[str]:
    """`::` joins several patterns, except in a command and in a chain of protocols."""
    if text.startswith(PIPE) or "::" in scheme_of(text):
        return [text]
    return text.split("::")


def _check_commands(entry: Entry, prefix: str, allow_pipe: bool) -> None:
    for bucket, shards in product(entry.buckets, entry.shards):
        for part in _split_patterns(prefix + bucket + shards):
            if part == STDIN or (PIPE in part and not allow_pipe):
                raise UsageError(
                    f"{entry.where}: 'shards' would run a command or read standard input. If you trust the "
                    "file, pass allow_pipe=True for commands."
                )


def _shard_patterns(entry: Entry, prefix: str, folder: str, grant: Grant) -> list[str]:
    def located(text: str) -> list[str]:
        return [part if part.startswith(PIPE) else _resolved(folder, part) for part in _split_patterns(text)]

    patterns = []
    for bucket, shards in product(entry.buckets, entry.shards):
        joined = located(prefix + bucket + shards)
        is_plain = not bucket or bucket.endswith("/") or shards.startswith("/")
        # A bucket with no final slash is a folder, unless it is the start of the shards' names.
        if is_plain or _finds_shards(joined, bucket, grant):
            patterns += joined
        else:
            patterns += located(f"{prefix}{bucket}/{shards}")
    return patterns


def _finds_shards(patterns: list[str], bucket: str, grant: Grant) -> bool:
    if any(pattern.startswith(PIPE) for pattern in patterns):
        # A command cannot be tried, so the bucket's last character decides.
        return not bucket[-1].isalnum()
    try:
        find_shards(patterns, grant, missing_ok=True, variables=False)
    except (ShardError, StorageError):
        return False
    return True


def _open_source(
    entry: Entry, shards: list[str], folder: str, progress: bool | None, grant: Grant
) -> MixSource:
    if entry.cachedir is None:
        cache = default_cache_dir()
    else:
        cache = _resolved(local_path(folder) or os.getcwd(), entry.cachedir)
    digest = None
    if entry.url is None:
        ds, digest = _open_cached_import(shards, cache, progress, grant)
    else:
        choice: dict[str, Any] = {"version": entry.version, "split": entry.split, "view": entry.view}
        if entry.cachesize is not None:
            choice["cache_size"] = entry.cachesize
        place = grant.place(_resolved(folder, entry.url))
        ds = opening.open(place.storage(), cache_dir=cache, **choice)
    if entry.fields is not None:
        ds = ds.select(*entry.fields)
    return MixSource(pack(ds, **entry.pack) if entry.pack else ds, entry.name, entry.sampling, digest)


def _open_cached_import(
    patterns: list[str], cache: str, progress: bool | None, grant: Grant
) -> tuple[Dataset, str]:
    """A copy is named after the shards as they are now, so a changed shard gives a new one."""
    shards = find_shards(patterns, grant, variables=False).shards
    name = xxhash.xxh3_128_hexdigest(ascii([(shard.origin, shard.stat) for shard in shards]).encode())
    folder = os.path.join(os.path.expanduser(cache), "shards", name)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise disk.failure("make the cache folder", folder, error) from error
    locks = Locks(folder + ".lock")
    try:
        locks.acquire(0, float("inf"))
        try:
            ds = opening.open(folder)
        except DatasetNotFoundError:
            # A mix file is webdataset's own format, in which an id ends at the first dot.
            urls = [shard.url for shard in shards]
            import_tars(urls, folder, key_split="first", progress=progress, source_options=grant)
            ds = opening.open(folder)
    finally:
        locks.close()
    digests = (source.facts.digest for source, _ in selection_of(ds).snapshot.sources())
    return ds, xxhash.xxh3_64_hexdigest(b"".join(digests))
