"""`copy`: writes views of datasets, in order, as a dataset that stands alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from chunkstore.api.dataset import Dataset, identity_of, selection_of, title_of
from chunkstore.checks import check_choice
from chunkstore.codecs.kinds import type_of_field
from chunkstore.codecs.labels import CLASSES, is_class_key
from chunkstore.commit.change import Change, check_message
from chunkstore.errors import SchemaError, UsageError
from chunkstore.format.imported import Source
from chunkstore.format.manifest import KEY_FIELD, Field, Manifest
from chunkstore.format.records import decode, encode
from chunkstore.format.residue import unpack_frames
from chunkstore.ingest.driver import ImportReport, report_of
from chunkstore.ingest.shards import plain_name
from chunkstore.jobs.job import Destination, Job
from chunkstore.jobs.receipts import Outcome
from chunkstore.jobs.runner import Runner
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.units import Unit, weight_of
from chunkstore.read.passes import Positions, as_array, cut_batches
from chunkstore.read.plans import read_blob
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.resolve import Options, Url
from chunkstore.transfer.attrs import fields_of_all, merged_attrs
from chunkstore.write import thresholds
from chunkstore.write.layout import CompressionOption, Layout
from chunkstore.write.schema import blank, check_attrs
from chunkstore.write.segment_writer import SegmentWriter
from chunkstore.write.stored_values import copy_field

_PIECE_BYTES = 32 << 20
_PIECE_ROWS = 1 << 16


def copy(
    datasets: Dataset | Iterable[Dataset],
    url: Url,
    *,
    append: bool = False,
    on_duplicate: Literal["error", "keep"] = "error",
    chunk_size: int | None = None,
    compression: CompressionOption = None,
    attrs: Mapping[str, Any] | None = None,
    split: str | None = None,
    message: str = "",
    workers: int | None = None,
    executor: Executor | None = None,
    part: tuple[int, int] | None = None,
    single_writer: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
) -> ImportReport:
    """Write the samples of a dataset or a view, or of several in order, as one version of another dataset.

    The copy has the same fields and attrs, less the class names of fields that a view leaves out. It needs
    neither the originals nor their tars. Imported shards that come whole and unchanged can still be restored.
    The same call again finishes an interrupted copy, and does nothing after a finished one.

    Args:
        datasets: One `Dataset`, or a list of them.
        url, split, storage_options: Where the copy goes, as in `open`.
        append: Add to the dataset that is there.
        attrs: Attrs to set. Where those of the datasets differ, it must say which value is to hold.
        on_duplicate, chunk_size, compression, message, single_writer: As in `create`.
        workers: How many work at once. By default, one for each usable core.
        executor: A `concurrent.futures.Executor` to do the work, such as Dask's `client.get_executor()`.
        part: `(i, n)` makes this call do share `i` of `n`, from 0, as a task of a job array does. The call
            that finishes the last share commits.
        progress: Whether to show a bar. By default, only a terminal or a notebook gets one.

    Example:
        >>> cs.copy(cs.open("photos").where("cls = 0"), "class-0").samples
        4
    """
    views = _check_datasets(datasets)
    runner = Runner(workers, executor, progress, single_writer, part)
    destination = Destination.of(runner.root_at(url, storage_options), split)
    for view in views:
        runner.check_reach(selection_of(view).snapshot.storage)
    options = Layout.of(chunk_size, compression)
    change = copy_change("copy", destination, views, append, on_duplicate, options, attrs, message)
    fields = _merge_fields(views, change.base, change.layout)
    change.fields = list(fields.values())
    pieces = list(_cut(views, fields, Snapshot(destination.storage, change.base) if change.base else None))
    request = ("copy", list(map(identity_of, views)), options, check_attrs(attrs or {}))
    shard_names = [shard.name for piece in pieces for shard in piece.shards]
    job = Job(destination, pieces, change, request, shard_names)
    runner.finish(runner.unfinished([job]))
    whole_shards = sum(decode(outcome.facts, int, "a receipt") for outcome in job.outcomes)
    report = report_of([job], shards=whole_shards, splits={})
    return report if report.parts_to_come else dataclasses.replace(report, samples=sum(map(len, views)))


def copy_change(
    operation: str,
    destination: Destination,
    views: list[Dataset],
    append: bool,
    on_duplicate: str,
    options: Layout,
    attrs: Mapping[str, Any] | None,
    message: str,
) -> Change:
    """What a job that makes a dataset of these views commits, with the caller's options checked."""
    check_choice("on_duplicate", on_duplicate, ("error", "keep"))
    base = destination.base if append else None
    existing = Snapshot(destination.storage, base) if base else None
    old_attrs = {} if existing is None else existing.attrs
    return Change(
        operation=operation,
        message=check_message(message),
        base=base,
        mode="edit" if append else "create",
        layout=_layout_for(options, base, selection_of(views[0]).snapshot.manifest),
        old_attrs=old_attrs,
        # The new samples fit only while these stay, as labels fit their classes.
        read_attrs=[
            key for key in old_attrs if is_class_key(key) or any(key in view.attrs for view in views)
        ],
        attrs=merged_attrs(existing, views, check_attrs(attrs or {})),
        described=() if CLASSES in (attrs or {}) else fields_of_all(existing, views),
        duplicates="refuse" if on_duplicate == "error" else "count",
    )


