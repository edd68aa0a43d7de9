"""`import_folder`: writes the samples of a tree of images, and commits them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from chunkstore.checks import check_seed
from chunkstore.codecs.values import ValueType
from chunkstore.commit.change import Change
from chunkstore.commit.transaction import Transaction, check_writable, find_destination
from chunkstore.errors import DatasetExistsError, ShardError
from chunkstore.format.manifest import Manifest
from chunkstore.format.names import encode_text
from chunkstore.parallel import Report
from chunkstore.permutation import derive_key, permute
from chunkstore.read.passes import cut_batches, read_ahead
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import Storage
from chunkstore.storage.place import Grant, Place
from chunkstore.storage.resolve import Options, Url
from chunkstore.storage.urls import redact
from chunkstore.transfer.importing import ImportReport, import_change
from chunkstore.transfer.jobs import Assembly, Receipt, ReceiptFolder, Workers, fingerprint_of
from chunkstore.transfer.trees import LABEL, Tree, TreeLayout, TreeSample, read_tree
from chunkstore.write.layout import CompressionOption, Layout
from chunkstore.write.segment_writer import SegmentWriter

_MOST_IMAGES = 8192
_LEAST_IMAGES = 256
"""In one task."""


def import_folder(
    root: str | PathLike[str],
    url: Url,
    *,
    layout: TreeLayout | None = None,
    shuffle_seed: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    chunk_size: int | None = None,
    compression: CompressionOption = None,
    attrs: Mapping[str, Any] | None = None,
    message: str = "",
    single_writer: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
    source_options: Options = None,
) -> ImportReport:
    """Import a tree of images. A file named after an image, such as its caption, is a field of its sample.

    `layout` says what the folders stand for: "classes", "splits/classes", "classes/splits", "splits" or
    "flat". Without it one is chosen, unless another would fit too; the report names it.
    `cls` is the index among the sorted class folders, whose names go in `attrs["classes"]`.
    """
    crew = Workers(workers, executor, progress)
    store = crew.destination(url, storage_options)
    change = import_change(message, chunk_size, compression, attrs or {})
    change = replace(change, mode="create", layout=change.layout.for_dataset(None))
    seed = check_seed(shuffle_seed)
    folder = Grant.beside(store, storage_options, source_options).place(root)
    tree = read_tree(folder, layout)
    for loss in tree.losses:
        warnings.warn(loss, stacklevel=2)
    if tree.classes:
        change.attrs["classes"] = tree.classes
    unfinished = _unfinished_splits(store, tree, seed, change.attrs)
    check_writable(store, single_writer)
    nbytes = _import_splits(store, unfinished, change, folder, crew)
    return ImportReport(
        samples=sum(map(len, tree.splits.values())),
        skipped=tree.skipped,
        layout=tree.layout,
        nbytes=nbytes,
        notes=tree.notes,
        splits={split: len(samples) for split, samples in tree.splits.items() if split is not None},
    )


def _unfinished_splits(
    root: Storage, tree: Tree, seed: int | None, attrs: dict[str, Any]
) -> dict[str | None, list[TreeSample]]:
    """The samples of each split, in their order, but for the splits that an interrupted call committed."""
    unfinished = {}
    for split, samples in tree.splits.items():
        if seed is not None:
            order = permute(np.arange(len(samples)), len(samples), derive_key("folder", seed))
            samples = [samples[index] for index in order.tolist()]
        storage, base = find_destination(root, split)
        if base is None:
            unfinished[split] = samples
        elif not _is_import_of(storage, base, samples, attrs):
            raise _exists(storage)
    if not unfinished:
        raise _exists(root)
    return unfinished


def _exists(storage: Storage) -> DatasetExistsError:
    return DatasetExistsError(f"There is a dataset at {storage} already. Import to another place.")


def _is_import_of(
    storage: Storage, manifest: Manifest, samples: list[TreeSample], attrs: dict[str, Any]
) -> bool:
    snapshot = Snapshot(storage, manifest)
    if manifest.operation not in ("import", "gc") or len(snapshot) != len(samples):
        return False
    keys = (key for batch in cut_batches(snapshot, range(len(samples)), []) for key in snapshot.keys(batch))
    has_same_classes = snapshot.attrs.get("classes") == attrs.get("classes")
    return has_same_classes and all(key == sample.key for key, sample in zip(keys, samples, strict=True))


class _Task(NamedTuple):
    samples: Sequence[TreeSample]
    layout: Layout
    receipts: ReceiptFolder
    folder: Place

    def fingerprint(self) -> bytes:
        files = self.folder.files()
        urls = [url for sample in self.samples for url in sample.urls.values()]
        stats = list(read_ahead(files.stat, urls, files.remote))
        if not all(stat and stat.stamp for stat in stats):
            return b""
        return fingerprint_of((self.samples, stats))


def _import_splits(
    root: Storage,
    splits: dict[str | None, list[TreeSample]],
    change: Change,
    folder: Place,
    workers: Workers,
) -> int:
    """Returns the bytes of the values."""
    with ExitStack() as stack:
        assemblies = []
        tasks = []
        destinations = []
        for split, samples in splits.items():
            step = min(max(-(-len(samples) // workers.count), _LEAST_IMAGES), _MOST_IMAGES)
            starts = range(0, len(samples), step)
            assembly = stack.enter_context(Assembly(root, split, len(starts), ("folder", change.layout)))
            own = [
                _Task(samples[start : start + step], change.layout, assembly.folder, folder)
                for start in starts
            ]
            assembly.resume(lambda index: own[index].fingerprint())  # noqa: B023
            assemblies.append(assembly)
            for index in assembly.unfinished_inputs():
                tasks.append(own[index])
                destinations.append((assembly, index))
        total = sum(len(task.samples) for task in tasks)
        for finished, receipt in workers.run("import", _write, tasks, total, "images"):
            assembly, index = destinations[finished]
            assembly.add(index, [receipt])
        for assembly in assemblies:
            assembly.commit(replace(change), workers)
    drafts = (draft for assembly in assemblies for draft in assembly.drafts)
    return sum(field.nbytes for draft in drafts for field in draft.fields)


def _write(task: _Task, report: Report) -> Receipt:
    files = task.folder.files()
    fingerprint = task.fingerprint()

    def read_file(url: str) -> bytes:
        try:
            return files.read_bytes(url)
        except FileNotFoundError:
            raise ShardError(
                f"{redact(url)} has gone, or is a link that leads nowhere. Mend or remove it."
            ) from None

    def read(sample: TreeSample) -> tuple[TreeSample, dict[str, bytes]]:
        return sample, {name: read_file(url) for name, url in sample.urls.items()}

    drafts = []
    contents: Any = read_ahead(read, task.samples, files.remote)
    with Transaction(task.receipts.storage) as transaction, closing(contents):
        writer = SegmentWriter(transaction.uploader, task.layout)
        for sample, values in contents:
            if writer.is_full:
                drafts.append(writer.finish())
                writer = SegmentWriter(transaction.uploader, task.layout)
            row = writer.add_key(encode_text(sample.key))
            for name, data in values.items():
                writer.named_column(name).add_one(row, data, None)
            if sample.label is not None:
                labels = writer.named_column(LABEL, ValueType("int", "int64"))
                labels.add_one(row, sample.label.to_bytes(8, "little"), None)
            report(1)
        drafts.append(writer.finish())
        return task.receipts.file(transaction, [fingerprint], drafts)
