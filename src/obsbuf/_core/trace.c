/* The walk behind `shape_checked`. It judges nothing: it follows trace steps over a call's values, notes
   every fact that a verdict can depend on, and looks that trace up among those which Python has
   passed. _checked/tracing.py says what each kind of step notes. */
#include "binding.h"

/* In the order of Kind in _checked/tracing.py. */
typedef enum {
    ALL, NOTE, TYPE, LENGTH, IF, ATTRIBUTE, CALL, ITEM, EACH, VALUES, ARGUMENT, PROBE,
    AXES, UNLESS_ONE, FIXED, SIZE, FIRST, KINDS
} Kind;
enum { MAX_STEP_DEPTH = 512, MAX_NAMES = 32 };

typedef struct Trace Trace;
typedef struct Step Step;
typedef bool Follow(Trace *trace, const Step *step, PyObject *value);

struct Step {
    Kind kind;
    Follow *follow; /* a small function for each kind is a good deal faster than one with a switch */
    PyObject *operand; /* borrowed from the tracer's description, which is all tuples */
    PyObject *likely;  /* the class of the nearest IF, or the first of several; borrowed too */
    PyObject *getter;  /* for ATTRIBUTE: that class's descriptor, if it is written in C */
    Py_ssize_t position, count;
    Step *steps;
};

typedef struct {
    PyObject_HEAD
    PyObject *description;
    PyObject *latest; /* (known, trace, found) of the last hit: most calls repeat it */
    Step root;
} Tracer;

struct Trace {
    PyObject *args, *kwargs, *last_probe;
    uint64_t flags; /* the answers not yet among the facts, after a leading 1 */
    Py_ssize_t count, room;
    PyObject **facts, *few[64];
    Py_ssize_t named;
    PyObject *names[MAX_NAMES], *sizes[MAX_NAMES]; /* the first size under each name; names are borrowed */
};

static bool grow(Trace *trace) {
    PyObject **facts = PyMem_Calloc((size_t)trace->room * 2, sizeof *facts);
    if (!facts) return PyErr_NoMemory(), false;
    memcpy(facts, trace->facts, (size_t)trace->count * sizeof *facts);
    if (trace->facts != trace->few) PyMem_Free(trace->facts);
    trace->facts = facts;
    trace->room *= 2;
    return true;
}

/* Takes over the reference. Here and below, false means that an exception is set. */
INLINE bool note(Trace *trace, PyObject *fact) {
    if (!fact) return false;
    if (trace->count == trace->room && !grow(trace)) return Py_DECREF(fact), false;
    trace->facts[trace->count++] = fact;
    return true;
}

/* As a negative number, which no other fact is. Recent ones are kept, so that most are neither
   allocated nor compared. */
static bool flush_flags(Trace *trace) {
    static struct { uint64_t flags; PyObject *number; } recent[251];
    uint64_t flags = trace->flags, at = flags % (sizeof recent / sizeof *recent);
    trace->flags = 1;
    if (flags == 1) return true;
    if (recent[at].flags != flags) {
        PyObject *number = PyLong_FromLongLong(-(long long)flags);
        if (!number) return false;
        Py_XDECREF(recent[at].number);
        recent[at].flags = flags, recent[at].number = number;
    }
    return note(trace, Py_NewRef(recent[at].number));
}

INLINE bool note_flag(Trace *trace, bool flag) {
    trace->flags = trace->flags << 1 | flag;
    return !(trace->flags >> 62) || flush_flags(trace);
}

static void forget_from(Trace *trace, Py_ssize_t start) {
    while (trace->count > start) Py_DECREF(trace->facts[--trace->count]);
}

INLINE bool follow(Trace *trace, const Step *step, PyObject *value) { return step->follow(trace, step, value); }

INLINE bool follow_all(Trace *trace, const Step *step, PyObject *value) {
    for (Py_ssize_t i = 0; i < step->count; i++)
        if (!follow(trace, &step->steps[i], value)) return false;
    return true;
}

/* Takes over the reference, which keeps `part` alive while a user's code changes its container. */
INLINE bool descend(Trace *trace, const Step *step, PyObject *part) {
    if (!part || !step->count) return note(trace, part);
    bool done = follow_all(trace, step, part);
    Py_DECREF(part);
    return done;
}

/* A borrowed `part` that may be absent. */
INLINE bool descend_if_present(Trace *trace, const Step *step, PyObject *part) {
    if (!part) return !PyErr_Occurred() && note_flag(trace, false);
    return note_flag(trace, true) && descend(trace, step, Py_NewRef(part));
}

