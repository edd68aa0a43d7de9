"""Reads one member's headers, in any form of tar, and fills in the holes of a sparse member.

`bulk.py` reads the common forms many at a time.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chunkstore.format.residue import BLOCK
from chunkstore.tar.damage import PACK_AGAIN, TarDamage, quoted

MAX_HEADERS = 4 << 20
"""The most bytes of extended headers, and of sparse map, that one member may have."""
MAX_HOLES = 64 << 30
"""The most zeros that one sparse member may expand to."""
MAX_PATH = 65_536
"""The most bytes in a member's name or a link's target."""

FILE, HARD_LINK, SYMLINK, FOLDER, SPARSE = b"0125S"
FILE_KINDS = b"0\x007"
POSIX_MAGIC = b"ustar\0"

# The places in a header block.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_KIND = 156
_LINK_TARGET = slice(157, 257)
_MAGIC = slice(257, 263)
_NAME_PREFIX = slice(345, 500)

_EMPTY_KINDS = b"123456"
_EXTENSION_KINDS = b"xXgLK"
_OCTAL = re.compile(rb" *([0-7]*) *(?:\0.*)?", re.DOTALL)
_RECORD_LENGTH = re.compile(rb"(\d{1,9}) ")
_ZEROS = 1 << 20
_HIGH_BYTES = bytes(range(128, 256))


class Sparse(NamedTuple):
    """A sparse file's size, and its offsets and lengths in turn: `None` where they lead the data."""

    size: int
    extents: list[int] | None


class Member(NamedTuple):
    """Offsets count from the start of the buffer. `size` is what the data takes in the archive."""

    name: bytes
    kind: int
    header: int
    start: int
    size: int
    header_sum: int
    target: bytes = b""
    sparse: Sparse | None = None

    @property
    def end(self) -> int:
        return self.start + padded(self.size)


def padded(size: int) -> int:
    return size + (-size % BLOCK)


def header_sum(block: bytes) -> int | None:
    """The unsigned sum of a header, or `None` if the block is not a header."""
    if len(block) < BLOCK or not any(block[_CHECKSUM]):
        return None
    counted = block[: _CHECKSUM.start] + block[_CHECKSUM.stop : BLOCK]
    total = sum(counted) + 8 * ord(" ")
    stored = _number(block[_CHECKSUM])
    if stored == total:
        return total
    # Old tars added the bytes as signed.
    high = len(counted) - len(counted.translate(None, _HIGH_BYTES))
    return total if stored == total - 256 * high else None


def read_member(data: memoryview, at: int, base: int) -> Member | None:
    """Read the headers at `at`, or return `None` if `data` ends first. `data` starts at byte `base`.

    A global PAX header comes back as a member of its own.
    """
    first = at
    records: list[tuple[bytes, bytes]] = []
    long_names: dict[int, bytes] = {}
    while at + BLOCK <= len(data):
        block = bytes(data[at : at + BLOCK])
        total = header_sum(block)
        size = _number(block[_SIZE])
        kind = block[_KIND]
        if total is None:
            raise TarDamage(f"has a damaged header at byte {base + at:,}: its checksum does not match")
        if size is None:
            raise TarDamage(f"has a damaged header at byte {base + at:,}: its size is not a number")
        if kind not in _EXTENSION_KINDS:
            name = long_names.get(ord("L")) or _header_name(block)
            target = long_names.get(ord("K")) or _string(block[_LINK_TARGET])
            member = Member(name, kind, at, at + BLOCK, size, total, target)
            found = _with_old_sparse_map(member, data, base) if kind == SPARSE else member
            return found and _with_records(found, records, base + first)
        end = at + BLOCK + padded(size)
        _check_header_size(end - first, base + first)
        if end > len(data):
            break
        payload = bytes(data[at + BLOCK : at + BLOCK + size])
        if kind in b"LK":
            long_names[kind] = _string(payload)
        elif kind != ord("g"):
            records += _records(payload, base + at)
        elif any(key in (b"path", b"size") for key, _ in _records(payload, base + at)):
            raise TarDamage(f"gives every member one name or size, at byte {base + at:,}", PACK_AGAIN)
        elif at == first:
            return Member(b"", kind, at, at + BLOCK, size, total)
        at = end
    return None


def decimal(text: bytes, offset: int) -> int:
    """A number of an extended header or a sparse map."""
    if not text.isdigit() or len(text) > 18:
        raise TarDamage(f"has a damaged header at byte {offset:,}: {quoted(text)} is not a size")
    return int(text)


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:
        value = int.from_bytes(field[1:])
        return value if value < 1 << 62 else None
    match = _OCTAL.fullmatch(field)
    return int(match[1] or b"0", 8) if match else None


