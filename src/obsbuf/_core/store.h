/* The replay store. docs/architecture.md draws it.

   A lane is a ring of records and a count of published steps that never resets. Each env has one,
   and the last belongs to `extend`. Step t owns the links and fields of record t, and the frames of
   record t + 1, which top its `next_obs`.

   Each leaf of the observation is a track: a stack of `depth` frames, 1 without `history`. A stack
   is read from its newest frame back, along links. IN_RING, the usual one, says that the step's
   `obs` is the previous `next_obs`, or that its `next_obs` is its `obs` moved on by one frame. Any
   other link leads to a chain of the lane's overflow entries, which may end in padding.

   In a compressed track, records and entries hold a handle in place of each frame. It names some
   bytes in the lane's segments: see segments.c and codec.h.

   Beside `capacity` steps, a ring holds the `depth - 1` records that the oldest step looks back on,
   the newest frames, and the spare that the writer fills before it publishes.

   A lane has one writer at a time. Readers take no lock and leave no trace: they copy a step, then
   look at the count again and discard the copy if the step was evicted meanwhile. All that processes
   share is in one block, which starts as zeros and holds no pointer. */
#pragma once
#include "binding.h"
#include "codec.h"

#include <float.h>
#include <stdatomic.h>

typedef uint32_t Link;
enum { IN_RING = 0, REPEATS = 1, ZEROS = 2, FIRST_ENTRY = 3 };
/* Where the two links are: after a record's frames, and after an entry's frame. */
enum { OBS_LINK = 0, NEXT_OBS_LINK = 4, OLDER_LINK = 0, FREE_LINK = 4 };

typedef struct {
    _Alignas(64) _Atomic uint64_t logged; /* priority changes, ever */
    _Atomic uint64_t readers;
    _Atomic bool lent;    /* the memory set aside for the envs' rings has gone to the last lane */
    _Atomic uint32_t max_mass; /* the bits of the largest so far, which new steps get */
} Common;

typedef struct {
    Link used, free; /* entries ever used; the first of those that are free again */
} Entries;

typedef struct {
    uint32_t oldest, last; /* the first segment that is in use, and the highest that ever was */
} Circle;

typedef struct {
    Entries now, draft; /* `draft` counts the step that is being written too */
    Circle circle;
} Overflow;

typedef struct {
    _Atomic uint64_t count, floor; /* steps below `floor` were cleared */
    /* The rest belongs to the writer. */
    uint64_t origin;            /* the number of its very first step */
    bool publishing;            /* if the next writer finds this set, the last one was killed */
    bool ended, cut;            /* the last row ended an episode; the next starts one in any case */
    uint8_t breaks, jumps, odd_resets; /* evidence for the warnings */
    Overflow overflows[];       /* one for each track */
} Lane;

/* A compressed frame: some bytes of a segment. A handle of zeros is a frame of zeros. */
typedef struct {
    uint32_t segment, start, end;
} Handle;

typedef struct {
    uint64_t left_at; /* the last step that can have written to it */
    uint32_t next;    /* in the circle */
} Segment;

/* What a process remembers of a lane's newest frames, so that it need not decode them. */
typedef struct {
    uint64_t count;   /* of the lane, when this was true; 0 if never */
    ptrdiff_t newest; /* among the recent frames */
    Handle last;
    Chain chain;
} FrameWriter;

/* The leaf is `outer` runs of `depth` pieces, and a frame is one piece of each run. */
typedef struct {
    ptrdiff_t axis, depth, outer, piece_bytes, frame_bytes;
    ptrdiff_t stored_bytes;       /* of a frame, or of a handle */
    ptrdiff_t frame, links;       /* offsets in a record */
    ptrdiff_t entry_bytes, start; /* its overflow begins `start` bytes for each slot into the lane's */

    bool is_compressed;
    Codec codec;
    ptrdiff_t segment_bytes, segment_frames;  /* it holds at least that many */
    ptrdiff_t segments, notes;                /* offsets in the block, for the first lane */
    FrameWriter *writers;                     /* this process's own, as are the next two */
    char *recent, *scratch;                   /* `depth + 1` frames for each lane; room to encode or decode one */
} Track;