static bool follow_item(Trace *trace, const Step *step, PyObject *value) {
    if (PyDict_CheckExact(value)) return descend_if_present(trace, step, PyDict_GetItemWithError(value, step->operand));
    if (PyTuple_CheckExact(value) && step->position >= 0)
        return descend_if_present(trace, step, step->position < Py_SIZE(value) ? PyTuple_GetItem(value, step->position) : NULL);
    /* Asked first, since a defaultdict would invent the key. */
    Py_ssize_t size = step->position < 0 ? PySequence_Contains(value, step->operand) : PyObject_Size(value);
    bool present = size > (step->position < 0 ? 0 : step->position);
    return size >= 0 && note_flag(trace, present) &&
           (!present || descend(trace, step, PyObject_GetItem(value, step->operand)));
}

/* Runs no Python code, and so may say no to facts that are equal. A shape's sizes can be torch's
   symbols, and comparing one would fix its value. */
static bool is_same(PyObject *one, PyObject *other) {
    if (one == other) return true;
    if (Py_TYPE(one) != Py_TYPE(other)) return false;
    if (PyLong_CheckExact(one) || PyUnicode_CheckExact(one)) return PyObject_RichCompareBool(one, other, Py_EQ) == 1;
    if (!PyTuple_Check(one) || Py_SIZE(one) != Py_SIZE(other)) return false;
    for (Py_ssize_t i = 0; i < Py_SIZE(one); i++) {
        PyObject *size = PyTuple_GetItem(one, i), *its = PyTuple_GetItem(other, i);
        if (size != its && (PyTuple_Check(size) || !is_same(size, its))) return false;
    }
    return true;
}

/* The keys or values of a plain dict, which needs no iterator, or else what an iterator gives. */
typedef struct {
    PyObject *dict, *iterator;
    Py_ssize_t at;
    bool are_values;
} Items;

static bool open_items(Items *items, const Step *step, PyObject *value) {
    items->are_values = step->kind == VALUES;
    if (PyDict_CheckExact(value)) return items->dict = value, true;
    PyObject *source = items->are_values ? PyMapping_Values(value) : Py_NewRef(value);
    items->iterator = source ? PyObject_GetIter(source) : NULL;
    Py_XDECREF(source);
    return items->iterator;
}

static PyObject *next_item(Items *items) {
    PyObject *key, *value;
    if (!items->dict) return PyIter_Next(items->iterator);
    return PyDict_Next(items->dict, &items->at, &key, &value) ? Py_NewRef(items->are_values ? value : key) : NULL;
}

/* A run of items with the same facts is noted twice at most, so that a list's length neither
   lengthens its trace nor makes it a new one. */
static bool follow_each(Trace *trace, const Step *step, PyObject *value) {
    Items items = {0};
    PyObject *item;
    bool done = open_items(&items, step, value) && flush_flags(trace), repeats = false;
    for (Py_ssize_t previous = trace->count; done && (item = next_item(&items));) {
        Py_ssize_t start = trace->count;
        done = descend_if_present(trace, step, item) && flush_flags(trace);
        Py_DECREF(item);
        bool same = done && trace->count - start == start - previous;
        for (Py_ssize_t i = 0; same && i < start - previous; i++)
            same = is_same(trace->facts[previous + i], trace->facts[start + i]);
        if (same && repeats) forget_from(trace, start);
        else previous = start;
        repeats = same;
    }
    Py_XDECREF(items.iterator);
    return !PyErr_Occurred() && note_flag(trace, false);
}

static bool follow_axes(Trace *trace, const Step *step, PyObject *value) {
    PyObject *shape = PyTuple_Check(value) ? Py_NewRef(value) : PySequence_Tuple(value);
    if (!shape) return false;
    Py_ssize_t many = step->position, extra = Py_SIZE(shape) - step->count;
    bool fits = many < 0 ? extra == 0 : extra >= -1;
    bool done = many < 0 ? note_flag(trace, fits) : note(trace, PyLong_FromSsize_t(Py_SIZE(shape)));
    for (Py_ssize_t i = 0; done && fits && i < step->count; i++) {
        const Step *axis = &step->steps[i];
        if (axis->kind == ALL && !axis->count) continue;
        if (i != many) {
            done = follow(trace, axis, PyTuple_GetItem(shape, i > many ? i + extra : i));
            continue;
        }
        PyObject *sizes = PyTuple_GetSlice(shape, i, i + extra + 1);
        done = sizes && follow(trace, axis, sizes);
        Py_XDECREF(sizes);
    }
    Py_DECREF(shape);
    return done;
}

