/* Copies the rows of a batch out of the store, one array for each field. */
#include "store.h"

#include <math.h>

/* After the plan's leaves, the targets hold these; FIRST only in sequences. */
enum { DISCOUNT, INDEX, WEIGHT, FIRST };

enum {
    RUN_ROWS = 32,               /* rows are copied a field at a time, in runs */
    PREFETCHED_BYTES = 1 << 10,  /* of a row; the CPU follows longer runs by itself */
    JOINED_BYTES = 1 << 14,
    MAX_ROUNDS = 1000,
};

typedef struct {
    Store *store;
    Py_buffer *targets, *derived;
    Pick *picks;
    ptrdiff_t count, length, rows_per_task;
    double beta;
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

static void copy_field(char *out, const char **rows, ptrdiff_t count, ptrdiff_t offset, ptrdiff_t bytes, bool streamed) {
#define ROWS(statement) for (ptrdiff_t i = 0; i < count; i++, out += bytes) { const char *in = rows[i] + offset; statement; }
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
        kernels.join(out + at * run, planes, count, (Pixels){piece, track->depth, track->depth, count * piece});
    }
}

/* Frames are found newest first, but copied oldest first, which the CPU's prefetcher can follow. */
static void copy_stack(const Gather *gather, const Track *track, char *out, Walk walk) {
    ptrdiff_t piece = track->piece_bytes;
    bool joins = track->outer > 1 && track->depth <= MAX_GROUP && piece <= 8 && !(piece & (piece - 1));
    for (ptrdiff_t end = track->depth; end > 0; end -= MAX_GROUP) {
        const char *frames[MAX_GROUP];
        ptrdiff_t start = end - MIN_OF(end, MAX_GROUP);
        for (ptrdiff_t i = end - 1; i >= start; i--) {
            frames[i - start] = walk.frame;
            if (i) walk_back(gather->store, track, &walk);
        }
        if (joins) join_frames(out, frames, track);
        for (ptrdiff_t i = start; !joins && i < end; i++)
            spread(out + i * piece, track->depth * piece, frames[i - start], track->outer, piece, gather->streamed);
    }
}

static void prefetch_rows(const Store *store, const Pick *picks, ptrdiff_t count) {
    ptrdiff_t frames = store->obs_leaves ? store->tracks[0].links : 0;
    for (const Pick *pick = picks; pick < picks + count; pick++) {
        uintptr_t start = (uintptr_t)record_at(store, pick->lane, pick->slot);
        ptrdiff_t span = pick->reach * store->record_bytes + frames;
        for (ptrdiff_t at = 0; at < MIN_OF(span, PREFETCHED_BYTES); at += 64) PREFETCH(start + (uintptr_t)at);
        PREFETCH(start + (uintptr_t)(span <= PREFETCHED_BYTES ? span - 1 : frames));
        /* The links that lead back through a stack */
        for (ptrdiff_t back = MIN_OF(store->slots - store->capacity - 2, MAX_GROUP); back; back--)
            PREFETCH(start + (uintptr_t)(frames - back * store->record_bytes));
    }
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
        for (ptrdiff_t i = 0; i < steps; i++, discount *= store->gamma) {                          \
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
static void copy_rows(const Gather *gather, ptrdiff_t first, ptrdiff_t count) {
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
            copy_stack(gather, track, obs + i * bytes, (Walk){frames[i], link, lane, slot});
            copy_stack(gather, track, next_obs + i * bytes, walk_from(store, track, lane, slot_after(store, lane, slot, steps[i]), IN_RING));
        }
        if (track->depth > 1) continue;
        copy_field(obs, frames, count, 0, bytes, gather->streamed);
        copy_field(next_obs, nexts, count, track->frame, bytes, gather->streamed);
    }
    for (ptrdiff_t leaf = terminated_leaf(store); leaf < store->plan->leaf_count; leaf++) {
        ptrdiff_t bytes = store->plan->leaves[leaf].bytes;
        copy_field((char *)gather->targets[leaf].buf + first * bytes, leaf < terminated_leaf(store) + 2 ? lasts : records, count,
                   store->offsets[leaf], bytes, gather->streamed);
    }
    if (gather->length) copy_field((char *)gather->derived[FIRST].buf + first, records, count, store->first_offset, 1, false);

    const char *terminated = (const char *)gather->targets[terminated_leaf(store)].buf + first;
    float *discounts = (float *)gather->derived[DISCOUNT].buf + first;
    uint64_t *indices = (uint64_t *)gather->derived[INDEX].buf + first, lanes = (uint64_t)store->envs + 1;
    for (ptrdiff_t i = 0; i < count; i++) {
        double discount = store->gamma;
        for (ptrdiff_t k = 1; k < steps[i]; k++) discount *= store->gamma;
        if (steps[i] > 1) sum_rewards(gather, first + i, steps[i]);
        discounts[i] = (float)discount * (float)!terminated[i];
        indices[i] = picks[i].step * lanes + (uint64_t)picks[i].lane;
    }
}

static void copy_task(void *context, ptrdiff_t task) {
    const Gather *gather = context;
    ptrdiff_t first = task * gather->rows_per_task, end = MIN_OF(first + gather->rows_per_task, gather->count);
    prefetch_rows(gather->store, gather->picks + first, MIN_OF(RUN_ROWS, end - first));
    for (ptrdiff_t next; first < end; first = next) { /* the next run's cache misses overlap this one's copy */
        next = MIN_OF(first + RUN_ROWS, end);
        prefetch_rows(gather->store, gather->picks + next, MIN_OF(RUN_ROWS, end - next));
        copy_rows(gather, first, next - first);
    }
}

static void copy_batch(Gather *gather) {
    ptrdiff_t row_bytes = gather->store->row_bytes, bytes = gather->count * row_bytes;
    gather->rows_per_task = TASK_BYTES / row_bytes + 1;
    gather->streamed = bytes >= STREAMED_BATCH;
    PyThreadState *state = release_gil_for(bytes);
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
            for (ptrdiff_t at = 0; at < run; at += RUN_ROWS) copy_rows(gather, i + at, MIN_OF(run - at, RUN_ROWS));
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
    if (!(gather->picks = PyMem_Malloc(bytes))) return PyErr_NoMemory(), -1;
    int status = picks ? 1 : draw_picks(gather->store, gather->picks, gather->count, gather->length);
    if (picks) {
        bool good = (size_t)PyByteArray_Size(picks) == bytes;
        if (good) memcpy(gather->picks, PyByteArray_AsString(picks), bytes);
        for (const Pick *pick = gather->picks; good && pick < gather->picks + gather->count; pick++)
            good = pick->lane >= 0 && pick->lane <= store->envs && pick->slot >= 0 && pick->slot < slots_of(store, pick->lane) &&
                   pick->reach <= MIN_OF(store->n_step, capacity_of(store, pick->lane));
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
