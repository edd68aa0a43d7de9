"""The local reader: samples and values cut straight out of mapped files.

Cython compiles this file as it stands, with the types in `local.pxd`, so a new attribute or method is
declared there too. The plans are its plain twin. They parse the indexes for it, and they read whatever it
misses: a value that is not mapped, or that fails its checksum. So they alone report damage. Every read checks
its blocks, since a file may change under its mapping.

Nothing here takes a lock. Whatever a thread can see is whole, and racing threads may do some work twice.
The loops count in plain `int`, and each name says what is counted (see `format/rows.py`).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import chunkstore.read.primitives as primitives
from chunkstore.errors import ChunkstoreError, CorruptionError
from chunkstore.format.byte_ranges import Range
from chunkstore.format.index_map import PAGE_ENTRIES, IndexPage
from chunkstore.format.key_runs import Hashes, Run
from chunkstore.format.manifest import KEY, KEY_FIELD, Field
from chunkstore.format.records import Damage, checksum
from chunkstore.format.rows import Entry, Ints, Position, RowMap
from chunkstore.format.segment import PAGE_BITS
from chunkstore.read.catalog import Catalog
from chunkstore.read.columns import ColumnReader
from chunkstore.read.fetching import Fetcher, corruption
from chunkstore.read.key_index import KeyIndex, read_buckets
from chunkstore.read.mapped import MappedFiles, can_map, map_column
from chunkstore.read.plans import together
from chunkstore.read.segments import SegmentReader
from chunkstore.read.stacks import Stack
from chunkstore.read.typed import converter
from chunkstore.storage.hints import will_read, will_read_file
from chunkstore.storage.platform import read_some

_PAGE_BITS = PAGE_BITS
_PAGE_MASK = PAGE_ENTRIES - 1
_CELL_BITS = 11
"""A bucket of the key index has two to this power of cells, which is about two for each hash."""
_CELL_MASK = (1 << _CELL_BITS) - 1
_CELL_SHIFT = 32 - _CELL_BITS
_BUCKET_OVERHEAD = 2048
_PREFETCHES = primitives.can_prefetch()
_PREFETCHED_AHEAD = 2
_PLACE = 0
_BLOCK = 1
_STEPS = 3
"""A prefetch brings a value's place, then the bounds and checksum of its block, and then the block."""
_MAX_ASKED_AHEAD = 1 << 15
_LOOK_EVERY = 128
"""Samples between looks at whether reads are cold."""
_BATCH_WEIGHT = 4
_KEYS_AT_ONCE = 1024
_NEAR = 16
"""Samples that are at most this far apart, on average, may share blocks."""
_VIEWED_FROM = 2048
"""Below this size, a copy of a value costs less than a view of it."""

hash_key = checksum


class LocalField:
    """A field, with what the loops need of it at hand. `slot` is its place in each segment's `stacks`."""

    def __init__(self, field: Field, slot: int) -> None:
        self.id = field.id
        self.name = field.name
        self.slot = slot
        self.is_key = field.id == KEY_FIELD.id
        self.convert: Any = converter(field)
        self.is_bytes = self.convert is None


class LocalPage:
    """A page's blocks: their `bounds` in the column, `places` in a tar, checksums, and each value's first."""

    def __init__(self, index: IndexPage, offsets: Any) -> None:
        self.bounds = index.bounds
        self.checksums = index.checksums
        self.places = index.places
        # A search of the bounds at each read would wait for memory several times in a row.
        self.first_blocks = np.empty(index.last - index.first, np.int32).data
        primitives.find_blocks(self.bounds, offsets[index.first : index.last], self.first_blocks)


class HeldBlock:
    """A checked copy of the block that a batch has last read of a field. Its neighbours are often next."""

    def __init__(self) -> None:
        self.column: MappedColumn | None = None
        self.start = 0
        self.end = 0
        self.data = b""


class PagedColumn:
    """A column's index. Once its page is read, value `e` is from `offsets[e]` up to `offsets[e + 1]`."""

    def __init__(self, reader: ColumnReader, fetcher: Fetcher) -> None:
        self.reader = reader
        self.fetcher = fetcher
        self.offsets = reader.offsets
        self.pages: list[LocalPage | None] = [None] * reader.page_count

    def page(self, entry: int) -> LocalPage:
        number = entry >> _PAGE_BITS
        page = self.pages[number]
        if page is None:
            page = LocalPage(self.fetcher.run(self.reader.page, number), self.reader.offsets)
            self.pages[number] = page
        return page


