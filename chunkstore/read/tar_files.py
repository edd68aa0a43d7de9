"""Reads the tars that a dataset has indexed in place. Nothing here can write to one.

Other programs own those files, and may cut or rewrite them at any time. So they are never mapped, and each
read is checked, however often the same bytes have been read before.
"""

from __future__ import annotations

import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from chunkstore.errors import StorageError
from chunkstore.format.records import Damage, checksum
from chunkstore.format.residue import BLOCK, is_tar_header
from chunkstore.format.segment import Tar
from chunkstore.read.tar_locations import Candidate, TarAccess, TarLocator
from chunkstore.storage import disk, platform
from chunkstore.storage.base import Storage
from chunkstore.storage.hints import will_read_file
from chunkstore.storage.merging import read_merged

TarSpan = tuple[Tar, int, int]
"""A tar, and the start and end of some of its bytes."""

_MOST_DESCRIPTORS = 4096
_MISS_SECONDS = 2.0
"""How long a remote tar that was not found is not looked for again."""


class OpenedDataset(NamedTuple):
    storage: Storage
    access: TarAccess
    commit: bytes


OPENED_IN_PLACE: dict[tuple[str, str, str | None], OpenedDataset] = {}
"""Each dataset with tars that this process has opened or made, so that no export overwrites one of those."""


class OpenTar:
    """A local file. Its descriptor is closed with the last reference, so never under a thread that reads."""

    count = 0
    """How many the process has open."""

    def __init__(self, path: str) -> None:
        self.descriptor = -1
        self.path = path
        # A named pipe would wait for a writer.
        self.descriptor = os.open(path, os.O_RDONLY | platform.BINARY | getattr(os, "O_NONBLOCK", 0))
        OpenTar.count += 1

    def __del__(self, close: object = os.close) -> None:
        if self.descriptor >= 0:
            type(self).count -= 1
            close(self.descriptor)  # type: ignore[operator]

    def read(self, start: int, end: int) -> bytes:
        try:
            return disk.read_at(self.descriptor, start, end - start)
        except OSError as error:
            raise disk.failure("read", self.path, error) from error


