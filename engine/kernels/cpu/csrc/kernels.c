// The library's entry points. `build.py` compiles this file once for each instruction set.
#define _GNU_SOURCE
#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "linear.h"
#include "routing.h"
#include "rowwise.h"
#include "sample.h"
#include "sparse.h"
#include "threads.h"
#include "window.h"

#define ROWWISE_TASK_ROWS 16

typedef struct {
    Job job;
    const Op *ops;
    const Batch *batch;
    const QueryChunk *chunks;
    const PrefixGroup *groups;
    int chunk_count, prefix_groups, threads;
} Program;

static int count_tasks(const Program *program, const Op *op) {
    const int rows = program->batch->num_tokens, chunks = program->chunk_count;
    switch (op->kind) {
    case LINEAR: return linear_tasks(op, rows);
    case STORE_KV: case STORE_MLA: return chunks * op->cache.kv_heads;
    case ATTENTION: case PARTIAL_ATTENTION: return program->prefix_groups * head_tasks(&op->cache);
    case GROUP_BY_EXPERT: return rows > 0;
    case EXPERT_LINEAR: return expert_tasks(op, rows);
    case SAMPLE: return rows;
    case NAMED: return op->kernel->count_tasks(op, program->batch);
    default: return CEIL_DIV(rows, ROWWISE_TASK_ROWS);
    }
}

static void rowwise_task(const Op *op, const Batch *batch, int task) {
    const int first = task * ROWWISE_TASK_ROWS;
    for (int row = first; row < MIN(batch->num_tokens, first + ROWWISE_TASK_ROWS); row++) {
        if (op->kind == EMBED) embed_row(op, batch, row);
        else if (op->kind == ROPE_COS_SIN) cos_sin_row(op, batch, row);
        else if (op->kind == SELECT_EXPERTS) select_experts_row(op, row);
        else if (op->kind == SUM_EXPERTS) sum_experts_row(op, row);
        else if (op->kind == MERGE_PARTIALS) merge_partials_row(op, batch, row);
        else if (op->kind == COPY) copy_row(op, row);
        else if (op->kind == SIGMOID_GATE) sigmoid_gate_row(op, row);
        else rms_norm_row(op, row);
    }
}

// Predicts the weights of this thread's next task, assuming that threads claim tasks round-robin.
static const char *next_weights(const Program *program, int phase, int task) {
    const Job *job = &program->job;
    const Op *op = &program->ops[phase];
    if ((task += program->threads) < job->phases[phase].tasks)
        return op->kind == LINEAR ? linear_weights(op, task)
                                  : expert_weights(op, program->batch->num_tokens, task);
    task -= job->phases[phase].tasks;
    while (++phase < job->phase_count && (++op)->kind != EXPERT_LINEAR)  // experts are unknown yet
        if (op->kind == LINEAR) return linear_weights(op, task);
    return NULL;
}

static void run_task(const Job *job, int phase, int task, void *prepared) {
    const Program *program = (const Program *)job;
    const Op *op = &program->ops[phase];
    const Batch *batch = program->batch;
    const int chunks = program->chunk_count, groups = program->prefix_groups;
    switch (op->kind) {
    case LINEAR:
        linear_task(op, batch->num_tokens, task, prepared, next_weights(program, phase, task));
        break;
    // Tasks are ordered by head, so that neighbouring tasks find that head's keys in the CPU cache.
    case STORE_KV: store_kv_task(op, batch, &program->chunks[task % chunks], task / chunks); break;
    case ATTENTION: case PARTIAL_ATTENTION:
        attention_task(op, batch, &program->groups[task % groups], task / groups);
        break;
    case STORE_MLA: store_mla_task(op, batch, &program->chunks[task]); break;
    case GROUP_BY_EXPERT: group_by_expert(op, batch->num_tokens); break;
    case EXPERT_LINEAR:
        expert_task(op, batch->num_tokens, task, prepared, next_weights(program, phase, task));
        break;
    case SAMPLE: sample_row(op, task); break;
    case NAMED: op->kernel->run_task(op, batch, task); break;
    default: rowwise_task(op, batch, task);
    }
}

static void work(const Job *job) {
    Prepared prepared;
    prepared.op = NULL;
    take_tasks(job, run_task, &prepared);
}

// How many ways to divide each head's queries so that every thread gets equally many tasks.
static int parts_for(const ThreadPool *pool, const Op *ops, int count) {
    int parts = 1;
    while (count && ops->kind != ATTENTION && ops->kind != PARTIAL_ATTENTION) ops++, count--;
    while (count && parts * head_tasks(&ops->cache) % (pool->helper_count + 1)) parts++;
    return parts;
}

// Runs `ops` in order over the tokens of `batch`.
void baton_run(ThreadPool *pool, const Op *ops, int count, const Batch *batch) {
    const int max_chunks = batch->sequences + batch->num_tokens / CHUNK_ROWS + 1;
    Phase phases[count];
    QueryChunk chunks[max_chunks];
    PrefixGroup groups[max_chunks];
    Program program = {{phases, count, work}, ops, batch, chunks, groups, cut_chunks(batch, chunks)};
    program.threads = pool->helper_count + 1;
    program.prefix_groups =
        group_by_prefix(chunks, program.chunk_count, parts_for(pool, ops, count), groups);
    for (int i = 0; i < count; i++) phases[i] = (Phase){.tasks = count_tasks(&program, &ops[i])};
    run_job(pool, &program.job);
}

// How many of portable, AVX2, AVX-512 and AVX-512 BF16, in that order, this machine can run.
int baton_runnable_variants(void) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) return 2;
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni") ? 4 : 3;
#else
    return 1;
#endif
}
