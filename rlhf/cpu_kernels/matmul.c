// A matrix product with an fp32 result, from operands of any dtype.
//
// Each element is the sum of runs of up to RUN_TERMS terms, and both the terms and the runs are added
// in their order. So it is the same bits whatever the other rows, the threads and the method.

#include <omp.h>
#include <sys/mman.h>

#include "tiles.h"

#define RUN_TERMS 384
#define STAGE_COLUMNS 1536  // RUN_TERMS times this many floats stay in the processor's shared cache
#define COPY_COLUMNS 96
#define BLOCK_ROWS 24
#define FEW_ROWS 64
#define LEFT_STRIDE (RUN_TERMS + 16)  // with a power of two, the rows would compete for cache lines

typedef struct {
    matrix left, right;
    float *out;
    long out_stride, rows, terms, columns;
} product;

INLINE long count_parts(long total, long size) { return (total + size - 1) / size; }

// Up to so many rows, terms and columns, from the given first ones on.
INLINE product part_of(product p, long row, long rows, long term, long terms, long column, long columns) {
    return (product){part_from(p.left, row, term), part_from(p.right, term, column),
                     p.out + row * p.out_stride + column, p.out_stride,
                     min(rows, p.rows - row), min(terms, p.terms - term), min(columns, p.columns - column)};
}

// The runs are about equally long, since a short one costs as much to start.
static long run_length(long terms) {
    return round_up(count_parts(terms, count_parts(terms, RUN_TERMS)), LANES);
}

// Copy `terms` × `columns` of `right` as strips of [terms, TILE_COLUMNS], one after the other.
static void copy_to_strips(matrix right, long terms, long columns, float *strips) {
    long step = right.column_stride == 1 ? LANES : terms;  // read memory nearly in its order
    for (long t = 0; t < terms; t += step)
        for (long j = 0; j < columns; j += TILE_COLUMNS)
            copy_to_fp32(part_from(right, t, j), min(step, terms - t), min(TILE_COLUMNS, columns - j),
                         strips + j * terms + t * TILE_COLUMNS, TILE_COLUMNS);
}

