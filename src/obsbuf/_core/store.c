/* The Store object: checks its geometry once, so that add.c and gather.c can trust it. */
#include "store.h"

#include <structmember.h>

static bool is_flag(const Leaf *leaf) { return leaf->dtype == BOOL8 && leaf->bytes == 1; }

static bool spans(const Py_buffer *buffer, Py_ssize_t lanes, Py_ssize_t each, Py_ssize_t bytes) {
    return buffer->len / lanes / each >= bytes;
}

static bool read_offsets(Store *store, PyObject *offsets) {
    for (Py_ssize_t i = 0; i < store->plan->leaf_count; i++) {
        Py_ssize_t offset = store->offsets[i] = PyLong_AsSsize_t(PyTuple_GetItem(offsets, i));
        if (PyErr_Occurred()) return false;
        bool in_frame = i < terminated_leaf(store);
        Py_ssize_t start = in_frame ? 0 : store->link_offset + (Py_ssize_t)sizeof(Link);
        Py_ssize_t end = in_frame ? store->link_offset : store->record_bytes;
        if (!require(offset >= start && store->plan->leaves[i].bytes <= end - offset, "a field leaves its record"))
            return false;
    }
    return true;
}

static bool set_up(Store *store, PyObject *offsets) {
    Py_ssize_t leaves = store->plan->leaf_count;
    if (!require(store->obs_leaves >= 0 && store->obs_leaves < leaves && terminated_leaf(store) + 3 <= leaves &&
                     is_flag(&store->plan->leaves[terminated_leaf(store)]) &&
                     is_flag(&store->plan->leaves[terminated_leaf(store) + 1]) && PyTuple_Size(offsets) == leaves,
                 "the plan is not that of a step") ||
        !require(store->lanes > 0 && store->capacity > 0 && store->capacity < INT32_MAX &&
                     store->link_offset >= 0 && store->entry_bytes > store->link_offset &&
                     store->entry_bytes - store->link_offset >= (Py_ssize_t)sizeof(Link) &&
                     store->record_bytes >= store->entry_bytes,
                 "bad sizes") ||
        !require((uintptr_t)store->heads.buf % _Alignof(Lane) == 0 &&
                     spans(&store->heads, store->lanes, 1, sizeof(Lane)) &&
                     spans(&store->ring, store->lanes, slots_of(store), store->record_bytes) &&
                     spans(&store->overflow, store->lanes, store->capacity + 1, store->entry_bytes),
                 "a buffer is too small"))
        return false;
    store->offsets = PyMem_Calloc((size_t)leaves, sizeof *store->offsets);
    store->pending = PyMem_Calloc((size_t)store->lanes, sizeof *store->pending);
    if (!store->offsets || !store->pending) return PyErr_NoMemory(), false;
    return read_offsets(store, offsets);
}

static PyObject *store_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"plan", "obs_leaves", "offsets", "link_offset", "entry_bytes", "record_bytes",
                            "lanes", "capacity", "heads", "ring", "overflow", "drops_reset_rows",
                            "threads", "gamma", "seed", NULL};
    Store *store = (Store *)PyType_GenericAlloc(type, 0);
    if (!store) return NULL;
    PyObject *plan, *offsets;
    unsigned long long seed;
    if (PyArg_ParseTupleAndKeywords(args, kwargs, "O!nO!nnnnnw*w*w*pifK", names, plan_type, &plan,
                                    &store->obs_leaves, &PyTuple_Type, &offsets, &store->link_offset,
                                    &store->entry_bytes, &store->record_bytes, &store->lanes, &store->capacity,
                                    &store->heads, &store->ring, &store->overflow, &store->drops_reset_rows,
                                    &store->threads, &store->gamma, &seed)) {
        store->plan = (Plan *)Py_NewRef(plan);
        store->random = seed;
        if (set_up(store, offsets)) return (PyObject *)store;
    }
    Py_DECREF(store);
    return NULL;
}

static void store_dealloc(PyObject *self) {
    Store *store = (Store *)self;
    PyBuffer_Release(&store->heads);
    PyBuffer_Release(&store->ring);
    PyBuffer_Release(&store->overflow);
    Py_XDECREF((PyObject *)store->plan);
    PyMem_Free(store->offsets);
    PyMem_Free(store->pending);
    free_object(self);
}

static Py_ssize_t store_length(PyObject *self) {
    const Store *store = (Store *)self;
    uint64_t total = 0;
    for (ptrdiff_t lane = 0; lane < store->lanes; lane++) {
        uint64_t count = atomic_load_explicit(&lane_of(store, lane)->count, memory_order_acquire);
        total += MIN_OF(count, (uint64_t)store->capacity);
    }
    return (Py_ssize_t)total;
}

static PyMethodDef methods[] = {{"add", (PyCFunction)(void (*)(void))store_add, METH_FASTCALL, NULL},
                                {"sample", store_sample, METH_O, NULL},
                                {"draw", store_draw, METH_O, NULL},
                                {"gather", store_gather, METH_VARARGS, NULL},
                                {0}};
static PyMemberDef members[] = {{"entries", T_PYSSIZET, offsetof(Store, entries), READONLY, NULL},
                                {"granted", T_PYSSIZET, offsetof(Store, granted), 0, NULL},
                                {0}};
static PyType_Slot slots[] = {{Py_tp_new, store_new},   {Py_tp_dealloc, store_dealloc}, {Py_tp_methods, methods},
                              {Py_tp_members, members}, {Py_sq_length, store_length},   {0}};
PyType_Spec store_spec = {"obsbuf._core.native.Store", sizeof(Store), 0, Py_TPFLAGS_DEFAULT, slots};
