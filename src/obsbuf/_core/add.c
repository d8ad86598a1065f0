/* Adds one step to each of some lanes: all of it goes to spare memory first, and the counts move last. */
#include "store.h"

/* How much evidence a lane needs before each warning. */
enum { MANY_BREAKS = 8, MANY_ODD_RESETS = 4 };

#define EACH_PENDING for (Pending *pending = store->pending; pending < store->pending + store->rows; pending++)

static const char *row_of(const Binding *step, ptrdiff_t leaf, const Pending *pending) {
    const Py_buffer *view = &step->sources[leaf].view;
    return (const char *)view->buf + pending->row * view->strides[0];
}

static void prepare_row(Copy *copy, const Binding *step, ptrdiff_t leaf) {
    copy->ndim = 0;
    prepare_item(copy, step, leaf);
}

/* A copy of one item that puts its frames one after another, wherever their axis is. */
static void prepare_frames(Copy *copy, const Binding *step, ptrdiff_t leaf, const Track *track) {
    const Leaf *declared = &step->plan->leaves[leaf];
    const Source *source = &step->sources[leaf];
    ptrdiff_t out = size_of(declared->dtype);
    for (int i = declared->ndim - 1; i >= 0; i--) {
        ptrdiff_t axis = source->layout->order[i], in = axis < 0 ? 0 : source->view.strides[1 + axis];
        ptrdiff_t size = declared->shape[i] / (i == track->axis ? track->depth : 1);
        if (i == track->axis) copy->axes[0] = (Axis){track->depth, in * size, track->frame_bytes};
        copy->axes[1 + i] = (Axis){size, in, out};
        out *= size;
    }
    copy->ndim = 1 + declared->ndim;
    copy->cast = source->cast;
    copy_prepare(copy);
}

static int write_track(Store *store, const Binding *step, ptrdiff_t leaf) {
    const Track *track = &store->tracks[leaf];
    Copy obs, next_obs;
    prepare_row(&obs, step, leaf);
    prepare_row(&next_obs, step, store->obs_leaves + leaf);
    EACH_PENDING {
        Link link = IN_RING;
        if (!copy_matches(&obs, pending->record + track->frame, row_of(step, leaf, pending), pending->following - pending->record)) {
            pending->shared = false;
            if (!(link = take_entry(store, pending->lane, leaf))) return NEEDS_MEMORY;
            char *entry = entry_at(store, pending->lane, track, link);
            if (!copy_run(&obs, entry, row_of(step, leaf, pending))) return REFUSED;
            write_link(entry + track->frame_bytes + OLDER_LINK, ZEROS);
        }
        write_link(pending->record + track->links + OBS_LINK, link);
        if (!copy_run(&next_obs, pending->following + track->frame, row_of(step, store->obs_leaves + leaf, pending)))
            return REFUSED;
    }
    return ADDED;
}

static bool is_last_next_obs(const Store *store, const Track *track, const Pending *pending, const char *stack) {
    Walk walk = walk_from(store, track, pending->lane, pending->slot, IN_RING);
    for (ptrdiff_t age = 0; age < track->depth; age++) {
        if (age && !track->is_compressed) walk_back(store, track, &walk);
        const char *frame = track->is_compressed ? recent_frame(store, pending->lane, track, age) : walk.frame;
        if (memcmp(frame, stack + (track->depth - 1 - age) * track->frame_bytes, (size_t)track->frame_bytes)) return false;
    }
    return true;
}

static bool put_frame(Store *store, ptrdiff_t lane, const Track *track, char *out, const char *frame) {
    return track->is_compressed ? compress_frame(store, lane, track, out, frame) : (memcpy(out, frame, (size_t)track->frame_bytes), true);
}

/* Chains the oldest `count` frames of a stack, but for its padding. IN_RING if there is no room. */
static Link spill(Store *store, ptrdiff_t lane, const Track *track, const char *stack, ptrdiff_t count) {
    size_t bytes = (size_t)track->frame_bytes;
    Link link = memcmp(stack, store->zeros, bytes) ? REPEATS : ZEROS;
    ptrdiff_t i = 0;
    while (i < track->depth - 1 && !memcmp(stack + i * bytes, link == ZEROS ? store->zeros : stack + (i + 1) * bytes, bytes)) i++;
    for (Link older = link; i < count; i++, older = link) {
        if (!(link = take_entry(store, lane, track - store->tracks))) break;
        char *entry = entry_at(store, lane, track, link);
        if (!put_frame(store, lane, track, entry, stack + i * bytes)) return IN_RING;
        write_link(entry + track->stored_bytes + OLDER_LINK, older);
    }
    return link;
}

