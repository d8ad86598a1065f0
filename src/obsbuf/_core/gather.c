/* Copies the rows of a batch out of the store, one array for each field. */
#include "store.h"

#include <math.h>
#ifdef __linux__
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#endif

/* After the plan's leaves, the targets hold these; FIRST only in sequences. */
enum { DISCOUNT, INDEX, WEIGHT, FIRST };

enum {
    RUN_ROWS = 16,               /* rows are copied a field at a time, in runs */
    PREFETCHED_BYTES = 1 << 10,  /* of a row; the CPU follows longer runs by itself */
    JOINED_BYTES = 1 << 14,
    REQUEST_BYTES = 1 << 17,     /* the system cuts a request down to its usual read-ahead */
    MAX_ROUNDS = 1000,
};

typedef struct {
    Store *store;
    Py_buffer *targets, *derived;
    Pick *picks;
    ptrdiff_t count, length, rows_per_task;
    double beta, gamma; /* the store's may be assigned while the GIL is released */
    int threads;
    bool redraws, streamed;
} Gather;

/* Two moves of a constant size, which may overlap, cost less than a call to memcpy. */
#define ENDS(size) (memcpy(out, in, size), memcpy(out + bytes - size, in + bytes - size, size))
#define COPY_EACH(LOOP)                                                                            \
    if (streamed && bytes >= STREAMED_FIELD) LOOP(kernels.stream(out, in, (size_t)bytes))          \
    else if (bytes > 128) LOOP(memcpy(out, in, (size_t)bytes))                                     \
    else if (bytes > 64) LOOP(ENDS(64))                                                            \
    else if (bytes > 32) LOOP(ENDS(32))                                                            \
    else if (bytes > 16) LOOP(ENDS(16))                                                            \
    else if (bytes > 8) LOOP(ENDS(8))                                                              \
    else if (bytes > 4) LOOP(ENDS(4))                                                              \
    else if (bytes > 1) LOOP(ENDS(2))                                                              \
    else if (bytes) LOOP(*out = *in)

/* The records of the next run. Asking for all their lines at once takes half as long again as asking
   for one line of each while a field of this run is copied. */
typedef struct {
    uintptr_t records[RUN_ROWS];
    ptrdiff_t asked, last; /* offsets: the next line to ask for, and the last byte that is wanted */
} Ahead;

static ptrdiff_t next_line(Ahead *ahead) {
    ahead->asked += 64;
    return MIN_OF(ahead->asked - 64, ahead->last);
}

static void copy_field(char *out, const char **rows, ptrdiff_t count, ptrdiff_t offset, ptrdiff_t bytes, bool streamed, Ahead *ahead) {
    uintptr_t line = (uintptr_t)next_line(ahead);
#define ROWS(statement)                                                                            \
    for (ptrdiff_t i = 0; i < count; i++, out += bytes) {                                          \
        const char *in = rows[i] + offset;                                                         \
        PREFETCH_NEAR(ahead->records[i] + line);                                                   \
        statement;                                                                                 \
    }
    COPY_EACH(ROWS)
}

static void spread(char *out, ptrdiff_t stride, const char *in, ptrdiff_t count, ptrdiff_t bytes, bool streamed) {
#define PIECES(statement) for (ptrdiff_t i = 0; i < count; i++, out += stride, in += bytes) { statement; }
    COPY_EACH(PIECES)
}

/* Frames that interleave element by element are lined up as planes, and shuffled together. */
static void join_frames(char *out, const char **frames, const Track *track) {
    _Alignas(64) char planes[JOINED_BYTES];
    ptrdiff_t piece = track->piece_bytes, run = track->depth * piece, block = JOINED_BYTES / run & ~31;
    for (ptrdiff_t at = 0; at < track->outer; at += block) {
        ptrdiff_t count = MIN_OF(block, track->outer - at);
        for (ptrdiff_t i = 0; i < track->depth; i++) memcpy(planes + i * count * piece, frames[i] + at * piece, (size_t)(count * piece));
        kernels.join(out + at * run, planes, count, (Pixels){piece, track->depth, track->depth, count * piece, 0});
    }
}

