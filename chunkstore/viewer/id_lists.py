"""Lists of ids, as `chunkstore delete` and `save-view` take them, and those commands."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

import numpy as np

from chunkstore.display.text import shortened_id
from chunkstore.errors import UsageError
from chunkstore.format.manifest import KEY
from chunkstore.format.names import encode_text
from chunkstore.read import lookup
from chunkstore.read.selection import Selection

MOST_LISTED = 10_000_000
_AT_ONCE = 1 << 16


def fits_a_line(key: str | None) -> bool:
    """Whether a list gives the id back. Its reader passes over blank lines, a title and a byte order mark."""
    if key is None:
        return False
    has_break = "\n" in key or "\r" in key or "\0" in key
    return not has_break and key.strip() not in ("", KEY) and not key.startswith("\ufeff")


def namesakes(view: Selection, keys: Sequence[str]) -> list[list[int]]:
    """For each id, the positions of the version's samples that have it, if there are several."""
    whole = Selection.whole(view.snapshot)
    found = [own if len(own) > 1 else [] for own in lookup.candidates(whole, list(keys))]
    return [own if len(own) > 1 else [] for own in lookup.confirm(whole, list(keys), found)]


def with_marked(view: Selection, numbers: Sequence[int]) -> tuple[Selection, list[int]]:
    """The view and the samples with these row numbers; and the numbers that its version lacks."""
    marks = np.array(numbers, np.int64)
    positions = view.snapshot.positions_of(marks)
    rows = np.concatenate((view.positions(), positions[positions >= 0]))
    return view.but(rows=rows), marks[positions < 0].tolist()


def id_file(view: Selection) -> bytes:
    """The view's ids, one to a line. It is refused if a command would take other samples for them."""
    if len(view) > MOST_LISTED:
        raise UsageError(f"The page lists at most {MOST_LISTED:,} ids. Give the command --where instead.")
    lines = []
    for start in range(0, len(view), _AT_ONCE):
        keys = view.snapshot.keys(view.positions(start, start + _AT_ONCE))
        for key, positions in zip(keys, namesakes(view, keys), strict=True):
            cause = None if fits_a_line(key) else "cannot be written on a line"
            if not all(map(view.indexes_of, positions)):
                cause = "is also that of a sample which is not in this list"
            if cause:
                raise UsageError(
                    f"The id {shortened_id(key, 200)!r} {cause}. Give the command --where instead."
                )
        lines.append(encode_text("\n".join(_as_lines(view, keys)) + "\n"))
    return b"".join(lines)


def _as_lines(view: Selection, keys: Sequence[str]) -> list[str]:
    """A command takes spaces and quotes off a line that is no id, as on a second run of a delete.

    An id that would then be another sample's goes in quotes, which the command takes off instead.
    """
    whole = Selection.whole(view.snapshot)
    lines = list(keys)
    for place, key in enumerate(keys):
        bare = key.strip().removeprefix('"').removesuffix('"')
        if bare != key and lookup.find(whole, bare):
            lines[place] = f'"{key}"'
            if lookup.find(whole, lines[place]):
                raise UsageError(
                    f"The id {shortened_id(key, 200)!r} differs from others only by spaces or quotes. "
                    "Give the command --where instead."
                )
    return lines


def commands(url: str, split: str | None, version: int) -> dict[str, str]:
    """Each lacks only the name of the file, at its end."""
    place = [url] if split is None else [url, f"--split={split}"]
    choice = [f"--version={version}", "--ids"]
    return {
        "delete": shlex.join(["chunkstore", "delete", *place, *choice]),
        "save": shlex.join(["chunkstore", "save-view", *place, "chosen", *choice]),
    }
