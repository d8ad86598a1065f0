/* Copies the cells of one window out of the store: a run of them at a time, a column at a time. */
#include "gather.h"

enum {
    /* In cells. A window of several offsets has many small ones, which are copied sooner than memory
       answers. So they are asked for further ahead, and into the second cache, which takes more requests. */
    NARROW_RUN = 16, WIDE_RUN = 128,
    PREFETCHED_BYTES = 1 << 10,     /* of a cell; the CPU follows longer runs by itself */
    JOINED_BYTES = 1 << 14,
};

/* Some cells, found in the store. */
typedef struct {
    ptrdiff_t first, count;
    const Pick *picks[WIDE_RUN];
    const char *records[WIDE_RUN];
    ptrdiff_t slots[WIDE_RUN], offsets[WIDE_RUN]; /* clamped */
    bool inside[WIDE_RUN], is_wide;
    /* Asking for all the lines of the next run at once takes half as long again as asking for one line
       of each cell while a column of this run is copied. */
    ptrdiff_t asked, last; /* in a record: the next line to ask for, and the last byte that is wanted */
} Run;

/* Where the return of each cell ends. */
typedef struct {
    ptrdiff_t steps[WIDE_RUN];
    const char *lasts[WIDE_RUN], *nexts[WIDE_RUN]; /* the records of its last step, and of the one after */
} Ends;

/* Two moves of a constant size, which may overlap, cost less than a call to memcpy. */
#define ENDS(size) (memcpy(out, in, size), memcpy(out + bytes - size, in + bytes - size, size))
#define COPY_EACH(LOOP)                                                                            \
    if (streamed && bytes >= STREAMED_FIELD) LOOP(kernels.stream(out, in, (size_t)bytes))          \
    else if (bytes > 128) LOOP(memcpy(out, in, (size_t)bytes))                                     \
    else if (bytes > 64) LOOP(ENDS(64))                                                            \
    else if (bytes > 32) LOOP(ENDS(32))                                                            \
    else if (bytes > 16) LOOP(ENDS(16))                                                            \
    else if (bytes > 8) LOOP(ENDS(8))                                                              \
    else if (bytes > 4) LOOP(ENDS(4))                                                              \
    else if (bytes > 1) LOOP(ENDS(2))                                                              \
    else if (bytes) LOOP(*out = *in)

static ptrdiff_t next_line(Run *run) {
    run->asked += 64;
    return MIN_OF(run->asked - 64, run->last);
}

#define ROWS(ask, statement)                                                                       \
    for (ptrdiff_t i = 0; i < count; i++, out += bytes) {                                          \
        const char *in = rows[i] + offset;                                                         \
        uintptr_t coming = (uintptr_t)next->records[i];                                            \
        ask;                                                                                       \
        statement;                                                                                 \
    }
#define NARROW_ROWS(statement) ROWS(PREFETCH_NEAR(coming + line), statement)
#define WIDE_ROWS(statement) ROWS(PREFETCH(coming + line); PREFETCH(coming + second), statement)

static void copy_field(char *out, const char *const *rows, ptrdiff_t count, ptrdiff_t offset, ptrdiff_t bytes, bool streamed, Run *next) {
    uintptr_t line = (uintptr_t)next_line(next), second = next->is_wide ? (uintptr_t)next_line(next) : 0;
    if (next->is_wide) {
        COPY_EACH(WIDE_ROWS)
    } else {
        COPY_EACH(NARROW_ROWS)
    }
}

void copy_strided(char *out, ptrdiff_t out_stride, const char *in, ptrdiff_t in_stride, ptrdiff_t count, ptrdiff_t bytes, bool streamed) {
#define PIECES(statement) for (ptrdiff_t i = 0; i < count; i++, out += out_stride, in += in_stride) { statement; }
    COPY_EACH(PIECES)
}

/* Frames that interleave element by element are lined up as planes, and shuffled together. */
static void join_frames(char *out, const char **frames, const Track *track) {
    _Alignas(64) char planes[JOINED_BYTES];
    ptrdiff_t piece = track->piece_bytes, run = track->depth * piece, block = JOINED_BYTES / run & ~31;
    for (ptrdiff_t at = 0; at < track->outer; at += block) {
        ptrdiff_t count = MIN_OF(block, track->outer - at);
        for (ptrdiff_t i = 0; i < track->depth; i++) memcpy(planes + i * count * piece, frames[i] + at * piece, (size_t)(count * piece));
        kernels.join(out + at * run, planes, count, (Pixels){piece, track->depth, track->depth, count * piece, 0});
    }
}

