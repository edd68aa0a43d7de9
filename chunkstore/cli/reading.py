"""info, ls, get and view."""

import codecs
import json as jsonlib
import os
import shutil
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any

from typer import Argument, Option

import chunkstore as cs
from chunkstore.api.dataset import selection_of, title_of
from chunkstore.cli import options as flags
from chunkstore.cli.bundles import Opened
from chunkstore.cli.choosing import IdsFile, Where, chosen
from chunkstore.cli.output import flush, say, say_heading, say_json, say_table, tell, write
from chunkstore.display.previews import playable_type, read_previews
from chunkstore.display.text import FieldRow, field_rows, plain, printable, shortened
from chunkstore.progress import counted, size_text
from chunkstore.storage.paths import shared_folder
from chunkstore.viewer.attachments import attachment_of

DEFAULT_PORT = 8765
_IDS_A_WRITE = 4096


def info(dataset: Opened, json: flags.Json = False) -> None:
    """Show a dataset's size, fields and metadata."""
    results = {}
    for place in dataset.places():
        name = place["split"]
        ds = dataset.open(place)
        results[name] = {
            "url": ds.url,
            "version": ds.version,
            "split": name,
            "view": dataset.view,
            "samples": len(ds),
            "nbytes": ds.nbytes,
            "fields": dict(ds.fields),
            "attrs": dict(ds.attrs),
            "saved_views": cs.saved_views(**place) if selection_of(ds).snapshot.storage.listable else None,
            "read": selection_of(ds).snapshot.describe_reading(),
            "in_place": _tars_of(ds),
        }
        if not json:
            if len(results) > 1:
                say("")
            _say_info(ds, results[name])
    if json:
        say_json(results.get(dataset.split) or {"splits": results})


def _tars_of(ds: cs.Dataset) -> dict[str, Any] | None:
    """What the version keeps in tars, and where those are."""
    snapshot = selection_of(ds).snapshot
    columns = list(snapshot.columns_in_tars())
    if not columns or not snapshot.fetcher.tars:
        return None
    locations = {tar.location for _, tar, _ in columns}
    addresses = [str(snapshot.fetcher.tars.locator.address(location) or location) for location in locations]
    fields = {field.id for field, _, _ in columns}
    return {
        "shards": len(locations),
        "folder": shared_folder(addresses),
        "fields": [field.name for field in snapshot.manifest.schema if field.id in fields],
        "nbytes": sum(nbytes for _, _, nbytes in columns),
    }


def _say_info(ds: cs.Dataset, facts: dict[str, Any]) -> None:
    named = [f"{name} {facts[name]}" for name in ("split", "version", "view") if facts[name] is not None]
    say_heading(ds.url)
    about = "about " if facts["view"] else ""
    say(f"{counted(len(ds), 'sample')}, {about}{size_text(ds.nbytes)}; {', '.join(named)}")
    say(f"read {facts['read']}")
    tars = facts["in_place"]
    if tars:
        kept = f"{size_text(tars['nbytes'])} of {', '.join(tars['fields'])}"
        say(f"in place: {kept} stay in {counted(tars['shards'], 'tar')} under {tars['folder']}")
    if ds.field_names:
        say("")
        say_table(
            FieldRow._fields, field_rows(selection_of(ds)), numeric=("values", "size", "mean", "stored")
        )
    notes = [f"{name}: {jsonlib.dumps(plain(value), ensure_ascii=False)}" for name, value in ds.attrs.items()]
    if notes:
        say("")
        say_heading("attrs")
        say(*(shortened(note, max(80, shutil.get_terminal_size().columns)) for note in notes))
    if facts["saved_views"]:
        say("")
        say_heading("saved views")
        say(*facts["saved_views"])


def ls(
    dataset: Opened,
    start: Annotated[int, Option(metavar="N", help="The first position; negative counts from the end.")] = 0,
    limit: Annotated[
        int | None, Option("--limit", "-n", min=0, metavar="N", help="At most this many.")
    ] = None,
    where: Where = None,
    ids: IdsFile = None,
    json: flags.Json = False,
) -> None:
    """List the ids, in order."""
    ds = chosen(dataset.open(), where, ids)
    keys = iter(ds[start:][:limit].keys())
    batches = iter(lambda: list(islice(keys, _IDS_A_WRITE)), [])
    if not json:
        for batch in batches:
            say(*batch)
        return
    write(b"[")
    for number, batch in enumerate(batches):
        separator = b"," if number else b""
        write(separator + jsonlib.dumps(batch, indent=2)[1:-2].encode())
    write(b"\n]\n")


def get(
    dataset: Opened,
    key: Annotated[str, Argument(metavar="ID", help="The sample's id.")],
    field: Annotated[
        str | None, Argument(metavar="[FIELD]", help="Write this field's bytes, and nothing else.")
    ] = None,
    position: Annotated[bool, Option("--position", "-p", help="ID is a position.")] = False,
    json: flags.Json = False,
) -> None:
    """Show one sample, or write out one of its values."""
    ds = dataset.open()
    index = _index_at(ds, key) if position else _index_of(ds, key)
    if json and field is None:
        say_json({"__key__": _key_at(ds, index)} | _decoded(ds, index, ds.field_names))
    elif field is None:
        _say_sample(ds, index)
    else:
        attachment = attachment_of(ds, index, field)
        if json:
            say_json(_decoded(ds, index, [field])[field])
        elif sys.stdout.isatty():
            _say_text(attachment.pieces(), field)
        else:
            for piece in attachment.pieces():
                write(piece)


