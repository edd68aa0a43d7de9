"""`import_tars`: works out what is left to import, hands it to the workers, commits it, and reports."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from chunkstore.checks import check_choice
from chunkstore.commit.change import Change
from chunkstore.errors import (
    SchemaError,
    ShardError,
    UsageError,
)
from chunkstore.format.names import decode_text, is_collectable, split_folder_of
from chunkstore.ingest.driver import ImportReport, adding, import_change, repeats_note, report_of
from chunkstore.ingest.earlier_shards import EarlierShards
from chunkstore.ingest.sample_ids import IdSource
from chunkstore.ingest.shards import STDIN, Found, Shard, find_shards
from chunkstore.ingest.unpacking import Rules, ShardUnit, cannot_stay
from chunkstore.jobs.job import Destination, Job
from chunkstore.jobs.receipts import Outcome
from chunkstore.jobs.runner import Runner
from chunkstore.progress import first_of
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.tar_locations import home_of
from chunkstore.storage.base import Storage
from chunkstore.storage.grant import Grant
from chunkstore.storage.listing import Sources
from chunkstore.storage.paths import shared_folder
from chunkstore.storage.resolve import Options, Url
from chunkstore.storage.urls import redact
from chunkstore.tar.samples import parts_of_ids
from chunkstore.write.layout import CompressionOption

_PROCESSES_FROM = 4 << 30
"""Bytes of shards, times the workers beyond the first. Below it, threads win by starting at once."""


def import_tars(
    sources: Sources,
    url: Url,
    *,
    in_place: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    part: tuple[int, int] | None = None,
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

    Args:
        sources: Paths, URLs, patterns, folders, a file that lists shards, "pipe:COMMAND", or "-".
        url: Where the dataset goes.
        in_place: Leave large values in the shards, which must then be kept, and store only their places.
        workers, executor, part, progress: As in `copy`.
        chunk_size, compression, attrs, message, single_writer, storage_options: As in `create`.
        append: Add to a dataset that exists. Shards that it has already are passed over.
        on_error: Whether a bad shard is an error, is left out, or gives the samples before its damage
            but for the last, which may lack members.
        on_duplicate: Whether a repeated id is kept, is an error, or ids get the shard's name as a prefix.
        key_split: Which dot of a member's name ends its id. "first" by default, unless ids have dots.
        id_from: A field or a JSON key, such as "json.uid", that gives each id in place of the members' name.
            `restore_tars` still gives the shards as they were.
        fields: Import only these.
        split: Import into this split. A folder of folders of shards gives a split for each.
        source_options: For the shards' store. By default `storage_options`, if those may go there.

    Example:
        >>> cs.import_tars("shards/photos-{000000..000001}.tar", "imported").shards
        2
    """
    check_choice("on_error", on_error, ("raise", "skip", "salvage"))
    check_choice("on_duplicate", on_duplicate, ("keep", "error", "prefix"))
    check_choice("key_split", "first" if key_split is None else key_split, ("first", "last"))
    id_source = None if id_from is None else IdSource.parse(id_from)
    prefix = on_duplicate == "prefix"
    rules = Rules(key_split or "first", _check_fields(fields), prefix, on_error, bool(in_place), id_source)
    runner = Runner(workers, executor, progress, single_writer, part)
    root = runner.root_at(url, storage_options)
    change = import_change(message, chunk_size, compression, attrs)
    change.duplicates = "refuse" if on_duplicate == "error" else "count"
    grant = Grant.beside(root, storage_options, source_options)
    found = find_shards(sources, grant, missing_ok=on_error != "raise")
    if in_place:
        _check_can_stay(found.shards, root)
    must_stay_here = any(_belongs_to_this_process(shard) for shard in found.shards)
    if must_stay_here and executor:
        raise UsageError("Standard input and memory:// belong to this process. Leave out executor=.")
    imports = [
        _SplitImport(Destination.of(root, name), shards, change, rules, append)
        for name, shards in _by_split(found, split).items()
    ]
    runner.finish(
        [one.job for one in imports if one.shards],
        processes=not must_stay_here and _repays_processes(imports, runner.count),
        check=partial(_check, imports, found, rules, is_split_chosen=key_split is not None),
    )
    report = _report(imports, found, rules)
    for loss in _losses(imports, found, report):
        warnings.warn(loss, stacklevel=2)
    return report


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
        name = home and shard.place.real_address.name_in(home)
        if name and is_collectable(name.removeprefix(split_folder_of(name) or "")):
            raise cannot_stay(shard, "has the name of one of the dataset's own objects")


def _root_to_name(imports: list[_SplitImport]) -> str | None:
    """The `source_root` that a reader has to pass, if the shards are outside the dataset's own store."""
    outside = []
    for one in imports:
        home = home_of(one.destination.storage)
        for shard in (*one.shards, *(shard for shard, _ in one.earlier)):
            address = shard.place.real_address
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


