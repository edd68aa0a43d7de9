"""One worker's part of an import: consecutive shards in, receipts out."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from chunkstore.errors import ChunkstoreError, ShardError
from chunkstore.format.names import encode_text
from chunkstore.format.sources import Source
from chunkstore.parallel import Report
from chunkstore.storage.files import files_at
from chunkstore.storage.resolve import Options
from chunkstore.storage.uploads import Uploader
from chunkstore.tar.damage import TarDamage
from chunkstore.transfer.importing.opening import open_shard
from chunkstore.transfer.importing.receipts import Outcome, Receipt, ReceiptFolder, fingerprint
from chunkstore.transfer.importing.shard import Rules, ShardCopy
from chunkstore.transfer.sources import Shard
from chunkstore.write.layout import Layout
from chunkstore.write.segment_writer import SEGMENT_BYTES, SegmentWriter

_RECEIPT_SECONDS = 60
"""Slow sources get smaller segments, so that an interruption loses little time."""
_SHARD_COST = 1 << 20
"""What a shard costs beyond its bytes, in bytes."""
_UNKNOWN_SIZE = 256 << 20


@dataclass(frozen=True)
class Task:
    shards: Sequence[Shard]
    rules: Rules
    layout: Layout
    book: ReceiptFolder
    source_options: Options


def weight(shard: Shard) -> int:
    return _SHARD_COST + (shard.stat.size if shard.stat and shard.stat.size is not None else _UNKNOWN_SIZE)


def task_weight(shards: Sequence[Shard], workers: int) -> float:
    """A share of the work that is about a segment at most, and gives each worker equally many."""
    total = sum(map(weight, shards))
    return max(total / (max(-(-total // (SEGMENT_BYTES * workers)), 1) * workers), 1)


def pack(shards: Sequence[Shard], target: float) -> list[Sequence[Shard]]:
    """Consecutive shards, in groups of about the target's weight."""
    groups: dict[int, list[Shard]] = {}
    before = 0
    for shard in shards:
        groups.setdefault(int((before + weight(shard) / 2) // target), []).append(shard)
        before += weight(shard)
    return list(groups.values())


def details_of(shard: Shard, rules: Rules) -> dict[str, Any]:
    """What a later import compares, to tell whether it has this shard already."""
    size, stamp, _ = shard.stat or (None, "", False)
    own = [rules.key_split, None if rules.fields is None else list(rules.fields), rules.prefix]
    return {"origin": shard.origin, "size": size, "stamp": stamp, "rules": own}


def run_task(task: Task, report: Report) -> list[Receipt]:
    receipts: list[Receipt] = []
    while (done := sum(len(receipt.outcomes) for receipt in receipts)) < len(task.shards):
        receipts.append(_Segment(task, report).write(task.shards[done:]))
    return receipts


class _Segment:
    def __init__(self, task: Task, report: Report) -> None:
        self._task, self._report = task, report
        self._uploader = Uploader(task.book.storage)
        self._writer = SegmentWriter(self._uploader, task.layout)
        self._outcomes: list[Outcome] = []
        self._rows = 0

    def write(self, shards: Sequence[Shard]) -> Receipt:
        """Take as many of the shards as suit one segment."""
        started, writer = time.monotonic(), self._writer
        try:
            for shard in shards:
                self._add(shard)
                # A segment can lose only its last rows, so a damaged shard ends it.
                if (
                    writer.is_full
                    or writer.rows > self._rows
                    or time.monotonic() - started > _RECEIPT_SECONDS
                ):
                    break
            return self._finish()
        except ShardError:
            with suppress(ChunkstoreError):
                self._finish() if self._outcomes else self._uploader.discard()
            raise
        except BaseException:
            self._uploader.discard()
            raise
        finally:
            self._uploader.stop()
            writer.folder.close()

    def _finish(self) -> Receipt:
        draft = self._writer.finish(self._rows)
        self._uploader.wait()
        blobs = {blob.name for source in self._writer.sources for blob in source.residue or ()}
        receipt = Receipt(draft, tuple(self._outcomes), tuple(sorted(blobs)))
        self._task.book.file(receipt)
        return receipt

    def _add(self, shard: Shard) -> None:
        rules, options = self._task.rules, self._task.source_options
        copy, details = ShardCopy(shard, rules, self._writer), details_of(shard, rules)
        residue, problem, nbytes = None, None, 0
        try:
            with open_shard(shard, options, self._report) as opened:
                residue = copy.run(opened)
            _check_unchanged(shard, options)
            rows, nbytes = self._writer.rows - copy.start, opened.stream.size
            details |= {
                "digest": opened.stream.digest(),
                "plain_size": nbytes,
                "compression": opened.stream.compression,
            }
        except TarDamage as damage:
            if rules.on_error == "raise":
                raise ShardError(damage.describe(shard.label)) from None
            rows = copy.sound_rows if rules.on_error == "salvage" and damage.prefix_is_sound else 0
            residue, problem = None, encode_text(damage.cause)
            details["damaged"] = rules.on_error
        self._rows += rows
        self._writer.sources.append(Source(shard.name, copy.start, rows, 0, residue, details))
        counts = (copy.skipped, copy.strange) if rows or not problem else (0, 0)
        self._outcomes.append(Outcome(fingerprint(shard), rows, nbytes, *counts, problem))


def _check_unchanged(shard: Shard, options: Options) -> None:
    """A download sees a change by itself."""
    if (
        not shard.is_piped
        and not (files := files_at(shard.url, options)).remote
        and files.stat(shard.url) != shard.stat
    ):
        raise TarDamage(
            "changed while it was being imported", "Wait until it is whole, and run the import again.", False
        )
