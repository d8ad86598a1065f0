/* Helper threads for large copies. They sleep between copies, never spin, and end when there has been
   none for a while. Tasks come from one counter, so a helper that wakes late delays nothing.
   One that loses its core within a task does. So they work only on a core that nothing else wants,
   and after a stall the caller works alone for a while. */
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
#ifdef __linux__
#include <sys/prctl.h>
#endif

enum { MAX_HELPERS = 7 /* by then memory is the limit */, IDLE_NANOSECONDS = 200000000, SPINS = 20000 };
/* A wait this long is no last task. The rest after it keeps what stalls cost to a few percent. */
enum { STALL_NANOSECONDS = 500000, RESTS_PER_STALL = 32, MAX_REST_NANOSECONDS = 1000000000 };
/* A nap that lasts LATE has waited for a core. One that ends sooner shows an idle core, which is then
   trusted for a while. On a busy core one in twenty does so by chance, so after a late one it takes
   several. A much shorter nap can be over before the thread has left its core. */
enum { NAP_NANOSECONDS = 30000, LATE_NANOSECONDS = 250000, TRUSTED_NANOSECONDS = 2000000, SEVERAL_NAPS = 4 };

typedef struct {
    pthread_t thread;
    pthread_cond_t posted; /* its own: glibc's signal can wait for another waiter that has no core yet */
    bool exists;
} Helper;

static struct Crew {
    pthread_mutex_t lock;
    pthread_cond_t finished;
    Job *job; /* one at a time; a second caller works alone */
    int vacancies;
    int64_t resting_until;
    atomic_int working;
    Helper helpers[MAX_HELPERS];
#ifdef __GLIBC__
    cpu_set_t cores;
#endif
} crew;

/* Also in a forked child, which has none of the helpers. */
static void start_afresh(void) {
    crew = (struct Crew){.lock = PTHREAD_MUTEX_INITIALIZER, .finished = PTHREAD_COND_INITIALIZER};
    for (int i = 0; i < MAX_HELPERS; i++) pthread_cond_init(&crew.helpers[i].posted, NULL);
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

static bool await_vacancy(Helper *helper) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += (limit.tv_nsec + IDLE_NANOSECONDS) / 1000000000;
    limit.tv_nsec = (limit.tv_nsec + IDLE_NANOSECONDS) % 1000000000;
    while (!crew.vacancies && !pthread_cond_timedwait(&helper->posted, &crew.lock, &limit)) {}
    return crew.vacancies;
}

/* From now on, this thread waits for its turn when it wakes on a busy core, and its naps are exact. */
static bool stop_preempting(void) {
#ifdef __linux__
    return !prctl(PR_SET_TIMERSLACK, 1UL) && !pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
#else
    return false;
#endif
}

/* Gives the core to any thread that wants it. Returns until when it counts as idle, or 0 if it is busy. */
static int64_t take_naps(int count) {
    while (count--) {
        int64_t start = nanoseconds();
        nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
        if (nanoseconds() - start > LATE_NANOSECONDS) return 0;
    }
    return nanoseconds() + TRUSTED_NANOSECONDS;
}

static void *help(void *self) {
    Helper *helper = self;
    int64_t idle_until = stop_preempting() ? 0 : INT64_MAX;
    pthread_mutex_lock(&crew.lock);
    while (await_vacancy(helper)) {
        if (nanoseconds() > idle_until) {
            pthread_mutex_unlock(&crew.lock);
            idle_until = take_naps(idle_until ? 1 : SEVERAL_NAPS);
            pthread_mutex_lock(&crew.lock);
            continue;
        }
        Job *job = crew.job;
        crew.vacancies--, crew.working++;
        pthread_mutex_unlock(&crew.lock);
        work(job);
        crew.working--;
        pthread_mutex_lock(&crew.lock);
        pthread_cond_signal(&crew.finished);
    }
    helper->exists = false;
    pthread_mutex_unlock(&crew.lock);
    return NULL;
}

/* Whether any had to be started. */
static bool hire(int wanted) {
    bool started = false;
    for (Helper *helper = crew.helpers; helper < crew.helpers + wanted; helper++) {
        if (helper->exists) continue;
        sigset_t all, mask; /* signals are for the program's own threads */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &mask);
        if ((helper->exists = !pthread_create(&helper->thread, NULL, help, helper))) pthread_detach(helper->thread);
        pthread_sigmask(SIG_SETMASK, &mask, NULL);
        started = true;
    }
    return started;
}

/* Hires up to `wanted` helpers, one for each other core that this thread may use now, and keeps them
   there: the scheduler often queues a thread behind the one that woke it, for longer than the copy takes. */
static int muster(int wanted) {
#ifdef __GLIBC__
    cpu_set_t cores;
    if (!sched_getaffinity(0, sizeof cores, &cores)) {
        wanted = MIN_OF(wanted, CPU_COUNT(&cores) - 1);
        if (!wanted) return 0;
        CPU_CLR(sched_getcpu(), &cores);
        if (hire(wanted) || !CPU_EQUAL(&cores, &crew.cores))
            for (int i = 0; i < MAX_HELPERS; i++)
                if (crew.helpers[i].exists) pthread_setaffinity_np(crew.helpers[i].thread, sizeof cores, &cores);
        crew.cores = cores;
        return wanted;
    }
#endif
    hire(wanted);
    return wanted;
}

static bool post(Job *job, int wanted) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    pthread_mutex_lock(&crew.lock);
    wanted = crew.job || nanoseconds() < crew.resting_until ? 0 : muster(wanted);
    if (wanted) crew.job = job, crew.vacancies = wanted;
    pthread_mutex_unlock(&crew.lock);
    for (int i = 0; i < wanted; i++) pthread_cond_signal(&crew.helpers[i].posted);
    return wanted;
}

static void work_with_helpers(Job *job, int wanted) {
    bool is_posted = wanted > 0 && post(job, MIN_OF(wanted, MAX_HELPERS));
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