static void copy_twice(char *restrict one, char *restrict other, const char *restrict in, ptrdiff_t bytes) {
    for (ptrdiff_t at = 0; at < bytes - 64; at += 64) memcpy(one + at, in + at, 64), memcpy(other + at, in + at, 64);
    memcpy(one + bytes - 64, in + bytes - 64, 64), memcpy(other + bytes - 64, in + bytes - 64, 64);
}

/* Decodes the handles in `frames`, each once, and oldest first. A frame that is one piece goes straight
   to its places in the batch, and becomes NULL. Any other goes to a plane after the decoder's frame. */
static void decode_stacks(const Store *store, const Track *track, ptrdiff_t lane, Decoder *decoder, const char *frames[2][MAX_GROUP],
                          char *outs[2], ptrdiff_t start, ptrdiff_t count) {
    const char *handles[2 * MAX_GROUP];
    size_t bytes = (size_t)track->frame_bytes;
    for (ptrdiff_t i = 0; i < 2 * count; i++) handles[i] = outs[i >= count] ? frames[i >= count][i % count] : NULL;
    for (ptrdiff_t i = 0; i < 2 * count; i++) {
        const char *handle = handles[i];
        if (!handle) continue;
        Bytes chain = chain_at(store, lane, track, handle);
        const char *frame = decode(track->codec, decoder, chain.start, chain.count);
        frame = track->outer == 1 ? frame : memcpy(decoder->frame + room_for(track->codec) + i * bytes, frame, bytes);
        for (ptrdiff_t k = i; k < 2 * count; k++) {
            if (handles[k] != handle) continue;
            ptrdiff_t side = k >= count, place = k - side * count;
            if (track->outer == 1) memcpy(outs[side] + (start + place) * bytes, frame, bytes);
            frames[side][place] = track->outer == 1 ? NULL : frame, handles[k] = NULL;
        }
    }
}

/* The stacks of `obs` and `next_obs`, or of one. Frames are found newest first, but copied oldest
   first, which the CPU's prefetcher can follow. One that is in both stacks is read once. */
static void copy_stacks(const Gather *gather, const Track *track, char *outs[2], Walk walks[2], Decoder *decoder) {
    ptrdiff_t piece = track->piece_bytes;
    bool joins = track->outer > 1 && track->depth <= MAX_GROUP && piece <= 8 && !(piece & (piece - 1));
    bool pairs = track->outer == 1 && piece >= 64 && !gather->streamed && !track->is_compressed && outs[0] && outs[1];
    for (ptrdiff_t end = track->depth; end > 0; end -= MAX_GROUP) {
        const char *frames[2][MAX_GROUP];
        ptrdiff_t count = MIN_OF(end, MAX_GROUP), start = end - count;
        for (int side = 0; side < 2; side++)
            for (ptrdiff_t i = count - 1; outs[side] && i >= 0; i--) {
                frames[side][i] = walks[side].frame;
                if (start + i) walk_back(gather->store, track, &walks[side]);
            }
        if (track->is_compressed) decode_stacks(gather->store, track, walks[0].lane, decoder, frames, outs, start, count);
        for (int side = 0; side < 2; side++) {
            if (!outs[side]) continue;
            if (joins) join_frames(outs[side], frames[side], track);
            for (ptrdiff_t i = 0; !joins && i < count; i++) {
                char *out = outs[side] + (start + i) * piece;
                if (pairs && !side && i && frames[0][i] == frames[1][i - 1]) {
                    copy_twice(out, outs[1] + (start + i - 1) * piece, frames[0][i], piece);
                    frames[1][i - 1] = NULL;
                } else if (frames[side][i]) {
                    copy_strided(out, track->depth * piece, frames[side][i], piece, track->outer, piece, gather->streamed);
                }
            }
        }
    }
}

