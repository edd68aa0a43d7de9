"""`import_folder`: images in one folder for each class."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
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
from chunkstore.storage.files import Files, files_at
from chunkstore.storage.names import local_path, redact
from chunkstore.storage.resolve import Options, Url, check_url, resolve
from chunkstore.storage.uploads import Uploader
from chunkstore.transfer.importing.report import ImportReport
from chunkstore.transfer.jobs import check_shared
from chunkstore.transfer.pipes import PIPE
from chunkstore.transfer.sources import SHARD_NAME, STDIN, join
from chunkstore.write.layout import CompressionOption, Layout
from chunkstore.write.schema import check_attrs
from chunkstore.write.segment_writer import Draft, SegmentWriter, new_field

_IMAGES = {
    "jpg",
    "jpeg",
    "png",
    "webp",
    "bmp",
    "gif",
    "tif",
    "tiff",
    "ppm",
    "pgm",
    "pbm",
    "avif",
    "jp2",
    "heic",
    "jxl",
}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
_TASK_IMAGES = 8192
_MAX_DEPTH = 32

Path = tuple[str, ...]


class _Image(NamedTuple):
    url: str
    key: str
    field: str
    label: int | None


class _Task(NamedTuple):
    images: Sequence[_Image]
    storage: Storage
    layout: Layout
    options: Options


def _walk(files: Files, folder: str, path: Path = ()) -> Iterator[tuple[Path, bool]]:
    """Each file and folder, in order, but for hidden ones."""
    if len(path) > _MAX_DEPTH:
        raise ShardError(
            f"{redact(folder)} is nested too deeply. Remove the link that leads back to its own folder."
        )
    for name, is_folder in sorted(files.children(folder).items()):
        if not name.startswith(".") and name != "__MACOSX":
            yield (*path, name), is_folder
            if is_folder:
                yield from _walk(files, join(folder, name), (*path, name))


def _is_image(path: Path) -> bool:
    stem, _, extension = path[-1].rpartition(".")
    return bool(stem) and extension.lower() in _IMAGES


def holds_class_folders(root: str, options: Options) -> bool:
    """Whether the first shard or image in it is an image."""
    if root == STDIN or root.startswith(PIPE) or SHARD_NAME.fullmatch(root.rpartition("/")[2]):
        return False
    if any(map(SHARD_NAME.fullmatch, files_at(root, options).children(root))):
        return False
    paths = (
        path for path, is_folder in _walk(files_at(root, options), root) if not is_folder and len(path) > 1
    )
    return next(
        (_is_image(path) for path in paths if _is_image(path) or SHARD_NAME.fullmatch(path[-1])), False
    )


def import_folder(
    root: str | PathLike[str],
    url: Url,
    *,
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
    """Import a tree of `<class>/<image>` or `<split>/<class>/<image>` files.

    `cls` is the index among the sorted class folders, whose names go in `attrs["classes"]`.
    """
    folder, options = (
        fsdecode(check_url(root, None)),
        storage_options if source_options is None else source_options,
    )
    count, store = worker_count(workers, executor), resolve(url, storage_options)
    check_shared(store, executor)
    layout, own_attrs = Layout.of(chunk_size, compression).for_dataset(None), check_attrs(attrs or {})
    seed, note = check_seed(shuffle_seed), check_message(message)
    classes, splits, skipped = _survey(files_at(folder, options), local_path(folder) or folder)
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
            _Task(images[at : at + step], stores[split], layout, options)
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
            layout=layout,
            drafts=own,
            attrs=own_attrs | {"classes": classes},
        )
        commit(storage, change, ordered_map(count, executor))
    return ImportReport(
        samples=sum(map(len, splits.values())),
        skipped=skipped,
        nbytes=sum(field.nbytes for own in drafts.values() for draft in own for field in draft.fields),
        splits={split: len(images) for split, images in splits.items() if split is not None},
    )


def _survey(files: Files, root: str) -> tuple[list[str], dict[str | None, list[_Image]], int]:
    """The classes, each split's images, and the number of other files."""
    entries = list(_walk(files, root))
    paths = [path for path, is_folder in entries if not is_folder and len(path) > 1 and _is_image(path)]
    if not paths:
        raise ShardError(
            f"{redact(root)} holds no images in class folders, such as cat/1.jpg or train/cat/1.jpg. "
            "Check the path."
        )
    flat, deep = {path[0] for path in paths if len(path) == 2}, {path[0] for path in paths if len(path) > 2}
    depth = int(not flat or any(name.lower() in _SPLITS for name in deep))
    tops = flat | deep
    classes = sorted(
        {
            p[-1]
            for p, is_folder in entries
            if is_folder and len(p) == depth + 1 and (not depth or p[0] in tops)
        }
    )
    labels = {name: number for number, name in enumerate(classes)}
    splits: dict[str | None, list[_Image]] = {}
    seen = set()
    for path in paths:
        stem, _, extension = "/".join(path[depth:]).rpartition(".")
        while (path[:depth], stem) in seen:
            stem += f"_{extension}"
        seen.add((path[:depth], stem))
        field, label = (
            extension.lower().replace("jpeg", "jpg"),
            labels[path[depth]] if len(path) > depth + 1 else None,
        )
        splits.setdefault(path[0] if depth else None, []).append(
            _Image(join(root, "/".join(path)), stem, field, label)
        )
    if depth and flat:
        warnings.warn(
            f"The split {min(flat)!r} has images that are in no class folder. They have no 'cls'.",
            stacklevel=3,
        )
    return classes, splits, sum(not is_folder for _, is_folder in entries) - len(paths)


def _write(task: _Task, report: Report) -> list[Draft]:
    files, drafts = files_at(task.images[0].url, task.options), []
    kinds = {"cls": ValueType("int", "int64")} | {image.field: BYTES for image in task.images}
    fields = {
        name: new_field(number, name, kind, task.layout)
        for number, (name, kind) in enumerate(kinds.items(), 1)
    }

    def read(image: _Image) -> tuple[_Image, bytes]:
        try:
            return image, files.read_bytes(image.url)
        except FileNotFoundError:
            raise ShardError(
                f"{redact(image.url)} has gone, or is a link that leads nowhere. Mend or remove it."
            ) from None

    with Uploader(task.storage) as uploader, closing(read_ahead(read, task.images, files.remote)) as images:  # type: ignore[type-var]
        writer = SegmentWriter(uploader, task.layout)
        for image, data in images:
            if writer.is_full:
                drafts.append(writer.finish())
                writer = SegmentWriter(uploader, task.layout)
            row = writer.add_key(encode_text(image.key))
            writer.column(fields[image.field]).add_one(row, data, None)
            if image.label is not None:
                writer.column(fields["cls"]).add_one(row, image.label.to_bytes(8, "little"), None)
            report(1)
        return [*drafts, writer.finish()]
