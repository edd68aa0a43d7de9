"""`import_tars`: works out what is left to import, hands it to the workers, commits it, and reports."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from chunkstore.checks import check_choice
from chunkstore.commit.change import Change, check_message
from chunkstore.commit.conflicts import conflict
from chunkstore.commit.new_keys import all_repeats
from chunkstore.commit.transaction import check_writable, find_destination
from chunkstore.errors import (
    ConflictError,
    CorruptionError,
    DatasetExistsError,
    SchemaError,
    ShardError,
    UsageError,
)
from chunkstore.format.imported import Source
from chunkstore.format.manifest import Manifest
from chunkstore.format.names import decode_text, is_collectable, split_folder_of
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.tar_locations import home_of, real_address
from chunkstore.storage.base import Storage
from chunkstore.storage.place import Grant
from chunkstore.storage.resolve import Options, Url
from chunkstore.storage.urls import redact
from chunkstore.tar.samples import parts_of_ids
from chunkstore.transfer.earlier_shards import EarlierShards
from chunkstore.transfer.jobs import Assembly, Workers
from chunkstore.transfer.paths import shared_folder
from chunkstore.transfer.sample_ids import IdSource
from chunkstore.transfer.shards import STDIN, Found, Shard, Sources, find_shards, plain_name
from chunkstore.transfer.unpacking import (
    Outcome,
    Rules,
    UnpackTask,
    cannot_stay,
    outcomes_in,
    shard_fingerprint,
    unpack,
)
from chunkstore.write import thresholds
from chunkstore.write.layout import CompressionOption, Layout
from chunkstore.write.schema import check_attrs

_PROCESSES_FROM = 4 << 30
"""Bytes of shards, times the workers beyond the first. Below it, threads win by starting at once."""
_SHARD_COST = 1 << 20
"""What a shard costs beyond its bytes, in bytes."""
_UNKNOWN_SIZE = 256 << 20


@dataclass(frozen=True, kw_only=True)
class ImportReport:
    """What `import_tars` or `import_folder` added, and what it left out."""

    samples: int = 0
    """The samples that were added; or, if `unchanged`, those that the same shards gave before."""
    shards: int = 0
    """The shards that those samples came from."""
    skipped: int = 0
    """Members that are not samples: folders, litter, and links that lead nowhere."""
    duplicates: int = 0
    """New samples with the id of an earlier one."""
    errors: list[str] = field(default_factory=list)
    """Each shard that was left out, wholly or in part, and why."""
    nbytes: int = 0
    """The size of what was read: the plain tars, or the files of a folder."""
    unchanged: bool = False
    """Whether the dataset had all of it already."""
    resumed: int = 0
    """The shards that an interrupted import had finished."""
    splits: dict[str, int] = field(default_factory=dict)
    """The samples of each split, if there are splits."""
    layout: str | None = None
    """How `import_folder` read the tree: one of the values of its `layout`."""
    source_root: str | None = None
    """What to pass to `open`, where shards that were indexed in place are outside the dataset's own store."""
    notes: list[str] = field(default_factory=list)
    """What else is good to know, such as files beside the sources that were not asked for."""


