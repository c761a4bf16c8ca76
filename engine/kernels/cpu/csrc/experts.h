// The MoE experts as a grouped GEMM: all tokens routed to an expert are multiplied together, so a
// step reads each expert's weights once.
//
// A choice is one (token, expert) pair, numbered `row * top_k + slot`. Each choice has its own
// output row, and a token's outputs are summed last, in expert order.
#pragma once
#include "linear.h"

// A job is a run of one expert's choices. GROUP_BY_EXPERT writes the sorted choices, then the jobs.
typedef struct {
    int32_t expert, first, count;
} ExpertJob;

// Tasks are counted before any token is routed, so this is an upper bound. Unused jobs are empty.
INLINE int job_limit(const Op *op, int rows) {
    const int choices = rows * op->routing.top_k;
    return MIN(choices, op->matrix.count + choices / TASK_ROWS);
}

// The index of the choice's expert among this rank's experts, or -1 if another rank holds it.
INLINE int local_expert(const Op *op, int choice) {
    const int top_k = op->routing.top_k;
    const float id = op->routing.routes[(size_t)(choice / top_k) * 2 * top_k + choice % top_k];
    const int expert = (int)id - op->matrix.first;
    return expert >= 0 && expert < op->matrix.count ? expert : -1;
}

static void group_by_expert(const Op *op, int rows) {
    const int choices = rows * op->routing.top_k, experts = op->matrix.count;
    int32_t *sorted = op->out, offsets[experts];
    ExpertJob *jobs = (ExpertJob *)(sorted + choices);
    memset(offsets, 0, sizeof offsets);
    memset(jobs, 0, job_limit(op, rows) * sizeof *jobs);
    for (int choice = 0, expert; choice < choices; choice++)
        if ((expert = local_expert(op, choice)) >= 0) offsets[expert]++;
    for (int expert = 0, first = 0; expert < experts; expert++) {
        const int end = first + offsets[expert];
        for (offsets[expert] = first; first < end; first = MIN(end, first + TASK_ROWS))
            *jobs++ = (ExpertJob){expert, first, MIN(TASK_ROWS, end - first)};
    }
    for (int choice = 0, expert; choice < choices; choice++)
        if ((expert = local_expert(op, choice)) >= 0) sorted[offsets[expert]++] = choice;
}

static int expert_tasks(const Op *op, int rows) {
    return job_limit(op, rows) * group_count(&op->matrix);
}

INLINE ExpertJob job_of(const Op *op, int rows, int task) {
    const ExpertJob *jobs = (const ExpertJob *)(op->routing.jobs + rows * op->routing.top_k);
    return jobs[task / group_count(&op->matrix)];
}

static const char *expert_weights(const Op *op, int rows, int task) {
    return group_data(&op->matrix, job_of(op, rows, task).expert, task % group_count(&op->matrix));
}

// The gate/up matmul reads one row per token, and the down matmul reads one row per choice.
INLINE const float *input_of(const Op *op, int choice) {
    return op->x + (size_t)(op->matrix.gated ? choice / op->routing.top_k : choice) * op->matrix.depth;
}

static void scaled_expert_task(const Op *op, ExpertJob job, int group, Prepared *prepared,
                               const char *next) {
    const Matrix *matrix = &op->matrix;
    _Alignas(64) float sums[TASK_ROWS][GROUP_COLUMNS];
    float *x = (float *)prepared->words;
    for (int done = 0, share = task_rows(matrix, job.count); done < job.count; done += share) {
        const int32_t *choices = op->routing.jobs + job.first + done;
        const int count = MIN(share, job.count - done);
        if (needs_preparing(prepared, op, choices))
            for (int r = 0; r < count; r++)
                prepare_scaled_row(matrix, input_of(op, choices[r]), r, count, x);
        multiply_scaled(matrix, group_data(matrix, job.expert, group), x, count, next, sums);
        for (int r = 0; r < count; r++)
            finish_row(op, (size_t)choices[r] * matrix->width, job.expert, group, sums[r]);
    }
}

static void expert_task(const Op *op, int rows, int task, Prepared *prepared, const char *next) {
    const Matrix *matrix = &op->matrix;
    const int group = task % group_count(matrix), depth = matrix->depth;
    const ExpertJob job = job_of(op, rows, task);
    if (matrix->group) return scaled_expert_task(op, job, group, prepared, next);
    _Alignas(64) float gathered[TILE_ROWS * depth + 1], sums[TILE_ROWS][GROUP_COLUMNS];
    Prefetch fetch = {next, 0, CEIL_DIV(job.count, TILE_ROWS)};
    for (int done = 0, count; done < job.count; done += count, fetch.tile++) {
        const int32_t *choices = op->routing.jobs + job.first + done;
        count = next_tile_rows(job.count - done);
        for (int r = 0; count > 1 && r < count; r++)
            memcpy(gathered + r * depth, input_of(op, choices[r]), depth * 4);
        const float *x = count > 1 ? gathered : input_of(op, choices[0]);
        prepare(matrix, x, depth, count, prepared->words, &prepared->rows);
        multiply_group(matrix, job.expert, group, &prepared->rows, 0, count, fetch, sums);
        for (int r = 0; r < count; r++)
            finish_row(op, (size_t)choices[r] * matrix->width, job.expert, group, sums[r]);
    }
}

static void sum_experts_row(const Op *op, int row) {
    const int top_k = op->routing.top_k, width = op->outputs;
    const float *weights = op->routing.routes + ((size_t)row * 2 + 1) * top_k;
    float *restrict out = (float *)op->out + (size_t)row * width;
    memset(out, 0, width * sizeof *out);
    for (int slot = 0; slot < top_k; slot++) {
        if (local_expert(op, row * top_k + slot) < 0) continue;
        const float *x = op->x + ((size_t)row * top_k + slot) * width;
        for (int i = 0; i < width; i++) out[i] += weights[slot] * x[i];
    }
    for (int i = 0; op->residual && i < width; i++) out[i] += op->residual[(size_t)row * width + i];
}
