"""The local reader's few operations on buffers.

Python can do them only through objects, so `primitives.pxd` gives the compiled reader a twin of each,
which checks its bounds and then works on the memory itself.
"""

from __future__ import annotations

from bisect import bisect_right
from typing import Any

__all__ = [
    "can_prefetch",
    "copy",
    "count_up_to",
    "cut",
    "holds_at",
    "part",
    "prefetch",
    "prefetch_item",
    "window",
]

count_up_to = bisect_right
"""How many of some sorted numbers are no greater than a given one."""


def cut(data: Any, start: int, end: int) -> bytes:
    """A copy of some bytes of a mapping."""
    return data[start:end]


def part(data: bytes, start: int, end: int) -> bytes:
    return data[start:end]


def window(view: Any, start: int, end: int) -> Any:
    """Some bytes of a mapping, with no copy, for use at once: it need not keep them mapped."""
    return view[start:end]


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
