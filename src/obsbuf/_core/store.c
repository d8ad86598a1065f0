/* The Store object: lays out its block once, so that the other files can trust the geometry. */
#include "store.h"

#include <structmember.h>

enum { LINE = 64, PAGE = 1 << 16, SMALL_PAGE = 1 << 12, LARGE_FIELD = 4096, LOG_SIZE = 1 << 16 };
/* So that little is lost at the end of each. */
enum { LEAST_SEGMENT_FRAMES = 8, LEAST_SEGMENT_BYTES = 32768 - SLACK_BYTES };

PyTypeObject *store_type;

/* Appends `bytes` at a multiple of `alignment`, and returns where they start. */
static ptrdiff_t append(ptrdiff_t *end, ptrdiff_t bytes, ptrdiff_t alignment) {
    ptrdiff_t start = (*end + alignment - 1) / alignment * alignment;
    *end = MIN_OF(start + MIN_OF(bytes, TOO_LARGE), TOO_LARGE);
    return start;
}

static ptrdiff_t alignment_for(ptrdiff_t bytes) { return bytes >= LARGE_FIELD ? LINE : 1; }

static bool is_flag(const Leaf *leaf) { return leaf->dtype == BOOL8 && leaf->bytes == 1; }

static bool is_a_step(const Store *store) {
    const Leaf *leaves = store->plan->leaves;
    Py_ssize_t others = store->plan->leaf_count - terminated_leaf(store) - 2;
    if (store->reward_leaves < 0 || store->reward_leaves > others) return false;
    bool good = is_flag(&leaves[terminated_leaf(store)]) && is_flag(&leaves[terminated_leaf(store) + 1]);
    for (Py_ssize_t i = 0; i < store->obs_leaves; i++) {
        const Leaf *obs = &leaves[i], *next = obs + store->obs_leaves;
        good &= obs->dtype == next->dtype && obs->ndim == next->ndim && !memcmp(obs->shape, next->shape, sizeof obs->shape);
    }
    return good;
}

static bool read_track(Track *track, const Leaf *leaf, PyObject *stack) {
    if (!PyArg_Parse(stack, "(nnn)", &track->axis, &track->depth, &track->codec.pixel) ||
        !require(track->depth == 1 || (track->depth > 1 && leaf->bytes && track->axis >= 0 && track->axis < leaf->ndim &&
                                       leaf->shape[track->axis] % track->depth == 0),
                 "a stack does not fit its leaf"))
        return false;
    if (track->depth == 1) track->axis = 0;
    track->outer = 1;
    for (int i = 0; i < track->axis; i++) track->outer *= leaf->shape[i];
    track->frame_bytes = leaf->bytes / track->depth;
    track->piece_bytes = track->frame_bytes / track->outer;
    track->codec.bytes = track->frame_bytes, track->is_compressed = track->codec.pixel;
    track->stored_bytes = track->is_compressed ? (ptrdiff_t)sizeof(Handle) : track->frame_bytes;
    if (!track->is_compressed) return true;
    if (!require(leaf->ndim && is_a_codec(track->codec), "these frames cannot be compressed")) return false;
    track->segment_frames = LEAST_SEGMENT_BYTES / largest_key(track->codec);
    if (track->segment_frames < LEAST_SEGMENT_FRAMES) track->segment_frames = LEAST_SEGMENT_FRAMES;
    append(&track->segment_bytes, track->segment_frames * largest_key(track->codec) + SLACK_BYTES, 1);
    append(&track->segment_bytes, 0, SMALL_PAGE);
    return true;
}

