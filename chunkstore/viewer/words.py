"""Finds the samples that have some words in their id, their text, a caption in their JSON, or their class.

A search is for looking around, so a value that cannot be decoded has no words and fails nothing.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np

from chunkstore.codecs.decoding import Decoder
from chunkstore.codecs.kinds import format_of, is_document, is_text, type_of_field
from chunkstore.codecs.labels import class_names
from chunkstore.display.chats import CHAT_KEYS, turns_of
from chunkstore.errors import UsageError
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.rows import Ints
from chunkstore.read.passes import cut_batches, read_ahead
from chunkstore.read.selection import Selection

CAPTION_WORDS = ("caption", "txt", "text", "transcript", "sentence", "question", "prompt", "title")
"""The names of the fields, and of the JSON keys, that may hold a caption; the likeliest first."""

_Captions = msgspec.defstruct("_Captions", [(key, str, "") for key in (*CAPTION_WORDS, *CHAT_KEYS)], gc=False)
_CAPTION_DECODER: msgspec.json.Decoder[Any] = msgspec.json.Decoder(_Captions)
_NOT_PLAIN = (msgspec.DecodeError, ValueError, RecursionError)

_UNSPACED = (
    r"\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7af\uf900-\ufaff\uff66-\uffdc\U00020000-\U0003ffff"
)
"""The scripts in which no space ends a word, from Thai to Chinese, Japanese and Korean."""
_MARKS = r"\u0300-\u036f\u0900-\u0963\u0971-\u0dff"
"""Accents and the vowels of Indic scripts, which are parts of words though not letters to Python."""
_LETTER = re.compile(rf"(?:[^\W_{_UNSPACED}]|[{_MARKS}])")


def with_words(selection: Selection, words: Sequence[str], is_abandoned: Callable[[], bool]) -> Selection:
    """The samples that have each of the words, whole and in any case."""
    snapshot = selection.snapshot.for_one_pass()
    fields = [KEY_FIELD, *(each for each in snapshot.manifest.schema if is_text(each) or is_document(each))]
    readers = [partial(_texts_of_field, field, _text_reader(field)) for field in fields]
    attrs = snapshot.attrs
    for field in snapshot.manifest.schema:
        names = class_names(attrs, field.name, snapshot.manifest.fields)
        if names and field not in fields:
            fields.append(field)
            readers.append(partial(_texts, partial(_class_name, names)))
    patterns = {word: _as_a_whole(word) for word in map(str.casefold, words)}

    def matches_among(positions: Ints) -> Ints:
        columns = map(operator.call, readers, snapshot.columns(positions, fields))
        texts = list(map(str.casefold, map("\n".join, zip(*columns, strict=True))))
        places: Sequence[int] = range(len(texts))
        for word, pattern in patterns.items():
            places = [place for place in places if word in texts[place] and pattern.search(texts[place])]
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


def _as_a_whole(word: str) -> re.Pattern[str]:
    before = f"(?<!{_LETTER.pattern})" if _LETTER.match(word[0]) else ""
    after = f"(?!{_LETTER.pattern})" if _LETTER.match(word[-1]) else ""
    return re.compile(before + re.escape(word) + after)


def _class_name(names: list[Any], label: Any) -> str:
    with suppress(ValueError, TypeError, OverflowError):
        return str(names[int(label)]) if 0 <= int(label) < len(names) else ""
    return ""


def _texts(text_of: Callable[[Any], str], values: list[Any]) -> list[str]:
    return ["" if value is None else text_of(value) for value in values]


def _texts_of_field(field: Field, text_of: Callable[[Any], str], values: list[Any]) -> list[str]:
    """`_texts`, with no call of Python's for each value in the usual batches: all text, or all plain JSON."""
    kinds = set(map(type, values))
    if kinds == {str}:
        return values
    if kinds == {bytes} and _is_plain_json(field):
        with suppress(*_NOT_PLAIN):
            return list(map("\n".join, map(msgspec.structs.astuple, map(_CAPTION_DECODER.decode, values))))
    return _texts(text_of, values)


def _is_plain_json(field: Field) -> bool:
    return (
        type_of_field(field).is_bytes
        and format_of(field) == "json"
        and not field.name.lower().endswith(".gz")
    )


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
        except _NOT_PLAIN:
            # The general decoder is several times slower, but takes NaN, a BOM and values of any type.
            return of_any(data)

    if field.name.lower().endswith(".gz"):
        return of_any
    return {"text": of_text, "json": of_json}.get(format_of(field) or "", of_any)


def _text_of_decoded(value: Any) -> str:
    if isinstance(value, str):
        return value
    parts = [turn.text for turn in turns_of(value)]
    if isinstance(value, dict):
        # A caption may also be a list of captions, and a title a number.
        parts += [value[key] for key in CAPTION_WORDS if value.get(key) is not None]
    with suppress(RecursionError):
        return "\n".join(map(str, parts))
    return ""
