"""Joins neighbouring byte ranges into fewer requests."""

from __future__ import annotations

from collections.abc import Sequence

from chunkstore.format.byte_ranges import Range
from chunkstore.storage.base import Storage

MAX_GAP = 32 << 10
"""Fetching this many unwanted bytes costs less than another request."""
MAX_REQUEST = 8 << 20
"""Several requests of this size move more bytes a second than one larger one."""


def merge(ranges: Sequence[Range]) -> tuple[list[Range], list[int]]:
    """The requests that cover the ranges, and for each range the request that holds it."""
    requests: list[Range] = []
    holders = [0] * len(ranges)
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        name, start, end = ranges[index]
        if requests and _can_extend(requests[-1], ranges[index]):
            _, last_start, last_end = requests[-1]
            requests[-1] = name, last_start, max(end, last_end)
        else:
            requests.append((name, start, end))
        holders[index] = len(requests) - 1
    return requests, holders


def _can_extend(request: Range, wanted: Range) -> bool:
    request_name, request_start, request_end = request
    name, start, end = wanted
    return name == request_name and start - request_end <= MAX_GAP and end - request_start <= MAX_REQUEST


def read_merged(storage: Storage, ranges: Sequence[Range]) -> list[bytes | None]:
    """What `storage.read_ranges` gives, in fewer requests."""
    requests, holders = merge(ranges)
    replies = storage.read_ranges(requests) if requests else []
    results = []
    for (_, start, end), holder in zip(ranges, holders, strict=True):
        data = replies[holder]
        _, origin, _ = requests[holder]
        results.append(data and data[start - origin : end - origin])
    return results
