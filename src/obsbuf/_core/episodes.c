/* Where episodes begin and end. Each process keeps a list for each lane, and brings it up to date from
   the `first` flags of new steps before it reads. So `add` pays nothing for it, and a killed writer
   leaves nothing to repair.

   A flag that is read during an overwrite can be wrong, but only that of an evicted step, and
   gather.c discards every row that reaches one of those. */
#include "reading.h"

enum { STEPS_PER_HINT = 64, FLAGS_AHEAD = 16 };

/* Episodes are numbered as they are found. Both arrays are rings, whose sizes are powers of two. */
struct Episodes {
    uint64_t *starts, room, oldest, end; /* the first step of the episodes from `oldest` to before `end` */
    uint64_t *hints, hint_count;         /* the episode of every 64th step, so that no search is long */
    uint64_t seen;                       /* the step to look at next */
};

INLINE uint64_t *start_of(const Episodes *list, uint64_t episode) { return &list->starts[episode & (list->room - 1)]; }
INLINE uint64_t *hint_for(const Episodes *list, uint64_t step) { return &list->hints[step / STEPS_PER_HINT & (list->hint_count - 1)]; }

static bool append(Episodes *list, uint64_t start) {
    if (list->end - list->oldest == list->room) {
        Episodes old = *list;
        uint64_t room = old.room ? 2 * old.room : 8, *starts = PyMem_Malloc(room * sizeof *starts);
        if (!starts) return false;
        list->starts = starts, list->room = room;
        for (uint64_t episode = old.oldest; episode < old.end; episode++) *start_of(list, episode) = *start_of(&old, episode);
        PyMem_Free(old.starts);
    }
    *start_of(list, list->end++) = start;
    return true;
}

static bool follow_lane(const Store *store, ptrdiff_t lane, Episodes *list) {
    const Span *span = &store->spans[lane];
    if (list->oldest == list->end || list->seen <= span->oldest || span->oldest < *start_of(list, list->oldest))
        list->oldest = list->end, list->seen = span->oldest;
    while (list->oldest + 1 < list->end && *start_of(list, list->oldest + 1) <= span->oldest) list->oldest++;
    if (list->seen >= span->count) return true;
    if (!list->hints) {
        for (list->hint_count = 2; list->hint_count < (uint64_t)capacity_of(store, lane) / STEPS_PER_HINT + 2;) list->hint_count *= 2;
        if (!(list->hints = PyMem_Calloc(list->hint_count, sizeof *list->hints))) return false;
    }
    for (ptrdiff_t slot = slot_of(store, lane, list->seen); list->seen < span->count; list->seen++) {
        const char *flag = record_at(store, lane, slot) + store->first_offset;
        bool is_oldest = list->oldest == list->end;
        PREFETCH((uintptr_t)flag + FLAGS_AHEAD * (uintptr_t)store->record_bytes);
        if ((*flag || is_oldest) && !append(list, list->seen)) return false;
        if (is_oldest || list->seen % STEPS_PER_HINT == 0) *hint_for(list, list->seen) = list->end - 1;
        slot = slot_after(store, lane, slot, 1);
    }
    return true;
}

bool follow_episodes(Store *store) {
    bool done = store->episodes || (store->episodes = PyMem_Calloc((size_t)store->envs + 1, sizeof(Episodes)));
    for (ptrdiff_t lane = 0; done && lane <= store->envs; lane++) done = follow_lane(store, lane, &store->episodes[lane]);
    if (!done) PyErr_NoMemory();
    return done;
}

void free_episodes(Store *store) {
    for (ptrdiff_t lane = 0; store->episodes && lane <= store->envs; lane++)
        PyMem_Free(store->episodes[lane].starts), PyMem_Free(store->episodes[lane].hints);
    PyMem_Free(store->episodes);
}

ptrdiff_t episode_count(const Store *store, ptrdiff_t lane) { return (ptrdiff_t)(store->episodes[lane].end - store->episodes[lane].oldest); }

Episode nth_episode(const Store *store, ptrdiff_t lane, ptrdiff_t n) {
    const Episodes *list = &store->episodes[lane];
    uint64_t episode = list->oldest + (uint64_t)n;
    return (Episode){n ? *start_of(list, episode) : store->spans[lane].oldest,
                     episode + 1 < list->end ? *start_of(list, episode + 1) : store->spans[lane].count};
}

Episode episode_of(const Store *store, ptrdiff_t lane, uint64_t step) {
    const Episodes *list = &store->episodes[lane];
    uint64_t hint = *hint_for(list, step), episode = hint > list->oldest ? hint : list->oldest;
    if (episode + 1 < list->end) episode += *start_of(list, episode + 1) <= step; /* the usual case, with no branch to miss */
    while (episode + 1 < list->end && *start_of(list, episode + 1) <= step) episode++;
    return nth_episode(store, lane, (ptrdiff_t)(episode - list->oldest));
}

bool is_whole(const Store *store, ptrdiff_t lane, Episode episode) {
    const Span *span = &store->spans[lane];
    if (episode.start == span->oldest && !record_at(store, lane, span->oldest_slot)[store->first_offset]) return false;
    if (episode.stop < span->count || ends_episode(store, record_at(store, lane, slot_of(store, lane, span->count - 1)))) return true;
    bool is_cut = lane_of(store, lane)->cut; /* which is about that step only if no other has come since */
    atomic_thread_fence(memory_order_acquire);
    return is_cut && count_of(store, lane) == span->count;
}
