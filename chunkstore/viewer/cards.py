"""A card for each sample in the grid, made of the few fields that tell most about it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.codecs.extensions import inner_extension
from chunkstore.codecs.kinds import STR, is_document, type_of_field
from chunkstore.codecs.media import IMAGE_EXTENSIONS
from chunkstore.display.previews import (
    Preview,
    playable_type,
    read_ids,
    read_previews,
    shown_id,
)
from chunkstore.display.text import printable, shortened, shortened_id
from chunkstore.display.thumbnails import holds_pixels
from chunkstore.errors import CorruptionError
from chunkstore.format.manifest import Field
from chunkstore.progress import size_text
from chunkstore.read.selection import Selection
from chunkstore.threads import ordered_map
from chunkstore.viewer.columns import PageColumn, cells_of
from chunkstore.viewer.details import THREADS, chat_of, class_name, links_to
from chunkstore.viewer.id_lists import fits_a_line
from chunkstore.viewer.messages import for_page
from chunkstore.viewer.overviews import Wording
from chunkstore.viewer.words import CAPTION_WORDS, captions_in

_CARD_READ = 256 << 10
_PREFETCH = 64 << 20
_CAPTION_LENGTH = 400
_TURNS = 4
_FIELDS_IN_ROLE = {"picture": 12, "media": 12, "label": 3, "caption": 3, "other": 4}
"""Pictures and media cost only their sizes, and a dataset may have them under many extensions."""

_LABEL_WORDS = frozenset({"cls", "label", "class", "cls2", "target"})
_PICTURE_WORDS = frozenset({"image", "img", "photo", "picture", "rgb"})
_MEDIA_WORDS = frozenset({"audio", "speech", "sound", "video", "clip"})
_ANNOTATION_WORDS = frozenset({"mask", "seg", "segmentation", "depth", "normal", "label", "labels", "alpha"})
_IDENTIFIER_WORDS = frozenset({"id", "uid", "uuid", "key", "url", "path", "file", "hash", "md5", "sha256"})
_FEATURE_WORDS = frozenset({"emb", "embedding", "embeddings", "features", "latent", "logits", "tokens"})


class Chosen(NamedTuple):
    """The fields that the user wants on the cards, in place of a guess."""

    picture: Field | None = None
    caption: Field | None = None


def cards(
    ds: Dataset, indexes: range, chosen: Chosen, columns: Sequence[PageColumn] = ()
) -> list[dict[str, Any]]:
    selection = selection_of(ds)
    roles = _card_fields(selection.fields, chosen)
    shown = [(role, field) for role, fields in roles.items() for field in fields]
    reads: list[Any] = [partial(read_ids, selection), *(partial(_read_column, ds, *each) for each in shown)]
    keys, *fields = ordered_map(lambda read: read(indexes), reads, THREADS)
    links = links_to(selection, indexes, keys)
    made = []
    for index, key, link, *previews in zip(indexes, keys, links, *fields, strict=True):
        card = {"position": index, "id": shortened_id(shown_id(key), 300), "link": link}
        card["markable"] = fits_a_line(key)
        for (role, field), preview in zip(shown, previews, strict=True):
            if preview:
                _add(card, ds, role, field.name, preview)
        made.append(card)
    page = selection.but(rows=selection.rows[indexes.start : indexes.stop])
    for column in columns:
        for card, link in zip(made, _links_by_value(page, column), strict=True):
            card.setdefault("values", []).append(link | {"name": column.name})
    labelling = {card.get("label_field") for card in made}
    for field in (own for own in roles["label"] if own.name in labelling):
        for card, link in zip(made, _links_by_value(page, PageColumn(field)), strict=True):
            if card.get("label_field") == field.name:
                card["label_narrow"] = link["narrow"]
    return made


def _links_by_value(page: Selection, column: PageColumn) -> list[dict[str, Any]]:
    wording = Wording(page, column)
    return list(map(wording.link, wording.choices(cells_of(page, column))))


def _card_fields(fields: Sequence[Field], chosen: Chosen) -> dict[str, list[Field]]:
    """By role, the most promising first."""
    roles: dict[str, list[Field]] = {role: [] for role in _FIELDS_IN_ROLE}
    for field in sorted(fields, key=_promise):
        roles[_role(field)].append(field)
    if chosen.picture:
        roles["picture"] = []
        roles["media"] = [chosen.picture]
    if chosen.caption:
        roles["caption"] = [chosen.caption]
    # A sample that has no picture shows these, and a document may hold a caption or a conversation.
    roles["other"].sort(key=lambda field: not is_document(field))
    return {role: own[: _FIELDS_IN_ROLE[role]] for role, own in roles.items()}


def _words(field: Field) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", field.name.lower()))


def _promise(field: Field) -> tuple[Any, ...]:
    """Less is better: by its name, and then by how common it is."""
    words = _words(field)
    is_aside = bool(words & (_ANNOTATION_WORDS | _IDENTIFIER_WORDS))
    is_matrix = type_of_field(field).has_shapes and field.dtype != "uint8"
    caption_rank = min(
        map(CAPTION_WORDS.index, words.intersection(CAPTION_WORDS)), default=len(CAPTION_WORDS)
    )
    return is_aside, not words & _PICTURE_WORDS, is_matrix, caption_rank, -field.length


def _role(field: Field) -> str:
    """What a field is to a card, as far as its name and type tell."""
    words = _words(field)
    last = inner_extension(field.name)
    own = type_of_field(field)
    if own.media:
        return "picture" if own.media == "image" else "media"
    if own.is_bytes and (last in IMAGE_EXTENSIONS or last in _PICTURE_WORDS):
        return "picture"
    if own.has_shapes and not words & _FEATURE_WORDS:
        bounds = (field.min_shape or (), field.max_shape or ())
        if all(holds_pixels(field.dtype, shape) for shape in bounds):
            return "picture"
    if playable_type(field) or (own.is_bytes and last in _MEDIA_WORDS):
        return "media"
    if last in _LABEL_WORDS:
        return "label"
    is_text = own == STR or last in CAPTION_WORDS
    return "caption" if is_text and not words & _IDENTIFIER_WORDS else "other"


def _read_column(ds: Dataset, role: str, field: Field, indexes: range) -> list[Preview | None]:
    if role == "picture" or (role == "media" and _role(field) == "picture"):
        return _pictures(ds, field.name, indexes)
    return read_previews(selection_of(ds), field.name, indexes, _CARD_READ)


def _pictures(ds: Dataset, name: str, indexes: range) -> list[Preview | None]:
    """Which samples have this picture. The browser asks for each thumbnail by itself."""
    try:
        sizes = ds.field(name).sizes(np.arange(indexes.start, indexes.stop))
    except CorruptionError as error:
        return [Preview("error", 0, str(error))] * len(indexes)
    if 0 < sizes.clip(0).sum() <= _PREFETCH:
        # A few large requests now spare one for each thumbnail, which is also where damage gets shown.
        with suppress(CorruptionError):
            ds.select(name).prefetch(indexes)
    return [None if size < 0 else Preview("image", size) for size in sizes.tolist()]


def _add(card: dict[str, Any], ds: Dataset, role: str, name: str, preview: Preview) -> None:
    """The first value for each place on the card keeps it."""
    inner_captions = captions_in(preview.value)
    if preview.kind == "text" and not preview.text.strip():
        return
    if preview.kind == "error":
        card.setdefault("error", for_page(preview.text))
    elif preview.kind in ("image", "audio", "video") and _may_be_drawn(ds, role, name):
        card.setdefault("visual", {"kind": preview.kind, "field": ds.field_names.index(name)})
        if preview.kind != "image":
            card.setdefault("others", []).append(
                [printable(name), f"{preview.kind}, {size_text(preview.size)}"]
            )
    elif role == "label" and "label" not in card and preview.kind not in ("image", "bytes"):
        card["label"] = class_name(ds, name, preview) or preview.line(60)
        card["label_field"] = name
    elif chat_of(preview) and "chat" not in card:
        card["chat"] = [[role, shortened(text, _CAPTION_LENGTH)] for role, text in chat_of(preview)[:_TURNS]]
    elif inner_captions and "caption" not in card:
        card["caption"] = printable(shortened(" ".join(inner_captions[0].split()), _CAPTION_LENGTH))
    elif role == "caption" and "caption" not in card:
        card["caption"] = preview.line(_CAPTION_LENGTH)
    elif card.get("visual", {}).get("kind") != "image":
        card.setdefault("others", []).append([printable(name), preview.line(120)])


def _may_be_drawn(ds: Dataset, role: str, name: str) -> bool:
    if role == "other":
        return not _words(selection_of(ds).stored_field(name)) & _FEATURE_WORDS
    return role in ("picture", "media", "label")
