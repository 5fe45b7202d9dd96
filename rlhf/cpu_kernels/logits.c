// From fp32 logits [rows, width] to log-probs, entropies, their gradient, and drawn tokens.
//
// One thread has a whole row, so a row's results don't depend on its batch. A token whose logit is
// below its row's floor is ruled out. `floors` may be NULL.

#include "vectors.h"

#define PARTS 64  // a row is added up in this many parts, whose totals are added in fp64

typedef struct {
    const float *logits;
    long width, part_width;
    float floor, top, log_total, entropy;
    double total, part_totals[PARTS];  // of the weights: the probabilities before they are normalized
} distribution;

// Lanes past the row's end get a logit of -inf.
INLINE vec logits_at(const float *logits, long at, long width) {
    vec x = load(floats(logits), at, width);
    return width - at >= LANES ? x : where(first_lanes(width - at), x, splat(-INFINITY));
}

// A NaN stays, so that it reaches the log-prob.
INLINE vec weights_of(vec logits, float top, float floor) {
    return where(is_less(logits, splat(floor)), splat(0), exponential(logits - top));
}

// weights × x, which is 0 for a weight of 0 even if x is infinite.
INLINE vec weighted(vec weights, vec x) { return where(is_less(splat(0), weights), weights * x, weights); }

static distribution normalize(const float *logits, const float *floors, long row, long width) {
    distribution d = {logits + row * width, width, round_up((width + PARTS - 1) / PARTS, LANES),
                      floors ? floors[row] : -INFINITY, -INFINITY};
    vec tops = splat(-INFINITY);
    for (long j = 0; j < width; j += LANES) tops = larger(logits_at(d.logits, j, width), tops);
    for (int lane = 0; lane < LANES; lane++) d.top = fmaxf(d.top, tops[lane]);
    double moment = 0;
    for (long part = 0; part < PARTS; part++) {
        vec totals = splat(0), moments = splat(0);
        for (long j = part * d.part_width; j < min((part + 1) * d.part_width, width); j += LANES) {
            vec x = logits_at(d.logits, j, width), weights = weights_of(x, d.top, d.floor);
            totals += weights, moments += weighted(weights, x - d.top);
        }
        d.total += d.part_totals[part] = sum_lanes(totals);
        moment += sum_lanes(moments);
    }
    d.log_total = log(d.total), d.entropy = log(d.total) - moment / d.total;
    return d;
}

static float logprob_of(const distribution *d, long token) {
    return token >= 0 && token < d->width ? d->logits[token] - d->top - d->log_total : NAN;
}

// summary [rows, 4] gets the target's log-prob, the entropy, the top logit and the weights' log-sum.
int summarize(const float *logits, const float *floors, const long *targets, float *summary, long rows, long width) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (long i = 0; i < rows; i++) {
        distribution d = normalize(logits, floors, i, width);
        float found[] = {logprob_of(&d, targets[i]), d.entropy, d.top, d.log_total};
        memcpy(summary + 4 * i, found, sizeof found);
    }
    return DONE;
}

// The gradient of the logits before their transform, cap·tanh(scale·x / cap). Without a cap, `cap`
// is infinite. `output` may be `logits`.
int logit_gradient(const float *logits, const float *floors, const long *targets, const float *summary,
                   const float *grad_logprob, const float *grad_entropy, char *output, long dtype, long rows,
                   long width, double scale, double cap) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (long i = 0; i < rows; i++) {
        float entropy = summary[4 * i + 1], top = summary[4 * i + 2], log_total = summary[4 * i + 3];
        float floor = floors ? floors[i] : -INFINITY, share = exp(-(double)log_total), factor = scale;
        float for_logprob = grad_logprob[i], for_entropy = grad_entropy[i];
        long target = targets[i];
        for (long j = 0; j < width; j += LANES) {
            vec x = logits_at(logits + i * width, j, width), probs = weights_of(x, top, floor) * share;
            // d log p(y) / dz = onehot(y) - p, and dH / dz = -p·(log p + H).
            vec onehot = splat(0);
            if (j <= target && target < j + LANES) onehot[target - j] = 1;
            vec grad = for_logprob * (onehot - probs) - for_entropy * weighted(probs, x - top - log_total + entropy);
            if (isfinite(cap)) grad *= 1 - (x / (float)cap) * (x / (float)cap);
            store(skip((elements){output, dtype}, i * width), j, width, grad * factor);
        }
    }
    return DONE;
}

// Invert the cumulative distribution: first find the part, then the token. If rounding carries the
// target past the end of either, the last one that has any weight is taken.
static long token_at(const distribution *d, double target) {
    long part = 0, token = 0;
    double before = 0, sum = 0;
    for (long next = 0; next < PARTS && sum <= target; sum += d->part_totals[next++])
        if (d->part_totals[next] > 0) part = next, before = sum;
    for (long j = part * d->part_width; j < min((part + 1) * d->part_width, d->width); j += LANES) {
        vec weights = weights_of(logits_at(d->logits, j, d->width), d->top, d->floor);
        for (int lane = 0; lane < LANES; before += weights[lane++]) {
            if (before > target) return token;
            if (weights[lane] > 0) token = j + lane;
        }
    }
    return token;
}

// `uniforms` [rows] are in [0, 1). The log-probs are the same bits as those of `summarize`.
int draw(const float *logits, const float *floors, const float *uniforms, long *tokens, float *logprobs, long rows,
         long width) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (long i = 0; i < rows; i++) {
        distribution d = normalize(logits, floors, i, width);
        tokens[i] = token_at(&d, uniforms[i] * d.total);
        logprobs[i] = logprob_of(&d, tokens[i]);
    }
    return DONE;
}
