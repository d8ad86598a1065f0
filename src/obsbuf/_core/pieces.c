/* Moves runs of steps between a store and the tables of a _replay/pieces.py `Piece`, with each frame
   once, and compressed frames as they are. Files and shards are made of those. */
#include "store.h"

enum { MOST_FAILURES = 1000, BLOCK_BYTES = 1 << 14, LEAST_BLOCK = 16, MOST_BLOCK = 256 };

typedef struct {
    Py_buffer view;
    char *data;
    ptrdiff_t rows, width;
    int64_t base;            /* the number of its first row, in the file */
    ptrdiff_t used, drafted; /* rows: of whole steps, and with the step in progress */
    bool is_whole[2];        /* of frames: obs and next_obs are not the last ones, moved on */
    Bytes chain;             /* of compressed bytes: the chain that it ends with */
} Table;

typedef struct {
    int64_t table, offset; /* a table of -1 is absent */
} Place;

typedef struct {
    Store *store;
    Table *tables;
    ptrdiff_t table_count, rows, rows_done;         /* the rows that all columns of steps have; of those, exported */
    Place *leaves, *first, *mass, *frames, *chains; /* one array; the last two have one for each track */
} Piece;

/* In a table, a compressed frame is where its bytes start and end. */
typedef struct {
    int64_t start, end;
} Range;

#define EACH_TRACK for (const Track *track = store->tracks; track < store->tracks + store->obs_leaves; track++)
#define EACH_TABLE for (Table *table = piece->tables; table < piece->tables + piece->table_count; table++)

INLINE char *cell(const Piece *piece, Place place, ptrdiff_t row) {
    return piece->tables[place.table].data + row * piece->tables[place.table].width + place.offset;
}

static bool fits(const Piece *piece, Place place, ptrdiff_t bytes) {
    return place.table >= 0 && place.table < piece->table_count && place.offset >= 0 && place.offset <= piece->tables[place.table].width - bytes;
}

static bool places_fit(Piece *piece) {
    const Store *store = piece->store;
    piece->rows = PTRDIFF_MAX;
    for (const Place *place = piece->leaves; place <= piece->mass; place++) {
        ptrdiff_t leaf = place - piece->leaves;
        if (place == piece->mass && place->table < 0) continue;
        if (!fits(piece, *place, place == piece->mass ? 4 : place == piece->first ? 1 : leaf < terminated_leaf(store) ? 8 : store->plan->leaves[leaf].bytes))
            return false;
        piece->rows = MIN_OF(piece->rows, piece->tables[place->table].rows);
    }
    EACH_TRACK {
        Place chains = piece->chains[track - store->tracks];
        if (!fits(piece, piece->frames[track - store->tracks], track->is_compressed ? (ptrdiff_t)sizeof(Range) : track->frame_bytes) ||
            (track->is_compressed && (!fits(piece, chains, 1) || piece->tables[chains.table].width != 1)))
            return false;
    }
    return piece->mass->table < 0 || store->prioritized;
}

static void close_piece(Piece *piece) {
    EACH_TABLE PyBuffer_Release(&table->view);
    PyMem_Free(piece->tables), PyMem_Free(piece->leaves);
}

/* `tables` has a 2-D array of bytes and a base for each. Call `close_piece` afterwards in every case. */
static bool open_piece(Piece *piece, const Py_buffer *places, PyObject *tables, int flags) {
    const Store *store = piece->store;
    if (!require(places->len == (store->plan->leaf_count + 2 + 2 * store->obs_leaves) * (Py_ssize_t)sizeof(Place), "expected a place for each column"))
        return false;
    if (!(piece->tables = PyMem_Calloc((size_t)PyTuple_Size(tables), sizeof(Table))) || !(piece->leaves = PyMem_Malloc((size_t)places->len)))
        return PyErr_NoMemory(), false;
    memcpy(piece->leaves, places->buf, (size_t)places->len);
    piece->first = piece->leaves + store->plan->leaf_count, piece->mass = piece->first + 1;
    piece->frames = piece->mass + 1, piece->chains = piece->frames + store->obs_leaves;
    piece->table_count = PyTuple_Size(tables);
    EACH_TABLE {
        PyObject *array;
        long long base;
        if (!PyArg_Parse(PyTuple_GetItem(tables, table - piece->tables), "(OL)", &array, &base) ||
            PyObject_GetBuffer(array, &table->view, PyBUF_C_CONTIGUOUS | flags) ||
            !require(table->view.ndim == 2 && table->view.itemsize == 1 && base >= 0 && base < TOO_LARGE, "expected a table of bytes"))
            return false;
        table->data = table->view.buf, table->rows = table->view.shape[0], table->width = table->view.shape[1], table->base = base;
    }
    return require(places_fit(piece), "a column does not fit its table");
}

