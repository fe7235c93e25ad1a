/* The fixed part of libneuralnetworks.so. Each exported function hands its arguments to `forward`.
 *
 * Python is reached through its stable ABI, by name, so this needs no Python.h and no link to libpython.
 * The generated header names the interpreter, its library and the folder that holds nnsched. */
#define _GNU_SOURCE
#include <android/NeuralNetworks.h>
#include <dlfcn.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "environment.h"

typedef struct Object Object;

#define PYTHON_FUNCTIONS(X)                                           \
    X(int, Py_IsInitialized, (void))                                  \
    X(int, Py_AddPendingCall, (int (*)(void*), void*))                \
    X(void, Py_DecRef, (Object*))                                     \
    X(Object*, Py_VaBuildValue, (const char*, va_list))               \
    X(void, PyErr_Fetch, (Object**, Object**, Object**))              \
    X(int, PyErr_ExceptionMatches, (Object*))                         \
    X(void, PyErr_Restore, (Object*, Object*, Object*))               \
    X(void, PyErr_WriteUnraisable, (Object*))                         \
    X(int, PyGILState_Ensure, (void))                                 \
    X(void, PyGILState_Release, (int))                                \
    X(Object*, PyImport_ImportModule, (const char*))                  \
    X(long, PyLong_AsLong, (Object*))                                 \
    X(Object*, PyMapping_GetItemString, (Object*, const char*))       \
    X(Object*, PyObject_CallObject, (Object*, Object*))               \
    X(Object*, PyObject_GetAttrString, (Object*, const char*))

#define DECLARE(result, name, parameters) static result(*name) parameters;
PYTHON_FUNCTIONS(DECLARE)
static Object** PyExc_ImportError;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static bool found_python, is_ours;
static volatile bool forked;

/* Importing _signal takes over a SIGINT that has no handler, so that is done now, and undone. */
static const char SET_UP[] =
    "import _signal, os, sys\n"
    "if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:\n"
    "    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)\n"
    "sys.path.append(os.fsdecode(bytes.fromhex('" PACKAGE_FOLDER_IN_HEX "')))\n";

/* In a host that is not Python. The interpreter is never finalised. */
static void initialise(void* python) {
    wchar_t* (*decode)(const char*, size_t*) = dlsym(python, "Py_DecodeLocale");
    void (*set_program)(const wchar_t*) = dlsym(python, "Py_SetProgramName");
    void (*start)(int) = dlsym(python, "Py_InitializeEx");
    int (*run)(const char*, void*) = dlsym(python, "PyRun_SimpleStringFlags");
    void* (*release_gil)(void) = dlsym(python, "PyEval_SaveThread");
    int* utf8_mode = dlsym(python, "Py_UTF8Mode");
    if (!decode || !set_program || !start || !run || !release_gil || !utf8_mode) return;

    struct sigaction on_interrupt;
    sigaction(SIGINT, NULL, &on_interrupt);
    char* locale = strdup(setlocale(LC_CTYPE, NULL));
    *utf8_mode = 1; /* So that Python need not depend on the locale, which the host gets back. */
    set_program(decode(INTERPRETER, NULL));
    start(0);
    run(SET_UP, NULL);
    release_gil();
    setlocale(LC_CTYPE, locale);
    free(locale);
    sigaction(SIGINT, &on_interrupt, NULL);
    is_ours = true;
}

static void after_fork(void) { forked = true; }

static void find_python(void) {
    pthread_atfork(NULL, NULL, after_fork);
    void* python = RTLD_DEFAULT;
    if (!dlsym(python, "Py_IsInitialized") && !(python = dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL))) {
        fprintf(stderr, "libneuralnetworks.so: a client that is not Python needs libpython: %s\n", dlerror());
        return;
    }
    bool complete = (PyExc_ImportError = dlsym(python, "PyExc_ImportError"));
#define LOOK_UP(result, name, parameters) complete = (name = dlsym(python, #name)) && complete;
    PYTHON_FUNCTIONS(LOOK_UP)
    if (complete && !Py_IsInitialized()) initialise(python);
    found_python = complete && Py_IsInitialized();
    if (!found_python) fprintf(stderr, "libneuralnetworks.so: this Python cannot be started\n");
}

typedef struct {
    Object *type, *value, *traceback;
} Exception;

static int raise_again(void* kept) {
    Exception exception = *(Exception*)kept;
    free(kept);
    PyErr_Restore(exception.type, exception.value, exception.traceback);
    return -1;
}

/* Entries turn failures into codes. What escapes one, such as KeyboardInterrupt, is meant for the host. */
static void pass_on_exception(void) {
    Exception* kept = is_ours || PyErr_ExceptionMatches(*PyExc_ImportError) ? NULL : malloc(sizeof *kept);
    if (!kept) {
        PyErr_WriteUnraisable(NULL);
        return;
    }
    PyErr_Fetch(&kept->type, &kept->value, &kept->traceback);
    if (Py_AddPendingCall(raise_again, kept)) {
        raise_again(kept);
        PyErr_WriteUnraisable(NULL);
    }
}

static Object* find_entry(const char* name) {
    Object* module = PyImport_ImportModule("nnsched.ndk.entries");
    Object* entries = module ? PyObject_GetAttrString(module, "ENTRIES") : NULL;
    Object* entry = entries ? PyMapping_GetItemString(entries, name) : NULL;
    Py_DecRef(entries);
    Py_DecRef(module);
    return entry;
}

/* `entry` remembers the Python function, and `format` describes the arguments as for Py_BuildValue. */
static int forward(Object** entry, const char* name, const char* format, ...) {
    int code = ANEURALNETWORKS_OP_FAILED;
    if (forked) return code; /* The child has none of the threads, and their locks may be held. */
    pthread_once(&once, find_python);
    if (!found_python || !Py_IsInitialized()) return code; /* Clients free models while Python shuts down. */

    int gil = PyGILState_Ensure();
    Exception unwinding; /* A destructor may call while the host has an exception on its way. */
    PyErr_Fetch(&unwinding.type, &unwinding.value, &unwinding.traceback);
    if (!*entry) *entry = find_entry(name);
    va_list numbers;
    va_start(numbers, format);
    Object* arguments = *entry ? Py_VaBuildValue(format, numbers) : NULL;
    va_end(numbers);
    Object* result = arguments ? PyObject_CallObject(*entry, arguments) : NULL;
    if (result) {
        code = (int)PyLong_AsLong(result);
    } else {
        pass_on_exception();
    }
    Py_DecRef(result);
    Py_DecRef(arguments);
    PyErr_Restore(unwinding.type, unwinding.value, unwinding.traceback);
    PyGILState_Release(gil);
    return code;
}

#include "exports.h"
