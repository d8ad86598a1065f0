/* Draws a batch uniformly from the store and copies it out, one array for each field. */
#include "store.h"

/* After the plan's leaves, the targets hold these. */
enum { DISCOUNT, INDEX, WEIGHT, DERIVED };

enum {
    TASK_BYTES = 1 << 15,        /* rows are copied a field at a time, in runs that stay in cache */
    BYTES_PER_THREAD = 1 << 20,  /* less would not repay starting one */
    STREAMED_BATCH = 1 << 23,    /* a larger batch leaves the cache before anyone reads it */
    STREAMED_FIELD = 1 << 12,
    PREFETCHED_BYTES = 1 << 10,  /* of a row; the CPU follows longer runs by itself */
    MAX_ROUNDS = 1000,
};

typedef struct {
    uint64_t oldest, end; /* `end`: live steps in this lane and all earlier ones */
    ptrdiff_t oldest_slot;
} Span;

enum { OBS, NEXT_OBS, RECORD };
typedef struct {
    const char *parts[3];
    ptrdiff_t lane;
    uint64_t step;
} Row;

typedef struct {
    Store *store;
    Py_buffer *targets;
    Span *spans;
    Row *rows;
    ptrdiff_t count, rows_per_task;
    uint64_t total;
    int threads;
    bool streamed;
} Gather;

static void find_live_steps(Gather *gather) {
    const Store *store = gather->store;
    gather->total = 0;
    for (ptrdiff_t lane = 0; lane < store->lanes; lane++) {
        uint64_t count = atomic_load_explicit(&lane_of(store, lane)->count, memory_order_acquire);
        uint64_t live = MIN_OF(count, (uint64_t)store->capacity);
        gather->spans[lane] = (Span){count - live, gather->total += live, slot_of(store, count - live)};
    }
}

/* SplitMix64 (Steele, Lea and Flood, 2014). */
INLINE uint64_t next_random(uint64_t *state) {
    uint64_t z = *state += UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
    return z ^ z >> 31;
}

static Row row_at(const Store *store, const Span *spans, ptrdiff_t lane, uint64_t age) {
    ptrdiff_t slot = spans[lane].oldest_slot + (ptrdiff_t)age;
    if (slot >= slots_of(store)) slot -= slots_of(store);
    const char *record = record_at(store, lane, slot);
    return (Row){{record, record_at(store, lane, slot_after(store, slot)), record}, lane, spans[lane].oldest + age};
}

static uint64_t steps_before(const Span *spans, ptrdiff_t lane) { return lane ? spans[lane - 1].end : 0; }
static uint64_t live_in(const Span *spans, ptrdiff_t lane) { return spans[lane].end - steps_before(spans, lane); }
static uint64_t index_of(const Store *store, const Row *row) { return row->step * (uint64_t)store->lanes + (uint64_t)row->lane; }

/* The GIL guards the generator. Rejecting draws past the end leaves no bias. */
static void draw(Gather *gather, Row *rows, ptrdiff_t count) {
    Store *store = gather->store;
    uint64_t mask = 0, state = store->random;
    while (mask < gather->total - 1) mask = mask << 1 | 1;
    for (ptrdiff_t i = 0; i < count; i += rows[i].step < gather->total) rows[i].step = next_random(&state) & mask;
    store->random = state;

    for (Row *row = rows; row < rows + count; row++) {
        ptrdiff_t lane = 0;
        for (ptrdiff_t n = store->lanes; n > 1; n -= n / 2)
            lane += gather->spans[lane + n / 2 - 1].end <= row->step ? n / 2 : 0;
        *row = row_at(store, gather->spans, lane, row->step - steps_before(gather->spans, lane));
    }
}

/* Two moves of a constant size, which may overlap, cost less than a call to memcpy. */
#define COPY_ROWS(statement)                                                                       \
    for (ptrdiff_t i = 0; i < count; i++, out += bytes) {                                          \
        const char *in = rows[i].parts[part] + offset;                                             \
        statement;                                                                                 \
    }
#define ENDS(size) (memcpy(out, in, size), memcpy(out + bytes - size, in + bytes - size, size))

static void copy_field(char *out, const Row *rows, ptrdiff_t count, int part, ptrdiff_t offset,
                       ptrdiff_t bytes, bool streamed) {
    if (streamed && bytes >= STREAMED_FIELD) COPY_ROWS(kernels.stream(out, in, (size_t)bytes))
    else if (bytes > 128) COPY_ROWS(memcpy(out, in, (size_t)bytes))
    else if (bytes > 64) COPY_ROWS(ENDS(64))
    else if (bytes > 32) COPY_ROWS(ENDS(32))
    else if (bytes > 16) COPY_ROWS(ENDS(16))
    else if (bytes > 8) COPY_ROWS(ENDS(8))
    else if (bytes > 4) COPY_ROWS(ENDS(4))
    else if (bytes > 1) COPY_ROWS(ENDS(2))
    else if (bytes) COPY_ROWS(*out = *in)
}

