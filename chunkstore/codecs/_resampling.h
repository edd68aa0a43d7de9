/* The loops of _resampling.pyx, which checks every bound. They are plain so that a compiler vectorizes them. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* AVX2 does not fuse a product with a sum, so both copies of a function give the same pixels. */
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

/* Sum `taps` rows of `length` bytes, which lie `stride` apart, each times its weight. */
FOR_EACH_PROCESSOR
static void blend_rows(
    const uint8_t* __restrict rows, ptrdiff_t stride, const float* __restrict weights, ptrdiff_t taps,
    float* __restrict out, ptrdiff_t length
) {
    for (ptrdiff_t at = 0; at < length; at++) out[at] = weights[0] * rows[at];
    for (ptrdiff_t tap = 1; tap < taps; tap++) {
        const uint8_t* row = rows + tap * stride;
        if (weights[tap] == 0) continue;
        for (ptrdiff_t at = 0; at < length; at++) out[at] += weights[tap] * row[at];
    }
}

/* A pixel has three channels, and is handled as four: so `row` and `out` have one number to spare. */
static inline void blend_with_taps(
    const float* __restrict row, const int64_t* __restrict firsts, const float* __restrict weights,
    ptrdiff_t taps, float* __restrict out, ptrdiff_t count
) {
    for (ptrdiff_t pixel = 0; pixel < count; pixel++) {
        const float* source = row + 3 * firsts[pixel];
        const float* own = weights + pixel * taps;
#if defined(__GNUC__)
        typedef float Four __attribute__((vector_size(16)));
        Four sum = {0.5f, 0.5f, 0.5f, 0.5f};
        for (ptrdiff_t tap = 0; tap < taps; tap++) {
            Four channels;
            memcpy(&channels, source + 3 * tap, sizeof channels);
            sum += own[tap] * channels;
        }
#else
        float sum[4] = {0.5f, 0.5f, 0.5f, 0.5f};
        for (ptrdiff_t tap = 0; tap < taps; tap++) {
            for (int channel = 0; channel < 4; channel++) sum[channel] += own[tap] * source[3 * tap + channel];
        }
#endif
        memcpy(out + 3 * pixel, &sum, sizeof sum);
    }
}

/* Make `count` pixels, each the weighted sum of `taps` neighbours in a row, and round them to bytes. */
FOR_EACH_PROCESSOR
static void blend_pixels(
    const float* __restrict row, const int64_t* __restrict firsts, const float* __restrict weights,
    ptrdiff_t taps, float* __restrict sums, uint8_t* __restrict out, ptrdiff_t count
) {
    /* With the usual numbers of taps as constants, the inner loop is unrolled. */
    switch (taps) {
        case 2: blend_with_taps(row, firsts, weights, 2, sums, count); break;
        case 3: blend_with_taps(row, firsts, weights, 3, sums, count); break;
        case 4: blend_with_taps(row, firsts, weights, 4, sums, count); break;
        default: blend_with_taps(row, firsts, weights, taps, sums, count);
    }
    for (ptrdiff_t at = 0; at < 3 * count; at++) {
        int32_t level = (int32_t) sums[at];
        out[at] = (uint8_t) (level < 255 ? level : 255);
    }
}
