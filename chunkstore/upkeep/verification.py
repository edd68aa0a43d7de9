"""`verify`: reads everything that a dataset's versions name, and checks it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from chunkstore.commit import saved_views
from chunkstore.errors import CorruptionError
from chunkstore.format import names
from chunkstore.format.index_map import PAGE_ENTRIES, IndexPage
from chunkstore.format.key_runs import Run, bucket_of, hash_keys
from chunkstore.format.manifest import KEY_FIELD, Manifest, decode_manifest
from chunkstore.format.records import Damage, damage
from chunkstore.format.rows import Ints
from chunkstore.format.segment import PAGE_BITS, Column
from chunkstore.progress import track
from chunkstore.read.batches import cut_batches, cut_by_size, read_ahead
from chunkstore.read.columns import ColumnReader
from chunkstore.read.fetching import ONE_PASS_MEMORY
from chunkstore.read.key_index import read_bucket, read_buckets
from chunkstore.read.plans import read_blob
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.versions import check_version, open_newest, read_header, read_version
from chunkstore.storage.base import Storage
from chunkstore.storage.resolve import Options, Url

T = TypeVar("T")

_READ_AT_ONCE = 8 << 20
_BUCKETS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    ok: bool
    samples: int
    nbytes: int
    """The stored bytes of values that were checked."""
    problems: list[str]
    damaged_keys: list[str]
    """The samples of the newest version, or of the one asked for, that cannot be read or found by id."""

    def __bool__(self) -> bool:
        return self.ok


def verify(
    url: Url,
    *,
    version: int | None = None,
    split: str | None = None,
    progress: bool | None = None,
    storage_options: Options = None,
) -> VerifyReport:
    """Check one version or, by default, every version that is kept, straight from the store."""
    try:
        storage, last = open_newest(url, split, storage_options)
        main = last if version is None else read_version(storage, check_version(version))
        snapshot = Snapshot(storage, main, memory_map=False, memory=ONE_PASS_MEMORY)
    except CorruptionError as error:
        return VerifyReport(ok=False, samples=0, nbytes=0, problems=[str(error)], damaged_keys=[])
    with track("verify", sum(field.stored_nbytes for field in main.schema), progress) as bar:
        check = _Check(storage, bar.advance)
        keys = check.damaged_keys(snapshot, check.version(snapshot))
        if version is None:
            check.history(last)
    problems = list(check.problems)
    return VerifyReport(
        ok=not problems, samples=main.samples, nbytes=check.nbytes, problems=problems, damaged_keys=keys
    )


class _Check:
    def __init__(self, storage: Storage, advance: Callable[[int], None]) -> None:
        self._storage, self._advance = storage, advance
        self.problems: dict[str, None] = {}
        self.nbytes = 0
        self._seen: set[object] = set()
        self._bad_buckets: dict[Run, list[int]] = {}

    def _note(self, error: CorruptionError) -> None:
        bare = (
            error.__context__
            if isinstance(error.__context__, Damage) and not isinstance(error, Damage)
            else error
        )
        self.problems[str(bare)] = None

    def _try(self, action: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return action(*arguments)
        except CorruptionError as error:
            self._note(error)
            return None

    def _is_new(self, thing: object) -> bool:
        return thing not in self._seen and not self._seen.add(thing)  # type: ignore[func-returns-value]

    def history(self, last: Manifest) -> None:
        storage = self._storage
        self._try(self._hint)
        for version in range(last.version, 0, -1):
            header = self._try(self._header, version)
            if isinstance(header, Manifest) and version != last.version and last.fence.keeps(version):
                self._try(
                    lambda manifest: self.version(Snapshot(storage, manifest, None, False, ONE_PASS_MEMORY)),
                    header,
                )
        for info in storage.list(names.VIEWS) if storage.listable else ():
            if names.is_view(info.name):
                self._try(self._view, info.name)

    def _hint(self) -> None:
        try:
            decode_manifest(self._storage.read(names.LATEST), names.LATEST)
        except FileNotFoundError:
            return

    def _header(self, version: int) -> object:
        if (header := read_header(self._storage, version)) is None:
            raise damage(names.manifest_name(version), "is missing")
        return header

    def _view(self, name: str) -> None:
        view = saved_views.parse(self._storage, name, self._storage.read(name))
        if not isinstance(header := self._header(view.version), Manifest):
            raise damage(name, f"is a view of version {view.version}, which has expired")
        view.positions(header.samples)

    def version(self, snapshot: Snapshot) -> list[Ints]:
        """Check what has not been checked yet, and return the positions that damage there affects."""
        manifest = snapshot.manifest
        affected: list[Ints] = []
        self._try(lambda: snapshot.attrs)
        for run in filter(self._is_new, manifest.runs):
            self._run(snapshot, run)
        for index, group in enumerate(manifest.groups):
            if group.page is None or self._is_new(group.page):
                for number, listed in enumerate(
                    self._try(snapshot.run, snapshot.catalog.listing, index) or ()
                ):
                    if self._is_new(listed) and (
                        reader := self._try(snapshot.catalog.segment_of, index, number)
                    ):
                        affected += self._segment(snapshot, reader)
        return affected

    def _run(self, snapshot: Snapshot, run: Run) -> None:
        for start in range(0, run.buckets, _BUCKETS_AT_ONCE):
            buckets = range(start, min(start + _BUCKETS_AT_ONCE, run.buckets))
            if not self._try(snapshot.run, read_buckets, run, buckets):
                bad = [bucket for bucket in buckets if not self._try(snapshot.run, read_bucket, run, bucket)]
                self._bad_buckets.setdefault(run, []).extend(bad)

    def _segment(self, snapshot: Snapshot, reader: SegmentReader) -> Iterator[Ints]:
        segment, run = reader.segment, snapshot.run
        for source in self._try(run, reader.sources) or () if self._is_new(segment.sources) else ():
            for blob in source.residue or ():
                self._try(run, read_blob, blob)
        shown = {field.id for field in (KEY_FIELD, *snapshot.manifest.schema)}
        for field in dict.fromkeys(layer.field for layer in segment.layers):
            columns = [
                x.column for x in segment.layers if x.field == field and x.column and self._is_new(x.column)
            ]
            bad = {column: self._column(snapshot, column) for column in columns}
            stack = self._try(run, reader.stack, field)
            if field in shown and (stack is None or any(entries.any() for entries in bad.values())):
                rows = reader.live_rows()
                hit = np.full(len(rows), stack is None)
                for column, where, entries in stack.split(rows) if stack else ():
                    if column.column in bad:
                        hit[where] = bad[column.column][entries]
                yield hit.nonzero()[0] + reader.start

    def _column(self, snapshot: Snapshot, column: Column) -> np.ndarray:
        """For each entry, whether it is damaged."""
        reader, bad = ColumnReader(column, snapshot.fetcher), np.zeros(column.count, bool)

        def pieces() -> Iterator[tuple[IndexPage, range]]:
            for first in range(0, column.count, PAGE_ENTRIES):
                if page := self._try(snapshot.run, reader.page, first >> PAGE_BITS):
                    for part in cut_by_size(np.diff(page.bounds), _READ_AT_ONCE, len(page.bounds)):
                        yield page, range(part.start, part.stop)
                else:
                    bad[first : first + PAGE_ENTRIES] = True

        def check(piece: tuple[IndexPage, range]) -> int:
            page, blocks = piece
            for block in self._bad_blocks(snapshot, reader, page, blocks):
                offsets = np.asarray(reader.offsets[page.first : page.last + 1])
                inside = (offsets[:-1] < page.bounds[block + 1]) & (offsets[1:] > page.bounds[block])
                bad[page.first + (inside & (offsets[:-1] < offsets[1:])).nonzero()[0]] = True
            return page.stored[blocks.stop] - page.stored[blocks.start]

        for size in read_ahead(check, pieces(), column.stored > _READ_AT_ONCE):
            self.nbytes += size
            self._advance(size)
        return bad

    def _bad_blocks(
        self, snapshot: Snapshot, reader: ColumnReader, page: IndexPage, blocks: range
    ) -> list[int]:
        try:
            snapshot.run(reader.read_blocks, page, blocks)
        except CorruptionError as error:
            if len(blocks) == 1:
                self._note(error)
                return [blocks.start]
            halves = blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]
            return [block for half in halves for block in self._bad_blocks(snapshot, reader, page, half)]
        return []

    def damaged_keys(self, snapshot: Snapshot, affected: list[Ints]) -> list[str]:
        if self._bad_buckets:
            for positions, keys in self._readable_keys(snapshot, range(len(snapshot))):
                hashes = hash_keys(map(names.encode_text, keys), len(keys))
                affected += [
                    positions[np.isin(bucket_of(hashes, run.buckets), bad)]
                    for run, bad in self._bad_buckets.items()
                ]
        positions = np.unique(np.concatenate(affected)) if affected else np.zeros(0, np.int64)
        found = [key for _, keys in self._readable_keys(snapshot, positions) for key in keys]
        if len(found) < len(positions):
            self.problems[
                f"the ids of {len(positions) - len(found):,} damaged samples cannot be read either"
            ] = None
        return found

    def _readable_keys(self, snapshot: Snapshot, rows: range | Ints) -> Iterator[tuple[Ints, list[str]]]:
        def read(positions: Ints) -> Iterator[tuple[Ints, list[str]]]:
            if (keys := self._try(snapshot.keys, positions)) is not None:
                yield positions, keys
            elif len(positions) > 1:
                for half in np.array_split(positions, 2):
                    yield from read(half)

        for positions in cut_batches(snapshot, rows, [KEY_FIELD]):
            yield from read(positions)
