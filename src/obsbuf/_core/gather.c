/* Fills the arrays of a batch, on several threads, and makes up for what writers did meanwhile. */
#include "gather.h"

#include <math.h>
#ifdef __linux__
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#endif

enum {
    REQUEST_BYTES = 1 << 17, /* the system cuts a request down to its usual read-ahead */
    MAX_ROUNDS = 1000,
};

#define EACH_WINDOW for (const Window *window = gather->reading->windows, *last = window + gather->reading->window_count; window < last; window++)
#define EACH_COLUMN for (const Column *column = window->columns; column < window->columns + window->count; column++)

/* A task takes its share of each window. */
static void copy_task(void *context, ptrdiff_t task) {
    const Gather *gather = context;
    EACH_WINDOW {
        ptrdiff_t cells = gather->count * window->width, share = (cells + gather->tasks - 1) / gather->tasks;
        if (task * share < cells) copy_cells(gather, window, task * share, MIN_OF(cells, (task + 1) * share));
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

static void request_bytes(const Store *store, ptrdiff_t start, ptrdiff_t end) {
#ifdef __linux__
    for (start -= start % sysconf(_SC_PAGESIZE); start < end; start += REQUEST_BYTES)
        madvise((char *)store->block.buf + start, (size_t)MIN_OF(end - start, REQUEST_BYTES), MADV_WILLNEED);
#endif
}

/* Cells that adjoin make one request. */
static void request_cells(const Gather *gather, const Window *window) {
    const Store *store = gather->store;
    ptrdiff_t start = 0, end = 0;
    for (const Pick *pick = gather->picks; window->high && pick < gather->picks + gather->count; pick++)
        for (const int64_t *wish = window->offsets; wish < window->offsets + window->width; wish++) {
            ptrdiff_t slots = slots_of(store, pick->lane), offset = *wish < -pick->before ? -pick->before : MIN_OF(*wish, pick->after);
            ptrdiff_t slot = (pick->slot + offset + slots) % slots, back = window->reads_obs ? MIN_OF(slot, earlier_records(store)) : 0;
            ptrdiff_t last = MIN_OF(slot + MIN_OF(steps_covered(gather, window) - 1, pick->after - offset), slots - 1);
            ptrdiff_t low = record_at(store, pick->lane, slot - back) - (char *)store->block.buf + (back ? 0 : window->low);
            ptrdiff_t high = MIN_OF(record_at(store, pick->lane, last) - (char *)store->block.buf + window->high, store->block.len);
            if (low < start || low > end + REQUEST_BYTES / 32) request_bytes(store, start, end), start = end = low;
            if (high > end) end = high;
        }
    request_bytes(store, start, end);
}

static void copy_batch(Gather *gather) {
    Store *store = gather->store;
    ptrdiff_t bytes = times(gather->count, gather->reading->row_bytes), widest = 1;
    EACH_WINDOW if (window->width > widest) widest = window->width;
    gather->tasks = MIN_OF(bytes / TASK_BYTES + 1, gather->count * widest);
    gather->streamed = bytes >= STREAMED_BATCH;
    int threads = (int)MIN_OF(gather->threads, bytes / BYTES_PER_THREAD);
    bool is_cold = reads_from_disk(store);
    uint64_t updates = store->updates;
    PyThreadState *state = release_gil_for(is_cold ? LARGE_COPY : bytes);
    if (is_cold) EACH_WINDOW request_cells(gather, window);
    run_parallel(copy_task, gather, gather->tasks, threads);
    restore_gil(state);
    /* Another thread has written back meanwhile. With the GIL kept, none can again. */
    if (store->updates != updates) run_parallel(copy_task, gather, gather->tasks, threads);
}

/* All that a row reads is safe for as long as its earliest step is. */
static bool still_live(const Store *store, const Pick *pick) {
    atomic_thread_fence(memory_order_acquire); /* pairs with the release fence in add.c */
    uint64_t count = atomic_load_explicit(&lane_of(store, pick->lane)->count, memory_order_relaxed);
    return pick->step + (uint64_t)(capacity_of(store, pick->lane) - pick->before) >= count;
}

/* Replaces rows that were evicted while they were copied. This keeps the GIL, so no thread of this
   process can begin another `add` meanwhile. Returns as `draw_picks` does. */
static int redraw_evicted(Gather *gather) {
    for (ptrdiff_t i = 0; i < gather->count; i++)
        for (int round = 0; !still_live(gather->store, &gather->picks[i]); round++) {
            if (!gather->redraws) return 0;
            if (round == MAX_ROUNDS) {
                PyErr_SetString(PyExc_RuntimeError, "Steps are overwritten faster than they can be read: raise the capacity.");
                return -1;
            }
            gather->store->redraws++;
            int drawn = draw_picks(gather->reading, &gather->picks[i], 1);
            if (drawn != 1) return drawn;
            EACH_WINDOW copy_cells(gather, window, i * window->width, (i + 1) * window->width);
        }
    return 1;
}

static void weigh(const Gather *gather, float *weights, ptrdiff_t width) {
    float least = FLT_MAX, beta = (float)gather->beta;
    if (!beta) {
        for (ptrdiff_t i = 0; i < gather->count * width; i++) weights[i] = 1;
        return;
    }
    for (ptrdiff_t i = 0; i < gather->count; i++) least = MIN_OF(least, gather->picks[i].mass);
    for (ptrdiff_t i = 0; i < gather->count; i++) {
        float weight = fmaxf(powf(least / gather->picks[i].mass, beta), FLT_MIN);
        for (ptrdiff_t k = 0; k < width; k++) *weights++ = weight;
    }
}

static bool targets_fit(const Gather *gather) {
    bool good = gather->count >= 0;
    EACH_WINDOW EACH_COLUMN {
        const Py_buffer *target = &gather->targets[column->target];
        good = good && times(gather->count, window->width) < TOO_LARGE && target->len == times(gather->count * window->width, column->bytes) &&
               (column->kind < DISCOUNT || !target->len || (uintptr_t)target->buf % (uintptr_t)column->bytes == 0);
    }
    return require(good, "the targets do not hold one batch");
}

static bool take_picks(Gather *gather, PyObject *picks) {
    const Store *store = gather->store;
    bool good = (size_t)PyByteArray_Size(picks) == (size_t)gather->count * sizeof(Pick);
    if (good && gather->count) memcpy(gather->picks, PyByteArray_AsString(picks), (size_t)gather->count * sizeof(Pick));
    for (const Pick *pick = gather->picks; good && pick < gather->picks + gather->count; pick++)
        good = pick->lane >= 0 && pick->lane <= store->envs && pick->slot >= 0 && pick->slot < slots_of(store, pick->lane) &&
               pick->before >= 0 && pick->after >= 0 && pick->after < capacity_of(store, pick->lane) - pick->before;
    return require(good, "the picks are not those of this batch");
}

/* With NULL `picks`, it draws them. */
static int fill(Gather *gather, PyObject *picks) {
    if (!require(gather->n_step == 1 || (gather->n_step > 1 && gather->store->sums_rewards), "the rewards cannot be summed over that many steps") ||
        !targets_fit(gather))
        return -1;
    if (!(gather->picks = PyMem_Malloc((size_t)times(gather->count, sizeof(Pick))))) return PyErr_NoMemory(), -1;
    int status = picks ? (take_picks(gather, picks) ? 1 : -1) : draw_picks(gather->reading, gather->picks, gather->count);
    if (status != 1 || !gather->count) return status;
    atomic_bool lacks_memory = false;
    gather->lacks_memory = &lacks_memory;
    copy_batch(gather);
    status = redraw_evicted(gather);
    if (status >= 0 && lacks_memory) return PyErr_NoMemory(), -1;
    EACH_WINDOW EACH_COLUMN if (column->kind == WEIGHT) weigh(gather, gather->targets[column->target].buf, window->width);
    return status;
}

static PyObject *fill_arrays(Gather *gather, PyObject *arrays, PyObject *picks) {
    Py_ssize_t wanted = gather->reading->target_count, held = 0;
    if (!require(PyList_Check(arrays) && PyList_Size(arrays) == wanted, "expected a list of targets")) return NULL;
    if (!(gather->targets = PyMem_Malloc((size_t)wanted * sizeof(Py_buffer)))) return PyErr_NoMemory();
    for (PyObject *array; held < wanted; held++)
        if (!(array = PyList_GetItem(arrays, held)) || PyObject_GetBuffer(array, &gather->targets[held], PyBUF_WRITABLE))
            break;

    int status = held == wanted ? fill(gather, picks) : -1;
    while (held) PyBuffer_Release(&gather->targets[--held]);
    PyMem_Free(gather->targets);
    PyMem_Free(gather->picks);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

PyObject *store_sample(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    const Reading *reading = require(nargs == 6, "expected targets, a reading, a count, n_step, gamma and beta") ? reading_of(self, args[1]) : NULL;
    if (!reading) return NULL;
    Gather gather = {.store = reading->store, .reading = reading, .count = PyLong_AsSsize_t(args[2]), .n_step = PyLong_AsSsize_t(args[3]),
                     .threads = reading->store->threads, .redraws = true};
    if (!PyErr_Occurred()) gather.gamma = PyFloat_AsDouble(args[4]);
    if (!PyErr_Occurred()) gather.beta = PyFloat_AsDouble(args[5]);
    return PyErr_Occurred() ? NULL : fill_arrays(&gather, args[0], NULL);
}

PyObject *store_gather(PyObject *self, PyObject *args) {
    Gather gather = {.store = (Store *)self};
    PyObject *arrays, *reading, *picks;
    int redraws = false, spare_a_core = false;
    if (!PyArg_ParseTuple(args, "OOYnd|dpp", &arrays, &reading, &picks, &gather.n_step, &gather.gamma, &gather.beta, &redraws, &spare_a_core) ||
        !(gather.reading = reading_of(self, reading)))
        return NULL;
    gather.count = PyByteArray_Size(picks) / (Py_ssize_t)sizeof(Pick);
    gather.redraws = redraws;
    gather.threads = gather.store->threads - spare_a_core;
    return fill_arrays(&gather, arrays, picks);
}
