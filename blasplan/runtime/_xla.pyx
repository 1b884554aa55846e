# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The handlers by which XLA's foreign function interface runs a program.

A call has one attribute, a text that says what to run. Python loads that text. A GPU's handler
remembers the answer, and from then on launches without the GIL.
"""

cimport cython
from cpython.exc cimport PyErr_SetInterrupt
from cpython.pycapsule cimport PyCapsule_New
from cpython.pythread cimport (
    NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock,
    PyThread_type_lock,
)
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t, uintptr_t
from libc.stdio cimport snprintf
from libc.string cimport memcmp, memcpy, memset

from ._launch cimport MAX_SLOTS, Frame, Number, pack_numbers
from ._program cimport Program
from ._reader cimport HOST

import time

from ..core import limits
from ..problem.roles import SLOTS

cdef extern from "<fenv.h>" nogil:
    ctypedef struct fenv_t:
        pass
    const fenv_t *FE_DFL_ENV
    int fegetenv(fenv_t *)
    int fesetenv(const fenv_t *)

cdef enum:
    PLACES = 4096
    WORKSPACE = -1  # among the slots' numbers
    # XLA's own constants.
    METADATA = 1
    EXECUTE = 3
    STRING = 4
    COMMAND_BUFFER_COMPATIBLE = 1
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    INTERNAL = 13

# The parts of XLA's c_api.h that a handler needs. Each struct starts with its size and extensions.
cdef struct Version:
    size_t size
    void *extensions
    int major, minor

cdef struct Metadata:
    size_t size
    Version version
    uint32_t traits

cdef struct Extension:
    size_t size
    int kind
    void *next
    Metadata *metadata

cdef struct ErrorRequest:
    size_t size
    void *extensions
    const char *message
    int code

cdef struct StreamRequest:
    size_t size
    void *extensions
    void *context
    void *stream

cdef struct DeviceRequest:
    size_t size
    void *extensions
    void *context
    int32_t ordinal

cdef struct Api:
    size_t size
    void *extensions
    Version version
    void *internal
    void *(*make_error)(ErrorRequest *) noexcept nogil
    void *unused[3]
    void *(*get_stream)(StreamRequest *) noexcept nogil
    void *also_unused[12]
    void *(*get_device)(DeviceRequest *) noexcept nogil

cdef struct Buffer:
    size_t size
    void *extensions
    int dtype
    char *data

cdef struct Buffers:
    size_t size
    void *extensions
    int64_t count
    int *kinds
    Buffer **items

cdef struct Text:
    const char *start
    size_t length

cdef struct Attributes:
    size_t size
    void *extensions
    int64_t count
    int *kinds
    Text **names
    Text **values

cdef struct CallFrame:
    size_t size
    Extension *extension
    Api *api
    void *context
    int stage
    Buffers arguments, results
    Attributes attributes

# One of the things that the GPUs' handler remembers. Whoever holds the lock may use or replace it.
cdef struct Place:
    PyThread_type_lock lock
    Text text
    int device
    void *loaded

cdef uintptr_t ALIGNMENT = limits.ALIGNMENT, SCRATCH_ALIGNMENT = limits.SCRATCH_ALIGNMENT
cdef Place places[PLACES]
cdef list owners = [None] * PLACES  # of what the places point to
cdef object load = None
cdef PyThread_type_lock door = new_lock()  # guards the next two
cdef int visitors = 0  # the threads that have come for the GIL
cdef bint is_closed = False


cdef PyThread_type_lock new_lock() except NULL:
    cdef PyThread_type_lock lock = PyThread_allocate_lock()
    if lock == NULL:
        raise MemoryError
    return lock


for number in range(PLACES):
    places[number].lock = new_lock()


@cython.final
@cython.no_gc
cdef class Loaded:
    """A program, the slot of each of a call's arguments and results, the Python scalars, and the
    numbers of an epilogue function."""

    cdef Program program
    cdef double scalars[6]
    cdef int slots[MAX_SLOTS]
    cdef int count, number_count
    cdef Number *numbers
    cdef bytes packed  # which holds those

    def __init__(self, Program program not None, slots, scalars, numbers=()):
        assert len(slots) <= MAX_SLOTS and len(scalars) == 3
        program.settle()
        self.program, self.count = program, len(slots)
        self.packed, self.number_count = pack_numbers(numbers), len(numbers)
        self.numbers = <Number *><char *>self.packed
        for i, name in enumerate(slots):
            self.slots[i] = WORKSPACE if name == "workspace" else SLOTS.index(name)
        for i, value in enumerate(scalars):
            self.scalars[2 * i], self.scalars[2 * i + 1] = value.real, value.imag

    cdef void *fill(self, Frame *frame, CallFrame *call, uintptr_t alignment) noexcept nogil:
        """Like a handler, it returns an error or NULL."""
        cdef int64_t i, given = call.arguments.count
        cdef char *data
        if given + call.results.count != self.count:
            return error(call, INVALID_ARGUMENT, "blasplan: the call has other arrays than it says")
        memset(frame, 0, sizeof(Frame))
        memcpy(frame.scalars, self.scalars, sizeof(self.scalars))
        frame.has_function, frame.numbers = True, self.numbers
        frame.number_count = self.number_count
        for i in range(self.count):
            data = (call.arguments.items[i] if i < given else call.results.items[i - given]).data
            if <uintptr_t>data % alignment:
                return error(call, INVALID_ARGUMENT, "blasplan: an array is not aligned; copy it")
            if self.slots[i] == WORKSPACE:
                frame.workspace = data + (0 - <uintptr_t>data) % SCRATCH_ALIGNMENT
            else:
                frame.slots[self.slots[i]] = data
        return NULL

    cdef void *launch(self, CallFrame *call) noexcept nogil:
        cdef StreamRequest request = StreamRequest(sizeof(StreamRequest), NULL, call.context, NULL)
        cdef Frame frame
        cdef const char *called = NULL
        cdef char message[128]
        cdef void *failure = call.api.get_stream(&request)
        if failure == NULL:
            failure = self.fill(&frame, call, ALIGNMENT)
        if failure != NULL:
            return failure
        frame.stream = request.stream
        cdef int status = self.program.issue(&frame, &called)
        if not status:
            return NULL
        snprintf(message, sizeof(message), "blasplan: %s failed with status %d", called, status)
        return error(call, INTERNAL, message)


cdef void *error(CallFrame *call, int code, const char *message) noexcept nogil:
    cdef ErrorRequest request = ErrorRequest(sizeof(ErrorRequest), NULL, message, code)
    return call.api.make_error(&request)


cdef size_t place_of(Text *text, int device) noexcept nogil:
    cdef uint64_t digest = 0, word
    cdef size_t at
    for at in range(0, text.length, 8):
        word = 0
        memcpy(&word, text.start + at, min(sizeof(word), text.length - at))
        digest = (digest ^ word ^ digest >> 29) * 0x9E3779B97F4A7C15ULL
    return ((digest >> 32) + device) % PLACES


cdef void remember(bytes text, int device, Loaded loaded) noexcept:
    cdef Text span = Text(text, len(text))
    cdef size_t at = place_of(&span, device)
    if PyThread_acquire_lock(places[at].lock, NOWAIT_LOCK):
        places[at].text, places[at].device, places[at].loaded = span, device, <void *>loaded
        owners[at] = text, loaded
        PyThread_release_lock(places[at].lock)


cdef void *run_in_python(CallFrame *call, int device) noexcept with gil:
    cdef Text *span = call.attributes.values[0]
    cdef Loaded loaded
    cdef Frame frame
    cdef void *failure
    try:
        text = span.start[:span.length]
        loaded = <Loaded?>load(text, device)
        if device == HOST:
            failure = loaded.fill(&frame, call, 1)
            if failure == NULL:
                loaded.program.execute(&frame)
        else:
            remember(text, device, loaded)
            with nogil:
                failure = loaded.launch(call)
        return failure
    except KeyboardInterrupt:
        PyErr_SetInterrupt()  # so that it is raised again, once XLA has returned
        return error(call, CANCELLED, "blasplan: interrupted")
    except BaseException as raised:
        message = f"blasplan: {type(raised).__name__}: {raised}".encode(errors="replace")
        return error(call, INVALID_ARGUMENT if isinstance(raised, ValueError) else INTERNAL, message)


cdef bint visit(int change) noexcept nogil:
    """Count a thread in or out, and say whether the interpreter can still be entered."""
    global visitors
    PyThread_acquire_lock(door, WAIT_LOCK)
    visitors += change
    cdef bint is_open = not is_closed
    PyThread_release_lock(door)
    return is_open


cdef void *enter_python(CallFrame *call, int device) noexcept nogil:
    cdef fenv_t theirs
    cdef void *failure
    if visit(1):
        fegetenv(&theirs)
        fesetenv(FE_DFL_ENV)  # XLA's threads flush subnormals
        failure = run_in_python(call, device)
        fesetenv(&theirs)
    else:
        failure = error(call, CANCELLED, "blasplan: the interpreter is exiting")
    visit(-1)
    return failure


cdef bint is_work(CallFrame *call, uint32_t traits) noexcept nogil:
    """XLA first calls a handler only to ask about it."""
    if call.extension == NULL or call.extension.kind != METADATA:
        return call.stage == EXECUTE
    call.extension.metadata.version = Version(sizeof(Version), NULL, 0, 3)
    call.extension.metadata.traits = traits
    return False


cdef void *check_attributes(CallFrame *call) noexcept nogil:
    if call.attributes.count == 1 and call.attributes.kinds[0] == STRING:
        return NULL
    return error(call, INVALID_ARGUMENT, "blasplan: the call must have one attribute, a string")


cdef void *on_host(CallFrame *call) noexcept nogil:
    if not is_work(call, 0):
        return NULL
    cdef void *failure = check_attributes(call)
    return enter_python(call, HOST) if failure == NULL else failure


cdef void *on_gpu(CallFrame *call) noexcept nogil:
    """It neither allocates nor replays, so XLA may capture it."""
    if not is_work(call, COMMAND_BUFFER_COMPATIBLE):
        return NULL
    cdef DeviceRequest request = DeviceRequest(sizeof(DeviceRequest), NULL, call.context, 0)
    cdef void *failure = check_attributes(call)
    if failure == NULL:
        failure = call.api.get_device(&request)
    if failure != NULL:
        return failure
    cdef Text *text = call.attributes.values[0]
    cdef Place *place = &places[place_of(text, request.ordinal)]
    cdef bint is_known = False
    if PyThread_acquire_lock(place.lock, NOWAIT_LOCK):
        is_known = (place.loaded != NULL and place.device == request.ordinal
                    and place.text.length == text.length
                    and not memcmp(place.text.start, text.start, text.length))
        if is_known:
            failure = (<Loaded>place.loaded).launch(call)
        PyThread_release_lock(place.lock)
    return failure if is_known else enter_python(call, request.ordinal)


def handlers(loader):
    """A capsule for each of XLA's platforms. `loader(text, device)` must give a `Loaded`."""
    global load
    load = loader
    return {
        "cpu": PyCapsule_New(<void *>on_host, NULL, NULL),
        "CUDA": PyCapsule_New(<void *>on_gpu, NULL, NULL),
    }


def close():
    """Call this at exit. A thread of XLA's that waited for the GIL any later would abort."""
    global is_closed
    PyThread_acquire_lock(door, WAIT_LOCK)
    is_closed = True
    PyThread_release_lock(door)
    while visitors:
        time.sleep(0.001)
