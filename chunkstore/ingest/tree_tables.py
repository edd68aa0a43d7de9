"""Gives the samples of a tree the columns of the tables that name their files."""

from __future__ import annotations

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Container
from os import PathLike, fsdecode
from typing import Any

from chunkstore.codecs.kinds import JSON, FieldType
from chunkstore.codecs.labels import class_attrs
from chunkstore.codecs.values import pack_plain
from chunkstore.errors import SchemaError
from chunkstore.format.manifest import KEY
from chunkstore.ingest.trees import LABEL, Tree
from chunkstore.progress import counted
from chunkstore.storage import paths
from chunkstore.storage.grant import Grant
from chunkstore.storage.place import Place
from chunkstore.tables.incoming import IncomingTable
from chunkstore.tables.inputs import forms
from chunkstore.tables.inputs.cells import REFUSALS, RowBatch, no_column
from chunkstore.tables.inputs.options import TextOptions
from chunkstore.tables.inputs.pieces import ColumnChoice

_Slot = tuple[str | None, int]
"""A sample's split, and its place there."""


def describe(
    tree: Tree, root: Place, table: str | PathLike[str] | None, column: str, text: TextOptions, grant: Grant
) -> dict[str, Any]:
    """Add the columns of this table, or else of the tree's own, to its samples. Returns their attrs.

    A table that was named also chooses the samples, as `train.tsv` does among the clips of all the splits.
    """
    urls = [paths.join(root.url, *steps) for steps in tree.tables]
    if table is not None:
        place = grant.place(table)
        is_inside = paths.is_relative(fsdecode(table)) and not place.files().stat(place.url)
        inside = paths.join(root.url, fsdecode(table))
        urls = [inside if is_inside and root.files().stat(inside) else place.url]
    rows = IncomingTable(urls, text, grant)
    finder = _FileFinder(tree, root)
    named: dict[_Slot, str] = {}
    batches = []
    for file in rows.files:
        own_path = file.place.address.name_in(root.address)
        tree.unused.discard(tuple((own_path or "").split("/")))
        choice = ColumnChoice(None)
        for batch in rows.batches_of(file, choice):
            if len(batch):
                if column not in batch.columns:
                    remedy = (
                        f" Name the one with the files of {file.label} as file_column=, or pass table=False."
                    )
                    raise no_column(column, list(choice.met), remedy)
                batches.append((batch, finder.slots(batch, column, posixpath.dirname(own_path or ""), named)))
                rows.note(batch)
    types = {name: forms.type_for(name, form) for name, form in rows.forms.items() if form}
    for batch, slots in batches:
        _add_columns(tree, rows, batch, slots, types)
    lacking = sum(map(len, tree.splits.values())) - len(named)
    if lacking and table is None:
        tree.notes.append(f"Imported without the table's fields: {counted(lacking, 'file')} with no row.")
    elif lacking:
        if not named:
            raise SchemaError(f"There are no rows in {rows.files[0].label}. Check table=.")
        _keep_only(tree, named)
        tree.skipped += lacking
        tree.notes.append(
            f"Left out: {counted(lacking, 'file')} with no row in the table. To take every file, import the "
            "folder without the table, and join that."
        )
    return class_attrs(rows.classes, [LABEL, *rows.forms] if tree.classes else rows.forms)


def _keep_only(tree: Tree, slots: Container[_Slot]) -> None:
    for split, samples in list(tree.splits.items()):
        samples[:] = [sample for place, sample in enumerate(samples) if (split, place) in slots]
        if not samples:
            del tree.splits[split]


def _plain_path(path: str) -> str:
    """macOS writes accents apart from their letters, and Windows its slashes the other way."""
    return posixpath.normpath(unicodedata.normalize("NFC", path.strip()).replace("\\", "/"))