def _index_at(ds: cs.Dataset, text: str) -> int:
    try:
        return range(len(ds))[int(text)]
    except ValueError:
        raise cs.UsageError(f"With --position, ID is a number, not {text!r}.") from None
    except IndexError:
        raise cs.UnknownKeyError(
            f"There is no position {text}: {title_of(ds)} has {counted(len(ds), 'sample')}."
        ) from None


def _index_of(ds: cs.Dataset, key: str) -> int:
    try:
        return ds.index_of(key)
    except cs.AmbiguousKeyError:
        indexes = shortened(", ".join(map(str, ds.indices_of(key))), 200)
        raise cs.AmbiguousKeyError(
            f"The samples at {indexes} all have the id {key!r}. Pick one with --position."
        ) from None
    except cs.UnknownKeyError:
        hint = "If it is a position, add --position." if key.isdigit() else "chunkstore ls lists the ids."
        raise cs.UnknownKeyError(f"No sample in {title_of(ds)} has the id {key!r}. {hint}") from None


def _key_at(ds: cs.Dataset, index: int) -> str:
    return next(iter(ds[index : index + 1].keys()))


def _decoded(ds: cs.Dataset, index: int, names: Iterable[str]) -> dict[str, Any]:
    """The values, with labels, text, JSON and arrays decoded. Images and sound stay bytes."""
    decoding = ds.decode(image=None)
    values = {}
    for name in names:
        is_playable = playable_type(selection_of(ds).stored_field(name))
        source = ds if is_playable else decoding
        [value] = source.field(name).values([index])
        if value is not None or ds.field(name).sizes([index])[0] >= 0:
            values[name] = value
    return values


def _say_sample(ds: cs.Dataset, index: int) -> None:
    selection = selection_of(ds)
    previews = {}
    for name in ds.field_names:
        (preview,) = read_previews(selection, name, [index])
        if preview:
            previews[name] = preview
    widest_name = max(map(len, previews), default=0)
    room = max(shutil.get_terminal_size().columns - widest_name - 16, 60)
    table = []
    problems = []
    for name, preview in previews.items():
        if preview.kind == "error":
            problems.append(preview.text)
        else:
            table.append((name, size_text(preview.size), preview.line(room)))
    say_heading(f"{_key_at(ds, index)} (position {index})")
    say_table(("field", "size", "value"), table, numeric=("size",))
    if problems:
        raise cs.ChunkstoreError("\n".join(problems))


def _say_text(pieces: Iterable[bytes], field: str) -> None:
    """Show a value on a terminal, which raw bytes could take over."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    text = "\n"
    for number, piece in enumerate(pieces):
        if number == 0 and b"\0" in piece[:4096]:
            raise cs.UsageError(f"{field} is binary, and the output is a terminal. Send it to a file with >.")
        text = decoder.decode(piece)
        write(printable(text, keep="\n\t").encode(sys.stdout.encoding, "backslashreplace"))
    rest = decoder.decode(b"", final=True)
    if rest or not text.endswith("\n"):
        say(rest)


def view(
    dataset: Opened,
    port: Annotated[
        int | None,
        Option(min=0, max=65535, metavar="N", help=f"[default: {DEFAULT_PORT}, or any that is free]"),
    ] = None,
    browser: Annotated[
        bool | None, Option("--browser/--no-browser", help="Open the page. [default: from a terminal]")
    ] = None,
) -> None:
    """Look at a dataset in a browser."""
    from chunkstore.viewer.filters import prepare_for_conditions
    from chunkstore.viewer.server import ViewServer
    from chunkstore.viewer.shelf import Choice, Shelf

    shelf = Shelf(dataset.url, storage_options=dataset.storage_options, **dataset.reading)
    choice = Choice(dataset.split, dataset.version, dataset.view)
    # What cannot be opened should fail here, not in the browser.
    shelf.describe(choice)
    try:
        server = ViewServer(shelf, DEFAULT_PORT if port is None else port)
    except OSError as error:
        if port is not None:
            raise cs.ChunkstoreError(f"Cannot use port {port}: {error.strerror}. Try --port 0.") from error
        server = ViewServer(shelf)
    with server, suppress(KeyboardInterrupt):
        address = server.url + choice.fragment()
        say(address)
        flush()
        tell("Open that address in a browser. Ctrl-C stops the server.")
        if browser is None:
            browser = sys.stdout.isatty()
        if browser:
            _open_in_browser(server.url_for_one_visit() + choice.fragment())
        threading.Thread(target=prepare_for_conditions, daemon=True).start()
        server.serve_forever()


def _open_in_browser(address: str) -> None:
    import webbrowser

    # With no screen, webbrowser would start a text browser in this terminal.
    if sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
