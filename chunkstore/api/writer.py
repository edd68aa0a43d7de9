"""`Writer`: appends and changes samples, and commits them as one version."""

from __future__ import annotations

import secrets
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from types import TracebackType
from typing import Any, Literal

import numpy as np

from chunkstore.codecs.values import pack_plain
from chunkstore.commit.changes import Change, Mode
from chunkstore.commit.commit import commit, register_split
from chunkstore.commit.transaction import check_message
from chunkstore.errors import ConflictError, CorruptionError, DatasetExistsError, SchemaError, UsageError
from chunkstore.format.manifest import KEY, Manifest
from chunkstore.format.names import ID_SIZE
from chunkstore.format.rows import Ints
from chunkstore.read import lookup
from chunkstore.read.selection import Selection, unknown_field
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.versions import newest, split_storage
from chunkstore.storage.base import Storage
from chunkstore.write.intake import Encoders, Intake, Values, as_column, encode_keys
from chunkstore.write.layout import Layout
from chunkstore.write.pending import Pending
from chunkstore.write.places import Places
from chunkstore.write.schema import RESERVED, check_attrs, check_field_name, check_key
from chunkstore.write.segment_writer import SEGMENT_ROWS

OnDuplicate = Literal["error", "keep"]

_STEP_ROWS, _STEP_BYTES = 1 << 16, 16 << 20
_NOTHING = Manifest(version=1, commit=bytes(ID_SIZE), lineage=bytes(ID_SIZE))


