"""The local reader's few operations on buffers.

Python can do them only through objects, so `primitives.pxd` gives the compiled reader a twin of each,
which checks its bounds and then works on the memory itself.
"""

from __future__ import annotations

from bisect import bisect_right
from typing import Any

from chunkstore.format.records import checksum

__all__ = [
    "can_prefetch",
    "checked_part",
    "checksum_of",
    "copy",
    "count_up_to",
    "cut",
    "holds_at",
    "part",
    "prefetch",
    "prefetch_item",
]

count_up_to = bisect_right
"""How many of some sorted numbers are no greater than a given one."""


def cut(data: Any, start: int, end: int) -> bytes:
    """A copy of some bytes of a mapping."""
    return data[start:end]


def part(data: bytes, start: int, end: int) -> bytes:
    return data[start:end]


def checked_part(data: Any, first: int, stop: int, expected: int, start: int, end: int) -> bytes | None:
    """Some bytes of a mapping, out of a copy of their block, if that has the expected checksum."""
    block = data[first:stop]
    return block[start - first : end - first] if checksum(block) == expected else None


def checksum_of(view: Any, start: int, end: int) -> int:
    """Hash some bytes of a mapping where they are."""
    return checksum(view[start:end])


def holds_at(data: Any, start: int, expected: bytes) -> bool:
    """Whether a mapping has these bytes there."""
    return data[start : start + len(expected)] == expected


def copy(target: Any, at: int, source: Any, start: int, size: int) -> None:
    """Copy `size` bytes from one view to another."""
    target[at : at + size] = source[start : start + size]


def can_prefetch() -> bool:
    return False


def prefetch(data: Any, start: int, end: int) -> None:
    """Start to bring the first bytes of a value into the processor's cache, which Python cannot."""


def prefetch_item(numbers: Any, at: int) -> None:
    """The same for one of some numbers."""
