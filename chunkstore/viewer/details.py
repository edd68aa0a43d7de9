"""One sample: the address that leads to it, and what the page says of its fields."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.codecs.labels import class_names
from chunkstore.display.chats import turns_of
from chunkstore.display.previews import (
    FIRST_NUMBERS,
    MAX_NUMBERS,
    MAX_TEXT,
    Preview,
    decode_failure,
    read_ids,
    read_previews,
    shown_id,
    with_range,
)
from chunkstore.display.text import printable, shortened, shortened_id
from chunkstore.display.thumbnails import may_be_stretched, open_picture, render_large
from chunkstore.errors import UnknownKeyError
from chunkstore.progress import size_text
from chunkstore.read.selection import Selection
from chunkstore.threads import ordered_map
from chunkstore.viewer.id_lists import fits_a_line
from chunkstore.viewer.messages import for_page

THREADS = 8
_MAX_MATCHES = 100
_UNQUOTED = string.punctuation.replace("%", " ")


def links_to(
    selection: Selection, indexes: Sequence[int], keys: Sequence[str | None]
) -> list[dict[str, Any]]:
    """What goes into the page's address for each sample. A position would not outlast a delete.

    The id is quoted, since it need not be UTF-8. The row number tells apart samples that share an id.
    """
    numbers = selection.snapshot.numbers_of(selection.positions_at(np.asarray(indexes, np.int64)))
    links: list[dict[str, Any]] = []
    for index, key, number in zip(indexes, keys, numbers.tolist(), strict=True):
        if key is None:
            links.append({"sample": index})
        else:
            links.append({"id": quote(key, _UNQUOTED, errors="surrogateescape"), "row": number})
    return links


def follow_link(ds: Dataset, quoted_key: str, row_number: int | None) -> int:
    key = unquote(quoted_key, errors="surrogateescape")
    indexes = ds.indices_of(key)
    if not indexes:
        raise _no_such_id(ds, key)
    selection = selection_of(ds)
    numbers = selection.snapshot.numbers_of(selection.positions_at(np.array(indexes))).tolist()
    return indexes[numbers.index(row_number)] if row_number in numbers else indexes[0]


def find(ds: Dataset, text: str) -> dict[str, Any]:
    """The samples with this id, or else the one at this position, written as `#17` or `#-1`."""
    for key in (text, text.strip()):
        indexes = ds.indices_of(key)
        if indexes:
            return {"positions": indexes[:_MAX_MATCHES], "count": len(indexes)}
    number = re.fullmatch(r"(#?) *(-?[0-9]{1,19})", text.strip().replace(",", ""))
    if number is None:
        raise _no_such_id(ds, text)
    position = int(number[2])
    if not number[1]:
        raise UnknownKeyError(f"{_no_such_id(ds, text)} For a position, type #{position}.")
    if not -len(ds) <= position < len(ds):
        raise UnknownKeyError(f"No sample has the id {text!r}, and there are only {len(ds):,} positions.")
    return {"positions": [position % len(ds)], "count": 1}


def _no_such_id(ds: Dataset, key: str) -> UnknownKeyError:
    among = "" if selection_of(ds).is_whole else ", among those that are shown"
    return UnknownKeyError(f"No sample has the id {shortened_id(key, 200)!r}{among}.")


def describe_sample(ds: Dataset, index: int) -> dict[str, Any]:
    selection = selection_of(ds)
    fields = ordered_map(partial(_describe, ds, index), range(len(selection.fields)), THREADS)
    (key,) = read_ids(selection, [index])
    (link,) = links_to(selection, [index], [key])
    described = {"position": index, "id": shown_id(key), "link": link, "fields": list(filter(None, fields))}
    return described | {"markable": fits_a_line(key)}


def _describe(ds: Dataset, index: int, number: int) -> dict[str, Any] | None:
    name = ds.field_names[number]
    (preview,) = read_previews(selection_of(ds), name, [index])
    if preview is None:
        return None
    is_image_file = preview.kind == "image" and isinstance(preview.value, bytes)
    if is_image_file and may_be_stretched(open_picture(preview.value)):
        try:
            preview = with_range(preview, render_large(preview.value))
        except Exception as error:  # Pillow raises all sorts.
            preview = Preview("error", preview.size, decode_failure(name, error))
    described = {
        "field": number,
        "name": printable(name),
        "kind": preview.kind,
        "size": size_text(preview.size) if preview.size or preview.kind != "error" else "",
        "text": for_page(preview.text) if preview.kind == "error" else preview.text,
        "chat": chat_of(preview),
        "note": class_name(ds, name, preview) or preview.note,
    }
    if isinstance(preview.value, np.ndarray) and preview.value.size <= MAX_NUMBERS:
        is_all_shown = preview.text and preview.value.size <= FIRST_NUMBERS
        if not is_all_shown:
            described["numbers"] = preview.value.size
    return described


def chat_of(preview: Preview) -> list[tuple[str, str]]:
    """Each turn's role and text, if the value is a conversation of a size that can be shown."""
    if preview.kind != "json" or preview.size > 10 * MAX_TEXT:
        return []
    turns = turns_of(preview.value)
    return [(printable(shortened(role, 60)), printable(text, keep="\n\t")) for role, text in turns]


def class_name(ds: Dataset, name: str, preview: Preview) -> str:
    """The name that the dataset's attrs give to a label, if any."""
    if not isinstance(preview.value, int | np.integer):
        return ""
    classes = class_names(ds.attrs, name, selection_of(ds).snapshot.manifest.fields)
    if not classes or not 0 <= preview.value < len(classes):
        return ""
    return printable(shortened(str(classes[preview.value]), 60))
