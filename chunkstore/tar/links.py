"""Finds the members that a shard's hard links and symbolic links stand for."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from chunkstore.storage.disk import read_at
from chunkstore.tar.damage import TarDamage
from chunkstore.tar.headers import BLOCK, FILE, HARD_LINK, SYMLINK, Member, expand_sparse
from chunkstore.tar.scanner import MemberBatch, Scanner
from chunkstore.tar.stream import ReadInto, TarStream

MAX_HOPS = 40
_PIECE = 4 << 20


class _Link(NamedTuple):
    path: bytes
    hard: bool


def links_in(batch: MemberBatch) -> Iterator[tuple[int, bytes, bool]]:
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
            self._note_targets(batch, wanted)

    def _note_targets(self, batch: MemberBatch, wanted: set[bytes]) -> None:
        columns = (column.tolist() for column in batch.members)
        for name, kind, header, size, _ in zip(*columns, strict=True):
            path = posixpath.normpath(name)
            if path not in wanted:
                continue
            header += batch.offset
            self._named[path].append(header)
            if kind != FILE:
                continue
            start = batch.offset + len(batch.data) if batch.streamed else header + BLOCK
            sparse = batch.streamed.sparse if batch.streamed else None
            self._files[header] = Member(name, kind, header, start, size, 0, sparse=sparse)

    def resolve(self, header: int) -> Member | None:
        """The file that the link at this offset leads to, if any."""
        for _ in range(MAX_HOPS):
            link = self._links.get(header)
            if link is None:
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
            data = read_at(self._file.fileno(), offset, len(buffer))
            buffer[: len(data)] = data
            offset += len(data)
            return len(data)

        return read_into

    def _stored(self, member: Member) -> Iterator[memoryview]:
        end = member.start + member.size
        for at in range(member.start, end, _PIECE):
            piece = read_at(self._file.fileno(), at, min(_PIECE, end - at))
            if len(piece) < min(_PIECE, end - at):
                raise TarDamage(f"ends at byte {at + len(piece):,}, inside a member that a link leads to")
            yield memoryview(piece)

    def _batches(self) -> Iterator[MemberBatch]:
        # The import meets the same damage later, and knows what to do about it.
        with suppress(TarDamage):
            yield from Scanner(TarStream(self.reader()))