class TarColumn(PagedColumn):
    """A column that is in a tar. Other programs may cut that short, so it is read, and never mapped."""

    def __init__(self, reader: ColumnReader, fetcher: Fetcher) -> None:
        PagedColumn.__init__(self, reader, fetcher)
        self.tar = reader.column.tar

    def read(self, entry: int) -> bytes | None:
        """The value, if it is one block."""
        page = self.page(entry)
        start = self.offsets[entry]
        end = self.offsets[entry + 1]
        block = page.first_blocks[entry & _PAGE_MASK]
        if start == end or page.bounds[block] != start or page.bounds[block + 1] != end:
            return None
        file = self.file()
        if file is None:
            return None
        try:
            data = read_some(file.descriptor, end - start, page.places[block])
        except OSError:
            return None
        return data if len(data) == end - start and checksum(data) == page.checksums[block] else None

    def ask(self, entry: int) -> None:
        """Have the kernel start to read a value."""
        page = self.page(entry)
        size = self.offsets[entry + 1] - self.offsets[entry]
        file = self.file()
        if file is not None and size:
            place = page.places[page.first_blocks[entry & _PAGE_MASK]]
            will_read_file(file.descriptor, place, place + size)

    def file(self) -> Any:
        tars = self.fetcher.tars
        try:
            return None if tars is None or self.tar is None else tars.local_file(self.tar)
        except ChunkstoreError:
            return None


class MappedColumn(PagedColumn):
    """A column's bytes in memory, unchecked."""

    def __init__(self, files: MappedFiles, reader: ColumnReader, fetcher: Fetcher) -> None:
        PagedColumn.__init__(self, reader, fetcher)
        self.files = files
        self.is_covered = False
        self.file_size = files.file_size
        self.attached = files.attached
        self.data = files.buffer
        self.view = memoryview(files.buffer)
        self.source = self.view

    def read(self, entry: int, held: HeldBlock | None) -> bytes | None:
        """The value, out of a copy of its block that has been hashed while it is in the processor's cache."""
        page = self.pages[entry >> _PAGE_BITS]
        if page is None:
            page = self.page(entry)
        start = self.offsets[entry]
        end = self.offsets[entry + 1]
        if start == end:
            return b""
        if held is not None and held.column is self and held.start <= start and end <= held.end:
            return primitives.part(held.data, start - held.start, end - held.start)
        block = page.first_blocks[entry & _PAGE_MASK]
        first = page.bounds[block]
        stop = page.bounds[block + 1]
        if stop < end:
            return primitives.cut(self.data, start, end) if self.check(entry) else None
        if not self.is_covered and not self.cover(first, stop):
            return None
        if held is None or stop - first == end - start:
            return primitives.checked_part(self.data, first, stop, page.checksums[block], start, end)
        data = primitives.checked_part(self.data, first, stop, page.checksums[block], first, stop)
        if data is None:
            return None
        held.column = self
        held.start = first
        held.end = stop
        held.data = data
        return primitives.part(data, start - first, end - first)

    def check(self, entry: int) -> bool:
        """Check a value's blocks in place, for a caller that takes its bytes at once."""
        page = self.page(entry)
        start = self.offsets[entry]
        end = self.offsets[entry + 1]
        if start == end:
            return True
        block = page.first_blocks[entry & _PAGE_MASK]
        start = page.bounds[block]
        while start < end:
            stop = page.bounds[block + 1]
            if not self.is_covered and not self.cover(start, stop):
                return False
            if primitives.checksum_of(self.source, start, stop) != page.checksums[block]:
                return False
            start = stop
            block += 1
        return True

    def prefetch(self, entry: int, step: int) -> None:
        """Have the processor start on what a read needs. Each step uses what the one before has fetched."""
        page = self.pages[entry >> _PAGE_BITS]
        if page is None:
            return
        if step == _PLACE:
            primitives.prefetch_item(self.offsets, entry)
            primitives.prefetch_item(page.first_blocks, entry & _PAGE_MASK)
            return
        block = page.first_blocks[entry & _PAGE_MASK]
        if step == _BLOCK:
            primitives.prefetch_item(page.bounds, block)
            primitives.prefetch_item(page.checksums, block)
        elif block < len(page.checksums):
            primitives.prefetch(self.data, page.bounds[block], page.bounds[block + 1])

    def cover(self, start: int, end: int) -> bool:
        if self.is_covered:
            return True
        number = start // self.file_size
        if number == (end - 1) // self.file_size and self.attached[number]:
            return True
        if not self.files.cover(start, end):
            return False
        self.is_covered = self.files.is_complete
        return True

    def ask(self, entry: int, in_batch: bool) -> bool:
        """Have the kernel start to read the blocks of a value. Say whether they are mapped."""
        page = self.page(entry)
        start = self.offsets[entry]
        end = self.offsets[entry + 1]
        if start == end:
            return True
        block = page.first_blocks[entry & _PAGE_MASK]
        start = page.bounds[block]
        if page.bounds[block + 1] < end:
            block = primitives.count_up_to(page.bounds, end - 1) - 1
        end = page.bounds[block + 1]
        if not self.is_covered and not self.cover(start, end):
            return False
        self.files.ask(start, end, in_batch)
        return True


