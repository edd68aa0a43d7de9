"""The fence: how `gc` claims versions and objects, and how a commit keeps clear of them."""

from __future__ import annotations

from collections.abc import Iterable

from chunkstore.commit import saved_views
from chunkstore.commit.change import Expiry
from chunkstore.errors import ConflictError
from chunkstore.format.manifest import Fence, Manifest
from chunkstore.storage.base import Storage

_MAX_FOLDER_LISTINGS = 64


def next_fence(storage: Storage, parent: Manifest | None, expiry: Expiry) -> Fence:
    """The fence of the version after `parent`. It never keeps what an earlier fence has given up."""
    if parent is None:
        return Fence(1, expiry.cutoff)
    old = parent.fence
    oldest = max(expiry.oldest, old.oldest)
    pinned = {view.version for view in saved_views.load_all(storage) if old.keeps(view.version)}
    pinned.update(version for version in old.pinned if version >= expiry.oldest)
    return Fence(
        version=parent.version + 1,
        cutoff=max(expiry.cutoff, old.cutoff),
        oldest=oldest,
        pinned=tuple(sorted(version for version in pinned if version < oldest)),
    )


def check_unclaimed(storage: Storage, fence: Fence, objects: Iterable[str]) -> None:
    """Refuse to name uncommitted objects that a `gc` may have taken for abandoned."""
    if out_of_reach(storage, fence, objects):
        raise ConflictError(
            f"gc ran on {storage} while this writer was at work, and has claimed its uncommitted data. "
            "Write it again, and give gc an older_than that is longer than any writer takes."
        )


def out_of_reach(storage: Storage, fence: Fence, objects: Iterable[str]) -> set[str]:
    """Those of these uncommitted objects that are gone, or that a `gc` may be about to remove."""
    lost = set(objects)
    folders = set(map(_folder_of, lost))
    if len(folders) > _MAX_FOLDER_LISTINGS:
        folders = {folder.partition("/")[0] + "/" for folder in folders}
    for folder in folders:
        lost.difference_update(info.name for info in storage.list(folder) if info.mtime > fence.cutoff)
    return lost


def _folder_of(name: str) -> str:
    depth = 2 if name.startswith("segments/") else 1
    return "/".join(name.split("/")[:depth]) + "/"
