"""Finds the signs that a dataset had later versions than the newest one that can be read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from chunkstore.commit import saved_views
from chunkstore.errors import CorruptionError
from chunkstore.format import names
from chunkstore.format.manifest import Manifest
from chunkstore.format.records import encode
from chunkstore.format.views import SavedView, decode_view
from chunkstore.progress import counted
from chunkstore.read import versions
from chunkstore.storage.base import Storage
from chunkstore.upkeep.inventory import Inventory

_VERSIONS_TRIED = 64
_HEADER_SIZE = 128


def lost_versions(storage: Storage) -> list[str]:
    """A line for each sign, with its remedy. A store that cannot list shows none."""
    if not storage.listable:
        return []
    # The newest version is found last, so that one which is committed meanwhile is no sign.
    listed = max((version for version, _ in versions.listed_versions(storage)), default=0)
    views = list(_readable_views(storage))
    has_copy = versions.read_copy(storage) is not None
    segments = [] if has_copy else [info.name for info in storage.list("segments/")]
    last, _ = versions.last_readable(storage)
    if last is None:
        return []
    signs = []
    if listed > last.version:
        signs.append(f"version {listed} is stored, but the last that can be opened is {last.version}")
    elif not has_copy:
        signs += _signs_without_copy(storage, last, segments)
    remedy = "`repair` brings later versions back from a copy of the dataset's files"
    lines = [f"{sign}. {remedy}; to go on without them, `revert` to version {last.version}" for sign in signs]
    lines += [
        f"the view {view.name!r} is of version {view.version}, which is lost, or was of an earlier dataset "
        f"at this place. {remedy}; `delete_view` removes the view"
        for view in views
        if view.version > last.version
    ]
    return lines


def _readable_views(storage: Storage) -> Iterator[SavedView]:
    for name, data in saved_views.stored_views(storage):
        with suppress(CorruptionError):
            yield decode_view(data, name)


def _signs_without_copy(storage: Storage, last: Manifest, segments: list[str]) -> Iterator[str]:
    """Beside a sound copy, segments that no version names are those of a writer that has not committed."""
    with suppress(FileNotFoundError):
        header = storage.read(names.LATEST, 0, _HEADER_SIZE)
        later = range(last.version + 1, last.version + _VERSIONS_TRIED)
        shown = [version for version in later if encode("version") + encode(version) in header]
        if shown and encode("commit") + encode(last.commit) not in header:
            yield f"{names.LATEST} is damaged, and was of version {shown[0]}, whose manifest is missing"
            return
    named = Inventory(strict=False)
    named.add_kept(storage, last)
    unnamed = [name for name in segments if names.is_data(name) and name not in named]
    if unnamed and named.is_complete:
        yield (
            f"{names.LATEST} is lost, and no version names {counted(len(unnamed), 'object')}, such as "
            f"{unnamed[0]}, so later versions may be lost too"
        )
