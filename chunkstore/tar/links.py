"""Finds the members that a shard's hard links and symbolic links stand for."""

from __future__ import annotations

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from chunkstore.tar.damage import TarDamage
from chunkstore.tar.headers import BLOCK, FILE, HARD_LINK, SYMLINK, Member, expand_sparse
from chunkstore.tar.scanner import Batch, Scanner
from chunkstore.tar.stream import ReadInto, TarStream

MAX_HOPS = 40
_PIECE = 4 << 20


class _Link(NamedTuple):
    path: bytes
    hard: bool


def links_in(batch: Batch) -> Iterator[tuple[int, bytes, bool]]:
    """Each link that may lead to a member: its index in the batch, the path, and whether it is hard."""
    members = batch.members
    for header, target in batch.targets.items():
        index = int(members.headers.searchsorted(header))
        if members.kinds[index] == HARD_LINK:
            yield index, posixpath.normpath(target), True
        elif members.kinds[index] == SYMLINK and not target.startswith(b"/"):
            folder = posixpath.dirname(members.names[index])
            yield index, posixpath.normpath(posixpath.join(folder, target)), False


class Links:
    """The links of a plain tar in a local file. Members are known by the offsets of their headers.

    A hard link means the last member of that name before it; a symbolic link, the last in the shard.
    Nothing outside the file is ever looked at.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._links: dict[int, _Link] = {}
        for batch in self._batches():
            for index, path, hard in links_in(batch):
                self._links[batch.offset + int(batch.members.headers[index])] = _Link(path, hard)
        wanted = {link.path for link in self._links.values()}
        self._named: dict[bytes, list[int]] = defaultdict(list)
        self._files: dict[int, Member] = {}
        for batch in self._batches():
            for name, kind, header, size, _ in zip(*(c.tolist() for c in batch.members), strict=True):
                if (path := posixpath.normpath(name)) in wanted:
                    header += batch.offset
                    self._named[path].append(header)
                    if batch.streamed:
                        start, sparse = batch.offset + len(batch.data), batch.streamed.sparse
                    else:
                        start, sparse = header + BLOCK, None
                    if kind == FILE:
                        self._files[header] = Member(name, kind, header, start, size, 0, sparse=sparse)

    def resolve(self, header: int) -> Member | None:
        """The file that the link at this offset leads to, if any."""
        for _ in range(MAX_HOPS):
            if (link := self._links.get(header)) is None:
                break
            found = [at for at in self._named.get(link.path, ()) if at < header or not link.hard]
            if not found:
                break
            header = found[-1]
        return self._files.get(header)

    def read(self, member: Member) -> Iterator[memoryview]:
        return expand_sparse(member, self._stored(member), member.header)

    def reader(self) -> ReadInto:
        """Reads the file from its start, whatever else reads it meanwhile."""
        offset = 0

        def read_into(buffer: memoryview) -> int:
            nonlocal offset
            count = os.preadv(self._file.fileno(), [buffer], offset)
            offset += count
            return count

        return read_into

    def _stored(self, member: Member) -> Iterator[memoryview]:
        end = member.start + member.size
        for at in range(member.start, end, _PIECE):
            piece = os.pread(self._file.fileno(), min(_PIECE, end - at), at)
            if len(piece) < min(_PIECE, end - at):
                raise TarDamage(f"ends at byte {at + len(piece):,}, inside a member that a link leads to")
            yield memoryview(piece)

    def _batches(self) -> Iterator[Batch]:
        # The import meets the same damage later, and knows what to do about it.
        with suppress(TarDamage):
            yield from Scanner(TarStream(self.reader()))