static void locate(const Gather *gather, const Window *window, Run *run, ptrdiff_t first, ptrdiff_t count) {
    const Store *store = gather->store;
    ptrdiff_t width = window->width, record_bytes = store->record_bytes, k = first % width;
    const Pick *pick = gather->picks + first / width;
    if (window->only_records) memset(run->inside, true, (size_t)count);
    bool only_picks = width == 1 && !window->offsets[0]; /* as in a plain sample */
    for (ptrdiff_t i = 0; only_picks && i < count; i++) {
        run->picks[i] = pick + i, run->records[i] = record_at(store, pick[i].lane, pick[i].slot);
        run->slots[i] = pick[i].slot, run->offsets[i] = 0, run->inside[i] = true;
    }
    for (ptrdiff_t i = 0; !only_picks && i < count; pick++, k = 0) {
        const char *ring = record_at(store, pick->lane, 0);
        ptrdiff_t slots = slots_of(store, pick->lane), low = -pick->before, high = pick->after, origin = pick->slot;
        ptrdiff_t end = MIN_OF(count, i + width - k);
        if (window->only_records && window->least >= low && window->most <= high && window->least >= -origin && window->most < slots - origin) {
            const char *record = ring + origin * record_bytes; /* the usual row, which is not clamped and does not wrap */
            const ptrdiff_t *distance = window->distances + k;
            while (i < end) run->records[i++] = record + *distance++;
        }
        for (; i < end; i++, k++) {
            ptrdiff_t wish = window->offsets[k], offset = wish < low ? low : MIN_OF(wish, high), slot = origin + offset;
            slot += slot < 0 ? slots : slot >= slots ? -slots : 0;
            run->picks[i] = pick, run->records[i] = ring + slot * record_bytes;
            run->slots[i] = slot, run->offsets[i] = offset, run->inside[i] = offset == wish;
        }
    }
    run->first = first, run->count = count, run->asked = window->low;
    ptrdiff_t later_bytes = MIN_OF(steps_covered(gather, window) - 1, PREFETCHED_BYTES) * record_bytes;
    run->last = window->low + MIN_OF(window->high - window->low + later_bytes, PREFETCHED_BYTES) - 1;
}

/* The lines that no column has asked for, and the links: a step's own, and those back through a stack. */
static void ask_for_the_rest(const Store *store, const Window *window, Run *run) {
    while (window->high && run->asked < run->last + 64)
        for (ptrdiff_t i = 0, line = next_line(run); i < run->count; i++) PREFETCH((uintptr_t)run->records[i] + (uintptr_t)line);
    if (!window->reads_obs) return;
    ptrdiff_t links = store->tracks[0].links;
    for (ptrdiff_t back = MIN_OF(earlier_records(store), MAX_GROUP); back >= (links >= window->low && links <= run->last); back--)
        for (ptrdiff_t i = 0; i < run->count; i++) PREFETCH((uintptr_t)run->records[i] + (uintptr_t)(links - back * store->record_bytes));
}

INLINE const char *record_after(const Store *store, const Run *run, ptrdiff_t i, ptrdiff_t steps) {
    return record_at(store, run->picks[i]->lane, slot_after(store, run->picks[i]->lane, run->slots[i], steps));
}

/* A return stops at the end of its episode, and at the newest step. */
static void find_ends(const Store *store, const Run *run, ptrdiff_t n_step, Ends *ends) {
    for (ptrdiff_t i = 0; n_step == 1 && i < run->count; i++)
        ends->steps[i] = 1, ends->lasts[i] = run->records[i], ends->nexts[i] = record_after(store, run, i, 1);
    for (ptrdiff_t i = 0; n_step > 1 && i < run->count; i++) {
        ptrdiff_t steps = 1, most = MIN_OF(n_step, run->picks[i]->after - run->offsets[i] + 1);
        const char *last = run->records[i], *next = record_after(store, run, i, 1);
        while (steps < most && !next[store->first_offset]) last = next, next = record_after(store, run, i, ++steps);
        ends->steps[i] = steps, ends->lasts[i] = last, ends->nexts[i] = next;
    }
}

/* Sums in double precision and rounds once. */
#define SUM_REWARDS(type)                                                                          \
    for (ptrdiff_t at = 0; at < bytes; at += sizeof(type)) {                                       \
        type value;                                                                                \
        double sum = 0, discount = 1;                                                              \
        for (ptrdiff_t k = 0; k < steps; k++, discount *= gather->gamma) {                         \
            memcpy(&value, record_after(store, run, i, k) + store->offsets[leaf] + at, sizeof value); \
            sum += discount * value;                                                               \
        }                                                                                          \
        value = (type)sum;                                                                         \
        memcpy(out + at, &value, sizeof value);                                                    \
    }

static void sum_rewards(const Gather *gather, const Run *run, ptrdiff_t i, ptrdiff_t steps, ptrdiff_t leaf, char *out) {
    const Store *store = gather->store;
    ptrdiff_t bytes = store->plan->leaves[leaf].bytes;
    if (store->plan->leaves[leaf].dtype == F32) SUM_REWARDS(float)
    else SUM_REWARDS(double)
}

INLINE char *target_of(const Gather *gather, ptrdiff_t target, const Run *run, ptrdiff_t bytes) {
    return target < 0 ? NULL : (char *)gather->targets[target].buf + run->first * bytes;
}