int write_stacks(Store *store, Pending *pending, const Track *track, const char *obs, const char *next) {
    ptrdiff_t lane = pending->lane, bytes = track->frame_bytes, older_bytes = (track->depth - 1) * bytes;
    Link obs_link = IN_RING, next_link = IN_RING;
    if (track->is_compressed) begin_frames(store, pending, track);
    if (!is_last_next_obs(store, track, pending, obs)) {
        pending->shared = false;
        if (!(obs_link = spill(store, lane, track, obs, track->depth))) return NEEDS_MEMORY;
    }
    if (memcmp(next, obs + bytes, (size_t)older_bytes)) {
        pending->shifts = false;
        if (!(next_link = spill(store, lane, track, next, track->depth - 1))) return NEEDS_MEMORY;
    }
    if (!put_frame(store, lane, track, pending->following + track->frame, next + older_bytes)) return NEEDS_MEMORY;
    write_links(pending, track, obs_link, next_link);
    if (!track->is_compressed) return ADDED;
    for (ptrdiff_t age = 1; (obs_link || next_link) && age < track->depth; age++) /* padding was not among them */
        memcpy(recent_frame(store, lane, track, age), next + older_bytes - age * bytes, (size_t)bytes);
    pending->moves |= lane_of(store, lane)->ended && memcmp(obs + older_bytes, next + older_bytes, (size_t)bytes);
    return ADDED;
}

static const char *frames_of(const Copy *copy, const char *item, char *room) {
    return copy->plain && !copy->cast.finite ? item : copy_run(copy, room, item) ? room : NULL;
}

static int write_stacked_track(Store *store, const Binding *step, ptrdiff_t leaf) {
    const Track *track = &store->tracks[leaf];
    ptrdiff_t next_leaf = store->obs_leaves + leaf;
    Copy obs_copy, next_copy;
    prepare_frames(&obs_copy, step, leaf, track);
    prepare_frames(&next_copy, step, next_leaf, track);
    EACH_PENDING {
        const char *obs = frames_of(&obs_copy, row_of(step, leaf, pending), store->stacks);
        const char *next = frames_of(&next_copy, row_of(step, next_leaf, pending), store->stacks + store->stack_bytes);
        int result = obs && next ? write_stacks(store, pending, track, obs, next) : REFUSED;
        if (result != ADDED) return result;
    }
    return ADDED;
}

static void take_over(Store *store, ptrdiff_t lane) {
    Lane *head = lane_of(store, lane);
    uint64_t count = count_of(store, lane);
    find_free_entries(store, lane);
    head->ended = count && ends_episode(store, record_at(store, lane, slot_of(store, lane, count - 1)));
    head->cut = true;
    atomic_signal_fence(memory_order_seq_cst);
    head->publishing = false;
}

int begin_step(Store *store) {
    /* Keeps the last counts ahead of the overwrite. Pairs with the acquire fence in gather.c. */
    atomic_thread_fence(memory_order_release);
    store->drafted = 0;
    EACH_PENDING {
        ptrdiff_t lane = pending->lane;
        Lane *head = lane_of(store, lane);
        if (head->publishing) take_over(store, lane);
        pending->slot = slot_of(store, lane, count_of(store, lane));
        pending->record = record_at(store, lane, pending->slot);
        pending->following = record_at(store, lane, slot_after(store, lane, pending->slot, 1));
        pending->shared = pending->shifts = true;
        if (store->common->lent && lane < store->envs && count_of(store, lane) < (uint64_t)store->slots)
            store->drafted += store->record_bytes;
        for (ptrdiff_t leaf = 0; leaf < store->obs_leaves; leaf++) head->overflows[leaf].draft = head->overflows[leaf].now;
    }
    return store->drafted > store->allowance ? NEEDS_MEMORY : ADDED;
}

/* Fills the spare slot of each pending lane. */
static int write_step(Store *store, const Binding *step) {
    if (begin_step(store) != ADDED) return NEEDS_MEMORY;
    for (ptrdiff_t leaf = 0; leaf < store->obs_leaves; leaf++) {
        int result = is_walked(&store->tracks[leaf]) ? write_stacked_track(store, step, leaf) : write_track(store, step, leaf);
        if (result != ADDED) return result;
    }
    for (ptrdiff_t leaf = terminated_leaf(store); leaf < step->count; leaf++) {
        Copy copy;
        prepare_row(&copy, step, leaf);
        EACH_PENDING if (!copy_run(&copy, pending->record + store->offsets[leaf], row_of(step, leaf, pending))) return REFUSED;
    }
    store->allowance -= store->drafted;
    return ADDED;
}

static bool reward_is_zero(const Store *store, const char *record) {
    for (ptrdiff_t leaf = terminated_leaf(store) + 2, n = store->reward_leaves; n; leaf++, n--)
        for (ptrdiff_t i = 0; i < store->plan->leaves[leaf].bytes; i++)
            if (record[store->offsets[leaf] + i]) return false;
    return true;
}

