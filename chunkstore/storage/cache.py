"""The disk cache for remote objects, which all processes of a machine share.

Each object has one sparse file: a list of the extents that it holds, then its bytes at their own offsets.
Nothing in it is trusted. Readers check what they get, and `forget` the objects that fail.
"""

from __future__ import annotations

import os
import re
import struct
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import xxhash

from chunkstore.errors import UsageError
from chunkstore.format.byte_ranges import Range
from chunkstore.storage import disk, platform
from chunkstore.storage.base import Storage, has_location
from chunkstore.storage.locks import Locks
from chunkstore.threads import lazy_property

Fetch = Callable[[Sequence[Range]], Sequence[bytes | None]]
Found = dict[Range, bytes | None]

DEFAULT_CACHE_SIZE = 10 << 30

_OWN_FILE = re.compile(r"[0-9a-f]{32}\.piece")
_EXTENT = struct.Struct("<QQ")
_DATA_AT = 256 << 10
_PAGE = 4096
_USAGE_LOCK = 0
_PATIENCE_SECONDS = 30.0
_EVICT_TO = 0.85
_EVICT_FROM = (1 + _EVICT_TO) / 2
"""Below this share of the bound, a new count has found enough room to go on with."""
_WORTH_A_CUT = 48 << 10
_LOCKS_PER_OBJECT = 1 << 30


def default_cache_dir() -> str:
    if folder := os.environ.get("CHUNKSTORE_CACHE_DIR"):
        return folder
    import platformdirs

    return platformdirs.user_cache_dir("chunkstore")


def _pieces_in(folder: str | os.PathLike[str]) -> str:
    return os.path.join(os.path.abspath(os.path.expanduser(folder)), "pieces-1")


class _CacheFile(NamedTuple):
    used_at: float
    size: int
    path: str


