"""`restore_tars`: rebuilds imported shards from their values and their residues."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.errors import ChunkstoreError, DatasetExistsError, UsageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.manifest import Field
from chunkstore.format.names import decode_text
from chunkstore.format.records import Damage, damage
from chunkstore.format.residue import Frame, unpack_frames
from chunkstore.format.sources import Source
from chunkstore.parallel import Report, run_tasks, worker_count
from chunkstore.progress import track
from chunkstore.read.batches import as_array, read_ahead
from chunkstore.read.fetching import corruption
from chunkstore.read.plans import read_blob, scatter
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.files import files_at
from chunkstore.storage.files.base import publishing
from chunkstore.storage.names import check_name, local_path, redact
from chunkstore.storage.resolve import Options, check_url
from chunkstore.tar.headers import BLOCK
from chunkstore.tar.stream import TarStream
from chunkstore.transfer.jobs import check_shared
from chunkstore.transfer.paths import join
from chunkstore.transfer.sources import plain_name

_ZEROS = bytes(BLOCK)
_JOIN_BELOW = 16 << 10


@dataclass(frozen=True, kw_only=True)
class RestoreReport:
    paths: list[str]
    nbytes: int


class _Changed(Exception):
    """A value is not the one that was imported."""


class _Task(NamedTuple):
    snapshot: Snapshot
    fields: dict[str, Field]
    source: Source
    first: int
    url: str
    overwrite: bool
    options: Options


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

    A shard whose samples were changed or left out is refused, once the others have been written. Of a view,
    only the shards that it has samples of are written.
    """
    if not isinstance(ds, Dataset):
        raise UsageError(f"restore_tars takes a Dataset from chunkstore.open, not a {type(ds).__name__}.")
    view, text = selection_of(ds), check_url(folder, storage_options)
    worker_count(workers, executor)
    check_shared(view.snapshot.storage, executor)
    snapshot, fields = view.snapshot.for_one_pass(), {field.name: field for field in view.fields}
    tasks, refused = [], []
    for source, positions, whole in _wanted(view):
        if source.residue is None or not whole:
            refused.append(source)
            continue
        name = plain_name(source.name) if source.details.get("compression") else source.name
        try:
            url = join(local_path(text) or text, check_name(name))
        except UsageError:
            raise corruption(
                snapshot.storage, damage("a list of shards", f"holds the name {name!r}")
            ) from None
        tasks.append(_Task(snapshot, fields, source, positions.start, url, overwrite, storage_options))
    if not tasks and not refused:
        raise UsageError(f"No sample of {ds.url} was imported from a shard. export_tars writes new ones.")
    with track("restore", sum(_size(task.source) for task in tasks), progress) as bar:
        done = dict(run_tasks(_restore, tasks, workers=workers, executor=executor, advance=bar.advance))
    if refused := refused + [task.source for index, task in enumerate(tasks) if not done[index]]:
        raise _refusal(refused, sum(done.values()), ds.version)
    return RestoreReport(
        paths=[redact(task.url) for task in tasks], nbytes=sum(_size(task.source) for task in tasks)
    )


def _size(source: Source) -> int:
    size = source.details.get("plain_size")
    return size if isinstance(size, int) else 0


def _wanted(view: Selection) -> Iterator[tuple[Source, range, bool]]:
    """Each shard of the view, with its positions, and whether the view has all its samples."""
    rows = None if view.is_whole else np.unique(as_array(view.rows))
    for source, positions in view.snapshot.sources():
        count = (
            len(positions)
            if rows is None
            else int(np.diff(rows.searchsorted([positions.start, positions.stop]))[0])
        )
        if (count or rows is None) and (source.rows or "damaged" not in source.details):
            yield source, positions, count == source.rows


def _refusal(refused: list[Source], done: int, version: int) -> ChunkstoreError:
    source = refused[0]
    if "damaged" in source.details:
        cause, remedy = "it was damaged, and only salvaged", ""
    elif source.residue is None and source.version == version:
        cause, remedy = "fields= left some of its values out", ""
    else:
        cause = "some of its values have been changed or deleted, or are not in this view"
        remedy = (
            f"Version {source.version} has it as it was imported: restore from open(url, "
            f"version={source.version}). "
        )
    others = f" So it is with {len(refused) - 1:,} more." if len(refused) > 1 else ""
    written = f" The other {done:,} shards were restored." if done else ""
    return ChunkstoreError(
        f"{source.name} cannot be restored: "
        f"{cause}.{others}{written} {remedy}export_tars writes the samples as they are now."
    )


def _restore(task: _Task, report: Report) -> bool:
    files, digest = files_at(task.url, task.options), xxhash.xxh3_128()
    if not task.overwrite and (stat := files.stat(task.url)):
        # An interrupted restore has left whole shards, which need not be written again.
        if stat.size == _size(task.source):
            with closing(files.read(task.url, stat)) as reader:
                tar = TarStream(reader.readinto)
                tar.drain()
            if tar.digest() == task.source.details.get("digest"):
                report(tar.size)
                return True
        raise DatasetExistsError(
            f"{redact(task.url)} exists, and is not this shard. Pass overwrite=True, or use another folder."
        )
    try:
        with publishing(files.write(task.url)) as sink:
            for pieces in read_ahead(
                lambda frame: _rebuild(task, frame), _frames(task), task.snapshot.storage.remote
            ):
                for parts in pieces:
                    for part in parts:
                        digest.update(part)
                    sink.write(parts)
                    report(sum(map(len, parts)))
            if digest.digest() != task.source.details.get("digest"):
                raise _Changed
    except _Changed:
        return False
    return True


def _frames(task: _Task) -> Iterator[Frame]:
    for blob in task.source.residue or ():
        try:
            for frame in unpack_frames(task.snapshot.run(read_blob, blob), blob.name):
                if len(frame.rows) and not 0 <= frame.rows.min() <= frame.rows.max() < task.source.rows:
                    raise damage(blob.name, "holds a malformed residue")
                yield frame
        except Damage as error:
            raise corruption(task.snapshot.storage, error) from None


def _rebuild(task: _Task, frame: Frame) -> Iterator[Sequence[Buffer]]:
    """The frame's bytes. Its values have been read when this returns, unless there is one large one."""
    snapshot, blocks = task.snapshot, frame.blocks.reshape(-1).data
    values: list[Any] = [None] * len(frame.rows)
    for code in np.unique(frame.codes).tolist():
        if (field := task.fields.get(decode_text(frame.fields[code]))) is None:
            raise _Changed
        where = (frame.codes == code).nonzero()[0]
        positions = frame.rows[where] + task.first
        if frame.padding == b"" and len(values) == 1:
            return _streamed(blocks, snapshot.stream(int(positions[0]), field), frame.tail)
        scatter(values, where, snapshot.columns(positions, [field], raw=True)[0])
    parts: list[Buffer] = []
    at = padded = 0
    for value, end in zip(values, (frame.gaps.cumsum() * BLOCK).tolist(), strict=True):
        if value is None:
            raise _Changed
        spare = -len(value) % BLOCK
        parts += (
            blocks[at:end],
            value,
            _ZEROS[:spare] if frame.padding is None else frame.padding[padded : padded + spare],
        )
        at, padded = end, padded + spare
    parts.append(frame.tail)
    return iter([[b"".join(parts)] if sum(map(len, values)) < _JOIN_BELOW * len(values) else parts])


def _streamed(head: Buffer, pieces: Iterator[bytes], tail: bytes) -> Iterator[Sequence[Buffer]]:
    yield [head]
    yield from ([piece] for piece in pieces)
    yield [tail]
