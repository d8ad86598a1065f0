/* Prioritized draws. The steps' masses are shared, with a log of the places that changed. Each
   process sums them in a tree of its own, and brings it up to date before it draws, so a process
   that is stopped or killed here leaves nothing to repair. The GIL guards the tree. */
#include "reading.h"

#include <math.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

enum { WIDTH = 8, MAX_LEVELS = 22, RUN = 256, PLACE_BITS = 40, HUGE_TREE = 1 << 19 };

/* Level 0 has a mass for each place: positive if its step can be drawn, else 0. A node above is
   summed afresh from its children, which fill a cache line, so no error builds up. */
struct Tree {
    int height;
    double *levels[MAX_LEVELS], *memory;
    uint64_t logged;
    Span spans[]; /* what level 0 holds */
};

float mass_at(const Store *store, ptrdiff_t place) {
    Mass found = {(uint32_t)atomic_load_explicit(&store->masses[place], memory_order_relaxed)};
    return found.mass;
}

void free_tree(Tree *tree) {
    if (tree) PyMem_Free(tree->memory);
    PyMem_Free(tree);
}

static Tree *new_tree(const Store *store) {
    Tree *tree = PyMem_Calloc(1, sizeof *tree + (size_t)(store->envs + 1) * sizeof(Span));
    ptrdiff_t size = store->all_slots;
    if (!tree || !(tree->memory = PyMem_Calloc((size_t)(size + size / (WIDTH - 1) + 2 * WIDTH * MAX_LEVELS), sizeof(double))))
        return free_tree(tree), PyErr_NoMemory(), NULL;
#ifdef MADV_HUGEPAGE
    if (size > HUGE_TREE) madvise((void *)(((uintptr_t)tree->memory + 0xffff) & ~0xffff), (size_t)size * sizeof(double), MADV_HUGEPAGE);
#endif
    double *level = tree->memory + (0 - (uintptr_t)tree->memory) % 64 / sizeof(double);
    for (; size > 1; tree->height++, level += size * WIDTH) {
        tree->levels[tree->height] = level;
        size = (size + WIDTH - 1) / WIDTH;
    }
    tree->levels[tree->height] = level;
    tree->logged = atomic_load(&store->common->logged);
    return tree;
}

INLINE void sum_node(const Tree *tree, int level, ptrdiff_t node) {
    const double *c = tree->levels[level - 1] + WIDTH * node;
    tree->levels[level][node] = ((c[0] + c[2]) + (c[4] + c[6])) + ((c[1] + c[3]) + (c[5] + c[7]));
}

/* Enters the steps from `step` to before `stop`, which is at most a lap on, or removes them. */
static void set_steps(const Store *store, ptrdiff_t lane, uint64_t step, uint64_t stop, bool drawable) {
    const Tree *tree = store->tree;
    while (step < stop) {
        ptrdiff_t slot = slot_of(store, lane, step), count = MIN_OF((ptrdiff_t)(stop - step), slots_of(store, lane) - slot);
        ptrdiff_t low = place_of(store, lane, slot), high = low + count - 1;
        for (ptrdiff_t place = low; place <= high; place++) tree->levels[0][place] = drawable ? mass_at(store, place) : 0;
        for (int level = 1; level <= tree->height; level++) {
            low /= WIDTH, high /= WIDTH;
            for (ptrdiff_t node = low; node <= high; node++) sum_node(tree, level, node);
        }
        step += (uint64_t)count;
    }
}

