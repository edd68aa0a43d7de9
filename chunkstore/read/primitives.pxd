# The twins of primitives.py. These are the only lines of the compiled reader that use a pointer.

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcmp, memcpy

from chunkstore.format._hashing cimport hash_of

cdef extern from *:
    """
    #if defined(__GNUC__)
    #define prefetch_line(address) __builtin_prefetch(address)
    #else
    #define prefetch_line(address) ((void) 0)
    #endif
    """
    void prefetch_line(const void* address) noexcept

cdef enum:
    SCRATCH_SIZE = 8192

ctypedef fused Item:
    int32_t
    int64_t
    uint64_t


cdef inline Py_ssize_t count_up_to(const int64_t[::1] numbers, int64_t value) noexcept:
    cdef const int64_t* items = <const int64_t*> numbers._data
    cdef Py_ssize_t low = 0
    cdef Py_ssize_t left = numbers.shape[0]
    cdef Py_ssize_t half
    if left == 0:
        return 0
    # The only choice in the loop compiles to a conditional move, which cannot be mispredicted.
    while left > 1:
        half = left >> 1
        low += half if items[low + half] <= value else 0
        left -= half
    return low + (items[low] <= value)


cdef inline bytes cut(const uint8_t[::1] data, int64_t start, int64_t end):
    if not 0 <= start <= end <= data.shape[0]:
        raise IndexError("a value lies outside its mapping")
    return PyBytes_FromStringAndSize(<const char*> data._data + start, end - start)


cdef inline bytes part(bytes data, int64_t start, int64_t end):
    if not 0 <= start <= end <= len(data):
        raise IndexError("a value lies outside its block")
    return PyBytes_FromStringAndSize(<const char*> data + start, end - start)


cdef inline bytes checked_part(
    const uint8_t[::1] data, int64_t first, int64_t stop, uint64_t expected, int64_t start, int64_t end
):
    cdef char scratch[SCRATCH_SIZE]
    cdef const char* source = <const char*> data._data + first
    cdef Py_ssize_t size = stop - first
    cdef bytes block
    if not 0 <= first <= start <= end <= stop <= data.shape[0]:
        raise IndexError("a value lies outside its block")
    if end - start < size <= SCRATCH_SIZE:
        memcpy(scratch, source, size)
        if hash_of(scratch, size) != expected:
            return None
        return PyBytes_FromStringAndSize(scratch + start - first, end - start)
    block = PyBytes_FromStringAndSize(source, size)
    if hash_of(block, size) != expected:
        return None
    return block if end - start == size else part(block, start - first, end - first)


cdef inline uint64_t checksum_of(const uint8_t[::1] view, int64_t start, int64_t end) except? 0:
    if not 0 <= start <= end <= view.shape[0]:
        raise IndexError("a block lies outside its mapping")
    return hash_of(<const char*> view._data + start, end - start)


cdef inline bint holds_at(const uint8_t[::1] data, int64_t start, bytes expected) except -1:
    cdef Py_ssize_t size = len(expected)
    if not 0 <= start <= data.shape[0] - size:
        return False
    return memcmp(<const char*> data._data + start, <const char*> expected, size) == 0


cdef inline int copy(
    uint8_t[::1] target, int64_t at, const uint8_t[::1] source, int64_t start, int64_t size
) except -1:
    if size < 0 or not 0 <= at <= target.shape[0] - size or not 0 <= start <= source.shape[0] - size:
        raise IndexError("a copy lies outside its buffers")
    memcpy(<char*> target._data + at, <const char*> source._data + start, size)
    return 0


cdef inline bint can_prefetch() noexcept:
    return True


cdef inline void prefetch(const uint8_t[::1] data, int64_t start, int64_t end) noexcept:
    if not 0 <= start <= end <= data.shape[0]:
        return
    # The processor follows a longer value by itself.
    end = min(end, start + 1280)
    start -= start & 63
    while start < end:
        prefetch_line(<const char*> data._data + start)
        start += 64


cdef inline void prefetch_item(const Item[::1] numbers, Py_ssize_t at) noexcept:
    if 0 <= at < numbers.shape[0]:
        prefetch_line(<const Item*> numbers._data + at)
