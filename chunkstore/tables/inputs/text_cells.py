"""`TextCells`: the cells of delimited text, which are numbers only if a whole column plainly is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.codecs.extensions import format_of_name
from chunkstore.codecs.kinds import BOOL, INT, STR, FieldType
from chunkstore.format.rows import Ints
from chunkstore.tables.inputs import forms
from chunkstore.tables.inputs.arrow_cells import joined_bytes
from chunkstore.tables.inputs.cells import Cells, EncodedCells, are_json_files, as_json_file, holds_json
from chunkstore.tables.inputs.forms import Form

_NO_VALUE = pa.array(["", "NA", "N/A", "#N/A", "n/a", "NULL", "null", "None"], pa.large_string())
_WHOLE = "(0|[1-9][0-9]*)"
_EXPONENT = "(e[+-]?[0-9]{1,3})?"
_SPACE = r"[ '\x{a0}\x{202f}]"
_LEAD = "[+-]?[1-9][0-9]{0,2}"
_BY_COMMAS, _BY_POINTS, _BY_SPACES = (_LEAD + f"({mark}[0-9]{{3}}){{1,4}}" for mark in (",", r"\.", _SPACE))
_PHONE = r"\+[1-9][0-9]{6,14}"
_PLAIN = [
    (forms.CELL_TEXT, _PHONE),
    (forms.CELL_BOOL, "true|false"),
    (forms.CELL_WHOLE, "[+-]?(0|[1-9][0-9]{0,14})"),
    (forms.CELL_LONG, f"[+-]?{_WHOLE}"),
]
_POINT = (
    forms.CELL_POINT,
    rf"[+-]?(({_WHOLE}(\.[0-9]*)?|\.[0-9]+){_EXPONENT}|inf|infinity|nan)|({_BY_COMMAS}|{_BY_SPACES})\.[0-9]+",
)
_COMMA = (forms.CELL_COMMA, f"([+-]?{_WHOLE}|{_BY_POINTS}|{_BY_SPACES}),[0-9]+{_EXPONENT}")
_GROUP = r"\.[0-9]{3}"
_NO_OCTET = r"\.[03-9][0-9]{2}"
_MILLIONS = (
    f"{_LEAD}({_GROUP * 2}|{_GROUP * 4}"
    f"|{_NO_OCTET}{_GROUP * 2}|{_GROUP}{_NO_OCTET}{_GROUP}|{_GROUP * 2}{_NO_OCTET})"
)
"""Such as 1.000.000, but not an address such as 192.168.100.200."""
_ONLY_BY_COMMA = (
    f"[+-]?({_WHOLE},([0-9]{{1,2}}|[0-9]{{4,}})|(0|[1-9][0-9]{{3,}}),[0-9]{{3}})"
    f"|({_BY_POINTS}|{_BY_SPACES}),[0-9]+|{_MILLIONS}"
)
EITHER_MARK = "either"
USUAL_MARK = "usual"
_SORTS = {
    ".": [*_PLAIN, (forms.CELL_WHOLE, f"{_BY_COMMAS}|{_BY_SPACES}"), _POINT],
    ",": [
        *_PLAIN,
        (forms.CELL_WHOLE, f"{_BY_POINTS}|{_BY_SPACES}"),
        _COMMA,
        (forms.CELL_COMMA, f"[+-]?({_WHOLE}{_EXPONENT}|inf|nan)"),
    ],
    USUAL_MARK: [
        *_PLAIN,
        (forms.CELL_IF_POINT, _BY_COMMAS),
        (forms.CELL_LIKELY_POINT, _LEAD + _GROUP),
        _POINT,
    ],
    EITHER_MARK: [
        *_PLAIN,
        (forms.CELL_UNCLEAR, f"{_LEAD}[.,][0-9]{{3}}|{_BY_SPACES}"),
        (forms.CELL_IF_POINT, _BY_COMMAS),
        (forms.CELL_IF_COMMA, _BY_POINTS),
        _POINT,
        _COMMA,
    ],
}
"""By what is known of the decimal mark: the patterns for each sort of cell, which are tried in turn."""


def show_decimal_commas(texts: Iterable[str]) -> bool:
    """Whether any of these cells is a number, or a price or share, only if commas begin fractions."""
    joined = pa.array(["\0".join(("", *texts, ""))], pa.large_string())
    pattern = rf"\x00 *({_ONLY_BY_COMMA})({_SPACE}?[%\p{{Sc}}])? *\x00"
    return pc.match_substring_regex(joined, pattern)[0].as_py()


class TextCells(Cells):
    """An empty cell is a gap."""

    def __init__(self, texts: pa.Array, decimal: str, is_beside_commas: bool = False) -> None:
        self._texts = texts
        self._decimal = decimal
        self.is_beside_commas = is_beside_commas

    @classmethod
    def of(cls, texts: Any, decimal: str = USUAL_MARK) -> TextCells:
        return cls(pa.array([text or None for text in texts], pa.large_string()), decimal)

    def __len__(self) -> int:
        return len(self._texts)

    def take(self, places: Ints) -> Cells:
        return TextCells(self._texts.take(places), self._decimal, self.is_beside_commas)

    @property
    def has_values(self) -> bool:
        return self._texts.null_count < len(self)

    def _trimmed(self) -> pa.Array:
        """With a null for each word that stands for no value."""
        trimmed = pc.utf8_trim_whitespace(self._texts)
        return pc.if_else(pc.is_in(trimmed, _NO_VALUE), None, trimmed)

    def form(self, name: str) -> Form:
        words = {forms.BESIDE_COMMAS} if self.is_beside_commas else set()
        if not self.has_values:
            return frozenset(words)
        text = frozenset({forms.CELL_TEXT})
        if format_of_name(name) == "text":
            return text
        if holds_json(name) and are_json_files(self._texts.drop_null().to_pylist()):
            return frozenset({forms.JSON_TEXT})
        left = self._trimmed().drop_null()
        if len(left) + self._texts.null_count < len(self):
            words.add(forms.CELL_NO_VALUE)
        for word, pattern in _SORTS[self._decimal]:
            if not len(left):
                break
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
            has_commas = self._decimal == "," or forms.CELL_COMMA in form
            return _numbers(self._trimmed(), read_as == INT, has_commas).to_numpy()
        return self._texts.cast(pa.large_binary() if own.is_bytes else pa.large_string()).to_pylist()

    def values_for(self, form: Form, own: FieldType, name: str) -> Any:
        if own.is_bytes and holds_json(name) and form != {forms.JSON_TEXT}:
            # A cell such as 12 has no other way to be a number.
            return [as_json_file(text, any_value=True) for text in self.as_written()]
        return self.values(form, own)

    def as_written(self) -> list[Any]:
        return self._texts.to_pylist()

    def encoded(self, form: Form, own: FieldType, name: str) -> EncodedCells:
        if own == STR or (own.is_bytes and (form == {forms.JSON_TEXT} or not holds_json(name))):
            return joined_bytes(self._texts)
        return super().encoded(form, own, name)


def _read_as(form: Form, own: FieldType) -> FieldType:
    return STR if own == STR or own.is_bytes or not form else forms.type_for("", form)


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, f"(?i)^({pattern})$").to_numpy(zero_copy_only=False)


def _numbers(texts: pa.Array, are_whole: bool, have_commas: bool) -> pa.Array:
    texts = pc.replace_substring_regex(texts, _SPACE + (r"|\." if have_commas else "|,"), "")
    if have_commas:
        texts = pc.replace_substring(texts, ",", ".")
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
