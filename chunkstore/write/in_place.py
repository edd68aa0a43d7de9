"""Writes the index map of a column whose values stay in a tar."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from chunkstore.format import names
from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.index_map import PAGE_ENTRIES, encode_page
from chunkstore.format.limits import MAX_BLOCK
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.records import checksum
from chunkstore.format.rows import Ints, RowMap
from chunkstore.format.segment import Column, Layer, Tar
from chunkstore.format.tables import pack_table
from chunkstore.write.folder_writer import FinishedColumn, FolderWriter


class Blocks(NamedTuple):
    """Some values' blocks, in order: where each is in the tar, its size, and its checksum."""

    places: list[int]
    sizes: list[int]
    checksums: list[int]

    def add(self, place: int, data: Buffer) -> None:
        """Add bytes of one value, as one block or as several."""
        for start in range(0, len(data), MAX_BLOCK):
            block = data[start : start + MAX_BLOCK]
            self.places.append(place + start)
            self.sizes.append(len(block))
            self.checksums.append(checksum(block))


class TarColumnWriter:
    """Takes one field's values in one tar, at most one for each row. It keeps only their places."""

    def __init__(self, folder: FolderWriter, field: Field, tar: Tar) -> None:
        self._folder = folder
        self._field = field
        self._tar = tar
        self._rows: list[int] = []
        self._sizes: list[int] = []
        self._blocks = Blocks([], [], [])

    def add(self, rows: Ints, data: memoryview, origin: int, starts: Ints, sizes: Ints) -> None:
        """The values at `starts` in `data`, which is the tar from byte `origin` on."""
        for start, end in zip(starts.tolist(), (starts + sizes).tolist(), strict=True):
            self._blocks.add(origin + start, data[start:end])
        self._end_values(rows.tolist(), sizes.tolist())

    def add_stream(self, row: int, place: int, pieces: Iterable[Buffer]) -> None:
        """One value of any size. If the pieces fail, the column must be finished without this row."""
        size = 0
        for piece in pieces:
            self._blocks.add(place + size, piece)
            size += len(piece)
        self._end_values([row], [size])

    def add_known(self, row: int, blocks: Blocks) -> None:
        """A value from another index map."""
        for own, more in zip(self._blocks, blocks, strict=True):
            own += more
        self._end_values([row], [sum(blocks.sizes)])

    def _end_values(self, rows: list[int], sizes: list[int]) -> None:
        self._rows += rows
        self._sizes += sizes
        self._folder.nbytes += sum(sizes)

    def finish(self, limit: int | None = None) -> FinishedColumn:
        """Rows from `limit` on are left without their values."""
        rows = np.array(self._rows, np.int64)
        sizes = np.array(self._sizes, np.int64)
        entries = rows.argsort()
        if limit is not None:
            entries = entries[rows[entries] < limit]
        field = replace(self._field, length=len(entries), nbytes=int(sizes[entries].sum()), stored_nbytes=0)
        if not len(entries):
            return FinishedColumn(field, ())
        nbytes = int(sizes.sum())
        folder = self._folder
        table, parts = pack_table(list(self._pages(sizes)), names.index_name(folder.id), folder.index_size)
        folder.add_to_index(parts)
        column = Column(
            folder=folder.id,
            slot=folder.new_slot(),
            count=len(rows),
            nbytes=nbytes,
            stored=nbytes,
            chunk_size=KEY_FIELD.chunk_size,
            compression=None,
            index=table,
            size=int(sizes[0]) if (sizes == sizes[0]).all() else None,
            shape=None,
            tar=self._tar,
        )
        stored_rows = folder.store_rows(RowMap.of(rows[entries], entries))
        return FinishedColumn(field, (Layer(field.id, stored_rows, column),))

    def _pages(self, sizes: Ints) -> Iterator[bytes]:
        block_ends = np.cumsum(self._blocks.sizes, dtype=np.int64)
        start = 0
        for first in range(0, len(sizes), PAGE_ENTRIES):
            own_sizes = sizes[first : first + PAGE_ENTRIES]
            end = start + int(own_sizes.sum())
            own = slice(*block_ends.searchsorted([start, end], "right").tolist())
            places, block_sizes, checksums = (values[own] for values in self._blocks)
            yield encode_page(start, start, own_sizes, None, block_sizes, (), checksums, places)
            start = end
