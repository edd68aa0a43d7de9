"""Paged tables: pages of any length, each checked alone, and found with no directory.

Page `n` starts `n * stride` bytes into the table. The rare page that is longer than the stride goes on
in an overflow area behind the slots.
"""

import struct
from collections.abc import Sequence
from typing import Annotated

import msgspec

from chunkstore.format.records import Count, Record, checksum, damage

_SLOT = struct.Struct("<QQQ")  # checksum, length of the page, offset of its overflow


class Table(Record, frozen=True):
    offset: Count
    size: Count
    stride: Annotated[int, msgspec.Meta(ge=_SLOT.size, le=1 << 40)]

    def slot(self, page: int, name: str) -> tuple[int, int]:
        """The byte range that holds the start of a page, and most often all of it."""
        start = page * self.stride
        if start + _SLOT.size > self.size:
            raise damage(name, "holds fewer pages than its manifest says")
        return self.offset + start, self.offset + min(start + self.stride, self.size)

    def overflow(self, slot: bytes, name: str) -> tuple[int, int] | None:
        """The byte range of the rest of the page, if the slot does not hold it all."""
        _, length, start = _SLOT.unpack_from(slot)
        rest = length - (len(slot) - _SLOT.size)
        if rest <= 0:
            return None
        if start + rest > self.size:
            raise damage(name, "fails its checksum")
        return self.offset + start, self.offset + start + rest

    def open(self, page: int, data: bytes, name: str) -> memoryview:
        """Check a slot, joined to its overflow, and return the page."""
        expected, length, _ = _SLOT.unpack_from(data)
        view = memoryview(data)
        if checksum(view[8:], _seed(name, self.offset + page * self.stride)) != expected:
            raise damage(name, f"fails its checksum at byte {self.offset + page * self.stride:,}")
        return view[_SLOT.size : _SLOT.size + length]


def pack_table(pages: Sequence[bytes], name: str, offset: int = 0) -> tuple[Table, list[bytes]]:
    """Lay out a table that will stand at `offset` of the object `name`."""
    lengths = [len(page) for page in pages]
    full = lengths[:-1] or lengths
    room = min(max(lengths), 3 * sum(full) // (2 * len(full)))
    stride = _SLOT.size + room
    spills = max(lengths) > room
    slots = []
    overflow = []
    spill_at = len(pages) * stride
    for number, page in enumerate(pages):
        rest_at = spill_at if len(page) > room else 0
        body = struct.pack("<QQ", len(page), rest_at) + page
        ends_the_table = number == len(pages) - 1 and not spills
        if not ends_the_table:
            body += bytes(max(room - len(page), 0))
        seal = checksum(body, _seed(name, offset + number * stride)).to_bytes(8, "little")
        slots.append(seal + body[: stride - 8])
        if len(page) > room:
            overflow.append(page[room:])
            spill_at += len(page) - room
    parts = slots + overflow
    return Table(offset, sum(map(len, parts)), stride), parts


def _seed(name: str, offset: int) -> int:
    # Ties a page to its place, so that one object copied over another is noticed.
    return checksum(name.encode(), offset)
