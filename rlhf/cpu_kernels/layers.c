// The RMS norm, the rotary embedding and an MLP's gate, each in one pass over memory.
// A token's result depends on no other token. Tensors are contiguous unless a stride is given.

#include "vectors.h"

static float inverse_rms(elements x, long width, float epsilon) {
    vec squares = splat(0);
    for (long j = 0; j < width; j += LANES) squares = multiply_add(load(x, j, width), load(x, j, width), squares);
    return 1 / sqrtf(sum_lanes(squares) / width + epsilon);
}

int rms_norm(char *input, long dtype, char *weights, long weight_dtype, char *output, long rows, long width,
             double epsilon) {
    elements weight = {weights, weight_dtype};
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (long i = 0; i < rows; i++) {
        elements x = skip((elements){input, dtype}, i * width), out = skip((elements){output, dtype}, i * width);
        float scale = inverse_rms(x, width, epsilon);
        for (long j = 0; j < width; j += LANES)
            store(out, j, width, load(x, j, width) * scale * load(weight, j, width));
    }
    return DONE;
}

// The weight's gradient is added up for each `part_rows` rows apart, into the zeros of `parts`.
int rms_norm_backward(char *input, long dtype, char *weights, long weight_dtype, char *upstream, char *grad_input,
                      float *parts, long part_rows, long rows, long width, double epsilon) {
    elements weight = {weights, weight_dtype};
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (long first = 0; first < rows; first += part_rows)
        for (long i = first; i < min(first + part_rows, rows); i++) {
            elements x = skip((elements){input, dtype}, i * width);
            elements grad = skip((elements){upstream, dtype}, i * width);
            elements grad_x = skip((elements){grad_input, dtype}, i * width);
            elements part = floats(parts + first / part_rows * width);
            float scale = inverse_rms(x, width, epsilon);
            vec products = splat(0);
            for (long j = 0; j < width; j += LANES) {
                vec for_weight = load(grad, j, width) * (load(x, j, width) * scale);
                store(part, j, width, load(part, j, width) + for_weight);
                products = multiply_add(for_weight, load(weight, j, width), products);
            }
            float along = sum_lanes(products) / width;
            for (long j = 0; j < width; j += LANES) {
                vec weighted = load(grad, j, width) * load(weight, j, width);
                store(grad_x, j, width, (weighted - load(x, j, width) * scale * along) * scale);
            }
        }
    return DONE;
}

// The input is [tokens, heads, size], and the angles' cosines and sines are [tokens, turned].
// Component j is paired with j + turned / 2. The backward pass multiplies by the transposed matrix.
int rotate(char *input, long dtype, long token_stride, long head_stride, char *cosines, char *sines,
           long angle_dtype, char *output, long output_dtype, long tokens, long heads, long size, long turned,
           long is_backward) {
    long half = turned / 2;
#pragma omp parallel for if (tokens * heads * size > PARALLEL_ELEMENTS)
    for (long token = 0; token < tokens; token++) {
        elements cos = skip((elements){cosines, angle_dtype}, token * turned);
        elements sin = skip((elements){sines, angle_dtype}, token * turned);
        for (long head = 0; head < heads; head++) {
            elements x = skip((elements){input, dtype}, token * token_stride + head * head_stride);
            elements out = skip((elements){output, output_dtype}, (token * heads + head) * size);
            for (long j = 0; j < half; j += LANES) {
                vec first = load(x, j, half), second = load(x, half + j, turned);
                vec into_first = -load(sin, j, half), into_second = load(sin, half + j, turned);
                if (is_backward) {
                    vec swapped = into_first;
                    into_first = into_second, into_second = swapped;
                }
                store(out, j, half, first * load(cos, j, half) + second * into_first);
                store(out, half + j, turned, second * load(cos, half + j, turned) + first * into_second);
            }
            for (long j = turned; j < size; j += LANES) store(out, j, size, load(x, j, size));
        }
    }
    return DONE;
}

// Both activations are x·sigmoid(z). For SiLU z is x, and for GELU's tanh form it is ax + bx³.
#define GELU_A 1.5957691216057308f
#define GELU_B 0.07135481627260025f

INLINE vec sigmoid_of(vec x, long is_gelu) {
    return 1 / (1 + exponential(is_gelu ? -x * (GELU_A + GELU_B * x * x) : -x));
}

int gate(char *gates, long gate_stride, char *ups, long up_stride, long dtype, char *output, long rows, long width,
         long is_gelu) {
#pragma omp parallel for if (4 * rows * width > PARALLEL_ELEMENTS)
    for (long i = 0; i < rows; i++) {
        elements gate = skip((elements){gates, dtype}, i * gate_stride);
        elements up = skip((elements){ups, dtype}, i * up_stride), out = skip((elements){output, dtype}, i * width);
        for (long j = 0; j < width; j += LANES) {
            vec x = load(gate, j, width);
            store(out, j, width, x * sigmoid_of(x, is_gelu) * load(up, j, width));
        }
    }
    return DONE;
}

int gate_backward(char *gates, long gate_stride, char *ups, long up_stride, long dtype, char *upstream,
                  char *grad_gates, char *grad_ups, long rows, long width, long is_gelu) {
#pragma omp parallel for if (4 * rows * width > PARALLEL_ELEMENTS)
    for (long i = 0; i < rows; i++) {
        elements gate = skip((elements){gates, dtype}, i * gate_stride);
        elements up = skip((elements){ups, dtype}, i * up_stride);
        for (long j = 0; j < width; j += LANES) {
            vec x = load(gate, j, width), sigmoid = sigmoid_of(x, is_gelu);
            vec grad = load(skip((elements){upstream, dtype}, i * width), j, width);
            vec inner_slope = is_gelu ? GELU_A + 3 * GELU_B * x * x : splat(1);
            vec slope = sigmoid + x * sigmoid * (1 - sigmoid) * inner_slope;
            store(skip((elements){grad_gates, dtype}, i * width), j, width, grad * load(up, j, width) * slope);
            store(skip((elements){grad_ups, dtype}, i * width), j, width, grad * (x * sigmoid));
        }
    }
    return DONE;
}