/* The usual steps each follow the one before, and add one frame. Those move a column at a time, in
   blocks that stay in the cache. Returns how many at most, from a slot on. */
static ptrdiff_t block_at(const Store *store, ptrdiff_t lane, ptrdiff_t slot) {
    ptrdiff_t most = MIN_OF(BLOCK_BYTES / store->record_bytes + LEAST_BLOCK, MOST_BLOCK);
    return MIN_OF(most, slots_of(store, lane) - 1 - slot);
}

/* Whether an earlier track has the same table of frames, and so the same starts. */
INLINE bool is_joined(const Piece *piece, ptrdiff_t leaf) { return leaf && piece->frames[leaf].table == piece->frames[leaf - 1].table; }

static void put_column(const Piece *piece, Place place, ptrdiff_t row, const char *in, ptrdiff_t count, ptrdiff_t bytes) {
    copy_strided(cell(piece, place, row), piece->tables[place.table].width, in, piece->store->record_bytes, count, bytes, false);
}

static void take_column(const Piece *piece, Place place, ptrdiff_t row, char *out, ptrdiff_t count, ptrdiff_t bytes) {
    copy_strided(out, piece->store->record_bytes, cell(piece, place, row), piece->tables[place.table].width, count, bytes, false);
}

/* Turns handles into ranges of the table of bytes. A chain that goes on adds only its new ones. */
static bool export_chains(const Piece *piece, const Track *track, ptrdiff_t lane, ptrdiff_t row, ptrdiff_t end) {
    ptrdiff_t leaf = track - piece->store->tracks;
    for (Table *table = &piece->tables[piece->chains[leaf].table]; row < end; row++) {
        char *frame = cell(piece, piece->frames[leaf], row);
        Bytes chain = chain_at(piece->store, lane, track, frame);
        ptrdiff_t held = chain.start == table->chain.start && chain.count >= table->chain.count ? table->chain.count : 0;
        if (chain.count - held > table->rows - table->drafted) return false;
        if (chain.count) { /* padding of zeros ends no chain */
            memcpy(table->data + table->drafted, chain.start + held, (size_t)(chain.count - held));
            table->drafted += chain.count - held, table->chain = chain;
        }
        memcpy(frame, &(Range){table->base + table->drafted - chain.count, table->base + table->drafted}, sizeof(Range));
    }
    return true;
}

/* Of one step, or of several usual ones. */
static bool export_frames(const Piece *piece, const Track *track, ptrdiff_t lane, ptrdiff_t slot, ptrdiff_t count) {
    const Store *store = piece->store;
    ptrdiff_t leaf = track - store->tracks, slots[] = {slot, slot_after(store, lane, slot, 1)};
    Table *table = &piece->tables[piece->frames[leaf].table];
    ptrdiff_t end = table->used;
    for (int side = 0; side < 2; side++) {
        ptrdiff_t added = table->is_whole[side] ? track->depth : side;
        if ((end += added) + side * (count - 1) > table->rows) return false;
        Walk walk = walk_from(store, track, lane, slots[side], side ? IN_RING : read_link(record_at(store, lane, slot) + track->links + OBS_LINK));
        for (ptrdiff_t age = 0; table->is_whole[side] && age < added; age++) {
            if (age) walk_back(store, track, &walk);
            put_column(piece, piece->frames[leaf], end - 1 - age, walk.frame, 1, track->stored_bytes);
        }
        if (side && !table->is_whole[side]) put_column(piece, piece->frames[leaf], end - 1, walk.frame, count, track->stored_bytes);
        char *start = cell(piece, piece->leaves[side * store->obs_leaves + leaf], piece->rows_done);
        ptrdiff_t width = piece->tables[piece->leaves[side * store->obs_leaves + leaf].table].width;
        for (int64_t i = 0, first = table->base + end - track->depth, all = is_joined(piece, leaf) ? 0 : count; i < all; i++)
            memcpy(start + i * width, &(int64_t){first + i}, 8);
    }
    table->drafted = end += count - 1;
    return !track->is_compressed || export_chains(piece, track, lane, table->used, end);
}

