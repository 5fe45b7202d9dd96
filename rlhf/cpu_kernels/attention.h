// What attention over whole rows (attention.c) and for decoding (decoding.c) share.
//
// The queries of a row that share a key head are taken a panel at a time, one in each lane. No sum
// goes across lanes, sums over keys go one key at a time, and a key that a query doesn't see has a
// weight of exactly 0. So a query's result is the same bits in any panel, and in both files, as long
// as all values are finite.
#pragma once

#include "tiles.h"

#define PANEL TILE_COLUMNS
// Weights below e to the power of this become 0. They change no sum, and would lead to subnormal
// numbers, on which some processors are slow.
#define NEGLIGIBLE -60

// As `_Problem` of attention.py. The tensors are contiguous.
typedef struct {
    elements q, k, v;  // [queries, heads, size], [slots, key_heads, size], [slots, key_heads, value_size]
    long rows, heads, key_heads, size, value_size;
    const long *lengths;  // [rows] how many keys each has
    const long *first_keys, *first_queries;  // [rows], [rows + 1] for whole rows
    const long *blocks;  // [rows, table_width] for decoding
    long table_width, block_size, total_blocks;
    long window;  // 0 if there is none
    double scale;
} problem;

INLINE long group_size(const problem *p) { return p->heads / p->key_heads; }
INLINE long first_seen(const problem *p, long position) { return p->window ? max(position + 1 - p->window, 0) : 0; }

INLINE long longest_row(const problem *p) {
    long longest = 0;
    for (long row = 0; row < p->rows; row++) longest = max(longest, p->lengths[row]);
    return longest;
}

// A tile with any number of rows, and `columns` rounded up to whole vectors.
INLINE void multiply_tiles(tile whole, long columns) {
    for (long i = 0; i < whole.rows; i += TILE_ROWS)
        for (long j = 0; j < columns; j += TILE_COLUMNS) {
            tile t = whole;
            t.rows = min(TILE_ROWS, whole.rows - i);
            t.left += i * t.left_row_stride, t.right += j, t.out += i * t.out_stride + j;
            multiply_tile(t, columns - j);
            if (whole.upcoming) whole.upcoming += 4 * TILE_ROWS * t.terms;
        }
}

// In place, in each lane of one vector of `scores` [keys, PANEL], over the keys `first` to `end`.
INLINE void softmax(float *scores, long first, long end) {
    vec top = splat(-INFINITY), total = splat(0);
    for (long key = first; key < end; key++) top = larger(*(vec *)(scores + key * PANEL), top);
    for (long key = first; key < end; key++) {
        vec *score = (vec *)(scores + key * PANEL), below_top = *score - top;
        mask is_negligible = is_less(below_top, splat(NEGLIGIBLE));
        total += *score = where(is_negligible, splat(0), exponential(where(is_negligible, splat(0), below_top)));
    }
    vec share = 1 / total;
    for (long key = first; key < end; key++) *(vec *)(scores + key * PANEL) *= share;
}