def import_tars(
    sources: Sources,
    url: Url,
    *,
    in_place: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    append: bool = False,
    on_error: Literal["raise", "skip", "salvage"] = "raise",
    on_duplicate: Literal["keep", "error", "prefix"] = "keep",
    key_split: Literal["first", "last"] | None = None,
    id_from: str | None = None,
    fields: Iterable[str] | None = None,
    chunk_size: int | None = None,
    compression: CompressionOption = None,
    attrs: Mapping[str, Any] | None = None,
    split: str | None = None,
    message: str = "",
    single_writer: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
    source_options: Options | Grant = None,
) -> ImportReport:
    """Import WebDataset shards as one version, or as one for each split.

    The same call again finishes an interrupted import, and does nothing after a finished one.
    `source_options` are for the shards' store; by default they are `storage_options`, unless those are
    for a dataset in another store. `key_split` is "first" by default, unless the ids seem to hold dots.

    With `in_place`, large values stay in the shards, which must then be kept, and only their places and
    checksums are stored. Ids and small fields are copied.

    `id_from` takes each id from a field or a JSON key, such as `"json.uid"`, in place of the members' name.
    """
    check_choice("on_error", on_error, ("raise", "skip", "salvage"))
    check_choice("on_duplicate", on_duplicate, ("keep", "error", "prefix"))
    check_choice("key_split", "first" if key_split is None else key_split, ("first", "last"))
    id_source = None if id_from is None else IdSource.parse(id_from)
    prefix = on_duplicate == "prefix"
    rules = Rules(key_split or "first", _check_fields(fields), prefix, on_error, bool(in_place), id_source)
    crew = Workers(workers, executor, progress)
    root = crew.destination(url, storage_options)
    change = import_change(message, chunk_size, compression, attrs)
    change.duplicates = "refuse" if on_duplicate == "error" else "count"
    grant = Grant.beside(root, storage_options, source_options)
    found = find_shards(sources, grant, missing_ok=on_error != "raise")
    if in_place:
        _check_can_stay(found.shards, root)
    request = _Request(root, rules, append, change)
    with ExitStack() as stack:
        imports = [_SplitImport(request, name, shards) for name, shards in _by_split(found, split).items()]
        for one in imports:
            stack.enter_context(one.assembly)
        if any(one.shards for one in imports):
            check_writable(root, single_writer)
            _unpack_all(imports, crew)
            _check_samples(imports)
            _check_field_names(imports, rules, is_split_chosen=key_split is not None)
            if on_error == "raise":
                _check_counts(imports, found)
            for one in imports:
                one.check_contents()
            for one in imports:
                one.commit(crew)
    report = _report(imports, found)
    if in_place:
        report = replace(report, source_root=_root_to_name(imports))
    for loss in _losses(imports, found, report):
        warnings.warn(loss, stacklevel=2)
    return replace(report, notes=list(_notes(imports, found, rules)))


def import_change(
    message: str, chunk_size: int | None, compression: CompressionOption, attrs: Mapping[str, Any] | None
) -> Change:
    """What any import commits, with the caller's options checked, and as yet no base and no samples."""
    if attrs is None:
        attrs = {}
    return Change(
        operation="import",
        message=check_message(message),
        base=None,
        layout=Layout.of(chunk_size, compression),
        attrs=check_attrs(attrs),
    )


def _check_fields(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    is_one = isinstance(fields, str) or not isinstance(fields, Iterable)
    names: list[Any] = [fields] if is_one else list(fields)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"fields must be a list of names such as ['jpg', 'cls'], not {fields!r:.60}.")
    return tuple(sorted({name.lower().removeprefix(".") for name in names}))


def _check_can_stay(shards: Sequence[Shard], root: Storage) -> None:
    """What shows without reading. A worker finds a compressed shard whose name does not tell."""
    home = home_of(root)
    for shard in shards:
        if shard.stat is None:
            continue
        if shard.is_piped or shard.stat.size is None:
            raise cannot_stay(shard, "is a stream")
        if not shard.stat.ranges:
            raise cannot_stay(shard, "is on a server that gives no ranges")
        if re.search(r"\.(tgz|tbz2?|txz|tzst|gz|bz2|xz|zstd?)$", shard.path_parts[-1], re.IGNORECASE):
            raise cannot_stay(shard, "is compressed")
        if "::" in shard.url.partition("://")[2] and "]" not in shard.url:
            raise cannot_stay(shard, "is inside another file")
        name = home and real_address(shard.url).name_in(home)
        if name and is_collectable(name.removeprefix(split_folder_of(name) or "")):
            raise cannot_stay(shard, "has the name of one of the dataset's own objects")


