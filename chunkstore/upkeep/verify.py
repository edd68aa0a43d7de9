"""`verify`: reads everything that a dataset's versions name, and checks it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from typing import Any, TypeVar

import numpy as np

from chunkstore.commit import saved_views
from chunkstore.commit.change import Totals
from chunkstore.errors import CorruptionError
from chunkstore.format import names
from chunkstore.format.index_map import PAGE_ENTRIES, IndexPage
from chunkstore.format.key_runs import Run, bucket_of, hash_keys
from chunkstore.format.manifest import KEY_FIELD, Header, Manifest, decode_manifest
from chunkstore.format.records import Damage, damage
from chunkstore.format.rows import Ints
from chunkstore.format.segment import PAGE_BITS, Column
from chunkstore.format.views import decode_view
from chunkstore.jobs.workers import Workers
from chunkstore.progress import counted
from chunkstore.read import versions
from chunkstore.read.columns import ColumnReader
from chunkstore.read.passes import Positions, cut_batches, read_ahead
from chunkstore.read.plans import read_blob
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot, uncached
from chunkstore.read.tar_locations import OWN_STORE, TarAccess
from chunkstore.storage.base import Storage
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.upkeep import audit, traces
from chunkstore.upkeep.inventory import Visits
from chunkstore.upkeep.screening import READ_AT_ONCE, Screened, blocks_to_read, screen

T = TypeVar("T")

_VERSIONS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    """What `verify` found. It is true if all is well.

    Example:
        >>> cs.verify("photos").damaged_keys
        []
    """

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
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    storage_options: Options = None,
    source_root: str | PathLike[str] | None = None,
    source_options: Options = None,
) -> VerifyReport:
    """Read a dataset's bytes straight from the store, and check them. `repair` mends what it finds.

    It also counts each field's values again, and checks that each id leads to its sample.

    Args:
        url, split, storage_options, source_root, source_options: As in `open`.
        version: Check this version alone. By default, the bytes of all that are kept are checked.
        workers, executor, progress: As in `copy`.

    Example:
        >>> cs.verify("photos").ok
        True
    """
    access = TarAccess.of(source_root, source_options)
    crew = Workers(workers, executor, progress)
    try:
        storage, manifest = _find_version(url, version, split, storage_options)
        crew.check_reach(storage)
        inspection = inspect(storage, manifest, access, crew, with_history=version is None)
    except CorruptionError as error:
        return VerifyReport(ok=False, samples=0, nbytes=0, problems=[str(error)], damaged_keys=[])
    problems = list(inspection.problems)
    if split is not None and version is None:
        problems += problems_of_splits(resolve(url, storage_options))
    return VerifyReport(
        ok=not problems,
        samples=manifest.samples,
        nbytes=inspection.nbytes,
        problems=problems,
        damaged_keys=inspection.damaged_keys,
    )


def problems_of_splits(root: Storage) -> list[str]:
    """The damage in the manifests that list a dataset's splits."""
    try:
        last, _ = versions.last_readable(root)
        quiet = Workers(1, None, False)
        problems = list(inspect(root, last, None, quiet).problems) if last else ["every manifest is missing"]
    except CorruptionError as error:
        problems = [str(error)]
    return [f"in the list of splits, {problem}" for problem in problems]


def _find_version(
    url: Url, version: int | None, split: str | None, options: Options
) -> tuple[Storage, Manifest]:
    if version is None:
        return versions.open_newest(url, split, options)
    root = resolve(url, options)
    storage = versions.split_storage(root, split)
    versions.require_dataset(root, split, versions.last_readable(storage)[0])
    return storage, versions.read_version(storage, version)


def inspect(
    storage: Storage,
    manifest: Manifest,
    access: TarAccess | None,
    workers: Workers,
    with_history: bool = True,
    sound: Collection[Column] = (),
) -> Inspection:
    """The columns in `sound` are not read again. Without `access`, nor are any tars."""
    inspection = Inspection(storage, access, workers, sound)
    inspection.check_main_version(uncached(storage, manifest, access or OWN_STORE))
    if with_history:
        inspection.check_history(manifest)
    return inspection


