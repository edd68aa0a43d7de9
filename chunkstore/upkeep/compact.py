"""`compact`: rewrites small and changed segments. Samples keep their positions and their row numbers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from chunkstore.commit.change import Change, Rewrite
from chunkstore.commit.transaction import Transaction, check_base_is_kept
from chunkstore.errors import CorruptionError
from chunkstore.format.key_runs import Run
from chunkstore.format.limits import MAX_SEGMENT_SPAN
from chunkstore.format.manifest import Field
from chunkstore.format.records import decode, encode
from chunkstore.format.segment import Segment
from chunkstore.jobs.job import Destination, Job
from chunkstore.jobs.receipts import Outcome
from chunkstore.jobs.runner import Runner
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.units import Unit, weight_of
from chunkstore.progress import counted, size_text
from chunkstore.read.options import ONE_PASS
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.versions import newest, open_newest
from chunkstore.storage.resolve import Options, Url
from chunkstore.upkeep.rewriting import fields_by_id, is_clean, rewrite_pack
from chunkstore.write import thresholds
from chunkstore.write.key_merging import entries_of, merge_runs, windows_of
from chunkstore.write.segment_writer import SegmentWriter

_LARGE_SHARE = 8
"""A segment of an eighth of the full size is never joined to others, so its clean columns can stay.

