"""--where and --ids, which choose the samples that a command works on."""

import sys
from typing import Annotated

import numpy as np
from typer import Option

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.format.manifest import KEY
from chunkstore.read import lookup

Where = Annotated[
    str | None, Option(metavar="CONDITION", help="Only the samples for which this SQL condition is true.")
]
IdsFile = Annotated[
    str | None, Option(metavar="FILE", help="Only these ids, one to a line, in order. - is standard input.")
]

_LOOKED_UP_AT_ONCE = 1 << 16


def chosen(ds: cs.Dataset, where: str | None, ids: str | None) -> cs.Dataset:
    return chosen_of_each([ds], where, ids)[0]


def chosen_of_each(datasets: list[cs.Dataset], where: str | None, ids: str | None) -> list[cs.Dataset]:
    """Each listed id must be in one of the datasets at least."""
    if ids is not None:
        label = "standard input" if ids == "-" else ids
        datasets = _with_ids(datasets, _read_lines(ids), label)
    if where is not None:
        datasets = [ds.where(where) for ds in datasets]
    return datasets


def _read_lines(path: str) -> dict[str, int]:
    """Each distinct line that is not blank, with its number."""
    lines: dict[str, int] = {}
    if path == "-":
        data = sys.stdin.buffer.read()
    else:
        with open(path, "rb") as file:
            data = file.read()
    if b"\0" in data:
        raise cs.UsageError(f"{path} is not text in UTF-8. Save it as that, with one id to a line.")
    for number, line in enumerate(data.splitlines(), 1):
        text = line.decode("utf-8-sig", "surrogateescape")
        if text.strip() and (lines or text.strip() != KEY):
            lines.setdefault(text, number)
    return lines


def _with_ids(datasets: list[cs.Dataset], lines: dict[str, int], label: str) -> list[cs.Dataset]:
    texts = list(lines)
    found = [_positions_of(ds, texts) for ds in datasets]
    # Spaces or quotes may be part of an id, so they are taken off only where no id has them.
    missed = [place for place in range(len(texts)) if not any(own[place] for own in found)]
    bare = [texts[place].strip().removeprefix('"').removesuffix('"') for place in missed]
    for ds, own in zip(datasets, found, strict=True):
        for place, positions in zip(missed, _positions_of(ds, bare), strict=True):
            own[place] = positions
    unknown = [texts[place] for place in missed if not any(own[place] for own in found)]
    if unknown:
        more = f", nor {len(unknown) - 1:,} more of them" if len(unknown) > 1 else ""
        raise cs.UnknownKeyError(
            f"No sample has the id {unknown[0]!r:.80}, on line {lines[unknown[0]]:,} of {label}{more}. "
            "Give one id to a line, and nothing else."
        )
    views = []
    for ds, own in zip(datasets, found, strict=True):
        rows = np.fromiter(dict.fromkeys(position for positions in own for position in positions), np.int64)
        views.append(cs.Dataset(selection_of(ds).but(rows=rows)))
    return views


def _positions_of(ds: cs.Dataset, keys: list[str]) -> list[list[int]]:
    selection = selection_of(ds)
    found = []
    for start in range(0, len(keys), _LOOKED_UP_AT_ONCE):
        some = keys[start : start + _LOOKED_UP_AT_ONCE]
        found += lookup.confirm(selection, some, lookup.candidates(selection, some))
    return found
