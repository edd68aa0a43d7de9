"""`import_tables`: works out which tables are left to import, settles their columns, commits and reports."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from chunkstore.checks import check_choice
from chunkstore.codecs.kinds import STR, type_of_field
from chunkstore.codecs.labels import class_attrs, successors
from chunkstore.commit.change import Change
from chunkstore.errors import DatasetExistsError, SchemaError, UsageError
from chunkstore.format.imported import Source
from chunkstore.format.names import decode_text
from chunkstore.ingest.driver import ImportReport, adding, import_change, repeats_note, report_of
from chunkstore.ingest.shards import with_names
from chunkstore.ingest.table_units import ColumnFacts, TableRules, TableUnit, sample_digest
from chunkstore.jobs.job import Destination, Job
from chunkstore.jobs.receipts import Receipt
from chunkstore.jobs.runner import Runner
from chunkstore.progress import first_of
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import Stat
from chunkstore.storage.grant import Grant
from chunkstore.storage.listing import Sources
from chunkstore.storage.place import Place
from chunkstore.storage.resolve import Options, Url
from chunkstore.tables.inputs import forms, pieces
from chunkstore.tables.inputs.cells import classes_among, merge_classes, new_class_attrs, no_column
from chunkstore.tables.inputs.files import TableFile, find_tables, with_splits_by_name
from chunkstore.tables.inputs.forms import Form
from chunkstore.tables.inputs.options import TextOptions, check_names
from chunkstore.tables.inputs.pieces import TablePiece
from chunkstore.write.layout import CompressionOption

_PROCESSES_FROM = {"JSON": 64 << 20, "CSV": 16 << 20}
_ARROW_PROCESSES_FROM = 4 << 30
"""Bytes of tables, times the workers beyond the first. Below it, threads win by starting at once."""


def import_tables(
    sources: Sources | Any,
    url: Url,
    *,
    id_from: str | None = None,
    columns: Iterable[str] | None = None,
    names: Iterable[str] | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    quoted: bool | None = None,
    split: str | None = None,
    append: bool = False,
    on_error: Literal["raise", "skip", "salvage"] = "raise",
    on_duplicate: Literal["keep", "error", "prefix"] = "keep",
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
    source_options: Options | Grant = None,
) -> ImportReport:
    """Import a sample for each row of JSON Lines, a JSON array, Parquet, Arrow or delimited text.

    The same call again finishes an interrupted import, and does nothing after a finished one. All formats but
    JSON need pyarrow.

    Args:
        sources: Paths, URLs, patterns or folders, such as a Hugging Face repository's; or a
            `datasets.Dataset` or `DatasetDict`. Files that are named like splits go into those.
        url: Where the dataset goes.
        id_from: A column, or a key inside one such as "meta.id", that gives each id. By default that is the
            column `__key__`; or else the file's name without its endings, "/" and the row's number from 0.
        columns: Import only these.
        names: The columns of delimited text that has no titles.
        delimiter: What parts its cells, where that cannot be told.
        decimal: The mark before its fractions, where that cannot be told.
        quoted: Whether its quotes enclose cells or are just text, where that cannot be told.
        split: Import into this split.
        on_error: Whether a bad row is an error or is left out. Of a damaged file, "skip" leaves out all, and
            "salvage" keeps the rows before the damage.
        append, on_duplicate, source_options: As in `import_tars`.
        workers, executor, part, progress: As in `copy`.
        chunk_size, compression, attrs, message, single_writer, storage_options: As in `create`.

    Example:
        >>> with open("chats.jsonl", "w") as file:
        ...     print('{"text": "Hello", "meta": {"lang": "en"}}', file=file)
        >>> cs.import_tables("chats.jsonl", "chats").samples
        1
        >>> cs.open("chats")[0]
        {'__key__': 'chats/0', 'text': 'Hello', 'meta': {'lang': 'en'}}
    """
    check_choice("on_error", on_error, ("raise", "skip", "salvage"))
    check_choice("on_duplicate", on_duplicate, ("keep", "error", "prefix"))
    if id_from is not None and not (isinstance(id_from, str) and id_from):
        raise UsageError(f"id_from must be a column or a key in one, such as 'meta.id'; not {id_from!r:.60}.")
    text = TextOptions.of(names, delimiter, decimal, quoted)
    rules = TableRules(id_from, check_names("columns", columns), text, on_duplicate == "prefix", on_error)
    runner = Runner(workers, executor, progress, single_writer, part)
    root = runner.root_at(url, storage_options)
    change = import_change(message, chunk_size, compression, attrs)
    change.duplicates = "refuse" if on_duplicate == "error" else "count"
    datasets = _datasets_in(sources)
    files = list(map(_file_for, datasets, datasets.values()))
    notes: list[str] = []
    if not datasets:
        grant = Grant.beside(root, storage_options, source_options)
        files = find_tables(
            sources, grant, is_text=text.says_text, missing_ok=on_error != "raise", notes=notes
        )
    must_stay_here = bool(datasets) or any(file.place.scheme == "memory" for file in files)
    if must_stay_here and executor and not datasets:
        raise UsageError("memory:// belongs to this process. Leave out executor=.")
    imports = [
        _SplitImport(Destination.of(root, name), own, change, rules, append, runner, datasets)
        for name, own in _by_split(files, split).items()
    ]
    jobs = [one.job for one in imports if one.files]
    size = sum(unit.weight for job in jobs for unit in job.units) * (runner.count - 1)
    processes = not must_stay_here and size >= _PROCESSES_FROM.get(
        files[0].format or "CSV", _ARROW_PROCESSES_FROM
    )
    runner.finish(jobs, processes=processes, check=partial(_settle, imports, rules, runner, processes))
    report = _report(imports, [file for file in files if not file.stat], notes)
    if report.errors:
        warnings.warn(first_of(report.errors), stacklevel=2)
    return report


def _datasets_in(sources: Any) -> dict[str | None, Any]:
    """A `datasets.Dataset`, or those of a `DatasetDict`, by split."""
    found = sources if isinstance(sources, Mapping) else {None: sources}
    if found and all(hasattr(own, "features") and hasattr(own, "select") for own in found.values()):
        return {name and str(name): own for name, own in found.items()}
    if isinstance(sources, Mapping) or hasattr(sources, "features") or hasattr(sources, "__arrow_c_stream__"):
        raise UsageError(
            f"import_tables takes files or a datasets.Dataset, not a {type(sources).__name__}. Pass that to "
            "a writer's extend."
        )
    return {}


def _file_for(split: str | None, dataset: Any) -> TableFile:
    """What stands for a `datasets.Dataset` in the record of what was imported."""
    fingerprint = dataset._fingerprint
    place = Place(f"datasets://{fingerprint}/{split or 'dataset'}.arrow")
    return TableFile(place, Stat(dataset.data.nbytes, fingerprint), split)


def _by_split(files: list[TableFile], split: str | None) -> dict[str | None, list[TableFile]]:
    if split is None:
        files = with_splits_by_name(files)
    elif len({file.split for file in files}) > 1:
        raise UsageError("The source has splits already. Leave out split=, or name one split's files.")
    by_split = defaultdict(list)
    for file in files:
        if file.stat:
            by_split[split or file.split].append(file)
    return by_split


class _SplitImport:
    """The import into one dataset or split.

    Attributes:
        earlier: For each given file that the dataset has already, the records of its pieces.
        files: The others, with their names.
    """

    def __init__(
        self,
        destination: Destination,
        given: list[TableFile],
        change: Change,
        rules: TableRules,
        append: bool,
        runner: Runner,
        datasets: Mapping[str | None, Any],
    ) -> None:
        _, _, storage, base = destination
        sources = [placed.source for placed in Snapshot(storage, base).sources()] if base else []
        self.earlier, self.files = _divide(given, sources, rules, str(storage))
        change = adding(self.files, destination, change, append)
        self.stored = {field.name: type_of_field(field) for field in base.schema} if base else {}
        if datasets:
            cut = [piece for file in self.files for piece in _runs_of(file, datasets[file.split])]
        else:
            cut = pieces.cut_tables(self.files, runner.map)
        self.units = [TableUnit(piece, rules, self.stored) for piece in cut]
        self.job = Job(destination, self.units, change, ("tables", rules), self.stored)
        self.job.checks_types = False


def _runs_of(file: TableFile, dataset: Any) -> list[TablePiece]:
    size = TablePiece.of(file).size
    step = max(len(dataset) * pieces.PIECE_BYTES // max(size, 1), 1)
    spans = [range(start, min(start + step, len(dataset))) for start in range(0, len(dataset), step)]
    return [TablePiece(file, size * len(span) // len(dataset), span, dataset=dataset) for span in spans]


def _divide(
    given: list[TableFile], sources: Sequence[Source], rules: TableRules, dataset: str
) -> tuple[list[list[Source]], list[TableFile]]:
    """The records of the files that the dataset has, and the new files with their names."""
    by_origin = defaultdict(list)
    for source in sources:
        if source.facts.is_table:
            by_origin[source.facts.origin].append(source)
    by_digest = {
        source.facts.digest: source for own in by_origin.values() for source in own if source.facts.digest
    }
    sizes = {source.facts.size for source in by_digest.values()}
    earlier = {}
    for place, file in enumerate(given):
        assert file.stat
        recorded = by_origin.get(file.origin, [])
        # A file that was left out wholly may be tried again.
        latest = [source for source in recorded if source.version == recorded[-1].version]
        difference = latest and _difference(file, latest, rules)
        if latest and not difference:
            earlier[place] = latest
        elif any(source.rows for source in latest):
            raise DatasetExistsError(
                f"{file.label} {difference}, so {dataset} would get some of its rows twice. Import all the "
                "files to another place; or leave it out, and give new rows a file of their own."
            )
        elif (
            file.stat.size in sizes
            and file.place.scheme != "datasets"
            and (same := by_digest.get(sample_digest(file)))
        ):
            raise DatasetExistsError(
                f"{file.label} has the size, the start and the end of {same.name}, which {dataset} has "
                "imported already. Leave it out."
            )
    own_origins = {file.origin for file in given}
    named = with_names(given, (source.name for source in sources if source.facts.origin not in own_origins))
    new = [file for place, file in enumerate(named) if place not in earlier]
    if {file.name for file in new} & {source.name for source in sources if source.rows}:
        new = with_names(new, (source.name for source in sources))
    return list(earlier.values()), new


def _difference(file: TableFile, recorded: list[Source], rules: TableRules) -> str | None:
    assert file.stat
    facts = recorded[0].facts
    if not facts.stamp or (facts.size, facts.stamp) != (file.stat.size, file.stat.stamp):
        return "may have changed since it was imported"
    if facts.rules != rules.recorded():
        return "was imported with other options"
    if any(source.facts.partial or source.facts.damaged not in ("", rules.on_error) for source in recorded):
        return "is in the dataset only in part"
    return None


def _settle(imports: list[_SplitImport], rules: TableRules, runner: Runner, processes: bool) -> None:
    """Give each column one type in all the splits, and refuse what shows only once all has been read."""
    imports_left = [one for one in imports if one.files]
    whole: dict[str, Form] = defaultdict(frozenset)
    classes: dict[str, list[str]] = {}
    met: dict[str, None] = {}
    for one in imports_left:
        for unit, outcome in zip(one.units, one.job.outcomes, strict=True):
            facts = ColumnFacts.of(outcome)
            met.update(dict.fromkeys(facts.met))
            merge_classes(classes, facts.classes, unit.piece.file.label)
            for name, form in facts.forms.items():
                whole[name] |= form
    for name in rules.columns or ():
        if met and name not in met and not any(name in one.stored for one in imports):
            raise no_column(name, list(met))
    for one in imports_left:
        words = {
            name: forms.word_for(forms.type_for(name, form))
            for name, form in whole.items()
            if _is_open(one, name, form)
        }
        one.job.units = [replace(unit, forms=dict(whole)) for unit in one.units]
        one.job.forget(partial(_disagrees, words))
        change = one.job.change
        kept = classes_among(classes, rules.columns) if rules.columns else classes
        fields = [*one.stored, *whole]
        change.attrs |= new_class_attrs(
            change.attrs, kept, successors(one.stored), fields, one.files[0].label
        )
        # The new labels fit only while their names stay.
        change.read_attrs = {key for own in (fields, one.stored, ()) for key in class_attrs(kept, own)}
    runner.redo([one.job for one in imports_left], processes)
    _check_samples(imports)


def _is_open(one: _SplitImport, name: str, form: Form) -> bool:
    """Whether a column's type is to be told from its form. Unclear numbers are refused even if it is not."""
    own = one.stored.get(name)
    return own is None or (forms.is_unclear(form) and own != STR and not own.is_bytes)


