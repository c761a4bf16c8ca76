// A team of threads that runs a job: phases in order, each phase's tasks in parallel.
//
// Tasks are claimed, not assigned, so the caller never waits for a helper that has not been given
// a core. A thread waits actively only for about as long as a small task takes; then it sleeps.
// So several workers can share a few cores, and one that is alone gets them all.
#pragma once
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define PATIENCE_NS 50000
#define STACK_BYTES (8 << 20)

typedef struct {
    _Alignas(64) atomic_int claimed;
    atomic_int done, sleepers;
    int tasks;
} Phase;

typedef struct Job {
    Phase *phases;
    int phase_count;
    void (*work)(const struct Job *job);  // each thread calls it once, and it calls `take_tasks`
} Job;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t posted, left;
    Job *job;
    unsigned generation;
    int busy, stopping, helper_count;
    pthread_t helpers[];
} Team;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

static void await_phase(Phase *phase) {
    if (phase->done == phase->tasks) return;
    for (const int64_t until = now_ns() + PATIENCE_NS; now_ns() < until;)
        if (phase->done == phase->tasks) return;
    phase->sleepers++;
    for (int done; (done = phase->done) < phase->tasks;)
        syscall(SYS_futex, &phase->done, FUTEX_WAIT_PRIVATE, done, NULL, NULL, 0);
}

typedef void Task(const Job *job, int phase, int task, void *own);

static inline void take_tasks(const Job *job, Task *run, void *own) {
    for (int index = 0; index < job->phase_count; index++) {
        Phase *phase = &job->phases[index];
        for (int task; (task = phase->claimed++) < phase->tasks;) {
            run(job, index, task, own);
            if (++phase->done == phase->tasks && phase->sleepers)
                syscall(SYS_futex, &phase->done, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
        }
        await_phase(phase);
    }
}

static void *help(void *argument) {
    Team *team = argument;
    pthread_setname_np(pthread_self(), "baton-kernels");
    pthread_mutex_lock(&team->lock);
    for (unsigned seen = 0; !team->stopping;) {
        if (!team->job || seen == team->generation) {
            pthread_cond_wait(&team->posted, &team->lock);
            continue;
        }
        const Job *job = team->job;
        seen = team->generation;
        team->busy++;
        pthread_mutex_unlock(&team->lock);
        job->work(job);
        pthread_mutex_lock(&team->lock);
        if (--team->busy == 0) pthread_cond_signal(&team->left);
    }
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

// One caller at a time.
static void run_job(Team *team, Job *job) {
    if (job->phase_count == 1 && job->phases[0].tasks == 1) {
        job->work(job);
        return;
    }
    pthread_mutex_lock(&team->lock);
    team->job = job;
    team->generation++;
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->posted);
    job->work(job);
    pthread_mutex_lock(&team->lock);
    team->job = NULL;
    while (team->busy) pthread_cond_wait(&team->left, &team->lock);
    pthread_mutex_unlock(&team->lock);
}

// `threads` counts the caller. If the system grants fewer, the team works with those.
Team *baton_team_new(int threads) {
    Team *team = calloc(1, sizeof(Team) + threads * sizeof(pthread_t));
    if (!team) return NULL;
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->posted, NULL);
    pthread_cond_init(&team->left, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (team->helper_count < threads - 1 &&
           pthread_create(&team->helpers[team->helper_count], &attributes, help, team) == 0)
        team->helper_count++;
    pthread_attr_destroy(&attributes);
    return team;
}

void baton_team_free(Team *team) {
    pthread_mutex_lock(&team->lock);
    team->stopping = 1;
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->posted);
    for (int i = 0; i < team->helper_count; i++) pthread_join(team->helpers[i], NULL);
    free(team);
}
