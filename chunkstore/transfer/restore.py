"""`restore_tars`: rebuilds imported shards from their values and their residues."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash

from chunkstore.api.dataset import Dataset, selection_of, title_of
from chunkstore.errors import ChunkstoreError, DatasetExistsError, UsageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.imported import Source
from chunkstore.format.manifest import Field
from chunkstore.format.names import decode_text
from chunkstore.format.records import damage
from chunkstore.format.residue import Frame, unpack_frames
from chunkstore.ingest.shards import plain_name
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.workers import Workers
from chunkstore.read.fetching import as_corruption, corruption
from chunkstore.read.passes import as_array, read_ahead
from chunkstore.read.plans import read_blob, scatter
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage import paths
from chunkstore.storage.base import Files, publishing
from chunkstore.storage.place import Place
from chunkstore.storage.resolve import Options
from chunkstore.storage.urls import check_name, redact
from chunkstore.tar.headers import BLOCK
from chunkstore.tar.stream import TarStream
from chunkstore.transfer import renames
from chunkstore.transfer.own_tars import own_tars_among
from chunkstore.transfer.renames import Naming

_ZEROS = bytes(BLOCK)
_JOIN_BELOW = 16 << 10


@dataclass(frozen=True, kw_only=True)
class RestoreReport:
    """What `restore_tars` wrote, or found written by an interrupted run.

    Example:
        >>> len(cs.restore_tars(cs.open("photos"), "again").paths)
        2
    """

    paths: list[str]
    """The shards, in the order of their import."""
    nbytes: int
    """Their size."""


class _Changed(Exception):
    """A value is not the one that was imported."""


class _RestoreTask(NamedTuple):
    snapshot: Snapshot
    fields: dict[str, Field]
    source: Source
    first: int
    url: str
    overwrite: bool
    folder: Place
    is_own_tar: bool = False
    """Whether the dataset has indexed that very file in place."""


def restore_tars(
    ds: Dataset,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    storage_options: Options = None,
) -> RestoreReport:
    """Write each imported shard again, byte for byte; a compressed one as the plain tar that it held.

    A shard whose samples were changed or left out is refused, once the others have been written.

    Args:
        ds: The dataset. Of a view, only the shards that it has samples of are written.
        folder, storage_options: Where the shards go, and the options for that store.
        overwrite: Replace files that exist.
        workers, executor, progress: As in `copy`.

    Example:
        >>> _ = cs.restore_tars(cs.open("photos"), "again")
        >>> open("again/photos-000000.tar", "rb").read() == open("shards/photos-000000.tar", "rb").read()
        True
    """
    if not isinstance(ds, Dataset):
        raise UsageError(f"restore_tars takes a Dataset from chunkstore.open, not a {type(ds).__name__}.")
    selection = selection_of(ds)
    root = Place.of(folder, storage_options)
    pool = Workers(workers, executor, progress)
    pool.check_reach(selection.snapshot.storage)
    snapshot = selection.snapshot.for_one_pass()
    fields = {field.name: field for field in selection.fields}
    tasks = []
    refused = []
    for source, positions, is_whole in _wanted(selection):
        if source.residue is None or not is_whole:
            refused.append(source)
        else:
            url = paths.join(root.url, _file_name(source, snapshot))
            tasks.append(_RestoreTask(snapshot, fields, source, positions.start, url, overwrite, root))
    if not tasks and not refused:
        raise UsageError(
            f"No sample of {title_of(ds)} was imported from a shard. export_tars writes new ones."
        )
    own_tars = set(own_tars_among(snapshot, (task.url for task in tasks)))
    tasks = [task._replace(is_own_tar=task.url in own_tars) for task in tasks]
    root.files().remove_leftovers([task.url for task in tasks])
    nbytes = sum(task.source.facts.plain_size for task in tasks)
    done = dict(pool.run("restore", _restore, tasks, nbytes))
    refused += [task.source for index, task in enumerate(tasks) if not done[index]]
    if refused:
        raise _refusal(refused, sum(done.values()), ds.version)
    return RestoreReport(paths=[redact(task.url) for task in tasks], nbytes=nbytes)


def _file_name(source: Source, snapshot: Snapshot) -> str:
    """The name comes from the dataset, so it is not trusted to stay in the folder."""
    name = plain_name(source.name) if source.facts.compression else source.name
    try:
        return check_name(name)
    except UsageError:
        raise corruption(snapshot.storage, damage("a list of shards", f"holds the name {name!r}")) from None


def _wanted(selection: Selection) -> Iterator[tuple[Source, range, bool]]:
    """Each shard of the selection, with its positions, and whether the selection has all its samples."""
    rows = None if selection.is_whole else np.unique(as_array(selection.rows))
    for source, positions in selection.snapshot.sources():
        if not source.rows and source.facts.damaged:
            continue
        if rows is None:
            yield source, positions, len(positions) == source.rows
            continue
        first, end = rows.searchsorted([positions.start, positions.stop]).tolist()
        if end > first:
            yield source, positions, end - first == source.rows


def _refusal(refused: list[Source], done: int, version: int) -> ChunkstoreError:
    source = refused[0]
    remedy = ""
    if source.facts.is_table:
        cause = "it is a table, and only tars can be"
    elif source.facts.damaged:
        cause = "it was damaged, and only salvaged"
    elif source.facts.partial:
        cause = "the copy that brought it here had only a part of it"
    elif source.residue is None and source.version == version:
        cause = "fields= left some of its values out"
    else:
        cause = "some of its values have been changed or deleted, or are not in this view"
        remedy = f"To have it as it was imported, restore from version={source.version}. "
    others = f" So it is with {len(refused) - 1:,} more." if len(refused) > 1 else ""
    written = f" The other {done:,} shards were restored." if done else ""
    return ChunkstoreError(
        f"{source.name} cannot be restored: "
        f"{cause}.{others}{written} {remedy}export_tars writes the samples as they are now."
    )


def _check_own_tar(task: _RestoreTask, files: Files) -> None:
    try:
        _is_restored(task, files)
    except DatasetExistsError:
        raise DatasetExistsError(
            f"{redact(task.url)} is a tar that the dataset was indexed from, and has changed. It is never "
            "overwritten: restore to another folder."
        ) from None


def _restore(task: _RestoreTask, report: Report) -> bool:
    """Returns false if the shard's values have changed."""
    files = task.folder.files()
    if task.is_own_tar and files.stat(task.url):
        _check_own_tar(task, files)
        report(task.source.facts.plain_size)
        return True
    if not task.overwrite and _is_restored(task, files):
        report(task.source.facts.plain_size)
        return True
    reported = _Progress(report)
    if _write(task, files, task.fields, reported):
        return True
    naming = _naming_after_renames(task)
    return naming is not None and _write(task, files, naming, reported)