static bool lay_out_record(Store *store, PyObject *stacks) {
    const Leaf *leaves = store->plan->leaves;
    ptrdiff_t depth = 1, alignment = 4;
    store->stack_bytes = sizeof(Handle); /* `zeros` serves as one too */
    for (Py_ssize_t i = 0; i < store->obs_leaves; i++) {
        Track *track = &store->tracks[i];
        if (!read_track(track, &leaves[i], PyTuple_GetItem(stacks, i))) return false;
        track->frame = append(&store->record_bytes, track->stored_bytes, alignment_for(track->stored_bytes));
        append(&track->entry_bytes, track->stored_bytes + 2 * sizeof(Link), 1);
        append(&track->entry_bytes, 0, alignment_for(track->stored_bytes));
        track->start = append(&store->overflow_bytes, times(track->entry_bytes, 2 * track->depth - 1),
                              alignment_for(track->stored_bytes));
        if (track->depth > depth) depth = track->depth;
        if (leaves[i].bytes > store->stack_bytes) store->stack_bytes = leaves[i].bytes;
        if (leaves[i].bytes >= LARGE_FIELD && !track->is_compressed) alignment = LINE;
        store->compresses |= track->is_compressed;
    }
    for (Track *track = store->tracks; track < store->tracks + store->obs_leaves; track++)
        track->links = append(&store->record_bytes, (track->depth > 1 ? 2 : 1) * sizeof(Link), 1);
    store->first_offset = append(&store->record_bytes, 1, 1);
    for (Py_ssize_t i = 0; i < store->plan->leaf_count; i++) {
        if (i >= terminated_leaf(store))
            store->offsets[i] = append(&store->record_bytes, leaves[i].bytes, alignment_for(leaves[i].bytes));
        if (i >= terminated_leaf(store) && leaves[i].bytes >= LARGE_FIELD) alignment = LINE;
        append(&store->row_bytes, leaves[i].bytes, 1);
    }
    append(&store->record_bytes, 0, alignment);
    append(&store->overflow_bytes, 0, alignment);
    if (!require(store->spare_slots == depth + 1, "the spare slots are not those of the deepest stack")) return false;
    store->slots = store->capacity + store->spare_slots;
    store->all_slots = times(store->slots, store->envs) + slots_of(store, store->envs);
    return true;
}

static bool lay_out_block(Store *store, PyObject *allocate) {
    ptrdiff_t end = sizeof(Common), masses = store->prioritized ? store->all_slots : 0;
    append(&store->lane_bytes, sizeof(Lane) + store->obs_leaves * sizeof(Overflow), 1);
    append(&store->lane_bytes, 0, LINE);
    for (store->log_size = 1; store->log_size < MIN_OF(masses, LOG_SIZE);) store->log_size *= 2;
    ptrdiff_t lanes = append(&end, times(store->lane_bytes, store->envs + 1), LINE);
    ptrdiff_t words = append(&end, times(store->log_size + masses, 8), LINE);
    ptrdiff_t rings = append(&end, times(times(store->slots, store->envs), store->record_bytes), LINE);
    ptrdiff_t last_ring = append(&end, times(slots_of(store, store->envs), store->record_bytes), 1);
    ptrdiff_t overflow = append(&end, times(store->all_slots, store->overflow_bytes), PAGE);
    for (Track *track = store->tracks; track < store->tracks + store->obs_leaves; track++) {
        if (!track->is_compressed) continue;
        ptrdiff_t count = MIN_OF(times(segments_of(store, 0, track), store->envs) + segments_of(store, store->envs, track), TOO_LARGE);
        track->notes = append(&end, times(count, sizeof(Segment)), LINE);
        track->segments = append(&end, count < UINT32_MAX ? times(count, track->segment_bytes) : TOO_LARGE, PAGE);
    }
    if (end == TOO_LARGE) return PyErr_SetString(PyExc_MemoryError, "No machine holds this buffer: lower the capacity."), false;

    PyObject *result = PyObject_CallFunction(allocate, "nnnn", store->record_bytes, last_ring, overflow, end);
    bool good = result && PyArg_Parse(result, "(w*i)", &store->block, &store->fd);
    Py_XDECREF(result);
    if (!good || !require(store->block.len >= end && (uintptr_t)store->block.buf % LINE == 0, "the block does not fit"))
        return false;
    char *start = store->block.buf;
    store->common = (Common *)start;
    /* A step with no mass would send draws to slots that hold none. */
    atomic_compare_exchange_strong(&store->common->max_mass, &(uint32_t){0}, (Mass){.mass = 1}.bits);
    store->lanes = start + lanes;
    store->log = (_Atomic uint64_t *)(start + words);
    store->masses = store->log + store->log_size;
    store->rings = start + rings;
    store->overflow = start + overflow;
    return true;
}