def _root_to_name(imports: list[_SplitImport]) -> str | None:
    """The `source_root` that a reader has to pass, if the shards are outside the dataset's own store."""
    outside = []
    for one in imports:
        home = home_of(one.storage)
        for shard in (*one.shards, *(shard for shard, _ in one.earlier)):
            address = real_address(shard.url)
            if home is None or home.store != address.store:
                outside.append(str(address))
    if not outside:
        return None
    return shared_folder(outside)


def _by_split(found: Found, split: str | None) -> dict[str | None, list[Shard]]:
    shards = defaultdict(list)
    for shard in found.shards:
        if split is not None and shard.split is not None:
            raise UsageError(
                "The source is a folder of splits already. Leave out split=, or name one split's folder."
            )
        own_split = split if shard.split is None else shard.split
        if shard.stat:
            shards[own_split].append(shard)
    return shards


@dataclass(frozen=True)
class _Request:
    """What the call asks of every split."""

    root: Storage
    rules: Rules
    append: bool
    change: Change


class _SplitImport:
    """The import into one dataset or split."""

    def __init__(self, request: _Request, split: str | None, given: list[Shard]) -> None:
        self.split = split
        self._request = request
        self._given = given
        self.storage, base = find_destination(request.root, split)
        self.earlier: list[tuple[Shard, Source]] = []
        """The shards that the dataset has already."""
        self.shards = self._new_shards(base)
        old_attrs = Snapshot(self.storage, base).attrs if base else {}
        self._change = replace(
            request.change,
            base=base,
            layout=request.change.layout.for_dataset(base),
            old_attrs=old_attrs,
            attrs=old_attrs | request.change.attrs,
            guard=self._guard,
        )
        options = ("tars", request.rules, self._change.layout)
        self.assembly = Assembly(request.root, split, len(self.shards), options)
        self.resumed = self.assembly.resume(lambda index: shard_fingerprint(self.shards[index]))

    @property
    def outcomes(self) -> list[Outcome]:
        """One for each of `shards`, once they are unpacked."""
        if not self.shards:
            return []
        return [outcome for receipt in self.assembly.receipts for outcome in outcomes_in(receipt)]

    def _new_shards(self, base: Manifest | None) -> list[Shard]:
        """The given shards that this version lacks, with their names."""
        sources = []
        if base:
            sources = [placed.source for placed in Snapshot(self.storage, base).sources()]
        request = self._request
        self._finder = EarlierShards(self.storage, sources, request.rules, request.append)
        self.earlier, new = self._finder.divide(self._given)
        if base and new and not request.append:
            raise DatasetExistsError(
                f"There is a dataset at {self.storage} already, and {new[0].label} is not in it. "
                "Pass append=True to add to it, or import to another place."
            )
        return new

    def task(self, shards: Sequence[Shard]) -> UnpackTask:
        return UnpackTask(shards, self._request.rules, self._change.layout, self.assembly.folder)

    @property
    def stored_fields(self) -> list[str]:
        base = self._change.base
        return list(base.fields) if base else []

    def check_contents(self) -> None:
        """Refuse a shard that the dataset has under another name, or has had from a stream."""
        for shard, outcome in zip(self.shards, self.outcomes, strict=True):
            if outcome.samples:
                self._finder.check_digest(shard, outcome.digest)

    def commit(self, workers: Workers) -> None:
        if not self.shards:
            return
        try:
            self.assembly.commit(self._change, workers)
        except (ConflictError, CorruptionError, DatasetExistsError):
            # The same import may have been running somewhere else too, and have won.
            _, newest = find_destination(self._request.root, self.split)
            has_moved_on = newest is not None and newest != self._change.base
            if not has_moved_on or any(shard.is_piped for shard in self.shards) or self._new_shards(newest):
                raise
            self.shards = []

    def _guard(self, current: Snapshot) -> None:
        if self._change.base is None and not self._request.append:
            raise DatasetExistsError(
                f"Another writer has made a dataset at {self.storage}. Pass append=True to add to it."
            )
        names = {plain_name(shard.name) for shard in self.shards}
        for source, _ in current.sources():
            if source.version > self._change.base_version and plain_name(source.name) in names:
                raise conflict(self.storage, f"also imported a shard named {source.name!r}")


