"""What each address answers. Stored bytes are never served as a document."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl, quote

import msgspec
import numpy as np

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.api.writer import positions_in
from chunkstore.codecs.kinds import type_of_field
from chunkstore.codecs.media import SIGNATURE_BYTES, sniff
from chunkstore.display import previews
from chunkstore.display.text import printable
from chunkstore.display.thumbnails import Picture, render, render_large
from chunkstore.errors import ConflictError, DecodeError, UnknownKeyError, UsageError
from chunkstore.format.manifest import Field
from chunkstore.progress import size_text
from chunkstore.viewer import details, filters
from chunkstore.viewer.attachments import Attachment, attachment_of
from chunkstore.viewer.cards import Chosen, cards
from chunkstore.viewer.columns import PageColumn, column_named
from chunkstore.viewer.id_lists import id_file, with_marked
from chunkstore.viewer.listings import Narrowing, in_order, narrowed
from chunkstore.viewer.messages import for_page
from chunkstore.viewer.overviews import Wording, overviews
from chunkstore.viewer.shelf import Choice, Shelf

T = TypeVar("T")

MAX_PAGE = 200
MAX_SHOWN_COLUMNS = 12
THUMBNAIL_SIDE = 360

_NAMED = 5
_RowNumber = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_STATIC_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@dataclass(frozen=True)
class Answer:
    media_type: str
    body: bytes | Attachment | Iterator[dict[str, Any]]
    """Records go out as JSON Lines, each when it is ready."""
    status: int = HTTPStatus.OK
    headers: dict[str, str] = field(default_factory=dict)


def json_answer(content: Any, status: int = HTTPStatus.OK) -> Answer:
    return Answer("application/json", json.dumps(content).encode(), status)


class Query:
    """A request's parameters, checked. Fields go by number, since a name need not survive a URL."""

    def __init__(self, shelf: Shelf, text: str, is_abandoned: Callable[[], bool]) -> None:
        self.shelf = shelf
        self.values = dict(parse_qsl(text, errors="surrogateescape"))
        self.is_abandoned = is_abandoned

    def number(self, name: str, end: int = 1 << 63) -> int:
        text = self.values.get(name, "")
        if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= end:
            raise UsageError(f"There is no {name} {text!r}.")
        return int(text)

    def optional_number(self, name: str) -> int | None:
        return self.number(name) if name in self.values else None

    def choice(self) -> Choice:
        return Choice(self.values.get("split"), self.optional_number("version"), self.values.get("view"))

    def dataset(self) -> Dataset:
        return self.shelf.opened(self.values.get("dataset", ""))

    def index(self) -> int:
        if "id" in self.values:
            return details.follow_link(self.dataset(), self.values["id"], self.optional_number("row"))
        return self.number("position", len(self.dataset()))

    def field(self, name: str = "field") -> Field:
        fields = selection_of(self.dataset()).fields
        return fields[self.number(name, len(fields))]

    def column(self, name: str) -> PageColumn:
        return column_named(selection_of(self.dataset()), self.shelf.columns(self.dataset()), name)

    def record(self, name: str, kind: type[T], default: str = "") -> T:
        try:
            return msgspec.convert(json.loads(self.values.get(name, default)), kind)
        except (ValueError, RecursionError):
            raise UsageError(f"The address has a wrong {name!r}. Remove it.") from None

    def preview(self) -> previews.Preview:
        name = self.field().name
        (preview,) = previews.read_previews(selection_of(self.dataset()), name, [self.index()])
        if preview is None:
            raise UnknownKeyError(f"This sample has no {name}.")
        if preview.kind == "error":
            raise DecodeError(preview.text)
        return preview


Route = Callable[[Query], Answer]


def all_routes() -> dict[str, Route]:
    routes: dict[str, Route] = {
        "/api/dataset": lambda query: json_answer(query.shelf.describe(query.choice())),
        "/api/versions": lambda query: json_answer(query.shelf.versions(query.choice().split)),
        "/api/filter": _filter,
        "/api/narrow": _narrow,
        "/api/sort": _sort,
        "/api/columns": lambda query: json_answer(list(query.shelf.columns(query.dataset()))),
        "/api/overview": _overview,
        "/api/ids": lambda query: Answer("application/octet-stream", id_file(selection_of(query.dataset()))),
        "/api/marked": _marked,
        "/api/deletable": _deletable,
        "/api/page": _page,
        "/api/find": lambda query: json_answer(details.find(query.dataset(), query.values.get("text", ""))),
        "/api/sample": _sample,
        "/api/numbers": _numbers,
        "/thumbnail": lambda query: _picture(query, partial(render, side=THUMBNAIL_SIDE)),
        "/picture": lambda query: _picture(query, render_large),
        "/media": _media,
        "/download": _download,
    }
    for file in (files("chunkstore.viewer") / "static").iterdir():
        media_type = _STATIC_TYPES.get(file.name.rpartition(".")[2])
        if media_type:
            path = f"/{file.name}".removesuffix("index.html")
            routes[path] = _always(Answer(f"{media_type}; charset=utf-8", file.read_bytes()))
    return routes


