"""`Dataset`: one version of a dataset, or a view of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from itertools import chain
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, cast, overload

import numpy as np
import xxhash

from chunkstore.api.fields import FieldInfo, FieldReader, describe_field
from chunkstore.checks import check_choice
from chunkstore.codecs.decoding import AllowPickle, Audio, Decode, Decoder
from chunkstore.commit import saved_views
from chunkstore.errors import UsageError
from chunkstore.format.manifest import KEY, KEY_FIELD
from chunkstore.jobs.workers import Workers
from chunkstore.read import lookup
from chunkstore.read.lookup import Ids
from chunkstore.read.matching import carry_over
from chunkstore.read.passes import cut_batches, read_ahead
from chunkstore.read.selection import Criterion, Sample, Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.versions import newest, not_found, read_version, remember
from chunkstore.tables.extra import require_sql
from chunkstore.tables.frames import to_frame

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

_HASHED_AT_ONCE = 1 << 20


def selection_of(ds: Dataset) -> Selection:
    """What lies behind a dataset, for the package's own use."""
    return ds._selection


def title_of(ds: Dataset) -> str:
    """What a message calls a dataset. Unlike `url`, it names a split."""
    return format(ds._selection.snapshot.storage)


class ViewKeys(chain[str]):
    """The iterator that `Dataset.keys` gives. It tells a writer which view the ids come from."""

    view: Selection


