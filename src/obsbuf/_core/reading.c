/* The Reading object: checks a description once, so that draw.c and gather.c can trust it. */
#include "reading.h"

PyTypeObject *reading_type;

static const struct { const char *name; ptrdiff_t bytes; } KINDS[COLUMN_KINDS] = {
    [FIELD] = {"field", 0},   [FIRST] = {"first", 1}, [DISCOUNT] = {"discount", 4}, [INDEX] = {"index", 8},
    [WEIGHT] = {"weight", 4}, [MASS] = {"mass", 4},   [MASK] = {"mask", 1}};

static bool read_column(const Store *store, Column *column, PyObject *description) {
    const char *name;
    ptrdiff_t leaf, flags = terminated_leaf(store);
    if (!PyArg_Parse(description, "(snn)", &name, &leaf, &column->target)) return false;
    ColumnKind kind = FIELD;
    while (kind < COLUMN_KINDS && strcmp(name, KINDS[kind].name)) kind++;
    ptrdiff_t leaves = kind == FIELD ? store->plan->leaf_count : 1;
    if (!require(kind < COLUMN_KINDS && leaf >= 0 && leaf < leaves, "no such column")) return false;

    column->bytes = kind == FIELD ? store->plan->leaves[leaf].bytes : KINDS[kind].bytes;
    if (kind == FIELD && leaf < flags + 2 + store->reward_leaves)
        kind = leaf < store->obs_leaves ? OBS : leaf < flags ? NEXT_OBS : leaf < flags + 2 ? END_FLAG : REWARD;
    column->kind = kind, column->leaf = kind == NEXT_OBS ? leaf - store->obs_leaves : leaf, column->twin = -1;
    return true;
}

static void cover(Window *window, ptrdiff_t start, ptrdiff_t bytes) {
    window->low = MIN_OF(window->low, start);
    if (start + bytes > window->high) window->high = start + bytes;
}

static void note_needs(const Store *store, Window *window, const Column *column) {
    ColumnKind kind = column->kind;
    bool is_next = kind == NEXT_OBS;
    if (kind == OBS || is_next) cover(window, is_next * store->record_bytes + store->tracks[column->leaf].frame, store->tracks[column->leaf].stored_bytes);
    if (kind == OBS) cover(window, store->tracks[column->leaf].links, sizeof(Link));
    if (kind >= END_FLAG && kind <= FIELD) cover(window, store->offsets[column->leaf], column->bytes);
    if (kind == FIRST || kind == DISCOUNT) cover(window, store->first_offset, 2); /* `terminated` follows */
    window->only_records &= kind == FIELD || kind == FIRST || kind == MASK;
    window->reads_obs |= kind == OBS || kind == NEXT_OBS;
    window->reads_end |= is_next || kind == END_FLAG || kind == REWARD || kind == DISCOUNT;
}

/* The two sides of a stack are copied together, as most of their frames are the same. */
static void pair_stacks(const Store *store, Window *window) {
    Column *end = window->columns + window->count;
    for (Column *obs = window->columns; obs < end; obs++)
        for (Column *next = obs; obs->kind == OBS && is_walked(&store->tracks[obs->leaf]) && obs->twin < 0 && next < end; next++)
            if (next->kind == NEXT_OBS && next->leaf == obs->leaf && next->twin < 0) obs->twin = next->target, next->twin = obs->target;
}

