#include "tiles.h"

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

INLINE void copy(matrix x, const long dtype, long rows, long columns, float *to, long to_stride) {
    x.first.dtype = dtype;
    if (x.column_stride == 1) {
        for (long i = 0; i < rows; i++)
            for (long j = 0; j < columns; j += LANES)
                _mm256_storeu_ps(to + i * to_stride + j, load(part_from(x, i, 0).first, j, columns));
        return;
    }
    for (long j = 0; j < columns; j += LANES) {
        for (long i = 0; i < rows; i += LANES) {
            vec square[LANES];
#pragma GCC unroll 8
            for (int n = 0; n < LANES; n++)
                square[n] = j + n < columns ? load(part_from(x, 0, j + n).first, i, rows) : splat(0);
            transpose_square(square);
#pragma GCC unroll 8
            for (int n = 0; n < LANES; n++)
                if (i + n < rows) _mm256_storeu_ps(to + (i + n) * to_stride + j, square[n]);
        }
    }
}

void copy_to_fp32(matrix x, long rows, long columns, float *to, long to_stride) {
    // With a constant dtype, the compiler takes the tests for it out of the loops.
    if (x.first.dtype == FP32) copy(x, FP32, rows, columns, to, to_stride);
    else if (x.first.dtype == BF16) copy(x, BF16, rows, columns, to, to_stride);
    else copy(x, FP16, rows, columns, to, to_stride);
}
