/* One batch on its way out of the store. gather.c shares out the work, and cells.c copies. */
#pragma once
#include "reading.h"

typedef struct {
    Store *store;
    const Reading *reading;
    Py_buffer *targets;
    Pick *picks;
    ptrdiff_t count, n_step, tasks;
    double gamma, beta;
    int threads;
    bool redraws, streamed;
    atomic_bool *lacks_memory; /* to decode in */
} Gather;

INLINE ptrdiff_t steps_covered(const Gather *gather, const Window *window) { return window->is_return ? gather->n_step : 1; }
/* How many records before its own a step's stack may read. */
INLINE ptrdiff_t earlier_records(const Store *store) { return store->slots - store->capacity - 2; }

/* Cells are numbered row by row. */
void copy_cells(const Gather *gather, const Window *window, ptrdiff_t first, ptrdiff_t end);
