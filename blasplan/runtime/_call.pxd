cimport cython
from libc.stdint cimport int64_t, uintptr_t

from ._launch cimport Frame
from ._program cimport Program
from ._reader cimport Reader
from ._signature cimport Signature


@cython.no_gc
cdef class Routine:
    cdef readonly Program program
    cdef readonly tuple shape
    cdef readonly str dtype
    cdef readonly int64_t workspace_size
    cdef readonly object results
    cdef tuple strides  # of a result that it allocates, once it has


@cython.final
@cython.no_gc
cdef class Call(Signature):
    cdef Frame frame
    cdef int device_slot
    cdef Reader reader  # of the first real array
    cdef object like, out, stream, aux
    cdef tuple outputs
    cdef tuple exports  # of the arrays that belong to no registered library
    cdef object held  # what hooks gave, which may be the only reference to an array
    cdef readonly object applied_a, applied_b  # `Applied`, for an operand that went by its hooks
    cdef bint is_tracked, is_for_planning
    cdef readonly bint has_spec
    cdef readonly object traced  # its epilogue function, with this call's numbers
    cdef object extras  # its `epilogue_args`
    cdef bytes numbers

    cdef int read(self, a, b, dict arguments, tuple planned) except -1
    cdef int _keywords(self, dict arguments, bint is_planned) except -1
    cdef int _results(self, out) except -1
    cdef tuple _extras(self)
    cdef int _trace(self, function, tuple kinds, tuple numbers, bint is_planned) except -1
    cdef object _allocate(self, int slot, tuple shape, tuple strides, str dtype)
    cdef object _allocate_results(self, results)
    cdef int _operand(self, int slot, x, planned) except -1
    cdef int _contents(self, int slot, x, Reader reader) except -1
    cdef int _plain(self, int slot, x) except -1
    cdef bint _number(self, int slot, value) except -1
    cdef int _array(self, int slot, x, Reader reader) except -1
    cdef int _foreign(self, int slot, x) except -1
    cdef int _place(self, int slot, x, Reader reader, bint is_anywhere=*) except -1
    cdef int _check_deferred(self) except -1
    cpdef object interceptor(self)
    cpdef uintptr_t stream_in_use(self) except? 0
    cpdef object allocate(self, tuple shape, str dtype)
    cpdef object run(self, Routine routine)


cdef object not_an_array(str name, x)
cdef object mixed(str name, x, other)
cdef int refuse_wrapper(str name, x) except -1
