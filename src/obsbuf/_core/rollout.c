/* What a rollout needs: advantages, and rows taken from its columns. */
#include "binding.h"

/* Contiguous buffers for the items of a list. Call `let_go` afterwards, whatever this returns. */
typedef struct {
    Py_buffer *views;
    Py_ssize_t count;
} Held;

static bool hold(Held *held, PyObject *list, int flags) {
    Py_ssize_t wanted = PyList_Size(list);
    if (!(held->views = PyMem_Calloc((size_t)wanted, sizeof(Py_buffer)))) return PyErr_NoMemory(), false;
    for (PyObject *item; held->count < wanted; held->count++)
        if (!(item = PyList_GetItem(list, held->count)) ||
            PyObject_GetBuffer(item, &held->views[held->count], flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT))
            return false;
    return true;
}

static void let_go(Held *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
    PyMem_Free(held->views);
}

static bool is_array_of(const Py_buffer *view, Dtype dtype, ptrdiff_t count) {
    Cast format;
    return read_format(view, &format) && format.from == dtype && !format.swapped &&
           view->len / view->itemsize == count && (uintptr_t)view->buf % (uintptr_t)view->itemsize == 0;
}

enum { ADVANTAGE, RETURNS, OUTPUTS };
enum { REWARD, VALUE, FINAL_VALUE, TERMINATED, TRUNCATED, MASK, LAST_VALUE, INPUTS };

/* What lies past an episode's end is left out, not multiplied by 0, so a NaN there stays there.
   A step has `width` floats of each kind and the rollout `count`; the `components` of a row share its flags. */
INLINE void estimate(const Py_buffer *out, const Py_buffer *in, ptrdiff_t width, ptrdiff_t count, ptrdiff_t components,
                     float gamma, float decay) {
    float *advantage = out[ADVANTAGE].buf, *returns = out[RETURNS].buf;
    const float *reward = in[REWARD].buf, *value = in[VALUE].buf, *final_value = in[FINAL_VALUE].buf;
    const float *last_value = in[LAST_VALUE].buf;
    const char *terminated = in[TERMINATED].buf, *truncated = in[TRUNCATED].buf, *mask = in[MASK].buf;
    for (ptrdiff_t i = count - 1, last_step = count - width; i >= 0; i--) {
        ptrdiff_t row = i / components;
        float next_value = i < last_step ? value[i + width] : last_value[i - last_step];
        float later = i < last_step ? advantage[i + width] : 0;
        if (terminated[row] | truncated[row]) next_value = terminated[row] ? 0 : final_value[i], later = 0;
        float delta = reward[i] + gamma * next_value - value[i];
        advantage[i] = mask[row] ? delta + decay * later : 0;
        returns[i] = advantage[i] + value[i];
    }
}

static bool estimate_checked(const Held *out, const Held *in, float gamma, float decay) {
    if (!require(out->count == OUTPUTS && in->count == INPUTS, "expected 2 outputs and 7 inputs")) return false;
    ptrdiff_t width = in->views[LAST_VALUE].len / 4, count = in->views[REWARD].len / 4, rows = in->views[MASK].len;
    ptrdiff_t components = rows ? count / rows : 1;
    bool good = width && components && count == rows * components && count % width == 0 && width % components == 0 &&
                is_array_of(&in->views[LAST_VALUE], F32, width);
    for (int i = 0; i < OUTPUTS; i++) good &= is_array_of(&out->views[i], F32, count);
    for (int i = 0; i < LAST_VALUE; i++) good &= i < TERMINATED ? is_array_of(&in->views[i], F32, count) : is_array_of(&in->views[i], BOOL8, rows);
    if (!require(good, "the arrays do not hold one rollout")) return false;
    PyThreadState *state = release_gil_for(4 * count);
    if (components == 1) estimate(out->views, in->views, width, count, 1, gamma, decay); /* with no division */
    else estimate(out->views, in->views, width, count, components, gamma, decay);
    restore_gil(state);
    return true;
}

