"""Works out which fields may hold an imported shard's values, once fields have been renamed.

Nothing records a field's earlier names after `gc` or `copy`. So these are candidates, and the shard's digest
tells which is right.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from chunkstore.errors import CorruptionError
from chunkstore.format.manifest import Field, Manifest
from chunkstore.format.names import decode_text
from chunkstore.format.residue import Frame
from chunkstore.format.rows import Ints
from chunkstore.read import versions
from chunkstore.read.snapshot import Snapshot
from chunkstore.tar.headers import BLOCK

Naming = dict[str, Field]
"""For each name that a field had in a shard, the field that has its values now."""

_SIZE_IN_HEADER = slice(124, 136)
_TOO_LARGE_FOR_A_HEADER = 8**11
_NAMINGS_TRIED = 120
_STEPS_TRIED = 100_000


def fields_that_fit(
    snapshot: Snapshot, fields: Iterable[Field], frames: Iterable[Frame], first: int
) -> dict[str, list[Field]]:
    """For each name in a shard, whose first sample is at `first`, the fields with its members' sizes."""
    oldest_first = sorted(fields, key=lambda field: field.id)
    fitting: dict[str, list[Field]] = {}
    for frame in frames:
        for code in np.unique(frame.codes).tolist():
            name = decode_text(frame.fields[code])
            where = (frame.codes == code).nonzero()[0]
            candidates = fitting.get(name, oldest_first)
            sizes = snapshot.sizes(frame.rows[where] + first, candidates)
            fits = (sizes == _sizes_in_headers(frame, where)) | (sizes >= _TOO_LARGE_FOR_A_HEADER)
            fitting[name] = [field for field, own in zip(candidates, fits, strict=True) if own.all()]
    return fitting


def _sizes_in_headers(frame: Frame, where: Ints) -> list[int]:
    """One that is not in octal is given a size that no value has."""
    headers = frame.blocks.reshape(-1, BLOCK)[frame.gaps.cumsum()[where] - 1]
    sizes = []
    for header in headers:
        try:
            sizes.append(int(header[_SIZE_IN_HEADER].tobytes().strip(b" \0") or b"0", 8))
        except ValueError:
            sizes.append(_TOO_LARGE_FOR_A_HEADER)
    return sizes


def likely_namings(snapshot: Snapshot, version: int, fitting: dict[str, list[Field]]) -> list[Naming]:
    """The likeliest ways to give each name a field of its own, for a shard that `version` imported."""
    namings: list[Naming] = []
    with suppress(CorruptionError):
        imported = versions.read_header(snapshot.storage, version)
        if isinstance(imported, Manifest):
            ids = {name: field.id for name, field in imported.fields.items()}
            same = {name: [own for own in fitting[name] if own.id == ids.get(name)] for name in fitting}
            namings += _namings(same)
    unrenamed = {
        name: [own for own in fitting[name] if own.name == name] or fitting[name] for name in fitting
    }
    for choices in (unrenamed, fitting):
        for naming in islice(_namings(choices), _NAMINGS_TRIED):
            if naming not in namings:
                namings.append(naming)
    return namings


def _namings(choices: dict[str, list[Field]]) -> Iterator[Naming]:
    """Depth first. Fields get their ids in the order of their first members, so that order comes first."""
    names = sorted(choices, key=lambda name: len(choices[name]))
    begun: list[tuple[Field, ...]] = [()]
    for _ in range(_STEPS_TRIED):
        if not begun:
            return
        chosen = begun.pop()
        if len(chosen) == len(names):
            yield dict(zip(names, chosen, strict=True))
            continue
        taken = {field.id for field in chosen}
        begun += [
            (*chosen, field) for field in reversed(choices[names[len(chosen)]]) if field.id not in taken
        ]
