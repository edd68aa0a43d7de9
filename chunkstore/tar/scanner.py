"""Cuts a tar into batches of members, and refuses one that is damaged or cut short."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from chunkstore.tar.bulk import MAX_BULK_NAME, MemberRuns, Members
from chunkstore.tar.damage import TarDamage, quoted
from chunkstore.tar.headers import BLOCK, Member, header_sum, padded, read_member
from chunkstore.tar.stream import TarStream

WINDOW = 8 << 20
_FIRST_WINDOW = 256 << 10
"""A tiny shard is not worth a whole window's memory."""
_WIDENING = 3.75
"""From 32 MiB on, the C library would map fresh memory for each window."""
_LARGE_MEMBER = 4 << 10

_REPACK = "Unpack it, and pack its files with tar; or, if they are images, import the folder."
_EXPAND = "Expand it first, or give it as 'pipe:' with the command that does."
_TABLE = "import_tables makes a sample of each row, and a writer's join adds its columns to a dataset."
_OTHER_FILES = {
    b"PK\x03\x04": ("a zip file", _REPACK),
    b"PK\x05\x06": ("a zip file", _REPACK),
    b"7z\xbc\xaf\x27\x1c": ("a 7z archive", _REPACK),
    b"Rar!\x1a\x07": ("a RAR archive", _REPACK),
    b"hsqs": ("a SquashFS image", _REPACK),
    b"\x04\x22\x4d\x18": ("compressed with LZ4", _EXPAND),
    b"\x1f\x9d": ("compressed with compress (.Z)", _EXPAND),
    b"LZIP": ("compressed with lzip", _EXPAND),
    b"PAR1": ("a Parquet table", _TABLE),
    b"ARROW1": ("an Arrow table", _TABLE),
    b'{"': ("JSON Lines", _TABLE),
    b"\x89HDF": ("an HDF5 file", "Read it with h5py, and write its samples with chunkstore.create."),
    b"\xff\xd8\xff": ("a JPEG image", "Import the folder that holds it."),
    b"\x89PNG": ("a PNG image", "Import the folder that holds it."),
}


@dataclass
class MemberBatch:
    """The bytes of the tar from `offset` on, and the members in them.

    A member that is large or sparse is `streamed`: it is alone in its batch, `data` ends with its headers,
    and `body` yields its stored bytes. The batches' `data` and `body`, in turn, are the whole tar.
    """

    offset: int
    data: np.ndarray
    members: Members
    targets: dict[int, bytes] = field(default_factory=dict)
    """What each link points to, by the offset of its header in `data`."""
    streamed: Member | None = None
    body: Iterator[memoryview] = field(default_factory=lambda: iter(()))


