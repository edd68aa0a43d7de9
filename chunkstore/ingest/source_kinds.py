"""Tells which import some sources are for, as `chunkstore import` must."""

from __future__ import annotations

from contextlib import suppress
from typing import Literal

from chunkstore.errors import ShardError
from chunkstore.ingest.pipes import PIPE
from chunkstore.ingest.shard_lists import read_shard_list
from chunkstore.ingest.shards import SHARD_NAME, STDIN
from chunkstore.ingest.trees import METADATA, medium_of
from chunkstore.storage import paths, patterns
from chunkstore.storage.base import Files
from chunkstore.storage.grant import Grant
from chunkstore.storage.listing import walk
from chunkstore.tables.inputs.files import format_of_file

SourceKind = Literal["tars", "tables", "folder"]

_HEAD = 4096


def kind_of(sources: list[str], grant: Grant) -> SourceKind:
    """By the first source, unless any is a shard. What is nothing else is left to the import of tars."""
    if any(
        own == STDIN or own.startswith(PIPE) or SHARD_NAME.fullmatch(paths.name_of(own)) for own in sources
    ):
        return "tars"
    source = sources[0]
    files = grant.place(source).files()
    if format_of_file(source):
        return "tars" if _lists_shards(files, source) else "tables"
    if not files.children(source):
        source = patterns.expand_braces(patterns.with_brace_ranges(patterns.with_variables(source)))[0]
        urls = patterns.glob(source, files.children) if patterns.has_wildcard(source) else [source]
        if any(SHARD_NAME.fullmatch(paths.name_of(url)) for url in urls):
            return "tars"
        if any(map(format_of_file, urls)):
            return "tables"
    return _kind_of_folder(files, source)


def _lists_shards(files: Files, url: str) -> bool:
    """A `.json` or a `.csv` may be a list of shards."""
    if (
        not url.partition("?")[0].lower().endswith((".json", ".csv"))
        or "{" in url
        or patterns.has_wildcard(url)
    ):
        return False
    with suppress(FileNotFoundError, ShardError):
        head = files.read_bytes(url, _HEAD)[:_HEAD].replace(b"\0", b"").lower()
        if b'"shardlist"' in head:
            return True
        name = paths.name_of(url.partition("?")[0])
        listed = read_shard_list(files, url, name) if b".t" in head else None
        if listed:
            return all(SHARD_NAME.fullmatch(paths.name_of(own.partition("?")[0])) for own in listed.urls)
    return False


def _kind_of_folder(files: Files, root: str) -> SourceKind:
    entries = files.children(root)
    if any(map(SHARD_NAME.fullmatch, entries)):
        return "tars"
    # A repository of tables may have some pictures for its card.
    names = [*entries, *(files.children(paths.join(root, "data")) if entries.get("data") else ())]
    has_card = "README.md" in entries
    kind: SourceKind = "tars"
    if has_card and not any(map(SHARD_NAME.fullmatch, names)) and any(map(_is_whole_table, names)):
        return "tables"
    for path, is_folder in walk(files.children, root):
        if is_folder:
            continue
        if SHARD_NAME.fullmatch(path[-1]):
            return "tars"
        # One at the top may only illustrate the folders beside it.
        if medium_of(path) and len(path) > 1:
            return "folder"
        if medium_of(path):
            kind = "folder"
        elif format_of_file(path[-1]) and (kind == "tars" or (has_card and _is_whole_table(path[-1]))):
            kind = "tables"
    return kind


def _is_whole_table(name: str) -> bool:
    """Whether it is likelier to hold the samples than to describe files."""
    return format_of_file(name) in ("Parquet", "Arrow") and name.lower() not in METADATA