class LocalColumn:
    """One column. `mapped` is `None` until it is needed, and stays so if the column cannot be mapped."""

    def __init__(self, reader: ColumnReader, fetcher: Fetcher, may_map: bool) -> None:
        self.reader = reader
        self.fetcher = fetcher
        self.may_map = may_map and can_map(reader)
        self.in_tar = TarColumn(reader, fetcher) if reader.column.tar else None
        self.mapped: MappedColumn | None = None
        self.gathered_layout = None
        """The layout that a gather has last found this column to have."""

    def map(self) -> MappedColumn | None:
        mapped = self.mapped
        if mapped is not None or not self.may_map:
            return mapped
        files = map_column(self.reader, self.fetcher, self)
        if files is None:
            return None
        mapped = MappedColumn(files, self.reader, self.fetcher)
        self.mapped = mapped
        return mapped

    def unmap(self) -> None:
        self.mapped = None

    def has_page_of(self, entry: int) -> bool:
        mapped = self.mapped
        if mapped is not None and mapped.pages[entry >> _PAGE_BITS] is not None:
            return True
        return self.reader.has_page_of(entry)

    def read(self, entry: int, held: HeldBlock | None) -> bytes:
        data = None
        mapped = self.map()
        if mapped is not None:
            data = mapped.read(entry, held)
        elif self.in_tar is not None:
            data = self.in_tar.read(entry)
        if data is None:
            return self.reader.get(Entry(entry))
        return data

    def extend(
        self, values: list[Any], first: int, count: int, field: LocalField, raw: bool, held: HeldBlock
    ) -> None:
        """Append the values of up to `count` consecutive entries: at least one, and no more than a page has.

        With `raw` they are the stored bytes, and a large one is a view of the mapping.
        """
        mapped = self.map()
        if mapped is not None:
            mapped.page(first)
        for entry in range(first, min(first + count, (first | _PAGE_MASK) + 1)):
            if not raw:
                values.append(self.convert(self.read(entry, held), entry, field))
                continue
            if mapped is not None:
                start = mapped.offsets[entry]
                end = mapped.offsets[entry + 1]
                if end - start >= _VIEWED_FROM and mapped.check(entry):
                    values.append(mapped.view[start:end])
                    continue
            values.append(self.read(entry, held))

    def convert(self, data: bytes, entry: int, field: LocalField) -> Any:
        if field.is_bytes:
            return data
        if field.is_key:
            return data.decode("utf-8", "surrogateescape")
        try:
            return field.convert(self.reader, Entry(entry), data)
        except Damage as error:
            raise corruption(self.fetcher.storage, error) from None

    def ask(self, entry: int, in_batch: bool, unmapped: list[Range]) -> None:
        """Ask for a value's bytes, or else add their ranges to `unmapped`."""
        if self.in_tar is not None:
            self.in_tar.ask(entry)
            return
        mapped = self.map()
        if mapped is None or not mapped.ask(entry, in_batch):
            unmapped.extend(self.fetcher.run(self.reader.block_ranges, Entry(entry)))


