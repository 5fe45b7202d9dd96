// The instructions that vectors.h is built on, for AVX-512. avx2.h has the same names.
#pragma once

#define LANES 16
#define REGISTERS 32

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef __mmask16 mask;  // true or false in each lane

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec load_floats(const float *x) { return _mm512_loadu_ps(x); }
INLINE void store_floats(float *x, vec value) { _mm512_storeu_ps(x, value); }
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }  // b if either is NaN
INLINE vec nearest_integer(vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE vec power_of_two(vec n) { return (vec)_mm512_slli_epi32(_mm512_cvtps_epi32(n + 127), 23); }
INLINE float sum_lanes(vec x) { return _mm512_reduce_add_ps(x); }

INLINE mask is_less(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }  // false for NaN
INLINE mask is_nan(vec x) { return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q); }
INLINE mask either(mask a, mask b) { return a | b; }
INLINE mask first_lanes(long count) { return (1 << count) - 1; }
INLINE vec where(mask condition, vec yes, vec no) { return _mm512_mask_blend_ps(condition, no, yes); }

INLINE vec load_fp16(const void *x) { return _mm512_cvtph_ps(_mm256_loadu_si256(x)); }
INLINE void store_fp16(void *x, vec value) { _mm256_storeu_si256(x, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

// Between 16 bits in memory and the upper half of each lane.
INLINE vec load_upper_halves(const void *x) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(x)), 16);
}

INLINE void store_upper_halves(void *x, vec value) {
    _mm256_storeu_si256(x, _mm512_cvtepi32_epi16(_mm512_srli_epi32((__m512i)value, 16)));
}

// Each round interleaves the first half of the rows with the second. Four rounds transpose them.
INLINE void transpose_square(vec x[LANES]) {
    const __m512i first_halves = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i second_halves = _mm512_add_epi32(first_halves, _mm512_set1_epi32(LANES / 2));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        vec mixed[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = _mm512_permutex2var_ps(x[i], first_halves, x[i + LANES / 2]);
            mixed[2 * i + 1] = _mm512_permutex2var_ps(x[i], second_halves, x[i + LANES / 2]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) x[i] = mixed[i];
    }
}