static bool has_link(const Store *store, const Track *track, const char *record, int side) {
    return (!side || track->depth > 1) && read_link(record + track->links + (side ? NEXT_OBS_LINK : OBS_LINK)) != IN_RING;
}

static ptrdiff_t usual_records(const Store *store, const char *records, ptrdiff_t count) {
    EACH_TRACK
        for (ptrdiff_t i = 0; i < count; i++)
            if (has_link(store, track, records + i * store->record_bytes, 0) || has_link(store, track, records + i * store->record_bytes, 1)) count = i;
    return count;
}

/* One step, or up to `most` usual ones. Returns how many, or 0 if there is no room. */
static ptrdiff_t export_steps(const Piece *piece, ptrdiff_t lane, ptrdiff_t slot, ptrdiff_t most, bool follows) {
    const Store *store = piece->store;
    const char *record = record_at(store, lane, slot);
    ptrdiff_t row = piece->rows_done, usual = follows ? usual_records(store, record, MIN_OF(most, piece->rows - row)) : 0, count = usual ? usual : 1;
    if (row == piece->rows) return 0;
    EACH_TRACK memcpy(piece->tables[piece->frames[track - store->tracks].table].is_whole, (bool[]){!follows, false}, 2);
    for (int side = 0; !usual && side < 2; side++)
        EACH_TRACK piece->tables[piece->frames[track - store->tracks].table].is_whole[side] |= has_link(store, track, record, side);
    EACH_TRACK if (!export_frames(piece, track, lane, slot, count)) return 0;
    for (ptrdiff_t leaf = terminated_leaf(store); leaf < store->plan->leaf_count; leaf++)
        put_column(piece, piece->leaves[leaf], row, record + store->offsets[leaf], count, store->plan->leaves[leaf].bytes);
    put_column(piece, *piece->first, row, record + store->first_offset, count, 1);
    for (ptrdiff_t i = 0; piece->mass->table >= 0 && i < count; i++)
        memcpy(cell(piece, *piece->mass, row + i), &(float){mass_at(store, place_of(store, lane, slot + i))}, 4);
    return count;
}

/* A row of `runs` for `export`. */
typedef struct {
    int64_t lane, step, left;
    int64_t done, follower; /* how many have been exported, and the step after the last of those */
} Export;

/* 1: done. 0: the tables are full. -1: a writer keeps winning.
   Newer steps make up for those that another process evicts before they are read. */
static int export_run(Piece *piece, Export *run) {
    const Store *store = piece->store;
    ptrdiff_t lane = (ptrdiff_t)run->lane, capacity = capacity_of(store, lane);
    bool is_tight = false; /* for time or for room, so that steps go one by one */
    for (int64_t failures = 0, left; (left = MIN_OF(run->left, (int64_t)count_of(store, lane) - run->step)) > 0;) {
        ptrdiff_t slot = slot_of(store, lane, (uint64_t)run->step), most = is_tight ? 1 : MIN_OF(block_at(store, lane, slot), left);
        bool follows = run->done && run->step == run->follower;
        ptrdiff_t count = export_steps(piece, lane, slot, most, follows);
        atomic_thread_fence(memory_order_acquire); /* pairs with the release fence in add.c */
        int64_t oldest = (int64_t)count_of(store, lane) - capacity;
        if (count && run->step >= oldest) {
            *cell(piece, *piece->first, piece->rows_done) |= run->done && !follows; /* after a gap, as after a break */
            EACH_TABLE table->used = table->drafted;
            piece->rows_done += count, run->done += count, run->left -= count, run->follower = run->step += count;
            failures = 0;
            continue;
        }
        if (!count && (is_tight || piece->rows_done)) return 0;
        if (++failures > MOST_FAILURES) return -1;
        EACH_TABLE table->drafted = table->used, table->chain = (Bytes){0};
        if (count) run->step = oldest + MIN_OF(failures * failures - 1, capacity - 1); /* a head start */
        is_tight = true;
    }
    return run->left = 0, 1;
}

