// The library's entry points. `build.py` compiles this file once for each instruction set.
#define _GNU_SOURCE
#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "routing.h"
#include "rowwise.h"
#include "sample.h"
#include "threads.h"

#define ROWWISE_TASK_ROWS 16

typedef struct {
    Job job;
    const Op *ops;
    const Batch *batch;
    const Piece *pieces;
    const Bundle *bundles;
    int piece_count, bundle_count, threads;
} Program;

static int count_tasks(const Program *program, const Op *op) {
    const int rows = program->batch->rows, pieces = program->piece_count;
    switch (op->kind) {
    case LINEAR: return linear_tasks(op, rows);
    case STORE_KV: case STORE_LATENT: return pieces * op->cache.kv_heads;
    case ATTEND: return program->bundle_count * head_tasks(&op->cache);
    case GROUP_BY_EXPERT: return rows > 0;
    case EXPERT_LINEAR: return expert_tasks(op, rows);
    case SAMPLE: return rows;
    default: return CEIL_DIV(rows, ROWWISE_TASK_ROWS);
    }
}

static void rowwise_task(const Op *op, const Batch *batch, int task) {
    const int first = task * ROWWISE_TASK_ROWS;
    for (int row = first; row < MIN(batch->rows, first + ROWWISE_TASK_ROWS); row++) {
        if (op->kind == EMBED) embed_row(op, batch, row);
        else if (op->kind == ROTATIONS) rotations_row(op, batch, row);
        else if (op->kind == ROUTE) route_row(op, row);
        else if (op->kind == SUM_EXPERTS) sum_experts_row(op, row);
        else rms_norm_row(op, row);
    }
}

// Threads mostly take tasks in turn. A wrong guess only fetches for another thread.
static const char *weights_after(const Program *program, int phase, int task) {
    const Job *job = &program->job;
    const Op *op = &program->ops[phase];
    if ((task += program->threads) < job->phases[phase].tasks)
        return op->kind == LINEAR ? linear_weights(op, task)
                                  : expert_weights(op, program->batch->rows, task);
    task -= job->phases[phase].tasks;
    while (++phase < job->phase_count && (++op)->kind != EXPERT_LINEAR)  // which is not routed yet
        if (op->kind == LINEAR) return linear_weights(op, task);
    return NULL;
}

static void run_task(const Job *job, int phase, int task, void *prepared) {
    const Program *program = (const Program *)job;
    const Op *op = &program->ops[phase];
    const Batch *batch = program->batch;
    const int pieces = program->piece_count, bundles = program->bundle_count;
    switch (op->kind) {
    case LINEAR:
        linear_task(op, batch->rows, task, prepared, weights_after(program, phase, task));
        break;
    // Head by head, so that neighbouring tasks find that head's keys in the cache.
    case STORE_KV: store_kv_task(op, batch, &program->pieces[task % pieces], task / pieces); break;
    case ATTEND: attend_task(op, &program->bundles[task % bundles], task / bundles); break;
    case STORE_LATENT: store_latent_task(op, batch, &program->pieces[task]); break;
    case GROUP_BY_EXPERT: group_by_expert(op, batch->rows); break;
    case EXPERT_LINEAR:
        expert_task(op, batch->rows, task, prepared, weights_after(program, phase, task));
        break;
    case SAMPLE: sample_row(op, task); break;
    default: rowwise_task(op, batch, task);
    }
}

static void work(const Job *job) {
    Prepared prepared;
    prepared.op = NULL;
    take_tasks(job, run_task, &prepared);
}

// Into how many parts the rows of each head must go, for all threads to get as many tasks.
static int parts_for(const Team *team, const Op *ops, int count) {
    int parts = 1;
    while (count && ops->kind != ATTEND) ops++, count--;
    while (count && parts * head_tasks(&ops->cache) % (team->helper_count + 1)) parts++;
    return parts;
}

// Runs `ops` in order over the rows of `batch`.
void baton_run(Team *team, const Op *ops, int count, const Batch *batch) {
    const int most = batch->sequences + batch->rows / PIECE_ROWS + 1;
    Phase phases[count];
    Piece pieces[most];
    Bundle bundles[most];
    Program program = {{phases, count, work}, ops, batch, pieces, bundles, cut_pieces(batch, pieces)};
    program.threads = team->helper_count + 1;
    program.bundle_count =
        make_bundles(pieces, program.piece_count, parts_for(team, ops, count), bundles);
    for (int i = 0; i < count; i++) phases[i] = (Phase){.tasks = count_tasks(&program, &ops[i])};
    run_job(team, &program.job);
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