class Dataset:
    """One version of a dataset, or a view of some of its samples and fields. `open` makes it.

    It never changes, is safe across threads and `fork`, and pickles as a reference.

    Example:
        >>> ds = cs.open("photos").select("cls", "txt").decode()
        >>> ds.where("cls = 2")[0]
        {'__key__': 'photo2', 'cls': 2, 'txt': 'photo number 2'}
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        # The commonest reads skip every layer that has nothing to do for them.
        changes_samples = selection.decoder or selection.with_source or selection.alternatives
        is_plain = selection.is_whole and not changes_samples
        self._local: Any = selection.snapshot.local if is_plain else None
        self._local_fields = selection.local_fields
        self._local_length = len(selection) if self._local else 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._selection,)

    def _but(self, **changes: Any) -> Dataset:
        return Dataset(self._selection.but(**changes))

    def close(self) -> None:
        """Give back the mapped files and the memory now, for this dataset and the views made from it.

        Samples that were read stay valid. A later read opens what it needs again.
        """
        self._selection.snapshot.fetcher.release()

    def __enter__(self) -> Dataset:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        return str(self._selection.snapshot.storage)

    @property
    def version(self) -> int:
        return self._selection.snapshot.manifest.version

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the user's metadata. `Writer.attrs` changes it."""
        return self._selection.snapshot.attrs

    @property
    def fields(self) -> Mapping[str, FieldInfo]:
        """What the version stores, whichever samples and fields this view shows."""
        return {field.name: describe_field(field) for field in self._selection.snapshot.manifest.schema}

    @property
    def field_names(self) -> tuple[str, ...]:
        """The fields that this view reads."""
        return tuple(self._selection.names)

    @property
    def nbytes(self) -> int:
        """The bytes in this view's values. For some of the samples, it is an estimate from the mean."""
        selection = self._selection
        of_all_samples = sum(field.nbytes for field in selection.fields)
        return of_all_samples * len(selection) // max(len(selection.snapshot), 1)

    @property
    def remote(self) -> bool:
        """Whether reads go over a network."""
        return self._selection.snapshot.remote

    @property
    def cache_size(self) -> int | None:
        """The bound on the disk cache that reads go through, if they go through one."""
        cache = self._selection.snapshot.fetcher.cache
        return cache.size if cache else None

    def __len__(self) -> int:
        return len(self._selection)

    def __repr__(self) -> str:
        selection = self._selection
        count = f"{len(selection):,}"
        if not selection.is_whole:
            count += f" of {len(selection.snapshot):,}"
        fields = ", ".join(map(repr, self.field_names[:12]))
        if len(selection.fields) > 12:
            fields += ", ..."
        form = ", decoded" if selection.decoder else ""
        return (
            f"<chunkstore.Dataset {self.url!r}, version {self.version}: {count} samples{form}; "
            f"fields {fields or 'none'}>"
        )

    def _repr_html_(self) -> str:
        from chunkstore.display.notebook import dataset_html

        return dataset_html(self._selection)

    @overload
    def __getitem__(self, index: slice) -> Dataset: ...
    @overload
    def __getitem__(self, index: int | np.integer | str) -> Sample: ...
    def __getitem__(self, index: Any) -> Any:
        """The sample at a position or with an id, or a view of a slice."""
        if type(index) is int and 0 <= index < self._local_length:
            return self._local.sample(index, self._local_fields)
        if isinstance(index, str):
            if self._local is not None:
                sample = self._local.sample_by_id(index, self._local_fields)
                if sample is not None:
                    return sample
            return self.take([index])[0]
        selection = self._selection
        if isinstance(index, slice):
            return self._but(rows=selection.rows[index])
        return selection.sample_at(lookup.position_of(selection, index))

    def take(self, ids: Ids, missing: Literal["raise", "none"] = "raise") -> list[Any]:
        """The samples with these `ids` or positions, in that order. `missing="none"` allows unknown ids."""
        check_choice("missing", missing, ("raise", "none"))
        return lookup.take(self._selection, ids, allow_missing=missing == "none")

    def __getitems__(self, ids: Ids | Callable[[], list[Sample]]) -> list[Sample]:
        """How torch's `DataLoader` reads a batch."""
        # One that is built on the `batch_sampler` of chunkstore's loader passes a function that reads it.
        if callable(ids):
            return ids()
        return self.take(ids)

    def __iter__(self) -> Iterator[Sample]:
        return chain.from_iterable(self._selection.batches())

    def keys(self) -> Iterator[str]:
        """The ids, in order."""
        snapshot = self._selection.snapshot
        batches = cut_batches(snapshot, self._selection.rows, [KEY_FIELD])
        keys = cast(ViewKeys, ViewKeys.from_iterable(read_ahead(snapshot.keys, batches, snapshot.remote)))
        keys.view = self._selection
        return keys

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(lookup.find(self._selection, key))

    def indices_of(self, key: str) -> list[int]:
        """Every position whose id is `key`."""
        if not isinstance(key, str):
            raise TypeError(f"An id is a str, not {key!r:.60}.")
        selection = self._selection
        positions = lookup.find(selection, key)
        return sorted(index for position in positions for index in selection.indexes_of(position))

    def index_of(self, key: str) -> int:
        """The one position whose id is `key`."""
        found = self.indices_of(key)
        if not found:
            raise lookup.unknown_key(self._selection, key)
        if len(found) > 1:
            raise lookup.ambiguous_key(key, len(found))
        return found[0]

    def field(self, name: str) -> FieldReader:
        """A reader of the stored field `name`, whether or not this view reads it."""
        alternatives = self._selection.alternatives or {}
        options = alternatives.get(name, (name,))
        if len(options) > 1:
            raise UsageError(
                f"In this view, {name!r} is the first of {', '.join(options)} that a sample has, and `field` "
                "reads one stored field. Call it before `select`, or read samples."
            )
        return FieldReader(self._selection, self._selection.stored_field(options[0]))

    def select(self, *fields: str) -> Dataset:
        """A view that reads only these `fields`, and the id.

        `"jpg;png"` gives the first of them that a sample has, under the first name, decoded as what it is.
        Exports, copies and tables keep each under its own name.
        """
        return Dataset(self._selection.select(fields))

    def subset(self, ids: Ids) -> Dataset:
        """A view of the samples with these `ids` or positions, in that order, or that a mask marks."""
        return self._but(rows=lookup.positions_of(self._selection, ids, masks=True))

    def shard(self, rank: int, count: int) -> Dataset:
        """Part `rank` of `count` contiguous parts, whose lengths differ by one at most."""
        if not (isinstance(rank, Integral) and isinstance(count, Integral) and 0 <= rank < count):
            raise UsageError(
                f"shard(rank, count) needs whole numbers with 0 <= rank < count, not {rank!r}, {count!r}."
            )
        return self[len(self) * int(rank) // int(count) : len(self) * (int(rank) + 1) // int(count)]

    def filter(self, predicate: Callable[[Sample], Any], fields: Iterable[str] | None = None) -> Dataset:
        """A view of the samples for which the `predicate` holds. Only `fields` are read to decide."""
        selection = self._selection
        if fields is not None:
            names = [fields] if isinstance(fields, str) else fields
            selection = selection.select(names, among_stored=True)
        verdicts = (_verdict(predicate, sample) for sample in Dataset(selection))
        indexes = np.fromiter(verdicts, bool, len(self)).nonzero()[0]
        return Dataset(self._selection.chosen(indexes, Criterion(selection.fields)))

    def where(
        self,
        condition: str,
        *parameters: Any,
        workers: int | None = None,
        executor: Executor | None = None,
        progress: bool | None = False,
    ) -> Dataset:
        """A view of the samples for which a DuckDB condition is true. It needs the extra `sql`.

        Null and NaN pass no comparison. The condition reaches no file, network or extension.

        Args:
            condition: Such as `json.width >= ?`. The columns are those of `to_arrow`, for every stored field,
                and only those that are named are read.
            parameters: The values of its question marks.
            workers, executor, progress: As in `copy`, but by default it has no bar. A condition with a
                subquery over `samples` runs on one core.
        """
        require_sql("where")
        from chunkstore.tables.fanning import where_on

        crew = Workers(workers, executor, progress)
        return Dataset(where_on(crew, self._selection, condition, parameters))

    def with_source(self) -> Dataset:
        """A view whose imported samples have `__url__`, the name of the shard that they came from."""
        return self._but(with_source=True)

    def decode(
        self,
        image: str | None = "array",
        decoders: Mapping[str, Decode | None] | None = None,
        allow_pickle: AllowPickle = False,
        *,
        upright: bool = False,
        audio: Audio = "auto",
    ) -> Dataset:
        """A view that decodes byte fields by their extensions.

        Args:
            image: What an image becomes, such as `"array"`, `"pil"` or `"rgb8"`. `"stored"` gives the numbers
                that the file holds, and `None` its bytes.
            decoders: For some fields or extensions, a function of the bytes; or `None` to leave them.
            allow_pickle: Whether to load pickles, which can run code. `"weights"` loads only the tensors and
                plain values of `pth` and `pt` fields.
            upright: Apply an image's EXIF orientation.
            audio: `"array"` decodes all that soundfile reads, and `None` nothing.
        """
        return self._but(decoder=Decoder(image, decoders, allow_pickle, upright=upright, audio=audio))

    def save_view(self, name: str, *, overwrite: bool = False) -> None:
        """Store this view as `name`, for `open`, and copy no value. `overwrite` replaces a saved view."""
        snapshot = self._selection.snapshot
        saved_views.save(snapshot.storage, snapshot.manifest, self._selection.rows, name, overwrite)

    def latest(self) -> Dataset:
        """The whole of the dataset's newest version."""
        return Dataset(Selection.whole(self._version(None)))

    def at(self, version: int | None = None) -> Dataset:
        """This view's samples in another `version`, by default the newest, less those that it does not have.

        A view of all fields has those of that version.
        """
        return Dataset(carry_over(self._selection, self._version(version)))

    def _version(self, version: int | None) -> Snapshot:
        storage = self._selection.snapshot.storage
        manifest = newest(storage) if version is None else read_version(storage, version)
        if manifest is None:
            raise not_found(storage, None)
        remember(storage, manifest, self._selection.snapshot.options.cache)
        return self._selection.snapshot.of_version(manifest)

    def prefetch(self, ids: Ids | None = None) -> None:
        """Bring the samples with these `ids` into the disk cache; or all, and the index of ids."""
        selection = self._selection
        snapshot = selection.snapshot
        rows = selection.rows if ids is None else lookup.positions_of(selection, ids, masks=True)
        if snapshot.fetcher.cache:
            if ids is None:
                snapshot.key_index.prefetch()
            batches = cut_batches(snapshot, rows, selection.fields)
            fields = (KEY_FIELD, *selection.fields)
            for _ in read_ahead(
                lambda positions: len(snapshot.columns(positions, fields, True)), batches, True
            ):
                pass

    def to_pandas(self, fields: Iterable[str] | None = None, flatten: bool = True) -> pd.DataFrame:
        """A frame of the `fields`, decoded and indexed by id. `flatten` gives each JSON key a column."""
        return to_frame(self._only(fields), flatten)

    def to_arrow(self, fields: Iterable[str] | None = None) -> pa.RecordBatchReader:
        """The ids and the `fields`, as a stream of Arrow batches. It needs the extra `sql`.

        Labels are integers, text is strings, JSON and dicts are structs, and arrays are lists. Other bytes
        are binary, and an absent value is null. JSON is read once beforehand, to settle each key's type.
        """
        require_sql("to_arrow")
        from chunkstore.tables.streams import stream_of

        return stream_of(self._selection, self._only(fields).fields)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """How DuckDB, Polars and pyarrow take a dataset."""
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def _only(self, fields: Iterable[str] | None) -> Selection:
        if fields is None:
            return self._selection
        names = [fields] if isinstance(fields, str) else fields
        return self.select(*names)._selection


def _verdict(predicate: Callable[[Sample], Any], sample: Sample) -> bool:
    key = sample[KEY]
    try:
        return bool(predicate(sample))
    except Exception as error:
        # The error keeps its type, which callers may be catching.
        error.add_note(f"The predicate of filter raised this for sample {key!r}.")
        raise


def identity_of(ds: Dataset) -> dict[str, Any]:
    """What tells this dataset, version and view from any other, wherever it is copied to."""
    selection = selection_of(ds)
    manifest = selection.snapshot.manifest
    rows = selection.rows
    if isinstance(rows, range):
        picked = "all samples" if selection.is_whole else f"{rows.start}:{rows.stop}:{rows.step}"
    else:
        digest = xxhash.xxh3_64()
        for start in range(0, len(rows), _HASHED_AT_ONCE):
            digest.update(rows[start : start + _HASHED_AT_ONCE].astype("<i8").tobytes())
        picked = f"{len(rows)} samples, {digest.hexdigest()}"
    names = xxhash.xxh3_64_hexdigest(b"\0".join(sorted(field.stored_name for field in selection.fields)))
    if len(selection.fields) == len(manifest.schema):
        names = "all"
    if selection.alternatives:
        names += " " + xxhash.xxh3_64_hexdigest(ascii(sorted(selection.alternatives.items())).encode())
    return {
        "dataset": manifest.lineage.hex(),
        "version": manifest.version,
        "commit": manifest.commit.hex(),
        "view": picked,
        "fields": names,
    }
