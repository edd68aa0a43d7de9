"""`import_folder`: writes the samples of a tree of images, sounds or videos, and commits them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, Literal

import numpy as np

from chunkstore.checks import check_choice, check_seed
from chunkstore.codecs.kinds import INT
from chunkstore.codecs.labels import CLASSES
from chunkstore.errors import ShardError
from chunkstore.format.names import encode_text
from chunkstore.ingest.driver import ImportReport, import_change, report_of
from chunkstore.ingest.tree_tables import describe
from chunkstore.ingest.trees import LABEL, TreeLayout, TreeSample, read_tree
from chunkstore.jobs.job import Destination, Job
from chunkstore.jobs.receipts import Outcome
from chunkstore.jobs.runner import Runner
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.units import Unit
from chunkstore.permutation import derive_key, permute
from chunkstore.storage.base import Files
from chunkstore.storage.grant import Grant
from chunkstore.storage.place import Place
from chunkstore.storage.resolve import Options, Url
from chunkstore.storage.urls import redact
from chunkstore.tables.inputs.options import TextOptions
from chunkstore.threads import ordered_map
from chunkstore.write.layout import CompressionOption
from chunkstore.write.segment_writer import SegmentWriter

_RUN = 128
_USUAL_IMAGE = 128 << 10
"""A listing does not tell sizes, so work is shared out as if each image had this."""
_REQUESTS_AT_ONCE = 8


def import_folder(
    root: str | PathLike[str],
    url: Url,
    *,
    layout: TreeLayout | None = None,
    table: str | PathLike[str] | Literal[False] | None = None,
    file_column: str = "file_name",
    names: Iterable[str] | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    quoted: bool | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    shuffle_seed: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    part: tuple[int, int] | None = None,
    chunk_size: int | None = None,
    compression: CompressionOption = None,
    attrs: Mapping[str, Any] | None = None,
    message: str = "",
    single_writer: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
    source_options: Options = None,
) -> ImportReport:
    """Import a tree of images, sounds or videos. A file named after one, such as its caption, is a field.

    `cls` is the index among the sorted class folders, whose names go in `attrs["classes"]`.

    Args:
        root: The folder, as a path or a URL.
        url: Where the dataset goes.
        layout: What the folders stand for: "classes", "splits/classes", "classes/splits", "splits" or "flat".
            By default one is chosen, unless another would fit too; the report names it.
        table: A table that names the files to import, and whose other columns become their fields. By
            default all are imported, with the columns of any `metadata.csv`, `.jsonl` or `.parquet` in the
            tree; `False` reads none.
        file_column: Its column that names the files, with or without their folders and extensions.
        names, delimiter, decimal, quoted: For that table, as in `import_tables`.
        on_error: With "skip", files that `layout` has no place for are left out, and counted in `skipped`.
        shuffle_seed: Store the samples in a shuffled order, and not class by class.
        workers, executor, part, progress: As in `copy`.
        chunk_size, compression, attrs, message, single_writer, storage_options: As in `create`.
        source_options: For the folder's store. By default `storage_options`, if those may go there.

    Example:
        >>> import os, PIL.Image
        >>> for name in ("cat", "dog"):
        ...     os.makedirs(f"pets/{name}")
        ...     PIL.Image.new("RGB", (8, 8)).save(f"pets/{name}/1.jpg")
        >>> cs.import_folder("pets", "imported").layout
        'classes'
    """
    runner = Runner(workers, executor, progress, single_writer, part)
    store = runner.root_at(url, storage_options)
    change = import_change(message, chunk_size, compression, attrs)
    change = replace(change, mode="create", layout=change.layout.for_dataset(None))
    check_choice("on_error", on_error, ("raise", "skip"))
    seed = check_seed(shuffle_seed)
    text = TextOptions.of(names, delimiter, decimal, quoted)
    grant = Grant.beside(store, storage_options, source_options)
    folder = grant.place(root)
    tree = read_tree(folder, layout, finds_tables=table is None, skips=on_error == "skip")
    if table or tree.tables:
        change.attrs |= describe(tree, folder, table or None, file_column, text, grant)
    tree.note_unused()
    for loss in tree.losses:
        warnings.warn(loss, stacklevel=2)
    if tree.classes:
        change.attrs[CLASSES] = tree.classes
        # A split with no class folders has no such field, and may have a `label` from its table.
        change.described = [LABEL]
    jobs = [
        Job(
            Destination.of(store, split),
            _runs(folder, samples, seed),
            replace(change),
            ("folder", change.attrs),
        )
        for split, samples in tree.splits.items()
    ]
    runner.finish(runner.unfinished(jobs), unit="images")
    report = report_of(jobs, skipped=tree.skipped, layout=tree.layout, notes=tree.notes)
    if report.parts_to_come:
        return report
    splits = {split: len(samples) for split, samples in tree.splits.items() if split is not None}
    return replace(report, samples=sum(map(len, tree.splits.values())), splits=splits)


def _runs(folder: Place, samples: list[TreeSample], seed: int | None) -> list[_ImageRun]:
    if seed is not None:
        order = permute(np.arange(len(samples)), len(samples), derive_key("folder", seed))
        samples = [samples[index] for index in order.tolist()]
    return [_ImageRun(folder, samples[start : start + _RUN]) for start in range(0, len(samples), _RUN)]


@dataclass(frozen=True)
class _ImageRun(Unit):
    """Consecutive samples of a tree."""

    folder: Place
    samples: Sequence[TreeSample]

    @property
    def identity(self) -> object:
        return self.samples

    @property
    def weight(self) -> int:
        return _USUAL_IMAGE * len(self.samples)

    @property
    def amount(self) -> int:
        return len(self.samples)

    def stamp(self) -> object:
        files = self.folder.files()
        urls = [url for sample in self.samples for url in sample.urls.values()]
        stats = list(ordered_map(files.stat, urls, _REQUESTS_AT_ONCE if files.remote else 0))
        return stats if all(stat and stat.stamp for stat in stats) else None

    def write(self, writer: SegmentWriter, report: Report) -> Outcome:
        files = self.folder.files()
        nbytes = 0
        contents = ordered_map(partial(_read, files), self.samples, _REQUESTS_AT_ONCE if files.remote else 0)
        with closing(contents):
            for sample, values in zip(self.samples, contents, strict=True):
                row = writer.add_key(encode_text(sample.key))
                for name, data in values.items():
                    writer.named_column(name).add_one(row, data, None)
                    nbytes += len(data)
                for name, own, data, shape in sample.cells:
                    writer.named_column(name, own).add_one(row, data, shape)
                if sample.label is not None:
                    labels = writer.named_column(LABEL, INT)
                    labels.add_one(row, sample.label.to_bytes(8, "little"), None)
                report(1)
        return Outcome(len(self.samples), nbytes)


def _read(files: Files, sample: TreeSample) -> dict[str, bytes]:
    values = {}
    for name, url in sample.urls.items():
        try:
            values[name] = files.read_bytes(url)
        except FileNotFoundError:
            raise ShardError(
                f"{redact(url)} has gone, or is a link that leads nowhere. Mend or remove it."
            ) from None
    return values
