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
from typing import Any

import xxhash

from chunkstore.errors import UsageError
from chunkstore.format.byte_ranges import Range
from chunkstore.storage import disk
from chunkstore.storage.base import Storage
from chunkstore.storage.locks import Locks

Fetch = Callable[[Sequence[Range]], Sequence[bytes | None]]

DEFAULT_CACHE_SIZE = 10 << 30

_OWN_FILE = re.compile(r"[0-9a-f]{32}\.piece")
_EXTENT = struct.Struct("<QQ")
_DATA_AT = 256 << 10
_PAGE = 4096
_USAGE_LOCK = 0
_PATIENCE_SECONDS = 30.0
_EVICT_TO = 0.85
_WORTH_A_CUT = 48 << 10


def default_cache_dir() -> str:
    if folder := os.environ.get("CHUNKSTORE_CACHE_DIR"):
        return folder
    import platformdirs

    return platformdirs.user_cache_dir("chunkstore")


class DiskCache:
    """Any failure of the disk makes a miss."""

    def __init__(self, folder: str | os.PathLike[str], size: Any) -> None:
        if isinstance(size, bool) or not isinstance(size, Real) or not 0 <= float(size) < 1 << 63:
            raise UsageError(f"cache_size must be a number of bytes, not {size!r}.")
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(f"cache_dir must be a path, or None for no cache; not {folder!r}.")
        self.folder: str = os.path.join(os.path.abspath(os.path.expanduser(folder)), "pieces-1")
        self.size: int = int(float(size))

    def _path(self, storage: Storage, name: str) -> str:
        return os.path.join(
            self.folder, xxhash.xxh3_128_hexdigest(os.fsencode(f"{storage}\0{name}")) + ".piece"
        )

    def read(self, storage: Storage, ranges: Sequence[Range], fetch: Fetch) -> list[bytes | None]:
        """The ranges. Of processes that miss the same one together, one fetches it and the others wait."""
        paths = {name: self._path(storage, name) for name in {name for name, _, _ in ranges}}
        found = _look_up(paths, ranges)
        if missing := [wanted for wanted in ranges if wanted not in found]:
            with self._locks() as locks:
                spans = {wanted: _lock_span(paths[wanted[0]], *wanted[1:]) for wanted in missing}
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while missing:
                    # Locks are only tried, and all are let go before any wait, so none can deadlock.
                    late = time.monotonic() > deadline
                    own = [wanted for wanted in missing if locks.try_lock(*spans[wanted]) or late]
                    found |= self._complete(paths, own, fetch, locks)
                    locks.release_all()
                    if missing := [wanted for wanted in missing if wanted not in found]:
                        locks.wait_for(*spans[missing[0]], deadline)
        return [found[wanted] for wanted in ranges]

    def _complete(
        self, paths: dict[str, str], ranges: list[Range], fetch: Fetch, locks: Locks
    ) -> dict[Range, bytes | None]:
        """Fetch what the cache lacks of these ranges."""
        parts = {wanted: _cut_at_extents(paths[wanted[0]], wanted) for wanted in ranges}
        needed = list(dict.fromkeys(part for own in parts.values() for part in own))
        found = _look_up(paths, needed)
        if needed := [part for part in needed if part not in found]:
            fetched = dict(zip(needed, fetch(needed), strict=True))
            self._keep(paths, fetched, locks)
            found |= fetched
        pieces = {wanted: [found[part] for part in own] for wanted, own in parts.items()}
        return {wanted: None if None in own else b"".join(own) for wanted, own in pieces.items()}  # type: ignore[arg-type]

    def forget(self, storage: Storage, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(self._path(storage, name))

    def save(self, storage: Storage, name: str, data: bytes) -> None:
        """Keep a whole small object whose name, unlike a random one, could mean another on another server."""
        if self.load(storage, name) != data:
            name += storage.endpoint
            self.forget(storage, [name])
            with self._locks() as locks:
                self._keep({name: self._path(storage, name)}, {(name, 0, len(data)): data}, locks)

    def load(self, storage: Storage, name: str) -> bytes | None:
        with (
            suppress(OSError),
            _opened(self._path(storage, name + storage.endpoint), os.O_RDONLY) as descriptor,
        ):
            return disk.read_at(descriptor, _DATA_AT, max(os.fstat(descriptor).st_size - _DATA_AT, 0))
        return None

    @contextmanager
    def _locks(self) -> Iterator[Locks]:
        with suppress(OSError):
            os.makedirs(self.folder, 0o700, exist_ok=True)
        locks = Locks(os.path.join(self.folder, "usage"))
        try:
            yield locks
        finally:
            locks.close()

    def _keep(self, paths: dict[str, str], fetched: dict[Range, bytes | None], locks: Locks) -> None:
        whole = {r: data for r, data in fetched.items() if data is not None and len(data) == r[2] - r[1]}
        by_name = defaultdict(list)
        for (name, start, _), data in whole.items():
            by_name[name].append((start, data))
        with suppress(OSError):
            for name, pieces in by_name.items():
                touched = {page for at, data in pieces for page in (at // _PAGE, (at + len(data)) // _PAGE)}
                cost = sum(len(data) for _, data in pieces) + _PAGE * (len(touched) + 1)
                # One lock covers the count and the write, so that an eviction never counts half a write.
                with locks.held(_USAGE_LOCK):
                    if cost <= self.size:
                        self._make_room(cost, locks.descriptor)
                        _add_pieces(paths[name], pieces)

    def _make_room(self, cost: int, counter: int) -> None:
        """The count runs ahead of the truth, which is measured when the count reaches the bound."""
        stored = disk.read_at(counter, 0, 8)
        used = int.from_bytes(stored, "little") if len(stored) == 8 else self.size
        if used + cost > self.size:
            files = sorted(self._own_files())
            used = sum(size for _, size, _ in files)
            for _, size, path in files if used + cost > self.size * (1 + _EVICT_TO) / 2 else ():
                if used + cost <= self.size * _EVICT_TO:
                    break
                with suppress(FileNotFoundError):
                    os.unlink(path)
                used -= size
        _write_at(counter, (used + cost).to_bytes(8, "little"), 0)

    def _own_files(self) -> Iterator[tuple[float, int, str]]:
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _OWN_FILE.fullmatch(entry.name):
                        status = entry.stat(follow_symlinks=False)
                        size = 512 * status.st_blocks if hasattr(status, "st_blocks") else status.st_size
                        yield status.st_mtime, size, entry.path


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | disk.BINARY, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _write_at(descriptor: int, data: bytes, offset: int) -> None:
    os.lseek(descriptor, offset, os.SEEK_SET)
    disk.write_all(descriptor, [data])


def _extents(descriptor: int) -> list[tuple[int, int]]:
    """Sorted and apart. The file starts with their count."""
    head = disk.read_at(descriptor, 0, _PAGE)
    size = min(_EXTENT.size * (int.from_bytes(head[:8], "little") + 1), _DATA_AT)
    data = head[:size] if size <= _PAGE else disk.read_at(descriptor, 0, size)
    return list(_EXTENT.iter_unpack(data[_EXTENT.size :])) if len(data) == size else []


def _lock_span(path: str, start: int, end: int) -> tuple[int, int]:
    """Ranges of one object have locks that overlap as they do."""
    return (xxhash.xxh32_intdigest(os.fsencode(path)) + 1 << 30) + start % (1 << 30), end - start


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


def _look_up(paths: dict[str, str], ranges: Sequence[Range]) -> dict[Range, bytes | None]:
    by_name, found = defaultdict(list), {}
    for wanted in ranges:
        by_name[wanted[0]].append(wanted)
    for name, own in by_name.items():
        with suppress(OSError), _opened(paths[name], os.O_RDONLY) as descriptor:
            extents = _extents(descriptor)
            for wanted in own:
                _, start, end = wanted
                at = bisect_right(extents, (start, 1 << 64)) - 1
                if (
                    at >= 0
                    and end <= extents[at][1]
                    and len(data := disk.read_at(descriptor, _DATA_AT + start, end - start)) == end - start
                ):
                    found[wanted] = data
            os.utime(paths[name])
    return found  # type: ignore[return-value]


def _add_pieces(path: str, pieces: list[tuple[int, bytes]]) -> None:
    with _opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        for start, data in pieces:
            _write_at(descriptor, data, _DATA_AT + start)
        joined: list[tuple[int, int]] = []
        for start, end in sorted(
            [*_extents(descriptor), *((start, start + len(data)) for start, data in pieces)]
        ):
            if joined and start <= joined[-1][1]:
                joined[-1] = joined[-1][0], max(end, joined[-1][1])
            else:
                joined.append((start, end))
        del joined[_DATA_AT // _EXTENT.size - 1 :]
        _write_at(descriptor, b"".join(_EXTENT.pack(*extent) for extent in [(len(joined), 0), *joined]), 0)