static void copy_twice(char *restrict one, char *restrict other, const char *restrict in, ptrdiff_t bytes) {
    for (ptrdiff_t at = 0; at < bytes - 64; at += 64) memcpy(one + at, in + at, 64), memcpy(other + at, in + at, 64);
    memcpy(one + bytes - 64, in + bytes - 64, 64), memcpy(other + bytes - 64, in + bytes - 64, 64);
}

/* The stacks of `obs` and `next_obs`. Frames are found newest first, but copied oldest first, which
   the CPU's prefetcher can follow. One that is in both stacks is read once. */
static void copy_stacks(const Gather *gather, const Track *track, char *outs[2], Walk walks[2]) {
    ptrdiff_t piece = track->piece_bytes;
    bool joins = track->outer > 1 && track->depth <= MAX_GROUP && piece <= 8 && !(piece & (piece - 1));
    bool pairs = track->outer == 1 && piece >= 64 && !gather->streamed;
    for (ptrdiff_t end = track->depth; end > 0; end -= MAX_GROUP) {
        const char *frames[2][MAX_GROUP];
        ptrdiff_t count = MIN_OF(end, MAX_GROUP), start = end - count;
        for (int side = 0; side < 2; side++)
            for (ptrdiff_t i = count - 1; i >= 0; i--) {
                frames[side][i] = walks[side].frame;
                if (start + i) walk_back(gather->store, track, &walks[side]);
            }
        for (int side = 0; side < 2; side++) {
            if (joins) join_frames(outs[side], frames[side], track);
            for (ptrdiff_t i = 0; !joins && i < count; i++) {
                char *out = outs[side] + (start + i) * piece;
                if (pairs && !side && i && frames[0][i] == frames[1][i - 1]) {
                    copy_twice(out, outs[1] + (start + i - 1) * piece, frames[0][i], piece);
                    frames[1][i - 1] = NULL;
                } else if (frames[side][i]) {
                    spread(out, track->depth * piece, frames[side][i], track->outer, piece, gather->streamed);
                }
            }
        }
    }
}

/* How many earlier records a step may read. */
static ptrdiff_t look_back(const Store *store) { return store->slots - store->capacity - 2; }

static ptrdiff_t frames_bytes(const Store *store) { return store->obs_leaves ? store->tracks[0].links : 0; }

static void look_ahead(Ahead *ahead, const Store *store, const Pick *picks, ptrdiff_t count) {
    ptrdiff_t reach = count ? picks->reach : 0;
    for (ptrdiff_t i = 0; i < count; i++) ahead->records[i] = (uintptr_t)record_at(store, picks[i].lane, picks[i].slot);
    ahead->asked = 0;
    ahead->last = MIN_OF(reach * store->record_bytes + frames_bytes(store), PREFETCHED_BYTES) - 1;
}

/* The lines that no field has asked for, and the links: a step's own, and those back through a stack. */
static void ask_for_the_rest(Ahead *ahead, const Store *store, ptrdiff_t count) {
    while (ahead->asked < ahead->last + 64)
        for (ptrdiff_t i = 0, line = next_line(ahead); i < count; i++) PREFETCH(ahead->records[i] + (uintptr_t)line);
    for (ptrdiff_t back = MIN_OF(look_back(store), MAX_GROUP); back >= (frames_bytes(store) <= ahead->last); back--)
        for (ptrdiff_t i = 0; i < count; i++) PREFETCH(ahead->records[i] + (uintptr_t)(frames_bytes(store) - back * store->record_bytes));
}

/* How many steps from a pick belong to its episode. */
static ptrdiff_t steps_taken(const Store *store, const Pick *pick) {
    ptrdiff_t steps = 1;
    while (steps < pick->reach && !record_at(store, pick->lane, slot_after(store, pick->lane, pick->slot, steps))[store->first_offset])
        steps++;
    return steps;
}

/* Sums in double precision and rounds once. */
#define SUM_REWARDS(type)                                                                          \
    for (ptrdiff_t at = 0; at < bytes; at += sizeof(type)) {                                       \
        type value;                                                                                \
        double sum = 0, discount = 1;                                                              \
        for (ptrdiff_t i = 0; i < steps; i++, discount *= gather->gamma) {                         \
            memcpy(&value, record_at(store, pick->lane, slot_after(store, pick->lane, pick->slot, i)) + offset + at, sizeof value); \
            sum += discount * value;                                                               \
        }                                                                                          \
        value = (type)sum;                                                                         \
        memcpy(out + at, &value, sizeof value);                                                    \
    }

