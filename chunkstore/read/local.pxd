# The types with which Cython compiles local.py. Every index is still checked, and so is every None.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

cimport chunkstore.read.primitives as primitives

ctypedef const int64_t[::1] Numbers
ctypedef uint8_t[::1] Bytes

cdef int _PAGE_BITS, _CELL_BITS, _CELL_SHIFT, _PREFETCHED_AHEAD, _PLACE, _BLOCK, _STEPS
cdef bint _PREFETCHES
cdef int64_t _PAGE_MASK, _CELL_MASK, _LOOK_EVERY, _BATCH_WEIGHT, _KEYS_AT_ONCE, _NEAR, _VIEWED_FROM


@cython.final
cdef class LocalField:
    cdef object id, convert
    cdef str name
    cdef Py_ssize_t slot
    cdef bint is_key, is_bytes


@cython.final
cdef class LocalPage:
    cdef Numbers bounds, places
    cdef const uint64_t[::1] checksums
    cdef int32_t[::1] first_blocks


@cython.final
cdef class HeldBlock:
    cdef object column
    cdef int64_t start, end
    cdef bytes data


cdef class PagedColumn:
    cdef object reader, fetcher
    cdef Numbers offsets
    cdef list pages

    @cython.locals(number=Py_ssize_t, page=LocalPage)
    cdef LocalPage page(self, int64_t entry)


@cython.final
cdef class TarColumn(PagedColumn):
    cdef object tar

    @cython.locals(page=LocalPage, start=int64_t, end=int64_t, block=Py_ssize_t, data=bytes)
    cdef bytes read(self, int64_t entry)

    @cython.locals(page=LocalPage, size=int64_t, place=int64_t)
    cdef object ask(self, int64_t entry)

    cdef object file(self)


@cython.final
cdef class MappedColumn(PagedColumn):
    cdef object files, view
    cdef bint is_covered
    cdef int64_t file_size
    cdef const uint8_t[::1] data, source, attached

    @cython.locals(page=LocalPage, start=int64_t, end=int64_t, block=Py_ssize_t, first=int64_t, stop=int64_t, data=bytes)
    cdef bytes read(self, int64_t entry, HeldBlock held)

    @cython.locals(page=LocalPage, start=int64_t, end=int64_t, block=Py_ssize_t, stop=int64_t)
    cdef bint check(self, int64_t entry) except -1

    @cython.locals(page=LocalPage, block=Py_ssize_t)
    cdef object prefetch(self, int64_t entry, int step)

    @cython.locals(number=int64_t)
    cdef bint cover(self, int64_t start, int64_t end) except -1

    @cython.locals(page=LocalPage, start=int64_t, end=int64_t, block=Py_ssize_t)
    cdef bint ask(self, int64_t entry, bint in_batch) except -1


@cython.final
cdef class LocalColumn:
    cdef object __weakref__
    cdef object reader, fetcher, gathered_layout
    cdef TarColumn in_tar
    cdef bint may_map
    cdef MappedColumn mapped

    @cython.locals(mapped=MappedColumn)
    cdef MappedColumn map(self)

    @cython.locals(mapped=MappedColumn)
    cdef bint has_page_of(self, int64_t entry) except -1

    @cython.locals(mapped=MappedColumn, data=bytes)
    cdef bytes read(self, int64_t entry, HeldBlock held)

    @cython.locals(mapped=MappedColumn, entry=int64_t, start=int64_t, end=int64_t)
    cdef object extend(self, list values, int64_t first, Py_ssize_t count, LocalField field, bint raw, HeldBlock held)

    cdef object convert(self, bytes data, int64_t entry, LocalField field)

    @cython.locals(mapped=MappedColumn)
    cdef object ask(self, int64_t entry, bint in_batch, list unmapped)


@cython.final
cdef class LocalRuns:
    cdef Numbers starts, ends, firsts

    @cython.locals(run=Py_ssize_t)
    cdef Py_ssize_t run_of(self, int64_t row) except -2

    @cython.locals(run=Py_ssize_t)
    cdef int64_t rank_of(self, int64_t row) except? -2

    @cython.locals(run=Py_ssize_t)
    cdef int64_t row_at(self, int64_t rank) except? -2


@cython.final
cdef class LocalStack:
    cdef object stack, fetcher
    cdef bint may_map
    cdef LocalRuns runs
    cdef Numbers layers
    cdef list columns
    cdef LocalColumn base, only

    cdef Py_ssize_t run_of(self, int64_t row) except -2

    cdef LocalColumn column_of(self, Py_ssize_t run)

    cdef int64_t entry_of(self, Py_ssize_t run, int64_t row) except? -2

    @cython.locals(column=LocalColumn)
    cdef LocalColumn column(self, Py_ssize_t layer)

    @cython.locals(run=Py_ssize_t, column=LocalColumn, entry=int64_t)
    cdef object value(self, int64_t row, LocalField field, HeldBlock held)