static void copy_rows(const Gather *gather, ptrdiff_t first, ptrdiff_t count) {
    const Store *store = gather->store;
    Row *rows = gather->rows + first;
    ptrdiff_t leaves = store->plan->leaf_count, span = store->record_bytes + store->link_offset;
    for (ptrdiff_t i = 0; i < count; i++) { /* let the cache misses overlap */
        uintptr_t start = (uintptr_t)rows[i].parts[RECORD];
        for (ptrdiff_t at = 0; at < MIN_OF(span, PREFETCHED_BYTES); at += 64) PREFETCH(start + (uintptr_t)at);
        PREFETCH(start + (uintptr_t)(span <= PREFETCHED_BYTES ? span - 1 : store->link_offset));
    }
    for (ptrdiff_t i = 0; i < count; i++) {
        Link link = link_in(store, rows[i].parts[RECORD]);
        if (link) rows[i].parts[OBS] = entry_at(store, rows[i].lane, link);
    }
    for (ptrdiff_t leaf = 0; leaf < leaves; leaf++) {
        ptrdiff_t bytes = store->plan->leaves[leaf].bytes;
        int part = leaf < store->obs_leaves ? OBS : leaf < terminated_leaf(store) ? NEXT_OBS : RECORD;
        copy_field((char *)gather->targets[leaf].buf + first * bytes, rows, count, part, store->offsets[leaf],
                   bytes, gather->streamed);
    }
    const char *terminated = gather->targets[terminated_leaf(store)].buf;
    const Py_buffer *derived = gather->targets + leaves;
    for (ptrdiff_t i = first; i < first + count; i++) {
        const Row *row = &gather->rows[i];
        ((float *)derived[DISCOUNT].buf)[i] = terminated[i] ? 0 : store->gamma;
        ((uint64_t *)derived[INDEX].buf)[i] = index_of(store, row);
        ((float *)derived[WEIGHT].buf)[i] = 1;
    }
}

static void copy_task(void *context, ptrdiff_t task) {
    const Gather *gather = context;
    ptrdiff_t first = task * gather->rows_per_task;
    copy_rows(gather, first, MIN_OF(gather->rows_per_task, gather->count - first));
}

static bool still_live(const Store *store, const Row *row) {
    atomic_thread_fence(memory_order_acquire); /* pairs with the release fence in add.c */
    uint64_t count = atomic_load_explicit(&lane_of(store, row->lane)->count, memory_order_relaxed);
    return row->step + (uint64_t)store->capacity >= count;
}

/* Replaces rows that were evicted while they were copied. This keeps the GIL, so no thread of this
   process can begin another `add` meanwhile. */
static bool redraw_evicted(Gather *gather) {
    for (ptrdiff_t i = 0; i < gather->count; i++)
        for (int round = 0; !still_live(gather->store, &gather->rows[i]); round++) {
            if (round == MAX_ROUNDS) {
                PyErr_SetString(PyExc_RuntimeError, "steps are overwritten faster than they can be read; raise the capacity");
                return false;
            }
            find_live_steps(gather);
            draw(gather, &gather->rows[i], 1);
            copy_rows(gather, i, 1);
        }
    return true;
}

/* False if an index is not that of a live step. */
static bool locate(Gather *gather, const char *indices) {
    const Store *store = gather->store;
    for (ptrdiff_t i = 0; i < gather->count; i++) {
        uint64_t index;
        memcpy(&index, indices + 8 * i, sizeof index);
        ptrdiff_t lane = (ptrdiff_t)(index % (uint64_t)store->lanes);
        uint64_t age = index / (uint64_t)store->lanes - gather->spans[lane].oldest; /* wraps if evicted */
        if (age >= live_in(gather->spans, lane)) return false;
        gather->rows[i] = row_at(store, gather->spans, lane, age);
    }
    return true;
}

static void copy_batch(Gather *gather) {
    const Store *store = gather->store;
    ptrdiff_t row_bytes = store->record_bytes + store->link_offset, bytes = gather->count * row_bytes;
    gather->rows_per_task = TASK_BYTES / row_bytes + 1;
    gather->streamed = bytes >= STREAMED_BATCH;
    PyThreadState *state = release_gil_for(bytes);
    run_parallel(copy_task, gather, (gather->count - 1) / gather->rows_per_task + 1,
                 (int)MIN_OF(gather->threads, bytes / BYTES_PER_THREAD));
    restore_gil(state);
}

