"""`TextCells`: the cells of delimited text, which are numbers only if a whole column plainly is."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.codecs.extensions import format_of_name
from chunkstore.codecs.kinds import BOOL, INT, STR, FieldType
from chunkstore.format.rows import Ints
from chunkstore.tables.inputs import forms
from chunkstore.tables.inputs.arrow_cells import joined_bytes
from chunkstore.tables.inputs.cells import Cells, EncodedCells
from chunkstore.tables.inputs.forms import Form

_NO_VALUE = pa.array(["", "NA", "N/A", "#N/A", "n/a", "NULL", "null", "None"], pa.large_string())
_WHOLE = "(0|[1-9][0-9]*)"
_EXPONENT = "(e[+-]?[0-9]{1,3})?"
_THOUSANDS = r"[1-9][0-9]{0,2}(\.[0-9]{3})+"
_WHOLE_NUMBERS = [
    (forms.CELL_BOOL, "true|false"),
    (forms.CELL_WHOLE, "[+-]?(0|[1-9][0-9]{0,14})"),
    (forms.CELL_LONG, f"[+-]?{_WHOLE}"),
]
_POINT = (forms.CELL_POINT, rf"[+-]?(({_WHOLE}(\.[0-9]*)?|\.[0-9]+){_EXPONENT}|inf|infinity|nan)")
_COMMA = (forms.CELL_COMMA, rf"[+-]?({_WHOLE}|{_THOUSANDS}),[0-9]+{_EXPONENT}")
_SORTS: dict[str | None, list[tuple[str, str]]] = {
    ".": [*_WHOLE_NUMBERS, _POINT],
    ",": [*_WHOLE_NUMBERS, _COMMA, (forms.CELL_COMMA, rf"[+-]?({_THOUSANDS}|{_WHOLE}{_EXPONENT}|inf|nan)")],
    None: [
        *_WHOLE_NUMBERS,
        (forms.CELL_UNCLEAR_POINT, r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}"),
        (forms.CELL_UNCLEAR_COMMA, "[+-]?[1-9][0-9]{0,2},[0-9]{3}"),
        _POINT,
        _COMMA,
    ],
}
"""By the decimal mark, or `None` if it may be either: the patterns for each sort of cell, in turn."""


class TextCells(Cells):
    """An empty cell is a gap."""

    def __init__(self, texts: pa.Array, decimal: str | None) -> None:
        self._texts = texts
        self._decimal = decimal

    @classmethod
    def of(cls, texts: Any, decimal: str | None = ".") -> TextCells:
        return cls(pa.array([text or None for text in texts], pa.large_string()), decimal)

    def __len__(self) -> int:
        return len(self._texts)

    def take(self, places: Ints) -> Cells:
        return TextCells(self._texts.take(places), self._decimal)

    def _trimmed(self) -> pa.Array:
        """With a null for each word that stands for no value."""
        trimmed = pc.utf8_trim_whitespace(self._texts)
        return pc.if_else(pc.is_in(trimmed, _NO_VALUE), None, trimmed)

    def form(self, name: str) -> Form:
        if self._texts.null_count == len(self):
            return forms.NO_VALUE
        text = frozenset({forms.CELL_TEXT})
        if format_of_name(name) == "text":
            return text
        if format_of_name(name) == "json" and _matches(self._texts.drop_null(), r"\s*[\[{](?s:.*)").all():
            return frozenset({"bytes"})
        left = self._trimmed().drop_null()
        words = {forms.CELL_NO_VALUE} if len(left) + self._texts.null_count < len(self) else set()
        for word, pattern in _SORTS[self._decimal]:
            is_such = _matches(left, pattern)
            if is_such.any():
                if not _can_be_held(left.filter(is_such), word):
                    return text
                words.add(word)
                left = left.filter(~is_such)
        return text if len(left) else frozenset(words)

    def present(self, form: Form, own: FieldType) -> Ints | None:
        texts = self._trimmed() if own.is_number or _read_as(form, own).is_number else self._texts
        return np.flatnonzero(texts.is_valid()) if texts.null_count else None

    def values(self, form: Form, own: FieldType) -> Any:
        read_as = _read_as(form, own)
        if read_as == BOOL:
            return pc.equal(pc.utf8_lower(self._trimmed()), "true").to_numpy(zero_copy_only=False)
        if read_as.is_number:
            return _numbers(self._trimmed(), read_as == INT, forms.CELL_COMMA in form).to_numpy()
        return self._texts.cast(pa.large_binary() if own.is_bytes else pa.large_string()).to_pylist()

    def values_for(self, form: Form, own: FieldType, name: str) -> Any:
        return self.values(form, own)

    def as_written(self) -> list[Any]:
        return self._texts.to_pylist()

    def encoded(self, form: Form, own: FieldType, name: str) -> EncodedCells:
        if own == STR or own.is_bytes:
            return joined_bytes(self._texts)
        return super().encoded(form, own, name)


def _read_as(form: Form, own: FieldType) -> FieldType:
    return STR if own == STR or own.is_bytes or not form else forms.type_for("", form)


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, f"(?i)^({pattern})$").to_numpy(zero_copy_only=False)


def _numbers(texts: pa.Array, are_whole: bool, have_commas: bool) -> pa.Array:
    if have_commas:
        texts = pc.replace_substring(pc.replace_substring(texts, ".", ""), ",", ".")
    return pc.utf8_ltrim(texts, "+").cast(pa.int64() if are_whole else pa.float64())


def _can_be_held(texts: pa.Array, word: str) -> bool:
    """An id of 20 digits, or a hash such as `12e345`, only looks like a number."""
    if word not in (forms.CELL_LONG, forms.CELL_POINT, forms.CELL_COMMA):
        return True
    try:
        numbers = _numbers(texts, word == forms.CELL_LONG, word == forms.CELL_COMMA)
    except pa.ArrowInvalid:
        return False
    return not (np.isinf(numbers.to_numpy()) & _matches(texts, ".*[0-9]")).any()
