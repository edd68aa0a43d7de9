"""Runs read plans against a store, through the caches."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from chunkstore.errors import CorruptionError
from chunkstore.format.byte_ranges import Range
from chunkstore.format.records import Damage, damage
from chunkstore.read.plans import Plan, Request, Wide
from chunkstore.storage.base import Storage
from chunkstore.storage.cache import DiskCache
from chunkstore.storage.merging import read_merged

T = TypeVar("T")

INDEX_MEMORY = 512 << 20
"""How much of a dataset's parsed indexes a reader keeps before it starts afresh."""
ONE_PASS_MEMORY = 48 << 20
"""The same, for a job that goes through the dataset once."""

_KEPT_PIECES = 1024


class Clearable(Protocol):
    def clear(self) -> None: ...


def corruption(storage: Storage, error: Damage) -> CorruptionError:
    return CorruptionError(
        f"The dataset at {storage} is damaged: {error}. `chunkstore verify` lists the samples that this "
        "affects; restore the object from a copy. If gc has expired this version, open the newest."
    )


class Fetcher:
    """It takes no lock, so it is safe across `fork`. Racing threads may do the same work twice."""

    def __init__(
        self,
        storage: Storage,
        cache: DiskCache | None = None,
        memory_map: bool = True,
        memory: int = INDEX_MEMORY,
    ) -> None:
        self.storage = storage
        self.cache = cache if storage.remote else None
        self.memory_map = memory_map and not storage.remote
        self.memo: dict[Any, Any] = {}
        """Parsed structures. Whoever adds one calls `hold`."""
        self.dependents: WeakSet[Clearable] = WeakSet()
        """What is cleared with `memo`."""
        self._memory, self._held = memory, 0
        self._pieces: OrderedDict[Range, bytes] = OrderedDict()

    def hold(self, nbytes: int) -> None:
        self._held += nbytes
        if self._held > self._memory:
            self._held = 0
            self.memo.clear()
            with suppress(RuntimeError):  # Another thread added a dependent meanwhile.
                for dependent in self.dependents:
                    dependent.clear()

    def run(self, plan: Callable[..., Plan[T]], *arguments: Any) -> T:
        """The result of `plan(*arguments)`."""
        try:
            return self.attempt(plan, *arguments)
        except Damage as error:
            raise corruption(self.storage, error) from None

    def attempt(self, plan: Callable[..., Plan[T]], *arguments: Any) -> T:
        """Like `run`, but raises the bare `Damage`."""
        try:
            return self._drive(plan(*arguments), self.cache)
        except Damage as error:
            if not self.storage.remote:
                raise
            # The fault may be in a cached copy, or have arisen on the way. The store has the last word.
            self._pieces.clear()
            if self.cache:
                self.cache.forget(self.storage, error.objects)
            return self._drive(plan(*arguments), None)

    def _drive(self, plan: Plan[T], cache: DiskCache | None) -> T:
        try:
            requests = next(plan)
            while True:
                requests = plan.send(self._fetch(requests, cache))
        except StopIteration as stop:
            return stop.value

    def _fetch(self, requests: Sequence[Request], cache: DiskCache | None) -> Sequence[bytes]:
        if self.storage.remote:
            replies = self._fetch_remote(requests, cache)
        else:
            replies = self.storage.read_ranges([request[:3] for request in requests])
        for request, data in zip(requests, replies, strict=True):
            if data is None:
                raise damage(request[0], "is missing")
            if len(data) != request[2] - request[1]:
                raise damage(request[0], "is cut short")
        return replies  # type: ignore[return-value]

    def _fetch_remote(self, requests: Sequence[Request], cache: DiskCache | None) -> Sequence[bytes | None]:
        parts = [_pieces_of(request) if isinstance(request, Wide) else None for request in requests]
        found = {piece: self._pieces.get(piece) for pieces in parts if pieces for piece in pieces}
        new = [piece for piece, data in found.items() if data is None]
        wanted = [*new, *dict.fromkeys(request for request in requests if not isinstance(request, Wide))]
        fetch = partial(read_merged, self.storage)
        replies = cache.read(self.storage, wanted, fetch) if cache and wanted else fetch(wanted)
        found.update(zip(wanted, replies, strict=True))
        for piece in new[-_KEPT_PIECES:]:
            if (data := found[piece]) is not None and len(data) == piece[2] - piece[1]:
                self._pieces[piece] = data
        with suppress(KeyError):
            while len(self._pieces) > _KEPT_PIECES:
                self._pieces.popitem(last=False)

        def cut(request: Request, pieces: list[Range]) -> bytes | None:
            if found[pieces[0]] is None:
                return None
            origin = pieces[0][1]
            return b"".join(found[piece] or b"" for piece in pieces)[
                request[1] - origin : request[2] - origin
            ]

        return [cut(r, pieces) if pieces else found[r[:3]] for r, pieces in zip(requests, parts, strict=True)]


def _pieces_of(wide: Wide) -> list[Range]:
    name, start, end, piece, limit = wide
    return [(name, at, min(at + piece, limit)) for at in range(start - start % piece, end, piece)]
