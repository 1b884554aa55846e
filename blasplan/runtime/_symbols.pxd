cimport cython
from libc.stdint cimport int64_t


cdef struct Instruction:  # its result goes to the register with its own number
    int operation, x
    int64_t y  # a register, but for CONSTANT and EXPECT a number


@cython.final
@cython.no_gc
cdef class Tape:
    cdef Instruction *code
    cdef int length, capacity
    cdef int *_buckets  # a hash table of the instructions' numbers, twice as long as `capacity`
    cdef bint _is_closed
    cdef int *_bucket(self, Instruction wanted) noexcept
    cdef int _grow(self) except -1
    cdef int _append(self, int operation, int x, int64_t y) except -1
    cdef int _register(self, x) except -1
    cdef int close(self) except -1
    cdef bint play(self, int64_t *words, int64_t *registers) noexcept


@cython.final
@cython.no_gc
cdef class Symbol:
    cdef Tape tape
    cdef int register
    cdef int64_t value
