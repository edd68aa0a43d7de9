"""Rewrites a version's list of segments. Only the pages that change are written."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence

from chunkstore.format import names
from chunkstore.format.manifest import Group, Listed
from chunkstore.format.records import Blob, encode
from chunkstore.format.segment import Segment
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.uploads import Uploader
from chunkstore.write import thresholds


def store_page(uploader: Uploader, data: bytes) -> Blob:
    blob = Blob.of(names.page_name(names.new_id()), data)
    uploader.put(blob.name, [data])
    return blob


def regroup(
    snapshot: Snapshot, uploader: Uploader, replaced: Mapping[int, Segment | None], added: Sequence[Segment]
) -> tuple[Group, ...]:
    """The groups, once the segments with these bases are replaced or removed, and new ones put at the end."""
    old_groups = snapshot.manifest.groups
    if not replaced and not added:
        return old_groups
    bases = [group.base for group in old_groups]
    touched = {bisect_right(bases, base) - 1 for base in replaced}
    groups: list[Group] = []
    unpaged: list[Listed] = []
    for index, group in enumerate(old_groups):
        if index in touched or group.page is None:
            unpaged += _with_replacements(snapshot.run(snapshot.catalog.listing, index), replaced)
        else:
            groups += _store_pages(unpaged, uploader)
            groups.append(group)
            unpaged = []
    unpaged += map(Listed.of, added)
    if unpaged and _size_of(unpaged) <= thresholds.INLINE_SEGMENTS:
        groups.append(Group(*_extent_of(unpaged), segments=tuple(unpaged)))
    else:
        groups += _store_pages(unpaged, uploader)
    return tuple(groups)


def _with_replacements(items: Iterable[Listed], replaced: Mapping[int, Segment | None]) -> Iterator[Listed]:
    for listed in items:
        if listed.base not in replaced:
            yield listed
            continue
        segment = replaced[listed.base]
        if segment:
            yield Listed.of(segment)


def _store_pages(items: list[Listed], uploader: Uploader) -> Iterator[Group]:
    """Pages of about equal size."""
    total = _size_of(items)
    target = total / (total // thresholds.PAGE_BYTES + 1)
    page: list[Listed] = []
    size = 0
    for listed in items:
        page.append(listed)
        size += len(listed.segment)
        if size >= target or listed is items[-1]:
            yield Group(*_extent_of(page), page=store_page(uploader, encode(page)))
            page = []
            size = 0


def _size_of(items: list[Listed]) -> int:
    return sum(len(listed.segment) for listed in items)


def _extent_of(items: list[Listed]) -> tuple[int, int, int]:
    return items[0].base, items[-1].end, sum(listed.live for listed in items)
