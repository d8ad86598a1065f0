/* What Python cannot ask of the operating system: waits on shared counters, a watchdog that needs
   no GIL, which core this is, and which pages exist. */
#include "binding.h"

#include <stdatomic.h>
#ifdef _WIN32
#include <windows.h>
#else
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

/* One process posts and one waits. Neither holds anything, so either may be killed at any time. */
typedef struct {
    _Atomic uint32_t value, sleeping;
} Counter;

#ifdef _WIN32
static double now(void) { return (double)GetTickCount64() / 1e3; }
static void give_way(void) { SwitchToThread(); }
static void sleep_on(Counter *counter, uint32_t seen, double seconds) { Sleep(1); }
static void await_handle(intptr_t handle) { WaitForSingleObject((HANDLE)handle, INFINITE); }
#else
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void give_way(void) { sched_yield(); }

static void sleep_on(Counter *counter, uint32_t seen, double seconds) {
#ifdef __linux__
    struct timespec limit = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
    syscall(SYS_futex, &counter->value, FUTEX_WAIT, seen, &limit, NULL, 0); /* not PRIVATE: it is shared */
#else
    nanosleep(&(struct timespec){0, 500000}, NULL);
#endif
}

static void await_handle(intptr_t handle) {
    while (poll(&(struct pollfd){.fd = (int)handle, .events = POLLIN}, 1, -1) < 0 && errno == EINTR) {}
}
#endif

static Counter *counter_in(Py_buffer *view) {
    if (require(view->len >= (Py_ssize_t)sizeof(Counter) && (uintptr_t)view->buf % _Alignof(Counter) == 0,
                "a counter takes 8 aligned bytes"))
        return view->buf;
    PyBuffer_Release(view);
    return NULL;
}

static PyObject *counter_post(PyObject *module, PyObject *args) {
    Py_buffer view;
    Counter *counter;
    unsigned value;
    if (!PyArg_ParseTuple(args, "w*I", &view, &value) || !(counter = counter_in(&view))) return NULL;
    /* Sequentially consistent, as in counter_wait: either this sees the sleeper, or it sees the value. */
    atomic_store(&counter->value, value);
#ifdef __linux__
    if (atomic_load(&counter->sleeping)) syscall(SYS_futex, &counter->value, FUTEX_WAKE, 1, NULL, NULL, 0);
#endif
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyObject *counter_load(PyObject *module, PyObject *args) {
    Py_buffer view;
    Counter *counter;
    if (!PyArg_ParseTuple(args, "w*", &view) || !(counter = counter_in(&view))) return NULL;
    uint32_t value = atomic_load(&counter->value);
    PyBuffer_Release(&view);
    return PyLong_FromUnsignedLong(value);
}

static PyObject *counter_wait(PyObject *module, PyObject *args) {
    Py_buffer view;
    Counter *counter;
    unsigned seen;
    double spin, sleep;
    if (!PyArg_ParseTuple(args, "w*Idd", &view, &seen, &spin, &sleep) || !(counter = counter_in(&view))) return NULL;
    if (atomic_load(&counter->value) == seen) {
        PyThreadState *state = PyEval_SaveThread();
        /* Yielding, because the process awaited may need this very core. */
        for (double end = now() + spin; atomic_load(&counter->value) == seen && now() < end;) give_way();
        atomic_store(&counter->sleeping, 1);
        if (atomic_load(&counter->value) == seen) sleep_on(counter, seen, MIN_OF(sleep, 3600));
        atomic_store(&counter->sleeping, 0);
        PyEval_RestoreThread(state);
    }
    uint32_t value = atomic_load(&counter->value);
    PyBuffer_Release(&view);
    return PyLong_FromUnsignedLong(value);
}

static PyObject *current_core(PyObject *module, PyObject *unused) {
#ifdef __linux__
    return PyLong_FromLong(sched_getcpu());
#else
    return PyLong_FromLong(-1);
#endif
}

static void watch(void *handle) {
    await_handle((intptr_t)handle);
    _Exit(1);
}

static PyObject *exit_when_ready(PyObject *module, PyObject *argument) {
    Py_ssize_t handle = PyLong_AsSsize_t(argument);
    if (handle == -1 && PyErr_Occurred()) return NULL;
    if (PyThread_start_new_thread(watch, (void *)handle) == (unsigned long)-1)
        return PyErr_Format(PyExc_RuntimeError, "cannot start a thread");
    Py_RETURN_NONE;
}

static PyObject *untouched_bytes(PyObject *module, PyObject *mapping) {
    Py_buffer view;
    if (PyObject_GetBuffer(mapping, &view, PyBUF_SIMPLE)) return NULL;
    Py_ssize_t untouched = 0;
#ifdef __linux__
    unsigned char present[4096];
    Py_ssize_t page = sysconf(_SC_PAGESIZE), chunk = page * (Py_ssize_t)sizeof present;
    for (Py_ssize_t at = 0; at < view.len; at += chunk) {
        Py_ssize_t bytes = MIN_OF(chunk, view.len - at);
        if (mincore((char *)view.buf + at, (size_t)bytes, present)) break;
        for (Py_ssize_t i = 0; i * page < bytes; i++) untouched += present[i] & 1 ? 0 : page;
    }
#endif
    PyBuffer_Release(&view);
    return PyLong_FromSsize_t(untouched);
}

PyMethodDef system_functions[] = {
    {"post", counter_post, METH_VARARGS, NULL},
    {"load", counter_load, METH_VARARGS, NULL},
    {"wait", counter_wait, METH_VARARGS, NULL},
    {"current_core", current_core, METH_NOARGS, NULL},
    {"exit_when_ready", exit_when_ready, METH_O, NULL},
    {"untouched_bytes", untouched_bytes, METH_O, NULL},
    {0},
};
