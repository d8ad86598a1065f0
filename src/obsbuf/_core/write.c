/* Writes into arrays: a whole value by its plan, or one array. */
#include "binding.h"

typedef struct {
    uintptr_t low, high;
} Extent;

static Extent extent_of(const Py_buffer *view) {
    Extent extent = {(uintptr_t)view->buf, (uintptr_t)view->buf + (uintptr_t)view->itemsize};
    for (int i = 0; i < view->ndim; i++) {
        ptrdiff_t reach = (view->shape[i] - 1) * view->strides[i];
        *(reach < 0 ? &extent.low : &extent.high) += (uintptr_t)reach;
    }
    return view->len ? extent : (Extent){0, 0};
}

static bool overlap(Extent a, Extent b) { return a.low < b.high && b.low < a.high; }

/* Whether `target` has the leaf's dtype and contiguous items, behind the batch axes of `first`. */
static bool holds(const Py_buffer *target, const Leaf *leaf, const Py_buffer *first, int batch_ndim) {
    Cast format;
    bool good = read_format(target, &format) && format.from == leaf->dtype && !format.swapped &&
                batch_ndim >= 0 && target->ndim == batch_ndim + leaf->ndim && target->ndim <= MAX_AXES;
    for (int i = 0; good && i < batch_ndim; i++) good = target->shape[i] == first->shape[i];
    ptrdiff_t stride = target->itemsize;
    for (int i = leaf->ndim - 1; good && i >= 0; stride *= leaf->shape[i--])
        good = target->shape[batch_ndim + i] == leaf->shape[i] &&
               (target->strides[batch_ndim + i] == stride || leaf->shape[i] == 1 || !target->len);
    return good;
}

static bool aliases(const Binding *binding, const Py_buffer *targets) {
    for (Py_ssize_t i = 0; i < binding->count; i++) {
        Extent source = extent_of(&binding->sources[i].view);
        for (Py_ssize_t j = 0; j < binding->count; j++)
            if (overlap(source, extent_of(&targets[j]))) return true;
    }
    return false;
}

/* One item that needs no kernel: a flag, or a scalar or vector of the leaf's dtype. False for any other. */
static bool write_as_it_is(char *out, const Source *source, const Leaf *leaf) {
    const Py_buffer *in = &source->view;
    if (leaf->finite || source->cast.swapped || !leaf->bytes) return false;
    if (!in->obj && source->cast.from == I64 && leaf->dtype == BOOL8 && (uint64_t)source->number.whole <= 1)
        return *out = (char)source->number.whole, true;
    bool is_run = !leaf->ndim || (leaf->ndim == 1 && in->ndim == 1 && in->strides[0] == in->itemsize);
    return is_run && source->cast.from == leaf->dtype && (memcpy(out, in->buf, (size_t)leaf->bytes), true);
}

static bool write_leaves(const Binding *binding, const Py_buffer *targets, Py_ssize_t row, bool only_check) {
    for (Py_ssize_t i = 0; i < binding->count; i++) {
        const Py_buffer *in = &binding->sources[i].view, *out = &targets[i];
        if (only_check && !cast_can_fail(binding->sources[i].cast)) continue;
        char *start = (char *)out->buf + (row >= 0 ? row * out->strides[0] : 0);
        if (!only_check && !binding->batch_ndim && write_as_it_is(start, &binding->sources[i], &binding->plan->leaves[i]))
            continue;
        Copy copy;
        copy.ndim = binding->batch_ndim;
        for (int axis = 0; axis < copy.ndim; axis++)
            copy.axes[axis] = (Axis){in->shape[axis], in->strides[axis], out->strides[axis + (row >= 0)]};
        prepare_item(&copy, binding, i);
        if (!copy_run(&copy, only_check ? NULL : start, in->buf)) return false;
    }
    return true;
}