/* What an `add` has prepared for one row of its arguments. */
typedef struct {
    ptrdiff_t row, lane, slot;
    char *record, *following;
    uint32_t mass;       /* its bits, or 0 for the largest so far */
    bool shared, shifts; /* obs is the last next_obs; next_obs is obs moved on */
    bool moves;          /* a compressed frame has changed in the row after an episode's end */
} Pending;

/* A lane's steps at one moment. Those from `oldest` to before `stop` can be drawn. */
typedef struct {
    uint64_t oldest, stop, count;
    uint64_t end; /* how many can be drawn in this lane and all earlier ones */
    ptrdiff_t oldest_slot;
} Span;

typedef struct Tree Tree;
typedef struct Episodes Episodes;
typedef struct Reading Reading;

typedef struct {
    PyObject_HEAD
    /* Leaves: obs, as many of next_obs, terminated, truncated, `reward_leaves`, then the rest. */
    Plan *plan;
    Py_ssize_t obs_leaves, reward_leaves, envs, capacity, spare_slots;
    int drops_reset_rows, prioritized, threads, fd;
    bool sums_rewards; /* whether it can: they are all wide floats */
    bool compresses;   /* some track */

    Track *tracks;
    ptrdiff_t *offsets, first_offset; /* in a record, of the other leaves and of the `first` flag */
    ptrdiff_t slots, all_slots;       /* of an env's lane; of all lanes */
    ptrdiff_t lane_bytes, record_bytes, row_bytes, overflow_bytes, stack_bytes, log_size;
    Py_buffer block;
    Common *common;
    char *lanes, *rings, *overflow;
    _Atomic uint64_t *log, *masses;

    /* The rest is this process's own. The GIL guards it, but for what only `add` uses. */
    unsigned long long random;
    Py_ssize_t redraws;
    long disk_reads; /* of the process, at the last gather */
    Span *spans;
    Tree *tree;
    Episodes *episodes; /* for each lane */
    uint64_t updates;   /* calls that wrote back */
    char *zeros, *stacks; /* a frame; room for two stacks */
    Pending *pending;
    Py_ssize_t rows;               /* of the `add` in progress */
    Py_ssize_t allowance, drafted; /* bytes of new memory: the most allowed, and in this `add` */
} Store;

/* Sizes stop growing here, which no allocation can reach, so none of them wraps. */
#define TOO_LARGE (PTRDIFF_MAX / 4)
INLINE ptrdiff_t times(ptrdiff_t a, ptrdiff_t b) { return (a | b) >> 30 && b && a > TOO_LARGE / b ? TOO_LARGE : a * b; }

INLINE Lane *lane_of(const Store *store, ptrdiff_t lane) { return (Lane *)(store->lanes + lane * store->lane_bytes); }
INLINE ptrdiff_t capacity_of(const Store *store, ptrdiff_t lane) { return store->capacity * (lane < store->envs ? 1 : store->envs); }
INLINE ptrdiff_t slots_of(const Store *store, ptrdiff_t lane) { return store->slots - store->capacity + capacity_of(store, lane); }
INLINE ptrdiff_t slot_of(const Store *store, ptrdiff_t lane, uint64_t step) { return (ptrdiff_t)(step % (uint64_t)slots_of(store, lane)); }
/* Numbers the slots of all lanes. */
INLINE ptrdiff_t place_of(const Store *store, ptrdiff_t lane, ptrdiff_t slot) { return lane * store->slots + slot; }
INLINE ptrdiff_t terminated_leaf(const Store *store) { return 2 * store->obs_leaves; }
INLINE uint64_t count_of(const Store *store, ptrdiff_t lane) { /* pairs with the release store in add.c */
    return atomic_load_explicit(&lane_of(store, lane)->count, memory_order_acquire);
}

/* `steps` is at most one lap. */
INLINE ptrdiff_t slot_after(const Store *store, ptrdiff_t lane, ptrdiff_t slot, ptrdiff_t steps) {
    return slot + steps - (slot + steps >= slots_of(store, lane) ? slots_of(store, lane) : 0);
}

INLINE char *record_at(const Store *store, ptrdiff_t lane, ptrdiff_t slot) {
    return store->rings + place_of(store, lane, slot) * store->record_bytes;
}

