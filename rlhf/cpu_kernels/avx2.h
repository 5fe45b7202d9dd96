// The instructions that vectors.h is built on, for AVX2. avx512.h has the same names.
#pragma once

#define LANES 8
#define REGISTERS 16

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef vec mask;  // true or false in each lane

INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec load_floats(const float *x) { return _mm256_loadu_ps(x); }
INLINE void store_floats(float *x, vec value) { _mm256_storeu_ps(x, value); }
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }  // b if either is NaN
INLINE vec nearest_integer(vec x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE vec power_of_two(vec n) { return (vec)_mm256_slli_epi32(_mm256_cvtps_epi32(n + 127), 23); }
INLINE float sum_lanes(vec x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

INLINE mask is_less(vec a, vec b) { return _mm256_cmp_ps(a, b, _CMP_LT_OQ); }  // false for NaN
INLINE mask is_nan(vec x) { return _mm256_cmp_ps(x, x, _CMP_UNORD_Q); }
INLINE mask either(mask a, mask b) { return _mm256_or_ps(a, b); }
INLINE mask first_lanes(long count) { return is_less((vec){0, 1, 2, 3, 4, 5, 6, 7}, splat(count)); }
INLINE vec where(mask condition, vec yes, vec no) { return _mm256_blendv_ps(no, yes, condition); }

INLINE vec load_fp16(const void *x) { return _mm256_cvtph_ps(_mm_loadu_si128(x)); }
INLINE void store_fp16(void *x, vec value) { _mm_storeu_si128(x, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

// Between 16 bits in memory and the upper half of each lane.
INLINE vec load_upper_halves(const void *x) {
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(x)), 16);
}

INLINE void store_upper_halves(void *x, vec value) {
    __m256i halves = _mm256_srli_epi32((__m256i)value, 16);
    _mm_storeu_si128(x, _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

INLINE void transpose_square(vec x[LANES]) {
    vec pairs[LANES], fours[LANES];
#pragma GCC unroll 4
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(x[i], x[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(x[i], x[i + 1]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        int from = i / 2 * 4 + i % 2;
        fours[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        fours[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        x[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        x[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
}
