"""The proofs that `Gate` asks for: whether some bytes are an object's own, by the dataset's checksums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from chunkstore.format.records import Blob, Damage, checksum
from chunkstore.format.tables import Table
from chunkstore.upkeep.inventory import Inventory


def holds_table(name: str, table: Table, pages: int, data: bytes) -> bool:
    """Whether every page of a table passes its checksum in the object `name`."""
    if len(data) < table.offset + table.size:
        return False
    try:
        for page in range(pages):
            slot = data[slice(*table.slot(page, name))]
            overflow = table.overflow(slot, name)
            table.open(page, slot + data[slice(*overflow)] if overflow else slot, name)
    except Damage:
        return False
    return True


def completes_blocks(before: bytes, after: bytes, blocks: Sequence[tuple[int, int]], data: bytes) -> bool:
    """Whether a chunk, between these bytes of its neighbours, makes blocks of these sizes and checksums."""
    stream = memoryview(before + data + after)
    start = 0
    for size, expected in blocks:
        if checksum(stream[start : start + size]) != expected:
            return False
        start += size
    return start == len(stream)


class Claims(Inventory):
    """All the checksums that versions have for some objects, which are not chunks."""

    def __init__(self, wanted: Collection[str]) -> None:
        super().__init__(strict=False)
        self._wanted = wanted
        self._blobs: dict[str, set[Blob]] = defaultdict(set)
        self._tables: dict[str, set[tuple[Table, int]]] = defaultdict(set)

    def _add_blob(self, blob: Blob) -> None:
        if blob.name in self._wanted:
            self.objects.add(blob.name)
            self._blobs[blob.name].add(blob)

    def _add_table(self, name: str, table: Table, pages: int) -> None:
        if name in self._wanted:
            self.objects.add(name)
            self._tables[name].add((table, pages))

    def are_met_by(self, name: str, data: bytes) -> bool:
        """Bytes that no checksum covers pass only if it is certain that no version reads them."""
        blobs = self._blobs[name]
        tables = self._tables[name]
        spans = {(part.offset, part.size) for part in blobs} | {(own.offset, own.size) for own, _ in tables}
        is_covered = sum(size for _, size in spans) == len(data)
        if not spans or not (is_covered or self.is_complete):
            return False
        if any(checksum(data[blob.offset : blob.offset + blob.size]) != blob.checksum for blob in blobs):
            return False
        return all(holds_table(name, table, pages, data) for table, pages in tables)