class DiskCache:
    """A folder of pieces, within `size` bytes. It holds nothing open. A failure of the disk is a miss."""

    def __init__(self, folder: str | os.PathLike[str] | None, size: Any) -> None:
        """With no `folder`, it is in the default one, which a local dataset never needs to look up."""
        if isinstance(size, bool) or not isinstance(size, Real) or not 0 <= float(size) < 1 << 63:
            raise UsageError(f"cache_size must be a number of bytes, not {size!r}.")
        if not isinstance(folder, str | os.PathLike | None):
            raise UsageError(f"cache_dir must be a path, or None for no cache; not {folder!r}.")
        self._given = None if folder is None else _pieces_in(folder)
        self.size: int = int(float(size))

    @lazy_property
    def folder(self) -> str:
        return self._given or _pieces_in(default_cache_dir())

    def read(self, storage: Storage, ranges: Sequence[Range], fetch: Fetch) -> list[bytes | None]:
        """The ranges. Of processes that miss the same one together, one fetches it and the others wait."""
        names = {name for name, _, _ in ranges}
        paths = {name: self._path(storage, name) for name in names}
        found = _look_up(paths, ranges)
        missing = [wanted for wanted in ranges if wanted not in found]
        if missing:
            with self._locks() as locks:
                found |= self._fetch_or_wait(paths, missing, fetch, locks)
        return [found[wanted] for wanted in ranges]

    def forget(self, storage: Storage, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(self._path(storage, name))

    def save(self, storage: Storage, name: str, data: bytes) -> None:
        """Keep a whole small object whose name, unlike a random one, could mean another on another server."""
        if not has_location(storage) or self.load(storage, name) == data:
            return
        name += storage.endpoint
        self.forget(storage, [name])
        with self._locks() as locks:
            self._keep({name: self._path(storage, name)}, {(name, 0, len(data)): data}, locks)

    def load(self, storage: Storage, name: str) -> bytes | None:
        if not has_location(storage):
            return None
        path = self._path(storage, name + storage.endpoint)
        with suppress(OSError), _opened(path, os.O_RDONLY) as descriptor:
            size = max(os.fstat(descriptor).st_size - _DATA_AT, 0)
            return disk.read_at(descriptor, _DATA_AT, size)
        return None

    def _path(self, storage: Storage, name: str) -> str:
        digest = xxhash.xxh3_128_hexdigest(os.fsencode(f"{storage!s}\0{name}"))
        return os.path.join(self.folder, digest + ".piece")

    @contextmanager
    def _locks(self) -> Iterator[Locks]:
        with suppress(OSError):
            os.makedirs(self.folder, 0o700, exist_ok=True)
        locks = Locks(os.path.join(self.folder, "usage"))
        try:
            yield locks
        finally:
            locks.close()

    def _fetch_or_wait(
        self, paths: dict[str, str], missing: list[Range], fetch: Fetch, locks: Locks
    ) -> Found:
        found: Found = {}
        spans = {(name, start, end): _lock_span(paths[name], start, end) for name, start, end in missing}
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            # Locks are only tried, and all are let go before any wait, so none can deadlock.
            late = time.monotonic() > deadline
            own = [wanted for wanted in missing if locks.try_lock(*spans[wanted]) or late]
            found |= self._complete(paths, own, fetch, locks)
            locks.release_all()
            missing = [wanted for wanted in missing if wanted not in found]
            if not missing:
                return found
            locks.wait_for(*spans[missing[0]], deadline)

    def _complete(self, paths: dict[str, str], ranges: list[Range], fetch: Fetch, locks: Locks) -> Found:
        """Fetch what the cache lacks of these ranges."""
        parts_of = {wanted: _cut_at_extents(paths[wanted[0]], wanted) for wanted in ranges}
        all_parts = list(dict.fromkeys(part for parts in parts_of.values() for part in parts))
        found = _look_up(paths, all_parts)
        needed = [part for part in all_parts if part not in found]
        if needed:
            fetched = dict(zip(needed, fetch(needed), strict=True))
            self._keep(paths, fetched, locks)
            found |= fetched
        return {wanted: _join([found[part] for part in parts]) for wanted, parts in parts_of.items()}

    def _keep(self, paths: dict[str, str], fetched: Found, locks: Locks) -> None:
        pieces_by_name = defaultdict(list)
        for (name, start, end), data in fetched.items():
            if data is not None and len(data) == end - start:
                pieces_by_name[name].append((start, data))
        with suppress(OSError):
            for name, pieces in pieces_by_name.items():
                # One lock covers the count and the write, so that an eviction never counts half a write.
                with locks.held(_USAGE_LOCK):
                    cost = _cost(paths[name], pieces)
                    if cost <= self.size:
                        self._make_room(cost, locks.descriptor)
                        _add_pieces(paths[name], pieces)

    def _make_room(self, cost: int, counter: int) -> None:
        """The count runs ahead of the truth, which is measured when the count reaches the bound."""
        stored = disk.read_at(counter, 0, 8)
        used = int.from_bytes(stored, "little") if len(stored) == 8 else self.size
        if used + cost > self.size:
            used = self._count_and_evict(cost)
        _write_at(counter, (used + cost).to_bytes(8, "little"), 0)

    def _count_and_evict(self, cost: int) -> int:
        """Returns the bytes that are in use afterwards."""
        files = sorted(self._own_files())
        used = sum(file.size for file in files)
        if used + cost <= self.size * _EVICT_FROM:
            return used
        for file in files:
            if used + cost <= self.size * _EVICT_TO:
                break
            with suppress(FileNotFoundError):
                os.unlink(file.path)
            used -= file.size
        return used

    def _own_files(self) -> Iterator[_CacheFile]:
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _OWN_FILE.fullmatch(entry.name):
                        status = entry.stat(follow_symlinks=False)
                        yield _CacheFile(status.st_mtime, platform.space_taken(status), entry.path)


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | platform.BINARY, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    os.lseek(descriptor, offset, os.SEEK_SET)
    disk.write_all(descriptor, [data])


def _join(parts: list[bytes | None]) -> bytes | None:
    if None in parts:
        return None
    return b"".join(parts)  # type: ignore[arg-type]


def _cost(path: str, pieces: list[tuple[int, bytes]]) -> int:
    """At least the space that adding these pieces takes."""
    if not platform.has_sparse_files():
        new_size = _DATA_AT + max(start + len(data) for start, data in pieces)
        old_size = os.path.getsize(path) if os.path.exists(path) else 0
        return max(new_size - old_size, 0)
    edge_pages = {edge // _PAGE for start, data in pieces for edge in (start, start + len(data))}
    return sum(len(data) for _, data in pieces) + _PAGE * (len(edge_pages) + 1)


def _extents(descriptor: int) -> list[tuple[int, int]]:
    """Sorted and apart. The file starts with their count, in the place of one more."""
    table = disk.read_at(descriptor, 0, _PAGE)
    count = int.from_bytes(table[:8], "little")
    size = min(_EXTENT.size * (count + 1), _DATA_AT)
    if size > _PAGE:
        table = disk.read_at(descriptor, 0, size)
    if len(table) < size:
        return []
    return list(_EXTENT.iter_unpack(table[_EXTENT.size : size]))


def _lock_span(path: str, start: int, end: int) -> tuple[int, int]:
    """The first lock and the count. Ranges of one object have locks that overlap as they do."""
    object_number = xxhash.xxh32_intdigest(os.fsencode(path)) + 1
    return object_number * _LOCKS_PER_OBJECT + start % _LOCKS_PER_OBJECT, end - start


def _cut_at_extents(path: str, wanted: Range) -> list[Range]:
    """The range in parts, so that long stretches of it that are cached need not be fetched."""
    name, start, end = wanted
    if end - start <= _WORTH_A_CUT:
        return [wanted]
    cuts = {start, end}
    with suppress(OSError), _opened(path, os.O_RDONLY) as descriptor:
        for low, high in _extents(descriptor):
            if min(high, end) - max(low, start) >= _WORTH_A_CUT:
                cuts |= {max(low, start), min(high, end)}
    return [(name, low, high) for low, high in pairwise(sorted(cuts))]


def _look_up(paths: dict[str, str], ranges: Sequence[Range]) -> Found:
    """Those of the ranges that the cache holds whole."""
    ranges_by_name = defaultdict(list)
    for name, start, end in ranges:
        ranges_by_name[name].append((start, end))
    found: Found = {}
    for name, own_ranges in ranges_by_name.items():
        with suppress(OSError), _opened(paths[name], os.O_RDONLY) as descriptor:
            extents = _extents(descriptor)
            for start, end in own_ranges:
                if _covers(extents, start, end):
                    data = disk.read_at(descriptor, _DATA_AT + start, end - start)
                    if len(data) == end - start:
                        found[name, start, end] = data
            os.utime(paths[name])
    return found


def _covers(extents: list[tuple[int, int]], start: int, end: int) -> bool:
    index = bisect_right(extents, (start, 1 << 64)) - 1
    return index >= 0 and end <= extents[index][1]


def _add_pieces(path: str, pieces: list[tuple[int, bytes]]) -> None:
    with _opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        for start, data in pieces:
            _write_at(descriptor, data, _DATA_AT + start)
        added = [(start, start + len(data)) for start, data in pieces]
        extents = _merge_extents(_extents(descriptor) + added)[: _DATA_AT // _EXTENT.size - 1]
        table = [(len(extents), 0), *extents]
        _write_at(descriptor, b"".join(_EXTENT.pack(*entry) for entry in table), 0)


def _merge_extents(extents: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(extents):
        if merged and start <= merged[-1][1]:
            last_start, last_end = merged[-1]
            merged[-1] = last_start, max(end, last_end)
        else:
            merged.append((start, end))
    return merged