class _SplitImport:
    """The import into one dataset or split.

    Attributes:
        earlier: The given shards that the dataset has already.
        shards: The others, with their names.
    """

    def __init__(
        self, destination: Destination, given: list[Shard], change: Change, rules: Rules, append: bool
    ) -> None:
        self.destination = destination
        _, _, storage, base = destination
        sources = [placed.source for placed in Snapshot(storage, base).sources()] if base else []
        self.finder = EarlierShards(storage, sources, rules, append)
        self.earlier, self.shards = self.finder.divide(given)
        units = [ShardUnit(shard, rules) for shard in self.shards]
        change = adding(self.shards, destination, change, append)
        self.job = Job(destination, units, change, ("tars", rules))

    @property
    def unpacked(self) -> list[tuple[Shard, Outcome]]:
        return list(zip(self.shards[self.job.own.start :], self.job.outcomes, strict=False))


def _belongs_to_this_process(shard: Shard) -> bool:
    return shard.url.startswith(("memory://", "/dev/")) or shard.url == STDIN


def _repays_processes(imports: list[_SplitImport], workers: int) -> bool:
    sizes = [unit.amount for one in imports for unit in one.job.units]
    is_large = None in sizes or sum(filter(None, sizes)) * (workers - 1) >= _PROCESSES_FROM
    return len(sizes) > 2 and is_large


def _check(imports: list[_SplitImport], found: Found, rules: Rules, is_split_chosen: bool) -> None:
    """Refuse what shows only once the shards have been read."""
    _check_samples(imports)
    _check_field_names(imports, rules, is_split_chosen)
    for wrong in _wrong_counts(imports, found) if rules.on_error == "raise" else ():
        raise ShardError(
            f"{wrong} Look for shards that are missing, or pass on_error='skip' to import what is there."
        )
    for one in imports:
        for shard, outcome in one.unpacked:
            if outcome.samples:
                one.finder.check_digest(shard, digest=outcome.facts)


def _field_names(imports: list[_SplitImport]) -> list[str]:
    drafts = (draft for one in imports for draft in one.job.drafts)
    return list(dict.fromkeys(field.name for draft in drafts for field in draft.fields))


def _check_samples(imports: list[_SplitImport]) -> None:
    """Refuse an import that would add nothing."""
    outcomes = [outcome for one in imports for outcome in one.job.outcomes]
    if any(outcome.samples for outcome in outcomes) or any(one.earlier for one in imports):
        return
    for problem in (error for outcome in outcomes for error in outcome.errors):
        raise ShardError(f"No sample could be imported. {decode_text(problem)}")
    skipped = sum(outcome.skipped for outcome in outcomes)
    cause = "there are no members"
    if skipped:
        cause = f"none of the {skipped:,} members is a file named like ID.FIELD"
    where = next(one.shards[0].label for one in imports if one.shards)
    if len(outcomes) > 1:
        where += " or the other shards"
    raise ShardError(f"There are no samples in {where}: {cause}. Check the sources.")


def _check_field_names(imports: list[_SplitImport], rules: Rules, is_split_chosen: bool) -> None:
    stored = [name for one in imports if one.destination.base for name in one.destination.base.fields]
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


def _report(imports: list[_SplitImport], found: Found, rules: Rules) -> ImportReport:
    report = report_of([one.job for one in imports], notes=list(_notes(imports, found, rules)))
    outcomes = [outcome for one in imports for outcome in one.job.outcomes]
    absent = [f"{shard.label} does not exist; it was left out." for shard in found.shards if not shard.stat]
    report = replace(
        report,
        shards=sum(bool(outcome.samples or not outcome.errors) for outcome in outcomes),
        errors=absent + report.errors,
        source_root=_root_to_name(imports) if rules.in_place else None,
    )
    if any(one.shards for one in imports):
        return report
    samples = {one.destination.split: sum(source.rows for _, source in one.earlier) for one in imports}
    splits = {name: count for name, count in samples.items() if name is not None}
    shards = sum(len(one.earlier) for one in imports)
    return replace(report, samples=sum(samples.values()), shards=shards, splits=splits)


def _losses(imports: list[_SplitImport], found: Found, report: ImportReport) -> Iterator[str]:
    """What `on_error` has left out."""
    if report.errors:
        yield first_of(report.errors)
    if report.committed:
        yield from _wrong_counts(imports, found)


def _notes(imports: list[_SplitImport], found: Found, rules: Rules) -> Iterator[str]:
    yield from repeats_note(one.job for one in imports)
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
        samples.update((shard.url, outcome.samples) for shard, outcome in one.unpacked)
    for name, expected, shards in found.expected:
        actual = sum(samples[shard.url] for shard in shards)
        if actual != expected:
            yield f"{name} promises {expected:,} samples, but the shards beside it gave {actual:,}."