class LocalRuns:
    """A `RowMap`, for one row at a time."""

    def __init__(self, rows: RowMap) -> None:
        self.starts = _view(rows.starts)
        self.ends = _view(rows.ends)
        self.firsts = _view(rows.firsts)

    def run_of(self, row: int) -> int:
        """The run that has this row, or -1."""
        run = primitives.count_up_to(self.starts, row) - 1
        if run < 0 or row >= self.ends[run]:
            return -1
        return run

    def rank_of(self, row: int) -> int:
        """The rank of a member of a set, or -1."""
        run = self.run_of(row)
        if run < 0:
            return -1
        return row - self.starts[run] + self.firsts[run]

    def row_at(self, rank: int) -> int:
        run = primitives.count_up_to(self.firsts, rank) - 1
        return rank - self.firsts[run] + self.starts[run]


class LocalStack:
    """One field of one segment.

    A first column whose entries are the rows is its `base`. With no layer above it, that is also `only`.
    """

    def __init__(self, stack: Stack, fetcher: Fetcher, may_map: bool) -> None:
        self.stack = stack
        self.fetcher = fetcher
        self.may_map = may_map
        self.runs = LocalRuns(stack.map)
        self.layers = _view(stack.owners)
        self.columns: list[LocalColumn | None] = [None] * stack.layer_count
        self.base = self.column(0) if stack.has_plain_base else None
        self.only = self.base if stack.is_plain else None

    def run_of(self, row: int) -> int:
        """The run that has this row's value, or -1 if it has none."""
        if self.only is not None:
            return 0
        return self.runs.run_of(row)

    def column_of(self, run: int) -> LocalColumn:
        if self.only is not None:
            return self.only
        return self.column(self.layers[run])

    def entry_of(self, run: int, row: int) -> int:
        if self.only is not None:
            return row
        return row - self.runs.starts[run] + self.runs.firsts[run]

    def column(self, layer: int) -> LocalColumn:
        column = self.columns[layer]
        if column is None:
            column = LocalColumn(self.stack.reader(layer), self.fetcher, self.may_map)
            self.columns[layer] = column
        return column

    def value(self, row: int, field: LocalField, held: HeldBlock | None) -> Any:
        run = self.run_of(row)
        if run < 0:
            return None
        column = self.column_of(run)
        entry = self.entry_of(run, row)
        return column.convert(column.read(entry, held), entry, field)


class LocalSegment:
    """One segment, which has the positions from `start` up to `end`."""

    def __init__(self, reader: SegmentReader, fetcher: Fetcher, slots: int, may_map: bool) -> None:
        self.reader = reader
        self.fetcher = fetcher
        self.may_map = may_map
        self.start = int(reader.start)
        self.end = reader.start + reader.segment.live
        self.base = reader.segment.base
        self.span = reader.segment.span
        self.kept = None if reader.kept is None else LocalRuns(reader.kept)
        self.numbered = None if reader.numbered is None else LocalRuns(reader.numbered)
        self.stacks: list[LocalStack | None] = [None] * slots
        self.only_columns: list[LocalColumn | None] = [None] * slots
        """Each stack's `only`, one step nearer."""

    def row_at(self, position: int) -> int:
        if self.kept is None:
            return position - self.start
        return self.kept.row_at(position - self.start)

    def position_of(self, number: int) -> int:
        """The position of the sample with this row number, or -1 if it is gone."""
        row = number - self.base
        if row >= self.span:
            return -1
        if self.numbered is not None:
            row = self.numbered.rank_of(row)
        rank = row
        if self.kept is not None:
            rank = self.kept.rank_of(row)
        if rank < 0:
            return -1
        return self.start + rank

    def stack(self, field: LocalField) -> LocalStack:
        stack = self.stacks[field.slot]
        if stack is None:
            stack = LocalStack(self.fetcher.run(self.reader.stack, field.id), self.fetcher, self.may_map)
            self.stacks[field.slot] = stack
            self.only_columns[field.slot] = stack.only
        return stack

    def sample(
        self, row: int, fields: tuple[LocalField, ...], holds: list[HeldBlock] | None
    ) -> dict[str, Any]:
        """`holds` has an item for each field."""
        # The usual case is spelled out, since uncompiled each call costs as much as a value.
        sample: dict[str, Any] = {}
        for place, field in enumerate(fields):
            held = None if holds is None else holds[place]
            column = self.only_columns[field.slot]
            mapped = None if column is None else column.mapped
            if column is None or mapped is None:
                value = self.stack(field).value(row, field, held)
                if value is not None:
                    sample[field.name] = value
                continue
            data = mapped.read(row, held)
            if data is None:
                data = column.read(row, None)
            if field.is_bytes:
                sample[field.name] = data
            elif field.is_key:
                sample[field.name] = data.decode("utf-8", "surrogateescape")
            else:
                sample[field.name] = column.convert(data, row, field)
        return sample

    def prefetch(self, row: int, fields: tuple[LocalField, ...], step: int) -> None:
        """Have the processor fetch for all of a sample's values at once, where `sample` would wait for each.

        It looks where the values are unless they have been changed, which is good enough for a prefetch.
        """
        for field in fields:
            stack = self.stacks[field.slot]
            if stack is not None and stack.base is not None and stack.base.mapped is not None:
                stack.base.mapped.prefetch(row, step)


