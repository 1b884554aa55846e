from libc.stdint cimport int64_t, uint64_t

from ._reader cimport Array

cdef enum:
    NAMED = 56  # room for SLOTS, and the workspace after them

cdef tuple NAMES
cdef int WORKSPACE
cdef uint64_t WRITTEN_SLOTS


cdef class Signature:
    cdef int64_t *words
    cdef int length, arrays_end
    cdef char *first[NAMED]
    cdef char *low[NAMED]
    cdef char *high[NAMED]
    cdef uint64_t present
    cdef readonly int device
    cdef int trans[4]  # by slot
    cdef int scalar_kinds[3]
    cdef bint is_repeated  # a and b begin at one address, or will once they have memory
    cdef object options, storage

    cdef int add_array(self, int slot, Array *array, bint is_real) except -1
    cdef void add_number(self, int which, double real, double imaginary) noexcept
    cdef bint _shares_operands(self) noexcept
    cdef int finish(self) except -1
    cdef object _with_options(self, bytes words)
    cpdef object key(self)
    cpdef object family_key(self, bint is_coarse=*)
