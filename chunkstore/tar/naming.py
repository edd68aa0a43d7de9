"""The WebDataset convention: which members are samples, and how a name splits into id and field."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from chunkstore.format.byte_ranges import bytes_of, strings_at
from chunkstore.format.names import decode_text

_LITTER = re.compile(rb"(\./)*__[^/]*__(/|$)|(.*/)?__MACOSX/", re.DOTALL)
_RESERVED = (b"__key__", b"__url__", b"__pad__", b"__source__")


class Names(NamedTuple):
    """The names that belong to samples. `chosen` says which of the given ones they are."""

    chosen: np.ndarray
    ids: np.ndarray
    """NUL-padded strings, whose width is a multiple of 8."""
    id_sizes: np.ndarray
    codes: np.ndarray
    """Indices of `spellings`."""
    spellings: list[bytes]
    """What follows the dot, as it was written."""

    def pick(self, kept: np.ndarray) -> Names:
        if kept.all():
            return self
        return Names(self.chosen[kept], self.ids[kept], self.id_sizes[kept], self.codes[kept], self.spellings)


def field_of(spelling: bytes) -> str:
    return decode_text(spelling).lower()


def split_names(names: np.ndarray, eligible: np.ndarray, key_split: str) -> Names:
    """Split the eligible names at the first or last dot of their base name."""
    matrix = bytes_of(names)
    flat, rows = matrix.ravel(), np.arange(len(names)) * names.itemsize
    sizes = np.char.str_len(names)
    bases = np.char.rfind(names, b"/") + 1 if (flat == ord("/")).any() else np.zeros_like(sizes)
    first = np.char.find(names, b".", bases)
    dots = first if key_split == "first" else np.char.rfind(names, b".")
    # A base name that starts with a dot has no id: `._a.jpg`, `.DS_Store`.
    eligible = eligible & (first > bases) & (dots + 1 < sizes)
    underscores = flat == ord("_")
    if (underscores[1:] & underscores[:-1]).any():
        suspect = (np.char.find(names, b"__/") >= 0) | np.char.endswith(names, b"__")
        suspect |= np.char.find(names, b"__MACOSX/") >= 0
        for index in np.flatnonzero(eligible & suspect).tolist():
            name = bytes(names[index])
            eligible[index] = not _LITTER.match(name) and name[dots[index] + 1 :].lower() not in _RESERVED

    chosen = np.flatnonzero(eligible)
    rows, dots = rows[chosen], dots[chosen].astype(np.int64)
    endings = strings_at(flat, rows + dots + 1, sizes[chosen] - dots - 1, multiple=8)
    sortable = endings.view(np.uint64) if endings.itemsize == 8 else endings
    distinct = np.unique(sortable)
    spellings = distinct.view(endings.dtype).tolist()
    return Names(chosen, strings_at(flat, rows, dots, 8), dots, distinct.searchsorted(sortable), spellings)


def is_explosion(uses: dict[str, int], samples: int) -> bool:
    """Whether fields come from the dots in ids: many of them, each in a sample or two.

    `uses` counts each field's members. The frames of a video (`0.jpg`, `1.jpg`) are many but dense.
    """
    dotted, members = sum("." in name for name in uses), sum(uses.values())
    return dotted > 100 and members < 4 * dotted and members < 0.1 * dotted * samples


def parts_of_ids(fields: list[str]) -> list[str]:
    """The fields that look like the end of an id with a dot in it, such as `9.data` of `sp0.9.data`."""
    known = set(fields)
    suspects = []
    for name in fields:
        lead, dot, rest = name.partition(".")
        if dot and lead.isascii() and lead.isdigit() and len(lead) < 19:
            near = {int(lead) - 1, int(lead) + 1}
            if not any(f"{n:0{width}}.{rest}" in known for n in near for width in (1, len(lead))):
                suspects.append(name)
        elif dot and (not lead or lead[0].isdigit() or " " in name):
            suspects.append(name)
    return suspects
