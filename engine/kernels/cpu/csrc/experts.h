// Grouped products: the rows that chose one expert are multiplied together, so that a step reads
// its weights once.
//
// A choice is one of a row's experts, numbered `row * chosen + slot`. Each has its own row of
// outputs, and these are summed last, in the order of the experts.
#pragma once
#include "linear.h"

// GROUP_BY_EXPERT writes all choices sorted by expert, and after them the jobs.
typedef struct {
    int32_t expert, first, count;
} ExpertJob;

// Tasks are counted before any row is routed, so this is a bound, and the spare jobs are empty.
INLINE int job_limit(const Op *op, int rows) {
    const int choices = rows * op->routing.chosen;
    return MIN(choices, op->matrix.count + choices / TASK_ROWS);
}

// The index of the choice's expert among those that are held here, or -1.
INLINE int held_expert(const Op *op, int choice) {
    const int chosen = op->routing.chosen;
    const float id = op->routing.routes[(size_t)(choice / chosen) * 2 * chosen + choice % chosen];
    const int expert = (int)id - op->matrix.first;
    return expert >= 0 && expert < op->matrix.count ? expert : -1;
}

static void group_by_expert(const Op *op, int rows) {
    const int choices = rows * op->routing.chosen, experts = op->matrix.count;
    int32_t *sorted = op->out, places[experts];
    ExpertJob *jobs = (ExpertJob *)(sorted + choices);
    memset(places, 0, sizeof places);
    memset(jobs, 0, job_limit(op, rows) * sizeof *jobs);
    for (int choice = 0, expert; choice < choices; choice++)
        if ((expert = held_expert(op, choice)) >= 0) places[expert]++;
    for (int expert = 0, first = 0; expert < experts; expert++) {
        const int end = first + places[expert];
        for (places[expert] = first; first < end; first = MIN(end, first + TASK_ROWS))
            *jobs++ = (ExpertJob){expert, first, MIN(TASK_ROWS, end - first)};
    }
    for (int choice = 0, expert; choice < choices; choice++)
        if ((expert = held_expert(op, choice)) >= 0) sorted[places[expert]++] = choice;
}

static int expert_tasks(const Op *op, int rows) {
    return job_limit(op, rows) * group_count(&op->matrix);
}

INLINE ExpertJob job_of(const Op *op, int rows, int task) {
    const ExpertJob *jobs = (const ExpertJob *)(op->routing.jobs + rows * op->routing.chosen);
    return jobs[task / group_count(&op->matrix)];
}

static const char *expert_weights(const Op *op, int rows, int task) {
    const size_t groups = group_count(&op->matrix), expert = job_of(op, rows, task).expert;
    return op->matrix.data + (expert * groups + task % groups) * group_bytes(&op->matrix);
}

// The gated product reads the step's rows, and the one after it reads a row for each choice.
static void expert_task(const Op *op, int rows, int task, Prepared *prepared, const char *next) {
    const Matrix *matrix = &op->matrix;
    const int chosen = op->routing.chosen, sharers = matrix->gated ? chosen : 1;
    const int group = task % group_count(matrix), depth = matrix->depth;
    const ExpertJob job = job_of(op, rows, task);
    _Alignas(64) float gathered[TILE_ROWS * depth + 1], sums[TILE_ROWS][GROUP_COLUMNS];
    Prefetch fetch = {next, 0, CEIL_DIV(job.count, TILE_ROWS)};
    for (int done = 0, count; done < job.count; done += count, fetch.tile++) {
        const int32_t *choices = op->routing.jobs + job.first + done;
        count = next_tile_rows(job.count - done);
        for (int r = 0; count > 1 && r < count; r++)
            memcpy(gathered + r * depth, op->x + (size_t)(choices[r] / sharers) * depth, depth * 4);
        const float *x = count > 1 ? gathered : op->x + (size_t)(choices[0] / sharers) * depth;
        prepare(matrix, x, depth, count, prepared->words, &prepared->rows);
        multiply_group(matrix, job.expert, group, &prepared->rows, 0, count, fetch, sums);
        for (int r = 0; r < count; r++)
            finish_row(op, (size_t)choices[r] * matrix->width, group, sums[r]);
    }
}

static void sum_experts_row(const Op *op, int row) {
    const int chosen = op->routing.chosen, width = op->outputs;
    const float *weights = op->routing.routes + ((size_t)row * 2 + 1) * chosen;
    float *restrict out = (float *)op->out + (size_t)row * width;
    memset(out, 0, width * sizeof *out);
    for (int slot = 0; slot < chosen; slot++) {
        if (held_expert(op, row * chosen + slot) < 0) continue;
        const float *x = op->x + ((size_t)row * chosen + slot) * width;
        for (int i = 0; i < width; i++) out[i] += weights[slot] * x[i];
    }
    for (int i = 0; op->residual && i < width; i++) out[i] += op->residual[(size_t)row * width + i];
}
