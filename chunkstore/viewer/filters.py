"""The filter box: tells a condition from plain words, and runs either within bounds."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, NamedTuple

import numpy as np

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.codecs.kinds import BOOL, type_of_field
from chunkstore.errors import UsageError
from chunkstore.format.manifest import KEY_FIELD
from chunkstore.read.selection import Selection
from chunkstore.tables.extra import require_sql
from chunkstore.tables.references import sql_name
from chunkstore.threads import Pool
from chunkstore.viewer.words import with_words

MAX_LENGTH = 4000
_POLL_SECONDS = 0.1
_SEARCHES = threading.Semaphore(2)
"""Each search has a bound on its memory, and this bounds their sum."""

_QUOTED = re.compile(r'\s*["“][^"“”]*["”]\s*')
"""Double quotes around the whole make words of anything. Phones and Macs type curly ones."""
_WORD = re.compile(r'[^\s"“”]+')
_SQL_MARK = re.compile(
    r"[=<>~]|\w\(|\b(i?like|glob|similar to)\s+'|\bin\s*\(\s*['\d-]|\bis\s+(not\s+)?null\b", re.IGNORECASE
)
_FIRST_NAME = re.compile(r'[\s(]*(?:not\s+)?[\s(]*("[^"]+"|\w+)(.*)', re.IGNORECASE | re.DOTALL)
_AFTER_A_NAME = re.compile(r"\.\S|\[|\s+(not|is|in|between|i?like)\s", re.IGNORECASE)


def is_condition(selection: Selection, text: str) -> bool:
    """Whether it looks like SQL. A condition with a slip in it must give an error, and not find nothing."""
    if _QUOTED.fullmatch(text):
        return False
    if _SQL_MARK.search(text):
        return True
    start = _FIRST_NAME.match(text)
    if start is None:
        return False
    fields = {field.name.lower(): field for field in (KEY_FIELD, *selection.snapshot.manifest.schema)}
    field = fields.get(start[1].strip('"').lower())
    return field is not None and (type_of_field(field) == BOOL or bool(_AFTER_A_NAME.match(start[2])))


class Matches(NamedTuple):
    samples: Dataset
    is_condition: bool
    """Whether the text was read as SQL, and not as words."""


def search(ds: Dataset, text: str, is_abandoned: Callable[[], bool]) -> Matches:
    """The samples that the text chooses. The work stops once nobody waits for it."""
    if len(text) > MAX_LENGTH:
        raise UsageError(f"A filter has at most {MAX_LENGTH:,} characters. Use `chunkstore save-view --ids`.")
    selection = selection_of(ds)
    is_sql = is_condition(selection, text)
    with _SEARCHES:
        if is_sql:
            found = _meeting(selection, text, is_abandoned)
        else:
            found = with_words(selection, _WORD.findall(text), is_abandoned)
    return Matches(Dataset(found), is_sql)


def _meeting(selection: Selection, condition: str, is_abandoned: Callable[[], bool]) -> Selection:
    require_sql("A condition in the filter box")
    from chunkstore.tables.sandbox import Sandbox
    from chunkstore.tables.sql import where

    with Sandbox() as sandbox, Pool(1) as pool:
        found = pool.submit(where, selection, condition, (), sandbox)
        while not wait([found], _POLL_SECONDS).done:
            if is_abandoned():
                sandbox.cancel()
        return found.result()


def equality_condition(name: str, value: Any) -> str | None:
    """The condition that a field has this value, if it can be typed."""
    literal = _literal(value)
    if literal is None or not name.isprintable():
        return None
    return f"{sql_name(name)} = {literal}"


def _literal(value: Any) -> str | None:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, int | np.integer):
        return str(value)
    if isinstance(value, float | np.floating) and math.isfinite(value):
        # Without an exponent it would be a DECIMAL, which need not come back as the same float.
        return np.format_float_scientific(float(value), trim="-")
    if isinstance(value, bytes):
        # Bytes that are not UTF-8 become stand-ins, which are not printable.
        text = _literal(value.decode(errors="surrogateescape"))
        return text and f"encode({text})"
    if isinstance(value, str) and value.isprintable() and len(value) < MAX_LENGTH // 4:
        return "'" + value.replace("'", "''") + "'"
    return None
