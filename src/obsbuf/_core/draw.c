/* Draws the rows of a batch, from all steps or from those whose episodes leave room for a read. */
#include "reading.h"

enum { MOST_TRIES = 8 }; /* for each step that fits; rarer ones are found by listing them */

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

static void draw_any(Store *store, Pick *picks, ptrdiff_t count) {
    const Span *spans = store->spans;
    if (store->prioritized) {
        draw_by_mass(store, picks, count);
        for (Pick *pick = picks; pick < picks + count; pick++) {
            ptrdiff_t age = (ptrdiff_t)pick->slot - spans[pick->lane].oldest_slot;
            age += age < 0 ? slots_of(store, pick->lane) : 0;
            *pick = pick_at(store, pick->lane, spans[pick->lane].oldest + (uint64_t)age, pick->mass);
        }
        return;
    }
    unsigned long long random = store->random;
    uint64_t total = spans[store->envs].end;
    for (Pick *pick = picks; pick < picks + count; pick++) {
        uint64_t rank = (next_random(&random) >> 1) % total; /* biased by total / 2**63 */
        ptrdiff_t lane = 0;
        for (ptrdiff_t n = store->envs + 1; n > 1; n -= n / 2) lane += spans[lane + n / 2 - 1].end <= rank ? n / 2 : 0;
        *pick = pick_at(store, lane, spans[lane].oldest + rank - (lane ? spans[lane - 1].end : 0), 1);
    }
    store->random = random;
}

/* Draws any steps and keeps those that fit, for as long as enough do. Returns how many it has. */
static ptrdiff_t draw_and_keep(const Reading *reading, Pick *picks, ptrdiff_t count) {
    const Fit *fit = &reading->fit;
    ptrdiff_t kept = 0;
    for (ptrdiff_t tries = 0; kept < count && tries < MOST_TRIES * (kept + 4);) {
        draw_any(reading->store, picks + kept, count - kept);
        tries += count - kept;
        for (ptrdiff_t i = kept; i < count; i++) {
            Pick pick = picks[i];
            Episode episode = episode_of(reading->store, pick.lane, pick.step);
            bound_pick(&pick, episode, reading->look_back);
            picks[kept] = pick;
            kept += (int64_t)(pick.step - episode.start) >= fit->before && pick.after >= fit->after;
        }
    }
    return kept;
}

/* The steps of one episode that fit. `end` sums their mass and that of all ranges before. */
typedef struct {
    ptrdiff_t lane;
    uint64_t start, stop;
    double end;
} Range;

static double mass_of(const Store *store, ptrdiff_t lane, uint64_t start, uint64_t stop) {
    return store->prioritized ? mass_between(store, lane, start, stop) : (double)(stop - start);
}

/* The caller frees the result. NULL if an exception is set. */
static Range *list_ranges(const Store *store, const Fit *fit, ptrdiff_t *count) {
    ptrdiff_t episodes = *count = 0;
    for (ptrdiff_t lane = 0; lane <= store->envs; lane++) episodes += episode_count(store, lane);
    Range *ranges = PyMem_Malloc((size_t)episodes * sizeof *ranges);
    if (!ranges) return PyErr_NoMemory(), NULL;
    double total = 0;
    for (ptrdiff_t lane = 0; lane <= store->envs; lane++)
        for (ptrdiff_t n = 0, all = episode_count(store, lane); n < all; n++) {
            Episode episode = nth_episode(store, lane, n);
            if (episode.stop - episode.start <= (uint64_t)fit->before + (uint64_t)fit->after) continue;
            if (fit->from_start && (fit->before || !is_whole(store, lane, episode))) continue;
            uint64_t start = episode.start + (uint64_t)fit->before, stop = fit->from_start ? start + 1 : episode.stop - (uint64_t)fit->after;
            ranges[(*count)++] = (Range){lane, start, stop, total += mass_of(store, lane, start, stop)};
        }
    return ranges;
}