static void sum_rewards(const Gather *gather, ptrdiff_t row, ptrdiff_t steps) {
    const Store *store = gather->store;
    const Pick *pick = &gather->picks[row];
    for (ptrdiff_t leaf = terminated_leaf(store) + 2, n = store->reward_leaves; n; leaf++, n--) {
        ptrdiff_t bytes = store->plan->leaves[leaf].bytes, offset = store->offsets[leaf];
        char *out = (char *)gather->targets[leaf].buf + row * bytes;
        if (store->plan->leaves[leaf].dtype == F32) SUM_REWARDS(float)
        else SUM_REWARDS(double)
    }
}

/* `count` is at most RUN_ROWS. */
static void copy_rows(const Gather *gather, ptrdiff_t first, ptrdiff_t count, Ahead *ahead) {
    const Store *store = gather->store;
    const Pick *picks = gather->picks + first;
    const char *records[RUN_ROWS], *lasts[RUN_ROWS], *nexts[RUN_ROWS], *frames[RUN_ROWS];
    ptrdiff_t steps[RUN_ROWS];
    for (ptrdiff_t i = 0; i < count; i++) {
        ptrdiff_t lane = picks[i].lane, slot = picks[i].slot;
        steps[i] = steps_taken(store, &picks[i]);
        records[i] = record_at(store, lane, slot);
        lasts[i] = steps[i] == 1 ? records[i] : record_at(store, lane, slot_after(store, lane, slot, steps[i] - 1));
        nexts[i] = record_at(store, lane, slot_after(store, lane, slot, steps[i]));
    }
    for (ptrdiff_t leaf = 0; leaf < store->obs_leaves; leaf++) {
        const Track *track = &store->tracks[leaf];
        ptrdiff_t bytes = store->plan->leaves[leaf].bytes;
        char *obs = (char *)gather->targets[leaf].buf + first * bytes;
        char *next_obs = (char *)gather->targets[store->obs_leaves + leaf].buf + first * bytes;
        for (ptrdiff_t i = 0; i < count; i++) {
            ptrdiff_t lane = picks[i].lane, slot = picks[i].slot;
            Link link = read_link(records[i] + track->links + OBS_LINK);
            frames[i] = link ? entry_at(store, lane, track, link) : records[i] + track->frame;
            if (track->depth == 1) continue;
            Walk walks[] = {{frames[i], link, lane, slot}, walk_from(store, track, lane, slot_after(store, lane, slot, steps[i]), IN_RING)};
            copy_stacks(gather, track, (char *[]){obs + i * bytes, next_obs + i * bytes}, walks);
        }
        if (track->depth > 1) continue;
        copy_field(obs, frames, count, 0, bytes, gather->streamed, ahead);
        copy_field(next_obs, nexts, count, track->frame, bytes, gather->streamed, ahead);
    }
    for (ptrdiff_t leaf = terminated_leaf(store); leaf < store->plan->leaf_count; leaf++) {
        ptrdiff_t bytes = store->plan->leaves[leaf].bytes;
        copy_field((char *)gather->targets[leaf].buf + first * bytes, leaf < terminated_leaf(store) + 2 ? lasts : records, count,
                   store->offsets[leaf], bytes, gather->streamed, ahead);
    }
    if (gather->length) copy_field((char *)gather->derived[FIRST].buf + first, records, count, store->first_offset, 1, false, ahead);

    const char *terminated = (const char *)gather->targets[terminated_leaf(store)].buf + first;
    float *discounts = (float *)gather->derived[DISCOUNT].buf + first;
    uint64_t *indices = (uint64_t *)gather->derived[INDEX].buf + first, lanes = (uint64_t)store->envs + 1;
    for (ptrdiff_t i = 0; i < count; i++) {
        double discount = gather->gamma;
        for (ptrdiff_t k = 1; k < steps[i]; k++) discount *= gather->gamma;
        if (steps[i] > 1) sum_rewards(gather, first + i, steps[i]);
        discounts[i] = (float)discount * (float)!terminated[i];
        indices[i] = picks[i].step * lanes + (uint64_t)picks[i].lane;
    }
}