/* False if an entry is missing: the log has lapped this reader, or a writer has not got there. */
static bool follow_log(const Store *store, uint64_t ticket, uint64_t end) {
    const Tree *tree = store->tree;
    if (end - ticket > (uint64_t)store->log_size) return false;
    bool whole = true;
    while (whole && ticket < end) {
        ptrdiff_t nodes[RUN], count = 0;
        for (; count < RUN && ticket < end; ticket++) {
            uint64_t entry = atomic_load_explicit(&store->log[ticket & (uint64_t)(store->log_size - 1)], memory_order_acquire);
            uint64_t place = entry ^ (ticket + 1) << PLACE_BITS;
            if (!(whole = place < (uint64_t)store->all_slots)) break;
            nodes[count++] = (ptrdiff_t)place;
            PREFETCH(tree->levels[0] + place);
        }
        for (ptrdiff_t i = 0; i < count; i++)
            if (tree->levels[0][nodes[i]] > 0) tree->levels[0][nodes[i]] = mass_at(store, nodes[i]);
        for (int level = 1; level <= tree->height; level++)
            for (ptrdiff_t i = 0; i < count; i++) sum_node(tree, level, nodes[i] /= WIDTH);
    }
    return whole;
}

static void catch_up(const Store *store) {
    Tree *tree = store->tree;
    uint64_t logged = atomic_load(&store->common->logged); /* masses change before it does */
    bool followed = follow_log(store, tree->logged, logged);
    tree->logged = logged;
    for (ptrdiff_t lane = 0; lane <= store->envs; lane++) {
        Span old = tree->spans[lane], now = tree->spans[lane] = store->spans[lane];
        /* The steps from `low` to before `high` stay as they are. */
        uint64_t low = old.oldest > now.oldest ? old.oldest : now.oldest, high = MIN_OF(old.stop, now.stop);
        bool keeps = followed && low < high;
        set_steps(store, lane, old.oldest, keeps ? low : old.stop, false);
        if (keeps) set_steps(store, lane, high, old.stop, false), set_steps(store, lane, high, now.stop, true);
        set_steps(store, lane, now.oldest, keeps ? low : now.stop, true);
    }
}

/* Takes the child in which `rest` falls. If rounding carried it past the end, the last that has mass. */
INLINE ptrdiff_t descend(const double *children, double *rest) {
    double before[WIDTH] = {0}, sum = 0;
    ptrdiff_t child = 0;
    for (int i = 1; i < WIDTH; i++) child += (before[i] = sum += children[i - 1]) <= *rest;
    while (child && children[child] == 0) child--;
    *rest -= before[child];
    return child;
}

bool follow_masses(Store *store) {
    if (!store->tree && !(store->tree = new_tree(store))) return false;
    catch_up(store);
    return true;
}

/* From the few nodes that cover those steps. A difference of two running sums could lose it all. */
double mass_between(const Store *store, ptrdiff_t lane, uint64_t start, uint64_t stop) {
    double sum = 0;
    while (start < stop) {
        ptrdiff_t slot = slot_of(store, lane, start), count = MIN_OF((ptrdiff_t)(stop - start), slots_of(store, lane) - slot);
        ptrdiff_t low = place_of(store, lane, slot), high = low + count;
        for (double *const *level = store->tree->levels; low < high; level++, low /= WIDTH, high /= WIDTH) {
            while (low % WIDTH && low < high) sum += (*level)[low++];
            while (high % WIDTH && low < high) sum += (*level)[--high];
        }
        start += (uint64_t)count;
    }
    return sum;
}

void draw_by_mass(Store *store, Pick *picks, ptrdiff_t count) {
    const Tree *tree = store->tree;
    /* A level at a time for many draws, so that their cache misses overlap. */
    for (ptrdiff_t left = count; left > 0; left -= RUN) {
        ptrdiff_t nodes[RUN] = {0}, n = MIN_OF(left, RUN);
        double rests[RUN];
        for (ptrdiff_t i = 0; i < n; i++)
            rests[i] = random_fraction(&store->random) * tree->levels[tree->height][0];
        for (int level = tree->height - 1; level >= 0; level--)
            for (ptrdiff_t i = 0; i < n; i++) {
                nodes[i] = WIDTH * nodes[i] + descend(tree->levels[level] + WIDTH * nodes[i], &rests[i]);
                if (level) PREFETCH(tree->levels[level - 1] + WIDTH * nodes[i]);
                else PREFETCH(store->masses + nodes[i]); /* for the update that follows */
            }
        for (ptrdiff_t i = 0; i < n; i++, picks++) {
            picks->lane = (int32_t)MIN_OF(nodes[i] / store->slots, store->envs);
            picks->slot = nodes[i] - place_of(store, (ptrdiff_t)picks->lane, 0);
            picks->mass = (float)tree->levels[0][nodes[i]];
        }
    }
}