/* Names are interned. Borrowed, and NULL if there is none. */
INLINE PyObject *first_size(const Trace *trace, PyObject *name) {
    for (Py_ssize_t i = 0; i < trace->named; i++)
        if (trace->names[i] == name) return trace->sizes[i];
    return NULL;
}

INLINE void name_size(Trace *trace, PyObject *name, PyObject *size) {
    trace->names[trace->named] = name;
    trace->sizes[trace->named++] = Py_NewRef(size);
}

static bool differ_by(PyObject *size, PyObject *first, Py_ssize_t plus) {
    int overflows[2];
    if (!PyLong_CheckExact(size) || !PyLong_CheckExact(first)) return false;
    long one = PyLong_AsLongAndOverflow(size, overflows), other = PyLong_AsLongAndOverflow(first, overflows + 1);
    return one >= 0 && other >= 0 && one - other == plus; /* an overflow gives -1 */
}

static bool follow_size(Trace *trace, const Step *step, PyObject *size) {
    PyObject *first = first_size(trace, step->operand);
    if (!first && !step->position && trace->named < MAX_NAMES) name_size(trace, step->operand, first = size);
    if (first && (step->position ? differ_by(size, first, step->position) : is_same(size, first)))
        return note_flag(trace, true);
    return note_flag(trace, false) && note(trace, PyTuple_Pack(2, first ? first : Py_None, size));
}

static bool follow_steps(Trace *trace, const Step *step, PyObject *value) { return follow_all(trace, step, value); }

static bool follow_note(Trace *trace, const Step *step, PyObject *value) { return note(trace, Py_NewRef(value)); }

static bool follow_type(Trace *trace, const Step *step, PyObject *value) {
    return note(trace, Py_NewRef((PyObject *)Py_TYPE(value)));
}

static bool follow_length(Trace *trace, const Step *step, PyObject *value) {
    Py_ssize_t length = PyObject_Size(value);
    return length >= 0 && note(trace, PyLong_FromSsize_t(length));
}

static bool follow_if(Trace *trace, const Step *step, PyObject *value) {
    int is = (PyObject *)Py_TYPE(value) == step->likely ? 1 : PyObject_IsInstance(value, step->operand);
    if (is < 0 || !note_flag(trace, is)) return false;
    const Step *branch = &step->steps[!is];
    return branch->kind == ALL ? follow_all(trace, branch, value) : follow(trace, branch, value);
}

static descrgetfunc call_getter;

static bool follow_attribute(Trace *trace, const Step *step, PyObject *value) {
    bool is_direct = step->getter && (PyObject *)Py_TYPE(value) == step->likely;
    return descend(trace, step, is_direct ? call_getter(step->getter, value, step->likely) : PyObject_GetAttr(value, step->operand));
}

static bool follow_call(Trace *trace, const Step *step, PyObject *value) {
    return descend(trace, step, PyObject_CallFunctionObjArgs(step->operand, value, NULL));
}

static bool follow_argument(Trace *trace, const Step *step, PyObject *value) {
    bool is_placed = step->position >= 0 && step->position < Py_SIZE(trace->args);
    return descend_if_present(trace, step, is_placed ? PyTuple_GetItem(trace->args, step->position)
                                                     : PyDict_GetItemWithError(trace->kwargs, step->operand));
}

static bool follow_probe(Trace *trace, const Step *step, PyObject *value) {
    if (!step->count && trace->last_probe == step->operand) return true; /* noted already */
    trace->last_probe = step->operand;
    return descend(trace, step, PyObject_Call(step->operand, trace->args, trace->kwargs));
}

static bool follow_unless_one(Trace *trace, const Step *step, PyObject *value) {
    Py_ssize_t size = PyLong_AsSsize_t(value);
    return size >= 0 ? note_flag(trace, size == 1) && (size == 1 || follow_all(trace, step, value))
                     : require(false, "expected a size");
}

static bool follow_fixed(Trace *trace, const Step *step, PyObject *value) {
    return PyLong_CheckExact(value) ? note_flag(trace, true) && note_flag(trace, is_same(value, step->operand))
                                    : note_flag(trace, false) && note(trace, Py_NewRef(value));
}

static bool follow_first(Trace *trace, const Step *step, PyObject *value) {
    return descend_if_present(trace, step, first_size(trace, step->operand));
}

static Follow *const followers[KINDS] = {
    [ALL] = follow_steps, [NOTE] = follow_note, [TYPE] = follow_type, [LENGTH] = follow_length, [IF] = follow_if,
    [ATTRIBUTE] = follow_attribute, [CALL] = follow_call, [ITEM] = follow_item, [EACH] = follow_each,
    [VALUES] = follow_each, [ARGUMENT] = follow_argument, [PROBE] = follow_probe, [AXES] = follow_axes,
    [UNLESS_ONE] = follow_unless_one, [FIXED] = follow_fixed, [SIZE] = follow_size, [FIRST] = follow_first};

