// A matrix product with an fp32 result, from operands of any dtype.
//
// Each element is the sum of runs of RUN_TERMS terms, and both the terms and the runs are added in
// their order. So it is the same bits whatever the other rows, the threads and the method.

#include <omp.h>

#include "tiles.h"

#define RUN_TERMS 256
#define BLOCK_COLUMNS 256  // RUN_TERMS times this many floats stay in a core's second cache
#define BLOCK_ROWS 48
#define FEW_ROWS 64
#define LEFT_STRIDE (RUN_TERMS + 16)  // with a power of two, the rows would compete for cache lines

typedef struct {
    matrix left, right;
    float *out;
    long rows, terms, columns;
} product;

// Copy `terms` × `columns` of `right` as panels of [terms, TILE_COLUMNS], one after the other.
static void copy_to_panels(matrix right, long terms, long columns, float *panels) {
    long step = right.column_stride == 1 ? LANES : terms;  // read memory nearly in its order
    for (long t = 0; t < terms; t += step)
        for (long j = 0; j < columns; j += TILE_COLUMNS)
            copy_to_fp32(part_from(right, t, j), min(step, terms - t), min(TILE_COLUMNS, columns - j),
                         panels + j * terms + t * TILE_COLUMNS, TILE_COLUMNS);
}

// The last tile of a row of tiles, if it has only some of its columns.
static void multiply_narrow_tile(tile t, long columns) {
    float sums[TILE_ROWS * TILE_COLUMNS];
    tile apart = t;
    apart.out = sums, apart.out_stride = TILE_COLUMNS, apart.adds = 0, apart.upcoming = NULL;
    if (columns > LANES) multiply_tile(apart, 2);
    else multiply_tile(apart, 1);
    for (long i = 0; i < t.rows; i++)
        for (long j = 0; j < columns; j++) {
            float *out = t.out + i * t.out_stride + j;
            *out = t.adds ? *out + sums[i * TILE_COLUMNS + j] : sums[i * TILE_COLUMNS + j];
        }
}

// All the terms of a part of the result that has at most BLOCK_COLUMNS.
static void multiply_block(product p, long out_stride) {
    float panels[RUN_TERMS * BLOCK_COLUMNS] __attribute__((aligned(64)));
    float left[BLOCK_ROWS * LEFT_STRIDE] __attribute__((aligned(64)));
    for (long run = 0; run < p.terms; run += RUN_TERMS) {
        long terms = min(RUN_TERMS, p.terms - run);
        copy_to_panels(part_from(p.right, run, 0), terms, p.columns, panels);
        for (long block = 0; block < p.rows; block += BLOCK_ROWS) {
            long rows = min(BLOCK_ROWS, p.rows - block);
            copy_to_fp32(part_from(p.left, block, run), rows, terms, left, LEFT_STRIDE);
            // While this block of `left` is multiplied, fetch the next one, a few lines a tile.
            matrix next = part_from(p.left, block + BLOCK_ROWS, run);
            int is_by_rows = next.column_stride == 1;
            long lines = is_by_rows ? BLOCK_ROWS : terms, line = 0;
            long line_bytes = (is_by_rows ? terms : BLOCK_ROWS) * element_size(next.first);
            long stride = is_by_rows ? next.row_stride : next.column_stride;
            long tiles = BLOCK_ROWS / TILE_ROWS * round_up(p.columns, TILE_COLUMNS) / TILE_COLUMNS;
            long lines_a_tile = (lines + tiles - 1) / tiles;
            for (long i = 0; i < rows; i += TILE_ROWS)
                for (long j = 0; j < p.columns; j += TILE_COLUMNS) {
                    for (long end = min(line + lines_a_tile, lines); line < end; line++)
                        for (long byte = 0; byte < line_bytes; byte += 64)
                            __builtin_prefetch(skip(next.first, line * stride).address + byte, 0, 2);
                    tile t = {min(TILE_ROWS, rows - i), terms, left + i * LEFT_STRIDE, LEFT_STRIDE, 1,
                              panels + j * terms, TILE_COLUMNS,
                              p.out + (block + i) * out_stride + j, out_stride, run > 0, NULL};
                    if (p.columns - j >= TILE_COLUMNS) multiply_tile(t, 2);
                    else multiply_narrow_tile(t, p.columns - j);
                }
        }
    }
}

