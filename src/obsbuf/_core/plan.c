/* A compiled schema, and the walk that matches a value to it. The walk only says yes or no:
   _contract/reading.py handles rarer kinds of value and words the errors. */
#include "binding.h"

PyTypeObject *plan_type;

bool read_format(const Py_buffer *view, Cast *cast) {
    const char *format = view->format;
    char foreign = PY_LITTLE_ENDIAN ? '>' : '<';
    cast->swapped = *format == foreign && view->itemsize > 1;
    if (*format == '<' || *format == '>' || *format == '=' || *format == '@') format++;
    if (!*format || format[1]) return false;

    int width = view->itemsize == 1 ? 0 : view->itemsize == 2 ? 1 : view->itemsize == 4 ? 2 : 3;
    switch (*format) {
    case '?': cast->from = BOOL8; break;
    case 'B': case 'H': case 'I': case 'L': case 'Q': cast->from = U8 + 2 * width; break;
    case 'b': case 'h': case 'i': case 'l': case 'q': cast->from = I8 + 2 * width; break;
    case 'e': cast->from = F16; break;
    case 'f': cast->from = F32; break;
    case 'd': cast->from = F64; break;
    default: return false;
    }
    return size_of(cast->from) == view->itemsize;
}

static bool take_number(Source *source, PyObject *value) {
    int overflow = 0;
    if (PyFloat_Check(value)) {
        source->number.real = PyFloat_AsDouble(value);
        source->cast.from = F64;
    } else if (PyLong_CheckExact(value) || PyBool_Check(value)) {
        source->number.whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        source->cast.from = I64;
    } else {
        return false;
    }
    source->view = (Py_buffer){.buf = &source->number};
    return !overflow;
}

static int take_array(Source *source, const Plan *plan, PyObject *value) {
    /* Other exporters of buffers can mislead: bytes, datetime64 scalars, masked arrays. */
    PyObject *array = (PyObject *)Py_TYPE(value) == plan->ndarray
                          ? Py_NewRef(value)
                          : PyObject_CallFunctionObjArgs(plan->as_array, value, NULL);
    if (!array) return -1;
    int failed = PyObject_GetBuffer(array, &source->view, PyBUF_RECORDS_RO);
    Py_DECREF(array);
    if (failed) return PyErr_Clear(), 0;
    return read_format(&source->view, &source->cast);
}

static bool same_shape(const Py_ssize_t *found, int start, const ptrdiff_t *expected, int ndim) {
    for (int i = 0; i < ndim; i++)
        if (found[start + i] != expected[i]) return false;
    return true;
}

static int bind_leaf(Binding *binding, PyObject *value) {
    const Leaf *leaf = &binding->plan->leaves[binding->count];
    Source *source = &binding->sources[binding->count++];
    source->view.obj = NULL;
    source->cast = (Cast){.to = leaf->dtype, .lossy = leaf->lossy, .finite = leaf->finite};
    int taken = take_number(source, value) ? 1 : take_array(source, binding->plan, value);
    if (taken != 1) return taken;
    if (!cast_is_allowed(source->cast)) return 0;

    const Py_buffer *view = &source->view;
    for (int i = 0; i < leaf->layouts; i++) {
        const Layout *layout = source->layout = &leaf->layout[i];
        if (view->ndim == binding->batch_ndim + layout->ndim &&
            same_shape(view->shape, 0, (const ptrdiff_t *)binding->batch, binding->batch_ndim) &&
            same_shape(view->shape, binding->batch_ndim, layout->shape, layout->ndim))
            return 1;
    }
    return 0;
}

static int bind_node(Binding *binding, PyObject *value);

static int bind_children(Binding *binding, const Node *node, PyObject *value) {
    Py_ssize_t count = PyTuple_Size(node->keys);
    if (node->is_tuple ? !PyTuple_Check(value) || PyTuple_Size(value) != count
                       : !PyDict_Check(value) || (PyDict_Size(value) != count && !node->ignores_unknown))
        return 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *key = PyTuple_GetItem(node->keys, i);
        int status = node->is_tuple ? 1 : PyDict_Contains(value, key); /* a defaultdict would invent it */
        if (status != 1) return status;
        PyObject *child = node->is_tuple ? Py_NewRef(PyTuple_GetItem(value, i)) : PyObject_GetItem(value, key);
        if (!child) return -1;
        status = bind_node(binding, child);
        Py_DECREF(child);
        if (status != 1) return status;
    }
    return 1;
}