class LocalBucket:
    """A bucket of the key index, as a hash table in which a look-up touches one line of memory.

    An item packs the low bits of a hash above a row number, or is -1. It is in its hash's cell or, with no
    empty item between, in a later one.
    """

    def __init__(self, hashes: Hashes, numbers: Ints, bucket: int, run: LocalKeyRun) -> None:
        high_bits = (hashes >> np.uint64(32)).astype(np.int64)
        cells = high_bits * run.bucket_count >> _CELL_SHIFT
        # A malformed bucket may hold the hashes of others.
        cells = np.clip(cells - (bucket << _CELL_BITS), 0, _CELL_MASK)
        counted = np.arange(len(cells))
        places = np.maximum.accumulate(cells - counted) + counted
        items = np.full(places.max(initial=_CELL_MASK) + 2, -1, np.int64)
        tags = hashes.view(np.int64) & run.tag_mask
        items[places] = tags << run.number_bits | numbers
        self.items = items.data


class LocalKeyRun:
    """A run of the key index, with those of its buckets that have been read."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.bucket_count = run.buckets
        self.buckets: dict[int, LocalBucket] = {}
        number_bits = (run.base + run.span).bit_length()
        self.number_bits = number_bits
        self.number_mask = (1 << number_bits) - 1
        self.tag_mask = (1 << (63 - number_bits)) - 1


class SegmentTable:
    """The segments in order, each `None` until it is needed. A group that is not listed yet is one item.

    Only the items of `segments` change. Listing a group makes a new table.
    """

    def __init__(self, starts: Ints, bases: Ints, groups: Ints, segments: list[LocalSegment | None]) -> None:
        self.starts = _view(starts)
        self.bases = _view(bases)
        self.groups = groups
        self.segments = segments

    def with_group(self, group: int, starts: Ints, bases: Ints) -> SegmentTable:
        first, last = self.groups.searchsorted([group, group + 1]).tolist()
        if last - first == len(starts):
            return self
        return SegmentTable(
            np.concatenate((self.starts[:first], starts, self.starts[last:])),
            np.concatenate((self.bases[:first], bases, self.bases[last:])),
            np.concatenate((self.groups[:first], np.full(len(starts), group), self.groups[last:])),
            self.segments[:first] + [None] * len(starts) + self.segments[last:],
        )


class LocalReader:
    """Reads one version from a store that is not remote. Positions must be in range.

    All that it keeps hangs on an item of the fetcher's index cache, and goes when that is evicted.
    """

    def __init__(
        self, schema: Sequence[Field], catalog: Catalog, key_index: KeyIndex, fetcher: Fetcher, may_map: bool
    ) -> None:
        self.catalog = catalog
        self.fetcher = fetcher
        self.may_map = may_map
        self.known_fields: dict[int, LocalField] = {}
        self.slots = {field.id: slot for slot, field in enumerate((KEY_FIELD, *schema))}
        self.key_runs = [LocalKeyRun(run) for run in key_index.runs]
        starts, bases = catalog.group_bounds()
        self.table = SegmentTable(starts, bases, np.arange(len(starts)), [None] * len(starts))
        self.is_cold = True
        self.until_look = _LOOK_EVERY
        self.next_in_order = -1
        self.asked_ahead: set[int] = set()
        """The positions that `ask_ahead` has asked for, and that their reads need not ask for again."""
        self.fields_asked_ahead: tuple[LocalField, ...] = ()

    def fields(self, fields: Sequence[Field]) -> tuple[LocalField, ...]:
        """The form in which the other methods take fields."""
        found = []
        for field in fields:
            if field.id not in self.known_fields:
                self.known_fields[field.id] = LocalField(field, self.slots[field.id])
            found.append(self.known_fields[field.id])
        return tuple(found)

    def sample(self, position: int, fields: tuple[LocalField, ...]) -> dict[str, Any]:
        return self.sample_of(self.segment_at(position), position, fields)

    def sample_by_id(self, key: str, fields: tuple[LocalField, ...]) -> dict[str, Any] | None:
        """The sample, in the plain case that just one may have this id, and that it does."""
        try:
            digest = hash_key(key.encode())
        except UnicodeError:
            return None
        owner = None
        found = -1
        for number in self.numbers_under(digest):
            segment = self.segment_covering(number)
            if segment is None:
                continue
            position = segment.position_of(number)
            if position < 0:
                continue
            if owner is not None:
                return None
            owner = segment
            found = position
        if owner is None:
            return None
        sample = self.sample_of(owner, found, fields)
        return sample if sample[KEY] == key else None

    def sample_of(
        self, segment: LocalSegment, position: int, fields: tuple[LocalField, ...]
    ) -> dict[str, Any]:
        self.until_look -= 1
        if (self.is_cold or self.until_look <= 0) and position != self.next_in_order:
            self.ask_if_cold(_view([position]), fields)
        self.next_in_order = position + 1
        row = segment.row_at(position)
        if _PREFETCHES:
            for step in range(_STEPS):
                segment.prefetch(row, fields, step)
        return segment.sample(row, fields, None)

    def take(self, positions: Ints, fields: tuple[LocalField, ...]) -> list[dict[str, Any]]:
        wanted = _view(positions)
        self.announce(wanted, fields)
        samples = []
        holds = _holds_for(wanted, fields)
        for place in range(len(wanted)):
            if _PREFETCHES:
                self.prefetch_after(wanted, place, fields, _STEPS)
            segment = self.segment_at(wanted[place])
            samples.append(segment.sample(segment.row_at(wanted[place]), fields, holds))
        return samples

    def iterate(self, positions: Ints, fields: tuple[LocalField, ...]) -> Iterator[dict[str, Any]]:
        """`take`, with each sample read only when it is asked for."""
        wanted = _view(positions)
        self.announce(wanted, fields)
        return SampleIterator(self, wanted, fields)

    def columns(self, positions: Ints, fields: tuple[LocalField, ...], raw: bool) -> list[list[Any]]:
        """Each field's values, `None` where absent. With `raw`, their stored bytes, perhaps as views."""
        wanted = _view(positions)
        self.announce(wanted, fields)
        is_run = len(wanted) > 0 and _are_consecutive(wanted)
        columns = []
        for field in fields:
            values: list[Any] = []
            held = HeldBlock()
            while len(values) < len(wanted):
                position = wanted[len(values)]
                segment = self.segment_at(position)
                row = segment.row_at(position)
                stack = segment.stack(field)
                run = stack.run_of(row)
                if run < 0:
                    values.append(None)
                    continue
                count = 1
                if is_run and stack.only is not None and segment.kept is None:
                    count = min(len(wanted) - len(values), segment.end - position)
                stack.column_of(run).extend(values, stack.entry_of(run, row), count, field, raw, held)
            columns.append(values)
        return columns

    def gather(self, positions: Ints, field: LocalField, layout: Any, out: Any) -> bool:
        """Copy each value, less its header, into its part of `out`, and say whether all had the layout."""
        wanted = _view(positions)
        fields = (field,)
        self.announce(wanted, fields)
        target = out.data
        header = layout.header
        header_size = len(header)
        size = layout.size - header_size
        for place in range(len(wanted)):
            if _PREFETCHES:
                self.prefetch_after(wanted, place, fields, _STEPS)
            segment = self.segment_at(wanted[place])
            row = segment.row_at(wanted[place])
            stack = segment.stack(field)
            run = stack.run_of(row)
            if run < 0:
                return False
            column = stack.column_of(run)
            if column.gathered_layout is not layout:
                if not layout.fits(column.reader.column):
                    return False
                column.gathered_layout = layout
            entry = stack.entry_of(run, row)
            mapped = column.map()
            if mapped is None or not mapped.check(entry):
                return False
            start = mapped.offsets[entry]
            if header_size and not primitives.holds_at(mapped.data, start, header):
                return False
            primitives.copy(target, place * size, mapped.source, start + header_size, size)
        return True

    def prefetch_after(self, positions: Any, place: int, fields: tuple[LocalField, ...], steps: int) -> None:
        """Have the processor start on the samples that come a little later in a batch."""
        for step in range(steps):
            later = place + (steps - step) * _PREFETCHED_AHEAD
            if later < len(positions):
                segment = self.segment_at(positions[later])
                segment.prefetch(segment.row_at(positions[later]), fields, step)

    def candidates(self, keys: Sequence[bytes]) -> list[list[int]]:
        """For each id, the positions of the samples whose ids have its hash."""
        found = []
        for first in range(0, len(keys), _KEYS_AT_ONCE):
            digests = list(map(hash_key, keys[first : first + _KEYS_AT_ONCE]))
            if len(digests) > 1 and self.is_cold:
                self.load_buckets_of(digests)
            for digest in digests:
                found.append(self.positions_under(digest))
        return found

    def ask_ahead(self, positions: Ints, fields: tuple[LocalField, ...]) -> None:
        """Have the disk start on samples that will be read soon, if reads are cold."""
        self.until_look = 0
        self.announce(_view(positions), fields)
        if fields is not self.fields_asked_ahead or len(self.asked_ahead) > _MAX_ASKED_AHEAD:
            self.asked_ahead.clear()
            self.fields_asked_ahead = fields
        if self.is_cold:
            self.asked_ahead.update(positions.tolist())

    def announce(self, positions: Any, fields: tuple[LocalField, ...]) -> None:
        count = len(positions)
        if count == 0:
            return
        # A batch of a few dozen is always worth a look, since it could be made to wait for each page.
        self.until_look -= _BATCH_WEIGHT * count
        if self.is_cold or self.until_look <= 0:
            # Asking for exact ranges would keep the kernel from reading ahead of a scan.
            goes_on = count > 1 or positions[0] == self.next_in_order
            if not (goes_on and _are_consecutive(positions)):
                self.ask_if_cold(positions, fields)
        self.next_in_order = positions[count - 1] + 1

    def ask_if_cold(self, positions: Any, fields: tuple[LocalField, ...]) -> None:
        in_batch = len(positions) > 1
        try:
            asked = 0
            if self.until_look <= 0:
                self.until_look = _LOOK_EVERY
                asked = 1
                self.ask(positions[:asked], fields, in_batch)
                self.is_cold = self.fetcher.coldness.look()
            if self.is_cold:
                self.ask(positions[asked:], fields, in_batch)
        except CorruptionError:
            return  # The read of the sample that the damage touches will report it.

    def ask(self, positions: Any, fields: tuple[LocalField, ...], in_batch: bool) -> None:
        """Ask the kernel for these samples' blocks. A page fault would read 512 KiB around each."""
        unmapped: list[Range] = []
        unindexed = []
        for place in range(len(positions)):
            if _PREFETCHES:
                self.prefetch_after(positions, place, fields, _BLOCK + 1)
            if fields is self.fields_asked_ahead and positions[place] in self.asked_ahead:
                self.asked_ahead.discard(positions[place])
                continue
            segment = self.segment_at(positions[place])
            row = segment.row_at(positions[place])
            for field in fields:
                stack = segment.stack(field)
                run = stack.run_of(row)
                if run < 0:
                    continue
                column = stack.column_of(run)
                entry = stack.entry_of(run, row)
                if column.has_page_of(entry):
                    column.ask(entry, in_batch, unmapped)
                else:
                    unindexed.append((column, entry))
        if unindexed:
            self.load_pages(unindexed)
            for column, entry in unindexed:
                column.ask(entry, in_batch, unmapped)
        if unmapped:
            will_read(self.fetcher.storage, unmapped)

    def load_pages(self, entries: list[tuple[LocalColumn, int]]) -> None:
        """Read the index pages of these entries side by side."""
        pages = set()
        for column, entry in entries:
            pages.add((column.reader, entry >> _PAGE_BITS))
        self.fetcher.run(_read_pages, pages)

    def segment_at(self, position: int) -> LocalSegment:
        table = self.table
        segment = table.segments[primitives.count_up_to(table.starts, position) - 1]
        if segment is None:
            return self.keep(self.fetcher.run(self.catalog.at, Position(position)))
        return segment

    def segment_covering(self, number: int) -> LocalSegment | None:
        """The last segment that starts at this row number or before, unless the number is in none."""
        table = self.table
        place = primitives.count_up_to(table.bases, number) - 1
        if place < 0:
            return None
        segment = table.segments[place]
        if segment is not None:
            return segment
        reader = self.fetcher.run(self.catalog.covering, number)
        if reader is None:
            return None
        return self.keep(reader)

    def keep(self, reader: SegmentReader) -> LocalSegment:
        segment = LocalSegment(reader, self.fetcher, len(self.slots), self.may_map)
        group, starts, bases = self.fetcher.run(self.catalog.neighbours, reader.segment)
        table = self.table.with_group(group, starts, bases)
        table.segments[primitives.count_up_to(table.bases, segment.base) - 1] = segment
        self.table = table
        self.fetcher.indexes.on_eviction(reader.cache_key, partial(self.forget, segment.base))
        return segment

    def forget(self, base: int) -> None:
        table = self.table
        table.segments[primitives.count_up_to(table.bases, base) - 1] = None

    def positions_under(self, digest: int) -> list[int]:
        """The positions of the samples whose ids may have this hash."""
        positions = []
        for number in self.numbers_under(digest):
            segment = self.segment_covering(number)
            position = -1 if segment is None else segment.position_of(number)
            if position >= 0:
                positions.append(position)
        return positions

    def numbers_under(self, digest: int) -> list[int]:
        numbers = []
        for run in self.key_runs:
            cell = (digest >> 32) * run.bucket_count >> _CELL_SHIFT
            bucket = run.buckets.get(cell >> _CELL_BITS)
            if bucket is None:
                bucket = self.load_buckets(run, [cell >> _CELL_BITS])[0]
            tag = digest & run.tag_mask
            at = cell & _CELL_MASK
            item = bucket.items[at]
            while item >= 0:
                if item >> run.number_bits == tag:
                    numbers.append(item & run.number_mask)
                at += 1
                item = bucket.items[at]
        return numbers

    def load_buckets_of(self, digests: list[int]) -> None:
        for run in self.key_runs:
            missing = set()
            for digest in digests:
                number = (digest >> 32) * run.bucket_count >> 32
                if number not in run.buckets:
                    missing.add(number)
            if missing:
                self.load_buckets(run, sorted(missing))

    def load_buckets(self, run: LocalKeyRun, wanted: list[int]) -> list[LocalBucket]:
        """Read these buckets side by side, and keep them."""
        indexes = self.fetcher.indexes
        found = self.fetcher.run(read_buckets, run.run, wanted)
        buckets = []
        for number, (hashes, numbers) in zip(wanted, found, strict=True):
            bucket = LocalBucket(hashes, numbers, number, run)
            buckets.append(bucket)
            run.buckets[number] = bucket
            indexes.add((run, number), bucket, 8 * len(bucket.items) + _BUCKET_OVERHEAD)
            indexes.on_eviction((run, number), partial(run.buckets.pop, number, None))
        return buckets