class _FileFinder:
    """Finds the sample whose file a row names: from the table's folder, the root, or by its name alone."""

    def __init__(self, tree: Tree, root: Place) -> None:
        self._root = root
        self._top = _plain_path(root.url) + "/"
        self._by_path: dict[str, list[_Slot]] = defaultdict(list)
        """By the path of a sample's file from the root, with and without its extension."""
        for split, samples in tree.splits.items():
            for place, sample in enumerate(samples):
                path = _plain_path(next(iter(sample.urls.values()))).removeprefix(self._top)
                for form in (path, path.rpartition(".")[0]):
                    self._by_path[form].append((split, place))
        self._by_end: dict[tuple[str, int], dict[str, list[_Slot]]] = {}
        """For a table's folder and a number of steps: the samples by so many last steps of their paths."""

    def _candidates(self, given: str, folder: str) -> list[_Slot]:
        name = _plain_path(given).removeprefix(self._top)
        for whole in (_plain_path(posixpath.join(folder, name)), name):
            if exact := self._by_path.get(whole):
                return exact
        # The table may give more of the path than the root leaves, or less.
        steps = name.count("/") + 1
        if (folder, steps) not in self._by_end:
            self._by_end[folder, steps] = self._ends(folder, steps)
        return self._by_end[folder, steps].get(name, [])

    def _ends(self, folder: str, steps: int) -> dict[str, list[_Slot]]:
        """A table with files below it speaks of those, and never of their namesakes in another split."""
        inside = _plain_path(folder) + "/"
        below = [path for path in self._by_path if path.startswith(inside)]
        ends: dict[str, list[_Slot]] = defaultdict(list)
        for path in below or self._by_path:
            ends["/".join((self._top + path).split("/")[-steps:])] += self._by_path[path]
        return ends

    def slots(self, batch: RowBatch, column: str, folder: str, named: dict[_Slot, str]) -> list[_Slot]:
        """The sample of each row. `named` has the row that has named each sample so far."""
        slots = []
        for place, given in enumerate(batch.columns.pop(column).as_written()):
            where = batch.where(place)
            if given is None:
                raise SchemaError(f"{where} has no {column}. Name its file, or remove the row.")
            found = self._candidates(str(given), folder)
            if len(found) != 1:
                cause = "several files have that name. Give its folder and its extension too"
                if not found:
                    cause = f"{self._root} has no such image, sound or video. Add the file, or remove the row"
                raise SchemaError(f"{where} has the {column} {given!r:.100}, but {cause}.")
            if found[0] in named:
                raise SchemaError(
                    f"{where} names {given!r:.100}, and so does {named[found[0]]}. Keep one row for each "
                    "file; in JSON Lines, a list can hold several captions."
                )
            named[found[0]] = where
            slots += found
        return slots


def _add_columns(
    tree: Tree, table: IncomingTable, batch: RowBatch, slots: list[_Slot], types: dict[str, FieldType]
) -> None:
    cells: list[list[Any]] = [[] for _ in slots]
    for name in (name for name in batch.columns if name in types):
        own = types[name]
        places, values = table.values(batch, name, own)
        for place, value in zip(places.tolist(), values, strict=True):
            split, number = slots[place]
            if name in tree.splits[split][number].urls or (name == LABEL and tree.classes):
                raise SchemaError(
                    f"{batch.where(place)} gives a value to field {name!r}, and so do the folder's own "
                    "files or classes. Rename the column; or, if the folders are no classes, pass "
                    "layout='flat'."
                )
            try:
                encoded = (pack_plain(value), None) if own == JSON else own.encode(value, name)
            except REFUSALS as error:
                raise SchemaError(
                    f"{batch.where(place)} has a value that field {name!r} cannot take: {error}."
                ) from None
            cells[place].append((name, own, *encoded))
    keys = batch.columns[KEY].as_written() if KEY in batch.columns else [None] * len(slots)
    for (split, number), own_cells, key in zip(slots, cells, keys, strict=True):
        sample = tree.splits[split][number]
        tree.splits[split][number] = sample._replace(
            key=sample.key if key is None else str(key), cells=tuple(own_cells)
        )