// A tile that has only some of its rows or columns.
static void multiply_edge_tile(tile t, long columns) {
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

// Start to fetch one of `shares` equal shares of `rows` × `columns` of `x`.
INLINE void prefetch_share(matrix x, int rows, int columns, int share, int shares) {
    int lines = rows, width = columns;
    if (x.column_stride != 1) x = transposed(x), lines = columns, width = rows;
    int count = (lines + shares - 1) / shares, first = share * count;
    prefetch(part_from(x, first, 0), min(count, lines - first), width);
}

// At most BLOCK_ROWS of a stage. `next` is the left operand to come.
static void multiply_block(product p, const float *strips, int mode, matrix next) {
    float left[BLOCK_ROWS * LEFT_STRIDE] __attribute__((aligned(64)));
    copy_to_fp32(p.left, p.rows, p.terms, left, LEFT_STRIDE);
    int tiles = BLOCK_ROWS / TILE_ROWS * count_parts(p.columns, TILE_COLUMNS), tiles_done = 0;
    for (long i = 0; i < p.rows; i += TILE_ROWS)
        for (long j = 0; j < p.columns; j += TILE_COLUMNS) {
            prefetch_share(next, BLOCK_ROWS, p.terms, tiles_done++, tiles);
            tile t = {min(TILE_ROWS, p.rows - i), p.terms, left + i * LEFT_STRIDE, LEFT_STRIDE, 1,
                      strips + j * p.terms, TILE_COLUMNS, p.out + i * p.out_stride + j, p.out_stride, mode, NULL};
            if (t.rows == TILE_ROWS && p.columns - j >= TILE_COLUMNS) multiply_tile(t, 2);
            else multiply_edge_tile(t, min(TILE_COLUMNS, p.columns - j));
        }
}

// A stage is one run of the terms, for at most STAGE_COLUMNS. All threads call this. They copy the
// right operand together, and then each takes the next block of the result until none is left.
static void multiply_stage(product p, int mode, float *strips, long *blocks_taken) {
#pragma omp for schedule(dynamic)
    for (long j = 0; j < p.columns; j += COPY_COLUMNS)
        copy_to_strips(part_from(p.right, 0, j), p.terms, min(COPY_COLUMNS, p.columns - j), strips + j * p.terms);
    // With few rows, the columns are cut too, so that every thread gets several blocks.
    long down = count_parts(p.rows, BLOCK_ROWS), across = count_parts(4 * omp_get_num_threads(), down);
    long width = round_up(count_parts(p.columns, across), TILE_COLUMNS);
    long blocks = down * count_parts(p.columns, width);
    for (long block = __sync_fetch_and_add(blocks_taken, 1), next; block < blocks; block = next) {
        next = __sync_fetch_and_add(blocks_taken, 1);
        long i = block % down * BLOCK_ROWS, j = block / down * width;
        multiply_block(part_of(p, i, BLOCK_ROWS, 0, p.terms, j, width), strips + j * p.terms, mode,
                       part_from(p.left, next % down * BLOCK_ROWS, 0));
    }
}

static int multiply_by_stages(product p, int threads) {
    long length = run_length(p.terms);
    long width = round_up(count_parts(p.columns, count_parts(p.columns, STAGE_COLUMNS)), TILE_COLUMNS);
    // A thread that is done with one stage starts to copy for the next, so there is room for two.
    float *strips = allocate(2 * length * width);
    long *blocks_taken = calloc(count_parts(p.columns, width) * count_parts(p.terms, length), sizeof(long));
    int status = strips && blocks_taken ? DONE : NO_MEMORY;
#pragma omp parallel num_threads(threads)
    for (long j = 0, stage = 0; j < p.columns && status == DONE; j += width)
        for (long run = 0; run < p.terms; run += length, stage++)
            multiply_stage(part_of(p, 0, p.rows, run, length, j, width), run ? ADD : REPLACE,
                           strips + stage % 2 * length * width, blocks_taken + stage);
    free(strips), free(blocks_taken);
    return status;
}

// sums [rows, FEW_ROWS] = `weight` [rows, terms] times `strips` [terms, columns], for one row of tiles.
static void multiply_weight_rows(matrix weight, long rows, long terms, const float *strips, long columns,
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
            t.right = strips + j * terms + run * TILE_COLUMNS, t.out = sums + j;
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
        float *strips = allocate(p.terms * round_up(p.rows, TILE_COLUMNS));
        if (strips) copy_to_strips(transposed(p.left), p.terms, p.rows, strips);
        else status = NO_MEMORY;
#pragma omp for schedule(static) nowait
        for (long block = 0; block < p.columns; block += BLOCK_ROWS) {
            if (!strips) continue;
            float sums[BLOCK_ROWS * FEW_ROWS], turned[FEW_ROWS * BLOCK_ROWS];
            long count = min(BLOCK_ROWS, p.columns - block);
            for (long i = 0; i < count; i += TILE_ROWS)
                multiply_weight_rows(part_from(transposed(p.right), block + i, 0), min(TILE_ROWS, count - i),
                                     p.terms, strips, p.rows, sums + i * FEW_ROWS);
            copy_to_fp32((matrix){floats(sums), 1, FEW_ROWS}, p.rows, count, turned, BLOCK_ROWS);
            for (long i = 0; i < p.rows; i++)
                memcpy(p.out + i * p.columns + block, turned + i * BLOCK_ROWS, count * sizeof(float));
        }
        free(strips);
    }
    return status;
}

// A result is often the first use of its memory. In huge pages that takes fewer faults, and later
// reads miss the TLB less. It is only advice, so it may cover the neighbours too.
static void use_huge_pages(float *x, long count) {
    long page = 1 << 21, first = (long)x / page * page;
    if (4 * count >= page) madvise((void *)first, round_up((long)(x + count), page) - first, MADV_HUGEPAGE);
}

// out [rows, columns] = left [rows, terms] times right [terms, columns]. No size is 0.
int matmul(char *left, long left_dtype, long left_row_stride, long left_column_stride,
           char *right, long right_dtype, long right_row_stride, long right_column_stride,
           float *out, long rows, long terms, long columns) {
    product p = {{{left, left_dtype}, left_row_stride, left_column_stride},
                 {{right, right_dtype}, right_row_stride, right_column_stride}, out, columns, rows, terms, columns};
    int threads = rows * terms * columns < 8 * PARALLEL_ELEMENTS ? 1 : omp_get_max_threads();
    if (rows <= FEW_ROWS && right_row_stride == 1) return multiply_few_rows(p, threads);
    use_huge_pages(out, rows * columns);
    return multiply_by_stages(p, threads);
}