static PyObject *fill(Gather *gather, const char *indices) {
    if (indices ? !locate(gather, indices) : !gather->total) Py_RETURN_FALSE;
    if (!indices) draw(gather, gather->rows, gather->count);
    copy_batch(gather);
    if (!indices) return redraw_evicted(gather) ? Py_NewRef(Py_True) : NULL;
    for (ptrdiff_t i = 0; i < gather->count; i++)
        if (!still_live(gather->store, &gather->rows[i])) Py_RETURN_FALSE;
    Py_RETURN_TRUE;
}

/* Call `finish` afterwards, whatever this returns. */
static bool begin(Gather *gather) {
    if (!require(gather->count > 0 && (size_t)gather->count <= PY_SSIZE_T_MAX / sizeof(Row), "bad batch size"))
        return false;
    gather->spans = PyMem_Malloc((size_t)gather->store->lanes * sizeof(Span));
    gather->rows = PyMem_Malloc((size_t)gather->count * sizeof(Row));
    if (!gather->spans || !gather->rows) return PyErr_NoMemory(), false;
    find_live_steps(gather);
    return true;
}

static void finish(Gather *gather) {
    PyMem_Free(gather->targets);
    PyMem_Free(gather->spans);
    PyMem_Free(gather->rows);
}

static bool targets_fit(const Gather *gather) {
    const Plan *plan = gather->store->plan;
    bool good = true;
    for (Py_ssize_t i = 0; good && i < plan->leaf_count + DERIVED; i++) {
        const Py_buffer *target = &gather->targets[i];
        bool derived = i >= plan->leaf_count;
        ptrdiff_t bytes = !derived ? plan->leaves[i].bytes : i - plan->leaf_count == INDEX ? 8 : 4;
        good = target->len / gather->count == bytes && (!derived || (uintptr_t)target->buf % (uintptr_t)bytes == 0);
    }
    return require(good, "the targets do not hold one batch");
}

/* With NULL `indices`, draws as many as the targets hold. */
static PyObject *fill_arrays(Store *store, PyObject *arrays, const char *indices, Py_ssize_t count, int threads) {
    Gather gather = {.store = store, .count = count, .threads = threads};
    Py_ssize_t leaves = store->plan->leaf_count, wanted = leaves + DERIVED, held = 0;
    if (!require(PyList_Check(arrays) && PyList_Size(arrays) == wanted, "expected a list of targets")) return NULL;
    if (!(gather.targets = PyMem_Malloc((size_t)wanted * sizeof(Py_buffer)))) return PyErr_NoMemory();
    for (PyObject *array; held < wanted; held++)
        if (!(array = PyList_GetItem(arrays, held)) || PyObject_GetBuffer(array, &gather.targets[held], PyBUF_WRITABLE))
            break;
    if (held == wanted && !indices) gather.count = gather.targets[leaves + INDEX].len / 8;

    PyObject *result = held == wanted && begin(&gather) && targets_fit(&gather) ? fill(&gather, indices) : NULL;
    while (held) PyBuffer_Release(&gather.targets[--held]);
    finish(&gather);
    return result;
}

PyObject *store_sample(PyObject *self, PyObject *arrays) {
    return fill_arrays((Store *)self, arrays, NULL, 0, ((Store *)self)->threads);
}

PyObject *store_gather(PyObject *self, PyObject *args) {
    PyObject *arrays, *indices;
    int spare_a_core;
    if (!PyArg_ParseTuple(args, "OSp", &arrays, &indices, &spare_a_core)) return NULL;
    return fill_arrays((Store *)self, arrays, PyBytes_AsString(indices), PyBytes_Size(indices) / 8,
                       ((Store *)self)->threads - spare_a_core);
}

static PyObject *draw_indices(Gather *gather) {
    PyObject *indices = PyBytes_FromStringAndSize(NULL, 8 * gather->count);
    if (!indices) return NULL;
    draw(gather, gather->rows, gather->count);
    uint64_t margin = UINT64_MAX;
    for (ptrdiff_t i = 0; i < gather->count; i++) {
        const Row *row = &gather->rows[i];
        uint64_t index = index_of(gather->store, row);
        uint64_t count = gather->spans[row->lane].oldest + live_in(gather->spans, row->lane);
        memcpy(PyBytes_AsString(indices) + 8 * i, &index, sizeof index);
        margin = MIN_OF(margin, row->step + (uint64_t)gather->store->capacity - count);
    }
    return Py_BuildValue("NK", indices, (unsigned long long)margin);
}

PyObject *store_draw(PyObject *self, PyObject *count) {
    Gather gather = {.store = (Store *)self, .count = PyLong_AsSsize_t(count)};
    PyObject *result = !begin(&gather) ? NULL : gather.total ? draw_indices(&gather) : Py_NewRef(Py_None);
    finish(&gather);
    return result;
}