class _Progress:
    """Reports each byte of a shard once, though the shard is written twice."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._reached = 0

    def reach(self, nbytes: int) -> None:
        if nbytes > self._reached:
            self._report(nbytes - self._reached)
            self._reached = nbytes


def _write(task: _RestoreTask, files: Files, naming: Naming, progress: _Progress) -> bool:
    """Publish the shard, if these fields give its digest."""

    def rebuild(frame: Frame) -> Iterator[Sequence[Buffer]]:
        return _rebuild(task, frame, naming, partial(_values, task, frame))

    digest = xxhash.xxh3_128()
    written = 0
    try:
        with publishing(files.write(task.url)) as sink:
            for pieces in read_ahead(rebuild, _frames(task), task.snapshot.remote):
                for parts in pieces:
                    for part in parts:
                        digest.update(part)
                    sink.write(parts)
                    written += sum(map(len, parts))
                    progress.reach(written)
            if digest.digest() != task.source.facts.digest:
                raise _Changed
    except _Changed:
        return False
    return True


def _naming_after_renames(task: _RestoreTask) -> Naming | None:
    """The fields to try where those of the members' own names have failed. One pass tells them apart."""
    fitting = renames.fields_that_fit(task.snapshot, task.fields.values(), _frames(task), task.first)
    likely = renames.likely_namings(task.snapshot, task.source.version, fitting)
    namings = [naming for naming in likely if any(name != field.name for name, field in naming.items())]
    if len(namings) <= 1:
        return next(iter(namings), None)
    digests = [xxhash.xxh3_128() for _ in namings]
    for frame in _frames(task):
        values = cache(partial(_values, task, frame))
        for naming, digest in zip(namings, digests, strict=True):
            for part in chain.from_iterable(_rebuild(task, frame, naming, values)):
                digest.update(part)
    for naming, digest in zip(namings, digests, strict=True):
        if digest.digest() == task.source.facts.digest:
            return naming
    return None


