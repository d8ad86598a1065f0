/* The extension module. native.pyi documents what it exports. */
#include "store.h"

bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

void free_object(PyObject *self) {
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* In C so that looking and taking are one step under the GIL, and no interpreter's borrowed or
   temporary references enter the count. */
static PyObject *take_unused(PyObject *module, PyObject *const *args, Py_ssize_t nargs) {
    if (!require(nargs == 1 || nargs == 2, "expected shelves, and perhaps a function that restocks one")) return NULL;
    Py_ssize_t count = PyTuple_Size(args[0]);
    PyObject *taken = count < 0 ? NULL : PyList_New(0);
    for (Py_ssize_t i = 0; taken && i < count; i++) {
        PyObject *shelf = PyTuple_GetItem(args[0], i), *found = NULL;
        Py_ssize_t size = PyList_Size(shelf);
        for (Py_ssize_t j = 0; !found && j < size; j++)
            if (Py_REFCNT(PyList_GetItem(shelf, j)) == 1) found = Py_NewRef(PyList_GetItem(shelf, j));
        if (!found && size >= 0) found = nargs == 2 ? PyObject_CallFunction(args[1], "n", i) : Py_NewRef(Py_None);
        if (!found || PyList_Append(taken, found)) Py_CLEAR(taken);
        Py_XDECREF(found);
    }
    return taken;
}

static PyObject *cast_rule(PyObject *module, PyObject *args) {
    unsigned char from, to;
    int lossy;
    if (!PyArg_ParseTuple(args, "bbp", &from, &to, &lossy) || !require(from < DTYPES && to < DTYPES, "bad dtype"))
        return NULL;
    Cast cast = {.from = from, .to = to, .lossy = lossy};
    return Py_BuildValue("NN", PyBool_FromLong(cast_is_allowed(cast)), PyBool_FromLong(cast_can_fail(cast)));
}

static PyMethodDef functions[] = {{"copy", copy_array, METH_VARARGS, NULL},
                                  {"decode_frames", decode_frames, METH_VARARGS, NULL},
                                  {"cast_rule", cast_rule, METH_VARARGS, NULL},
                                  {"take_unused", (PyCFunction)(void (*)(void))take_unused, METH_FASTCALL, NULL},
                                  {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "obsbuf._core.native", .m_size = -1,
                                 .m_methods = functions};

static int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
    return (*type = (PyTypeObject *)PyType_FromSpec(spec)) ? PyModule_AddType(module, *type) : -1;
}

PyMODINIT_FUNC PyInit_native(void) {
    const char *forced = getenv("OBSBUF_KERNEL");
    if (!choose_kernels(forced && *forced ? forced : NULL))
        return PyErr_Format(PyExc_ImportError,
                            "OBSBUF_KERNEL=%s cannot run here. Unset it, or choose portable "
                            "(any CPU) or avx2 (x86-64 with AVX2 and F16C).", forced);
    choose_codec(!strcmp(kernels.name, "avx2"));
    PyObject *module = PyModule_Create(&definition);
    if (!module || add_type(module, &plan_spec, &plan_type) || add_type(module, &store_spec, &store_type) ||
        add_type(module, &reading_spec, &reading_type) || PyModule_AddFunctions(module, system_functions) ||
        PyModule_AddFunctions(module, rollout_functions) ||
        add_call_checks(module) || PyModule_AddIntMacro(module, SLACK_BYTES) ||
        PyModule_AddIntMacro(module, MAX_FRAME_BYTES) || PyModule_AddIntConstant(module, "HANDLE_BYTES", sizeof(Handle)) ||
        PyModule_AddStringConstant(module, "KERNEL", kernels.name))
        Py_CLEAR(module);
    return module;
}
