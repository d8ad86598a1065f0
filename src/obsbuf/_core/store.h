/* The replay store. docs/architecture.md draws it.

   Each lane is a ring of `capacity + 2` slots and a count of published steps that never resets.
   A slot is one record: a frame (an observation), a link, and the other fields. Step t owns the
   link and fields of slot t, and the frame of slot t + 1, which is its `next_obs`. Link 0 says that
   its `obs` is the frame of slot t, so that the whole transition is one run of bytes; any other
   link numbers the lane's overflow entry that holds it. Of the two extra slots, one has the newest
   `next_obs`, and the other is the spare that the writer fills before it publishes.

   A lane has one writer at a time. Readers take no lock and leave no trace: they copy a step, then
   look at the count again and discard the copy if the step was evicted meanwhile. All state that a
   reader needs is in the three buffers, and none of it is a pointer. */
#pragma once
#include <stdatomic.h>

#include "binding.h"

typedef uint32_t Link;

typedef struct {
    _Alignas(64) _Atomic uint64_t count;
    /* The rest belongs to the writer. */
    Link entries; /* overflow entries ever used */
    Link free;    /* the first unused one; each links to the next */
    bool ended;   /* the last row given was the end of an episode */
    uint8_t breaks, reset_rows; /* evidence for the two warnings */
} Lane;

/* What an `add` has prepared for one row of its arguments. */
typedef struct {
    ptrdiff_t lane;
    char *record, *following;
    bool shared;
    Link link;
} Pending;

typedef struct {
    PyObject_HEAD
    /* Leaves: `obs_leaves` of obs, as many of next_obs, terminated, truncated, reward, the rest. */
    Plan *plan;
    Py_ssize_t obs_leaves, *offsets;
    Py_ssize_t link_offset, entry_bytes, record_bytes, lanes, capacity;
    Py_buffer heads, ring, overflow;
    int drops_reset_rows, threads;
    float gamma;
    uint64_t random;
    Py_ssize_t entries, granted; /* overflow entries in use over all lanes, and the most allowed */
    Pending *pending;
    Py_ssize_t rows; /* of the `add` in progress */
} Store;

INLINE Lane *lane_of(const Store *store, ptrdiff_t lane) { return (Lane *)store->heads.buf + lane; }
INLINE ptrdiff_t slots_of(const Store *store) { return store->capacity + 2; }
INLINE ptrdiff_t slot_of(const Store *store, uint64_t step) { return (ptrdiff_t)(step % (uint64_t)slots_of(store)); }
INLINE ptrdiff_t slot_after(const Store *store, ptrdiff_t slot) { return slot + 1 < slots_of(store) ? slot + 1 : 0; }
INLINE ptrdiff_t terminated_leaf(const Store *store) { return 2 * store->obs_leaves; }

INLINE char *record_at(const Store *store, ptrdiff_t lane, ptrdiff_t slot) {
    return (char *)store->ring.buf + (lane * slots_of(store) + slot) * store->record_bytes;
}

/* Lanes interleave, so the pages in use stay together at the start. A link that was read during an
   overwrite can be anything, and is clamped. */
INLINE char *entry_at(const Store *store, ptrdiff_t lane, Link link) {
    ptrdiff_t entry = MIN_OF((ptrdiff_t)(link - 1), store->capacity);
    return (char *)store->overflow.buf + (entry * store->lanes + lane) * store->entry_bytes;
}

INLINE Link link_in(const Store *store, const char *record_or_entry) {
    Link link;
    memcpy(&link, record_or_entry + store->link_offset, sizeof link);
    return link;
}

/* The results of `add`, mirrored in _buffers/storage.py. Negative ones changed nothing. */
enum { REFUSED = -2, NEEDS_MEMORY = -1, ADDED = 0, KEEPS_BREAKING = 1, LOOKS_NEXT_STEP = 2 };

PyObject *store_add(PyObject *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *store_draw(PyObject *self, PyObject *count);
PyObject *store_gather(PyObject *self, PyObject *args);
PyObject *store_sample(PyObject *self, PyObject *targets);
