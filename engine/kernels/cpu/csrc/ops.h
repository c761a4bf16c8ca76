// The structs that Python passes to the library. `library.py` mirrors them field for field.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "cache.h"

enum { FLOAT32, FLOAT16, BFLOAT16, INT4, INT8, E2M1, E4M3, E8M0 };
enum {
    EMBED, ROPE_COS_SIN, RMS_NORM, LINEAR, STORE_KV, STORE_MLA, ATTENTION, SAMPLE,
    SELECT_EXPERTS, GROUP_BY_EXPERT, EXPERT_LINEAR, SUM_EXPERTS, PARTIAL_ATTENTION, MERGE_PARTIALS,
    COPY, SIGMOID_GATE, NAMED,
};

// `count` packed matrices of one shape, concatenated. Each has `depth` inputs and `width` outputs.
typedef struct {
    const char *data;
    const char *scales;  // if not NULL, `data` is INT4 panels and `type` is the scales' type
    const float *bias;
    int32_t type, count, depth, width;
    int32_t first;  // the id of the first token (in an embedding) or expert (in an MoE layer)
    int32_t gated;
    int32_t exact;  // activations must not be rounded to bfloat16
    int32_t group;  // the depths that share a scale; if not 0, the layout is that of `scaled.h`
    int32_t scale_type, has_zeros, has_column_scales;
    float swiglu_alpha, swiglu_limit;  // if the limit is not 0, the gate is a `ClampedSwiglu`
} Matrix;

typedef struct {
    const float *bias;  // scores are sigmoids if there is a bias, and a softmax if it is NULL
    const float *routes;  // for each token, its top-k expert ids (ascending), then their weights
    const int32_t *jobs;  // the output of GROUP_BY_EXPERT
    int32_t top_k, groups, top_groups, normalize;
} Routing;

// One operation over all tokens of a step. Activations are contiguous float32, one row per token.
typedef struct {
    int32_t kind;
    int32_t inputs, outputs;  // widths of `x` and `out`
    float epsilon, scale;
    float *x;
    void *out;
    const void *weight;  // RMSNorm weights, RoPE frequencies or SampleParams, depending on `kind`
    const float *residual;
    const struct Kernel *kernel;  // of a NAMED operation, whose own parameters are at `weight`
    Matrix matrix;
    Cache cache;
    Routing routing;
} Op;

// The tokens of a step. Sequence i owns tokens [query_starts[i], query_starts[i + 1]), and its
// block table begins at block_tables[block_table_starts[i]].
typedef struct {
    int32_t num_tokens, sequences;
    const int32_t *tokens, *positions, *query_starts, *block_tables, *block_table_starts;
    const int32_t *unwritten;  // how many of each sequence's first tokens already have their KV
    const int32_t *slots, *settled;  // for each sequence; see `batch.py`
    const float *features;  // image embeddings; the token id ~i selects row i
} Batch;

// A kernel that Python finds by its exported name. Its tasks run in any order, on any thread.
typedef struct Kernel {
    int (*count_tasks)(const Op *op, const Batch *batch);
    void (*run_task)(const Op *op, const Batch *batch, int task);
} Kernel;

typedef struct {
    float temperature, top_p, min_p;
    int32_t top_k;
    uint32_t key[2];
    const uint32_t *mask;  // one bit per allowed token; NULL allows all
} SampleParams;
