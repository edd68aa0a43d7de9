"""Finds the members of a window of a tar with NumPy, at no Python cost a member.

Every block that passes for a header is parsed, those inside values (nested tars) too. Each parse depends
only on the bytes from its own first block on, so the scanner, which asks only at the true start of a
member, never sees the false ones. Whatever is left out here, damage included, `headers.py` reads.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from chunkstore.format.byte_ranges import bytes_of, gather_rows, strings_at
from chunkstore.tar.headers import BLOCK, FILE, FILE_KINDS, FOLDER, POSIX_MAGIC

MAX_BULK_NAME = 1024
"""Names are held at the width of the longest, so a longer one is kept apart."""
_MAX_PAYLOAD = 2048
_MAX_RECORDS = 16
_IS_FILE = np.isin(np.arange(256), list(FILE_KINDS))
_U64 = np.uint64


class Members(NamedTuple):
    """Members as columns. `headers` has the offset of each one's own header in the window."""

    names: np.ndarray
    kinds: np.ndarray
    headers: np.ndarray
    sizes: np.ndarray
    sums: np.ndarray

    def pick(self, chosen: np.ndarray | slice) -> Members:
        return Members(*(column[chosen] for column in self))


class MemberRuns:
    """The files and folders that lie whole in `data`, as runs in which one follows the other."""

    def __init__(self, data: np.ndarray) -> None:
        data = data[: len(data) // BLOCK * BLOCK]
        found, ends = _find_headers(data)
        usable = (found.kinds == FILE) | ((found.kinds == FOLDER) & (found.sizes == 0))
        firsts = found.headers
        if not usable.all():
            extended = (found.kinds[:-1] == ord("x")) | (found.kinds[:-1] == ord("L"))
            extended &= usable[1:] & (ends[:-1] == firsts[1:]) & (found.sizes[:-1] <= _MAX_PAYLOAD)
            found, firsts = _apply_extensions(data, found, np.flatnonzero(extended))
            found = found.pick(usable)
            firsts = firsts[usable]
            ends = ends[usable]
        self.members = found
        self._firsts = firsts
        """Where each member's headers start, extended ones included."""
        self._ends = ends
        self._lasts: list[int] = [*np.flatnonzero(ends[:-1] != firsts[1:]).tolist(), len(firsts) - 1]

    def starting_at(self, offset: int) -> tuple[range, int] | None:
        """The run that starts at this offset, as indices of `members`, and the offset after it."""
        index = int(self._firsts.searchsorted(offset))
        if index == len(self._firsts) or self._firsts[index] != offset:
            return None
        last = self._lasts[bisect_left(self._lasts, index)]
        return range(index, last + 1), int(self._ends[last])


def _words_at(blocks: np.ndarray, offset: int) -> np.ndarray:
    """A view of eight bytes of each row, as a big-endian number."""
    return blocks[:, offset : offset + 8].view(">u8")[:, 0]


def _octal(words: np.ndarray) -> np.ndarray:
    """The value of eight octal digits, one a byte."""
    words = words & _U64(0x0707070707070707)
    words = (words | (words >> _U64(5))) & _U64(0x003F003F003F003F)
    words = (words | (words >> _U64(10))) & _U64(0x00000FFF00000FFF)
    return ((words | (words >> _U64(20))) & _U64(0xFFFFFF)).astype(np.int64)


def _find_headers(data: np.ndarray) -> tuple[Members, np.ndarray]:
    """The blocks with a right sum and a plain size whose data ends in the window, and where it ends."""
    blocks = data.reshape(-1, BLOCK)
    checksums = _words_at(blocks, 148).astype(_U64)
    # Six digits and two NULs or spaces, or seven digits and one.
    has_six = (checksums & _U64(0xF8F8F8F8F8F8DFDF)) == _U64(0x3030303030300000)
    has_seven = (checksums & _U64(0xF8F8F8F8F8F8F8DF)) == _U64(0x3030303030303000)
    index = np.flatnonzero(has_six | has_seven)
    heads = blocks.take(index, axis=0)
    checksums = checksums[index]
    _words_at(heads, 148)[:] = 0x2020202020202020
    # Half a block cannot overflow 16 bits, which add faster than 32.
    halves = heads.reshape(-1, BLOCK // 2).sum(axis=1, dtype=np.uint16).astype(np.int64)
    sums = halves[::2] + halves[1::2]
    good = sums == _octal(np.where(has_six[index], checksums >> _U64(16), checksums >> _U64(8)))

    # A plain size is "000", eight octal digits, and a NUL or a space.
    digits = _words_at(heads, 127).astype(_U64)
    good &= (_words_at(heads, 124) >> _U64(40)) == _U64(0x303030)
    good &= (digits & _U64(0xF8F8F8F8F8F8F8F8)) == _U64(0x3030303030303030)
    good &= (heads[:, 135] & 0xDF) == 0
    sizes = _octal(digits)
    offsets = index * BLOCK
    padded_sizes = (sizes + (BLOCK - 1)) & -BLOCK
    ends = offsets + BLOCK + padded_sizes
    good &= ends <= len(data)

    kinds = heads[:, 156].copy()
    kinds[_IS_FILE[kinds]] = FILE
    found = Members(_header_names(heads), kinds, offsets, sizes, sums)
    if good.all():
        return found, ends
    return found.pick(good), ends[good]


def _header_names(heads: np.ndarray) -> np.ndarray:
    names = _text_field(heads, 0, 100)
    if heads[:, 345].any():
        posix = (_words_at(heads, 257) >> _U64(16)) == _U64(int.from_bytes(POSIX_MAGIC))
        joined = np.char.add(np.char.add(_text_field(heads, 345, 155), b"/"), names)
        names = np.where(posix & (heads[:, 345] != 0), joined, names)
    return names


def _text_field(heads: np.ndarray, offset: int, size: int) -> np.ndarray:
    # Most names are short, and a NUL in one column of every row ends them all.
    width = next((at for at in (16, 32, 64) if not heads[:, offset + at].any()), size)
    return _up_to_nul(heads[:, offset : offset + width].copy().view(f"S{width}")[:, 0])


def _up_to_nul(strings: np.ndarray) -> np.ndarray:
    """Clear, in place, whatever follows the first NUL of each string."""
    matrix = bytes_of(strings)
    if np.count_nonzero(matrix) != np.char.str_len(strings).sum():
        matrix[np.logical_or.accumulate(matrix == 0, axis=1)] = 0
    return strings


def _apply_extensions(data: np.ndarray, found: Members, index: np.ndarray) -> tuple[Members, np.ndarray]:
    """Make each PAX header or GNU long name at `index` the start of the member that follows it."""
    starts = found.headers[index] + BLOCK
    sizes = found.sizes[index]
    understood = np.ones(len(index), bool)
    pax = np.flatnonzero(found.kinds[index] == ord("x"))
    starts[pax], sizes[pax], understood[pax] = _pax_paths(data, starts[pax], starts[pax] + sizes[pax])
    understood &= sizes <= MAX_BULK_NAME
    index = index[understood]
    starts = starts[understood]
    sizes = sizes[understood]

    firsts = found.headers.copy()
    firsts[index + 1] = firsts[index]
    if sizes.any():
        paths = _up_to_nul(strings_at(data, starts, sizes))
        named = paths != b""
        names = found.names.astype(f"S{max(paths.itemsize, found.names.itemsize)}")
        names[index[named] + 1] = paths[named]
        found = found._replace(names=names)
    return found, firsts


def _pax_paths(data: np.ndarray, at: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, ...]:
    """Walk all headers' records in step. Return each path's start and size, and whether that is all.

    A header follows each payload, so that a read of a few bytes past one stays inside `data`.
    """
    starts = at.copy()
    sizes = np.zeros_like(at)
    understood = at == ends
    live = np.flatnonzero(~understood)
    at = at[live]
    ends = ends[live]
    for _ in range(_MAX_RECORDS):
        if not len(live):
            break
        # A record is "<length> <key>=<value>\n". Only lengths of two or three digits are read here.
        lead = gather_rows(data, at, 4).astype(np.int64) - ord("0")
        is_digit = (lead >= 0) & (lead <= 9)
        is_space = lead == ord(" ") - ord("0")
        three = is_digit[:, 2] & is_space[:, 3]
        good = is_digit[:, 0] & is_digit[:, 1] & (is_space[:, 2] | three)
        lengths = lead[:, 0] * 10 + lead[:, 1]
        lengths = np.where(three, lengths * 10 + lead[:, 2], lengths)
        keys = at + 3 + three
        after = at + lengths
        good &= (after > keys + 5) & (after <= ends)
        good &= data[np.where(good, after - 1, at)] == ord("\n")
        key = gather_rows(data, keys, 5).view("S5")[:, 0]
        good &= (key != b"size=") & (key != b"GNU.s") & (key != b"linkp")
        path = good & (key == b"path=")
        starts[live[path]] = keys[path] + len("path=")
        sizes[live[path]] = (after - keys)[path] - len("path=\n")
        understood[live[good & (after == ends)]] = True
        good &= after < ends
        live = live[good]
        at = after[good]
        ends = ends[good]
    return starts, sizes, understood
