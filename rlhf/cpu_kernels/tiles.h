// The two pieces that matrix products and attention are made of: copying a part of a matrix into
// fp32, and multiplying a tile whose sums stay in registers.
#pragma once

#include "vectors.h"

// A tile of the result. Its 12 vectors, and the operands of one term, fill the 16 registers.
#define TILE_ROWS 6
#define TILE_COLUMNS (2 * LANES)

// A matrix. One of its two strides is 1.
typedef struct {
    elements first;
    long row_stride, column_stride;
} matrix;

INLINE matrix part_from(matrix x, long row, long column) {
    x.first = skip(x.first, row * x.row_stride + column * x.column_stride);
    return x;
}

INLINE matrix transposed(matrix x) { return (matrix){x.first, x.column_stride, x.row_stride}; }

// Start to fetch `rows` × `columns` of `x`, whose column stride is 1, into the cache. Prefetching an
// address past the end of a tensor is harmless.
INLINE void prefetch(matrix x, long rows, long columns) {
    for (long i = 0; i < rows; i++)
        for (long byte = 0; byte < columns * element_size(x.first); byte += 64)
            __builtin_prefetch(part_from(x, i, 0).first.address + byte, 0, 2);
}

// Copy the first `rows` × `columns` of `x`. Zeros fill each row up to a whole vector.
void copy_to_fp32(matrix x, long rows, long columns, float *to, long to_stride);

// What becomes of the numbers in a tile's `out`: the sums replace them, are added to them when they
// are complete, or start from them.
enum { REPLACE, ADD, CONTINUE };

// out[i][j] gets the sum over t of left[i][t] × right[t][j].
// The terms are added one by one, in their order. So the sum is the same bits in any tile, and
// with the operands swapped, and terms that are 0 leave no trace.
typedef struct {
    long rows, terms;
    const float *left;
    long left_row_stride, left_term_stride;
    const float *right;
    long right_stride;
    float *out;
    long out_stride;
    int mode;
    const char *upcoming;  // if not NULL, as many bytes as `left` has are fetched into the cache from here
} tile;

// A tile has up to TILE_ROWS rows, and one or two vectors of columns.
INLINE void multiply_tile(tile t, const int vectors) {
    vec sums[TILE_ROWS][2] = {0};
    const float *left[TILE_ROWS];
#pragma GCC unroll 6
    for (int i = 0; i < TILE_ROWS; i++) {
        left[i] = t.left + min(i, t.rows - 1) * t.left_row_stride;
        __builtin_prefetch(t.out + i * t.out_stride, 1);
#pragma GCC unroll 2
        for (int j = 0; j < vectors; j++)
            if (t.mode == CONTINUE && i < t.rows) sums[i][j] = _mm256_loadu_ps(t.out + i * t.out_stride + j * LANES);
    }
#pragma GCC unroll 4
    for (long term = 0; term < t.terms; term++) {
        if (t.upcoming) __builtin_prefetch(t.upcoming + 4 * TILE_ROWS * term, 0, 2);
#pragma GCC unroll 6
        for (int i = 0; i < TILE_ROWS; i++) {
            vec factor = splat(left[i][term * t.left_term_stride]);
#pragma GCC unroll 2
            for (int j = 0; j < vectors; j++) {
                vec right = _mm256_loadu_ps(t.right + term * t.right_stride + j * LANES);
                sums[i][j] = multiply_add(factor, right, sums[i][j]);
            }
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < TILE_ROWS; i++) {
#pragma GCC unroll 2
        for (int j = 0; j < vectors; j++) {
            float *out = t.out + i * t.out_stride + j * LANES;
            if (i >= t.rows) break;
            if (t.mode == ADD) sums[i][j] += _mm256_loadu_ps(out);
            _mm256_storeu_ps(out, sums[i][j]);
        }
    }
}
