#include "tiles.h"

// What a copy's floats are made of, besides the dtypes. A line is a row or a column, whichever has
// its elements side by side in memory.
enum { PAIRS_WITHIN_LINES = FP16 + 1, PAIRS_OF_LINES };

// A vector of the copy of `count` lines of `width`. `line` and `at` are counted in the copy.
INLINE vec vector_at(matrix lines, const int kind, long count, long width, long line, long at) {
    if (kind == PAIRS_WITHIN_LINES) {
        elements pairs = part_from(lines, line, 2 * at).first;
        if (width - 2 * at >= 2 * LANES) return load_floats((float *)pairs.address);
        vec last = splat(0);
        memcpy(&last, pairs.address, (width - 2 * at) * element_size(pairs));
        return last;
    }
    if (kind == PAIRS_OF_LINES) {
        vec first = load(part_from(lines, 2 * line, 0).first, at, width), second = splat(0);
        if (2 * line + 1 < count) second = load(part_from(lines, 2 * line + 1, 0).first, at, width);
        return (vec)((lane_bits)first >> 16 | (lane_bits)second);
    }
    return load(part_from(lines, line, 0).first, at, width);
}

// With a constant `kind`, the compiler takes the tests for it out of the loops.
INLINE void copy(matrix x, const int kind, long rows, long columns, float *to, long to_stride) {
    int by_rows = x.column_stride == 1;
    matrix lines = {{x.first.address, kind > FP16 ? BF16 : kind}, by_rows ? x.row_stride : x.column_stride, 1};
    long count = by_rows ? rows : columns, width = by_rows ? columns : rows;
    long copied_count = kind == PAIRS_OF_LINES ? (count + 1) / 2 : count;
    long copied_width = kind == PAIRS_WITHIN_LINES ? (width + 1) / 2 : width;
    if (by_rows) {
        for (long i = 0; i < copied_count; i++)
            for (long j = 0; j < copied_width; j += LANES)
                store_floats(to + i * to_stride + j, vector_at(lines, kind, count, width, i, j));
        return;
    }
    for (long j = 0; j < copied_count; j += LANES) {
        for (long i = 0; i < copied_width; i += LANES) {
            vec square[LANES];
#pragma GCC unroll 16
            for (int n = 0; n < LANES; n++)
                square[n] = j + n < copied_count ? vector_at(lines, kind, count, width, j + n, i) : splat(0);
            transpose_square(square);
#pragma GCC unroll 16
            for (int n = 0; n < LANES; n++)
                if (i + n < copied_width) store_floats(to + (i + n) * to_stride + j, square[n]);
        }
    }
}

void copy_to_fp32(matrix x, long rows, long columns, float *to, long to_stride) {
    if (x.first.dtype == FP32) copy(x, FP32, rows, columns, to, to_stride);
    else if (x.first.dtype == BF16) copy(x, BF16, rows, columns, to, to_stride);
    else copy(x, FP16, rows, columns, to, to_stride);
}

void copy_to_pairs(matrix x, long rows, long columns, int pairs_rows, float *to, long to_stride) {
    if (!HAS_PAIRS) abort();
    if (pairs_rows == (x.column_stride == 1)) copy(x, PAIRS_OF_LINES, rows, columns, to, to_stride);
    else copy(x, PAIRS_WITHIN_LINES, rows, columns, to, to_stride);
}
