# distutils: extra_compile_args = -O3
"""The compiled twin of `resampling.py`, which resizes straight from one array into another.

The libraries that antialias as quickly take and give only copies, which double their time.
"""

cimport cython
from libc.math cimport ceil, fabs
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport calloc, free

import numpy as np

cdef extern from "_resampling.h" nogil:
    void blend_rows(
        const uint8_t* rows, Py_ssize_t stride, const float* weights, Py_ssize_t taps, float* out, Py_ssize_t length
    )
    void blend_pixels(
        const float* row, const int64_t* firsts, const float* weights, Py_ssize_t taps, float* sums, uint8_t* out,
        Py_ssize_t count,
    )


@cython.final
cdef class _Axis:
    """A triangle filter along one axis, which widens with the scale.

    Pixel `n` of the result is made of `taps` pixels, from `low + firsts[n]` on. All are below `high`.
    """

    cdef Py_ssize_t taps, low, high
    cdef int64_t* firsts
    cdef float* weights

    @cython.cdivision(True)
    def __cinit__(self, double start, double end, Py_ssize_t length, Py_ssize_t count, bint backwards):
        if not (0 <= start < end <= length and count > 0):
            raise ValueError("the box is empty, or lies outside the picture")
        cdef double step = (end - start) / count
        cdef double reach = max(step, 1.0)
        self.taps = min(<Py_ssize_t> ceil(2 * reach), length)
        self.low = self.first_tap(start + step / 2, reach, length)
        self.high = self.low + self.taps
        self.firsts = <int64_t*> calloc(count, sizeof(int64_t))
        self.weights = <float*> calloc(count, self.taps * sizeof(float))
        if self.firsts == NULL or self.weights == NULL:
            raise MemoryError
        cdef Py_ssize_t pixel, place, first, tap
        cdef double middle, total
        cdef float* own
        for pixel in range(count):
            middle = start + (pixel + 0.5) * step
            first = max(self.first_tap(middle, reach, length), self.low)
            self.high = max(self.high, first + self.taps)
            place = count - 1 - pixel if backwards else pixel
            self.firsts[place] = first - self.low
            own = self.weights + place * self.taps
            total = 0
            for tap in range(self.taps):
                own[tap] = max(1 - fabs(first + tap + 0.5 - middle) / reach, 0.0)
                total += own[tap]
            for tap in range(self.taps):
                own[tap] /= total

    cdef Py_ssize_t first_tap(self, double middle, double reach, Py_ssize_t length) noexcept:
        return min(max(<Py_ssize_t> (middle - reach + 0.5), 0), length - self.taps)

    def __dealloc__(self):
        free(self.firsts)
        free(self.weights)


def resample(const uint8_t[:, :, ::1] pixels, bounds, size, bint mirror):
    """What `plain_resample` gives, but that it rounds once, where Pillow rounds after each axis."""
    if pixels.shape[2] != 3:
        raise ValueError("a pixel must have three channels")
    left, top, right, bottom = bounds
    cdef Py_ssize_t height = size[0]
    cdef Py_ssize_t width = size[1]
    cdef _Axis down = _Axis(top, bottom, pixels.shape[0], height, False)
    cdef _Axis across = _Axis(left, right, pixels.shape[1], width, mirror)
    cdef Py_ssize_t length = 3 * (across.high - across.low)
    cdef float[::1] scratch = np.zeros(length + 1 + 3 * width + 1, np.float32)
    result = np.empty((height, width, 3), np.uint8)
    cdef uint8_t[:, :, ::1] out = result
    cdef Py_ssize_t row
    with nogil:
        for row in range(height):
            blend_rows(
                &pixels[down.low + down.firsts[row], across.low, 0], pixels.strides[0],
                down.weights + row * down.taps, down.taps, &scratch[0], length,
            )
            blend_pixels(
                &scratch[0], across.firsts, across.weights, across.taps, &scratch[length + 1], &out[row, 0, 0], width
            )
    return result
