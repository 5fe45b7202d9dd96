// Causal attention over rows that lie end to end, and its gradients.

#include "attention.h"

#define TASK_TOKENS 256  // of a row's queries, so that several threads can share a long row
#define KEYS_AT_ONCE 64  // their values stay in a core's first cache

// One key head of one row, and a thread's fp32 memory for it. Lines are padded to whole vectors.
typedef struct {
    const problem *p;
    long row, key_head, length, first_query, first_position;
    long key_line, value_line;
    float *keys, *values;  // a line for each position
    float *weights;  // [positions, PANEL]
    float *query_lines, *output_lines, *turned;  // PANEL lines each, and [a line, PANEL]
    float *key_gradients, *value_gradients, *score_gradients;  // for the backward pass
} task;

// Up to PANEL queries, counted over a row's tokens and the heads of each, and the keys that they see.
typedef struct {
    long first, count, first_key, end_key;
} panel;

static long count_queries(const problem *p, long row) { return p->first_queries[row + 1] - p->first_queries[row]; }

// Its `keys` are NULL if there is no memory. Otherwise they have to be freed.
static task allocate_task(const problem *p, int is_backward) {
    task t = {p, .key_line = round_up(p->size, LANES), .value_line = round_up(p->value_size, LANES)};
    long longest = longest_row(p), line = max(t.key_line, t.value_line);
    long for_keys = longest * (t.key_line + t.value_line + PANEL);
    if (!(t.keys = allocate((1 + is_backward) * for_keys + 3 * PANEL * line))) return t;
    t.values = t.keys + longest * t.key_line;
    t.weights = t.values + longest * t.value_line;
    t.query_lines = t.keys + for_keys;
    t.output_lines = t.query_lines + PANEL * line;
    t.turned = t.output_lines + PANEL * line;
    if (is_backward) {
        t.key_gradients = t.turned + PANEL * line;
        t.value_gradients = t.key_gradients + longest * t.key_line;
        t.score_gradients = t.value_gradients + longest * t.value_line;
    }
    return t;
}

static void start_task(task *t, long row, long key_head) {
    const problem *p = t->p;
    t->row = row, t->key_head = key_head, t->length = p->lengths[row];
    t->first_query = p->first_queries[row];
    t->first_position = t->length - count_queries(p, row);
}

static void load_keys_and_values(const task *t, long first, long end) {
    const problem *p = t->p;
    long index = (p->first_keys[t->row] + first) * p->key_heads + t->key_head;
    matrix keys = {skip(p->k, index * p->size), p->key_heads * p->size, 1};
    matrix values = {skip(p->v, index * p->value_size), p->key_heads * p->value_size, 1};
    copy_to_fp32(keys, end - first, p->size, t->keys + first * t->key_line, t->key_line);
    copy_to_fp32(values, end - first, p->value_size, t->values + first * t->value_line, t->value_line);
}

static long position_of(const task *t, long query) { return t->first_position + query / group_size(t->p); }

static panel panel_from(const task *t, long first, long end) {
    long count = min(PANEL, end - first);
    return (panel){first, count, first_seen(t->p, position_of(t, first)), position_of(t, first + count - 1) + 1};
}

// A query's part of `x` [queries, heads, size].
static elements part_for(const task *t, elements x, long size, long query) {
    long group = group_size(t->p), token = t->first_query + query / group;
    return skip(x, (token * t->p->heads + t->key_head * group + query % group) * size);
}

// The panel's part of `x`, times `factor`, goes to `lines`, and its transpose to `turned`.
static void load_panel(const task *t, panel q, elements x, long size, float factor, float *lines) {
    long line = round_up(size, LANES);
    for (long i = 0; i < q.count; i++) {
        elements from = part_for(t, x, size, q.first + i);
        for (long j = 0; j < size; j += LANES) store_floats(lines + i * line + j, load(from, j, size) * factor);
    }
    copy_to_fp32((matrix){floats(lines), 1, line}, size, q.count, t->turned, PANEL);
}

// The reverse: from `turned` to `x`.
static void store_panel(const task *t, panel q, elements x, long size, float factor, float *lines) {
    long line = round_up(size, LANES);
    copy_to_fp32((matrix){floats(t->turned), 1, PANEL}, q.count, size, lines, line);
    for (long i = 0; i < q.count; i++) {
        elements to = part_for(t, x, size, q.first + i);
        for (long j = 0; j < size; j += LANES) store(to, j, size, load_floats(lines + i * line + j) * factor);
    }
}

// out [positions, PANEL] = the product of each position's line with each lane of `turned`.
static void multiply_with_lanes(const task *t, panel q, const float *lines, long size, float *out) {
    long line = round_up(size, LANES), from = q.first_key;
    multiply_tiles((tile){q.end_key - from, size, lines + from * line, line, 1, t->turned, PANEL,
                    out + from * PANEL, PANEL}, q.count);
}

// `turned` = in each lane, the sum of the positions' lines, by that lane's `weights`.
static void sum_over_positions(const task *t, panel q, const float *lines, long size, const float *weights) {
    long line = round_up(size, LANES);
    for (long from = q.first_key, end; from < q.end_key; from = end) {
        end = min(from + KEYS_AT_ONCE, q.end_key);
        multiply_tiles((tile){size, end - from, lines + from * line, 1, line, weights + from * PANEL, PANEL,
                        t->turned, PANEL, from > q.first_key ? CONTINUE : REPLACE}, q.count);
    }
}

