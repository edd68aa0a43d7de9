"""The filter box: tells a condition from plain words, and runs either within bounds."""

from __future__ import annotations

import queue
import re
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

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

if TYPE_CHECKING:
    from chunkstore.tables.sandbox import Sandbox

MAX_LENGTH = 4000
FIRST_LOOK = 50_000
_POLL_SECONDS = 0.1
_SEARCHES = threading.Semaphore(2)
"""Each search has a bound on its memory, and this bounds their sum."""
_spares: queue.SimpleQueue[Sandbox] = queue.SimpleQueue()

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
    is_partial: bool
    """Whether only the start of the view was searched."""


Found = tuple[Selection, Selection]
"""The samples that match, and those that are unreadable."""


def search(ds: Dataset, text: str, is_abandoned: Callable[[], bool], first: int | None = None) -> Matches:
    """The samples that the text chooses. The work stops once nobody waits for it.

    With `first`, it stops near the start of the view if it has found so many there.
    """
    if len(text) > MAX_LENGTH:
        raise UsageError(f"A filter has at most {MAX_LENGTH:,} characters. Use `chunkstore save-view --ids`.")
    view = selection_of(ds)
    is_sql = is_condition(view, text)

    def in_two_steps(among: Callable[[Selection], Found]) -> Matches:
        if first is not None and len(view) > FIRST_LOOK:
            found, unreadable = among(view.but(rows=view.rows[:FIRST_LOOK]))
            if len(found) >= first:
                return Matches(Dataset(found), is_sql, unreadable, is_partial=True)
        found, unreadable = among(view)
        return Matches(Dataset(found), is_sql, unreadable, is_partial=False)

    with _SEARCHES:
        if not is_sql:
            words = _WORD.findall(text)
            return in_two_steps(lambda part: (with_words(part, words, is_abandoned), part.but(rows=range(0))))
        require_sql("A condition in the filter box")
        with _take_sandbox() as sandbox, Pool(1) as pool:
            matches = pool.submit(in_two_steps, partial(_meeting, text, sandbox))
            while not wait([matches], _POLL_SECONDS).done:
                if is_abandoned():
                    sandbox.cancel()
            return matches.result()


def _meeting(condition: str, sandbox: Sandbox, view: Selection) -> Found:
    from chunkstore.tables.sql import condition_on, where

    with suppress(DecodeError):
        return where(view, condition, (), sandbox), view.but(rows=range(0))
    is_broken = np.zeros(len(view), bool)
    for field in condition_on(view, condition, (), sandbox).criterion.fields:
        is_broken |= unreadable_in(view, field, sandbox.check)
    positions = view.positions()
    readable = view.but(rows=positions[~is_broken])
    return where(readable, condition, (), sandbox), view.but(rows=positions[is_broken])


def prepare_for_conditions() -> None:
    """From now on, keep a sandbox ready, since one takes half a second to start. It ends with the process."""
    with suppress(ImportError):
        from chunkstore.tables.sandbox import Sandbox

        _spares.put(Sandbox())
        import_module("chunkstore.tables.sql")


def _take_sandbox() -> Sandbox:
    from chunkstore.tables.sandbox import Sandbox

    try:
        spare = _spares.get_nowait()
    except queue.Empty:
        return Sandbox()
    _spares.put(Sandbox())
    return spare
