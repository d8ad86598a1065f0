/* Threads for one large copy. They live only as long as the call, so a fork has nothing to repair,
   and they take tasks from one counter, so a thread that starts late delays no task. */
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

#ifndef _WIN32
#include <pthread.h>
#endif

void run_parallel(void (*task)(void *, ptrdiff_t), void *context, ptrdiff_t count, int threads) {
    Job job = {task, context, count, 0};
#ifdef _WIN32
    work(&job);
#else
    pthread_t helpers[7];
    int started = 0, wanted = (int)MIN_OF(MIN_OF(threads, count) - 1, 7);
    while (started < wanted && !pthread_create(&helpers[started], NULL, work, &job)) started++;
    work(&job);
    while (started) pthread_join(helpers[--started], NULL);
#endif
}
