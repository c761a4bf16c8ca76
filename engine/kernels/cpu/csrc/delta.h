// The gated delta rule, token by token. `baton/models/delta.py` describes the state.
//
// `baton_delta` has a task for each value head of each sequence. The heads of a group share a ring
// and a position, so it only reads those, and `baton_delta_commit` writes them afterwards.
#pragma once
#include "rowwise.h"

#define DELTA_TILE 4  // vectors of S's columns that are updated together

// `delta.py` mirrors this. `Op.x` is qkvz, and `Op.epsilon` is that of the output's norm.
typedef struct {
    const float *gates, *conv, *decay_rates, *decay_bias, *norm;
    char *matrices, *ring, *position;  // of the first key head in slot 0
    int64_t slot_bytes, head_bytes;
    int32_t type, key_heads, group, key_dim, value_dim, conv_width, ring_tokens, ring_width;
    float l2_epsilon;
} Delta;

// A sequence's span, and one key head's state.
typedef struct {
    int head, first_row, start, end;
    int stored, kept;  // the positions that S is at, before and after the step
    float *matrices;
    char *ring;
    int32_t *position;
} DeltaSpan;

static DeltaSpan delta_span(const Delta *delta, const Batch *batch, int sequence, int head) {
    const size_t at = batch->slots[sequence] * delta->slot_bytes + head * delta->head_bytes;
    const int row = batch->query_starts[sequence], start = batch->positions[row];
    int32_t *position = (int32_t *)(delta->position + at);
    // Slot 0 may hold any position.
    const int found = *position, earliest = MAX(0, start - (delta->ring_tokens - delta->conv_width + 1));
    const int stored = MIN(MAX(found, earliest), start);
    return (DeltaSpan){
        head, row, start, start + batch->query_starts[sequence + 1] - row,
        stored, MAX(stored, batch->settled[sequence]),
        (float *)(delta->matrices + at), delta->ring + at, position,
    };
}

INLINE char *delta_ring_row(const Delta *delta, const DeltaSpan *span, int position) {
    return span->ring + position % delta->ring_tokens * delta->ring_width * element_bytes(delta->type);
}

INLINE void delta_narrow(int type, const float *from, int count, char *row, int column) {
    uint16_t *to = (uint16_t *)row + column;
    if (type == FLOAT32) memcpy((float *)row + column, from, count * sizeof *from);
    else if (type == BFLOAT16) for (int i = 0; i < count; i++) to[i] = to_bfloat16(from[i]);
    else for (int i = 0; i < count; i++) to[i] = to_float16(from[i]);
}

// Widens whole vectors, of which a ring's row has a whole number.
INLINE void delta_widen(int type, const char *row, int count, float *to) {
    const uint16_t *from = (const uint16_t *)row;
    if (type == FLOAT32) memcpy(to, row, count * sizeof *to);
    else if (type == BFLOAT16) for (int i = 0; i < count; i++) to[i] = float_of((uint32_t)from[i] << 16);
    else for (int i = 0; i < count; i += LANES) store(to + i, load_half(from + i));
}

// Writes the inputs of one of the span's tokens as a row of the ring.
static void delta_pack(const Op *op, const DeltaSpan *span, int position, char *row) {
    const Delta *delta = op->weight;
    const int type = delta->type, heads = delta->key_heads, head = span->head, group = delta->group;
    const int keys = delta->key_dim, values = group * delta->value_dim, gates = 2 * keys + values;
    const size_t token = span->first_row + position - span->start;
    const float *x = op->x + token * op->inputs, *b = delta->gates + (token * 2 * heads + head) * group;
    delta_narrow(type, x + head * keys, keys, row, 0);
    delta_narrow(type, x + (heads + head) * keys, keys, row, keys);
    delta_narrow(type, x + 2 * heads * keys + head * values, values, row, 2 * keys);
    delta_narrow(type, b, group, row, gates);
    delta_narrow(type, b + heads * group, group, row, gates + group);
    const size_t size = element_bytes(type), used = gates + 2 * group;
    memset(row + used * size, 0, (delta->ring_width - used) * size);
}

// The span's own tokens are rounded as the ring's are, so that a replay gives the same bits.
static void delta_inputs(const Op *op, const DeltaSpan *span, int position, float *to) {
    const Delta *delta = op->weight;
    if (position < 0) {
        memset(to, 0, delta->ring_width * sizeof *to);
    } else if (position < span->start) {
        delta_widen(delta->type, delta_ring_row(delta, span, position), delta->ring_width, to);
    } else {
        _Alignas(float) char row[delta->ring_width * sizeof(float)];
        delta_pack(op, span, position, row);
        delta_widen(delta->type, row, delta->ring_width, to);
    }
}

// Convolves `count` columns of `rows`, oldest first, with the weights from `channel` on.
// Zeros fill the last vector of `out`.
static void delta_convolve(const Delta *delta, float *const *rows, int column, int channel,
                           int count, float *out) {
    const int channels = delta->key_heads * (2 * delta->key_dim + delta->group * delta->value_dim);
    for (int i = 0; i < count; i += LANES) {
        vec sum = {0};
        for (int tap = 0; tap < delta->conv_width; tap++)
            sum = multiply_add(load_some(rows[tap] + column + i, count - i, 0),
                               load_some(delta->conv + tap * channels + channel + i, count - i, 0), sum);
        store(out + i, silu(sum));
    }
}