INLINE bool ends_episode(const Store *store, const char *record) {
    return record[store->offsets[terminated_leaf(store)]] || record[store->offsets[terminated_leaf(store) + 1]];
}

INLINE Link read_link(const char *at) {
    Link link;
    memcpy(&link, at, sizeof link);
    return link;
}

INLINE void write_link(char *at, Link link) { memcpy(at, &link, sizeof link); }

/* Enough for steps that share nothing. */
INLINE ptrdiff_t entries_of(const Store *store, ptrdiff_t lane, const Track *track) {
    return slots_of(store, lane) * (2 * track->depth - 1);
}

/* A link that was read during an overwrite can be anything, and is clamped. */
INLINE char *entry_at(const Store *store, ptrdiff_t lane, const Track *track, Link link) {
    ptrdiff_t entry = MIN_OF((ptrdiff_t)(Link)(link - FIRST_ENTRY), entries_of(store, lane, track) - 1);
    return store->overflow + place_of(store, lane, 0) * store->overflow_bytes + slots_of(store, lane) * track->start +
           entry * track->entry_bytes;
}

/* Enough for steps that share nothing, and whose frames do not shrink. */
INLINE ptrdiff_t segments_of(const Store *store, ptrdiff_t lane, const Track *track) {
    return times(slots_of(store, lane) + 2, 2 * track->depth) / track->segment_frames + 4;
}

INLINE char *segment_at(const Store *store, ptrdiff_t lane, const Track *track, ptrdiff_t segment) {
    return (char *)store->block.buf + track->segments + (lane * segments_of(store, 0, track) + segment) * track->segment_bytes;
}

typedef struct {
    const char *start;
    ptrdiff_t count;
} Bytes;

/* A handle that was read during an overwrite can be anything, and is clamped. */
INLINE Bytes chain_at(const Store *store, ptrdiff_t lane, const Track *track, const char *stored) {
    Handle handle;
    memcpy(&handle, stored, sizeof handle);
    atomic_signal_fence(memory_order_seq_cst); /* so that it is not read again */
    ptrdiff_t end = MIN_OF((ptrdiff_t)handle.end, track->segment_bytes - SLACK_BYTES), start = MIN_OF((ptrdiff_t)handle.start, end);
    ptrdiff_t segment = MIN_OF((ptrdiff_t)handle.segment, segments_of(store, lane, track) - 1);
    return (Bytes){segment_at(store, lane, track, segment) + start, end - start};
}

INLINE void write_links(const Pending *pending, const Track *track, Link obs, Link next_obs) {
    write_link(pending->record + track->links + OBS_LINK, obs);
    if (track->depth > 1) write_link(pending->record + track->links + NEXT_OBS_LINK, next_obs);
}

/* Whether it is read frame by frame. Any other is simply a field of its records and entries. */
INLINE bool is_walked(const Track *track) { return track->depth > 1 || track->is_compressed; }

/* A place in a stack: a frame, and the link that led to it. */
typedef struct {
    const char *frame;
    Link link;
    ptrdiff_t lane, slot;
} Walk;

INLINE Walk walk_from(const Store *store, const Track *track, ptrdiff_t lane, ptrdiff_t slot, Link link) {
    return (Walk){link ? entry_at(store, lane, track, link) : record_at(store, lane, slot) + track->frame, link, lane, slot};
}

INLINE void walk_back(const Store *store, const Track *track, Walk *walk) {
    if (walk->link == IN_RING) {
        walk->slot = (walk->slot ? walk->slot : slots_of(store, walk->lane)) - 1;
        const char *links = record_at(store, walk->lane, walk->slot) + track->links;
        if (!(walk->link = read_link(links + NEXT_OBS_LINK))) walk->link = read_link(links + OBS_LINK);
    } else if (walk->link >= FIRST_ENTRY) {
        walk->link = read_link(walk->frame + track->stored_bytes + OLDER_LINK);
    }
    if (walk->link == ZEROS) walk->frame = store->zeros;
    else if (walk->link != REPEATS) *walk = walk_from(store, track, walk->lane, walk->slot, walk->link);
}

typedef union {
    uint32_t bits;
    float mass;
} Mass;

