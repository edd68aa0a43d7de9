"""The compiled twin of `hashing.py`, and the compiled reader's way to the same hash."""

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint8_t, uint64_t, uintptr_t

import ctypes
import sys

import numpy as np
import xxhash

ctypedef uint64_t (*Hash)(const void* data, size_t size) noexcept nogil

# For less than this, waiting to get the interpreter's lock back costs more than other threads gain.
cdef Py_ssize_t _UNLOCKED_FROM = 1 << 20


def _address_of_hash():
    """Where xxhash's own C function is, or 0 if its module does not export it, as on Windows."""
    try:
        library = ctypes.CDLL(sys.modules[xxhash.xxh3_64_intdigest.__module__].__file__)
    except (AttributeError, KeyError, OSError):
        return 0
    # The first of these uses the widest vector instructions that the processor has.
    for name in ("XXH3_64bits_dispatch", "XXH3_64bits"):
        if hasattr(library, name):
            return ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    return 0


cdef Hash _hash = <Hash> <uintptr_t> _address_of_hash()
IS_DIRECT = _hash != NULL


cdef uint64_t hash_of(const char* data, Py_ssize_t size) except? 0 nogil:
    if _hash != NULL:
        return _hash(data, size)
    with gil:
        return xxhash.xxh3_64_intdigest(PyMemoryView_FromMemory(<char*> data, size, PyBUF_READ))


def block_checksums(const uint8_t[::1] data, sizes):
    cdef const int64_t[::1] lengths = np.ascontiguousarray(sizes, np.int64)
    checksums = np.empty(len(lengths), np.uint64)
    cdef uint64_t[::1] found = checksums
    if len(data) < _UNLOCKED_FROM:
        _hash_blocks(data, lengths, found)
    else:
        with nogil:
            _hash_blocks(data, lengths, found)
    return checksums


cdef int _hash_blocks(const uint8_t[::1] data, const int64_t[::1] sizes, uint64_t[::1] found) except -1 nogil:
    cdef Py_ssize_t block
    cdef int64_t start = 0
    cdef int64_t size
    for block in range(sizes.shape[0]):
        # A block that is cut short is hashed as it is, and so fails its check.
        size = min(max(sizes[block], 0), data.shape[0] - start)
        found[block] = hash_of(<const char*> data._data + start, size)
        start += size
    return 0
