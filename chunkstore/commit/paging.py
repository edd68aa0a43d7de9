"""Rewrites a version's list of segments. Only the pages that change are written."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence

from chunkstore.format import names
from chunkstore.format.manifest import Group, Listed
from chunkstore.format.records import Blob, encode
from chunkstore.format.segment import Segment
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.uploads import Uploader

_INLINE_BYTES = 12 << 10
_PAGE_BYTES = 32 << 10


def store_page(uploader: Uploader, data: bytes) -> Blob:
    blob = Blob.of(names.page_name(names.new_id()), data)
    uploader.put(blob.name, [data])
    return blob


def regroup(
    snapshot: Snapshot, uploader: Uploader, changed: Mapping[int, Segment | None], added: Sequence[Segment]
) -> tuple[Group, ...]:
    """The groups, once the segments with these bases are replaced or removed, and new ones put at the end."""
    old = snapshot.manifest.groups
    bases = [group.base for group in old]
    touched = {bisect_right(bases, base) - 1 for base in changed}
    groups: list[Group] = []
    loose: list[Listed] = []
    for index, group in enumerate(old):
        if index in touched or group.page is None:
            for listed in snapshot.run(snapshot.catalog.listing, index):
                if listed.base not in changed:
                    loose.append(listed)
                elif segment := changed[listed.base]:
                    loose.append(Listed.of(segment))
        else:
            groups += [*(_group(page, uploader) for page in _pages(loose)), group]
            loose = []
    loose += map(Listed.of, added)
    if loose and sum(len(listed.segment) for listed in loose) <= _INLINE_BYTES:
        return (*groups, _group(loose, None))
    return (*groups, *(_group(page, uploader) for page in _pages(loose)))


def _pages(items: list[Listed]) -> Iterator[list[Listed]]:
    """Pages of about equal size."""
    total = sum(len(listed.segment) for listed in items)
    target, start, size = total / (total // _PAGE_BYTES + 1), 0, 0
    for index, listed in enumerate(items, 1):
        size += len(listed.segment)
        if size >= target or index == len(items):
            yield items[start:index]
            start, size = index, 0


def _group(items: list[Listed], uploader: Uploader | None) -> Group:
    totals = items[0].base, items[-1].end, sum(listed.live for listed in items)
    return (
        Group(*totals, (), store_page(uploader, encode(items))) if uploader else Group(*totals, tuple(items))
    )
