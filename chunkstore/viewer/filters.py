"""The filter box: tells a condition from plain words, and runs either within bounds."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.codecs.kinds import BOOL, type_of_field
from chunkstore.errors import DecodeError, UsageError
from chunkstore.format.manifest import KEY_FIELD
from chunkstore.read.selection import Selection
from chunkstore.tables.extra import require_sql
from chunkstore.threads import Pool
from chunkstore.viewer.columns import unreadable_in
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
    unreadable: Selection
    """The samples that a condition has passed over, since a field that it names cannot be decoded."""


def search(ds: Dataset, text: str, is_abandoned: Callable[[], bool]) -> Matches:
    """The samples that the text chooses. The work stops once nobody waits for it."""
    if len(text) > MAX_LENGTH:
        raise UsageError(f"A filter has at most {MAX_LENGTH:,} characters. Use `chunkstore save-view --ids`.")
    selection = selection_of(ds)
    is_sql = is_condition(selection, text)
    unreadable = selection.but(rows=range(0))
    with _SEARCHES:
        if is_sql:
            found, unreadable = _meeting(selection, text, is_abandoned)
        else:
            found = with_words(selection, _WORD.findall(text), is_abandoned)
    return Matches(Dataset(found), is_sql, unreadable)


def _meeting(
    selection: Selection, condition: str, is_abandoned: Callable[[], bool]
) -> tuple[Selection, Selection]:
    require_sql("A condition in the filter box")
    from chunkstore.tables.sandbox import Sandbox
    from chunkstore.tables.sql import condition_on, where

    def judge() -> tuple[Selection, Selection]:
        with suppress(DecodeError):
            return where(selection, condition, (), sandbox), selection.but(rows=range(0))
        is_broken = np.zeros(len(selection), bool)
        for field in condition_on(selection, condition, (), sandbox).criterion.fields:
            is_broken |= unreadable_in(selection, field, sandbox.check)
        positions = selection.positions()
        readable = selection.but(rows=positions[~is_broken])
        return where(readable, condition, (), sandbox), selection.but(rows=positions[is_broken])

    with Sandbox() as sandbox, Pool(1) as pool:
        found = pool.submit(judge)
        while not wait([found], _POLL_SECONDS).done:
            if is_abandoned():
                sandbox.cancel()
        return found.result()