// Add the sum of the queries' lines, by a position's `weights`, to that position's line of `totals`.
static void add_over_queries(panel q, const float *lines, long size, const float *weights, float *totals) {
    long line = round_up(size, LANES), from = q.first_key;
    multiply_tiles((tile){q.end_key - from, q.count, weights + from * PANEL, PANEL, 1, lines, line,
                    totals + from * line, line, ADD}, size);
}

// Fill `weights` with the softmax of the panel's scores, and `query_lines` with its scaled queries.
static void compute_weights(const task *t, panel q) {
    const problem *p = t->p;
    load_panel(t, q, p->q, p->size, p->scale, t->query_lines);
    multiply_with_lanes(t, q, t->keys, p->size, t->weights);
    for (long lane = 0; lane < q.count; lane += LANES) {
        vec first, last;  // the keys that each lane sees
        for (int i = 0; i < LANES; i++) {
            long position = position_of(t, q.first + min(lane + i, q.count - 1));
            first[i] = first_seen(p, position), last[i] = position;
        }
        for (long key = q.first_key; key < q.end_key; key++) {
            vec *score = (vec *)(t->weights + key * PANEL + lane);
            mask is_unseen = either(is_less(splat(key), first), is_less(last, splat(key)));
            *score = where(is_unseen, splat(-INFINITY), *score);
        }
        softmax(t->weights + lane, q.first_key, q.end_key);
    }
}

// out is [queries, heads, value_size], in the dtype of the values.
int attention(const problem *p, char *out) {
    long most_queries = 0, group = group_size(p);
    for (long row = 0; row < p->rows; row++) most_queries = max(most_queries, count_queries(p, row));
    int status = DONE;
#pragma omp parallel reduction(max : status)
    {
        task t = allocate_task(p, 0);
        status = t.keys ? DONE : NO_MEMORY;
#pragma omp for collapse(3) schedule(dynamic) nowait
        for (long row = 0; row < p->rows; row++)
            for (long key_head = 0; key_head < p->key_heads; key_head++)
                for (long token = 0; token < most_queries; token += TASK_TOKENS) {
                    long end = min(token + TASK_TOKENS, count_queries(p, row));
                    if (token >= end || !t.keys) continue;
                    start_task(&t, row, key_head);
                    load_keys_and_values(&t, first_seen(p, t.first_position + token), t.first_position + end);
                    for (long query = token * group; query < end * group; query += PANEL) {
                        panel q = panel_from(&t, query, end * group);
                        compute_weights(&t, q);
                        sum_over_positions(&t, q, t.values, p->value_size, t.weights);
                        store_panel(&t, q, (elements){out, p->v.dtype}, p->value_size, 1, t.output_lines);
                    }
                }
        free(t.keys);
    }
    return status;
}

// From the gradients of the weights to those of the scores, in place.
static void softmax_backward(const task *t, panel q) {
    for (long lane = 0; lane < q.count; lane += LANES) {
        vec *weights = (vec *)(t->weights + lane), *gradients = (vec *)(t->score_gradients + lane);
        vec mean = splat(0);
        long step = PANEL / LANES, first = q.first_key * step, end = q.end_key * step;
        for (long i = first; i < end; i += step) mean = multiply_add(weights[i], gradients[i], mean);
        for (long i = first; i < end; i += step) gradients[i] = weights[i] * (gradients[i] - mean);
    }
}

static void store_by_position(const task *t, const float *lines, elements x, long size) {
    for (long position = 0; position < t->length; position++) {
        long index = (t->p->first_keys[t->row] + position) * t->p->key_heads + t->key_head;
        for (long j = 0; j < size; j += LANES)
            store(skip(x, index * size), j, size, load_floats(lines + position * round_up(size, LANES) + j));
    }
}

// Each gradient has the shape and the dtype of what it is the gradient of. The
// weights are computed again, as in flash attention.
int attention_backward(const problem *p, char *upstream, char *grad_q, char *grad_k, char *grad_v) {
    int status = DONE;
#pragma omp parallel reduction(max : status)
    {
        task t = allocate_task(p, 1);
        status = t.keys ? DONE : NO_MEMORY;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (long row = 0; row < p->rows; row++)
            for (long key_head = 0; key_head < p->key_heads; key_head++) {
                if (!t.keys) continue;
                start_task(&t, row, key_head);
                load_keys_and_values(&t, 0, t.length);
                memset(t.key_gradients, 0, t.length * t.key_line * sizeof(float));
                memset(t.value_gradients, 0, t.length * t.value_line * sizeof(float));
                long end = count_queries(p, row) * group_size(p);
                for (long query = 0; query < end; query += PANEL) {
                    panel q = panel_from(&t, query, end);
                    compute_weights(&t, q);
                    load_panel(&t, q, (elements){upstream, p->v.dtype}, p->value_size, 1, t.output_lines);
                    add_over_queries(q, t.output_lines, p->value_size, t.weights, t.value_gradients);
                    multiply_with_lanes(&t, q, t.values, p->value_size, t.score_gradients);
                    softmax_backward(&t, q);
                    add_over_queries(q, t.query_lines, p->size, t.score_gradients, t.key_gradients);
                    sum_over_positions(&t, q, t.keys, p->size, t.score_gradients);
                    store_panel(&t, q, (elements){grad_q, p->q.dtype}, p->size, p->scale, t.query_lines);
                }
                store_by_position(&t, t.key_gradients, (elements){grad_k, p->k.dtype}, p->size);
                store_by_position(&t, t.value_gradients, (elements){grad_v, p->v.dtype}, p->value_size);
            }
        free(t.keys);
    }
    return status;
}
