"""The files that list or count shards: other tools' indexes, and people's own lists."""

from __future__ import annotations

import json
import os
import re
from typing import Any, NamedTuple

from chunkstore.errors import ShardError
from chunkstore.storage import paths
from chunkstore.storage.base import Files
from chunkstore.storage.urls import local_path, redact, scheme_of
from chunkstore.tar.headers import BLOCK
from chunkstore.tar.stream import compression_of

_MAX_META = 1 << 20
_MAX_LIST = 256 << 20
_LIST_EXTENSIONS = ("txt", "json", "list", "lst", "urls", "csv", "yml", "yaml")
META_KEYS = ("n_shards", "samples_per_shard", "n_leftover")


def read_expected_count(files: Files, url: str) -> int | None:
    """The samples that a `meta.json` promises. One that is about something else is passed over.

    Raises:
        ValueError: With the rest of a sentence that starts with the file's name, if it is unreadable.
    """
    try:
        meta = json.loads(files.read_bytes(url, _MAX_META))
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error})") from None
    if not isinstance(meta, dict) or not any(key in meta for key in META_KEYS):
        return None
    numbers = [meta.get("n_shards"), meta.get("samples_per_shard"), meta.get("n_leftover", 0)]
    if not all(map(_is_count, numbers)):
        raise ValueError(f"needs whole numbers for {', '.join(META_KEYS)}")
    shards, each, leftover = map(int, numbers)  # type: ignore[arg-type]
    return shards * each + leftover


def _is_count(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return 0 <= value < 1e18 and value == int(value)


class ShardList(NamedTuple):
    urls: list[str]
    samples: int | None
    """What they hold in all, if the list says."""


def read_shard_list(files: Files, url: str, name: str) -> ShardList | None:
    """The shards that a file lists: one a line, or as JSON. `None` if it is not such a text.

    A list is data: it cannot run a command, and a remote one cannot lead to this machine's files.
    """
    label = redact(url)
    extension = name.rpartition(".")[2].lower()
    if files.remote and extension not in _LIST_EXTENSIONS:
        return None
    if not _starts_like_a_list(files.read_bytes(url, BLOCK)[:BLOCK]):
        return None
    if extension in ("yml", "yaml"):
        raise ShardError(f"{label} is a mix file, not a shard. Read it with load_mix, or name its shards.")
    data = files.read_bytes(url, _MAX_LIST)
    if len(data) > _MAX_LIST:
        raise ShardError(
            f"{label} is text, but a list of shards has {_MAX_LIST >> 20} MiB at most. Split it."
        )
    try:
        text = data.decode(json.detect_encoding(data)).strip()
    except UnicodeError as error:
        raise ShardError(f"{label} is not a tar, nor text in UTF-8 ({error}). Save the list so.") from None
    if extension == "json" or re.match(r'\[\s*["{\]]|\{\s*"', text):
        entries, samples = _json_entries(text, label)
    else:
        lines = (line.strip() for line in text.splitlines())
        entries = [line.strip('"') for line in lines if line and not line.startswith("#")]
        samples = None
    if not entries:
        raise ShardError(f"{label} lists no shards. Give one path or URL a line.")
    return ShardList([_located(entry, url) for entry in entries], samples)


def _starts_like_a_list(head: bytes) -> bool:
    """What is plainly something else is left to the tar reader, which names it."""
    text = head.decode(json.detect_encoding(head), "replace").lstrip()
    if not text or compression_of(head) or text.startswith(("<", "version https://git-lfs")):
        return False
    return not re.search(r"[\x00-\x08\x0e-\x1f]", text)


def _json_entries(text: str, label: str) -> tuple[list[str], int | None]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ShardError(
            f"{label} is not a tar, nor valid JSON ({error}). Mend the list; or, for JSON Lines, use "
            "import_tables."
        ) from None
    if isinstance(document, dict) and ("shardlist" in document or "datasets" in document):
        shards = _wids_shards(document, label)
    elif isinstance(document, dict) and all(map(_is_count, document.values())):
        shards = [{"url": name, "nsamples": count} for name, count in document.items()]
    else:
        shards = _listed_shards(document, "", label)
    counts: list[Any] = [shard.get("nsamples") for shard in shards]
    samples = int(sum(counts)) if all(map(_is_count, counts)) else None
    return [shard["url"] for shard in shards], samples


def _wids_shards(index: dict[str, Any], label: str) -> list[dict[str, Any]]:
    """Those of a wids index itself, then those of each of its `datasets`."""
    shards = _listed_shards(index.get("shardlist", []), index.get("base") or "", label)
    parts = index.get("datasets", [])
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise _not_a_list(label)
    for part in parts:
        if "source_url" in part:
            raise ShardError(
                f"{label} refers to another index, {redact(str(part['source_url']))}, which is not followed. "
                "Put that one's shardlist in its place, or give each index as a source without the reference."
            )
        if "shardlist" not in part:
            raise _not_a_list(label)
        shards += _wids_shards(part, label)
    return shards


def _listed_shards(items: object, base: object, label: str) -> list[dict[str, Any]]:
    if not isinstance(items, list) or not isinstance(base, str):
        raise _not_a_list(label)
    shards = []
    for item in items:
        shard = item if isinstance(item, dict) else {"url": item}
        url = shard.get("url")
        if not isinstance(url, str) or not url:
            raise _not_a_list(label)
        if base and paths.is_relative(url):
            url = paths.join(base, url)
        shards.append(shard | {"url": url})
    return shards


def _not_a_list(label: str) -> ShardError:
    return ShardError(
        f'{label} is JSON, but not a list of shards. Write ["a.tar", "b.tar"], or give a shardindex.json; '
        "or, for rows of data, use import_tables."
    )


def _may_be_local(entry: str) -> bool:
    """A chain such as `zip://a.tar::/b.zip` is read from its last link."""
    scheme = scheme_of(entry)
    if "::" in scheme:
        return True
    if scheme.startswith("http"):
        return False
    return local_path(entry.rpartition("::")[2]) is not None


def _located(entry: str, list_url: str) -> str:
    label = redact(list_url)
    if entry == "-" or re.search(r"(^|::|[/\\])pipe:", entry):
        raise ShardError(
            f"{label} lists a pipe: command or standard input, which a file may not. If you trust it, give "
            "the command as a source itself."
        )
    is_remote = local_path(list_url) is None
    if paths.is_relative(entry):
        folder = paths.folder_of(list_url.partition("?")[0] if is_remote else list_url)
        beside = paths.join(folder, entry)
        # `ls` and `find` give paths from the current folder, wherever the list is saved.
        if not is_remote and not os.path.exists(beside) and os.path.exists(entry):
            return entry
        return beside
    if is_remote and _may_be_local(entry):
        raise ShardError(f"{label} is remote, and may not name a file of this machine. Download the list.")
    return entry
