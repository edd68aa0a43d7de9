"""Expands the members that `tar -S` writes, which leave out their runs of zeros."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from chunkstore.tar.damage import PACK_AGAIN, TarDamage, quoted
from chunkstore.tar.headers import BLOCK, MAX_HEADERS, Member, decimal

MAX_HOLES = 64 << 30
"""The most zeros that one sparse member may expand to."""
_ZEROS = 1 << 20


class _Packed:
    """A member's stored bytes, taken in pieces of any size."""

    def __init__(self, pieces: Iterable[memoryview], size: int, damage: TarDamage) -> None:
        self._pieces, self._piece, self._damage = iter(pieces), memoryview(b""), damage
        self.left = size

    def take(self, count: int) -> Iterator[memoryview]:
        if count > self.left:
            raise self._damage
        self.left -= count
        while count:
            self._piece = self._piece or next(self._pieces)
            part, self._piece = self._piece[:count], self._piece[count:]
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
    packed = _Packed(pieces, member.size, damage)
    if numbers is None:
        numbers = _leading_map(packed, offset, damage)
    if len(numbers) % 2 or sum(numbers[1::2]) != packed.left:
        raise damage
    zeros, at = memoryview(bytes(min(size, _ZEROS))), 0
    extents = [extent for extent in zip(numbers[::2], numbers[1::2], strict=True) if extent[1]]
    for start, count in [*extents, (size, 0)]:
        if start < at or start + count > size:
            raise damage
        for hole in range(at, start, _ZEROS):
            yield zeros[: start - hole]
        yield from packed.take(count)
        at = start + count


def _leading_map(packed: _Packed, offset: int, damage: TarDamage) -> list[int]:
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