INLINE bool is_mass_or_none(uint32_t bits) { return !bits || ((Mass){bits}.mass >= FLT_MIN && (Mass){bits}.mass <= FLT_MAX); }

/* A step's mass is its weight in prioritized draws. It shares a word with the low half of the step's
   number, so that an update cannot land on the step that took its slot. */
INLINE uint64_t mass_word(uint64_t step, uint32_t bits) { return step << 32 | bits; }

/* SplitMix64 (Steele, Lea and Flood, 2014), as in _replay/device_draws.py. */
INLINE uint64_t next_random(unsigned long long *state) {
    uint64_t z = *state += UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
    return z ^ z >> 31;
}

/* From 0 to below 1. */
INLINE double random_fraction(unsigned long long *state) { return (double)(int64_t)(next_random(state) >> 11) * 0x1p-53; }

/* The results of `add`, mirrored in _replay/advice.py. Negative ones changed nothing. */
enum { REFUSED = -2, NEEDS_MEMORY = -1, ADDED = 0, KEEPS_BREAKING = 1, KEEPS_JUMPING = 2, LOOKS_NEXT_STEP = 4, LOOKS_SAME_STEP = 8 };

/* add.c, for the pending rows in this order. `write_stacks` takes frames that lie one after another. */
int begin_step(Store *store);
int write_stacks(Store *store, Pending *pending, const Track *track, const char *obs, const char *next);
/* For steps in bulk, whose `first` flags are set where they are known. Only the earliest may have links. */
void publish_block(Store *store, Pending *pending, ptrdiff_t count, const uint32_t *masses);

/* segments.c. A step has `begin_frames`, then `compress_frame` for each new one, or else a single
   `append_encoded` after the handle `last`; and `end_frames` once it is published. False: no room. */
void begin_frames(Store *store, const Pending *pending, const Track *track);
bool compress_frame(Store *store, ptrdiff_t lane, const Track *track, char *handle, const char *frame);
bool append_encoded(Store *store, ptrdiff_t lane, const Track *track, Handle *last, const char *in, ptrdiff_t bytes, bool is_patch,
                    uint64_t step);
void end_frames(Store *store, const Pending *pending, const Track *track);
/* Takes the pages for what is about to be appended, in half the time of a fault for each. */
void expect_bytes(const Store *store, ptrdiff_t lane, const Track *track, Handle last, ptrdiff_t bytes);
char *recent_frame(const Store *store, ptrdiff_t lane, const Track *track, ptrdiff_t age);
ptrdiff_t compressed_bytes(const Store *store, ptrdiff_t lane, const Track *track);

/* overflow.c. `take_entry` drafts an entry, and gives IN_RING if there is no room. */
bool make_room(Store *store, const char *start, ptrdiff_t bytes);
Link take_entry(Store *store, ptrdiff_t lane, ptrdiff_t leaf);
void free_entries(Store *store, ptrdiff_t lane, const char *record);
void find_free_entries(Store *store, ptrdiff_t lane);

/* cells.c */
void copy_strided(char *out, ptrdiff_t out_stride, const char *in, ptrdiff_t in_stride, ptrdiff_t count, ptrdiff_t bytes, bool streamed);

/* draw.c. `look_at_lanes` fills `spans` for windows of `length` steps and returns their number. */
uint64_t look_at_lanes(Store *store, uint64_t length);

/* priorities.c */
float mass_at(const Store *store, ptrdiff_t place);
void raise_max_mass(Store *store, uint32_t bits);
void free_tree(Tree *tree);

void free_episodes(Store *store);

PyObject *store_add(PyObject *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *store_extend(PyObject *self, PyObject *args);
PyObject *store_export(PyObject *self, PyObject *args);
PyObject *store_import(PyObject *self, PyObject *args);
PyObject *store_draw(PyObject *self, PyObject *args);
PyObject *store_find(PyObject *self, PyObject *args);
PyObject *store_gather(PyObject *self, PyObject *args);
PyObject *store_sample(PyObject *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *store_prioritize(PyObject *self, PyObject *args);
PyObject *store_mass(PyObject *self, PyObject *reading);
PyObject *store_extent(PyObject *self, PyObject *args);
PyObject *store_update(PyObject *self, PyObject *args);