static bool set_up(Store *store, PyObject *stacks, PyObject *allocate) {
    store->obs_leaves = PyTuple_Size(stacks);
    if (!require(is_a_step(store), "the plan is not that of a step") ||
        !require(store->envs > 0 && store->envs < INT32_MAX && store->capacity > 0 && times(store->envs, store->capacity) < TOO_LARGE / 2, "bad sizes"))
        return false;
    store->sums_rewards = true;
    for (Py_ssize_t i = 0; i < store->reward_leaves; i++)
        store->sums_rewards &= store->plan->leaves[terminated_leaf(store) + 2 + i].dtype >= F32;
    store->tracks = PyMem_Calloc((size_t)store->obs_leaves, sizeof(Track));
    store->offsets = PyMem_Calloc((size_t)store->plan->leaf_count, sizeof *store->offsets);
    if (!store->tracks || !store->offsets) return PyErr_NoMemory(), false;
    if (!lay_out_record(store, stacks) || !lay_out_block(store, allocate)) return false;
    store->pending = PyMem_Calloc((size_t)store->envs, sizeof(Pending));
    store->spans = PyMem_Calloc((size_t)store->envs + 1, sizeof(Span));
    store->zeros = PyMem_Calloc(3, (size_t)store->stack_bytes);
    if (!store->pending || !store->spans || !store->zeros) return PyErr_NoMemory(), false;
    store->stacks = store->zeros + store->stack_bytes;
    for (Track *track = store->tracks; track < store->tracks + store->obs_leaves; track++) {
        if (!track->is_compressed) continue;
        track->writers = PyMem_Calloc((size_t)store->envs + 1, sizeof(FrameWriter));
        track->recent = PyMem_Calloc((size_t)times(store->envs + 1, track->depth + 1), (size_t)(MARGIN_BYTES + room_for(track->codec)));
        track->scratch = PyMem_Malloc((size_t)(1 + room_for(track->codec) + SLACK_BYTES));
        if (!track->writers || !track->recent || !track->scratch) return PyErr_NoMemory(), false;
    }
    return true;
}

static PyObject *store_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"plan", "stacks", "reward_leaves", "envs", "capacity", "spare_slots",
                            "drops_reset_rows", "prioritized", "threads", "allocate", NULL};
    Store *store = (Store *)PyType_GenericAlloc(type, 0);
    if (!store) return NULL;
    PyObject *plan, *stacks, *allocate;
    if (PyArg_ParseTupleAndKeywords(args, kwargs, "O!O!nnnnppiO", names, plan_type, &plan, &PyTuple_Type, &stacks,
                                    &store->reward_leaves, &store->envs, &store->capacity, &store->spare_slots,
                                    &store->drops_reset_rows, &store->prioritized, &store->threads,
                                    &allocate)) {
        store->plan = (Plan *)Py_NewRef(plan);
        if (set_up(store, stacks, allocate)) return (PyObject *)store;
    }
    Py_DECREF(store);
    return NULL;
}

static void store_dealloc(PyObject *self) {
    Store *store = (Store *)self;
    PyBuffer_Release(&store->block);
    Py_XDECREF((PyObject *)store->plan);
    free_tree(store->tree);
    free_episodes(store);
    for (Track *track = store->tracks; track && track < store->tracks + store->obs_leaves; track++)
        PyMem_Free(track->writers), PyMem_Free(track->recent), PyMem_Free(track->scratch);
    PyMem_Free(store->tracks);
    PyMem_Free(store->offsets);
    PyMem_Free(store->pending);
    PyMem_Free(store->spans);
    PyMem_Free(store->zeros);
    free_object(self);
}

static Py_ssize_t store_length(PyObject *self) { return (Py_ssize_t)look_at_lanes((Store *)self, 1); }

static PyObject *store_lane(PyObject *self, PyObject *number) {
    Store *store = (Store *)self;
    Py_ssize_t lane = PyLong_AsSsize_t(number);
    if (!require(lane >= 0 && lane <= store->envs, "no such lane")) return NULL;
    const Lane *head = lane_of(store, lane);
    unsigned long long count = count_of(store, lane);
    return Py_BuildValue("KNN", count, PyBool_FromLong(head->ended), PyBool_FromLong(head->cut || head->floor == count));
}

static PyObject *store_grown_bytes(PyObject *self, PyObject *unused) {
    const Store *store = (Store *)self;
    Py_ssize_t bytes = 0;
    for (ptrdiff_t lane = 0; lane <= store->envs; lane++)
        for (const Track *track = store->tracks; track < store->tracks + store->obs_leaves; track++)
            bytes += lane_of(store, lane)->overflows[track - store->tracks].now.used * track->entry_bytes +
                     (track->is_compressed ? compressed_bytes(store, lane, track) : 0);
    return PyLong_FromSsize_t(bytes);
}

