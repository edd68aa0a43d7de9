"""A folder of one store, as a store of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from chunkstore.format.byte_ranges import Buffer, Range
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.urls import check_name, check_prefix


def child(storage: Storage, prefix: str, split: str | None = None) -> Storage:
    """The objects of `storage` under the folder `prefix`, which ends in `/`, and may hold a `split`."""
    if not check_prefix(prefix):
        return storage
    return PrefixedStorage(storage, prefix, split)


class PrefixedStorage(Storage):
    """Passes every call to `parent`, with `prefix` in front of each name.

    A split's folder is named by a hash, which tells people nothing. So `str(storage)` is the location, and
    `f"{storage}"`, as in a message, is the dataset's location with the split's name.
    """

    def __init__(self, parent: Storage, prefix: str, split: str | None = None) -> None:
        self.parent = parent
        self.prefix = prefix
        self.split = split
        self.remote = parent.remote
        self.listable = parent.listable
        self.in_process = parent.in_process
        self.endpoint = parent.endpoint

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        return self.parent.read(self._full(name), start, end)

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[bytes | None]:
        return self.parent.read_ranges([(self._full(name), start, end) for name, start, end in ranges])

    def put(self, name: str, data: bytes) -> None:
        self.parent.put(self._full(name), data)

    def put_parts(self, name: str, parts: Sequence[Buffer]) -> None:
        self.parent.put_parts(self._full(name), parts)

    def offer(self, name: str, data: bytes) -> None:
        self.parent.offer(self._full(name), data)

    def create(self, name: str, data: bytes) -> None:
        self.parent.create(self._full(name), data)

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        for name, size, mtime in self.parent.list(self.prefix + check_prefix(prefix)):
            yield ObjectInfo(name[len(self.prefix) :], size, mtime)

    def delete(self, name: str) -> None:
        self.parent.delete(self._full(name))

    def mappable_path(self, name: str) -> str | None:
        return self.parent.mappable_path(self._full(name))

    def check_exclusive_create(self) -> None:
        self.parent.check_exclusive_create()

    def _full(self, name: str) -> str:
        return self.prefix + check_name(name)

    def __str__(self) -> str:
        return str(self.parent).removesuffix("/") + "/" + self.prefix.removesuffix("/")

    def __format__(self, spec: str) -> str:
        if self.split is None:
            return format(str(self), spec)
        return format(f"{self.parent} (split {self.split!r})", spec)