static void multiply_by_blocks(product p, int threads) {
    long across = round_up(p.columns, BLOCK_COLUMNS) / BLOCK_COLUMNS;
    // Cut the rows too, until every thread has as many blocks as the others, or has many.
    long down = 1;
    while (across * down % threads && across * down < 8 * threads && p.rows > down * BLOCK_ROWS) down++;
    long width = round_up((p.columns + across - 1) / across, TILE_COLUMNS);
    long height = round_up((p.rows + down - 1) / down, TILE_ROWS);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long j = 0; j < p.columns; j += width)
        for (long i = 0; i < p.rows; i += height) {
            product block = {part_from(p.left, i, 0), part_from(p.right, 0, j), p.out + i * p.columns + j,
                             min(height, p.rows - i), p.terms, min(width, p.columns - j)};
            multiply_block(block, p.columns);
        }
}

// sums [rows, FEW_ROWS] = `weight` [rows, terms] times `panels` [terms, columns], for one row of tiles.
static void multiply_weight_rows(matrix weight, long rows, long terms, const float *panels, long columns,
                                 float *sums) {
    float widened[TILE_ROWS * LEFT_STRIDE] __attribute__((aligned(64)));
    long size = element_size(weight.first);
    for (long run = 0; run < terms; run += RUN_TERMS) {
        matrix part = part_from(weight, 0, run);
        tile t = {rows, min(RUN_TERMS, terms - run), (float *)part.first.address, part.row_stride, 1,
                  NULL, TILE_COLUMNS, NULL, FEW_ROWS, run > 0,
                  part_from(weight, TILE_ROWS, 0).first.address + run * TILE_ROWS * size};
        if (part.first.dtype != FP32) {
            copy_to_fp32(part, rows, t.terms, widened, LEFT_STRIDE);
            t.left = widened, t.left_row_stride = LEFT_STRIDE;
        }
        for (long j = 0; j < columns; j += TILE_COLUMNS) {
            t.right = panels + j * terms + run * TILE_COLUMNS, t.out = sums + j;
            if (columns - j > LANES) multiply_tile(t, 2);
            else multiply_tile(t, 1);
        }
    }
}

// For decoding, where copying the weight would take as long as the product. This computes the
// result's transpose, for which the weight is the left operand, and is read where it lies.
static int multiply_few_rows(product p, int threads) {
    int has_failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : has_failed)
    {
        float *panels = allocate(p.terms * round_up(p.rows, TILE_COLUMNS));
        if (panels) copy_to_panels(transposed(p.left), p.terms, p.rows, panels);
        else has_failed = 1;
#pragma omp for schedule(static) nowait
        for (long block = 0; block < p.columns; block += BLOCK_ROWS) {
            if (!panels) continue;
            float sums[BLOCK_ROWS * FEW_ROWS], turned[FEW_ROWS * BLOCK_ROWS];
            long count = min(BLOCK_ROWS, p.columns - block);
            for (long i = 0; i < count; i += TILE_ROWS)
                multiply_weight_rows(part_from(transposed(p.right), block + i, 0), min(TILE_ROWS, count - i),
                                     p.terms, panels, p.rows, sums + i * FEW_ROWS);
            copy_to_fp32((matrix){floats(sums), 1, FEW_ROWS}, p.rows, count, turned, BLOCK_ROWS);
            for (long i = 0; i < p.rows; i++)
                memcpy(p.out + i * p.columns + block, turned + i * BLOCK_ROWS, count * sizeof(float));
        }
        free(panels);
    }
    return has_failed;
}

// out [rows, columns] = left [rows, terms] times right [terms, columns]. No size is 0.
int matmul(char *left, long left_dtype, long left_row_stride, long left_column_stride,
           char *right, long right_dtype, long right_row_stride, long right_column_stride,
           float *out, long rows, long terms, long columns) {
    product p = {{{left, left_dtype}, left_row_stride, left_column_stride},
                 {{right, right_dtype}, right_row_stride, right_column_stride}, out, rows, terms, columns};
    int threads = rows * terms * columns < 8 * PARALLEL_ELEMENTS ? 1 : omp_get_max_threads();
    if (rows <= FEW_ROWS && right_row_stride == 1) return multiply_few_rows(p, threads);
    multiply_by_blocks(p, threads);
    return 0;
}
