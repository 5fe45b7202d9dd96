// Attention for one new token a row, over a paged cache.
//
// Reading the cache takes most of the time. So a thread takes all the heads of a block while it has
// that block, and meanwhile fetches the row's next one.

#include <omp.h>

#include "attention.h"

// Some key heads of one row, and a thread's fp32 memory for them. A key head's queries make up
// `panels` panels, which are numbered on from one key head to the next.
typedef struct {
    const problem *p;
    long row, first_head, end_head, first_key, end_key;
    long panels, longest;
    float *weights;  // [panel, longest, PANEL]
    float *queries;  // [panel, size, PANEL], scaled
    float *sums;  // [panel, PANEL, line]
    float *widened;  // [block_size or PANEL, line]
    long line;  // floats, which either size fits in
} task;

// A key head's keys or values at consecutive positions of one block, in fp32.
typedef struct {
    const float *first;
    long stride;
    const char *upcoming;  // this key head's share of the next block, if there is one
} lines;

static int is_inside_cache(const problem *p) {
    for (long row = 0; row < p->rows; row++) {
        if (p->lengths[row] < 1 || p->lengths[row] > p->table_width * p->block_size) return 0;
        const long *blocks = p->blocks + row * p->table_width;
        for (long i = 0; i * p->block_size < p->lengths[row]; i++)
            if (blocks[i] < 0 || blocks[i] >= p->total_blocks) return 0;
    }
    return 1;
}

// Its `weights` are NULL if there is no memory. Otherwise they have to be freed.
static task allocate_task(const problem *p, long key_heads) {
    task t = {p, .panels = round_up(group_size(p), PANEL) / PANEL, .longest = longest_row(p),
              .line = round_up(max(p->size, p->value_size), LANES)};
    long lanes = key_heads * t.panels * PANEL;
    if (!(t.weights = allocate(lanes * (t.longest + 2 * t.line) + max(p->block_size, PANEL) * t.line))) return t;
    t.queries = t.weights + lanes * t.longest;
    t.sums = t.queries + lanes * t.line;
    t.widened = t.sums + lanes * t.line;
    return t;
}

static long count_panels(const task *t) { return (t->end_head - t->first_head) * t->panels; }
static long key_head_of(const task *t, long panel) { return t->first_head + panel / t->panels; }
static long queries_in(const task *t, long panel) { return min(PANEL, group_size(t->p) - panel % t->panels * PANEL); }

// The index of a panel's first query among the [rows × heads].
static long first_query_of(const task *t, long panel) {
    return t->row * t->p->heads + key_head_of(t, panel) * group_size(t->p) + panel % t->panels * PANEL;
}

static long end_of_block(const task *t, long position) {
    return min(round_up(position + 1, t->p->block_size), t->end_key);
}

// Of `x` [slots, key_heads, size], from a position to the end of its block.
static lines lines_from(const task *t, elements x, long size, long key_head, long position) {
    const problem *p = t->p;
    const long *block = p->blocks + t->row * p->table_width + position / p->block_size;
    long slot = block[0] * p->block_size + position % p->block_size, end = end_of_block(t, position);
    matrix stored = {skip(x, (slot * p->key_heads + key_head) * size), p->key_heads * size, 1};
    lines found = {(float *)stored.first.address, stored.row_stride, NULL};
    if (end < t->end_key && count_panels(t) == p->key_heads)
        found.upcoming = skip(x, (block[1] * p->key_heads + key_head) * p->block_size * size).address;
    if (x.dtype != FP32 || size % LANES) {
        copy_to_fp32(stored, end - position, size, t->widened, t->line);
        found.first = t->widened, found.stride = t->line;
    }
    return found;
}

static void load_queries(const task *t, long panel) {
    const problem *p = t->p;
    for (long i = 0; i < queries_in(t, panel); i++) {
        elements query = skip(p->q, (first_query_of(t, panel) + i) * p->size);
        for (long j = 0; j < p->size; j += LANES)
            *(vec *)(t->widened + i * t->line + j) = load(query, j, p->size) * (float)p->scale;
    }
    matrix turned = {floats(t->widened), 1, t->line};
    copy_to_fp32(turned, p->size, queries_in(t, panel), t->queries + panel * p->size * PANEL, PANEL);
}

static float *weights_at(const task *t, long panel, long key) { return t->weights + (panel * t->longest + key) * PANEL; }

static void compute_weights(const task *t) {
    const problem *p = t->p;
    for (long panel = 0; panel < count_panels(t); panel++) load_queries(t, panel);
    for (long key = t->first_key; key < t->end_key; key = end_of_block(t, key))
        for (long panel = 0; panel < count_panels(t); panel++) {
            lines keys = lines_from(t, p->k, p->size, key_head_of(t, panel), key);
            multiply_tiles((tile){end_of_block(t, key) - key, p->size, keys.first, keys.stride, 1,
                                  t->queries + panel * p->size * PANEL, PANEL, weights_at(t, panel, key), PANEL,
                                  REPLACE, keys.upcoming}, queries_in(t, panel));
        }
    for (long panel = 0; panel < count_panels(t); panel++)
        for (long lane = 0; lane < queries_in(t, panel); lane += LANES)
            softmax(weights_at(t, panel, 0) + lane, t->first_key, t->end_key);
}

// Here the lanes hold a value's components, since there are too few queries to fill them.
static void sum_values(const task *t, elements out) {
    const problem *p = t->p;
    long size = p->value_size;
    for (long key = t->first_key; key < t->end_key; key = end_of_block(t, key))
        for (long panel = 0; panel < count_panels(t); panel++) {
            lines values = lines_from(t, p->v, size, key_head_of(t, panel), key);
            if (values.upcoming)
                prefetch((matrix){{(char *)values.upcoming, p->v.dtype}, size, 1}, p->block_size, size);
            multiply_tiles((tile){queries_in(t, panel), end_of_block(t, key) - key, weights_at(t, panel, key), 1, PANEL,
                                  values.first, values.stride, t->sums + panel * PANEL * t->line, t->line,
                                  key > t->first_key ? CONTINUE : REPLACE, NULL}, size);
        }
    for (long panel = 0; panel < count_panels(t); panel++)
        for (long i = 0; i < queries_in(t, panel); i++)
            for (long j = 0; j < size; j += LANES)
                store(skip(out, (first_query_of(t, panel) + i) * size), j, size,
                      *(vec *)(t->sums + (panel * PANEL + i) * t->line + j));
}

// out is [rows, heads, value_size], in the dtype of the values.
int decode(const problem *p, char *out) {
    if (!is_inside_cache(p)) return OUTSIDE_CACHE;
    long together = p->rows >= omp_get_max_threads() ? p->key_heads : 1;
    int status = DONE;
#pragma omp parallel reduction(max : status)
    {
        task t = allocate_task(p, together);
        status = t.weights ? DONE : NO_MEMORY;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (long row = 0; row < p->rows; row++)
            for (long key_head = 0; key_head < p->key_heads; key_head += together) {
                if (!t.weights) continue;
                t.row = row, t.first_head = key_head, t.end_head = key_head + together;
                t.end_key = p->lengths[row], t.first_key = first_seen(p, t.end_key - 1);
                compute_weights(&t);
                sum_values(&t, (elements){out, p->v.dtype});
            }
        free(t.weights);
    }
    return status;
}
