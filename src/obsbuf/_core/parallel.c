/* Threads for one large copy. They live only as long as the call, so a fork has nothing to repair,
   and they take tasks from one counter, so a thread that starts late delays no task. */
#define _GNU_SOURCE
#include <stdatomic.h>

#include "kernels.h"

#ifndef _WIN32
#include <pthread.h>
#include <sched.h>
#endif

typedef struct {
    void (*task)(void *, ptrdiff_t);
    void *context;
    ptrdiff_t count;
    atomic_ptrdiff_t next;
#ifdef __GLIBC__
    cpu_set_t cores; /* the caller's */
#endif
} Job;

static void work(Job *job) {
    for (ptrdiff_t i; (i = atomic_fetch_add(&job->next, 1)) < job->count;) job->task(job->context, i);
}

#ifdef _WIN32
static void work_with_helpers(Job *job, int wanted) { work(job); }
#else
enum { MAX_HELPERS = 7 }; /* by then memory is the limit */

/* The scheduler often queues a new thread behind its creator, for longer than the copy takes. So a
   helper starts on another core, and is then free to move. */
static void avoid_this_core(pthread_attr_t *attributes, Job *job) {
#ifdef __GLIBC__
    if (sched_getaffinity(0, sizeof job->cores, &job->cores) || CPU_COUNT(&job->cores) < 2) return;
    cpu_set_t others = job->cores;
    CPU_CLR(sched_getcpu(), &others);
    pthread_attr_setaffinity_np(attributes, sizeof others, &others);
#endif
}

static void *help(void *job) {
#ifdef __GLIBC__
    sched_setaffinity(0, sizeof(cpu_set_t), &((Job *)job)->cores);
#endif
    work(job);
    return NULL;
}

static void work_with_helpers(Job *job, int wanted) {
    pthread_t helpers[MAX_HELPERS];
    pthread_attr_t attributes;
    int started = 0;
    if (wanted > 0 && !pthread_attr_init(&attributes)) {
        avoid_this_core(&attributes, job);
        while (started < MIN_OF(wanted, MAX_HELPERS) && !pthread_create(&helpers[started], &attributes, help, job))
            started++;
        pthread_attr_destroy(&attributes);
    }
    work(job);
    while (started) pthread_join(helpers[--started], NULL);
}
#endif

void run_parallel(void (*task)(void *, ptrdiff_t), void *context, ptrdiff_t count, int threads) {
    work_with_helpers(&(Job){.task = task, .context = context, .count = count}, (int)MIN_OF(threads, count) - 1);
}