class Scanner:
    """Iterating yields every whole member before any damage, and then raises `TarDamage`.

    One that `widens` reads more at once while members are large. A batch has a fixed cost, which is most
    of the work for a reader that copies no values.
    """

    def __init__(self, stream: TarStream, window: int | None = None, *, widens: bool = False) -> None:
        self._stream = stream
        self._widens = widens
        self._window = window or WINDOW
        self._rest = np.empty(0, np.uint8)
        """What has been read, and is in no batch yet."""
        self._offset = 0
        """Where `_rest` starts in the tar."""
        self._zero_blocks = 0
        """Since the last member. Two or more end an archive."""
        self._inside = "a header"
        """What the window ends in, for the message if the tar ends there too."""

    def __iter__(self) -> Iterator[MemberBatch]:
        try:
            yield from self._batches()
        except TarDamage as damage:
            raise self.blame(damage) from None
        if self._stream.failure:
            raise self._stream.failure

    def blame(self, damage: TarDamage) -> TarDamage:
        """The first cause of some damage: a tar goes wrong where its stream or its compression did."""
        if self._stream.compression:
            self._stream.drain()
            damage.cause += f" (counting after {self._stream.compression} is undone)"
        return self._stream.failure or damage

    def _batches(self) -> Iterator[MemberBatch]:
        size = min(_FIRST_WINDOW, self._window)
        ended = False
        while not ended:
            # Each window is new memory, since the batches' reader may keep parts of the last.
            kept = len(self._rest)
            window = np.empty(max(size, 2 * kept), np.uint8)
            window[:kept] = self._rest
            filled = kept + self._stream.fill(window.data[kept:])
            self._rest = window[:filled]
            ended = filled < len(window)
            if self._offset == 0:
                _check_start(self._rest[:BLOCK].tobytes())
            members = 0
            for batch in self._walk():
                members += len(batch.members.sizes)
                yield batch
            size = self._window
            if self._widens and members * _LARGE_MEMBER < filled:
                size = int(size * _WIDENING)
        if len(self._rest) and (self._zero_blocks < 2 or self._rest.any()):
            raise self._cut(self._inside)
        if self._zero_blocks < 2:
            raise TarDamage(
                f"ends at byte {self._stream.size:,} with no end marker, so it may have lost samples"
            )
        yield from self._flush(self._stream.size, _BatchMembers(None), self._offset)

    def _walk(self) -> Iterator[MemberBatch]:
        """Yield the members that lie whole in the window, and a large one that starts in it."""
        data = self._rest
        base = self._offset
        runs = MemberRuns(data)
        found = _BatchMembers(runs)
        at = 0
        self._inside = "a header"
        try:
            while at + BLOCK <= len(data):
                # One zero block before a header is damage, which `_count_zeros` reports.
                run = None if self._zero_blocks == 1 else runs.starting_at(at)
                if run:
                    indices, at = run
                    found.add_run(indices)
                    self._zero_blocks = 0
                    continue
                if zeros := self._count_zeros(data[at:], base + at):
                    at += zeros
                    continue
                member = read_member(data.data, at, base)
                if member is None:
                    break
                streams = member.sparse is not None or member.size > self._window // 2
                if member.end > len(data) and not streams:
                    self._inside = quoted(member.name)
                    break
                self._zero_blocks = 0
                if member.end <= len(data) and member.sparse is None and len(member.name) <= MAX_BULK_NAME:
                    found.add(member)
                    at = member.end
                    continue
                yield from self._flush(base + at, found, base)
                found = _BatchMembers(runs)
                yield from self._alone(member, base, streams)
                at = self._offset - base
        except TarDamage:
            yield from self._flush(base + at, found, base)
            raise
        yield from self._flush(base + at, found, base)

    def _count_zeros(self, data: np.ndarray, offset: int) -> int:
        """Pass over zero blocks. Two end an archive, after which another may start."""
        if data[0] == 0:
            used = data[: min(len(data) // BLOCK, 256) * BLOCK].reshape(-1, BLOCK).any(axis=1)
            count = int(used.argmax()) if used.any() else used.size
            if count:
                self._zero_blocks += count
                return count * BLOCK
        if self._zero_blocks == 1:
            raise TarDamage(f"has a damaged header at byte {offset - BLOCK:,}: it is all zeros")
        return 0

    def _flush(self, end: int, found: _BatchMembers, base: int) -> Iterator[MemberBatch]:
        if end > self._offset:
            offset = self._offset
            shift = offset - base
            yield MemberBatch(offset, self._take(end - offset), *found.columns(shift))

    def _alone(self, member: Member, base: int, streams: bool) -> Iterator[MemberBatch]:
        found = _BatchMembers(None)
        found.add(member)
        if not streams:
            yield from self._flush(base + member.end, found, base)
            return
        body = self._body(member.size, member.name)
        for batch in self._flush(base + member.start, found, base):
            yield replace(batch, streamed=member, body=body)
        for _ in body:
            pass
        offset = self._offset
        padding = b"".join(self._body(padded(member.size) - member.size, member.name))
        if padding:
            yield MemberBatch(offset, np.frombuffer(padding, np.uint8), *_BatchMembers(None).columns(0))

    def _body(self, size: int, name: bytes) -> Iterator[memoryview]:
        while size:
            if not len(self._rest):
                piece = np.empty(min(size, self._window), np.uint8)
                self._rest = piece[: self._stream.fill(piece.data)]
                if not len(self._rest):
                    raise self._cut(quoted(name))
            piece = self._take(min(size, len(self._rest)))
            size -= len(piece)
            yield piece.data

    def _take(self, count: int) -> np.ndarray:
        taken = self._rest[:count]
        self._rest = self._rest[count:]
        self._offset += count
        return taken

    def _cut(self, inside: str) -> TarDamage:
        return TarDamage(f"ends at byte {self._stream.size:,}, inside {inside}")


class _BatchMembers:
    """The members of one batch, as they are met: runs of the bulk parse, and single ones."""

    def __init__(self, runs: MemberRuns | None) -> None:
        self._runs = runs
        self._spans: list[range] = []
        self._singles: list[Member] = []

    def add_run(self, span: range) -> None:
        self._spans.append(span)

    def add(self, member: Member) -> None:
        self._singles.append(member)

    def columns(self, shift: int) -> tuple[Members, dict[int, bytes]]:
        """The members and the links' targets, with offsets that count from byte `shift` of the window."""
        parts = []
        if self._runs and self._spans:
            chosen = np.concatenate([np.arange(span.start, span.stop) for span in self._spans])
            parts.append(self._runs.members.pick(chosen))
        if self._singles or not parts:
            numbers = [(one.kind, one.header, one.size, one.header_sum) for one in self._singles]
            names = np.array([one.name for one in self._singles], "S")
            parts.append(Members(names, *np.array(numbers, np.int64).reshape(-1, 4).T))
        members = parts[0]
        if len(parts) > 1:
            members = Members(*map(np.concatenate, zip(*parts, strict=True)))
            members = members.pick(members.headers.argsort())
        targets = {one.header - shift: one.target for one in self._singles if one.target}
        return members._replace(headers=members.headers - shift), targets


def _check_start(head: bytes) -> None:
    """Name what people get in place of a tar."""
    if not head:
        raise TarDamage("is empty: it ends at byte 0")
    if header_sum(head) is not None or not any(head):
        return
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    for signature, (kind, remedy) in _OTHER_FILES.items():
        if head.startswith(signature):
            raise TarDamage(f"is {kind}, not a tar (byte 0)", remedy)
    if text.startswith(b"version https://git-lfs"):
        raise TarDamage("is a Git LFS pointer, not a tar (byte 0)", "Run `git lfs pull` to fetch the shard.")
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<error")):
        raise TarDamage(
            "is an HTML or XML page, not a tar (byte 0)",
            "A download probably saved an error page: look at it, and download the shard again.",
        )
    if head[257:262] != b"ustar" and (len(head) >= BLOCK or b"\0\0" not in head):
        raise TarDamage(
            f"is not a tar, or has a damaged header at byte 0: it starts with {quoted(head[:24])}"
        )