static void copy_task(void *context, ptrdiff_t task) {
    const Gather *gather = context;
    ptrdiff_t first = task * gather->rows_per_task, end = MIN_OF(first + gather->rows_per_task, gather->count);
    Ahead ahead = {0};
    for (ptrdiff_t next = first; first < end; first = next, next = MIN_OF(next + RUN_ROWS, end)) { /* the first turn only asks */
        ptrdiff_t coming = MIN_OF(RUN_ROWS, end - next);
        look_ahead(&ahead, gather->store, gather->picks + next, coming);
        if (next > first) copy_rows(gather, first, next - first, &ahead);
        ask_for_the_rest(&ahead, gather->store, coming);
    }
}

/* A fault would read far more than a row, and one row at a time. Asking for exactly the rows costs a
   system call each, so it is done only while the process keeps reading from a disk. */
static bool reads_from_disk(Store *store) {
#ifdef __linux__
    struct rusage usage;
    long before = store->disk_reads;
    if (store->fd >= 0 && !getrusage(RUSAGE_SELF, &usage)) return (store->disk_reads = usage.ru_inblock) != before;
#endif
    return false;
}

static void request_rows(const Gather *gather) {
#ifdef __linux__
    const Store *store = gather->store;
    ptrdiff_t page = sysconf(_SC_PAGESIZE), run = gather->length ? gather->length : 1;
    for (const Pick *pick = gather->picks; pick < gather->picks + gather->count; pick += run) {
        char *block = store->block.buf;
        ptrdiff_t start = record_at(store, pick->lane, pick->slot - MIN_OF(pick->slot, look_back(store))) - block;
        ptrdiff_t end = record_at(store, pick->lane, MIN_OF(pick->slot + run + pick->reach, slots_of(store, pick->lane))) - block;
        for (start -= start % page; start < end; start += REQUEST_BYTES)
            madvise(block + start, (size_t)MIN_OF(end - start, REQUEST_BYTES), MADV_WILLNEED);
    }
#endif
}

static void copy_batch(Gather *gather) {
    ptrdiff_t row_bytes = gather->store->row_bytes, bytes = gather->count * row_bytes;
    gather->rows_per_task = TASK_BYTES / row_bytes + 1;
    gather->streamed = bytes >= STREAMED_BATCH;
    bool is_cold = reads_from_disk(gather->store);
    PyThreadState *state = release_gil_for(is_cold ? LARGE_COPY : bytes);
    if (is_cold) request_rows(gather);
    run_parallel(copy_task, gather, (gather->count + gather->rows_per_task - 1) / gather->rows_per_task,
                 (int)MIN_OF(gather->threads, bytes / BYTES_PER_THREAD));
    restore_gil(state);
}

/* All that a row reads is safe for as long as its own step is. */
static bool still_live(const Store *store, const Pick *pick) {
    atomic_thread_fence(memory_order_acquire); /* pairs with the release fence in add.c */
    uint64_t count = atomic_load_explicit(&lane_of(store, pick->lane)->count, memory_order_relaxed);
    return pick->step + (uint64_t)capacity_of(store, pick->lane) >= count;
}

/* Replaces rows that were evicted while they were copied. This keeps the GIL, so no thread of this
   process can begin another `add` meanwhile. Returns as `draw_picks` does. */
static int redraw_evicted(Gather *gather) {
    ptrdiff_t run = gather->length ? gather->length : 1;
    for (ptrdiff_t i = 0; i < gather->count; i += run)
        for (int round = 0; !still_live(gather->store, &gather->picks[i]); round++) {
            if (!gather->redraws) return 0;
            if (round == MAX_ROUNDS) {
                PyErr_SetString(PyExc_RuntimeError, "Steps are overwritten faster than they can be read: raise the capacity.");
                return -1;
            }
            gather->store->redraws++;
            int drawn = draw_picks(gather->store, &gather->picks[i], run, gather->length);
            if (drawn != 1) return drawn;
            for (ptrdiff_t at = 0; at < run; at += RUN_ROWS) copy_rows(gather, i + at, MIN_OF(run - at, RUN_ROWS), &(Ahead){0});
        }
    return 1;
}

