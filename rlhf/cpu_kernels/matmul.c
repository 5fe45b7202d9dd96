// A matrix product of operands of any dtype, added up in fp32 and rounded once.
//
// Each element is the sum of runs of terms, and both the terms and the runs are added in their
// order. So it is the same bits whatever the other rows, the threads and the method.
//
// Operands are copied into words of 32 bits. A word is one term in fp32, or two in bf16 where the
// processor multiplies pairs.

#include <omp.h>
#include <sys/mman.h>

#include "tiles.h"

#define RUN_WORDS 384
// RUN_WORDS times this many words stay in the caches. Wider vectors read them faster, so they need a nearer cache.
#define STAGE_COLUMNS (LANES == 8 ? 1536 : 768)
#define COPY_COLUMNS 96
#define BLOCK_ROWS (4 * TILE_ROWS)  // that a thread takes at a time
#define FEW_ROWS 64
#define LEFT_STRIDE (RUN_WORDS + 16)  // with a power of two, the rows would compete for cache lines

typedef struct {
    matrix left, right;
    matrix out;  // gets the sums when the last run is in them. It is contiguous, as `sums` is
    float *sums;  // of the runs so far. For an fp32 result this is `out`, and for one run it may be NULL
    long rows, terms, columns;
    int in_pairs, is_first_run, is_last_run;
} product;

INLINE long count_parts(long total, long size) { return (total + size - 1) / size; }
INLINE long count_words(product p) { return p.in_pairs ? count_parts(p.terms, 2) : p.terms; }

// Up to so many rows, terms and columns, from the given first ones on.
INLINE product part_of(product p, long row, long rows, long term, long terms, long column, long columns) {
    return (product){part_from(p.left, row, term), part_from(p.right, term, column), part_from(p.out, row, column),
                     p.sums ? p.sums + row * p.out.row_stride + column : NULL,
                     min(rows, p.rows - row), min(terms, p.terms - term), min(columns, p.columns - column),
                     p.in_pairs, p.is_first_run && term == 0, p.is_last_run && term + terms >= p.terms};
}

// In terms. The runs are about equally long, since a short one costs as much to start.
static long run_length(product p) {
    long words = count_words(p);
    return round_up(count_parts(words, count_parts(words, RUN_WORDS)), LANES) << p.in_pairs;
}

INLINE void copy_left(product p, float *left) {
    if (p.in_pairs) copy_to_pairs(p.left, p.rows, p.terms, 0, left, LEFT_STRIDE);
    else copy_to_fp32(p.left, p.rows, p.terms, left, LEFT_STRIDE);
}

// Copy the right operand as strips of [words, TILE_COLUMNS], one after the other.
static void copy_right(product p, float *strips) {
    long step = p.right.column_stride == 1 ? LANES : p.terms;  // read memory nearly in its order
    for (long t = 0; t < p.terms; t += step)
        for (long j = 0; j < p.columns; j += TILE_COLUMNS) {
            product part = part_of(p, 0, 0, t, step, j, TILE_COLUMNS);
            float *to = strips + j * count_words(p) + (t >> p.in_pairs) * TILE_COLUMNS;
            if (p.in_pairs) copy_to_pairs(part.right, part.terms, part.columns, 1, to, TILE_COLUMNS);
            else copy_to_fp32(part.right, part.terms, part.columns, to, TILE_COLUMNS);
        }
}

// With `in_pairs` a constant, the compiler takes the test for it out of the tile's loop.
INLINE void multiply_words(tile t, int in_pairs, long columns) {
    if (HAS_PAIRS && in_pairs) t.in_pairs = 1, multiply_tile(t, columns);
    else t.in_pairs = 0, multiply_tile(t, columns);
}

// Add one run's sums to those before it.
INLINE void add_run(product p, const float *run, long run_stride) {
    for (long i = 0; i < p.rows; i++)
        for (long j = 0; j < p.columns; j += LANES) {
            vec sum = load_floats(run + i * run_stride + j);
            if (!p.is_first_run) sum += load(floats(p.sums + i * p.out.row_stride), j, p.columns);
            elements to = p.is_last_run ? part_from(p.out, i, 0).first : floats(p.sums + i * p.out.row_stride);
            store(to, j, p.columns, sum);
        }
}

// Start to fetch one of `shares` equal shares of `rows` × `columns` of `x`.
INLINE void prefetch_share(matrix x, int rows, int columns, int share, int shares) {
    int lines = rows, width = columns;
    if (x.column_stride != 1) x = transposed(x), lines = columns, width = rows;
    int count = (lines + shares - 1) / shares, first = share * count;
    prefetch(part_from(x, first, 0), min(count, lines - first), width);
}