def _unpack_all(imports: list[_SplitImport], workers: Workers) -> None:
    stretches = [(one, stretch) for one in imports for stretch in one.assembly.unfinished()]
    left = [one.shards[index] for one, stretch in stretches for index in stretch]
    target = _task_weight(left, workers.least_tasks)
    tasks = []
    destinations = []
    for one, stretch in stretches:
        first = stretch.start
        for shards in _in_groups(one.shards[stretch.start : stretch.stop], target):
            tasks.append(one.task(shards))
            destinations.append((one.assembly, first))
            first += len(shards)
    total = _total_size(left)
    must_stay_here = any(shard.url.startswith(("memory://", "/dev/")) or shard.url == STDIN for shard in left)
    if must_stay_here and workers.executor:
        raise UsageError("Standard input and memory:// belong to this process. Leave out executor=.")
    is_large = len(left) > 2 and (total is None or total * (workers.count - 1) >= _PROCESSES_FROM)
    processes = is_large and not must_stay_here and not imports[0].storage.in_process
    for index, receipts in workers.run("import", unpack, tasks, total, processes=processes):
        assembly, first = destinations[index]
        assembly.add(first, receipts)


def _total_size(shards: Sequence[Shard]) -> int | None:
    """None if that of any is unknown."""
    total = 0
    for shard in shards:
        if shard.stat is None or shard.stat.size is None:
            return None
        total += shard.stat.size
    return total


def _weight(shard: Shard) -> int:
    size = _total_size([shard])
    if size is None:
        size = _UNKNOWN_SIZE
    return _SHARD_COST + size