static bool read_window(Reading *reading, Window *window, PyObject *description) {
    const char *offsets;
    Py_ssize_t bytes;
    PyObject *columns;
    if (!PyArg_Parse(description, "(y#pO!)", &offsets, &bytes, &window->is_return, &PyTuple_Type, &columns) ||
        !require(bytes >= 8, "expected offsets"))
        return false;
    window->width = bytes / 8, window->count = PyTuple_Size(columns), window->low = PTRDIFF_MAX;
    window->offsets = PyMem_Malloc((size_t)bytes);
    window->distances = PyMem_Calloc((size_t)window->width, sizeof *window->distances);
    window->columns = PyMem_Calloc((size_t)window->count, sizeof(Column));
    if (!window->offsets || !window->distances || !window->columns) return PyErr_NoMemory(), false;
    memcpy(window->offsets, offsets, (size_t)bytes);
    for (ptrdiff_t k = 0; k < window->width; k++) {
        int64_t offset = window->offsets[k];
        window->least = MIN_OF(window->least, offset), window->most = offset > window->most ? offset : window->most;
        if (offset > -reading->store->all_slots && offset < reading->store->all_slots) window->distances[k] = offset * reading->store->record_bytes;
    }
    if (window->least < -reading->look_back) reading->look_back = window->least < -TOO_LARGE ? TOO_LARGE : -window->least;
    window->only_records = true;

    for (ptrdiff_t i = 0; i < window->count; i++) {
        Column *column = &window->columns[i];
        if (!read_column(reading->store, column, PyTuple_GetItem(columns, i))) return false;
        note_needs(reading->store, window, column);
        reading->row_bytes = MIN_OF(reading->row_bytes + times(column->bytes, window->width), TOO_LARGE);
    }
    window->low = MIN_OF(window->low, window->high);
    reading->target_count += window->count;
    pair_stacks(reading->store, window);
    return true;
}

static bool read_windows(Reading *reading, PyObject *windows) {
    const Fit *fit = &reading->fit;
    if (!require(fit->before >= 0 && fit->after >= 0 && fit->length > 0, "bad fit")) return false;
    if (!(reading->windows = PyMem_Calloc((size_t)PyTuple_Size(windows), sizeof(Window)))) return PyErr_NoMemory(), false;
    reading->window_count = PyTuple_Size(windows);
    for (ptrdiff_t i = 0; i < reading->window_count; i++)
        if (!read_window(reading, &reading->windows[i], PyTuple_GetItem(windows, i))) return false;
    for (const Window *window = reading->windows; window < reading->windows + reading->window_count; window++)
        for (const Column *column = window->columns; column < window->columns + window->count; column++)
            if (!require(column->target >= 0 && column->target < reading->target_count, "no such target")) return false;
    reading->in_episode |= fit->before || fit->after || fit->from_start;
    return require(!reading->in_episode || fit->length == 1, "a sequence is not bound by episodes");
}

static PyObject *reading_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"store", "windows", "in_episode", "before", "after", "length", "from_start", NULL};
    Reading *reading = (Reading *)PyType_GenericAlloc(type, 0);
    if (!reading) return NULL;
    PyObject *store, *windows;
    int in_episode;
    Fit *fit = &reading->fit;
    if (PyArg_ParseTupleAndKeywords(args, kwargs, "O!O!pnnnp", names, store_type, &store, &PyTuple_Type, &windows, &in_episode,
                                    &fit->before, &fit->after, &fit->length, &fit->from_start)) {
        reading->store = (Store *)Py_NewRef(store), reading->in_episode = in_episode;
        if (read_windows(reading, windows)) return (PyObject *)reading;
    }
    Py_DECREF(reading);
    return NULL;
}

static void reading_dealloc(PyObject *self) {
    Reading *reading = (Reading *)self;
    for (ptrdiff_t i = 0; i < reading->window_count; i++)
        PyMem_Free(reading->windows[i].offsets), PyMem_Free(reading->windows[i].distances), PyMem_Free(reading->windows[i].columns);
    PyMem_Free(reading->windows);
    Py_XDECREF((PyObject *)reading->store);
    free_object(self);
}

const Reading *reading_of(PyObject *store, PyObject *object) {
    bool good = Py_TYPE(object) == reading_type && ((Reading *)object)->store == (Store *)store;
    return require(good, "expected a reading of this store") ? (Reading *)object : NULL;
}

static PyType_Slot slots[] = {{Py_tp_new, reading_new}, {Py_tp_dealloc, reading_dealloc}, {0}};
PyType_Spec reading_spec = {"obsbuf._core.native.Reading", sizeof(Reading), 0, Py_TPFLAGS_DEFAULT, slots};
