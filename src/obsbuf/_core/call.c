/* One checked call: its arguments' trace, the function, and its result's trace. Python is asked only
   about a trace that is new. While the function runs, the call is on jaxtyping's stack of bindings
   (see _checked/memos.py). That is done here so that no interrupt can come between a push and its pop. */
#include "binding.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    PyObject *known, *arguments_tracer, *result_tracer, *storage;
} Caller;

/* Stands on the stack in place of the memos, which few calls need. It borrows all that it has from
   the call, at whose end `stack` becomes NULL. */
typedef struct {
    PyObject_HEAD
    PyObject *stack, *caller, *passed, *args, *kwargs;
    Py_ssize_t depth;
} LazyMemos;

static PyTypeObject *lazy_type;
static PyObject *stack_name;

/* jaxtyping unpacks the top of its stack. The real memos take this one's place then. */
static PyObject *lazy_iter(PyObject *self) {
    LazyMemos lazy = *(LazyMemos *)self;
    if (!require(lazy.stack, "the call has ended")) return NULL;
    PyObject *memos = PyObject_CallMethod(lazy.caller, "memos", "OOO", lazy.passed, lazy.args, lazy.kwargs);
    PyObject *parts = memos && !PyList_SetItem(lazy.stack, lazy.depth, Py_NewRef(memos)) ? PyObject_GetIter(memos) : NULL;
    Py_XDECREF(memos);
    return parts;
}

static PyObject *thread_stack(PyObject *storage) {
    PyObject *stack = PyObject_GetAttr(storage, stack_name);
    if (!stack && PyErr_ExceptionMatches(PyExc_AttributeError)) {
        PyErr_Clear();
        if ((stack = PyList_New(0)) && PyObject_SetAttr(storage, stack_name, stack)) Py_CLEAR(stack);
    }
    if (stack && !require(PyList_CheckExact(stack), "expected a list of memos")) Py_CLEAR(stack);
    return stack;
}

/* Sets `memos` to a new reference if jaxtyping asked for them. */
static PyObject *call_on_stack(Caller *caller, PyObject *passed, PyObject *const *call, PyObject **memos) {
    PyObject *stack = thread_stack(caller->storage), *result = NULL;
    LazyMemos *lazy = stack ? PyObject_New(LazyMemos, lazy_type) : NULL;
    if (!lazy) return Py_XDECREF(stack), NULL;
    Py_ssize_t depth = lazy->depth = Py_SIZE(stack);
    lazy->stack = stack, lazy->caller = (PyObject *)caller, lazy->passed = passed;
    lazy->args = call[1], lazy->kwargs = call[2];
    if (!PyList_Append(stack, (PyObject *)lazy)) {
        result = PyObject_Call(call[0], call[1], PyDict_Size(call[2]) ? call[2] : NULL);
        PyObject *own = depth < Py_SIZE(stack) ? PyList_GetItem(stack, depth) : NULL;
        if (own && PyTuple_CheckExact(own)) *memos = Py_NewRef(own);
        if (PyList_SetSlice(stack, depth, PY_SSIZE_T_MAX, NULL)) Py_CLEAR(result);
    }
    lazy->stack = NULL;
    Py_DECREF(lazy);
    Py_DECREF(stack);
    return result;
}

static PyObject *caller_call(PyObject *self, PyObject *const *call, Py_ssize_t count) {
    Caller *caller = (Caller *)self;
    if (count != 3 || !caller->storage) return require(false, "expected a storage, a function, args and kwargs"), NULL;
    PyObject *args = call[1], *kwargs = call[2], *memos = NULL;
    PyObject *passed = find_trace(caller->arguments_tracer, caller->known, args, kwargs, Py_None);
    if (passed == Py_None) {
        Py_DECREF(passed);
        passed = PyObject_CallMethod(self, "check_arguments", "OO", args, kwargs);
    }
    PyObject *result = passed ? call_on_stack(caller, passed, call, &memos) : NULL;
    if (result && memos) {
        PyObject *before = passed;
        if (!(passed = PyObject_CallMethod(self, "with_memos", "OO", before, memos))) Py_CLEAR(result);
        Py_DECREF(before);
    }
    PyObject *found = result ? find_trace(caller->result_tracer, passed, args, kwargs, result) : NULL;
    if (found == Py_None) {
        PyObject *unchecked = result;
        result = PyObject_CallMethod(self, "check_result", "OOOO", passed, args, kwargs, unchecked);
        Py_DECREF(unchecked);
    }
    if (!found) Py_CLEAR(result);
    Py_XDECREF(found);
    Py_XDECREF(memos);
    Py_XDECREF(passed);
    return result;
}

static int caller_traverse(PyObject *self, visitproc visit, void *arg) {
    Caller *caller = (Caller *)self;
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(caller->known);
    Py_VISIT(caller->arguments_tracer);
    Py_VISIT(caller->result_tracer);
    Py_VISIT(caller->storage);
    return 0;
}

static int caller_clear(PyObject *self) {
    Caller *caller = (Caller *)self;
    Py_CLEAR(caller->known);
    Py_CLEAR(caller->arguments_tracer);
    Py_CLEAR(caller->result_tracer);
    Py_CLEAR(caller->storage);
    return 0;
}

static void caller_dealloc(PyObject *self) {
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    caller_clear(self);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

#define MEMBER(name) {#name, T_OBJECT_EX, offsetof(Caller, name), 0, NULL}
static PyMemberDef members[] = {MEMBER(known), MEMBER(arguments_tracer), MEMBER(result_tracer), MEMBER(storage), {0}};
static PyMethodDef methods[] = {{"call", (PyCFunction)(void (*)(void))caller_call, METH_FASTCALL, NULL}, {0}};
static PyType_Slot caller_slots[] = {{Py_tp_dealloc, caller_dealloc}, {Py_tp_traverse, caller_traverse},
                                     {Py_tp_clear, caller_clear}, {Py_tp_members, members},
                                     {Py_tp_methods, methods}, {0}};
static PyType_Spec caller_spec = {"obsbuf._core.native.Caller", sizeof(Caller), 0,
                                  Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE, caller_slots};
static PyType_Slot lazy_slots[] = {{Py_tp_dealloc, free_object}, {Py_tp_iter, lazy_iter}, {0}};
static PyType_Spec lazy_spec = {"obsbuf._core.native.LazyMemos", sizeof(LazyMemos), 0,
                                Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, lazy_slots};

int add_call_checks(PyObject *module) {
    if (add_tracer(module) || !(stack_name = PyUnicode_InternFromString("memo_stack")) ||
        !(lazy_type = (PyTypeObject *)PyType_FromSpec(&lazy_spec)))
        return -1;
    PyObject *type = PyType_FromSpec(&caller_spec);
    int status = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return status;
}