static int bind_node(Binding *binding, PyObject *value) {
    const Node *node = &binding->plan->nodes[binding->node++];
    if (!node->keys) return bind_leaf(binding, value);
    if (!node->as_dict) return bind_children(binding, node, value);

    PyObject *batch = PyTuple_New(binding->batch_ndim), *size;
    for (int i = 0; batch && i < binding->batch_ndim; i++)
        if (!(size = PyLong_FromSsize_t(binding->batch[i])) || PyTuple_SetItem(batch, i, size)) Py_CLEAR(batch);
    PyObject *parts = batch ? PyObject_CallFunctionObjArgs(node->as_dict, value, batch, NULL) : NULL;
    int status = parts ? bind_children(binding, node, parts) : -1;
    Py_XDECREF(batch);
    Py_XDECREF(parts);
    return status;
}

int bind_value(Binding *binding, const Plan *plan, PyObject *value, int batch_ndim, const Py_ssize_t *batch) {
    binding->plan = plan;
    binding->batch_ndim = batch_ndim;
    binding->batch = batch;
    binding->node = binding->count = 0;
    size_t bytes = (size_t)plan->leaf_count * sizeof(Source);
    binding->sources = bytes <= sizeof binding->few ? binding->few : PyMem_Malloc(bytes);
    if (!binding->sources) return PyErr_NoMemory(), -1;
    return bind_node(binding, value);
}

void unbind(Binding *binding) {
    for (Py_ssize_t i = 0; i < binding->count; i++) PyBuffer_Release(&binding->sources[i].view);
    if (binding->sources != binding->few) PyMem_Free(binding->sources);
}

void prepare_item(Copy *copy, const Binding *binding, Py_ssize_t index) {
    const Leaf *leaf = &binding->plan->leaves[index];
    const Source *source = &binding->sources[index];
    ptrdiff_t out = size_of(leaf->dtype);
    for (int i = leaf->ndim - 1; i >= 0; out *= leaf->shape[i--]) {
        ptrdiff_t axis = source->layout->order[i];
        ptrdiff_t in = axis < 0 ? 0 : source->view.strides[binding->batch_ndim + axis];
        copy->axes[copy->ndim + i] = (Axis){leaf->shape[i], in, out};
    }
    copy->ndim += leaf->ndim;
    copy->cast = source->cast;
    copy_prepare(copy);
}

/* Reads a tuple of integers. Returns its length, or -1 with an exception set. */
static int read_axes(PyObject *tuple, ptrdiff_t *out) {
    if (!require(PyTuple_Check(tuple) && PyTuple_Size(tuple) <= MAX_ITEM_AXES, "bad tuple of axes")) return -1;
    int ndim = (int)PyTuple_Size(tuple);
    for (int i = 0; i < ndim; i++)
        if ((out[i] = PyLong_AsSsize_t(PyTuple_GetItem(tuple, i))) == -1 && PyErr_Occurred()) return -1;
    return ndim;
}

static bool read_layout(Layout *layout, const Leaf *leaf, PyObject *description) {
    PyObject *shape, *order;
    if (!PyArg_Parse(description, "(OO)", &shape, &order) || (layout->ndim = read_axes(shape, layout->shape)) < 0)
        return false;
    int ndim = read_axes(order, layout->order);
    bool inside = ndim == leaf->ndim;
    for (int i = 0; i < layout->ndim; i++) inside &= layout->shape[i] > 0 || !leaf->bytes;
    for (int i = 0; inside && i < ndim; i++) {
        ptrdiff_t axis = layout->order[i];
        inside = axis < 0 ? leaf->shape[i] == 1 : axis < layout->ndim && leaf->shape[i] <= layout->shape[axis];
        for (int j = 0; axis >= 0 && j < i; j++) inside &= layout->order[j] != axis; /* their strides would add up */
    }
    return ndim >= 0 && require(inside, "a layout reads outside the arriving item");
}