static void delta_normalize(float *x, int count, float epsilon, float length) {
    vec squares = {0};
    for (int i = 0; i < count; i += LANES) squares = multiply_add(load(x + i), load(x + i), squares);
    const float scale = length / sqrtf(sum_lanes(squares) + epsilon);
    for (int i = 0; i < count; i += LANES) store(x + i, load(x + i) * scale);
}

typedef struct {
    const float *q, *k, *v;
    float beta, decay;
} DeltaToken;

// Takes in one token, `vectors` of S's columns at a time. `to` may be `from`.
INLINE void delta_update(const Delta *delta, DeltaToken token, const float *from, float *to,
                         float *out, int vectors) {
    const int keys = delta->key_dim, width = delta->value_dim;
    for (int column = 0; column < width; column += vectors * LANES) {
        const int count = vectors > 1 ? LANES : width - column;  // only a lone vector may be partial
        vec change[DELTA_TILE] = {0}, sums[DELTA_TILE] = {0};
        for (int row = 0; row < keys; row++)
            for (int i = 0; i < vectors; i++)
                change[i] = multiply_add(splat(token.k[row]),
                                         load_some(from + row * width + column + i * LANES, count, 0),
                                         change[i]);
        for (int i = 0; i < vectors; i++)
            change[i] = (load(token.v + column + i * LANES) - change[i] * token.decay) * token.beta;
        for (int row = 0; row < keys; row++) {
            const vec k = splat(token.k[row]), q = splat(token.q[row]);
            for (int i = 0; i < vectors; i++) {
                const int at = row * width + column + i * LANES;
                const vec updated = multiply_add(k, change[i], load_some(from + at, count, 0) * token.decay);
                store_some(to + at, count, updated);
                sums[i] = multiply_add(q, updated, sums[i]);
            }
        }
        for (int i = 0; i < vectors; i++) store(out + column + i * LANES, sums[i]);
    }
}

INLINE float softplus(float x) { return MAX(x, 0) + log1pf(expf(-fabsf(x))); }

static int delta_tasks(const Op *op, const Batch *batch) {
    const Delta *delta = op->weight;
    return batch->sequences * delta->key_heads * delta->group;
}

static void delta_task(const Op *op, const Batch *batch, int task) {
    const Delta *delta = op->weight;
    const int group = delta->group, heads = delta->key_heads * group, head = task % heads;
    const int keys = delta->key_dim, width = delta->value_dim, taps = delta->conv_width;
    const int member = head % group, key_channels = delta->key_heads * keys;
    const DeltaSpan span = delta_span(delta, batch, task / heads, head / group);
    float *const kept = span.matrices + member * keys * width;
    if (!span.start) memset(kept, 0, keys * width * sizeof *kept);

    _Alignas(64) float unsettled[keys * width];
    float history[taps][delta->ring_width], *rows[taps];
    float q[keys + LANES], k[keys + LANES], v[width + LANES], output[width + LANES];
    for (int tap = 0; tap < taps; tap++) rows[tap] = history[tap];
    for (int position = span.stored - taps + 1; position < span.end; position++) {
        float *const newest = rows[0];
        memmove(rows, rows + 1, (taps - 1) * sizeof *rows);
        delta_inputs(op, &span, position, rows[taps - 1] = newest);
        if (position < span.stored) continue;

        delta_convolve(delta, rows, 0, span.head * keys, keys, q);
        delta_convolve(delta, rows, keys, key_channels + span.head * keys, keys, k);
        delta_convolve(delta, rows, 2 * keys + member * width, 2 * key_channels + head * width, width, v);
        delta_normalize(q, keys, delta->l2_epsilon, 1 / sqrtf(keys));
        delta_normalize(k, keys, delta->l2_epsilon, 1);
        const float *gates = newest + 2 * keys + group * width + member;
        const float decay = -delta->decay_rates[head] * softplus(gates[group] + delta->decay_bias[head]);
        const DeltaToken token = {q, k, v, sigmoid(splat(*gates))[0], exp_negative(splat(decay))[0]};

        const float *from = position <= span.kept ? kept : unsettled;
        float *to = position < span.kept ? kept : unsettled;
        if (width % (DELTA_TILE * LANES)) delta_update(delta, token, from, to, output, 1);
        else delta_update(delta, token, from, to, output, DELTA_TILE);
        if (position < span.start) continue;

        const size_t row = span.first_row + position - span.start;
        const float *z = op->x + row * op->inputs + 2 * key_channels + (heads + head) * width;
        float *out = (float *)op->out + row * op->outputs + head * width;
        rms_norm(output, delta->norm, width, op->epsilon, output);
        for (int i = 0; i < width; i += LANES)
            store_some(out + i, width - i, load(output + i) * silu(load_some(z + i, width - i, 0)));
    }
}

static int delta_commit_tasks(const Op *op, const Batch *batch) {
    return batch->sequences * ((const Delta *)op->weight)->key_heads;
}

static void delta_commit_task(const Op *op, const Batch *batch, int task) {
    const Delta *delta = op->weight;
    const DeltaSpan span = delta_span(delta, batch, task / delta->key_heads, task % delta->key_heads);
    for (int position = MAX(span.start, span.end - delta->ring_tokens); position < span.end; position++)
        delta_pack(op, &span, position, delta_ring_row(delta, &span, position));
    *span.position = span.kept;
}

const Kernel baton_delta = {delta_tasks, delta_task};
const Kernel baton_delta_commit = {delta_commit_tasks, delta_commit_task};
