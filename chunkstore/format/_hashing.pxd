from libc.stdint cimport uint64_t

cdef uint64_t hash_of(const char* data, Py_ssize_t size) except? 0 nogil