static int write_value(const Plan *plan, PyObject *value, const Py_buffer *targets, Py_ssize_t row, bool careful) {
    int batch_ndim = targets[0].ndim - plan->leaves[0].ndim, skipped = row >= 0;
    ptrdiff_t bytes = 0;
    for (Py_ssize_t i = 0; i < plan->leaf_count; i++) {
        if (!holds(&targets[i], &plan->leaves[i], targets, batch_ndim)) return 0;
        bytes += targets[i].len;
    }
    if (skipped && !require(batch_ndim > 0 && row < targets[0].shape[0], "no such row")) return -1;

    Binding binding;
    int status = bind_value(&binding, plan, value, batch_ndim - skipped, batch_ndim ? targets[0].shape + skipped : NULL);
    if (status == 1) {
        PyThreadState *state = release_gil_for(skipped ? bytes / targets[0].shape[0] : bytes);
        status = (!careful || (!aliases(&binding, targets) && write_leaves(&binding, targets, row, true))) &&
                 write_leaves(&binding, targets, row, false);
        restore_gil(state);
    }
    unbind(&binding);
    return status;
}

PyObject *plan_write(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    const Plan *plan = (Plan *)self;
    if (!require(nargs == 4 && PyList_Check(args[1]) && PyList_Size(args[1]) == plan->leaf_count,
                 "expected a value, a list with a target for each leaf, a row and a flag"))
        return NULL;
    Py_ssize_t row = PyLong_AsSsize_t(args[2]), held = 0;
    if (row == -1 && PyErr_Occurred()) return NULL;
    if (!plan->leaf_count) Py_RETURN_FALSE;

    Py_buffer few[8], *targets = plan->leaf_count <= 8 ? few : PyMem_Malloc((size_t)plan->leaf_count * sizeof *targets);
    if (!targets) return PyErr_NoMemory();
    for (PyObject *target; held < plan->leaf_count; held++)
        if (!(target = PyList_GetItem(args[1], held)) || PyObject_GetBuffer(target, &targets[held], PyBUF_RECORDS)) break;
    int status = held < plan->leaf_count ? -1 : write_value(plan, args[0], targets, row, args[3] == Py_True);
    while (held) PyBuffer_Release(&targets[--held]);
    if (targets != few) PyMem_Free(targets);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static int copy_buffer(const Py_buffer *out, const Py_buffer *in, bool lossy, bool finite) {
    Copy copy;
    Cast target;
    bool good = read_format(out, &target) && !target.swapped && read_format(in, &copy.cast) &&
                in->ndim == out->ndim && in->ndim <= MAX_AXES && !overlap(extent_of(in), extent_of(out));
    for (copy.ndim = 0; good && copy.ndim < in->ndim; copy.ndim++) {
        good = in->shape[copy.ndim] == out->shape[copy.ndim];
        copy.axes[copy.ndim] = (Axis){in->shape[copy.ndim], in->strides[copy.ndim], out->strides[copy.ndim]};
    }
    if (!require(good, "expected two separate numeric arrays of one shape")) return -1;
    copy.cast.to = target.from;
    copy.cast.lossy = lossy;
    copy.cast.finite = finite;
    if (!cast_is_allowed(copy.cast)) return 0;
    copy_prepare(&copy);
    PyThreadState *state = release_gil_for(out->len);
    good = copy_run(&copy, out->buf, in->buf);
    restore_gil(state);
    return good;
}

PyObject *copy_array(PyObject *module, PyObject *args) {
    PyObject *target, *source;
    Py_buffer out, in;
    int lossy, finite = 0, status = -1;
    if (!PyArg_ParseTuple(args, "OOp|p", &target, &source, &lossy, &finite) || PyObject_GetBuffer(target, &out, PyBUF_RECORDS))
        return NULL;
    if (!PyObject_GetBuffer(source, &in, PyBUF_RECORDS_RO)) {
        status = copy_buffer(&out, &in, lossy, finite);
        PyBuffer_Release(&in);
    }
    PyBuffer_Release(&out);
    return status < 0 ? NULL : PyBool_FromLong(status);
}