PyObject *store_export(PyObject *self, PyObject *args) {
    Store *store = (Store *)self;
    Piece opened = {.store = store}, *piece = &opened;
    Py_buffer places, runs;
    PyObject *tables, *result = NULL;
    if (!PyArg_ParseTuple(args, "y*O!w*", &places, &PyTuple_Type, &tables, &runs)) return NULL;
    if (open_piece(piece, &places, tables, PyBUF_WRITABLE)) {
        int status = 1;
        PyThreadState *state = release_gil_for(times(piece->rows, store->row_bytes));
        for (char *at = runs.buf; status == 1 && at + sizeof(Export) <= (char *)runs.buf + runs.len; at += sizeof(Export)) {
            Export run;
            memcpy(&run, at, sizeof run);
            bool is_sound = run.lane >= 0 && run.lane <= store->envs && run.step >= 0 && run.left >= 0 && run.done >= 0 && run.done < TOO_LARGE;
            status = !is_sound ? -2 : run.left ? export_run(piece, &run) : 1;
            memcpy(at, &run, sizeof run);
        }
        restore_gil(state);
        if (status == -1) PyErr_SetString(PyExc_RuntimeError, "Steps are overwritten faster than they can be read.");
        else if (require(status >= 0, "no such lane or step")) result = PyList_New(0);
        for (const Place *place = piece->leaves; result && place <= piece->mass; place++)
            if (place->table >= 0) piece->tables[place->table].used = piece->rows_done;
        EACH_TABLE {
            PyObject *used = result ? PyLong_FromSsize_t(table->used) : NULL;
            if (!used || PyList_Append(result, used)) Py_CLEAR(result);
            Py_XDECREF(used);
        }
    }
    close_piece(piece);
    PyBuffer_Release(&places), PyBuffer_Release(&runs);
    return result;
}

/* The row at which a step's obs or next_obs starts; -1 if the table lacks that stack. */
INLINE ptrdiff_t start_of(const Piece *piece, const Track *track, int side, ptrdiff_t row) {
    ptrdiff_t leaf = track - piece->store->tracks;
    const Table *table = &piece->tables[piece->frames[leaf].table];
    int64_t start;
    memcpy(&start, cell(piece, piece->leaves[side * piece->store->obs_leaves + leaf], row), 8);
    return start >= table->base && start - table->base <= table->rows - track->depth ? (ptrdiff_t)(start - table->base) : -1;
}

/* Its start is NULL if the table lacks those bytes, with their slack. */
static Bytes chain_in(const Table *table, const char *frame) {
    Range range;
    memcpy(&range, frame, sizeof range);
    if (range.start < table->base || range.end < range.start || range.end - table->base > table->rows - SLACK_BYTES) return (Bytes){0};
    return (Bytes){table->data + (range.start - table->base), (ptrdiff_t)(range.end - range.start)};
}

/* The frames of a stack, one after another: where they are, or in `room`. NULL if some are missing. */
static const char *stack_at(const Piece *piece, const Track *track, ptrdiff_t start, char *room, Decoder *decoder) {
    ptrdiff_t leaf = track - piece->store->tracks;
    if (!track->is_compressed && piece->tables[piece->frames[leaf].table].width == track->frame_bytes) return cell(piece, piece->frames[leaf], start);
    for (ptrdiff_t i = 0; i < track->depth; i++) {
        const char *frame = cell(piece, piece->frames[leaf], start + i);
        if (track->is_compressed) {
            Bytes chain = chain_in(&piece->tables[piece->chains[leaf].table], frame);
            if (!chain.start) return NULL;
            frame = decode(track->codec, decoder, chain.start, chain.count);
        }
        if (track->frame_bytes) memcpy(room + i * track->frame_bytes, frame, (size_t)track->frame_bytes);
    }
    return room;
}

