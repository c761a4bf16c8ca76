// A thread pool that runs a job: phases in order, and each phase's tasks in parallel.
//
// Threads claim tasks dynamically, so the caller never waits for a helper that the OS has not
// scheduled. A waiting thread spins for about as long as a small task takes, and then sleeps.
// Several workers can therefore share a few cores, while a lone worker gets them all.
#pragma once
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SPIN_NS 50000
#define STACK_BYTES (8 << 20)

typedef struct {
    _Alignas(64) atomic_int claimed;
    atomic_int done, sleepers;
    int tasks;
} Phase;

typedef struct Job {
    Phase *phases;
    int phase_count;
    void (*work)(const struct Job *job);  // called once by each thread; calls `take_tasks`
} Job;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t posted, drained;
    Job *job;
    unsigned generation;
    int busy, stopping, helper_count;
    pthread_t helpers[];
} ThreadPool;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

static void await_phase(Phase *phase) {
    if (phase->done == phase->tasks) return;
    for (const int64_t until = now_ns() + SPIN_NS; now_ns() < until;)
        if (phase->done == phase->tasks) return;
    phase->sleepers++;
    for (int done; (done = phase->done) < phase->tasks;)
        syscall(SYS_futex, &phase->done, FUTEX_WAIT_PRIVATE, done, NULL, NULL, 0);
}

typedef void Task(const Job *job, int phase, int task, void *scratch);

static inline void take_tasks(const Job *job, Task *run, void *scratch) {
    for (int index = 0; index < job->phase_count; index++) {
        Phase *phase = &job->phases[index];
        for (int task; (task = phase->claimed++) < phase->tasks;) {
            run(job, index, task, scratch);
            if (++phase->done == phase->tasks && phase->sleepers)
                syscall(SYS_futex, &phase->done, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
        }
        await_phase(phase);
    }
}

static void *helper_main(void *argument) {
    ThreadPool *pool = argument;
    pthread_setname_np(pthread_self(), "baton-kernels");
    pthread_mutex_lock(&pool->lock);
    for (unsigned seen = 0; !pool->stopping;) {
        if (!pool->job || seen == pool->generation) {
            pthread_cond_wait(&pool->posted, &pool->lock);
            continue;
        }
        const Job *job = pool->job;
        seen = pool->generation;
        pool->busy++;
        pthread_mutex_unlock(&pool->lock);
        job->work(job);
        pthread_mutex_lock(&pool->lock);
        if (--pool->busy == 0) pthread_cond_signal(&pool->drained);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

// Only one thread may call this at a time.
static void run_job(ThreadPool *pool, Job *job) {
    if (job->phase_count == 1 && job->phases[0].tasks == 1) {
        job->work(job);
        return;
    }
    pthread_mutex_lock(&pool->lock);
    pool->job = job;
    pool->generation++;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->posted);
    job->work(job);
    pthread_mutex_lock(&pool->lock);
    pool->job = NULL;
    while (pool->busy) pthread_cond_wait(&pool->drained, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

// `threads` includes the caller. If the system grants fewer, the pool runs with fewer.
ThreadPool *baton_thread_pool_new(int threads) {
    ThreadPool *pool = calloc(1, sizeof(ThreadPool) + threads * sizeof(pthread_t));
    if (!pool) return NULL;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->posted, NULL);
    pthread_cond_init(&pool->drained, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (pool->helper_count < threads - 1 &&
           pthread_create(&pool->helpers[pool->helper_count], &attributes, helper_main, pool) == 0)
        pool->helper_count++;
    pthread_attr_destroy(&attributes);
    return pool;
}

void baton_thread_pool_free(ThreadPool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->stopping = 1;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->posted);
    for (int i = 0; i < pool->helper_count; i++) pthread_join(pool->helpers[i], NULL);
    free(pool);
}