def _always(answer: Answer) -> Route:
    return lambda query: answer


def _filter(query: Query) -> Answer:
    text = query.values.get("text", "")
    matches = filters.search(query.dataset(), text, query.is_abandoned, query.optional_number("first"))
    unreadable = matches.unreadable
    some = range(min(len(unreadable), _NAMED))
    keys = previews.read_ids(unreadable, some)
    links = details.links_to(unreadable, some, keys)
    named = [{"id": previews.shown_id(key), "link": link} for key, link in zip(keys, links, strict=True)]
    facts: dict[str, Any] = {"is_condition": matches.is_condition, "is_partial": matches.is_partial}
    facts |= {"unreadable": len(unreadable), "named": named}
    return json_answer(query.shelf.keep(matches.samples) | facts)


def _narrow(query: Query) -> Answer:
    view = selection_of(query.dataset())
    narrowing = query.record("narrow", Narrowing)
    column = query.column(narrowing.column)
    found = narrowed(view, column, narrowing, query.is_abandoned)
    text = f"{column.name}: {Wording(view, column).of(narrowing)}"
    return json_answer(query.shelf.keep(Dataset(found)) | {"text": text})


def _sort(query: Query) -> Answer:
    column = query.column(query.values.get("column", ""))
    view = in_order(selection_of(query.dataset()), column, "descending" in query.values, query.is_abandoned)
    return json_answer(query.shelf.keep(Dataset(view)))


def _marked(query: Query) -> Answer:
    """Marks come in groups that fit an address, and each is added to the view of the `earlier` ones."""
    earlier = (
        query.shelf.opened(query.values["earlier"]) if "earlier" in query.values else query.dataset()[:0]
    )
    view, absent = with_marked(selection_of(earlier), query.record("rows", list[_RowNumber]))
    return json_answer(query.shelf.keep(Dataset(view)) | {"absent": absent})


def _deletable(query: Query) -> Answer:
    ds = query.dataset()
    newest = selection_of(ds.latest()).snapshot
    try:
        positions_in(selection_of(ds), newest)
    except ConflictError as error:
        return json_answer({"obstacle": for_page(str(error)), "newest": newest.manifest.version})
    return json_answer({})


def _overview(query: Query) -> Answer:
    column = query.column(query.values.get("column", ""))
    return Answer("application/jsonl", overviews(selection_of(query.dataset()), column))


def _sample(query: Query) -> Answer:
    return json_answer(details.describe_sample(query.dataset(), query.index()))


def _page(query: Query) -> Answer:
    ds = query.dataset()
    start = query.number("start")
    indexes = range(len(ds))[start : start + query.number("count", MAX_PAGE + 1)]
    chosen = Chosen(**{role: query.field(role) for role in Chosen._fields if role in query.values})
    columns = list(map(query.column, query.record("show", list[str], "[]")[:MAX_SHOWN_COLUMNS]))
    return json_answer(cards(ds, indexes, chosen, columns))


def _numbers(query: Query) -> Answer:
    array = query.preview().value
    if not isinstance(array, np.ndarray):
        raise UsageError(f"{query.field().name} is not an array that can be listed. Download it.")
    return json_answer({"text": previews.numbers_text(array, previews.MAX_NUMBERS)})


def _picture(query: Query, draw: Callable[[Any], Picture]) -> Answer:
    name = query.field().name
    preview = query.preview()
    if preview.kind != "image":
        raise DecodeError(f"Cannot show {name} ({size_text(preview.size)}) as an image.")
    try:
        picture = draw(preview.value)
    except Exception as error:  # Pillow raises all sorts.
        raise DecodeError(previews.decode_failure(name, error)) from error
    # The address holds the dataset's token, so its content never changes.
    return Answer(picture.media_type, picture.data, headers={"Cache-Control": "private, max-age=3600"})


def _media(query: Query) -> Answer:
    field = query.field()
    if field.name.lower().endswith(".gz") and isinstance(plain := query.preview().value, bytes):
        attachment = Attachment(plain)
    else:
        attachment = attachment_of(query.dataset(), query.index(), field.name)
    found = previews.playable_type(field) or sniff(
        b"".join(attachment.pieces(0, SIGNATURE_BYTES)), shown=True
    )
    if found is None or found.medium == "image" or not type_of_field(field).is_bytes:
        raise UsageError(f"{field.name} is neither sound nor video.")
    return Answer(found.media_type, attachment)


def _download(query: Query) -> Answer:
    ds = query.dataset()
    index = query.index()
    name = query.field().name
    attachment = attachment_of(ds, index, name)
    (key,) = previews.read_ids(selection_of(ds), [index])
    stem = previews.shown_id(key).rpartition("/")[2][:100]
    file_name = quote(f"{stem}.{printable(name)[-100:]}{attachment.suffix}", safe="")
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{file_name}"}
    return Answer("application/octet-stream", attachment, headers=headers)
