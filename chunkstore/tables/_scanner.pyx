# cython: language_level=3, boundscheck=False, nonecheck=False, wraparound=False, initializedcheck=False
"""Checks JSON documents and finds the values at some paths, without the GIL. `scanning.py` is its one user.

It takes only strict JSON, and gives up on whatever is in doubt. Each `skip_` function gets the first byte of
a thing and the end of its document, reads nothing from that end on, and returns the byte after the thing, or
NULL to give up.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcmp

import numpy as np

cdef extern from *:
    """
    #if defined(__GNUC__)
    #undef CYTHON_INLINE
    #define CYTHON_INLINE __inline__ __attribute__((always_inline))
    #endif
    #if defined(__GNUC__) && defined(__SSE2__)
    #include <emmintrin.h>
    #define STRIDE 16
    static CYTHON_INLINE int count_plain(const uint8_t* at, uint64_t* is_wide) {
        __m128i bytes = _mm_loadu_si128((const __m128i*) at);
        __m128i low = _mm_subs_epu8(_mm_xor_si128(bytes, _mm_set1_epi8(2)), _mm_set1_epi8(32));
        __m128i marks = _mm_cmpeq_epi8(low, _mm_setzero_si128());
        marks = _mm_or_si128(marks, _mm_cmpeq_epi8(bytes, _mm_set1_epi8(92)));
        *is_wide |= _mm_movemask_epi8(bytes);
        return _mm_movemask_epi8(marks) ? __builtin_ctz(_mm_movemask_epi8(marks)) : STRIDE;
    }
    #else
    #define STRIDE 8
    #define EACH(value) (0x0101010101010101ULL * (value))
    static CYTHON_INLINE int count_plain(const uint8_t* at, uint64_t* is_wide) {
        uint64_t word, marks;
        memcpy(&word, at, 8);
        marks = (((word ^ EACH(2)) - EACH(33)) | ((word ^ EACH(92)) - EACH(1))) & ~word & EACH(128);
        *is_wide |= word & EACH(128);
    #if defined(__GNUC__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
        return marks ? __builtin_ctzll(marks) >> 3 : STRIDE;
    #else
        return marks ? 0 : STRIDE;
    #endif
    }
    #endif
    """
    const int STRIDE
    # How many of the next STRIDE bytes surely come before a quote, a backslash or a control character. XOR
    # with 2 moves the quote to just above the control characters, so that one comparison finds both.
    int count_plain(const uint8_t* at, uint64_t* is_wide) noexcept nogil

ctypedef const uint8_t* Cursor

# The values of `scanning.Token`.
cdef enum:
    NOTHING = 0
    BOOLEAN = 1
    WHOLE = 2
    FRACTION = 4
    PLAIN_TEXT = 8
    OBJECT = 16
    OTHER = 32

cdef enum:
    MAX_DEPTH = 64
    MAX_WHOLE_DIGITS = 18
    MAX_DIGITS = 600  # Python may be set to refuse an integer of 640.

cdef struct Node:
    const char* key
    Py_ssize_t key_size
    Node* child
    Node* sibling
    Py_ssize_t last_document  # The last one that had this key.
    # The results, a row of each. They are NULL unless a path ends here.
    uint8_t* tokens
    int64_t* numbers
    int64_t* bounds

cdef struct Scan:
    Cursor origin
    Py_ssize_t document
    uint64_t is_wide  # Whether some byte was not ASCII.
    # Of the value that was skipped last.
    uint8_t token
    int64_t number


cdef inline Cursor skip_space(Cursor at, Cursor end) noexcept nogil:
    while at < end and at[0] <= 32 and (at[0] == 32 or at[0] == 10 or at[0] == 13 or at[0] == 9):
        at += 1
    return at


cdef inline bint is_digit(uint8_t letter) noexcept nogil:
    return <uint8_t> (letter - c'0') < 10


cdef inline Cursor skip_digits(Cursor at, Cursor end) noexcept nogil:
    if at == end or not is_digit(at[0]):
        return NULL
    while at < end and is_digit(at[0]):
        at += 1
    return at


cdef int code_at(Cursor at, Cursor end) noexcept nogil:
    """The number in a Unicode escape, or -1."""
    cdef int place
    cdef int code = 0
    if end - at < 6 or at[0] != c'\\' or at[1] != c'u':
        return -1
    for place in range(2, 6):
        if is_digit(at[place]):
            code = 16 * code + at[place] - c'0'
        elif c'a' <= (at[place] | 32) <= c'f':
            code = 16 * code + (at[place] | 32) - c'a' + 10
        else:
            return -1
    return code


cdef Cursor skip_escape(Cursor at, Cursor end) noexcept nogil:
    if end - at >= 2 and at[1] in b'"\\/bfnrt':
        return at + 2
    cdef int code = code_at(at, end)
    # DuckDB, which may be given the document, refuses half of a surrogate pair.
    if 0xD800 <= code < 0xDC00:
        code = code_at(at + 6, end)
        if not 0xDC00 <= code < 0xE000:
            return NULL
        return at + 12
    if code < 0 or 0xDC00 <= code < 0xE000:
        return NULL
    return at + 6


cdef inline Cursor skip_text(Scan* scan, Cursor at, Cursor end) noexcept nogil:
    cdef int plain
    cdef uint8_t token = PLAIN_TEXT
    at += 1
    while True:
        while end - at >= STRIDE:
            plain = count_plain(at, &scan.is_wide)
            if plain != STRIDE:
                at += plain
                break
            at += STRIDE
        while at < end and at[0] != c'"' and at[0] != c'\\' and at[0] >= 32:
            scan.is_wide |= at[0] & 128
            at += 1
        if at == end or at[0] < 32:
            return NULL
        if at[0] == c'"':
            scan.token = token
            return at + 1
        token = OTHER
        at = skip_escape(at, end)
        if at == NULL:
            return NULL


cdef inline Cursor skip_number(Scan* scan, Cursor at, Cursor end) noexcept nogil:
    cdef bint is_negative = at[0] == c'-'
    cdef Cursor first = at + is_negative
    cdef uint64_t size = 0
    at = first
    while at < end and is_digit(at[0]):
        size = 10 * size + (at[0] - c'0')
        at += 1
    if at == first or at - first > MAX_DIGITS or (first[0] == c'0' and at - first > 1):
        return NULL
    scan.token = WHOLE if at - first <= MAX_WHOLE_DIGITS else OTHER
    scan.number = <int64_t> (0 - size if is_negative else size)
    if at < end and at[0] == c'.':
        scan.token = FRACTION
        at = skip_digits(at + 1, end)
    if at != NULL and at < end and (at[0] | 32) == c'e':
        scan.token = FRACTION
        at += 1
        if at < end and (at[0] == c'+' or at[0] == c'-'):
            at += 1
        at = skip_digits(at, end)
    return at


cdef inline Cursor skip_word(Cursor at, Cursor end, const char* word, Py_ssize_t size) noexcept nogil:
    if end - at < size or memcmp(at, word, size):
        return NULL
    return at + size


cdef Cursor skip_list(Scan* scan, Cursor at, Cursor end, int depth) noexcept nogil:
    at = skip_space(at + 1, end)
    if at < end and at[0] == c']':
        return at + 1
    while True:
        at = skip_value(scan, at, end, NULL, depth)
        if at == NULL or at == end:
            return NULL
        if at[0] != c',':
            return at + 1 if at[0] == c']' else NULL
        at += 1


cdef inline Node* node_of(Node* node, Cursor key, Py_ssize_t size) noexcept nogil:
    while node != NULL and (node.key_size != size or memcmp(node.key, key, size)):
        node = node.sibling
    return node


cdef Cursor skip_object(Scan* scan, Cursor at, Cursor end, Node* wanted, int depth) noexcept nogil:
    """`wanted` is the first of the keys that are looked for in it, or NULL."""
    cdef Cursor key
    cdef Node* node
    at = skip_space(at + 1, end)
    if at < end and at[0] == c'}':
        return at + 1
    while at < end and at[0] == c'"':
        key = at + 1
        at = skip_text(scan, at, end)
        # An escape may spell a wanted key.
        if at == NULL or (wanted != NULL and scan.token != PLAIN_TEXT):
            return NULL
        node = node_of(wanted, key, at - 1 - key)
        if node != NULL:
            if node.last_document == scan.document:
                return NULL
            node.last_document = scan.document
        at = skip_space(at, end)
        if at == end or at[0] != c':':
            return NULL
        at = skip_value(scan, at + 1, end, node, depth)
        if at == NULL or at == end:
            return NULL
        if at[0] != c',':
            return at + 1 if at[0] == c'}' else NULL
        at = skip_space(at + 1, end)
    return NULL


cdef inline Cursor skip_value(Scan* scan, Cursor at, Cursor end, Node* node, int depth) noexcept nogil:
    """With the space on both sides of it. If a path ends at `node`, the value is recorded there."""
    cdef Cursor start = skip_space(at, end)
    if start == end or depth > MAX_DEPTH:
        return NULL
    if start[0] == c'"':
        at = skip_text(scan, start, end)
    elif start[0] <= c'9':
        at = skip_number(scan, start, end)
    elif start[0] == c'{':
        at = skip_object(scan, start, end, node.child if node != NULL else NULL, depth + 1)
        scan.token = OBJECT
    elif start[0] == c'[':
        at = skip_list(scan, start, end, depth + 1)
        scan.token = OTHER
    elif start[0] == c'n':
        at = skip_word(start, end, "null", 4)
        scan.token = NOTHING
    else:
        scan.number = start[0] == c't'
        at = skip_word(start, end, "true", 4) if scan.number else skip_word(start, end, "false", 5)
        scan.token = BOOLEAN
    if at == NULL:
        return NULL
    if node != NULL and node.tokens != NULL:
        node.tokens[scan.document] = scan.token
        node.numbers[scan.document] = scan.number
        node.bounds[2 * scan.document] = start - scan.origin
        node.bounds[2 * scan.document + 1] = at - scan.origin
    return skip_space(at, end)


cdef bint scan_all(
    Scan* scan, Py_ssize_t size, const int64_t* offsets, Py_ssize_t count, Node* nodes, Py_ssize_t node_count
) noexcept nogil:
    cdef Py_ssize_t document, place
    cdef int64_t start, stop
    for document in range(count):
        start = offsets[document]
        stop = offsets[document + 1]
        if not 0 <= start < stop <= size:
            return False
        for place in range(node_count):
            if nodes[place].tokens != NULL:
                nodes[place].tokens[document] = NOTHING
                nodes[place].numbers[document] = 0
                nodes[place].bounds[2 * document] = start
                nodes[place].bounds[2 * document + 1] = start
        scan.document = document
        if skip_value(scan, scan.origin + start, scan.origin + stop, nodes, 0) != scan.origin + stop:
            return False
    return True


def find(const uint8_t[::1] data not None, const int64_t[::1] offsets not None, list paths not None):
    """Look for `paths`, which are distinct tuples of keys as UTF-8, in the documents between `offsets`.

    Returns:
        `None` if it gives up. Else whether all text is surely ASCII, and three arrays with a row for each
        path: each value's token; its number, if it is whole or boolean; and its start and end in turn.
    """
    cdef Py_ssize_t count = offsets.shape[0] - 1
    if count < 1 or not data.shape[0]:
        return None
    tokens = np.empty((len(paths), count), np.uint8)
    numbers = np.empty((len(paths), count), np.int64)
    bounds = np.empty((len(paths), 2 * count), np.int64)
    cdef uint8_t[:, ::1] token_rows = tokens
    cdef int64_t[:, ::1] number_rows = numbers
    cdef int64_t[:, ::1] bound_rows = bounds
    # It also keeps alive the keys that the nodes point to.
    places = {(): 0}
    for path in paths:
        for depth in range(len(path)):
            places.setdefault(tuple(path[: depth + 1]), len(places))
    cdef Py_ssize_t node_count = len(places)
    cdef Py_ssize_t place, row
    cdef Scan scan = Scan(&data[0], 0, 0, NOTHING, 0)
    cdef bint is_sure
    cdef bytes key
    cdef Node* node
    cdef Node* nodes = <Node*> PyMem_Malloc(node_count * sizeof(Node))
    if nodes == NULL:
        raise MemoryError
    try:
        for path, place in places.items():
            nodes[place] = Node(NULL, 0, NULL, NULL, -1, NULL, NULL, NULL)
            if path:
                key = path[len(path) - 1]
                node = &nodes[<Py_ssize_t> places[path[: len(path) - 1]]]
                nodes[place].key = key
                nodes[place].key_size = len(key)
                nodes[place].sibling = node.child
                node.child = &nodes[place]
        for row, path in enumerate(paths):
            node = &nodes[<Py_ssize_t> places[path]]
            node.tokens = &token_rows[row, 0]
            node.numbers = &number_rows[row, 0]
            node.bounds = &bound_rows[row, 0]
        with nogil:
            is_sure = scan_all(&scan, data.shape[0], &offsets[0], count, nodes, node_count)
    finally:
        PyMem_Free(nodes)
    if not is_sure:
        return None
    return not scan.is_wide, tokens, numbers, bounds
