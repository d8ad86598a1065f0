/* Threads for one large copy. They live only as long as the call, so a fork has nothing to repair,
   and they take tasks from one counter, so a thread that starts late delays no task. */
#define _GNU_SOURCE
#include <stdatomic.h>

#include "kernels.h"

typedef struct {
    void (*task)(void *, ptrdiff_t);
    void *context;
    ptrdiff_t count;
    atomic_ptrdiff_t next;
} Job;

static void *work(void *argument) {
    Job *job = argument;
    for (ptrdiff_t i; (i = atomic_fetch_add(&job->next, 1)) < job->count;) job->task(job->context, i);
    return NULL;
}

#ifdef _WIN32
void run_parallel(void (*task)(void *, ptrdiff_t), void *context, ptrdiff_t count, int threads) {
    work(&(Job){task, context, count, 0});
}
#else
#include <pthread.h>
#include <sched.h>

enum { MAX_HELPERS = 7 }; /* by then memory is the limit */

/* The scheduler often queues a new thread behind its creator, for longer than the copy takes. */
static void avoid_this_core(pthread_attr_t *attributes) {
#ifdef __GLIBC__
    cpu_set_t cores;
    int here = sched_getcpu();
    if (here < 0 || sched_getaffinity(0, sizeof cores, &cores) || CPU_COUNT(&cores) < 2) return;
    CPU_CLR(here, &cores);
    pthread_attr_setaffinity_np(attributes, sizeof cores, &cores);
#endif
}

void run_parallel(void (*task)(void *, ptrdiff_t), void *context, ptrdiff_t count, int threads) {
    Job job = {task, context, count, 0};
    pthread_t helpers[MAX_HELPERS];
    pthread_attr_t attributes;
    int started = 0, wanted = (int)MIN_OF(MIN_OF(threads, count) - 1, MAX_HELPERS);
    if (wanted > 0 && !pthread_attr_init(&attributes)) {
        avoid_this_core(&attributes);
        while (started < wanted && !pthread_create(&helpers[started], &attributes, work, &job)) started++;
        pthread_attr_destroy(&attributes);
    }
    work(&job);
    while (started) pthread_join(helpers[--started], NULL);
}
#endif
