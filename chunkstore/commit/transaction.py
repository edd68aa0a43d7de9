"""`Transaction`: owns the objects of one commit, and makes the one atomic step that commits them."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto

from msgspec.structs import replace

from chunkstore.commit import fences
from chunkstore.commit.apply import apply
from chunkstore.commit.change import Change
from chunkstore.commit.conflicts import check_divisible
from chunkstore.commit.new_keys import NewKeys, Repeats
from chunkstore.errors import ChunkstoreError, ConflictError, CorruptionError, StorageError, UsageError
from chunkstore.format import names
from chunkstore.format.manifest import Manifest, encode_manifest
from chunkstore.read import versions
from chunkstore.storage.base import Storage
from chunkstore.storage.uploads import Uploader, delete_all
from chunkstore.write.key_merging import MapTasks

_DEADLINE_SECONDS = 600


class State(Enum):
    STAGING = auto()
    """No manifest can name its objects."""
    PUBLISHING = auto()
    """A manifest that names them may exist. It stays so if the outcome is never learnt."""
    COMMITTED = auto()
    HANDED_OVER = auto()
    """Its objects are another transaction's to commit."""
    ABORTED = auto()


def check_writable(storage: Storage, single_writer: bool) -> None:
    if not storage.listable:
        raise StorageError(
            f"{storage} is read-only. Write to a folder or a bucket, and serve a copy of that."
        )
    if not single_writer:
        storage.check_exclusive_create()


def find_destination(root: Storage, split: str | None) -> tuple[Storage, Manifest | None]:
    """Where a dataset or a split is to be written, and its newest version if it exists."""
    storage = versions.split_storage(root, split)
    base = versions.newest(storage)
    if split is not None:
        check_divisible(root, versions.newest(root))
    elif base and base.splits:
        raise versions.not_found(root, None)
    return storage, base


