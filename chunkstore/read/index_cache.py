"""Keeps a version's parsed indexes within a bound."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

Charge = Callable[[int], None]
"""Counts some more bytes toward the cached item that owns them."""


def no_charge(nbytes: int) -> None:
    """The `Charge` of a reader that no cache keeps."""


class _Item:
    __slots__ = ("nbytes", "releases", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.nbytes = 0
        self.releases: list[Callable[[], object]] = []


class IndexCache:
    """Segments, their listings and buckets of the key index. When it is full, the oldest make room.

    Shuffled reads favour no item, so the order of use is not worth its upkeep. Eviction only drops
    references: a read that is under way keeps what it holds. There is no lock, so it is safe across `fork`.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self._items: OrderedDict[Hashable, _Item] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        item = self._items.get(key)
        return None if item is None else item.value

    def add(self, key: Hashable, value: T, nbytes: int) -> T:
        """Keep the value and return it, or return the one that another thread has just added."""
        item = self._items.setdefault(key, _Item(value))
        if item.value is value:
            self.charge(key, nbytes)
        return item.value

    def charge(self, key: Hashable, nbytes: int) -> None:
        item = self._items.get(key)
        if item is None:
            return
        item.nbytes += nbytes
        self.nbytes += nbytes
        while self.nbytes > self.limit:
            self._evict_oldest()

    def on_eviction(self, key: Hashable, release: Callable[[], object]) -> None:
        """Call `release` when the item goes, or now if it has gone."""
        item = self._items.get(key)
        if item is not None:
            item.releases.append(release)
        if item is None or self._items.get(key) is not item:
            release()

    def clear(self) -> None:
        while self._items:
            self._evict_oldest()
        self.nbytes = 0

    def _evict_oldest(self) -> None:
        try:
            _, item = self._items.popitem(last=False)
        except KeyError:
            # Racing threads can leave the count a little off.
            self.nbytes = 0
            return
        self.nbytes -= item.nbytes
        for release in item.releases:
            release()
