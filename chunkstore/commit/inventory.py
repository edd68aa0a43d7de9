"""The objects that segments and versions name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from chunkstore.format import names
from chunkstore.format.manifest import Fence
from chunkstore.format.records import Blob
from chunkstore.format.segment import Layer, Segment
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import Storage

_MAX_FOLDER_LISTINGS = 64


def layer_objects(layer: Layer, chunks: bool = True) -> Iterator[str]:
    if layer.rows.blob:
        yield layer.rows.blob.name
    if column := layer.column:
        yield names.index_name(column.folder)
        yield from map(column.chunk_name, range(column.chunks if chunks else 0))


def segment_objects(segment: Segment, chunks: bool = True) -> Iterator[str]:
    """All but the residues of its shards, which its list of sources names."""
    for layer in segment.layers:
        yield from layer_objects(layer, chunks)
    for blob in (segment.sources, *(rows.blob for rows in (segment.deleted, segment.numbers) if rows)):
        if blob:
            yield blob.name


class Inventory:
    """The objects of several versions. What they share is read once."""

    def __init__(self) -> None:
        self._objects: set[str] = set()
        self._columns: set[str] = set()
        """A column is kept or freed whole, so its first chunk stands for all."""
        self._seen: set[object] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._objects or f"{name.rpartition('/')[0]}/0" in self._columns

    def _is_new(self, thing: object) -> bool:
        size = len(self._seen)
        self._seen.add(thing)
        return len(self._seen) > size

    def add(self, snapshot: Snapshot) -> None:
        manifest = snapshot.manifest
        self._objects.update(name for run in manifest.runs for name in run.objects)
        if isinstance(manifest.attrs, Blob):
            self._objects.add(manifest.attrs.name)
        for index, group in enumerate(manifest.groups):
            if group.page:
                self._objects.add(group.page.name)
                if not self._is_new(group.page):
                    continue
            for number, listed in enumerate(snapshot.run(snapshot.catalog.listing, index)):
                if self._is_new(listed.segment):
                    reader = snapshot.catalog.segment_of(index, number)
                    self._objects.update(segment_objects(reader.segment, chunks=False))
                    self._columns.update(x.column.chunk_name(0) for x in reader.segment.layers if x.column)
                    if self._is_new(reader.segment.sources):
                        sources = snapshot.run(reader.sources)
                        self._objects.update(blob.name for source in sources for blob in source.residue or ())


def out_of_reach(storage: Storage, fence: Fence, objects: Iterable[str]) -> set[str]:
    """Those of these uncommitted objects that are gone, or that a `gc` may be about to remove."""
    lost = set(objects)
    folders = {"/".join(name.split("/")[: 2 if name.startswith("segments/") else 1]) + "/" for name in lost}
    if len(folders) > _MAX_FOLDER_LISTINGS:
        folders = {folder.split("/")[0] + "/" for folder in folders}
    for folder in folders:
        lost.difference_update(info.name for info in storage.list(folder) if info.mtime > fence.cutoff)
    return lost