class SampleIterator:
    """What `LocalReader.iterate` gives."""

    def __init__(self, reader: LocalReader, positions: Any, fields: tuple[LocalField, ...]) -> None:
        self.reader = reader
        self.positions = positions
        self.fields = fields
        self.holds = _holds_for(positions, fields)
        self.place = 0

    def __iter__(self) -> SampleIterator:
        return self

    def __next__(self) -> dict[str, Any]:
        if self.place >= len(self.positions):
            raise StopIteration
        position = self.positions[self.place]
        self.place += 1
        segment = self.reader.segment_at(position)
        return segment.sample(segment.row_at(position), self.fields, self.holds)


def _holds_for(positions: Any, fields: tuple[LocalField, ...]) -> list[HeldBlock] | None:
    """`None` for samples that are too far apart to share blocks."""
    count = len(positions)
    if count < 2 or abs(positions[count - 1] - positions[0]) > _NEAR * count:
        return None
    return [HeldBlock() for _ in fields]


def _view(numbers: Any) -> Any:
    """Numbers in the form that is quickest to index, compiled or not."""
    return np.ascontiguousarray(numbers, np.int64).data


def _are_consecutive(positions: Any) -> bool:
    first = positions[0]
    for place in range(len(positions)):  # noqa: SIM110 (a generator would not compile to a plain loop)
        if positions[place] != first + place:
            return False
    return True


def _read_pages(pages: set[tuple[ColumnReader, int]]) -> Any:
    return together([reader.page(number) for reader, number in pages])
