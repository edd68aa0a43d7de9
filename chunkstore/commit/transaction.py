"""The one atomic step of a commit: creating the next manifest, and trying again after a lost race."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from chunkstore.commit.inventory import out_of_reach
from chunkstore.errors import ConflictError, StorageError, UsageError
from chunkstore.format import names
from chunkstore.format.manifest import Manifest, encode_manifest
from chunkstore.read.versions import newest, read_header
from chunkstore.storage.base import Storage
from chunkstore.storage.uploads import Uploader

Build = Callable[[Manifest | None, Manifest, Uploader], Manifest | None]
"""Given the newest version and the stub of the next, it makes the next; or `None` to commit nothing."""

_DEADLINE_SECONDS = 600
_MAX_MESSAGE = 4096


class UnknownOutcome(StorageError):
    """The store failed at the very step that commits, so the commit may have landed."""


def check_writable(storage: Storage, single_writer: bool) -> None:
    if not storage.listable:
        raise StorageError(
            f"{storage} is read-only. Write to a folder or a bucket, and serve a copy of that."
        )
    if not single_writer:
        storage.check_exclusive_create()


def check_message(message: object) -> bytes:
    data = message.encode("utf-8", "replace") if isinstance(message, str) else None
    if data is None or len(data) > _MAX_MESSAGE:
        raise UsageError(f"message must be a str of at most {_MAX_MESSAGE:,} bytes. Keep more in attrs.")
    return data


def transact(storage: Storage, operation: str, message: bytes, build: Build) -> Manifest | None:
    """Returns the version that was committed.

    All that it names must be durable, or go through the uploader.
    """
    commit, deadline, losses = names.new_id(), time.monotonic() + _DEADLINE_SECONDS, 0
    while True:
        started, parent = time.monotonic(), newest(storage)
        stamp: dict[str, Any] = {
            "commit": commit,
            "time": time.time(),
            "operation": operation,
            "message": message,
        }
        if parent:
            parent.check_writable()
            stub = replace(parent, version=parent.version + 1, **stamp)
        else:
            stub = Manifest(version=1, lineage=commit, **stamp)
        uploader = Uploader(storage)
        try:
            with uploader:
                manifest = build(parent, stub, uploader)
        except Exception:
            uploader.discard()
            raise
        if manifest is None or _publish(storage, manifest):
            return manifest or parent
        uploader.discard()
        if time.monotonic() > deadline:
            raise ConflictError(f"Other writers to {storage} kept getting in first. Commit less often.")
        losses += 1
        time.sleep(random.uniform(0, min((time.monotonic() - started) * min(losses, 8), 2)))


def _publish(storage: Storage, manifest: Manifest) -> bool:
    data = encode_manifest(manifest)
    try:
        storage.create(manifest.name, data)
    except (OSError, StorageError) as error:
        # A lost reply makes the retry collide with our own manifest, so compare commit ids before giving up.
        header = None
        with suppress(OSError, StorageError):
            header = read_header(storage, manifest.version)
        if header is None:
            raise UnknownOutcome(
                f"Version {manifest.version} of {storage} may not have been committed; "
                f"`history` will tell. {error}"
            ) from error
        if header.commit != manifest.commit:
            return False
    with suppress(OSError, StorageError):
        storage.put(names.LATEST, data)
    return True


def check_fence(storage: Storage, parent: Manifest | None, since: int, objects: Iterable[str]) -> None:
    """Refuse to name objects that a `gc` after version `since` may have taken for abandoned."""
    if parent and parent.fence.version > since and out_of_reach(storage, parent.fence, objects):
        raise ConflictError(
            f"gc ran on {storage} while this writer was at work, and has claimed its uncommitted data. "
            "Write it again, and give gc an older_than that is longer than any writer takes."
        )


def check_lineage(storage: Storage, base: Manifest, parent: Manifest | None) -> Manifest:
    if parent is None or parent.lineage != base.lineage:
        raise ConflictError(
            f"{storage} was overwritten, reverted or removed after version {base.version}, where this "
            "writer started. Start again from the newest version."
        )
    return parent


def check_unchanged(storage: Storage, base: Manifest, parent: Manifest | None, action: str) -> Manifest:
    parent = check_lineage(storage, base, parent)
    if (parent.groups, parent.schema, parent.attrs) != (base.groups, base.schema, base.attrs):
        raise ConflictError(
            f"Another writer changed {storage} after version {base.version}, and {action} would undo its "
            "work. Look at the newest version, then try again."
        )
    return parent