static void weigh(const Gather *gather) {
    float *weights = gather->derived[WEIGHT].buf, least = FLT_MAX, beta = (float)gather->beta;
    for (ptrdiff_t i = 0; i < gather->count; i++) weights[i] = beta ? gather->picks[i].mass : 1;
    if (beta <= 0) return;
    for (ptrdiff_t i = 0; i < gather->count; i++) least = MIN_OF(least, weights[i]);
    for (ptrdiff_t i = 0; i < gather->count; i++) weights[i] = fmaxf(powf(least / weights[i], beta), FLT_MIN);
}

static bool targets_fit(const Gather *gather, Py_ssize_t count) {
    const Plan *plan = gather->store->plan;
    bool good = gather->length >= 0 && !(gather->length && gather->count % gather->length);
    for (Py_ssize_t i = 0; good && i < count; i++) {
        const Py_buffer *target = &gather->targets[i];
        ptrdiff_t kind = i - plan->leaf_count, bytes = kind < 0 ? plan->leaves[i].bytes : kind == INDEX ? 8 : kind == FIRST ? 1 : 4;
        good = (!bytes || target->len / bytes == gather->count) && (kind < 0 || (uintptr_t)target->buf % (uintptr_t)bytes == 0);
    }
    return require(good, "the targets do not hold one batch");
}

static int fill(Gather *gather, PyObject *picks) {
    const Store *store = gather->store;
    size_t bytes = (size_t)gather->count * sizeof(Pick);
    gather->gamma = store->gamma;
    if (!(gather->picks = PyMem_Malloc(bytes))) return PyErr_NoMemory(), -1;
    int status = picks ? 1 : draw_picks(gather->store, gather->picks, gather->count, gather->length);
    if (picks) {
        bool good = (size_t)PyByteArray_Size(picks) == bytes;
        if (good) memcpy(gather->picks, PyByteArray_AsString(picks), bytes);
        for (const Pick *pick = gather->picks; good && pick < gather->picks + gather->count; pick++)
            good = pick->lane >= 0 && pick->lane <= store->envs && pick->slot >= 0 && pick->slot < slots_of(store, pick->lane) &&
                   pick->reach <= capacity_of(store, pick->lane) && (pick->reach <= 1 || store->sums_rewards);
        if (!require(good, "the picks are not those of this batch")) return -1;
    }
    if (status != 1) return status;
    copy_batch(gather);
    status = redraw_evicted(gather);
    weigh(gather);
    return status;
}

/* With NULL `picks`, draws as many as the arrays hold. */
static PyObject *fill_arrays(Gather *gather, PyObject *arrays, PyObject *picks) {
    Py_ssize_t leaves = gather->store->plan->leaf_count, wanted = leaves + FIRST + (gather->length != 0), held = 0;
    if (!require(PyList_Check(arrays) && PyList_Size(arrays) == wanted, "expected a list of targets")) return NULL;
    if (!(gather->targets = PyMem_Malloc((size_t)wanted * sizeof(Py_buffer)))) return PyErr_NoMemory();
    gather->derived = gather->targets + leaves;
    for (PyObject *array; held < wanted; held++)
        if (!(array = PyList_GetItem(arrays, held)) || PyObject_GetBuffer(array, &gather->targets[held], PyBUF_WRITABLE))
            break;
    if (held == wanted) gather->count = gather->derived[INDEX].len / 8;

    int status = held == wanted && targets_fit(gather, wanted) ? fill(gather, picks) : -1;
    while (held) PyBuffer_Release(&gather->targets[--held]);
    PyMem_Free(gather->targets);
    PyMem_Free(gather->picks);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

PyObject *store_sample(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    if (!require(nargs == 3, "expected a length, beta and the targets")) return NULL;
    Gather gather = {.store = (Store *)self, .length = PyLong_AsSsize_t(args[0]), .beta = PyFloat_AsDouble(args[1]),
                     .threads = ((Store *)self)->threads, .redraws = true};
    return PyErr_Occurred() ? NULL : fill_arrays(&gather, args[2], NULL);
}

PyObject *store_gather(PyObject *self, PyObject *args) {
    Gather gather = {.store = (Store *)self};
    PyObject *arrays, *picks;
    int redraws, spare_a_core;
    if (!PyArg_ParseTuple(args, "YndppO", &picks, &gather.length, &gather.beta, &redraws, &spare_a_core, &arrays)) return NULL;
    gather.redraws = redraws;
    gather.threads = gather.store->threads - spare_a_core;
    return fill_arrays(&gather, arrays, picks);
}
