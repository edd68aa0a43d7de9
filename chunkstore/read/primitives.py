"""The local reader's three operations on buffers.

Python can do them only through objects, so `primitives.pxd` gives the compiled reader a twin of each,
which checks its bounds and then works on the memory itself.
"""

from __future__ import annotations

from bisect import bisect_right
from typing import Any

__all__ = ["copy", "count_up_to", "cut"]

count_up_to = bisect_right
"""How many of some sorted numbers are no greater than a given one."""


def cut(data: Any, start: int, end: int) -> bytes:
    """A copy of some bytes of a mapping."""
    return data[start:end]


def copy(target: Any, at: int, source: Any, start: int, size: int) -> None:
    """Copy `size` bytes from one view to another."""
    target[at : at + size] = source[start : start + size]
