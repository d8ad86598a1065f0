/* What Python cannot ask of the operating system: waits on shared counters, a worker's ties to its
   parent that need no GIL, which core this is, and which pages exist. Also the calls that a Python built
   against an old C library lacks, as conda's are. */
#include "binding.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#ifdef _WIN32
#include <windows.h>
#else
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <linux/futex.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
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
static void end_own_group(void) {}
static bool shield(int number, int parent) { return signal(number, SIG_IGN) != SIG_ERR; }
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

/* A worker leads a process group, which holds whatever its envs started. That gets a second to end. */
static void end_own_group(void) {
    if (getpgrp() != getpid()) return;
#ifdef __linux__
    prctl(PR_SET_CHILD_SUBREAPER, 1UL); /* so as to wait for a simulator whose launcher script ends first */
#endif
    signal(SIGTERM, SIG_IGN);
    kill(0, SIGTERM);
    for (double end = now() + 1; waitpid(-1, NULL, WNOHANG) >= 0 && now() < end;) poll(NULL, 0, 5);
    kill(0, SIGKILL);
}

static pid_t shielded, its_parent;
static void (*on_alarm)(int); /* inherited from an env's module, perhaps, for the env's own timers */

/* Drops what another process sent, but for the SIGTERM of the parent's `Process.terminate`. All else has its
   default effect, as does every signal in a forked child. Unlike SIG_IGN, a handler does not outlast exec. */
static void on_signal(int number, siginfo_t *info, void *unused) {
    pid_t self = getpid(), sender = info->si_pid;
    bool is_sent = sender || info->si_code == SI_USER, is_order = number == SIGTERM && sender == its_parent;
    if (self == shielded && is_sent && sender != self && !is_order) return;
    if (number == SIGALRM && on_alarm != SIG_DFL) {
        on_alarm(number);
        return;
    }
    signal(number, SIG_DFL);
    kill(is_order && getpgrp() == self ? 0 : self, number);
}

static bool shield(int number, int parent) {
    shielded = getpid(), its_parent = parent;
    struct sigaction old, action = {.sa_flags = SA_SIGINFO};
    if (sigaction(number, NULL, &old)) return false;
    bool is_plain = !(old.sa_flags & SA_SIGINFO);
    if (is_plain && old.sa_handler == SIG_IGN) return true;
    if (number == SIGALRM) on_alarm = is_plain ? old.sa_handler : SIG_DFL;
    else action.sa_flags |= SA_RESTART; /* a timer is there to interrupt */
    action.sa_sigaction = on_signal;
    return !sigaction(number, &action, NULL);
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
    end_own_group();
    _Exit(1);
}

static PyObject *exit_when_ready(PyObject *module, PyObject *argument) {
    Py_ssize_t handle = PyLong_AsSsize_t(argument);
    if (handle == -1 && PyErr_Occurred()) return NULL;
    if (PyThread_start_new_thread(watch, (void *)handle) == (unsigned long)-1)
        return PyErr_Format(PyExc_RuntimeError, "cannot start a thread");
    Py_RETURN_NONE;
}

static PyObject *shield_from(PyObject *module, PyObject *args) {
    int number, parent;
    if (!PyArg_ParseTuple(args, "ii", &number, &parent)) return NULL;
    return shield(number, parent) ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *swap_handler(PyObject *module, PyObject *args) {
    PyObject *install, *handler;
    int number;
    if (!PyArg_ParseTuple(args, "OiO", &install, &number, &handler)) return NULL;
#ifdef _WIN32
    return PyObject_CallFunction(install, "iO", number, handler);
#else
    struct sigaction action;
    if (sigaction(number, NULL, &action)) return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *result = PyObject_CallFunction(install, "iO", number, handler);
    sigaction(number, &action, NULL);
    return result;
#endif
}

#ifdef __linux__
static PyObject *descriptor(long fd) { return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd); }
#define LINUX_CALL(...) descriptor(syscall(__VA_ARGS__))
#else
#define LINUX_CALL(...) PyErr_Format(PyExc_OSError, "only Linux has this call")
#endif

static PyObject *memory_file(PyObject *module, PyObject *args) {
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? LINUX_CALL(SYS_memfd_create, name, 3 /* CLOEXEC, ALLOW_SEALING */) : NULL;
}

static PyObject *process_handle(PyObject *module, PyObject *args) {
    int pid;
    return PyArg_ParseTuple(args, "i", &pid) ? LINUX_CALL(SYS_pidfd_open, pid, 0) : NULL;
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
    {"shield_from", shield_from, METH_VARARGS, NULL},
    {"swap_handler", swap_handler, METH_VARARGS, NULL},
    {"memory_file", memory_file, METH_VARARGS, NULL},
    {"process_handle", process_handle, METH_VARARGS, NULL},
    {"untouched_bytes", untouched_bytes, METH_O, NULL},
    {0},
};
