/* Helper threads for large copies. They sleep between copies, never spin, and end when there has been
   none for a while. Tasks come from one counter, so a helper that wakes late delays nothing.
   One that loses its core within a task does. So they are woken only for idle cores, and after a stall
   the caller works alone for a while. */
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
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { MAX_HELPERS = 7 /* by then memory is the limit */, IDLE_NANOSECONDS = 200000000, SPINS = 20000 };
/* A wait this long is no last task. The rest after it keeps what stalls cost to a few percent. */
enum { STALL_NANOSECONDS = 500000, RESTS_PER_STALL = 32, MAX_REST_NANOSECONDS = 1000000000 };
/* How long a count of the idle cores holds, and how long once many in a row have found none. */
enum { COUNT_NANOSECONDS = 1000000, BUSY_COUNT_NANOSECONDS = 5000000, MANY_COUNTS = 16 };

static struct Crew {
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    Job *job; /* one at a time; a second caller works alone */
    int vacancies, size, idle_cores, busy_counts;
    int64_t resting_until, counted_until;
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

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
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
    if (crew.size >= wanted) return;
    sigset_t all, mask; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &mask);
    while (crew.size < wanted && !pthread_create(&crew.helpers[crew.size], NULL, help, NULL))
        pthread_detach(crew.helpers[crew.size++]);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
}

/* Of the whole machine, by how many threads can run now. Enough for all helpers if that is not known. */
static int count_idle_cores(void) {
    static long cores;
    char text[128] = {0};
    int runnable, fd = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    bool is_known = fd >= 0 && read(fd, text, sizeof text - 1) > 0 && sscanf(text, "%*s %*s %*s %d", &runnable) == 1;
    if (fd >= 0) close(fd);
    if (!cores) cores = sysconf(_SC_NPROCESSORS_ONLN);
    return is_known ? (int)(cores - MIN_OF(runnable, cores)) : MAX_HELPERS;
}

/* Hires up to `wanted` helpers, one for each other core that this thread may use now, and keeps them
   there: the scheduler often queues a thread behind the one that woke it, for longer than the copy takes. */
static int muster(int wanted) {
#ifdef __GLIBC__
    cpu_set_t cores;
    int size = crew.size;
    if (!sched_getaffinity(0, sizeof cores, &cores)) {
        wanted = MIN_OF(wanted, CPU_COUNT(&cores) - 1);
        if (!wanted) return 0;
        CPU_CLR(sched_getcpu(), &cores);
        hire(wanted);
        for (int i = 0; i < crew.size && (crew.size > size || !CPU_EQUAL(&cores, &crew.cores)); i++)
            pthread_setaffinity_np(crew.helpers[i], sizeof cores, &cores);
        crew.cores = cores;
    }
#endif
    hire(wanted);
    return wanted;
}

static bool post(Job *job, int wanted) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    pthread_mutex_lock(&crew.lock);
    int64_t now = nanoseconds();
    if (now >= crew.counted_until) {
        crew.idle_cores = count_idle_cores();
        crew.busy_counts = crew.idle_cores ? 0 : MIN_OF(crew.busy_counts + 1, MANY_COUNTS);
        crew.counted_until = now + (crew.busy_counts < MANY_COUNTS ? COUNT_NANOSECONDS : BUSY_COUNT_NANOSECONDS);
    }
    wanted = crew.job || now < crew.resting_until || !crew.idle_cores ? 0 : muster(MIN_OF(wanted, crew.idle_cores));
    if (wanted) crew.job = job, crew.vacancies = wanted;
    pthread_mutex_unlock(&crew.lock);
    for (int i = 0; i < wanted; i++) pthread_cond_signal(&crew.posted);
    return wanted;
}

static void work_with_helpers(Job *job, int wanted) {
    bool is_posted = false;
    /* Cores may come free meanwhile, as when a vector env's workers stop spinning. */
    while (wanted > 0 && job->next < job->count - 1 && !(is_posted = post(job, MIN_OF(wanted, MAX_HELPERS))))
        job->task(job->context, job->next++);
    work(job);
    if (!is_posted) return;
    for (int spins = SPINS; crew.working && spins; spins--) {} /* a last task is shorter than a sleep */
    pthread_mutex_lock(&crew.lock);
    crew.vacancies = 0;
    int64_t start = nanoseconds();
    while (crew.working) pthread_cond_wait(&crew.finished, &crew.lock);
    int64_t end = nanoseconds();
    if (end - start > STALL_NANOSECONDS) crew.resting_until = end + MIN_OF(RESTS_PER_STALL * (end - start), MAX_REST_NANOSECONDS);
    crew.job = NULL;
    pthread_mutex_unlock(&crew.lock);
}
#endif

void run_parallel(void (*task)(void *, ptrdiff_t), void *context, ptrdiff_t count, int threads) {
    work_with_helpers(&(Job){.task = task, .context = context, .count = count}, (int)MIN_OF(threads, count) - 1);
}