def _check_datasets(given: Any) -> list[Dataset]:
    is_several = isinstance(given, Iterable) and not isinstance(given, Dataset | str | bytes)
    if not is_several:
        given = [given]
    views = []
    for view in given:
        if not isinstance(view, Dataset):
            raise UsageError(
                f"copy takes a Dataset from chunkstore.open, or a list of them; not a {type(view).__name__}."
            )
        views.append(view)
    if not views:
        raise UsageError("copy was given an empty list. Give at least one dataset.")
    return views


def _layout_for(options: Layout, base: Manifest | None, first: Manifest) -> Layout:
    """A new dataset takes its settings from the first one that is copied, where the caller names none."""
    layout = options.for_dataset(base or first)
    if base:
        return layout
    method = "zstd" if options.compression == "zstd" else first.compression
    default = layout.default._replace(chunk_size=options.chunk_size or first.chunk_size, compression=method)
    return dataclasses.replace(layout, default=default)


def _merge_fields(views: list[Dataset], base: Manifest | None, layout: Layout) -> dict[str, Field]:
    """The fields to write, by name, with ids of their own."""
    known = dict(base.fields) if base else {}
    fields: dict[str, Field] = {}
    for view in views:
        for field in selection_of(view).fields:
            first = known.setdefault(field.name, field)
            if type_of_field(field) != type_of_field(first):
                raise SchemaError(
                    f"Field {field.name!r} holds {type_of_field(field)} in {title_of(view)}, but "
                    f"{type_of_field(first)} in the samples before those. Leave it out with select(), or "
                    "rename it in one of them."
                )
            if field.name not in fields:
                chunk_size, compression = layout.settings(field.name, first)
                own = blank(field, len(fields) + 1)
                fields[field.name] = replace(own, chunk_size=chunk_size, compression=compression)
    return fields


