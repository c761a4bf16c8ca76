// The small operations that treat each token independently: embedding, RoPE angles, RMSNorm, copy.
#pragma once
#include "panel.h"

// The output is zero for a token or an image that another rank embeds.
static void embed_row(const Op *op, const Batch *batch, int row) {
    const Matrix *matrix = &op->matrix;
    const int token = batch->tokens[row], index = token - matrix->first, width = op->outputs;
    float *out = (float *)op->out + (size_t)row * width;
    if (token < 0 && batch->features) {
        memcpy(out, batch->features + (size_t)~token * width, width * sizeof *out);
    } else if (index < 0 || index >= matrix->width) {
        memset(out, 0, width * sizeof *out);
    } else {
        const char *panel = matrix->data + index / PANEL * panel_bytes(matrix->type, width);
        for (int k = 0; k < width; k++)
            out[k] = panel_get(matrix->type, panel, k, index % PANEL) * op->scale;
    }
}

// Writes the token's RoPE cosines, then its sines. `weight` holds the frequencies.
static void cos_sin_row(const Op *op, const Batch *batch, int row) {
    const int half = op->outputs / 2;
    float *out = (float *)op->out + (size_t)row * op->outputs;
    for (int i = 0; i < half; i++) {
        float angle = (float)batch->positions[row] * ((const float *)op->weight)[i];
        out[i] = cosf(angle) * op->scale;
        out[half + i] = sinf(angle) * op->scale;
    }
}

INLINE void rms_norm(const float *x, const float *weight, int width, float epsilon, float *out) {
    vec squares = {0};
    for (int i = 0; i < width; i += LANES) {
        vec value = load_some(x + i, width - i, 0);
        squares = multiply_add(value, value, squares);
    }
    const float scale = 1 / sqrtf(sum_lanes(squares) / width + epsilon);
    for (int i = 0; i < width; i += LANES) {
        vec value = load_some(x + i, width - i, 0) * scale;
        store_some(out + i, width - i, value * load_some(weight + i, width - i, 0));
    }
}

static void rms_norm_row(const Op *op, int row) {
    const size_t at = (size_t)row * op->inputs;
    rms_norm(op->x + at, op->weight, op->inputs, op->epsilon, (float *)op->out + at);
}

// Copies a row into some columns of a wider one. `out` points at the first of those columns.
static void copy_row(const Op *op, int row) {
    memcpy((float *)op->out + (size_t)row * op->outputs, op->x + (size_t)row * op->inputs,
           op->inputs * sizeof *op->x);
}

// Multiplies `residual` by the sigmoid of `x`, which is as wide or has one column.
static void sigmoid_gate_row(const Op *op, int row) {
    const int width = op->outputs;
    const float *gates = op->x + (size_t)row * op->inputs, *values = op->residual + (size_t)row * width;
    for (int i = 0; i < width; i += LANES) {
        const vec gate = op->inputs == 1 ? splat(*gates) : load_some(gates + i, width - i, 0);
        store_some((float *)op->out + (size_t)row * width + i, width - i,
                   load_some(values + i, width - i, 0) * sigmoid(gate));
    }
}