/* These two look for mistakes that would go unnoticed. This one sees the row after an episode's end. */
static int weigh_reset(const Store *store, Lane *head, const Pending *pending) {
    bool only_resets = pending->shared && !ends_episode(store, pending->record) && reward_is_zero(store, pending->record);
    bool moves = pending->moves;
    for (const Track *track = store->tracks; track < store->tracks + store->obs_leaves; track++)
        moves = moves || (!track->is_compressed && memcmp(pending->record + track->frame, pending->following + track->frame, (size_t)track->frame_bytes));
    head->odd_resets = (store->drops_reset_rows ? !only_resets : only_resets && moves) ? head->odd_resets + 1 : 0;
    return head->odd_resets != MANY_ODD_RESETS ? ADDED : store->drops_reset_rows ? LOOKS_SAME_STEP : LOOKS_NEXT_STEP;
}

static int weigh_step(const Store *store, Lane *head, const Pending *pending) {
    bool jumps = pending->shared && !pending->shifts && !ends_episode(store, pending->record);
    head->breaks = pending->shared ? head->breaks - (head->breaks > 0) : head->breaks + 1;
    head->jumps = jumps ? head->jumps + 1 : head->jumps - (head->jumps > 0);
    return head->breaks == MANY_BREAKS ? KEEPS_BREAKING : head->jumps == MANY_BREAKS ? KEEPS_JUMPING : ADDED;
}

INLINE void give_mass(Store *store, ptrdiff_t lane, ptrdiff_t slot, uint64_t step, uint32_t mass) {
    if (mass) raise_max_mass(store, mass);
    atomic_store_explicit(&store->masses[place_of(store, lane, slot)], mass_word(step, mass ? mass : store->common->max_mass), memory_order_relaxed);
}

static void publish(Store *store, const Pending *pending, uint64_t step, bool first) {
    ptrdiff_t lane = pending->lane;
    Lane *head = lane_of(store, lane);
    pending->record[store->first_offset] = first;
    if (store->prioritized) give_mass(store, lane, pending->slot, step, pending->mass);

    /* A kill comes between two instructions, so only the compiler's order matters to `publishing`. */
    head->publishing = true;
    atomic_signal_fence(memory_order_seq_cst);
    for (ptrdiff_t leaf = 0; leaf < store->obs_leaves; leaf++) head->overflows[leaf].now = head->overflows[leaf].draft;
    head->ended = ends_episode(store, pending->record);
    head->cut = false;
    atomic_store_explicit(&head->count, step + 1, memory_order_release);
    free_entries(store, lane, record_at(store, lane, slot_after(store, lane, pending->slot, 2)));
    atomic_signal_fence(memory_order_seq_cst);
    head->publishing = false;
    for (const Track *track = store->tracks; store->compresses && track < store->tracks + store->obs_leaves; track++)
        if (track->is_compressed) end_frames(store, pending, track);
}

static bool is_empty(const Lane *head) { return head->count == head->floor; }

/* The count moves once, as if the last step alone were new. Any before it are in slots that were never used. */
void publish_block(Store *store, Pending *pending, ptrdiff_t count, const uint32_t *masses) {
    const Lane *head = lane_of(store, pending->lane);
    bool breaks = !is_empty(head) && (head->cut || head->ended || !pending->shared);
    uint64_t step = count_of(store, pending->lane);
    for (ptrdiff_t i = 0; i < count - 1; i++) {
        char *record = pending->record + i * store->record_bytes;
        record[store->first_offset] = breaks || record[store->first_offset];
        breaks = ends_episode(store, record);
        if (store->prioritized) give_mass(store, pending->lane, pending->slot + i, step + (uint64_t)i, masses ? masses[i] : 0);
    }
    pending->slot += count - 1, pending->mass = masses ? masses[count - 1] : 0;
    pending->record += (count - 1) * store->record_bytes, pending->following += (count - 1) * store->record_bytes;
    publish(store, pending, step + (uint64_t)count - 1, breaks || pending->record[store->first_offset]);
}

static bool all_fit(const Binding *steps, ptrdiff_t rows) {
    for (ptrdiff_t leaf = 0; leaf < steps->count; leaf++) {
        Copy copy;
        prepare_row(&copy, steps, leaf);
        for (Pending at = {0}; cast_can_fail(copy.cast) && at.row < rows; at.row++)
            if (!copy_run(&copy, NULL, row_of(steps, leaf, &at))) return false;
    }
    return true;
}

/* The next row starts an episode, and is no reset row. */
static void skip_row(Store *store, ptrdiff_t lane) {
    Lane *head = lane_of(store, lane);
    if (head->publishing) take_over(store, lane);
    head->cut = true;
    head->ended = false;
}