class Writer:
    """Made by `create` or `edit`. Leaving its block commits; an exception commits nothing more.

    A call that is refused changes nothing, and the writer stays usable.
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
    ) -> None:
        if on_duplicate not in ("error", "keep"):
            raise UsageError(f"on_duplicate must be 'error' or 'keep', not {on_duplicate!r}.")
        self._root, self._split, self._storage = root, split, split_storage(root, split)
        self._options, self._encoders, self._unique = layout, encoders, on_duplicate == "error"
        self._message, self._token, self._unnamed = check_message(message), secrets.token_hex(6), 0
        self._lock = threading.RLock()
        self._ended: str | None = None
        self._start(base, mode, None)

    def _start(self, base: Manifest | None, mode: Mode, origin: Selection | None) -> None:
        if base:
            base.check_writable()
        kept = base if mode == "edit" else None
        snapshot = Snapshot(self._storage, kept or _NOTHING)
        self._base, self._mode, self._layout = base, mode, self._options.for_dataset(kept)
        self._selection = Selection.whole(snapshot)
        self._intake = Intake(snapshot.manifest.schema, self._layout, self._encoders)
        self._pending = Pending(snapshot, self._layout)
        self._origin = self._selection if origin is None else origin
        self._places = Places(self._selection, self._origin, self._pending, self._unique)
        self._dropped: list[str] = []
        self._fills = False
        self.attrs: dict[str, Any] = snapshot.attrs
        """The user's metadata. Change it, or assign to it."""

    @property
    def version(self) -> int | None:
        """The version that this writer last committed, or else started from."""
        return self._base.version if self._base else None

    def __repr__(self) -> str:
        state = "closed" if self._ended else f"{self._pending.appended:,} samples appended"
        return f"<chunkstore.Writer {str(self._storage)!r}, on version {self.version}: {state}>"

    def __reduce__(self) -> Any:
        raise UsageError("A Writer cannot be sent to another process. Let each process call edit() itself.")

    def __enter__(self) -> Writer:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self.abort()

    def __del__(self) -> None:
        if hasattr(self, "_origin") and not self._ended and not self._pending.is_empty:
            warnings.warn(
                f"A writer to {self._storage} was never committed. Use it in a `with` block.", stacklevel=2
            )

    @contextmanager
    def _call(self) -> Iterator[None]:
        with self._lock:
            if self._ended:
                raise UsageError(f"This writer {self._ended}. Start another with edit().")
            try:
                yield
            except CorruptionError as error:
                last = newest(self._storage)
                if self._base and last and not last.fence.keeps(self._base.version):
                    raise ConflictError(
                        f"gc has expired version {self._base.version} of {self._storage}, where this writer "
                        "started. Start again from the newest version."
                    ) from error
                raise

    def _fail(self, error: BaseException) -> None:
        """After a failure in the middle of a write, what is pending is no longer whole."""
        self._ended = f"failed, and has committed nothing since: {error!r:.200}"
        self._pending.close(discard=False)

    def _new_key(self) -> str:
        self._unnamed += 1
        return f"{self._token}-{self._unnamed - 1}"

    def append(self, sample: Mapping[str, Any]) -> None:
        """Add a sample at the end. Without a `__key__`, it gets a unique one."""
        if not isinstance(sample, Mapping):
            raise SchemaError(f"A sample must be a dict of fields, not {type(sample).__name__}.")
        with self._call():
            key = self._new_key() if sample.get(KEY) is None else sample[KEY]
            stored, intake = check_key(key), self._intake
            whose = repr(key)
            values = [
                intake.value(name, value, whose) for name, value in sample.items() if name not in RESERVED
            ]
            self._places.check_free(key, stored)
            intake.accept(field for field, encoded in values if encoded)
            try:
                segment = self._pending.segment()
                row = segment.add_key(stored)
                for field, encoded in values:
                    if field and encoded:
                        segment.column(field).add_one(row, *encoded)
                self._pending.note_appended([stored])
            except BaseException as error:
                self._fail(error)
                raise

    def extend(self, columns: Mapping[str, Any]) -> None:
        """Add samples that are given as columns: lists, or arrays whose first axis is the sample."""
        if not isinstance(columns, Mapping):
            raise SchemaError("extend takes a dict of columns. For a list of samples, call append for each.")
        with self._call():
            given = {
                name: as_column(name, values) for name, values in columns.items() if name not in RESERVED[1:]
            }
            count = len(given.get(KEY, next(iter(given.values()), ())))
            keys = given.pop(KEY) if KEY in given else [self._new_key() for _ in range(count)]
            stored = encode_keys(keys)
            encoded = [
                self._intake.column(name, values, count, lambda at: repr(keys[at]))
                for name, values in given.items()
            ]
            if self._unique and count <= _STEP_ROWS // 16:
                self._places.check_all_free(keys, stored)
            encoded = [
                values
                for values in encoded
                if values.field and (isinstance(values.items, np.ndarray) or any(values.items))
            ]
            self._intake.accept(values.field for values in encoded)
            step = min(
                _STEP_ROWS, max(_STEP_BYTES * count // (sum(values.nbytes for values in encoded) + 1), 1)
            )
            try:
                for start in range(0, count, step):
                    segment, where = self._pending.segment(), slice(start, start + step)
                    rows = segment.add_keys(stored[where])
                    for values in encoded:
                        values.write(segment.column(values.field), rows, where, removes=False)  # type: ignore[arg-type]
                    self._pending.note_appended(stored[where])
            except BaseException as error:
                self._fail(error)
                raise

    def update(self, id: int | str, values: Mapping[str, Any]) -> None:
        """Set some fields of one sample, which keeps its position. `None` removes a value."""
        if not isinstance(values, Mapping):
            raise SchemaError(f"update takes a dict of fields, not {type(values).__name__}.")
        self.update_many([id], {name: [value] for name, value in values.items()})

    def update_many(self, ids: lookup.Ids, columns: Mapping[str, Any]) -> None:
        """Set fields of many samples, from columns as in `extend`. A field may be new."""
        if not isinstance(columns, Mapping):
            raise SchemaError(f"update_many takes a dict of columns, not {type(columns).__name__}.")
        with self._call():
            ids = list(ids) if isinstance(ids, Iterator) else ids
            places = self._places.of(ids, masks=True)
            gone = (places < 0) | self._pending.are_deleted(np.maximum(places, 0))
            if gone.any():
                raise IndexError(
                    f"The sample at place {int(gone.argmax())} of the ids was deleted by this writer."
                )
            self._set(places, columns, ids)

    def _set(self, places: Ints, columns: Mapping[str, Any], ids: Any = None) -> None:
        def key_at(at: int) -> str:
            if places[at] < len(self._selection):
                return self._selection.snapshot.keys(places[at : at + 1])[0]
            return str(list(ids)[at])

        given = {
            name: as_column(name, values) for name, values in columns.items() if name not in RESERVED[1:]
        }
        if (keys := given.pop(KEY, None)) is not None and list(keys) != [
            key_at(at) for at in range(len(places))
        ]:
            raise SchemaError("An id cannot be changed. Delete the sample, and append it with its new id.")
        intake = self._intake
        encoded = [
            intake.column(name, values, len(places), lambda at: repr(key_at(at)))
            for name, values in given.items()
        ]
        for name, values in zip(given, encoded, strict=True):
            if values.field is None and len(places) and ids is not None:
                warnings.warn(
                    str(unknown_field(name, intake.known_names())) + " Nothing is removed.", stacklevel=3
                )
        self._write_overlays(places, [values for values in encoded if values.field])

    def _write_overlays(self, places: Ints, encoded: list[Values]) -> None:
        targets = self._pending.targets(places)
        self._intake.accept(values.field for values in encoded)
        try:
            for segment, where, rows in targets:
                for values in encoded:
                    values.write(self._pending.overlay(segment, values.field), rows, where, removes=True)  # type: ignore[arg-type]
        except BaseException as error:
            self._fail(error)
            raise

    def delete(self, ids: int | str | lookup.Ids) -> None:
        """Remove one sample or many. Their values stay in older versions until `compact` and `gc`."""
        with self._call():
            several = (
                isinstance(ids, Iterable | slice) and not isinstance(ids, str) and getattr(ids, "ndim", 1) > 0
            )
            places = self._places.of(ids if several else [ids], masks=True)  # type: ignore[arg-type]
            for target in self._pending.targets(places[places >= 0]):
                self._pending.delete(target, SEGMENT_ROWS + _STEP_ROWS)

    def add_field(self, name: str, values: Iterable[Any]) -> None:
        """Add a field, from one value for each sample of `version`."""
        with self._call():
            check_field_name(name)
            if self._intake.knows(name):
                raise SchemaError(f"There is a field {name!r} already. Use update_many, or drop_field first.")
            if self._pending.appended:
                raise UsageError(
                    "add_field is for committed samples. Call it before append, or call commit() first."
                )
            try:
                self._fill(name, values)
            except BaseException:
                self._intake.drop(name)
                raise
            self._fills = True

    def _fill(self, name: str, values: Any) -> None:
        total, done = len(self._selection), 0
        if (
            hasattr(values, "ndim")
            or isinstance(values, str | bytes | Mapping)
            or not isinstance(values, Iterable)
        ):
            values = as_column(name, values)
        if hasattr(values, "ndim") and len(values) == total:
            step = max(_STEP_BYTES // max(getattr(values[:1], "nbytes", 1), 1), 1)
            parts: Iterator[Any] = (values[at : at + step] for at in range(0, total, step))
        else:
            iterator = iter(values)
            parts = iter(lambda: list(islice(iterator, 256)), [])
        for part in parts:
            done += len(part)
            if done > total:
                break
            self._set(np.arange(done - len(part), done), {name: part})
        if done != total:
            count = f"more than {total:,}" if done > total else f"{done:,}"
            raise SchemaError(
                f"Field {name!r} has {count} values for {total:,} samples. Give one for each; None is absent."
            )

    def drop_field(self, name: str) -> None:
        """Remove a field from every sample."""
        with self._call():
            if not self._intake.knows(name):
                raise unknown_field(name, self._intake.known_names())
            self._intake.drop(name)
            if name in self._selection.snapshot.manifest.fields and name not in self._dropped:
                self._dropped.append(name)

    def commit(self) -> int:
        """Commit what has been written, if anything, and return the version.

        The writer goes on from there.
        """
        with self._call():
            attrs, old_attrs = check_attrs(self.attrs), self._selection.snapshot.attrs
            fields, pending = list(self._intake.fields.values()), self._pending
            try:
                drafts, edits = pending.finish({field.id for field in fields})
                if (
                    self._base
                    and self._mode == "edit"
                    and not (drafts or edits or self._dropped)
                    and pack_plain(attrs) == pack_plain(old_attrs)
                ):
                    return self._base.version
                change = Change(
                    operation="edit" if self._base and self._mode == "edit" else "create",
                    message=self._message,
                    base=self._base,
                    mode=self._mode,
                    layout=self._layout,
                    drafts=drafts,
                    edits=edits,
                    fields=fields,
                    dropped=self._dropped,
                    old_attrs=old_attrs,
                    attrs=attrs,
                    fills=self._fills,
                    duplicates="refuse" if self._unique else "ignore",
                )
                if self._split is not None:
                    register_split(self._root, self._split)
                manifest = commit(self._storage, change).manifest
            except BaseException as error:
                self._fail(error)
                if isinstance(error, ConflictError | SchemaError | DatasetExistsError):
                    pending.close(discard=True)
                raise
            own_attrs = self.attrs
            self._start(manifest, "edit", self._origin if self._mode == "edit" else None)
            if isinstance(own_attrs, dict):
                own_attrs.clear()
                own_attrs.update(self.attrs)
                self.attrs = own_attrs
            return manifest.version

    def close(self) -> None:
        """Commit, and end the writer."""
        with self._lock:
            if self._ended in ("is closed", "was aborted"):
                return
            try:
                self.commit()
            except BaseException:
                self.abort()
                raise
            self._ended = "is closed"
        self._layout.warn_of_unused(self._selection.snapshot.manifest.fields)

    def abort(self) -> None:
        """End the writer, and throw away what it has not committed."""
        with self._lock:
            if not self._ended:
                self._ended = "was aborted"
                self._pending.close(discard=True)
