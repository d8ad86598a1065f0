/* Moves runs of steps between a store and the tables of a _replay/pieces.py `Piece`, with each frame
   once, and compressed frames as they are. Files and shards are made of those. */
#include "store.h"

enum { MOST_FAILURES = 1000 };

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

/* Most columns are a few bytes wide, which a call to memcpy would take longer over. */
INLINE void copy_cell(char *out, const char *in, ptrdiff_t bytes) {
    if (bytes == 1) *out = *in;
    else if (bytes >= 4 && bytes <= 8) memcpy(out, in, 4), memcpy(out + bytes - 4, in + bytes - 4, 4);
    else if (bytes) memcpy(out, in, (size_t)bytes);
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

/* Turns a handle into a range of the table. A chain that goes on adds only its new bytes. */
static bool export_chain(const Store *store, ptrdiff_t lane, const Track *track, Table *table, char *frame) {
    Bytes chain = chain_at(store, lane, track, frame);
    ptrdiff_t held = chain.start == table->chain.start && chain.count >= table->chain.count ? table->chain.count : 0;
    if (chain.count - held > table->rows - table->drafted) return false;
    copy_cell(table->data + table->drafted, chain.start + held, chain.count - held);
    table->drafted += chain.count - held, table->chain = chain;
    memcpy(frame, &(Range){table->base + table->drafted - chain.count, table->base + table->drafted}, sizeof(Range));
    return true;
}

static bool export_frames(const Piece *piece, const Track *track, ptrdiff_t lane, const ptrdiff_t slots[2]) {
    const Store *store = piece->store;
    ptrdiff_t leaf = track - store->tracks;
    Table *table = &piece->tables[piece->frames[leaf].table];
    ptrdiff_t end = table->used;
    for (int side = 0; side < 2; side++) {
        ptrdiff_t count = table->is_whole[side] ? track->depth : side;
        if ((end += count) > table->rows) return false;
        Walk walk = walk_from(store, track, lane, slots[side], side || !count ? IN_RING : read_link(record_at(store, lane, slots[0]) + track->links + OBS_LINK));
        for (ptrdiff_t age = 0; age < count; age++) {
            if (age) walk_back(store, track, &walk);
            copy_cell(cell(piece, piece->frames[leaf], end - 1 - age), walk.frame, track->stored_bytes);
        }
        memcpy(cell(piece, piece->leaves[side * store->obs_leaves + leaf], piece->rows_done), &(int64_t){table->base + end - track->depth}, 8);
    }
    for (ptrdiff_t row = table->used; track->is_compressed && row < end; row++)
        if (!export_chain(store, lane, track, &piece->tables[piece->chains[leaf].table], cell(piece, piece->frames[leaf], row))) return false;
    table->drafted = end;
    return true;
}

/* False if there is no room. `follows` says that the last row was the step before. */
static bool export_step(const Piece *piece, ptrdiff_t lane, ptrdiff_t slot, bool follows, bool after_a_gap) {
    const Store *store = piece->store;
    const char *record = record_at(store, lane, slot);
    ptrdiff_t row = piece->rows_done;
    if (row == piece->rows) return false;
    EACH_TRACK memcpy(piece->tables[piece->frames[track - store->tracks].table].is_whole, (bool[]){!follows, false}, 2);
    EACH_TRACK {
        bool *is_whole = piece->tables[piece->frames[track - store->tracks].table].is_whole;
        is_whole[0] |= read_link(record + track->links + OBS_LINK) != IN_RING;
        is_whole[1] |= track->depth > 1 && read_link(record + track->links + NEXT_OBS_LINK) != IN_RING;
    }
    EACH_TRACK if (!export_frames(piece, track, lane, (ptrdiff_t[]){slot, slot_after(store, lane, slot, 1)})) return false;
    for (ptrdiff_t leaf = terminated_leaf(store); leaf < store->plan->leaf_count; leaf++)
        copy_cell(cell(piece, piece->leaves[leaf], row), record + store->offsets[leaf], store->plan->leaves[leaf].bytes);
    *cell(piece, *piece->first, row) = record[store->first_offset] || after_a_gap;
    if (piece->mass->table >= 0) memcpy(cell(piece, *piece->mass, row), &(float){mass_at(store, place_of(store, lane, slot))}, 4);
    return true;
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
    ptrdiff_t lane = (ptrdiff_t)run->lane, slot = slot_of(store, lane, (uint64_t)run->step);
    for (int64_t failures = 0, capacity = capacity_of(store, lane); run->left && (uint64_t)run->step < count_of(store, lane);) {
        bool follows = run->done && run->step == run->follower;
        if (!export_step(piece, lane, slot, follows, run->done && !follows)) return 0;
        atomic_thread_fence(memory_order_acquire); /* pairs with the release fence in add.c */
        int64_t oldest = (int64_t)count_of(store, lane) - capacity;
        if (run->step >= oldest) {
            EACH_TABLE table->used = table->drafted;
            piece->rows_done++, run->done++, run->left--, run->follower = ++run->step;
            slot = slot_after(store, lane, slot, 1), failures = 0;
            continue;
        }
        if (++failures > MOST_FAILURES) return -1;
        EACH_TABLE table->drafted = table->used, table->chain = (Bytes){0};
        run->step = oldest + MIN_OF(failures * failures - 1, capacity - 1); /* a head start */
        slot = slot_of(store, lane, (uint64_t)run->step);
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
        copy_cell(room + i * track->frame_bytes, frame, track->frame_bytes);
    }
    return room;
}

/* The usual step adds one frame, which is copied as it is. False if that cannot be done. */
static bool import_frame(const Piece *piece, const Pending *pending, const Track *track, ptrdiff_t newest) {
    ptrdiff_t leaf = track - piece->store->tracks;
    const char *frame = cell(piece, piece->frames[leaf], newest);
    if (!track->is_compressed) return copy_cell(pending->following + track->frame, frame, track->frame_bytes), true;
    const Table *table = &piece->tables[piece->chains[leaf].table];
    Bytes chain = chain_in(table, frame), previous = chain_in(table, cell(piece, piece->frames[leaf], newest - 1));
    ptrdiff_t held = chain.start == previous.start && chain.count >= previous.count ? previous.count : 0;
    return chain.start && append_encoded(piece->store, pending, track, chain.start + held, chain.count - held, held);
}

static int import_step(const Piece *piece, Pending *pending, bool follows) {
    Store *store = piece->store;
    ptrdiff_t row = pending->row;
    if (begin_step(store) != ADDED) return NEEDS_MEMORY;
    EACH_TRACK {
        ptrdiff_t obs = start_of(piece, track, 0, row), next = start_of(piece, track, 1, row);
        if (obs < 0 || next < 0) return REFUSED;
        if (follows && next == obs + 1 && obs == start_of(piece, track, 1, row - 1) && import_frame(piece, pending, track, obs + track->depth)) {
            write_links(pending, track, IN_RING, IN_RING);
            continue;
        }
        Decoder decoder = {.frame = track->scratch};
        const char *stacks[] = {stack_at(piece, track, obs, store->stacks, &decoder), NULL};
        if (!stacks[0] || !(stacks[1] = stack_at(piece, track, next, store->stacks + store->stack_bytes, &decoder))) return REFUSED;
        if (write_stacks(store, pending, track, stacks[0], stacks[1]) != ADDED) return NEEDS_MEMORY;
    }
    for (ptrdiff_t leaf = terminated_leaf(store); leaf < store->plan->leaf_count; leaf++)
        copy_cell(pending->record + store->offsets[leaf], cell(piece, piece->leaves[leaf], row), store->plan->leaves[leaf].bytes);
    if (piece->mass->table >= 0) memcpy(&pending->mass, cell(piece, *piece->mass, row), 4);
    if (!is_mass_or_none(pending->mass)) return REFUSED;
    store->allowance -= store->drafted;
    publish_in_turn(store, pending, *cell(piece, *piece->first, row));
    return ADDED;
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
    for (bool follows = false; run->row < run->stop; run->row++, follows = true) {
        *store->pending = (Pending){.row = (ptrdiff_t)run->row, .lane = (ptrdiff_t)run->lane};
        int result = import_step(piece, store->pending, follows);
        if (result != ADDED) return result;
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