// For a tile whose sums can't go straight to `p.sums`: it lacks some columns, or has to be rounded.
static void multiply_tile_apart(tile t, product p) {
    float run[TILE_ROWS * TILE_COLUMNS] __attribute__((aligned(64)));
    if (!p.is_first_run) prefetch((matrix){floats(p.sums), p.out.row_stride, 1}, p.rows, TILE_COLUMNS);
    prefetch(p.out, p.rows, TILE_COLUMNS);
    multiply_words((tile){t.rows, t.terms, t.left, LEFT_STRIDE, 1, t.right, TILE_COLUMNS, run, TILE_COLUMNS, REPLACE},
                   p.in_pairs, p.columns);
    add_run(p, run, TILE_COLUMNS);
}

// At most BLOCK_ROWS of a stage. `next` is the left operand to come.
static void multiply_block(product p, const float *strips, matrix next) {
    float left[BLOCK_ROWS * LEFT_STRIDE] __attribute__((aligned(64)));
    copy_left(p, left);
    long words = count_words(p), stride = p.out.row_stride;
    int is_rounded = p.is_last_run && p.out.first.dtype != FP32;
    int tiles = BLOCK_ROWS / TILE_ROWS * count_parts(p.columns, TILE_COLUMNS), tiles_done = 0;
    for (long i = 0; i < p.rows; i += TILE_ROWS)
        for (long j = 0; j < p.columns; j += TILE_COLUMNS) {
            prefetch_share(next, BLOCK_ROWS, p.terms, tiles_done++, tiles);
            tile t = {min(TILE_ROWS, p.rows - i), words, left + i * LEFT_STRIDE, LEFT_STRIDE, 1, strips + j * words,
                      TILE_COLUMNS, NULL, stride, p.is_first_run ? REPLACE : ADD};
            if (is_rounded || p.columns - j < TILE_COLUMNS) {
                multiply_tile_apart(t, part_of(p, i, TILE_ROWS, 0, p.terms, j, TILE_COLUMNS));
            } else {
                t.out = p.sums + i * stride + j;
                multiply_words(t, p.in_pairs, TILE_COLUMNS);
            }
        }
}

// A stage is one run of the terms, for at most STAGE_COLUMNS. All threads call this. They copy the
// right operand together, and then each takes the next block of the result until none is left.
static void multiply_stage(product p, float *strips, long *blocks_taken) {
    long words = count_words(p);
#pragma omp for schedule(dynamic)
    for (long j = 0; j < p.columns; j += COPY_COLUMNS)
        copy_right(part_of(p, 0, p.rows, 0, p.terms, j, COPY_COLUMNS), strips + j * words);
    // With few rows, the columns are cut too, so that every thread gets several blocks.
    long down = count_parts(p.rows, BLOCK_ROWS), across = count_parts(4 * omp_get_num_threads(), down);
    long width = round_up(count_parts(p.columns, across), TILE_COLUMNS);
    long blocks = down * count_parts(p.columns, width);
    for (long block = __sync_fetch_and_add(blocks_taken, 1), next; block < blocks; block = next) {
        next = __sync_fetch_and_add(blocks_taken, 1);
        long i = block % down * BLOCK_ROWS, j = block / down * width;
        multiply_block(part_of(p, i, BLOCK_ROWS, 0, p.terms, j, width), strips + j * words,
                       part_from(p.left, next % down * BLOCK_ROWS, 0));
    }
}

static int multiply_by_stages(product p, int threads) {
    long length = run_length(p), runs = count_parts(p.terms, length);
    long width = round_up(count_parts(p.columns, count_parts(p.columns, STAGE_COLUMNS)), TILE_COLUMNS);
    long stage_words = (length >> p.in_pairs) * width, own_sums = !p.sums && runs > 1 ? p.rows * p.columns : 0;
    // A thread that is done with one stage starts to copy for the next, so there is room for two.
    float *strips = allocate(2 * stage_words + own_sums);
    long *blocks_taken = calloc(count_parts(p.columns, width) * runs, sizeof(long));
    int status = strips && blocks_taken ? DONE : NO_MEMORY;
    if (strips && own_sums) p.sums = strips + 2 * stage_words;
#pragma omp parallel num_threads(threads)
    for (long j = 0, stage = 0; j < p.columns && status == DONE; j += width)
        for (long run = 0; run < p.terms; run += length, stage++)
            multiply_stage(part_of(p, 0, p.rows, run, length, j, width), strips + stage % 2 * stage_words,
                           blocks_taken + stage);
    free(strips), free(blocks_taken);
    return status;
}

