// A matrix product with an fp32 result, from operands of any dtype.
//
// Each element is the sum of runs of up to RUN_TERMS terms, and both the terms and the runs are added
// in their order. So it is the same bits whatever the other rows, the threads and the method.

#include <omp.h>

#include "tiles.h"

#define RUN_TERMS 288
#define BLOCK_COLUMNS 768  // RUN_TERMS times this many floats have to stay in the processor's cache
#define BLOCK_ROWS 48
#define FEW_ROWS 64
#define LEFT_STRIDE (RUN_TERMS + 16)  // with a power of two, the rows would compete for cache lines

typedef struct {
    matrix left, right;
    float *out;
    long rows, terms, columns;
} product;

// The runs are about equally long, since a short one costs as much to start.
static long run_length(long terms) {
    long runs = round_up(terms, RUN_TERMS) / RUN_TERMS;
    return round_up((terms + runs - 1) / runs, LANES);
}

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
    apart.out = sums, apart.out_stride = TILE_COLUMNS, apart.mode = REPLACE, apart.upcoming = NULL;
    if (columns > LANES) multiply_tile(apart, 2);
    else multiply_tile(apart, 1);
    for (long i = 0; i < t.rows; i++)
        for (long j = 0; j < columns; j++) {
            float *out = t.out + i * t.out_stride + j;
            *out = t.mode == ADD ? *out + sums[i * TILE_COLUMNS + j] : sums[i * TILE_COLUMNS + j];
        }
}

// Start to fetch one of `shares` equal shares of a block of the left operand.
INLINE void prefetch_share(matrix block, long terms, long share, long shares) {
    long lines = BLOCK_ROWS, width = terms;
    if (block.column_stride != 1) block = transposed(block), lines = terms, width = BLOCK_ROWS;
    long count = (lines + shares - 1) / shares, first = share * count;
    prefetch(part_from(block, first, 0), min(count, lines - first), width);
}

// All the terms of a part of the result that has at most BLOCK_COLUMNS.
static void multiply_block(product p, long out_stride, float *panels) {
    float left[BLOCK_ROWS * LEFT_STRIDE] __attribute__((aligned(64)));
    int tiles = BLOCK_ROWS / TILE_ROWS * round_up(p.columns, TILE_COLUMNS) / TILE_COLUMNS;
    for (long run = 0, length = run_length(p.terms); run < p.terms; run += length) {
        long terms = min(length, p.terms - run);
        copy_to_panels(part_from(p.right, run, 0), terms, p.columns, panels);
        for (long block = 0; block < p.rows; block += BLOCK_ROWS) {
            long rows = min(BLOCK_ROWS, p.rows - block), tiles_done = 0;
            copy_to_fp32(part_from(p.left, block, run), rows, terms, left, LEFT_STRIDE);
            for (long i = 0; i < rows; i += TILE_ROWS)
                for (long j = 0; j < p.columns; j += TILE_COLUMNS) {
                    prefetch_share(part_from(p.left, block + BLOCK_ROWS, run), terms, tiles_done++, tiles);
                    tile t = {min(TILE_ROWS, rows - i), terms, left + i * LEFT_STRIDE, LEFT_STRIDE, 1,
                              panels + j * terms, TILE_COLUMNS,
                              p.out + (block + i) * out_stride + j, out_stride, run ? ADD : REPLACE, NULL};
                    if (p.columns - j >= TILE_COLUMNS) multiply_tile(t, 2);
                    else multiply_narrow_tile(t, p.columns - j);
                }
        }
    }
}

static int multiply_by_blocks(product p, int threads) {
    // Cut the longer side of the blocks, until every thread has as many as the others, or has many.
    long across = round_up(p.columns, BLOCK_COLUMNS) / BLOCK_COLUMNS, down = 1;
    while (across * down % threads && across * down < 8 * threads) {
        if (p.rows / down > p.columns / across) down++;
        else across++;
    }
    long width = round_up((p.columns + across - 1) / across, TILE_COLUMNS);
    long height = round_up((p.rows + down - 1) / down, TILE_ROWS);
    int status = DONE;
#pragma omp parallel num_threads(threads) reduction(max : status)
    {
        float *panels = allocate(run_length(p.terms) * width);
        status = panels ? DONE : NO_MEMORY;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (long j = 0; j < p.columns; j += width)
            for (long i = 0; i < p.rows; i += height) {
                product block = {part_from(p.left, i, 0), part_from(p.right, 0, j), p.out + i * p.columns + j,
                                 min(height, p.rows - i), p.terms, min(width, p.columns - j)};
                if (panels) multiply_block(block, p.columns, panels);
            }
        free(panels);
    }
    return status;
}

// sums [rows, FEW_ROWS] = `weight` [rows, terms] times `panels` [terms, columns], for one row of tiles.
static void multiply_weight_rows(matrix weight, long rows, long terms, const float *panels, long columns,
                                 float *sums) {
    float widened[TILE_ROWS * LEFT_STRIDE] __attribute__((aligned(64)));
    long size = element_size(weight.first);
    for (long run = 0, length = run_length(terms); run < terms; run += length) {
        matrix part = part_from(weight, 0, run);
        tile t = {rows, min(length, terms - run), (float *)part.first.address, part.row_stride, 1,
                  NULL, TILE_COLUMNS, NULL, FEW_ROWS, run ? ADD : REPLACE,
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
    int status = DONE;
#pragma omp parallel num_threads(threads) reduction(max : status)
    {
        float *panels = allocate(p.terms * round_up(p.rows, TILE_COLUMNS));
        if (panels) copy_to_panels(transposed(p.left), p.terms, p.rows, panels);
        else status = NO_MEMORY;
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
    return status;
}

// out [rows, columns] = left [rows, terms] times right [terms, columns]. No size is 0.
int matmul(char *left, long left_dtype, long left_row_stride, long left_column_stride,
           char *right, long right_dtype, long right_row_stride, long right_column_stride,
           float *out, long rows, long terms, long columns) {
    product p = {{{left, left_dtype}, left_row_stride, left_column_stride},
                 {{right, right_dtype}, right_row_stride, right_column_stride}, out, rows, terms, columns};
    int threads = rows * terms * columns < 8 * PARALLEL_ELEMENTS ? 1 : omp_get_max_threads();
    if (rows <= FEW_ROWS && right_row_stride == 1) return multiply_few_rows(p, threads);
    return multiply_by_blocks(p, threads);
}