def _is_restored(task: _RestoreTask, files: Files) -> bool:
    """Whether an interrupted restore has written this shard. Any other file of its name is an error."""
    stat = files.stat(task.url)
    if stat is None:
        return False
    if stat.size == task.source.facts.plain_size:
        with closing(files.read(task.url, stat)) as reader:
            stream = TarStream(reader.readinto)
            stream.drain()
        if stream.digest() == task.source.facts.digest:
            return True
    raise DatasetExistsError(
        f"{redact(task.url)} exists, and is not this shard. Pass overwrite=True, or use another folder."
    )


def _frames(task: _RestoreTask) -> Iterator[Frame]:
    for blob in task.source.residue or ():
        with as_corruption(task.snapshot.storage):
            for frame in unpack_frames(task.snapshot.run(read_blob, blob), blob.name):
                if len(frame.rows) and not 0 <= frame.rows.min() <= frame.rows.max() < task.source.rows:
                    raise damage(blob.name, "holds a malformed residue")
                yield frame


def _values(task: _RestoreTask, frame: Frame, code: int, field: Field) -> list[Any]:
    """A field's values for the frame's members of one name."""
    positions = frame.rows[frame.codes == code] + task.first
    return task.snapshot.columns(positions, [field], raw=True)[0]


def _rebuild(
    task: _RestoreTask, frame: Frame, naming: Naming, read: Callable[[int, Field], list[Any]]
) -> Iterator[Sequence[Buffer]]:
    """The frame's bytes. Its values have been read when this returns, unless there is one large one."""
    blocks = frame.blocks.reshape(-1).data
    values: list[Any] = [None] * len(frame.rows)
    for code in np.unique(frame.codes).tolist():
        field = naming.get(decode_text(frame.fields[code]))
        if field is None:
            raise _Changed
        if frame.padding == b"" and len(values) == 1:
            return _streamed(blocks, task.snapshot.stream(int(frame.rows[0]) + task.first, field), frame.tail)
        scatter(values, (frame.codes == code).nonzero()[0], read(code, field))
    parts: list[Buffer] = []
    blocks_used = 0
    padding_used = 0
    for value, blocks_end in zip(values, (frame.gaps.cumsum() * BLOCK).tolist(), strict=True):
        if value is None:
            raise _Changed
        spare = -len(value) % BLOCK
        if frame.padding is None:
            padding = _ZEROS[:spare]
        else:
            padding = frame.padding[padding_used : padding_used + spare]
        parts += (blocks[blocks_used:blocks_end], value, padding)
        blocks_used = blocks_end
        padding_used += spare
    parts.append(frame.tail)
    if sum(map(len, values)) < _JOIN_BELOW * len(values):
        parts = [b"".join(parts)]
    return iter([parts])


def _streamed(head: Buffer, pieces: Iterator[bytes], tail: bytes) -> Iterator[Sequence[Buffer]]:
    yield [head]
    yield from ([piece] for piece in pieces)
    yield [tail]
