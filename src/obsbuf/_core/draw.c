/* Chooses the rows of a batch. All of it keeps the GIL, which guards the generator and `spans`. */
#include "store.h"

static uint64_t steps_held(Store *store, ptrdiff_t lane) {
    uint64_t floor = atomic_load(&lane_of(store, lane)->floor), count = store->spans[lane].count = count_of(store, lane);
    return MIN_OF(count - floor, (uint64_t)capacity_of(store, lane));
}

/* The last lane takes up to one env's share of the capacity from the others, and beyond that what
   they have not filled. Limits only shrink as counts grow, so an evicted step never comes back. */
uint64_t look_at_lanes(Store *store, uint64_t length) {
    uint64_t envs = (uint64_t)store->envs, room = envs * (uint64_t)store->capacity, total = 0;
    uint64_t extended = steps_held(store, store->envs), for_envs = room - MIN_OF(extended, room / (envs + 1));
    uint64_t each = for_envs / envs, larger = for_envs % envs;
    for (ptrdiff_t lane = 0; lane <= store->envs; lane++) {
        uint64_t held = lane < store->envs ? steps_held(store, lane) : extended;
        uint64_t live = MIN_OF(held, lane < store->envs ? each + ((uint64_t)lane < larger) : room);
        uint64_t starts = live >= length ? live - length + 1 : 0;
        Span *span = &store->spans[lane];
        room -= live;
        span->oldest = span->count - live;
        span->oldest_slot = slot_of(store, lane, span->oldest);
        span->stop = span->oldest + starts;
        span->end = total += starts;
    }
    return total;
}

static Pick pick_at(const Store *store, ptrdiff_t lane, uint64_t age, uint64_t n_step) {
    const Span *span = &store->spans[lane];
    uint64_t step = span->oldest + age;
    return (Pick){step, slot_after(store, lane, span->oldest_slot, (ptrdiff_t)age), lane,
                  (uint32_t)MIN_OF(n_step, span->count - step), 1};
}

int draw_picks(Store *store, Pick *picks, ptrdiff_t count, ptrdiff_t length) {
    ptrdiff_t run = length ? length : 1;
    uint64_t total = look_at_lanes(store, (uint64_t)run), n_step = length ? 1 : (uint64_t)store->n_step;
    if (!total) return 0;
    if (store->prioritized && !draw_by_mass(store, picks, count, run)) return -1;

    const Span *spans = store->spans;
    unsigned long long random = store->random;
    for (Pick *pick = picks; pick < picks + count; pick += run) {
        ptrdiff_t lane = 0, age;
        float mass = 1;
        if (store->prioritized) {
            lane = (ptrdiff_t)pick->lane, mass = pick->mass;
            age = (ptrdiff_t)pick->slot - spans[lane].oldest_slot;
            age += age < 0 ? slots_of(store, lane) : 0;
        } else {
            uint64_t rank = (next_random(&random) >> 1) % total; /* biased by total / 2**63 */
            for (ptrdiff_t n = store->envs + 1; n > 1; n -= n / 2) lane += spans[lane + n / 2 - 1].end <= rank ? n / 2 : 0;
            age = (ptrdiff_t)(rank - (lane ? spans[lane - 1].end : 0));
        }
        for (ptrdiff_t i = 0; i < run; i++) {
            pick[i] = pick_at(store, lane, (uint64_t)(age + i), n_step);
            pick[i].mass = mass;
        }
    }
    store->random = random;
    return 1;
}

/* Picks travel through Python in a bytearray, whose memory is aligned as malloc's is. */
static PyObject *new_picks(Py_ssize_t count, Pick **picks) {
    if (!require(count >= 0 && (size_t)count < PY_SSIZE_T_MAX / sizeof(Pick), "bad batch size")) return NULL;
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(Pick));
    if (bytes) *picks = (Pick *)PyByteArray_AsString(bytes);
    return bytes;
}

PyObject *store_draw(PyObject *self, PyObject *args) {
    Store *store = (Store *)self;
    Py_ssize_t count, length;
    PyObject *bytes;
    Pick *picks;
    if (!PyArg_ParseTuple(args, "nn", &count, &length) || !require(length >= 0 && !(length && count % length), "bad length") ||
        !(bytes = new_picks(count, &picks)))
        return NULL;
    int drawn = draw_picks(store, picks, count, length);
    if (drawn != 1) return Py_DECREF(bytes), drawn ? NULL : Py_NewRef(Py_None);
    unsigned long long margin = UINT64_MAX;
    for (const Pick *pick = picks; pick < picks + count; pick++)
        if (pick->lane < store->envs)
            margin = MIN_OF(margin, pick->step + (uint64_t)store->capacity - store->spans[pick->lane].count);
    return Py_BuildValue("NK", bytes, margin);
}

PyObject *store_find(PyObject *self, PyObject *args) {
    Store *store = (Store *)self;
    Py_buffer indices;
    int one_step;
    Pick *picks;
    if (!PyArg_ParseTuple(args, "y*p", &indices, &one_step)) return NULL;
    PyObject *bytes = new_picks(indices.len / 8, &picks);
    for (ptrdiff_t i = 0; bytes && bytes != Py_None && i < indices.len / 8; i++) {
        uint64_t index, lanes = (uint64_t)store->envs + 1;
        memcpy(&index, (char *)indices.buf + 8 * i, sizeof index);
        ptrdiff_t lane = (ptrdiff_t)(index % lanes);
        uint64_t step = index / lanes, count = count_of(store, lane);
        if (step < count) {
            ptrdiff_t slot = slot_of(store, lane, step), reach = one_step ? 1 : MIN_OF(store->n_step, capacity_of(store, lane));
            picks[i] = (Pick){step, slot, lane, (uint32_t)MIN_OF((uint64_t)reach, count - step),
                              store->prioritized ? mass_at(store, place_of(store, lane, slot)) : 1};
        } else {
            Py_DECREF(bytes);
            bytes = Py_NewRef(Py_None);
        }
    }
    PyBuffer_Release(&indices);
    return bytes;
}