// Whether the left operand's rows are words already.
INLINE int is_made_of_words(product p) {
    if (!p.in_pairs) return p.left.first.dtype == FP32;
    return p.terms % 2 == 0 && p.left.row_stride % 2 == 0 && (long)p.left.first.address % sizeof(float) == 0;
}

// sums [rows, FEW_ROWS] = a product of at most TILE_ROWS, whose right operand is in `strips`.
INLINE void multiply_weight_rows(product p, long length, const float *strips, float *sums) {
    float left[TILE_ROWS * LEFT_STRIDE] __attribute__((aligned(64)));
    const char *next_rows = part_from(p.left, TILE_ROWS, 0).first.address;
    for (long run = 0; run < p.terms; run += length) {
        product part = part_of(p, 0, p.rows, run, length, 0, p.columns);
        tile t = {p.rows, count_words(part), (float *)part.left.first.address, p.left.row_stride >> p.in_pairs, 1,
                  NULL, TILE_COLUMNS, NULL, FEW_ROWS, run ? ADD : REPLACE,
                  next_rows + run * TILE_ROWS * element_size(p.left.first)};
        if (!is_made_of_words(part)) copy_left(part, left), t.left = left, t.left_row_stride = LEFT_STRIDE;
        for (long j = 0; j < p.columns; j += TILE_COLUMNS) {
            t.right = strips + j * count_words(p) + (run >> p.in_pairs) * TILE_COLUMNS, t.out = sums + j;
            multiply_words(t, p.in_pairs, p.columns - j);
        }
    }
}

// For decoding, where copying the weight would take as long as the product. This computes the
// result's transpose, for which the weight is the left operand, and is read where it lies.
static int multiply_few_rows(product p, int threads) {
    product turned = {transposed(p.right), transposed(p.left), transposed(p.out), NULL,
                      p.columns, p.terms, p.rows, p.in_pairs};
    long length = run_length(p);
    int status = DONE;
#pragma omp parallel num_threads(threads) reduction(max : status)
    {
        float *strips = allocate(count_words(p) * round_up(p.rows, TILE_COLUMNS));
        if (strips) copy_right(turned, strips);
        else status = NO_MEMORY;
#pragma omp for schedule(static) nowait
        for (long block = 0; block < p.columns; block += BLOCK_ROWS) {
            if (!strips) continue;
            float sums[BLOCK_ROWS * FEW_ROWS], by_rows[FEW_ROWS * BLOCK_ROWS];
            product part = part_of(p, 0, p.rows, 0, p.terms, block, BLOCK_ROWS);
            for (long i = 0; i < part.columns; i += TILE_ROWS)
                multiply_weight_rows(part_of(turned, block + i, TILE_ROWS, 0, p.terms, 0, p.rows), length,
                                     strips, sums + i * FEW_ROWS);
            copy_to_fp32((matrix){floats(sums), 1, FEW_ROWS}, p.rows, part.columns, by_rows, BLOCK_ROWS);
            add_run(part, by_rows, BLOCK_ROWS);
        }
        free(strips);
    }
    return status;
}

// A result is often the first use of its memory. In huge pages that takes fewer faults, and later
// reads miss the TLB less. It is only advice, so it may cover the neighbours too.
static void use_huge_pages(char *x, long bytes) {
    long page = 1 << 21, first = (long)x / page * page;
    if (bytes >= page) madvise((void *)first, round_up((long)(x + bytes), page) - first, MADV_HUGEPAGE);
}

// out [rows, columns] = left [rows, terms] times right [terms, columns]. No size is 0.
int matmul(char *left, long left_dtype, long left_row_stride, long left_column_stride,
           char *right, long right_dtype, long right_row_stride, long right_column_stride,
           char *out, long out_dtype, long rows, long terms, long columns) {
    product p = {{{left, left_dtype}, left_row_stride, left_column_stride},
                 {{right, right_dtype}, right_row_stride, right_column_stride},
                 {{out, out_dtype}, columns, 1}, out_dtype == FP32 ? (float *)out : NULL, rows, terms, columns,
                 .in_pairs = HAS_PAIRS && left_dtype == BF16 && right_dtype == BF16, .is_first_run = 1, .is_last_run = 1};
    int threads = rows * terms * columns < 8 * PARALLEL_ELEMENTS ? 1 : omp_get_max_threads();
    if (rows <= FEW_ROWS && right_row_stride == 1) return multiply_few_rows(p, threads);
    use_huge_pages(out, rows * columns * element_size(p.out.first));
    return multiply_by_stages(p, threads);
}