static void copy_obs(const Gather *gather, const Column *column, const Run *run, const Ends *ends, Run *next) {
    const Store *store = gather->store;
    const Track *track = &store->tracks[column->leaf];
    ptrdiff_t bytes = column->bytes;
    bool is_next = column->kind == NEXT_OBS;
    char *out = target_of(gather, column->target, run, bytes), *twin = target_of(gather, column->twin, run, bytes);
    if (is_next && twin) return; /* done with the other side */
    if (is_next && !is_walked(track)) {
        copy_field(out, ends->nexts, run->count, track->frame, bytes, gather->streamed, next);
        return;
    }
    const char *frames[WIDE_RUN];
    ptrdiff_t planes = track->outer > 1 ? 2 * MIN_OF(track->depth, MAX_GROUP) : 0;
    Decoder decoder = {.frame = track->is_compressed ? malloc((size_t)((1 + planes) * room_for(track->codec))) : NULL};
    if (track->is_compressed && !decoder.frame) {
        *gather->lacks_memory = true;
        return;
    }
    for (ptrdiff_t i = 0; i < run->count; i++) {
        ptrdiff_t lane = run->picks[i]->lane, slot = run->slots[i];
        Link link = read_link(run->records[i] + track->links + OBS_LINK);
        frames[i] = link ? entry_at(store, lane, track, link) : run->records[i] + track->frame;
        if (!is_walked(track)) continue;
        Walk walks[2] = {{frames[i], link, lane, slot}};
        if (is_next || twin) walks[1] = walk_from(store, track, lane, slot_after(store, lane, slot, ends->steps[i]), IN_RING);
        copy_stacks(gather, track, (char *[]){is_next ? NULL : out + i * bytes, is_next ? out + i * bytes : twin ? twin + i * bytes : NULL}, walks, &decoder);
    }
    if (!is_walked(track)) copy_field(out, frames, run->count, 0, bytes, gather->streamed, next);
    if (decoder.frame) free(decoder.frame);
}

#define EACH_CELL for (ptrdiff_t i = 0; i < count; i++)

static void copy_column(const Gather *gather, const Column *column, const Run *run, const Ends *ends, Run *next) {
    const Store *store = gather->store;
    ptrdiff_t count = run->count, bytes = column->bytes, leaf = column->leaf;
    char *out = target_of(gather, column->target, run, bytes);
    uint64_t lanes = (uint64_t)store->envs + 1;
    switch (column->kind) {
    case OBS:
    case NEXT_OBS: copy_obs(gather, column, run, ends, next); break;
    case END_FLAG: copy_field(out, ends->lasts, count, store->offsets[leaf], bytes, false, next); break;
    case REWARD:
    case FIELD:
        copy_field(out, run->records, count, store->offsets[leaf], bytes, gather->streamed, next);
        if (column->kind == REWARD && gather->n_step > 1)
            EACH_CELL if (ends->steps[i] > 1) sum_rewards(gather, run, i, ends->steps[i], leaf, out + i * bytes);
        break;
    case FIRST: copy_field(out, run->records, count, store->first_offset, 1, false, next); break;
    case DISCOUNT:
        EACH_CELL {
            double discount = gather->gamma;
            for (ptrdiff_t k = 1; k < ends->steps[i]; k++) discount *= gather->gamma;
            ((float *)out)[i] = (float)discount * (float)!ends->lasts[i][store->offsets[terminated_leaf(store)]];
        }
        break;
    case INDEX: EACH_CELL ((uint64_t *)out)[i] = (run->picks[i]->step + (uint64_t)run->offsets[i]) * lanes + (uint64_t)run->picks[i]->lane; break;
    case WEIGHT: /* gather.c turns the masses into weights, once all rows are known */
    case MASS: EACH_CELL ((float *)out)[i] = run->picks[i]->mass; break;
    default: memcpy(out, run->inside, (size_t)count);
    }
}

void copy_cells(const Gather *gather, const Window *window, ptrdiff_t first, ptrdiff_t end) {
    Run runs[2], *run = runs, *next = runs + 1, *done;
    run->is_wide = next->is_wide = window->width > 1 && window->high - window->low <= PREFETCHED_BYTES;
    ptrdiff_t most = run->is_wide ? WIDE_RUN : NARROW_RUN;
    Ends ends;
    memset(run->records, 0, (size_t)most * sizeof *run->records), memset(next->records, 0, (size_t)most * sizeof *next->records);
    for (run->count = 0; run->count || first < end; first += next->count, done = run, run = next, next = done) { /* the first turn only asks */
        locate(gather, window, next, first, MIN_OF(most, end - first));
        if (window->reads_end) find_ends(gather->store, run, steps_covered(gather, window), &ends);
        for (ptrdiff_t i = 0; run->count && i < window->count; i++) copy_column(gather, &window->columns[i], run, &ends, next);
        ask_for_the_rest(gather->store, window, next);
    }
}