/* A place is a dict of traces, or a tuple of one and then each name and its size. NULL if it is neither. */
static PyObject *traces_at(PyObject *place) {
    if (PyTuple_CheckExact(place) && Py_SIZE(place) % 2 && Py_SIZE(place) / 2 <= MAX_NAMES)
        place = PyTuple_GetItem(place, 0);
    return PyDict_Check(place) ? place : NULL;
}

/* Traces (place, args, kwargs, value). Call `end_trace` afterwards in every case. */
static bool take_trace(Trace *trace, const Tracer *tracer, PyObject *const *call) {
    trace->args = call[1], trace->kwargs = call[2], trace->last_probe = NULL, trace->flags = 1, trace->named = 0;
    trace->count = 0, trace->room = sizeof trace->few / sizeof *trace->few, trace->facts = trace->few;
    for (Py_ssize_t i = 1; PyTuple_CheckExact(call[0]) && i < Py_SIZE(call[0]); i += 2)
        name_size(trace, PyTuple_GetItem(call[0], i), PyTuple_GetItem(call[0], i + 1));
    return follow(trace, &tracer->root, call[3]) && flush_flags(trace);
}

static void end_trace(Trace *trace) {
    forget_from(trace, 0);
    while (trace->named) Py_DECREF(trace->sizes[--trace->named]);
    if (trace->facts != trace->few) PyMem_Free(trace->facts);
}

/* Takes over `head`, and returns it in a tuple with each name and its size. */
static PyObject *with_sizes(PyObject *head, const Trace *trace) {
    PyObject *all = head ? PyTuple_New(1 + 2 * trace->named) : NULL;
    if (!all) return Py_XDECREF(head), NULL;
    PyTuple_SetItem(all, 0, head);
    for (Py_ssize_t i = 0; i < trace->named; i++) {
        PyTuple_SetItem(all, 1 + 2 * i, Py_NewRef(trace->names[i]));
        PyTuple_SetItem(all, 2 + 2 * i, Py_NewRef(trace->sizes[i]));
    }
    return all;
}

static PyObject *as_tuple(const Trace *trace) {
    PyObject *facts = PyTuple_New(trace->count);
    for (Py_ssize_t i = 0; facts && i < trace->count; i++) PyTuple_SetItem(facts, i, Py_NewRef(trace->facts[i]));
    return facts;
}

static PyObject *look_up(Tracer *tracer, PyObject *known, const Trace *trace) {
    PyObject *latest = tracer->latest, *facts = latest ? PyTuple_GetItem(latest, 1) : NULL;
    bool same = latest && PyTuple_GetItem(latest, 0) == known && Py_SIZE(facts) == trace->count;
    for (Py_ssize_t i = 0; same && i < trace->count; i++) same = is_same(trace->facts[i], PyTuple_GetItem(facts, i));
    if (same) return Py_NewRef(PyTuple_GetItem(latest, 2));

    PyObject *found = (facts = as_tuple(trace)) ? Py_XNewRef(PyDict_GetItemWithError(known, facts)) : NULL;
    if (found && (latest = PyTuple_Pack(3, known, facts, found))) {
        PyObject *earlier = tracer->latest; /* read only now: comparing may have let another thread in */
        tracer->latest = latest;
        Py_XDECREF(earlier);
    } else {
        Py_CLEAR(found);
    }
    Py_XDECREF(facts);
    return found;
}

/* A value that cannot be traced is left to Python, which meets the same exception if it matters. */
static PyObject *none_unless_interrupted(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    return Py_NewRef(Py_None);
}

static bool is_call(PyObject *const *call, Py_ssize_t count) {
    return (count == 4 && traces_at(call[0]) && PyTuple_CheckExact(call[1]) && PyDict_CheckExact(call[2])) ||
           require(false, "expected a place, args, kwargs and a value");
}

static PyObject *tracer_trace(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    if (!is_call(args, nargs)) return NULL;
    Trace trace;
    PyObject *facts = take_trace(&trace, (Tracer *)self, args) ? as_tuple(&trace) : NULL;
    if (facts && PyObject_Hash(facts) == -1) Py_CLEAR(facts);
    facts = with_sizes(facts, &trace);
    end_trace(&trace);
    return facts ? facts : none_unless_interrupted();
}