/* How many rows from `row` on are usual, and have their frames. */
static ptrdiff_t usual_rows(const Piece *piece, ptrdiff_t row, ptrdiff_t count) {
    const Store *store = piece->store;
    EACH_TRACK {
        ptrdiff_t leaf = track - store->tracks, first = start_of(piece, track, 1, row - 1);
        const Table *table = &piece->tables[piece->frames[leaf].table];
        count = first < 0 ? 0 : MIN_OF(count, table->rows - track->depth - first);
        for (int side = 0; !is_joined(piece, leaf) && side < 2; side++) {
            Place place = piece->leaves[side * store->obs_leaves + leaf];
            const char *starts = cell(piece, place, row);
            for (ptrdiff_t i = 0, width = piece->tables[place.table].width; i < count; i++)
                if (memcmp(starts + i * width, &(int64_t){table->base + first + side + i}, 8)) count = i;
        }
    }
    return count;
}

/* Copies the new frames of usual rows as they are, to the records from `following` on. Returns how many it could. */
static ptrdiff_t import_frames(const Piece *piece, const Pending *pending, const Track *track, ptrdiff_t count) {
    Store *store = piece->store;
    ptrdiff_t leaf = track - store->tracks, newest = start_of(piece, track, 1, pending->row - 1) + track->depth;
    copy_strided(pending->record + track->links, store->record_bytes, store->zeros, 0, count, (track->depth > 1 ? 2 : 1) * sizeof(Link), false);
    if (!track->is_compressed) return take_column(piece, piece->frames[leaf], newest, pending->following + track->frame, count, track->frame_bytes), count;
    const Table *table = &piece->tables[piece->chains[leaf].table];
    Handle last;
    memcpy(&last, pending->record + track->frame, sizeof last);
    Bytes previous = chain_in(table, cell(piece, piece->frames[leaf], newest - 1));
    Bytes final = chain_in(table, cell(piece, piece->frames[leaf], newest + count - 1));
    if (previous.start && final.start) expect_bytes(store, pending->lane, track, last, final.start + final.count - (previous.start + previous.count));
    for (ptrdiff_t i = 0; i < count; i++) {
        Bytes chain = chain_in(table, cell(piece, piece->frames[leaf], newest + i));
        ptrdiff_t held = chain.start == previous.start && chain.count >= previous.count ? previous.count : 0;
        uint64_t step = count_of(store, pending->lane) + (uint64_t)i;
        if (!chain.start || !append_encoded(store, pending->lane, track, &last, chain.start + held, chain.count - held, held, step)) return i;
        memcpy(pending->following + i * store->record_bytes + track->frame, &last, sizeof last);
        previous = chain;
    }
    return count;
}

/* As `add` does, which compares the frames, and encodes them anew. */
static int import_stacks(const Piece *piece, Pending *pending, const Track *track) {
    Store *store = piece->store;
    Decoder decoder = {.frame = track->scratch};
    const char *stacks[2];
    for (int side = 0; side < 2; side++) {
        ptrdiff_t start = start_of(piece, track, side, pending->row);
        if (start < 0 || !(stacks[side] = stack_at(piece, track, start, store->stacks + side * store->stack_bytes, &decoder))) return REFUSED;
    }
    return write_stacks(store, pending, track, stacks[0], stacks[1]);
}

/* One step, or up to `most` usual ones. Returns how many, or a result of `add` that is below 0. */
static ptrdiff_t import_steps(const Piece *piece, Pending *pending, ptrdiff_t most) {
    Store *store = piece->store;
    ptrdiff_t row = pending->row, lane = pending->lane;
    if (begin_step(store) != ADDED) return NEEDS_MEMORY;
    const Lane *head = lane_of(store, lane);
    /* Only slots that were never used can be filled far ahead of the count. */
    ptrdiff_t unused = store->common->lent ? 0 : capacity_of(store, lane) - (ptrdiff_t)(head->count - head->origin);
    ptrdiff_t ahead = MIN_OF(unused, block_at(store, lane, pending->slot));
    ptrdiff_t count = most ? usual_rows(piece, row, MIN_OF(most, ahead > 1 ? ahead : 1)) : 0, usual = count;
    EACH_TRACK {
        ptrdiff_t copied = usual ? import_frames(piece, pending, track, count) : 0;
        int result = copied ? ADDED : import_stacks(piece, pending, track);
        if (result != ADDED) return result;
        count = copied ? copied : 1;
    }
    count += !count;
    for (ptrdiff_t leaf = terminated_leaf(store); leaf < store->plan->leaf_count; leaf++)
        take_column(piece, piece->leaves[leaf], row, pending->record + store->offsets[leaf], count, store->plan->leaves[leaf].bytes);
    uint32_t masses[MOST_BLOCK];
    for (ptrdiff_t i = 0; piece->mass->table >= 0 && i < count; i++)
        if (!is_mass_or_none(*(uint32_t *)memcpy(&masses[i], cell(piece, *piece->mass, row + i), 4))) return REFUSED;
    store->allowance -= store->drafted;
    take_column(piece, *piece->first, row, pending->record + store->first_offset, count, 1);
    publish_block(store, pending, count, piece->mass->table >= 0 ? masses : NULL);
    return count;
}