def _string(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _header_name(block: bytes) -> bytes:
    name = _string(block[_NAME])
    if block[_MAGIC] == POSIX_MAGIC and block[_NAME_PREFIX.start]:
        return _string(block[_NAME_PREFIX]) + b"/" + name
    return name


def _check_header_size(size: int, offset: int) -> None:
    if size > MAX_HEADERS:
        raise TarDamage(
            f"has {size:,} bytes of extended headers at byte {offset:,}; the limit is {MAX_HEADERS:,}",
            PACK_AGAIN,
        )


def _records(payload: bytes, offset: int) -> list[tuple[bytes, bytes]]:
    """The keys and values of a PAX header, whose records read `<length> <key>=<value>\\n`."""
    records = []
    at = 0
    while at < len(payload) and payload[at]:
        match = _RECORD_LENGTH.match(payload, at)
        end = at + int(match[1]) if match else at
        if not match or not match.end() < end <= len(payload) or payload[end - 1] != ord("\n"):
            raise TarDamage(f"has a damaged header at byte {offset:,}: a PAX record has the wrong length")
        key, _, value = payload[match.end() : end - 1].partition(b"=")
        records.append((key, value))
        at = end
    return records


def _with_old_sparse_map(member: Member, data: memoryview, base: int) -> Member | None:
    """GNU's first sparse form keeps its map in the header, and in further blocks before the data."""
    block = bytes(data[member.header : member.start])
    real_size = block[483:495]
    fields = [real_size, block[386:482]]
    more = block[482]
    start = member.start
    while more:
        _check_header_size(start - member.header, base + member.header)
        if start + BLOCK > len(data):
            return None
        fields.append(bytes(data[start : start + 504]))
        more = data[start + 504]
        start += BLOCK
    numbers = []
    for field in fields:
        for at in range(0, len(field), 12):
            number = _number(field[at : at + 12])
            if number is None:
                raise TarDamage(f"has a damaged sparse map at byte {base + member.header:,}")
            numbers.append(number)
    return member._replace(start=start, sparse=Sparse(numbers[0], numbers[1:]))


def _with_records(member: Member, records: list[tuple[bytes, bytes]], offset: int) -> Member:
    pax = dict(records)
    name = _string(pax.get(b"GNU.sparse.name", b"")) or _string(pax.get(b"path", b"")) or member.name
    target = _string(pax.get(b"linkpath", b"")) or member.target
    length = max(len(name), len(target))
    if length > MAX_PATH:
        raise TarDamage(
            f"has a name of {length:,} bytes at byte {offset:,}; the limit is {MAX_PATH:,}", PACK_AGAIN
        )
    if member.kind == ord("M"):
        raise TarDamage(
            f"is one volume of several: {quoted(name)} at byte {offset:,} started in another",
            "Unpack the volumes with `tar -M` and pack them as whole shards.",
        )
    if member.kind in _EMPTY_KINDS:
        return member._replace(name=name, target=target, size=0)
    size = decimal(pax[b"size"], offset) if pax.get(b"size") else member.size
    if member.kind not in FILE_KINDS and member.kind != SPARSE:
        return member._replace(name=name, size=size)
    sparse = member.sparse or _pax_sparse(records, offset)
    return member._replace(name=name, kind=FILE, size=size, sparse=sparse)


def _pax_sparse(records: list[tuple[bytes, bytes]], offset: int) -> Sparse | None:
    """GNU's three sparse forms for PAX: 1.0, 0.1 and 0.0."""
    pax = {
        key.removeprefix(b"GNU.sparse."): value for key, value in records if key.startswith(b"GNU.sparse.")
    }
    if not pax.keys() - {b"name"}:
        return None
    size = decimal(pax.get(b"realsize") or pax.get(b"size", b""), offset)
    if pax.get(b"major", b"0") == b"1":
        return Sparse(size, None)
    if b"map" in pax:
        numbers = pax[b"map"].split(b",")
    else:
        numbers = [value for key, value in records if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes")]
    return Sparse(size, [decimal(number, offset) for number in numbers])


class _StoredBytes:
    """A member's stored bytes, taken in pieces of any size."""

    def __init__(self, pieces: Iterable[memoryview], size: int, damage: TarDamage) -> None:
        self._pieces = iter(pieces)
        self._piece = memoryview(b"")
        self._damage = damage
        self.left = size

    def take(self, count: int) -> Iterator[memoryview]:
        if count > self.left:
            raise self._damage
        self.left -= count
        while count:
            self._piece = self._piece or next(self._pieces)
            part = self._piece[:count]
            self._piece = self._piece[count:]
            count -= len(part)
            yield part


def expand_sparse(member: Member, pieces: Iterable[memoryview], offset: int) -> Iterator[memoryview]:
    """The file that a member stands for. `pieces` are its stored bytes, and its header is at `offset`."""
    if member.sparse is None:
        yield from pieces
        return
    size, numbers = member.sparse
    if size - member.size > MAX_HOLES:
        raise TarDamage(
            f"has a sparse member of {size:,} bytes, {quoted(member.name)} at byte {offset:,}; "
            f"the limit is {MAX_HOLES >> 30} GiB of holes",
            PACK_AGAIN,
        )
    damage = TarDamage(f"has a damaged sparse map for {quoted(member.name)} at byte {offset:,}")
    packed = _StoredBytes(pieces, member.size, damage)
    if numbers is None:
        numbers = _leading_map(packed, offset, damage)
    if len(numbers) % 2 or sum(numbers[1::2]) != packed.left:
        raise damage
    zeros = memoryview(bytes(min(size, _ZEROS)))
    at = 0
    extents = [extent for extent in zip(numbers[::2], numbers[1::2], strict=True) if extent[1]]
    for start, count in [*extents, (size, 0)]:
        if start < at or start + count > size:
            raise damage
        for hole in range(at, start, _ZEROS):
            yield zeros[: start - hole]
        yield from packed.take(count)
        at = start + count


def _leading_map(packed: _StoredBytes, offset: int, damage: TarDamage) -> list[int]:
    """Lines of numbers in whole blocks: the count of extents, then each one's offset and length."""
    numbers: list[int] = []
    rest = b""
    for _ in range(MAX_HEADERS // BLOCK):
        *lines, rest = (rest + b"".join(packed.take(BLOCK))).split(b"\n")
        numbers += [decimal(line, offset) for line in lines]
        if numbers and len(numbers) > 2 * numbers[0]:
            return numbers[1 : 2 * numbers[0] + 1]
        if len(rest) > BLOCK:
            break
    raise damage
