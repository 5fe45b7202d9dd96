// The two pieces that matrix products and attention are made of: copying a part of a matrix into
// fp32, and multiplying a tile whose sums stay in registers.
#pragma once

#include "vectors.h"

// A tile of the result. Its sums take three quarters of the registers, and one term's operands the rest.
#define TILE_ROWS (3 * REGISTERS / 8)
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

// The same for bf16, but each float of `to` holds a pair of numbers: from neighbouring rows of `x`,
// or else from neighbouring columns. If their number is odd, the last is paired with 0.
void copy_to_pairs(matrix x, long rows, long columns, int pairs_rows, float *to, long to_stride);

// What becomes of the numbers in a tile's `out`: the sums replace them, are added to them when they
// are complete, or start from them.
enum { REPLACE, ADD, CONTINUE };

// out[i][j] gets the sum over t of left[i][t] × right[t][j].
// The terms are added one by one, in their order. So the sum is the same bits in any tile, and
// with the operands swapped, and terms that are 0 leave no trace. In pairs, the processor adds the
// second of each first, and takes subnormal numbers for 0.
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
    int in_pairs;  // whether the operands are as from `copy_to_pairs`, so that each term is a pair
} tile;

#define ROW_STEP (TILE_ROWS / 3)

// `height` is the tile's rows, rounded up to ROW_STEP. The last row stands in for the missing ones.
INLINE void multiply_in_registers(tile t, const int height, const int vectors) {
    vec sums[TILE_ROWS][2] = {0};
    const float *left[TILE_ROWS];
#pragma GCC unroll 12
    for (int i = 0; i < height; i++) {
        int is_there = i <= height - ROW_STEP || i < t.rows;
        left[i] = t.left + (is_there ? i : t.rows - 1) * t.left_row_stride;
#pragma GCC unroll 2
        for (int j = 0; j < vectors; j++) {
            if (j * sizeof(vec) % 64 == 0) __builtin_prefetch(t.out + i * t.out_stride + j * LANES, 1);
            if (t.mode == CONTINUE && is_there) sums[i][j] = load_floats(t.out + i * t.out_stride + j * LANES);
        }
    }
#if TILE_ROWS == 6  // a taller tile gains nothing by it, and would take twice as long to compile
#pragma GCC unroll 4
#endif
    for (long term = 0; term < t.terms; term++) {
        if (t.upcoming) __builtin_prefetch(t.upcoming + 4 * TILE_ROWS * term, 0, 2);
#pragma GCC unroll 12
        for (int i = 0; i < height; i++) {
            vec factor = splat(left[i][term * t.left_term_stride]);
#pragma GCC unroll 2
            for (int j = 0; j < vectors; j++) {
                vec right = load_floats(t.right + term * t.right_stride + j * LANES);
                sums[i][j] = t.in_pairs ? multiply_add_pairs(factor, right, sums[i][j])
                                        : multiply_add(factor, right, sums[i][j]);
            }
        }
    }
#pragma GCC unroll 12
    for (int i = 0; i < height; i++) {
        if (i > height - ROW_STEP && i >= t.rows) break;
#pragma GCC unroll 2
        for (int j = 0; j < vectors; j++) {
            float *out = t.out + i * t.out_stride + j * LANES;
            store_floats(out, t.mode == ADD ? sums[i][j] + load_floats(out) : sums[i][j]);
        }
    }
}

INLINE void multiply_vectors(tile t, const int vectors) {
    if (t.rows > 2 * ROW_STEP) multiply_in_registers(t, TILE_ROWS, vectors);
    else if (t.rows > ROW_STEP) multiply_in_registers(t, 2 * ROW_STEP, vectors);
    else multiply_in_registers(t, ROW_STEP, vectors);
}

// A tile has up to TILE_ROWS rows. Its `columns` are rounded up to one vector, or else it has two.
INLINE void multiply_tile(tile t, long columns) {
    if (columns > LANES) multiply_vectors(t, 2);
    else multiply_vectors(t, 1);
}