static Pick draw_from_ranges(Store *store, const Range *range, ptrdiff_t count) {
    double rest = random_fraction(&store->random) * range[count - 1].end;
    for (; count > 1; count -= count / 2) range += range[count / 2 - 1].end <= rest ? count / 2 : 0;
    uint64_t start = range->start, stop = range->stop;
    rest = random_fraction(&store->random) * mass_of(store, range->lane, start, stop);
    while (stop - start > 1) {
        uint64_t middle = start + (stop - start) / 2;
        double lower = mass_of(store, range->lane, start, middle);
        if (rest < lower) stop = middle;
        else start = middle, rest -= lower;
    }
    return pick_at(store, range->lane, start, (float)mass_of(store, range->lane, start, stop));
}

/* 1: there are steps to draw from. 0: there are none. -1: error. */
static int prepare(const Reading *reading) {
    Store *store = reading->store;
    if (!look_at_lanes(store, (uint64_t)reading->fit.length)) return 0;
    return (store->prioritized && !follow_masses(store)) || (reading->in_episode && !follow_episodes(store)) ? -1 : 1;
}

int draw_picks(const Reading *reading, Pick *picks, ptrdiff_t count) {
    Store *store = reading->store;
    int status = prepare(reading);
    if (status != 1) return status;
    if (!reading->in_episode) return draw_any(store, picks, count), 1;

    unsigned long long random = store->random;
    ptrdiff_t done = reading->fit.from_start ? 0 : draw_and_keep(reading, picks, count), listed;
    if (done == count) return 1;
    Range *ranges = list_ranges(store, &reading->fit, &listed);
    if (!ranges) return -1;
    for (Pick *pick = picks + done; listed && pick < picks + count; pick++) {
        *pick = draw_from_ranges(store, ranges, listed);
        bound_pick(pick, episode_of(store, pick->lane, pick->step), reading->look_back);
    }
    PyMem_Free(ranges);
    if (!listed) store->random = random; /* a refused call changes nothing */
    return listed > 0;
}

PyObject *new_picks(Py_ssize_t count, Pick **picks) {
    if (!require(count >= 0 && (size_t)count < PY_SSIZE_T_MAX / sizeof(Pick), "bad batch size")) return NULL;
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(Pick));
    if (bytes) *picks = (Pick *)PyByteArray_AsString(bytes);
    return bytes;
}

PyObject *store_draw(PyObject *self, PyObject *args) {
    Store *store = (Store *)self;
    const Reading *reading;
    PyObject *object, *bytes;
    Py_ssize_t count;
    Pick *picks;
    if (!PyArg_ParseTuple(args, "On", &object, &count) || !(reading = reading_of(self, object)) || !(bytes = new_picks(count, &picks)))
        return NULL;
    int drawn = draw_picks(reading, picks, count);
    if (drawn != 1) return Py_DECREF(bytes), drawn ? NULL : Py_NewRef(Py_None);
    unsigned long long margin = UINT64_MAX;
    for (const Pick *pick = picks; pick < picks + count; pick++)
        if (pick->lane < store->envs)
            margin = MIN_OF(margin, pick->step - (uint64_t)pick->before + (uint64_t)store->capacity - store->spans[pick->lane].count);
    return Py_BuildValue("NK", bytes, margin);
}

PyObject *store_mass(PyObject *self, PyObject *object) {
    const Store *store = (Store *)self;
    const Reading *reading = reading_of(self, object);
    int status = reading ? prepare(reading) : -1;
    if (status < 0) return NULL;
    const Fit *fit = &reading->fit;
    double total = 0;
    if (status && (fit->before || fit->after || fit->from_start)) {
        ptrdiff_t count;
        Range *ranges = list_ranges(store, fit, &count);
        if (!ranges) return NULL;
        total = count ? ranges[count - 1].end : 0;
        PyMem_Free(ranges);
    } else {
        for (ptrdiff_t lane = 0; status && lane <= store->envs; lane++) total += mass_of(store, lane, store->spans[lane].oldest, store->spans[lane].stop);
    }
    return PyFloat_FromDouble(total);
}