static bool read_leaf(Leaf *leaf, PyObject *description) {
    int dtype, lossy, finite = 0;
    PyObject *shape, *layouts;
    if (!require(PyTuple_Check(description), "bad leaf") ||
        !PyArg_ParseTuple(description, "ipOO!|p", &dtype, &lossy, &shape, &PyTuple_Type, &layouts, &finite) ||
        !require(dtype >= 0 && dtype < DTYPES && PyTuple_Size(layouts) <= 2, "bad leaf") ||
        (leaf->ndim = read_axes(shape, leaf->shape)) < 0)
        return false;
    leaf->dtype = dtype;
    leaf->lossy = lossy;
    leaf->finite = finite;
    ptrdiff_t bound = leaf->bytes = size_of(dtype); /* `bound` counts an empty axis as one element */
    for (int i = 0; i < leaf->ndim; i++) {
        if (!require(leaf->shape[i] >= 0 && leaf->shape[i] <= PTRDIFF_MAX / bound, "bad shape")) return false;
        leaf->bytes *= leaf->shape[i];
        bound *= leaf->shape[i] ? leaf->shape[i] : 1;
    }
    leaf->layouts = (int)PyTuple_Size(layouts);
    for (int i = 0; i < leaf->layouts; i++)
        if (!read_layout(&leaf->layout[i], leaf, PyTuple_GetItem(layouts, i))) return false;
    return true;
}

static bool read_tree(Plan *plan, PyObject *nodes, PyObject *leaves) {
    Py_ssize_t awaited = 1, leaf_count = 0;
    for (Py_ssize_t i = 0; i < plan->node_count; i++, awaited--) {
        PyObject *description = PyTuple_GetItem(nodes, i), *keys, *as_dict = Py_None;
        Node *node = &plan->nodes[i];
        if (!require(awaited > 0, "the nodes are not one tree")) return false;
        if (description == Py_None) {
            leaf_count++;
            continue;
        }
        if (!require(PyTuple_Check(description), "bad node") ||
            !PyArg_ParseTuple(description, "O!pp|O", &PyTuple_Type, &keys, &node->is_tuple, &node->ignores_unknown, &as_dict))
            return false;
        if (!require(as_dict == Py_None || PyCallable_Check(as_dict), "bad node")) return false;
        node->keys = Py_NewRef(keys);
        node->as_dict = as_dict == Py_None ? NULL : Py_NewRef(as_dict);
        awaited += PyTuple_Size(keys);
    }
    if (!require(!awaited && leaf_count == plan->leaf_count, "the nodes are not one tree")) return false;
    for (Py_ssize_t i = 0; i < leaf_count; i++)
        if (!read_leaf(&plan->leaves[i], PyTuple_GetItem(leaves, i))) return false;
    return true;
}

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *nodes, *leaves, *ndarray, *as_array;
    if (!PyArg_ParseTuple(args, "O!O!OO", &PyTuple_Type, &nodes, &PyTuple_Type, &leaves, &ndarray, &as_array))
        return NULL;
    Plan *plan = (Plan *)PyType_GenericAlloc(type, 0);
    if (!plan) return NULL;
    plan->ndarray = Py_NewRef(ndarray);
    plan->as_array = Py_NewRef(as_array);
    plan->nodes = PyMem_Calloc((size_t)(plan->node_count = PyTuple_Size(nodes)), sizeof(Node));
    plan->leaves = PyMem_Calloc((size_t)(plan->leaf_count = PyTuple_Size(leaves)), sizeof(Leaf));
    if (!plan->nodes || !plan->leaves) PyErr_NoMemory();
    else if (read_tree(plan, nodes, leaves)) return (PyObject *)plan;
    Py_DECREF(plan);
    return NULL;
}

static void plan_dealloc(PyObject *self) {
    Plan *plan = (Plan *)self;
    for (Py_ssize_t i = 0; plan->nodes && i < plan->node_count; i++) {
        Py_XDECREF(plan->nodes[i].keys);
        Py_XDECREF(plan->nodes[i].as_dict);
    }
    Py_DECREF(plan->ndarray);
    Py_DECREF(plan->as_array);
    PyMem_Free(plan->nodes);
    PyMem_Free(plan->leaves);
    free_object(self);
}

static PyMethodDef methods[] = {{"write", (PyCFunction)(void (*)(void))plan_write, METH_FASTCALL, NULL}, {0}};
static PyType_Slot slots[] = {{Py_tp_new, plan_new}, {Py_tp_dealloc, plan_dealloc}, {Py_tp_methods, methods}, {0}};
PyType_Spec plan_spec = {"obsbuf._core.native.Plan", sizeof(Plan), 0, Py_TPFLAGS_DEFAULT, slots};
