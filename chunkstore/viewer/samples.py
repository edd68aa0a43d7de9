"""What the page says about samples: a card for each in the grid, and every field of the open one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from chunkstore.api.dataset import Dataset
from chunkstore.api.fields import FieldInfo
from chunkstore.display.previews import (
    IMAGE_EXTENSIONS,
    Preview,
    extension,
    media_type,
    read_ids,
    read_previews,
)
from chunkstore.display.text import printable, shortened, size_text
from chunkstore.display.thumbnails import holds_pixels
from chunkstore.errors import CorruptionError, UnknownKeyError

_CARD_READ = 256 << 10
_PREFETCH = 64 << 20
_CAPTION_LENGTH = 400
_MAX_MATCHES = 100
_FIELDS_A_ROLE = 3
_THREADS = 8

_PICTURE_NAMES = IMAGE_EXTENSIONS | {"image", "img", "photo", "picture"}
_CAPTION_NAMES = ("caption", "txt", "text", "transcript", "title")
_LABEL_NAMES = ("cls", "label", "class", "cls2", "target")


def _role(ds: Dataset, name: str, info: FieldInfo) -> str:
    """What a field is to a card, as far as its name and type tell."""
    last = extension(name.removesuffix(".gz"))
    if info.kind == "bytes" and last in _PICTURE_NAMES:
        return "picture"
    if info.kind == "array" and all(
        holds_pixels(info.dtype, shape or ()) for shape in (info.min_shape, info.max_shape)
    ):
        return "picture"
    if media_type(ds, name):
        return "media"
    if last in _LABEL_NAMES:
        return "label"
    return "caption" if last in _CAPTION_NAMES or info.kind == "str" else "other"


def _card_fields(ds: Dataset) -> dict[str, list[str]]:
    """The few fields that cards are made of, by role: the best named and most common first."""
    roles: dict[str, list[str]] = {role: [] for role in ("picture", "media", "label", "caption", "other")}
    fields = ds.fields
    for name in sorted(ds.field_names, key=lambda n: (extension(n) not in _CAPTION_NAMES, -fields[n].length)):
        roles[_role(ds, name, fields[name])].append(name)
    if roles["picture"]:
        # Beside a picture, other fields matter only if they may hold its caption.
        objects = [name for name in roles["other"] if "json" in (fields[name].kind, extension(name))]
        roles["other"] = [] if roles["caption"] else objects
    return {role: names[:_FIELDS_A_ROLE] for role, names in roles.items()}


def cards(ds: Dataset, rows: range) -> list[dict[str, Any]]:
    roles = _card_fields(ds)
    with ThreadPoolExecutor(_THREADS) as pool:
        ids = pool.submit(read_ids, ds, rows)
        reads = {
            name: pool.submit(_pictures if role == "picture" else _card_values, ds, name, rows)
            for role, names in roles.items()
            for name in names
        }
    columns = {name: read.result() for name, read in reads.items()}
    made = []
    for index, key in enumerate(ids.result()):
        found = {
            role: [(name, preview) for name in names if (preview := columns[name][index])]
            for role, names in roles.items()
        }
        made.append({"position": rows[index], "id": shortened(key, 300), **_card(ds, found)})
    return made


def _card_values(ds: Dataset, name: str, rows: range) -> list[Preview | None]:
    return read_previews(ds, name, rows, _CARD_READ)


def _pictures(ds: Dataset, name: str, rows: range) -> list[Preview | None]:
    """Which samples have this picture. The browser asks for each thumbnail by itself."""
    try:
        sizes = ds.field(name).sizes(np.arange(rows.start, rows.stop))
    except CorruptionError as error:
        return [Preview("error", 0, printable(str(error)))] * len(rows)
    if sizes.sum() <= _PREFETCH:
        # A few large requests now spare one for each thumbnail, which is also where damage gets shown.
        with suppress(CorruptionError):
            ds.select(name).prefetch(rows)
    return [None if size < 0 else Preview("image", size) for size in sizes.tolist()]


def _card(ds: Dataset, found: dict[str, list[tuple[str, Preview]]]) -> dict[str, Any]:
    card: dict[str, Any] = {}
    for role, values in found.items():
        for name, preview in values:
            if preview.kind == "error":
                card.setdefault("error", preview.text)
            elif role in ("picture", "media"):
                card.setdefault("visual", {"kind": preview.kind, "field": ds.field_names.index(name)})
            elif role == "label":
                card.setdefault("label", _class_name(ds, name, preview) or preview.line(60))
            elif role == "caption":
                card.setdefault("caption", preview.line(_CAPTION_LENGTH))
            elif (caption := _inner_caption(preview.value)) and "caption" not in card:
                card["caption"] = printable(shortened(" ".join(caption.split()), _CAPTION_LENGTH))
            elif "visual" not in card:
                card.setdefault("others", []).append([printable(name), preview.line(120)])
    return card


def _inner_caption(value: Any) -> str | None:
    if isinstance(value, dict):
        return next((value[key] for key in _CAPTION_NAMES if isinstance(value.get(key), str)), None)
    return None


def _class_name(ds: Dataset, name: str, preview: Preview) -> str:
    classes, index = ds.attrs.get("classes"), preview.value
    if name not in ("cls", "label") or not isinstance(classes, list | tuple):
        return ""
    if not isinstance(index, int | np.integer) or not 0 <= index < len(classes):
        return ""
    return printable(shortened(str(classes[index]), 60))


def details(ds: Dataset, position: int) -> dict[str, Any]:
    def describe(number: int, name: str) -> dict[str, Any] | None:
        [preview] = read_previews(ds, name, [position])
        if preview is None:
            return None
        return {
            "field": number,
            "name": printable(name),
            "kind": preview.kind,
            "size": size_text(preview.size),
            "text": preview.text,
            "note": _class_name(ds, name, preview) or preview.note,
        }

    with ThreadPoolExecutor(_THREADS) as pool:
        fields = pool.map(describe, range(len(ds.field_names)), ds.field_names)
        return {"position": position, "id": read_ids(ds, [position])[0], "fields": [f for f in fields if f]}


def find(ds: Dataset, text: str) -> dict[str, Any]:
    """The samples with this id, or else the one at this position, written as `17`, `#17` or `-1`."""
    for key in (text, text.strip()):
        if key in ds:
            positions: Sequence[int] = ds.indices_of(key)
            return {"positions": [int(p) for p in positions[:_MAX_MATCHES]], "count": len(positions)}
    number = re.fullmatch(r"#?(-?[0-9]{1,19})", text.strip().replace(",", ""))
    if number is None:
        raise UnknownKeyError(f"No sample has the id {shortened(text, 200)!r}.")
    if not -len(ds) <= int(number[1]) < len(ds):
        raise UnknownKeyError(f"No sample has the id {text!r}, and there are only {len(ds):,} positions.")
    return {"positions": [int(number[1]) % len(ds)], "count": 1}