class TarFiles:
    """A file is read only once it has shown the recorded size and begun with the recorded tar header.

    It takes no lock. Racing threads may look for the same tar twice.
    """

    def __init__(self, storage: Storage, access: TarAccess, commit: bytes) -> None:
        OPENED_IN_PLACE[storage.endpoint, str(storage), access.root] = OpenedDataset(storage, access, commit)
        self.locator = TarLocator(storage, access)
        self._found: dict[Tar, Candidate] = {}
        self._open: dict[Tar, OpenTar] = {}
        self._missed: dict[Tar, tuple[float, str]] = {}

    def release(self) -> None:
        self._open.clear()
        self._found.clear()

    def is_remote(self, tar: Tar) -> bool:
        place = self._found.get(tar) or self.locator.candidates(tar.location)[0]
        return place.storage is not None and place.storage.remote

    def local_file(self, tar: Tar) -> OpenTar | None:
        """The tar, if it is on this machine. Raises `Damage` if it is nowhere."""
        file = self._open.get(tar)
        if file is not None:
            return file
        self._find([tar])
        place = self._found.get(tar)
        if place is None or place.storage is not None:
            return None
        opened = self._open.get(tar) or self._open_file(tar, place.name)
        if isinstance(opened, str):
            self._found.pop(tar, None)
            raise _not_found(f"{place} {opened}")
        return opened

    def read(self, spans: Sequence[TarSpan], ask_first: bool) -> list[bytes]:
        """Raises `Damage`. With `ask_first`, a disk is given all the spans before the first is waited for."""
        places = self._find(tar for tar, _, _ in spans)
        turns_by_store = defaultdict(list)
        for turn, (tar, _, _) in enumerate(spans):
            turns_by_store[places[tar].storage].append(turn)
        replies: dict[int, bytes | None] = {}
        for storage, turns in turns_by_store.items():
            own = [spans[turn] for turn in turns]
            if storage is None:
                found = self._read_local(own, ask_first)
            else:
                found = read_merged(storage, [(places[tar].name, start, end) for tar, start, end in own])
            replies.update(zip(turns, found, strict=True))
        whole = []
        for turn, (tar, start, end) in enumerate(spans):
            data = replies[turn]
            if data is None or len(data) != end - start:
                self._found.pop(tar, None)
                self._open.pop(tar, None)
                raise _not_found(f"{places[tar]} {'is missing' if data is None else 'is cut short'}")
            whole.append(data)
        return whole

    def _read_local(self, spans: Sequence[TarSpan], ask_first: bool) -> list[bytes | None]:
        for tar, start, end in spans if ask_first else ():
            file = self.local_file(tar)
            if file:
                will_read_file(file.descriptor, start, end)
        found = []
        for tar, start, end in spans:
            file = self.local_file(tar)
            found.append(file.read(start, end) if file else None)
        return found

    def _find(self, tars: Iterable[Tar]) -> dict[Tar, Candidate]:
        """Each tar's place. The candidates of all are tried side by side, best first."""
        places = {}
        left: dict[Tar, list[Candidate]] = {}
        for tar in dict.fromkeys(tars):
            place = self._found.get(tar)
            missed_at, cause = self._missed.get(tar, (None, ""))
            if place:
                places[tar] = place
            elif missed_at is not None and time.monotonic() - missed_at < _MISS_SECONDS:
                raise _not_found(cause)
            else:
                left[tar] = self.locator.candidates(tar.location)
        causes: dict[Tar, list[str | StorageError]] = defaultdict(list)
        while left:
            tried = {tar: candidates.pop(0) for tar, candidates in left.items()}
            for tar, fault in self._faults_of(tried).items():
                if fault is None:
                    places[tar] = self._found[tar] = tried[tar]
                    del left[tar]
                    continue
                causes[tar].append(fault if isinstance(fault, StorageError) else f"{tried[tar]} {fault}")
                if not left[tar]:
                    raise self._give_up(tar, tried[tar], causes[tar])
        return places

    def _give_up(self, tar: Tar, last: Candidate, causes: list[str | StorageError]) -> Exception:
        for cause in causes:
            if isinstance(cause, StorageError):
                return cause
        telling = [str(cause) for cause in causes if not str(cause).endswith("is missing")]
        cause = telling[0] if telling else str(causes[-1])
        if last.storage is not None:
            self._missed[tar] = time.monotonic(), cause
        return _not_found(cause)

    def _faults_of(self, tried: dict[Tar, Candidate]) -> dict[Tar, str | StorageError | None]:
        """For each tar, why the file at that place is not it; or `None`."""
        faults: dict[Tar, str | StorageError | None] = {}
        tars_by_store = defaultdict(list)
        for tar, place in tried.items():
            if place.storage is None:
                file = self._open_file(tar, place.name)
                faults[tar] = file if isinstance(file, str) else None
            else:
                tars_by_store[place.storage].append(tar)
        for storage, tars in tars_by_store.items():
            # A range that starts at the last byte has one byte only if the size is right.
            ends = [(tried[tar].name, tar.size - 1, tar.size + 1) for tar in tars]
            heads = [(tried[tar].name, 0, BLOCK) for tar in tars]
            try:
                replies = storage.read_ranges([*ends, *heads])
            except StorageError as error:
                # A bucket that may not be listed answers 403 for what it does not have.
                if getattr(error, "status", None) not in (401, 403):
                    raise
                faults.update(dict.fromkeys(tars, error))
                continue
            for tar, end, head in zip(tars, replies, replies[len(tars) :], strict=False):
                faults[tar] = (
                    "is missing" if end is None or head is None else _fault(tar, len(end) == 1, head)
                )
        return faults

    def _open_file(self, tar: Tar, path: str) -> OpenTar | str:
        """The file, if it is this tar; or else why it is not."""
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode) or status.st_size != tar.size:
                return _fault(tar, False, b"") or ""
            file = OpenTar(path)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return "is missing"
        except OSError as error:
            raise disk.failure("read", path, error) from error
        fault = _fault(tar, True, file.read(0, BLOCK))
        if fault:
            return fault
        self._keep_open(tar, file)
        return file

    def _keep_open(self, tar: Tar, file: OpenTar) -> None:
        """Within a quarter of the files that the process may have. On Windows, an open file is locked."""
        room = min((platform.open_files_limit() or 0) // 4, _MOST_DESCRIPTORS)
        if OpenTar.count > room:
            with suppress(StopIteration, KeyError, RuntimeError):
                del self._open[next(iter(self._open))]
        if OpenTar.count <= room:
            self._open[tar] = file


def _fault(tar: Tar, has_size: bool, head: bytes) -> str | None:
    if not has_size:
        return f"does not have the {tar.size:,} bytes that it had"
    if checksum(head) != tar.header or not is_tar_header(head):
        return "does not begin as it did"
    return None


def _not_found(cause: str) -> Damage:
    return Damage(f"the shard {cause} (if it has moved, pass source_root= with its folder)")
