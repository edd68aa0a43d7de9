"""Finds the samples that have some words in their id, their text or a caption in their JSON.

A search is for looking around, so a value that cannot be decoded has no words and fails nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import msgspec
import numpy as np

from chunkstore.codecs.decoding import Decoder
from chunkstore.codecs.kinds import format_of, is_document, is_text, type_of_field
from chunkstore.errors import UsageError
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.rows import Ints
from chunkstore.read.passes import cut_batches, read_ahead
from chunkstore.read.selection import Selection

CAPTION_WORDS = ("caption", "txt", "text", "transcript", "sentence", "question", "prompt", "title")
"""The names of the fields, and of the JSON keys, that may hold a caption; the likeliest first."""

_Captions = msgspec.defstruct("_Captions", [(key, str, "") for key in CAPTION_WORDS], gc=False)
_CAPTION_DECODER: msgspec.json.Decoder[Any] = msgspec.json.Decoder(_Captions)


def with_words(selection: Selection, words: Sequence[str], is_abandoned: Callable[[], bool]) -> Selection:
    """The samples that have each of the words, in any case."""
    snapshot = selection.snapshot.for_one_pass()
    fields = [KEY_FIELD, *(each for each in snapshot.manifest.schema if is_text(each) or is_document(each))]
    folded_words = [word.casefold() for word in words]

    def matches_among(positions: Ints) -> Ints:
        columns = map(_texts, fields, snapshot.columns(positions, fields))
        texts = ["\n".join(parts).casefold() for parts in zip(*columns, strict=True)]
        places: Sequence[int] = range(len(texts))
        for word in folded_words:
            places = [place for place in places if word in texts[place]]
        return positions[np.array(places, np.int64)]

    found = [np.empty(0, np.int64)]
    batches = cut_batches(snapshot, selection.rows, fields)
    results: Any = read_ahead(matches_among, batches, snapshot.remote)
    with closing(results):
        for matches in results:
            if is_abandoned():
                raise UsageError("The search was cancelled.")
            found.append(matches)
    return selection.but(rows=np.concatenate(found))


def captions_in(document: Any) -> list[str]:
    """The likeliest first."""
    if not isinstance(document, dict):
        return []
    values = map(document.get, CAPTION_WORDS)
    return [value for value in values if isinstance(value, str) and value.strip()]


def _texts(field: Field, values: list[Any]) -> list[str]:
    text_of = _text_reader(field)
    return ["" if value is None else text_of(value) for value in values]


def _text_reader(field: Field) -> Callable[[Any], str]:
    if not type_of_field(field).is_bytes:
        return _text_of_decoded
    decode = Decoder().for_field(field.name)
    assert decode is not None

    def of_any(data: bytes) -> str:
        with suppress(ValueError):
            return _text_of_decoded(decode(data))
        return ""

    def of_text(data: bytes) -> str:
        return str(data, "utf-8", "replace")

    def of_json(data: bytes) -> str:
        try:
            return "\n".join(msgspec.structs.astuple(_CAPTION_DECODER.decode(data)))
        except (msgspec.DecodeError, ValueError, RecursionError):
            # The general decoder is several times slower, but takes NaN, a BOM and values of any type.
            return of_any(data)

    if field.name.lower().endswith(".gz"):
        return of_any
    return {"text": of_text, "json": of_json}.get(format_of(field) or "", of_any)


def _text_of_decoded(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, dict):
        return ""
    # A caption may also be a list of captions, and a title a number.
    parts = [value[key] for key in CAPTION_WORDS if value.get(key) is not None]
    with suppress(RecursionError):
        return "\n".join(map(str, parts))
    return ""
