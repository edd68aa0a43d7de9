"""`Writer`: appends and changes samples, and commits them as one version."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from chunkstore.api.dataset import ViewKeys
from chunkstore.checks import check_choice
from chunkstore.codecs.values import pack_plain
from chunkstore.commit.change import Change, Mode, Read, check_message
from chunkstore.commit.conflicts import check_read, conflict
from chunkstore.commit.transaction import State, Transaction, check_base_is_kept
from chunkstore.errors import ConflictError, CorruptionError, SchemaError, UsageError
from chunkstore.format.manifest import KEY, Manifest
from chunkstore.format.names import NO_ID
from chunkstore.format.rows import Ints
from chunkstore.read import by_id, lookup
from chunkstore.read.matching import carry_over, same_samples
from chunkstore.read.options import ReadOptions
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.tar_locations import OWN_STORE, TarAccess
from chunkstore.read.versions import newest
from chunkstore.storage.base import Storage
from chunkstore.storage.resolve import Options
from chunkstore.tables.extra import names_files, require_sql
from chunkstore.tables.inputs.options import TextOptions
from chunkstore.write.attrs import WatchedAttrs
from chunkstore.write.differences import successor_of
from chunkstore.write.intake import Encoders
from chunkstore.write.layout import Layout
from chunkstore.write.schema import check_attrs
from chunkstore.write.staging import Staging, unique_keys

OnDuplicate = Literal["error", "keep"]

_NO_DATASET = Manifest(version=1, commit=NO_ID, lineage=NO_ID)
_CLOSED = "is closed"
_ABORTED = "was aborted"
_FAILED = "failed, or was interrupted, and has committed nothing since"
_CHOOSE_AGAIN = "Choose the samples from the newest version; or, to go by ids alone, pass list(view.keys())."


@dataclass(frozen=True, kw_only=True)
class JoinReport:
    """How the rows of a table matched the samples, in `Writer.join`.

    Example:
        >>> import pyarrow as pa
        >>> with cs.edit("photos") as writer:
        ...     writer.join(pa.table({"__key__": ["photo1"], "stars": [5]}))
        JoinReport(matched=1, unmatched=9, unused_rows=0)
    """

    matched: int
    """The samples that have a row."""
    unmatched: int
    """The samples that have none, and were left as they were."""
    unused_rows: int
    """The rows that no sample has."""


class Writer:
    """Changes to a dataset, which leaving its block commits and an exception drops. See `create` and `edit`.

    A call that is refused changes nothing, and the writer stays usable. One that fails while it writes ends
    the writer. Threads may share a writer; a forked child can neither use nor abort its parent's.

    Example:
        >>> with cs.edit("photos") as writer:
        ...     writer.update("photo0", {"txt": "a better caption"})
        ...     writer.add_field("weight", np.ones(10))
        >>> writer.version
        2
    """

    def __init__(
        self,
        root: Storage,
        split: str | None,
        base: Manifest | None,
        mode: Mode,
        layout: Layout,
        encoders: Encoders | None = None,
        on_duplicate: OnDuplicate = "error",
        message: str = "",
        access: TarAccess = OWN_STORE,
    ) -> None:
        check_choice("on_duplicate", on_duplicate, ("error", "keep"))
        self._root = root
        self._split = split
        self._options = ReadOptions(tars=access)
        self._layout = layout
        self._encoders = encoders
        self._unique = on_duplicate == "error"
        self._message = check_message(message)
        self._new_keys = unique_keys()
        self._lock = threading.RLock()
        self._start(base, mode, None)
        self._watched = WatchedAttrs(self._staging.base.snapshot.attrs)
        self.attrs: dict[str, Any] = self._watched
        """The user's metadata. Change it, or assign to it."""
        self._is_alone = True
        """Whether all the versions since its first are its own."""
        self._were_samples_swapped = False
        """Whether a commit of its own has brought in as many new samples as others had deleted."""
        self._ended: str | None = None

    def _start(self, base: Manifest | None, mode: Mode, origin: Selection | None) -> None:
        """Begin the work of one commit. Positions refer to `origin`, or else to the base."""
        if base:
            base.check_writable()
        self._base = base
        self._mode = mode
        self._reads: list[Read] = []
        self._progress: tuple[bytes, Ints] | None = None
        self._transaction = Transaction(self._root, self._split)
        kept = base if mode == "edit" else None
        whole = Selection.whole(Snapshot(self._transaction.storage, kept or _NO_DATASET, self._options))
        self._staging = Staging(
            base=whole,
            origin=whole if origin is None else origin,
            uploader=self._transaction.uploader,
            layout=self._layout.for_dataset(kept),
            encoders=self._encoders,
            unique=self._unique,
            new_keys=self._new_keys,
        )

    @property
    def version(self) -> int | None:
        """The version that this writer last committed, or else started from."""
        return self._base.version if self._base else None

    def __repr__(self) -> str:
        state = "closed" if self._ended else f"{self._staging.pending.appended:,} samples appended"
        return f"<chunkstore.Writer {str(self._transaction.storage)!r}, on version {self.version}: {state}>"

    def __reduce__(self) -> Any:
        raise UsageError("A Writer cannot be sent to another process. Let each process call edit() itself.")

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def __del__(self) -> None:
        if getattr(self, "_ended", _FAILED) or self._transaction.is_inherited:
            return
        staging = self._staging
        if not staging.pending.is_empty or staging.dropped or staging.renamed:
            message = (
                f"A writer to {self._transaction.storage} was never committed. Use it in a `with` block."
            )
            warnings.warn(message, stacklevel=2)

    def _check_process(self) -> None:
        # Before the lock, which a thread that the child does not have may hold.
        if self._transaction.is_inherited:
            raise UsageError("This writer belongs to the process that made it. Call edit() in this one.")

    @contextmanager
    def _call(self) -> Iterator[Staging]:
        self._check_process()
        with self._lock:
            if self._staging.is_torn:
                self._end(_FAILED)
            if self._ended:
                raise UsageError(f"This writer {self._ended}. Start another with edit().")
            try:
                yield self._staging
            except CorruptionError as error:
                storage = self._transaction.storage
                check_base_is_kept(storage, self._base, newest(storage), error)
                raise

    def _end(self, how: str) -> None:
        self._ended = self._ended or how
        self._staging.pending.close()
        self._transaction.abort()

    def append(self, sample: Mapping[str, Any]) -> None:
        """Add a `sample` at the end. Without a `__key__`, it gets a unique one."""
        if not isinstance(sample, Mapping):
            raise SchemaError(f"A sample must be a dict of fields, not {type(sample).__name__}.")
        with self._call() as staging:
            staging.append(sample)

    def extend(
        self,
        columns: Any,
        *,
        names: Iterable[str] | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        quoted: bool | None = None,
        storage_options: Options = None,
    ) -> None:
        """Add samples that are given as `columns`: a dict of lists or arrays, a frame, or a table.

        A table is any Arrow stream, a `datasets.Dataset`, or files as `import_tables` takes them, with its
        `names`, `delimiter`, `decimal` and `quoted`, and `storage_options` for their store. `__key__` is the
        id, as a column or as the index. A table that fails midway ends the writer.
        """
        if by_id.is_frame(columns):
            columns = _columns_of(columns, with_index=True)
        if isinstance(columns, Mapping):
            with self._call() as staging:
                staging.extend(columns)
            return
        is_table = any(
            hasattr(columns, name) for name in ("__arrow_c_stream__", "scanner", "iter_batches", "features")
        )
        if not is_table and not names_files(columns):
            raise SchemaError(
                "extend takes a dict of columns, or a table. For a list of samples, call append for each."
            )
        from chunkstore.tables.incoming import IncomingTable, extend_from

        with self._call() as staging:
            table = IncomingTable(columns, TextOptions.of(names, delimiter, decimal, quoted), storage_options)
            extend_from(staging, table, self.attrs)

    def join(
        self,
        table: Any,
        *,
        on: str = KEY,
        table_on: str | None = None,
        columns: Iterable[str] | None = None,
        names: Iterable[str] | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        quoted: bool | None = None,
        storage_options: Options = None,
    ) -> JoinReport:
        """Set fields from a `table`, as in `extend`, or from some of its `columns`.

        A sample takes the row whose `table_on` equals its `on`, which is a field or a JSON key; `table_on`
        defaults to the last part of `on`. A sample with no row, or a null, is left as it was. A key that the
        table has twice is an error. `names`, `delimiter`, `decimal`, `quoted` and `storage_options` are as in
        `extend`. It needs the extra `sql`.
        """
        require_sql("join")
        from chunkstore.tables.incoming import IncomingTable
        from chunkstore.tables.joining import join

        with self._call() as staging:
            rows = IncomingTable(table, TextOptions.of(names, delimiter, decimal, quoted), storage_options)
            joined = join(staging, rows, on, table_on, columns, self.attrs)
            self._reads.append(joined.read)
        return JoinReport(matched=joined.matched, unmatched=joined.unmatched, unused_rows=joined.unused_rows)

    def update(self, id: int | str, values: Mapping[str, Any]) -> None:
        """Give the sample with this `id` or position some new `values`, by field. `None` removes one."""
        if not isinstance(values, Mapping):
            raise SchemaError(f"update takes a dict of fields, not {type(values).__name__}.")
        with self._call() as staging:
            staging.update([id], {name: [value] for name, value in values.items()})

    def update_many(self, ids: lookup.Ids, columns: Mapping[str, Any]) -> None:
        """Set fields of the samples with these `ids`, from `columns` as in `extend`. A field may be new.

        A pandas `Series` or frame that is indexed by id goes by its index, here and in the other methods.
        """
        if by_id.is_frame(columns):
            columns = _columns_of(columns, with_index=False)
        if not isinstance(columns, Mapping):
            raise SchemaError(f"update_many takes a dict of columns, not {type(columns).__name__}.")
        with self._call() as staging:
            reads = self._reads_of(ids.view) if isinstance(ids, ViewKeys) else []
            staging.update(ids, columns)
            self._reads += reads

    def delete(self, ids: int | str | lookup.Ids) -> None:
        """Remove samples by their `ids` or positions. Older versions keep them until `compact` and `gc`."""
        is_one = isinstance(ids, str) or not isinstance(ids, Iterable | slice) or getattr(ids, "ndim", 1) == 0
        several: Any = [ids] if is_one else ids
        with self._call() as staging:
            reads = self._reads_of(ids.view) if isinstance(ids, ViewKeys) else []
            staging.delete(several)
            self._reads += reads

    def _reads_of(self, view: Selection) -> list[Read]:
        """What chose a view's samples, as reads of the base. What has changed before that is refused now."""
        base = self._staging.base.snapshot
        if not view.criteria or self._mode != "edit":
            return []
        reads = _choosing_reads(view, base)
        if view.snapshot.manifest.commit == base.manifest.commit:
            return reads
        return list(map(self._carried_to_base, reads))

    def _carried_to_base(self, read: Read) -> Read:
        base = self._staging.base.snapshot
        origin = self._staging.origin.snapshot
        version = read.samples.snapshot.manifest.version
        # What the writer has committed itself makes no conflict.
        if not self._is_alone or version > base.manifest.version:
            check_read(read, base, _CHOOSE_AGAIN)
        elif version < origin.manifest.version:
            check_read(read, origin, _CHOOSE_AGAIN)
        fields = (successor_of(field, base.manifest) for field in read.samples.fields)
        carried = carry_over(read.samples.but(fields=()), base)
        return read._replace(samples=carried.but(fields=tuple(filter(None, fields))))

    def add_field(self, name: str, values: Iterable[Any]) -> None:
        """Add the field `name`, from `values`: one for each sample of `version`."""
        with self._call() as staging:
            if self._were_samples_swapped and not by_id.says_ids(values):
                raise conflict(
                    self._transaction.storage,
                    "deleted and appended samples since this one began, which moved the positions",
                    "Start another writer, or give a Series that is indexed by id.",
                )
            staging.add_field(name, values)

    def drop_field(self, name: str) -> None:
        """Remove the field `name` from every sample."""
        with self._call() as staging:
            staging.drop_field(name)

    def rename_field(self, old: str, new: str) -> None:
        """Give the field `old` the name `new`. No value is rewritten."""
        with self._call() as staging:
            staging.rename_field(old, new)

    def commit(self) -> int:
        """Commit what has been written, if anything, and return the version.

        The writer goes on from there.
        """
        with self._call() as staging:
            attrs = check_attrs(self.attrs)
            # Until the next commit's work has begun, so that whatever stops this one ends the writer.
            self._ended = _FAILED
            try:
                change = self._change(attrs)
                if change:
                    self._base = self._transaction.commit(change)
                    self._note_others(change, self._base)
            finally:
                if self._transaction.state is not State.COMMITTED:
                    self._end(_FAILED)
            assert self._base
            self._start(self._base, "edit", staging.origin if self._mode == "edit" else None)
            self._refresh_attrs()
            self._ended = None
            return self._base.version

    def _note_others(self, change: Change, committed: Manifest) -> None:
        """Note what other writers had committed before this change landed."""
        if change.base is None or change.mode != "edit":
            return
        self._is_alone &= committed.version == change.base.version + 1
        appended = sum(draft.segment.span for draft in change.drafts)
        deleted = sum(len(edit.deleted) for edit in change.edits)
        have_appended = committed.next_row > change.base.next_row + appended
        # Where the count differs, values for the earlier samples are refused for their number.
        self._were_samples_swapped |= (
            have_appended and committed.samples == change.base.samples + appended - deleted
        )

    def _change(self, attrs: dict[str, Any]) -> Change | None:
        staging = self._staging
        old_attrs = staging.base.snapshot.attrs
        drafts, edits = staging.pending.finish(staging.fields)
        is_edit = self._base is not None and self._mode == "edit"
        has_work = drafts or edits or staging.dropped or staging.renamed
        if is_edit and not has_work and pack_plain(attrs) == pack_plain(old_attrs):
            return None
        return Change(
            operation="edit" if is_edit else "create",
            message=self._message,
            base=self._base,
            mode=self._mode,
            reads=self._reads,
            progress=self._progress,
            read_attrs=self._watched.looked_up,
            layout=staging.layout,
            drafts=drafts,
            edits=edits,
            fields=staging.fields,
            dropped=staging.dropped,
            renamed=staging.renamed,
            old_attrs=old_attrs,
            attrs=attrs,
            classes=staging.classes,
            fills=staging.fills,
            duplicates="refuse" if self._unique else "ignore",
        )

    def _refresh_attrs(self) -> None:
        """In place, since the caller may hold on to the dict."""
        if not isinstance(self.attrs, dict):
            self.attrs = self._watched
        self.attrs.clear()
        self.attrs.update(self._staging.base.snapshot.attrs)
        self._watched.looked_up.clear()

    def close(self) -> None:
        """Commit, and end the writer."""
        self._check_process()
        with self._lock:
            if self._ended in (_CLOSED, _ABORTED):
                return
            try:
                self.commit()
            except BaseException:
                self.abort()
                raise
            self._end(_CLOSED)
        self._layout.warn_of_unused(self._staging.base.snapshot.manifest.fields)

    def abort(self) -> None:
        """End the writer, and throw away what it has not committed."""
        if not self._transaction.is_inherited:
            with self._lock:
                self._end(_FAILED if self._staging.is_torn else _ABORTED)


