"""Datasets and files in a cloud's bucket: what S3, Google's store and Azure have in common.

Each cloud has a `Bucket` that makes one try of each request, and says what its errors mean. Retries, listings
and the probe of create-if-absent are here, once.
"""

from __future__ import annotations

import io
from abc import abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Buffer, Range
from chunkstore.storage import event_loop, web
from chunkstore.storage.base import Files, ObjectInfo, Reader, Sink, Stat, UrlStorage, probe_exclusive_create
from chunkstore.storage.downloads import download
from chunkstore.storage.retries import Policy, Refusal, Throttled
from chunkstore.storage.urls import check_name, check_prefix

T = TypeVar("T")

PART = 16 << 20
_PAGE = 1000
_FIRST_PAGE = 32
"""Finding the newest version takes only the start of a listing."""

_proven: set[tuple[str, str]] = set()
"""The stores that have passed the probe, by endpoint and location."""


class Page(NamedTuple):
    """A part of a listing, with whole keys. `token` asks for the next part, if there is one."""

    objects: list[ObjectInfo]
    folders: list[str]
    token: str | None


class Bucket(web.Site):
    """Objects by their keys. Threads and forked children may share it, and making one sends no request.

    Attributes:
        url: The bucket's own URL, for messages.
        endpoint: The server and account, as far as they can be told without making a client.
    """

    condition: ClassVar[str]
    """What the cloud calls the condition that an object is absent."""

    def __init__(self, url: str, endpoint: str, options: Mapping[str, Any]) -> None:
        super().__init__(Policy(url, options))
        self.url = url
        self.endpoint = endpoint

    @classmethod
    @abstractmethod
    def split(cls, url: str) -> tuple[str, str]:
        """The bucket's name, and the key."""

    @abstractmethod
    async def put_once(self, key: str, data: bytes, if_absent: bool = False) -> None:
        """Store an object. Only the failure of the condition itself raises `FileExistsError`."""

    @abstractmethod
    async def delete_once(self, key: str) -> None:
        """Remove an object. One that is not there may raise `FileNotFoundError`."""

    @abstractmethod
    async def page_once(self, prefix: str, by_folder: bool, size: int, token: str | None) -> Page:
        """List keys. With `by_folder`, those in a deeper folder show only as that folder."""

    @abstractmethod
    def upload(self, key: str) -> Sink:
        """Start an object of any size."""

    def run(self, attempt: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Call a method that makes one try, under the retry policy."""
        return event_loop.run(self.policy.run(attempt, *arguments))

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.run(self.delete_once, key)

    def listing(self, prefix: str, by_folder: bool, first_page: int = _PAGE) -> Iterator[Page]:
        page = self.run(self.page_once, prefix, by_folder, first_page, None)
        yield page
        while page.token:
            page = self.run(self.page_once, prefix, by_folder, _PAGE, page.token)
            yield page


class BucketType(Protocol):
    """A subclass of `Bucket`."""

    def __call__(self, name: str, options: Mapping[str, Any]) -> Bucket: ...
    def split(self, url: str) -> tuple[str, str]: ...


class CloudStorage(UrlStorage):
    """A folder of a bucket. A subclass names its `bucket_type`."""

    bucket_type: ClassVar[BucketType]

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        name, folder = self.bucket_type.split(url)
        self._bucket = self.bucket_type(name, options)
        self._prefix = _as_prefix(folder.lstrip("/"))
        self.endpoint = self._bucket.endpoint

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        return self._bucket.read(self._key(name), start, end)

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[bytes | None]:
        return self._bucket.read_ranges([(self._key(name), start, end) for name, start, end in ranges])

    def put(self, name: str, data: bytes) -> None:
        self._bucket.run(self._bucket.put_once, self._key(name), bytes(data))

    def offer(self, name: str, data: bytes) -> None:
        async def attempt() -> None:
            # Google's store and R2 allow one write a second to a name.
            with suppress(Throttled):
                await self._bucket.put_once(self._key(name), bytes(data))

        self._bucket.run(attempt)

    def create(self, name: str, data: bytes) -> None:
        try:
            self._put_if_absent(name, data)
        except NotImplementedError:
            # Only a declared single writer gets here: `check_exclusive_create` refuses such a store.
            if self.read_ranges([(name, 0, 1)])[0] is not None:
                raise FileExistsError(f"{self}/{name} exists already.") from None
            self.put(name, data)

    def _put_if_absent(self, name: str, data: bytes) -> None:
        tries = 0

        async def attempt() -> None:
            nonlocal tries
            tries += 1
            await self._bucket.put_once(self._key(name), bytes(data), if_absent=True)

        try:
            self._bucket.run(attempt)
        except FileExistsError:
            # After a lost reply, the object in the way may be our own.
            if tries == 1 or self.read(name) != data:
                raise
        except Refusal as error:
            if error.status == 501:
                raise NotImplementedError from error
            raise

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        for page in self._bucket.listing(self._prefix + check_prefix(prefix), False, _FIRST_PAGE):
            for key, size, mtime in page.objects:
                if not key.endswith("/"):
                    yield ObjectInfo(key.removeprefix(self._prefix), size, mtime)

    def delete(self, name: str) -> None:
        self._bucket.delete(self._key(name))

    def check_exclusive_create(self) -> None:
        identity = self.endpoint, str(self)
        if identity not in _proven:
            cause = f"The store of {self} ignores {self._bucket.condition}"
            probe_exclusive_create(self, self._put_if_absent, cause)
            _proven.add(identity)

    def _key(self, name: str) -> str:
        return self._prefix + check_name(name)

    def __str__(self) -> str:
        return f"{self._bucket.url}/{self._prefix}".rstrip("/")


def _as_prefix(folder: str) -> str:
    folder = folder.rstrip("/")
    return folder + "/" if folder else ""


class CloudFiles(Files):
    """Files in any bucket of one cloud. A subclass names its `bucket_type`."""

    bucket_type: ClassVar[BucketType]

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._buckets: dict[str, Bucket] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._options,)

    def stat(self, url: str) -> Stat | None:
        bucket, key = self._split(url)
        if not key or key.endswith("/"):
            return None
        try:
            return bucket.stat(key)
        except FileNotFoundError:
            return None

    def children(self, url: str) -> dict[str, bool]:
        bucket, key = self._split(url)
        prefix = _as_prefix(key)
        found: dict[str, bool] = {}
        for page in bucket.listing(prefix, by_folder=True):
            for info in page.objects:
                found[info.name.removeprefix(prefix)] = False
            for folder in page.folders:
                found[folder.removeprefix(prefix).removesuffix("/")] = True
        found.pop("", None)
        return dict(sorted(found.items()))

    def read(self, url: str, stat: Stat | None = None) -> Reader:
        bucket, key = self._split(url)
        return download(bucket, key, stat)

    def write(self, url: str) -> Sink:
        bucket, key = self._split(url)
        return bucket.upload(key)

    def remove(self, url: str) -> None:
        bucket, key = self._split(url)
        bucket.delete(key)

    def _split(self, url: str) -> tuple[Bucket, str]:
        name, key = self.bucket_type.split(url)
        if name not in self._buckets:
            self._buckets[name] = self.bucket_type(name, self._options)
        return self._buckets[name], key


class Upload(Sink):
    """An object whose parts go up while later ones are made. One smaller than a part is a single request.

    The parts belong to the object's own name, and nothing shows there until `complete`.

    Attributes:
        receipts: What `send_once` returned for each part that has arrived, in order.
        size: The bytes of all the parts that were started.
    """

    parts_in_flight = 3

    def __init__(self, bucket: Bucket, key: str) -> None:
        self.bucket = bucket
        self.key = key
        self.receipts: list[Any] = []
        self.size = 0
        self._buffer = io.BytesIO()
        """The next part. Unlike a bytearray, it gives its bytes away with no copy."""
        self._parts = 0
        self._pending: deque[Future[Any]] = deque()

    def part_size(self, parts_sent: int) -> int:
        return PART

    def begin(self) -> None:
        """Prepare for the first part."""

    @abstractmethod
    async def send_once(self, number: int, offset: int, data: bytes, is_last: bool) -> Any:
        """Send a part, and return its receipt. Parts count from 1, and none is empty."""

    def complete(self) -> None:
        """Make the object of the parts, all of which have arrived."""

    def abort(self) -> None:
        """Free the parts, none of which is on its way. It raises no error of the store's."""

    def aborted(self) -> StorageError:
        return StorageError(f"The upload of {self.bucket.url}/{self.key} was aborted. Run it again.")

    def write(self, parts: Sequence[Buffer]) -> None:
        room = self.part_size(self._parts) - self._buffer.tell()
        for part in parts:
            # A full buffer waits for one more byte, so that the last part is known to be the last.
            while len(part) > room:
                view = memoryview(part)
                self._buffer.write(view[:room])
                part = view[room:]
                self._send(is_last=False)
                room = self.part_size(self._parts)
                # Growing to this size step by step would copy it several times.
                self._buffer = io.BytesIO(bytes(room))
            room -= self._buffer.write(part)

    def _send(self, is_last: bool) -> None:
        if not self._parts:
            self.begin()
        self._collect_receipts(leave=self.parts_in_flight - 1)
        self._buffer.truncate()
        data = self._buffer.getvalue()
        self._parts += 1
        sending = self.bucket.policy.run(self.send_once, self._parts, self.size, data, is_last)
        self._pending.append(event_loop.start(sending))
        self.size += len(data)

    def _collect_receipts(self, leave: int) -> None:
        while len(self._pending) > leave:
            self.receipts.append(self._pending[0].result())
            self._pending.popleft()

    def publish(self) -> None:
        if not self._parts:
            self.bucket.run(self.bucket.put_once, self.key, self._buffer.getvalue())
            return
        self._send(is_last=True)
        self._collect_receipts(leave=0)
        self.complete()

    def discard(self) -> None:
        # A part that arrives after the abort would be kept, and paid for.
        wait(self._pending)
        self.abort()