/* Positive floats order as their bits do. */
void raise_max_mass(Store *store, uint32_t bits) {
    uint32_t known = atomic_load(&store->common->max_mass);
    while (known < bits && !atomic_compare_exchange_weak(&store->common->max_mass, &known, bits)) {}
}

typedef struct {
    ptrdiff_t place;
    uint64_t word;
} Change;

static void apply(Store *store, Change *changes, ptrdiff_t count) {
    ptrdiff_t applied = 0;
    for (const Change *change = changes; change < changes + count; change++) {
        _Atomic uint64_t *shared = &store->masses[change->place];
        uint64_t word = atomic_load_explicit(shared, memory_order_relaxed);
        while (word >> 32 == change->word >> 32 && !atomic_compare_exchange_weak(shared, &word, change->word)) {}
        if (word >> 32 == change->word >> 32) changes[applied++] = *change;
    }
    uint64_t ticket = atomic_fetch_add(&store->common->logged, (uint64_t)applied);
    uint32_t largest = 0;
    for (const Change *change = changes; change < changes + applied; change++, ticket++) {
        atomic_store_explicit(&store->log[ticket & (uint64_t)(store->log_size - 1)],
                              (ticket + 1) << PLACE_BITS | (uint64_t)change->place, memory_order_release);
        Mass kept = {.mass = mass_at(store, change->place)}; /* of repeated indices, the last */
        if (kept.bits > largest) largest = kept.bits;
    }
    raise_max_mass(store, largest);
}

/* Returns the position of the first bad item, with nothing changed, or -1. */
static ptrdiff_t update(Store *store, Change *changes, const char *indices, const char *priorities, ptrdiff_t count,
                        float alpha, double eps) {
    uint64_t lanes = (uint64_t)store->envs + 1;
    ptrdiff_t live = 0;
    look_at_lanes(store, 1);
    for (ptrdiff_t i = 0; i < count; i++) {
        uint64_t index;
        double priority;
        memcpy(&index, indices + 8 * i, sizeof index);
        memcpy(&priority, priorities + 8 * i, sizeof priority);
        uint64_t step = index / lanes;
        ptrdiff_t lane = (ptrdiff_t)(index % lanes);
        const Span *span = &store->spans[lane];
        if (step >= span->count || !(priority >= 0 && priority + eps <= FLT_MAX)) return i;
        Mass new = {.mass = alpha == 1 ? (float)(priority + eps) : powf((float)(priority + eps), alpha)};
        if (!(new.mass <= FLT_MAX)) return i;
        if (new.mass < FLT_MIN) new.mass = FLT_MIN;
        if (step < span->oldest) continue;
        ptrdiff_t slot = slot_after(store, lane, span->oldest_slot, (ptrdiff_t)(step - span->oldest));
        changes[live] = (Change){place_of(store, lane, slot), mass_word(step, new.bits)};
        PREFETCH(store->masses + changes[live].place);
        live++;
    }
    apply(store, changes, live);
    return -1;
}

PyObject *store_prioritize(PyObject *self, PyObject *args) {
    Store *store = (Store *)self;
    Py_buffer indices, priorities;
    float alpha;
    double eps;
    if (!PyArg_ParseTuple(args, "y*y*fd", &indices, &priorities, &alpha, &eps)) return NULL;
    PyObject *result = NULL;
    if (require(store->prioritized && indices.len == priorities.len && eps >= 0, "expected a priority for each index")) {
        ptrdiff_t count = indices.len / 8;
        Change *changes = PyMem_Malloc((size_t)count * sizeof *changes);
        result = changes ? PyLong_FromSsize_t(update(store, changes, indices.buf, priorities.buf, count, alpha, eps))
                         : PyErr_NoMemory();
        PyMem_Free(changes);
    }
    PyBuffer_Release(&indices);
    PyBuffer_Release(&priorities);
    return result;
}
