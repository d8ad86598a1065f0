/* Helper threads for large copies. They sleep between copies, never spin, and end when there has been
   none for a while. Tasks come from one counter, so a helper that wakes late delays nothing. */
#define _GNU_SOURCE
#include <stdatomic.h>

#include "kernels.h"

typedef struct {
    void (*task)(void *, ptrdiff_t);
    void *context;
    ptrdiff_t count;
    atomic_ptrdiff_t next;
} Job;

static void work(Job *job) {
    for (ptrdiff_t i; (i = atomic_fetch_add(&job->next, 1)) < job->count;) job->task(job->context, i);
}

#ifdef _WIN32
static void work_with_helpers(Job *job, int wanted) { work(job); }
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

enum { MAX_HELPERS = 7 /* by then memory is the limit */, IDLE_NANOSECONDS = 200000000, SPINS = 20000 };

static struct Crew {
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    Job *job; /* one at a time; a second caller works alone */
    int vacancies, size;
    atomic_int working;
    pthread_t helpers[MAX_HELPERS];
#ifdef __GLIBC__
    cpu_set_t cores;
#endif
} crew;

/* Also in a forked child, which has none of the helpers. */
static void start_afresh(void) {
    crew = (struct Crew){.lock = PTHREAD_MUTEX_INITIALIZER, .posted = PTHREAD_COND_INITIALIZER, .finished = PTHREAD_COND_INITIALIZER};
}

static void set_up(void) {
    start_afresh();
    pthread_atfork(NULL, NULL, start_afresh);
}

static bool await_vacancy(void) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += (limit.tv_nsec + IDLE_NANOSECONDS) / 1000000000;
    limit.tv_nsec = (limit.tv_nsec + IDLE_NANOSECONDS) % 1000000000;
    while (!crew.vacancies && !pthread_cond_timedwait(&crew.posted, &crew.lock, &limit)) {}
    return crew.vacancies;
}

static void *help(void *unused) {
    pthread_mutex_lock(&crew.lock);
    while (await_vacancy()) {
        Job *job = crew.job;
        crew.vacancies--, crew.working++;
        pthread_mutex_unlock(&crew.lock);
        work(job);
        crew.working--;
        pthread_mutex_lock(&crew.lock);
        pthread_cond_signal(&crew.finished);
    }
    for (int i = 0; i < crew.size; i++)
        if (pthread_equal(crew.helpers[i], pthread_self())) crew.helpers[i] = crew.helpers[--crew.size];
    pthread_mutex_unlock(&crew.lock);
    return NULL;
}

static void hire(int wanted) {
    sigset_t all, mask; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &mask);
    while (crew.size < wanted && !pthread_create(&crew.helpers[crew.size], NULL, help, NULL))
        pthread_detach(crew.helpers[crew.size++]);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
}

/* The scheduler often queues a thread behind the one that woke it, for longer than the copy takes. */
static void keep_off_this_core(bool has_newcomers) {
#ifdef __GLIBC__
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores)) return;
    if (CPU_COUNT(&cores) > 1) CPU_CLR(sched_getcpu(), &cores);
    for (int i = 0; i < crew.size && (has_newcomers || !CPU_EQUAL(&cores, &crew.cores)); i++)
        pthread_setaffinity_np(crew.helpers[i], sizeof cores, &cores);
    crew.cores = cores;
#endif
}

static bool post(Job *job, int wanted) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    pthread_mutex_lock(&crew.lock);
    bool is_free = !crew.job, is_short = crew.size < wanted;
    if (is_free) {
        crew.job = job, crew.vacancies = wanted;
        if (is_short) hire(wanted);
        keep_off_this_core(is_short);
    }
    pthread_mutex_unlock(&crew.lock);
    while (is_free && wanted--) pthread_cond_signal(&crew.posted);
    return is_free;
}

static void work_with_helpers(Job *job, int wanted) {
    bool is_posted = wanted > 0 && post(job, MIN_OF(wanted, MAX_HELPERS));
    work(job);
    if (!is_posted) return;
    for (int spins = SPINS; crew.working && spins; spins--) {} /* a last task is shorter than a sleep */
    pthread_mutex_lock(&crew.lock);
    crew.vacancies = 0;
    while (crew.working) pthread_cond_wait(&crew.finished, &crew.lock);
    crew.job = NULL;
    pthread_mutex_unlock(&crew.lock);
}
#endif

void run_parallel(void (*task)(void *, ptrdiff_t), void *context, ptrdiff_t count, int threads) {
    work_with_helpers(&(Job){.task = task, .context = context, .count = count}, (int)MIN_OF(threads, count) - 1);
}
