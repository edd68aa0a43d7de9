"""The numbered shards of one export: where they are cut, their sidecars, and the report."""

from __future__ import annotations

import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from chunkstore.checks import check_choice
from chunkstore.errors import DatasetExistsError, UsageError
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage import paths
from chunkstore.storage.base import publishing
from chunkstore.storage.urls import redact
from chunkstore.transfer.exporting.sidecars import SIDECARS, describes
from chunkstore.transfer.exporting.sinks import Comparison, Written, is_compressed
from chunkstore.transfer.exporting.targets import Targets
from chunkstore.transfer.own_tars import OwnTars, own_tars_among

MAX_COUNT = 100_000
MAX_SIZE = 3e9


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    """What an export wrote, and what it left out.

    Attributes:
        paths: The shards, in order.
        samples: How many they hold.
        errors: Each sample that was left out, and why.
        nbytes: The size of the shards, as they are stored.
        resumed: The shards that an interrupted export had finished.
        notes: What else is good to know, such as the fields that readers will lower-case.
        committed: Whether this call finished the export. With `part`, one share does: its report is of all
            the shards, and each other's of its own.
        parts_to_come: With `part`, the shares that are still missing.

    Example:
        >>> report = cs.export_tars(cs.open("photos"), "all.tar")
        >>> report.paths, report.samples
        (['all.tar'], 10)
    """

    paths: list[str]
    samples: int
    errors: list[str]
    nbytes: int
    resumed: int = 0
    notes: list[str] = field(default_factory=list)
    committed: bool = True
    parts_to_come: list[int] = field(default_factory=list)


def _at_least(name: str, value: Any, least: int, whole: bool = True) -> float:
    """People write limits as `1e5` or `inf`, so a float will do."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not value >= least or (whole and float(value) % 1 > 0):
        raise UsageError(f"{name} must be a whole number from {least}, not {value!r}.")
    return float(value)


@dataclass(frozen=True)
class Cutter:
    """Says where one shard ends and the next starts."""

    max_count: float
    max_size: float
    shards: int | None

    @classmethod
    def of(
        cls,
        max_count: int,
        max_size: float,
        shards: int | None,
        targets: Targets,
        defaults: tuple[int, float] = (MAX_COUNT, MAX_SIZE),
    ) -> Cutter:
        """The `defaults` do not hold for a pattern that names one file."""
        count = _at_least("max_count", max_count, 1)
        size = _at_least("max_size", max_size, 1, whole=False)
        if shards is not None:
            shards = int(_at_least("shards", shards, 1))
        if not targets.is_numbered and (count, size) == defaults:
            return cls(math.inf, math.inf, shards)
        return cls(count, size, shards)

    def cuts(self, total: int, sizes: Iterable[np.ndarray] | None = None) -> list[int]:
        """Where each shard starts, and the last ends. `sizes` gives the samples', a window at a time."""
        if self.shards:
            if total < self.shards:
                raise UsageError(f"{total:,} samples cannot fill shards={self.shards:,}. Ask for fewer.")
            each = total // self.shards
            cuts = [each * number for number in range(self.shards + 1)]
        elif sizes is None:
            each = int(min(self.max_count, max(total, 1)))
            cuts = list(range(0, total + 1, each))
        else:
            cuts = self._cuts_by_size(sizes)
        if cuts[-1] < total:
            cuts.append(total)
        return cuts

    def _cuts_by_size(self, sizes: Iterable[np.ndarray]) -> list[int]:
        cuts = [0]
        start = 0
        carried = 0
        for window in sizes:
            # What the open shard would hold after each sample of the window.
            held = window.cumsum() + carried
            while True:
                last_by_size = int(held.searchsorted(self.max_size))
                last_by_count = cuts[-1] + self.max_count - 1 - start
                last = int(min(last_by_size, last_by_count))
                if last >= len(held):
                    break
                cuts.append(start + last + 1)
                held -= held[last]
            start += len(window)
            carried = int(held[-1])
        return cuts


def _refuse_tars(urls: list[str]) -> None:
    if urls:
        raise DatasetExistsError(
            f"{redact(urls[0])} is one of the tars that a dataset has indexed in place, and is never "
            "overwritten. Export to another folder."
        )


