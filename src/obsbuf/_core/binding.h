/* The part of the core that reads Python objects. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h> /* the limited API leaves it out */

#include "kernels.h"

enum { MAX_ITEM_AXES = 16 };
/* Below this many bytes a copy is over sooner than another thread could use the GIL. */
enum { LARGE_COPY = 1 << 16 };

INLINE PyThreadState *release_gil_for(ptrdiff_t bytes) { return bytes >= LARGE_COPY ? PyEval_SaveThread() : NULL; }
INLINE void restore_gil(PyThreadState *state) { if (state) PyEval_RestoreThread(state); }

/* Sets a ValueError and returns false unless `condition` holds. */
bool require(bool condition, const char *message);
void free_object(PyObject *self);

/* One shape in which a field's items may arrive. */
typedef struct {
    int ndim;
    ptrdiff_t shape[MAX_ITEM_AXES];
    ptrdiff_t order[MAX_ITEM_AXES]; /* for each declared axis, the arriving one; -1 if it has none */
} Layout;

typedef struct {
    Dtype dtype;
    bool lossy, finite;
    int ndim, layouts;
    ptrdiff_t shape[MAX_ITEM_AXES], bytes;
    Layout layout[2];
} Leaf;

typedef struct {
    PyObject *keys; /* NULL for a leaf */
    PyObject *as_dict; /* NULL, or what turns the value and its batch shape into a dict, or into None */
    int is_tuple, ignores_unknown;
} Node;

typedef struct {
    PyObject_HEAD
    Py_ssize_t node_count, leaf_count;
    Node *nodes; /* each followed by its children */
    Leaf *leaves;
    PyObject *ndarray, *as_array;
} Plan;

/* The value found for one leaf. */
typedef struct {
    Py_buffer view; /* for a Python number, `obj` is NULL and `buf` points at `number` */
    union { int64_t whole; double real; } number;
    Cast cast;
    const Layout *layout;
} Source;

typedef struct {
    const Plan *plan;
    int batch_ndim;
    const Py_ssize_t *batch;
    Py_ssize_t node, count;
    Source *sources, few[12];
} Binding;

/* Finds a source for every leaf. 1: done. 0: Python must look at the value, to convert it or to say
   what is wrong. -1: an exception is set. Call `unbind` afterwards in every case. */
int bind_value(Binding *binding, const Plan *plan, PyObject *value, int batch_ndim, const Py_ssize_t *batch);
void unbind(Binding *binding);
/* Appends to `copy` the axes of one item of a leaf, written contiguously, and prepares it. */
void prepare_item(Copy *copy, const Binding *binding, Py_ssize_t leaf);
/* Reads a buffer's format into the input side of `cast`. False if it is no supported type. */
bool read_format(const Py_buffer *view, Cast *cast);

extern PyTypeObject *plan_type, *store_type, *reading_type;
extern PyType_Spec plan_spec, store_spec, reading_spec;
extern PyMethodDef system_functions[];
extern PyMethodDef rollout_functions[];
int add_call_checks(PyObject *module);
int add_tracer(PyObject *module);
/* `Tracer.find`. It checks its arguments, of which the first two may be NULL. */
PyObject *find_trace(PyObject *tracer, PyObject *place, PyObject *args, PyObject *kwargs, PyObject *value);
PyObject *plan_write(PyObject *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *decode_frames(PyObject *module, PyObject *args);
PyObject *copy_array(PyObject *module, PyObject *args);
