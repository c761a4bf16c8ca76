// The small operations that treat each row alone.
#pragma once
#include "panel.h"

// A row that another rank supplies is zero.
static void embed_row(const Op *op, const Batch *batch, int row) {
    const Matrix *table = &op->matrix;
    const int token = batch->tokens[row], index = token - table->first, width = op->outputs;
    float *out = (float *)op->out + (size_t)row * width;
    if (token < 0 && batch->features) {
        memcpy(out, batch->features + (size_t)~token * width, width * sizeof *out);
    } else if (index < 0 || index >= table->width) {
        memset(out, 0, width * sizeof *out);
    } else {
        const char *panel = table->data + index / PANEL * panel_bytes(table->type, width);
        for (int k = 0; k < width; k++)
            out[k] = panel_get(table->type, panel, k, index % PANEL) * op->scale;
    }
}

// Writes the row's cosines, then its sines. `weight` holds the frequencies.
static void rotations_row(const Op *op, const Batch *batch, int row) {
    const int half = op->outputs / 2;
    float *out = (float *)op->out + (size_t)row * op->outputs;
    for (int i = 0; i < half; i++) {
        float angle = (float)batch->positions[row] * ((const float *)op->weight)[i];
        out[i] = cosf(angle) * op->scale;
        out[half + i] = sinf(angle) * op->scale;
    }
}

INLINE void normalize(const float *x, const float *weight, int width, float epsilon, float *out) {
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
    normalize(op->x + at, op->weight, op->inputs, op->epsilon, (float *)op->out + at);
}