class ShardSeries:
    """What an export does before and after its shards, wherever their samples come from."""

    def __init__(
        self,
        targets: Targets,
        cutter: Cutter,
        start_shard: int | None,
        sidecars: list[str],
        post: Callable[[str], Any] | None,
    ) -> None:
        if post is not None and not callable(post):
            raise UsageError(f"post must be a function of a shard's path, not {post!r:.60}.")
        self.targets = targets
        self.cutter = cutter
        self.first = 0 if start_shard is None else int(_at_least("start_shard", start_shard, 0))
        self._is_whole_series = start_shard is None
        self._own_tars = OwnTars()
        self._post = post
        for kind in sidecars:
            check_choice("Each of sidecars", kind, tuple(SIDECARS))
        if sidecars and targets.is_piped:
            raise UsageError("Sidecars need a folder to stand in, which a pipe has not. Leave out sidecars=.")
        if "composer" in sidecars and (self.first or paths.name_of(targets.url(7)) != "00007.tar"):
            raise UsageError(
                "The composer sidecar is for shards that are named %05d.tar, from 0. Use such a pattern."
            )
        if sidecars and targets.name_in_folder(0) != paths.name_of(targets.url(0)):
            raise UsageError(
                "Readers of sidecars know a shard by its file's name alone. Put the number in the name, and "
                "not in a folder's; or leave out sidecars=."
            )
        if "wids" in sidecars and is_compressed(targets.url(0)):
            raise UsageError("wids cannot read compressed shards. End the pattern in .tar.")
        self.sidecars = {kind: targets.beside(SIDECARS[kind][0]) for kind in sidecars}

    def check_free(self, numbers: range, is_resumed: bool = False) -> None:
        if numbers and numbers[-1] > self.first and not self.targets.is_numbered:
            raise UsageError(
                "The samples need several shards, but the pattern names one file. Put %06d in it."
            )
        if self.targets.is_piped:
            return
        urls = [*map(self.targets.url, numbers), *self.sidecars.values()]
        _refuse_tars(self._own_tars.among(filter(self.targets.exists, urls)))
        if not self.targets.overwrite and not is_resumed:
            self.targets.check_free(urls)
        if self.targets.overwrite and numbers:
            self._check_sidecars_stay_true(numbers)

    def _check_sidecars_stay_true(self, numbers: range) -> None:
        """Refuse to replace a shard whose count an earlier export's sidecar would go on giving."""
        targets = self.targets
        for kind, (name, _) in SIDECARS.items():
            url = targets.beside(name)
            if kind in self.sidecars or not targets.exists(url):
                continue
            replaced = [targets.name_in_folder(n) for n in numbers if targets.exists(targets.url(n))]
            if replaced and describes(kind, targets.files.read_bytes(url), replaced):
                raise DatasetExistsError(
                    f"{redact(url)} describes the shards that would be replaced. Remove it, or name {kind!r} "
                    "in sidecars= to have it written anew."
                )

    def spare(self, snapshot: Snapshot, numbers: range) -> None:
        """Refuse the names of this dataset's own tars, even of those that are gone for now."""
        _refuse_tars(own_tars_among(snapshot, [*map(self.targets.url, numbers), *self.sidecars.values()]))

    def check_nothing_follows(self, count: int, done: str = "") -> None:
        """Refuse to leave the end of an earlier, longer export, which a reader would take for this one's."""
        targets = self.targets
        following = self.first + count
        is_replacing = targets.overwrite and targets.is_numbered and self._is_whole_series
        if is_replacing and targets.exists(targets.url(following)):
            raise DatasetExistsError(
                f"{done}{targets.label(following)} is from another export, and would pass for a part of this "
                "one. Remove it and any later ones; or, if they are meant to stay, pass start_shard=0."
            )

    def after_shard(self, number: int) -> None:
        if self._post:
            self._post(self.targets.path(number))

    def report(self, done: dict[int, Written], errors: Sequence[str] = (), **facts: Any) -> ExportReport:
        errors = [*errors, *(error for written in done.values() for error in written.errors)]
        notes = list(dict.fromkeys(note for written in done.values() for note in written.notes))
        if errors:
            warnings.warn(f"{len(errors):,} samples were left out. The first: {errors[0]}", stacklevel=5)
        return ExportReport(
            paths=list(map(self.targets.reported, done)),
            samples=sum(written.samples for written in done.values()),
            errors=errors,
            nbytes=sum(written.size for written in done.values()),
            notes=notes,
            **facts,
        )

    def write_sidecars(self, done: dict[int, Written]) -> None:
        if not self.sidecars:
            return
        targets = self.targets
        title = re.sub(r"[-_.]*[0-9]*\..*", "", paths.name_of(targets.url(0))) or "shards"
        shards = {targets.name_in_folder(number): written for number, written in done.items()}
        for kind, url in self.sidecars.items():
            try:
                content = SIDECARS[kind][1](shards, title)
            except ValueError as error:
                raise UsageError(
                    f"The shards were written, but not the {kind} sidecar: {error}. Export with shards=."
                ) from None
            data = json.dumps(content, indent=2).encode() + b"\n"
            try:
                with publishing(targets.write(url)) as sink:
                    sink.write([data])
            except DatasetExistsError:
                # An interrupted run, or another share, may have written it.
                with publishing(Comparison(targets.files, url)) as sink:
                    sink.write([data])
