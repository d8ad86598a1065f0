/* Steps by their indices: to read them, to measure their episodes, and to write back to them. */
#include "reading.h"

/* Fills in a pick, from `spans`. False if the index is not that of a step that they hold. */
INLINE bool find_step(const Store *store, const Py_buffer *indices, ptrdiff_t i, Pick *pick) {
    uint64_t index, lanes = (uint64_t)store->envs + 1;
    memcpy(&index, (const char *)indices->buf + 8 * i, sizeof index);
    const Span *span = &store->spans[index % lanes];
    *pick = (Pick){.step = index / lanes, .lane = (int32_t)(index % lanes)};
    if (pick->step < span->oldest || pick->step >= span->count) return false;
    *pick = pick_at(store, pick->lane, pick->step, 1);
    return true;
}

INLINE bool was_added(const Store *store, const Pick *pick) { return pick->step < store->spans[pick->lane].count; }

static bool find_picks(const Reading *reading, const Py_buffer *indices, bool any_age, Pick *picks) {
    const Store *store = reading->store;
    for (ptrdiff_t i = 0; i < indices->len / 8; i++) {
        Pick *pick = &picks[i];
        if (!find_step(store, indices, i, pick)) {
            if (!any_age || !was_added(store, pick)) return false;
            pick->slot = slot_of(store, pick->lane, pick->step);
        } else if (reading->in_episode) {
            bound_pick(pick, episode_of(store, pick->lane, pick->step), reading->look_back);
        }
        pick->mass = store->prioritized ? mass_at(store, place_of(store, pick->lane, pick->slot)) : 1;
    }
    return true;
}

PyObject *store_find(PyObject *self, PyObject *args) {
    Store *store = (Store *)self;
    PyObject *object, *bytes = NULL;
    Py_buffer indices;
    int any_age;
    Pick *picks;
    if (!PyArg_ParseTuple(args, "Oy*p", &object, &indices, &any_age)) return NULL;
    const Reading *reading = reading_of(self, object);
    if (reading && (bytes = new_picks(indices.len / 8, &picks))) {
        look_at_lanes(store, 1);
        if (reading->in_episode && !follow_episodes(store)) Py_CLEAR(bytes);
        else if (!find_picks(reading, &indices, any_age, picks)) Py_DECREF(bytes), bytes = Py_NewRef(Py_None);
    }
    PyBuffer_Release(&indices);
    return bytes;
}

PyObject *store_extent(PyObject *self, PyObject *args) {
    Store *store = (Store *)self;
    Py_buffer indices, before, after;
    if (!PyArg_ParseTuple(args, "y*w*w*", &indices, &before, &after)) return NULL;
    look_at_lanes(store, 1);
    bool good = require(before.len == indices.len && after.len == indices.len, "expected a place for each index") && follow_episodes(store);
    ptrdiff_t i = 0;
    for (Pick pick; good && i < indices.len / 8 && find_step(store, &indices, i, &pick); i++) {
        bound_pick(&pick, episode_of(store, pick.lane, pick.step), PTRDIFF_MAX);
        memcpy((char *)before.buf + 8 * i, &pick.before, 8);
        memcpy((char *)after.buf + 8 * i, &pick.after, 8);
    }
    PyObject *result = good ? PyBool_FromLong(i == indices.len / 8) : NULL;
    PyBuffer_Release(&indices), PyBuffer_Release(&before), PyBuffer_Release(&after);
    return result;
}

/* Keeps the GIL throughout, so a gather in this process sees all of it or none; see `updates`. */
static bool write_back(Store *store, const Py_buffer *indices, const char *mask, const ptrdiff_t *leaves, const Py_buffer *values, ptrdiff_t count) {
    Pick pick;
    look_at_lanes(store, 1);
    for (ptrdiff_t i = 0; i < indices->len / 8; i++)
        if (mask[i] && !find_step(store, indices, i, &pick) && !was_added(store, &pick)) return false;
    store->updates++;
    for (ptrdiff_t i = 0; i < indices->len / 8; i++) {
        if (!mask[i] || !find_step(store, indices, i, &pick)) continue;
        for (ptrdiff_t n = 0; n < count; n++) {
            ptrdiff_t bytes = store->plan->leaves[leaves[n]].bytes;
            if (bytes) memmove(record_at(store, pick.lane, pick.slot) + store->offsets[leaves[n]], (const char *)values[n].buf + i * bytes, (size_t)bytes);
        }
    }
    return true;
}

PyObject *store_update(PyObject *self, PyObject *args) {
    Store *store = (Store *)self;
    Py_buffer indices, mask;
    PyObject *columns;
    if (!PyArg_ParseTuple(args, "y*y*O!", &indices, &mask, &PyTuple_Type, &columns)) return NULL;
    Py_ssize_t count = PyTuple_Size(columns);
    ptrdiff_t *leaves = PyMem_Calloc((size_t)count, sizeof *leaves);
    Py_buffer *values = PyMem_Calloc((size_t)count, sizeof *values);
    bool good = leaves && values ? require(mask.len == indices.len / 8, "expected a flag for each index") : (PyErr_NoMemory(), false);
    for (Py_ssize_t n = 0; good && n < count; n++)
        good = PyArg_Parse(PyTuple_GetItem(columns, n), "(ny*)", &leaves[n], &values[n]) &&
               require(leaves[n] >= terminated_leaf(store) + 2 && leaves[n] < store->plan->leaf_count &&
                           values[n].len == times(mask.len, store->plan->leaves[leaves[n]].bytes),
                       "the values are not those of a column");
    PyObject *result = good ? PyBool_FromLong(write_back(store, &indices, mask.buf, leaves, values, count)) : NULL;
    for (Py_ssize_t n = 0; values && n < count; n++) PyBuffer_Release(&values[n]);
    PyMem_Free(leaves), PyMem_Free(values);
    PyBuffer_Release(&indices), PyBuffer_Release(&mask);
    return result;
}