def _task_weight(shards: Sequence[Shard], workers: int) -> float:
    """A share of the work that is about a segment at most, and gives each worker equally many."""
    total = sum(map(_weight, shards))
    tasks_each = max(-(-total // (thresholds.SEGMENT_BYTES * workers)), 1)
    return max(total / (tasks_each * workers), 1)


def _in_groups(shards: Sequence[Shard], target: float) -> Iterable[list[Shard]]:
    """Consecutive shards, in groups of about the target's weight."""
    groups = defaultdict(list)
    before = 0
    for shard in shards:
        middle = before + _weight(shard) / 2
        groups[middle // target].append(shard)
        before += _weight(shard)
    return groups.values()


def _problems(imports: list[_SplitImport]) -> Iterator[str]:
    for one in imports:
        for shard, outcome in zip(one.shards, one.outcomes, strict=True):
            if outcome.problem:
                fate = "it was left out"
                if outcome.samples:
                    fate = f"its first {outcome.samples:,} samples were kept"
                yield f"{shard.label} {decode_text(outcome.problem)}; {fate}."


def _field_names(imports: list[_SplitImport]) -> list[str]:
    drafts = (draft for one in imports for draft in one.assembly.drafts)
    return list(dict.fromkeys(field.name for draft in drafts for field in draft.fields))


def _check_samples(imports: list[_SplitImport]) -> None:
    """Refuse an import that would add nothing."""
    outcomes = [outcome for one in imports for outcome in one.outcomes]
    if any(outcome.samples for outcome in outcomes) or any(one.earlier for one in imports):
        return
    for problem in _problems(imports):
        raise ShardError(f"No sample could be imported. {problem}")
    skipped = sum(outcome.skipped for outcome in outcomes)
    cause = "there are no members"
    if skipped:
        cause = f"none of the {skipped:,} members is a file named like ID.FIELD"
    where = next(one.shards[0].label for one in imports if one.shards)
    if len(outcomes) > 1:
        where += " or the other shards"
    raise ShardError(f"There are no samples in {where}: {cause}. Check the sources.")


def _check_field_names(imports: list[_SplitImport], rules: Rules, is_split_chosen: bool) -> None:
    stored = [name for one in imports for name in one.stored_fields]
    names = list(dict.fromkeys([*_field_names(imports), *stored]))
    for name in rules.fields or ():
        if name not in names:
            raise SchemaError(f"fields= names {name!r}, but no sample has it. Check its spelling.")
    suspects = [name for name in parts_of_ids(names) if name not in stored]
    if suspects and not is_split_chosen:
        raise SchemaError(
            f"The field {suspects[0]!r} looks like the end of an id with a dot in it. If so, pass "
            "key_split='last'. If it is a field, pass key_split='first'."
        )


def _check_counts(imports: list[_SplitImport], found: Found) -> None:
    for wrong in _wrong_counts(imports, found):
        raise ShardError(
            f"{wrong} Look for shards that are missing, or pass on_error='skip' to import what is there."
        )


def _report(imports: list[_SplitImport], found: Found) -> ImportReport:
    outcomes = [outcome for one in imports for outcome in one.outcomes]
    unchanged = not outcomes
    if unchanged:
        samples = {one.split: sum(source.rows for _, source in one.earlier) for one in imports}
        shards = sum(len(one.earlier) for one in imports)
    else:
        samples = {one.split: sum(outcome.samples for outcome in one.outcomes) for one in imports}
        shards = sum(bool(outcome.samples or not outcome.problem) for outcome in outcomes)
    absent = [f"{shard.label} does not exist; it was left out." for shard in found.shards if not shard.stat]
    return ImportReport(
        samples=sum(samples.values()),
        shards=shards,
        skipped=sum(outcome.skipped for outcome in outcomes),
        duplicates=sum(one.assembly.transaction.repeats.samples for one in imports),
        errors=[*absent, *_problems(imports)],
        nbytes=sum(outcome.nbytes for outcome in outcomes),
        unchanged=unchanged,
        resumed=sum(one.resumed for one in imports),
        splits={name: count for name, count in samples.items() if name is not None},
    )


def _losses(imports: list[_SplitImport], found: Found, report: ImportReport) -> Iterator[str]:
    """What `on_error` has left out."""
    if len(report.errors) > 1:
        yield f"{report.errors[0]} The report's errors list {len(report.errors) - 1:,} more."
    else:
        yield from report.errors
    strange = sum(outcome.strange for one in imports for outcome in one.outcomes)
    if strange:
        yield f"{strange:,} members were skipped: they are links to something that is not in their shard."
    if not report.unchanged:
        yield from _wrong_counts(imports, found)


def _notes(imports: list[_SplitImport], found: Found, rules: Rules) -> Iterator[str]:
    repeats = all_repeats(one.assembly.transaction.repeats for one in imports)
    if repeats.samples:
        yield (
            f"{repeats.samples:,} samples have the id of an earlier one, such as {repeats.example!r}. All "
            "are kept, and can be read by position. on_duplicate='prefix' puts each shard's name before its "
            "ids."
        )
    signed = [shard for shard in found.shards if rules.in_place and redact(shard.url) != shard.url]
    if signed:
        yield (
            f"The query or the password in the URL of {signed[0].label} is not stored. If the server "
            "needs it, give it in source_root= when you open the dataset."
        )
    yield from found.notes


def _wrong_counts(imports: list[_SplitImport], found: Found) -> Iterator[str]:
    samples: dict[str, int] = defaultdict(int)
    for one in imports:
        samples.update((shard.url, source.rows) for shard, source in one.earlier)
        samples.update(
            (shard.url, outcome.samples) for shard, outcome in zip(one.shards, one.outcomes, strict=True)
        )
    for name, expected, shards in found.expected:
        actual = sum(samples[shard.url] for shard in shards)
        if actual != expected:
            yield f"{name} promises {expected:,} samples, but the shards beside it gave {actual:,}."
