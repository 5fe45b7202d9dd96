// Vectors of 8 floats, and how they are read from tensors and written to them.
//
// All arithmetic is in fp32, and in vectors even at the end of a row. So an element's result does
// not depend on its place. Sizes, strides and offsets count elements, not bytes.
#pragma once

#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define LANES 8
// Less work than this, in elements, is not worth waking other threads for.
#define PARALLEL_ELEMENTS 32768

typedef float vec __attribute__((vector_size(4 * LANES)));
enum { FP32, BF16, FP16 };  // as in `DTYPES` of library.py
enum { DONE, NO_MEMORY, OUTSIDE_CACHE };  // what a kernel returns

// A tensor's elements, from some element on.
typedef struct {
    char *address;
    long dtype;
} elements;

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long round_up(long count, long step) { return (count + step - 1) / step * step; }
INLINE long element_size(elements x) { return x.dtype == FP32 ? 4 : 2; }
INLINE elements floats(const float *x) { return (elements){(char *)x, FP32}; }
INLINE elements skip(elements x, long n) { return (elements){x.address + n * element_size(x), x.dtype}; }
INLINE float *allocate(long count) { return aligned_alloc(64, round_up(4 * count + 1, 64)); }

INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec is_less(vec a, vec b) { return _mm256_cmp_ps(a, b, _CMP_LT_OQ); }  // false for NaN
INLINE vec where(vec mask, vec yes, vec no) { return _mm256_blendv_ps(no, yes, mask); }
INLINE vec first_lanes(long count) { return is_less((vec){0, 1, 2, 3, 4, 5, 6, 7}, splat(count)); }
INLINE float sum_lanes(vec x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

INLINE vec load_whole(elements x) {
    if (x.dtype == FP32) return _mm256_loadu_ps((float *)x.address);
    __m128i bits = _mm_loadu_si128((__m128i *)x.address);
    if (x.dtype == FP16) return _mm256_cvtph_ps(bits);
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16);
}

// Rounds to the nearest, and ties to even, as torch does.
INLINE void store_whole(elements x, vec value) {
    if (x.dtype == FP32) {
        _mm256_storeu_ps((float *)x.address, value);
    } else if (x.dtype == FP16) {
        _mm_storeu_si128((__m128i *)x.address, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
    } else {
        typedef unsigned words __attribute__((vector_size(32)));
        words bits = (words)where(_mm256_cmp_ps(value, value, _CMP_UNORD_Q), splat(NAN), value);
        __m256i high = (__m256i)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
        __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1));
        _mm_storeu_si128((__m128i *)x.address, packed);
    }
}

static __attribute__((noinline, unused)) vec load_part(elements x, long count) {
    char part[sizeof(vec)] = {0};
    if (count > 0) memcpy(part, x.address, count * element_size(x));
    return load_whole((elements){part, x.dtype});
}

static __attribute__((noinline, unused)) void store_part(elements x, long count, vec value) {
    char part[sizeof(vec)];
    store_whole((elements){part, x.dtype}, value);
    if (count > 0) memcpy(x.address, part, count * element_size(x));
}

// The elements from `at` on of a row that has `width`. Lanes past its end are 0.
INLINE vec load(elements row, long at, long width) {
    return width - at >= LANES ? load_whole(skip(row, at)) : load_part(skip(row, at), width - at);
}

INLINE void store(elements row, long at, long width, vec value) {
    if (width - at >= LANES) store_whole(skip(row, at), value);
    else store_part(skip(row, at), width - at, value);
}

// e to the power of x, to about one unit in the last place. It is 0 below -87, and NaN stays NaN.
INLINE vec exponential(vec x) {
    // e^x = 2^n e^r, where r = x - n ln 2 is small. ln 2 is split, so that n times its first part is exact.
    vec n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    vec r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vec series = splat(1 / 5040.f);
#pragma GCC unroll 7
    for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(taylor[i]));
    vec power = (vec)_mm256_slli_epi32(_mm256_cvtps_epi32(n + 127), 23);
    vec result = where(is_less(splat(88), x), splat(INFINITY), series * power);
    return where(is_less(x, splat(-87)), splat(0), result);
}
