"""query, join, delete and save-view."""

import json as jsonlib
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import islice
from typing import Annotated, Any

from typer import Argument, Option

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.api.writer import check_deletable, delete_chosen
from chunkstore.cli import options as flags
from chunkstore.cli.bundles import Delimited, Opened, Reached
from chunkstore.cli.choosing import IdsFile, Where, chosen
from chunkstore.cli.output import say, say_json, say_table, write
from chunkstore.display.text import plain
from chunkstore.progress import counted, size_text
from chunkstore.storage.grant import Grant
from chunkstore.storage.urls import redact
from chunkstore.tables.extra import require_sql

_ROWS_ALIGNED = 10_000
"""A longer result is printed as it comes, so many rows at a time."""

Message = Annotated[str | None, Option("--message", "-m", metavar="TEXT", help="A note for the log.")]


def query(
    dataset: Opened,
    sql: Annotated[str, Argument(metavar="SQL", help="One SELECT, in DuckDB's SQL. The table is samples.")],
    parquet: Annotated[str | None, Option(metavar="FILE", help="Write the result as Parquet.")] = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Run SQL over the samples."""
    require_sql("query")
    from chunkstore.tables.files import write_parquet
    from chunkstore.tables.sql import query as run_query

    ds = dataset.open()
    if parquet is None:
        with run_query(selection_of(ds), sql) as result:
            rows = (row for batch in result for row in _rows_of(batch))
            if json:
                _say_records(result.schema.names, rows)
            else:
                _say_rows(result.schema.names, rows)
        return
    files = Grant.beside(dataset.url, dataset.storage_options).place(parquet).files()
    if files.stat(parquet) and not overwrite:
        raise cs.DatasetExistsError(f"{redact(parquet)} exists. Pass --overwrite to replace it.")
    with run_query(selection_of(ds), sql) as result:
        count = write_parquet(result, files.write(parquet))
    if json:
        return say_json({"path": redact(parquet), "rows": count})
    say(f"Wrote {counted(count, 'row')} to {redact(parquet)}.")


def _rows_of(batch: Any) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _as_plain(value: Any) -> Any:
    """DuckDB gives a sum of integers as a decimal."""
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, dict):
        return {key: _as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_plain, value))
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    return str(value)


def _say_records(names: list[str], rows: Iterable[tuple[Any, ...]]) -> None:
    if len(set(names)) < len(names):
        raise cs.UsageError("Two columns of the result have one name. Rename one with AS.")
    opening = b"["
    for row in rows:
        record = plain(_as_plain(dict(zip(names, row, strict=True))))
        write(opening + b"\n  " + jsonlib.dumps(record).encode())
        opening = b","
    write(b"[]\n" if opening == b"[" else b"\n]\n")


def _say_rows(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    some = list(islice(rows, _ROWS_ALIGNED))
    numeric = {name for row in some for name, cell in zip(names, row, strict=True) if _is_number(cell)}
    say_table(names, [list(map(_cell_text, row)) for row in some], numeric=numeric)
    for some in iter(lambda: list(islice(rows, _ROWS_ALIGNED)), []):
        say_table(names, [list(map(_cell_text, row)) for row in some], numeric=numeric, heading=False)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, Decimal)


def _cell_text(value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, bytes):
        return f"<{size_text(len(value))}>"
    if isinstance(value, dict | list | bool):
        return jsonlib.dumps(plain(_as_plain(value)), ensure_ascii=False)
    return str(value)


def join(
    dataset: Reached,
    tables: Annotated[
        list[str],
        Argument(metavar="TABLE...", help="Parquet, Arrow, CSV or JSON: files, a folder or a glob."),
    ],
    on: Annotated[
        str | None, Option(metavar="KEY", help="The field or JSON key to match by. [default: the id]")
    ] = None,
    table_on: Annotated[
        str | None, Option(metavar="COLUMN", help="The table's key. [default: the last part of --on]")
    ] = None,
    columns: flags.Columns = None,
    *,
    text: Delimited,
    message: Message = None,
    single_writer: flags.SingleWriter = False,
    table_option: Annotated[
        list[str] | None, flags.pairs_option(help="An option for the table's store.")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Set fields from the rows of a table."""
    message = "join" if message is None else message
    with cs.edit(**dataset.place, **dataset.tars, message=message, single_writer=single_writer) as writer:
        report = writer.join(
            tables,
            storage_options=flags.pairs(table_option, "--table-option"),
            **flags.given(on=on, table_on=table_on, columns=flags.listed(columns)),
            **text.options,
        )
    if json:
        return say_json(report)
    say(f"Joined {counted(report.matched, 'sample')}; {redact(dataset.url)} is at version {writer.version}.")
    if report.unmatched:
        say(f"  samples with no row: {report.unmatched:,}")
    if report.unused_rows:
        say(f"  rows with no sample: {report.unused_rows:,}")


def delete(
    dataset: Reached,
    where: Where = None,
    ids: IdsFile = None,
    version: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Choose them in this version. The newest must still have them all."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count what would be deleted.")] = False,
    message: Message = None,
    single_writer: flags.SingleWriter = False,
    json: flags.Json = False,
) -> None:
    """Remove samples, in a new version."""
    if where is None and ids is None:
        raise cs.UsageError("Say which samples to delete, with --where or --ids.")
    older = None if version is None else cs.open(**dataset.place, version=version, **dataset.tars)
    if dry_run:
        ds = cs.open(**dataset.place, **dataset.tars)
        doomed = chosen(ds if older is None else older, where, ids)
        check_deletable(selection_of(doomed), selection_of(ds).snapshot)
        version = ds.version
    else:
        message = "delete" if message is None else message
        with cs.edit(**dataset.place, message=message, single_writer=single_writer) as writer:
            ds = cs.open(**dataset.place, version=writer.version, **dataset.tars)
            doomed = chosen(ds if older is None else older, where, ids)
            delete_chosen(writer, selection_of(doomed))
        version = writer.version
    if json:
        left = len(ds) - len(doomed)
        return say_json({"deleted": len(doomed), "left": left, "version": version, "dry_run": dry_run})
    share = f"{len(doomed):,} of {counted(len(ds), 'sample')}"
    if dry_run:
        say(f"Would delete {share}.")
    elif len(doomed):
        say(f"Deleted {share}, in version {version}. Version {ds.version} still has them.")
    else:
        say(f"Deleted {share}.")


def save_view(
    dataset: Opened,
    name: Annotated[str, Argument(metavar="NAME", help="What --view will call it.")],
    where: Where = None,
    ids: IdsFile = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a saved view of that name.")] = False,
    json: flags.Json = False,
) -> None:
    """Keep a choice of samples under a name. No value is copied."""
    ds = chosen(dataset.open(), where, ids)
    ds.save_view(name, overwrite=overwrite)
    if json:
        return say_json({"name": name, "samples": len(ds), "version": ds.version})
    say(f"Saved {counted(len(ds), 'sample')} of version {ds.version} as the view {name}.")