static PyObject *store_spans(PyObject *self, PyObject *unused) {
    Store *store = (Store *)self;
    look_at_lanes(store, 1);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, 16 * (store->envs + 1));
    for (ptrdiff_t lane = 0; bytes && lane <= store->envs; lane++)
        memcpy(PyBytes_AsString(bytes) + 16 * lane, (uint64_t[]){store->spans[lane].oldest, store->spans[lane].count}, 16);
    return bytes;
}

static PyObject *store_set_lane(PyObject *self, PyObject *args) {
    Store *store = (Store *)self;
    Py_ssize_t lane;
    long long start;
    int ended, cut;
    if (!PyArg_ParseTuple(args, "nLpp", &lane, &start, &ended, &cut) ||
        !require(lane >= 0 && lane <= store->envs && start >= 0 && start < INT64_MAX / 2 / (store->envs + 1), "no such lane or step"))
        return NULL;
    Lane *head = lane_of(store, lane);
    if (!head->count) head->count = head->floor = head->origin = (uint64_t)start;
    head->ended = ended;
    head->cut = cut;
    Py_RETURN_NONE;
}

static PyObject *store_clear(PyObject *self, PyObject *unused) {
    Store *store = (Store *)self;
    for (ptrdiff_t lane = 0; lane <= store->envs; lane++) atomic_store(&lane_of(store, lane)->floor, count_of(store, lane));
    Py_RETURN_NONE;
}

static PyObject *store_enlist(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(atomic_fetch_add(&((Store *)self)->common->readers, 1));
}

static PyObject *store_lend(PyObject *self, PyObject *lends) {
    Common *common = ((Store *)self)->common;
    if (lends == Py_True) common->lent = true;
    return PyBool_FromLong(common->lent);
}

static PyObject *get_max_mass(PyObject *self, void *unused) {
    return PyFloat_FromDouble((Mass){atomic_load(&((Store *)self)->common->max_mass)}.mass);
}

static int set_max_mass(PyObject *self, PyObject *value, void *unused) {
    float mass;
    if (!require(value, "expected a mass") || !PyArg_Parse(value, "f", &mass) ||
        !require(mass >= FLT_MIN && mass <= FLT_MAX, "expected a mass"))
        return -1;
    atomic_store(&((Store *)self)->common->max_mass, (Mass){.mass = mass}.bits);
    return 0;
}

static PyMethodDef methods[] = {{"add", (PyCFunction)(void (*)(void))store_add, METH_FASTCALL, NULL},
                                {"sample", (PyCFunction)(void (*)(void))store_sample, METH_FASTCALL, NULL},
                                {"extend", store_extend, METH_VARARGS, NULL},
                                {"export", store_export, METH_VARARGS, NULL},
                                {"import_", store_import, METH_VARARGS, NULL},
                                {"grown_bytes", store_grown_bytes, METH_NOARGS, NULL},
                                {"draw", store_draw, METH_VARARGS, NULL},
                                {"find", store_find, METH_VARARGS, NULL},
                                {"gather", store_gather, METH_VARARGS, NULL},
                                {"prioritize", store_prioritize, METH_VARARGS, NULL},
                                {"spans", store_spans, METH_NOARGS, NULL},
                                {"lane", store_lane, METH_O, NULL},
                                {"set_lane", store_set_lane, METH_VARARGS, NULL},
                                {"mass", store_mass, METH_O, NULL},
                                {"extent", store_extent, METH_VARARGS, NULL},
                                {"update", store_update, METH_VARARGS, NULL},
                                {"clear", store_clear, METH_NOARGS, NULL},
                                {"lend", store_lend, METH_O, NULL},
                                {"enlist", store_enlist, METH_NOARGS, NULL},
                                {0}};
static PyMemberDef members[] = {{"random", T_ULONGLONG, offsetof(Store, random), 0, NULL},
                                {"allowance", T_PYSSIZET, offsetof(Store, allowance), 0, NULL},
                                {"redraws", T_PYSSIZET, offsetof(Store, redraws), READONLY, NULL},
                                {0}};
static PyGetSetDef properties[] = {{"max_mass", get_max_mass, set_max_mass, NULL, NULL}, {0}};
static PyType_Slot slots[] = {{Py_tp_new, store_new},   {Py_tp_dealloc, store_dealloc}, {Py_tp_methods, methods},
                              {Py_tp_members, members}, {Py_tp_getset, properties},     {Py_sq_length, store_length},
                              {0}};
PyType_Spec store_spec = {"obsbuf._core.native.Store", sizeof(Store), 0, Py_TPFLAGS_DEFAULT, slots};
