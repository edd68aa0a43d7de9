"""`import_folder`: images in one folder for each class."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from os import PathLike, fsdecode
from typing import Any, NamedTuple

import numpy as np

from chunkstore.api.changing import find_target
from chunkstore.checks import check_seed
from chunkstore.codecs.values import BYTES, ValueType
from chunkstore.commit.changes import Change
from chunkstore.commit.commit import commit, register_split
from chunkstore.commit.transaction import check_message, check_writable
from chunkstore.errors import DatasetExistsError, ShardError
from chunkstore.format.names import encode_text
from chunkstore.parallel import Report, ordered_map, run_tasks, worker_count
from chunkstore.permutation import derive_key, permute
from chunkstore.progress import track
from chunkstore.read.batches import read_ahead
from chunkstore.storage.base import Storage
from chunkstore.storage.files import files_at
from chunkstore.storage.names import redact
from chunkstore.storage.resolve import Options, Url, check_url, resolve
from chunkstore.storage.uploads import Uploader
from chunkstore.transfer.importing.report import ImportReport
from chunkstore.transfer.jobs import check_shared
from chunkstore.transfer.trees import LABEL, TreeLayout, TreeSample, read_tree
from chunkstore.write.layout import CompressionOption, Layout
from chunkstore.write.schema import check_attrs
from chunkstore.write.segment_writer import Draft, SegmentWriter, new_field

_TASK_IMAGES = 8192


class _Task(NamedTuple):
    images: Sequence[TreeSample]
    storage: Storage
    layout: Layout
    options: Options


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
    "flat". Without it one is chosen, with a warning where another would fit too; the report names it.
    `cls` is the index among the sorted class folders, whose names go in `attrs["classes"]`.
    """
    folder, options = (
        fsdecode(check_url(root, None)),
        storage_options if source_options is None else source_options,
    )
    count, store = worker_count(workers, executor), resolve(url, storage_options)
    check_shared(store, executor)
    chunking, own_attrs = Layout.of(chunk_size, compression).for_dataset(None), check_attrs(attrs or {})
    seed, note = check_seed(shuffle_seed), check_message(message)
    tree = read_tree(folder, layout, options)
    for remark in tree.notes:
        warnings.warn(remark, stacklevel=2)
    if tree.classes:
        own_attrs |= {"classes": tree.classes}
    splits = tree.splits
    tasks, stores = [], {}
    for split, images in splits.items():
        stores[split], base = find_target(store, split)
        if base:
            raise DatasetExistsError(
                f"There is a dataset at {stores[split]} already. Import to another place."
            )
        if seed is not None:
            images = [
                images[at]
                for at in permute(np.arange(len(images)), len(images), derive_key("folder", seed)).tolist()
            ]
        step = min(_TASK_IMAGES, max(-(-len(images) // count), 256))
        tasks += [
            _Task(images[at : at + step], stores[split], chunking, options)
            for at in range(0, len(images), step)
        ]
    check_writable(store, single_writer)
    with track("import", sum(map(len, splits.values())), progress, "images") as bar:
        drafts = dict(run_tasks(_write, tasks, workers=count, executor=executor, advance=bar.advance))
    for split, storage in stores.items():
        own = [
            draft for index, task in enumerate(tasks) if task.storage is storage for draft in drafts[index]
        ]
        if split is not None:
            register_split(store, split)
        change = Change(
            operation="import",
            message=note,
            base=None,
            mode="create",
            layout=chunking,
            drafts=own,
            attrs=own_attrs,
        )
        commit(storage, change, ordered_map(count, executor))
    return ImportReport(
        samples=sum(map(len, splits.values())),
        skipped=tree.skipped,
        layout=tree.layout,
        nbytes=sum(field.nbytes for own in drafts.values() for draft in own for field in draft.fields),
        splits={split: len(images) for split, images in splits.items() if split is not None},
    )


def _write(task: _Task, report: Report) -> list[Draft]:
    files = files_at(next(iter(task.images[0].urls.values())), task.options)
    drafts = []
    kinds = {LABEL: ValueType("int", "int64")} | {name: BYTES for image in task.images for name in image.urls}
    fields = {
        name: new_field(number, name, kind, task.layout)
        for number, (name, kind) in enumerate(kinds.items(), 1)
    }

    def read_file(url: str) -> bytes:
        try:
            return files.read_bytes(url)
        except FileNotFoundError:
            raise ShardError(
                f"{redact(url)} has gone, or is a link that leads nowhere. Mend or remove it."
            ) from None

    def read(image: TreeSample) -> tuple[TreeSample, dict[str, bytes]]:
        return image, {name: read_file(url) for name, url in image.urls.items()}

    with Uploader(task.storage) as uploader, closing(read_ahead(read, task.images, files.remote)) as images:  # type: ignore[type-var]
        writer = SegmentWriter(uploader, task.layout)
        for image, values in images:
            if writer.is_full:
                drafts.append(writer.finish())
                writer = SegmentWriter(uploader, task.layout)
            row = writer.add_key(encode_text(image.key))
            for name, data in values.items():
                writer.column(fields[name]).add_one(row, data, None)
            if image.label is not None:
                writer.column(fields[LABEL]).add_one(row, image.label.to_bytes(8, "little"), None)
            report(1)
        return [*drafts, writer.finish()]