static PyObject *gae(PyObject *module, PyObject *args) {
    PyObject *outputs, *inputs;
    float gamma, decay;
    if (!PyArg_ParseTuple(args, "O!O!ff", &PyList_Type, &outputs, &PyList_Type, &inputs, &gamma, &decay)) return NULL;
    Held out = {0}, in = {0};
    bool done = hold(&out, outputs, PyBUF_WRITABLE) && hold(&in, inputs, 0) && estimate_checked(&out, &in, gamma, decay);
    let_go(&out);
    let_go(&in);
    return done ? Py_NewRef(Py_None) : NULL;
}

typedef struct {
    const Held *targets, *columns;
    const int64_t *rows;
    ptrdiff_t count, rows_per_task;
    bool streamed;
} Take;

#define EACH_ROW(copy, bytes) \
    for (ptrdiff_t i = first; i < end; i++) copy(out + i * bytes, in + take->rows[i] * bytes, (size_t)bytes)

static void take_task(void *context, ptrdiff_t task) {
    const Take *take = context;
    ptrdiff_t first = task * take->rows_per_task, end = MIN_OF(first + take->rows_per_task, take->count);
    for (Py_ssize_t leaf = 0; leaf < take->targets->count; leaf++) {
        char *out = take->targets->views[leaf].buf;
        const char *in = take->columns->views[leaf].buf;
        ptrdiff_t bytes = take->targets->views[leaf].len / take->count;
        if (bytes == 1) EACH_ROW(memcpy, 1); /* a constant size is one move, and no call */
        else if (bytes == 4) EACH_ROW(memcpy, 4);
        else if (bytes == 8) EACH_ROW(memcpy, 8);
        else if (take->streamed && bytes >= STREAMED_FIELD) EACH_ROW(kernels.stream, bytes);
        else if (bytes) EACH_ROW(memcpy, bytes);
    }
}

static bool take_checked(const Held *targets, const Held *columns, const Py_buffer *rows, int threads) {
    Take take = {.targets = targets, .columns = columns, .rows = rows->buf, .count = rows->len / 8};
    if (!require(take.count && is_array_of(rows, I64, take.count) && targets->count == columns->count,
                 "expected int64 rows, and a target for each column"))
        return false;
    uint64_t highest = 0; /* a negative row reads as a very high one */
    for (ptrdiff_t i = 0; i < take.count; i++)
        if ((uint64_t)take.rows[i] > highest) highest = (uint64_t)take.rows[i];
    ptrdiff_t total = 0;
    for (Py_ssize_t i = 0; i < targets->count; i++) {
        ptrdiff_t size = targets->views[i].len, bytes = size / take.count;
        if (!require(size % take.count == 0 && (!bytes || highest < (uint64_t)(columns->views[i].len / bytes)),
                     "a row lies outside its column"))
            return false;
        total += size;
    }
    take.rows_per_task = TASK_BYTES / (total / take.count + 1) + 1;
    take.streamed = total >= STREAMED_BATCH;
    PyThreadState *state = release_gil_for(total);
    run_parallel(take_task, &take, (take.count - 1) / take.rows_per_task + 1, (int)MIN_OF(threads, total / BYTES_PER_THREAD));
    restore_gil(state);
    return true;
}

static PyObject *take_rows(PyObject *module, PyObject *args) {
    PyObject *outputs, *inputs, *numbers;
    Py_buffer rows;
    int threads;
    if (!PyArg_ParseTuple(args, "O!O!Oi", &PyList_Type, &outputs, &PyList_Type, &inputs, &numbers, &threads) ||
        PyObject_GetBuffer(numbers, &rows, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT))
        return NULL;
    Held out = {0}, in = {0};
    bool done = hold(&out, outputs, PyBUF_WRITABLE) && hold(&in, inputs, 0) && take_checked(&out, &in, &rows, threads);
    let_go(&out);
    let_go(&in);
    PyBuffer_Release(&rows);
    return done ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef rollout_functions[] = {{"gae", gae, METH_VARARGS, NULL}, {"take_rows", take_rows, METH_VARARGS, NULL}, {0}};