def _columns_of(frame: Any, with_index: bool) -> dict[str, Any]:
    for name in frame.columns[frame.columns.duplicated()]:
        raise SchemaError(f"The frame has two columns named {name!r}. Rename one.")
    columns = dict(frame.items())
    if with_index:
        for name, values in by_id.index_columns(frame).items():
            columns.setdefault(name, values)
    return columns


def _choosing_reads(view: Selection, base: Snapshot) -> list[Read]:
    """What chose a view's samples, as reads of its own version, for a change to `base`."""
    if view.criteria and view.snapshot.manifest.lineage != base.manifest.lineage:
        if format(view.snapshot.storage) == format(base.storage):
            raise conflict(base.storage, "replaced the data that chose these samples", _CHOOSE_AGAIN)
        return []  # Ids from another dataset are only ids.
    reads = []
    for fields, among in view.criteria:
        samples = Selection(view.snapshot, view.rows if among is None else among, fields)
        reads.append(Read(samples, needs_all=among is not None))
    return reads


def staging_of(writer: Writer) -> Staging:
    """The work that a writer has not committed yet, for the package's own use."""
    return writer._staging


def state_read(writer: Writer, read: Read) -> None:
    """Have the writer's next commit depend on values of its base, for the package's own use."""
    writer._reads.append(read)