static PyObject *tracer_find(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    if (!is_call(args, nargs)) return NULL;
    Trace trace;
    PyObject *found = take_trace(&trace, (Tracer *)self, args) ? look_up((Tracer *)self, traces_at(args[0]), &trace) : NULL;
    if (trace.named && !PyTuple_CheckExact(args[0])) found = with_sizes(found, &trace);
    end_trace(&trace);
    return found ? found : none_unless_interrupted();
}

static PyTypeObject *tracer_type;

PyObject *find_trace(PyObject *tracer, PyObject *place, PyObject *args, PyObject *kwargs, PyObject *value) {
    if (!tracer || !place || Py_TYPE(tracer) != tracer_type) return require(false, "expected a tracer and a place"), NULL;
    /* Held, since another thread may replace either where the caller keeps it. */
    PyObject *call[] = {Py_NewRef(place), args, kwargs, value}, *found = tracer_find(Py_NewRef(tracer), call, 4);
    Py_DECREF(tracer);
    Py_DECREF(place);
    return found;
}

/* Such as that of an array's shape. Looking it up on every call would be a twentieth of the overhead. */
static PyObject *getter_of(PyObject *class, PyObject *name) {
    if (!PyType_Check(class) || PyType_GetSlot((PyTypeObject *)class, Py_tp_getattro) != (void *)PyObject_GenericGetAttr)
        return NULL;
    PyObject *found = PyObject_GetAttr(class, name);
    if (!found) PyErr_Clear();
    else if (Py_TYPE(found) != &PyGetSetDescr_Type) Py_CLEAR(found);
    return found;
}

static bool read_step(Step *step, PyObject *description, PyObject *likely, int depth) {
    int kind;
    PyObject *steps;
    if (!require(PyTuple_Check(description) && depth < MAX_STEP_DEPTH, "bad step") ||
        !PyArg_ParseTuple(description, "iOnO!", &kind, &step->operand, &step->position, &PyTuple_Type, &steps) ||
        !require(kind >= 0 && kind < KINDS && (kind != IF || PyTuple_Size(steps) == 2) &&
                     (kind != AXES || step->position < PyTuple_Size(steps)), "bad step"))
        return false;
    step->kind = kind, step->follow = followers[kind];
    bool are_several = PyTuple_Check(step->operand) && Py_SIZE(step->operand);
    step->likely = kind != IF ? likely : are_several ? PyTuple_GetItem(step->operand, 0) : step->operand;
    if (kind == ATTRIBUTE) step->getter = getter_of(likely, step->operand);
    if (!(step->steps = PyMem_Calloc((size_t)PyTuple_Size(steps), sizeof(Step)))) return PyErr_NoMemory(), false;
    step->count = PyTuple_Size(steps);
    for (Py_ssize_t i = 0; i < step->count; i++)
        if (!read_step(&step->steps[i], PyTuple_GetItem(steps, i), step->likely, depth + 1)) return false;
    return true;
}

static void free_steps(Step *step) {
    for (Py_ssize_t i = 0; i < step->count; i++) free_steps(&step->steps[i]);
    PyMem_Free(step->steps);
    Py_XDECREF(step->getter);
}

static PyObject *tracer_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *description;
    if (!PyArg_ParseTuple(args, "O", &description)) return NULL;
    Tracer *tracer = (Tracer *)PyType_GenericAlloc(type, 0);
    if (!tracer) return NULL;
    tracer->description = Py_NewRef(description);
    if (!read_step(&tracer->root, description, Py_None, 0)) Py_CLEAR(tracer);
    return (PyObject *)tracer;
}

/* A cycle through a tracer also runs through a dict or a function, so it needs no tp_clear. */
static int tracer_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((Tracer *)self)->description);
    Py_VISIT(((Tracer *)self)->latest);
    return 0;
}

static void tracer_dealloc(PyObject *self) {
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    free_steps(&((Tracer *)self)->root);
    Py_DECREF(((Tracer *)self)->description);
    Py_XDECREF(((Tracer *)self)->latest);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {{"trace", (PyCFunction)(void (*)(void))tracer_trace, METH_FASTCALL, NULL},
                                {"find", (PyCFunction)(void (*)(void))tracer_find, METH_FASTCALL, NULL},
                                {0}};
static PyType_Slot slots[] = {{Py_tp_new, tracer_new}, {Py_tp_dealloc, tracer_dealloc},
                              {Py_tp_traverse, tracer_traverse}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"obsbuf._core.native.Tracer", sizeof(Tracer), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};

int add_tracer(PyObject *module) {
    call_getter = (descrgetfunc)PyType_GetSlot(&PyGetSetDescr_Type, Py_tp_descr_get);
    return (tracer_type = (PyTypeObject *)PyType_FromSpec(&spec)) ? PyModule_AddType(module, tracer_type) : -1;
}
