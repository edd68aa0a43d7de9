"""`ShardWriter`, and the export of samples that come one at a time: each shard is cut as it fills."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np

from chunkstore.errors import SchemaError, UsageError
from chunkstore.format.manifest import KEY
from chunkstore.permutation import permute
from chunkstore.progress import track
from chunkstore.storage.resolve import Options
from chunkstore.transfer.exporting.abandoned import close_when_abandoned
from chunkstore.transfer.exporting.members import (
    NamedValue,
    Style,
    TarWriter,
    running_key,
    to_members,
)
from chunkstore.transfer.exporting.series import MAX_COUNT, MAX_SIZE, Cutter, ExportReport, ShardSeries
from chunkstore.transfer.exporting.sinks import Written
from chunkstore.transfer.exporting.targets import Targets, form_of
from chunkstore.write.schema import check_key


def tar_targets(pattern: str | os.PathLike[str], options: Options, overwrite: bool) -> Targets:
    targets = Targets(pattern, options, overwrite)
    if form_of(pattern) != "tar":
        raise UsageError(f"{targets.label(0)} names a table, and this writes tars. Use export_tables.")
    return targets


class ShardWriter:
    """Takes samples one at a time, and writes the shards that `export_tars` would write of them.

    Use it in a `with` block. A shard appears only when it is whole: an exception that ends the block
    discards the unfinished one. A sample that is refused leaves the writer usable. A writer that is never
    closed is closed as a file would be, unless the program ends with an uncaught error.

    Args:
        pattern, max_count, max_size, post, start_shard, on_error, renumber, key_split: As for `export_tars`.
        overwrite, storage_options: Likewise.

    Example:
        >>> with cs.ShardWriter("new/%06d.tar") as writer:
        ...     writer.write({"__key__": "a", "txt": "a caption", "cls": 3})
        >>> writer.paths
        ['new/000000.tar']
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        max_count: int = MAX_COUNT,
        max_size: float = MAX_SIZE,
        post: Callable[[str], Any] | None = None,
        start_shard: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        renumber: bool = False,
        key_split: Literal["first", "last"] = "first",
        overwrite: bool = False,
        storage_options: Options = None,
    ) -> None:
        style = Style(bool(renumber), key_split, on_error, for_wids=False)
        targets = tar_targets(pattern, storage_options, overwrite)
        cutter = Cutter.of(max_count, max_size, None, targets)
        self._series = ShardSeries(targets, cutter, start_shard, [], post)
        self._series.check_free(range(self._series.first, self._series.first + 1))
        self._feed = _Feed(self._series, style)
        close_when_abandoned(self, self._feed.finish_if_begun, self._feed.discard)

    @property
    def paths(self) -> list[str]:
        """The shards that are finished."""
        return list(map(self._series.targets.reported, self._feed.done))

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add `sample`, a dict of fields with its id in `__key__`. Its values may change afterwards."""
        self._feed.add(sample)

    def close(self) -> None:
        """Finish the last shard."""
        if not self._feed.is_closed:
            self._feed.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._feed.discard()


def export_iterable(
    series: ShardSeries, style: Style, samples: Iterable[Any], shuffle_key: int | None, progress: bool | None
) -> ExportReport:
    total = None
    counts = None
    if isinstance(samples, Sequence):
        total = len(samples)
        if series.cutter.shards:
            counts = [end - start for start, end in pairwise(series.cutter.cuts(total))]
        if shuffle_key is not None:
            samples = map(samples.__getitem__, permute(np.arange(total), total, shuffle_key).tolist())
    elif shuffle_key is not None or series.cutter.shards:
        raise UsageError(
            "shuffle_seed= and shards= need to know all the samples first. Pass a Dataset or a list."
        )
    if counts:
        series.check_free(range(series.first, series.first + len(counts)))
    feed = _Feed(series, style, counts)
    try:
        with track("export", total, progress, "samples") as advance:
            for sample in samples:
                feed.add(sample)
                advance(1)
    except BaseException:
        feed.discard()
        raise
    return feed.finish()


class _Feed:
    """Writes samples as they come. After a failure to write, it takes no more."""

    def __init__(self, series: ShardSeries, style: Style, counts: list[int] | None = None) -> None:
        """`counts` has each shard's samples, if they are known."""
        self._series = series
        self._style = style
        self._counts = counts
        self._writer: TarWriter | None = None
        self._offered = 0
        self.done: dict[int, Written] = {}
        self.errors: list[str] = []
        """The samples that could not be encoded."""
        self.is_closed = False

    def add(self, sample: Any) -> None:
        if self.is_closed:
            raise UsageError("The writer is closed, or has failed. Make a new one, with start_shard=.")
        number = self._offered
        self._offered += 1
        try:
            key, members = self._encode(sample, number)
        except SchemaError as error:
            if self._style.on_error == "raise":
                raise
            self.errors.append(str(error))
            return
        writer = self._writer or self._start_shard()
        try:
            writer.check(key, members)
        except SchemaError as error:
            writer.reject(error)
            return
        try:
            writer.add(key, members)
            if self._is_full(writer):
                self._finish_shard(writer)
        except BaseException:
            self.discard()
            raise

    def finish(self) -> ExportReport:
        needs_one_file = not self.done and not self._series.targets.is_numbered
        try:
            if self._writer or needs_one_file:
                self._finish_shard(self._writer or self._start_shard())
        finally:
            self.discard()
        self._series.write_sidecars(self.done)
        report = self._series.report(self.done, self.errors)
        self._series.check_nothing_follows(len(self.done), done="All the shards were written. But ")
        return report

    def finish_if_begun(self) -> None:
        if self._offered and not self.is_closed:
            self.finish()

    def discard(self) -> None:
        self.is_closed = True
        if self._writer:
            self._writer.discard()
            self._writer = None

    def _encode(self, sample: Any, number: int) -> tuple[bytes, list[NamedValue]]:
        style = self._style
        if not isinstance(sample, Mapping):
            raise SchemaError(f"Sample {number:,} is a {type(sample).__name__}, not a dict of fields.")
        if style.renumber:
            key = running_key(number)
        elif KEY in sample:
            key = check_key(sample[KEY])
        else:
            raise SchemaError(f"Sample {number:,} has no __key__. Give it one, or pass renumber=True.")
        members = to_members(key, sample.items(), style.key_split)
        # The caller may fill its buffers again.
        return key, [(suffix, bytes(value)) for suffix, value in members]

    def _is_full(self, writer: TarWriter) -> bool:
        if self._counts:
            return writer.samples == self._counts[len(self.done)]
        cutter = self._series.cutter
        return writer.samples >= cutter.max_count or writer.value_bytes >= cutter.max_size

    def _start_shard(self) -> TarWriter:
        series = self._series
        number = series.first + len(self.done)
        series.check_free(range(number, number + 1))
        series.targets.remove_leftovers([series.targets.url(number), *series.sidecars.values()])
        self._writer = TarWriter(series.targets.open(number), self._style)
        return self._writer

    def _finish_shard(self, writer: TarWriter) -> None:
        number = self._series.first + len(self.done)
        # The samples may come from a dataset that was opened only after the shard was begun.
        self._series.check_free(range(number, number + 1))
        self.done[number] = writer.finish()
        self._writer = None
        self._series.after_shard(number)