class Inspection:
    """Goes on past any damage, and notes it. What several versions share is read once."""

    def __init__(
        self,
        storage: Storage,
        access: TarAccess | None,
        workers: Workers,
        sound: Collection[Column],
    ) -> None:
        self.problems: dict[str, None] = {}
        """Each once, in the order in which they were found."""
        self.damaged_objects: set[str] = set()
        """Where a block spans chunks, all of those."""
        self.surely_damaged: set[str] = set()
        """Those that some damage implicates alone."""
        self.damaged_positions = np.zeros(0, np.int64)
        self.damaged_keys: list[str] = []
        self.sound_columns = set(sound)
        self.bad_blocks: dict[Column, list[tuple[int, int]]] = defaultdict(list)
        """The page of the index map, and the block in it."""
        self.nbytes = 0
        self._storage = storage
        self._access = access
        self._workers = workers
        self._screened_segments = Visits()
        self._visits = Visits()
        self._bad_buckets: dict[Run, list[int]] = {}
        self._bad_entries: dict[Column, np.ndarray] = {}

    def _note(self, error: CorruptionError) -> None:
        # A reader wraps the bare fault in advice, which is of no use in a list of problems.
        found = error if isinstance(error, Damage) else error.__context__
        if isinstance(found, Damage):
            self.damaged_objects.update(found.objects)
            if len(found.objects) == 1:
                self.surely_damaged.update(found.objects)
            error = found
        self.problems[str(error)] = None

    def _try(self, action: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return action(*arguments)
        except CorruptionError as error:
            self._note(error)
            return None

    def check_main_version(self, snapshot: Snapshot) -> None:
        """It must come first: the samples that damage affects are worked out for this version alone."""
        affected = [np.zeros(0, np.int64)]
        screened = self._screen(snapshot, self._new_columns(snapshot), is_main=True)
        if screened.is_indexed:
            for run in snapshot.manifest.runs:
                self._visits.is_first(run)
        for reader in self._check_objects(snapshot):
            # The totals and the ids are read through every stack of layers.
            if self.problems or screened.totals is None or not screened.is_indexed:
                affected += self._affected_in(snapshot, reader)
        self._try(self._check_totals, snapshot, screened.totals)
        if self._bad_buckets:
            affected += self._behind_bad_buckets(snapshot)
        elif not screened.is_indexed:
            affected.append(self._check_ids(snapshot))
        self.damaged_positions = np.unique(np.concatenate(affected))
        readable = self._readable_keys(snapshot, self.damaged_positions)
        self.damaged_keys = [key for _, keys in readable for key in keys]
        nameless = len(self.damaged_positions) - len(self.damaged_keys)
        if nameless:
            self.problems[f"the ids of {nameless:,} damaged samples cannot be read either"] = None

    def _new_columns(self, snapshot: Snapshot) -> list[Column]:
        """The columns that no version before has shown. Damage is passed over here, and noted later."""
        columns = []
        for group, record in enumerate(snapshot.manifest.groups):
            if record.page and not self._screened_segments.is_first(record.page):
                continue
            with suppress(CorruptionError):
                for index, listed in enumerate(snapshot.run(snapshot.catalog.listing, group)):
                    if self._screened_segments.is_first(listed):
                        layers = snapshot.catalog.segment_of(group, index).segment.layers
                        columns += [layer.column for layer in layers if layer.column]
        return [column for column in columns if self._access or not column.tar]

    def _screen(self, snapshot: Snapshot, columns: list[Column], is_main: bool) -> Screened:
        unread = [column for column in dict.fromkeys(columns) if column not in self.sound_columns]
        screened = screen(snapshot, unread, self._workers, is_main)
        self.sound_columns |= screened.columns
        self.nbytes += sum(column.stored for column in screened.columns)
        return screened

    def _check_totals(self, snapshot: Snapshot, truth: dict[int, Totals] | None) -> None:
        corrections = audit.wrong_totals(snapshot, truth)
        wrong = [field.name for field in snapshot.manifest.schema if field.id in corrections]
        if wrong:
            version = snapshot.manifest.version
            problem = (
                f"version {version} has wrong totals for {counted(len(wrong), 'field')}, such as {wrong[0]!r}"
            )
            self.problems[problem] = None

    def _check_ids(self, snapshot: Snapshot) -> Ints:
        missed = self._try(audit.unindexed, snapshot)
        if missed is None:
            return np.zeros(0, np.int64)
        if len(missed):
            version = snapshot.manifest.version
            self.problems[f"the key index of version {version} misses {counted(len(missed), 'sample')}"] = (
                None
            )
        return missed

    def check_history(self, last: Manifest) -> None:
        """The other versions that are kept, the tombstones, the copy, the saved views, and what is lost."""
        self._try(self._check_copy)
        older = (self._try(self._read_header, version) for version in range(last.version, 0, -1))
        kept = (
            header
            for header in older
            if isinstance(header, Manifest)
            and header.version != last.version
            and last.fence.keeps(header.version)
        )
        while manifests := list(islice(kept, _VERSIONS_AT_ONCE)):
            self._check_older(manifests)
        for name, data in saved_views.stored_views(self._storage):
            self._try(self._check_view, name, data, last)
        self.problems.update(dict.fromkeys(self._try(traces.lost_versions, self._storage) or ()))

    def _check_older(self, manifests: list[Manifest]) -> None:
        def opened() -> Iterator[Snapshot]:
            for manifest in manifests:
                snapshot = self._try(uncached, self._storage, manifest, self._access or OWN_STORE)
                if snapshot is not None:
                    yield snapshot

        columns = [column for snapshot in opened() for column in self._new_columns(snapshot)]
        for snapshot in islice(opened(), 1):
            self._screen(snapshot, columns, is_main=False)
        for snapshot in opened():
            self._try(list, self._check_objects(snapshot))

    def _check_copy(self) -> None:
        with suppress(FileNotFoundError):
            decode_manifest(self._storage.read(names.LATEST), names.LATEST)

    def _read_header(self, version: int) -> Header:
        header = versions.read_header(self._storage, version)
        if header is None:
            raise damage(names.manifest_name(version), "is missing")
        return header

    def _check_view(self, name: str, data: bytes, last: Manifest) -> None:
        view = decode_view(data, name)
        if view.version > last.version:
            return  # It was saved meanwhile, or else `traces` tells of it.
        header = self._read_header(view.version)
        cause = None
        if header.commit not in (view.commit, names.NO_ID):
            cause = "a lost version, or of an earlier dataset at this place"
        if cause or not isinstance(header, Manifest):
            cause = cause or f"version {view.version}, which has expired"
            raise damage(name, f"is the view {view.name!r} of {cause}. `delete_view` removes it")
        view.positions(header.samples)

    def _check_objects(self, snapshot: Snapshot) -> Iterator[SegmentReader]:
        """Check what has not been checked yet, and yield the segments among that."""
        manifest = snapshot.manifest
        if self._visits.is_first(("attrs", manifest.attrs)):
            self._try(lambda: snapshot.attrs)
        for run in filter(self._visits.is_first, manifest.runs):
            self._check_run(snapshot, run)
        for group, record in enumerate(manifest.groups):
            if record.page and not self._visits.is_first(record.page):
                continue
            for index, listed in enumerate(self._try(snapshot.run, snapshot.catalog.listing, group) or ()):
                if not self._visits.is_first(listed):
                    continue
                reader = self._try(snapshot.catalog.segment_of, group, index)
                if reader:
                    self._check_segment(snapshot, reader)
                    yield reader

    def _check_run(self, snapshot: Snapshot, run: Run) -> None:
        def is_sound(buckets: range) -> bool:
            return self._try(snapshot.run, audit.read_entries, run, buckets) is not None

        for buckets in audit.bucket_batches(run):
            if not is_sound(buckets):
                bad = [bucket for bucket in buckets if not is_sound(range(bucket, bucket + 1))]
                self._bad_buckets.setdefault(run, []).extend(bad)

    def _check_segment(self, snapshot: Snapshot, reader: SegmentReader) -> None:
        segment = reader.segment
        if self._visits.is_first(segment.sources):
            for source in self._try(snapshot.run, reader.sources) or ():
                for blob in source.residue or ():
                    self._try(snapshot.run, read_blob, blob)
        for layer in segment.layers:
            if self._visits.is_first((layer, segment.rows)):
                self._try(snapshot.run, reader.layer_rows, layer)
            if (
                layer.column
                and layer.column not in self.sound_columns
                and self._visits.is_first(layer.column)
            ):
                self._check_column(snapshot, layer.column)

    def _affected_in(self, snapshot: Snapshot, reader: SegmentReader) -> Iterator[Ints]:
        """The positions of the segment's samples that have a value which cannot be read."""
        shown = {KEY_FIELD.id, *(field.id for field in snapshot.manifest.schema)}
        layers = reader.segment.layers
        has_bad_entries = {layer.field for layer in layers if layer.column in self._bad_entries}
        for field in shown.intersection([KEY_FIELD.id, *(layer.field for layer in layers)]):
            stack = self._try(snapshot.run, reader.stack, field)
            if stack is None:
                yield reader.start + np.arange(reader.segment.live)
            elif field in has_bad_entries:
                is_bad = np.zeros(reader.segment.live, bool)
                for column, where, entries in stack.split(reader.live_rows()):
                    if column.column in self._bad_entries:
                        is_bad[where] = self._bad_entries[column.column][entries]
                yield reader.start + is_bad.nonzero()[0]

    def _check_column(self, snapshot: Snapshot, column: Column) -> None:
        reader = ColumnReader(column, snapshot.fetcher)
        is_bad = np.zeros(column.count, bool)

        def pieces() -> Iterator[tuple[IndexPage, range]]:
            for first in range(0, column.count, PAGE_ENTRIES):
                page = self._try(snapshot.run, reader.page, first >> PAGE_BITS)
                if page is None:
                    is_bad[first : first + PAGE_ENTRIES] = True
                    continue
                if column.tar and self._access is None:
                    continue
                for blocks in blocks_to_read(page):
                    yield page, blocks

        def check(piece: tuple[IndexPage, range]) -> int:
            page, blocks = piece
            for block in self._bad_blocks(snapshot, reader, page, blocks):
                self.bad_blocks[column].append((page.first >> PAGE_BITS, block))
                is_bad[entries_in_block(reader, page, block)] = True
            return page.stored[blocks.stop] - page.stored[blocks.start]

        for size in read_ahead(check, pieces(), column.stored > READ_AT_ONCE):
            self.nbytes += size
        if is_bad.any():
            self._bad_entries[column] = is_bad
        else:
            self.sound_columns.add(column)

    def _bad_blocks(
        self, snapshot: Snapshot, reader: ColumnReader, page: IndexPage, blocks: range
    ) -> list[int]:
        try:
            snapshot.run(reader.read_blocks, page, blocks)
        except CorruptionError as error:
            if len(blocks) == 1:
                self._note(error)
                return [blocks.start]
            middle = len(blocks) // 2
            halves = (blocks[:middle], blocks[middle:])
            return [block for half in halves for block in self._bad_blocks(snapshot, reader, page, half)]
        return []

    def _behind_bad_buckets(self, snapshot: Snapshot) -> Iterator[Ints]:
        for positions, keys in self._readable_keys(snapshot, range(len(snapshot))):
            hashes = hash_keys(map(names.encode_text, keys), len(keys))
            for run, buckets in self._bad_buckets.items():
                yield positions[np.isin(bucket_of(hashes, run.buckets), buckets)]

    def _readable_keys(self, snapshot: Snapshot, wanted: Positions) -> Iterator[tuple[Ints, list[str]]]:
        def read(positions: Ints) -> Iterator[tuple[Ints, list[str]]]:
            keys = self._try(snapshot.keys, positions)
            if keys is not None:
                yield positions, keys
            elif len(positions) > 1:
                for half in np.array_split(positions, 2):
                    yield from read(half)

        for positions in cut_batches(snapshot, wanted, [KEY_FIELD]):
            yield from read(positions)


def entries_in_block(reader: ColumnReader, page: IndexPage, block: int) -> list[int]:
    """The values that have bytes in a block."""
    offsets = reader.offsets
    first = bisect_right(offsets, page.bounds[block], page.first, page.last) - 1
    last = bisect_left(offsets, page.bounds[block + 1], first, page.last)
    return [entry for entry in range(first, last) if offsets[entry] < offsets[entry + 1]]