def _cut(views: list[Dataset], fields: dict[str, Field], existing: Snapshot | None) -> Iterator[_Piece]:
    taken = set()
    if existing is not None:
        taken = {plain_name(source.name) for source, _ in existing.sources()}
    most_bytes = min(_PIECE_BYTES, thresholds.SEGMENT_BYTES)
    most_rows = min(_PIECE_ROWS, thresholds.SEGMENT_ROWS)
    for number, view in enumerate(views):
        selection = selection_of(view)
        snapshot = selection.snapshot.for_one_pass(cached=False)
        pairs = [(field, fields[field.name]) for field in selection.fields]
        shards = list(_with_free_names(_shards_in(selection), taken))
        count_of_pieces = max(-(-view.nbytes // most_bytes), -(-len(view) // most_rows), 1)
        for start, stop, own in _stretches(len(view), -(-len(view) // count_of_pieces), shards):
            nbytes = view.nbytes * (stop - start) // len(view)
            yield _Piece((number, start, stop), snapshot, selection.rows[start:stop], pairs, own, nbytes)


def _stretches(length: int, step: int, shards: list[Source]) -> Iterator[tuple[int, int, list[Source]]]:
    """Stretches of about `step` samples that never end inside a shard, each with its shards."""
    start = 0
    turn = 0
    while start < length:
        stop = min(start + step, length)
        own = []
        while turn < len(shards) and shards[turn].start < stop:
            shard = shards[turn]
            own.append(dataclasses.replace(shard, start=shard.start - start))
            stop = max(stop, shard.start + shard.rows)
            turn += 1
        yield start, stop, own
        start = stop


def _shards_in(selection: Selection) -> list[Source]:
    """The shards whose samples, as far as the view has any, come together and in order.

    Each `start` is an index of the view. A shard that is not whole loses its residue, which has its ids.
    """
    rows = selection.rows
    is_increasing = _is_increasing(rows)
    found = []
    for source, positions in selection.snapshot.sources():
        if is_increasing:
            own = _indexes_between(rows, positions)
        else:
            own = _stretch_of(selection, positions)
        if not own:
            continue
        is_whole = len(own) == source.rows
        is_partial = source.facts.partial or not is_whole
        facts = dataclasses.replace(source.facts, location=b"", in_place=False, partial=is_partial)
        found.append(Source(source.name, own.start, len(own), 0, source.residue if is_whole else None, facts))
    return sorted(found, key=lambda source: source.start)


def _is_increasing(rows: Positions) -> bool:
    if isinstance(rows, range):
        return rows.step > 0
    return bool((rows[1:] > rows[:-1]).all())


def _indexes_between(rows: Positions, positions: range) -> range:
    if isinstance(rows, range):
        first = len(range(rows.start, min(positions.start, rows.stop), rows.step))
        end = len(range(rows.start, min(positions.stop, rows.stop), rows.step))
        return range(first, end)
    return range(*rows.searchsorted([positions.start, positions.stop]).tolist())


def _stretch_of(selection: Selection, positions: range) -> range:
    """Where a view in any order has all these samples, one after another."""
    if not positions:
        return range(0)
    for first in selection.indexes_of(positions.start):
        if np.array_equal(selection.positions(first, first + len(positions)), as_array(positions)):
            return range(first, first + len(positions))
    return range(0)


def _with_free_names(shards: list[Source], taken: set[str]) -> Iterator[Source]:
    """Two shards of one name would be restored to one file. The pieces of one table do share theirs."""
    tables: dict[str, str] = {}
    for shard in shards:
        name = tables.get(shard.name, shard.name)
        number = 1
        while shard.name not in tables and plain_name(name) in taken:
            number += 1
            name = f"{number}/{shard.name}"
        taken.add(plain_name(name))
        if shard.facts.is_table:
            tables[shard.name] = name
        yield dataclasses.replace(shard, name=name)


@dataclasses.dataclass(frozen=True)
class _Piece(Unit):
    """Consecutive samples of one view. The `facts` of its outcome count the shards that came whole."""

    place: tuple[int, int, int]
    """The view's number, and the indexes where the piece starts and stops."""
    snapshot: Snapshot
    positions: Positions
    fields: Sequence[tuple[Field, Field]]
    """Each as it is stored, and as it is to be."""
    shards: Sequence[Source]
    """Those that it has samples of, with `start` counted from its own."""
    nbytes: int

    @property
    def identity(self) -> object:
        return self.place

    @property
    def amount(self) -> int:
        return self.nbytes

    @property
    def weight(self) -> int:
        return weight_of(len(self.positions), self.nbytes)

    def write(self, writer: SegmentWriter, report: Report) -> Outcome:
        # The pieces of a view share a snapshot, which would keep all that they have read.
        snapshot = self.snapshot.for_one_pass(cached=False)
        rows = range(writer.rows, writer.rows + len(self.positions))
        for batch in cut_batches(snapshot, self.positions, [KEY_FIELD]):
            (keys,) = snapshot.columns(batch, [KEY_FIELD], raw=True)
            writer.add_keys(keys)
        nbytes = 0
        for stored, new in self.fields:
            nbytes += copy_field(snapshot, self.positions, stored, writer.column(new), report, rows)
        left_out = {field.stored_name for field in snapshot.manifest.schema}
        left_out -= {stored.stored_name for stored, _ in self.fields}
        shards = [_copy_shard(snapshot, shard, left_out, writer) for shard in self.shards]
        writer.sources += [dataclasses.replace(shard, start=rows.start + shard.start) for shard in shards]
        return Outcome(len(rows), nbytes, facts=encode(sum(shard.residue is not None for shard in shards)))


def _copy_shard(snapshot: Snapshot, shard: Source, left_out: set[bytes], writer: SegmentWriter) -> Source:
    """One that has lost a field loses its residue, since it cannot be restored."""
    if shard.residue is None:
        return shard
    if left_out:
        for blob in shard.residue:
            frames = unpack_frames(snapshot.run(read_blob, blob), blob.name)
            if any(left_out.intersection(frame.fields) for frame in frames):
                facts = dataclasses.replace(shard.facts, partial=True)
                return dataclasses.replace(shard, residue=None, facts=facts)
    blobs = [writer.folder.add_blob(snapshot.run(read_blob, blob)) for blob in shard.residue]
    return dataclasses.replace(shard, residue=tuple(blobs))