def _disagrees(words: dict[str, str], receipt: Receipt) -> bool:
    for facts in map(ColumnFacts.of, receipt.outcomes):
        if not facts.is_settled or any(words[name] != word for name, word in facts.written.items()):
            return True
    return False


def _check_samples(imports: list[_SplitImport]) -> None:
    """Refuse an import that would add nothing."""
    outcomes = [outcome for one in imports for outcome in one.job.outcomes]
    if any(outcome.samples for outcome in outcomes) or any(one.earlier for one in imports):
        return
    for problem in (error for outcome in outcomes for error in outcome.errors):
        raise SchemaError(f"No row could be imported. {decode_text(problem)}")
    files = [file for one in imports for file in one.files]
    others = " or the other files" if len(files) > 1 else ""
    raise SchemaError(f"There are no rows in {files[0].label}{others}. Check the sources.")


def _report(imports: list[_SplitImport], absent: list[TableFile], notes: list[str]) -> ImportReport:
    jobs = [one.job for one in imports]
    report = report_of(jobs, notes=[*notes, *repeats_note(jobs)])
    errors = [f"{file.label} does not exist; it was left out." for file in absent] + report.errors
    if any(one.files for one in imports):
        units = (
            pair
            for one in imports
            for pair in zip(one.units[one.job.own.start :], one.job.outcomes, strict=False)
        )
        origins = {unit.piece.file.origin for unit, outcome in units if outcome.samples or not outcome.errors}
        return replace(report, shards=len(origins), errors=errors)
    samples = {
        one.job.destination.split: sum(own.rows for file in one.earlier for own in file) for one in imports
    }
    splits = {name: count for name, count in samples.items() if name is not None}
    shards = sum(len(one.earlier) for one in imports)
    return replace(report, samples=sum(samples.values()), shards=shards, splits=splits, errors=errors)