/* The rows that are not kept follow the pending ones, up to `all_rows`. They are checked all the same. */
static int add_step(Store *store, const Binding *step, ptrdiff_t all_rows) {
    int result = store->rows == all_rows || all_fit(step, all_rows) ? write_step(store, step) : REFUSED;
    if (result != ADDED) return result;
    for (ptrdiff_t row = store->rows; row < all_rows; row++) skip_row(store, store->pending[row].lane);
    EACH_PENDING {
        Lane *head = lane_of(store, pending->lane);
        bool cut = head->cut || is_empty(head);
        /* After a cut the env may be a new one, which has no reset row to give. */
        if (head->ended && store->drops_reset_rows && (!cut || pending->shared)) {
            if (!cut) result |= weigh_reset(store, head, pending);
            skip_row(store, pending->lane);
            continue;
        }
        if (!cut) result |= head->ended ? weigh_reset(store, head, pending) : weigh_step(store, head, pending);
        publish(store, pending, count_of(store, pending->lane), cut || head->ended || !pending->shared);
    }
    return result;
}

static bool read_lanes(Store *store, PyObject *lanes) {
    store->rows = lanes == Py_None ? store->envs : PyList_Size(lanes);
    if (store->rows < 0 || !require(store->rows <= store->envs, "too many lanes")) return false;
    for (ptrdiff_t row = 0; row < store->rows; row++) {
        ptrdiff_t lane = lanes == Py_None ? row : PyLong_AsSsize_t(PyList_GetItem(lanes, row));
        if (!require(lane >= 0 && lane < store->envs, "no such lane")) return false;
        store->pending[row] = (Pending){.row = row, .lane = lane};
    }
    return true;
}

/* `marks` is a bool and a float32 for each row: whether it is kept, and its mass or 0. */
static bool read_marks(Store *store, PyObject *marks) {
    Py_buffer keeps, masses;
    if (!PyArg_Parse(marks, "(y*y*)", &keeps, &masses)) return false;
    bool good = keeps.len == store->rows && masses.len == 4 * store->rows;
    ptrdiff_t kept = 0;
    for (ptrdiff_t row = 0; good && row < store->rows; row++) {
        if (!((const char *)keeps.buf)[row]) continue;
        Mass given;
        memcpy(&given, (const char *)masses.buf + 4 * row, sizeof given);
        good = is_mass_or_none(given.bits);
        Pending pending = store->pending[row];
        pending.mass = given.bits;
        store->pending[row] = store->pending[kept], store->pending[kept++] = pending;
    }
    store->rows = kept;
    PyBuffer_Release(&keeps), PyBuffer_Release(&masses);
    return require(good, "expected a flag and a mass for each row");
}

PyObject *store_add(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    Store *store = (Store *)self;
    if (!require(nargs == 3, "expected a step, its lanes and its marks") || !read_lanes(store, args[1])) return NULL;
    Py_ssize_t all_rows = store->rows;
    if (args[2] != Py_None && !read_marks(store, args[2])) return NULL;
    Binding step;
    int bound = bind_value(&step, store->plan, args[0], 1, &all_rows), result = REFUSED;
    if (bound == 1) {
        PyThreadState *state = release_gil_for(store->rows * store->row_bytes / 2);
        result = add_step(store, &step, all_rows);
        restore_gil(state);
    }
    unbind(&step);
    return bound < 0 ? NULL : PyLong_FromLong(result);
}

/* Returns the first row that was not added. */
static ptrdiff_t add_rows(Store *store, const Binding *steps, ptrdiff_t lane, ptrdiff_t start, const Py_buffer *firsts) {
    if (!start && !all_fit(steps, firsts->len)) return REFUSED;
    Pending *pending = store->pending;
    store->rows = 1;
    for (*pending = (Pending){.row = start, .lane = lane}; pending->row < firsts->len; pending->row++) {
        if (write_step(store, steps) != ADDED) break;
        pending->record[store->first_offset] = ((const char *)firsts->buf)[pending->row];
        publish_block(store, pending, 1, NULL);
    }
    return pending->row;
}

PyObject *store_extend(PyObject *self, PyObject *args) {
    Store *store = (Store *)self;
    PyObject *value;
    Py_buffer firsts;
    Py_ssize_t lane, start, result = REFUSED;
    if (!PyArg_ParseTuple(args, "Oy*nn", &value, &firsts, &lane, &start)) return NULL;
    Binding steps;
    int bound = bind_value(&steps, store->plan, value, 1, &firsts.len);
    if (bound >= 0 && !require(lane >= 0 && lane <= store->envs && start >= 0, "no such lane or row")) bound = -1;
    if (bound == 1) {
        PyThreadState *state = PyEval_SaveThread();
        result = add_rows(store, &steps, lane, start, &firsts);
        PyEval_RestoreThread(state);
    }
    unbind(&steps);
    PyBuffer_Release(&firsts);
    return bound < 0 ? NULL : PyLong_FromSsize_t(result);
}
