cimport cython
from libc.stdint cimport int64_t

from ._driver cimport Functions

cdef enum:
    MAX_SLOTS = 288

# One of the numbers of an epilogue function.
cdef struct Number:
    double real, imaginary
    int64_t whole  # of an integer, and else 0

# What differs between two calls of one plan.
cdef struct Frame:
    double scalars[6]  # alpha, beta and out_scale, each as a real and an imaginary part
    bint has_function  # without an epilogue function, its slots and the next two are not in use
    Number *numbers
    int number_count
    void *stream
    bint is_in_other_context  # than the primary one
    char *workspace
    char *slots[MAX_SLOTS]

cdef struct Run:
    Frame *frame
    Functions *functions
    void *graph  # if there is one, steps add themselves to it instead of launching
    void *last_node
    const char *called  # the latest function, for an error's message

cdef struct Address:
    int slot  # negative for a null pointer
    int key  # for a descriptor, the attribute to set
    int64_t offset


cdef inline char *resolve(Frame *frame, Address *address) noexcept nogil:
    return NULL if address.slot < 0 else frame.slots[address.slot] + address.offset


cdef bytes pack_numbers(numbers)


cdef inline void give_numbers(Frame *frame, bytes packed) noexcept:
    """`packed` must outlive the frame's use."""
    frame.has_function, frame.numbers = True, <Number *><char *>packed
    frame.number_count = len(packed) // sizeof(Number)


@cython.no_gc
cdef class Launchable:
    # A step that cannot add itself to a graph is recorded by capturing a stream. That is not safe
    # across threads: while it lasts, CUDA fails every attempt to synchronise the device.
    cdef readonly bint needs_capture
    cdef readonly int64_t launches
    cdef object _owner
    cdef Address *_addresses
    cdef int _count
    cdef int _set_addresses(self, object addresses) except -1
    cdef int issue(self, Run *run) noexcept nogil
