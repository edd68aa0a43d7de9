"""The local reader's way to a value that is in a tar: one plain read, and its check."""

from __future__ import annotations

from bisect import bisect_right

from chunkstore.errors import ChunkstoreError
from chunkstore.format.index_map import IndexPage
from chunkstore.format.records import checksum
from chunkstore.format.segment import PAGE_BITS
from chunkstore.read.columns import ColumnReader
from chunkstore.read.fetching import Fetcher
from chunkstore.storage import platform
from chunkstore.storage.hints import will_read_file


class TarColumn:
    """It gives a value or a miss. The plans read what it misses, and they alone report a fault."""

    def __init__(self, reader: ColumnReader, fetcher: Fetcher) -> None:
        assert reader.column.tar
        self._tar = reader.column.tar
        self._reader = reader
        self._offsets = reader.offsets
        self._fetcher = fetcher
        self._local_file = fetcher.tars.local_file if fetcher.tars else lambda tar: None
        self._pages: list[IndexPage | None] = [None] * reader.page_count

    def read(self, entry: int) -> bytes | None:
        """The value, if it is one block."""
        page = self._pages[entry >> PAGE_BITS] or self._load_page(entry)
        start = self._offsets[entry]
        end = self._offsets[entry + 1]
        bounds = page.bounds
        # Each value before it in the page has one block, unless one is empty or huge.
        block = entry - page.first
        if block >= len(bounds) or bounds[block] != start:
            block = bisect_right(bounds, start) - 1
        if start == end or bounds[block] != start or bounds[block + 1] != end:
            return None
        try:
            file = self._local_file(self._tar)
            if file is None:
                return None
            data = platform.read_some(file.descriptor, end - start, page.places[block])
        except (ChunkstoreError, OSError):
            return None
        if len(data) != end - start or checksum(data) != page.checksums[block]:
            return None
        return data

    def ask(self, entry: int) -> None:
        """Have the kernel start to read a value."""
        page = self._pages[entry >> PAGE_BITS] or self._load_page(entry)
        size = self._offsets[entry + 1] - self._offsets[entry]
        try:
            file = self._local_file(self._tar)
        except ChunkstoreError:
            return
        if file and size:
            place = page.places[bisect_right(page.bounds, self._offsets[entry]) - 1]
            will_read_file(file.descriptor, place, place + size)

    def _load_page(self, entry: int) -> IndexPage:
        page = self._fetcher.run(self._reader.page, entry >> PAGE_BITS)
        self._pages[entry >> PAGE_BITS] = page
        return page