def state_progress(writer: Writer, job: bytes, numbers: Ints) -> None:
    """Have the writer's next commit record that a job has done the samples with these row numbers."""
    writer._progress = job, numbers


def positions_in(view: Selection, later: Snapshot) -> Ints:
    """Where a later version has the very samples of a view. It must have them all."""
    if later.manifest.commit == view.snapshot.manifest.commit:
        return view.positions()
    positions = same_samples(view.snapshot, view.positions(), later)
    if gone := int((positions < 0).sum()):
        raise ConflictError(
            f"Version {later.manifest.version} no longer has {gone:,} of these samples, and their ids may "
            "have passed to others. Choose them again there."
        )
    return positions


def check_deletable(view: Selection, later: Snapshot) -> None:
    """Refuse what `delete_chosen` would, with no writer."""
    if later.manifest.commit != view.snapshot.manifest.commit:
        positions_in(view, later)
        for read in _choosing_reads(view, later):
            check_read(read, later, _CHOOSE_AGAIN)


def delete_chosen(writer: Writer, view: Selection) -> None:
    """Delete the samples of a view of the writer's first version or an earlier one, even where ids repeat."""
    positions = positions_in(view, writer._staging.origin.snapshot)
    writer._reads += writer._reads_of(view)
    writer.delete(positions)
