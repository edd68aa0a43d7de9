"""Runs read plans against a store, through the caches."""

from __future__ import annotations

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

from chunkstore.errors import CorruptionError
from chunkstore.format.byte_ranges import Range
from chunkstore.format.records import Damage, damage
from chunkstore.read.coldness import Coldness
from chunkstore.read.index_cache import IndexCache
from chunkstore.read.plans import InTar, Plan, Request, Wide
from chunkstore.read.tar_files import TarFiles, TarSpan
from chunkstore.storage.base import Storage
from chunkstore.storage.cache import DiskCache
from chunkstore.storage.hints import will_read
from chunkstore.storage.merging import read_merged

T = TypeVar("T")
P = ParamSpec("P")

INDEX_MEMORY = 512 << 20
"""How much of a dataset's parsed indexes a reader keeps."""
ONE_PASS_MEMORY = 48 << 20
"""The same, for a job that goes through the dataset once."""

_KEPT_PIECES = 1024


def corruption(storage: Storage, error: Damage) -> CorruptionError:
    return CorruptionError(
        f"The dataset at {storage} is damaged: {error}. `chunkstore verify` lists the samples that this "
        "affects, and `chunkstore repair` mends it. If gc has expired this version, open the newest."
    )


@contextmanager
def as_corruption(storage: Storage) -> Iterator[None]:
    try:
        yield
    except Damage as error:
        raise corruption(storage, error) from None


class Fetcher:
    """Does the I/O that plans ask for, and owns what is kept in memory between reads.

    It takes no lock, so it is safe across `fork`. Racing threads may do the same work twice.
    """

    def __init__(
        self,
        storage: Storage,
        cache: DiskCache | None = None,
        memory_map: bool = True,
        memory: int = INDEX_MEMORY,
        tars: TarFiles | None = None,
    ) -> None:
        """`tars` is for a version that keeps values in some."""
        self.storage = storage
        self.tars = tars
        self.cache = cache if storage.remote or tars else None
        self.memory_map = memory_map
        self.indexes = IndexCache(memory)
        self.coldness = Coldness()
        self._pieces: OrderedDict[Range, bytes] = OrderedDict()

    def release(self) -> None:
        """Give back all that is kept. Later reads fetch it again."""
        self.indexes.clear()
        self._pieces.clear()
        if self.tars:
            self.tars.release()

    def run(self, plan: Callable[P, Plan[T]], *arguments: P.args, **options: P.kwargs) -> T:
        """The result of `plan(*arguments)`."""
        try:
            return self.attempt(plan, *arguments, **options)
        except Damage as error:
            raise corruption(self.storage, error) from None

    def attempt(self, plan: Callable[P, Plan[T]], *arguments: P.args, **options: P.kwargs) -> T:
        """Like `run`, but raises the bare `Damage`."""
        try:
            return self._drive(plan(*arguments, **options), self.cache)
        except Damage as error:
            if not self.storage.remote and not self.tars:
                raise
            # The fault may be in a cached copy, or have arisen on the way. The store has the last word.
            self._pieces.clear()
            if self.cache:
                self.cache.forget(self.storage, error.objects)
            return self._drive(plan(*arguments, **options), None)

    def _drive(self, plan: Plan[T], cache: DiskCache | None) -> T:
        try:
            requests = next(plan)
            while True:
                requests = plan.send(self._fetch(requests, cache))
        except StopIteration as stop:
            return stop.value

    def _fetch(self, requests: Sequence[Request], cache: DiskCache | None) -> list[bytes]:
        in_tars = [request for request in requests if type(request) is InTar]
        if not in_tars:
            return self._fetch_own(requests, cache)
        own = [request for request in requests if type(request) is not InTar]
        from_own = iter(self._fetch_own(own, cache) if own else ())
        from_tars = iter(self._fetch_from_tars(in_tars, cache))
        return [next(from_tars if type(request) is InTar else from_own) for request in requests]

    def _fetch_from_tars(self, requests: list[InTar], cache: DiskCache | None) -> Sequence[Any]:
        """The cache keeps them as parts of the column's own stream, where neighbours have no gap."""
        tars = self.tars
        if tars is None:
            raise damage(requests[0].name, "is in a tar, which its manifest does not announce")
        if not (cache and all(map(tars.is_remote, {request.tar for request in requests}))):
            spans = [(tar, place, place + end - start) for _, start, end, tar, place in requests]
            return tars.read(spans, ask_first=len(spans) > 1)
        ordered = sorted(requests, key=lambda request: request[:3])
        starts = [request[:2] for request in ordered]

        def span_of(wanted: Range) -> TarSpan:
            name, start, end = wanted
            turn = bisect_right(starts, (name, start)) - 1
            while ordered[turn].end < end:
                turn -= 1
            place = ordered[turn].place + start - ordered[turn].start
            return ordered[turn].tar, place, place + end - start

        def fetch(ranges: Sequence[Range]) -> list[bytes]:
            return tars.read(list(map(span_of, ranges)), ask_first=False)

        return cache.read(self.storage, [request[:3] for request in requests], fetch)

    def _fetch_own(self, requests: Sequence[Request], cache: DiskCache | None) -> list[bytes]:
        if self.storage.remote:
            replies = self._fetch_remote(requests, cache)
        else:
            replies = self._fetch_local([request[:3] for request in requests])
        whole = []
        for request, data in zip(requests, replies, strict=True):
            name, start, end = request[:3]
            if data is None:
                raise damage(name, "is missing")
            if len(data) != end - start:
                raise damage(name, "is cut short")
            whole.append(data)
        return whole

    def _fetch_local(self, ranges: Sequence[Range]) -> Sequence[bytes | None]:
        """While reads are cold, the disk is given all the ranges before the first is waited for."""
        if len(ranges) > 1:
            will_read(self.storage, ranges[:1])
            if self.coldness.look():
                will_read(self.storage, ranges[1:])
        return self.storage.read_ranges(ranges)

    def _fetch_remote(self, requests: Sequence[Request], cache: DiskCache | None) -> Sequence[bytes | None]:
        found: dict[Range, bytes | None] = {}
        exact: dict[Range, None] = {}
        for request in requests:
            if isinstance(request, Wide):
                for piece in request.pieces():
                    found[piece] = self._pieces.get(piece)
            else:
                exact[request[:3]] = None
        new_pieces = [piece for piece, data in found.items() if data is None]
        wanted = [*new_pieces, *exact]
        found.update(zip(wanted, self._read_remote(wanted, cache), strict=True))
        self._keep(new_pieces, found)
        return [_reply(request, found) for request in requests]

    def _read_remote(self, ranges: list[Range], cache: DiskCache | None) -> Sequence[bytes | None]:
        if cache and ranges:
            return cache.read(self.storage, ranges, partial(read_merged, self.storage))
        return read_merged(self.storage, ranges)

    def _keep(self, pieces: list[Range], found: Mapping[Range, bytes | None]) -> None:
        for piece in pieces[-_KEPT_PIECES:]:
            _, start, end = piece
            data = found[piece]
            if data is not None and len(data) == end - start:
                self._pieces[piece] = data
        with suppress(KeyError):  # Another thread has emptied it.
            while len(self._pieces) > _KEPT_PIECES:
                self._pieces.popitem(last=False)


def _reply(request: Request, found: Mapping[Range, bytes | None]) -> bytes | None:
    if not isinstance(request, Wide):
        return found[request[:3]]
    pieces = request.pieces()
    if found[pieces[0]] is None:
        return None
    joined = b"".join(found[piece] or b"" for piece in pieces)
    _, origin, _ = pieces[0]
    return joined[request.start - origin : request.end - origin]