class Transaction:
    """Every object that is stored for a commit goes through `uploader`, or is given to `adopt` or `borrow`.

    Nothing else may delete those objects, but `gc`. The transaction deletes them only while it is staging,
    or once the store has shown that another commit took its version's number, and only in the process that
    made it. The state changes before the step that could commit, so an interrupt at any point is safe.
    Leaving its block aborts it, unless it has got past staging. Only one thread may use it at a time.
    """

    def __init__(self, root: Storage, split: str | None = None) -> None:
        self.storage = versions.split_storage(root, split)
        self.uploader = Uploader(self.storage)
        self.state = State.STAGING
        self.repeats = Repeats()
        """After the commit, the new samples that have the id of an earlier one."""
        self._root = root
        self._split = split
        self._process = os.getpid()
        self._commit_id = names.new_id()
        self._borrowed: list[str] = []
        self._attempt = Uploader(self.storage)
        """What is stored for one parent version, and is of no use if another writer gets in first."""

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which may do nothing."""
        return os.getpid() != self._process

    def adopt(self, objects: Iterable[str]) -> None:
        """Take over durable objects that another transaction has handed over, and that nobody else knows."""
        for name in objects:
            self.uploader.expect(name)

    def borrow(self, objects: Iterable[str]) -> None:
        """Count on durable objects that a receipt offers to any run of a job. An abort leaves them."""
        self._borrowed += objects

    def hand_over(self) -> list[str]:
        """End a worker's transaction, and return its objects, durable, for another to commit."""
        self._check_staging()
        self.uploader.wait()
        self.state = State.HANDED_OVER
        return self.uploader.names

    def abort(self) -> None:
        """Stop, and remove what no manifest can name. What cannot be removed is left for `gc`."""
        if self.is_inherited:
            return
        self.uploader.stop()
        self._attempt.stop()
        if self.state is State.STAGING:
            self.state = State.ABORTED
            self._delete([*self._attempt.names, *self.uploader.names])

    def commit(self, change: Change, map_tasks: MapTasks = map) -> Manifest:
        """Put the change on top of the newest version, whichever that is by then, and return the result."""
        self._check_staging()
        self.uploader.wait()
        new_keys = NewKeys(change, self.uploader, map_tasks)
        deadline = time.monotonic() + _DEADLINE_SECONDS
        losses = 0
        while True:
            started = time.monotonic()
            manifest = self._prepare(change, new_keys)
            if manifest and self._publish(manifest):
                self.repeats = new_keys.repeats
                self._remove_scaffolding(manifest)
                return manifest
            self._attempt.stop()
            self._delete(self._attempt.names)
            self._attempt = Uploader(self.storage)
            if time.monotonic() > deadline:
                raise ConflictError(
                    f"Other writers to {self.storage} kept getting in first. Commit less often."
                )
            losses += 1
            longest_pause = min((time.monotonic() - started) * min(losses, 8), 2)
            time.sleep(random.uniform(0, longest_pause))

    def _check_staging(self) -> None:
        if self.is_inherited or self.state is not State.STAGING:
            raise UsageError(f"This change to {self.storage} has ended, or belongs to another process.")

    def _parent(self, change: Change) -> Manifest | None:
        if not change.reverts_to:
            return versions.last_commit(self.storage)
        manifest, last_number = versions.last_readable(self.storage)
        return manifest and replace(manifest, version=last_number)

    def _prepare(self, change: Change, new_keys: NewKeys) -> Manifest | None:
        """The next version; or `None` if a `gc` has removed what it was being made from."""
        parent = self._parent(change)
        if parent and parent.fence.version > change.base_version:
            fences.check_unclaimed(self.storage, parent.fence, [*self.uploader.names, *self._borrowed])
        try:
            manifest = apply(change, parent, self._commit_id, self._attempt, new_keys)
        except CorruptionError as error:
            last = self._parent(change)
            if last and last.fence.version > (parent.version if parent else 0):
                return None
            check_base_is_kept(self.storage, change.base, last, error)
            raise
        is_first = (parent is None or parent.is_vacant) and not manifest.is_vacant
        if is_first and self._split is not None:
            _list_split(self._root, self._split)
        return manifest

    def _publish(self, manifest: Manifest) -> bool:
        """Whether it is committed. If not, another writer has taken its number."""
        data = encode_manifest(manifest)
        self.state = State.PUBLISHING
        try:
            self.storage.create(manifest.name, data)
        except (OSError, StorageError) as error:
            # A lost reply makes the retry collide with our own manifest, so compare commit ids.
            if self._find_winner(manifest, error) != manifest.commit:
                self.state = State.STAGING
                return False
        self.state = State.COMMITTED
        with suppress(OSError, StorageError):
            self.storage.offer(names.LATEST, data)
        return True

    def _find_winner(self, manifest: Manifest, error: Exception) -> bytes:
        """The id of the commit that has the manifest's number."""
        try:
            header = versions.read_header(self.storage, manifest.version)
        except (OSError, ChunkstoreError):
            header = None
        else:
            # A request to a server may yet arrive. One to a disk has failed for good.
            if header is None and not self.storage.remote and isinstance(error, StorageError):
                raise StorageError(f"Nothing was committed to {self.storage}. {error}") from error
        if header is None or header.commit == names.NO_ID:
            raise StorageError(
                f"Version {manifest.version} of {self.storage} may not have been committed; "
                f"`history` will tell. {error}"
            ) from error
        return header.commit

    def _remove_scaffolding(self, manifest: Manifest) -> None:
        """Remove the receipts, and the key runs that were only merged into others. No version names them."""
        named = {name for run in manifest.runs for name in run.objects}
        known = (*self._attempt.names, *self.uploader.names, *self._borrowed)
        self._delete([name for name in known if name.startswith(("keys/", "imports/")) and name not in named])

    def _delete(self, objects: Sequence[str]) -> None:
        with suppress(ChunkstoreError, OSError):
            delete_all(self.storage, objects)


def check_base_is_kept(
    storage: Storage, base: Manifest | None, last: Manifest | None, error: CorruptionError
) -> None:
    """An object that is missing because `gc` has expired a writer's base is a conflict, and no damage."""
    if base and last and not last.fence.keeps(base.version):
        raise ConflictError(
            f"gc has expired version {base.version} of {storage}, where this writer started. "
            "Start again from the newest version."
        ) from error


def _list_split(root: Storage, split: str) -> None:
    """Name a split in the manifest at the root, which holds no samples of its own."""
    manifest = versions.newest(root)
    if manifest is None or split not in manifest.splits:
        with Transaction(root) as transaction:
            transaction.commit(Change(operation="create", base=None, new_split=split))