/* A row of `runs` for `import_`. */
typedef struct {
    int64_t lane, row, stop;
    int64_t is_cut; /* its first step does not follow the lane's last one */
} Import;

static int import_run(const Piece *piece, Import *run) {
    Store *store = piece->store;
    if (run->lane < 0 || run->lane > store->envs || run->row < 0 || run->stop > piece->rows) return REFUSED;
    store->rows = 1;
    if (run->is_cut) lane_of(store, (ptrdiff_t)run->lane)->cut = true, run->is_cut = false;
    for (ptrdiff_t count = 0; run->row < run->stop; run->row += count) {
        *store->pending = (Pending){.row = (ptrdiff_t)run->row, .lane = (ptrdiff_t)run->lane};
        if ((count = import_steps(piece, store->pending, count ? (ptrdiff_t)(run->stop - run->row) : 0)) < 0) return (int)count;
    }
    return ADDED;
}

PyObject *store_import(PyObject *self, PyObject *args) {
    Piece piece = {.store = (Store *)self};
    Py_buffer places, runs;
    PyObject *tables;
    if (!PyArg_ParseTuple(args, "y*O!w*", &places, &PyTuple_Type, &tables, &runs)) return NULL;
    int result = ADDED;
    bool is_open = open_piece(&piece, &places, tables, 0);
    PyThreadState *state = PyEval_SaveThread();
    for (char *at = runs.buf; is_open && result == ADDED && at + sizeof(Import) <= (char *)runs.buf + runs.len; at += sizeof(Import)) {
        Import run;
        memcpy(&run, at, sizeof run);
        result = import_run(&piece, &run);
        memcpy(at, &run, sizeof run);
    }
    PyEval_RestoreThread(state);
    close_piece(&piece);
    PyBuffer_Release(&places), PyBuffer_Release(&runs);
    return is_open ? PyLong_FromLong(result) : NULL;
}

PyObject *decode_frames(PyObject *module, PyObject *args) {
    Py_buffer out, ranges, bytes;
    Codec codec;
    long long base;
    if (!PyArg_ParseTuple(args, "w*y*y*Lnn", &out, &ranges, &bytes, &base, &codec.bytes, &codec.pixel)) return NULL;
    ptrdiff_t count = ranges.len / (Py_ssize_t)sizeof(Range), done = 0;
    bool good = require(is_a_codec(codec) && out.len == times(count, codec.bytes) && base >= 0, "expected room for each frame");
    Decoder decoder = {.frame = good ? PyMem_Malloc((size_t)room_for(codec)) : NULL};
    if (good && !decoder.frame) PyErr_NoMemory();
    PyThreadState *state = release_gil_for(out.len);
    for (Table table = {.data = bytes.buf, .rows = bytes.len, .base = base}; decoder.frame && done < count; done++) {
        Bytes chain = chain_in(&table, (const char *)ranges.buf + done * (ptrdiff_t)sizeof(Range));
        if (!chain.start) break;
        memmove((char *)out.buf + done * codec.bytes, decode(codec, &decoder, chain.start, chain.count), (size_t)codec.bytes);
    }
    restore_gil(state);
    PyObject *result = decoder.frame ? PyBool_FromLong(done == count) : NULL;
    PyMem_Free(decoder.frame);
    PyBuffer_Release(&out), PyBuffer_Release(&ranges), PyBuffer_Release(&bytes);
    return result;
}