@cython.final
cdef class LocalSegment:
    cdef object reader, fetcher
    cdef bint may_map
    cdef int64_t start, end, base, span
    cdef LocalRuns kept, numbered
    cdef list stacks, only_columns

    cdef int64_t row_at(self, int64_t position) except? -2

    @cython.locals(row=int64_t, rank=int64_t)
    cdef int64_t position_of(self, int64_t number) except? -2

    @cython.locals(stack=LocalStack)
    cdef LocalStack stack(self, LocalField field)

    @cython.locals(
        place=Py_ssize_t, held=HeldBlock, sample=dict, field=LocalField, column=LocalColumn, mapped=MappedColumn,
        data=bytes,
    )
    cdef dict sample(self, int64_t row, tuple fields, list holds)

    @cython.locals(field=LocalField, stack=LocalStack)
    cdef object prefetch(self, int64_t row, tuple fields, int step)


@cython.final
cdef class LocalBucket:
    cdef Numbers items


@cython.final
cdef class LocalKeyRun:
    cdef object run
    cdef readonly uint64_t bucket_count, tag_mask
    cdef int64_t number_mask
    cdef readonly int number_bits
    cdef dict buckets


@cython.final
cdef class SegmentTable:
    cdef Numbers starts, bases
    cdef object groups
    cdef list segments

    @cython.locals(first=Py_ssize_t, last=Py_ssize_t)
    cdef SegmentTable with_group(self, object group, object starts, object bases)


@cython.final
cdef class LocalReader:
    cdef object catalog, fetcher
    cdef bint may_map, is_cold
    cdef dict slots, known_fields
    cdef list key_runs
    cdef set asked_ahead
    cdef tuple fields_asked_ahead
    cdef SegmentTable table
    cdef int64_t until_look, next_in_order

    cpdef dict sample(self, int64_t position, tuple fields)

    @cython.locals(row=int64_t, step=int)
    cdef dict sample_of(self, LocalSegment segment, int64_t position, tuple fields)

    @cython.locals(
        digest=uint64_t, number=int64_t, segment=LocalSegment, owner=LocalSegment,
        position=int64_t, found=int64_t, sample=dict,
    )
    cpdef dict sample_by_id(self, object key, tuple fields)

    @cython.locals(wanted=Numbers, samples=list, holds=list, place=Py_ssize_t, segment=LocalSegment)
    cpdef list take(self, object positions, tuple fields)

    @cython.locals(
        wanted=Numbers, is_run=bint, field=LocalField, values=list, position=int64_t, count=Py_ssize_t,
        segment=LocalSegment, row=int64_t, stack=LocalStack, run=Py_ssize_t, held=HeldBlock,
    )
    cpdef list columns(self, object positions, tuple fields, bint raw)

    @cython.locals(
        wanted=Numbers, target=Bytes, header=bytes, header_size=int64_t, size=int64_t,
        place=Py_ssize_t, segment=LocalSegment, row=int64_t, stack=LocalStack, run=Py_ssize_t,
        column=LocalColumn, entry=int64_t, mapped=MappedColumn, start=int64_t,
    )
    cpdef bint gather(self, object positions, LocalField field, object layout, object out) except -1

    @cython.locals(step=int, later=Py_ssize_t, segment=LocalSegment)
    cdef object prefetch_after(self, Numbers positions, Py_ssize_t place, tuple fields, int steps)

    @cython.locals(count=Py_ssize_t, goes_on=bint)
    cdef object announce(self, Numbers positions, tuple fields)

    @cython.locals(asked=Py_ssize_t, in_batch=cython.bint)
    cdef object ask_if_cold(self, Numbers positions, tuple fields)

    @cython.locals(
        unmapped=list, place=Py_ssize_t, segment=LocalSegment, row=int64_t, field=LocalField,
        stack=LocalStack, run=Py_ssize_t, column=LocalColumn, entry=int64_t,
    )
    cdef object ask(self, Numbers positions, tuple fields, bint in_batch)

    @cython.locals(column=LocalColumn, entry=int64_t)
    cdef object load_pages(self, list entries)

    @cython.locals(table=SegmentTable, segment=LocalSegment)
    cdef LocalSegment segment_at(self, int64_t position)

    @cython.locals(table=SegmentTable, place=Py_ssize_t, segment=LocalSegment)
    cdef LocalSegment segment_covering(self, int64_t number)

    @cython.locals(segment=LocalSegment, table=SegmentTable)
    cdef LocalSegment keep(self, object reader)

    @cython.locals(table=SegmentTable)
    cpdef object forget(self, int64_t base)

    @cython.locals(positions=list, number=int64_t, segment=LocalSegment, position=int64_t)
    cdef list positions_under(self, uint64_t digest)

    @cython.locals(
        numbers=list, run=LocalKeyRun, cell=int64_t, bucket=LocalBucket, tag=int64_t, at=Py_ssize_t, item=int64_t
    )
    cdef list numbers_under(self, uint64_t digest)

    @cython.locals(run=LocalKeyRun, digest=uint64_t)
    cdef object load_buckets_of(self, list digests)

    @cython.locals(bucket=LocalBucket)
    cdef list load_buckets(self, LocalKeyRun run, list wanted)


@cython.final
cdef class SampleIterator:
    cdef LocalReader reader
    cdef Numbers positions
    cdef Py_ssize_t place
    cdef tuple fields
    cdef list holds


@cython.locals(count=Py_ssize_t)
cdef list _holds_for(Numbers positions, tuple fields)

cdef object _view(object numbers)

@cython.locals(first=int64_t, place=Py_ssize_t)
cdef bint _are_consecutive(Numbers positions) except -1
