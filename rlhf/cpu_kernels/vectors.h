// Vectors of floats, and how they are read from tensors and written to them.
//
// All arithmetic is in fp32, and in vectors even at the end of a row. So an element's result does
// not depend on its place. Sizes, strides and offsets count elements, not bytes.
#pragma once

#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
// Less work than this, in elements, is not worth waking other threads for.
#define PARALLEL_ELEMENTS 32768

#ifdef __AVX512F__
#include "avx512.h"
#else
#include "avx2.h"
#endif

// Some processors multiply bf16 twice as fast as fp32, with a pair of numbers in each lane.
#ifdef __AVX512BF16__
#define HAS_PAIRS 1
INLINE vec multiply_add_pairs(vec a, vec b, vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#else
#define HAS_PAIRS 0
INLINE vec multiply_add_pairs(vec a, vec b, vec c) { abort(); }
#endif

typedef unsigned lane_bits __attribute__((vector_size(sizeof(vec))));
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

INLINE vec load_whole(elements x) {
    if (x.dtype == FP32) return load_floats((float *)x.address);
    return x.dtype == FP16 ? load_fp16(x.address) : load_upper_halves(x.address);
}

// Rounds to the nearest, and ties to even, as torch does.
INLINE void store_whole(elements x, vec value) {
    if (x.dtype == FP32) {
        store_floats((float *)x.address, value);
    } else if (x.dtype == FP16) {
        store_fp16(x.address, value);
    } else {
        lane_bits bits = (lane_bits)where(is_nan(value), splat(NAN), value);
        store_upper_halves(x.address, (vec)(bits + 0x7fff + (bits >> 16 & 1)));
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
    vec n = nearest_integer(x * 1.44269504f);
    vec r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vec series = splat(1 / 5040.f);
#pragma GCC unroll 7
    for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(taylor[i]));
    vec result = where(is_less(splat(88), x), splat(INFINITY), series * power_of_two(n));
    return where(is_less(x, splat(-87)), splat(0), result);
}
