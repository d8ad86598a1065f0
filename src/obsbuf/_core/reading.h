/* The reading side of the store: which steps to draw, and what to copy out for each.

   `draw.c` and `find.c` give a Pick for each row of a batch. `gather.c` then fills the targets of a
   Reading, which `reading.c` compiles once from a _steps/plans.py `ReadPlan`. Choosing keeps the GIL,
   which guards the generator, `spans`, the tree of masses and the list of episodes. */
#pragma once
#include "store.h"

/* Which steps may be drawn, as `Fit` in _steps/plans.py. */
typedef struct {
    ptrdiff_t before, after; /* the least steps of its episode on either side */
    ptrdiff_t length;        /* the least steps of its lane, from it on */
    int from_start;
} Fit;

/* A row of a batch, before it is copied. Its offsets are clamped to between -before and after. */
typedef struct {
    uint64_t step;
    int64_t slot, before, after;
    int32_t lane;
    float mass;
} Pick;

/* A column's kind. Those up to FIELD are leaves of the plan; reading.c has the names of the rest. */
typedef enum {
    OBS, NEXT_OBS, END_FLAG, REWARD, FIELD,
    FIRST, DISCOUNT, INDEX, WEIGHT, MASS, MASK, COLUMN_KINDS
} ColumnKind;

typedef struct {
    ColumnKind kind;
    ptrdiff_t leaf, bytes, target; /* for the observation, `leaf` numbers the track */
    ptrdiff_t twin;                /* the target for the other side of the same stack, or -1 */
} Column;

/* Columns that are read at the same offsets. A cell is one offset of one row. */
typedef struct {
    int64_t *offsets, least, most;
    ptrdiff_t *distances; /* the offsets in bytes, for those that are within a ring */
    Column *columns;
    ptrdiff_t width, count;
    ptrdiff_t low, high; /* the bytes that a cell reads, from the start of its record */
    bool reads_obs, reads_end, only_records; /* the last: no column needs a cell's step or slot */
    int is_return; /* a cell covers `n_step` steps, and not one */
} Window;

struct Reading {
    PyObject_HEAD
    Store *store;
    Fit fit;
    bool in_episode;     /* whether picks need the edges of their episodes */
    ptrdiff_t look_back; /* the most steps that any offset goes back */
    Window *windows;
    ptrdiff_t window_count, target_count, row_bytes;
};

/* The stored steps of an episode. */
typedef struct {
    uint64_t start, stop;
} Episode;

/* episodes.c. `follow_episodes` comes after `look_at_lanes`, and before the others. */
bool follow_episodes(Store *store);
Episode episode_of(const Store *store, ptrdiff_t lane, uint64_t step);
ptrdiff_t episode_count(const Store *store, ptrdiff_t lane);
Episode nth_episode(const Store *store, ptrdiff_t lane, ptrdiff_t n);
/* Whether it has its true first step, and has ended or been cut. */
bool is_whole(const Store *store, ptrdiff_t lane, Episode episode);

/* priorities.c. `follow_masses` comes after `look_at_lanes`, and before the others. */
bool follow_masses(Store *store);
double mass_between(const Store *store, ptrdiff_t lane, uint64_t start, uint64_t stop);
/* Sets the lane, slot and mass of each pick. */
void draw_by_mass(Store *store, Pick *picks, ptrdiff_t count);

/* draw.c. 1: done. 0: no step fits. -1: error. */
int draw_picks(const Reading *reading, Pick *picks, ptrdiff_t count);
/* Picks travel through Python in a bytearray, whose memory is aligned as malloc's is. */
PyObject *new_picks(Py_ssize_t count, Pick **picks);

/* A step that `spans` holds. Its edges are those of the lane, and it looks back on nothing. */
INLINE Pick pick_at(const Store *store, ptrdiff_t lane, uint64_t step, float mass) {
    const Span *span = &store->spans[lane];
    ptrdiff_t slot = slot_after(store, lane, span->oldest_slot, (ptrdiff_t)(step - span->oldest));
    return (Pick){step, slot, 0, (int64_t)(span->count - 1 - step), (int32_t)lane, mass};
}

INLINE void bound_pick(Pick *pick, Episode episode, ptrdiff_t look_back) {
    pick->before = MIN_OF((int64_t)(pick->step - episode.start), look_back);
    pick->after = (int64_t)(episode.stop - 1 - pick->step);
}

/* NULL, with an exception set, unless `object` is a reading of this store. */
const Reading *reading_of(PyObject *store, PyObject *object);
