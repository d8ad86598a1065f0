/* Adds one step to each of some lanes: all of it goes to spare memory first, and the counts move last. */
#include "store.h"

/* How much evidence a lane needs before each warning. */
enum { MANY_BREAKS = 8, MANY_RESET_ROWS = 4 };

static void set_link(const Store *store, char *record_or_entry, Link link) {
    memcpy(record_or_entry + store->link_offset, &link, sizeof link);
}

static const char *row_of(const Binding *step, ptrdiff_t leaf, ptrdiff_t row) {
    const Py_buffer *view = &step->sources[leaf].view;
    return (const char *)view->buf + row * view->strides[0];
}

/* Clears `shared` in each lane whose obs differs from its previous next_obs. */
static void compare_observations(Store *store, const Binding *step) {
    for (ptrdiff_t leaf = 0; leaf < store->obs_leaves; leaf++) {
        Copy copy;
        copy.ndim = 0;
        prepare_item(&copy, step, leaf);
        for (ptrdiff_t row = 0; row < store->rows; row++) {
            Pending *pending = &store->pending[row];
            pending->shared = pending->shared &&
                              copy_matches(&copy, pending->record + store->offsets[leaf], row_of(step, leaf, row));
        }
    }
}

/* Picks an overflow entry for each lane that needs one, without taking it yet. */
static bool choose_entries(Store *store) {
    ptrdiff_t fresh = 0;
    for (ptrdiff_t row = 0; row < store->rows; row++) {
        Pending *pending = &store->pending[row];
        const Lane *head = lane_of(store, pending->lane);
        pending->link = pending->shared ? 0 : head->free ? head->free : head->entries + 1;
        fresh += pending->link > head->entries;
        set_link(store, pending->record, pending->link);
    }
    return store->entries + fresh <= store->granted;
}

static bool write_fields(const Store *store, const Binding *step) {
    for (ptrdiff_t leaf = 0; leaf < step->count; leaf++) {
        bool is_obs = leaf < store->obs_leaves;
        Copy copy;
        copy.ndim = 0;
        prepare_item(&copy, step, leaf);
        for (ptrdiff_t row = 0; row < store->rows; row++) {
            const Pending *pending = &store->pending[row];
            if (is_obs && pending->shared) continue;
            char *start = is_obs ? entry_at(store, pending->lane, pending->link)
                          : leaf < terminated_leaf(store) ? pending->following
                                                          : pending->record;
            if (!copy_run(&copy, start + store->offsets[leaf], row_of(step, leaf, row))) return false;
        }
    }
    return true;
}

static bool reward_is_zero(const Store *store, const char *record) {
    ptrdiff_t leaf = terminated_leaf(store) + 2;
    for (ptrdiff_t i = 0; i < store->plan->leaves[leaf].bytes; i++)
        if (record[store->offsets[leaf] + i]) return false;
    return true;
}

/* Looks for the two mistakes that are stored exactly as given, and so would go unnoticed. */
static int weigh_evidence(const Store *store, Lane *head, const Pending *pending, bool ends) {
    if (head->ended) {
        bool only_resets = pending->shared && !ends && reward_is_zero(store, pending->record) &&
                           memcmp(pending->record, pending->following, (size_t)store->link_offset);
        head->reset_rows = only_resets ? head->reset_rows + 1 : 0;
        return head->reset_rows == MANY_RESET_ROWS ? LOOKS_NEXT_STEP : ADDED;
    }
    head->breaks = pending->shared ? head->breaks - (head->breaks > 0) : head->breaks + 1;
    return head->breaks == MANY_BREAKS ? KEEPS_BREAKING : ADDED;
}

static int publish(Store *store, const Pending *pending) {
    ptrdiff_t lane = pending->lane;
    Lane *head = lane_of(store, lane);
    if (head->ended && store->drops_reset_rows) return head->ended = false, ADDED;

    const Py_ssize_t *flags = store->offsets + terminated_leaf(store);
    bool ends = pending->record[flags[0]] || pending->record[flags[1]];
    uint64_t step = atomic_load_explicit(&head->count, memory_order_relaxed);
    int notice = step ? weigh_evidence(store, head, pending, ends) : ADDED;
    head->ended = ends;
    if (pending->link > head->entries) head->entries++, store->entries++;
    else if (pending->link) head->free = link_in(store, entry_at(store, lane, pending->link));

    /* Pairs with the acquire load in gather.c. */
    atomic_store_explicit(&head->count, step + 1, memory_order_release);

    if (step >= (uint64_t)store->capacity) {
        Link evicted = link_in(store, record_at(store, lane, slot_of(store, step - (uint64_t)store->capacity)));
        if (evicted) {
            set_link(store, entry_at(store, lane, evicted), head->free);
            head->free = evicted;
        }
    }
    return notice;
}

static int add_step(Store *store, const Binding *step) {
    /* Keeps the last counts ahead of the overwrite. Pairs with the acquire fence in gather.c. */
    atomic_thread_fence(memory_order_release);
    for (ptrdiff_t row = 0; row < store->rows; row++) {
        ptrdiff_t lane = store->pending[row].lane;
        uint64_t count = atomic_load_explicit(&lane_of(store, lane)->count, memory_order_relaxed);
        ptrdiff_t slot = slot_of(store, count);
        store->pending[row] = (Pending){lane, record_at(store, lane, slot),
                                        record_at(store, lane, slot_after(store, slot)), count > 0, 0};
    }
    compare_observations(store, step);
    if (!choose_entries(store)) return NEEDS_MEMORY;
    if (!write_fields(store, step)) return REFUSED;
    int notices = ADDED;
    for (ptrdiff_t row = 0; row < store->rows; row++) notices |= publish(store, &store->pending[row]);
    return notices;
}

static bool read_lanes(Store *store, PyObject *lanes) {
    store->rows = lanes == Py_None ? store->lanes : PyList_Size(lanes);
    if (store->rows < 0 || !require(store->rows <= store->lanes, "too many lanes")) return false;
    for (ptrdiff_t row = 0; row < store->rows; row++) {
        ptrdiff_t lane = store->pending[row].lane = lanes == Py_None ? row : PyLong_AsSsize_t(PyList_GetItem(lanes, row));
        if (!require(lane >= 0 && lane < store->lanes, "no such lane")) return false;
    }
    return true;
}

PyObject *store_add(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    Store *store = (Store *)self;
    if (!require(nargs == 2, "expected a step and its lanes") || !read_lanes(store, args[1])) return NULL;
    Binding step;
    int bound = bind_value(&step, store->plan, args[0], 1, &store->rows), result = REFUSED;
    if (bound == 1) {
        PyThreadState *state = release_gil_for(store->rows * store->record_bytes);
        result = add_step(store, &step);
        restore_gil(state);
    }
    unbind(&step);
    return bound < 0 ? NULL : PyLong_FromLong(result);
}