Nor is one with values in tars, whose record would grow with each.
"""


@dataclass(frozen=True, kw_only=True)
class CompactReport:
    """What `compact` did.

    Example:
        >>> _ = cs.compact("photos")
        >>> cs.compact("photos").changed
        False
    """

    version: int
    """The version that was committed or, if there was nothing to do, the newest."""
    changed: bool
    segments_rewritten: int
    segments_written: int
    bytes_written: int

    def __str__(self) -> str:
        if not self.changed:
            return f"Nothing to do: version {self.version} is compact."
        return (
            f"Version {self.version}: rewrote {counted(self.segments_rewritten, 'segment')} as "
            f"{self.segments_written:,} ({size_text(self.bytes_written)}). gc frees what they replace."
        )


def compact(
    url: Url,
    *,
    split: str | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    single_writer: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
) -> CompactReport:
    """Commit a version with the same samples, in few segments, and without deleted or replaced values.

    Values that are in tars stay there, and the tars are not read. An interrupted call's work is kept.

    Args:
        url, split, storage_options: As in `open`.
        workers, executor, single_writer, progress: As in `copy`.

    Example:
        >>> with cs.edit("photos") as writer:
        ...     writer.delete("photo3")
        >>> cs.compact("photos").version
        3
    """
    runner = Runner(workers, executor, progress, single_writer)
    storage, base = open_newest(url, split, storage_options)
    runner.check_reach(storage)
    base.check_writable()
    try:
        return _compact(Snapshot(storage, base, ONE_PASS), runner)
    except CorruptionError as error:
        check_base_is_kept(storage, base, newest(storage), error)
        raise


def _compact(snapshot: Snapshot, runner: Runner) -> CompactReport:
    base = snapshot.manifest
    fields = fields_by_id(base)
    packs = [pack for pack in _packs(snapshot) if _needs_work(snapshot, pack, fields)]
    if not packs and len(base.runs) <= 1:
        return CompactReport(
            version=base.version, changed=False, segments_rewritten=0, segments_written=0, bytes_written=0
        )
    change = Change(operation="compact", base=base)
    units = [_Pack(snapshot, pack, fields) for pack in packs]
    settings = [(field.id, field.chunk_size, field.compression) for field in fields.values()]
    job = Job(Destination(snapshot.storage, None, snapshot.storage, base), units, change, None, settings)

    def complete() -> None:
        rewritten = (decode(outcome.facts, tuple[Segment, ...], "a receipt") for outcome in job.outcomes)
        change.rewrites = [
            Rewrite(pack, next(iter(new), None)) for pack, new in zip(packs, rewritten, strict=True)
        ]
        change.key_index = _index(snapshot, job.transaction, runner)

    runner.finish([job], check=complete)
    manifest = job.committed
    assert manifest
    made = [rewrite.new for rewrite in change.rewrites if rewrite.new]
    columns = [(segment, layer.column) for segment in made for layer in segment.layers if layer.column]
    return CompactReport(
        version=manifest.version,
        changed=True,
        segments_rewritten=sum(map(len, packs)),
        segments_written=len(made),
        bytes_written=sum(column.own_bytes for segment, column in columns if column.folder == segment.id),
    )


@dataclass(frozen=True)
class _Pack(Unit):
    """Segments that become one. The `facts` of its outcome are that one, if any sample is left."""

    snapshot: Snapshot
    segments: Sequence[Segment]
    fields: Mapping[int, Field]

    @property
    def identity(self) -> object:
        return encode(self.segments)

    @property
    def amount(self) -> int:
        return sum(map(_stored_bytes, self.segments))

    @property
    def weight(self) -> int:
        return weight_of(sum(segment.live for segment in self.segments), self.amount)

    def write(self, writer: SegmentWriter, report: Report) -> Outcome:
        snapshot = self.snapshot.for_one_pass()
        new = rewrite_pack(snapshot, self.segments, self.fields, writer.folder.uploader, report).new
        return Outcome(0, facts=encode([new] if new else []))


def _index(snapshot: Snapshot, transaction: Transaction, runner: Runner) -> tuple[Run, ...]:
    """At most one run for all the samples. It is built from their ids, so nothing is left of deleted ones."""
    tasks = [(snapshot, window) for window in windows_of(range(len(snapshot)))]
    runs = {}
    for number, (run, objects) in runner.run("index", _index_window, tasks, len(snapshot), "samples"):
        transaction.adopt(objects)
        runs[number] = run
    if len(runs) <= 1:
        return tuple(runs.values())
    return (merge_runs(transaction.uploader, [runs[number] for number in sorted(runs)], runner.map),)


def _index_window(task: tuple[Snapshot, range], report: Report) -> tuple[Run, list[str]]:
    snapshot, window = task
    with Transaction(snapshot.storage) as transaction:
        run = merge_runs(transaction.uploader, [entries_of(snapshot.for_one_pass(), window)])
        report(len(window))
        return run, transaction.hand_over()


def _stored_bytes(segment: Segment) -> int:
    return sum(layer.column.own_bytes for layer in segment.layers if layer.column)


def _packs(snapshot: Snapshot) -> Iterator[list[Segment]]:
    """All the segments, in consecutive groups that would each be one."""
    pack: list[Segment] = []
    free_bytes = 0
    free_rows = 0
    for reader in snapshot.catalog:
        segment = reader.segment
        live_bytes = _stored_bytes(segment) * segment.live // max(segment.rows, 1)
        is_large = (
            _LARGE_SHARE * live_bytes >= thresholds.SEGMENT_BYTES
            or _LARGE_SHARE * segment.live >= thresholds.SEGMENT_ROWS
            or _shows_tars(snapshot, reader)
        )
        fits = live_bytes <= free_bytes and segment.live <= free_rows
        if pack and (is_large or not fits or segment.base + segment.span - pack[0].base > MAX_SEGMENT_SPAN):
            yield pack
            pack = []
        if is_large:
            yield [segment]
            continue
        if not pack:
            free_bytes = thresholds.SEGMENT_BYTES
            free_rows = thresholds.SEGMENT_ROWS
        pack.append(segment)
        free_bytes -= live_bytes
        free_rows -= segment.live
    if pack:
        yield pack


def _shows_tars(snapshot: Snapshot, reader: SegmentReader) -> bool:
    """Whether any live value of the segment is in a tar."""
    fields = {layer.field for layer in reader.segment.layers if layer.column and layer.column.tar}
    for field in fields.intersection(field.id for field in snapshot.manifest.schema):
        parts = snapshot.run(reader.stack, field).split(reader.live_rows())
        if any(column.column.tar and len(entries) for column, _, entries in parts):
            return True
    return False


def _needs_work(snapshot: Snapshot, pack: Sequence[Segment], fields: Mapping[int, Field]) -> bool:
    if len(pack) > 1:
        return True
    used = {layer.field for layer in pack[0].layers}
    return not all(field in fields and is_clean(snapshot, pack[0], fields[field]) for field in used)
